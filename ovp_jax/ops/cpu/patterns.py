"""Recognizes the traces of standard convolution, max pooling and BatchNorm, and gives their replacements.

Each replacement transposes to the native layout and back. XLA cancels the transposes between two of them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array

from ovp_jax.ops.conv import conv_general_dilated
from ovp_jax.ops.layout import can_reshape_freely, get_spatial_axes, to_native_layout
from ovp_jax.ops.normalize import compute_moments, pool_scale_and_shift, scale_and_shift
from ovp_jax.ops.pool import select_max_pool

Producers = Mapping[Var, JaxprEqn]
Replacement = tuple[Callable[..., Array], list[Any]]  # a function, and the variables to call it with


def find_replacement(equation: JaxprEqn, producers: Producers) -> Replacement | None:
    """Returns a faster way to compute the result of `equation`, or None.

    Args:
      equation: an equation of a jaxpr.
      producers: the equation that defines each variable of that jaxpr.
    """
    name, params = equation.primitive.name, equation.params
    operands: list[Any] = list(equation.invars)
    if name == "conv_general_dilated" and _are_supported([*operands, *equation.outvars]):
        return partial(_convolve, **params), operands
    if name == "reduce_window_max" and _are_supported([*operands, *equation.outvars]):
        max_pool = select_max_pool(params, spatial_axes=(1, 2))
        return max_pool and _replace_max_pool(max_pool, operands[0], producers)
    if name == "reduce_sum" and tuple(params["axes"]) == (0, 1, 2) and _are_supported(operands, jnp.float32):
        squared = _get_operands(operands[0], "square", producers)
        return partial(_sum_powers, 2 if squared else 1), squared or operands
    if name == "add" and (operands := _match_normalization(operands, producers)):
        return partial(_normalize_channels, partial(scale_and_shift, train=True)), operands
    return None


def _replace_max_pool(max_pool: Callable[[Array], Array], x: Var, producers: Producers) -> Replacement:
    """Returns a replacement of `max_pool(x)` that pools before any BatchNorm and ReLU that compute `x`."""
    normalized = _get_relu_operand(x, producers) or x
    if not (operands := _match_normalization(_get_operands(normalized, "add", producers), producers)):
        return partial(_apply_in_native_layout, max_pool), [x]
    normalize = partial(_normalize_channels, partial(pool_scale_and_shift, max_pool=max_pool))
    return (normalize if normalized is x else lambda *arrays: jax.nn.relu(normalize(*arrays))), operands


def _match_normalization(terms: list[Any], producers: Producers) -> list[Any]:
    """Returns `[x, mean, gain, bias]` if `terms` are `(x - mean) * gain` and `bias`, or else no variables."""
    if (
        terms
        and (factors := _get_operands(terms[0], "mul", producers))
        and (difference := _get_operands(factors[0], "sub", producers))
        and _are_supported(operands := [*difference, factors[1], terms[1]], jnp.float32)
        and all(vector.aval.shape == (1, 1, 1, operands[0].aval.shape[-1]) for vector in operands[1:])
    ):
        return operands
    return []


def _get_relu_operand(variable: Var, producers: Producers) -> Any:
    """Returns `x` if `variable` is `jax.nn.relu(x)`, or else None."""
    operands = _get_operands(variable, "custom_jvp_call", producers)
    if len(operands) != 1:
        return None
    # The name alone could also be that of a user's own function.
    (relu,) = jax.make_jaxpr(jax.nn.relu)(operands[0].aval).eqns
    return (
        operands[0]
        if str(producers[variable].params["call_jaxpr"]) == str(relu.params["call_jaxpr"])
        else None
    )


def _are_supported(variables: list[Any], dtype: Any = jnp.floating) -> bool:
    return all(
        can_reshape_freely(variable.aval) and jnp.issubdtype(variable.aval.dtype, dtype)
        for variable in variables
    )


def _get_operands(variable: Any, primitive_name: str, producers: Producers) -> list[Any]:
    """Returns the operands of the equation that defines `variable`, if it applies `primitive_name`."""
    producer = producers.get(variable) if isinstance(variable, Var) else None
    return list(producer.invars) if producer and producer.primitive.name == primitive_name else []


def _convolve(x: Array, kernel: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    native_spec = (2, 3, 0, 1)  # the batch, channel and spatial axes of HWNC
    native_dimensions = dimension_numbers._replace(lhs_spec=native_spec, out_spec=native_spec)
    x = jnp.moveaxis(x, dimension_numbers.lhs_spec, native_spec)
    y = conv_general_dilated(x, kernel, dimension_numbers=native_dimensions, **params)
    return jnp.moveaxis(y, native_spec, dimension_numbers.out_spec)


def _sum_powers(power: int, x: Array) -> Array:
    """Sums `x ** power` for each channel. XLA merges the passes for the powers 1 and 2."""
    return compute_moments(to_native_layout(x))[power - 1] * (x.size // x.shape[-1])


def _normalize_channels(
    transform: Callable[..., Array], x: Array, mean: Array, gain: Array, bias: Array
) -> Array:
    """Computes `(x - mean) * gain + bias` with `transform`."""
    return _apply_in_native_layout(
        partial(transform, gain=gain.ravel(), shift=(bias - mean * gain).ravel()), x
    )


def _apply_in_native_layout(function: Callable[[Array], Array], x: Array) -> Array:
    return jnp.moveaxis(function(to_native_layout(x)), get_spatial_axes(), (1, 2))
