"""Digests of user-defined code, which detect that it has changed since a file was written.

A digest covers the traced computation, so it ignores comments, formatting and the code's location. The trace
also depends on the libraries and the backend, so digests from two environments are not comparable.
"""

import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from pydantic import BaseModel, ConfigDict

from ovp_jax._utils.tree_paths import format_path
from ovp_jax.errors import InputError

# These parameters of a primitive do not affect its result.
_IGNORED_PARAMETERS = {"name", "inline", "keep_unused", "donated_invars"}

logger = logging.getLogger(__name__)


class Definition(BaseModel):
    """Identifies a function.

    Attributes:
      structure: the digest of the paths and shapes of its inputs and outputs.
      computation: the digest of its trace.
      environment: the library versions and the backend that traced it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    structure: str
    computation: str
    environment: str


def trace_definition(function: Callable[..., Any], *arguments: Any) -> Definition:
    """Returns the definition of `function`, for pytree `arguments` of which only the shapes are used."""
    with jax.default_matmul_precision("highest"):  # the caller's setting would appear in the trace
        jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    leaves = jax.tree.leaves_with_path((arguments, outputs))
    structure = [(format_path(path), leaf.shape) for path, leaf in leaves]
    return Definition(
        structure=_compute_digest(structure),
        computation=_describe_value(jaxpr),
        environment=_get_environment(),
    )


def check_definition(stored: Definition | None, current: Definition | None, subject: str, hint: str) -> None:
    """Checks that two definitions are equal. Only warns if their environments may explain a difference.

    Args:
      stored: the definition in a file; None for built-in code.
      current: the definition of the code that the caller has supplied.
      subject: the start of the message, such as "The model of runs/a".
      hint: the remedy.

    Raises:
      InputError: if the structures differ, or if the computations differ in the same environment.
    """
    if stored == current:
        return
    if not stored or not current or stored.structure != current.structure:
        difference = "the names or shapes of its arrays differ"
    elif stored.environment == current.environment:
        difference = "its computation differs"
    else:
        if stored.computation != current.computation:
            _warn_about_environment(stored.environment, current.environment)
        return
    raise InputError(f"{subject} has another definition than the one supplied: {difference}. {hint}")


@functools.cache
def _warn_about_environment(stored: str, current: str) -> None:
    """Warns once, however many runs of a study are checked."""
    logger.warning(
        "Cannot verify that the supplied code is unchanged: it was stored with %s, and its trace with %s "
        "differs, which the environment alone may cause. Continuing.",
        stored,
        current,
    )


@functools.cache
def _get_environment() -> str:
    names = ("jax", "flax", "optax", "ovp-jax")
    return ", ".join([*(f"{name} {version(name)}" for name in names), jax.default_backend()])


def _describe_equations(jaxpr: core.Jaxpr) -> Iterator[Any]:
    indices = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def describe_operands(operands: list[Any]) -> list[Any]:
        return [_describe_value(x.val) if isinstance(x, core.Literal) else indices[x] for x in operands]

    for equation in jaxpr.eqns:
        parameters = {key: value for key, value in equation.params.items() if key not in _IGNORED_PARAMETERS}
        yield equation.primitive.name, describe_operands(equation.invars), _describe_value(parameters)
        for variable in equation.outvars:
            indices[variable] = len(indices)
    yield describe_operands(jaxpr.outvars)


def _describe_value(value: Any) -> str:
    """Returns a description that is equal in every process: without addresses or source locations."""
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        equations = list(_describe_equations(value if isinstance(value, core.Jaxpr) else value.jaxpr))
        return _compute_digest([equations, _describe_value(getattr(value, "consts", []))])
    if isinstance(value, Mapping):
        return _describe_value(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_value, value))})"
    if isinstance(value, int | str | np.dtype | None):
        return str(value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _describe_value(jax.random.key_data(value))
    if isinstance(value, float) or hasattr(value, "__array__"):
        array = np.asarray(value)
        if jnp.issubdtype(array.dtype, jnp.floating):  # rounded, since the last bits depend on the CPU
            return (
                f"{float(array):.6g}"
                if array.ndim == 0
                else _compute_digest(_round_to_bfloat16(array).tolist())
            )
        return _compute_digest(array.tolist())
    return type(value).__name__


def _round_to_bfloat16(array: np.ndarray) -> np.ndarray:
    return array.astype(jnp.bfloat16).astype(np.float32)


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
