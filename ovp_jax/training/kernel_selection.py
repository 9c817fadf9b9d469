"""Selects the kernels that a config factorizes."""

import re
from typing import Any

from jaxtyping import Array

from ovp_jax.config import Config
from ovp_jax.data.checks import format_list
from ovp_jax.errors import InputError
from ovp_jax.factors import factorize_params, get_method
from ovp_jax.factors.method import Shape
from ovp_jax.factors.selection import Where, assign_methods
from ovp_jax.models.adapters import ModelAdapter


def make_kernel_filter(config: Config, adapter: ModelAdapter, include_unsupported: bool = False) -> Where:
    """Selects the convolutions that match both `config.stages` and `config.layers`.

    Args:
      config: the run's settings.
      adapter: the model.
      include_unsupported: whether to include kernels whose shape `config.method` does not apply to.

    Returns:
      A value to pass as `where`, which is None if `config.method` is "none".
    """
    if config.method == "none":
        return None
    method, stage_patterns = get_method(config.method), adapter.stage_patterns
    stages = "|".join(pattern for stage, pattern in stage_patterns.items() if stage in config.stages)

    def is_selected(path: str, shape: Shape) -> bool:
        is_match = re.search(stages, path) and re.search(config.layers or "", path)
        return bool(is_match) and (include_unsupported or not method.unsuited(shape))

    return adapter.select_convolutions(is_selected)


def factorize_selected_kernels(config: Config, adapter: ModelAdapter, params: Any, key: Array) -> Any:
    """Returns `params` with the convolution and dense kernels that `config` selects factorized."""
    where = make_kernel_filter(config, adapter)
    return factorize_params(params, config.method, where=where, dense=config.dense_layers, key=key)


def check_kernel_selection(config: Config, adapter: ModelAdapter) -> None:
    """Raises `InputError` if the method of `config` applies to no kernel, or `dense_layers` matches none."""
    if config.method == "none":
        return
    params, where = adapter.get_variable_shapes().get("params", {}), make_kernel_filter(config, adapter)
    selections = assign_methods(params, config.method, where, config.dense_layers)
    if config.dense_layers is not None and not any(selection.is_dense for selection in selections.values()):
        problem = f"dense_layers={config.dense_layers!r} matches no dense layer"
    elif not any(selection.method for selection in selections.values()):
        pattern_text = f" that matches layers={config.layers!r}" if config.layers else ""
        problem = f"method={config.method!r} applies to no convolution{pattern_text}"
    else:
        return
    kernels = [f"{path} {selection.shape}" for path, selection in selections.items()]
    raise InputError(f"{problem}. The model's kernels are {format_list(kernels)}.")
