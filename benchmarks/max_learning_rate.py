"""Compares the maximum learning rate at which tiny networks train, plain and with factorized parameters.

A run is 150 steps on the embedded sample, downsampled to 7x7. It trains if its final loss is below 1.2
(chance level is 2.3). Learning rates are powers of two. The arm "reshuffled" is the plain network with
a different batch order, which shows how much the result varies by chance.
"""

import argparse
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from ovp_jax import collapse_params, factorize_params
from ovp_jax.data import load_dataset
from ovp_jax.ops import conv_general_dilated

STEP_COUNT, BATCH_SIZE, MAX_LOSS = 150, 16, 1.2
LAYERS = {  # window, width and number of groups
    "3x3, 8 channels": ((3, 3), 8, 1),
    "3x3, 64 channels": ((3, 3), 64, 1),
    "1x1, 128 channels": ((1, 1), 128, 1),
    "7x7, 8 channels": ((7, 7), 8, 1),
    "depthwise 5x5, 8 channels": ((5, 5), 8, 8),
    "1-D of 5 taps, 32 channels": ((5,), 32, 1),
}
INITIALIZERS = {  # variance times fan-in, and correlation between taps
    "lecun": (1, 0),
    "he": (2, 0),
    "pytorch": (1 / 3, 0),
    "zeros": (2, 0),  # the last kernel is zero
    "correlated": (2, 0.5),  # as the taps of a trained kernel are
    "large correlated": (8, 0.5),
}
WEIGHT_DECAYS = {"sgd": 0.005, "adam": 0.1}
DECAYED_INITIALIZERS = ("he", "correlated")  # these run both with and without weight decay
ARMS = {"plain": "none", "reshuffled": "none", "scaled_qr": "scaled_qr", "tqrd": "tqrd"}


class Network(nn.Module):
    """A stem, a residual branch of two convolutions, and a linear classifier."""

    layer: str
    has_batch_norm: bool

    @nn.compact
    def __call__(self, images: Any) -> Any:
        window, width, group_count = LAYERS[self.layer]
        conv = functools.partial(nn.Conv, width, conv_general_dilated=conv_general_dilated)

        def apply_activation(x: Any) -> Any:
            return nn.relu(nn.BatchNorm(use_running_average=False)(x) if self.has_batch_norm else x)

        x = branch = conv((3,) * len(window), 2)(images[..., None] if len(window) == 2 else images)
        for _ in range(2):
            branch = conv(window, feature_group_count=group_count)(apply_activation(branch))
        return nn.Dense(10)(apply_activation(x + branch).reshape(len(x), -1))


def initialize_kernels(params: dict, initializer: str) -> dict:
    gain, correlation = INITIALIZERS[initializer]
    rng, params = np.random.default_rng(0), dict(params)
    for name in ("Conv_0", "Conv_1", "Conv_2"):
        shape = params[name]["kernel"].shape
        independent, shared = rng.normal(size=shape), rng.normal(size=shape[-2:])
        kernel = math.sqrt(1 - correlation) * independent + math.sqrt(correlation) * shared
        kernel *= 0 if (initializer, name) == ("zeros", "Conv_2") else math.sqrt(gain / math.prod(shape[:-1]))
        params[name] = params[name] | {"kernel": kernel.astype(np.float32)}
    return params


@functools.partial(jax.jit, static_argnums=(0, 1))
def compute_final_loss(
    network: Network, optimizer_name: str, variables: dict, batches: Any, weight_decay: float, exponent: int
) -> jax.Array:
    optimizer = optax.adamw(2.0**exponent, weight_decay=weight_decay)
    if optimizer_name == "sgd":
        optimizer = optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(2.0**exponent, 0.9))

    def compute_loss(params: Any, images: Any, labels: Any) -> Any:
        logits, _ = network.apply(variables | {"params": collapse_params(params)}, images, mutable=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def apply_step(carry: Any, batch: Any) -> Any:
        params, state = carry
        loss, grads = jax.value_and_grad(compute_loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    _, losses = jax.lax.scan(apply_step, (variables["params"], optimizer.init(variables["params"])), batches)
    return jnp.mean(losses[-40:])


def find_max_exponent(get_loss: Callable[[int], Any], exponent: int) -> int | None:
    """Searches from `exponent` for one that trains where the next does not. Returns None if none trains."""
    if not get_loss(exponent) < MAX_LOSS:
        return next((lower for lower in range(exponent - 1, -13, -1) if get_loss(lower) < MAX_LOSS), None)
    return next(higher - 1 for higher in itertools.count(exponent + 1) if not get_loss(higher) < MAX_LOSS)


def measure_network(network: Network, images: np.ndarray, labels: np.ndarray) -> Iterator[dict]:
    """Yields each arm's maximum exponent, and its loss at half the plain network's maximum learning rate."""
    variables = jax.jit(network.init)(jax.random.key(0), images[:1])
    orders = np.random.default_rng(0).integers(len(labels), size=(2, STEP_COUNT, BATCH_SIZE))
    for initializer, optimizer_name in itertools.product(INITIALIZERS, WEIGHT_DECAYS):
        params = initialize_kernels(variables["params"], initializer)
        weight_decays = [WEIGHT_DECAYS[optimizer_name]] if initializer in DECAYED_INITIALIZERS else []
        for weight_decay in [0.0, *weight_decays]:
            exponents: dict[str, int | None] = {}
            losses = {}
            for arm, method in ARMS.items():
                order = orders[int(arm == "reshuffled")]
                initial = variables | {"params": factorize_params(params, method, where="Conv")}
                arguments = (network, optimizer_name, initial, (images[order], labels[order]), weight_decay)
                get_loss = functools.cache(functools.partial(compute_final_loss, *arguments))
                exponents[arm] = find_max_exponent(get_loss, exponents.get("plain", -4) or 0)
                if (plain_exponent := exponents["plain"]) is None:
                    break
                loss = float(get_loss(plain_exponent - 1))
                losses[arm] = round(loss, 3) if math.isfinite(loss) else None
            yield {
                "setting": [network.layer, network.has_batch_norm, initializer, optimizer_name, weight_decay],
                "max_exponent": exponents,
                "loss_at_half": losses,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    split = load_dataset("sample").train
    images = split.images.reshape(-1, 7, 4, 7, 4).mean((2, 4), np.float32)
    images = (images - images.mean()) / images.std()
    for layer, has_batch_norm in itertools.product(parser.parse_args().layers, (False, True)):
        for result in measure_network(Network(layer, has_batch_norm), images, split.labels):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
