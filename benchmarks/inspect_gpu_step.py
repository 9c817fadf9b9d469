"""Compiles the training step for an H100, with or without a GPU, and prints what one step executes.

Needs the `cuda13` extra. Nothing is autotuned, so a real GPU may choose other fusions. A cuDNN or cuBLAS
call counts as one kernel, and the bytes are the sizes of every kernel's operands and results.
"""

import argparse
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

from ovp_jax.config import load_config
from ovp_jax.ops import use_platform
from ovp_jax.training.compiled_trainer import CompiledTrainer, get_hyperparameters
from ovp_jax.training.task import load_task

H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
}
"""
INSTRUCTION = re.compile(
    r"%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z\-]+)\((?P<operands>.*?)\)(?P<rest>.*)"
)
STEP_COUNT = 4


def compile_steps(preset: str, data: Path) -> tuple[str, set[int]]:
    """Returns the optimized HLO of a scan of training steps, and the element count of each kernel."""
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    mesh = jax.sharding.Mesh(np.array(devices), "data")
    task = load_task(load_config(preset, data=data))
    trainer, key = CompiledTrainer(task, mesh), jax.random.PRNGKey(0)
    labels = np.zeros((STEP_COUNT, task.config.batch_size), np.int32)
    images = np.zeros((*labels.shape, *task.train.image_shape), np.uint8)
    arguments = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(
            array.shape, array.dtype, sharding=jax.NamedSharding(mesh, jax.P())
        ),
        (trainer.get_state_shapes(key, 1), key, get_hyperparameters(task.config), images, labels),
    )
    plain_params = jax.eval_shape(task.spec.create_adapter().initialize_variables, key)["params"]
    kernel_sizes = {leaf.size for leaf in jax.tree.leaves(plain_params) if leaf.ndim == 4}
    return str(trainer.train_steps.lower(*arguments).compile().as_text()), kernel_sizes


def parse_arrays(hlo_type: str) -> Iterator[tuple[int, int]]:
    """Yields the element count and the bytes per element of each array in an HLO type."""
    for bits, dimensions in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", hlo_type):
        yield math.prod(map(int, filter(None, dimensions.split(",")))), int(bits or 8) // 8


def count_step_operations(hlo: str, kernel_sizes: set[int]) -> tuple[int, int, int]:
    """Returns the GPU kernels, those that transpose or copy a convolution kernel, and the bytes accessed."""
    computations = dict(re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.DOTALL | re.MULTILINE))
    loop_body = max((computations[name] for name in re.findall(r"body=%([\w.\-]+)", hlo)), key=len)
    instructions = {match["name"]: match for match in INSTRUCTION.finditer(loop_body)}
    launches = [
        match for match in instructions.values() if match["opcode"] in ("fusion", "custom-call", "copy")
    ]
    transpose_count = byte_count = 0
    for launch in launches:
        callee = re.search(r"calls=%([\w.\-]+)", launch["rest"])
        transpose_count += any(
            operation["opcode"] in ("transpose", "copy")
            and next(parse_arrays(operation["type"]))[0] in kernel_sizes
            for operation in (INSTRUCTION.finditer(computations[callee[1]]) if callee else [launch])
        )
        # A library call's last result is its workspace.
        results = list(parse_arrays(launch["type"]))[: -1 if launch["opcode"] == "custom-call" else None]
        operand_types = (
            instructions[name]["type"] for name in re.findall(r"%([\w.\-]+)", launch["operands"])
        )
        byte_count += sum(map(math.prod, [*results, *parse_arrays(" ".join(operand_types))]))
    return len(launches), transpose_count, byte_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["vgg11", "vgg11_tqrd", "resnet18_tqrd"])
    presets = parser.parse_args().presets
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # loads the CUDA plugin
    print("| Preset | GPU kernels | Kernel transposes | GB accessed |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, use_platform("gpu"):
        data, labels = Path(directory, "cifar10_shapes.npz"), np.arange(200) % 10
        images = np.random.default_rng(0).integers(256, size=(200, 32, 32, 3), dtype=np.uint8)
        np.savez(data, x_train=images[10:], y_train=labels[10:], x_test=images[:10], y_test=labels[:10])
        for preset in presets:
            kernel_count, transpose_count, byte_count = count_step_operations(*compile_steps(preset, data))
            print(f"| `{preset}` | {kernel_count} | {transpose_count} | {byte_count / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main()
