"""Networks of inverted residual blocks, with the channel counts and symmetric padding of timm's versions.

The variants are MobileNetV2 (Sandler et al., arXiv 1801.04381), MobileNetV3 (Howard et al., arXiv 1905.02244)
and EfficientNet (Tan and Le, arXiv 1905.11946).
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from ovp_jax import ops
from ovp_jax.models.layers import BatchNorm, apply_conv, apply_dense
from ovp_jax.models.network import COMPACT_UPDATE_LIMITS, STAGES, NetworkWithStem

Activation = Callable[[Array], Array]


def round_channels(features: float) -> int:
    """Rounds to the nearest positive multiple of 8, or up if the nearest is more than 10% smaller."""
    rounded = max(8, int(features + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * features else rounded


class SqueezeExciteSpec(NamedTuple):
    """Squeeze-and-excitation (Hu et al., arXiv 1709.01507).

    Attributes:
      get_features: maps the block's input and expanded channel counts to that of the bottleneck.
      activation: the activation of the bottleneck.
      gate: maps the output to a multiplier for each channel.
    """

    get_features: Callable[[int, int], int]
    activation: Activation
    gate: Activation


class BlockSpec(NamedTuple):
    """An inverted residual block, or `depth` of them, of which only the first has the stride."""

    depth: int
    features: int
    expansion: float
    window_size: int
    stride: int
    activation: Activation
    squeeze_excite: SqueezeExciteSpec | None = None


class Variant(NamedTuple):
    """An architecture at width 1, with the "imagenet" stem.

    Attributes:
      groups: the blocks, grouped as timm numbers them.
      activation: the activation outside the blocks.
      stem_features: the channel count of the first convolution.
      final_features: the channel count of the last convolution, which precedes the pooling.
      min_stem_features: the lower bound of `stem_features` under the width multiplier.
      min_final_features: the lower bound of `final_features` under the width multiplier.
      hidden_features: the size of the head's hidden layer, at any width; 0 if there is none.
    """

    groups: tuple[tuple[BlockSpec, ...], ...]
    activation: Activation
    stem_features: int
    final_features: int
    min_stem_features: int = 0
    min_final_features: int = 0
    hidden_features: int = 0


_HARD_GATE = SqueezeExciteSpec(lambda _, expanded: round_channels(expanded / 4), nn.relu, nn.hard_sigmoid)
_SOFT_GATE = SqueezeExciteSpec(lambda inputs, _: inputs // 4, nn.silu, nn.sigmoid)

MOBILENET_V2 = Variant(
    groups=(
        (BlockSpec(1, 16, 1, 3, 1, nn.relu6),),
        (BlockSpec(2, 24, 6, 3, 2, nn.relu6),),
        (BlockSpec(3, 32, 6, 3, 2, nn.relu6),),
        (BlockSpec(4, 64, 6, 3, 2, nn.relu6),),
        (BlockSpec(3, 96, 6, 3, 1, nn.relu6),),
        (BlockSpec(3, 160, 6, 3, 2, nn.relu6),),
        (BlockSpec(1, 320, 6, 3, 1, nn.relu6),),
    ),
    activation=nn.relu6,
    stem_features=32,
    final_features=1280,
    min_final_features=1280,
)
MOBILENET_V3_SMALL = Variant(
    groups=(
        (BlockSpec(1, 16, 1, 3, 2, nn.relu, _HARD_GATE),),
        (BlockSpec(1, 24, 4.5, 3, 2, nn.relu), BlockSpec(1, 24, 3.67, 3, 1, nn.relu)),
        (
            BlockSpec(1, 40, 4, 5, 2, nn.hard_swish, _HARD_GATE),
            BlockSpec(2, 40, 6, 5, 1, nn.hard_swish, _HARD_GATE),
        ),
        (BlockSpec(2, 48, 3, 5, 1, nn.hard_swish, _HARD_GATE),),
        (BlockSpec(3, 96, 6, 5, 2, nn.hard_swish, _HARD_GATE),),
    ),
    activation=nn.hard_swish,
    stem_features=16,
    final_features=576,
    min_stem_features=16,
    hidden_features=1024,
)
EFFICIENTNET_B0 = Variant(
    groups=(
        (BlockSpec(1, 16, 1, 3, 1, nn.silu, _SOFT_GATE),),
        (BlockSpec(2, 24, 6, 3, 2, nn.silu, _SOFT_GATE),),
        (BlockSpec(2, 40, 6, 5, 2, nn.silu, _SOFT_GATE),),
        (BlockSpec(3, 80, 6, 3, 2, nn.silu, _SOFT_GATE),),
        (BlockSpec(3, 112, 6, 5, 1, nn.silu, _SOFT_GATE),),
        (BlockSpec(4, 192, 6, 5, 2, nn.silu, _SOFT_GATE),),
        (BlockSpec(1, 320, 6, 3, 1, nn.silu, _SOFT_GATE),),
    ),
    activation=nn.silu,
    stem_features=32,
    final_features=1280,
)


class ConvNorm(nn.Module):
    """A convolution and BatchNorm."""

    features: int
    window_size: int = 1
    stride: int = 1
    groups: int = 1
    method: str = "none"
    kernel_init: str = "uniform"

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = apply_conv(
            x,
            self.features,
            self.window_size,
            self.stride,
            groups=self.groups,
            bias=False,
            method=self.method,
            init=self.kernel_init,
        )
        return BatchNorm(train)(x)


class InvertedResidual(nn.Module):
    """Pointwise expansion, a depthwise convolution, optional channel gating, and a linear projection."""

    block_spec: BlockSpec
    method: str
    kernel_init: str

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        _, features, expansion, window_size, stride, activation, squeeze_excite = self.block_spec
        create_layer = partial(ConvNorm, method=self.method, kernel_init=self.kernel_init)
        expanded = round_channels(x.shape[-1] * expansion)
        y = x if expansion == 1 else activation(create_layer(expanded, name="expand")(x, train))
        y = activation(create_layer(expanded, window_size, stride, expanded, name="depthwise")(y, train))
        if squeeze_excite:
            squeezed_features = squeeze_excite.get_features(x.shape[-1], expanded)
            squeezed = apply_dense(y.mean(ops.get_spatial_axes()), squeezed_features, name="squeeze")
            excited = apply_dense(squeeze_excite.activation(squeezed), expanded, name="excite")
            y *= jnp.expand_dims(squeeze_excite.gate(excited), ops.get_spatial_axes())
        y = create_layer(features, name="project")(y, train)
        return x + y if stride == 1 and x.shape[-1] == features else y


class MobileNet(NetworkWithStem):
    """A stem, C1_stem, inverted residual blocks named C1_0, C2_0, C2_1 and so on, and C5_final.

    Each strided block starts a stage. The "small" stem removes the strides of C1 and C2.

    Attributes:
      variant: the architecture.
    """

    variant: Variant

    classifier_path = "classifier"
    fine_tuning_limits = COMPACT_UPDATE_LIMITS
    hidden_head_paths = ("hidden",)

    @nn.nowrap
    def scale_channels(self, features: int) -> int:
        return round_channels(features * self.width)

    @nn.nowrap
    def get_block_specs(self) -> dict[str, BlockSpec]:
        """Returns the spec of each single block by name, in order, with `width` and `stem` applied."""
        blocks, stage_index, block_counts = {}, 0, Counter[str]()
        for spec in (spec for group in self.variant.groups for spec in group):
            stage_index += spec.stride > 1
            stage = STAGES[stage_index]
            for index in range(spec.depth):
                is_strided = index == 0 and (self.stem, stage) != ("small", "C2")
                blocks[f"{stage}_{block_counts[stage]}"] = spec._replace(
                    depth=1,
                    features=self.scale_channels(spec.features),
                    stride=spec.stride if is_strided else 1,
                )
                block_counts[stage] += 1
        return blocks

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], train: bool = False) -> Float[Array, "n classes"]:
        """Classifies a batch.

        Args:
          images: standardized NHWC images.
          train: whether to run in training mode.

        Returns:
          The float32 logits.
        """
        variant = self.variant

        def apply_layer(x: Array, name: str, features: int, window_size: int = 1, stride: int = 1) -> Array:
            method = self.get_stage_method(name[:2])
            layer = ConvNorm(
                features, window_size, stride, method=method, kernel_init=self.kernel_init, name=name
            )
            return variant.activation(layer(x, train))

        stem_features = max(variant.min_stem_features, self.scale_channels(variant.stem_features))
        final_features = max(variant.min_final_features, self.scale_channels(variant.final_features))
        x = ops.to_native_layout(images.astype(self.dtype))
        x = apply_layer(x, "C1_stem", stem_features, 3, stride=1 if self.stem == "small" else 2)
        for name, block_spec in self.get_block_specs().items():
            x = InvertedResidual(block_spec, self.get_stage_method(name[:2]), self.kernel_init, name=name)(
                x, train
            )
        x = apply_layer(x, "C5_final", final_features).mean(ops.get_spatial_axes())
        if variant.hidden_features:
            x = variant.activation(apply_dense(x, variant.hidden_features, name="hidden"))
        return apply_dense(x, self.num_classes, name="classifier").astype(jnp.float32)
