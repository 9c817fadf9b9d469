"""Defines a factorization method: a pair of pure functions between a kernel and its factors."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Inexact

Kernel = Inexact[Array, "*window inputs outputs"]
Factors = Mapping[str, Array]
Shape = tuple[int, ...]

einsum = partial(jnp.einsum, precision="highest")  # with a GPU's TF32 the product would be inexact


def _flatten_trailing_axes(factors: Factors) -> Factors:
    return {
        name: array.reshape(len(array), -1) if array.ndim > 2 else array for name, array in factors.items()
    }


class Method(NamedTuple):
    """A factorization method, for which `compose(decompose(kernel, key))` equals `kernel`.

    Only `decompose` and `compose` are required. A dense kernel has no window axes, and so one tap.

    Attributes:
      decompose: Maps a kernel and a random key to a flat dict of arrays. If it has a `size` parameter, the
        method's name accepts a size suffix, as in "expandnet-2".
      compose: Maps the factors to the kernel. The factor shapes must determine the kernel shape.
      unsuited: Maps a kernel shape to the reason why the method does not apply, or to None if it applies.
      matrices: Maps the factors to the matrices, or stacks of matrices, whose condition numbers are reported.
        A vector represents a diagonal matrix. By default the first axis of each factor indexes the rows.
      sharded: The names of the factors that inherit the kernel's partitioning. Defaults to all.
      steers: False if the method changes only the norm of a kernel's update and not its direction.
        `factorize_optimizer` skips such a method.
    """

    decompose: Callable[..., Factors]
    compose: Callable[[Factors], Array]
    unsuited: Callable[[Shape], str | None] = lambda shape: None
    matrices: Callable[[Factors], Factors] = _flatten_trailing_axes
    sharded: tuple[str, ...] | None = None
    steers: bool = True


def get_single_tap_reason(shape: Shape) -> str | None:
    return "its window has one tap" if math.prod(shape[:-2]) == 1 else None
