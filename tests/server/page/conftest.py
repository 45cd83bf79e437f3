"""The page, in headless Chromium."""

import shutil

import pytest

_QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture(scope="package")
def browser():
    """Playwright keeps an event loop running in this thread, so it must have ended before other tests run."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("the page's tests need chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*_QUIET.split(), "--disable-sync"])


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if that has an error, breaks its policy, or asks another host."""
    contexts, faults = [], []

    def open_page(served, fragment="", **options):
        contexts.append(context := browser.new_context(**options))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        context.on("request", lambda request: request.url.startswith(served.url) or faults.append(request.url))
        page = context.new_page()
        page.goto(f"{served.url}/{fragment}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
