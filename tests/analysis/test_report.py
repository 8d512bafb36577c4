"""The page as a user meets it, in headless Chromium, from a file and from `capture view`."""

import contextlib
import dataclasses

import browser
import ml_dtypes
import numpy as np
import pytest
from browser import address, card, opened, point_at, show, table, trace, traces
from private import main
from served import viewing
from synthetic import block, writing

import capture
from capture import Ragged, Sparse

pytestmark = pytest.mark.skipif(browser.find_chromium() is None, reason="Chromium is not on PATH")

RNG = np.random.default_rng(0)
OUTPUT = RNG.normal(size=(2, 240, 8, 6)).astype("f4")  # replica, step, example, unit
VALIDATION = RNG.normal(100, size=(4, 50, 6)).astype("f4")
VALIDATION[3, [41, 44], 2] = np.nan
GRADIENTS = RNG.normal(size=(3, 40, 5)).astype("f4") * np.float32([1e-3, 1e-2, 1e-1])[:, None, None]
GRADIENTS[1, 30] = np.nan
ATTENTION = RNG.dirichlet(np.ones(5), (40, 2, 3, 5)).astype("f4")
LOSS = np.linspace(2, 0.1, 2000, dtype="f4")
LOSS[701], LOSS[1503:] = 50, np.nan
TOKENS = np.int64([[12349, 1018, 7], [2**53 + 1, 0, -1]])
NAMES = [
    "</script><script>document.title='ran'</script>",
    "<img src=x onerror=\"document.title='ran'\">",
    "<a href='x'>link</a> &amp; <!-- $data %41 #1 +&mode=eval é",
    "__proto__",
    "../../zarr.json",
]
SOURCES = ["file", pytest.param("server", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


@contextlib.contextmanager
def page_of(chromium, source, run, **options):
    file = contextlib.nullcontext(source == "file" and capture.report(run, f"{run}.html", **options).as_uri())
    with file if source == "file" else viewing(run) as url, opened(chromium, url) as page:
        yield page


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "run"
    with writing(path) as run:
        for replica in range(2):
            run.taps("d/output", OUTPUT[replica], replica=replica, role="output")
        run.taps("d/output", VALIDATION, mode="eval", train_step=[9, 9, 19, 19], replica=1, role="output")
        run.taps("mha/attention", ATTENTION, dims=("example", "<b>head</b>", "query", "key"), replica=1)
        for number, values in enumerate(GRADIENTS):
            run.taps(f"layer{number}/kernel/grad", values, stats=True, replica=1)
        run.taps("batch/loss", LOSS, replica=1)
        run.tap("tokens/next", TOKENS[0, :2], replica=1)
        run.tap("tokens", TOKENS, replica=1)
    return path


@pytest.fixture(scope="module", params=SOURCES)
def shared_page(chromium, run, request):
    with page_of(chromium, request.param, run, step=7) as page:
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.fill("#search", "")
    return shared_page


def focused(page):
    browser.drawn(page)
    return page.evaluate("(({ dataset, id }) => dataset.key ?? id)(document.activeElement)")


def tab_to(page, key):
    for _ in range(40):
        page.keyboard.press("Tab")
        if focused(page).startswith(key):
            return
    pytest.fail(f"Tab does not reach {key}")


def test_a_replicas_figures_are_its_own_and_a_merge_is_named(page):
    show(page, tap="d/output", step=100)
    norms = np.linalg.norm(OUTPUT, axis=(2, 3))
    for replica in range(2):
        np.testing.assert_allclose(trace(page, "Norm", f"replica {replica}")["y"], norms[replica], rtol=1e-4)
    assert [float(row["L2 norm"]) for row in table(page, "Records")] == pytest.approx(norms[:, 100], rel=1e-4)
    assert f"replica 0: {norms[0, 100]:.5g}" in point_at(page, "Norm", 100, norms[0, 100])
    assert "Merged: each point holds 2 replicas" in card(page, "Values").inner_text()
    assert "Merged" not in card(page, "Norm").inner_text()
    last = trace(page, "Distribution", "step 239")
    half = (last["x"][1] - last["x"][0]) / 2
    shares = [np.mean(np.abs(OUTPUT[:, 239] - center) <= half * 1.0001) for center in last["x"]]
    np.testing.assert_allclose([share or 0 for share in last["y"]], shares, atol=1e-3)

    page.get_by_role("combobox", name="Replica").select_option("1")
    assert address(page) == {"tap": "d/output", "step": "100", "replica": "1"}
    np.testing.assert_allclose(trace(page, "Values", "max")["y"], OUTPUT[1].max(axis=(1, 2)), rtol=1e-4)
    assert "Merged" not in card(page, "Values").inner_text()


def test_the_loss_has_its_spike_at_its_step_and_marks_where_it_became_nan(page):
    show(page)
    assert "up to 4 steps" in card(page, "Loss").inner_text()
    assert trace(page, "Loss", "NaN or Inf")["tips"][0].endswith("NaN first at step 1,503")
    assert "highest: 50 at step 701" in point_at(page, "Loss", 701, 50)
    page.mouse.down()
    page.mouse.up()
    page.wait_for_url("**step=701")
    assert address(page) == {"tap": "batch/loss", "mode": "train", "step": "701"}
    assert table(page, "Records")[0]["max"] == "50"


def test_the_map_shows_norms_and_nan_and_leads_to_the_record(page):
    show(page)
    expected = np.log10(np.linalg.norm(GRADIENTS, axis=2))
    np.testing.assert_allclose(np.array(traces(page, "Layers by steps")[-1]["z"], float), expected, atol=1e-3)
    assert point_at(page, "Layers by steps", 30, 30) == "layer1/kernel/grad · step 30\nNaN"
    page.mouse.down()
    page.mouse.up()
    page.wait_for_url("**step=30")
    assert (address(page)["tap"], table(page, "Records")[0]["NaN"]) == ("layer1/kernel/grad", "5")


def test_a_finding_names_its_rows_and_opens_that_validation_record(page):
    show(page)
    first = page.locator("main .finding", has_text="non-finite")
    assert "It is in rows 41, 44." in first.inner_text()
    first.get_by_role("link", name="d/output at validation step 3, replica 1").click()
    assert address(page) == {"tap": "d/output", "mode": "eval", "step": "3", "replica": "1"}
    text = card(page, "Record").inner_text()
    assert "Validation step 3 · after training step 19" in text
    assert "is in examples 41, 44." in text
    assert page.inner_text(".caption").startswith("Replica 1, examples ")
    assert point_at(page, "Record", 2, 41) == "Example 41, column 2\nNaN"
    assert point_at(page, "Record", 3, 41) == f"Example 41, column 3\n{VALIDATION[3, 41, 3]!s}"
    mean = trace(page, "Values", "mean")
    assert (mean["x"], mean["y"][0]) == ([9, 19], pytest.approx(VALIDATION[:2].mean(), rel=1e-4))
    assert mean["tips"][0].startswith("Validation steps 0 to 1, after training step 9")


def test_integers_are_not_rounded_and_a_vector_has_a_view(page):
    show(page, tap="tokens")
    assert point_at(page, "Record", 0, 0).endswith("\n12349")
    page.get_by_text("As a table").click()
    page.locator('.table[aria-label="Values"]').wait_for()
    assert [[int(row[str(at)]) for at in range(3)] for row in table(page, "Values")] == TOKENS.tolist()
    show(page, tap="tokens/next")
    assert traces(page, "Record")[0]["y"] == [12349, 1018]
    assert [trace(page, "Values", name)["tips"][0] for name in ("min", "max")] == [
        "Step 0\nmin: 1018",
        "Step 0\nmax: 12349",
    ]


def test_attention_is_drawn_head_by_head_at_a_step_that_was_asked_for(page):
    show(page, tap="mha/attention", step=7)
    np.testing.assert_array_equal([one["z"] for one in traces(page, "Record")], ATTENTION[7, 0])
    assert page.locator(".annotation-text").first.text_content() == "<b>head</b> 0"
    page.get_by_label("example").fill("1")
    page.keyboard.press("Enter")
    assert (address(page)["at"], focused(page)) == ("1,0,0,0", "axis 0")
    assert page.inner_text(".caption") == "Replica 1, example 1 of 2"
    np.testing.assert_array_equal([one["z"] for one in traces(page, "Record")], ATTENTION[7, 1])


def test_histograms_stand_in_where_no_values_were_kept(page):
    show(page, tap="layer2/kernel/grad", step=39)
    for tip in traces(page, "Record")[0]["tips"]:
        bounds, count = tip.split("\n")
        low, high = map(float, bounds.split(" to ")) if bounds != "0" else (0, 0)
        assert int(count.split()[0]) == np.sum((low < GRADIENTS[2, 39]) & (GRADIENTS[2, 39] < high))
    assert sum(filter(None, trace(page, "Distribution", "step 39")["y"])) == pytest.approx(1)


def test_the_address_holds_the_zoom_and_back_and_forward_work(page):
    show(page, tap="batch/loss")
    point_at(page, "Values", 600, 1.4)
    page.mouse.down()
    box = card(page, "Values").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()
    page.wait_for_url("**zoom=*")
    low, high = map(int, address(page)["zoom"].split(","))
    assert 590 < low < 610 < high < 1500

    def shown():
        browser.drawn(page)
        return card(page, "Norm").locator(".js-plotly-plot").evaluate("plot => plot.layout.xaxis.range")

    assert shown() == [low - 0.5, high + 0.5]
    page.go_back()
    assert shown()[1] > 1999
    page.go_forward()
    assert shown() == [low - 0.5, high + 0.5]
    page.mouse.dblclick(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_timeout(600)  # for a click that was held back, which must not open a step
    assert address(page) == {"tap": "batch/loss"}


def test_an_address_that_names_nothing_says_so(page):
    for wanted, text in (
        (
            {"tap": "layer9/kernel"},
            "no tap named layer9/kernel.\n\nTaps with a similar name: layer0/kernel/grad",
        ),
        ({"tap": "tokens", "mode": "eval"}, 'no records of the mode "eval"'),
        ({"tap": "tokens", "step": 5}, "no record at step 5. The nearest steps: 0."),
        ({"tap": "tokens", "replica": 3}, "No record at step 0 has replica 3."),
        ({"tap": "tokens", "step": "x"}, "The address has step=x, which can't be read"),
    ):
        show(page, **wanted)
        assert text in page.inner_text("main")


def test_search_puts_an_exact_name_first(page):
    show(page)
    page.locator("h1").click()
    page.keyboard.press("/")
    page.keyboard.type("GRAD layer")
    assert page.locator("#taps a").all_inner_texts() == [f"layer{n}/kernel/grad" for n in range(3)]
    page.keyboard.press("Enter")
    page.keyboard.press("ArrowDown")
    assert address(page) == {"tap": "layer1/kernel/grad"}
    page.fill("#search", "tokens")
    assert page.locator("#taps a").all_inner_texts() == ["tokens", "tokens/next"]
    page.fill("#search", "non-finite")
    assert page.locator("#taps a").all_inner_texts() == ["d/output"]


def test_the_keyboard_alone_goes_from_the_map_to_a_record_and_back(page):
    show(page)
    page.focus("#overview-link")
    page.keyboard.press("Shift+Tab")
    assert page.locator("#skip").bounding_box()["y"] >= 0
    page.keyboard.press("Enter")
    assert focused(page) == "heading"
    tab_to(page, "Form Table")
    assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
    page.keyboard.press("Enter")
    tab_to(page, "map bad layer1")
    norms = np.linalg.norm(GRADIENTS[1], axis=1)
    assert (
        table(page, "Layers by steps")[1]["Highest"]
        == f"{np.nanmax(norms):.5g} at step {np.nanargmax(norms)}"
    )
    page.keyboard.press("Enter")
    assert (address(page)["step"], focused(page)) == ("30", "heading")
    tab_to(page, "step")
    page.keyboard.type("12\n")
    tab_to(page, "Next step")
    page.keyboard.press("Enter")
    assert (address(page)["step"], focused(page)) == ("13", "Next step")
    assert float(table(page, "Records")[0]["L2 norm"]) == pytest.approx(norms[13], rel=1e-4)
    tab_to(page, "zoom from")
    page.keyboard.type("10\n")
    assert address(page)["zoom"] == "10,39"
    page.evaluate("history.go(-4)")
    page.wait_for_url("**as=table")
    assert focused(page) == "map bad layer1/kernel/grad"


@pytest.mark.parametrize("width", [390, pytest.param(800, marks=pytest.mark.slow)])
def test_a_narrow_window_leaves_the_map_its_room(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    try:
        for wanted in ({"tap": "mha/attention"}, {}):
            show(page, **wanted)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert card(page, "Layers by steps").locator(".nsewdrag").bounding_box()["width"] > 0.8 * width
        assert point_at(page, "Layers by steps", 30, 58).endswith("NaN")
        page.get_by_role("button", name="Taps", exact=True).first.click()
        page.locator("#taps a", has_text="batch/loss").click()
        assert (address(page), focused(page)) == ({"tap": "batch/loss"}, "heading")
    finally:
        page.set_viewport_size({"width": 1400, "height": 900})


@pytest.mark.parametrize("source", SOURCES)
def test_names_stay_text_and_every_kind_of_tap_is_shown(chromium, tmp_path, source):
    odd = {
        "words": (np.array([b"<i>a", b"\xff"], object), ['"<i>a"', '"\\\\xff"']),
        "word": (np.array(b"one", object), ['"one"']),
        "empty": (np.zeros((0, 3), "f4"), ["has no elements"]),
        "ragged": (Ragged(np.arange(3) + 70, (np.array([0, 1, 3]),)), ["2 at [1, 1]\t72"]),
        "sparse": (Sparse(np.array([[7]]), np.float32([[1, 2]]), (9, 2)), ["item 0 of 1"]),
        "complex": (np.full((2, 2), 3 + 4j, "c8"), ["3+4j"]),
        "huge": (np.float64([[1e308, -1e308], [0, 1e-320]]), ["-1e+308", "1e-320"]),
        "nothing finite": (np.full((2, 2), -np.inf, "f2"), ["-Inf\t-Inf"]),
        "flags": (np.eye(2, dtype=bool), ["True\tFalse"]),
        "bfloat16": (np.array([1.5, -3], ml_dtypes.bfloat16), ["1\t-3"]),
    }
    with writing(tmp_path / "<i>run") as run:
        for name in NAMES:
            run.taps(name, np.zeros((30, 2), "f4"), mode="other")
        for name, (value, _) in odd.items():
            run.tap(name, value, mode="other")
    with page_of(chromium, source, tmp_path / "<i>run") as page:
        assert page.inner_text("h1") == "<i>run"
        assert f"{NAMES[1]} " in page.locator(".ytick").all_text_contents()
        page.evaluate("FOLDS.set('numbers', true)")
        for link, name in zip(page.locator("#taps a").all(), [*NAMES, *odd], strict=True):
            link.click()
            browser.drawn(page)
            assert page.text_content("main h2") == name
            for text in odd.get(name, (None, ["Step 29"]))[1]:
                assert text in card(page, "Record").inner_text()
            assert page.locator("body img, body i").count() == 0
        assert page.title() == "<i>run · capture"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "server"])
def test_a_finding_of_overfitting_opens_the_validation_that_it_is_about(chromium, tmp_path, source):
    with writing(tmp_path / "run") as run:
        run.taps("batch/loss", np.linspace(2, 0.1, 200, dtype="f4"))
        losses = np.float32([2, 1.5, 1, 1.2, 1.4, 1.6, 1.8, 2, 2.2, 2.4]).repeat(3)
        run.taps("batch/loss", losses, mode="eval", train_step=np.arange(19, 200, 20).repeat(3))
    with page_of(chromium, source, tmp_path / "run") as page:
        page.locator(".finding", has_text="overfitting").get_by_role("link").click()
        assert address(page) == {"tap": "batch/loss", "mode": "eval", "step": "6"}
        assert "after training step 59" in card(page, "Record").inner_text()
        assert page.inner_text("output") == "1"


def test_an_empty_live_run(chromium, tmp_path):
    with writing(tmp_path / "run"), page_of(chromium, "file", tmp_path / "run") as page:
        assert "no records yet" in page.inner_text("main")
        assert page.inner_text("#status") == "still open, or crashed"
        page.keyboard.press("Tab")
        assert focused(page) == "skip"


@pytest.mark.slow
def test_damage_is_named_and_a_step_that_the_file_lacks_says_how_to_get_it(chromium, tmp_path):
    long = RNG.normal(size=(50_000, 1)).astype("f4")
    long[31_415] = 77
    with writing(tmp_path / "run") as run:
        run.taps("broken", RNG.normal(size=(3, 1000)))
        run.taps("long", long, stats=True)
        run.transport.lose({"long": 3})
    (chunk,) = tmp_path.glob("run/values/broken*/**/c.*")
    chunk.unlink()
    with pytest.warns(capture.CaptureWarning, match=str(chunk)):
        file = capture.report(tmp_path / "run", tmp_path / "report.html")
    with opened(chromium, file.as_uri()) as page:
        assert str(chunk) in page.inner_text("main")
        assert "3 records could not be kept" in page.inner_text("main")
        show(page, tap="long")
        peaks = trace(page, "Values", "max")
        assert len(peaks["x"]) < 600
        assert peaks["x"][peaks["y"].index(77)] == 31_415
        card(page, "All records").get_by_role("link", name="step 31,415").click()
        browser.drawn(page)
        assert table(page, "Records")[0]["mean"] == "77"
        show(page, tap="long", step=31_416)
        assert table(page, "Records")[0]["Record"] == "replica 0, steps 31,360 to 31,487: 128 records merged"
        assert "capture report --step 31416" in card(page, "Record").inner_text()


def test_steps_that_a_report_cannot_add_are_refused(run, tmp_path, capsys):
    file = tmp_path / "report.html"
    assert main(["report", str(run), "-o", str(file), "--step", "7,5000"]) == 2
    assert "no record at step 5000" in capsys.readouterr().err
    with pytest.raises(TypeError, match="whole number"):
        capture.report(run, file, step="7")
    with writing(tmp_path / "long") as long:
        long.taps("x", np.zeros(30_000, "f4"))
    with pytest.raises(ValueError, match=r"more than 20,000 records.*capture view"):
        capture.report(tmp_path / "long", file, step=range(2**62))
    assert not file.exists()
    assert main(["report", str(run), "-o", str(file), "--step", "1990:"]) == 0


@pytest.mark.slow
def test_what_cannot_be_drawn_says_so(chromium, tmp_path):
    with writing(tmp_path / "run") as run:
        run.taps("wide", np.array([[1e308, -1e308, 1e-320], [1, 2, 3]]))
        digest = block("digest", np.ones((1, 3), "f4"))
        run.transport.send([dataclasses.replace(digest, values=None, fingerprints=np.uint64([7]))])
    with page_of(chromium, "file", tmp_path / "run") as page:
        assert "Taps with only fingerprints" in page.inner_text("main")
        show(page, tap="digest")
        assert "Only fingerprints were kept" in page.inner_text("main")
        show(page, tap="wide", step=0)
        assert "too large" in page.inner_text("main")
        assert table(page, "Records")[0]["max"] == "1e+308"
        show(page, tap="wide", step=1)
        assert traces(page, "Record")[0]["y"] == [1, 2, 3]
        assert "too large" not in card(page, "Record").inner_text()
