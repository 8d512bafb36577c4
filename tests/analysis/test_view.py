"""`capture view`: whom it answers, what it refuses, and how it follows a run."""

import base64
import contextlib
import http.client
import json
import socket
import subprocess
import sys
from urllib.parse import urlencode, urlsplit

import browser
import numpy as np
import psutil
import pytest
from private import ANSWERS, Follower, Grid, Parameters, RefusedError, environment, main, replace
from served import viewing
from synthetic import writing

import capture

VALUES = np.random.default_rng(0).normal(size=(1200, 3, 300)).astype("f4")

in_a_browser = pytest.mark.skipif(browser.find_chromium() is None, reason="Chromium is not on PATH")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("view") / "run"
    with writing(path) as run:
        run.taps("x", VALUES, step=10 * np.arange(len(VALUES)))
    (path.parent / "secret.txt").write_text("beside the run")
    return path


@pytest.fixture(scope="module")
def url(path):
    with viewing(path) as url:
        yield urlsplit(url)


def request(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(url.hostname, url.port, timeout=30)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def ask(follower, route, **query):
    return ANSWERS[route](follower, Parameters({key: str(value) for key, value in query.items()}))


def test_any_part_of_any_record_comes_exactly(url):
    query = urlencode({"tap": "x", "mode": "train", "step": 7010, "at": "1,290"})
    status, body = request(url, f"{url.path}step?{query}")
    found = json.loads(body)
    (record,) = found["records"]
    window = record["window"]
    assert (status, found["near"], window["at"], window["corner"]) == (200, [7000, 7020], [1, 290], [0, 290])
    shown = np.frombuffer(base64.b64decode(window["data"]), "<f4").reshape(window["size"])
    np.testing.assert_array_equal(shown, VALUES[701, :, 290:])
    assert record["l2"] == pytest.approx(np.linalg.norm(VALUES[701]))


def test_it_listens_on_loopback_only(url):
    listening = [
        connection.laddr
        for child in psutil.Process().children()
        if "view" in child.cmdline()
        for connection in child.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == [("127.0.0.1", url.port)]


def test_a_request_needs_the_token_and_a_local_host(url):
    assert len(url.path.strip("/")) >= 32
    for path in ("/", "/summary", f"{url.path[:-2]}/summary", f"{url.path[:-1]}x/", "/%C3%A9/"):
        status, body = request(url, path)
        assert (status, "token" in body, url.path[1:-1] in body) == (403, True, False)
    for host in ("example.com", f"127.0.0.1.example.com:{url.port}", f"localhost:{url.port}@example.com", ""):
        assert request(url, f"{url.path}summary", Host=host)[0] == 403
    for host in (url.netloc, "localhost:9000"):
        assert request(url, f"{url.path}summary", Host=host)[0] == 200


def test_it_only_reads_and_serves_no_file(url):
    for method in ("POST", "PUT", "DELETE"):
        assert request(url, f"{url.path}summary", method)[0] == 405
    for route in ("zarr.json", "../secret.txt", "%2e%2e%2fsecret.txt", "step?mode=train&tap=../secret.txt"):
        status, body = request(url, url.path + route)
        assert (status, "beside the run" in body) == (404, False)
    assert request(url, url.path, "HEAD") == (200, "")


def test_a_bad_or_huge_request_is_refused(url):
    for query in (
        "tap=x",
        "tap=x&mode=train&step=1e3",
        f"tap=x&mode=train&step={'9' * 30}",
        "tap=x&mode=train&at=1,",
    ):
        assert request(url, f"{url.path}step?{query}")[0] == 400
    assert request(url, f"{url.path}step?tap={'x' * 65_600}")[0] == 431
    assert request(url, f"{url.path}summary", "POST", **{"Content-Length": str(10**9)})[0] == 413


def test_work_past_a_limit_is_refused_before_any_value_is_read(path, monkeypatch):
    follower = Follower(capture.open(path))
    zoomed = ask(follower, "series", tap="x", mode="train", zoom="7000,7100")["all"]
    assert (set(range(7000, 7101, 10)) <= set(zoomed["x"]), set(zoomed["records"])) == (True, {1})
    replace(monkeypatch, MOST_SHOWN_BYTES=VALUES[0].nbytes - 1, MOST_ELEMENTS=5 * VALUES[0].size)
    monkeypatch.delattr(Grid, "read")
    for route in ("series", "distribution"):
        with pytest.raises(RefusedError) as refusal:
            ask(follower, route, tap="x", mode="train", zoom="7000,7100")
        assert refusal.value.status == 413
    (record,) = ask(follower, "step", tap="x", mode="train", step=0)["records"]
    assert ("window" in record, "run.records" in record["problem"]) == (False, True)


def test_a_run_is_followed_as_it_grows_is_resumed_and_is_overwritten(tmp_path, monkeypatch):
    replace(monkeypatch, _LEAST_PAUSE=0, _PAUSE_RATIO=0)

    def means():
        follower.refresh()
        return ask(follower, "series", tap="x", mode="train")["all"]["mean"]

    with writing(tmp_path / "run") as run:
        follower = Follower(capture.open(tmp_path / "run"))
        run.taps("x", np.float32([1, 2]))
        run.flush()
        assert means() == [1, 2]
        before = follower.snapshot
        assert ask(follower, "summary", version=before.version) is None
        run.taps("x", np.float32([3, 4]), step=[2, 3])
        run.flush()
        assert (means(), before.history.records) == ([1, 2, 3, 4], 2)
    assert ask(follower, "summary", version=follower.snapshot.version)["state"] == "complete"
    with writing(tmp_path / "run", if_exists="resume") as run:
        for step, expected in ((2, [1, 2, 20, 4]), (3, [1, 2, 20, 30]), (4, [1, 2, 20, 30, 40])):
            run.tap("x", np.float32(10 * step), step=step)
            run.flush()
            assert means() == expected
    with writing(tmp_path / "run", if_exists="overwrite") as run:
        run.tap("x", np.float32(7))
    assert means() == [7]


def test_a_taken_port_and_a_missing_run_are_errors(path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["view", str(path), "--port", str(taken.getsockname()[1])]) == 2
    assert "Choose another" in capsys.readouterr().err
    assert main(["view", str(path.parent / "absent"), "--wait", "0.1"]) == 2
    assert main(["view", str(path.parent)]) == 2  # at once, since it holds something else


def test_it_waits_for_a_run_and_a_new_page_gets_the_run_as_it_is_now(tmp_path):
    with contextlib.ExitStack() as stack:
        runs = []
        begin = lambda: runs.append(stack.enter_context(writing(tmp_path / "run")))  # noqa: E731
        url = urlsplit(stack.enter_context(viewing(tmp_path / "run", begin=begin)))
        for count, name in enumerate("ab", 1):
            runs[0].tap(name, np.float32(1))
            runs[0].flush()
            assert len(json.loads(request(url, f"{url.path}summary")[1])["taps"]) == count
        assert request(url, f"{url.path}summary?only=1") == (404, "The run has no attempt 1.")


def test_only_the_viewer_imports_its_library(path, tmp_path):
    program = f"""
import sys
from private import main
assert main(["report", {str(path)!r}, "-o", {str(tmp_path / "report.html")!r}]) == 0
assert "waitress" not in sys.modules
from private import Viewer
assert "waitress" in sys.modules and not {{"tensorflow", "keras", "ray"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], env=environment(), check=True)


@in_a_browser
@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_the_page_follows_a_run_and_keeps_what_is_being_typed(tmp_path, place, request):
    path = request.getfixturevalue("s3").url if place == "bucket" else tmp_path / "run"
    with browser.chromium() as chromium, writing(path) as run:
        run.taps("x", VALUES[:3])
        run.flush()
        with viewing(path) as url, browser.opened(chromium, url) as page:
            browser.show(page, tap="x")
            page.get_by_label("Zoom from").press_sequentially("1")
            run.taps("x", VALUES[3:5] * np.nan, step=[3, 4])
            run.taps("y", VALUES[:1])
            run.flush()
            page.locator("#taps a", has_text="y").wait_for()
            browser.drawn(page)
            assert "Step 4" in browser.card(page, "Record").inner_text()
            assert browser.trace(page, "Values", "NaN or Inf")["x"] == [3, 4]
            assert page.inner_text("#verdict") == "faulty"
            assert page.evaluate("document.activeElement.value") == "1"


@in_a_browser
@pytest.mark.slow
def test_the_page_says_when_the_run_or_the_viewer_has_gone(tmp_path):
    with writing(tmp_path / "run") as run:
        run.taps("x", VALUES[:3])
    with browser.chromium() as chromium:
        page = chromium.new_page()
        with viewing(tmp_path / "run") as url:
            page.goto(f"{url}#tap=x")
            browser.drawn(page)
            (tmp_path / "run").rename(tmp_path / "moved")
            page.get_by_role("alert").get_by_text("Not following").wait_for()
            browser.show(page, tap="x", step=1)
            assert "moved or deleted" in page.inner_text("main")
            assert page.locator("main .card").count() == 0
            (tmp_path / "moved").rename(tmp_path / "run")
            page.get_by_text("Step 1", exact=True).wait_for()
        page.get_by_role("alert").get_by_text("The viewer does not answer").wait_for()


def test_it_points_only_to_values_that_have_not_given_way(tmp_path):
    with writing(tmp_path / "run", max_size=1_000_000) as run:
        run.taps("x", np.ones((5, 20_000), "f4"))
        run.flush()
        follower = Follower(capture.open(tmp_path / "run"))
        run.taps("x", np.ones((25, 20_000), "f4"), step=np.arange(5, 30))
    follower.refresh()
    oldest = int(capture.open(tmp_path / "run")["x"].step[0])
    assert ask(follower, "step", tap="x", mode="train", step=2)["nearValues"] == [None, oldest]
    steps = ask(follower, "distribution", tap="x", mode="train")["steps"]
    assert (steps[0], len(steps)) == (oldest, 6)
