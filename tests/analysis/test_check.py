"""`capture.check` on made-up runs, where the step of each fault is known. See also test_check_training.py."""

import numpy as np
import pytest
from private import LiveCheck, NonFinite
from synthetic import writing

import capture

LONG = 20_000


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def found(run, *checks, **options):
    return [(one.rule, one.name, one.step) for one in capture.check(run, checks or True, **options)]


def test_the_first_step_is_exact_in_a_run_too_long_to_hold_each_step(tmp_path):
    dead, small, spike, still = np.abs(noise(LONG, 4)), noise(LONG, 4), noise(LONG, 4), noise(LONG, 4)
    dead[11_111:] = 0
    small[12_345:] *= 1e-9
    spike[7_777] = 1e5
    still[15_003:] = still[15_003]
    with writing(tmp_path) as run:
        run.taps("a/output", dead, stats=True)
        run.taps("a/kernel/grad", small, stats=True)
        run.taps("b/kernel/grad", spike, stats=True)
        run.taps("b/kernel", still / 4, stats=True)
    assert found(tmp_path) == [
        ("exploding-gradient", "b/kernel/grad", 7_777),
        ("dead-units", "a/output", 11_111),
        ("all-zero", "a/output", 11_111),
        ("vanishing-gradient", "a/kernel/grad", 12_345),
        ("unchanging", "b/kernel", 15_003),
    ]


def test_drift_is_traced_to_its_step_across_workers(tmp_path):
    weights = noise(LONG, 4) / 4
    with writing(tmp_path) as run:
        for replica in range(3):
            own = weights.copy()
            own[9_876:] += 0.01 * (replica == 2)
            run.taps("d/kernel", own, replica=replica, worker=replica, stats=True)
            run.taps(
                "bn/moving_mean", noise(LONG, 4, seed=replica), replica=replica, worker=replica, stats=True
            )
    assert found(tmp_path) == [("replica-drift", "d/kernel", 9_876)]


def test_only_the_replicas_that_share_data_are_named(tmp_path):
    with writing(tmp_path) as run:
        for replica, seed in enumerate([0, 1, 2, 1]):
            run.taps("batch/x", noise(10, 8, 3, seed=seed), replica=replica)
    (finding,) = capture.check(tmp_path)
    assert finding.rule == "duplicate-data"
    assert "Replicas 1, 3 " in finding.message


def test_what_looks_like_a_fault_and_is_none(tmp_path):
    rng = np.random.default_rng(0)
    sure = np.eye(3, dtype="f4")[rng.integers(0, 3, (100, 32))] * 0.997 + 0.001
    fading = np.logspace(0, -12, 100, dtype="f4")[:, None]
    with writing(tmp_path) as run:
        for replica in range(2):
            one_hot = np.eye(200, dtype="f4")[rng.integers(0, 200, (100, 8))]
            options = {"replica": replica}
            run.taps("batch/x", one_hot, **options)
            run.taps("codes", one_hot, stats=True, **options)
            run.taps("padding", (rng.random((100, 32, 9)) < 0.9).astype("f4"), **options)
            run.taps("mask", np.full((100, 4), -np.inf, "f4"), nonfinite=NonFinite.ALLOWED, **options)
            run.taps("head/output", sure, **options)
            run.taps("last/output", 1 / (1 + np.exp(-9 * np.sign(noise(100, 32, 1)))), **options)
            run.taps("a/kernel/grad", noise(100, 9) * fading, **options)  # converged
            run.taps("b/kernel/grad", noise(100, 9) * fading, **options)
            run.taps("key/bias/grad", noise(100, 9) * 1e-20, **options)
            run.tap("c/kernel/grad", np.float32([np.inf, 1]), nonfinite=NonFinite.SKIPPED, **options)
            run.taps("batch/loss", 0.5 + 0.01 * noise(100) + (np.arange(100) < 2), **options)
            run.taps("frozen/kernel", np.tile(noise(9) / 4, (100, 1)), mode="predict", **options)
    assert found(tmp_path) == []


def test_the_first_nan_is_the_finding_and_not_all_that_follow(tmp_path):
    with writing(tmp_path) as run:
        for step in range(4):
            run.tap("z", np.float32([1, np.nan if step >= 2 else 0, np.inf if step >= 2 else 0]), step=step)
            run.tap("a", np.float32(np.nan if step >= 2 else step), step=step)
    (finding,) = capture.check(tmp_path)
    assert (finding.rule, finding.name, finding.step) == ("non-finite", "z", 2)
    assert "1 NaN and 1 Inf among 3 elements" in finding.message
    assert finding.advice in str(finding)


def test_dead_units_are_counted_where_values_were_kept(tmp_path):
    values = np.maximum(noise(30, 32, 20), 0)
    values[..., 3:] = 0
    with writing(tmp_path) as run:
        run.taps("dead/output", values)
        run.taps("sparse/output", np.maximum(noise(30, 32, 20) - 1.5, 0))
    (finding,) = capture.check(tmp_path)
    assert finding.name == "dead/output"
    assert finding.message.startswith("17 of 20 units")


def test_an_empty_run_and_one_of_odd_values_have_no_findings(tmp_path):
    with writing(tmp_path / "empty"):
        pass
    with writing(tmp_path / "odd") as run:
        for name in ("a/output", "a/kernel", "a/kernel/grad", "a/kernel/update", "batch/loss", "batch/x"):
            run.taps(name, np.zeros((60, 0, 3), "f4"))
        run.taps("words", np.array([[b"a", b"b"]] * 60, object))
    assert found(tmp_path / "empty") == found(tmp_path / "odd") == []


