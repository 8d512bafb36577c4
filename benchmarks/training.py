"""What capture costs a training step, beside its peers.

    python benchmarks/training.py                                   # every row, in under 20 minutes
    python benchmarks/training.py transformer --ways xla --only stats replay --rounds 15

Contenders take turns in a shuffled order, because a machine's speed drifts. Each figure is the median of a ratio
within one round, with its quartiles. A round ends once all that it recorded is on the disk, and leaves out tracing,
which is timed once as the first step. `noise` is no capture, against itself.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import os
import queue
import tempfile
import threading
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from _models import LAYERS, MODELS, SIZES, Net, build, endless

import capture

tf.get_logger().setLevel("ERROR")  # it takes each model's step for a retrace of the last

WATCHED = ("output", "weight", "weight_grad", "update")


def nothing(name, value):
    pass


class Contender:
    """No capture. The others change how a value is looked at, or what goes around a round."""

    look, kind = staticmethod(nothing), keras.Model
    #: So slow that it runs a tenth of the steps, in one round.
    slow = False
    marks_steps = False

    def __init__(self, name, loop, way):
        self.name, self.loop, self.way, self.times, self.first = name, loop, way, [], None
        self.make()

    def make(self):
        jit, eager = self.way == "xla", self.way == "eager"
        if self.name in MODELS:
            self.model, self.data = build(self.name, jit_compile=jit, kind=self.kind)
            return
        width, batch = SIZES[self.name]
        x = tf.random.stateless_normal((batch, width), (0, 0))
        self.model = model = Net(width, self.look)
        self.data, optimizer = endless(tf.data.Dataset.from_tensors((x, x))), keras.optimizers.SGD(1e-4)
        model.compile(optimizer, "mse", jit_compile=jit, run_eagerly=eager)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - x))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        self.step = functools.partial(step if eager else tf.function(step, jit_compile=jit), x)

    def train(self, steps):
        if self.loop == "fit":
            self.model.fit(self.data, steps_per_epoch=steps, shuffle=False, verbose=0)
            return
        mark = capture.step if self.marks_steps else contextlib.nullcontext
        for _ in range(steps):
            with mark():
                self.step()

    def around(self, steps):
        return contextlib.nullcontext()

    def settle(self):
        """Just before the clock starts."""

    def finish(self):
        """Just before it stops."""

    def check(self, steps):
        pass

    def round(self, steps, clock):
        with tempfile.TemporaryDirectory() as folder:
            self.folder = Path(folder)
            with self.around(steps):
                start = clock()
                self.train(2)
                self.first = self.first or clock() - start
                self.settle()
                gc.collect()  # or what was just traced is swept in somebody's round
                gc.freeze()
                start = clock()
                self.train(steps)
                self.finish()
                self.times.append((clock() - start) / steps)
            self.check(steps + 2)


class Floor(Contender):
    """No capture, with a thread that writes as many bytes in files of 4 MiB, as the steps would give them."""

    chunk = np.random.default_rng(0).bytes(4 << 20)
    pace = 0.0  # seconds for a step with no capture

    @contextlib.contextmanager
    def around(self, steps):
        width, batch = SIZES[self.name]
        files = round(steps * LAYERS * batch * width * 4 / len(self.chunk))
        self.started, self.finished = threading.Event(), threading.Event()

        def write():
            self.started.wait()
            start = time.perf_counter()
            for number in range(files):
                self.finished.wait(
                    start + (number + 1) * self.pace * steps / (files + 1) - time.perf_counter()
                )
                (self.folder / str(number)).write_bytes(self.chunk)

        self.thread = threading.Thread(target=write, daemon=True)
        self.thread.start()
        yield

    def settle(self):
        self.started.set()

    def finish(self):
        self.finished.set()
        self.thread.join()


class Replay(Contender):
    """A session with no tap. Its copy of the state, which comes every 64 steps, is made before the clock starts."""

    marks_steps = True

    def options(self):
        return {"replay": True}

    def watch(self):
        pass

    @contextlib.contextmanager
    def around(self, steps):
        with capture.session(self.folder / "run", **self.options()) as self.session:
            self.watch()
            yield

    def settle(self):
        self.session.flush()

    finish = settle

    def check(self, steps):
        assert self.session.run.complete
        assert not self.session.run.dropped


class Health(Replay):
    """From step 200 on, where the next of its ever rarer records is 25 steps away."""

    def watch(self):
        capture.watch(self.model, what="health")

    def settle(self):
        with capture.step(200):
            pass
        self.train(1)  # which XLA compiles apart, since it records less
        super().settle()


class Values(Replay):
    look = staticmethod(capture.tap)

    def options(self):
        return {}

    def watch(self):
        if self.name in MODELS:
            capture.watch(self.model, what=WATCHED)

    def check(self, steps):
        super().check(steps)
        run = self.session.run
        assert len(run.taps) >= LAYERS
        assert len(run.index()) == len(run.taps) * len(range(0, steps, self.options().get("every", 1)))


class Stats(Values):
    def options(self):
        return {"keep": "stats"}


class Rarely(Values):
    def options(self):
        return {"every": 100}


class PyFunction(Contender):
    def look(self, name, value):
        numbers = itertools.count()
        tf.py_function(lambda x: np.save(self.folder / f"{name}-{next(numbers)}.npy", x.numpy()), [value], [])


class Eager(Contender):
    slow = True

    def __init__(self, name, loop, way):
        super().__init__(name, loop, "eager")
        self.numbers = itertools.count()

    def look(self, name, value):
        np.save(self.folder / f"{next(self.numbers)}.npy", value.numpy())


class Summarized(keras.Model):
    """Writes a histogram of each tensor that `Stats` watches."""

    def train_step(self, data):
        inner = [layer for layer in self.layers if not isinstance(layer, keras.layers.InputLayer)]
        exposed = keras.Model(self.input, [layer.output for layer in inner])
        with tf.GradientTape() as tape:
            outputs = exposed(data[0], training=True)
            loss = self.compute_loss(*data, outputs[-1])
        gradients = tape.gradient(loss, self.trainable_weights)
        before = [tf.identity(weight.value) for weight in self.trainable_weights]
        self.optimizer.apply(gradients, self.trainable_weights)
        updates = [weight - old for weight, old in zip(self.trainable_weights, before, strict=True)]
        rows = [one.values if isinstance(one, tf.IndexedSlices) else one for one in gradients]
        for number, value in enumerate(
            [*outputs, *(weight.value for weight in self.weights), *rows, *updates]
        ):
            self.look(str(number), value)
        return {"loss": loss}


class Histogram(Contender):
    kind, slow = Summarized, True

    def make(self):
        super().make()
        self.model.look, self.logs = self.look, tempfile.TemporaryDirectory()
        self.writer = tf.summary.create_file_writer(self.logs.name)

    def look(self, name, value):
        with self.writer.as_default(step=0):
            tf.summary.histogram(name, value)

    def finish(self):
        self.writer.flush()


class Debugger(Contender):
    slow = True

    @contextlib.contextmanager
    def around(self, steps):
        self.writer = tf.debugging.experimental.enable_dump_debug_info(str(self.folder), "FULL_HEALTH")
        yield
        tf.debugging.experimental.disable_dump_debug_info()

    def finish(self):
        self.writer.FlushExecutionFiles()


OURS = {
    "floor": Floor,
    "values": Values,
    "stats": Stats,
    "every=100": Rarely,
    "replay": Replay,
    "health": Health,
}
#: None of them compiles under XLA.
PEERS = {"py_function": PyFunction, "eager": Eager, "tf.summary": Histogram, "debugger": Debugger}
REAL = ("stats", "replay", "health", "tf.summary", "debugger")
#: For each model: its loops, its ways, the steps in a round, and its contenders.
ROWS = {
    "cnn": (["fit"], ["graph", "xla"], 30, REAL),
    "transformer": (["fit"], ["graph", "xla"], 30, REAL),
    "resnet50": (["fit"], ["graph"], 6, ("replay",)),
    "small": (["hand", "fit"], ["graph", "xla"], 500, ("floor", "values", "py_function", "eager")),
    "medium": (
        ["hand", "fit"],
        ["graph", "xla"],
        100,
        ("floor", "values", "stats", "every=100", "py_function"),
    ),
}


def verify(size, way):
    """The stored values are the step's own, bit for bit, over several turns of the buffer."""
    width, batch = SIZES[size]
    steps, seen, expected = -(-(80 << 20) // (LAYERS * batch * width * 4)), [], queue.SimpleQueue()
    model = Net(width, lambda name, value: seen.append(capture.tap(name, value)))
    forward = tf.function(
        lambda x: (seen.clear(), model(x), list(seen))[-1], jit_compile=way == "xla", autograph=False
    )
    with tempfile.TemporaryDirectory() as folder:
        with capture.session(f"{folder}/run") as session:
            for number in range(steps):
                with capture.step():
                    expected.put(forward(tf.random.stateless_normal((batch, width), (number, 0))))
        run = capture.open(session.path)
        assert not run.dropped
        for records in zip(*(run.records(name) for name in run.taps), strict=True):
            assert [r.value.tobytes() for r in records] == [
                t.numpy().tobytes() for t in expected.get_nowait()
            ]
        assert expected.empty()


def compare(row, kinds, steps, rounds, clock):
    warm = Contender(*row)  # so that no contender pays for what a process does once
    warm.round(max(steps // 10, 1), time.perf_counter)
    Floor.pace = warm.times[0]
    field = {name: kind(*row) for name, kind in ({"none": Contender, "noise": Contender} | kinds).items()}
    order = np.random.default_rng(0)
    for number in range(rounds):
        for name in order.permutation(list(field)):
            if not field[name].slow:
                field[name].round(steps, clock)
            elif number == rounds - 1:
                field[name].round(max(steps // 10, 1), clock)

    def ratio(name, base):
        if field[name].slow:
            return f"{field[name].times[0] / np.median(field[base].times):.1f}"
        low, middle, high = np.percentile(np.divide(field[name].times, field[base].times), [25, 50, 75])
        return f"{middle:.2f} ({low:.2f}-{high:.2f})"

    first = (field["none"].first + field["noise"].first) / 2
    print(
        f"{' '.join(row)}: {np.median(field['none'].times) * 1e3:.2f} ms a step, and {first:.1f} s for the first"
    )
    for name in list(field)[1:]:
        others = [base for base in ("floor", "py_function") if name == "values" and base in field]
        over = "".join(f"  over {base} {ratio(name, base)}" for base in others)
        print(
            f"  {name:12}{ratio(name, 'none'):18}first step {field[name].first / first:.2f}{over}", flush=True
        )
    if "replay" in field:
        start = clock()
        for variable in (*warm.model.variables, *warm.model.optimizer.variables):
            variable.numpy()
        print(f"  one copy of the state {(clock() - start) * 1e3:.0f} ms")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(ROWS)}")
    parser.add_argument(
        "--loops", nargs="+", choices=["hand", "fit"], help="only the dense layers have `hand`"
    )
    parser.add_argument("--ways", nargs="+", choices=["graph", "xla"])
    parser.add_argument(
        "--only", nargs="+", choices=OURS | PEERS, help="in place of each model's usual contenders"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, help="in a round")
    parser.add_argument(
        "--cpu-time", action="store_true", help="which is steadier on a machine that others use"
    )
    options = parser.parse_args()
    if unknown := set(options.models) - set(ROWS):
        parser.error(f"there is no model {min(unknown)!r}")
    clock = time.process_time if options.cpu_time else time.perf_counter
    for name in options.models or ROWS:
        loops, ways, steps, usual = ROWS[name]
        for way in options.ways or ways:
            known = OURS if way == "xla" else OURS | PEERS
            kinds = {kind: known[kind] for kind in options.only or usual if kind in known}
            if name in MODELS:  # these write out the outputs of dense layers
                kinds = {one: kind for one, kind in kinds.items() if kind not in (Floor, PyFunction, Eager)}
            elif "values" in kinds:
                verify(name, way)
            for loop in (loop for loop in loops if loop in (options.loops or loops)):
                compare((name, loop, way), kinds, options.steps or steps, options.rounds, clock)


if __name__ == "__main__":
    main()
