"""Trains a small U-Net to segment a disc from a square, with a different method for each layer type."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

from ovp_jax import collapse_params, factorize_params, find_convolutions

IMAGE_SIZE = 24


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        skips = [nn.relu(nn.Conv(8, (3, 3))(x))]
        for features in (16, 32):
            skips.append(nn.relu(nn.Conv(features, (3, 3), strides=2)(skips[-1])))
        x = skips.pop()
        for skip in reversed(skips):
            x = nn.relu(nn.ConvTranspose(skip.shape[-1], (2, 2), strides=(2, 2))(x))
            x = nn.relu(nn.Conv(skip.shape[-1], (3, 3))(jnp.concatenate([x, skip], axis=-1)))
        return nn.Conv(1, (1, 1), name="head")(x)[..., 0]


def generate_images(key: jax.Array, image_count: int) -> tuple[jax.Array, jax.Array]:
    """Returns noisy images of a disc and a square of equal intensity, and the disc's segmentation mask."""
    center_key, noise_key = jax.random.split(key)
    disc_offsets, square_offsets = (
        jnp.indices((IMAGE_SIZE, IMAGE_SIZE))[None, None]
        - jax.random.uniform(center_key, (2, image_count, 2, 1, 1)) * IMAGE_SIZE
    )
    masks = jnp.linalg.norm(disc_offsets, axis=1) < 6
    clean_images = masks | (jnp.abs(square_offsets).max(axis=1) < 2.5)
    return (clean_images + 0.3 * jax.random.normal(noise_key, clean_images.shape))[..., None], masks


@jax.jit
def train_step(state: TrainState) -> TrainState:
    images, masks = generate_images(jax.random.fold_in(jax.random.key(1), state.step), 16)

    def compute_loss(params: dict) -> jax.Array:
        logits = state.apply_fn(collapse_params(params), images)
        return optax.sigmoid_binary_cross_entropy(logits, masks).mean()

    return state.apply_gradients(grads=jax.grad(compute_loss)(state.params))


def main(steps: int = 300) -> float:
    model, (images, masks) = UNet(), jax.jit(generate_images, static_argnums=1)(jax.random.key(2), 128)
    methods = {"head": "none", "ConvTranspose": "doconv", "": "auto"}
    params = jax.jit(model.init)(jax.random.key(0), images)
    params = factorize_params(params, methods, where=find_convolutions(model, images))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(3e-3))
    for _ in range(steps):
        state = train_step(state)
    predicted_masks = jax.jit(model.apply)(collapse_params(state.params), images) > 0
    return float((predicted_masks & masks).sum() / (predicted_masks | masks).sum())


if __name__ == "__main__":
    print(f"Intersection over union: {main():.2f}")
