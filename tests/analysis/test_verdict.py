"""The verdict of `capture.check` on made-up runs: causes and symptoms, what was not judged, and the words for it."""

import json
import pickle

import numpy as np
import pytest
from private import main
from synthetic import writing

import capture

STEPS = 100


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def healthy(run, prefix="", steps=STEPS, first=0):
    options = {"step": first + np.arange(steps), "stats": True}
    falling = np.linspace(2, 0.2, steps, dtype="f4")[:, None] + 0.01 * noise(steps, 8)
    run.taps(f"{prefix}batch/loss", falling, role="loss", **options)
    run.taps(f"{prefix}a/kernel/grad", noise(steps, 4, 4), role="weight_grad", **options)


def described(run, *models):
    line = {"source": "/code/train.py:3", "code": "Dense(4, 'relu')"}
    layers = [
        {"path": path, "type": "Dense", "base": "Dense", "activation": "relu", "line": line} for path in "abc"
    ]
    run.transport.post(
        {"models": [{"name": name, "prefix": prefix, "layers": layers} for name, prefix in models]}
    )


def test_a_run_is_healthy_only_if_its_loss_and_gradients_were_judged(tmp_path):
    with writing(tmp_path / "both") as run:
        healthy(run)
    with writing(tmp_path / "short") as run:
        healthy(run, steps=10)
    with writing(tmp_path / "outputs") as run:
        run.taps("a/output", noise(STEPS, 4), role="output")
    both, short, outputs = (capture.check(tmp_path / name) for name in ("both", "short", "outputs"))
    assert both == short == outputs == []
    assert (both.verdict, short.verdict, outputs.verdict) == ("healthy", "unknown", "unknown")
    assert "stalled-loss" in both.judged
    assert "stalled-loss" not in both.unjudged
    assert short.unjudged["vanishing-gradient"] == "It needs 20 training steps, and has 10. Train for longer."
    assert outputs.unjudged["stalled-loss"] == 'The run has no loss. Record it with what="health".'
    assert capture.check(tmp_path / "both", "dead-units").verdict == "unknown"

    (tmp_path / "both/workers/0-0.json").unlink()
    with pytest.warns(capture.CaptureWarning, match="missing"):
        assert str(capture.check(tmp_path / "both")).startswith(
            "Unknown: no findings, but files are missing."
        )


@pytest.fixture
def erased(path):
    """Updates that are far too large kill two layers."""
    outputs = np.abs(noise(STEPS, 8, 4))
    outputs[5:] = 0
    with writing(path) as run:
        described(run, ("net", ""))
        for layer in "bc":
            run.taps(f"{layer}/output", outputs, role="output", stats=True)
        run.taps("a/kernel", noise(STEPS, 4, 4) / 4, role="weight", stats=True)
        run.taps("a/kernel/update", noise(STEPS, 4, 4, seed=1) / 4, role="update", stats=True)
    return path


def test_a_cause_comes_first_and_its_symptoms_point_to_it(erased):
    cause, *symptoms = findings = capture.check(erased)
    assert (cause.rule, cause.layer, cause.model, cause.cause) == ("update-ratio", "a", "net", None)
    assert {(one.rule, one.layer, one.source) for one in symptoms} == {
        (rule, layer, "/code/train.py:3") for rule in ("dead-units", "all-zero") for layer in "bc"
    }
    assert all(one.cause is cause for one in symptoms)
    assert pickle.loads(pickle.dumps(findings)).verdict == findings.verdict == "faulty"

    headline, first, line, advice, folded = str(findings).splitlines()
    assert headline == "Faulty: 1 cause, and 4 findings that follow from it."
    assert first.startswith("update-ratio in 'a': each step changes")
    assert (line, advice) == ("  train.py:3  Dense(4, 'relu')", f"  {cause.advice}")
    assert folded == "  It leads to: dead-units (2), all-zero (2)."


def test_symptoms_stand_alone_once_their_cause_is_ignored(erased):
    findings = capture.check(erased, ignore="update-ratio")
    assert [one.rule for one in findings if one.cause is None] == ["dead-units"]
    assert str(findings).startswith(
        "Faulty: 1 finding with no known cause, and 3 findings that follow from it."
    )


@pytest.mark.parametrize(
    ("steps", "dead", "rules"),
    [(100, False, []), (200, False, ["stalled-loss"]), (100, True, ["dead-units", "stalled-loss"])],
)
def test_a_flat_loss_is_a_fault_once_it_has_lasted_or_has_a_cause(path, steps, dead, rules):
    with writing(path) as run:
        run.taps("batch/loss", 2 + 0.01 * noise(steps, 8), role="loss", stats=True)
        run.taps("a/kernel/grad", noise(steps, 4, 4), role="weight_grad", stats=True)
        run.taps("a/output", np.abs(noise(steps, 8, 4)) * (not dead), role="output", stats=True)
    findings = capture.check(path)
    assert [one.rule for one in findings if one.rule != "all-zero"] == rules
    if not rules:
        assert findings.verdict == "unknown"
        assert "stalled-loss" not in findings.judged
        headline, doubt, *_ = str(findings).splitlines()
        assert headline == "Unknown: there is a sign of a fault, but it may be harmless."
        assert doubt.startswith("In doubt: stalled-loss in 'batch/loss': it has not fallen")
        assert "after 100 steps that may be a slow start" in findings._repr_html_()


def test_what_began_later_is_no_cause(path):
    gradients = noise(STEPS, 4)
    gradients[50] = 1e5
    with writing(path) as run:
        run.taps("a/output", np.zeros((STEPS, 4), "f4"), role="output")
        run.taps("b/kernel/grad", gradients, role="weight_grad")
    roots = [(one.rule, one.layer) for one in capture.check(path) if one.cause is None]
    assert roots == [("dead-units", "a"), ("exploding-gradient", "b")]


def test_the_command_folds_symptoms_unless_all_are_wanted(erased, capsys):
    def check(*flags):
        assert main(["check", str(erased), *flags]) == 1
        return capsys.readouterr().out

    assert check().startswith(f"{capture.check(erased)}\n")
    assert "dead-units in 'c/output' at step 5" in check("--all")
    result = json.loads(check("--json"))
    assert (result["verdict"], [one["cause"] for one in result["findings"]]) == ("faulty", [None, 0, 0, 0, 0])


def test_each_model_gets_a_verdict(path):
    with writing(path) as run:
        described(run, ("first", ""), ("second", "model_1/"), ("third", "model_2/"))
        healthy(run)
        healthy(run, "model_1/", first=STEPS)
        run.taps("model_1/b/output", np.float32([np.nan]), step=[150], role="output")
        healthy(run, "model_2/", steps=5, first=2 * STEPS)
    findings = capture.check(path)
    verdicts = {name: one.verdict for name, one in findings.models.items()}
    assert verdicts == {"first": "healthy", "model_1": "faulty", "model_2": "unknown"}
    assert [(one.rule, one.model, one.layer) for one in findings] == [("non-finite", "model_1", "b")]
    assert str(findings).startswith("3 models: 1 faulty, 1 healthy, 1 unknown.\nModel 'first'. Healthy")
    assert capture.check(path, ignore="non-finite").verdict == "unknown"


def test_a_description_that_is_damaged_is_an_error_that_names_its_file(path):
    with writing(path) as run:
        healthy(run)
        run.transport.post({"models": [{"name": "net", "layers": [{"path": 3}]}]})
    with pytest.raises(capture.StoreError, match=r"notices/0-0\.json"):
        capture.check(path)
