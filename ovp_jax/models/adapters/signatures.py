"""Passes a user's factory or module only the arguments that its signature names."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array

from ovp_jax._utils.user_code import Factory

_TRAINING_FLAGS = ("train", "training", "is_training", "is_train")
_INFERENCE_FLAGS = ("deterministic", "use_running_average", "inference")
_KEY_PARAMETERS = ("rngs", "rng", "key")


def get_mode_flags(train: bool) -> dict[str, bool]:
    """Returns the value of each conventional flag for training or inference mode."""
    return dict.fromkeys(_TRAINING_FLAGS, train) | dict.fromkeys(_INFERENCE_FLAGS, not train)


def get_parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """Returns the parameters of a function, or of the `__init__` of a class or a partial of one."""
    bound = function if isinstance(function, functools.partial) else functools.partial(function)
    if isinstance(bound.func, type):  # the `__call__` of NNX's metaclass hides the signature
        constructor = bound.func.__init__  # type: ignore[misc]
        if constructor is object.__init__:
            return {}
        function = functools.partial(constructor, None, *bound.args, **bound.keywords)
    return inspect.signature(function).parameters


def call_factory(factory: Factory, options: Mapping[str, Any], key: Array) -> Any:
    """Returns the factory's module, given the `options` that it takes, and `rngs` seeded by `key`."""
    parameters = get_parameters(factory)
    kwargs = {name: value for name, value in options.items() if name in parameters}
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if has_kwargs:
        kwargs["num_classes"] = options["num_classes"]
    for name, value in get_mode_flags(True).items():  # the binding sets such an attribute for each mode
        if name in parameters and parameters[name].default is inspect.Parameter.empty:
            kwargs[name] = value
    if "rngs" not in parameters:
        try:
            return factory(**kwargs)
        except TypeError as error:  # `**kwargs` may be forwarded to an NNX constructor
            if not has_kwargs or "'rngs'" not in str(error):
                raise

    from flax import nnx  # imported lazily, because Linen models do not need it

    # A constructor may convert arrays to Python numbers, and may annotate mesh axes that training lacks.
    with jax.ensure_compile_time_eval(), nnx.use_eager_sharding(False):
        return factory(**kwargs, rngs=nnx.Rngs(key))


def get_call_arguments(
    module: Any, inputs: Array, train: bool, key: Array | None
) -> tuple[tuple, dict[str, Any]]:
    """Builds the arguments of `module.__call__` from its signature.

    Args:
      module: a Linen or NNX module.
      inputs: the first argument.
      train: the mode, for any parameter of `get_mode_flags`.
      key: the random key for a parameter named `rngs`, `rng` or `key`, or None to pass only a required one.

    Returns:
      The positional arguments and the keyword arguments.
    """
    flags, args, kwargs = get_mode_flags(train), list[Any]([inputs]), {}
    for index, parameter in enumerate(get_parameters(module.__call__).values()):
        if parameter.name in flags:
            value = flags[parameter.name]
        elif parameter.name in _KEY_PARAMETERS and (key is not None or parameter.default is parameter.empty):
            value = _convert_key(jax.random.key(0) if key is None else key, parameter)
        else:
            continue
        # The `static_argnums` of `nn.remat` and `nn.jit` apply only to positional arguments.
        if index == len(args) and parameter.kind is not parameter.KEYWORD_ONLY:
            args.append(value)
        else:
            kwargs[parameter.name] = value
    return tuple(args), kwargs


def _convert_key(key: Array, parameter: inspect.Parameter) -> Any:
    """Returns an `nnx.Rngs` for a parameter named `rngs` that is not annotated as an array, or else `key`."""
    if parameter.name != "rngs" or "Array" in str(parameter.annotation):
        return key

    from flax import nnx

    return nnx.Rngs(key)
