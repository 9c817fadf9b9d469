"""The paper's networks, ResNet9, and compact networks for small devices."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ovp_jax.errors import InputError, format_suggestion
from ovp_jax.models.convnext import ConvNeXt
from ovp_jax.models.layers import KERNEL_INITS
from ovp_jax.models.mobilenet import EFFICIENTNET_B0, MOBILENET_V2, MOBILENET_V3_SMALL, MobileNet
from ovp_jax.models.network import STAGES, STEMS, Network, NetworkWithStem
from ovp_jax.models.resnet import ResNet, ResNet9
from ovp_jax.models.vgg import VGG

__all__ = [
    "KERNEL_INITS",
    "MODELS",
    "STAGES",
    "STEMS",
    "VGG",
    "ConvNeXt",
    "MobileNet",
    "Network",
    "ResNet",
    "build_model",
]

MODELS: dict[str, Callable[..., Network]] = {
    "vgg11": partial(VGG, (1, 1, 2, 2, 2)),
    "vgg13": partial(VGG, (2, 2, 2, 2, 2)),
    "vgg16": partial(VGG, (2, 2, 3, 3, 3)),
    "vgg19": partial(VGG, (2, 2, 4, 4, 4)),
    "resnet9": ResNet9,
    "resnet18": partial(ResNet, (2, 2, 2, 2)),
    "resnet34": partial(ResNet, (3, 4, 6, 3)),
    "resnet50": partial(ResNet, (3, 4, 6, 3), bottleneck=True),
    "mobilenetv2": partial(MobileNet, MOBILENET_V2),
    "mobilenetv3_small": partial(MobileNet, MOBILENET_V3_SMALL),
    "efficientnet_b0": partial(MobileNet, EFFICIENTNET_B0),
    "convnext_atto": partial(ConvNeXt, (2, 2, 6, 2), (40, 80, 160, 320)),
}


def build_model(name: str, **options: Any) -> Network:
    """Builds a network by name.

    >>> build_model("resnet18", num_classes=100, method="tqrd", stages=("C1", "C2")).depths
    (2, 2, 2, 2)

    Args:
      name: a key of `MODELS`.
      **options: attributes of `Network`, or of the subclass that `name` selects.

    Returns:
      The Linen module, without variables.

    Raises:
      InputError: if `name` is unknown, or `kernel_init`, `stages`, `stem`, `width` or `num_classes` is
        invalid.
    """
    if name not in MODELS:
        raise InputError(f"Unknown model {name!r}. {format_suggestion(name, MODELS)}")
    return MODELS[name](**options)


def has_stem_option(name: str) -> bool:
    """Returns whether `name` is a built-in network that takes a `stem`."""
    return name in MODELS and isinstance(build_model(name), NetworkWithStem)
