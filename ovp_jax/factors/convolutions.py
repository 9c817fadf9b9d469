"""Identifies a model's convolution kernels from its layer types instead of from array shapes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from flax import linen as nn
from flax.core import meta

from ovp_jax.errors import InputError
from ovp_jax.factors.kernel import collapse_kernel
from ovp_jax.factors.method import Shape


@dataclass(frozen=True)
class ConvolutionSelector:
    """A `where` predicate that stores the per-layer kernel shape at each path, to identify stack axes."""

    shapes: Mapping[str, Shape]
    dense_shapes: Mapping[str, Shape] = field(default_factory=dict, repr=False)  # selected only by `dense`

    def get_layer_shape(self, path: str) -> Shape | None:
        """Returns the per-layer kernel shape at `path`, which may have a "params/" prefix, or None."""
        return _look_up_shape(self.shapes, path)

    def get_dense_shape(self, path: str) -> Shape | None:
        """Returns the per-layer kernel shape if `path` is in a dense layer, or else None."""
        return _look_up_shape(self.dense_shapes, path)

    def __call__(self, path: str, kernel: Any) -> bool:
        return self.get_layer_shape(path) is not None


def find_convolutions(model: Any, *args: Any, **kwargs: Any) -> ConvolutionSelector:
    """Selects the kernels of a Linen or NNX model's `Conv` and `ConvTranspose` layers.

    >>> model = nn.Sequential([nn.Conv(8, 5), nn.MultiHeadAttention(2)])
    >>> find_convolutions(model, jax.numpy.ones((1, 16, 3)))
    ConvolutionSelector(shapes={'layers_0/kernel': (5, 3, 8)})

    Args:
      model: A Linen or NNX module. For Linen, `model.init(key, *args, **kwargs)` is traced without any
        computation. An NNX module contains its layers, so it needs no inputs.
      *args: Example inputs of a Linen module.
      **kwargs: Keyword arguments of a Linen module.

    Returns:
      A predicate to pass as `where`.

    Raises:
      InputError: If `model` is not a Linen or NNX module, or has no convolution layer.
    """
    shapes = (
        _get_linen_kernel_shapes(model, args, kwargs)
        if isinstance(model, nn.Module)
        else _get_nnx_kernel_shapes(model)
    )
    dense_shapes = {path: shape for path, shape in shapes.items() if len(shape) == 2}
    convolution_shapes = {path: shape for path, shape in shapes.items() if path not in dense_shapes}
    if not convolution_shapes:
        raise InputError(f"{type(model).__name__} has no Conv or ConvTranspose layer to factorize.")
    return ConvolutionSelector(convolution_shapes, dense_shapes)


def _look_up_shape(shapes: Mapping[str, Shape], path: str) -> Shape | None:
    return shapes.get(path) or shapes.get(path.removeprefix("params/"))


_get_trace_context = functools.cache(jax.make_user_context)


def _get_linen_kernel_shapes(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}

    def record_kernel_shape(
        call_method: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any
    ) -> Any:
        with _get_trace_context()(object()):  # otherwise `nn.jit` reuses a cached trace and skips its layers
            output, layer = call_method(*args, **kwargs), context.module
        if isinstance(layer, nn.Conv | nn.ConvTranspose | nn.Dense) and layer.has_variable(
            "params", "kernel"
        ):
            path = "/".join((*layer.path, "kernel"))
            shape = meta.unbox(collapse_kernel(layer.get_variable("params", "kernel"), path)).shape
            if len(shape) == 2 or not isinstance(layer, nn.Dense):  # a subclass may define any kernel
                shapes[path] = shape
        return output

    with nn.intercept_methods(record_kernel_shape), _get_trace_context()(object()):
        jax.eval_shape(lambda key: model.init(key, *args, **kwargs), jax.random.key(0))
    return shapes


def _get_nnx_kernel_shapes(model: Any) -> dict[str, Shape]:
    from flax import nnx  # imported lazily, because Linen models do not need it

    if not isinstance(model, nnx.Module):
        raise InputError(f"model must be a Linen or NNX module, got {type(model).__name__}.")
    shapes: dict[str, Shape] = {}
    for keys, layer in nnx.iter_graph(model):
        path = "/".join(map(str, (*keys, "kernel")))
        if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
            shapes[path] = tuple(layer.kernel_shape)
        elif isinstance(layer, nnx.Linear):
            shapes[path] = (layer.in_features, layer.out_features)
    return shapes
