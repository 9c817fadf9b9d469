"""The compiled training step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, UInt8

from ovp_jax.config import Config
from ovp_jax.data.augmentation import Augmentation, augment_batch
from ovp_jax.models.preprocessing import Preprocessing
from ovp_jax.ops import COMPILER_OPTIONS, apply_fusion_barrier
from ovp_jax.optim import update_average
from ovp_jax.training.losses import compute_cross_entropy, compute_logit_offsets
from ovp_jax.training.state import TrainState

Hyperparameters = dict[str, Any]


def make_train_steps(
    config: Config,
    preprocessing: Preprocessing,
    class_counts: Int[np.ndarray, "classes"],
    create_optimizer: Callable[[Hyperparameters], optax.GradientTransformation],
) -> jax.stages.Wrapped:
    """Returns a jitted function that runs one step for each batch of a stack and also returns the losses.

    The learning rate and weight decay are arguments of that function, so changing them causes no
    recompilation. `class_counts` has the number of training images in each class.
    """
    augmentation = Augmentation(**config.model_dump(include=set(Augmentation._fields)))
    logit_offsets = compute_logit_offsets(class_counts, config.logit_adjustment)

    def train_step(
        state: TrainState, key: Array, hyperparameters: Hyperparameters, images: Array, labels: Array
    ) -> tuple[TrainState, Array]:
        # Derived from the step count, so that a resumed run uses the same keys as an uninterrupted one.
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
        images, targets = augment_batch(
            augment_key, images, jax.nn.one_hot(labels, len(class_counts)), augmentation
        )
        inputs = preprocessing(images)

        def compute_loss(params: Any) -> tuple[Array, Any]:
            collections, rngs = state.get_collections(), {"dropout": dropout_key}
            logits, updated = state.apply_fn(
                {"params": params, **collections}, inputs, train=True, rngs=rngs, mutable=list(collections)
            )
            return compute_cross_entropy(logits, targets, config.label_smoothing, logit_offsets), updated

        (loss, collections), grads = jax.value_and_grad(compute_loss, has_aux=True)(state.params)
        # Without the barrier, XLA copies each weight that the backward pass may still have to read.
        grads = apply_fusion_barrier(grads)
        updated_state = state.replace(tx=create_optimizer(hyperparameters)).apply_gradients(grads=grads)
        state = updated_state.replace(tx=state.tx).replace_collections(collections)
        if config.average:
            variables = {"params": state.params, **state.get_collections()}
            state = state.replace(
                average=update_average(state.average, variables, config.average, state.step)
            )
        return state, loss

    def train_steps(
        state: TrainState,
        key: Array,
        hyperparameters: Hyperparameters,
        images: UInt8[Array, "steps n h w c"],
        labels: Int[Array, "steps n"],
    ) -> tuple[TrainState, Float[Array, "steps"]]:
        if len(labels) == 1:  # on a CPU, XLA's convolution is many times slower inside a loop
            state, loss = train_step(state, key, hyperparameters, images[0], labels[0])
            return state, loss[None]
        return jax.lax.scan(
            lambda state, batch: train_step(state, key, hyperparameters, *batch), state, (images, labels)
        )

    return jax.jit(train_steps, donate_argnums=0, compiler_options=COMPILER_OPTIONS)


@jax.jit
def is_tree_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
