import pickle

import numpy as np
import pytest
from private import NonFinite
from synthetic import block, writing

import capture


def keys(records, *fields):
    return [tuple(getattr(record, field) for field in fields) for record in records]


def test_steps_come_as_they_ran_then_replicas_then_calls(tmp_path):
    ran = [("train", 0, 0), ("train", 1, 1), ("eval", 0, 1), ("train", 7, 7), ("train", 2, 2), ("eval", 1, 2)]
    blocks = [
        # As a gradient's do, the calls fire backwards.
        block("x", np.zeros(1), mode=mode, step=step, train_step=after, replica=replica, call=call, seq=seq)
        for place, (mode, step, after) in enumerate(ran)
        for replica in (0, 1)
        for call, seq in ((1, 2 * place), (0, 2 * place + 1))
    ]
    with writing(tmp_path) as run:
        run.transport.send([blocks[i] for i in np.random.default_rng(0).permutation(len(blocks))])
    expected = [(mode, step, replica, call) for mode, step, _ in ran for replica in (0, 1) for call in (0, 1)]
    run = capture.open(tmp_path)
    assert keys(run.records("x"), "mode", "step", "replica", "call") == expected
    assert list(run.index("x")[["mode", "step", "replica", "call"]].itertuples(index=False)) == expected


def test_steps_that_different_workers_ran_are_in_the_order_of_their_numbers(tmp_path):
    with writing(tmp_path) as run:
        run.taps("x", np.zeros(2), step=[1, 2], worker=1)
        run.tap("x", 0.0, mode="eval", step=0, train_step=2, worker=1)
        run.taps("x", np.zeros(2), step=[0, 3], worker=0, seq=[50, 51])
    assert keys(capture.open(tmp_path).records("x"), "mode", "step") == [
        *[("train", step) for step in range(3)],
        ("eval", 0),
        ("train", 3),
    ]


def test_taps_that_count_their_own_steps_are_in_program_order(tmp_path):
    program = [("a", 0), ("a", 1), ("b", 0), ("a", 2), ("b", 1)]
    with writing(tmp_path) as run:
        for name, step in program:
            run.tap(name, 0.0, mode="other", step=step)
    assert keys(capture.open(tmp_path).records(), "name", "step") == program


def test_a_record_has_all_its_keys(tmp_path):
    fields = {
        "step": 5,
        "epoch": 2,
        "replica": 3,
        "call": 4,
        "worker": 1,
        "seq": 9,
        "time": 12.5,
        "train_step": 6,
    }
    with writing(tmp_path, description={"every": 3}) as run:
        run.tap("x", np.float32(1.5), mode="eval", **fields)
        run.tap("y", np.arange(4.0), mode="predict", stats=True)
    run = capture.open(tmp_path)
    (x,), (y,) = run.records("x"), run.records("y")
    assert vars(x) == dict(
        name="x", value=1.5, mode="eval", attempt=0, stats=None, backward=0, fingerprint=None, **fields
    )
    assert (y.value, y.epoch, y.train_step, y.stats["mean"], y.stats["count"]) == (None, None, None, 1.5, 4)
    assert (run.taps, run.options, run.complete, run.dropped) == (["x", "y"], {"every": 3}, True, {})
    assert pickle.loads(pickle.dumps(run)).taps == ["x", "y"]


