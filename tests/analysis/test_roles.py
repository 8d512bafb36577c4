"""A tap with a stored role is judged by that, whatever it is called."""

import numpy as np
import pytest
from synthetic import writing

import capture

STEPS = 60
POSITIONS = np.arange(6)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(STEPS, *shape)).astype("f4")


def always(value):
    return np.stack([value] * STEPS)


def found(path, *checks):
    return [(one.rule, one.name) for one in capture.check(path, checks or True)]


@pytest.mark.parametrize("role", ["tap", "tap_grad", "output", None])
def test_no_name_exempts_a_tap(path, role):
    names = ["encoder/mean", "count", "a/kernel", "a/update"]
    with writing(path) as run:
        for name in names:
            run.taps(name, np.zeros((STEPS, 3), "f4"), role=role)
    assert found(path, "all-zero") == [("all-zero", name) for name in names if role]


def test_a_hand_made_loss_gets_the_rules_of_a_loss_too(path):
    with writing(path) as run:
        run.taps("sure", 1 / (1 + np.exp(-9 * np.sign(noise(32, 1)))), role="tap")  # the model's last sigmoid
        run.taps("loss", 2 + 0.01 * noise(), role="tap")
        run.taps("aux_loss", always(np.float32([2, 3])), role="tap")
    assert found(path) == [("unchanging", "aux_loss"), ("stalled-loss", "loss"), ("stalled-loss", "aux_loss")]


def test_the_name_of_a_layer_or_a_weight_confuses_nothing(path):
    with writing(path) as run:
        run.taps("batch/loss/output", noise(4, 3), role="output")
        run.taps("loss/output/main_loss", noise(4), role="output")
        run.taps("a/grad", always(np.full(3, 1e7, "f4")), role="non_trainable")
        run.taps("seeds/kernel", np.zeros((STEPS, 2), "u4"), role="non_trainable")
        for name in ("d/w", "d/mean", "batch/x/kernel", "d/input", "d/loss"):
            run.taps(name, always(noise(3, 3)[0] / 4), role="weight")
    assert found(path) == [
        ("unchanging", n) for n in ("d/w", "d/mean", "batch/x/kernel", "d/input", "d/loss")
    ]


@pytest.mark.parametrize("stats", [False, True])
def test_a_bias_is_told_from_a_kernel_by_its_shape(path, stats):
    kernels = {
        "a/lora_kernel_a": (8, 2),
        "b/beta": (8, 8),
        "c/w": (16, 1),
        "query/w": (8, 2, 4),
        "gru/k": (5, 9),
    }
    biases = {"a/kernel": (8,), "query/b": (2, 4), "gru/bias": (2, 9), "n/gamma": (3, 4), "n/beta": (3, 4)}
    with writing(path) as run:
        for name, shape in (kernels | biases).items():
            run.taps(name, 9 * noise(*shape), role="weight", stats=stats)
            run.taps(f"{name}/update", 9 * noise(*shape, seed=1), role="update", stats=stats)
    assert found(path, "poor-initialization") == [("poor-initialization", name) for name in kernels]
    assert found(path, "update-ratio") == [("update-ratio", f"{name}/update") for name in kernels]


@pytest.mark.parametrize("stats", [False, True])
def test_positions_may_stay_the_same_and_a_batch_may_not(path, stats):
    positions = [
        POSITIONS,
        POSITIONS[None],
        np.tile(POSITIONS + 2, (4, 1)),
        np.tile(POSITIONS[:, None], (1, 4)),
    ]
    batches = [np.arange(24).reshape(4, 6), np.array([[5, 0, 0, 1, 5, 5]]), POSITIONS.astype("f4")]
    batches += [POSITIONS[[3, 1, 2, 0, 5, 4]]] * (not stats)  # its statistics are those of positions
    with writing(path) as run:
        for number, value in enumerate(positions):
            run.taps(f"positions{number}/input", always(value), role="input", stats=stats)
        for number, value in enumerate(batches):
            run.taps(f"tokens{number}/input", always(value), role="input", stats=stats)
        run.taps("batch/x", always(POSITIONS), role="x", stats=stats)
    expected = [*(f"tokens{number}/input" for number in range(len(batches))), "batch/x"]
    assert found(path) == [("unchanging", name) for name in expected]


def test_a_role_from_a_later_attempt_holds_for_the_tap(path):
    for role, first in ((None, 0), ("tap", STEPS)):
        with writing(path, if_exists="resume") as run:
            run.taps("mean", np.zeros((STEPS, 3), "f4"), role=role, step=first + np.arange(STEPS))
    assert found(path, "all-zero") == [("all-zero", "mean")]


def test_diff_puts_replicas_together_by_role(tmp_path):
    for replicas in (1, 2):
        with writing(tmp_path / str(replicas)) as run:
            for replica in range(replicas):
                run.tap("w", np.ones(3), role="weight", replica=replica)
                run.tap("w/grad", np.ones(3) / replicas, role="tap_grad", replica=replica)
                run.tap(
                    "a/kernel", np.array_split(np.arange(4.0), replicas)[replica], role="tap", replica=replica
                )
    result = capture.diff(tmp_path / "1", tmp_path / "2")
    assert (result.first, result.compared) == (None, 3)
