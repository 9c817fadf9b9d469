"""The compact networks in PyTorch, as the baseline of the benchmark. `stem` is "small" or "imagenet"."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

# (depth, outputs, expansion, window size, stride)
MOBILENET_V2 = [
    *[(1, 16, 1, 3, 1), (2, 24, 6, 3, 2), (3, 32, 6, 3, 2), (4, 64, 6, 3, 2)],
    *[(3, 96, 6, 3, 1), (3, 160, 6, 3, 2), (1, 320, 6, 3, 1)],
]
MOBILENET_V3_SMALL = [
    *[(1, 16, 1, 3, 2), (1, 24, 4.5, 3, 2), (1, 24, 3.67, 3, 1), (1, 40, 4, 5, 2)],
    *[(2, 40, 6, 5, 1), (2, 48, 3, 5, 1), (3, 96, 6, 5, 2)],
]
EFFICIENTNET_B0 = [
    *[(1, 16, 1, 3, 1), (2, 24, 6, 3, 2), (2, 40, 6, 5, 2), (3, 80, 6, 3, 2)],
    *[(3, 112, 6, 5, 1), (4, 192, 6, 5, 2), (1, 320, 6, 3, 1)],
]
# (blocks, activation, stem channels, final channels)
MOBILE_NETWORKS: dict[str, tuple[list, Callable[[bool], nn.Module], int, int]] = {
    "mobilenetv2": (MOBILENET_V2, nn.ReLU6, 32, 1280),
    "mobilenetv3_small": (MOBILENET_V3_SMALL, nn.Hardswish, 16, 576),
    "efficientnet_b0": (EFFICIENTNET_B0, nn.SiLU, 32, 1280),
}
COMPACT_MODELS = [*MOBILE_NETWORKS, "convnext_atto"]


def build_conv_norm(
    inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = False, groups: int = 1
) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=bias)
    return [convolution, nn.BatchNorm2d(outputs)]


class Branch(nn.Module):
    """Combines its input with the output of `layers`."""

    def __init__(self, combine: Callable[[Tensor, Tensor], Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.combine, self.layers = combine, nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.combine(x, self.layers(x))


def build_squeeze_excite(channels: int, squeezed: int, activation: nn.Module, gate: nn.Module) -> nn.Module:
    layers = [nn.Conv2d(channels, squeezed, 1), activation, nn.Conv2d(squeezed, channels, 1), gate]
    return Branch(torch.mul, nn.AdaptiveAvgPool2d(1), *layers)


def round_channels(channels: float) -> int:
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 * (rounded < 0.9 * channels)


def build_mobile_layers(name: str, stem: str, channels: int, class_count: int) -> list[nn.Module]:
    groups, default_activation, inputs, final_channels = MOBILE_NETWORKS[name]
    is_v3 = name == "mobilenetv3_small"
    layers = [*build_conv_norm(channels, inputs, 3, 1 if stem == "small" else 2), default_activation(True)]
    first_strided_group = [group[-1] for group in groups].index(2)
    for group_index, (depth, outputs, expansion, size, group_stride) in enumerate(groups):
        activation = nn.ReLU if is_v3 and size == 3 else default_activation
        for index in range(depth):
            stride = 1 if index or (stem, group_index) == ("small", first_strided_group) else group_stride
            expanded = round_channels(inputs * expansion)
            block = [*build_conv_norm(inputs, expanded, 1), activation(True)] if expansion > 1 else []
            block += [*build_conv_norm(expanded, expanded, size, stride, groups=expanded), activation(True)]
            if name == "efficientnet_b0":
                block.append(build_squeeze_excite(expanded, inputs // 4, nn.SiLU(), nn.Sigmoid()))
            elif is_v3 and (group_index == 0 or size == 5):
                squeezed = round_channels(expanded / 4)
                block.append(build_squeeze_excite(expanded, squeezed, nn.ReLU(), nn.Hardsigmoid()))
            block += build_conv_norm(expanded, outputs, 1)
            layers += [Branch(torch.add, *block)] if (stride, inputs) == (1, outputs) else block
            inputs = outputs
    layers += [*build_conv_norm(inputs, final_channels, 1), default_activation(True)]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    if is_v3:
        return [*layers, nn.Linear(final_channels, 1024), nn.Hardswish(), nn.Linear(1024, class_count)]
    return [*layers, nn.Linear(final_channels, class_count)]


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels. Permuting a channels-last tensor copies nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class LayerScale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, 1), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def build_convnext_layers(stem: str, channels: int, class_count: int) -> list[nn.Module]:
    stem_geometry = (3, 1, 1) if stem == "small" else (4, 4, 0)
    layers: list[nn.Module] = [nn.Conv2d(channels, 40, *stem_geometry), ChannelNorm(40)]
    for depth, width in [(2, 40), (2, 80), (6, 160), (2, 320)]:
        if width > 40:
            layers += [ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)]
        for _ in range(depth):
            mixer = [nn.Conv2d(width, width, 7, padding=3, groups=width), ChannelNorm(width)]
            mlp = [nn.Conv2d(width, 4 * width, 1), nn.GELU(), nn.Conv2d(4 * width, width, 1)]
            layers.append(Branch(torch.add, *mixer, *mlp, LayerScale(width)))
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(320), nn.Linear(320, class_count)]


def build_compact_layers(name: str, stem: str, channels: int, class_count: int) -> list[nn.Module]:
    if name == "convnext_atto":
        return build_convnext_layers(stem, channels, class_count)
    return build_mobile_layers(name, stem, channels, class_count)
