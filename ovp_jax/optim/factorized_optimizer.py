"""Factorization inside the optimizer, which preserves the model, its parameters and each update norm.

Let `J` be the Jacobian of a kernel with respect to its factors, and `u` the wrapped optimizer's update of the
kernel. The factors change by `a Jᵀu`, as in gradient descent, so the kernel changes by about `a J Jᵀu`. The
scalar `a` makes that norm equal to `‖u‖`: the optimizer sets the norm, and the factors set the direction.
"""

import functools
import sys
import warnings
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ovp_jax._utils.tree_paths import format_path
from ovp_jax.errors import InputError
from ovp_jax.factors.kernel import (
    factorize_kernel,
    get_method_name,
    promote_to_float32,
    replace_factors,
    unpack_factors,
)
from ovp_jax.factors.method import Factors, Method
from ovp_jax.factors.methods import get_method
from ovp_jax.factors.selection import Methods, Regex, Where, select_kernels
from ovp_jax.factors.sharding import get_partition_spec, reshard_like, unbox_array
from ovp_jax.factors.tree import get_nodes_by_path
from ovp_jax.optim.factor_state import TREE_UTILITIES_HINT, FactorState

MethodPlan = dict[str, tuple[str, int]]  # each kernel's method and number of stack axes, by path

MAX_NONLINEAR_FRACTION = 0.1  # of the update norm; above it, the first-order change is applied instead
MAX_RELATIVE_DRIFT = 0.01  # between a kernel and the product of its factors; above bfloat16's rounding error


