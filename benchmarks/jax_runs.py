"""Times ovp_jax on one case of the benchmark, and prints the result as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ovp_jax import load_model
from ovp_jax.models.preprocessing import Preprocessing
from ovp_jax.process import tune_process
from ovp_jax.serving import Model, ModelSpec, save_model


def time_training(case: dict[str, Any], data_path: str, round_count: int, directory: Path) -> dict[str, Any]:
    """Runs the train command, and returns the throughputs that it logs and the time of its first step."""
    from ovp_jax._cli import train
    from ovp_jax.training.callbacks import TerminalReporter

    original_callback, step_end_times = TerminalReporter.on_steps_end, []

    def record_step_time(*arguments: Any) -> None:
        step_end_times.append(time.time())
        original_callback(*arguments)

    TerminalReporter.on_steps_end = record_step_time  # type: ignore[assignment]
    settings = {key: case[key] for key in ("model", "width", "stem", "method", "optimizer", "precision")}
    settings |= {"config": "vgg11", "batch-size": case["batch"]}  # the paper's recipe
    settings |= {"data": data_path, "epochs": 1 + round_count, "workdir": directory}
    train.main([f"--{key}={value}" for key, value in settings.items()])
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    return {
        "rates": [json.loads(line)["images_per_second"] for line in lines[1:]],
        "first_step_at": step_end_times[0],
    }


def save_random_model(name: str, size: int, stem: str, path: Path) -> None:
    """Saves a newly initialized model for ten classes of RGB images whose side is `size`."""
    preprocessing = Preprocessing(image_shape=(size, size, 3), mean=(128,) * 3, std=(64,) * 3)
    spec = ModelSpec(
        model=name, width=1, stem=stem, class_names=tuple("0123456789"), preparation=preprocessing
    )
    save_model(Model(spec, jax.jit(spec.create_adapter().initialize_variables)(jax.random.key(0))), path)


def time_inference(case: dict[str, Any], data_path: str, round_count: int, directory: Path) -> dict[str, Any]:
    save_random_model(case["model"], case["size"], case["stem"], directory / "model.safetensors")
    model, images, throughputs = load_model(directory), np.load(data_path)["x_train"], []
    for _ in range(1 + round_count):
        start = time.perf_counter()
        for batch in np.split(images, len(images) // case["batch"]):
            model(batch)
        throughputs.append(len(images) / (time.perf_counter() - start))
    return {"rates": throughputs[1:]}


def time_matmul(size: int = 2048) -> dict[str, Any]:
    """Measures matrix product throughput in GFLOP/s, the upper bound for the device."""
    a, multiply, seconds = jax.numpy.ones((size, size)), jax.jit(jax.numpy.matmul), []
    for _ in range(8):
        start = time.perf_counter()
        multiply(a, a).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return {"gflops": round(2e-9 * size**3 / min(seconds))}


if __name__ == "__main__":
    tune_process()
    case = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as directory:
        if case["task"] == "matmul":
            result = time_matmul()
        else:
            time_task = {"train": time_training, "infer": time_inference}[case["task"]]
            result = time_task(case, sys.argv[2], int(sys.argv[3]), Path(directory))
    print(json.dumps(result | {"device": jax.devices()[0].device_kind, "jax": jax.__version__}))