@pytest.fixture
def zeros(tmp_path):
    with writing(tmp_path) as run:
        run.taps("x[0]", np.zeros((30, 2), "f4"))
        run.taps("y", np.zeros((30, 2), "f4"))
    return tmp_path


def test_findings_can_be_ignored_by_rule_and_tap(zeros):
    assert found(zeros, ignore="all-zero:x[0]") == found(zeros, ignore=["*:x*"]) == [("all-zero", "y", 0)]
    assert found(zeros, ignore="all_zero") == []


def test_the_findings_of_a_function_can_be_ignored_too(zeros):
    def own(run):
        return [capture.Finding("Too_Large", name, 0, "") for name in ("a", "b")]

    assert [finding.name for finding in capture.check(zeros, [own], ignore="Too_Large:a")] == ["b"]
    assert capture.check(zeros, ["all", own], ignore=["all_zero", "Too_Large"]) == []


def test_a_plain_function_is_a_check(zeros):
    def short(run):
        if len(run.index("y")) < 100:
            yield capture.Finding("short", "y", 29, "It ends early.")

    assert found(zeros, short) == [("short", "y", 29)]
    assert [rule for rule, *_ in found(zeros, "all", short, lambda run: None)] == [
        "all-zero",
        "all-zero",
        "short",
    ]
    with pytest.raises(TypeError, match=r"capture\.Finding"):
        capture.check(zeros, lambda run: "bad")


def test_bad_checks_are_refused_before_the_run_is_opened():
    with pytest.raises(ValueError, match="Did you mean 'dead-units'"):
        capture.check("nowhere", ["dead-unit"])
    with pytest.raises(ValueError, match="no rule 'frozen'"):
        capture.check("nowhere", ignore="frozen:a")
    with pytest.raises(TypeError, match="rule's name or a function"):
        LiveCheck("nowhere", [3], None)


def test_damaged_values_are_an_error_that_names_the_file(tmp_path):
    with writing(tmp_path) as run:
        run.taps("big", noise(30, 1000))
    (chunk,) = tmp_path.glob("values/**/c.*")
    chunk.unlink()
    with pytest.raises(capture.StoreError, match=str(chunk)):
        capture.check(tmp_path)


def test_a_live_check_reports_each_finding_once(tmp_path):
    with writing(tmp_path) as run:
        poll = LiveCheck(tmp_path, True, None)
        assert poll() == []
        for first, expected in ((0, []), (100, ["all-zero"]), (200, [])):
            run.taps("x", np.zeros((100, 2), "f4"), step=np.arange(first, first + 100))
            run.flush()
            assert [finding.rule for finding in poll()] == expected
        run.tap("y", np.float32(np.nan), step=300)
        run.flush()
        assert [(finding.rule, finding.step) for finding in poll()] == [("non-finite", 300)]
        assert poll() == []


def test_a_live_check_reads_no_value_twice(tmp_path):
    with writing(tmp_path) as run:
        poll = LiveCheck(tmp_path, ["non-finite"], None)
        run.taps("big", noise(40, 100_000))
        run.flush()
        assert poll() == []
        first = min(tmp_path.glob("values/**/c.*"))
        first.write_bytes(b"reading this again would fail")
        run.tap("y", np.float32(np.inf), step=40)
        run.flush()
        assert [finding.name for finding in poll()] == ["y"]


def test_a_live_check_passes_over_the_fault_that_ended_an_earlier_attempt(tmp_path):
    with writing(tmp_path, clean=False) as run:
        run.taps("x", np.float32([1, 2, 3, np.nan]))
    with writing(tmp_path, if_exists="resume") as run:
        poll = LiveCheck(tmp_path, True, None)
        run.tap("x", np.float32(2), step=1)
        run.flush()
        assert poll() == []
        run.tap("x", np.float32(np.inf), step=9)
        run.flush()
        assert [finding.step for finding in poll()] == [9]


def test_a_live_check_outlives_a_function_that_raises(tmp_path):
    def broken(run):
        return 1 / 0

    with writing(tmp_path) as run:
        poll = LiveCheck(tmp_path, [broken, "non-finite"], None)
        run.tap("x", np.float32(1))
        run.flush()
        with pytest.warns(capture.CaptureWarning, match="broken raised ZeroDivisionError"):
            assert poll() == []
        run.tap("x", np.float32(np.nan), step=1)
        run.flush()
        assert len(poll()) == 1


@pytest.mark.parametrize(
    ("value", "rows"),
    [
        (np.float32([[1, 2], [np.nan, 0], [3, 4], [5, np.inf]]), (1, 3)),
        (capture.Ragged(np.float32([1, 2, np.nan]), (np.array([0, 2, 2, 3]),)), (2,)),
        (capture.Sparse(np.array([[4], [7]]), np.float32([[1, 2], [np.inf, 0]]), (9, 2)), (7,)),
        (np.float32(np.nan), ()),
    ],
)
def test_a_non_finite_finding_names_its_record_and_rows(tmp_path, value, rows):
    with writing(tmp_path / "run") as run:
        run.tap("x", value, step=5, replica=1, call=2)
    (finding,) = capture.check(tmp_path / "run")
    assert (finding.step, finding.replica, finding.call, finding.rows) == (5, 1, 2, rows)


def test_an_exploding_gradient_names_its_replica(tmp_path):
    values = np.ones((3, 30, 4), "f4")
    values[1, 20] = 1e5
    with writing(tmp_path / "run") as run:
        for replica in range(3):
            run.taps("d/kernel/grad", values[replica], replica=replica)
    (finding,) = capture.check(tmp_path / "run", ["exploding-gradient"])
    assert (finding.step, finding.replica) == (20, 1)
