"""The matrices of Winograd's minimal filtering along one axis (Lavin and Gray, arXiv 1509.09308).

A tile of `m` outputs of an `r`-tap filter needs `m + r - 1` multiplications, not `m * r`: evaluate
both as polynomials at that many points, multiply, and interpolate.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# Six points, including infinity. A seventh would raise float32 errors above 1e-5. Opposite pairs
# give the sparsest transforms, and these pairs have the lowest rounding error.
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)


class Axis(NamedTuple):
    """The geometry of a convolution along one axis."""

    size: int
    window: int
    stride: int
    padding: tuple[int, int]

    @property
    def output_size(self) -> int:
        return (self.size + sum(self.padding) - self.window) // self.stride + 1

    @property
    def has_transforms(self) -> bool:
        return 2 <= self.window <= 5 if self.stride == 1 else (self.window, self.stride) == (3, 2)

    @property
    def tile_count(self) -> int:
        return -(-self.output_size // (len(POINTS) + 2 - self.window))


class Transforms(NamedTuple):
    """The matrices of `y = output @ ((input @ x) * (kernel @ k))`, including tiling and padding."""

    input: Float[np.ndarray, "points tiles size"]
    kernel: Float[np.ndarray, "points window"]
    output: Float[np.ndarray, "outputs points tiles"]


@functools.cache
def build_transforms(axis: Axis) -> Transforms:
    """Builds the transforms for `axis`. A strided filter is a sum of unstrided ones, one for each phase."""
    if axis == Axis(2, 3, 1, (1, 1)):
        return _build_karatsuba_transforms()
    input_matrices, kernel_matrices, output_matrices = zip(
        *(_build_phase_transforms(axis, phase) for phase in range(axis.stride)), strict=True
    )
    return Transforms(
        np.concatenate(input_matrices),
        np.concatenate(kernel_matrices),
        np.concatenate(output_matrices, axis=1),
    )


def _build_phase_transforms(axis: Axis, phase: int) -> Transforms:
    taps = np.eye(axis.window)[phase :: axis.stride]
    tile_size = -(-axis.output_size // axis.tile_count)
    point_count = tile_size + len(taps) - 1
    build_matrix = _build_evaluation_matrix if len(taps) > 1 else np.eye  # a single tap needs no transform
    interpolation_matrix = np.linalg.inv(build_matrix(point_count, point_count))
    interpolation_matrix[abs(interpolation_matrix) < 1e-12] = 0
    input_indices = (
        axis.stride * (tile_size * np.arange(axis.tile_count) + np.arange(point_count)[:, None])
        + phase
        - axis.padding[0]
    )
    input_matrix = np.einsum(
        "ip,its->pts", interpolation_matrix, input_indices[..., None] == np.arange(axis.size)
    )
    output_matrix = np.einsum(
        "po,tu->topu", build_matrix(point_count, tile_size), np.eye(axis.tile_count)
    ).reshape(-1, point_count, axis.tile_count)
    return Transforms(
        input_matrix,
        _build_evaluation_matrix(point_count, len(taps)) @ taps,
        output_matrix[: axis.output_size],
    )


def _build_evaluation_matrix(point_count: int, term_count: int) -> np.ndarray:
    """Builds the matrix that evaluates a polynomial. The value at infinity is the leading coefficient."""
    return np.vstack(
        [np.vander(POINTS[: point_count - 1], term_count, increasing=True), np.eye(term_count)[-1]]
    )


def _build_karatsuba_transforms() -> Transforms:
    """Builds a padded 3-tap filter on two pixels: a 2x2 Toeplitz product, in three multiplications."""
    input_matrix = np.array([[1.0, 1], [1, 0], [0, 1]])
    kernel_matrix = np.array([[0.0, 1, 0], [1, -1, 0], [0, -1, 1]])
    return Transforms(input_matrix[:, None], kernel_matrix, input_matrix.T[::-1, :, None])
