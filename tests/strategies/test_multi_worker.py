"""`MultiWorkerMirroredStrategy` in plain `TF_CONFIG` jobs of real processes, with no Ray."""

import pickle
import shutil
import signal
from pathlib import Path

import pytest
import tensorflow as tf
import tf_cluster
import worker_jobs
from synthetic import writing
from worker_checks import (
    BATCHES,
    assert_exercised,
    assert_flight,
    assert_resumed,
    assert_watched,
    by_step_and_replica,
)

import capture

pytestmark = pytest.mark.cluster

JOB = Path(tf_cluster.__file__).with_name("tf_config_job.py")
KERAS_3, TF_KERAS = ({"TF_USE_LEGACY_KERAS": legacy} for legacy in "01")


def run_job(job, folder, workers, **arguments):
    with tf_cluster.started([JOB, job, folder], workers, **arguments) as running:
        tf_cluster.succeed(running)
    return [pickle.loads((folder / f"result-{rank}.pickle").read_bytes()) for rank in range(workers)]


@pytest.fixture(scope="module")
def keras_3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras_3")
    return folder, run_job("keras_3", folder, 2, chief=True, environment=KERAS_3)


def test_a_chief_and_a_worker_record_every_example_once_and_train_as_one_process_does(keras_3):
    folder, results = keras_3
    assert_exercised(capture.open(folder / "run"), results, workers=2, keras="keras")


@pytest.mark.parametrize(
    ("place", "symptom"),
    [
        ("_maybe_symbolic_build", "PerReplica"),
        ("reduce_per_replica", "reduction dimension"),
        ("_make_function", "while/cond/Placeholder"),
    ],
)
def test_keras_3_still_needs_mending_outside_a_session(keras_3, place, symptom):
    _, results = keras_3
    assert symptom in results[0]["upstream"][place], (
        f"Keras no longer fails in {place} as it did. If it is mended, remove that replacement from "
        "capture/_tf/multi_worker.py once the oldest Keras that we support has the fix."
    )


def test_a_watched_model_under_xla_gives_each_replicas_own_values(keras_3):
    folder, results = keras_3
    assert_watched(capture.open(folder / "watched"), results)


def test_one_worker_may_trace_a_step_again_while_the_others_do_not(keras_3):
    folder, results = keras_3
    assert [result["alone"] for result in results] == [[3] * 4] * 2
    assert [record.value for record in capture.open(folder / "alone").records("own")] == [1, 1]


def test_one_workers_nan_makes_every_worker_write_its_last_steps(keras_3):
    folder, (chief, worker) = keras_3
    assert_flight(capture.open(folder / "flight"), [4, 5, 6], replicas=2)
    assert chief["warnings"] == []
    assert ["probe" in warning for warning in worker["warnings"]] == [True]


@pytest.mark.parametrize("name", ["last", "raised", "early"])
def test_a_step_in_which_one_worker_saw_a_nan_is_kept_by_all(keras_3, name):
    run = capture.open(keras_3[0] / name)
    assert (run.replayable, run.dropped) == ([3], {})
    assert float(capture.replay(run, worker_jobs.sum_of_logs(tf.distribute.get_strategy()))) == (5 + 4) + (
        -1 + 4
    )


def test_a_spike_that_one_worker_saw_is_explained_on_one_cpu(keras_3):
    run, step = keras_3[0] / "spike", worker_jobs.fit_a_line(tf.distribute.get_strategy())
    cause = capture.explain(run, step)
    assert (cause.step, cause.phase, cause.examples) == (65, "input", [3])
    losses = capture.what_if(run, step, skip=True)
    assert losses["loss"].tolist() == pytest.approx([111, *(1 + (0.5 * 0.9**n) ** 2 for n in range(6))])
    assert losses["what_if"].tolist()[1:] == [1] * 6


def test_a_step_that_lacks_a_workers_share_is_not_replayable(keras_3, path):
    shutil.copytree(keras_3[0] / "last", path)
    shutil.rmtree(path / "notices")  # as if that worker had never written it
    next((path / "replay").glob("*-w1.json")).unlink()
    assert capture.open(path).replayable == []
    with pytest.raises(capture.StoreError, match="worker 1 did not store its share"):
        capture.replay(path, None)


def test_fit_runs_with_recording_turned_off(keras_3):
    folder, results = keras_3
    assert [result["disabled"] for result in results] == [None, None]
    assert not (folder / "disabled").exists()


def test_several_workers_with_no_path_are_refused(keras_3):
    for result in keras_3[1]:
        assert isinstance(result["no_path"], ValueError)
        assert "same path on every worker" in str(result["no_path"])


@pytest.mark.slow
def test_four_workers_replace_an_old_run_under_tf_keras(tmp_path):
    with writing(tmp_path / "run") as old:
        old.tap("old", 1.0)
    results = run_job("tf_keras", tmp_path, 4, environment=TF_KERAS)
    run = capture.open(tmp_path / "run")
    assert_exercised(run, results, workers=4, keras="tf_keras")
    assert "old" not in run.taps
    assert_watched(capture.open(tmp_path / "watched"), results)
    assert_flight(capture.open(tmp_path / "flight"), [4, 5, 6], replicas=4)


@pytest.mark.slow
def test_two_workers_of_two_devices_record_under_global_replica_ids(tmp_path):
    results = run_job("two_devices", tmp_path, 2, environment=KERAS_3)
    assert_exercised(capture.open(tmp_path / "run"), results, workers=2, devices=2, keras="keras")


@pytest.mark.slow
def test_a_dead_worker_leaves_whole_data_and_the_job_resumes_from_its_backup(tmp_path):
    with tf_cluster.started([JOB, "restarted", tmp_path], 2, environment=KERAS_3) as (chief, worker):
        assert worker.process.wait(tf_cluster.PATIENCE) == -signal.SIGKILL, worker.output
        assert chief.process.wait(tf_cluster.PATIENCE) != 0
    crashed = capture.open(tmp_path / "run")
    assert not crashed.complete
    finished = {(step, replica) for step in range(BATCHES + 2) for replica in range(2)}
    assert by_step_and_replica(crashed, "fit/y_pred").keys() >= finished

    results = run_job("restarted", tmp_path, 2, environment=KERAS_3)
    first = assert_resumed(lambda **arguments: capture.open(tmp_path / "run", **arguments), results)
    assert first[: BATCHES + 2] == list(range(BATCHES + 2)), "the repeated steps' first records are kept"
