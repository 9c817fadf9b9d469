"""Converts between a built-in network's variables and the state dict of the same network in timm."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from ovp_jax.errors import InputError
from ovp_jax.models import STAGES, ConvNeXt, MobileNet, Network, ResNet
from ovp_jax.models.spec import ModelSpec

_ARRAY_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "layer_scale": "gamma",
    "mean": "running_mean",
    "var": "running_var",
}
_BATCH_COUNTER = "num_batches_tracked"

LayerNames = Iterator[tuple[str, str]]


def convert_to_timm(spec: ModelSpec, variables: Any) -> dict[str, np.ndarray]:
    """Returns timm's state dict for the plain `variables` of `spec`, as contiguous arrays."""
    layer_names, state_dict = dict(_get_layer_names(spec.build_network())), {}
    for path, array in traverse_util.flatten_dict(variables).items():
        name = _get_array_name(path, layer_names)
        state_dict[name] = np.ascontiguousarray(_to_timm_layout(np.asarray(array), name))
        if path[-1] == "mean":
            state_dict[name.replace("running_mean", _BATCH_COUNTER)] = np.zeros((), np.int64)
    return state_dict


def convert_from_timm(spec: ModelSpec, state_dict: Mapping[str, np.ndarray]) -> Any:
    """Returns the float32 variables of `spec`. If `state_dict` has no classifier, that layer is zero.

    Raises:
      InputError: if an array of `state_dict` is missing, is unexpected or has another shape.
    """
    network = spec.build_network()
    layer_names, is_headless = dict(_get_layer_names(network)), not get_class_count(network, state_dict)
    unused_arrays = {name: array for name, array in state_dict.items() if not name.endswith(_BATCH_COUNTER)}
    variables = {}
    for path, leaf in traverse_util.flatten_dict(spec.create_adapter().get_variable_shapes()).items():
        name, variables[path] = _get_array_name(path, layer_names), np.zeros(leaf.shape, np.float32)
        if is_headless and path[1] == network.classifier_path:
            continue
        view = _to_timm_layout(variables[path], name)
        if name not in unused_arrays or unused_arrays[name].shape != view.shape:
            raise InputError(f"{name} is missing or has an unexpected shape")
        view[...] = unused_arrays.pop(name)
    if unused_arrays:
        raise InputError(f"it has the unexpected array {next(iter(unused_arrays))}")
    return traverse_util.unflatten_dict(variables)


def get_class_count(network: Network, state_dict: Mapping[str, np.ndarray]) -> int:
    """Returns the output count of the classifier in `state_dict`, which is 0 if it has none."""
    _, classifier = get_end_layer_names(network)
    return np.size(state_dict.get(f"{classifier}.bias", []))


def get_end_layer_names(network: Network) -> tuple[str, str]:
    """Returns timm's names of the first convolution and of the classifier."""
    names = [name for _, name in _get_layer_names(network)]
    return names[0], names[-1]


def _to_timm_layout(array: np.ndarray, name: str) -> np.ndarray:
    """Returns a view of `array` with the axes of the timm array `name`."""
    if array.ndim == 2 and "conv_" in name:  # timm applies 1x1 convolutions to pooled features
        array = array[None, None]
    return np.moveaxis(array, (-1, -2), (0, 1)) if array.ndim > 1 else array


def _get_array_name(path: tuple[str, ...], layer_names: Mapping[str, str]) -> str:
    """Returns timm's name for `path`: "layer2.0.bn2.weight" for params/C3_0/BatchNorm_1/scale."""
    return f"{layer_names['/'.join(path[1:-1])]}.{_ARRAY_NAMES[path[-1]]}"


@functools.singledispatch
def _get_layer_names(network: Network) -> LayerNames:
    """Yields the path and timm's name of each layer that `network` may have, from input to output."""
    raise TypeError(f"timm has no {type(network).__name__}.")


def _get_conv_norm_names(path: str, conv_name: str, norm_name: str, index: int = 0) -> LayerNames:
    yield f"{path}/Conv_{index}", conv_name
    yield f"{path}/BatchNorm_{index}", norm_name


@_get_layer_names.register
def _get_resnet_layer_names(network: ResNet) -> LayerNames:
    for block, block_spec in network.get_block_specs().items():
        prefix = "" if block == "C1" else f"layer{STAGES.index(block[:2])}.{block[3:]}."
        layer_count = len(block_spec.layers)
        for index in range(layer_count):
            yield from _get_conv_norm_names(
                block, f"{prefix}conv{index + 1}", f"{prefix}bn{index + 1}", index
            )
        yield from _get_conv_norm_names(block, f"{prefix}downsample.0", f"{prefix}downsample.1", layer_count)
    yield network.classifier_path, "fc"


@_get_layer_names.register
def _get_mobilenet_layer_names(network: MobileNet) -> LayerNames:
    groups = network.variant.groups
    prefixes = [
        f"blocks.{group_index}.{index}"
        for group_index, group in enumerate(groups)
        for index in range(sum(block_spec.depth for block_spec in group))
    ]
    yield from _get_conv_norm_names("C1_stem", "conv_stem", "bn1")
    for prefix, (block, block_spec) in zip(prefixes, network.get_block_specs().items(), strict=True):
        convolutions = (
            {"depthwise": "conv_dw", "project": "conv_pw"}
            if block_spec.expansion == 1
            else {"expand": "conv_pw", "depthwise": "conv_dw", "project": "conv_pwl"}
        )
        for number, (layer, name) in enumerate(convolutions.items(), start=1):
            yield from _get_conv_norm_names(f"{block}/{layer}", f"{prefix}.{name}", f"{prefix}.bn{number}")
        yield f"{block}/squeeze", f"{prefix}.se.conv_reduce"
        yield f"{block}/excite", f"{prefix}.se.conv_expand"
    if network.variant.hidden_features:
        prefix = f"blocks.{len(groups)}.0"
        yield from _get_conv_norm_names("C5_final", f"{prefix}.conv", f"{prefix}.bn1")
        yield "hidden", "conv_head"
    else:
        yield from _get_conv_norm_names("C5_final", "conv_head", "bn2")
    yield network.classifier_path, "classifier"


@_get_layer_names.register
def _get_convnext_layer_names(network: ConvNeXt) -> LayerNames:
    block_layers = {"depthwise": "conv_dw", "norm": "norm", "expand": "mlp.fc1", "project": "mlp.fc2"}
    yield "C1_stem", "stem.0"
    yield "C1_norm", "stem.1"
    for stage_index, (stage, depth) in enumerate(zip(STAGES[1:], network.depths, strict=True)):
        yield f"{stage}_norm", f"stages.{stage_index}.downsample.0"
        yield f"{stage}_downsample", f"stages.{stage_index}.downsample.1"
        for index in range(depth):
            block, prefix = f"{stage}_{index}", f"stages.{stage_index}.blocks.{index}"
            yield block, prefix
            yield from ((f"{block}/{layer}", f"{prefix}.{name}") for layer, name in block_layers.items())
    yield "head_norm", "head.norm"
    yield network.classifier_path, "head.fc"
