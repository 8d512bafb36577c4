"""What capture costs a training step, beside its peers.

    python benchmarks/training.py                                   # every row
    python benchmarks/training.py transformer --ways xla --only stats replay --rounds 15
    KERAS_BACKEND=jax python benchmarks/training.py                 # the rows of `fit`, on JAX

A shared machine's speed drifts within a second. So each contender has a process of its own, and these take turns of a
tenth of a second, while the others are stopped with all their threads. Each figure is the median of a ratio within one
round, with its range. A round ends once all that it recorded is on the disk. `noise` is no capture, against itself.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import queue
import random
import signal
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import jax
import keras
import numpy as np
import tensorflow as tf
from _models import LAYERS, MODELS, ON_JAX, SIZES, Net, build, endless

import capture

tf.get_logger().setLevel("ERROR")  # it takes each model's step for a retrace of the last
warnings.filterwarnings("ignore", "The run at .* grows by")

WATCHED = ("output", "weight", "weight_grad", "update")
TURN_SECONDS = 0.1
FORK = multiprocessing.get_context("fork")  # this process never runs an op, so that is safe


def nothing(name, value):
    pass


class Contender:
    """No capture. The others change how a value is looked at, or what goes around a round."""

    look, kind = staticmethod(nothing), keras.Model
    #: So slow that it runs a tenth of the steps, in one round.
    slow = False
    marks_steps = False

    def __init__(self, name, loop, way, *, folder, contenders):
        self.name, self.loop, self.way, self.folder, self.contenders = name, loop, way, folder, contenders
        self.make()

    def make(self):
        jit, eager = self.way in ("xla", "jax"), self.way == "eager"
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

    def around(self):
        return contextlib.nullcontext()

    def settle(self):
        """Between the first steps and the rounds."""

    def finish(self):
        """At the end of each round."""

    def check(self, steps):
        pass

    def run(self, steps, rounds):
        """Yields after each part: the set-up, the first two steps, settling, each round, and the check."""
        with self.around():
            yield
            self.train(2)
            yield
            self.settle()
            gc.collect()  # or what was just traced is swept in some round
            gc.freeze()
            yield
            for _ in range(rounds):
                self.train(steps)
                self.finish()
                yield
        self.check(2 + rounds * steps)
        yield


class Floor(Contender):
    """No capture, with a thread that writes as many bytes in files of 4 MiB, as the steps give them."""

    chunk = np.random.default_rng(0).bytes(4 << 20)

    @contextlib.contextmanager
    def around(self):
        width, batch = SIZES[self.name]
        self.writes, files = [], itertools.count()
        every, steps = len(self.chunk) // (LAYERS * batch * width * 4), itertools.count(1)

        def paced(step, *args):
            if next(steps) % every == 0:
                self.writes.append(thread.submit((self.folder / str(next(files))).write_bytes, self.chunk))
            return step(*args)

        self.model.make_train_function()
        self.model.train_function = functools.partial(paced, self.model.train_function)
        self.step = functools.partial(paced, self.step)
        with ThreadPoolExecutor(1) as thread:
            yield

    def finish(self):
        while self.writes:
            self.writes.pop().result()


class Replay(Contender):
    """A session with no tap."""

    marks_steps = True

    def options(self):
        return {"replay": True}

    def watch(self):
        pass

    @contextlib.contextmanager
    def around(self):
        seconds = 5 * self.contenders  # the default, in the time for which this process runs
        with capture.session(self.folder / "run", flush_every=seconds, **self.options()) as self.session:
            self.watch()
            yield

    def settle(self):
        self.session.flush()

    finish = settle

    def check(self, steps):
        assert self.session.run.complete
        assert not self.session.run.dropped


class Health(Replay):
    """From step 200 on, where about one step in 30 has statistics."""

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

    def __init__(self, name, loop, way, **rest):
        super().__init__(name, loop, "eager", **rest)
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


class CalledBack(keras.Model):
    """On JAX, gives `look` each tensor that `Stats` watches."""

    def train_step(self, state, data):
        weights, others, slots, totals = state
        inner = [layer for layer in self.layers if not isinstance(layer, keras.layers.InputLayer)]
        exposed = keras.Model(self.input, [layer.output for layer in inner])

        def forward(weights):
            outputs, new_others = exposed.stateless_call(weights, others, data[0], training=True)
            return self.loss(data[1], outputs[-1]), (outputs, new_others)

        (loss, (outputs, new_others)), gradients = jax.value_and_grad(forward, has_aux=True)(weights)
        new, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        updates = [one - old for one, old in zip(new, weights, strict=True)]
        for number, value in enumerate([*outputs, *weights, *others, *gradients, *updates]):
            self.look(str(number), value)
        return {"loss": loss}, (new, new_others, slots, totals)


class DebugCallback(Contender):
    """For a real model NumPy takes four statistics of each value. For the dense layers it saves each."""

    kind = CalledBack

    def make(self):
        super().make()
        self.model.look = self.look

    def look(self, name, value):
        numbers = itertools.count()

        def receive(x):
            x = np.asarray(x)
            if self.name in MODELS:
                self.latest = x.min(), x.max(), x.mean(), x.std()
            else:
                np.save(self.folder / f"{name}-{next(numbers)}.npy", x)

        jax.debug.callback(receive, value)

    def finish(self):
        jax.effects_barrier()


class Debugger(Contender):
    slow = True

    @contextlib.contextmanager
    def around(self):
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
#: Replay copies the state once in 64 steps.
ROWS = {
    "cnn": (["fit"], ["graph", "xla"], 64, REAL),
    "transformer": (["fit"], ["graph", "xla"], 64, REAL),
    "resnet50": (["fit"], ["graph"], 16, ("replay",)),
    "small": (["hand", "fit"], ["graph", "xla"], 1000, ("floor", "values", "py_function", "eager")),
    "medium": (
        ["hand", "fit"],
        ["graph", "xla"],
        200,
        ("floor", "values", "stats", "every=100", "py_function"),
    ),
}
if ON_JAX:
    PEERS = {"callback": DebugCallback}
    ROWS = {
        name: (["fit"], ["jax"], steps, (*usual, *(["callback"] if name != "resnet50" else [])))
        for name, (_, _, steps, usual) in ROWS.items()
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


class Runner:
    """A contender's process, which is stopped except in its turns."""

    def __init__(self, kind, row, steps, rounds, contenders):
        self.steps, self.rounds = (max(steps // 30, 1), 1) if kind.slow else (steps, rounds)
        self.folder = tempfile.TemporaryDirectory()
        #: For each part of `Contender.run`, its wall time and its CPU time.
        self.times = []
        self.pipe, theirs = FORK.Pipe()

        def work():
            contender = kind(*row, folder=Path(self.folder.name), contenders=contenders)
            start = theirs.recv() and time.process_time()
            for _ in contender.run(self.steps, self.rounds):
                theirs.send(time.process_time() - start)
                start = theirs.recv() and time.process_time()

        self.process = FORK.Process(target=work)
        self.process.start()
        theirs.close()

    def begin(self):
        self.pipe.send(True)
        self.times.append([0.0, 0.0])

    def turn(self):
        """Returns whether its part has ended."""
        start = time.perf_counter()
        os.kill(self.process.pid, signal.SIGCONT)
        ended = self.pipe.poll(TURN_SECONDS)
        os.kill(self.process.pid, signal.SIGSTOP)
        self.times[-1][0] += time.perf_counter() - start
        if ended:
            self.times[-1][1] = self.pipe.recv()
        return ended

    def close(self):
        self.process.kill()
        self.process.join()
        self.folder.cleanup()


def compare(row, kinds, steps, rounds, cpu_time):
    kinds, field = {"none": Contender, "noise": Contender} | kinds, {}
    with contextlib.ExitStack() as stack:
        for name, kind in kinds.items():
            field[name] = stack.enter_context(
                contextlib.closing(Runner(kind, row, steps, rounds, len(kinds)))
            )
        for part in range(rounds + 4):
            running = [one for one in field.values() if part < one.rounds + 4]
            for one in running:
                one.begin()
            while running:
                running = [one for one in random.sample(running, len(running)) if not one.turn()]
    times = {name: np.array(one.times)[:, int(cpu_time)] for name, one in field.items()}
    each = {name: times[name][3:-1] / one.steps for name, one in field.items()}
    plain, first = (each["none"] + each["noise"]) / 2, (times["none"][1] + times["noise"][1]) / 2

    def ratio(name, base):
        low, middle, high = np.percentile(each[name] / base[: len(each[name])], [0, 50, 100])
        return f"{middle:.1f}" if kinds[name].slow else f"{middle:.2f} ({low:.2f}-{high:.2f})"

    print(f"{' '.join(row)}: {np.median(plain) * 1e3:.2f} ms a step, and {first:.1f} s for the first")
    for name in list(field)[1:]:
        others = [base for base in ("floor", "py_function", "callback") if name == "values" and base in field]
        over = "".join(f"  over {base} {ratio(name, each[base])}" for base in others)
        figure = ratio(name, each["none"] if name == "noise" else plain)
        print(f"  {name:12}{figure:18}first step {times[name][1] / first:.2f}{over}", flush=True)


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
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in a round")
    parser.add_argument(
        "--cpu-time", action="store_true", help="which is steadier on a machine that others use"
    )
    options = parser.parse_args()
    if unknown := set(options.models) - set(ROWS):
        parser.error(f"there is no model {min(unknown)!r}")
    for name in options.models or ROWS:
        loops, ways, steps, usual = ROWS[name]
        for way in options.ways or ways:
            known = OURS if way == "xla" else OURS | PEERS
            kinds = {kind: known[kind] for kind in options.only or usual if kind in known}
            if name in MODELS:  # these write out the outputs of dense layers
                kinds = {one: kind for one, kind in kinds.items() if kind not in (Floor, PyFunction, Eager)}
            elif "values" in kinds and not ON_JAX:
                with ProcessPoolExecutor(1, FORK) as process:
                    process.submit(verify, name, way).result()
            for loop in (loop for loop in loops if loop in (options.loops or loops)):
                compare((name, loop, way), kinds, options.steps or steps, options.rounds, options.cpu_time)


if __name__ == "__main__":
    main()
