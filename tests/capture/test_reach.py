"""Example ids, logs, runs in memory, and watches of code that was not written for them."""

import gc
import subprocess
import sys

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
from private import watch_fitted
from small_models import ONE, scale
from stored import column, values

import capture

X = np.arange(10, dtype="float32")[:, None]


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"jit_compile": True, "steps_per_execution": 2}, marks=pytest.mark.slow)]
)
def test_ids_follow_the_shuffle_and_change_nothing(keras, options):
    def train(**what):
        keras.utils.set_random_seed(0)
        model = scale(keras)
        model.compile(keras.optimizers.SGD(0.001), "mse", **options)
        with capture.session("memory://") as session:
            capture.watch(model, **what)
            model.fit(X, -X, batch_size=3, epochs=2, validation_split=0.2, verbose=0)
            model.evaluate(X[5:], X[5:], verbose=0)
            model.predict(X[2:], verbose=0)
        return session.run, model.get_weights()

    (run, weights), (plain, expected) = train(what=("batch", "id")), train(what="batch")
    np.testing.assert_equal(weights, expected)
    found = run.examples(["batch/x", "batch/loss"], mode="train")
    assert found["id"].values.tolist() == plain.rows("batch/x", mode="train").values.ravel().tolist()
    assert found["id"].values.tolist()[:8] != [*range(8)]
    assert found.sel(id=3)["batch/x"].values.tolist() == [[3], [3]]
    assert run.rows("batch/id", mode="eval").values.tolist() == [8, 9, 8, 9, *range(5)]
    assert run.rows("batch/id", mode="predict").values.tolist() == [*range(8)]


@pytest.mark.slow
def test_ids_on_two_replicas(path, keras, mirrored):
    with capture.session(path), mirrored.scope():
        model = scale(keras)
        model.compile("sgd", "mse")
        capture.watch(model, what=("batch", "id"))
        model.fit(X / 16, X, batch_size=4, verbose=0)
    found = capture.open(path).examples("batch/x")
    assert found["id"].values.tolist() == (16 * found["batch/x"].values.ravel()).tolist()


def test_ids_of_a_dataset(tmp_path, path):
    model, data = scale(keras3), tf.data.Dataset.from_tensor_slices((X, X)).batch(4)
    model.compile("sgd", "mse")
    with capture.session(path):
        capture.watch(model, ids=lambda x, y: tf.strings.as_string(tf.cast(y[:, 0], tf.int32)))
        model.evaluate(data, verbose=0)
    assert capture.open(path).examples("d/output")["id"].values.tolist() == [b"%d" % n for n in range(10)]
    with pytest.warns(capture.CaptureWarning, match="ids= for a dataset"), capture.session(tmp_path / "b"):
        capture.watch(model, what="id")
        model.evaluate(data, verbose=0)


def test_a_custom_step_has_its_logs(path, keras):
    class Custom(keras.Model):
        def train_step(self, x):
            return {"d_loss": tf.reduce_sum(x), "size": 2}

    model = Custom()
    model.compile()
    with capture.session(path):
        capture.watch(model, what="logs")
        model.fit(X, batch_size=5, shuffle=False, verbose=0)
    assert (values(path, "logs/d_loss"), values(path, "logs/size")) == ([10, 35], [2, 2])


