"""Several backward passes through one tap are stored, chosen and judged apart."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from private import main
from synthetic import writing

import capture


def record(path, second=24.0):
    with writing(path) as run:
        for step in range(2):
            run.tap("h", np.array([3.0]), step=step, role="tap")
            run.tap("g/grad", np.array([1.0]), step=step, role="tap_grad")
            for backward, value in enumerate([6.0, second] if second else [6.0]):
                run.tap("h/grad", np.array([value]), step=step, backward=backward, role="tap_grad")
    return capture.open(path)


def test_it_is_a_key_and_a_filter(path, capsys):
    run = record(path)
    assert [(r.backward, r.value.item()) for r in run.records("h/grad", step=0)] == [(0, 6), (1, 24)]
    assert run.index("h/grad")["backward"].tolist() == [0, 1, 0, 1]
    assert run.stats("h/grad", by="backward")["mean"].tolist() == [6, 24]
    assert run["h/grad"].sel(backward=1).values.tolist() == [[24], [24]]
    assert run.to_pandas("h/grad", backward=0)["value"].tolist() == [6, 6]
    assert main(["show", str(path), "h/grad", "--backward", "1", "--step", "0", "--json"]) == 0
    assert [(r["backward"], r["value"]) for r in json.loads(capsys.readouterr().out)] == [(1, [24])]


def test_exports_name_the_pass(path, tmp_path):
    run = record(path)
    for values in (False, True):
        file = capture.export(run, tmp_path / "a.csv", taps="h/grad", values=values, step=0)
        assert pd.read_csv(file)["backward"].tolist() == [0, 1]
    with np.load(capture.export(run, tmp_path / "a.npz", backward=1)) as file:
        assert (file["h/grad"].tolist(), file["h/grad#index"]["backward"].tolist()) == ([24, 24], [1, 1])
    (events,) = capture.export(run, tmp_path / "logs", format="tensorboard").glob("train/*")
    assert events.read_bytes().count(b"h/grad (backward 1)") == 2


def test_examples_and_arithmetic_ask_for_a_pass(path):
    run = record(path)
    h, gradient = run["h"], run["h/grad"]
    for mix in (lambda: h * gradient, lambda: gradient * h, lambda: run.examples(["h", "h/grad"])):
        with pytest.raises(ValueError, match=r"several backward passes.*backward=0"):
            mix()
    for backward, value in enumerate([6, 24]):
        product = h * gradient.sel(backward=backward)
        assert (product.values.tolist(), product.backward.values.tolist()) == (
            [[3 * value]] * 2,
            [backward] * 2,
        )
        lined = run.examples(["h", "h/grad"], backward=backward)
        assert [lined[name].values.tolist() for name in ("h", "h/grad", "backward")] == [
            [expected] * 2 for expected in (3, value, backward)
        ]
    assert (gradient.sel(backward=1) - gradient.sel(backward=0)).values.tolist() == [[18], [18]]
    with pytest.raises(KeyError, match="No record of 'g/grad' matches"):
        run.examples(["g/grad", "h/grad"], backward=1)


def test_diff_compares_pass_with_pass(tmp_path):
    a, b, c = (record(tmp_path / str(second), second) for second in (24.0, 25.0, None))
    first = capture.diff(a, b).first
    assert (first.backward, first.message) == (1, "1 of 1 elements differ, most at [0]: 24.0 and 25.0.")
    assert "backward 1: Only the first run has this backward pass" in str(capture.diff(a, c).first)


def test_checks_and_the_report_keep_passes_apart(path, tmp_path):
    noise = np.random.default_rng(0).normal(size=(30, 4, 3))
    with writing(path) as run:
        run.taps("a/grad", noise, role="tap_grad")
        run.taps(
            "a/grad", noise * np.where(np.arange(30) < 9, 1, 1e3)[:, None, None], role="tap_grad", backward=1
        )
        for backward in range(2, 6):  # of other losses, whose size says nothing of the first two
            run.taps("a/grad", 1e4 * noise, role="tap_grad", backward=backward)
    (finding,) = capture.check(path)
    assert (finding.rule, finding.name, finding.step, finding.backward) == (
        "exploding-gradient",
        "a/grad",
        9,
        1,
    )
    page = capture.report(path, tmp_path / "report.html").read_text()
    labels = ["a/grad", *(f"a/grad (backward {backward})" for backward in (1, 2, 3))]
    assert re.findall(r'"name":"([^"]*)","role":"gradient"', page) == labels
    assert '"rule":"exploding-gradient","name":"a/grad (backward 1)"' in page


def test_format_1_has_one_pass_also_beside_format_2(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "capture/store/format_1", tmp_path / "run")
    assert set(capture.open(path).index()["backward"]) == {0}
    with writing(path, if_exists="resume") as run:
        run.tap("embedding/grad", np.float32(1), step=8, backward=1, role="weight_grad")
    run = capture.open(path)
    assert [r.backward for r in run.records("embedding/grad")] == [0, 1]
    assert len(run.index(backward=0)) == len(run.index()) - 1
