"""The examples, end to end, against values computed without `capture`."""

import importlib
import subprocess
import sys
from pathlib import Path

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
from stored import assert_close, column, values

import capture

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def run_script(name, folder, *arguments, **options):
    command = [sys.executable, EXAMPLES / name, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    return result.stdout if result.returncode == 0 else pytest.fail(result.stderr[-4000:])


@pytest.mark.parametrize("jit", [False, True])
def test_a_tensor_from_train_step(path, example, jit):
    module = example("train_step")
    run = module.main(path, jit)
    (x, y), kernel, bias, expected = module.data(), np.zeros((32, 1)), 0.0, []
    for start in [*range(0, 1000, 32)] * 3:
        batch = x[start : start + 32]
        expected.append(batch @ kernel + bias)
        error = 2 * (expected[-1] - y[start : start + 32]) / len(batch)
        kernel, bias = kernel - 0.01 * batch.T @ error, bias - 0.01 * error.sum()
    assert_close(values(path, "y_pred"), expected)
    assert list(zip(column(path, "y_pred", "step"), column(path, "y_pred", "epoch"), strict=True)) == [
        (n, n // 32) for n in range(96)
    ]
    assert run.rows("y_pred").shape == (3000, 1)


@pytest.mark.slow
def test_inside_a_custom_layer(path, example):
    seen = []
    run, model, tokens = example("attention").main(path, lambda record: seen.append(record.value))
    rows = run.rows("attention")
    assert (rows.sel(mode="train").shape, rows.sel(mode="eval").shape) == ((700, 200, 1), (500, 200, 1))
    np.testing.assert_allclose(rows.values.sum(1), 1, rtol=1e-5)
    np.testing.assert_array_equal(np.concatenate(seen), rows.values)
    assert not model.run_eagerly

    embed, lstm, attention, _ = model.layers
    scores = np.exp(attention.score(attention.project(lstm(embed(tokens[:200])))))
    np.testing.assert_allclose(
        values(path, "attention", mode="eval")[-1], scores / scores.sum(1, keepdims=True), rtol=1e-4
    )


@pytest.mark.slow
def test_the_debugger_stops_on_the_real_array(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)  # Ray sets it
    commands = "p ('got', type(record.value).__name__, record.value.shape, record.step)\n" + "c\n" * 20
    assert "('got', 'ndarray', (200, 200, 1), 0)" in run_script(
        "attention.py", tmp_path, "--debug", input=commands
    )


@pytest.mark.parametrize("jit", [False, True])
def test_only_sometimes(path, example, jit):
    module = example("sometimes")
    module.main(path, jit)
    for name, steps in {"python": [0, 1, 2, 3, 4, 5], "tensor": [1, 4, 5], "autograph": [1, 4, 5]}.items():
        assert list(zip(column(path, name, "mode"), column(path, name, "step"), strict=True)) == [
            ("train", n) for n in steps
        ]
        assert_close(values(path, name), [np.full((1, 4), module.X[n]) for n in steps])


@pytest.mark.parametrize("way", ["eager", "graph", "xla", "v1"])
def test_one_loop(tmp_path, path, example, way):
    module, expected = example("one_loop"), []
    run = module.record(way, path)
    for batch in module.BATCHES:
        state = 0
        for x in batch:
            gate = 1 / (1 + np.exp(-x - state))
            expected.append(state := gate * state * 0.9 + (1 - gate) * np.tanh(x))
    assert_close(values(path, "state"), expected)
    assert column(path, "state", "call") == [0, 1, 2, 3, 4] * 4
    assert capture.diff(module.record("eager", tmp_path / "eager"), run, rtol=1e-5, atol=1e-6).first is None
    first = capture.diff(run, module.record(way, tmp_path / "faulty", faulty_step=2)).first
    assert (first.name, first.step) == ("state", 2)


@pytest.mark.slow
def test_what_is_add_0(tmp_path):
    printed = run_script("what_is_add_0.py", tmp_path)
    assert 'Tensor("Add:0"' in printed
    assert printed.endswith("pow:0 = 25.0\ntotal = 5.0\n")


@pytest.mark.parametrize("built_inside", [False, True])
def test_a_skipped_keras_branch_is_reported(path, keras, built_inside):
    def build():
        inputs = keras.Input((1,))
        capture.tap("side", keras.layers.Dense(1)(inputs))
        return keras.Model(inputs, keras.layers.Dense(1)(inputs))

    model = None if built_inside else build()
    with (
        pytest.warns(capture.CaptureWarning, match="'side' never ran.*reaches no output"),
        capture.session(path),
    ):
        (model or build()).predict(np.ones((1, 1)), verbose=0)


def test_a_graph_that_no_session_ran_is_reported(path):
    with (
        pytest.warns(capture.CaptureWarning, match="'x' never ran.*No Session"),
        capture.session(path),
        tf.Graph().as_default(),
    ):
        capture.tap("x", tf.add(1, 2))


def test_grad_cam_on_resnet50(path, example):
    heat, model, image = example("grad_cam").main(path=path, size=64)
    split = keras3.Model(model.input, [model.get_layer("conv5_block3_out").output, model.output])
    with tf.GradientTape() as tape:
        activations, scores = split(image)
        top = tf.reduce_max(scores)
    expected = np.maximum(
        np.einsum("yxc,c->yx", activations[0], np.mean(tape.gradient(top, activations)[0], (0, 1))), 0
    )
    assert expected.max() > 0
    np.testing.assert_allclose(heat, expected, rtol=1e-3)


def test_a_planted_nan_is_traced_to_its_layer_and_example(path, example):
    module = example("find_nan")
    cause = module.main(path)
    assert (cause.op, cause.layer) == ("SqrtGrad", "norm")
    assert [16 * cause.step + row for row in cause.examples] == [module.BAD_EXAMPLE]
    assert "tf.sqrt(" in cause.message
    assert [(one.rule, one.step) for one in capture.check(path)] == [
        ("non-finite", cause.step)
    ]  # with no tap


@pytest.mark.slow
def test_wrong_labels_are_found(example):
    assert example("wrong_labels").main() > 0.8


def test_grad_cam_in_a_saved_model(example):
    heat, model, images = example("grad_cam_saved_model").main()
    first, second, pool, head = model.layers
    with tf.GradientTape() as tape:
        activations = second(first(images))
        top = tf.reduce_max(head(pool(activations)), axis=1)
    expected = np.einsum("nyxc,nc->nyx", activations, np.mean(tape.gradient(top, activations), (1, 2)))
    assert expected.max() > 0
    np.testing.assert_allclose(heat, np.maximum(expected, 0), atol=1e-7)


@pytest.mark.slow
def test_a_pretrained_language_model(example):
    pytest.importorskip("keras_hub", reason='it needs `pip install ".[hub]"`')
    accuracies, moved, traces = example("language_model").main()
    first, *_, last = accuracies.values()
    assert (len(accuracies), moved.shape, traces) == (7, (6, 12), 1)
    assert first < 0.8 < 0.9 < last
    assert moved.min() > 0


@pytest.mark.slow
def test_the_demo(tmp_path):
    run_script("demo.py", tmp_path)
    run = capture.open(tmp_path / "runs" / "demo")
    last = {"mode": "eval", "epoch": 11}
    assert (
        run.rows("batch/y_pred").sel(**last).values.argmax(1) == run.rows("batch/y").sel(**last).values
    ).mean() > 0.8
    assert set(run.index("attention")["replica"]) == {0, 1}
    assert (tmp_path / "runs" / "demo-attention.png").read_bytes().startswith(b"\x89PNG")
