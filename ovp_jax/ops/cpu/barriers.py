"""Fusion barriers, which materialize values on a CPU where XLA's fusion would increase memory traffic."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from ovp_jax.ops.platforms import is_cpu_backend

Tree = TypeVar("Tree")


def apply_fusion_barrier(tree: Tree) -> Tree:
    """Materializes all arrays of `tree` before any is used. Has no effect on an accelerator.

    Args:
      tree: a pytree of arrays.

    Returns:
      A pytree with the same values.
    """
    # jax 0.10 removes an inlined barrier before fusion.
    return call_without_fusion(lax.optimization_barrier, tree) if is_cpu_backend() else tree


def call_without_fusion(function: Callable[..., Tree], *args: Any) -> Tree:
    """Calls `function` as a computation that XLA fuses with neither its producers nor its consumers."""
    with set_xla_metadata(inlineable="false"):
        return jax.jit(function)(*args)


@jax.custom_jvp
def apply_relu_with_barrier(x: Array) -> Array:
    """Applies the ReLU that ends a residual block, and materializes the result on a CPU.

    XLA would otherwise recompute its output and its gradient from the feature maps of all preceding blocks.

    Args:
      x: the sum of the residual branch and the shortcut.

    Returns:
      `jax.nn.relu(x)`.
    """
    return apply_fusion_barrier(jnp.maximum(x, 0))


@apply_relu_with_barrier.defjvp
def _apply_relu_with_barrier_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = apply_relu_with_barrier(*primals)
    return y, jnp.where(y > 0, apply_fusion_barrier(*tangents), 0)
