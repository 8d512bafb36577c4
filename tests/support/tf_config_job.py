"""One worker of a plain `TF_CONFIG` job: `python tf_config_job.py JOB FOLDER`. It pickles its result."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import tensorflow as tf
import worker_jobs
from private import Notices, replace

import capture
from capture import _strategies as strategies
from capture._hooks.attributes import Hooks
from capture._keras import internals
from capture._tf import multi_worker


def failure(action):
    try:
        action()
    except Exception as error:
        return error
    return None


def upstream_failures(strategy):
    """What Keras 3 raises in each place that we fix, with no session open."""
    from keras.src.backend.tensorflow import trainer

    log = strategy.run(tf.constant, (1.0,))
    failures = {
        "_maybe_symbolic_build": str(failure(lambda: worker_jobs.fit(strategy))),
        "reduce_per_replica": str(failure(lambda: trainer.reduce_per_replica(log, strategy, "auto"))),
    }
    unfixed = internals.flavor("keras").trainer._make_function
    multi_worker.fix_build(Hooks())
    multi_worker.fix_steps(Hooks())
    internals.flavor("keras").trainer._make_function = unfixed
    return failures | {
        "_make_function": str(failure(lambda: worker_jobs.fit(strategy, steps_per_execution=2)))
    }


def late_alarm(*args, raise_alarm=Notices.raise_alarm):
    """The other workers have begun to close by the time it is raised."""
    time.sleep(1)
    raise_alarm(*args)


def watch_and_fly(strategy, folder):
    """Returns this worker's warnings."""
    with capture.session(folder / "watched"):
        worker_jobs.watch_under_xla(strategy)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", capture.CaptureWarning)
        with (
            mock.patch.object(Notices, "raise_alarm", late_alarm),
            capture.session(folder / "flight", flight=3),
        ):
            worker_jobs.meet_a_nan(strategy, at_step=6, steps=12)
    return [str(each.message) for each in caught if each.category is capture.CaptureWarning]


def late_request(*args, request_steps=Notices.request_steps):
    time.sleep(1)
    request_steps(*args)


def keep_a_step(strategy, path, steps, **options):
    """Only the last worker sees the NaN of step 3."""
    step, last = worker_jobs.sum_of_logs(strategy), strategy.num_replicas_in_sync - 1
    replace(None, WINDOW_STEPS=2)  # so the step's window is an old one when the request comes
    with (
        mock.patch.object(Notices, "request_steps", late_request),
        contextlib.suppress(capture.NonFiniteError),
        capture.session(path, replay=True, **options),
    ):
        for number in range(steps):
            x = strategy.experimental_distribute_values_from_function(
                lambda replica, n=number: tf.constant(
                    -1.0 if (n, replica.replica_id_in_sync_group) == (3, last) else 5.0
                )
            )
            with capture.step():
                step(x)


def meet_a_spike(strategy, path):
    """Only the last worker's loss jumps, just after the state has been copied. The job dies 6 steps later."""
    last = strategy.num_replicas_in_sync - 1
    with contextlib.suppress(KeyError), capture.session(path, replay=True) as session:
        step = capture.step()(worker_jobs.fit_a_line(strategy))
        for number in range(72):
            step(
                strategy.experimental_distribute_values_from_function(
                    lambda replica, n=number: tf.constant(
                        [-1.0, 21.0 if (n, replica.replica_id_in_sync_group) == (65, last) else 1.0]
                    )
                )
            )
        session.flush()
        while 65 not in capture.open(path).replayable:
            time.sleep(0.2)
            session.flush()
        raise KeyError


def record_alone(strategy, folder):
    """Only the chief opens a session, and traces again. Returns the sums before, in and after it."""
    worker = strategies.identity().worker

    def replica():
        return tf.distribute.get_replica_context().all_reduce(
            "SUM", capture.tap("own", tf.constant(worker + 1.0))
        )

    step = tf.function(lambda: strategy.run(replica))
    sums = [step()]
    with capture.session(folder / "alone", worker=0, workers=1) if worker == 0 else contextlib.nullcontext():
        sums += [step(), step()]
    return list(map(float, [*sums, step()]))


def keras_3(folder):
    with capture.session(folder / "run"):  # before the strategy exists
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        result = worker_jobs.exercise(strategy)
    result["alone"] = record_alone(strategy, folder)
    result["warnings"] = watch_and_fly(strategy, folder)
    meet_a_spike(strategy, folder / "spike")
    keep_a_step(strategy, folder / "last", 4, on_nonfinite="ignore")
    keep_a_step(strategy, folder / "raised", 4, on_nonfinite="raise")
    keep_a_step(strategy, folder / "early", 30, on_nonfinite="ignore")
    with mock.patch.dict(os.environ, CAPTURE_DISABLE="1"), capture.session(folder / "disabled"):
        result["disabled"] = failure(lambda: worker_jobs.fit(strategy))
    result["upstream"] = upstream_failures(strategy)
    result["no_path"] = failure(lambda: capture.session().__enter__())
    return result


def tf_keras(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with capture.session(folder / "run", if_exists="overwrite"):
        result = worker_jobs.exercise(strategy)
    return {**result, "warnings": watch_and_fly(strategy, folder)}


def two_devices(folder):
    from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    # The strategy takes all of a worker's GPUs, but only its first CPU.
    CollectiveAllReduceExtended._initialize_local_devices = lambda self, resolver, worker: (
        (f"{worker}/device:CPU:0", f"{worker}/device:CPU:1"),
        "CPU",
    )
    with capture.session(folder / "run"):
        return worker_jobs.exercise(tf.distribute.MultiWorkerMirroredStrategy(), {"steps_per_execution": 2})


def restarted(folder):
    with capture.session(folder / "run", if_exists="resume") as session:
        return worker_jobs.fit_and_die_once(
            tf.distribute.MultiWorkerMirroredStrategy(), folder, session.flush
        )


if __name__ == "__main__":
    warnings.simplefilter("error", capture.CaptureWarning)
    job, folder = sys.argv[1], Path(sys.argv[2])
    result = globals()[job](folder)
    (folder / f"result-{strategies.identity().worker}.pickle").write_bytes(pickle.dumps(result))
