"""Tests that a user's module trains with the fast operations, and matches the unmodified module."""

import chex
import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

from ovp_jax import ops
from ovp_jax.models.adapters import FactoryAdapter
from ovp_jax.training.factories import _trace_training

INPUTS = np.random.default_rng(0).standard_normal((2, 8, 7, 2), np.float32)


class LinenNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.remat(nn.Conv)(3, (1, 1))(x), (3, 3), (2, 2), "SAME")
        x = nn.BatchNorm(use_running_average=False)(nn.jit(nn.Conv)(3, (1, 1), use_bias=False)(x))
        return nn.max_pool(x, (2, 2), (2, 2)).mean((1, 2))


class NnxNetwork(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(2, 3, (1, 1), use_bias=False, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.conv(x))[:, 0, 0]


@pytest.mark.skipif(not ops.is_cpu_backend(), reason="Other backends call the module unchanged.")
@pytest.mark.parametrize("factory", [LinenNetwork, NnxNetwork])
def test_user_module_trains_with_fast_operations(factory):
    adapter = FactoryAdapter(factory, class_count=3, input_shape=INPUTS.shape[1:])
    rng = np.random.default_rng(1)
    variables = jax.tree.map(lambda x: rng.standard_normal(x.shape, x.dtype), adapter.get_variable_shapes())

    def compute_loss(variables):
        return (adapter.apply(variables, INPUTS, train=True) ** 2).sum()

    fast = jax.jit(jax.value_and_grad(compute_loss)).trace(variables)
    with ops.use_platform("portable"):
        stock = jax.jit(jax.value_and_grad(compute_loss)).trace(variables)
    assert "conv_general_dilated[" in str(stock.jaxpr)
    assert "conv_general_dilated[" not in str(fast.jaxpr)
    assert "select_and_scatter" not in str(fast.jaxpr)
    assert "scale_and_shift" in str(fast.jaxpr)
    actual, expected = (traced.lower().compile()(variables) for traced in (fast, stock))
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)


@jax.custom_jvp
def relu(x):
    """Has the name of `jax.nn.relu`, but does not commute with max pooling."""
    return -x


relu.defjvps(lambda tangent, *_: -tangent)


@pytest.mark.skipif(not ops.is_cpu_backend(), reason="Other backends call the function unchanged.")
@pytest.mark.parametrize(
    ("activation", "window", "pools_first"),
    [(nn.relu, (2, 2), True), (lambda x: x, (3, 3), True), (relu, (2, 2), False)],
)
def test_pooling_precedes_batch_norm_only_if_equivalent(activation, window, pools_first):
    params = {"scale": np.float32([-2, 0.5]), "bias": np.float32([0.3, -0.4])}
    statistics = {"mean": np.zeros(2, np.float32), "var": np.ones(2, np.float32)}

    def compute_loss(params, x):
        y, _ = nn.BatchNorm(False).apply({"params": params, "batch_stats": statistics}, x, mutable=True)
        return jax.numpy.sin(nn.max_pool(activation(y), window, (2, 2))).sum()

    def compute_fast_loss(params, x):
        return ops.call_with_fast_operations(lambda: compute_loss(params, x))

    assert ("lt " in str(jax.make_jaxpr(compute_fast_loss)(params, INPUTS))) == pools_first  # the gain's sign
    actual, expected = (
        jax.jit(jax.value_and_grad(function, (0, 1)))(params, INPUTS)
        for function in (compute_fast_loss, compute_loss)
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.skipif(not ops.is_cpu_backend(), reason="Other backends call the function unchanged.")
def test_convolutions_in_control_flow_are_replaced():
    kernels = np.float32([0.5, -0.25]).reshape(2, 1, 1, 1, 1) * np.float32([[1, 2], [-1, 3]])

    def apply_layer(x, kernel):
        def convolve():
            return lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )

        return lax.cond(kernel.sum() > 0, convolve, lambda: jax.nn.tanh(convolve())), None

    def compute_loss(kernels):
        return (lax.scan(apply_layer, INPUTS, kernels)[0] ** 2).sum()

    fast = jax.jit(jax.grad(lambda kernels: ops.call_with_fast_operations(lambda: compute_loss(kernels))))
    assert "conv_general_dilated[" not in str(fast.trace(kernels).jaxpr)
    np.testing.assert_allclose(fast(kernels), jax.jit(jax.grad(compute_loss))(kernels), rtol=1e-4)


def test_training_definition_is_independent_of_platform():
    adapter, definitions = FactoryAdapter(LinenNetwork, class_count=3, input_shape=INPUTS.shape[1:]), []
    for platform in ("cpu", "gpu"):
        _trace_training.cache_clear()
        with ops.use_platform(platform):
            definitions.append(_trace_training(adapter, INPUTS.shape[1:]))
    assert definitions[0] == definitions[1]
