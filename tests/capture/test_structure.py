"""What a session hooks, how a stage is added, and what `help()` shows."""

import doctest
import gc
import inspect
import sys
import typing

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras  # noqa: F401
from small_models import scale
from stored import values

import capture
from capture._hooks import features
from capture._hooks.attributes import Hooks
from capture._runtime import stages

RECORDING = [
    "session",
    "tap",
    "step",
    "watch",
    "watch_ops",
    "tensors",
    "log_spaced",
    "replay",
    "explain",
    "peek",
    "patch",
    "layers",
]
STAGE = """
from dataclasses import replace
from capture._runtime.stages import Stage

class Negate(Stage):
    order = 25

    @staticmethod
    def is_needed(context):
        return context.options.job == "negate"

    def process(self, drained):
        drained.blocks = [b._replace(block=replace(b.block, values=-b.block.values)) for b in drained.blocks]
"""


def test_only_what_a_feature_needs_is_patched(path, monkeypatch):
    patched, original = [], Hooks.replace
    monkeypatch.setattr(features, "lasting", {features.Feature.ALWAYS})  # as in a new process
    monkeypatch.setattr(Hooks, "replace", lambda *call: patched.append(call[2]) or original(*call))
    on_each_keras = ["make_train_function", "make_test_function", "make_predict_function", "fit", "__call__"]
    savers = ["save_model", "save_weights_only", "save_weights_to_hdf5_group"]
    with capture.session(path):
        assert patched == [
            *("_call_flat", "__enter__", "__exit__", "make_function_context", "add", "lookup"),
            *("__enter__", "_push_tape", "save", "save"),
            *(*on_each_keras, "apply", "scale_loss", "scale_loss", *savers, "_maybe_symbolic_build"),
            *(*on_each_keras, *["apply_gradients"] * 2, *["get_scaled_loss"] * 2, *savers),
        ]
        patched.clear()
        capture.tap("x", tf.ones(1))
        assert not patched
        capture.watch(model := scale(keras))
        model(tf.ones((1, 1)))
        assert sorted(patched) == ["_maybe_build", "_maybe_build", "call", "execute_on", "put"]


def test_a_callback_list_gives_epochs_and_is_left_as_it_was(path, keras):
    model = scale(keras)
    model.compile("sgd", "mse")
    callbacks = keras.callbacks.CallbackList(add_history=True, model=model)
    before = list(callbacks.callbacks)
    with capture.session(path):
        capture.watch(model)
        model.fit(np.ones((1, 1)), np.ones(1), None, 2, 0, callbacks)
    assert (capture.open(path).index()["epoch"].tolist(), callbacks.callbacks) == ([0, 1], before)


def test_a_stage_is_one_new_file(path, tmp_path, monkeypatch):
    (tmp_path / "negate.py").write_text(STAGE)
    monkeypatch.setattr(stages, "__path__", [*stages.__path__, str(tmp_path)])
    try:
        with capture.session(path, job="negate"):
            capture.tap("x", tf.constant(2))
    finally:
        del sys.modules[f"{stages.__name__}.negate"], stages.negate
        gc.collect()
    assert values(path, "x") == [-2]


@pytest.mark.parametrize("name", [*RECORDING, "launch"])
def test_help_names_every_argument_and_the_result(name):
    function = getattr(capture, name)
    names, hints = (
        [],
        typing.get_type_hints(function, localns={"pd": sys.modules["pandas"], "Run": capture.Run}),
    )
    for parameter in inspect.signature(function).parameters.values():
        keywords = typing.get_args(hints[parameter.name]) if parameter.kind is parameter.VAR_KEYWORD else ()
        names += keywords[0].__optional_keys__ if keywords and name == "session" else [parameter.name]
        assert keywords or parameter.name not in ("options", "tap_options")
    assert [part for part in (*names, "Returns", "Example") if f"{part}:" not in function.__doc__] == []


@pytest.mark.parametrize("name", [*RECORDING, pytest.param("launch", marks=pytest.mark.slow)])
def test_the_example_in_the_docstring(name, tmp_path, monkeypatch, request):
    if name == "launch":
        request.getfixturevalue("ray_connected")
    monkeypatch.chdir(tmp_path)
    names = {"capture": capture, "tf": tf, "keras": keras, "np": np, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(getattr(capture, name).__doc__, names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried
    assert not failed
