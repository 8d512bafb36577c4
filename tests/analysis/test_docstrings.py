"""Each public way to read a run is documented with its arguments, its result and an example that runs."""

import doctest
import inspect
import shutil

import numpy as np
import pytest
from synthetic import writing

import capture


def public_callables():
    kinds = ("Diff", "Difference", "Finding", "Findings", "Run")
    for name in (*kinds, "check", "diff", "export", "open", "report", "seal"):
        yield name, getattr(capture, name)
    for name, member in vars(capture.Run).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            yield f"Run.{name}", member


CALLABLES = dict(public_callables())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The runs that the examples name."""
    folder = tmp_path_factory.mktemp("runs")
    for name in ("a", "diverged"):
        with writing(folder / name) as run:
            for step, loss in enumerate([4, 2, 1]):
                output = np.arange(8, dtype="f4").reshape(4, 2) + 10 * step
                if (name, step) == ("diverged", 2):
                    output[0, 0] = np.nan
                run.tap("dense/output", output, step=step, dims=("example", "unit"), role="output")
                run.tap("batch/loss", np.float32(loss), step=step, role="loss")
            if name == "a":
                run.flush()
                shutil.copytree(folder / "a", folder / "crashed")
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "Run.to_ray")) for name in CALLABLES]
)
def test_the_example_prints_what_it_says(name, runs, tmp_path, monkeypatch, request):
    if name == "Run.to_ray":
        request.getfixturevalue("ray_connected")
    shutil.copytree(runs, tmp_path / "runs")
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(CALLABLES[name])
    example = doctest.DocTestParser().get_doctest(text, {"capture": capture}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize("name", CALLABLES)
def test_the_docstring_has_an_example_every_argument_and_the_result(name):
    text = inspect.getdoc(function := CALLABLES[name])
    assert ">>> " in text
    if inspect.isfunction(function):
        signature = inspect.signature(function)
        assert [each for each in signature.parameters if each != "self" and f"{each}: " not in text] == []
        assert signature.return_annotation == "None" or "Returns:" in text
        if "where" in signature.parameters:
            assert "`capture.Run`" in text


def test_the_docstring_of_a_run_lists_every_filter(runs):
    with pytest.raises(TypeError, match="The filters are") as refusal:
        capture.open(runs / "a").index(zzz=0)
    filters = str(refusal.value).rpartition(" are ")[2].rstrip(".").split(", ")
    assert [each for each in filters if f"`{each}`" not in capture.Run.__doc__] == []
