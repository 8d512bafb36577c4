"""Headless Chromium that makes no connection of its own accord, and ways to read a report in it."""

from __future__ import annotations

import contextlib
import json
import shutil
from urllib.parse import parse_qsl, quote, urlencode

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def drawn(page):
    """Waits until a report has drawn the view that its address names."""
    while not page.evaluate("document.getElementById('view').dataset.shows === location.hash"):
        page.locator("#view[data-shows]").wait_for()


@contextlib.contextmanager
def opened(browser, url, *, width=1400, expected=()):
    """The page, which may raise no error but the `expected` ones, and ask for nothing outside its own address."""
    problems = []
    with browser.new_context(viewport={"width": width, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(30_000)
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith((url, "blob:")) or problems.append(request.url)
        )
        page.goto(url)
        drawn(page)
        yield page
    assert [problem for problem in problems if not any(part in problem for part in expected)] == []


def show(page, **address):
    page.evaluate("hash => { location.hash = hash }", urlencode(address, quote_via=quote))
    drawn(page)


def address(page):
    drawn(page)
    return dict(parse_qsl(page.evaluate("location.hash.slice(1)")))


def card(page, title):
    return page.locator(f'section[aria-label="{title}"]')


def from_plot(page, title, function):
    """What a JavaScript function returns for a card's plot. JSON is far quicker than playwright's own way."""
    plot = card(page, title).locator(".js-plotly-plot")
    return json.loads(plot.evaluate(f"plot => JSON.stringify(({function})(plot))"))


def traces(page, title):
    """A plot's traces. `tips` is what pointing at each point of a line shows."""
    function = """plot => plot.data.map(({ tell, ...trace }) => {
        const told = tell && !trace.z ? trace.y.map((_, at) => tell(at)) : [];
        return { ...trace, tips: told.map((tip) => `${tip.heading}\\n${tip.text}`) };
    })"""
    return from_plot(page, title, function)


def trace(page, title, name):
    return next(one for one in traces(page, title) if one.get("name") == name)


def table(page, name):
    """One dict for each row, by the heads of the columns."""
    heads, *rows = page.locator(f'.table[aria-label="{name}"] tr').evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return [dict(zip(heads, row, strict=True)) for row in rows]


def point_at(page, title, x, y):
    """Moves the mouse to a place in a plot, in the units of its axes, and returns the tooltip."""
    plot = card(page, title).locator(".js-plotly-plot")
    plot.evaluate("plot => plot.scrollIntoView({ block: 'center' })")
    left, top = plot.evaluate(
        """(plot, [x, y]) => {
            const [{ xaxis, yaxis }, box] = [plot._fullLayout, plot.getBoundingClientRect()];
            return [box.left + xaxis._offset + xaxis.d2p(x), box.top + yaxis._offset + yaxis.d2p(y)];
        }""",
        [float(x), float(y)],
    )
    page.mouse.move(0, 0)
    page.locator("#tip").wait_for(state="hidden")
    page.mouse.move(left, top)
    page.locator("#tip").wait_for()
    return page.inner_text("#tip")
