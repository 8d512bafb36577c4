"""What taps add to a compiled step on an H100, according to XLA's compiler. It needs no GPU, and times nothing.

Each step runs once on this machine. The program that Keras's back end gave XLA for it is then compiled for the GPU.
With KERAS_BACKEND=jax the steps are JAX's, and only those of `fit`.
That needs the extra `accelerator`, which is JAX, and the CUDA toolkit's `ptxas`.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = tempfile.TemporaryDirectory()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["XLA_FLAGS"] = f"--xla_dump_to={PROGRAMS.name} --xla_dump_hlo_as_proto"

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from tensorflow.compiler.xla.service import hlo_pb2  # noqa: E402

import capture  # noqa: E402
from capture._runtime import writes  # noqa: E402

writes.MOST_SCANNED_BYTES = 0  # the steps are traced on a CPU, whose host would reduce the values itself
tf.get_logger().setLevel("ERROR")  # it takes each model's step for a retrace of the last


def dense():
    """8 layers of 1024 x 1024, on a batch of 1024."""
    layers = [keras.layers.Dense(1024, "relu") for _ in range(8)]
    return keras.Sequential([keras.Input((1024,)), *layers]), tf.ones((1024, 1024)), "*", ("output",)


def transformer():
    """2 blocks of width 256 with 4 heads, on 16 sequences of 128."""
    x = inputs = keras.Input((128, 256))
    for block in range(2):
        attended = keras.layers.MultiHeadAttention(4, 64, name=f"block_{block}_attention")(x, x)
        x = keras.layers.LayerNormalization()(x + attended)
        wide = keras.layers.Dense(1024, "gelu", name=f"block_{block}_up")(x)
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(256, name=f"block_{block}_down")(wide))
    what = ("output", "output_grad", "weight_grad", "update", "attention")
    return keras.Model(inputs, x), tf.ones((16, 128, 256)), "block_*", what


def trainer(model, x, loop):
    """A function that runs one step."""
    optimizer = keras.optimizers.SGD(1e-4)
    if loop == "fit":
        model.compile(optimizer, "mse", jit_compile=True)
        data = tf.data.Dataset.from_tensor_slices((x, x)).batch(len(x))  # whose batch size is unknown
        return lambda: model.fit(data, shuffle=False, verbose=0)
    optimizer.build(model.trainable_weights)

    @capture.step()
    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.cast(model(x), tf.float32) - x))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return lambda: step(x)


def program_of(step):
    """A file with the largest program that XLA compiled while `step` ran."""
    folder = Path(PROGRAMS.name)
    before = set(folder.iterdir())
    step()
    new = set(folder.glob("*.before_optimizations.hlo.pb")) - before
    dump = max(new, key=lambda file: file.stat().st_size)
    file = dump.with_suffix(".module")
    file.write_bytes(hlo_pb2.HloProto.FromString(dump.read_bytes()).hlo_module.SerializeToString())
    return file


def programs(build, loop, keep):
    """The program of a recorded step and of one that is not, and the taps and bytes that a step records."""
    model, x, layers, what = build()
    step = trainer(model, x, loop)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if keep is None:
            return [program_of(step)], 0, 0
        session = stack.enter_context(capture.session(f"{folder}/run", every=2, keep=keep, on_error="raise"))
        capture.watch(model, layers, what)
        files = [program_of(step), program_of(step)]
        stack.close()
        run = capture.open(session.path)
        records = [record for name in run.taps for record in run.records(name)]
        return files, len(records), sum(record.value.nbytes for record in records if keep == "values")


def compare(build, policy, loop, python):
    keras.mixed_precision.set_global_policy(policy)
    (untapped, *_), (values, taps, tapped), (stats, *_) = (
        programs(build, loop, keep) for keep in (None, "values", "stats")
    )
    command = [python, Path(__file__).with_name("_gpu_compiler.py"), *untapped, *values, *stats]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout
    base, *others = map(json.loads, output.splitlines())
    print(
        f"{build.__name__}, {policy}, {loop}: {taps} taps of {tapped / 2**20:.0f} MiB. Untapped:",
        f"{base['waits']} waits, {base['kernels']} kernels, {base['scratch'] / 2**20:.1f} MiB of scratch",
    )
    for name, found in zip(("values", "values, skipped", "stats", "stats, skipped"), others, strict=True):
        more = {figure: found[figure] - base[figure] for figure in base}
        print(
            f"  {name:16}{more['waits']:+3} waits {more['kernels']:+5} kernels {more['scratch'] / 2**20:+7.1f} MiB",
            flush=True,
        )


def main():
    models = {"dense": dense, "transformer": transformer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--policies", nargs="+", default=["float32", "mixed_bfloat16"])
    loops = ["fit"] if keras.backend.backend() == "jax" else ["hand", "fit"]
    parser.add_argument("--loops", nargs="+", choices=loops, default=loops)
    parser.add_argument("--python", help="of another environment, if JAX is installed there")
    options = parser.parse_args()
    if options.python is None and importlib.util.find_spec("jax") is None:
        sys.exit('This benchmark needs JAX. Run `pip install ".[accelerator]"`, or pass --python.')
    for model in options.models:
        for policy in options.policies:
            for loop in options.loops:
                compare(models[model], policy, loop, options.python or sys.executable)


if __name__ == "__main__":
    main()
