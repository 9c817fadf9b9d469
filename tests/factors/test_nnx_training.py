"""The documented NNX path with factors as parameters: train, restore and collapse."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ovp_jax import collapse_params, factorize_params, find_convolutions

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 3, 2)).astype(np.float32)


def create_model(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.Conv(2, 8, (2, 2), rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )


@nnx.jit
def apply_step(model, optimizer):
    loss, grads = nnx.value_and_grad(lambda model: jnp.sin(model(IMAGES)).mean())(model)
    optimizer.update(model, grads)
    return loss


def test_factorized_module_trains_restores_and_collapses():
    plain = create_model(0)
    model = factorize_params(plain, where=find_convolutions(plain))
    optimizer, plain_optimizer = (
        nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param) for module in (model, plain)
    )
    # The first step has the plain model's dropout mask and batch statistics.
    np.testing.assert_allclose(apply_step(model, optimizer), apply_step(plain, plain_optimizer), atol=1e-5)
    chex.assert_trees_all_close(*(nnx.state(module, nnx.BatchStat) for module in (model, plain)), atol=1e-6)
    assert np.abs(model.layers[1].mean[...]).min() > 0
    assert not np.allclose(model.layers[0].kernel[...], create_model(0).layers[0].kernel[...], atol=1e-4)

    restored = factorize_params(create_model(1))
    nnx.update(restored, jax.tree.map(jnp.copy, nnx.to_pure_dict(nnx.state(model))))
    restored_optimizer = nnx.Optimizer(restored, optax.sgd(0.1), wrt=nnx.Param)
    assert apply_step(restored, restored_optimizer) == apply_step(model, optimizer)

    served = create_model(2)
    nnx.update(served, nnx.state(collapse_params(model)))
    assert type(served.layers[0].kernel) is nnx.Param
    for module in (served, model):
        module.eval()
    np.testing.assert_allclose(served(IMAGES), model(IMAGES), atol=1e-5)
