"""The dashboard, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect
from support.chromium import local_chromium
from support.guest import PATIENCE

from devtools.host import wait_for
from sandboxd import BuildError, Daemon, Recipe, Sandbox, Template
from sandboxd.langchain import SandboxToolkit

pytestmark = pytest.mark.any_runtime

EVIL = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def page(daemon, tmp_path):
    """Afterwards: nothing came from elsewhere, and no script failed."""
    with local_chromium(tmp_path) as browser:
        page, urls, faults = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
        page.set_default_timeout(PATIENCE * 1000)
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


@pytest.fixture
def inside(daemon, page):
    sign_in(page, daemon.env["SANDBOXD_API_KEY"])
    expect(page.locator("#counts")).to_be_visible()
    return page


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def test_it_needs_a_key_and_has_two_themes(daemon, page):
    box = Sandbox.create(timeout=1800)
    sign_in(page, "e2b_00")
    expect(page.get_by_role("alert")).to_contain_text("does not know the API key")
    assert box.id not in page.content()
    sign_in(page, daemon.env["SANDBOXD_API_KEY"])
    expect(button(page, box.id)).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()

    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
    button(page, "Light or dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert box.id not in page.content()


def test_a_removed_key_leaves_nothing_for_the_next_team(daemon, page):
    key = daemon.host.run(daemon.command("key create --team leaving")).strip()
    box = Sandbox.create(timeout=1800, daemon=Daemon(daemon.url, key))
    try:
        sign_in(page, key)
        button(page, box.id).click()
        button(page, "Terminal").click()
        expect(page.locator(".terminal pre")).to_contain_text("$")
        page.keyboard.type("echo secret-$((6 * 7))\n")
        expect(page.locator(".terminal pre")).to_contain_text("secret-42")
        listing = daemon.host.run(daemon.command("key ls")).splitlines()
        (key_id,) = [line.split()[0] for line in listing if line.endswith("leaving")]
        daemon.host.run(daemon.command(f"key rm {key_id}"))

        expect(page.get_by_role("alert")).to_contain_text("does not know the API key")
        sign_in(page, daemon.env["SANDBOXD_API_KEY"])
        expect(page.locator("#counts")).to_have_text("0 running, 0 paused")
        assert not re.search(f"{box.id}|secret-42", page.content())
    finally:
        key = daemon.host.run(daemon.command("key create --team leaving")).strip()
        daemon.api.delete(f"/sandboxes/{box.id}", headers={"X-API-Key": key})


def test_fork_pause_and_kill_by_keyboard(inside):
    page, box = inside, Sandbox.create(timeout=1800, metadata={EVIL: EVIL})
    rows = page.locator("#rows tr")
    expect(rows).to_contain_text([f"{EVIL}={EVIL}"])
    expect(page.locator("#memory")).to_contain_text(re.compile(r"Private [0.]*[1-9]"))
    expect(page.locator("#starts")).to_contain_text("On demand: median")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page.get_by_label("Filter").focus()
    press("Tab", "Tab", "Tab", "Enter")
    expect(rows).to_contain_text([box.id, "└ "])
    press("Shift+Tab", "Enter")
    expect(button(rows.first, "Resume")).to_be_focused()
    assert box.info().state == "paused"
    expect(button(rows.first, "Resume")).to_be_enabled()
    press("Enter")
    expect(page.locator("#counts")).to_have_text("2 running, 0 paused")

    press("Tab", "Tab", "Enter", "Escape")
    expect(button(rows.first, "Kill")).to_be_enabled()
    assert len(Sandbox.list()) == 2
    press("Enter", "Tab", "Enter")
    expect(rows).to_have_count(1)
    (child,) = Sandbox.list()
    Sandbox.connect(child.id).run(["echo", EVIL])
    expect(page.get_by_label("Filter")).to_be_focused()
    press("Tab", "Enter")
    expect(page.locator("#detail")).to_contain_text(f"Forked from{box.id}")
    expect(page.get_by_label("Events")).to_contain_text(f"echo {EVIL}")


def test_the_terminal(inside):
    page, box = inside, Sandbox.create(timeout=1800)
    box.files.write(EVIL, "".join(f"line {number}\n" for number in range(100)))
    button(page, box.id).click()
    button(page, "Terminal").click()
    screen = page.locator(".terminal pre")
    expect(screen).to_contain_text("$")
    page.keyboard.type("ls; printf '\\e[31m%s\\e[m\\n' é$((1 + 1))X")
    page.keyboard.press("Backspace")
    page.keyboard.press("Enter")
    expect(screen.get_by_text("é2", exact=True)).to_have_css("color", "rgb(240, 113, 120)")
    expect(screen).to_contain_text(EVIL)

    page.keyboard.type("less ./*\n")
    expect(screen).to_contain_text("line 22")
    page.keyboard.type("G")
    expect(screen).to_contain_text("line 99")
    expect(screen).not_to_contain_text("line 22")
    page.keyboard.type("q")
    expect(screen).to_contain_text("é2")
    page.keyboard.type("sleep 999\n")
    wait_for("the command", lambda: page.title() and box.run("pgrep -x sleep").ok, PATIENCE)
    page.keyboard.press("Shift+Tab")
    expect(button(page, "Close")).to_be_focused()
    page.keyboard.press("Enter")
    wait_for("the shell to end", lambda: not box.run("pgrep -x sleep").ok, PATIENCE)


def test_the_screen_shows_the_same_in_any_chunking(page):
    script = r"""async () => {
      const { Screen } = await import("./screen.js");
      let seed = 1;
      const random = (below) => (seed = (seed * 48271) % 2147483647) % below;
      const pick = (items) => items[random(items.length)];
      const token = () => pick([
        () => pick([..."ab 漢\u0301\r\n\t\b\x07"]), () => "x".repeat(random(99)),
        () => `\x1b[${pick(["", "?"])}${pick(["", 2, 30, 1049, 1e20])};${random(50)}` +
          pick([..."ABCDEFGHJKLMPSTX@bdfhlmrsu"]),
        () => `\x1b${pick([..."78MDE", "(B", "]0;title\x07", "]8;;a\x1b\\"])}`,
      ])();
      const shown = (text, size) => {
        const view = document.createElement("pre"), screen = new Screen(view, 6, () => {});
        for (let at = 0; at < text.length; at += size) screen.write(text.slice(at, at + size));
        screen.draw();
        return [screen.lines.length, view.innerHTML.includes("title"), view.innerHTML].join();
      };
      return Array.from({ length: 100 }, () => Array.from({ length: 60 }, token).join(""))
        .filter((text) => shown(text, 1e9) !== shown(text, 1 + random(7)) ||
          !shown(text, 1e9).startsWith("6,false"));
    }"""
    assert page.evaluate(script) == []


def test_an_agents_browser_is_seen_live(inside):
    page, box = inside, Sandbox.create(timeout=1800)
    (browser,) = SandboxToolkit(sandbox=box).get_tools(["browser"])
    button(page, box.id).click()
    button(page, "Browser").click()
    has_colour = """(picture, channel) => {
      const canvas = new OffscreenCanvas(1, 1).getContext("2d");
      canvas.drawImage(picture, 0, 0);
      return canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)
        .every((it, at) => it > 200 === (at === channel));
    }"""
    picture = page.get_by_alt_text("The agent's tab")
    for channel, colour in [(0, "red"), (2, "blue")]:
        url = f"data:text/html,<title>{EVIL}</title><body style='background:{colour}'>"
        assert browser.invoke({"action": "open", "url": url}).startswith(EVIL)
        wait_for(colour, lambda at=channel: picture.evaluate(has_colour, at), PATIENCE)
    expect(page.get_by_label("Tab", exact=True)).to_contain_text(EVIL)
    box.kill()
    expect(page.locator("#detail")).to_contain_text("Disconnected")


def test_templates_and_a_builds_log(inside):
    with pytest.raises(BuildError):
        Template.build("broken", Recipe().run(f"echo '{EVIL}'; false"), cpus=1, memory_mib=512)
    inside.get_by_role("link", name="Templates").click()
    expect(inside.locator("#template-rows tr")).to_contain_text(
        ["base", "code-interpreter", "error"]
    )
    button(inside, "broken").click()
    expect(inside.get_by_label("Build log")).to_contain_text(EVIL)
