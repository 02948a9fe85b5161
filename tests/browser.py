"""Real Chromium, for the tests and the benchmarks of the HTML pages."""

import contextlib
import functools
import shutil
import uuid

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
    """Opens HTML from a file. The test fails on any console error, dialog or request.

    Without options the same tab is used again, since a new one takes half a second.
    """
    opened, faults, cleanup = [], [], contextlib.ExitStack()

    def open_html(html, **options):
        path = tmp_path / f"{uuid.uuid4()}.html"
        path.write_text(html, encoding="utf-8")
        if options:
            page = cleanup.enter_context(browser.new_page(**{"viewport": LAPTOP, **options}))
        else:
            page = _shared_tab(browser)
            page.set_viewport_size(LAPTOP)
            page.emulate_media(color_scheme="light")
        listeners = {
            "pageerror": lambda error: faults.append(error.stack),
            "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
            "console": lambda said: said.type == "error" and faults.append(said.text),
            "request": lambda asked: asked.url in opened or faults.append(asked.url),
        }
        for event, listener in listeners.items():
            page.on(event, listener)
            cleanup.callback(page.remove_listener, event, listener)
        opened.append(path.as_uri())
        page.goto(opened[-1], timeout=120_000)
        return page

    with cleanup:
        yield open_html
    assert faults == []


@functools.lru_cache(maxsize=1)
def _shared_tab(browser):
    return browser.new_page()
