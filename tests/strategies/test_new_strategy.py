"""Supporting another strategy takes one new file in `strategies/replicas`."""

import sys

import pytest
import tensorflow as tf
from private import STRATEGY_FOLDERS, known_strategies, replace
from stored import records

import capture

NEW_FILE = """
import tensorflow as tf
from capture._strategies.replicas import Placement, ReplicaDevice

class Reversed(tf.distribute.MirroredStrategy): ...

STRATEGIES = (Reversed,)

def place(strategy, context):
    own = 0 if context is None else int(tf.get_static_value(context.replica_id_in_sync_group))
    return Placement((ReplicaDevice(1 - own, strategy.extended.worker_devices[own]),))
"""


@pytest.fixture
def added(tmp_path, monkeypatch):
    (tmp_path / "reversed.py").write_text(NEW_FILE)
    replace(monkeypatch, STRATEGY_FOLDERS=[*STRATEGY_FOLDERS, str(tmp_path)])
    known_strategies.cache_clear()
    yield next(kind for kind in known_strategies() if kind.__name__ == "Reversed")
    known_strategies.cache_clear()
    del sys.modules["capture._strategies.replicas.reversed"]


def test_a_new_file_numbers_the_replicas_of_its_own_class_and_of_no_other(added, path):
    def tap_own_id(name):
        capture.tap(name, tf.identity(tf.distribute.get_replica_context().replica_id_in_sync_group))

    with capture.session(path):
        for name, kind in (("new", added), ("old", tf.distribute.MirroredStrategy)):
            strategy = kind(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
            tf.function(lambda: strategy.run(lambda: tap_own_id(name)))()  # noqa: B023
    assert {record.replica: record.value for record in records(path, "new")} == {0: 1, 1: 0}
    assert {record.replica: record.value for record in records(path, "old")} == {0: 0, 1: 1}
