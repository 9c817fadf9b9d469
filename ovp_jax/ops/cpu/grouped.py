"""Grouped convolution, as a batch of dense convolutions."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

from ovp_jax.ops.cpu.cook_toom import Axis

Algorithm = Callable[[Array, Array, tuple[Axis, Axis]], Array]


@dataclass(frozen=True)  # equal instances share a trace
class GroupedAlgorithm:
    """Applies `dense_algorithm` to each group of channels."""

    dense_algorithm: Algorithm

    def __call__(
        self,
        x: Float[Array, "h w n c"],
        kernel: Float[Array, "kh kw group_inputs d"],
        axes: tuple[Axis, Axis],
    ) -> Float[Array, "oh ow n d"]:
        group_count = x.shape[-1] // kernel.shape[2]
        convolve_groups = jax.vmap(lambda x, kernel: self.dense_algorithm(x, kernel, axes), 3, 3)
        y = convolve_groups(*(array.reshape(*array.shape[:3], group_count, -1) for array in (x, kernel)))
        return y.reshape(*y.shape[:3], -1)
