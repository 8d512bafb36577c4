import gc
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf
from private import parse_options, replace
from stored import column, records, values

import capture


def count_to(step, stop, start=0, **step_options):
    for number in range(start, stop):
        with capture.step(**step_options):
            step(tf.constant(number))


def tapping(compiled, **options):
    return compiled(lambda x: capture.tap("x", x, **options))


@pytest.mark.parametrize(
    ("options", "tap_options", "expected"),
    [
        ({"every": np.int64(5)}, {}, [0, 5, 10]),
        ({"every": 5}, {"every": 4}, [0, 4, 8]),
        ({"steps": range(3, 9), "every": 2}, {}, [4, 6, 8]),
        ({"steps": np.array([7, 2])}, {"every": 1}, [2, 7]),
        ({"steps": 3}, {}, [3]),
        ({"every": capture.log_spaced(3)}, {}, [0, 1, 2, 5, 10]),
    ],
)
@pytest.mark.parametrize("marked", [True, False])
def test_sampling(path, compiled, options, tap_options, expected, marked):
    step = tapping(compiled, **tap_options)
    with capture.session(path, **options):
        count_to(step, 12) if marked else [step(tf.constant(number)) for number in range(12)]
    assert column(path, "x", "step") == values(path, "x") == expected


def test_step_numbers_modes_and_start_step(path, compiled):
    step = tapping(compiled)
    with capture.session(path, start_step=10, modes=("train", "eval")):
        count_to(step, 2)
        count_to(step, 3, 2, mode="eval")
        count_to(step, 4, 3, mode="predict")
        count_to(step, 5, 4, number=tf.Variable(70))
        count_to(step, 6, 5)
    assert [(r.mode, r.step, r.train_step, r.value) for r in records(path, "x")] == [
        *(
            ("train", 10, 10, 0),
            ("train", 11, 11, 1),
            ("eval", 0, 11, 2),
            ("train", 70, 70, 4),
            ("train", 71, 71, 5),
        )
    ]


def test_a_step_number_that_float64_cannot_hold(path, compiled):
    with capture.session(path, start_step=2**60 + 1):
        count_to(tapping(compiled), 1)
    assert [(r.step, r.train_step) for r in records(path, "x")] == [(2**60 + 1, 2**60 + 1)]


def test_a_step_as_a_decorator_and_a_step_that_raises_both_count(path, compiled):
    step = capture.step(mode="eval")(tapping(compiled))
    with capture.session(path):
        step(tf.constant(1))
        with pytest.raises(ZeroDivisionError), capture.step(mode="eval"):
            raise ZeroDivisionError
        step(x=tf.constant(2))
    assert [(r.mode, r.step, r.value) for r in records(path, "x")] == [("eval", 0, 1), ("eval", 2, 2)]


@pytest.mark.parametrize("jit", [False, True])
def test_sampling_changes_with_no_retrace(path, jit):
    step = tf.function(lambda x: capture.tap("x", x, when=x >= 0), jit_compile=jit)
    with capture.session(path, every=100, flush_every=1000) as session:
        count_to(step, 6)
        session.sample(every=2)
        count_to(step, 10, 6)
        session.sample(every=None, steps=[11])
        count_to(step, 14, 10)
        with pytest.raises(TypeError, match="`keep` can't change"):
            session.sample(keep="stats")
    assert values(path, "x") == [0, 6, 8, 11]
    assert step.experimental_get_tracing_count() == 1


def test_include_and_exclude(path, compiled):
    step = compiled(lambda x: [capture.tap(name, x) for name in ("a/1", "a/2", "b[0]", "c")])
    with capture.session(path, include=["a/*", "b[0]"], exclude=re.compile("2$")):
        step(tf.constant(1))
    assert capture.open(path).taps == ["a/1", "b[0]"]


