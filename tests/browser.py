"""Headless Chromium, and a page in it that must load nothing else and log nothing."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert path, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, given as bytes."""
    events, file = [], tmp_path / "page.html"
    page = browser.new_page()
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error.stack))

    def show(content):
        file.write_bytes(content)
        page.goto(file.as_uri())
        return page

    yield show
    page.close()
    assert set(events) == {file.as_uri()}, events
