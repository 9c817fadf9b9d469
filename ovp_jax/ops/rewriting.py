"""Substitutes the fast CPU operations in the trace of a function that is written with standard layers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from ovp_jax.ops.cpu.patterns import Producers, find_replacement
from ovp_jax.ops.platforms import is_cpu_backend

Tree = TypeVar("Tree")

# The primitives whose bodies are rewritten. A function with a custom derivative is left unchanged.
_CONTAINERS = {"jit", "remat2", "checkpoint", "scan", "cond"}


def call_with_fast_operations(function: Callable[[], Tree]) -> Tree:
    """Calls `function`, on a CPU with fast 2-D convolutions, and fast NHWC max pooling and BatchNorm.

    Args:
      function: a traceable function that returns a pytree of arrays. It may close over tracers.

    Returns:
      The result of `function`.
    """
    if not is_cpu_backend():
        return function()
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_rewrite_jaxprs(jaxpr))())


def _rewrite_jaxprs(value: Any) -> Any:
    """Rewrites a jaxpr or a tuple of them, and returns any other value unchanged."""
    if isinstance(value, Jaxpr):
        producers = {variable: equation for equation in value.eqns for variable in equation.outvars}
        equations = [_rewrite_equation(equation, producers) for equation in value.eqns]
        return value if equations == value.eqns else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        jaxpr = _rewrite_jaxprs(value.jaxpr)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    return tuple(map(_rewrite_jaxprs, value)) if type(value) is tuple else value


def _rewrite_equation(equation: JaxprEqn, producers: Producers) -> JaxprEqn:
    """Replaces `equation`. XLA removes the equations whose results are then unused."""
    if equation.primitive.name in _CONTAINERS:
        params = {name: _rewrite_jaxprs(value) for name, value in equation.params.items()}
        return equation if params == equation.params else equation.replace(params=params)
    if replacement := find_replacement(equation, producers):
        function, operands = replacement
        (call,) = jax.make_jaxpr(jax.jit(function))(*(operand.aval for operand in operands)).eqns
        return equation.replace(invars=operands, primitive=call.primitive, params=call.params)
    return equation
