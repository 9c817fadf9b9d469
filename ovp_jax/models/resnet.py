"""ResNet (He et al., arXiv 1512.03385), with the stride on the 3x3 layer of a bottleneck."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from ovp_jax import ops
from ovp_jax.models.layers import BatchNorm, apply_conv, apply_dense
from ovp_jax.models.network import STAGES, NetworkWithStem


class LayerSpec(NamedTuple):
    features: int
    size: int
    stride: int = 1


class BlockSpec(NamedTuple):
    """A block's convolutions, whether it adds its input, and the window size of any max pooling after it.

    A block with pooling has exactly one convolution.
    """

    layers: tuple[LayerSpec, ...]
    residual: bool = True
    pool: int | None = None


class Block(nn.Module):
    """Convolutions, each with BatchNorm. A residual block projects its input if the shape changes."""

    block_spec: BlockSpec
    method: str
    kernel_init: str

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        def apply_conv_norm(x: Array, layer: LayerSpec, pool: bool = False) -> Array:
            x = apply_conv(x, *layer, bias=False, method=self.method, init=self.kernel_init)
            return BatchNorm(train, pool=pool)(x)

        layers, residual, pool = self.block_spec
        y = apply_conv_norm(x, layers[0], pool=pool == 2)
        for layer in layers[1:]:
            y = apply_conv_norm(nn.relu(y), layer)
        if residual:
            stride = max(layer.stride for layer in layers)
            y += (
                x
                if stride == 1 and x.shape == y.shape
                else apply_conv_norm(x, LayerSpec(y.shape[-1], 1, stride))
            )
            return ops.apply_relu_with_barrier(y)
        return ops.overlapping_max_pool(nn.relu(y)) if pool == 3 else nn.relu(y)


class ResNet(NetworkWithStem):
    """A ResNet with a stem, C1, and four stages of blocks named C2_0, C2_1 and so on.

    The "small" stem is a 3x3 convolution. The "imagenet" stem is a strided 7x7 convolution and max pooling.

    Attributes:
      depths: the number of blocks in each of C2 to C5.
      bottleneck: whether blocks have three convolutions (1x1, 3x3, 1x1) instead of two 3x3 ones.
    """

    depths: tuple[int, ...]
    bottleneck: bool = False

    classifier_path = "Dense_0"

    @nn.nowrap
    def get_block_specs(self) -> dict[str, BlockSpec]:
        """Describes the stem and the blocks.

        Returns:
          Each block's spec by name, in order.
        """
        stems = {
            "small": BlockSpec((LayerSpec(self.scale_channels(64), 3),), residual=False),
            "imagenet": BlockSpec((LayerSpec(self.scale_channels(64), 7, 2),), residual=False, pool=3),
        }
        return {"C1": stems[self.stem]} | self.get_stage_block_specs()

    @nn.nowrap
    def get_stage_block_specs(self) -> dict[str, BlockSpec]:
        """Returns the spec of each block of C2 to C5, by name."""
        blocks = {}
        for stage, depth, features in zip(STAGES[1:], self.depths, (64, 128, 256, 512), strict=True):
            for index in range(depth):
                inner_features = self.scale_channels(features)
                stride = 2 if index == 0 and stage != "C2" else 1
                basic = (LayerSpec(inner_features, 3, stride), LayerSpec(inner_features, 3))
                bottleneck = (
                    LayerSpec(inner_features, 1),
                    LayerSpec(inner_features, 3, stride),
                    LayerSpec(4 * inner_features, 1),
                )
                blocks[f"{stage}_{index}"] = BlockSpec(bottleneck if self.bottleneck else basic)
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
        x = ops.to_native_layout(images.astype(self.dtype))
        for name, block_spec in self.get_block_specs().items():
            x = Block(block_spec, self.get_stage_method(name[:2]), self.kernel_init, name=name)(x, train)
        return apply_dense(x.mean(ops.get_spatial_axes()), self.num_classes).astype(jnp.float32)


class ResNet9(ResNet):
    """David Page's network ("How to train your ResNet", 2018), which converges in few epochs.

    C2, C3 and C4 each start with a convolution that doubles the channel count, and max pooling. `depths` is
    the number of residual blocks in each of C2 to C5.
    """

    depths: tuple[int, ...] = (1, 0, 0, 1)

    @nn.nowrap
    def get_stage_block_specs(self) -> dict[str, BlockSpec]:
        blocks = {}
        for stage, depth, features in zip(STAGES[1:], self.depths, (128, 256, 512, 512), strict=True):
            layer = LayerSpec(self.scale_channels(features), 3)
            downsampling_blocks = [] if stage == "C5" else [BlockSpec((layer,), residual=False, pool=2)]
            for index, block_spec in enumerate(downsampling_blocks + depth * [BlockSpec((layer, layer))]):
                blocks[f"{stage}_{index}"] = block_spec
        return blocks
