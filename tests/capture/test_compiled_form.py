"""What taps add to a program under XLA. A CPU can check it, once statistics are not left to the host."""

import re
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from stored import assert_close, column, values

import capture

pytestmark = pytest.mark.usefixtures("as_on_accelerator")
DTYPES = [tf.bool, tf.int8, tf.bfloat16, tf.float32, tf.int32, tf.uint64, tf.float64, tf.complex64]
KEEPS = [
    {},
    {"keep": "stats"},
    {"keep": "fingerprint"},
    pytest.param({"keep": "stats", "histogram": True}, marks=pytest.mark.slow),
]


def instructions(function, *args, stage="optimized_hlo"):
    text = function.experimental_get_compiler_ir(*args)(stage)
    return Counter(re.findall(r"^ +(?:ROOT )?%?\S+ = .*?[\]})] ([a-z-]+)\(", text, re.M))


def nodes(function, *args):
    graph = function.get_concrete_function(*args).graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def tap_every_dtype():
    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None, 100])])
    def step(x):
        capture.tap("t", {dtype.name: tf.cast(x, dtype) for dtype in DTYPES})
        capture.tap("sometimes", x, when=x[0, 0] > 0)

    return step


@pytest.mark.parametrize("options", KEEPS, ids=str)
def test_a_recorded_step_has_no_loop_or_branch_and_suits_a_tpu(path, options):
    step, x = tap_every_dtype(), tf.ones([50, 100])
    with capture.session(path, **options), capture.step():
        step(x)
        text = step.experimental_get_compiler_ir(x)("hlo")
        found = instructions(step, x)
        used = {node.op for node in nodes(step)}
    assert found["dynamic-update-slice"]
    assert not found["conditional"]
    assert " while(" not in text
    assert "XlaRemoveDynamicDimensionSize" not in used

    buffers = re.findall(r"= \w+\[([\d,]+)\]\S* dynamic-update-slice\(", text)
    assert {shape.split(",")[-1] for shape in buffers} == {"128"}
    bitcasts = re.findall(r"= [a-z]+(\d+)\[([\d,]*)\]\S* bitcast-convert\(\S*?[a-z]+(\d+)\[([\d,]*)\]", text)
    assert len(bitcasts) == text.count(" bitcast-convert(") > 0
    assert all((bits, shape) == (old_bits, old) and bits != "64" for bits, shape, old_bits, old in bitcasts)


def test_only_shapes_that_may_depend_on_the_data_are_padded(path):
    def in_loop(x, n):
        return tf.while_loop(lambda i: i < n, lambda i: [i + tf.size(capture.tap("t", x))], [0])

    programs = [
        (False, lambda x, n: tf.reshape(x, [tf.shape(x)[0] * 2, -1])[1:]),
        (False, lambda x, n: tf.gather(x, tf.cast(x, tf.int32) % n)),
        (False, lambda x, n: in_loop(x, n)[0]),
        (True, lambda x, n: tf.boolean_mask(x, x > 1) * 2),
        (True, lambda x, n: tf.unique(x[0]).y),
        (True, lambda x, n: x[: tf.reduce_sum(tf.cast(x[:, 0] > 1, tf.int32))]),
        (True, lambda x, n: tf.function(lambda kept: capture.tap("inner", kept))(x[x > 1])[0]),
        (True, lambda x, n: in_loop(x[x > 1], n)[0]),
    ]
    x, n = tf.constant([[2.0, 1], [0, 3], [2, 2]]), tf.constant(2)
    signature = [tf.TensorSpec([None, 2]), tf.TensorSpec([], tf.int32)]
    with capture.session(path):
        for number, (dynamic, program) in enumerate(programs):
            step = tf.function(
                lambda x, n, program=program: capture.tap("result", program(x, n)),
                jit_compile=True,
                input_signature=signature,
                autograph=False,
            )
            assert ("XlaRemoveDynamicDimensionSize" in {node.op for node in nodes(step)}) == dynamic, number
            with capture.step():
                step(x, n)
    assert_close(values(path, "result"), [tf.function(program)(x, n) for _, program in programs])
    assert_close(values(path, "inner"), [[2, 3, 2, 2]])


