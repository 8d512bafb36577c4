"""Whole programs, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import private
import pytest
from framework import only_jax
from ports import free_ports
from stored import assert_close, records

import capture

EXAMPLES = Path(__file__).parents[2] / "examples"
#: Runs a script, or else `capture`, such that importing one of these fails as it does where that is not installed.
WITHOUT = """
import runpy, sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name in {} else find(name, *more)
del sys.argv[0]
(runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module)(sys.argv[0], run_name="__main__")
"""
LOOP = """
import os
import jax, numpy as np
os.environ["KERAS_BACKEND"] = "jax"
import keras

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu")])
model.add(keras.layers.Dense(1, "softmax", name="last"))
optimizer, x = keras.optimizers.SGD(), np.random.default_rng(0).normal(size=(32, 3))
optimizer.build(model.trainable_variables)

@jax.jit
def step(weights, slots, x):
    loss = lambda weights: ((model.stateless_call(weights, [], x)[0] - x[:, :1]) ** 2).mean()
    return optimizer.stateless_apply(slots, jax.grad(loss)(weights), weights)

state = [one.value for one in model.trainable_variables], [one.value for one in optimizer.variables]
for _ in range(40):
    state = step(*state, x)
"""


def run_without(modules, *command, folder):
    environment = private.environment()
    del environment["KERAS_BACKEND"]
    command = [sys.executable, "-c", WITHOUT.format(modules), *command]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@only_jax
def test_the_check_of_an_accelerator_needs_no_tensorflow_ray_or_keras(tmp_path):
    options = ["--width=8", "--steps=1", "--rounds=1"]
    script = EXAMPLES / "check_jax_accelerator.py"
    assert (
        "Exact on 4 x cpu"
        in run_without(["tensorflow", "ray", "keras"], script, *options, folder=tmp_path).stdout
    )


@only_jax
def test_capture_run_finds_the_steps_and_the_fault_of_a_loop_by_hand(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    said = run_without(
        ["tensorflow", "ray"], "capture", "run", "-o", "run", "loop.py", folder=tmp_path
    ).stderr
    assert "output-mismatch in 'last'" in said
    assert "loop.py:8" in said
    assert [one.step for one in records(tmp_path / "run", "health/loss", mode="train")] == list(range(40))


@only_jax
@pytest.mark.slow
def test_a_port_parts_from_its_original_at_the_layer_that_differs(tmp_path):
    said = run_without([], EXAMPLES / "port.py", folder=tmp_path).stdout
    assert "first differ in 'gelu/output' at step 0" in said


@only_jax
@pytest.mark.cluster
def test_two_processes_each_write_their_own_shards(tmp_path, path):
    import jax_job

    environment, port = private.environment() | {"JAX_NUM_CPU_DEVICES": "2"}, str(free_ports(1)[0])
    workers = [
        subprocess.Popen([sys.executable, jax_job.__file__, path, port, index], env=environment)
        for index in "01"
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    jax_job.train(tmp_path / "alone", jax_job.network(), np.split(jax_job.X, 4))
    run, alone = capture.open(path), capture.open(tmp_path / "alone")
    assert run.complete
    assert [(one.worker, len(one.value)) for one in records(path, "out/output", step=0)] == [(0, 4), (1, 4)]
    assert [one.worker for one in records(path, "out/kernel/grad")] == [0] * 4
    assert_close(run.rows("out/output").values, alone.rows("out/output").values)
    assert_close(run.stats("stats/out/output")["std"][:2], alone.stats("stats/out/output")["std"][:2])
    assert capture.diff(run, alone).first is None
    cause = capture.explain(run, jax_job.network())
    assert (cause.step, cause.layer, cause.examples) == (2, "root", [5])
