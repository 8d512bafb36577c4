"""The page tells a true story: its verdict, where each link leads, and what it says of a run that is not whole."""

import contextlib
import runpy
import time
from pathlib import Path

import browser
import numpy as np
import pytest
from browser import address, card, opened, point_at, show, table, trace, traces
from private import KeptStep, Ledger, Share, StepInputs, open_files, write_cause, write_step
from served import viewing
from synthetic import writing

import capture

pytestmark = pytest.mark.skipif(browser.find_chromium() is None, reason="Chromium is not on PATH")

RNG = np.random.default_rng(0)
SOURCES = ["file", pytest.param("server", marks=pytest.mark.slow)]
LOSS = RNG.uniform(1, 1.05, (8, 3000)).astype("f4") * np.linspace(2, 1, 3000, dtype="f4")  # replica, step
LOSS[5, 1337] = 90
PHOTOS = RNG.integers(0, 256, (2, 64, 6, 5, 3)).astype("u1")  # replica, example, y, x, channel
MAPS = RNG.normal(size=(2, 16, 16, 16)).astype("f4")


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


@contextlib.contextmanager
def page_of(chromium, source, run):
    file = contextlib.nullcontext(source == "file" and capture.report(run, f"{run}.html").as_uri())
    with file if source == "file" else viewing(run) as url, opened(chromium, url) as page:
        yield page


def click_at(page, title, x, y):
    point_at(page, title, x, y)
    before = page.url
    page.mouse.down()
    page.mouse.up()
    page.wait_for_url(lambda url: url != before)


@pytest.fixture(scope="module", params=SOURCES)
def spiked(chromium, tmp_path_factory, request):
    """A long run on 8 replicas, whose loss jumps once on one of them."""
    path = tmp_path_factory.mktemp("spiked") / "run"
    spreading = np.ones((3000, 4), "f4")
    spreading[2006, :3] = spreading[2007:] = np.nan
    with writing(path) as run:
        for replica, losses in enumerate(LOSS):
            run.taps("batch/loss", losses, replica=replica, role="loss")
        run.taps("late/output", spreading, role="output")
        run.tap("conv/output", MAPS, role="output")
    with page_of(chromium, request.param, path) as page:
        yield page


def test_a_click_on_a_spike_opens_its_step_and_replica(spiked):
    for view, title in (({}, "Loss"), ({"tap": "batch/loss"}, "Values"), ({"tap": "batch/loss"}, "Norm")):
        show(spiked, **view)
        click_at(spiked, title, 1331, 89)  # two pixels beside it, where the point before is nearer along x
        assert (address(spiked)["step"], address(spiked)["replica"]) == ("1337", "5"), title
        assert spiked.inner_text("output") == "90"
    show(spiked)
    spiked.locator(".finding", has_text="loss-spike").get_by_role("link").first.click()
    assert (address(spiked)["step"], address(spiked)["replica"]) == ("1337", "5")


def test_a_count_at_a_step_is_that_steps_and_the_latest_step_is_the_last(spiked):
    show(spiked, tap="late/output")
    assert card(spiked, "Record").get_by_role("status").inner_text() == "Step 2,999"
    assert table(spiked, "Records")[0]["shape"] == "(4)"
    totals = card(spiked, "All records")
    assert f"NaN in all steps\n{3 + 4 * 993:,}\n" in totals.inner_text()
    totals.get_by_role("link", name="step 2,006").click()
    browser.drawn(spiked)
    assert table(spiked, "Records")[0]["NaN"] == "3"


def test_another_tap_opens_at_the_same_step_and_its_name_stays_in_view(spiked):
    show(spiked)
    spiked.locator(".finding", has_text="non-finite").get_by_role("link").first.click()
    browser.drawn(spiked)
    spiked.locator("#taps a", has_text="batch/loss").click()
    assert (address(spiked)["tap"], address(spiked)["step"]) == ("batch/loss", "2006")
    assert spiked.evaluate("(byId('view').scrollTop = 1e4, byId('view').scrollTop)") > 50
    assert spiked.locator("#heading").bounding_box()["y"] >= spiked.locator("main").bounding_box()["y"]
    spiked.keyboard.press("ArrowDown")
    assert (address(spiked)["tap"], address(spiked)["step"]) == ("late/output", "2006")


