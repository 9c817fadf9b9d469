"""Over-parameterizes kernels as products of factors, in a layer or in any parameter tree."""

from ovp_jax.factors.conv import FactorizedConv
from ovp_jax.factors.convolutions import find_convolutions
from ovp_jax.factors.method import Method
from ovp_jax.factors.methods import METHODS, get_method, register_method, resolve_method_name
from ovp_jax.factors.tree import collapse_params, factorize_params, refactorize_params

__all__ = [
    "METHODS",
    "FactorizedConv",
    "Method",
    "collapse_params",
    "factorize_params",
    "find_convolutions",
    "get_method",
    "refactorize_params",
    "register_method",
    "resolve_method_name",
]
