"""Tests the export of users' modules and functions against their own forward pass."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

from ovp_jax import FactorizedConv, collapse_params, factorize_params
from ovp_jax.errors import InputError
from ovp_jax.serving.exporting import export_model

SHAPE = (9, 8, 4)
ACTIVATIONS = [
    nn.relu,
    nn.relu6,
    nn.leaky_relu,
    nn.elu,
    nn.gelu,
    partial(nn.gelu, approximate=False),
    nn.silu,
]
ACTIVATIONS += [nn.sigmoid, nn.tanh, nn.hard_swish, nn.hard_sigmoid, nn.softplus, nn.softmax, jax.nn.mish]


class Network(nn.Module):
    forward: object

    @nn.compact
    def __call__(self, x, train):
        assert train is False
        return self.forward(x)


def flatten_features(x):
    return x.reshape(x.shape[0], -1)


def concatenate_outputs(*outputs):
    return jnp.concatenate([flatten_features(output) for output in outputs], axis=1)


def apply_batch_norm(x):
    return nn.BatchNorm(use_running_average=True)(x)


def apply_plain_cnn(x):
    x = nn.max_pool(nn.relu(apply_batch_norm(FactorizedConv(6, (3, 3))(x))), (2, 2), (2, 2), "SAME")
    x = nn.silu(apply_batch_norm(nn.Conv(6, (3, 3), feature_group_count=6)(x)))
    gate = nn.sigmoid(nn.Dense(6)(x.mean((1, 2))))[:, None, None]
    x = jnp.concatenate([x * gate, nn.GroupNorm(2)(x)], axis=-1)
    x = nn.avg_pool(nn.LayerNorm()(nn.Conv(5, (1, 1))(x)), (2, 2))
    return nn.Dense(3)(nn.relu(apply_batch_norm(nn.Dense(7)(flatten_features(x)))))


def apply_convolutions(x):
    return concatenate_outputs(
        nn.Conv(6, (3, 2), strides=(2, 1), feature_group_count=2)(x),
        nn.Conv(2, (3, 3), kernel_dilation=(2, 3), padding=((-1, 2), (3, 0)))(x),
        nn.Conv(2, (5, 3), padding="CIRCULAR")(x),
        nn.Conv(2, (5, 3), padding="REFLECT")(x),
        nn.Conv(4, (3, 3), input_dilation=2, padding=((1, 4), (0, 2)), feature_group_count=2)(x),
        apply_batch_norm(nn.ConvTranspose(2, (3, 4), (2, 2))(x)),
        nn.ConvTranspose(2, (2, 2), (3, 2), "VALID", kernel_dilation=(1, 2), transpose_kernel=True)(x),
        nn.max_pool(nn.ConvTranspose(2, (3,), (2,))(nn.Conv(3, (3,))(x[:, 1])), (2,)),
    )


def apply_activations(x):
    x = 4 * nn.Conv(4, (1, 1))(x)
    return jnp.concatenate([activation(x) for activation in ACTIVATIONS], axis=-1)


def apply_pools_and_norms(x):
    y = nn.Conv(4, (1, 1))(x)
    return concatenate_outputs(
        nn.max_pool(x, (3, 3), (2, 2), "SAME"),
        nn.max_pool(y, (2, 2), (1, 2), ((0, 1), (1, 0))),
        nn.avg_pool(y, (3, 2), (2, 2), "SAME"),
        nn.avg_pool(y, (3, 3), (2, 2), "SAME", count_include_pad=False),
        y.max((1, 2)) + y.min(1).sum(1) + y.mean((1, 2), keepdims=True)[:, 0, 0],
        jax.nn.logsumexp(y, 1),
        nn.RMSNorm()(y),
        nn.InstanceNorm()(y),
        nn.GroupNorm(2, use_fast_variance=False)(y),
    )


def apply_indexing(x):
    x = nn.Conv(4, (1, 1))(x)
    low, high = jnp.split(x, [1], axis=-1)
    return concatenate_outputs(
        low * high,
        x[:, ::2, 1:],
        x[:, ::-1, -1, 1:3],
        x[..., np.array([3, 0, 0])],
        jnp.stack([x, -x], axis=2),
        jnp.pad(x, [(0, 0), (1, 0), (0, 2), (1, 1)], constant_values=2),
        jax.image.resize(x, (x.shape[0], 18, 12, 4), "nearest"),
        jax.image.resize(x, (x.shape[0], 5, 16, 4), "bilinear"),
        x.reshape(-1, 9, 8, 2, 2).swapaxes(3, 4),
        jnp.pad(x, [(0, 0), (2, 0), (0, 1), (0, 0)], "edge"),
        jnp.unstack(x, axis=3)[2],
        x - x.mean(0, keepdims=True),
    )


def apply_attention(x):
    tokens = nn.remat(nn.Dense)(4)(x).reshape(x.shape[0], -1, 4)
    tokens = jnp.concatenate([jnp.tile(jnp.arange(4.0), (x.shape[0], 1, 1)), tokens], axis=1)
    return nn.MultiHeadAttention(2)(tokens)[:, 0]


def apply_unfoldable_maps(x):
    y, row_scales = nn.Conv(4, (3, 3))(x), jnp.arange(1.0, 10).reshape(1, 9, 1, 1)
    return concatenate_outputs(
        apply_batch_norm(y) + y,
        apply_batch_norm(nn.relu(nn.Conv(4, (1, 1))(x))),
        nn.Conv(9, (1, 1))(x) * row_scales,
        nn.Conv(1, (1, 1))(x) * jnp.arange(3.0).reshape(1, 1, 1, 3),
        1 - nn.Conv(2, (1, 1), use_bias=False)(x),
        1 / (nn.Conv(2, (1, 1))(x) + 20),
        (nn.Dense(2, use_bias=False)(x) - 3) / 5,
    )


def create_variables(module, shape=SHAPE):
    """Returns variables that are far from their initial values. Scales have both signs."""
    rng = np.random.default_rng(0)

    def sample_array(path, leaf):
        values = rng.normal(size=leaf.shape) / np.prod(leaf.shape[:-1]) ** 0.5
        return np.float32(abs(values) + 0.5 if path[-1].key == "var" else values)

    shapes = jax.eval_shape(partial(module.init, train=False), jax.random.key(0), np.zeros((1, *shape), "f"))
    return jax.tree.map_with_path(sample_array, shapes)


def assert_export_matches(path, forward, tolerance=1e-5):
    """Compares at batch size 3, which differs from that of the export's own verification."""
    images = np.random.default_rng(1).standard_normal((3, *SHAPE), np.float32)
    if path.suffix == ".onnx":
        onnx.checker.check_model(path, full_check=True)
        (outputs,) = onnxruntime.InferenceSession(path).run(None, {"images": images})
    else:
        outputs = jax.export.deserialize(bytearray(path.read_bytes())).call(images)
    expected = np.float32(jax.jit(forward)(images))
    assert outputs.dtype == np.float32
    np.testing.assert_allclose(outputs, expected, atol=tolerance * abs(expected).max())


