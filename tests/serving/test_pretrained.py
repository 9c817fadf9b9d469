import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

from ovp_jax import load_model
from ovp_jax.config import load_config
from ovp_jax.data import load_dataset
from ovp_jax.errors import InputError
from ovp_jax.serving import Model, save_model
from ovp_jax.serving.pretrained import load_pretrained
from ovp_jax.training import train
from ovp_jax.training.state import create_initial_state


def apply_torch_resnet(weights, x):
    """Runs timm's plain ResNet in PyTorch, inferring the architecture from the names in `weights`."""
    functional = pytest.importorskip("torch.nn.functional")

    def apply_conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return functional.batch_norm(
            x, *(weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        )

    x = functional.max_pool2d(apply_conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        y = x
        for n, layer_stride in enumerate(strides, start=1):
            y = apply_conv_norm(y.relu(), f"{block}.conv{n}", f"{block}.bn{n}", layer_stride)
        if f"{block}.downsample.0.weight" in weights:
            x = apply_conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_logits_match_pytorch(name):
    torch = pytest.importorskip("torch")
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        path = hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"the model hub is unreachable: {error}")
    images = np.kron(load_dataset("sample").test.images[:6].reshape(2, 3, 28, 28), np.ones((8, 8), np.uint8))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = apply_torch_resnet(load_file(path), (torch.tensor(images) / 255 - mean) / std)
    uncropped = np.pad(images.transpose(0, 2, 3, 1), [(0, 0), (6, 5), (6, 5), (0, 0)])  # crop_pct is 0.95
    np.testing.assert_allclose(load_pretrained(name)(uncropped), expected.numpy(), atol=1e-3)


def test_load_pretrained_rejects_unknown_weights(tmp_path):
    for arrays, reason in [
        ({"w": np.ones(2)}, "missing or has an unexpected shape"),
        ({"fc.bias": np.ones(2)}, "missing or has an unexpected shape"),
    ]:
        safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=f"nor a plain timm ResNet.*{reason}"):
            load_pretrained(str(tmp_path))


def test_fine_tuning_keeps_pretrained_weights_and_architecture(trained_run, tiny_run_settings, tmp_path):
    settings = {
        "data": tiny_run_settings["data"],
        "epochs": 1,
        "pretrained": trained_run[0],
        "method": "rsvd",
        "stages": "C2,C5",
    }
    state = train("custom", tmp_path, quiet=True, lr=1e-12, **settings)
    chex.assert_trees_all_close(
        *(load_model(path).variables["params"] for path in (tmp_path, trained_run[0])), atol=1e-5
    )
    assert [
        stage for stage in state.params if "ovp_rsvd" in str(jax.tree.structure(state.params[stage]))
    ] == ["C2", "C5"]
    assert load_config(tmp_path / "config.toml").model == "vgg11"
    with pytest.raises(InputError, match="Omit model"):
        train("custom", tmp_path, model="resnet34", **settings)
    save_model(Model(load_model(tmp_path).spec, state.collapsed_variables()), tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="other pretrained weights"):
        train("custom", tmp_path, lr=1e-12, **settings | {"pretrained": tmp_path / "other.safetensors"})


def test_factorization_preserves_resnet_logits(create_random_model):
    model = create_random_model("resnet18", stem="imagenet", image_shape=(40, 40, 3))
    config = load_config("finetune", method="tqrd", stages="C1,C3")
    state = jax.jit(
        lambda initial_variables: create_initial_state(
            config, model.adapter, 1, jax.random.key(0), initial_variables
        )
    )(model.variables)
    images = np.random.default_rng(0).integers(256, size=(2, 40, 40, 3), dtype=np.uint8)
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    assert "ovp_tqrd" in state.params["C3_0"]["Conv_2"]["kernel"]
    np.testing.assert_allclose(
        jax.jit(state.apply_fn)(variables, model.spec.preparation(images)), model(images), atol=1e-4
    )


def test_fine_tuning_resets_head_and_limits_backbone_updates(trained_run, tmp_path):
    train(
        "custom",
        tmp_path,
        quiet=True,
        data="sample",
        train_limit=256,
        test_limit=32,
        epochs=2,
        pretrained=trained_run[0],
    )
    pretrained_model, fine_tuned_model = load_model(trained_run[0]), load_model(tmp_path)
    assert fine_tuned_model.class_names == load_dataset("sample").class_names
    assert fine_tuned_model.spec.preparation.mean == pretrained_model.spec.preparation.mean
    assert np.any(fine_tuned_model.variables["params"]["Dense_2"]["kernel"])
    old_kernel, new_kernel = (
        model.variables["params"]["C3"]["Conv_0"]["kernel"] for model in (pretrained_model, fine_tuned_model)
    )
    assert 2e-6 < np.linalg.norm(new_kernel - old_kernel) / np.linalg.norm(old_kernel) < 0.01
