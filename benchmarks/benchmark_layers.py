"""Times the fast convolution against XLA's, on single NHWC layers."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ovp_jax.ops import conv_general_dilated
from ovp_jax.process import retain_freed_memory


class Layer(NamedTuple):
    batch: int
    side: int
    inputs: int
    outputs: int
    stride: int = 1
    window: int = 3


def list_layers(inputs: list[tuple[int, int]], widths: list[float], window: int = 3) -> list[Layer]:
    """Returns the layers of networks with the given `widths`, for each (side, batch size) in `inputs`."""
    layers = []
    for (side, batch), width in itertools.product(inputs, widths):
        channels = [3, *(round(features * width) for features in (64, 128, 256, 512, 512))]
        for stage, (input_channels, output_channels) in enumerate(itertools.pairwise(channels)):
            layers += [
                Layer(batch, side >> stage, channel_count, output_channels, 1, window)
                for channel_count in (input_channels, output_channels)
            ]
        layers.append(Layer(batch, side, channels[1], channels[2], 2, window))
    return sorted(set(layers))


LAYER_SETS = {
    "narrow": list_layers([(28, 37), (64, 37), (224, 4)], [0.25, 0.5]),
    "others": list_layers([(48, 20), (96, 3)], [0.75]) + list_layers([(40, 12)], [0.5], window=5),
}


def run_forward(convolve: Callable, x: Array, kernel: Array) -> Array:
    return convolve(x, kernel)


def run_forward_backward(convolve: Callable, x: Array, kernel: Array) -> tuple[Array, Array]:
    y, vjp_function = jax.vjp(convolve, x, kernel)
    return vjp_function(y)


def measure_speedup(task: Callable, x: Array, kernel: Array, stride: int) -> float | None:
    """Returns XLA's time divided by the fast convolution's, or None if that falls back to XLA."""
    options = {
        "window_strides": (stride, stride),
        "padding": "SAME",
        "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
    }
    xla_lowered, fast_lowered = (
        jax.jit(partial(task, partial(convolve, **options))).lower(x, kernel)  # type: ignore[arg-type]
        for convolve in (jax.lax.conv_general_dilated, conv_general_dilated)
    )
    if "stablehlo.convolution" in fast_lowered.as_text():
        return None
    seconds: dict[Callable, list[float]] = {xla_lowered.compile(): [], fast_lowered.compile(): []}
    for _, (program, times) in itertools.product(range(9), seconds.items()):
        start = time.perf_counter()
        jax.block_until_ready(program(x, kernel))
        times.append(time.perf_counter() - start)
    xla_seconds, fast_seconds = map(min, seconds.values())
    return xla_seconds / fast_seconds


if __name__ == "__main__":
    retain_freed_memory()
    for name, layers in LAYER_SETS.items():
        columns = (*Layer._fields, "forward", "training")
        print(f"\n{name}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        for layer in layers:
            x = jnp.ones((layer.batch, layer.side, layer.side, layer.inputs))
            kernel = jnp.ones((layer.window, layer.window, layer.inputs, layer.outputs))
            speedups = [
                measure_speedup(task, x, kernel, layer.stride) for task in (run_forward, run_forward_backward)
            ]
            cells = [
                *map(str, layer),
                *("XLA's" if speedup is None else f"{speedup:.2f}" for speedup in speedups),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