def test_a_convolution_has_a_picture_for_each_channel_though_all_its_axes_are_alike(spiked):
    show(spiked, tap="conv/output")
    np.testing.assert_array_equal([one["z"] for one in traces(spiked, "Record")], np.moveaxis(MAPS[0], -1, 0))
    assert card(spiked, "Record").locator(".annotation-text").last.text_content() == "channel 15"


def test_a_cause_has_its_line_and_its_example_under_both_numbers_and_in_colour(chromium, tmp_path):
    with writing(tmp_path / "run") as run:
        for replica, photos in enumerate(PHOTOS):
            run.tap("batch/x", photos, step=4, replica=replica, role="x")
            run.tap(
                "norm/output", np.float32([np.nan if replica else 1]), step=4, replica=replica, role="output"
            )
    files, shares = open_files(tmp_path / "run"), [Share("{}", [one, np.arange(64)]) for one in PHOTOS]
    write_step(files, KeptStep(4, "train", [], [StepInputs(4, shares)], "nonfinite"), 0, 0, 1, lambda: None)
    message = "Step 4: Sqrt made the first NaN, on example 109.\n  train.py:7  y = tf.sqrt(x) <b>"
    write_cause(
        files, capture.Cause(4, "Sqrt", "forward", "norm", "/job/train.py:7", [109], message, ["cat"])
    )
    both = "Example 109 of the whole batch, which is example 45 of replica 1 (id 'cat')"
    with page_of(chromium, "file", tmp_path / "run") as page:
        assert page.inner_text("#heading") == str(capture.check(tmp_path / "run")).splitlines()[0]
        (cause,) = page.locator(".finding").all()
        for text in ("in the layer norm", "train.py:7  y = tf.sqrt(x) <b>", both, "It leads to: non-finite"):
            assert text in cause.inner_text()
        assert "first non-finite value" not in cause.inner_text()
        drawn = cause.locator(".js-plotly-plot").first.evaluate("plot => plot.data[0].z")
        np.testing.assert_array_equal(drawn, PHOTOS[1, 45])
        cause.get_by_role("link").first.click()
        assert address(page) == {"tap": "norm/output", "mode": "train", "step": "4", "replica": "1"}
        page.locator("#taps a", has_text="batch/x").click()
        browser.drawn(page)
        assert both in card(page, "Record").inner_text()
        np.testing.assert_array_equal([one["z"] for one in traces(page, "Record")], PHOTOS[1, :16])
        assert (
            point_at(page, "Record", 2, 3)
            == f"Example 0, y 3, x 2\n{', '.join(map(str, PHOTOS[1, 0, 3, 2]))}"
        )


@pytest.mark.parametrize("source", SOURCES)
def test_a_job_that_went_back_and_was_killed_says_so(chromium, tmp_path, source):
    with writing(tmp_path / "run", clean=False) as run:
        run.taps("x", np.zeros((15, 2), "f4") + np.arange(15, dtype="f4")[:, None])
    with writing(tmp_path / "run", if_exists="resume") as run:
        run.taps("x", np.float32([[-5, -5], [-6, -6]]), step=[5, 6], time=time.time() - 3.5 * 3600)
        run.transport.account(Ledger(first_step=5, next_steps={"train": 7}))
        run.flush()
        with page_of(chromium, source, tmp_path / "run") as page:
            assert page.inner_text("#age").startswith("latest record 3 hours ")
            assert page.inner_text("#heading").startswith("Unknown")
            assert 'what="health"' in page.inner_text("main")
            assert page.locator(".healthy").count() == 0
            show(page, tap="x")
            assert trace(page, "Values", "mean")["y"] == [0, 1, 2, 3, 4, -5, -6]
            (mark,) = browser.from_plot(page, "Values", "plot => plot.layout.shapes")
            assert (mark["x0"], mark["label"]["text"]) == (4.5, "restart 1")
            page.select_option("#attempt", "0")
            assert address(page) == {"only": "0", "tap": "x"}
            assert trace(page, "Values", "mean")["y"] == list(range(15))
            assert (page.inner_text("#status"), page.is_visible("#age")) == ("an earlier attempt", False)
            page.click("#overview-link")
            assert address(page) == {"only": "0"}
            page.select_option("#attempt", "")
            assert (address(page), page.is_visible("#age")) == ({}, True)