@pytest.mark.parametrize("jit", [False, True])
def test_a_trace_records_in_the_next_session_and_is_inert_between(tmp_path, jit):
    step = tf.function(lambda x: capture.tap("x", tf.fill([500], x))[0], jit_compile=jit)
    with capture.session(tmp_path / "a"):
        count_to(step, 2)
    assert step(tf.constant(9)) == 9
    with capture.session(tmp_path / "b", every=2, buffer="8KiB", keep="stats"):
        count_to(step, 5)
    assert [value[0] for value in values(tmp_path / "a", "x")] == [0, 1]
    assert list(capture.open(tmp_path / "b").stats("x")["mean"]) == [0, 2, 4]
    assert values(tmp_path / "b", "x") == [None] * 3
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(
    ("options", "body", "message"),
    [
        ({}, lambda x: capture.tap("x", x, when=x < 0), "'x' gave no record.*`when` was never true"),
        ({}, lambda x: capture.tap("x", x, when=False), "'x' gave no record.*`when` was never true"),
        ({"modes": "eval"}, lambda x: capture.tap("x", x), "'x' gave no record.*`modes`"),
        ({"include": ["x", "y*"]}, lambda x: capture.tap("x", x), r"include='y\*' matched no tap.*'x'"),
    ],
)
def test_what_never_fired_is_named_at_the_close(path, compiled, options, body, message):
    with pytest.warns(capture.CaptureWarning, match=message), capture.session(path, **options):
        count_to(compiled(body), 2)


class TestAFullBuffer:
    @staticmethod
    def step(x):
        capture.tap("small", x)
        for i in tf.range(40):
            capture.tap("loop", tf.fill([100], x * 40 + i))

    def test_is_no_limit_outside_xla(self, path):
        big = np.arange(5000)
        step = tf.function(lambda x: (self.step(x), capture.tap("big", big + tf.cast(x, tf.int64))))
        with capture.session(path, buffer="4KiB"):
            count_to(step, 3)
        assert [value[-1] for value in values(path, "loop")] == list(range(120))
        assert column(path, "loop", "call") == list(range(40)) * 3
        np.testing.assert_array_equal(values(path, "big"), [big, big + 1, big + 2])

    def test_counts_its_losses_under_xla(self, path):
        step = tf.function(lambda x: (capture.tap("big", tf.fill([5000], x)), self.step(x)), jit_compile=True)
        with (
            pytest.warns(capture.CaptureWarning, match="buffer was full") as warned,
            capture.session(path, buffer="4KiB"),
        ):
            count_to(step, 3)
        assert len(warned) == 1
        kept = records(path, "loop")
        assert all((r.value == r.step * 40 + r.call).all() for r in kept)
        assert capture.open(path).dropped == {"big": 3, "loop": 120 - len(kept)}
        assert 0 < len(kept) < 120
        assert values(path, "small") == [0, 1, 2]

    def test_raises_if_asked(self, path):
        with (
            pytest.raises(capture.RecordsLostError, match="'loop'"),
            capture.session(path, buffer=4096, on_error="raise"),
        ):
            count_to(tf.function(self.step, jit_compile=True), 3)
        assert values(path, "small") in ([0], [0, 1], [0, 1, 2])  # a step later or two, once the drain knows

    def test_never_happens_to_auto_with_a_large_step(self, path):
        @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None, None])])
        def step(x):
            for i in range(3):
                capture.tap("x", x + i)

        with capture.session(path):
            step(tf.ones([2, 2]))
            step(tf.ones([2500, 1000]))
        assert [(v.shape, v[-1, -1]) for v in values(path, "x")][3:] == [((2500, 1000), n) for n in (1, 2, 3)]


def test_an_idle_job_stores_its_last_step(path, compiled):
    with capture.session(path, flush_every=0.2):
        count_to(tapping(compiled), 2)
        run, deadline = capture.open(path), time.monotonic() + 60
        while len(run.index()) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
            run.refresh()
        assert values(path, "x") == [0, 1]
        assert not run.complete
    assert capture.open(path).complete


def test_flush_and_an_exception_both_store_everything(path, compiled):
    def train():
        with capture.session(path, flush_every=1000) as session:
            count_to(step := tapping(compiled), 2)
            session.flush()
            assert values(path, "x") == [0, 1]
            count_to(step, 4, 2)
            raise KeyError("the user's")

    with pytest.raises(KeyError):
        train()
    assert values(path, "x") == [0, 1, 2, 3]
    assert not capture.open(path).complete


