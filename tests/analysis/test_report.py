"""The report, in headless Chromium."""

import contextlib
from urllib.parse import quote

import browser
import numpy as np
import pytest
from synthetic import writing

import capture
from capture import Ragged, Sparse

pytestmark = pytest.mark.skipif(browser.find_chromium() is None, reason="Chromium is not on PATH")

RNG = np.random.default_rng(0)
OUTPUT = RNG.normal(size=(2, 40, 8, 6)).astype("f4")  # replica, step, example, unit
GRADIENTS = RNG.normal(size=(3, 40, 5)).astype("f4") * np.float32([1e-3, 1e-2, 1e-1])[:, None, None]
ATTENTION = RNG.dirichlet(np.ones(5), (40, 2, 3, 5)).astype("f4")
NAMES = [
    "</script><script>document.title='ran'</script>",
    "<img src=x onerror=\"document.title='ran'\">",
    "<a href='x'>link</a> &amp; <!-- $data %41 #1 +&mode=eval é",
    "__proto__",
]


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


@contextlib.contextmanager
def opened(chromium, file):
    """The page, which may raise no error and ask for no other file."""
    problems = []
    with chromium.new_context(viewport={"width": 1400, "height": 900}, offline=True) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on(
            "request",
            lambda request: request.url.startswith((file.as_uri(), "blob:")) or problems.append(request),
        )
        page.goto(file.as_uri())
        browser.drawn(page)
        yield page
    assert problems == []


