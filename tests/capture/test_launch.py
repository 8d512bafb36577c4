import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import ray_driver
import two_nodes
from ports import free_ports
from ray_fixtures import GPU_IDS, offline_environment
from ray_writers import eventually, stored_steps
from s3_fixtures import KEY, REGION, SECRET
from synthetic import writing
from worker_checks import assert_exercised, assert_flight, assert_resumed

import capture
from capture import _launch
from capture._transport import ray_cluster as connecting


def nothing(strategy):
    pass


@pytest.mark.parametrize("workers", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_workers_record_every_example_once_with_the_callers_keras_3(ray_cluster, tmp_path, workers):
    results, connected, interruptible = ray_driver.run(
        "exercised", tmp_path, ray_cluster.environment, workers
    )
    assert_exercised(capture.open(tmp_path / "run"), results, workers=workers, keras="keras")
    assert [result["visible_gpus"] for result in results] == [""] * workers, (
        "they asked for none of the node's 4"
    )
    assert (connected, interruptible) == (False, True)


@pytest.mark.slow
def test_two_workers_see_their_own_gpus_and_can_set_memory_growth(ray_cluster, tmp_path):
    environment = {**ray_cluster.environment, "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    results = ray_driver.run("two_workers_with_gpus", tmp_path, environment)
    assert sorted(gpu for result in results for gpu in result.pop("ids")) == GPU_IDS
    expected = {
        "strategy": "CollectiveAllReduceStrategy",
        "growth": [True, True],
        "sum": 2,
        "forced": "false",
    }
    assert results == [expected] * 2


@pytest.mark.slow
def test_two_workers_record_to_a_bucket_with_the_callers_tf_keras(ray_cluster, s3, tmp_path):
    options = {"endpoint": s3.endpoint, "access_key_id": KEY, "secret_access_key": SECRET, "region": REGION}
    environment = {**ray_cluster.environment, "TF_USE_LEGACY_KERAS": "1"}
    results = ray_driver.run("two_workers_in_a_bucket", tmp_path, environment, s3.url, json.dumps(options))
    assert_exercised(capture.open(s3.url), results, workers=2, keras="tf_keras")


@pytest.mark.slow
def test_a_retry_resumes_the_run_and_leaves_no_writer_behind(ray_cluster, tmp_path):
    results, no_writers = ray_driver.run("retried", tmp_path, ray_cluster.environment)
    assert_resumed(lambda **arguments: capture.open(tmp_path / "run", **arguments), results)
    assert no_writers
    assert not list(tmp_path.glob("run/live/*/*"))


def test_an_existing_run_is_refused_before_ray_is_reached(tmp_path):
    with writing(tmp_path / "run") as old:
        old.tap("old", 1.0)
    with pytest.raises(FileExistsError, match="already a run"):
        capture.launch(nothing, tmp_path / "run", retries=1, address=f"127.0.0.1:{free_ports(1)[0]}")


def test_a_worker_that_lacks_its_gpus_fails_before_it_touches_the_run(path):
    with pytest.raises(RuntimeError, match=r"99 GPU\(s\), but TensorFlow finds"):
        _launch._work(nothing, (), str(path), workers=1, gpus=99, options={}, start=None)
    assert not path.exists()


@pytest.mark.slow
def test_a_workers_exception_reaches_the_caller_from_a_cluster_that_launch_started(tmp_path):
    environment = offline_environment(tmp_path / "home")
    error, shown, connected = ray_driver.run("failing", tmp_path, environment)

    assert type(error) is ZeroDivisionError
    assert "on worker 1" in shown
    assert "share = 1 / (1 - rank)" in shown
    run = capture.open(tmp_path / "run")
    assert_flight(run, [3, 4], replicas=2)  # also from the worker that was killed while it waited
    assert not run.complete
    assert not connected

    home, has_cluster_file = (tmp_path / "head").read_text().split()
    assert (Path(home).name.startswith("capture-ray-"), has_cluster_file) == (True, "True")
    assert (tmp_path / "home-1").read_text() == environment["HOME"]


@pytest.mark.slow
def test_a_session_works_inside_a_users_own_trainer(ray_cluster, tmp_path):
    results = ray_driver.run("own_trainer", tmp_path, ray_cluster.environment)
    chosen_by_ray = results[0]["keras"]
    assert_exercised(capture.open(tmp_path / "run"), results, workers=2, keras=chosen_by_ray)
    assert max(len(result["writers"]) for result in results) == 2


@pytest.mark.slow
def test_a_cluster_that_launch_started_listens_only_on_loopback_and_stores_no_credentials(tmp_path):
    if obstacle := two_nodes.obstacle():
        pytest.skip(obstacle)
    environment = {**offline_environment(tmp_path / "home"), "RAY_TMPDIR": "/mnt"}
    for default in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
        del environment[default]
    with two_nodes.hosts(Path("/mnt")) as (host, _):
        # With no route out, Ray takes the address of the host's name.
        named = host.command("unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host.ip)
        sockets, files = ray_driver.run("listening", tmp_path, environment, "2retnuh", prefix=named)
    assert {"gcs_server", "raylet"} <= {name for name, _ in sockets}
    assert {(name, ip) for name, ip in sockets if ip not in ("127.0.0.1", "::1")} == set()
    assert files == []


@pytest.mark.slow
def test_two_nodes_that_share_no_disk_write_one_run(tmp_path_factory):
    if obstacle := two_nodes.obstacle():
        pytest.skip(obstacle)
    folder, private = tmp_path_factory.mktemp("nodes"), Path("/mnt")  # short, for Ray's sockets
    environment = {**offline_environment(folder / "home"), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    with ThreadPoolExecutor() as pool, two_nodes.hosts(private) as (head, other):
        job = pool.submit(
            ray_driver.run, "head_of_two", folder, environment, private, head.ip, prefix=head.command()
        )
        eventually(lambda: (folder / "address").exists() or (job.done() and job.result()), 300)
        start = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--num-cpus=1"),
            f"--address={(folder / 'address').read_text()}",
            f"--node-ip-address={other.ip}",
            f"--object-store-memory={2**28}",
        ]
        subprocess.run(other.command(*start), env=environment, check=True, timeout=300)
        results, places = job.result()

    assert_exercised(capture.open(folder / "private-run"), results, workers=2, keras="keras")
    assert {result["ip"]: result["sees"] for result in results} == {head.ip: True, other.ip: False}
    # Where both nodes see the run, neither carries the other's data.
    assert sorted(places) == [(head.ip, head.ip), (other.ip, other.ip)]
    assert stored_steps(folder / "shared-run") == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": 2, "gpus_per_worker": 4}, r"2 worker\(s\) with 1 CPU and 4 GPU each.* 8 CPU and 4 GPU"),
        ({"workers": 3, "resources_per_worker": {"CPU": 3}}, "room for 2"),
    ],
)
def test_asking_for_more_than_the_cluster_has_fails_at_once(ray_cluster, tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        capture.launch(nothing, tmp_path / "run", address=ray_cluster.address, **arguments)
    assert not ray.is_initialized()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ConnectionError, r"No Ray cluster answers at 127\.0\.0\.1:\d+"),
        ({"evry": 2}, TypeError, "Did you mean `every`"),
        ({"every": 0}, ValueError, "every"),
        ({"workers": 0}, ValueError, "workers"),
        ({"workers": 1.5}, TypeError, "workers"),
        ({"retries": -1}, ValueError, "retries"),
        ({"gpus_per_worker": -1}, ValueError, "gpus_per_worker"),
        ({"resources_per_worker": {"GPU": 1}}, ValueError, "gpus_per_worker"),
        ({"resources_per_worker": {"CPU": "2"}}, TypeError, "resources_per_worker"),
        ({"resources_per_worker": {"TPU": 4}}, ValueError, "no TPUStrategy"),
        ({"job": "mine"}, TypeError, "sets `job`"),
        ({"args": "ab"}, TypeError, "must be a tuple"),
        ({"args": (threading.Lock(),)}, TypeError, "can't be sent to the workers"),
        ({"path": None}, TypeError, "all workers write one run"),
        ({"path": "ftp://127.0.0.1/run"}, ValueError, "s3:// or gs://"),
        ({"fn": "runs/a"}, TypeError, "the function first"),
    ],
)
def test_bad_arguments_are_refused_before_ray_is_reached(tmp_path, monkeypatch, arguments, error, message):
    monkeypatch.setattr(connecting, "CONNECT_SECONDS", 0.1)
    closed = f"127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(error, match=message):
        capture.launch(**{"fn": nothing, "path": tmp_path / "run", "address": closed, **arguments})
