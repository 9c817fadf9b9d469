"""Train convolution kernels as products of factors, and serve the plain network."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ovp_jax.factors import (
        FactorizedConv,
        Method,
        collapse_params,
        factorize_params,
        find_convolutions,
        refactorize_params,
        register_method,
    )
    from ovp_jax.factors.summary import summarize
    from ovp_jax.optim import (
        add_decayed_kernels,
        carry_over,
        factorize_optimizer,
        factors_of,
        grouped_sgd,
        update_average,
    )
    from ovp_jax.serving import load_model

__all__ = [
    "FactorizedConv",
    "Method",
    "add_decayed_kernels",
    "carry_over",
    "collapse_params",
    "factorize_optimizer",
    "factorize_params",
    "factors_of",
    "find_convolutions",
    "grouped_sgd",
    "load_model",
    "refactorize_params",
    "register_method",
    "summarize",
    "update_average",
]


def __getattr__(name: str) -> Any:
    """Imports public names and submodules on first use, so that a command handles Ctrl-C before JAX loads."""
    if name in __all__:
        for module_name in ("factors", "optim", "factors.summary", "serving"):
            if hasattr(module := importlib.import_module(f"{__name__}.{module_name}"), name):
                return globals().setdefault(name, getattr(module, name))
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
