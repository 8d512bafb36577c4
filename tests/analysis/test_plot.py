"""`run.plot`, globs in the readers, and how results show in a notebook."""

import browser
import numpy as np
import pytest
from synthetic import writing

import capture

RNG = np.random.default_rng(0)
LOSS = np.linspace(2, 0.1, 2000, dtype="f4")
LOSS[701], LOSS[1503:] = 50, np.nan
GRADIENTS = RNG.normal(size=(2, 40, 5)).astype("f4")
GRADIENTS[1, 30], GRADIENTS[0, 3] = np.nan, 0
MAPS = RNG.normal(size=(2, 3, 2, 5, 5, 5)).astype("f4")  # replica, step, example, y, x, channel
PHOTOS = RNG.integers(0, 256, (2, 4, 6, 3)).astype("u1")
MARKUP = "<img src=x> $a$"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("plot") / "run"
    with writing(path) as run:
        run.taps("batch/loss", LOSS, role="loss")
        run.taps("batch/loss", np.float32([3, 5]), mode="eval", train_step=999, role="loss")
        for number, values in enumerate(GRADIENTS):
            run.taps(f"layer{number}/kernel/grad", values, stats=True)
        for replica, values in enumerate(MAPS):
            run.taps("conv/output", values, replica=replica, role="output")
        run.tap("batch/x", PHOTOS, role="x")
        for name in ("x[01]", "x0", "x1"):
            run.tap(name, np.float32([len(name), 1]))
        run.tap("words", np.array([b"a", b"b"], object))
    return capture.open(path)


def test_a_tap_over_steps_has_its_spike_and_its_first_nan_at_their_steps(run):
    traces = {trace.name: trace for trace in run.plot("batch/loss").data}
    highest = traces["train, highest"]
    assert (highest.x[np.nanargmax(highest.y)], np.nanmax(highest.y)) == (701, 50)
    assert traces["train, NaN or Inf"].x[0] == 1503
    assert (list(traces["validation, mean"].x), list(traces["validation, mean"].y)) == ([999], [4])
    assert run.plot("batch/loss").layout.yaxis.type == "log"
    (exact,) = run.plot("batch/loss", step=slice(690, 710)).data
    np.testing.assert_allclose(exact.y, LOSS[690:711], rtol=1e-4)
    low, high, _ = run.plot("conv/output", replica=1).data
    np.testing.assert_allclose(
        [low.y, high.y], [pick(MAPS[1], (1, 2, 3, 4)) for pick in (np.min, np.max)], 1e-4
    )


def test_several_taps_are_a_map(run):
    colors, marks = run.plot("*/kernel/grad").data
    norms = np.linalg.norm(GRADIENTS, axis=2)
    np.testing.assert_allclose(10**colors.z, np.where(norms, norms, np.nan), rtol=1e-4)
    assert colors.y == ("layer0/kernel/grad", "layer1/kernel/grad")
    assert (marks.z[1, 30], marks.z[0, 3], np.isfinite(marks.z).sum()) == (1, 0, 2)


def test_one_step_is_a_picture_that_says_what_it_leaves_out(run):
    figure = run.plot("conv/output", step=2)
    np.testing.assert_array_equal([one.z for one in figure.data], np.moveaxis(MAPS[0, 2, 0], -1, 0))
    assert figure.layout.title.text == "conv/output at training step 2, replica 0, example 0 of 2"
    np.testing.assert_array_equal(run.plot("conv/output", step=2, replica=1).data[4].z, MAPS[1, 2, 0, ..., 4])
    np.testing.assert_array_equal([one.z for one in run.plot("batch/x").data], PHOTOS)
    assert list(run.plot("x[01]").data[0].y) == [5, 1]
    assert run.plot("layer0/kernel/grad", step=5).data[1].y == pytest.approx([GRADIENTS[0, 5].max()], 1e-4)


def test_what_cannot_be_drawn_is_refused(run):
    for name, where, error, text in (
        ("batch/los", {}, KeyError, "Did you mean 'batch/loss'"),
        ("x0", {"step": 9}, ValueError, "No record of 'x0'"),
        ("x0", {"steps": 9}, TypeError, "Did you mean 'step'"),
        ("words", {}, ValueError, "no numbers"),
        ([], {}, ValueError, "Name the taps"),
    ):
        with pytest.raises(error, match=text):
            run.plot(name, **where)


def test_readers_take_globs_unless_a_tap_has_that_very_name(run):
    for pattern, names in (("x?", {"x0", "x1"}), ("x[01]", {"x[01]"}), (["x[0]", "x*1"], {"x0", "x1"})):
        for reader in (run.index, run.stats, run.histogram, run.overview):
            assert set(reader(pattern)["name"]) == names
        for reader in (run.records, run.follow):
            assert {record.name for record in reader(pattern)} == names
        assert {name for frame in run.scan(pattern) for name in frame["name"]} == names
        assert set(run.examples(pattern)) == names
    for reader in (run.stats, lambda name: list(run.follow(name))):
        with pytest.raises(KeyError, match="y\\*"):
            reader("y*")


def test_a_followed_glob_takes_in_a_tap_that_begins_later(tmp_path):
    with writing(tmp_path) as run:
        run.tap("a/grad", 1.0)
        run.flush()
        records = capture.open(tmp_path).follow("*/grad", poll=0.01)
        assert next(records).name == "a/grad"
        run.tap("b/grad", 1.0, step=1)
        run.tap("b/output", 1.0, step=1)
    assert [record.name for record in records] == ["b/grad"]


@pytest.mark.skipif(browser.find_chromium() is None, reason="Chromium is not on PATH")
def test_results_show_as_text_in_the_themes_colours_and_a_report_works_in_its_frame(tmp_path):
    for folder, value in (("a", 1), ("b", np.nan)):
        with writing(tmp_path / folder) as run:
            run.tap(MARKUP, np.float32([value, 2]))
    findings, report = capture.check(tmp_path / "b"), capture.report(tmp_path / "b", tmp_path / "report.html")
    cause = capture.Cause(1, "Log", "forward", None, "a.py:1", [], f"Step 1: Log.\n  a.py:1  {MARKUP}")
    results = [
        findings,
        findings[0],
        cause,
        capture.diff(tmp_path / "a", tmp_path / "b"),
        capture.open(tmp_path / "a"),
    ]
    outputs = "".join(f"<section>{one._repr_html_()}</section>" for one in results) + report._repr_html_()
    assert (report, report.parent._repr_html_()) == (tmp_path / "report.html", None)
    assert capture.open(tmp_path / "a").plot(MARKUP).layout.title.text.startswith("&lt;img src=x&gt; &#36;a")
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8"><body style="color:rgb(1,2,3)">{outputs}')
    with browser.chromium() as chromium:
        page, requests = chromium.new_page(), []
        page.on("request", lambda request: request.url.startswith("blob:") or requests.append(request.url))
        page.goto(url := (tmp_path / "notebook.html").as_uri())
        assert [MARKUP in text for text in page.locator("section").all_inner_texts()] == [True] * len(results)
        assert page.inner_text("section").startswith(str(findings).splitlines()[0])
        colors = "all => all.map(one => getComputedStyle(one).color)"
        assert set(page.locator("section *:not(table, table *)").evaluate_all(colors)) == {"rgb(1, 2, 3)"}
        frame = page.frame_locator("iframe")
        frame.locator(".finding a").click()
        frame.locator('[aria-label="Record"] .js-plotly-plot').wait_for()
        assert (frame.locator("#heading").inner_text(), requests) == (MARKUP, [url])