@pytest.mark.parametrize("source", SOURCES)
def test_a_step_whose_values_gave_way_says_why(chromium, tmp_path, source):
    with writing(tmp_path / "run", max_size=1_000_000) as run:
        for step in range(30):
            run.tap("x", RNG.normal(size=20_000).astype("f4"), step=step)
        run.taps("never", np.ones((30, 3), "f4"), stats=True)
    with page_of(chromium, source, tmp_path / "run") as page:
        for tap, step, gave_way in (("x", 2, True), ("x", 29, False), ("never", 2, False)):
            show(page, tap=tap, step=step)
            assert ("max_size" in card(page, "Record").inner_text()) == gave_way


@pytest.mark.slow
@pytest.mark.parametrize(("source", "layers", "edge"), [("file", 260, 30), ("server", 3, 1030)])
def test_a_zoom_of_the_map_has_finer_cells(chromium, tmp_path, source, layers, edge):
    norms = np.where(np.arange(2000) < edge, 1, 1e-6).astype("f4")[:, None, None] * np.ones((1, 1), "f4")
    with writing(tmp_path / "run") as run:
        for layer in range(layers):
            run.taps(f"layer{layer}/kernel/grad", norms)
    with page_of(chromium, source, tmp_path / "run") as page:
        for zoom, exact in ((None, False), (f"{edge - 10},{edge + 30}", True)):
            show(page, **{"zoom": zoom} if zoom else {})
            cells = browser.from_plot(page, "Layers by steps", "({ data }) => [data[1].x, data[1].z[0]]")
            assert (cells[0][cells[1].index(-6)] == edge - 0.5) == exact


@pytest.mark.slow
def test_a_live_page_leaves_what_the_reader_has_done(chromium, tmp_path):
    values = RNG.normal(size=(3, 16, 80, 70)).astype("f4")
    with writing(tmp_path / "run") as run, viewing(tmp_path / "run") as url:

        def write(step):
            for replica, value in enumerate(values[step]):
                run.tap("x", value, step=step, replica=replica)
            run.tap(f"new{step}", value, step=step)
            run.flush()

        write(0)
        with opened(chromium, url) as page:
            assert page.locator("#taps a").count() == 2  # though the viewer began before they were written
            show(page, tap="x")
            card(page, "Norm").locator(".legendtoggle").nth(1).click()
            page.wait_for_function(
                "() => document.querySelector('[aria-label=Norm] .traces[style*=\"0.5\"]')"
            )
            page.get_by_label("column").fill("1")
            state = """[
                byId("view").scrollTop, document.querySelector(".table").scrollTop, document.activeElement.value
            ]"""
            page.evaluate("document.querySelector('.table').scrollTop = 60")
            before = page.evaluate(state)
            write(1)
            card(page, "Record").get_by_text("Step 1", exact=True).wait_for()
            browser.drawn(page)
            assert page.evaluate(state) == before == [before[0], 60, "1"]
            hidden = {one["name"] for one in traces(page, "Norm") if one["visible"] is not True}
            assert hidden == {"replica 1"}
            page.keyboard.type("2\n")
            assert address(page)["at"] == "0,12"


@pytest.mark.slow
def test_the_report_of_a_run_with_only_a_kept_step_is_faulty(chromium, tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/find_nan.py")
    cause = example["main"](tmp_path / "run")
    with page_of(chromium, "file", tmp_path / "run") as page:
        assert page.inner_text("#verdict") == "faulty"
        assert f"at step {cause.step}" in page.inner_text(".finding")


@pytest.mark.slow
def test_the_layers_are_in_order_and_the_faulty_one_is_marked(chromium, tmp_path):
    import keras

    x = RNG.normal(size=(256, 4)).astype("f4")
    names = ["wide", "narrow", "last"]
    kinds = zip((8, 4, 1), ("relu", "relu", "softmax"), names, strict=True)
    with capture.session(tmp_path / "run"):
        layers = [keras.layers.Dense(units, activation, name=name) for units, activation, name in kinds]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "mse")
        capture.watch(model, what="health")
        model.fit(x, 100 * x[:, :1], batch_size=4, verbose=0)
    with page_of(chromium, "file", tmp_path / "run") as page:
        assert card(page, "Layers").locator("li .name").all_inner_texts() == names
        assert card(page, "Layers").locator(".faulty .name").all_inner_texts() == ["last"]
        assert "test_report_story.py:" in page.locator(".finding", has_text="output-mismatch").inner_text()
