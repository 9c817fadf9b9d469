"""The base classes of the networks."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import linen as nn

from ovp_jax.errors import InputError, format_suggestion
from ovp_jax.models.layers import KERNEL_INITS

STAGES = ("C1", "C2", "C3", "C4", "C5")
STEMS = ("small", "imagenet")


class UpdateLimits(NamedTuple):
    """Bounds on the optimizer's updates when a pretrained network is fine-tuned.

    Attributes:
      sgd_learning_rate_scale: multiplies every layer's learning rate under SGD, whose updates are
        proportional to the size of the features.
      max_relative_norm: outside the classifier, the maximum ratio of a filter's update norm to its norm.
    """

    sgd_learning_rate_scale: float
    max_relative_norm: float

    def get_learning_rate_scale(self, optimizer: str) -> float:
        return self.sgd_learning_rate_scale if optimizer == "sgd" else 1.0


# The pooled features of timm's compact networks are much larger than a ResNet's, and many of their filters
# are much smaller, so they diverge at a ResNet's learning rates.
COMPACT_UPDATE_LIMITS = UpdateLimits(sgd_learning_rate_scale=0.2, max_relative_norm=0.003)


class Network(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """An image classifier in five stages, called on standardized NHWC images and `train`.

    Attributes:
      num_classes: the number of logits. The number of input channels is inferred from the input.
      width: the multiplier of the channel count of the convolutions, and of VGG's hidden dense layers.
      method: the factorization method of the convolutions; "none" gives the plain network.
      stages: which of C1 to C5 to factorize.
      kernel_init: the initializer of convolution kernels: "uniform", "normal" or "orthogonal".
      dtype: the computation dtype. Parameters, statistics and logits stay float32.
    """

    num_classes: int = 10
    width: float = 1.0
    method: str = "none"
    stages: tuple[str, ...] = STAGES
    kernel_init: str = "uniform"
    dtype: Any = jnp.float32

    classifier_path = ""  # the path of the layer that outputs the logits
    hidden_head_paths = tuple[str, ...]()  # the paths of the head's other layers
    fine_tuning_limits: ClassVar[UpdateLimits | None] = None

    @property
    def stage_patterns(self) -> Mapping[str, str]:
        """A regex for the parameter paths of each stage. By default they start with the stage's name."""
        return {stage: f"^{stage}" for stage in STAGES}

    def __post_init__(self) -> None:
        if self.kernel_init not in KERNEL_INITS:
            raise InputError(
                f"Unknown init {self.kernel_init!r}. {format_suggestion(self.kernel_init, KERNEL_INITS)}"
            )
        if not self.stages or not set(self.stages) <= set(STAGES):
            raise InputError(f"stages={self.stages!r} must be a tuple of one or more of {', '.join(STAGES)}.")
        if self.width <= 0 or self.num_classes < 1:
            raise InputError(f"width={self.width} and num_classes={self.num_classes} must both be positive.")
        super().__post_init__()

    @nn.nowrap
    def scale_channels(self, features: int) -> int:
        """Applies the width multiplier.

        Args:
          features: a layer's channel count at width 1.

        Returns:
          The rounded channel count, at least 1.
        """
        return max(1, round(features * self.width))

    @nn.nowrap
    def get_stage_method(self, stage: str) -> str:
        """Looks up a stage's factorization method.

        Args:
          stage: one of `STAGES`.

        Returns:
          `method` if `stage` is in `stages`, and otherwise "none".
        """
        return self.method if stage in self.stages else "none"


class NetworkWithStem(Network, kw_only=True):  # type: ignore[call-arg]
    """A network whose first layers depend on the image size.

    Attributes:
      stem: "small" preserves the image size until C3. "imagenet" divides the height and width by 4.
    """

    stem: str = "small"

    def __post_init__(self) -> None:
        if self.stem not in STEMS:
            raise InputError(f"Unknown stem {self.stem!r}. {format_suggestion(self.stem, STEMS)}")
        super().__post_init__()
