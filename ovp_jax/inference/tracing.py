"""Traces JAX functions to graphs with no nested calls, in float32 and in the portable formulation."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params, primitives

from ovp_jax import ops
from ovp_jax.errors import InputError
from ovp_jax.inference.graph import Node, create_constant

CALLS = {"jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
IDENTITIES = {
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
}
HALF_PRECISION_DTYPES = (jnp.dtype("bfloat16"), jnp.dtype("float16"))


def trace_model(apply: Callable[[Any, Any], Any], variables: Any, input_node: Node) -> Node:
    """Traces a forward pass.

    Args:
      apply: a function of the variables and the input that returns one array.
      variables: a pytree of arrays. Only its structure, shapes and dtypes are read.
      input_node: the graph's input.

    Returns:
      The output node.

    Raises:
      InputError: if `apply` creates a mutable array reference.
    """
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda tree: tree, variables))
    nodes = [
        Node("variable", leaf.shape, leaf.dtype, params={"index": index}) for index, leaf in enumerate(leaves)
    ]
    # The default precision is resolved when the graph runs, so that a cached graph does not fix it.
    with ops.use_platform("portable"), jax.default_matmul_precision(None):
        return trace_function(
            lambda x, *arrays: apply(jax.tree.unflatten(structure, arrays), x), input_node, *nodes
        )


def trace_function(function: Callable[..., Any], *arguments: Node) -> Node:
    """Returns the node for `function(*arguments)`, where `function` maps JAX arrays to one array."""
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(node.shape, node.dtype) for node in arguments))
    (output,) = _inline_jaxpr(
        jaxpr, [_convert_dtype(node, _get_traced_dtype(node.dtype)) for node in arguments]
    )
    return output


def uses_half_precision(jaxpr: Any) -> bool:
    """Returns whether `jaxpr` computes any value in 16 bits, where its graph would use float32."""
    return any(
        any(variable.aval.dtype in HALF_PRECISION_DTYPES for variable in equation.outvars)
        or any(map(uses_half_precision, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _inline_jaxpr(closed_jaxpr: Any, arguments: Sequence[Node]) -> list[Node]:
    jaxpr, constants = getattr(closed_jaxpr, "jaxpr", closed_jaxpr), getattr(closed_jaxpr, "consts", ())
    nodes = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, constants, strict=True):
        nodes[variable] = _create_traced_constant(value, variable.aval.dtype)

    def get_node(atom: Any) -> Node:
        is_literal = isinstance(atom, Literal)
        return _create_traced_constant(atom.val, atom.aval.dtype) if is_literal else nodes[atom]

    for equation in jaxpr.eqns:
        outputs = _inline_equation(equation, list(map(get_node, equation.invars)))
        nodes.update(zip(equation.outvars, outputs, strict=True))
    return list(map(get_node, jaxpr.outvars))


def _inline_equation(equation: Any, inputs: list[Node]) -> list[Node]:
    name, params = equation.primitive.name, equation.params
    if any(isinstance(variable.aval, jax.ref.AbstractRef) for variable in equation.outvars):
        # The graph has only data dependencies, so it would lose every write to the reference.
        raise InputError("Inference does not support jax.new_ref. Update the array with x.at[...] instead.")
    if name in CALLS:
        return _inline_jaxpr(params.get("call_jaxpr") or params["jaxpr"], inputs)
    if name in IDENTITIES:
        return inputs
    if name == "pad" and not any(size != 0 for sizes in params["padding_config"] for size in sizes):
        return inputs[:1]
    if name == "convert_element_type":
        return [_convert_dtype(inputs[0], _get_traced_dtype(params["new_dtype"]))]
    if name == "split":
        return [
            trace_function(
                partial(lax.slice_in_dim, start_index=start, limit_index=stop, axis=params["axis"]), *inputs
            )
            for start, stop in itertools.pairwise(itertools.accumulate(params["sizes"], initial=0))
        ]
    if name == "unstack":
        select = partial(lax.index_in_dim, axis=params["axis"], keepdims=False)
        return [
            trace_function(partial(select, index=index), *inputs) for index in range(len(equation.outvars))
        ]
    if name == "concatenate":  # `jnp.pad` concatenates empty slices, also of the batch axis
        inputs = [node for node in inputs if node.shape[params["dimension"]] != 0] or inputs
        if len(inputs) == 1:
            return inputs

    # Control flow is typed by its own jaxprs, so it keeps its dtypes and is surrounded by conversions.
    keeps_dtypes = name == "bitcast_convert_type" or any(True for _ in jaxprs_in_params(params))
    if keeps_dtypes:
        inputs = [
            _convert_dtype(node, atom.aval.dtype) for node, atom in zip(inputs, equation.invars, strict=True)
        ]
    else:
        params = {
            key: _get_traced_dtype(value) if isinstance(value, np.dtype) else value
            for key, value in params.items()
        }
    outputs = []
    for index, variable in enumerate(equation.outvars):
        aval = variable.aval
        traced_dtype = _get_traced_dtype(aval.dtype)
        dtype = aval.dtype if keeps_dtypes else traced_dtype
        node = Node(name, aval.shape, dtype, tuple(inputs), params, equation.primitive, index)
        outputs.append(_convert_dtype(node, traced_dtype))
    return outputs


def _get_traced_dtype(dtype: Any) -> Any:
    return jnp.dtype("float32") if dtype in (*HALF_PRECISION_DTYPES, jnp.dtype("float64")) else dtype


def _create_traced_constant(value: Any, dtype: Any) -> Node:
    is_random_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return create_constant(value if is_random_key else np.asarray(value, _get_traced_dtype(dtype)))


def _convert_dtype(node: Node, dtype: Any) -> Node:
    if node.dtype == dtype:
        return node
    params = {"new_dtype": dtype, "weak_type": False, "sharding": None}
    return Node("convert_element_type", node.shape, dtype, (node,), params, primitives.convert_element_type_p)
