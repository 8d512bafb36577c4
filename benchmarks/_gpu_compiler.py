"""Compiles HLO files for an H100 with no GPU, and prints a line of JSON for each: `_gpu_compiler.py FILE...`.

It runs in a process of its own, because JAX and TensorFlow each bring their own XLA.
"""

import json
import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

PTXAS = shutil.which("ptxas") or sys.exit("Compiling for a GPU needs the CUDA toolkit's `ptxas` on the PATH.")
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={Path(PTXAS).resolve().parents[1]}"

from jax._src import compiler  # noqa: E402
from jax._src.interpreters import mlir  # noqa: E402
from jax._src.lib import _jax, xla_client  # noqa: E402
from jax.experimental import topologies  # noqa: E402

CARD = {
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "cuda_compute_capability": "{major: 9}",
    "device_memory_size": 79 << 30,
    "fpus_per_core": 128,
    "l2_cache_size": 50 << 20,
    "memory_bandwidth": 3_352_320_000_000,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "threads_per_warp": 32,
}
TARGET = "platform_name: 'CUDA' dnn_version_info {major: 9} gpu_device_info {%s}" % " ".join(  # noqa: UP031
    f"{name}: {value}" for name, value in CARD.items()
)
#: Instructions that start no kernel.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "call", "while", "conditional"}


def compile_for_h100(file):
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x1").devices
    module = _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(Path(file).read_bytes()))
    module = re.sub(r"mhlo\.copy (%\S+).* : (tensor<\S+>)", r"stablehlo.reshape \1 : (\2) -> \2", module)
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    with mlir.make_ir_context():
        return device.client.compile(mlir.ir.Module.parse(module), xla_client.DeviceList((device,)), options)


def instructions(text):
    """How often each kind of instruction stands in the scheduled program, outside fusions and reducers."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    counts, waiting = Counter(), re.findall(r"^ENTRY %(\S+)", text, re.M)
    while waiting:
        for line in bodies[waiting.pop()].splitlines():
            kind = re.search(r" = .*?[\]})] ([a-z-]+)\(", line)[1]
            counts[kind] += 1
            if kind in ("call", "while", "conditional"):
                waiting += [name for name in re.findall(r"%([\w.-]+)", line) if name in bodies]
    return counts


if __name__ == "__main__":
    for file in sys.argv[1:]:
        executable = compile_for_h100(file)
        text = executable.hlo_modules()[0].to_string()
        Path(f"{file}.txt").write_text(text)
        counts = instructions(text)
        figures = {
            # The host reads the condition of each, and so waits for the device.
            "waits": counts["while"] + counts["conditional"],
            "kernels": sum(count for kind, count in counts.items() if kind not in FREE),
            "scratch": executable.get_compiled_memory_stats().temp_size_in_bytes,
        }
        print(json.dumps(figures), flush=True)
