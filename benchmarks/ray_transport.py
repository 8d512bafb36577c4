"""The Ray transport beside a bare actor, and what recording costs as workers are added.

    python benchmarks/ray_transport.py [--only throughput|workers]

It starts a local Ray on loopback, with usage statistics off. Every run is read back and checked.
"""

import argparse
import functools
import os
import shutil
import tempfile
import time
from collections import defaultdict, deque
from pathlib import Path

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", TF_CPP_MIN_LOG_LEVEL="2"
)

import numpy as np
import ray

import capture
from capture._core.record import KEYS, Block
from capture._transport import connect, ray_cluster
from capture._transport.protocol import Destination
from capture._transport.ray_transport import IN_FLIGHT_BYTES

TAPS, BATCH, WIDTH = 8, 128, 256  # a record is 128 KiB, and a step 1 MiB


class BareActor:
    def take(self, blocks, path):
        if path:
            with open(path, "wb", buffering=0) as file:
                for block in blocks:
                    file.write(np.ascontiguousarray(block.values).data)


def make_batches(steps_each, total_steps):
    """Views into one buffer with a header between records, as the drain gives them."""
    drained = np.random.default_rng(0).random((steps_each, TAPS, 16 + BATCH * WIDTH), "float32")
    values = drained[:, :, 16:].reshape(steps_each, TAPS, BATCH, WIDTH)
    batches = []
    for first in range(0, total_steps, steps_each):
        batch = []
        for tap in range(TAPS):
            keys = np.zeros(steps_each, KEYS)
            keys["step"] = first + np.arange(steps_each)
            keys["seq"] = keys["step"] * TAPS + tap
            batch.append(Block(f"tap{tap}", keys, "float32", (BATCH, WIDTH), values[:, tap]))
        batches.append(batch)
    return batches


