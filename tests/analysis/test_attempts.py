import numpy as np
from synthetic import writing

import capture


def shown(run, name="x", **where):
    return [(record.attempt, record.step) for record in run.records(name, **where)]


def test_each_step_shows_its_latest_attempt(tmp_path):
    with writing(tmp_path, clean=False) as run:
        run.taps("x", np.zeros(6))
        run.tap("sometimes", np.nan, step=4)
    with writing(tmp_path, if_exists="resume") as run:
        assert (run.transport.attempt, run.transport.next_steps) == (1, {"train": 6})
        run.taps("x", np.ones(4), step=[3, 4, 5, 6])
    run = capture.open(tmp_path)
    assert shown(run) == [(0, 0), (0, 1), (0, 2), (1, 3), (1, 4), (1, 5), (1, 6)]
    assert run["x"].values.tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert (shown(run, "sometimes"), run.first_nonfinite()) == ([], None)
    assert (run.attempts, run.complete) == (2, True)

    everything = capture.open(tmp_path, attempt="all")
    assert shown(everything, step=4) == [(0, 4), (1, 4)]
    assert everything["x"].sel(attempt=0).size == 6
    assert everything.first_nonfinite().name == "sometimes"


def test_validation_is_replaced_only_with_the_training_step_that_it_followed(tmp_path):
    with writing(tmp_path) as run:
        for step in range(4):
            run.tap("x", 0.0, step=step)
            run.tap("x", 0.0, mode="eval", step=step, train_step=step)
    with writing(tmp_path, if_exists="resume") as run:
        assert run.transport.next_steps == {"train": 4, "eval": 4}
        for count, step in enumerate([3, 4]):
            run.tap("x", 0.0, step=step)
            run.tap("x", 0.0, mode="eval", step=count, train_step=step)
    found = [(r.attempt, r.train_step) for r in capture.open(tmp_path).records("x", mode="eval")]
    assert found == [(0, 0), (0, 1), (0, 2), (1, 3), (1, 4)]


def test_a_tap_that_counts_its_own_steps_replaces_only_its_own(tmp_path):
    with writing(tmp_path) as run:
        run.taps("x", np.zeros(3), mode="other")
        run.taps("y", np.zeros(2), mode="other")
    with writing(tmp_path, if_exists="resume") as run:
        run.taps("x", np.zeros(1), mode="other")
    run = capture.open(tmp_path)
    assert (sorted(shown(run)), shown(run, "y")) == ([(0, 1), (0, 2), (1, 0)], [(0, 0), (0, 1)])
