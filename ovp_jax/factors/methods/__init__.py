"""The method registry. Every method composes in weight space and preserves the initial kernel."""

import functools
import inspect
import re

from ovp_jax.errors import InputError, format_suggestion
from ovp_jax.factors.method import Method
from ovp_jax.factors.methods import (
    branches,
    doconv,
    expandnet,
    matrix,
    normed,
    orepa,
    scaled_qr,
    spectral,
    whitened,
)

METHODS = {
    "tqrd": matrix.TQRD,
    "rsvd": matrix.RSVD,
    "lu": matrix.LU,
    "doconv": doconv.DOCONV,
    "expandnet": expandnet.EXPANDNET,
    "acnet": branches.ACNET,
    "repvgg": branches.REPVGG,
    "orepa": orepa.OREPA,
    "spectral": spectral.SPECTRAL,
    "normed": normed.NORMED,
    "scaled_qr": scaled_qr.SCALED_QR,
    "whitened": whitened.WHITENED,
}
AUTO_METHOD = "whitened"
DEFAULT_METHOD = "scaled_qr"  # of FactorizedConv and factorize_params
_RESERVED_NAMES = frozenset({"none", "auto", *METHODS})


def register_method(name: str, method: Method) -> None:
    """Registers a factorization method in this process.

    A process that collapses trees factorized with the method must also register it.

    Args:
      name: The name to pass as `method`: a lowercase letter, then lowercase letters, digits or underscores.
      method: The method's functions.

    Raises:
      InputError: If `name` is invalid or reserved, or `method` is not a `Method`.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in _RESERVED_NAMES:
        raise InputError(
            f"name={name!r} is reserved or invalid. Choose a new name that matches [a-z][a-z0-9_]*."
        )
    if not isinstance(method, Method):
        raise InputError(
            f"method must be a Method(decompose, compose), got {type(method).__name__} for name={name!r}."
        )
    METHODS[name] = method


def resolve_method_name(name: str) -> str:
    """Resolves the alias "auto", so that stored names stay valid if a later release redefines it.

    Args:
      name: A method name or "auto".

    Returns:
      The method name to store in configs and parameter trees.
    """
    return AUTO_METHOD if name == "auto" else name


def get_method(name: str) -> Method:
    """Looks up a registered method.

    Args:
      name: A method name or "auto", with an optional size suffix, as in "spectral-64".

    Returns:
      The method, with the size bound to its `decompose`.

    Raises:
      InputError: If the method is unknown, or the size suffix is unsupported or invalid.
    """
    base_name, separator, size = str(resolve_method_name(name)).partition("-")
    if base_name not in METHODS:
        raise InputError(f"Unknown method {name!r}. {format_suggestion(str(name), ('auto', *METHODS))}")
    if separator and "size" not in inspect.signature(METHODS[base_name].decompose).parameters:
        raise InputError(f"Method {name!r} has an unsupported size suffix. Did you mean {base_name!r}?")
    if separator and not re.fullmatch("[1-9][0-9]{0,4}", size):
        raise InputError(f"The size in {name!r} must be an integer from 1 to 99999, as in '{base_name}-2'.")
    return _bind_size(METHODS[base_name], int(size)) if separator else METHODS[base_name]


@functools.cache  # one object per size, because the compilation caches are keyed by the method
def _bind_size(method: Method, size: int) -> Method:
    return method._replace(decompose=functools.partial(method.decompose, size=size))
