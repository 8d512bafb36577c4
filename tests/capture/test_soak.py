"""Random mixes of functions, threads, flushes, restarts and faults, held against a plain model of what is stored."""

import contextlib
import random
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from private import LocalTransport, Stage, Writer, blocks_of, replace

import capture


def tap(name, x):
    return capture.tap(name, tf.fill([3], x))


def turns(x):
    turn = tf.constant(0)
    while turn < x % 4:
        tap("loop", x + turn)
        turn += 1


def functions():
    """Each with its records for an argument, as pairs of a name and a value."""
    compiled = tf.function(lambda x: tap("xla", x), jit_compile=True)
    looping = tf.function(turns, jit_compile=True)
    return [
        (lambda x: tap("eager", x), lambda x: [("eager", x)]),
        (tf.function(lambda x: tap("graph", x)), lambda x: [("graph", x)]),
        (compiled, lambda x: [("xla", x)]),
        (
            tf.function(lambda x: (tap("graph", x), compiled(x + 1), tap("graph", x + 2))),
            lambda x: [("graph", x), ("xla", x + 1), ("graph", x + 2)],
        ),
        (
            tf.function(lambda x: (looping(x), compiled(x))),
            lambda x: [*(("loop", x + turn) for turn in range(x % 4)), ("xla", x)],
        ),
    ]


@contextlib.contextmanager
def faults(seed, rate):
    """Each stage, the decoding, the transport and the writer raise at this rate. Two of them also lose in silence."""
    rng = random.Random(seed)

    def failing(original):
        def call(*args):
            if rng.random() < rate:
                raise MemoryError
            return original(*args)

        return call

    def forgetful(original):
        return lambda *args: () if rng.random() < rate else original(*args)

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [
            *((kind, "process") for kind in Stage.__subclasses__()),
            (LocalTransport, "send"),
        ]:
            patch.setattr(owner, name, failing(getattr(owner, name)))
        replace(patch, blocks_of=forgetful(failing(blocks_of)))
        patch.setattr(Writer, "_add", forgetful(failing(Writer._add)))
        yield


def attempt(path, rng, choices, steps, next_step, offset):
    """Runs one start of the job. Returns its first step, and its records as (name, step, call, value)."""
    made, first = [], next_step
    options = {"flush_every": rng.choice([0.02, 0.2, 5])}
    if next_step and rng.random() < 0.5:
        first = options["start_step"] = rng.randrange(next_step)

    def step(number, choice, *, numbered):
        function, records = choice
        with capture.step(number if numbered else None):
            function(tf.constant(number + offset))
        calls = Counter()
        for name, value in records(number + offset):
            made.append((name, number, calls[name], value))
            calls[name] += 1

    with capture.session(path, if_exists="resume", **options) as session, ThreadPoolExecutor(3) as pool:
        for start in range(first, first + steps, 50):
            plan = [(number, rng.choice(choices)) for number in range(start, start + 50)]
            if rng.random() < 0.3:
                list(pool.map(lambda pair: step(*pair, numbered=True), plan[:-1]))
                step(*plan[-1], numbered=True)
            else:
                for pair in plan:
                    step(*pair, numbered=False)
            if rng.random() < 0.2:
                session.flush()
    return first, made


def stored(run):
    found = []
    for name in run.taps:
        rows = run.index(name)
        if len(rows):
            values = run[name].values
            assert (values == values[:, :1]).all()
            found += zip(rows["name"], rows["step"], rows["call"], values[:, 0].tolist(), strict=True)
    return sorted(found)


def soak(path, seed, attempts, steps, rate):
    rng, choices = random.Random(seed), functions()
    shown, lost, next_step = [], Counter(), 0
    for number in range(attempts):
        with faults(seed + number, rate), warnings.catch_warnings():
            warnings.simplefilter("ignore" if rate else "error", capture.CaptureWarning)
            first, made = attempt(path, rng, choices, steps, next_step, 7 * number)
        found = stored(capture.open(path, attempt=number))
        assert len(set(found)) == len(found)
        assert set(found) <= set(made)
        lost += Counter(name for name, *_ in set(made) - set(found))
        shown, next_step = sorted([*(record for record in shown if record[1] < first), *found]), first + steps
        run = capture.open(path)
        assert (run.dropped, run.complete, run.gaps) == (lost, not lost, [])
    assert stored(run) == shown
    assert bool(lost) == bool(rate)


@pytest.mark.parametrize(("seed", "rate"), [(0, 0), (1, 0.03), (2, 0.1)])
def test_every_record_is_stored_or_counted(path, seed, rate):
    soak(path, seed, attempts=4, steps=400, rate=rate)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0, 0.002])
def test_a_million_steps(path, rate):
    soak(path, 3, attempts=10, steps=50_000, rate=rate)


@pytest.mark.slow
def test_a_graph_that_calls_compiled_code_while_the_drain_looks_at_its_buffer(path):
    inner = tf.function(lambda x: capture.tap("inner", x + 1), jit_compile=True)
    step = tf.function(lambda x: inner(capture.tap("outer", x)))
    with capture.session(path, flush_every=0.002):
        for number in range(1500):
            capture.step()(step)(tf.constant(number))
    run = capture.open(path)
    np.testing.assert_array_equal([run["outer"], run["inner"]], [range(1500), range(1, 1501)])
