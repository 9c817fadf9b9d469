"""Times each method's training step against the plain network's, and prints a table.

The train command's compiled steps are interleaved in one process, so that noise affects them equally.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np

from ovp_jax.config import load_config
from ovp_jax.data import Split
from ovp_jax.factors import METHODS
from ovp_jax.models.preprocessing import Preprocessing
from ovp_jax.process import tune_process
from ovp_jax.serving import ModelSpec
from ovp_jax.training.batches import Batches
from ovp_jax.training.compiled_trainer import CompiledTrainer, get_hyperparameters
from ovp_jax.training.devices import create_data_mesh
from ovp_jax.training.execution import ExecutionPolicy
from ovp_jax.training.task import Task

VARIANTS = [*METHODS, "expandnet-1", "orepa-32", "spectral-32", "tqrd+keep_step"]


def time_steps(model: str, variant: str, batch_size: int) -> Iterator[float]:
    method, _, option = variant.partition("+")
    config = load_config(model, method=method, batch_size=batch_size, **{option: True} if option else {})
    images = np.random.default_rng(0).integers(256, size=(batch_size, 32, 32, 3), dtype=np.uint8)
    split, mesh = Split(images, np.arange(batch_size, dtype=np.int32) % 10), create_data_mesh(batch_size)
    preprocessing = Preprocessing(image_shape=(32, 32, 3), mean=(128,) * 3, std=(64,) * 3)
    spec = ModelSpec(model=model, width=1, class_names=tuple("0123456789"), preparation=preprocessing)
    trainer = CompiledTrainer(Task(config, split, None, split, spec, None, ""), mesh)
    key = jax.random.PRNGKey(0)
    batches = Batches(split, batch_size, 0, mesh, ExecutionPolicy.from_mesh(mesh))
    state, (data,) = trainer.create_state(key, trainer.initialize_variables(key)), batches.iterate_epoch(1)
    while True:
        start = time.perf_counter()
        state, _ = jax.block_until_ready(trainer.train_steps(state, key, get_hyperparameters(config), *data))
        yield time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["vgg11", "resnet18"])
    parser.add_argument("--methods", nargs="+", default=VARIANTS)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    tune_process()
    print("| model | method | step, ms | extra time, median (quartiles) |\n|---|---|---|---|")
    for model in args.models:
        variants = ["none", *args.methods]
        timers = [time_steps(model, variant, args.batch) for variant in variants]
        durations = np.array([[next(timer) for timer in timers] for _ in range(2 + args.rounds)])[2:]
        for variant, seconds in zip(variants, durations.T, strict=True):
            lower_quartile, median, upper_quartile = statistics.quantiles(
                seconds / np.median(durations[:, 0]) - 1
            )
            quartiles = f"{lower_quartile:+.1%} to {upper_quartile:+.1%}"
            cells = f"{1000 * np.median(seconds):,.0f} | {median:+.1%} ({quartiles})"
            print(f"| {model} | {variant} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