def export_network(forward, path, tolerance=1e-5):
    module = Network(forward)
    variables = create_variables(module)
    export_model(module, path, variables=variables, input_shape=SHAPE)
    assert_export_matches(path, partial(module.apply, variables, train=False), tolerance)


@pytest.mark.parametrize(
    "forward",
    [
        apply_convolutions,
        apply_activations,
        apply_pools_and_norms,
        apply_indexing,
        apply_attention,
        apply_unfoldable_maps,
    ],
)
def test_onnx_matches_flax(forward, tmp_path):
    export_network(forward, tmp_path / "m.onnx")


def test_onnx_folds_batch_norm_and_transposes_only_its_input(tmp_path):
    export_network(apply_plain_cnn, tmp_path / "m.onnx")
    operators = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert operators[:6] == ["Transpose", "Conv", "Relu", "MaxPool", "Conv", "Sigmoid"]
    assert operators[-5:] == ["AveragePool", "Reshape", "Gemm", "Relu", "Gemm"]
    assert operators.count("Transpose") == 1


def test_onnx_stores_shared_kernels_once(tmp_path):
    def apply_layers_twice(x):
        convolution, dense = nn.Conv(4, (3, 3)), nn.Dense(4, use_bias=False)
        return dense(convolution(dense(convolution(x))))

    export_network(apply_layers_twice, tmp_path / "m.onnx")
    shapes = [tuple(tensor.dims) for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer]
    assert sorted(shape for shape in shapes if len(shape) > 1) == [(4, 4), (4, 4, 3, 3)]


def test_stablehlo_has_standard_operations(tmp_path):
    export_network(apply_plain_cnn, tmp_path / "m.stablehlo")
    text = jax.export.deserialize(bytearray((tmp_path / "m.stablehlo").read_bytes())).mlir_module()
    assert set(re.findall(r"dim_numbers = (\[.*?->\[.*?\])", text)) == {
        "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"
    }
    assert "optimization_barrier" not in text


