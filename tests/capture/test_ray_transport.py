import os
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import ray
from ports import free_ports
from ray_writers import eventually, steps, stored_steps, writer_names, writer_pid
from synthetic import block

import capture
from capture._transport import connect, ray_cluster
from capture._transport.protocol import Destination
from capture._transport.ray_transport import RayTransport


def no_loss(counts, cause):
    raise AssertionError(f"lost {counts}: {cause}")


def test_every_kind_of_value_arrives_bit_for_bit(ray_connected, tmp_path):
    noise = np.random.default_rng(0).normal(size=(6, 400_000)).astype("float32")
    sent = {
        "strided": noise[:, 1:300_001].reshape(6, 100, 3000),
        "bfloat16": noise[:, :5].astype(ml_dtypes.bfloat16),
        "empty": np.zeros((2, 0, 3), "int64"),
        "text": np.array([[b"", b"\xff\x00"]], object),
    }
    ragged = capture.Ragged(np.arange(3.0), (np.array([0, 0, 3]),))
    threads = threading.active_count()

    transport = connect(Destination(tmp_path / "run"), no_loss)
    assert isinstance(transport, RayTransport), "auto means Ray while this process is connected to it"
    assert writer_pid() != os.getpid()
    transport.send([block(name, values) for name, values in sent.items()])
    transport.send([block("ragged", [ragged]), block("stats", noise, stats=True)])
    transport.lose({"text": 2})
    transport.close(clean=True)

    run = capture.open(transport.path)
    for name, values in sent.items():
        found = np.stack([record.value for record in run.records(name)])
        assert (found.dtype, found.shape) == (values.dtype, values.shape)
        assert found.tolist() == values.tolist() if name == "text" else found.tobytes() == values.tobytes()
    assert next(run.records("ragged")).value.to_list() == [[], [0.0, 1.0, 2.0]]
    assert [record.stats["max"] for record in run.records("stats")] == noise.max(axis=1).tolist()
    assert (run.closed, run.complete, run.dropped) == (True, False, {"text": 2})
    assert not list((tmp_path / "run").glob("live/*/*"))
    eventually(lambda: not writer_names())
    assert ray.is_initialized()
    assert threading.active_count() <= threads


def test_an_idle_worker_becomes_readable_and_a_later_attempt_follows_on(ray_connected, tmp_path):
    first = RayTransport(Destination(tmp_path, flush_every=0.2), no_loss)
    first.send(steps(0, 3))
    eventually(lambda: stored_steps(tmp_path) == [0, 1, 2])
    first.post({"epoch": 1})
    first.close(clean=False)
    assert not capture.open(tmp_path).complete

    with pytest.raises(FileExistsError, match="already a run"):
        RayTransport(Destination(tmp_path), no_loss)
    second = RayTransport(Destination(tmp_path, if_exists="resume"), no_loss)
    assert (second.attempt, second.next_steps, second.earlier_notice) == (1, {"train": 3}, {"epoch": 1})
    second.send(steps(3, 5, attempt=1))
    second.close(clean=True)
    assert stored_steps(tmp_path) == [0, 1, 2, 3, 4]


def test_each_worker_has_a_writer_of_its_own_and_hears_the_others(ray_connected, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        places = [Destination(tmp_path, worker=worker, workers=3) for worker in (2, 1, 0)]
        transports = list(pool.map(lambda place: RayTransport(place, no_loss), places))[::-1]
    assert len({writer_pid(name) for name in writer_names()}) == 3

    transports[1].post({"step": 7})
    transports[1].flush()
    assert [transport.notices() for transport in transports] == [[{"step": 7}], [], [{"step": 7}]]
    for worker, transport in enumerate(transports):
        assert not capture.open(tmp_path).complete
        transport.send(steps(0, 4, worker=worker, replica=worker))
        transport.close(clean=True)
    assert capture.open(tmp_path).complete
    assert stored_steps(tmp_path) == sorted([0, 1, 2, 3] * 3)


@pytest.mark.slow
def test_a_writer_reaches_a_bucket_with_its_workers_credentials(ray_cluster, s3, monkeypatch):
    """The cluster has none. This process is not connected, so the transport joins and leaves by itself."""
    monkeypatch.setenv("RAY_ADDRESS", ray_cluster.address)
    transport = connect(Destination(s3.url, via="ray"), no_loss)
    transport.send(steps(0, 40, size=100_000))
    transport.flush()
    assert stored_steps(s3.url) == list(range(40))
    transport.close(clean=True)
    assert capture.open(s3.url).complete
    assert not ray.is_initialized()


def test_an_unreachable_cluster_is_named_and_nothing_is_written(tmp_path, monkeypatch):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr(ray_cluster, "CONNECT_SECONDS", 0.5)
    with pytest.raises(ConnectionError, match=f"No Ray cluster answers at {address}"):
        connect(Destination(tmp_path / "run", via="ray"), no_loss)
    assert not ray.is_initialized()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "address", ["ray://127.0.0.1:1", "http://127.0.0.1:1", "127.0.0.1", "127.0.0.1:port"]
)
def test_what_is_no_clusters_address_is_refused(address):
    with pytest.raises(ValueError, match="host:port"), ray_cluster.connected(address):
        pass


def test_another_address_than_the_connected_one_is_refused(ray_connected):
    with ray_cluster.connected(ray_connected.address):
        pass
    with pytest.raises(ValueError, match=ray_connected.address), ray_cluster.connected("127.0.0.1:1"):
        pass
    assert ray.is_initialized()


def test_a_local_cluster_gets_a_home_with_a_cluster_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".local").mkdir()
    (tmp_path / ".local" / "package").write_text("mine")
    with ray_cluster.home_without_cloud_queries() as home:
        assert (home / "ray_bootstrap_config.yaml").read_text() == "{}\n"
        assert (home / ".local" / "package").read_text() == "mine"
    assert not home.exists()
    assert [path.name for path in tmp_path.rglob("*")] == [".local", "package"]