@pytest.fixture(scope="module")
def shared_page(chromium, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    with writing(folder / "run") as run:
        for replica in range(2):
            run.taps("d/output", OUTPUT[replica], replica=replica)
        run.taps("d/output", OUTPUT[0, :4] + 100, mode="eval", train_step=[19, 19, 39, 39])
        run.taps("mha/attention", ATTENTION, dims=("example", "<b>head</b>", "query", "key"))
        for number, values in enumerate(GRADIENTS):
            run.taps(f"layer{number}/kernel/grad", values, stats=True)
        run.taps("batch/loss", np.where(np.arange(40) == 30, np.nan, 1 / np.arange(1, 41)))
    with opened(chromium, capture.report(folder / "run", folder / "report.html")) as page:
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.fill("#search", "")
    shared_page.click("#overview-link")
    browser.drawn(shared_page)
    return shared_page


def show(page, name):
    page.evaluate("hash => { location.hash = hash }", f"tap={quote(name, safe='')}")
    browser.drawn(page)


def traces(page, title, number=0):
    plot = page.get_by_role("region", name=title, exact=True).locator(".js-plotly-plot").nth(number)
    return plot.evaluate("plot => plot.data")


def trace(page, title, name):
    return next(one for one in traces(page, title) if one["name"] == name)


def test_findings_come_first_and_lead_to_their_tap(page):
    first = page.locator("main .card").first
    assert "non-finite" in first.inner_text()
    assert "at step 30" in first.inner_text()
    first.get_by_role("link").click()
    browser.drawn(page)
    assert page.inner_text("main h2") == "batch/loss"
    assert trace(page, "Zeros, NaN and Inf", "NaN")["y"] == [step == 30 for step in range(40)]


def test_the_map_shows_each_layers_gradient_norm_and_leads_to_it(page):
    shown = traces(page, "Layers by steps")[-1]
    np.testing.assert_allclose(shown["z"], np.log10(np.linalg.norm(GRADIENTS, axis=2)), atol=1e-3)
    page.get_by_role("region", name="Layers by steps").locator(".nsewdrag").click(force=True)
    page.locator("main h2", has_text="layer1/kernel/grad").wait_for()


def test_a_taps_plots_hold_its_numbers(page):
    show(page, "d/output")
    np.testing.assert_allclose(trace(page, "Values", "mean")["y"], OUTPUT.mean(axis=(0, 2, 3)), atol=1e-5)
    np.testing.assert_allclose(trace(page, "Values", "max")["y"], OUTPUT.max(axis=(0, 2, 3)), rtol=1e-4)
    norms = np.linalg.norm(OUTPUT[1], axis=(1, 2))
    np.testing.assert_allclose(trace(page, "Norm by replica", "replica 1")["y"], norms, rtol=1e-4)
    last = trace(page, "Distribution", "step 39")
    half = (last["x"][1] - last["x"][0]) / 2
    shares = [np.mean(np.abs(OUTPUT[:, 39] - center) <= half * 1.0001) for center in last["x"]]
    np.testing.assert_allclose([share or 0 for share in last["y"]], shares, atol=1e-3)

    page.get_by_role("button", name="eval").click()
    browser.drawn(page)
    validation = trace(page, "Values", "mean")
    assert validation["x"] == [19, 39]
    assert validation["y"][1] == pytest.approx(100 + OUTPUT[0, 2:4].mean(), rel=1e-4)


def test_a_distribution_comes_from_histograms_where_no_values_were_kept(page):
    show(page, "layer2/kernel/grad")
    last = trace(page, "Distribution", "step 39")
    for label, share in zip(last["text"], last["y"], strict=True):
        low, high = map(float, label.split(" to "))
        assert (share or 0) == pytest.approx(np.mean((low < GRADIENTS[2, 39]) & (GRADIENTS[2, 39] < high)))


def test_attention_is_drawn_head_by_head(page):
    show(page, "mha/attention")
    np.testing.assert_allclose(traces(page, "Heat map", 2)[0]["z"], ATTENTION[39, 0, 2], rtol=6e-3)
    page.get_by_role("button", name="step 0").click()
    page.locator(".gtitle").nth(2).wait_for()
    np.testing.assert_allclose(traces(page, "Heat map", 1)[0]["z"], ATTENTION[0, 0, 1], rtol=6e-3)
    assert page.locator(".gtitle").first.text_content() == "<b>head</b>: 0"


def test_search_and_keys(page):
    page.keyboard.press("/")
    page.keyboard.type("GRAD layer")
    assert page.locator("#taps a:visible").all_inner_texts() == [f"layer{n}/kernel/grad" for n in range(3)]
    page.keyboard.press("Enter")
    page.keyboard.press("ArrowDown")
    browser.drawn(page)
    assert page.inner_text("main h2") == "layer1/kernel/grad"
    page.fill("#search", "non-finite")
    assert page.locator("#taps a:visible").all_inner_texts() == ["batch/loss"]


def test_names_stay_text_and_every_kind_of_tap_is_shown(chromium, tmp_path):
    odd = {
        "words": np.array([b"a"], object),
        "empty": np.zeros((0, 3), "f4"),
        "ragged": Ragged(np.arange(3), (np.array([0, 1, 3]),)),
        "sparse": Sparse(np.array([[7]]), np.float32([[1, 2]]), (9, 2)),
        "complex": np.full((2, 2), 1j, "c8"),
        "huge": np.float64([[1e308, -1e308], [0, 1e-320]]),
        "nothing finite": np.full((2, 2), np.nan, "f2"),
        "flags": np.eye(2, dtype=bool),
    }
    with writing(tmp_path / "<i>run") as run:
        for name in NAMES:
            run.taps(name, np.zeros((30, 2), "f4"), mode="other")
        for name, value in odd.items():
            run.tap(name, value, mode="other")
    with opened(chromium, capture.report(tmp_path / "<i>run", tmp_path / "report.html")) as page:
        assert page.inner_text("h1") == "<i>run"
        assert NAMES[1] in page.locator(".ytick").all_text_contents()
        for link, name in zip(page.locator("#taps a").all(), [*NAMES, *odd], strict=True):
            link.click()
            browser.drawn(page)
            assert page.text_content("main h2") == name
        assert page.title() == "<i>run · capture"
        assert page.locator("body img, body i").count() == 0


def test_an_empty_live_run(chromium, tmp_path):
    with writing(tmp_path / "run"):
        file = capture.report(tmp_path / "run", tmp_path / "report.html")
    with opened(chromium, file) as page:
        assert "no records yet" in page.inner_text("main")
        assert page.inner_text("#status") == "still open, or crashed"


def test_damage_is_named_and_a_long_run_keeps_its_spike(chromium, tmp_path):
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
    with opened(chromium, file) as page:
        assert str(chunk) in page.inner_text("main")
        assert "3 records could not be kept" in page.inner_text("main")
        show(page, "long")
        peaks = trace(page, "Values", "max")
        assert len(peaks["x"]) < 600
        assert max(peaks["y"]) == 77
        assert 31_415 - 200 < peaks["x"][peaks["y"].index(77)] <= 31_415
