"""The PyTorch counterparts of the optimizers that a config can name."""

from typing import Any

import torch
from torch import Tensor, nn

NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEP_COUNT = (3.4445, -4.7750, 2.0315), 5


def create_optimizers(name: str, model: nn.Module) -> list[torch.optim.Optimizer]:
    """Returns optimizers that together update every parameter of `model` once."""
    if name == "sgd":
        return [create_grouped_sgd(model)]
    kernels = [parameter for parameter in model.parameters() if name == "muon" and parameter.ndim == 4]
    others = [parameter for parameter in model.parameters() if name != "muon" or parameter.ndim != 4]
    adamw = torch.optim.AdamW(others, fused=True, capturable=others[0].is_cuda)
    return [adamw, Muon(kernels)] if kernels else [adamw]


def create_grouped_sgd(
    model: nn.Module, learning_rate: float = 0.002, weight_decay: float = 0.001
) -> torch.optim.SGD:
    biases = [parameter for name, parameter in model.named_parameters() if name.endswith("bias")]
    weights = [parameter for name, parameter in model.named_parameters() if not name.endswith("bias")]
    groups: list[dict] = [{"params": weights, "weight_decay": weight_decay}, {"params": biases}]
    return torch.optim.SGD(groups, lr=learning_rate, momentum=0.9, fused=True)


class Muon(torch.optim.Optimizer):
    """Muon (Keller Jordan, 2024) for channels-last kernels, in float32 as in optax.

    `torch.optim.Muon` takes only matrices, and multiplies in bfloat16, which many CPUs emulate slowly.
    """

    def __init__(self, kernels: list[Any], learning_rate: float = 0.01, weight_decay: float = 0.1) -> None:
        super().__init__(kernels, {"lr": learning_rate, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for kernel in group["params"]:
            matrix, gradient = (x.permute(0, 2, 3, 1).view(len(x), -1) for x in (kernel, kernel.grad))
            if not (state := self.state[kernel]):
                state["momentum"] = torch.zeros_like(gradient)
            state["momentum"].lerp_(gradient, 1 - group["momentum"])
            update = orthogonalize_matrix(gradient.lerp(state["momentum"], group["momentum"]))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(update, alpha=group["lr"] * 0.2 * max(matrix.shape) ** 0.5)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    (a, b, c), matrix = NEWTON_SCHULZ_COEFFICIENTS, matrix / (matrix.norm() + 1e-8)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
