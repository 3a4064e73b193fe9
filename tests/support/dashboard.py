"""Short ways to use the dashboard."""

import contextlib

from playwright.sync_api import expect

from .chromium import local_chromium
from .guest import TIMEOUT

EVIL = "<img src=x onerror=alert(1)>"
SCREEN = ".xterm-rows"
expect.set_options(timeout=TIMEOUT * 1000)


@contextlib.contextmanager
def dashboard(daemon, tmp_path):
    """Afterwards: nothing came from elsewhere, and no script failed."""
    with local_chromium(tmp_path) as browser:
        page, urls, faults = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
        page.set_default_timeout(TIMEOUT * 1000)
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda it: "Security Policy" in it.text and faults.append(it.text))
        page.goto(daemon.url)
        yield page
        assert page.locator("img[src=x]").count() == 0
    assert faults == []
    assert all(url.startswith((daemon.url, "data:", "blob:")) for url in urls)


def sign_in(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{key}\n")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def open_terminal(page, box):
    button(page, box.id).click()
    button(page, "Terminal").click()
    screen = page.locator(SCREEN)
    expect(screen).to_contain_text("$")
    return screen
