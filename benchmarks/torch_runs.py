"""Times PyTorch on one case of the benchmark, and prints the result as JSON."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._inductor.config
import torch_models
import torch_optimizers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_training_epoch(
    case: dict[str, Any], images: torch.Tensor, labels: torch.Tensor
) -> Callable[[], None]:
    """Returns a function that trains one epoch. It shuffles, gathers and standardizes as ovp_jax does."""
    model = torch_models.build_model(case["model"], case["width"], stem=case["stem"])
    # The baseline for auto is the plain network, which does less work.
    model = torch_models.factorize_model(model, case["method"].replace("auto", "none")).to(DEVICE)
    optimizers = torch_optimizers.create_optimizers(case["optimizer"], model)

    def compute_loss(batch: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=case["precision"] == "bfloat16"):
            return torch.nn.functional.cross_entropy(model(standardize_images(batch)), targets)

    objective = compile_function(compute_loss, case["mode"])

    def apply_step(indices: torch.Tensor) -> None:
        model.zero_grad()
        objective(images[indices], labels[indices]).backward()
        for optimizer in optimizers:
            optimizer.step()

    run_step = capture_cuda_graph(apply_step, torch.arange(case["batch"], device=DEVICE), case["mode"])

    def run_epoch() -> None:
        for indices in torch.randperm(len(labels), device=DEVICE).view(-1, case["batch"]):
            run_step(indices)

    return run_epoch


def build_inference_epoch(
    case: dict[str, Any], images: torch.Tensor, labels: torch.Tensor
) -> Callable[[], None]:
    model = torch_models.build_model(case["model"], stem=case["stem"])
    model = torch_models.fold_batch_norm(model.eval()).to(DEVICE)
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    classify_batch = compile_function(lambda batch: model(standardize_images(batch)), case["mode"])
    classify_batch = capture_cuda_graph(classify_batch, images[: case["batch"]].clone(), case["mode"])
    host_images = images.cpu()

    def run_epoch() -> None:
        for batch in host_images.split(case["batch"]):
            classify_batch(batch.to(DEVICE)).cpu()

    return run_epoch


def standardize_images(images: torch.Tensor) -> torch.Tensor:
    return (images.permute(0, 3, 1, 2).float() - 128) / 64  # a view of NHWC is channels-last


def compile_function(function: Callable, mode: str) -> Callable:
    return torch.compile(function) if mode == "compile" else function


def capture_cuda_graph(function: Callable, argument: torch.Tensor, mode: str) -> Callable:
    """Captures `function` as one CUDA graph, which reads its input from `argument`."""
    if mode == "eager" or DEVICE != "cuda":
        return function
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # compiling and autotuning cannot be captured
            function(argument)
    with torch.cuda.graph(graph, stream=stream):
        output = function(argument)

    def replay_graph(value: torch.Tensor) -> Any:
        argument.copy_(value)
        graph.replay()
        return output

    replay_graph.function = function  # type: ignore[attr-defined]  # keeps the tensors that the graph uses alive
    return replay_graph


def main(case: dict[str, Any], data_path: str, round_count: int) -> None:
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # TF32, as JAX uses there
    arrays = np.load(data_path)
    images, labels = (torch.from_numpy(arrays[name]).to(DEVICE) for name in ("x_train", "y_train"))
    run_epoch = {"train": build_training_epoch, "infer": build_inference_epoch}[case["task"]](
        case, images, labels
    )
    throughputs = []
    for _ in range(1 + round_count):
        start = time.perf_counter()
        run_epoch()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        throughputs.append(len(labels) / (time.perf_counter() - start))
    print(json.dumps({"rates": throughputs[1:], "device": DEVICE}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
