import json

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

from ovp_jax._cli import export
from ovp_jax.errors import InputError
from ovp_jax.serving.exporting import export_model
from ovp_jax.serving.formats.onnx_translation import TRANSLATORS
from ovp_jax.training import train

# The other VGGs and ResNets have the same layers. test_compact_models.py exports a MobileNet.
CASES = {name: {"name": name} for name in ("vgg13", "resnet9", "resnet50")} | {
    "imagenet stem, grayscale as RGB": {
        "name": "resnet18",
        "stem": "imagenet",
        "image_shape": (67, 67, 1),
        "channels": 3,
    },
    "odd non-square size": {"name": "vgg11", "image_shape": (45, 29, 3)},
    "center crop": {"name": "vgg11", "image_shape": (45, 33, 3), "crop_fraction": 0.875},
}


@pytest.mark.parametrize("case", CASES)
def test_exports_match_model_logits(case, create_random_model, tmp_path):
    model = create_random_model(**CASES[case])
    export_model(model, tmp_path / "m.onnx", "onnx")
    export_model(model, tmp_path / "m.stablehlo", "stablehlo")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    exported = jax.export.deserialize(bytearray((tmp_path / "m.stablehlo").read_bytes()))

    images = np.random.default_rng(1).integers(
        256, size=(3, *model.spec.preparation.image_shape), dtype=np.uint8
    )
    expected = jax.jit(model.spec.build_network().apply)(model.variables, model.spec.preparation(images))
    for logits in (session.run(None, {"images": images})[0], exported.call(images)):
        np.testing.assert_allclose(logits, expected, atol=1e-4 * abs(expected).max())
    for names in (session.get_modelmeta().custom_metadata_map["class_names"], exported.fun_name):
        assert json.loads(names) == ["a", "b", "犬"]


def test_factorized_export_has_plain_graph(trained_run, tiny_run_settings, tmp_path):
    train("vgg11", tmp_path / "plain", quiet=True, **tiny_run_settings | {"epochs": 1})
    for name in ("m.onnx", "m.stablehlo"):
        paths = [tmp_path / f"{prefix}{name}" for prefix in "ab"]
        for run_directory, path in zip((trained_run[0], tmp_path / "plain"), paths, strict=True):
            export.main([str(run_directory), "--output", str(path)])
        assert paths[0].read_bytes() != paths[1].read_bytes()
        assert paths[0].stat().st_size == paths[1].stat().st_size
    factorized, plain = (list(onnx.load(tmp_path / f"{prefix}m.onnx").graph.node) for prefix in "ab")
    assert factorized == plain
    assert [node.op_type for node in plain if "images" in node.input] == ["Cast"]
    assert [node.op_type for node in plain[5:8]] == ["Conv", "Relu", "MaxPool"]


def test_export_is_not_written_if_verification_fails(create_random_model, tmp_path, monkeypatch):
    monkeypatch.setitem(TRANSLATORS, "max", lambda builder, node: builder.get_name(node.inputs[0]))
    with pytest.raises(InputError, match="differ"):
        export_model(create_random_model("vgg11"), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_export_verification_bypasses_compilation_cache(trained_run, run_python, tmp_path):
    arguments = ["-m", "ovp_jax.export", trained_run[0], "--output", "m.stablehlo"]
    assert run_python(*arguments, OVP_CACHE_DIR=str(tmp_path / "cache")).returncode == 0
    assert not list((tmp_path / "cache/compiled").glob("jit_call_exported*"))
