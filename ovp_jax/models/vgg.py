"""VGG (Simonyan and Zisserman, arXiv 1409.1556), with BatchNorm."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from ovp_jax import ops
from ovp_jax.models.layers import BatchNorm, apply_conv, apply_dense, apply_dropout
from ovp_jax.models.network import STAGES, Network


class Stage(nn.Module):
    depth: int
    features: int
    method: str
    kernel_init: str

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for layer_number in range(1, self.depth + 1):
            x = apply_conv(
                x,
                self.features,
                3,
                bias=True,
                method=self.method,
                init=self.kernel_init,
                stop_bias_gradient=train,
            )
            x = nn.relu(BatchNorm(train, pool=layer_number == self.depth)(x))
        return x


class VGG(Network):
    """A VGG with five stages that each end in max pooling, so images must be at least 32x32.

    Attributes:
      depths: the number of convolutions in each stage.
      dropout: whether the head applies dropout in training, which then requires a "dropout" key.
    """

    depths: tuple[int, ...]
    dropout: bool = True

    classifier_path = "Dense_2"
    hidden_head_paths = ("Dense_0", "Dense_1")

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], train: bool = False) -> Float[Array, "n classes"]:
        """Classifies a batch.

        Args:
          images: standardized NHWC images.
          train: whether to run in training mode.

        Returns:
          The float32 logits.

        Raises:
          ValueError: if the height or width of `images` is below 32.
        """
        if min(images.shape[1:3]) < 32:
            raise ValueError(
                f"VGG needs NHWC images of at least 32x32 pixels, but images has shape {images.shape}. "
                "Pad the images."
            )
        x = ops.to_native_layout(images.astype(self.dtype))
        for name, depth, features in zip(STAGES, self.depths, (64, 128, 256, 512, 512), strict=True):
            x = Stage(
                depth, self.scale_channels(features), self.get_stage_method(name), self.kernel_init, name=name
            )(x, train)
        x = x.mean(ops.get_spatial_axes())
        for _ in range(2):
            x = nn.relu(apply_dense(x, self.scale_channels(4096)))
            if train and self.dropout:
                x = apply_dropout(x, self.make_rng("dropout"))
        return apply_dense(x, self.num_classes).astype(jnp.float32)
