import inspect

import pytest
import tensorflow as tf
from stored import column, values

import capture


def looped(x):
    with tf.name_scope("dense"):
        y = tf.matmul(x, x)
    tf.square(x, name="unused")
    for _ in tf.range(2):
        y = tf.add(y, 1.0, name="plus")
    return y


def test_the_listing_names_ops_lines_and_dead_ends():
    table = capture.tensors(tf.function(looped), tf.TensorSpec([None, 1])).set_index("name")
    row = table.loc["dense/MatMul:0"]
    assert (row["op"], row["shape"], row["dtype"], row["reaches_output"]) == (
        "MatMul",
        (None, 1),
        "float32",
        True,
    )
    assert row["source"] == f"{__file__}:{inspect.getsourcelines(looped)[1] + 2}"
    assert not table.loc["unused:0", "reaches_output"]
    assert table.loc["while/plus:0", "reaches_output"]


@pytest.mark.parametrize("jit", [False, True])
def test_a_function_that_was_traced_already_is_recorded_until_the_session_ends(tmp_path, jit):
    function = tf.function(looped, jit_compile=jit)
    function(tf.constant([[1.0]]))
    with capture.session(tmp_path / "a"):
        capture.watch_ops(function, ["*/MatMul:0", "*plus:0"])
        capture.watch_ops(function, "unused:0", prefix="dead/")
        with capture.step():
            assert function(tf.constant([[3.0]])) == 11
    with capture.session(tmp_path / "b"):
        function(tf.constant([[3.0]]))
    found = {name: values(tmp_path / "a", name) for name in capture.open(tmp_path / "a").taps}
    assert found == {"dense/MatMul:0": [9], "while/plus:0": [10, 11], "dead/unused:0": [9]}
    assert capture.open(tmp_path / "b").taps == []
    assert function.experimental_get_tracing_count() == 1


def test_a_v1_graph_records_only_what_the_session_runs_anyway(path):
    with tf.Graph().as_default() as graph:
        a, b = (tf.compat.v1.placeholder(tf.float32, [], name) for name in "ab")
        total, power = tf.add(a, 1.0), b**2
        double = total * 2
        table = capture.tensors(graph, double).set_index("name")
        assert list(table.loc[["Add:0", "pow:0"], "reaches_output"]) == [True, False]
        with capture.session(path), tf.compat.v1.Session() as session:
            capture.watch_ops(graph, ["Add:0", "pow:0"])
            for fetch, feed in [(double, {a: 1}), (power, {b: 3}), (double, {total: 50}), (total, {a: 2})]:
                with capture.step():
                    session.run(fetch, feed)
    assert (column(path, "Add:0", "step"), values(path, "Add:0")) == ([0, 3], [2, 3])
    assert values(path, "pow:0") == [9]


def test_a_pattern_that_matches_nothing_lists_the_nearest(path):
    function = tf.function(looped)
    with capture.session(path):
        capture.watch_ops(function, "dense/Matmul:0")
        with pytest.raises(ValueError, match="nearest names are 'dense/MatMul:0'"):
            function(tf.ones([1, 1]))
        with pytest.raises(TypeError, match="Wrap a plain function"):
            capture.watch_ops(looped, "*")


def test_a_watched_function_that_is_never_called_is_named(path):
    with pytest.warns(capture.CaptureWarning, match="was not called"), capture.session(path):
        capture.watch_ops(tf.function(looped), "*")


def test_a_gradient_has_no_loss_scale_in_it(path, keras):
    w = tf.Variable(3.0)
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD())
    method = "scale_loss" if keras.__name__ == "keras" else "get_scaled_loss"

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.multiply(w, 2.0, name="h") ** 2
            scaled = getattr(optimizer, method)(loss)
        return tape.gradient(scaled, w), tape.gradient(loss, w)

    with capture.session(path), capture.step():
        capture.watch_ops(step, "h:0", grad=True)
        assert list(map(float, step())) == [24 * 2**15, 24]
    assert values(path, "h:0/grad") == [12, 12]


@pytest.mark.parametrize("caller", ["the user", "an earlier trace"])
def test_a_loaded_signature_is_listed_and_watched_as_it_is(tmp_path, path, keras, caller):
    dense = keras.layers.Dense(1, "relu", kernel_initializer="ones")
    module, spec = tf.Module(), tf.TensorSpec([None, 2])
    module.serve = tf.function(lambda x, less: dense(x - less), input_signature=[spec, tf.TensorSpec([])])
    dense.build((None, 2))
    module.weights = dense.weights
    tf.saved_model.save(module, str(tmp_path / "saved"), module.serve)
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    signature, x = loaded.signatures["serving_default"], tf.constant([[1.0, 2.0], [-3.0, 1.0]])
    call = signature if caller == "the user" else tf.function(lambda **given: signature(**given))
    given = {"x": x + 1, "less": tf.constant(1.0)}
    call(**given)

    listed = capture.tensors(signature)
    (name,) = listed["name"][listed["op"] == "MatMul"]
    assert capture.tensors(signature, **given)["name"].equals(listed["name"])
    with capture.session(path):
        capture.watch_ops(signature, name)
        (inside,) = call(**given).values()
    (after,) = call(**given).values()
    assert [record.value.tolist() for record in capture.open(path).records(name)] == [[[3], [-2]]]
    assert inside.numpy().tolist() == after.numpy().tolist() == [[3], [0]]