def factorize_optimizer(
    optimizer: optax.GradientTransformation,
    method: Methods = "tqrd",
    *,
    where: Where = None,
    dense: Regex | None = None,
    key: Array | None = None,
    start: int = 0,
    every: int | None = None,
    stop: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` to train a plain model's kernels through factors, at the plain learning rate.

    The factors are stored in the optimizer state. `optimizer` receives only plain kernels, so its masks,
    moments and weight decay apply to those, and the parameters need no collapsing for inference. If other
    code changes a kernel by more than 1%, the next `update` that receives `params` decomposes it again.

    >>> params = {"kernel": jax.random.normal(jax.random.key(0), (3, 3, 64, 64))}
    >>> sgd = factorize_optimizer(optax.sgd(0.25))
    >>> updates, _ = sgd.update(params, sgd.init(params), params)
    >>> round(float(optax.tree.norm(updates) / optax.tree.norm(params)), 1)
    0.2

    Args:
      optimizer: An optax optimizer that includes its learning rate and performs no line search.
      method: A method name, or a dict from regexes to method names, as for `factorize_params`.
      where: The kernels to select, as for `factorize_params`.
      dense: The dense kernels to select, as for `factorize_params`.
      key: The random key for methods that initialize some factors randomly.
      start: The number of plain steps before factorization starts.
      every: The interval, in steps from `start`, at which the kernels are decomposed again.
      stop: The total step count after which updates are plain again.

    Returns:
      An optax transformation whose state is a `FactorState`.

    Raises:
      InputError: Unless `0 <= start < stop` and `every >= 1`. `init` raises it for factorized `params` or an
        invalid selection, and `update` for a line search or if `start` or `every` is set without `params`.
    """
    if start < 0 or (every is not None and every < 1) or (stop is not None and stop <= start):
        raise InputError(
            f"Expected 0 <= start < stop and every >= 1, got start={start}, stop={stop} and every={every}."
        )

    def factorize(kernels: dict[str, Any], steps: Array, plan: MethodPlan) -> dict[str, Any]:
        keys = jax.random.split(
            jax.random.fold_in(jax.random.key(0) if key is None else key, steps), len(plan)
        )
        return {
            path: _factorize_parameter(kernels[path], name, kernel_key, stack_rank)
            for (path, (name, stack_rank)), kernel_key in zip(sorted(plan.items()), keys, strict=True)
        }

    def init(params: Any) -> FactorState:
        if isinstance(params, optax.LookaheadParams):
            raise InputError("params is a LookaheadParams. Wrap factorize_optimizer in optax.lookahead.")
        if any(map(get_method_name, get_nodes_by_path(params).values())):
            raise InputError(
                "params contains factorized kernels, but factorize_optimizer expects plain ones. "
                "Remove the call to factorize_params."
            )
        steps = jnp.zeros((), jnp.int32)
        structure: Any = jax.tree.structure(params)
        if structure.num_nodes == 1 and not structure.num_leaves:
            # `optax.tree.map_params` probes with a placeholder, and needs a leaf where the factors will be.
            return FactorState(optimizer.init(params), steps, steps)  # type: ignore[arg-type]
        plan = {
            path: (str(selection.method), selection.stack_rank)
            for path, selection in select_kernels(params, method, where, dense).items()
        }
        kernels = get_nodes_by_path(params) | _get_nnx_variables(params)
        return FactorState(
            optimizer.init(params), steps, factorize(kernels, steps, _remove_norm_only_methods(plan))
        )

    def synchronize_factors(
        state: FactorState, kernels: dict[str, Array], is_active: Array
    ) -> dict[str, Any]:
        """Decomposes each kernel again if it is scheduled or has drifted from its factors' product."""
        steps = state.steps
        unpacked_kernels = {path: unpack_factors(node, path) for path, node in state.factored.items()}
        plan = {
            path: (str(get_method_name(state.factored[path])), unpacked.stack_rank)
            for path, unpacked in unpacked_kernels.items()
        }
        is_scheduled = (steps - start) % every == 0 if every else (steps == start) & (start > 0)
        is_stale = {
            path: is_active
            & (
                is_scheduled
                | unpacked.map_layers(_has_drifted, promote_to_float32(unbox_array(kernels[path]))).any()
            )
            for path, unpacked in unpacked_kernels.items()
        }

        def replace_stale_factors() -> dict[str, Any]:
            factored = {}
            for path, node in factorize(kernels, steps, plan).items():
                select_factor = functools.partial(jnp.where, is_stale[path])
                factors = jax.tree.map(
                    select_factor, unpack_factors(node, path).factors, unpacked_kernels[path].factors
                )
                factored[path] = replace_factors(state.factored[path], factors)
            return factored

        # One conditional for all kernels, because a GPU synchronizes with the host at each.
        is_any_stale = jnp.any(jnp.array(list(is_stale.values())))
        return jax.lax.cond(is_any_stale, replace_stale_factors, lambda: dict(state.factored))

    @jax.jit  # otherwise an update outside `jit` recompiles the conditional on every call
    def precondition_updates(
        updates: dict[str, Array], state: FactorState, kernels: dict[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        """Returns the factorized kernels' updates and their next factors. All dicts are keyed by path."""
        is_active = (state.steps >= start) & (stop is None or state.steps < stop)
        factored = synchronize_factors(state, kernels, is_active) if kernels else dict(state.factored)
        changes = {}
        for path, plain_update in updates.items():
            unpacked = unpack_factors(factored[path], path)
            promoted_update = promote_to_float32(unbox_array(plain_update))
            factors, change = unpacked.map_layers(
                _precondition_kernel_update, jnp.where(is_active, promoted_update, 0)
            )
            factored[path] = replace_factors(factored[path], factors)
            change = jnp.where(is_active, change, promoted_update).astype(plain_update.dtype)
            changes[path] = reshard_like(change, get_partition_spec(plain_update), like=plain_update)
        return changes, factored

    def update(
        updates: Any, state: FactorState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, FactorState]:
        if "value_fn" in extra_args:
            raise InputError(
                "update received value_fn, but factorize_optimizer changes the update direction, which "
                "invalidates a line search. Use factorize_params instead."
            )
        if not isinstance(state, FactorState):
            raise InputError(
                f"state is a {type(state).__name__}, not the FactorState that init returned. "
                f"{TREE_UTILITIES_HINT}"
            )
        if params is None and (start or every):
            raise InputError(
                f"params is required with start={start} and every={every}. Call update(grads, state, params)."
            )
        updates, inner = optax.with_extra_args_support(optimizer).update(
            updates, state.inner, params, **extra_args
        )
        plain_updates, kernels = (_select_leaves(tree, state.factored) for tree in (updates, params))
        changes, factored = precondition_updates(plain_updates, state._replace(inner=()), kernels)
        updates = jax.tree.map_with_path(lambda keys, leaf: changes.get(format_path(keys), leaf), updates)
        return updates, FactorState(inner, optax.safe_increment(state.steps), factored)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def factors_of(state: optax.OptState) -> dict[str, Any]:
    """Extracts the factorized kernels from an optimizer state.

    Args:
      state: A state of `factorize_optimizer`, or any optax state that contains one.

    Returns:
      A dict from kernel path to factorized kernel, which `summarize` accepts.
    """
    matches = optax.tree.get_all_with_path(state, "factored")
    return {path: node for _, factored in matches for path, node in factored.items()}


def _remove_norm_only_methods(plan: MethodPlan) -> MethodPlan:
    norm_only_methods = {name for name, _ in plan.values() if not get_method(name).steers}
    for name in sorted(norm_only_methods):
        warnings.warn(
            f"method={name!r} changes only the update norm, which factorize_optimizer preserves, so its "
            "kernels train as plain kernels. Use factorize_params or FactorizedConv instead.",
            stacklevel=3,
        )
    return {path: entry for path, entry in plan.items() if entry[0] not in norm_only_methods}


def _select_leaves(tree: Any, paths: Container[str]) -> dict[str, Array]:
    leaves = {format_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}
    return {path: leaf for path, leaf in leaves.items() if path in paths}


def _get_nnx_variables(params: Any) -> dict[str, Any]:
    if "flax.nnx" not in sys.modules:
        return {}
    from ovp_jax.factors.nnx_variables import get_variables_by_path

    return get_variables_by_path(params)


def _factorize_parameter(parameter: Any, method_name: str, key: Array, stack_rank: int) -> Any:
    """Returns the factors, in float32 or wider, of an array, a Linen box or an NNX variable."""

    def prepare_array(array: Any) -> Array:
        # optax's `init` accepts shapes. The first `update` then decomposes the real kernel.
        return promote_to_float32(jnp.zeros_like(array) if isinstance(array, jax.ShapeDtypeStruct) else array)

    def factorize(kernel: Any) -> Any:
        return factorize_kernel(jax.tree.map(prepare_array, kernel), method_name, key, stack_rank)

    if not _get_nnx_variables(parameter):
        return factorize(parameter)
    from ovp_jax.factors.nnx_variables import factorize_variable

    return factorize_variable(parameter, factorize)


def _has_drifted(method: Method, factors: Factors, kernel: Array) -> Array:
    """Returns whether the product of `factors` is far from `kernel`, or is not finite."""
    distance = jnp.linalg.norm(method.compose(factors) - kernel)
    return ~(distance <= MAX_RELATIVE_DRIFT * jnp.linalg.norm(kernel))


def _precondition_kernel_update(
    method: Method, factors: Factors, plain_update: Array
) -> tuple[Factors, Array]:
    """Returns the next factors and the kernel's update.

    If `plain_update` is zero or not finite, it and the factors are returned unchanged.
    """

    def compose(factors: Factors) -> Array:  # a masked entry, as in pruning, must not change
        return jnp.where(plain_update == 0, 0, method.compose(factors))

    kernel, compute_vjp = jax.vjp(compose, factors)
    update_norm = jnp.linalg.norm(plain_update)
    (direction,) = optax.tree.conj(compute_vjp(plain_update.conj()))  # the adjoint, for a complex kernel
    _, tangent = jax.jvp(compose, (factors,), (direction,))
    tangent_norm = jnp.linalg.norm(tangent)
    step_size = update_norm / jnp.where(tangent_norm == 0, jnp.inf, tangent_norm)  # 0/0 fails `debug_nans`
    next_factors = optax.tree.add_scale(factors, step_size, direction)
    exact_change, linear_change = compose(next_factors) - kernel, step_size * tangent
    is_near_linear = jnp.linalg.norm(exact_change - linear_change) <= MAX_NONLINEAR_FRACTION * update_norm
    change = jnp.where(is_near_linear, exact_change, linear_change)
    is_valid = jnp.isfinite(step_size) & (step_size > 0)
    return optax.tree.where(is_valid, (next_factors, change), (factors, plain_update))
