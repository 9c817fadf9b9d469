import re

import chex
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from ovp_jax import collapse_params, factorize_params


@pytest.fixture
def params():
    shapes = {"stem": (3, 3, 2, 4), "deep": (1, 1, 4, 4), "head": (4, 2)}
    random = np.random.default_rng(0)
    return {
        name: {"kernel": jnp.float32(random.normal(size=shape)), "bias": jnp.ones(shape[-1])}
        for name, shape in shapes.items()
    }


def get_factorized_layer_names(tree):
    return {name for name, layer in tree.items() if not hasattr(layer["kernel"], "shape")}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (None, {"stem", "deep"}),
        ("^stem", {"stem"}),
        (re.compile("e"), {"stem", "deep"}),
        (lambda path, kernel: kernel.shape[0] == 1, {"deep"}),
    ],
)
def test_where_selects_kernels(params, where, expected):
    tree = factorize_params(params, where=where)
    assert get_factorized_layer_names(tree) == expected
    assert not get_factorized_layer_names(params)
    chex.assert_trees_all_close(collapse_params(tree), params, atol=1e-5)


def test_default_selection_skips_other_ranks_with_warning(params):
    params["signal"] = {"kernel": jnp.ones((5, 2, 3))}
    with pytest.warns(UserWarning, match=r"signal/kernel \(5, 2, 3\)"):
        assert "signal" not in get_factorized_layer_names(factorize_params(params))
    assert get_factorized_layer_names(factorize_params(params, where="signal")) == {"signal"}


def test_factorize_and_collapse_are_idempotent(params):
    factorized = factorize_params(params)
    chex.assert_trees_all_equal(factorize_params(factorized), factorized)
    chex.assert_trees_all_equal(collapse_params(params), params)
    chex.assert_trees_all_close(collapse_params({"ovp_net": factorized}), {"ovp_net": params}, atol=1e-5)
    converted = factorize_params(factorized, "rsvd")
    assert list(converted["stem"]["kernel"]) == ["ovp_rsvd"]
    chex.assert_trees_all_close(collapse_params(converted), params, atol=1e-5)


def test_invalid_arguments_raise(params):
    with pytest.raises(ValueError, match="Did you mean 'tqrd'"):
        factorize_params(params, "tqr")
    with pytest.raises(ValueError, match=r"where='Conv'.*stem/kernel"):
        factorize_params(params, where="Conv")
    with pytest.raises(ValueError, match=r"Invalid regex '\*stem' in `where`"):
        factorize_params(params, where="*stem")
    with pytest.raises(ValueError, match="floating point"):
        factorize_params(jax.tree.map(jnp.int32, params))
    with pytest.raises(ValueError, match="No kernel to factorize"):
        factorize_params({"head": params["head"]})
    with pytest.raises(ValueError, match="Unknown method 'magic'"):
        collapse_params({"kernel": {"ovp_magic": {"q": jnp.ones(3)}}})


@pytest.mark.parametrize(
    "shapes",
    [
        {"q": (9, 2, 4), "r": (8, 3, 3)},
        {"q": (9, 8, 8), "r": (9, 5, 5)},
        {"q": (9, 8), "r": (9, 9)},
        {"q": (9, 4, 4)},
        {"q": (2, 9, 4, 4), "r": (3, 9, 3, 3)},
    ],
)
def test_invalid_factor_shapes_raise(shapes):
    factors = {name: jnp.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(ValueError, match=r"stem/kernel has factor shapes.*factorize_params"):
        collapse_params({"stem": {"kernel": {"ovp_tqrd": factors}}})


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_round_trip_supports_mapping_over_stacked_trees(params, transform):
    stacked = jax.tree.map(
        lambda leaf: jnp.stack([leaf * n for n in range(1, jax.device_count() + 1)]), params
    )
    chex.assert_trees_all_close(
        transform(collapse_params)(transform(factorize_params)(stacked)), stacked, atol=1e-5
    )


def test_stacked_factors_collapse_to_stacked_kernels(params):
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), params)
    chex.assert_trees_all_close(collapse_params(jax.vmap(factorize_params)(stacked)), stacked, atol=1e-5)


def test_factorized_tree_deserializes_without_target(params):
    serialized = flax.serialization.msgpack_serialize(factorize_params(params))
    chex.assert_trees_all_close(
        collapse_params(flax.serialization.msgpack_restore(serialized)), params, atol=1e-5
    )


def test_round_trip_preserves_frozen_partitioned_and_nnx_trees(params):
    boxed = {"kernel": nn.Partitioned(params["stem"]["kernel"], (None, None, "in", "out"))}
    for tree in [flax.core.freeze(params), boxed, nnx.state(nnx.Conv(2, 4, (3, 3), rngs=nnx.Rngs(0)))]:
        factors = factorize_params(tree)
        assert len(jax.tree.leaves(factors)) > len(jax.tree.leaves(tree))
        chex.assert_trees_all_close(collapse_params(factors), tree, atol=1e-5)
