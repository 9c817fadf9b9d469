"""The two networks of the `auto` studies that are not built in, in stock Linen, for 32x32 images."""

import jax
from flax import linen as nn


def apply_conv_and_norm(
    x: jax.Array, features: int, train: bool, window_size: int = 3, stride: int = 1, groups: int = 1
) -> jax.Array:
    conv = nn.Conv(
        features,
        (window_size, window_size),
        stride,
        padding=window_size // 2,
        feature_group_count=groups,
        use_bias=False,
        kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),  # PyTorch's
    )
    return nn.BatchNorm(not train, momentum=0.9)(conv(x))


class VGG(nn.Module):
    """VGG11 (Simonyan and Zisserman, arXiv 1409.1556) at a quarter of the width, with a linear head."""

    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for depth, features in [(1, 16), (1, 32), (2, 64), (2, 128), (2, 128)]:
            for _ in range(depth - 1):
                x = nn.relu(apply_conv_and_norm(x, features, train))
            x = nn.relu(nn.max_pool(apply_conv_and_norm(x, features, train), (2, 2), (2, 2)))
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


class MobileNet(nn.Module):
    """A MobileNetV1 (Howard et al., arXiv 1704.04861) with five depthwise separable blocks."""

    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(apply_conv_and_norm(x, 16, train))
        for features, stride in [(32, 2), (64, 2), (64, 1), (128, 2), (128, 1)]:
            x = nn.relu(apply_conv_and_norm(x, x.shape[-1], train, stride=stride, groups=x.shape[-1]))
            x = nn.relu(apply_conv_and_norm(x, features, train, window_size=1))
        return nn.Dense(self.num_classes)(x.mean((1, 2)))
