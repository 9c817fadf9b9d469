"""Tests `sparse_einsum` against NumPy's dense `einsum`."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ovp_jax.ops.cpu.sparse import sparse_einsum

SIZES = {"a": 3, "t": 2, "h": 5, "w": 4}


def create_permutation_strategy(axes):
    return st.permutations(axes).map("".join)


@given(
    constant_axes=create_permutation_strategy("ath"),
    input_axes=create_permutation_strategy("hw"),
    output_axes=create_permutation_strategy("atw"),
    sparsity=st.sampled_from([0.0, 0.6, 1.0]),
)
def test_sparse_einsum_and_transpose_match_numpy(constant_axes, input_axes, output_axes, sparsity):
    rng = np.random.default_rng(0)
    constant, x, cotangent = (
        rng.normal(size=[*(SIZES[axis] for axis in axes), *trailing_shape]).astype(np.float32)
        for axes, trailing_shape in [(constant_axes, ()), (input_axes, (2, 3)), (output_axes, (2, 3))]
    )
    constant[rng.random(constant.shape) < sparsity] = 0

    y, vjp_function = jax.vjp(
        lambda x: sparse_einsum(f"{constant_axes},{input_axes}->{output_axes}", constant, x, x.dtype), x
    )
    np.testing.assert_allclose(
        y, np.einsum(f"{constant_axes},{input_axes}nc->{output_axes}nc", constant, x), atol=1e-5
    )
    expected = np.einsum(f"{constant_axes},{output_axes}nc->{input_axes}nc", constant, cotangent)
    np.testing.assert_allclose(vjp_function(cotangent)[0], expected, atol=1e-5)
