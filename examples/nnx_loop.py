"""A standard NNX training loop. The three numbered lines add factorization."""

import jax
import optax
from flax import nnx

from ovp_jax import collapse_params, factorize_params  # 1
from ovp_jax.data import load_dataset


def create_classifier(rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(
        nnx.Conv(1, 16, (3, 3), strides=2, rngs=rngs),
        nnx.BatchNorm(16, momentum=0.9, rngs=rngs),
        nnx.relu,
        nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs),
        nnx.relu,
        lambda features: features.reshape(len(features), -1),
        nnx.Dropout(0.2, rngs=rngs),
        nnx.Linear(7 * 7 * 32, 10, rngs=rngs),
    )


@nnx.jit
def train_step(model: nnx.Sequential, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> None:
    def compute_loss(model: nnx.Sequential) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    optimizer.update(model, nnx.grad(compute_loss)(model))


def main(steps: int = 300) -> float:
    data, model = load_dataset("sample"), create_classifier(nnx.Rngs(0))
    images, labels = data.train.images / 255, data.train.labels
    model = factorize_params(model, "auto")  # 2

    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    for batch_indices in jax.device_get(jax.random.randint(jax.random.key(1), (steps, 64), 0, len(labels))):
        train_step(model, optimizer, images[batch_indices], labels[batch_indices])

    model = collapse_params(model)  # 3
    model.eval()
    return float((model(data.test.images / 255).argmax(-1) == data.test.labels).mean())


if __name__ == "__main__":
    print(f"Test accuracy: {main():.1%}")
