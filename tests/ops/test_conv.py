"""Tests the fast convolution against `lax.conv_general_dilated`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from ovp_jax.ops import conv_general_dilated, is_cpu_backend
from ovp_jax.ops.cpu.cook_toom import Axis, build_transforms
from ovp_jax.ops.cpu.winograd import convolve_winograd
from ovp_jax.ops.im2col import convolve_im2col, convolve_im2col_channels_first

NHWC = ("NHWC", "HWIO", "NHWC")


def create_random_array(shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), np.float32)


def assert_same_values_and_gradients(fast_conv, lax_conv, x, kernel, tolerance=1e-5):
    def compute_values_and_gradients(convolve, x, kernel, cotangent):
        y, vjp_function = jax.vjp(convolve, x, kernel)
        return convolve(x, kernel), y, *vjp_function(cotangent.astype(y.dtype))

    # The arrays are arguments, because XLA would evaluate a convolution of constants slowly as it compiles.
    results = jax.jit(
        lambda *arrays: [
            compute_values_and_gradients(convolve, *arrays) for convolve in (fast_conv, lax_conv)
        ]
    )(x, kernel, create_random_array(jax.eval_shape(lax_conv, x, kernel).shape))
    for actual, expected in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = np.float64(actual), np.float64(expected)
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def create_axis_strategy(windows, strides):
    paddings = st.tuples(st.integers(0, 2), st.integers(0, 2))
    return st.builds(Axis, st.integers(1, 19), windows, strides, paddings).filter(
        lambda axis: axis.output_size > 0
    )


WINOGRAD_AXES = create_axis_strategy(st.integers(2, 5), st.just(1)) | create_axis_strategy(
    st.just(3), st.just(2)
)


@settings(max_examples=200)
@given(axis=WINOGRAD_AXES)
@example(axis=Axis(2, 3, 1, (1, 1)))
def test_transforms_are_exact_in_float64(axis):
    x, taps = np.float64(create_random_array((axis.size,))), np.float64(create_random_array((axis.window,)))
    input_matrix, kernel_matrix, output_matrix = build_transforms(axis)
    y = np.einsum("opt,pt->o", output_matrix, (input_matrix @ x) * (kernel_matrix @ taps)[:, None])
    np.testing.assert_allclose(y, np.correlate(np.pad(x, axis.padding), taps)[:: axis.stride], atol=1e-12)


def assert_algorithm_matches_lax(algorithm, rows, columns):
    def lax_conv(x, kernel):
        # XLA's own padding gives wrong gradients on a CPU for some paddings of at least the window's size.
        padded = lax.optimization_barrier(jnp.pad(x, (rows.padding, columns.padding, (0, 0), (0, 0))))
        return lax.conv_general_dilated(
            padded, kernel, (rows.stride, columns.stride), "VALID", dimension_numbers=("HWNC", "HWIO", "HWNC")
        )

    x = create_random_array((rows.size, columns.size, 3, 5))
    kernel = create_random_array((rows.window, columns.window, 5, 4))
    assert_same_values_and_gradients(partial(algorithm, axes=(rows, columns)), lax_conv, x, kernel)


@given(rows=WINOGRAD_AXES, columns=WINOGRAD_AXES)
@example(rows=Axis(16, 3, 1, (1, 1)), columns=Axis(15, 3, 1, (1, 1)))
def test_winograd_matches_lax(rows, columns):
    assert_algorithm_matches_lax(convolve_winograd, rows, columns)


@pytest.mark.parametrize("algorithm", [convolve_im2col, convolve_im2col_channels_first])
@given(
    rows=create_axis_strategy(st.integers(1, 4), st.integers(1, 3)),
    columns=create_axis_strategy(st.integers(1, 4), st.integers(1, 3)),
)
def test_im2col_matches_lax(algorithm, rows, columns):
    assert_algorithm_matches_lax(algorithm, rows, columns)


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding"),
    [
        ((37, 2, 2, 64), (3, 3), (1, 1), "SAME"),
        ((37, 4, 4, 512), (3, 3), (1, 1), "SAME"),
        ((16, 7, 5, 64), (3, 3), (1, 1), "SAME"),
        ((16, 28, 13, 64), (3, 3), (1, 1), "VALID"),
        ((2, 32, 32, 64), (3, 3), (1, 1), [(1, 1), (1, 1)]),
        ((16, 9, 12, 64), (5, 2), (1, 1), [(-1, 3), (4, 0)]),
        ((1, 100, 90, 64), (3, 3), (1, 1), "SAME"),
        ((16, 24, 23, 64), (3, 3), (2, 2), "SAME"),
        ((5, 32, 32, 3), (3, 3), (1, 1), "SAME"),
        ((8, 9, 6, 3), (3, 2), (2, 1), "SAME"),
        ((5, 9, 8, 16), (3, 3), (2, 2), "SAME_LOWER"),
        ((5, 9, 8, 16), (1, 1), (2, 2), "SAME"),
        ((1, 1, 1, 16), (3, 3), (1, 1), "SAME"),
    ],
)
def test_conv_general_dilated_matches_lax(shape, window, strides, padding):
    options = {"window_strides": strides, "padding": padding, "dimension_numbers": NHWC}
    fast_conv, lax_conv = (
        partial(convolve, **options) for convolve in (conv_general_dilated, lax.conv_general_dilated)
    )
    x, kernel = create_random_array(shape), create_random_array((*window, shape[-1], 64))
    assert_same_values_and_gradients(fast_conv, lax_conv, x, kernel)
    assert_training_avoids_xla_on_cpu(fast_conv, x, kernel)


def assert_training_avoids_xla_on_cpu(fast_conv, x, kernel):
    if is_cpu_backend():  # otherwise the test would compare XLA with itself
        jaxpr = jax.make_jaxpr(partial(jax.jvp, fast_conv))((x, kernel), (x, kernel))
        assert "conv_general_dilated[" not in str(jaxpr)


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "strides", "padding", "dtype"),
    [
        ((2, 9, 8, 4), (5, 3, 1, 12), (2, 2), "SAME", "float32"),
        ((1, 2, 7, 4), (7, 4, 1, 4), (1, 1), [(3, 3), (1, 2)], "bfloat16"),
        ((2, 11, 5, 4), (2, 4, 1, 4), (3, 1), [(-1, 2), (4, 0)], "float32"),
        ((4, 6, 7, 6), (3, 3, 2, 12), (1, 1), "SAME", "float32"),
        ((2, 9, 4, 6), (2, 1, 3, 4), (2, 2), "SAME", "float32"),
    ],
)
def test_grouped_conv_matches_lax(shape, kernel_shape, strides, padding, dtype):
    fast_conv, lax_conv = create_conv_pair(
        window_strides=strides, padding=padding, feature_group_count=shape[-1] // kernel_shape[2]
    )

    def convolve_in_float32(x, kernel):
        return lax_conv(jnp.float32(x), jnp.float32(kernel)).astype(dtype)

    x, kernel = create_random_array(shape).astype(dtype), create_random_array(kernel_shape).astype(dtype)
    with jax.numpy_dtype_promotion("strict"):
        tolerance = 1e-5 if dtype == "float32" else 1e-3
        assert_same_values_and_gradients(fast_conv, convolve_in_float32, x, kernel, tolerance)
    assert_training_avoids_xla_on_cpu(fast_conv, x, kernel)


def test_depthwise_conv_supports_second_order_vmap_and_shard_map():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    specs = {"in_specs": (PartitionSpec("data"), PartitionSpec()), "out_specs": PartitionSpec("data")}
    x, kernels = create_random_array((mesh.size, 4, 1, 3)), create_random_array((2, 2, 1, 1, 3))

    def compute_gradient_penalty(convolve, kernel):
        gradients = jax.grad(lambda *args: jnp.square(convolve(*args)).sum(), (0, 1))(x, kernel)
        return sum(jnp.square(gradient).sum() for gradient in gradients)

    fast_conv, lax_conv = create_conv_pair(window_strides=(2, 1), feature_group_count=3)
    actual, expected = (
        jax.jit(jax.vmap(jax.grad(partial(compute_gradient_penalty, convolve))))(kernels)
        for convolve in (jax.shard_map(fast_conv, mesh=mesh, **specs), lax_conv)
    )
    assert np.linalg.norm(actual - expected) <= 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(("window", "stride"), [((3, 3), 1), ((3, 2), 2), ((1, 1), 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_outputs_first_kernel_matches_lax(window, stride, dtype, tolerance):
    fast_conv, lax_conv = create_conv_pair(
        window_strides=(stride, stride), dimension_numbers=("HWNC", "OHWI", "HWNC")
    )
    x = create_random_array((9, 10, 2, 7)).astype(dtype)
    kernel = create_random_array((5, *window, 7)).astype(dtype)
    assert_same_values_and_gradients(fast_conv, lax_conv, x, kernel, tolerance)


def create_conv_pair(**options):
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": NHWC} | options
    return partial(conv_general_dilated, **options), partial(lax.conv_general_dilated, **options)


X, KERNEL = create_random_array((32, 4, 3, 32)), create_random_array((3, 3, 32, 32))


def test_conv_supports_nchw_and_preferred_element_type():
    assert_same_values_and_gradients(
        *create_conv_pair(dimension_numbers=None),
        create_random_array((32, 32, 3, 4)),
        create_random_array((48, 32, 3, 2)),
    )
    fast_conv, _ = create_conv_pair(preferred_element_type=jnp.dtype("float32"))
    assert fast_conv(jnp.bfloat16(X), jnp.bfloat16(KERNEL)).dtype == jnp.float32
    with pytest.raises(ValueError, match="feature"):
        fast_conv(X, KERNEL[:, :, :5])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("bfloat16", 1e-3), ("float16", 3e-4), ("float8_e4m3fn", 1e-2)]
)
@pytest.mark.parametrize(
    ("shape", "window", "stride", "uses_winograd"),
    [(X.shape, 3, 1, True), ((32, 16, 16, 64), 3, 2, True), (X.shape, 3, 2, False), (X.shape, 1, 1, False)],
)
@pytest.mark.skipif(not is_cpu_backend(), reason="Other backends use XLA's convolution.")
def test_low_precision_dtypes_are_rounded_once(dtype, tolerance, shape, window, stride, uses_winograd):
    fast_conv, lax_conv = create_conv_pair(window_strides=(stride, stride))

    def convolve_in_float32(x, kernel):
        return lax_conv(jnp.float32(x), jnp.float32(kernel)).astype(dtype)

    x = (create_random_array(shape) / 4).astype(dtype)
    kernel = create_random_array((window, window, shape[-1], 64)).astype(dtype)
    with jax.numpy_dtype_promotion("strict"):
        assert_same_values_and_gradients(fast_conv, convolve_in_float32, x, kernel, tolerance)
    assert (
        "sparse_einsum" in str(jax.make_jaxpr(partial(jax.jvp, fast_conv))((x, kernel), (x, kernel)))
    ) == uses_winograd


def test_conv_supports_empty_vmap():
    fast_conv, _ = create_conv_pair()
    grads = jax.jit(jax.vmap(jax.grad(lambda x: jnp.square(fast_conv(x, KERNEL)).sum())))(X[None][:0])
    assert grads.shape == (0, *X.shape)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jvp(f, (X, KERNEL), (X, -2 * KERNEL))[1],
        lambda f: jax.jvp(jax.grad(lambda k: jnp.square(f(X, k)).sum()), (KERNEL,), (KERNEL,))[1],
        lambda f: jax.vmap(jax.grad(lambda k: jnp.square(f(X, k)).sum()))(jnp.stack([KERNEL, -KERNEL])),
        lambda f: jax.grad(lambda x: jnp.square(jax.vmap(f, (1, None))(x, KERNEL)).sum())(
            jnp.stack([X, -X], 1)
        ),
        lambda f: jax.grad(jax.checkpoint(lambda k: jnp.square(f(X, k)).sum()))(KERNEL),
    ],
    ids=["forward mode", "second order", "vmap", "grad of vmap", "remat"],
)
def test_conv_transformations_match_lax(transform):
    actual, expected = jax.jit(lambda: [transform(convolve) for convolve in create_conv_pair()])()
    assert np.linalg.norm(actual - expected) <= 1e-5 * np.linalg.norm(expected)


def test_conv_supports_shard_map():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    specs = {"in_specs": (PartitionSpec("data"), PartitionSpec()), "out_specs": PartitionSpec("data")}
    fast_conv, lax_conv = create_conv_pair()
    x = create_random_array((32 * mesh.size, 4, 3, 32))
    assert_same_values_and_gradients(jax.shard_map(fast_conv, mesh=mesh, **specs), lax_conv, x, KERNEL)


def test_conv_supports_explicitly_sharded_and_symbolic_batches():
    fast_conv, lax_conv = create_conv_pair()
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        sharded = jax.jit(fast_conv)(jax.device_put(X, NamedSharding(mesh, PartitionSpec("data"))), KERNEL)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 3, 32"), np.float32)
    exported = jax.export.export(jax.jit(fast_conv))(batch, KERNEL).call(X, KERNEL)
    for result in (sharded, exported):
        np.testing.assert_allclose(result, lax_conv(X, KERNEL), atol=1e-3)