def test_a_run_in_memory_touches_no_disk_and_goes_with_its_session(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with capture.session("memory://") as session:
        capture.tap("x", tf.range(1e6))
        assert session.run["x"].values.max() == 999999
    run, path = session.run, session.path
    del session
    assert (run.complete, capture.open(path).taps, list(tmp_path.iterdir())) == (True, ["x"], [])
    del run
    gc.collect()
    with pytest.raises(FileNotFoundError):
        capture.open(path)
    with capture.session("memory://named"):
        pass
    assert capture.open("memory://named").complete
    with pytest.raises(ValueError, match="one process"), capture.session("memory://", via="ray"):
        pass


def test_a_watch_reaches_a_function_that_was_traced_before_it_or_warns(tmp_path, path, keras):
    model = scale(keras, 2.0)
    generate = tf.function(
        lambda x: tf.while_loop(lambda x: x[0, 0] < 5, lambda x: [model(x)], [x]), jit_compile=True
    )
    concrete = tf.function(lambda x: model(x)).get_concrete_function(ONE)
    generate(ONE)
    with capture.session(path):
        capture.watch(model)
        generate(ONE)
        with pytest.warns(capture.CaptureWarning, match="traced before the watch"):
            concrete(tf.constant(ONE))
    assert np.ravel(values(path, "d/output")).tolist() == [2, 4, 8]


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda gradient: tf.minimum(gradient, 1.0)


@pytest.mark.parametrize("jit", [False, True])
def test_ops_of_nested_functions_and_the_lines_of_gradients(path, jit):
    @tf.function(jit_compile=jit)
    def inner(x):
        return tf.square(clipped(x))

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = 4 * tf.sqrt(inner(x))
        return tape.gradient(y, x)

    table = capture.tensors(step, tf.constant(3.0))
    assert "inner/Square:0" in table["name"].tolist()
    sources = table.set_index("op")["source"]
    assert sources["SqrtGrad"] == sources["Sqrt"]
    with capture.session(path):
        capture.watch_ops(step, "inner/Square:0")
        capture.watch_ops(step, "Sqrt:0", grad=True)
        assert step(tf.constant(3.0)) == 1
    assert [values(path, name) for name in ("inner/Square:0", "Sqrt:0", "Sqrt:0/grad")] == [[9], [3], [4]]


def test_ops_and_gradients_inside_a_loaded_saved_model(tmp_path, path):
    module = tf.Module()
    module.w = tf.Variable(2.0)
    hidden = tf.function(lambda x: tf.nn.relu(module.w * x))

    def call(x):
        h = hidden(x)
        return tf.cond(tf.reduce_sum(h) > 0, lambda: h * h, lambda: h)

    module.__call__ = tf.function(call, input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(module, str(tmp_path / "saved"))
    loaded, x = tf.saved_model.load(str(tmp_path / "saved")), tf.constant([-1.0, 3.0])
    (name,) = capture.tensors(loaded, x).query("op == 'Relu'")["name"]

    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            y = loaded(x)
        return tape.gradient(y, loaded.w)

    with capture.session(path):
        capture.watch_ops(loaded, name)
        capture.watch_ops(gradient, "*Relu:0", prefix="taped/", grad=True)
        loaded(x)
        assert gradient(x) == 36
    found = [values(path, tap)[0].tolist() for tap in capture.open(path).taps]
    assert found == [[0, 6], [0, 6], [0, 12]]


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_ops_of_a_keras_models_own_step(path, keras, replicas, mirrored):
    def build():
        model = scale(keras, 2.0)
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    table = capture.tensors(build(), X, X).query("op == 'MatMul'")
    forward, backward = table["name"].iloc[0], table["name"].iloc[-1]
    assert backward.startswith("gradient_tape/")
    strategy = mirrored if replicas > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        model = build()
    model.fit(X, X, verbose=0)
    with capture.session(path):
        capture.watch_ops(model, "sequential*/" + forward.partition("/")[2])
        model.fit(X, X, batch_size=4, shuffle=False, verbose=0)
    (name,) = capture.open(path).taps
    assert capture.open(path).rows(name).values.tolist() == (2 * X).tolist()


LOOPS = """
import keras, numpy as np, tensorflow as tf
def make():
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="d")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model
def step(model, x):
    with tf.GradientTape() as tape:
        loss = keras.losses.MeanSquaredError()(0 * x, model(x))
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
w = tf.Variable(1.0)
with tf.GradientTape() as tape:
    y = w * w
tape.gradient(y, w)
print("after the first gradient", file=__import__("sys").stderr)
eager, compiled, on_batch, traced = make(), make(), make(), tf.function(step)
for run in (lambda x: step(eager, x), lambda x: traced(compiled, x), lambda x: on_batch.train_on_batch(x, 0 * x)):
    for x in (1.0, 2.0):
        run(tf.constant([[x]]))
"""


def test_capture_run_follows_hand_written_loops_and_warns_early(tmp_path):
    (tmp_path / "train.py").write_text(LOOPS)
    command = [sys.executable, "-m", "capture", "run", "-o", "run", "--what", "weight_grad,batch", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stderr.index("nothing has been recorded") < done.stderr.index("after the first gradient")
    for number, prefix in enumerate(("", "model_1/", "model_2/")):
        for name, expected in (("d/kernel/grad", [2, 8]), ("batch/loss", [1, 4])):
            assert np.ravel(values(tmp_path / "run", prefix + name, mode="train")).tolist() == expected
            assert column(tmp_path / "run", prefix + name, "step") == [2 * number, 2 * number + 1]


@pytest.mark.slow
def test_capture_run_warns_of_a_script_that_trains_nothing(tmp_path):
    (tmp_path / "idle.py").write_text(
        "import sys, time, tensorflow\ntime.sleep(2)\nprint('done', file=sys.stderr)"
    )
    code = "from capture._cli import main, script; script._PATIENCE = 0.1; main(['run', 'idle.py'])"
    said = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stderr
    assert said.index("Nothing has been recorded") < said.index("done")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Gemma", "GPT2"])
def test_attention_in_keras_hub(path, family):
    hub = pytest.importorskip("keras_hub")
    sizes = {"vocabulary_size": 9, "num_layers": 1, "hidden_dim": 8, "intermediate_dim": 8}
    heads = {"num_heads": 2} if family == "GPT2" else {"num_query_heads": 2, "num_key_value_heads": 1}
    model = getattr(hub.models, f"{family}Backbone")(
        **sizes, **heads, **{"head_dim": 4} if family == "Gemma" else {}
    )
    x = {"token_ids": np.int32([[1, 2, 3]]), "padding_mask": np.ones((1, 3), "int32")}
    ((name, scores),) = capture.peek(model, x, what="attention").items()
    np.testing.assert_allclose(scores.sum(-1), 1, rtol=1e-5)
    assert scores.shape[-2:] == (3, 3)
    assert not np.triu(scores, 1).any()
    plain = model.predict(x, verbose=0)
    with capture.session(path), capture.patch(model, {name: lambda scores: scores / 2}):
        capture.watch(model, what="attention")
        assert not np.allclose(model.predict(x, verbose=0), plain)
    np.testing.assert_allclose(values(path, name)[0], scores / 2, rtol=1e-5)


@pytest.mark.slow
def test_a_loaded_function_with_default_arguments(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x, training=False: tf.nn.relu(x), autograph=False)
    module.f(tf.ones(2))
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for target in (loaded.f, tf.function(lambda x: loaded.f(x), autograph=False)):
        assert "Relu" in capture.tensors(target, tf.ones(2))["op"].tolist()


@pytest.mark.parametrize("way", ["inside", "inside a persistent tape", "compiled optimizer"])
def test_each_pass_of_a_scripts_eager_loop_is_a_step(path, keras, way):
    model, optimizer = scale(keras), keras.optimizers.SGD(0.25)

    def apply(gradients):
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    compiled = tf.function(apply, autograph=False)
    with capture.session(path):
        watch_fitted(what=("weight", "weight_grad"))
        for _ in range(3):
            with tf.GradientTape(persistent="persistent" in way) as tape:
                gradients = tape.gradient(model(tf.ones((1, 1))) ** 2, model.trainable_weights)
            (compiled if way == "compiled optimizer" else apply)(gradients)
    for name, expected in (("d/kernel", [1, 0.5, 0.25]), ("d/kernel/grad", [2, 1, 0.5])):
        assert values(path, name, mode="train") == expected
        assert column(path, name, "step") == [0, 1, 2]


@pytest.mark.parametrize("compiled_part", ["gradients", "model"])
def test_a_scripts_eager_optimizer_belongs_to_the_step_of_its_gradients(path, compiled_part):
    model, optimizer = scale(keras3), keras3.optimizers.SGD()
    forward = tf.function(lambda x: model(x)) if compiled_part == "model" else model

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = forward(x) + forward(x)
        return tape.gradient(loss, model.trainable_weights)

    gradients = tf.function(gradients, autograph=False) if compiled_part == "gradients" else gradients
    with capture.session(path):
        watch_fitted(what="weight_grad")
        for _ in range(3):
            optimizer.apply(gradients(tf.ones((1, 1))), model.trainable_weights)
    assert capture.open(path).index(mode="train")["step"].tolist() == [0, 1, 2]


def gan_iteration(keras, way):
    """One iteration's updates, and the two networks, each of which multiplies by its kernel."""
    generator, critic = scale(keras, name="g"), scale(keras, name="c")
    optimizers = {generator.name: keras.optimizers.SGD(0.01), critic.name: keras.optimizers.SGD(0.01)}
    z = tf.ones((1, 1))

    def update(model, loss):
        with tf.GradientTape() as tape:
            value = loss()
        gradients = tape.gradient(value, model.trainable_weights)
        optimizers[model.name].apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    def penalty(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = critic(x)
        return tape.gradient(score, x) ** 2

    def fool():
        return -critic(generator(z))

    if way == "compiled":
        for model in (generator, critic):
            optimizers[model.name].build(model.trainable_weights)
        update = tf.function(update, autograph=False)

    def iteration():
        if way == "real and fake apart":
            fake = generator(z)
            update(critic, lambda: -critic(z))
            update(critic, lambda: critic(fake))
        elif way == "penalty":
            update(critic, lambda: penalty(generator(z)) + critic(z))
        else:
            update(critic, fool)
        update(generator, fool)

    return iteration, generator


@pytest.mark.parametrize("way", ["eager", "compiled", "penalty", "real and fake apart"])
def test_an_iteration_of_a_scripts_gan_is_one_step(path, keras, way):
    (iteration, generator), kernels = gan_iteration(keras, way), []
    with capture.session(path, every=2, modes="train"):
        watch_fitted(what=("weight", "weight_grad"))
        for _ in range(6):
            kernels.append(generator.get_weights()[0].item())
            iteration()
    run = capture.open(path)
    names = {name.removeprefix("model_1/"): name for name in run.taps}
    assert {name: sorted(set(column(path, full, "step"))) for name, full in names.items()} == {
        name: [0, 2, 4] for name in ("g/kernel", "g/kernel/grad", "c/kernel", "c/kernel/grad")
    }
    assert values(path, names["g/kernel"]) == kernels[::2]


@pytest.mark.parametrize("way", ["teacher", "attack", "no loop"])
def test_a_scripts_steps_are_its_updates_whatever_else_its_tapes_see(path, way):
    model, teacher, optimizer = scale(keras3), scale(keras3, 0.0, name="t"), keras3.optimizers.SGD(0.25)
    x = tf.ones((1, 1))

    def train():
        if way == "attack":
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = model(x)
            tape.gradient(y, x)
        with tf.GradientTape() as tape:
            loss = ((teacher(x) if way == "teacher" else 0) - model(x)) ** 2
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    with capture.session(path, include="*d/kernel"):
        watch_fitted(what="weight")
        for _ in range(1 if way == "no loop" else 3):
            train()
        if way == "no loop":
            train()
            train()
    (name,) = capture.open(path).taps
    assert (column(path, name, "step"), values(path, name)) == ([0, 1, 2], [1, 0.5, 0.25])


@pytest.mark.parametrize("compile_step", [False, True])
def test_a_script_that_evaluates_a_function_and_then_trains_through_it(path, keras, compile_step):
    model, optimizer = keras.Sequential([scale(keras)]), keras.optimizers.SGD(0.25)
    forward = tf.function(lambda x: model(x))

    def step(x):
        with tf.GradientTape() as tape:
            loss = forward(x) ** 2
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    with capture.session(path, on_error="raise"):
        watch_fitted(what=("output", "weight_grad"))
        forward(x := tf.ones((1, 1)))
        step = tf.function(step) if compile_step else step
        for _ in range(3):
            step(x)
    gradient, output = sorted(name for name in capture.open(path).taps if "d/" in name)
    assert (column(path, output, "step", mode="train"), values(path, output)) == ([0, 1, 2], [1, 0.5, 0.25])
    assert values(path, gradient) == [2, 1, 0.5]
