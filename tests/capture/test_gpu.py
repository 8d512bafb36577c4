"""What crosses between a GPU and the host, on the stand-in GPUs. On a real one each copy and each sync is a wait."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import stand_in_gpu
import tensorflow as tf
from stored import assert_close, assert_same_bits, column, values

import capture

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in GPUs need g++")

X = np.arange(300, dtype="float32").reshape(3, 100) / 4
#: The bytes of what a recorded step keeps of its values on the GPU. A gradient's fingerprint is left to the host.
KEPT = {
    "values": [X.nbytes] * 2,
    "stats": [48],
    "fingerprint": [8, X.nbytes],
    "when": [1, X.nbytes],
    "mirrored": [X.nbytes] * 2,
    "fit": [12, 20, 60, 60, 60, 60, 1200, 2000],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pytestconfig):
    made = tmp_path_factory.mktemp("gpu")
    library = stand_in_gpu.build(pytestconfig.cache.mkdir("stand-in-gpu"))
    stand_in_gpu.run(library, Path(stand_in_gpu.__file__).with_name("gpu_job.py"), made)
    return made


@pytest.fixture
def logs(folder):
    return json.loads((folder / "events.json").read_text())


def added(events, plain):
    return sorted((Counter(map(tuple, events)) - Counter(map(tuple, plain))).elements())


@pytest.mark.parametrize("job", KEPT)
def test_a_skipped_step_adds_no_copy_and_no_sync(logs, job):
    """The first of the two has had its gate shut just before."""
    assert [added(step, logs[job]["plain"]) for step in logs[job]["skipped"]] == [[], []]


@pytest.mark.parametrize("job", KEPT)
def test_a_recorded_step_copies_each_value_once(logs, job):
    events = added(logs[job]["recorded"], logs[job]["plain"])
    if job == "stats":  # the branch to the careful path, which isn't taken
        events = [event for event in events if event[1:] != (0,)]
    assert events == [("D2H", size) for size in KEPT[job]]


def test_the_records_are_right(folder):
    assert_close(values(folder / "values", "y"), [X] * 2, 0)
    assert_close(values(folder / "values", "y/grad"), [2 * X] * 2, 0)
    assert_close(values(folder / "values", "on the host"), [np.ones(7)] * 2, 0)
    assert_close(values(folder / "mirrored", "x", step=3), [2 * X, 2 * X + 2], 0)
    assert list(capture.open(folder / "stats").stats("y/grad")["max"]) == [2 * X.max()] * 2
    with capture.session(folder / "on the host", keep="fingerprint"):
        capture.tap("y", tf.constant(X))
    assert (
        column(folder / "fingerprint", "y", "fingerprint")
        == column(folder / "on the host", "y", "fingerprint") * 2
    )


def test_every_kind_of_tap_keeps_its_bits_and_its_order(folder):
    path = folder / "kinds"
    index = capture.open(path).index().sort_values("seq")
    names = list(index[index["step"] == 2]["name"])
    assert names[8:] == ["wanted", "called", "turn", "turn"]
    for name in names[:8]:
        assert_same_bits(values(path, name)[1], tf.cast(X, name[2:]).numpy()[::-1])
    assert_close([*values(path, "wanted"), *values(path, "called")], [X + 1, X + 1, X + 3, X + 3], 0)
    assert values(path, "turn") == [0, 1, 0, 1]


def test_the_branches_around_compiled_code_copy_nothing(logs):
    assert (
        logs["compiled"]["taken"]
        == logs["compiled"]["not taken"]
        == {"events": [], "length": len("taken") + 1}
    )


def test_a_fill_that_is_as_expected_is_fetched_with_one_sync(logs):
    """The first and the last of these are not."""
    assert [fill.count(["SYNC"]) for fill in logs["compiled"]["fills"]] == [2, 1, 2]
    assert sorted(size for _, *rest in logs["compiled"]["fills"][1] for size in rest) == [4, 512, 1536, 4096]
