"""The main program of a Ray job: `python ray_driver.py JOB FOLDER`. It pickles its result there."""

from __future__ import annotations

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import fake_gpus
import psutil
import ray
import ray_writers
import worker_jobs

import capture
from capture._transport import connect
from capture._transport.protocol import Destination


def run(job, folder, environment, *arguments, prefix=()):
    """Runs one of the functions below in a new process, and returns its result."""
    command = [*prefix, sys.executable, __file__, job, folder, *arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as log:  # a pipe would wait for Ray's processes
        ended = subprocess.run(list(map(str, command)), env=environment, stdout=log, stderr=log, timeout=900)
        log.seek(0)
        assert ended.returncode == 0, log.read()[-12000:]
    return pickle.loads(Path(folder, "result.pickle").read_bytes())


def raised(action):
    try:
        action()
    except Exception as error:
        return error, "".join(traceback.format_exception(error))
    raise AssertionError("nothing was raised")


def exercised(folder, workers):
    # A job that a shell starts in the background begins with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    results = capture.launch(worker_jobs.exercise, "run", workers=int(workers))
    return results, ray.is_initialized(), signal.getsignal(signal.SIGINT) is signal.default_int_handler


def two_workers_with_gpus(folder):
    def set_memory_growth(strategy, _):
        import tensorflow as tf

        gpus = tf.config.list_physical_devices("GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        return {
            "ids": os.environ["CUDA_VISIBLE_DEVICES"].split(","),
            "strategy": type(strategy).__name__,
            "growth": [tf.config.experimental.get_memory_growth(gpu) for gpu in gpus],
            "sum": int(strategy.reduce("SUM", strategy.run(tf.constant, (1,)), axis=None)),
            "forced": os.environ["TF_FORCE_GPU_ALLOW_GROWTH"],
        }

    args = (fake_gpus.InWorker(),)
    return capture.launch(set_memory_growth, folder / "run", args=args, workers=2, gpus_per_worker=2)


def two_workers_in_a_bucket(folder, url, storage_options):
    options = {"storage_options": json.loads(storage_options)}
    return capture.launch(worker_jobs.exercise, url, args=({"steps_per_execution": 2},), workers=2, **options)


def retried(folder):
    ray.init()
    results = capture.launch(
        worker_jobs.fit_and_die_once, folder / "run", args=(folder,), workers=2, retries=1
    )
    return results, ray_writers.eventually(lambda: not ray_writers.writer_names(), 20)


def failing(folder):
    """On a cluster of its own. Worker 1 raises while worker 0 waits for it."""

    def divide_on_one_worker(strategy):
        import tensorflow as tf

        (rank,) = worker_jobs.local_replicas(strategy)
        (folder / f"home-{rank}").write_text(os.environ["HOME"])
        if rank == 0:
            started = [psutil.Process(driver), *psutil.Process(driver).children()]
            (asker,) = [each for each in started if "UsageStatsHead" in " ".join(each.cmdline())]
            home = Path(asker.environ()["HOME"])
            (folder / "head").write_text(f"{home} {(home / 'ray_bootstrap_config.yaml').exists()}")
        with warnings.catch_warnings(action="ignore"):
            worker_jobs.meet_a_nan(strategy, at_step=4, steps=5)
        share = 1 / (1 - rank)
        return strategy.reduce("SUM", strategy.run(tf.constant, (share,)), axis=None)

    driver = os.getpid()
    failure = raised(
        lambda: capture.launch(divide_on_one_worker, folder / "run", workers=2, address="local", flight=2)
    )
    return *failure, ray.is_initialized()


def listening(folder, secret):
    """Where a cluster of `launch`'s own listens, and which of Ray's files hold a storage option."""

    def look(strategy):
        sockets = [one for one in psutil.net_connections() if one.status == psutil.CONN_LISTEN]
        return {(psutil.Process(one.pid).name(), one.laddr.ip.removeprefix("::ffff:")) for one in sockets}

    (found,) = capture.launch(look, folder / "run", address="local", storage_options={"token": secret[::-1]})
    files = [file for top in (Path.home(), Path(os.environ["RAY_TMPDIR"])) for file in top.rglob("*")]
    return found, [file for file in files if file.is_file() and secret[::-1].encode() in file.read_bytes()]


def own_trainer(folder):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.tensorflow import TensorflowTrainer

    def train():
        import tensorflow as tf

        with capture.session(folder / "run"):
            result = worker_jobs.exercise(tf.distribute.MultiWorkerMirroredStrategy())
            result["writers"] = ray_writers.writer_names()
        (folder / f"result-{result['replicas'][0]}.pickle").write_bytes(pickle.dumps(result))

    ray.init()
    TensorflowTrainer(
        train, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=str(folder))
    ).fit()
    return [pickle.loads((folder / f"result-{rank}.pickle").read_bytes()) for rank in range(2)]


def exercise_and_locate(strategy, path):
    return {**worker_jobs.exercise(strategy), "ip": ray.util.get_node_ip_address(), "sees": path.exists()}


def record_and_locate(path, worker):
    transport = connect(Destination(path, worker=worker, workers=2), print)
    transport.send(ray_writers.steps(0, 3, worker=worker, replica=worker))
    (name,) = [name for name in ray_writers.writer_names() if name.startswith(f"writer-{worker}-")]
    there = ray_writers.in_writer(lambda _: ray.util.get_node_ip_address(), name)
    transport.close(clean=True)
    return ray.util.get_node_ip_address(), there


def head_of_two(folder, private, ip):
    """Starts a head, waits for a second node, and records to a disk of its own and then to a shared one."""
    context = ray.init(
        address="local",
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=2**28,
        _node_ip_address=ip,
        _temp_dir=f"{private}/ray",
    )
    (folder / "address.partial").write_text(context.address_info["gcs_address"])
    (folder / "address.partial").rename(folder / "address")
    ray_writers.eventually(lambda: len(ray.nodes()) == 2, 300)

    path = Path(private, "run")
    results = capture.launch(exercise_and_locate, path, args=(path,), workers=2)
    shutil.copytree(path, folder / "private-run")
    tasks = [ray.remote(record_and_locate).remote(folder / "shared-run", worker) for worker in range(2)]
    return results, ray.get(tasks)


if __name__ == "__main__":
    warnings.simplefilter("error", capture.CaptureWarning)
    job, folder, *arguments = sys.argv[1:]
    result = globals()[job](Path(folder), *arguments)
    Path(folder, "result.pickle").write_bytes(pickle.dumps(result))
