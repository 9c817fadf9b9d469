"""Times `load_model` against onnxruntime on the model's own export, and the predict command on one file."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from jax_runs import save_random_model
from PIL import Image

from ovp_jax import load_model
from ovp_jax.process import tune_process
from ovp_jax.serving.exporting import export_model

TABLE_HEADER = """| model | pixels | workload | ovp_jax, ms | baseline, ms | ratio (range) | first call, s |
|---|---|---|---|---|---|---|"""
IDLE_SECONDS = 0.1  # lets the spinning threads of the previous implementation stop


def time_calls(function: Callable[[], Any], call_count: int) -> float:
    """Returns the mean duration of a call, in seconds."""
    time.sleep(IDLE_SECONDS)
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    return (time.perf_counter() - start) / call_count


def compare_durations(
    function: Callable[[], Any], baseline: Callable[[], Any], call_count: int, round_count: int
) -> str:
    """Times both in alternating rounds, after one call of each, and returns the last cells of a table row."""
    first_call_seconds, _ = time_calls(function, 1), time_calls(baseline, 1)
    rounds = [
        (time_calls(function, call_count), time_calls(baseline, call_count)) for _ in range(round_count)
    ]
    ratios = [baseline_seconds / seconds for seconds, baseline_seconds in rounds]
    milliseconds, baseline_milliseconds = 1e3 * np.median(rounds, axis=0)
    return (
        f"{milliseconds:,.1f} | {baseline_milliseconds:,.1f} | "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) | {first_call_seconds:.1f}"
    )


def benchmark_model(name: str, size: int, args: argparse.Namespace, directory: Path) -> None:
    model_path, onnx_path, image_path = (directory / file for file in ("m.safetensors", "m.onnx", "i.png"))
    save_random_model(name, size, "small" if size <= 64 or "vgg" in name else "imagenet", model_path)
    export_model(load_model(model_path), onnx_path)
    model, session = load_model(model_path), onnxruntime.InferenceSession(onnx_path)
    images = np.random.default_rng(0).integers(256, size=(max(args.batches), size, size, 3), dtype=np.uint8)
    for batch_size in args.batches:
        batch = images[:batch_size]
        cells = compare_durations(
            partial(model, batch),
            partial(session.run, None, {"images": batch}),
            max(1, 32 // batch_size),
            args.rounds,
        )
        print(f"| {name} | {size} | load_model on {batch_size}, against onnxruntime | {cells} |", flush=True)
    if args.predict:
        Image.fromarray(images[0]).save(image_path)
        cells = compare_durations(
            partial(run_predict, onnx_path, image_path),
            partial(run_predict, model_path, image_path),
            1,
            args.rounds,
        )
        print(f"| {name} | {size} | predict from ONNX, against the model file | {cells} |", flush=True)


def run_predict(*paths: Path) -> None:
    subprocess.run([sys.executable, "-m", "ovp_jax.predict", *paths], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="MODEL:PIXELS", help="For example, resnet18:224.")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 256], help="Images in each call.")
    parser.add_argument("--rounds", type=int, default=5, help="Timed rounds of each implementation.")
    parser.add_argument("--predict", action="store_true", help="Also time the predict command.")
    args = parser.parse_args()
    tune_process()
    print(TABLE_HEADER)
    for name, size in (case.split(":") for case in args.cases):
        with tempfile.TemporaryDirectory() as directory:
            benchmark_model(name, int(size), args, Path(directory))


if __name__ == "__main__":
    main()
