"""Tests the custom gradients of BatchNorm and of the residual block's ReLU against Flax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, PartitionSpec

from ovp_jax import ops
from ovp_jax.models.layers import BatchNorm

IMAGES = np.random.default_rng(0).normal(size=(4, 32, 32, 3)).astype(np.float32)
X = IMAGES[:, :4, :6]
PARAMS = {"scale": np.float32([-2, 0.5, 1]), "bias": np.float32([0.3, -1, 0])}
STATS = {"batch_stats": {"mean": np.full(3, 0.2, np.float32), "var": np.full(3, 1.5, np.float32)}}


def test_batch_norm_matches_flax_with_unbiased_variance():
    x = 3 * IMAGES[:2, :2, :1] + 1
    flax_norm = nn.BatchNorm(use_running_average=False, momentum=0.9)
    variables = flax_norm.init(jax.random.key(0), x)
    output, updated = BatchNorm(train=True).apply(variables, x, mutable="batch_stats")
    np.testing.assert_allclose(output, flax_norm.apply(variables, x, mutable="batch_stats")[0], atol=1e-5)
    np.testing.assert_allclose(updated["batch_stats"]["var"], 0.9 + 0.1 * x.var((0, 1, 2), ddof=1), rtol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 5, 7, 2), (2, 3, 4, 17), (8, 8, 37, 5)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_moments_accumulate_in_float32(shape, dtype):
    x = jnp.asarray(np.random.default_rng(0).normal(1, size=shape), dtype)
    x_float64 = np.asarray(x, np.float64).reshape(-1, shape[-1])
    np.testing.assert_allclose(
        jax.jit(ops.compute_moments)(x), [x_float64.mean(0), (x_float64**2).mean(0)], rtol=1e-5
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("train", [True, False])
def test_pooled_batch_norm_matches_flax_for_either_scale_sign(train, dtype, tolerance):
    images = jnp.asarray(IMAGES[:, :5, :4], dtype)
    flax_norm = nn.BatchNorm(use_running_average=not train)

    def apply_pooled_norm(params, x):
        y, _ = BatchNorm(train, pool=True).apply(
            {"params": params, **STATS}, ops.to_native_layout(x), mutable=True
        )
        return jnp.moveaxis(jnp.float32(y), ops.get_spatial_axes(), (1, 2))

    def apply_flax_norm_and_pool(params, x):
        y, _ = flax_norm.apply({"params": params, **STATS}, jnp.float32(x), mutable=True)
        return nn.max_pool(y, (2, 2), (2, 2))

    def compute_values_and_gradients(function):
        y, vjp_function = jax.vjp(function, PARAMS, images)
        return jax.tree.map(np.float32, (y, vjp_function(jnp.asarray(IMAGES[:, -2:, -2:]))))

    chex.assert_trees_all_close(
        compute_values_and_gradients(apply_pooled_norm),
        compute_values_and_gradients(apply_flax_norm_and_pool),
        atol=tolerance,
    )


def create_residual_loss(norm, relu):
    def compute_loss(params, x):
        y, _ = norm.apply({"params": params, **STATS}, x, mutable=True)
        return jnp.sin(relu(x + y)).sum()

    return compute_loss


def create_mesh(axis_type):
    return jax.make_mesh((jax.device_count(),), ("data",), axis_types=(axis_type,))


def differentiate_loss(loss):
    return jax.grad(loss, argnums=(0, 1))


def run_in_shard_map(loss):
    def compute_total_loss(params, x):
        return jax.lax.psum(loss(params, x), "data")

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("data")), "out_specs": PartitionSpec()}
    return jax.jit(
        differentiate_loss(jax.shard_map(compute_total_loss, mesh=create_mesh(AxisType.Auto), **specs))
    )(PARAMS, X)


def run_with_explicit_sharding(loss):
    with jax.set_mesh(create_mesh(AxisType.Explicit)):
        return jax.jit(differentiate_loss(loss))(PARAMS, jax.device_put(X, PartitionSpec("data")))


def run_with_symbolic_batch(loss):
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 6, 3"), np.float32)
    return jax.export.export(jax.jit(lambda x: loss(PARAMS, x)))(batch).call(X)


TRANSFORMATIONS = {
    "gradients": lambda f: jax.jit(differentiate_loss(f))(PARAMS, X),
    "bias only": lambda f: jax.grad(lambda bias: f(PARAMS | {"bias": bias}, X))(PARAMS["bias"]),
    "forward mode": lambda f: jax.jit(jax.jacfwd(f))(PARAMS, X),
    "forward over reverse": lambda f: jax.jit(jax.hessian(f))(PARAMS, X),
    "reverse over reverse": lambda f: jax.jit(jax.grad(lambda x: jax.grad(f)(PARAMS, x)["scale"].sum()))(X),
    "vmap": lambda f: jax.jit(jax.vmap(differentiate_loss(f), (None, 1)))(PARAMS, np.stack([X, -X], 1)),
    "remat": lambda f: jax.jit(differentiate_loss(jax.checkpoint(f)))(PARAMS, X),
    "shard_map": run_in_shard_map,
    "explicit sharding": run_with_explicit_sharding,
    "symbolic batch": run_with_symbolic_batch,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_batch_norm_transformations_match_flax(name):
    custom_loss = create_residual_loss(BatchNorm(train=True), ops.apply_relu_with_barrier)
    flax_loss = create_residual_loss(nn.BatchNorm(use_running_average=False), nn.relu)
    actual, expected = jax.device_get([TRANSFORMATIONS[name](loss) for loss in (custom_loss, flax_loss)])
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)
