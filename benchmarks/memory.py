"""Whether memory stays flat over many sessions that watch one compiled model, and over many steps of one session.

Each figure is the growth of the process's resident memory after a warm-up, beside that of the same loop with no
session. Linux only. Each measurement has its own process.
"""

import argparse
import contextlib
import ctypes
import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import capture


def resident():
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(work, count):
    """Bytes for each call of `work`, after as many calls again as a fifth of `count`."""
    for _ in range(count // 5):
        work()
    before = resident()
    for _ in range(count):
        work()
    return (resident() - before) / count


def sessions(folder, count):
    model = keras.Sequential([keras.Input((8,)), *(keras.layers.Dense(8) for _ in range(4))])
    model.compile("adam", "mse", jit_compile=True)
    x = np.ones((8, 8), "float32")
    model.train_on_batch(x, x)

    def work():
        with capture.session(tempfile.mkdtemp(dir=folder)) if folder else contextlib.nullcontext():
            if folder:
                capture.watch(model, what=("output", "output_grad", "weight_grad"))
            model.train_on_batch(x, x)

    return growth(work, count)


def steps(folder, count):
    w = tf.Variable(tf.ones(64))

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape() as tape:
            loss = capture.tap("loss", tf.reduce_sum(capture.tap("h", tf.tanh(w), grad=True)))
        w.assign_sub(1e-6 * tape.gradient(loss, w))

    def work():
        with capture.step() if folder else contextlib.nullcontext():
            step()

    with capture.session(folder) if folder else contextlib.nullcontext():
        return growth(work, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=100)
    parser.add_argument("--steps", type=int, default=100_000)
    counts = vars(parser.parse_args())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for measure in (sessions, steps):
            if count := counts[measure.__name__]:
                with tempfile.TemporaryDirectory() as folder:
                    plain, ours = (pool.submit(measure, where, count).result() for where in (None, folder))
                print(
                    f"{count:,} {measure.__name__}: {ours * count / 1e6:+.1f} MB, "
                    f"and {plain * count / 1e6:+.1f} MB with no session",
                    flush=True,
                )


if __name__ == "__main__":
    main()
