"""The page's main path in the system's own Firefox. Playwright can't drive that one, so Mozilla's Marionette does."""

import contextlib
import shutil
import socket

import numpy as np
import pytest
from served import viewing
from synthetic import writing

import capture

marionette_driver = pytest.importorskip("marionette_driver", reason='It needs the extra "firefox"')
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(FIREFOX is None, reason="Firefox is not on PATH")]

RNG = np.random.default_rng(0)
LOSS = RNG.uniform(1, 1.05, (2, 3000)).astype("f4") * np.linspace(2, 1, 3000, dtype="f4")  # replica, step
LOSS[1, 1337] = 90
PHOTOS = RNG.integers(0, 256, (20, 6, 5, 3)).astype("u1")


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    """It can look up no name."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    driver = marionette_driver.marionette.Marionette(
        bin=FIREFOX,
        port=port,
        app="fxdesktop",
        headless=True,
        prefs={"network.dns.disabled": True, "network.proxy.type": 0},
        gecko_log=str(tmp_path_factory.mktemp("firefox") / "log"),
    )
    try:
        driver.start_session()
        driver.set_window_rect(width=1400, height=1000)
        yield driver
    finally:
        driver.cleanup()


@pytest.mark.parametrize("source", ["file", "server"])
def test_from_the_verdict_to_a_record_and_on_to_another_tap(firefox, tmp_path, source):
    def value(expression):
        return firefox.execute_script(f"return {expression}", sandbox=None)

    def drawn(part):
        """Waits for the view of an address that has this part."""
        done = f"location.hash.includes('{part}') && document.getElementById('view').dataset.shows === location.hash"
        marionette_driver.Wait(firefox, timeout=60).until(lambda _: value(done))

    def find(selector):
        return firefox.find_element("css selector", selector)

    def plot(card):
        return f"document.querySelector('[aria-label={card}] .js-plotly-plot')"

    with writing(tmp_path / "run") as run:
        for replica, losses in enumerate(LOSS):
            run.taps("batch/loss", losses, replica=replica, role="loss")
        run.tap("batch/x", PHOTOS, step=1337, replica=1, role="x")
    file = contextlib.nullcontext(capture.report(tmp_path / "run", tmp_path / "report.html").as_uri())
    with file if source == "file" else viewing(tmp_path / "run") as url:
        firefox.navigate(url)
        drawn("")
        assert find("#heading").text == str(capture.check(tmp_path / "run")).splitlines()[0]
        assert "loss-spike" in find(".finding").text

        left, top = value(
            f"""(plot => {{
                const [{{ xaxis, yaxis }}, box] = [plot._fullLayout, plot.getBoundingClientRect()];
                return [box.left + xaxis._offset + xaxis.d2p(1337), box.top + yaxis._offset + yaxis.d2p(85)];
            }})({plot("Loss")})"""
        )
        mouse = firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(round(left), round(top)).pause(500).click().perform()
        drawn("step=1337&replica=1")
        assert find("output").text == "90"

        find("[data-key='tap batch/x']").click()
        drawn("batch%2Fx&step=1337&replica=1")
        np.testing.assert_array_equal(value(f"{plot('Record')}.data.map(one => one.z)"), PHOTOS[:16])
        assert value(f"{plot('Record')}.querySelectorAll('image').length") == 16
        find("[data-key='axis 0']").send_keys(marionette_driver.keys.Keys.ARROW_UP)
        drawn("at=1,0,0,0")
        np.testing.assert_array_equal(value(f"{plot('Record')}.data[0].z"), PHOTOS[1])
