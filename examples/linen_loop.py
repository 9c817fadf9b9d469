"""A standard Linen training loop. The three numbered lines add factorization."""

import jax
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

from ovp_jax import collapse_params, factorize_params
from ovp_jax.data import load_dataset


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (16, 32):
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


@jax.jit
def train_step(state: TrainState, images: jax.Array, labels: jax.Array) -> TrainState:
    def compute_loss(params: dict) -> jax.Array:
        logits = state.apply_fn(collapse_params(params), images)  # 2
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(compute_loss)(state.params))


def main(steps: int = 300) -> float:
    data, model, optimizer = load_dataset("sample"), Classifier(), optax.adam(3e-3)
    images, labels = data.train.images / 255, data.train.labels
    params = factorize_params(model.init(jax.random.key(0), images[:1]), "auto")  # 1

    state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)
    for batch_indices in jax.device_get(jax.random.randint(jax.random.key(1), (steps, 64), 0, len(labels))):
        state = train_step(state, images[batch_indices], labels[batch_indices])

    params = collapse_params(state.params)  # 3
    return float((state.apply_fn(params, data.test.images / 255).argmax(-1) == data.test.labels).mean())


if __name__ == "__main__":
    print(f"Test accuracy: {main():.1%}")