def test_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    made = []
    for given in (None, None, "~/mes données/é 1", Path("a b") / "c"):
        with capture.session(given) as session:
            capture.tap("x", tf.constant(len(made)))
        made.append(Path(session.path))
    assert [values(one, "x") for one in made] == [[0], [1], [2], [3]]
    assert [one.parent for one in made] == [
        tmp_path / p for p in ("captures", "captures", "home/mes données", "a b")
    ]


def test_if_exists(path):
    def record(number, **options):
        with capture.session(path, **options), capture.step(number):
            capture.tap("x", tf.constant(number))

    record(0)
    with pytest.raises(FileExistsError, match="if_exists"):
        record(1)
    record(2, if_exists="resume")
    assert [(r.value, r.attempt) for r in records(path, "x")] == [(0, 0), (2, 1)]
    record(3, if_exists="overwrite")
    assert values(path, "x") == [3]


@pytest.mark.parametrize(
    ("text", "size"),
    [("64 MB", 64e6), ("64mib", 2**26), ("1.5 GiB", 1.5 * 2**30), ("4k", 4e3), (np.int32(2048), 2048)],
)
def test_sizes(text, size):
    assert parse_options({"buffer": text}).buffer == size


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"evry": 2}, TypeError, "no option `evry`. Did you mean `every`"),
        ({"every": 0}, ValueError, "`every` is 0"),
        ({"every": 2.5}, TypeError, "whole number"),
        ({"every": True}, TypeError, "whole number"),
        ({"steps": "1,2"}, TypeError, "range or a collection"),
        ({"steps": [-1]}, ValueError, "`steps` is -1"),
        ({"modes": "training"}, ValueError, "'train', 'eval'"),
        ({"include": 3}, TypeError, "a glob"),
        ({"buffer": "lots"}, ValueError, "256MiB"),
        ({"buffer": "1TB"}, ValueError, "4GiB"),
        ({"flush_every": 0}, ValueError, "above 0"),
        ({"on_error": "ignore"}, ValueError, "'warn', 'raise'"),
        ({"worker": 2, "workers": 2}, ValueError, "worker < workers"),
    ],
)
def test_bad_options_make_nothing(path, options, error, message):
    with pytest.raises(error, match=message):
        capture.session(path, **options)
    assert not path.exists()


def test_misplaced_sessions_and_steps(tmp_path, path):
    with capture.session(path) as session:
        with pytest.raises(RuntimeError, match="don't nest"), capture.session(tmp_path / "inner"):
            pass
        with capture.step(), pytest.raises(RuntimeError, match="steps don't nest"), capture.step():
            pass
        with pytest.raises(RuntimeError, match="around the call"):
            tf.function(lambda: capture.step().__enter__())()
        with pytest.raises(TypeError, match=r"needs brackets: @capture.step\(\)"):
            capture.step(lambda: None)
        capture.tap("x", tf.constant(1))
    with pytest.raises(RuntimeError, match="only once"), session:
        pass
    assert values(path, "x") == [1]
    assert not (tmp_path / "inner").exists()


def test_a_step_inside_a_function_is_refused_with_no_session_too():
    with pytest.raises(RuntimeError, match="around the call"):
        tf.function(capture.step()(lambda: None))()


def test_too_many_names_are_refused(path, monkeypatch):
    replace(monkeypatch, MOST_TAPS=3)
    with capture.session(path), pytest.raises(ValueError, match="'x3' is one more"):
        [capture.tap(f"x{n}", tf.constant(n)) for n in range(5)]
    assert capture.open(path).taps == ["x0", "x1", "x2"]


def test_capture_disable_turns_everything_off(path, monkeypatch, keras):
    monkeypatch.setenv("CAPTURE_DISABLE", "1")
    with capture.session(path) as session, capture.step():
        inputs = keras.Input((1,))
        assert capture.tap("x", inputs) is inputs
        capture.watch(keras.Model(inputs, inputs * 2), "no such layer")
        session.flush()
    assert session.dropped == {}
    assert not path.exists()


