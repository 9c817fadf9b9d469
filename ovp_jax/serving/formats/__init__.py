"""One module for each export format, with the functions `serialize_model` and `compute_logits`."""

from typing import Any, NamedTuple

from ovp_jax.inference.graph import Node


class TracedModel(NamedTuple):
    """The graph, variables and metadata that a format serializes.

    Attributes:
      name: the name of the architecture.
      images: the input of the model's graph. Its first dimension is the symbolic "batch".
      logits: the output of the graph.
      variables: the variables that the graph reads.
      metadata: JSON-serializable values to store in the file.
    """

    name: str
    images: Node
    logits: Node
    variables: Any
    metadata: dict[str, Any]
