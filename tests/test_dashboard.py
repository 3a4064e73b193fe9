"""The dashboard, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect
from support.chromium import local_chromium
from support.guest import TIMEOUT

from devtools.host import wait_for
from sandboxd import BuildError, Daemon, Recipe, Sandbox, Template
from sandboxd.langchain import SandboxToolkit

pytestmark = pytest.mark.any_runtime

EVIL = "<img src=x onerror=alert(1)>"
SCREEN = ".xterm-rows"
expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture
def page(daemon, tmp_path):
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


@pytest.fixture
def inside(daemon, page):
    sign_in(page, daemon.env["SANDBOXD_API_KEY"])
    expect(page.locator("#counts")).to_be_visible()
    return page


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def open_terminal(page, box):
    button(page, box.id).click()
    button(page, "Terminal").click()
    screen = page.locator(SCREEN)
    expect(screen).to_contain_text("$")
    return screen


def show(page, box, output):
    """Has the guest write exactly this to the terminal."""
    box.files.write("output", output)
    page.keyboard.type("cat output\n")


def allow_clipboard(page, text):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("(text) => navigator.clipboard.writeText(text)", text)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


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


def test_it_shows_the_teams_quotas(daemon, page):
    key = daemon.host.run(daemon.command("key create --team limited")).strip()
    daemon.host.run(daemon.command("team set limited --sandboxes 2 --storage 3g"))
    with Sandbox.create(timeout=1800, daemon=Daemon(daemon.url, key)):
        sign_in(page, key)
        quotas = page.get_by_role("region", name="Quotas")
        expect(quotas).to_contain_text(re.compile(r"Sandboxes1 of 2.*Storage.* of 3\.0 GiB"))
        expect(quotas.get_by_role("meter", name="Sandboxes")).to_have_attribute("value", "0.5")


def test_a_removed_key_leaves_nothing_for_the_next_team(daemon, page):
    key = daemon.host.run(daemon.command("key create --team leaving")).strip()
    box = Sandbox.create(timeout=1800, daemon=Daemon(daemon.url, key))
    try:
        sign_in(page, key)
        button(page, box.id).click()
        button(page, "Terminal").click()
        expect(page.locator(SCREEN)).to_contain_text("$")
        page.keyboard.type("echo secret-$((6 * 7))\n")
        expect(page.locator(SCREEN)).to_contain_text("secret-42")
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
    screen = open_terminal(page, box)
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
    wait_for("the command", lambda: page.title() and box.run("pgrep -x sleep").ok, TIMEOUT)
    page.keyboard.press("Shift+Tab")
    expect(button(page, "Close")).to_be_focused()
    page.keyboard.press("Enter")
    wait_for("the shell to end", lambda: not box.run("pgrep -x sleep").ok, TIMEOUT)


def test_a_full_screen_program_has_colours_and_the_mouse(inside):
    page, box = inside, Sandbox.create(timeout=1800)
    screen = open_terminal(page, box)
    box.files.write(
        "program",
        r"""stty raw -echo
        printf '\e[?1049h\e[?1000h\e[5;10H\e[38;5;208mindexed\e[38;2;1;2;3;48;2;4;5;6mdirect\e[m'
        head -c 12 > clicks
        printf '\e[?1000l\e[?1049l'
        stty sane""",
    )
    page.keyboard.type("echo before-$((6 * 7)); bash program\n")
    row = screen.locator("> div").nth(4)
    expect(row).to_have_text("indexeddirect")
    expect(row.get_by_text("indexed")).to_have_css("color", "rgb(255, 135, 0)")
    expect(row.get_by_text("direct")).to_have_css("color", "rgb(1, 2, 3)")
    expect(row.get_by_text("direct")).to_have_css("background-color", "rgb(4, 5, 6)")
    expect(screen).not_to_contain_text("before-42")

    # So far to the right, the column is sent as a byte that is not UTF-8.
    page.locator(".xterm-screen").click(position={"x": 1000, "y": 5})
    expect(screen).to_contain_text("before-42")
    expect(screen).not_to_contain_text("indexed")
    press = bytes.fromhex(box.run("od -An -tx1 -N6 clicks").stdout)
    assert (press[:4], press[4] > 127, press[5:]) == (b"\x1b[M ", True, b"!")


def test_the_terminal_follows_the_window_and_leaves_nothing_behind(inside):
    page, box = inside, Sandbox.create(timeout=1800)
    screen = open_terminal(page, box)
    page.keyboard.type("while sleep 0.2; do stty size > new; mv new size; done\n")

    def size():
        return [int(word) for word in box.run("cat size").stdout.split()]

    wait_for("its size", size, TIMEOUT)
    rows, columns = size()
    expect(screen.locator("> div")).to_have_count(rows)
    page.set_viewport_size({"width": 700, "height": 900})
    wait_for("fewer columns", lambda: page.title() and size()[1] < columns * 0.6, TIMEOUT)
    page.set_viewport_size({"width": 1280, "height": 900})
    wait_for("the first size", lambda: page.title() and size() == [rows, columns], TIMEOUT)

    button(page, "Events").click()
    expect(screen).to_have_count(0)
    assert page.evaluate("document.adoptedStyleSheets.length") == 0
    button(page, "Terminal").click()
    page.get_by_label("Terminal input").press_sequentially("echo secret-$((6 * 7))\n")
    expect(screen).to_contain_text("secret-42")
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert "secret-42" not in page.content()


def test_paste_copy_and_interrupt(inside):
    page, box = inside, Sandbox.create(timeout=1800)
    screen = open_terminal(page, box)
    allow_clipboard(page, "é\x1b[201~\nx")
    page.keyboard.type(r"printf '\e[?2004h%s\n' word$((6 * 7)); head -n2 > pasted; sleep 999")
    page.keyboard.press("Enter")
    expect(screen).to_contain_text("word42")
    page.keyboard.press("Control+v")
    page.keyboard.press("Enter")
    wait_for("the command", lambda: page.title() and box.run("pgrep -x sleep").ok, TIMEOUT)
    assert box.run("cat pasted").stdout == "\x1b[200~é[201~\nx\x1b[201~\n"

    screen.get_by_text("word42").dblclick(force=True)
    page.keyboard.press("Control+c")
    wait_for("the copy", lambda: clipboard(page) == "word42", TIMEOUT)
    expect(page.locator(".xterm-selection div")).to_have_count(0)
    assert box.run("pgrep -x sleep").ok
    page.keyboard.press("Control+c")
    wait_for("its end", lambda: page.title() and not box.run("pgrep -x sleep").ok, TIMEOUT)


def test_a_guests_output_stays_text(daemon, inside):
    page, box, dialogs = inside, Sandbox.create(timeout=1800), []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
    screen = open_terminal(page, box)
    allow_clipboard(page, "mine")
    titles = "\x1b]0;theirs\x07\x1b]2;theirs\x07\x1b[21t"
    copy = "\x1b]52;c;dGhlaXJz\x07\x1b]52;c;?\x07"
    link = f"\x1b]8;;{daemon.url}/health\x07a-link\x1b]8;;\x07"
    show(page, box, f"{titles}{copy}{link}\n{EVIL}\n")
    expect(screen).to_contain_text(EVIL)
    screen.get_by_text("a-link").hover(force=True)
    screen.get_by_text("a-link").click(force=True)
    # An answer to either question would come before this command, and spoil it.
    page.keyboard.type("echo done-$((6 * 7))\n")
    expect(screen).to_contain_text("done-42")
    assert (page.title(), clipboard(page)) == ("sandboxd", "mine")
    assert (dialogs, page.context.pages) == ([], [page])
    assert "theirs" not in page.content()

    policy = daemon.api.get("/dashboard/").headers["Content-Security-Policy"]
    assert "unsafe" not in policy
    assert {"script-src 'self'", "style-src 'self'", "trusted-types 'none'"} <= set(
        policy.split("; ")
    )


def test_a_guest_cannot_freeze_the_page(inside):
    page, box = inside, Sandbox.create(timeout=1800)
    screen = open_terminal(page, box)
    show(page, box, "".join(f"x\x1b[2147483647{final}" for final in "ILMSTZb") + "counted\n")
    expect(screen).to_contain_text("counted")
    page.keyboard.type("seq 300000\n")
    expect(screen).to_contain_text("299999")


def test_the_screen_shows_the_same_in_any_chunking(page):
    script = r"""async () => {
      const { openScreen } = await import("./screen.js");
      let seed = 1;
      const random = (below) => (seed = (seed * 48271) % 2147483647) % below;
      const pick = (items) => items[random(items.length)];
      const token = () => pick([
        () => pick([..."ab 漢\u0301\r\n\t\b\x07"]), () => "x".repeat(random(99)),
        () => `\x1b[${pick(["", "?"])}${pick(["", 2, 30, 1049, 1e20])};${random(50)}` +
          pick([..."ABCDEFGHJKLMPSTX@bdfhlmrsu"]),
        () => `\x1b${pick([..."78MDE", "(B", "]0;title\x07", "]8;;a\x1b\\"])}`,
      ])();
      const shown = async (text, size) => {
        const view = document.body.appendChild(document.createElement("div"));
        view.style.height = "200px";
        const stop = new AbortController(), { terminal, write } = openScreen(view, stop.signal);
        terminal.resize(80, 6);
        terminal.resize = () => {}; // Keeps it from being fitted to the view.
        const bytes = new TextEncoder().encode(text);
        for (let at = 0; at < bytes.length; at += size) await write(bytes.subarray(at, at + size));
        await new Promise((done) => terminal.write("", done));
        await new Promise((done) => (terminal.onRender(done), terminal.refresh(0, 5)));
        const rows = view.querySelector(".xterm-rows");
        const result = [rows.children.length, view.innerHTML.includes("title"), rows.innerHTML];
        stop.abort();
        view.remove();
        return result.join();
      };
      const failed = [];
      for (let round = 0; round < 100; round++) {
        const text = Array.from({ length: 60 }, token).join(""), whole = await shown(text, 1e9);
        if (whole !== await shown(text, 1 + random(7)) || !whole.startsWith("6,false"))
          failed.push(text);
      }
      return failed;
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
        wait_for(colour, lambda at=channel: picture.evaluate(has_colour, at), TIMEOUT)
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


def test_it_shows_the_pressure_and_who_sleeps(new_daemon, page):
    daemon = new_daemon({"sleep.idle_seconds": 0.25})
    box = Sandbox.create(timeout=1800)
    other = page.context.browser.new_page()
    other.goto(daemon.url)
    sign_in(other, daemon.env["SANDBOXD_API_KEY"])
    expect(other.locator("#rows")).to_contain_text("running, asleep")
    expect(other.locator("#pressure")).to_contain_text("plenty of memory. 1 of yours is asleep.")
    assert box.run("true").ok
    expect(other.locator("#pressure")).to_contain_text("The median of their last wakes is")