@pytest.mark.parametrize("name", ["m.onnx", "m.stablehlo"])
def test_model_that_calls_len_has_dynamic_batch_size(name, tmp_path):
    export_network(
        lambda x: nn.Dense(2)(nn.elu(nn.Conv(2, (3, 3))(x))[:, ::2].reshape(len(x), -1)), tmp_path / name
    )


def test_stablehlo_supports_loops_and_input_dependent_indices(tmp_path):
    def apply_layers(x):
        x, _ = lax.scan(lambda y, _: (jnp.sin(y), None), nn.Dense(4)(flatten_features(x)), length=2)
        return jnp.take_along_axis(x, x.argmin(axis=1, keepdims=True), axis=1)

    export_network(apply_layers, tmp_path / "m.stablehlo")


def test_bfloat16_model_exports_in_float32(tmp_path):
    def apply_layers(x, dtype):
        x = nn.Conv(8, (3, 3), dtype=dtype)(x.astype(dtype))
        return nn.Dense(3, dtype=dtype)(nn.relu(nn.LayerNorm(dtype=dtype)(x)).mean((1, 2)))

    module, float32_module = (
        Network(partial(apply_layers, dtype=dtype)) for dtype in ("bfloat16", "float32")
    )
    variables = create_variables(module)
    export_model(module, tmp_path / "m.onnx", variables=variables, input_shape=SHAPE)
    assert_export_matches(tmp_path / "m.onnx", partial(float32_module.apply, variables, train=False))


def test_nnx_module_exports_in_evaluation_mode_and_is_unchanged(tmp_path):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(4, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    model.layers[1].mean[...] = np.arange(4, dtype=np.float32)
    factorized = jax.jit(factorize_params)(model)
    export_model(factorized, tmp_path / "m.onnx", input_shape=SHAPE)
    assert not factorized.layers[2].deterministic
    model.eval()
    assert_export_matches(tmp_path / "m.onnx", lambda images: model(images))


class LinenWithModeAttribute(nn.Module):
    training: bool = True

    def __call__(self, x):
        return 2 * x if self.training else -x


class NnxWithModeAttribute(nnx.Module):
    def __init__(self):
        self.training = True

    def __call__(self, x):
        return 2 * x if self.training else -x


@pytest.mark.parametrize(
    ("module", "variables"), [(LinenWithModeAttribute(), {}), (NnxWithModeAttribute(), None)]
)
def test_export_sets_mode_attribute_on_copy(module, variables, tmp_path):
    export_model(module, tmp_path / "m.onnx", variables=variables, input_shape=SHAPE)
    assert module.training
    assert_export_matches(tmp_path / "m.onnx", jnp.negative)


def test_function_receives_collapsed_variables(tmp_path):
    layer = FactorizedConv(2, (3, 3))
    variables = jax.tree.map(
        lambda leaf: np.random.default_rng(0).standard_normal(leaf.shape, np.float32),
        jax.eval_shape(layer.init, jax.random.key(0), np.zeros((1, *SHAPE), "f")),
    )
    apply = nn.Conv(2, (3, 3)).apply
    export_model(apply, tmp_path / "m.onnx", variables=variables, input_shape=SHAPE)
    assert_export_matches(tmp_path / "m.onnx", lambda images: apply(collapse_params(variables), images))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda _, x: lax.cumsum(x, 1), {}, "primitive 'cumsum'"),
        (lambda _, x: x[:1], {}, "with .* the batch axis"),
        (lambda _, x: x * len(x), {}, "differ"),
        (lambda _, x: x.sum((1, 2, 3)) + np.arange(len(x)), {}, "dynamic batch size"),
        (lambda _, x: lax.scan(lambda y, _: (-y, None), x, length=2)[0] * len(x), {}, r"'scan'.*len\(x\)"),
        (lambda _, x: -x.astype("uint8"), {}, "format='onnx'. InvalidGraph: .*Neg"),
        (lambda _, x: jax.pure_callback(np.sin, x, x), {"format": "stablehlo"}, "'stablehlo'.*callback"),
        (lambda _, x: jnp.log(x), {}, "returns NaN or infinity"),
        (lambda _, x: (x, x), {}, "one array, got a tuple"),
        (lambda _, x: x @ np.ones((5, 2)), {}, r"inputs of shape \(4, 9, 8, 4\)"),
        (nn.Dense(2), {"variables": None}, "needs variables"),
        (nn.Dense(2), {"input_shape": None}, "input_shape must be"),
        ("runs/first", {}, "model must be"),
    ],
)
def test_export_rejects_invalid_model(model, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_model(model, tmp_path / "m.onnx", **{"variables": {}, "input_shape": SHAPE} | options)
    assert not list(tmp_path.iterdir())