@pytest.mark.parametrize(
    ("where", "steps"),
    [
        ({"step": 3}, [3]),
        ({"step": np.int32(3)}, [3]),
        ({"step": [7, 2, 99]}, [2, 7]),
        ({"step": np.array([1, 4])}, [1, 4]),
        ({"step": range(1, 8, 3)}, [1, 4, 7]),
        ({"step": range(0)}, []),
        ({"step": slice(7, None)}, [7, 8, 9]),
        ({"step": slice(2, 4)}, [2, 3, 4]),
        ({"epoch": 1, "replica": 1}, [5, 7]),
        ({"mode": ["eval", "predict"]}, []),
        ({"mode": "train", "step": {0}, "epoch": None}, [0]),
    ],
)
def test_filters(tmp_path, where, steps):
    with writing(tmp_path) as run:
        run.taps("x", np.arange(10), epoch=np.arange(10) // 4, replica=np.arange(10) % 2)
    run = capture.open(tmp_path)
    assert [record.value for record in run.records("x", **where)] == steps
    assert run.stats("x", **where)["mean"].tolist() == steps


def test_mistakes_are_explained(tmp_path):
    with writing(tmp_path) as run:
        run.tap("attention/weights", 0.0)
        run.transport.lose({"huge": 2})
    run = capture.open(tmp_path)
    with pytest.raises(KeyError, match="Did you mean 'attention/weights'"):
        run.records("atention/weight")
    with pytest.raises(KeyError, match="records were dropped"):
        run["huge"]
    with pytest.raises(TypeError, match="Did you mean 'step'"):
        run.index(steps=1)
    with pytest.raises(TypeError, match="whole number"):
        run.index(step="3")
    with pytest.raises(ValueError, match="'validation' is not a mode"):
        run.index(mode="validation")
    with pytest.raises(TypeError, match="name is a str"):
        run[0]
    with pytest.raises(ValueError, match="has no attempt 1"):
        capture.open(tmp_path, attempt=1)


def test_an_empty_run_reads(tmp_path):
    with writing(tmp_path):
        pass
    run = capture.open(tmp_path)
    assert (run.taps, list(run), run.first_nonfinite(), list(run.scan())) == ([], [], None, [])
    for frame in (run.index(), run.stats(), run.stats(by="step"), run.histogram(), run.overview()):
        assert frame.empty
        assert "name" in frame
    assert "0 taps, complete" in repr(run)


def test_reprs_keep_names_as_text(tmp_path):
    with writing(tmp_path, clean=False) as run:
        run.tap("<script>x</script>", np.zeros((3, 2)))
        run.tap("<script>x</script>", np.zeros((4, 2)), step=9, stats=True)
        run.tap("\x1b[2J", 0.0)
    run = capture.open(tmp_path)
    assert "2 taps, ended early" in repr(run)
    assert "\x1b" not in repr(run)
    assert "<script>" not in run._repr_html_()
    assert "&lt;script&gt;" in run._repr_html_()
    assert run.overview().iloc[1].tolist() == [
        "<script>x</script>",
        2,
        1,
        ("train",),
        0,
        9,
        "float64",
        (None, 2),
    ]


def test_first_nonfinite_is_the_earliest_in_the_step_on_any_replica(tmp_path):
    with writing(tmp_path) as run:
        run.tap("early", np.nan, step=4, seq=100)  # sent first, but a later step
        for seq, (name, value) in enumerate([("early", 1.0), ("middle", 1.0), ("late", np.nan)]):
            run.tap(name, value, step=3, seq=seq)
        for seq, (name, value) in enumerate([("early", 1.0), ("middle", -np.inf), ("late", np.nan)]):
            run.tap(name, value, step=3, replica=1, seq=seq + 40)
    first = capture.open(tmp_path).first_nonfinite()
    assert (first.name, first.step, first.replica, first.value) == ("middle", 3, 1, -np.inf)


def test_first_nonfinite_passes_over_allowed_records_and_on_request_skipped_ones(tmp_path):
    with writing(tmp_path) as run:
        run.tap("mask", -np.inf, step=0, nonfinite=NonFinite.ALLOWED)
        run.tap("scaled", np.inf, step=1, nonfinite=NonFinite.SKIPPED)
        run.tap("real", np.array([np.nan]), step=2, stats=True)
    run = capture.open(tmp_path)
    assert run.first_nonfinite().name == "scaled"
    assert run.first_nonfinite(skipped=False).stats["nans"] == 1
    assert run.index()["nonfinite"].tolist() == ["allowed", "skipped", "found"]


@pytest.mark.parametrize("huge", [10**30, 1e30, [1, -(10**30)], slice(10**30), range(0, 10**30, 7)])
def test_a_number_that_no_record_can_have_is_explained(tmp_path, huge):
    with writing(tmp_path) as recorder:
        recorder.tap("x", 1)
    run = capture.open(tmp_path)
    for read in (lambda: run.index(call=huge), lambda: run["x"].sel(step=huge)):
        with pytest.raises(ValueError, match="too large"):
            read()
    assert len(run.index(replica=slice(-(2**62), 2**62, 2**61))) == 1
