"""The model and optimizer factories that a caller passes, and the definitions that identify them."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ovp_jax._utils.user_code import Factory, format_factory_name, report_user_errors
from ovp_jax.config import Config
from ovp_jax.errors import InputError
from ovp_jax.models.adapters import ModelAdapter
from ovp_jax.models.definition import Definition, check_definition, trace_definition
from ovp_jax.models.spec import ModelSpec
from ovp_jax.ops import use_platform
from ovp_jax.optim.optimizers import OPTIMIZERS
from ovp_jax.training.kernel_selection import factorize_selected_kernels
from ovp_jax.training.optimizer import OptimizerFactory

Definitions = Mapping[str, Definition]  # of the "model" and the "optimizer", if they are user-defined


class Factories(NamedTuple):
    """The user's model and optimizer factories. A config stores only their names."""

    model: Factory | None = None
    optimizer: OptimizerFactory | None = None


def split_factories(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], Factories]:
    """Returns `overrides` with each factory replaced by its name, and those factories.

    Raises:
      InputError: if the optimizer is an optax transformation or constructor, rather than a factory.
    """
    optimizer = overrides.get("optimizer")
    # The second parameter of an optax constructor is a momentum, which would receive the weight decay.
    module = getattr(getattr(optimizer, "func", optimizer), "__module__", None) or ""
    if module.partition(".")[0] == "optax":
        raise InputError(
            "optimizer must be a function of the schedule and the weight decay, not an optax constructor or "
            "transformation. Pass, for example, lambda lr, decay: optax.adamw(lr, weight_decay=decay)."
        )
    factories = {key: overrides[key] for key in Factories._fields if callable(overrides.get(key))}
    names = {key: format_factory_name(factory) for key, factory in factories.items()}
    return {**overrides, **names}, Factories(**factories)


def get_optimizer_factory(config: Config, factory: OptimizerFactory | None) -> OptimizerFactory | None:
    """Returns `factory`, or raises `InputError` unless it is given exactly if `config` names a factory."""
    if (config.optimizer in OPTIMIZERS) == bool(factory):
        remedy = (
            "is built in, so omit optimizer" if factory else "was a Python function. Pass it as optimizer"
        )
        raise InputError(f"optimizer={config.optimizer!r} {remedy}.")
    return factory


def trace_definitions(config: Config, spec: ModelSpec, optimizer: OptimizerFactory | None) -> Definitions:
    """Returns the definitions of a run's user-defined code, or raises `InputError` if it is invalid."""
    adapter, definitions = spec.create_adapter(config.precision), {}
    if spec.factory:
        definitions["model"] = _trace_training(adapter, spec.preparation.output_shape)
    if optimizer:
        params = adapter.get_variable_shapes()["params"]
        if config.is_factored(1) and not config.keep_step:
            factorize = functools.partial(factorize_selected_kernels, config, adapter)
            params = jax.eval_shape(factorize, params, jax.random.key(0))
        definitions["optimizer"] = _trace_optimizer(optimizer, params)
    return definitions


@functools.lru_cache(maxsize=32)
def _trace_training(adapter: ModelAdapter, input_shape: tuple[int, ...]) -> Definition:
    """Returns the definition of the model's initialization and training mode."""

    def initialize_and_apply(inputs: jax.Array, key: jax.Array) -> Any:
        variables = adapter.initialize_variables(key)
        return adapter.apply(variables, inputs, train=True, rngs={"dropout": key}, mutable=True)

    inputs = jax.ShapeDtypeStruct((2, *input_shape), jnp.float32)
    with use_platform("portable"):  # the digest must not depend on the CPU algorithms that replace layers
        return trace_definition(initialize_and_apply, inputs, jax.ShapeDtypeStruct((2,), jnp.uint32))


def _trace_optimizer(factory: OptimizerFactory, params: Any) -> Definition:
    """Returns the definition of one update of `params`, for any learning rate and weight decay.

    Raises:
      InputError: if `factory` raises, or does not return an optax transformation.
    """
    name = format_factory_name(factory)

    def update_once(params: Any, learning_rate: jax.Array, weight_decay: jax.Array) -> Any:
        optimizer = factory(lambda _: learning_rate, weight_decay)
        if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
            raise InputError(f"{name} must return an optax transformation, got {type(optimizer).__name__}.")
        return optimizer.update(params, optimizer.init(params), params)

    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    with report_user_errors(f"The optimizer {name}, given a schedule and a traced weight decay,"):
        return trace_definition(update_once, params, scalar, scalar)


def check_definitions(stored: Definitions, current: Definitions, run: object, hint: str) -> None:
    """Raises `InputError` if the model or the optimizer of `run` has changed. See `check_definition`."""
    for key in Factories._fields:
        check_definition(stored.get(key), current.get(key), f"The {key} of {run}", hint)
