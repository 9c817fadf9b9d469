"""Tests the GPU formulations on any available device."""

import chex
import jax
import numpy as np
import pytest

from ovp_jax import ops

pytestmark = pytest.mark.usefixtures("gpu_platform")


def create_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize(("rank", "tap_count"), [(1, 1), (4, 9), (9, 9), (15, 25)])
def test_mix_taps_matches_numpy(rank, tap_count):
    shapes = (rank, tap_count), (rank, 3, 5)
    matrix, factor, matrix_tangent, factor_tangent, cotangent = create_arrays(*shapes * 2, (tap_count, 3, 5))

    def compute_einsum(subscripts, *arrays):
        return np.einsum(subscripts, *arrays, dtype=np.float64)

    expected = (
        compute_einsum("kt,kio->tio", matrix, factor),
        compute_einsum("kt,kio->tio", matrix_tangent, factor)
        + compute_einsum("kt,kio->tio", matrix, factor_tangent),
        compute_einsum("tio,kio->kt", cotangent, factor),
        compute_einsum("kt,tio->kio", matrix, cotangent),
    )

    @jax.jit
    def compute_values_and_gradients():
        product, tangent = jax.jvp(ops.mix_taps, (matrix, factor), (matrix_tangent, factor_tangent))
        return product, tangent, *jax.vjp(ops.mix_taps, matrix, factor)[1](cotangent)

    chex.assert_trees_all_close(compute_values_and_gradients(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "window", "strides", "padding"),
    [((2, 2), (3, 3), (1, 1), "SAME"), ((3, 2), (5, 3), (2, 1), [(3, 1), (0, 2)])],
)
def test_input_smaller_than_window_matches_lax(size, window, strides, padding):
    x, kernel = create_arrays((2, *size, 3), (*window, 3, 4))

    def compute_values_and_gradients(convolve):
        def apply_conv(x, kernel):
            return convolve(x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))

        y, vjp_function = jax.vjp(apply_conv, x, kernel)
        return y, vjp_function(y)

    fast_conv, lax_conv = ops.conv_general_dilated, jax.lax.conv_general_dilated
    assert "conv_general_dilated" not in str(
        jax.make_jaxpr(lambda: compute_values_and_gradients(fast_conv))()
    )
    chex.assert_trees_all_close(
        compute_values_and_gradients(fast_conv), compute_values_and_gradients(lax_conv), atol=1e-4, rtol=1e-5
    )
