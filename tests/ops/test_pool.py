import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from ovp_jax import ops


@pytest.mark.parametrize("layout", ["HWNC", "NHWC"])
@pytest.mark.parametrize("size", [(4, 4), (7, 2), (6, 9)])
def test_max_pool_matches_flax_with_ties(size, layout, monkeypatch):
    monkeypatch.setattr("ovp_jax.ops.layout.get_native_layout", lambda: layout)
    x = np.random.default_rng(0).integers(3, size=(3, *size, 2)).astype(np.float32)

    def compute_value_and_gradient(pool):
        y, vjp_function = jax.vjp(pool, x)
        return y, vjp_function(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape))

    actual = compute_value_and_gradient(
        lambda x: jnp.moveaxis(ops.max_pool(ops.to_native_layout(x)), ops.get_spatial_axes(), (1, 2))
    )
    chex.assert_trees_all_equal(actual, compute_value_and_gradient(lambda x: nn.max_pool(x, (2, 2), (2, 2))))
