"""The page on how it works names real files, and its stage and its rule work as new files in their folders."""

import re
import subprocess
import sys
from pathlib import Path

import private

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/reference/architecture.md").read_text()
NEGATE = """
from dataclasses import replace
from capture._runtime.stages import Stage

class Negate(Stage):
    order = 25

    @staticmethod
    def is_needed(context):
        return context.options.job == "negate"

    def process(self, drained):
        drained.blocks = [b._replace(block=replace(b.block, values=-b.block.values)) for b in drained.blocks]
"""
PROGRAM = """
import pytest, tensorflow as tf
import capture, private

private.STAGE_FOLDERS.append("stages")
private.RULE_FOLDERS.append("rules")
with pytest.warns(capture.CaptureWarning) as said, capture.session("plain"):
    capture.tap("small", tf.constant(2.0))
    capture.tap("large", tf.range(1e6))
assert [str(one.message) for one in said] == ["Each record of 'large' takes more than 1 MiB."]
assert [(found.rule, found.name) for found in capture.check("plain")] == [("too-large", "large")]

with capture.session("negated", job="negate"):
    capture.tap("small", tf.constant(2.0))
assert [capture.open(run)["small"].values.tolist() for run in ("plain", "negated")] == [[2], [-2]]
"""


def test_each_file_and_folder_that_it_names_exists():
    names = re.findall(r"`([\w./]+(?:\.py|/))`", PAGE)
    missing = [name for name in names if not ((ROOT / name).exists() or (ROOT / "capture" / name).exists())]
    assert len(names) > 50
    assert missing == ["analysis.py"]  # the user's own


def test_a_stage_or_a_rule_is_one_new_file(tmp_path):
    """In a new process, since a stage that has been imported is in every later session."""
    stage, rule = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
    for name, text in {"stages/large": stage, "stages/negate": NEGATE, "rules/size": rule}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text(text)
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=tmp_path,
        env=private.environment(),
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
