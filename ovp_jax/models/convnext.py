"""ConvNeXt (Liu et al., arXiv 2201.03545), with 1x1 convolutions as its MLPs, as in timm's small versions."""

from functools import partial

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from ovp_jax import ops
from ovp_jax.models.layers import apply_conv, apply_dense
from ovp_jax.models.network import COMPACT_UPDATE_LIMITS, STAGES, NetworkWithStem

INITIAL_LAYER_SCALE = 1e-6


def apply_layer_norm(x: Array, name: str) -> Array:
    """Normalizes the channels at each position, as a layer of the calling module."""
    return nn.LayerNorm(epsilon=1e-6, use_fast_variance=False, dtype=x.dtype, name=name)(x)


class Block(nn.Module):
    """A residual 7x7 depthwise convolution, LayerNorm and MLP, with a learned scale for each channel."""

    method: str
    kernel_init: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = x.shape[-1]
        convolve = partial(apply_conv, bias=True, method=self.method, init=self.kernel_init)
        y = apply_layer_norm(convolve(x, features, 7, groups=features, name="depthwise"), "norm")
        y = nn.gelu(convolve(y, 4 * features, 1, name="expand"), approximate=False)
        y = convolve(y, features, 1, name="project")
        layer_scale = self.param("layer_scale", nn.initializers.constant(INITIAL_LAYER_SCALE), (features,))
        return x + y * layer_scale.astype(y.dtype)[None, None, None]


class ConvNeXt(NetworkWithStem):
    """A stem, C1_stem, and four stages of blocks named C2_0, C2_1 and so on.

    The "imagenet" stem embeds 4x4 patches, and the "small" one is a 3x3 convolution. C3, C4 and C5 each start
    with LayerNorm and a convolution of 2x2 patches, as in C3_norm and C3_downsample.

    Attributes:
      depths: the number of blocks in each of C2 to C5.
      features: the channel count of each of C2 to C5.
    """

    depths: tuple[int, ...]
    features: tuple[int, ...]

    classifier_path = "classifier"
    fine_tuning_limits = COMPACT_UPDATE_LIMITS

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], train: bool = False) -> Float[Array, "n classes"]:
        """Classifies a batch.

        Args:
          images: standardized NHWC images.
          train: has no effect, since the network has neither batch statistics nor dropout.

        Returns:
          The float32 logits.

        Raises:
          ValueError: if the height or width of `images` is below the network's total stride.
        """
        window_size, stride = (3, 1) if self.stem == "small" else (4, 4)
        if min(images.shape[1:3]) < (min_size := 8 * stride):
            raise ValueError(
                f"ConvNeXt with stem={self.stem!r} needs NHWC images of at least {min_size}x{min_size} "
                f"pixels, but images has shape {images.shape}. Pad the images."
            )
        convolve = partial(apply_conv, bias=True, init=self.kernel_init)
        features = [self.scale_channels(count) for count in self.features]
        x = ops.to_native_layout(images.astype(self.dtype))
        x = convolve(x, features[0], window_size, stride, method=self.get_stage_method("C1"), name="C1_stem")
        x = apply_layer_norm(x, "C1_norm")
        for stage, depth, stage_features in zip(STAGES[1:], self.depths, features, strict=True):
            method = self.get_stage_method(stage)
            if stage != "C2":
                x = apply_layer_norm(x, f"{stage}_norm")
                x = convolve(x, stage_features, 2, 2, method=method, name=f"{stage}_downsample")
            for index in range(depth):
                x = Block(method, self.kernel_init, name=f"{stage}_{index}")(x)
        x = apply_layer_norm(x.mean(ops.get_spatial_axes()), "head_norm")
        return apply_dense(x, self.num_classes, name="classifier").astype(jnp.float32)
