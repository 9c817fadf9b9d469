"""User-defined models and optimizers, from training to serving."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import onnxruntime
import optax
import pytest
from flax import linen as nn
from flax import nnx
from PIL import Image

from ovp_jax import load_model, summarize
from ovp_jax._cli import evaluate, export, predict, study
from ovp_jax._utils.user_code import import_factory
from ovp_jax.config import load_config
from ovp_jax.errors import InputError
from ovp_jax.experiments import run_study
from ovp_jax.models import definition
from ovp_jax.training import restore, train
from ovp_jax.training.factories import Factories
from ovp_jax.training.fine_tuning import reset_classifier
from ovp_jax.training.task import SourceCache, load_task

SOURCE = """
from flax import linen as nn
from flax import nnx
from user_model_sizes import FEATURES

class LinenNet(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(FEATURES, (3, 3), strides=7, name="stem")(x))
        return nn.Dense(self.num_classes)(x.reshape(x.shape[0], -1))

class NnxNet(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.convs = nnx.List([nnx.Conv(3, 3, (2, 2), 4, rngs=rngs), nnx.Conv(3, 4, (2, 2), rngs=rngs)])
        self.norm, self.dropout = nnx.BatchNorm(FEATURES, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(FEATURES, num_classes, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.convs[1](self.convs[0](x))))
        return self.head(self.dropout(x.mean((1, 2))))
"""


def write_source(directory, old="", new=""):
    """Writes `SOURCE` with `old` replaced by `new`, and the sibling that it imports. Returns its path."""
    directory.mkdir(exist_ok=True)
    (directory / "user_model_sizes.py").write_text("FEATURES = 4")
    (directory / "nets.py").write_text(SOURCE.replace(old, new))
    return directory / "nets.py"


def create_adam(schedule, weight_decay):
    return optax.adamw(schedule, weight_decay=weight_decay)


@pytest.fixture(autouse=True)
def isolated_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # restores `sys.path` afterwards


@pytest.fixture(scope="module")
def settings(tiny_run_settings):
    return {"data": tiny_run_settings["data"], "epochs": 2, "batch_size": 35, "lr": 0.02}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def studies(source, settings, format_flags, tmp_path_factory):
    """The plan, and the directory of a finished study for each model."""
    root = tmp_path_factory.mktemp("studies")
    (root / "plan.toml").write_text('seeds = 1\n[arms]\nauto = { method = "auto" }')
    for name in ("LinenNet", "NnxNet"):
        options = {"config": root / "plan.toml", "workdir": root / name, "model": f"{source}:{name}"}
        study.main(format_flags(options | settings))
    return root


def get_run_directory(studies, name):
    (directory,) = (studies / name).glob(f"runs/{name}_*/seed0")
    return directory


def compute_reference_logits(factory, model, images):
    """Applies the user's module with Flax alone."""
    preprocessing = model.spec.preparation
    inputs = ((images - np.array(preprocessing.mean)) / np.array(preprocessing.std)).astype(np.float32)
    if not issubclass(factory, nnx.Module):
        return jax.jit(factory(3).apply)(model.variables, inputs)
    module = nnx.eval_shape(lambda: factory(3, nnx.Rngs(0)))
    for collection in model.variables.values():
        nnx.update(module, nnx.restore_int_paths(collection))
    module.eval()
    return jax.jit(lambda inputs: module(inputs))(inputs)


@pytest.mark.parametrize("name", ["LinenNet", "NnxNet"])
def test_study_to_onnx(name, studies, source, settings, capsys):
    directory, factory = get_run_directory(studies, name), import_factory(f"{source}:{name}")
    arguments, data = [str(directory), f"--model={source}:{name}"], np.load(settings["data"])
    model = load_model(directory, model=factory)
    expected = np.asarray(compute_reference_logits(factory, model, data["x_test"]))

    export.main([*arguments, "--output=model.onnx"])
    session = onnxruntime.InferenceSession("model.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: data["x_test"]})
    np.testing.assert_allclose(logits, expected, atol=1e-4)

    accuracy = 100 * np.mean(expected.argmax(axis=1) == data["y_test"])
    result = json.loads((directory / "result.json").read_text())
    assert result["accuracy"][-1] == pytest.approx(accuracy, abs=1e-3)
    evaluate.main([*arguments, f"--data={settings['data']}", "--output=confusion.png"])
    assert f"Test accuracy: {accuracy:.2f}%" in capsys.readouterr().out

    Image.fromarray(data["x_test"][0]).save("image.png")
    predict.main([*arguments, "image.png"])
    probability = float(capsys.readouterr().out.split()[-1])
    assert probability == pytest.approx(np.exp(expected[0]).max() / np.exp(expected[0]).sum(), abs=1e-4)


def test_resume_is_exact_and_checks_definitions(source, settings, tmp_path):
    model = f"{source}:NnxNet"
    options = settings | {"method": "auto", "layers": "convs/1", "optimizer": create_adam, "quiet": True}
    expected = train("vgg11", "uninterrupted", **options, model=import_factory(model))
    assert [path for path, layer in summarize(expected.params).items() if layer.method] == ["convs/1/kernel"]
    train("vgg11", "run", **options | {"epochs": 1}, model=model)

    changed = write_source(tmp_path / "changed", "Dropout(0.25", "Dropout(0.5")
    load_model("run", model=f"{changed}:NnxNet")  # inference is unchanged
    with pytest.raises(InputError, match=r"The model of run .* its computation differs"):
        train("vgg11", "run", **options, model=f"{changed}:NnxNet")
    with pytest.raises(InputError, match="its optimizer is <create_adam>, not sgd"):
        train("vgg11", "run", **options | {"optimizer": "sgd"}, model=model)
    with pytest.raises(InputError, match="Pass it as optimizer"):
        restore("run", model=model)
    with pytest.raises(InputError, match=r"The optimizer of run .* its computation differs"):
        restore(
            "run",
            model=model,
            optimizer=lambda lr, weight_decay: optax.adamw(lr, 0.5, weight_decay=weight_decay),
        )

    moved_source = write_source(tmp_path / "moved", "class NnxNet", "# A comment.\n\n\nclass NnxNet")
    train("vgg11", "run", **options, model=f"{moved_source}:NnxNet")
    resumed = restore("run", model=model, optimizer=create_adam)
    chex.assert_trees_all_equal(jax.tree.leaves(resumed), jax.tree.leaves(expected))


def test_study_rejects_changed_model(studies, settings, tmp_path):
    shutil.copytree(studies / "LinenNet", "study")
    model = f"{write_source(tmp_path / 'changed', 'nn.relu', 'nn.gelu')}:LinenNet"
    with pytest.raises(InputError, match="its computation differs"):
        run_study(studies / "plan.toml", "study", model=model, **settings)


def test_stored_files_never_import_code(studies, settings, monkeypatch):
    directory = get_run_directory(studies, "LinenNet")
    monkeypatch.setattr("ovp_jax._utils.user_code._run_file", lambda path: pytest.fail(f"imported {path}"))
    with pytest.raises(InputError, match=r"nets\.py:LinenNet, but not its code\. Pass --model"):
        load_model(directory)
    with pytest.raises(InputError, match="but not its code"):
        train("vgg11", pretrained=str(directory), **settings)


def test_load_model_compares_definitions(studies, tmp_path, monkeypatch, caplog):
    directory = get_run_directory(studies, "LinenNet")
    strided = f"{write_source(tmp_path / 'strided', 'strides=7', 'strides=8')}:LinenNet"  # the same shapes
    renamed = f"{write_source(tmp_path / 'renamed', 'stem', 'first')}:LinenNet"
    with pytest.raises(InputError, match="its computation differs"):
        load_model(directory, model=strided)
    monkeypatch.setattr(definition, "_get_environment", lambda: "jax 99")
    load_model(directory, model=strided)
    assert "its trace with jax 99 differs" in caplog.text
    with pytest.raises(InputError, match="names or shapes of its arrays differ"):
        load_model(directory, model=renamed)


def test_pretrained_user_model_keeps_backbone(studies, source, settings):
    directory = get_run_directory(studies, "NnxNet")
    task = load_task(load_config("finetune", pretrained=str(directory), model=f"{source}:NnxNet", **settings))
    spec = task.spec.model_copy(update={"class_names": ("a", "b")})
    variables = reset_classifier(task.pretrained, spec, jax.random.key(0))
    assert variables["params"]["head"]["kernel"].shape == (4, 2)
    assert variables["params"]["head"]["kernel"].all()  # zero would be NaN in a cosine classifier
    chex.assert_trees_all_equal(variables["params"]["convs"], task.pretrained.variables["params"]["convs"])


@pytest.mark.parametrize(
    ("old", "new", "overrides", "message"),
    [
        ("import nnx", "import nnx +", {}, r"SyntaxError at \S+nets.py:3"),
        ("import FEATURES", "import OTHER", {}, r"ImportError at \S+nets.py:4"),
        ("nn.relu", "nn.rleu", {}, r"AttributeError at \S+nets.py:11"),
        ("x.shape[0], -1", "7, 7", {}, r"TypeError at \S+nets.py:12"),
        ("nn.relu", "nn.BatchNorm(False)", {}, "updates its batch_stats in inference mode"),
        ("self.num_classes", "5", {}, r"\(2, 3\), but returned shape \(2, 5\)"),
        ("class LinenNet", "class LinenNet2", {}, "Did you mean 'LinenNet2'"),
        ("class NnxNet", "LinenNet = LinenNet(3)\nclass NnxNet", {}, "must be a class or function"),
        ("class NnxNet", "LinenNet = lambda: 1\nclass NnxNet", {}, "must return a Linen or NNX module"),
        ("", "", {"layers": "block"}, "matches layers='block'.*stem/kernel"),
        ("", "", {"dense_layers": "mlp"}, "matches no dense layer"),
        ("", "", {"layers": "("}, "should be a regex"),
        ("", "", {"width": 0.5}, "width=0.5 applies only to a built-in model"),
        ("", "", {"stages": "C1"}, "Use layers"),
        ("", "", {"precision": "bfloat16"}, "needs a dtype parameter"),
        ("", "", {"optimizer": create_adam, "momentum": 0.5}, "applies only to a built-in optimizer"),
        ("", "", {"optimizer": optax.adamw}, "not an optax constructor"),
        ("", "", {"optimizer": optax.adam(0.1)}, "not an optax constructor or transformation"),
        ("", "", {"optimizer": lambda schedule, weight_decay: None}, "must return an optax transformation"),
    ],
)
def test_invalid_model_is_rejected_before_training(old, new, overrides, message, settings, tmp_path):
    model = f"{write_source(tmp_path, old, new)}:LinenNet"
    with pytest.raises(InputError, match=message) as error:
        train("vgg11_tqrd", "run", model=model, **settings | overrides)
    assert "\n" not in str(error.value)
    assert not Path("run").exists()


def test_mutated_factory_is_traced_again(settings):
    @dataclasses.dataclass
    class Builder:  # is unhashable
        features: int

        def __call__(self, num_classes):
            return nn.Sequential([nn.Conv(self.features, (1, 1)), lambda x: x[:, 0, 0, :num_classes]])

    builder, config = Builder(4), load_config("vgg11", model="<Builder>", **settings)
    for builder.features in (4, 5):
        task = load_task(config, sources=SourceCache(Factories(builder)))
        assert task.adapter.get_variable_shapes()["params"]["layers_0"]["bias"].shape == (builder.features,)


def test_preset_settings_of_built_in_model_are_reset():
    config = load_config("custom", model="package.module:Net")
    assert (config.width, config.stem, config.lr) == (1, "small", 0.008)
    assert re.fullmatch(r"Net_whitened-\w{8}", config.get_run_name())


def test_import_factory_resolves_packages_and_siblings(tmp_path):
    for index in range(2):
        package = tmp_path / f"project{index}" / "user_package"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "sizes.py").write_text(f"SIZE = {index}")
        (package / "net.py").write_text("from .sizes import SIZE\nget_size = lambda: SIZE")
        assert import_factory(f"{package}/net.py:get_size")() == index
    assert import_factory("user_package.net:get_size")() == 1


@pytest.mark.parametrize("name", ["LinenNet", "NnxNet"])
def test_example_models_are_valid(name, settings):
    model = f"{Path(__file__).parents[1] / 'examples/own_model.py'}:{name}"
    adapter = load_task(load_config("quickstart", model=model, **settings)).adapter
    assert adapter.classifier_paths == ("head/bias", "head/kernel")
