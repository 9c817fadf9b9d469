"""Tests factorized NNX modules, and kernels that are sharded over a mesh."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ovp_jax import (
    collapse_params,
    factorize_optimizer,
    factorize_params,
    factors_of,
    find_convolutions,
    refactorize_params,
)
from ovp_jax.errors import InputError

IMAGES = np.random.default_rng(0).normal(size=(2, 5, 5, 4)).astype(np.float32)
KERNEL = np.random.default_rng(0).normal(size=(3, 3, 4, 6)).astype(np.float32)
KERNEL_AXES = (None, None, None, "model")


def make_mesh(axis_type):
    return jax.make_mesh((jax.device_count(),), ("model",), (axis_type,))


def make_sharded_conv():
    kernel_init = nnx.with_partitioning(nnx.initializers.lecun_normal(), KERNEL_AXES)
    return nnx.Conv(4, 6, (3, 3), kernel_init=kernel_init, rngs=nnx.Rngs(0))


def assert_outputs_are_sharded(array):
    assert array.sharding.shard_shape(array.shape) == (*array.shape[:-1], 6 // jax.device_count())


@nnx.jit
def apply_step(model, optimizer):
    loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(IMAGES)).mean())(model)
    optimizer.update(model, grads)
    return loss


def test_factorized_module_runs_trains_and_collapses():
    plain = nnx.Conv(4, 6, (3, 3), rngs=nnx.Rngs(0))
    model = factorize_params(plain)
    graph, state = nnx.split(plain)
    for factorized in (model, nnx.merge(graph, pickle.loads(pickle.dumps(factorize_params(state))))):
        np.testing.assert_allclose(factorized(IMAGES), plain(IMAGES), atol=1e-5)

    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    assert apply_step(model, optimizer) > apply_step(model, optimizer)
    collapsed = collapse_params(model)
    assert jax.tree.structure(collapsed) == jax.tree.structure(plain)
    np.testing.assert_allclose(collapsed(IMAGES), model(IMAGES), atol=1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_optimizer_factor_is_sharded_as_nnx_kernel(axis_type):
    def make_optimizer(model):
        return nnx.Optimizer(model, factorize_optimizer(optax.adam(0.01)), wrt=nnx.Param)

    def get_q_factor(optimizer):
        return factors_of(optimizer.opt_state)["kernel"]["ovp_tqrd"]["q"]

    with jax.set_mesh(make_mesh(axis_type)):
        model = make_sharded_conv()
        for optimizer in (make_optimizer(model), nnx.jit(make_optimizer)(model)):
            assert_outputs_are_sharded(get_q_factor(optimizer)[...])
        nnx.jit(nnx.Optimizer.update)(optimizer, model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        assert_outputs_are_sharded(get_q_factor(optimizer)[...])
        assert_outputs_are_sharded(model.kernel[...])
        assert nnx.get_partition_spec(get_q_factor(optimizer)).get_value() == PartitionSpec(
            None, None, "model"
        )


def test_factorized_module_stays_sharded_on_auto_mesh():
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        model = factorize_params(make_sharded_conv())
        apply_step(model, nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param))
        assert_outputs_are_sharded(model.kernel["ovp_scaled_qr"]["kernel"])
        kernel = collapse_params(model).kernel
        assert_outputs_are_sharded(kernel[...])
        assert kernel.out_sharding == KERNEL_AXES


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_optimizer_factor_is_sharded_as_array_without_mesh_context(axis_type):
    params = {
        "kernel": jax.device_put(KERNEL, NamedSharding(make_mesh(axis_type), PartitionSpec(*KERNEL_AXES)))
    }
    optimizer = factorize_optimizer(optax.sgd(0.1))
    state = optimizer.init(params)
    updates, next_state = optimizer.update(params, state, params)
    assert_outputs_are_sharded(updates["kernel"])
    for checked_state in (state, next_state):
        assert_outputs_are_sharded(factors_of(checked_state)["kernel"]["ovp_tqrd"]["q"])


def test_shared_layer_stays_shared():
    conv = nnx.Conv(4, 4, (3, 3), rngs=nnx.Rngs(0))
    plain = nnx.Sequential(conv, conv)
    model = refactorize_params(factorize_params(plain, where=find_convolutions(plain)))
    apply_step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
    assert list(model.layers[1].kernel.get_value()) == ["ovp_scaled_qr"]
    for first, second in (model.layers, collapse_params(model).layers):
        assert first.kernel is second.kernel
        assert first.bias is second.bias


@pytest.mark.parametrize("wrapper_type", [nnx.WeightNorm, nnx.SpectralNorm])
def test_normalization_wrapper_error_names_collapse_params(wrapper_type):
    plain = wrapper_type(nnx.Conv(4, 6, (3, 3), rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    model = factorize_params(plain)
    with pytest.raises(AttributeError, match=r"factorized kernel.*collapse_params"):
        model(IMAGES)
    np.testing.assert_allclose(collapse_params(model)(IMAGES), plain(IMAGES), atol=1e-5)


def test_assignment_to_factorized_kernel_raises():
    model = factorize_params(nnx.Conv(4, 6, (3, 3), rngs=nnx.Rngs(0)))
    with pytest.raises(InputError, match=r"Cannot assign.*collapse_params"):
        model.kernel[...] = KERNEL
    nnx.update(model, nnx.to_pure_dict(factorize_params(nnx.State({"kernel": nnx.Param(KERNEL)}))))
    np.testing.assert_allclose(model.kernel[...], KERNEL, atol=1e-5)
