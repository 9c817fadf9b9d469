"""Runs ovp_jax and PyTorch alternately on the same workload, prints a table and writes JSON.

Every measurement runs in a separate process, with the same allocator settings. The first round of
each includes compilation and is discarded. Needs the `peer` extra, and Linux for the peak memory.
"""

import argparse
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

BENCHMARK_DIRECTORY = Path(__file__).parent
MODELS = ["vgg11", "vgg13", "vgg16", "vgg19", "resnet18", "resnet34", "resnet50"]
COMPACT_MODELS = ["mobilenetv2", "mobilenetv3_small", "efficientnet_b0", "convnext_atto"]
ALLOCATOR_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}
GRID = {
    "models": MODELS + COMPACT_MODELS,
    "widths": [1.0],
    "sizes": [32],
    "methods": ["none", "tqrd", "rsvd"],
    "optimizers": ["sgd"],
    "batches": [64, 128],
    "precisions": ["float32", "bfloat16"],
    "inference_batches": [1, 256],
}
# XLA's default command buffers exclude convolutions, so each one splits the CUDA graph.
GRAPH_FLAGS = "--xla_gpu_enable_command_buffer=+CONVOLUTION --xla_gpu_graph_min_graph_size=1"
CONCURRENT_FLAG = "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT"
XLA_FLAGS = {
    "default": "",
    "concurrent": CONCURRENT_FLAG,
    "graph": GRAPH_FLAGS,
    "graph_concurrent": f"{GRAPH_FLAGS} {CONCURRENT_FLAG}",
}
QUICK_GRID = {"models": ["vgg11"], "methods": ["tqrd"], "batches": [128], "precisions": ["float32"]}
QUICK_SIZES = {"inference_batches": [256], "steps": 3}


def list_cases(args: argparse.Namespace) -> list[dict[str, Any]]:
    training_cases = itertools.product(
        ["train"], args.models, args.widths, args.methods, args.optimizers, args.batches, args.precisions
    )
    inference_cases = itertools.product(
        ["infer"], args.models, [1.0], ["none"], ["none"], args.inference_batches, ["float32"]
    )
    keys = ("task", "model", "width", "method", "optimizer", "batch", "precision")
    cases = [dict(zip(keys, values, strict=True)) for values in (*training_cases, *inference_cases)]
    return [
        case | {"size": size, "stem": "small" if size <= 64 or "vgg" in case["model"] else "imagenet"}
        for case, size in itertools.product(cases, args.sizes)
        if has_equivalent_baseline(case)
    ]


def has_equivalent_baseline(case: dict[str, Any]) -> bool:
    is_plain, is_compact = case["method"] in ("none", "auto"), case["model"] in COMPACT_MODELS
    if is_plain:
        return case["width"] == 1 or not is_compact
    # The baseline would also factorize a compact model's 1x1 layers, and its Muon takes only plain kernels.
    return not is_compact and case["optimizer"] != "muon"


def run_measurement(
    python: str, script: str, case: dict[str, Any], data_path: Path, round_count: int
) -> dict[str, Any]:
    command = [python, str(BENCHMARK_DIRECTORY / script), json.dumps(case), str(data_path), str(round_count)]
    flags = f"{os.environ.get('XLA_FLAGS', '')} {XLA_FLAGS[case.get('xla_flags', 'default')]}".strip()
    environment, start_time = os.environ | ALLOCATOR_ENVIRONMENT | {"XLA_FLAGS": flags}, time.time()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{script} failed on case {case}.")
    result = json.loads(output.splitlines()[-1]) | {"peak_gb": round(usage.ru_maxrss * 1024e-9, 2)}
    if "first_step_at" in result:
        result["first_step_seconds"] = round(result.pop("first_step_at") - start_time, 1)
    return result


