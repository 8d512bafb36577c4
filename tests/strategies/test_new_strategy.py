"""Supporting another strategy takes one new file in `strategies/_backends`."""

import sys

import pytest
import tensorflow as tf
from stored import records

import capture
from capture._strategies import _backends, _current

NEW_FILE = """
import tensorflow as tf
from capture._strategies._placement import Placement, ReplicaDevice

class Reversed(tf.distribute.MirroredStrategy): ...

STRATEGIES = (Reversed,)

def place(strategy, context):
    own = 0 if context is None else int(tf.get_static_value(context.replica_id_in_sync_group))
    return Placement((ReplicaDevice(1 - own, strategy.extended.worker_devices[own]),))
"""


@pytest.fixture
def added(tmp_path, monkeypatch):
    (tmp_path / "reversed.py").write_text(NEW_FILE)
    monkeypatch.setattr(_backends, "__path__", [*_backends.__path__, str(tmp_path)])
    _current._discover.cache_clear()
    yield next(kind for kind in _current._discover() if kind.__name__ == "Reversed")
    _current._discover.cache_clear()
    del sys.modules["capture._strategies._backends.reversed"]


def test_a_new_file_numbers_the_replicas_of_its_own_class_and_of_no_other(added, path):
    def tap_own_id(name):
        capture.tap(name, tf.identity(tf.distribute.get_replica_context().replica_id_in_sync_group))

    with capture.session(path):
        for name, kind in (("new", added), ("old", tf.distribute.MirroredStrategy)):
            strategy = kind(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
            tf.function(lambda: strategy.run(lambda: tap_own_id(name)))()  # noqa: B023
    assert {record.replica: record.value for record in records(path, "new")} == {0: 1, 1: 0}
    assert {record.replica: record.value for record in records(path, "old")} == {0: 0, 1: 1}
