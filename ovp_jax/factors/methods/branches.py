"""Weight-space ACNet (Ding et al., arXiv 1908.03930) and RepVGG (Ding et al., arXiv 2101.03697).

    acnet     K = full + a 1-D kernel along each axis of the window (bar0, bar1, ...)
    repvgg    K = full + point + identity, with the identity only if the channel counts are equal

The original methods apply a separate BatchNorm to each branch. As in OREPA, a scale per output channel
replaces it here, so only one convolution runs. Each tap is initially split equally among its branches.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ovp_jax.factors.method import Factors, Kernel, Method, Shape, get_single_tap_reason


def pad_to_window(branch: Array, shape: Shape) -> Array:
    """Zero-pads `branch` to `shape`, keeping it centered."""
    return jnp.pad(branch, _get_padding(branch.shape, shape))


def get_center(kernel: Array, window: Shape) -> Array:
    """Returns the central slice of `kernel` whose spatial shape is `window`."""
    shape = (*window, *kernel.shape[-2:])
    return lax.dynamic_slice(kernel, [before for before, _ in _get_padding(shape, kernel.shape)], shape)


def scale_outputs(branch: Array, scale: Float[Array, "outputs"]) -> Array:
    return branch * lax.broadcast_to_rank(scale, branch.ndim)


def _get_padding(inner_shape: Shape, outer_shape: Shape) -> list[tuple[int, int]]:
    return [
        ((outer_size - inner_size) // 2, (outer_size - inner_size + 1) // 2)
        for inner_size, outer_size in zip(inner_shape, outer_shape, strict=True)
    ]


def _split_into_branches(kernel: Kernel, windows: dict[str, Shape]) -> dict[str, Array]:
    windows = windows | {"full": kernel.shape[:-2]}
    masks = [jnp.ones((*window, 1, 1), kernel.dtype) for window in windows.values()]
    kernel_fraction = kernel / sum(pad_to_window(mask, masks[-1].shape) for mask in masks)
    scales = {f"{name}_scale": jnp.ones(kernel.shape[-1], kernel.dtype) for name in windows}
    return {name: get_center(kernel_fraction, window) for name, window in windows.items()} | scales


def _compose(factors: Factors) -> Kernel:
    shape = factors["full"].shape
    branches = [scale_outputs(factors[name], scale) for name, scale in sorted(_get_scales(factors).items())]
    if "identity" in factors:
        branches.append(lax.broadcast_to_rank(jnp.diag(factors["identity"]), len(shape)))
    return sum((pad_to_window(branch, shape) for branch in branches[1:]), pad_to_window(branches[0], shape))


def _get_scales(factors: Factors) -> Factors:
    return {name: factors[f"{name}_scale"] for name in factors if f"{name}_scale" in factors}


def _decompose_acnet(kernel: Kernel, key: Array) -> Factors:
    window = kernel.shape[:-2]
    axis_windows = {
        f"bar{axis}": tuple(size if other_axis == axis else 1 for other_axis in range(len(window)))
        for axis, size in enumerate(window)
        if size > 1
    }
    return _split_into_branches(kernel, axis_windows)


def _get_single_axis_reason(shape: Shape) -> str | None:
    return "its window spans fewer than two axes" if sum(size > 1 for size in shape[:-2]) < 2 else None


def _decompose_repvgg(kernel: Kernel, key: Array) -> Factors:
    *window, input_count, output_count = kernel.shape
    identity = {"identity": jnp.zeros(output_count, kernel.dtype)} if input_count == output_count else {}
    return _split_into_branches(kernel, {"point": (1,) * len(window)}) | identity


ACNET = Method(_decompose_acnet, _compose, _get_single_axis_reason, _get_scales)
REPVGG = Method(_decompose_repvgg, _compose, get_single_tap_reason, _get_scales)
