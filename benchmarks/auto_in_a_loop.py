"""Measures `auto` in an existing training loop, with and without BatchNorm, at several learning rates.

Each value is a small network's accuracy on held-out training images over the last 200 of 1,200 steps.
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn

from ovp_jax import collapse_params, factorize_params
from ovp_jax.data import Split, load_dataset
from ovp_jax.ops import conv_general_dilated

OPTIMIZERS = {
    "SGD": (functools.partial(optax.sgd, momentum=0.9), (0.002, 0.01, 0.05)),
    "Adam": (optax.adam, (0.0003, 0.003)),
}
METHODS = ("none", "auto")


class Network(nn.Module):
    batch_norm: bool

    @nn.compact
    def __call__(self, x: Any) -> Any:
        x = x / 64 - 2
        for features, stride in [(16, 2), (32, 2), (32, 1), (64, 2), (64, 1)]:
            x = nn.Conv(features, (3, 3), stride, conv_general_dilated=conv_general_dilated)(x)
            x = nn.relu(nn.BatchNorm(False)(x) if self.batch_norm else x)
        return nn.Dense(10)(x.mean((1, 2)))


def measure_accuracies(
    network: Network, optimizer_name: str, method: str, train: Split, held_out: Split, seed: int
) -> list[float]:
    optimizer, learning_rates = OPTIMIZERS[optimizer_name]
    variables = jax.jit(network.init)(jax.random.key(seed), train.take(np.arange(2)))

    @jax.jit
    def compute_logits(params: Any, images: Any) -> Any:
        return network.apply({**variables, "params": collapse_params(params)}, images, mutable=True)[0]

    @jax.jit
    def apply_step(params: Any, state: Any, learning_rate: float, images: Any, labels: Any) -> Any:
        def compute_loss(params: Any) -> Any:
            return optax.softmax_cross_entropy_with_integer_labels(
                compute_logits(params, images), labels
            ).mean()

        updates, state = optimizer(learning_rate).update(jax.grad(compute_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    def train_and_evaluate(learning_rate: float) -> float:
        params = factorize_params(variables["params"], method)
        state, is_correct = optimizer(learning_rate).init(params), []
        # Shuffled, since BatchNorm here uses each evaluation batch's own statistics.
        evaluation_batches = np.array_split(np.random.default_rng(0).permutation(len(held_out)), 50)
        for index, batch in enumerate(np.random.default_rng(seed).integers(len(train), size=(1200, 64))):
            params, state = apply_step(params, state, learning_rate, train.take(batch), train.labels[batch])
            if index >= 1000 and index % 4 == 0:
                logits = compute_logits(params, held_out.take(indices := evaluation_batches.pop()))
                is_correct.append(
                    np.where(np.isfinite(logits[:, 0]), logits.argmax(-1) == held_out.labels[indices], np.nan)
                )
        return 100 * float(np.concatenate(is_correct).mean())

    return [train_and_evaluate(learning_rate) for learning_rate in learning_rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="A dataset with 10 classes.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    train, held_out = load_dataset(args.data).train.hold_out(0.1)
    print("| BatchNorm | optimizer | plain | auto |\n|---|---|---|---|")
    for batch_norm in (True, False):
        for optimizer_name, (_, learning_rates) in OPTIMIZERS.items():
            columns = [
                measure_accuracies(Network(batch_norm), optimizer_name, method, train, held_out, args.seed)
                for method in METHODS
            ]
            for learning_rate, *row in zip(learning_rates, *columns, strict=True):
                cells = " | ".join(
                    "diverged" if np.isnan(accuracy) else f"{accuracy:.1f}" for accuracy in row
                )
                print(
                    f"| {'yes' if batch_norm else 'no'} | {optimizer_name} {learning_rate} | {cells} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
