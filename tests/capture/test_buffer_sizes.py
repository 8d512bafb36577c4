"""Under XLA the buffer has room for all that a step's shapes and arguments say it will write."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from private import replace
from stored import assert_close, column, values

import capture

WIDTH = 8192  # 32 KiB


def firsts(path, name="x"):
    return [float(value.flat[0]) for value in values(path, name)]


def loop(length):
    for turn in tf.range(length):
        capture.tap("x", tf.fill([WIDTH], tf.cast(turn, tf.float32)))


def while_loop(length):
    turn = tf.constant(0)
    while turn < length:
        capture.tap("x", tf.fill([WIDTH], tf.cast(turn, tf.float32)))
        turn += 1


@pytest.fixture(params=["by the host", "by a graph"])
def called(request):
    """Compiles a function, and has it called in each way in turn."""

    def decorate(function, **options):
        compiled = tf.function(function, jit_compile=True, **options)
        return (
            compiled
            if request.param == "by the host"
            else tf.function(lambda *args: compiled(*args), **options)
        )

    return decorate


def test_a_long_loop(path, called):
    step = called(lambda: loop(1000))
    with capture.session(path):
        for _ in range(2):
            capture.step()(step)()
    assert firsts(path) == list(range(1000)) * 2


@pytest.mark.parametrize("body", [loop, while_loop, lambda n: tf.function(loop)(tf.reduce_max([n, 0]))])
def test_a_loop_whose_length_is_an_argument(path, called, body):
    step, lengths = called(body), [10, 10, 1000, 10, 2000]
    with capture.session(path):
        for length in lengths:
            capture.step()(step)(tf.constant(length))
    assert firsts(path) == [turn for length in lengths for turn in range(length)]
    assert column(path, "x", "step") == np.repeat(range(5), lengths).tolist()


def loop_over_the_rest(x):
    loop(1000 - tf.size(x))


def loop_if(flag):
    if flag:
        loop(1000)


@pytest.mark.parametrize(
    ("body", "arguments", "sizes"),
    [
        (lambda n: capture.tap("x", tf.ones((n, WIDTH))), [2, 2000], [2, 2000]),
        (
            lambda s: capture.tap("x", tf.image.resize(tf.ones((2, 2, WIDTH)), s)),
            [[2, 2], [32, 32]],
            [4, 1024],
        ),
        (loop_if, [False, True], [1] * 1000),
        (loop_over_the_rest, [[0.0] * 990, [0.0] * 10], [1] * 1000),
    ],
    ids=["a shape", "a resize", "a branch", "a smaller input"],
)
def test_other_ways_in_which_an_argument_tells_the_size(path, called, body, arguments, sizes):
    unknown = {"input_signature": [tf.TensorSpec([None])]} if np.size(arguments[0]) > 2 else {}
    step = called(body, **unknown)
    with capture.session(path):
        for argument in arguments:
            capture.step()(step)(tf.constant(argument))
    assert [value.size // WIDTH for value in values(path, "x")] == sizes


def test_a_size_that_grows_faster_than_any_axis(path, called):
    def pairs(x):
        flat = tf.reshape(x, [-1])
        capture.tap("x", tf.reshape(flat[:, None] * flat, [-1, 4]))

    step, sizes = called(pairs, input_signature=[tf.TensorSpec([None, 64])]), [1, 48, 2, 64]
    with capture.session(path):
        for size in sizes:
            capture.step()(step)(tf.fill([size, 64], float(size)))
    assert [(v.size, v[-1, -1]) for v in values(path, "x")] == [((64 * n) ** 2, n * n) for n in sizes]


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_a_fit_whose_images_double_in_size(path, keras, steps_per_execution):
    sides = [32, 32, 64, 128, 256, 256, 32]

    def batches():
        for side in sides:
            yield np.full((4, side, side, 1), side, "f4"), np.zeros((4, 1), "f4")

    def fit():
        layers = keras.layers
        model = keras.Sequential(
            [
                keras.Input((None, None, 1)),
                layers.Conv2D(32, 1, kernel_initializer="ones", name="conv"),
                layers.GlobalAveragePooling2D(),
                layers.Dense(1, kernel_initializer="ones"),
            ]
        )
        optimizer = keras.optimizers.SGD(1e-12)
        model.compile(optimizer, "mse", jit_compile=True, steps_per_execution=steps_per_execution)
        capture.watch(model, "conv")
        model.fit(data, shuffle=False, verbose=0)
        return int(optimizer.iterations.numpy())

    specs = tf.TensorSpec([4, None, None, 1]), tf.TensorSpec([4, 1])
    data = tf.data.Dataset.from_generator(batches, output_signature=specs)
    data = data.apply(tf.data.experimental.assert_cardinality(len(sides)))
    with capture.session(path):
        assert fit() == len(sides)
    stored = values(path, "conv/output")
    assert [value.shape for value in stored] == [(4, side, side, 32) for side in sides]
    np.testing.assert_allclose([value[-1, -1, -1, -1] for value in stored], sides, rtol=1e-3)


def test_the_ops_that_a_gpu_gets_around_compiled_code_size_the_buffer_and_set_its_gates(
    path, keras, monkeypatch
):
    """The stand-in GPUs run no XLA, so here the CPU is taken for one."""
    replace(monkeypatch, is_gpu=lambda device: True)
    ids = [np.arange(length, dtype="int32")[None] for length in (2, 3, 4, 1000, 5, 6, 7)]
    data = tf.data.Dataset.from_generator(lambda: ids, output_signature=tf.TensorSpec([1, None], tf.int32))
    layers = [keras.layers.Embedding(1000, WIDTH, name="e"), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    model.compile(jit_compile=True, steps_per_execution=4)
    with capture.session(path, every=3):
        capture.watch(model, "e")
        model.predict(data, steps=len(ids), verbose=0)
    table = model.get_weights()[0]
    assert_close(values(path, "e/output"), [table[one] for one in ids[::3]])


def test_a_graph_that_loops_over_a_compiled_step(path):
    step = tf.function(lambda x: capture.tap("x", tf.fill([1 << 18], x)), jit_compile=True)

    @tf.function
    def epoch(data):
        for x in data:
            step(x)

    with capture.session(path):
        for _ in range(2):
            epoch(tf.data.Dataset.range(400, output_type=tf.float32))
    assert capture.open(path).stats("x")["mean"].tolist() == list(range(400)) * 2


def test_sizing_changes_no_variable_and_draws_no_number(path, called):
    def train():
        total, generator = tf.Variable(0.0), tf.random.Generator.from_seed(1)

        def body(length):
            for _ in tf.range(length):
                total.assign_add(capture.tap("x", generator.uniform([])))

        step = called(body)
        for length in (3, 5):
            step(tf.constant(length))
        return float(total)

    with capture.session(path):
        recorded = train()
    assert recorded == train() == pytest.approx(sum(firsts(path)))


def test_a_loop_that_the_data_ends_is_cut_short_only_where_it_first_outgrows_the_buffer(path, called):
    step, lengths = called(lambda x: while_loop(tf.cast(tf.reduce_sum(x), tf.int32))), [5, 5, *[2000] * 4]
    with pytest.warns(capture.CaptureWarning, match="buffer was full"), capture.session(path):
        for length in lengths:
            capture.step()(step)(tf.fill([5, 1], length / 5))
    run = capture.open(path)
    counts = run.index("x").groupby("step").size().tolist()
    assert (counts[:2], counts[3:]) == (lengths[:2], lengths[3:])
    assert (run.dropped, run.complete) == ({"x": 2000 - counts[2]}, False)


ONE_THREAD = """
import sys, tensorflow as tf, capture
inner = tf.function(lambda x: capture.tap("x", x), jit_compile=True, input_signature=[tf.TensorSpec([None])])
with capture.session(sys.argv[1]):
    tf.function(lambda x: inner(x), input_signature=[tf.TensorSpec([None])])(tf.ones(5_000_000))
"""


@pytest.mark.slow
def test_sizing_needs_no_second_thread_of_tensorflows(path):
    environment = os.environ | {"TF_NUM_INTEROP_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}
    subprocess.run([sys.executable, "-c", ONE_THREAD, path], env=environment, check=True, timeout=300)
    assert values(path, "x")[0].sum() == 5_000_000
