"""Trains a 1-D classifier of four waveforms, with the factors as its parameters."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from ovp_jax import collapse_params, factorize_params, find_convolutions, summarize


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for dilation in (1, 2, 4):
            x = nn.relu(nn.Conv(16, 5, kernel_dilation=dilation)(x))
        return nn.Dense(4)(x.mean(axis=1))


def generate_signals(key: jax.Array, signal_count: int) -> tuple[jax.Array, jax.Array]:
    """Returns noisy sine, square and two sawtooth signals of random period and phase, and their labels."""
    label_key, period_key, offset_key, noise_key = jax.random.split(key, 4)
    labels = jax.random.randint(label_key, (signal_count,), 0, 4)
    cycles = jnp.arange(64)[None] / jax.random.uniform(period_key, (signal_count, 1), minval=8, maxval=24)
    phase = (cycles + jax.random.uniform(offset_key, (signal_count, 1))) % 1
    sine = jnp.sin(2 * jnp.pi * phase)
    clean_signals = jnp.stack([sine, jnp.sign(sine), 2 * phase - 1, 1 - 2 * phase])[
        labels, jnp.arange(signal_count)
    ]
    return (clean_signals + 0.2 * jax.random.normal(noise_key, clean_signals.shape))[..., None], labels


def main(steps: int = 300) -> float:
    model, adam = Classifier(), optax.adam(3e-3)
    signals, labels = jax.jit(generate_signals, static_argnums=1)(jax.random.key(steps), 512)  # held-out seed
    params = model.init(jax.random.key(0), signals)
    params = factorize_params(params, "doconv", where=find_convolutions(model, signals))

    @jax.jit
    def train_step(params: dict, state: optax.OptState, seed: int) -> tuple:
        signals, labels = generate_signals(jax.random.key(seed), 32)

        def compute_loss(params: dict) -> jax.Array:
            logits = jnp.asarray(model.apply(collapse_params(params), signals))
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, state = adam.update(jax.grad(compute_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = adam.init(params)
    for seed in range(steps):
        params, state = train_step(params, state, seed)
    print(summarize(params))
    return float((jnp.asarray(model.apply(collapse_params(params), signals)).argmax(-1) == labels).mean())


if __name__ == "__main__":
    print(f"Test accuracy: {main():.1%}")
