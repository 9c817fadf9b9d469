"""Tests the compact models against PyTorch on timm's checkpoints, and their ONNX export."""

import functools
import json
import re
from collections import Counter

import huggingface_hub.constants
import jax
import numpy as np
import onnx
import pytest
import safetensors.numpy

from ovp_jax import ops
from ovp_jax.data import load_dataset
from ovp_jax.errors import InputError
from ovp_jax.models import MODELS, ConvNeXt, MobileNet
from ovp_jax.models.mobilenet import EFFICIENTNET_B0, MOBILENET_V2, MOBILENET_V3_SMALL
from ovp_jax.serving.exporting import export_model
from ovp_jax.serving.formats.timm_format import serialize_checkpoint
from ovp_jax.serving.hub import download_model
from ovp_jax.serving.pretrained import load_pretrained

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def apply_torch_conv(weights, name, x, stride=1):
    kernel = weights[f"{name}.weight"]
    padding = kernel.shape[-1] // 2 * (kernel.shape[-1] % 2)
    groups = x.shape[1] // kernel.shape[1]
    return functional.conv2d(x, kernel, weights.get(f"{name}.bias"), stride, padding, groups=groups)


def apply_torch_mobilenet(weights, x, activation, strided_groups):
    """Runs timm's MobileNetV2 or MobileNetV3, inferring the layers from the names in `weights`."""
    is_v3 = "conv_head.bias" in weights
    convolve = functools.partial(apply_torch_conv, weights)

    def apply_conv_norm(x, conv, norm, stride=1):
        arrays = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(convolve(conv, x, stride), *arrays)

    x = activation(apply_conv_norm(x, "conv_stem", "bn1", 2))
    for block in sorted(name[:10] for name in weights if name.endswith("conv_dw.weight")):
        group, index = map(int, block.split(".")[1:])
        block_activation = functional.relu if is_v3 and group < 2 else activation
        y, norms = x, (f"{block}.bn{number}" for number in (1, 2, 3))
        if group:
            y = block_activation(apply_conv_norm(y, f"{block}.conv_pw", next(norms)))
        stride = 2 if group in strided_groups and index == 0 else 1
        y = block_activation(apply_conv_norm(y, f"{block}.conv_dw", next(norms), stride))
        if f"{block}.se.conv_reduce.bias" in weights:
            gate = convolve(f"{block}.se.conv_reduce", y.mean((2, 3), keepdim=True))
            gate = convolve(f"{block}.se.conv_expand", gate.relu())
            y = y * functional.hardsigmoid(gate)
        y = apply_conv_norm(y, f"{block}.conv_pwl" if group else f"{block}.conv_pw", next(norms))
        x = x + y if x.shape == y.shape else y
    if is_v3:
        x = activation(apply_conv_norm(x, "blocks.5.0.conv", "blocks.5.0.bn1"))
        x = activation(convolve("conv_head", x.mean((2, 3), keepdim=True)))
    else:
        x = activation(apply_conv_norm(x, "conv_head", "bn2"))
    return functional.linear(x.mean((2, 3)), weights["classifier.weight"], weights["classifier.bias"])


def apply_torch_convnext(weights, x):
    convolve = functools.partial(apply_torch_conv, weights)

    def normalize(name, x):
        scale, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(x.movedim(1, -1), scale.shape, scale, bias, 1e-6).movedim(-1, 1)

    x = normalize("stem.1", convolve("stem.0", x, 4))
    for block in sorted(name.removesuffix(".gamma") for name in weights if name.endswith("gamma")):
        if re.fullmatch(r"stages\.[123]\.blocks\.0", block):
            x = convolve(f"{block[:8]}.downsample.1", normalize(f"{block[:8]}.downsample.0", x), 2)
        y = convolve(f"{block}.mlp.fc1", normalize(f"{block}.norm", convolve(f"{block}.conv_dw", x)))
        x = x + convolve(f"{block}.mlp.fc2", functional.gelu(y)) * weights[f"{block}.gamma"][:, None, None]
    x = normalize("head.norm", x.mean((2, 3)))
    return functional.linear(x, weights["head.fc.weight"], weights["head.fc.bias"])