def compare_throughput(
    case: dict[str, Any], args: argparse.Namespace, directory: Path
) -> list[dict[str, Any]]:
    """Returns a result for each Python environment and set of XLA flags, against the same baseline runs."""
    # Throughput is independent of image content. At batch size 1, a round has 32 times as many steps.
    image_count = args.steps * (case["batch"] if case["batch"] > 1 else 32)
    shape = (image_count + 10, case["size"], case["size"], 3)
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    data_path, labels = directory / "data.npz", np.arange(image_count + 10) % 10
    np.savez(data_path, x_train=images[10:], y_train=labels[10:], x_test=images[:10], y_test=labels[:10])

    variants = list(itertools.product(args.pythons, args.xla_flags))
    commands: dict[Any, tuple[str, str, dict[str, str]]] = {
        (python, flags): (python, "jax_runs.py", {"xla_flags": flags}) for python, flags in variants
    }
    commands |= {mode: (sys.executable, "torch_runs.py", {"mode": mode}) for mode in args.peers}
    runs: dict[Any, list] = {name: [] for name in commands}
    for _, (name, (python, script, options)) in itertools.product(range(args.turns), commands.items()):
        runs[name].append(run_measurement(python, script, case | options, data_path, args.rounds))
    # Peak memory and startup time come from the last turn, since it uses a warm compilation cache.
    summaries = {
        name: results[-1] | {"rates": [round(value, 1) for result in results for value in result["rates"]]}
        for name, results in runs.items()
    }
    baselines = {name: summaries[name] for name in args.peers}
    fastest_mode = max(baselines, key=lambda name: statistics.median(baselines[name]["rates"]))
    return [
        case
        | {"xla_flags": flags, "ours": summaries[python, flags], **baselines, "peer": fastest_mode}
        | compute_throughput_ratio(summaries[python, flags]["rates"], baselines[fastest_mode]["rates"])
        for python, flags in variants
    ]


def compute_throughput_ratio(throughputs: list[float], baseline_throughputs: list[float]) -> dict[str, Any]:
    return {
        "ratio": round(statistics.median(throughputs) / statistics.median(baseline_throughputs), 2),
        "spread": [
            round(min(throughputs) / max(baseline_throughputs), 2),
            round(max(throughputs) / min(baseline_throughputs), 2),
        ],
    }


TABLE_HEADER = """| task | model | width | pixels | method | optimizer | batch | precision | jax, XLA flags | ovp_jax, images/s | PyTorch | ratio (range) | first step, s | GB, ovp_jax / PyTorch |
|---|---|---|---|---|---|---|---|---|---|---|---|---|---|"""  # noqa: E501


def format_row(result: dict[str, Any]) -> str:
    ovp_result, baseline_result = result["ours"], result[result["peer"]]
    cells = [
        *(result[key] for key in ("task", "model", "width", "size", "method", "optimizer")),
        *(result[key] for key in ("batch", "precision")),
        f"{ovp_result['jax']}, {result['xla_flags']}",
        f"{statistics.median(ovp_result['rates']):,.0f}",
        f"{statistics.median(baseline_result['rates']):,.0f} ({result['peer']})",
        "{:.2f} ({:.2f}-{:.2f})".format(result["ratio"], *result["spread"]),
        ovp_result.get("first_step_seconds", ""),
        f"{ovp_result['peak_gb']:.1f} / {baseline_result['peak_gb']:.1f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="Only VGG11, tqrd, batch 128, float32, and inference at 256."
    )
    for name, values in GRID.items():
        parser.add_argument(f"--{name.replace('_', '-')}", nargs="*", type=type(values[0]), default=values)  # type: ignore[index]
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=["eager", "graph", "compile"],
        default=["eager", "compile"],
        help="PyTorch baseline modes. On a GPU, graph captures the eager step as one CUDA graph, "
        "and compile captures the compiled step.",
    )
    parser.add_argument(
        "--pythons",
        nargs="+",
        default=[sys.executable],
        help="Python interpreters to time ovp_jax in, for example with different JAX versions.",
    )
    parser.add_argument(
        "--xla-flags", nargs="+", choices=XLA_FLAGS, default=["default"], help="GPU compiler options to time."
    )
    parser.add_argument("--steps", type=int, default=6, help="Batches per round. On a GPU, use hundreds.")
    parser.add_argument("--rounds", type=int, default=3, help="Timed rounds per process.")
    parser.add_argument("--turns", type=int, default=2, help="Processes per implementation.")
    parser.add_argument("--output", type=Path, default=Path("benchmark.json"))
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK_GRID, **QUICK_SIZES)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        os.environ["OVP_CACHE_DIR"] = directory
        matmul_result = run_measurement(args.pythons[0], "jax_runs.py", {"task": "matmul"}, Path(), 0)
        machine = {
            "device": matmul_result["device"],
            "cores": os.cpu_count(),
            "python": platform.python_version(),
        }
        machine |= {"torch": version("torch"), "matmul_gflops": matmul_result["gflops"]}
        print(
            ", ".join(f"{key} {value}" for key, value in machine.items()),
            TABLE_HEADER,
            sep="\n\n",
            flush=True,
        )
        settings = {name: value for name, value in vars(args).items() if name not in ("pythons", "output")}
        report: dict[str, Any] = {"settings": settings, "machine": machine, "results": []}
        for case in list_cases(args):
            results = compare_throughput(case, args, Path(directory))
            report["results"] += results
            print(*map(format_row, results), sep="\n", flush=True)
            args.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
