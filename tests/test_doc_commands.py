"""The shell commands in the docs run as they are written, except those that need a cloud or a TPU."""

import re
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from served import viewing
from shell import ROOT, as_typed, commands
from synthetic import writing

import capture
from capture._cli import main

TRAIN = """
import argparse
import keras
import numpy as np
import pytest

flags = argparse.ArgumentParser()
flags.add_argument("--epochs", type=int)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="d")])
model.compile("sgd", "mse")
model.fit(np.eye(2), np.ones(2), epochs=flags.parse_args().epochs, verbose=0)
"""
#: `test_install.py`, `use_cases/test_examples.py` and `deploy/` cover what can run of the first and last.
PAGES = {"README.md", "cli.md", "report.md", "strategies.md", "deploy.md"}


def test_no_other_page_has_commands():
    assert {page.name for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")] if commands(page)} == PAGES


def test_the_checks_for_ci(tmp_path):
    values = np.random.default_rng(0).normal(size=(60, 4, 8)).astype("f4")
    for name, factor in (("reference", 1), ("nightly", 1.0005)):
        with writing(tmp_path / "runs" / name) as run:
            run.taps("head/output", values * factor)
            run.taps("base/kernel", values[:1].repeat(60, 0))
    for command in commands("docs/reference/cli.md")[:2]:
        as_typed(command, tmp_path)
    # They pass only thanks to their flags.
    nightly, reference = (str(tmp_path / "runs" / name) for name in ("nightly", "reference"))
    assert (main(["check", nightly]), main(["diff", reference, nightly])) == (1, 1)


@pytest.mark.slow
def test_recording_a_script_and_its_report(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    for command in [*commands("docs/reference/cli.md")[2:], *commands("docs/guides/report.md")]:
        if command.startswith("capture view "):  # it runs until Ctrl-C
            with viewing(tmp_path / command.split()[2], *command.split()[3:]) as url:
                assert b"d/output" in build_opener(ProxyHandler({})).open(f"{url}summary").read()
        else:
            as_typed(command, tmp_path)
    assert list(capture.open(tmp_path / "runs" / "a").stats("d/kernel/grad")["epoch"]) == [0, 1, 2]
    for page in ("a.html", "report.html"):
        assert "d/output" in (tmp_path / page).read_text()


@pytest.mark.slow
def test_the_accelerator_check(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    on_any_machine, _on_a_tpu = commands("docs/guides/strategies.md")
    printed = as_typed(on_any_machine.partition("#")[0] + " --steps 3 --rounds 1", tmp_path)
    assert printed.count("Exact on") == len(re.findall(r"all values +[+-]\d+%", printed)) == 2
