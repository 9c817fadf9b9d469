"""The paper's models in PyTorch: the baseline of the benchmark and the reference of the tests."""

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, parametrize
from torch_compact_models import COMPACT_MODELS, build_compact_layers, build_conv_norm

VGG_DEPTHS = {
    "vgg11": (1, 1, 2, 2, 2),
    "vgg13": (2, 2, 2, 2, 2),
    "vgg16": (2, 2, 3, 3, 3),
    "vgg19": (2, 2, 4, 4, 4),
}
RESNET_DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}


class FactorizedKernel(nn.Module):
    """A kernel as a product of factors, whose rows are ordered so that the product is channels-last."""

    def __init__(self, method: str, kernel: Tensor) -> None:
        super().__init__()
        self.method, self.shape = method, kernel.shape

    def right_inverse(self, kernel: Tensor) -> tuple[Tensor, ...]:
        matrix = kernel.flatten(0, 1).flatten(1)
        if self.method == "tqrd":
            factors = tuple(torch.linalg.qr(matrix))
        elif self.method != "rsvd":
            raise ValueError(
                f"method={self.method!r} has no PyTorch baseline. "
                "Use benchmark_methods.py, which times every method."
            )
        else:
            u, s, vt = torch.linalg.svd(matrix, full_matrices=False)
            factors = (u, s.diag(), vt)
        return tuple(factor.contiguous() for factor in factors)

    def forward(self, left_factor: Tensor, *right_factors: Tensor) -> Tensor:
        right = right_factors[0] if len(right_factors) == 1 else right_factors[0] @ right_factors[1]
        return (left_factor @ right).view(self.shape).contiguous(memory_format=torch.channels_last)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, inner_channels: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = inner_channels * 4 if bottleneck else inner_channels
        if bottleneck:
            layers = [
                *build_conv_norm(inputs, inner_channels, 1),
                nn.ReLU(True),
                *build_conv_norm(inner_channels, inner_channels, 3, stride),
            ]
            layers += [nn.ReLU(True), *build_conv_norm(inner_channels, self.outputs, 1)]
        else:
            layers = [
                *build_conv_norm(inputs, inner_channels, 3, stride),
                nn.ReLU(True),
                *build_conv_norm(inner_channels, inner_channels, 3),
            ]
        needs_projection = stride != 1 or inputs != self.outputs
        self.branch = nn.Sequential(*layers)
        self.shortcut = nn.Sequential(
            *(build_conv_norm(inputs, self.outputs, 1, stride) if needs_projection else [])
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def build_vgg_layers(
    name: str, width: float, channels: int, class_count: int, dropout: float
) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for depth, features in zip(VGG_DEPTHS[name], (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            layers += [*build_conv_norm(channels, round(features * width), 3, bias=True), nn.ReLU(True)]
            channels = round(features * width)
        layers.insert(-1, nn.MaxPool2d(2))  # before the ReLU: the same values for a quarter of its work
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    for _ in range(2):
        layers += [nn.Linear(channels, round(4096 * width)), nn.ReLU(True), nn.Dropout(dropout)]
        channels = round(4096 * width)
    return [*layers, nn.Linear(channels, class_count)]


def build_resnet_layers(
    name: str, width: float, stem: str, channels: int, class_count: int
) -> list[nn.Module]:
    if stem == "small":
        layers = [*build_conv_norm(channels, round(64 * width), 3), nn.ReLU(True)]
    else:
        layers = [*build_conv_norm(channels, round(64 * width), 7, 2), nn.MaxPool2d(3, 2, 1), nn.ReLU(True)]
    channels = round(64 * width)
    for stage, depth in enumerate(RESNET_DEPTHS[name]):
        for index in range(depth):
            stride = 2 if stage and not index else 1
            block = ResidualBlock(channels, round(64 * 2**stage * width), stride, name == "resnet50")
            layers.append(block)
            channels = block.outputs
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, class_count)]


def build_resnet9_layers(width: float, channels: int, class_count: int) -> list[nn.Module]:
    layers = [*build_conv_norm(channels, round(64 * width), 3), nn.ReLU(True)]
    for features in (128, 256, 512):
        outputs = round(features * width)
        layers += [*build_conv_norm(round(features / 2 * width), outputs, 3), nn.MaxPool2d(2), nn.ReLU(True)]
        if features != 256:
            layers.append(ResidualBlock(outputs, outputs, 1, bottleneck=False))
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(outputs, class_count)]


def build_model(
    name: str,
    width: float = 1,
    channels: int = 3,
    class_count: int = 10,
    dropout: float = 0.5,
    stem: str = "small",
) -> nn.Module:
    if name in VGG_DEPTHS:
        layers = build_vgg_layers(name, width, channels, class_count, dropout)
    elif name in COMPACT_MODELS:
        layers = build_compact_layers(name, stem, channels, class_count)
    elif name == "resnet9":
        layers = build_resnet9_layers(width, channels, class_count)
    else:
        layers = build_resnet_layers(name, width, stem, channels, class_count)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def factorize_model(model: nn.Module, method: str) -> nn.Module:
    for layer in list(model.modules()):
        if isinstance(layer, nn.Conv2d) and method != "none":
            parametrize.register_parametrization(layer, "weight", FactorizedKernel(method, layer.weight))
    return model


def fold_batch_norm(model: nn.Module) -> nn.Module:
    """Folds BatchNorm into the convolutions of `model`, which must be in eval mode."""
    for layers in [module for module in model.modules() if isinstance(module, nn.Sequential)]:
        for index, norm in enumerate(layers):
            if isinstance(norm, nn.BatchNorm2d):
                layers[index - 1], layers[index] = fuse_conv_bn_eval(layers[index - 1], norm), nn.Identity()  # type: ignore[type-var]
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
