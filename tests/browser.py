"""Real Chromium, for the tests and the benchmarks of the HTML pages."""

import contextlib
import shutil

import pytest

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_QUIET = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
)
LAPTOP = {"width": 1366, "height": 768}
PHONE = {"width": 390, "height": 844}


def find_chromium():
    return next(filter(None, map(shutil.which, _PROGRAMS)), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if (program := find_chromium()) is None:
        raise SystemExit("Chromium is not on PATH: install it, as with `apt install chromium`.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser
        browser.close()


# Not for the whole session: while Playwright is up, its event loop counts as running, and
# asyncio.run() would fail in every later test.
@pytest.fixture(name="browser", scope="module")
def browser_fixture():
    pytest.importorskip("playwright", reason="the browser tests need `pip install playwright`")
    if find_chromium() is None:
        pytest.skip("the browser tests need chromium on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture(name="open_html")
def open_html_fixture(browser, tmp_path):
    """Opens HTML from a file. The test fails on any console error, dialog or request."""
    contexts, faults = [], []

    def open_html(html, **options):
        path = tmp_path / f"page{len(contexts)}.html"
        path.write_text(html, encoding="utf-8")
        contexts.append(browser.new_context(**{"viewport": LAPTOP, **options}))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda asked: asked.url == path.as_uri() or faults.append(asked.url))
        page.goto(path.as_uri())
        return page

    yield open_html
    for context in contexts:
        context.close()
    assert faults == []