@pytest.mark.parametrize("keep", ["values", pytest.param("stats", marks=pytest.mark.slow)])
def test_a_step_that_records_nothing_is_the_untapped_program(path, keep):
    inputs = keras.Input((4, 8))
    model = keras.Model(inputs, keras.layers.Dense(8)(keras.layers.MultiHeadAttention(2, 4)(inputs, inputs)))
    optimizer, x = keras.optimizers.SGD(), tf.ones([2, 4, 8])
    optimizer.build(model.trainable_weights)

    def train(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    untapped, step = (
        instructions(tf.function(train, jit_compile=True), x),
        tf.function(train, jit_compile=True),
    )
    programs = []
    with capture.session(path, every=2, keep=keep, on_nonfinite="ignore"):
        capture.watch(model, what=("output", "output_grad", "weight_grad", "update", "attention"))
        for _ in range(3):
            with capture.step():
                step(x)
            programs.append(instructions(step, x))
    recorded, skipped, _ = programs
    for counts in (untapped, recorded, skipped):
        del counts["parameter"]
    assert skipped == untapped != recorded
    assert step.experimental_get_tracing_count() == 1
    assert column(path, f"{model.layers[1].name}/attention", "step") == [0, 2]


def test_random_numbers_are_the_same_with_two_programs_as_with_one(tmp_path):
    def draws(tap):
        tf.random.set_seed(1)
        generator, seeds = tf.random.Generator.from_seed(2), keras.random.SeedGenerator(3)
        step = tf.function(
            lambda: tap("x", tf.stack([generator.normal([]), keras.random.normal([], seed=seeds)])),
            jit_compile=True,
        )
        return [capture.step()(step)().numpy().tolist() for _ in range(5)]

    plain = draws(lambda name, x: x)
    with capture.session(tmp_path / "run", every=2):
        assert draws(capture.tap) == plain
    assert len(np.unique(plain)) == 10


def test_more_writes_than_the_log_holds_are_counted_and_then_fit(path):
    @tf.function(jit_compile=True)
    def step(x):
        for i in tf.range(x[0, 0]):
            capture.tap("i", i, when=i % 1000 == 0)

    with pytest.warns(capture.CaptureWarning, match="buffer was full"), capture.session(path):
        for length in (1, 40_000, 40_000):
            with capture.step():
                step(tf.constant([[length]]))
    assert values(path, "i") == [0, *range(0, 33_000, 1000), *range(0, 40_000, 1000)]
    assert capture.open(path).dropped == {"i": 7}


def test_a_gradient_whose_loss_scale_was_lost_is_not_stored(path):
    w, optimizer = tf.Variable(1.0), keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())

    @tf.function(jit_compile=True)
    def step():
        for _ in tf.range(3):  # fills the array of 32-bit elements
            capture.tap("filler", w * 2)
        with tf.GradientTape() as tape:
            half = capture.tap("half", tf.cast(w, tf.float16), grad=True)
            loss = optimizer.scale_loss(tf.cast(half, tf.float32))
        tape.gradient(loss, w)

    with pytest.warns(capture.CaptureWarning, match="buffer was full"), capture.session(path, buffer="1KiB"):
        capture.step()(step)()
    assert "half/grad" in capture.open(path).dropped
    assert "half/grad" not in capture.open(path).taps


@pytest.mark.parametrize("marked", [True, False])
def test_compiled_and_uncompiled_taps_in_one_long_call_keep_their_order(path, marked):
    """The queue fills many times over, behind records that are still on the device."""
    inner = tf.function(lambda i: capture.tap("x", 2 * i + 1), jit_compile=True)

    @tf.function
    def epoch():
        for i in tf.range(1500):
            capture.tap("x", 2 * i)
            inner(i)

    with capture.session(path, flush_every=1000):
        (capture.step()(epoch) if marked else epoch)()
    assert values(path, "x") == column(path, "x", "call" if marked else "step") == list(range(3000))