REFERENCES = {
    "timm/mobilenetv2_100.ra_in1k": functools.partial(
        apply_torch_mobilenet, activation=functional.relu6, strided_groups=(1, 2, 3, 5)
    ),
    "timm/mobilenetv3_small_100.lamb_in1k": functools.partial(
        apply_torch_mobilenet, activation=functional.hardswish, strided_groups=(0, 1, 2, 4)
    ),
    "timm/convnext_atto.d2_in1k": apply_torch_convnext,
}


@pytest.fixture(scope="module", params=[*REFERENCES, "timm/efficientnet_b0.ra_in1k"])
def checkpoint(request):
    """Returns a hub checkpoint's name, its directory, and the model loaded from it."""
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 60)
            directory = download_model(request.param, None).parent
    except InputError as error:
        pytest.skip(f"the model hub is unreachable: {error}")
    return request.param, directory, load_pretrained(str(directory))


@pytest.mark.parametrize("checkpoint", REFERENCES, indirect=True)
def test_logits_match_pytorch(checkpoint):
    name, directory, model = checkpoint
    images = np.kron(load_dataset("sample").test.images[:3, ..., 0], np.ones((2, 3), np.uint8))[None]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    arrays = safetensors.numpy.load_file(directory / "model.safetensors")
    inputs = (torch.tensor(images[..., 4:53, 5:79]) / 255 - mean) / std  # crop_pct is 0.875
    expected = REFERENCES[name]({key: torch.tensor(array) for key, array in arrays.items()}, inputs)
    preprocessing = model.spec.preparation.model_copy(update={"image_shape": (56, 84, 3)})
    with ops.use_platform("portable"):  # which compiles fastest
        logits = jax.jit(model.adapter.compute_logits)(
            model.variables, preprocessing(images.transpose(0, 2, 3, 1))
        )
    np.testing.assert_allclose(logits, expected.numpy(), atol=1e-3)


def test_timm_export_reproduces_hub_checkpoint(checkpoint):
    _, directory, model = checkpoint
    files = serialize_checkpoint(model)
    arrays = safetensors.numpy.load(files["model.safetensors"])
    expected_arrays = safetensors.numpy.load_file(directory / "model.safetensors")
    assert arrays.keys() == expected_arrays.keys()
    for name, array in arrays.items():
        assert name.endswith("num_batches_tracked") or np.array_equal(array, expected_arrays[name]), name
    config, expected = json.loads(files["config.json"]), json.loads((directory / "config.json").read_text())
    assert (config["architecture"], config["num_classes"]) == (expected["architecture"], 1000)
    for key, value in config["pretrained_cfg"].items():
        assert value == pytest.approx(expected["pretrained_cfg"][key]), key


@pytest.mark.parametrize(
    "create_network",
    [
        functools.partial(MobileNet, EFFICIENTNET_B0._replace(groups=EFFICIENTNET_B0.groups[:2])),
        functools.partial(ConvNeXt, (1, 1, 1, 1), (40, 80, 160, 320)),
    ],
    ids=["efficientnet", "convnext"],
)
def test_onnx_export_matches_flax(create_network, create_random_model, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "shallow", create_network)
    model = create_random_model("shallow", stem="imagenet", image_shape=(33, 64, 3), width=0.125)
    assert export_model(model, tmp_path / "model.onnx") < 1e-4


def test_onnx_export_fuses_activations(create_random_model, tmp_path, monkeypatch):
    variant = MOBILENET_V3_SMALL._replace(groups=(MOBILENET_V2.groups[0], MOBILENET_V3_SMALL.groups[2][:1]))
    monkeypatch.setitem(MODELS, "shallow", functools.partial(MobileNet, variant))
    model = create_random_model("shallow", stem="imagenet", image_shape=(33, 64, 3), width=0.125)
    assert export_model(model, tmp_path / "model.onnx") < 1e-4
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node)
    assert (counts["Conv"], counts["Clip"], counts["HardSigmoid"]) == (7, 1, 6)
