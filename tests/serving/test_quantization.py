"""INT8 export: on small ONNX graphs with a known sensitivity, and through the command."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx.numpy_helper import from_array, to_array

from ovp_jax._cli import evaluate, export
from ovp_jax.data import Split, load_dataset
from ovp_jax.errors import InputError
from ovp_jax.serving.quantization import quantize_model, sample_balanced_indices
from ovp_jax.serving.quantization.selection import compute_relative_noise, select_quantized_layers

NETWORK = """
<ir_version: 8, opset_import: ["" : 17], metadata_props: ["class_names": "[0, 1, 2]"]>
network (uint8[batch, 3, 3, 3] images) => (float[batch, 3] logits) {
  pixels = Cast <to = 1> (images)
  x = Sub (pixels, mean)
  first = Conv (x, first_kernel)
  second = Conv (first, second_kernel)
  third = Conv (second, third_kernel)
  depthwise = Conv <group = 8> (third, depthwise_kernel, depthwise_bias)
  %s
  flat = Flatten (y)
  logits = Gemm (flat, head)
}
"""
RELU = "y = Relu (depthwise)"
HARD_SWISH = "gate = HardSigmoid <alpha = 0.1666667, beta = 0.5> (depthwise) y = Mul (depthwise, gate)"
SILU = "gate = Sigmoid (depthwise) y = Mul (gate, depthwise)"
SQUARE_ROOT = "square = Mul (depthwise, depthwise) y = Sqrt (square)"

TRAINING_IMAGES, TEST_IMAGES = np.random.default_rng(0).integers(256, size=(2, 256, 3, 3, 3), dtype=np.uint8)
TRAIN = Split(TRAINING_IMAGES, np.zeros(256, np.int32))


def build_network(activation=RELU, outlier_scale=1, outlier_bias=0):
    """`outlier_scale` scales one channel between the second and third layers, without changing the logits."""
    rng = np.random.default_rng(0)
    first, second, third = (np.linalg.qr(rng.normal(size=(8, 8)))[0][..., None, None] for _ in range(3))
    second[0] *= outlier_scale
    third[:, 0] /= outlier_scale
    weights = {
        "mean": 128,
        "first_kernel": first[:, :3] / 32,
        "second_kernel": second,
        "third_kernel": third,
        "depthwise_kernel": rng.uniform(1, 2, size=(8, 1, 1, 1)),
        "depthwise_bias": [outlier_bias, *[0] * 7],
        "head": rng.normal(size=(72, 3)),
        "projection": rng.normal(size=(3, 3)) / 4,
    }
    proto = onnx.parser.parse_model(NETWORK % activation)
    proto.graph.initializer.extend(from_array(np.asarray(w, np.float32), name) for name, w in weights.items())
    return proto.SerializeToString()


def compute_logits(content, images=TEST_IMAGES):
    return onnxruntime.InferenceSession(content).run(None, {"images": images})[0]


def compute_test_error(quantized, content):
    expected = compute_logits(content)
    return np.mean((compute_logits(quantized.content) - expected) ** 2) / expected.var(axis=0).mean()


def get_int8_kernels(content):
    tensors = onnx.load_from_string(content).graph.initializer
    return [to_array(t) for t in tensors if t.data_type == onnx.TensorProto.INT8 and len(t.dims) > 1]


def test_weights_are_quantized_per_channel_without_saturation():
    quantized = quantize_model(content := build_network(), TRAIN, max_noise=0.01)
    onnx.checker.check_model(quantized.content, full_check=True)
    assert 0 < compute_test_error(quantized, content) < 0.01
    kernels = get_int8_kernels(quantized.content)
    assert len(kernels) == 5
    for kernel in kernels:
        rows = (kernel.T if kernel.ndim == 2 else kernel[..., 0, 0]).astype(int)
        assert all(abs(rows).max(axis=1) >= 63)
        assert 255 * abs(rows[:, :-1:2] + rows[:, 1::2]).max(initial=0) < 2**15
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # selects kernels that cannot saturate
    (expected,) = onnxruntime.InferenceSession(quantized.content, options).run(None, {"images": TEST_IMAGES})
    np.testing.assert_allclose(compute_logits(quantized.content), expected, atol=1e-4)


def test_only_layers_beside_outlier_channel_stay_in_float():
    content = build_network(outlier_scale=1000)
    assert compute_test_error(quantize_model(content, TRAIN, max_noise=np.inf), content) > 0.1
    quantized = quantize_model(content, TRAIN, max_noise=0.01)
    assert [layer.node.name for layer in quantized.float_layers] == ["second", "third"]
    assert len(get_int8_kernels(quantized.content)) == 3
    assert compute_test_error(quantized, content) < 0.01


@pytest.mark.parametrize("activation", [HARD_SWISH, SILU], ids=["hard_swish", "silu"])
def test_saturated_activation_inputs_cost_no_precision(activation):
    content = build_network(activation, outlier_bias=-1000)
    assert compute_test_error(quantize_model(content, TRAIN, max_noise=np.inf), content) < 0.01


def test_product_that_feeds_float_operator_stays_in_float():
    quantized = quantize_model(build_network(SQUARE_ROOT), TRAIN, max_noise=np.inf)
    nodes = onnx.load_from_string(quantized.content).graph.node
    assert [node.op_type for node in nodes if "square" in node.input] == ["Sqrt"]


def test_attention_and_shared_or_transposed_kernels_are_supported():
    block = """
      upsampled = ConvTranspose <group = 8> (depthwise, depthwise_kernel, depthwise_bias)
      shared = Conv (upsampled, second_kernel)
      queries = MatMul (shared, projection)
      weights = Softmax (queries)
      y = MatMul (weights, shared)
    """
    quantized = quantize_model(content := build_network(block), TRAIN, max_noise=np.inf)
    assert [layer.node.name for layer in quantized.layers][-3:] == ["shared", "queries", "logits"]
    assert compute_test_error(quantized, content) < 0.02


def test_too_few_images_or_unreachable_noise_is_rejected():
    with pytest.raises(InputError, match="at least 8 training images, got 7"):
        quantize_model(build_network(), TRAIN.subset(7), max_noise=0.01)
    with pytest.raises(InputError, match="No layer can be quantized"):
        quantize_model(build_network(), TRAIN, max_noise=1e-12)


def test_relative_noise_ignores_logit_shift_and_class_prior():
    reference = np.array([[2.0, -2], [-2, 2]]) + np.array([[50, -50]])
    assert compute_relative_noise(reference + 7, reference) == 0
    assert compute_relative_noise(reference + np.array([[1, -1]]), reference) == 0.25


def test_calibration_sample_includes_rare_classes():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [1000, 500, 4]))
    indices = sample_balanced_indices(labels, 24)
    assert len(set(indices)) == 24
    assert list(np.bincount(labels[indices])) == [10, 10, 4]


def test_command_reports_written_file_and_ignores_test_images(
    trained_run, tiny_run_settings, tmp_path, capsys
):
    data = load_dataset(tiny_run_settings["data"])
    other_test = {"x_test": 255 - data.test.images, "y_test": data.test.labels}
    np.savez(tmp_path / "other.npz", **data.to_arrays() | other_test)
    for name, source in [("other", tmp_path / "other.npz"), ("int8", tiny_run_settings["data"])]:
        capsys.readouterr()
        export.main(
            [str(trained_run[0]), "--precision=int8", f"--data={source}", f"--output={tmp_path / name}"]
        )
    content, output = (tmp_path / "int8").read_bytes(), capsys.readouterr().out
    assert content == (tmp_path / "other").read_bytes()
    accuracy = 100 * np.mean(compute_logits(content, data.test.images).argmax(axis=1) == data.test.labels)
    assert re.search(rf"\nint8 +{len(content) / 1e6:.2f} MB +[\d.]+ ms +{accuracy:.2f}% ", output)
    assert float(re.search(r"\nfloat32 +([\d.]+) MB", output)[1]) > 2 * len(content) / 1e6
    evaluate.main([str(tmp_path / "int8"), "--data", tiny_run_settings["data"]])
    assert f"Test accuracy: {accuracy:.2f}%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output m.onnx --precision int8", "needs --data"),
        ("--output m.onnx --precision int4", "invalid choice"),
        ("--output m.onnx --data sample", "--data applies only with --precision int8"),
        ("--output m.stablehlo --precision int8 --data sample", "needs --format onnx"),
        ("--output m --format timm --precision int8 --data sample", "needs --format onnx"),
        ("--output m.onnx --precision int8 --data sample --max-noise nan", "must be positive"),
        ("--output m.onnx --precision int8 --data sample", "The model has no class"),
    ],
)
def test_invalid_options_write_nothing(arguments, message, trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        export.main([str(trained_run[0]), *arguments.split()])
    assert not list(Path().iterdir())


def test_selection_skips_layer_whose_noise_depends_on_another():
    layers = [SimpleNamespace(index=index, weights=np.ones(1)) for index in range(8)]

    def measure_noise(selected):
        indices = {layer.index for layer in selected}
        return len(indices) + 100 * ({1, 2} <= indices)

    selected, noise = select_quantized_layers(layers, measure_noise, lambda layer: layer.index, 6.5)
    assert ([layer.index for layer in selected], noise) == ([0, 1, 3, 4, 5, 6], 6)
