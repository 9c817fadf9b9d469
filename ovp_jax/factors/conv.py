"""A Linen convolution that stores its kernel as factors."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from flax.core import meta

from ovp_jax.errors import InputError
from ovp_jax.factors.kernel import collapse_kernel, factorize_kernel
from ovp_jax.factors.methods import DEFAULT_METHOD, get_method
from ovp_jax.ops import conv_general_dilated


class FactorizedConv(nn.Conv):
    """A `flax.linen.Conv`, with all its arguments, whose kernel is trained as a product of factors.

    For the same random key it has the same initial kernel and automatic name as `Conv`, so `collapse_params`
    of its parameters loads into the plain model. It also accepts collapsed parameters.

    >>> layer = FactorizedConv(8, (3, 3), method="rsvd")
    >>> variables = layer.init(jax.random.key(0), jax.numpy.ones((1, 8, 8, 4)))
    >>> jax.tree.map(jax.numpy.shape, variables["params"]["kernel"])
    {'ovp_rsvd': {'s': (9, 9), 'u': (9, 4, 8), 'vt': (9, 3, 3)}}

    Attributes:
      method: The factorization method that `init` uses; `apply` reads the method from the parameters. The
        default trains at the learning rate of `Conv`. If the method does not apply to the kernel's shape, or
        inside `WeightNorm` or `SpectralNorm`, the kernel stays plain and a warning is issued.

    Raises:
      InputError: If `method` is unknown, or the stored kernel has a different shape than the layer expects.
    """

    conv_general_dilated: Callable[..., Any] | None = conv_general_dilated
    method: str = DEFAULT_METHOD

    def __post_init__(self) -> None:
        get_method(self.method)
        super().__post_init__()

    @nn.nowrap
    def param(self, name: str, init_fn: Callable[..., Any], *init_args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Overrides `Module.param` to store "kernel" as factors, and to return their product."""
        if name != "kernel":
            return super().param(name, init_fn, *init_args, **kwargs)

        path, shape = "/".join((*self.path, name)), tuple(init_args[0])

        def initialize_kernel() -> Any:
            key = self.make_rng("params")
            if reason := _get_wrapper_conflict() or get_method(self.method).unsuited(shape):
                warnings.warn(f"method={self.method!r} leaves {path} plain: {reason}.", stacklevel=2)
                return init_fn(key, *init_args)
            return factorize_kernel(init_fn(key, *init_args), self.method, jax.random.fold_in(key, 1))

        # `super().param` would retrace the decomposition on every `apply`.
        node = self.variable("params", name, initialize_kernel, unbox=False).value
        kernel = meta.unbox(collapse_kernel(node, path))
        if kernel.shape != shape:
            raise InputError(
                f"{path} has shape {kernel.shape}, but the layer expects {shape}. "
                "Pass parameters that were created for this model, or initialize it again."
            )
        return kernel


def _get_wrapper_conflict() -> str | None:
    """Returns why an enclosing module needs a plain kernel, or None if none does."""
    # A wrapper is not the `parent` of the layer that it is given, so only the call stack shows it.
    for module in nn.module._context.module_stack:
        if isinstance(module, nn.WeightNorm | nn.SpectralNorm):
            return (
                f"the enclosing {type(module).__name__} would normalize each factor instead of the kernel. "
                "Use factorize_params to factorize it"
            )
    return None


# Flax names a layer, and derives its key, from the name of its class.
FactorizedConv.__name__ = nn.Conv.__name__
