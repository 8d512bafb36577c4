"""A built-in rule takes one new file in `analysis/checks/rules`."""

import sys

import numpy as np
import pytest
from private import RULE_FOLDERS, built_in, main, replace
from synthetic import writing

import capture

NEW_FILE = """
from capture._analysis.checks.rule import rule

@rule(taps=lambda context: context.series(), order=0)
def too_large(context):
    for series in context.series():
        for step in series.trend["first_step"][series.trend["max"] > 100][:1]:
            yield series.finding(step, "It exceeds 100.", "Scale it down.")
"""


@pytest.fixture
def _added(tmp_path, monkeypatch):
    (tmp_path / "size.py").write_text(NEW_FILE)
    replace(monkeypatch, RULE_FOLDERS=[*RULE_FOLDERS, str(tmp_path)])
    built_in.cache_clear()
    yield
    built_in.cache_clear()
    del sys.modules["capture._analysis.checks.rules.size"]


@pytest.mark.usefixtures("_added")
def test_a_new_file_is_run_ordered_chosen_and_ignored_like_the_rest(path):
    with writing(path) as run:
        run.taps("x", np.array([[1, 2], [3, 4], [500, np.nan]]))
    assert [(found.rule, found.step) for found in capture.check(path)] == [
        ("too-large", 2),
        ("non-finite", 2),
    ]
    assert [found.rule for found in capture.check(path, ignore="too-large")] == ["non-finite"]
    assert main(["check", str(path), "--checks", "too-large"]) == 1