def warm_start(batches, folder):
    """A virtual machine pays dearly for pages that it hasn't used lately. That would drown all else."""
    with tempfile.TemporaryFile(dir=folder) as file:
        zeros = bytes(sum(block.nbytes for block in batches[0]) * 5 // 4)
        for _ in batches:
            file.write(zeros)
    return time.perf_counter()


def through_bare_actor(batches, folder, *, write):
    """With as much in flight as the transport has, and the same care to send contiguous arrays."""
    actor = ray.remote(BareActor).options(num_cpus=0).remote()
    ray.get(actor.take.remote([batches[0][0].take(np.arange(0))], None))
    window, waiting = max(1, IN_FLIGHT_BYTES // sum(block.nbytes for block in batches[0])), deque()
    start = warm_start(batches, folder)
    for number, batch in enumerate(batches):
        if len(waiting) >= window:
            ray.get(waiting.popleft())
        blocks = [Block(b.name, b.keys, b.dtype, b.shape, np.ascontiguousarray(b.values)) for b in batch]
        waiting.append(actor.take.remote(blocks, str(folder / f"{number}") if write else None))
    ray.get(list(waiting))
    seconds = time.perf_counter() - start
    ray.kill(actor)
    return seconds


def through_transport(batches, folder, *, via):
    transport = connect(Destination(folder / "run", via=via), print)
    transport.send([Block("warm-up", np.zeros(1, KEYS), "float32", (), np.zeros(1, "float32"))])
    transport.flush()  # a writer's first commit imports half a second's worth of modules
    start = warm_start(batches, folder)
    for batch in batches:
        transport.send(batch)
    transport.close(clean=True)
    seconds = time.perf_counter() - start
    run, last = capture.open(folder / "run"), batches[-1][-1]
    assert (run.complete, run.dropped) == (True, {})
    assert len(run.index()) == 1 + sum(len(block) for batch in batches for block in batch)
    np.testing.assert_array_equal(
        next(run.records(last.name, step=last.keys["step"][-1])).value, last.values[-1]
    )
    return seconds


def throughput(scratch, mebibytes, repeats):
    ways = {
        "bare actor, discards": functools.partial(through_bare_actor, write=False),
        "bare actor, writes files": functools.partial(through_bare_actor, write=True),
        'via="ray"': functools.partial(through_transport, via="ray"),
        'via="local"': functools.partial(through_transport, via="local"),
    }
    print(f"\n{mebibytes} MiB from one worker, closing included; the median of {repeats} alternating runs\n")
    print(
        "| Batch | Way | MB/s | Of the actor that writes | Of the actor that discards |\n" + "|---" * 5 + "|"
    )
    for size in (1, 4, 16):
        batches, seconds = make_batches(size, mebibytes), defaultdict(list)
        for _ in range(repeats):
            for name, way in ways.items():
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    seconds[name].append(way(batches, Path(folder)))
        rates = {name: mebibytes * 2**20 / 1e6 / np.median(times) for name, times in seconds.items()}
        discards, writes, *_ = rates.values()
        for name, rate in rates.items():
            print(
                f"| {size} MiB | {name} | {rate:.0f} | {rate / writes:.0%} | {rate / discards:.0%} |",
                flush=True,
            )


def time_training(scratch, workers, steps, repeats, start):
    """On each worker: seconds for the same synchronous steps with no session and with each transport."""
    import tensorflow as tf

    from capture._strategies import ray_train

    strategy = ray_train.worker_strategy(workers)
    with strategy.scope():
        kernels = [tf.Variable(tf.eye(WIDTH), aggregation=tf.VariableAggregation.MEAN) for _ in range(TAPS)]

    def replica_step():
        with tf.GradientTape() as tape:
            x = tf.ones((BATCH, WIDTH))
            for layer, kernel in enumerate(kernels):
                x = capture.tap(f"tap{layer}", tf.nn.relu(x @ kernel))
            loss = tf.reduce_mean(x**2)
        replica = tf.distribute.get_replica_context()
        for kernel, gradient in zip(
            kernels, replica.all_reduce("MEAN", tape.gradient(loss, kernels)), strict=True
        ):
            kernel.assign_sub(1e-6 * gradient)

    def timed(flush):
        step = tf.function(lambda: strategy.run(replica_step))
        for number in range(-3, steps):
            if number == 0:
                began = time.perf_counter()
            with capture.step():
                step()
        flush()
        return time.perf_counter() - began

    seconds = defaultdict(list)
    for repeat in range(repeats):
        seconds["none"].append(timed(lambda: None))
        for via in ("local", "ray"):
            with capture.session(Path(scratch, f"{via}-{repeat}"), via=via) as session:
                seconds[via].append(timed(session.flush))
    return {name: min(times) for name, times in seconds.items()}


def scaling(scratch, counts, steps, repeats):
    from capture._strategies import ray_train

    rows = []
    for workers in counts:
        folder = Path(scratch, f"{workers}-workers")
        work = ray_train.pickled(functools.partial(time_training, folder, workers, steps, repeats))
        seconds, *_ = ray_train.run(work, workers=workers, resources={"CPU": 1}, retries=0, environment={})
        run = capture.open(folder / "ray-0")
        assert (run.complete, run.dropped, len(run.index())) == (True, {}, workers * TAPS * (steps + 3))
        files = [
            path.relative_to(folder / "ray-0") for path in (folder / "ray-0").rglob("*") if path.is_file()
        ]
        index = sum(path.parts[0] == "index" for path in files)
        none, local, by_ray = (seconds[name] for name in ("none", "local", "ray"))
        rows.append(
            f"| {workers} | {1000 * none / steps:.1f} | {local / none:.2f} | {by_ray / none:.2f} "
            f"| {workers * (steps + 3)} | {len(files)} | {index} |"
        )
        shutil.rmtree(folder)
    print(
        f"\n{steps} steps of 8 dense layers, all tapped, final flush included; the best of {repeats} runs\n"
    )
    print('| Workers | Step, ms | via="local" | via="ray" | MiB | Files | Index files |\n' + "|---" * 7 + "|")
    print("\n".join(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["throughput", "workers"])
    parser.add_argument("--mebibytes", type=int, default=1024)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ray_cluster.connected("local", cpus=max(flags.workers)):
        print(f"{os.cpu_count()} cores, Ray {ray.__version__}")
        if flags.only != "workers":
            throughput(scratch, flags.mebibytes, flags.repeats)
        if flags.only != "throughput":
            scaling(scratch, flags.workers, flags.steps, flags.repeats)


if __name__ == "__main__":
    main()
