import json

import pytest
from private import identity

CHIEF_AND_TWO = {"chief": ["c:1"], "worker": ["a:1", "b:1"]}
SERVERS = {**CHIEF_AND_TWO, "ps": ["p:1"]}


def configure(monkeypatch, cluster, role, index=0):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": role, "index": index}}))


@pytest.mark.parametrize(
    ("cluster", "role", "index", "expected"),
    [
        ({"worker": ["a:1"]}, "worker", 0, (0, 1)),
        ({"worker": ["a:1", "b:1"]}, "worker", 1, (1, 2)),
        ({"worker": ["a:1", "b:1"]}, "worker", "1", (1, 2)),
        (CHIEF_AND_TWO, "chief", 0, (0, 3)),
        (CHIEF_AND_TWO, "worker", 0, (1, 3)),
        ({**CHIEF_AND_TWO, "evaluator": ["e:1"]}, "worker", 1, (2, 3)),
        ({**CHIEF_AND_TWO, "evaluator": ["e:1"]}, "evaluator", 0, (0, 1)),
        (SERVERS, "chief", 0, (0, 1)),
    ],
)
def test_a_task_has_its_place_in_the_job(monkeypatch, cluster, role, index, expected):
    configure(monkeypatch, cluster, role, index)
    assert identity() == (*expected, None)


@pytest.mark.parametrize("text", ["", " ", "{}"])
def test_no_cluster_is_one_worker(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    assert identity() == (0, 1, None)


@pytest.mark.parametrize("text", ["{'cluster': 1}", "[]", '{"cluster": {"worker": 2}}'])
def test_a_malformed_config_is_named(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match="TF_CONFIG can't be understood"):
        identity()


@pytest.mark.parametrize(("role", "index"), [("worker", 2), ("worker", -1), ("trainer", 0)])
def test_a_task_outside_the_cluster_is_refused(monkeypatch, role, index):
    configure(monkeypatch, CHIEF_AND_TWO, role, index)
    with pytest.raises(ValueError, match="is none of them"):
        identity()


@pytest.mark.parametrize("role", ["worker", "ps"])
def test_a_server_is_told_that_the_coordinator_records(monkeypatch, role):
    configure(monkeypatch, SERVERS, role)
    with pytest.raises(ValueError, match="on the coordinator only"):
        identity()


def test_importing_ray_train_does_not_make_a_worker(monkeypatch):
    import ray.train  # noqa: F401

    configure(monkeypatch, CHIEF_AND_TWO, "worker")
    assert identity() == (1, 3, None)