def test_all_hooks_are_undone(path, keras):
    def state():
        prefixes = ("tensorflow.python", "keras.src", "tf_keras.src")
        modules = [m for name, m in list(sys.modules.items()) if name.startswith(prefixes)]
        classes = [
            c for m in modules for c in vars(m).values() if type(c) is not tuple and issubclass(type(c), type)
        ]
        functions = {
            (id(o), k): v for o in modules + classes for k, v in vars(o).items() if type(v) is type(state)
        }
        return (
            functions,
            list(sys.meta_path),
            signal.getsignal(signal.SIGTERM),
            signal.getsignal(signal.SIGINT),
        )

    with capture.session(path.with_name("imports")):
        pass
    before = state()
    with capture.session(path):
        assert state() != before
    assert state() == before


def in_use():
    """Threads, open files, Python objects and bytes."""
    gc.collect()
    process = psutil.Process()
    return np.array(
        [threading.active_count(), process.num_fds(), len(gc.get_objects()), process.memory_info().rss]
    )


def test_a_hundred_sessions_leave_nothing_behind(tmp_path):
    step = tf.function(lambda x: capture.tap("x", tf.fill([10_000], x)))

    def resources(start, stop):
        for number in range(start, stop):
            with capture.session(tmp_path / str(number)):
                count_to(step, 20)
        return in_use()

    early, late = resources(0, 10), resources(10, 100)
    assert (late - early <= [0, 0, 2000, 100e6]).all()  # ninety buffers would take 1,500 MB
    assert len(values(tmp_path / "99", "x")) == 20


SCRIPT = """
import sys, tensorflow as tf, capture
with capture.session(sys.argv[1], flush_every=1000):
    tf.config.set_logical_device_configuration(  # fails if the session has run an op
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    step = tf.function(lambda x: capture.tap("x", tf.fill([1000], x)))
    for number in range(10**9):
        with capture.step():
            step(tf.constant(number))
        print(number, flush=True)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_flushes_first(tmp_path, path, number):
    (tmp_path / "analysis.py").write_text(
        "raise SystemExit('a file of the user, which recording must not run')"
    )
    (tmp_path / "train.py").write_text("import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "train.py", path], stdout=subprocess.PIPE, text=True
    ) as job:
        for _ in range(300):
            last = job.stdout.readline()
        job.send_signal(number)
        finished = int([last, *job.stdout.read().split()][-1])
    assert job.returncode == -number
    stored = [value[0] for value in values(path, "x")]
    assert stored in (list(range(finished + 1)), list(range(finished + 2)))


def test_a_users_own_analysis_and_strategies_just_work(tmp_path):
    for name in ("analysis", "strategies"):
        (tmp_path / f"{name}.py").write_text("owner = 'the user'")
    script = """
import analysis, strategies, capture, tensorflow as tf
with capture.session("run", checks=True):
    capture.tap("x", tf.constant(7))
print(analysis.owner, strategies.owner, capture.open("run")["x"].item())
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "the user the user 7\n", result.stderr


@pytest.mark.slow
def test_ten_times_the_steps_take_no_more_memory(path):
    w = tf.Variable(1.0)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = capture.tap("x", tf.fill([2000], w) * tf.cast(x, tf.float32), grad=True)
        tape.gradient(y, w)

    def resources(steps):
        count_to(step, steps)
        session.flush()
        return in_use()

    with capture.session(path) as session:
        early, late = resources(2000), resources(20_000)
    assert (late - early <= [0, 0, 2000, 100e6]).all()  # the later steps wrote 320 MB


@pytest.mark.parametrize("on_error", ["warn", "raise"])
def test_a_store_that_vanishes_obeys_on_error(tmp_path, path, on_error):
    step, expected = (
        tapping(tf.function),
        (capture.CaptureWarning, capture.RecordsLostError)[on_error == "raise"],
    )
    session = capture.session(path, on_error=on_error, stall_timeout=1)

    def train():
        with session:
            count_to(step, 5)
            session.flush()
            path.rename(tmp_path / "moved")
            path.write_text("no longer a folder")
            count_to(step, 8, 5)

    with (pytest.raises if on_error == "raise" else pytest.warns)(expected, match="'x' were lost"):
        train()
    assert (values(tmp_path / "moved", "x"), session.dropped) == ([0, 1, 2, 3, 4], {"x": 3})
