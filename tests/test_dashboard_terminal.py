"""The dashboard's terminal, in real Chromium."""

import pytest
from playwright.sync_api import expect
from support.dashboard import EVIL, button, open_terminal, sign_in
from support.guest import TIMEOUT

from devtools.host import wait_for
from sandboxd import Sandbox

pytestmark = pytest.mark.any_runtime


def show(page, box, output):
    """Has the guest write exactly this to the terminal."""
    box.files.write("output", output)
    page.keyboard.type("cat output\n")


def allow_clipboard(page, text):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("(text) => navigator.clipboard.writeText(text)", text)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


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

    button(page, "Close").click()
    expect(screen).to_have_count(0)
    assert page.evaluate("document.adoptedStyleSheets.length") == 0
    open_terminal(page, box)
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


def test_the_shell_outlasts_other_panes_a_second_click_and_another_sandbox(inside):
    page, box, other = inside, Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    screen = open_terminal(page, box)
    page.keyboard.type("nano draft\n")
    expect(screen).to_contain_text("GNU nano")
    page.keyboard.type("un")
    for name in ("Terminal", "Events", "Terminal"):
        button(page, name).click()
    expect(page.get_by_label("Terminal input")).to_be_focused()
    page.keyboard.type("sav")
    open_terminal(page, other)
    expect(screen).not_to_contain_text("GNU nano")
    button(page, box.id).click()
    expect(screen).to_contain_text("unsav")
    page.keyboard.type("ed")
    for key in ("F3", "Enter", "F2"):
        page.keyboard.press(key)
    wait_for(
        "the file", lambda: page.title() and box.run("cat draft").stdout == "unsaved\n", TIMEOUT
    )
    assert len(box.processes()) == 1


def test_no_key_and_no_output_is_lost_or_doubled_by_a_network_failure_or_a_pause(inside):
    page, box = inside, Sandbox.create(timeout=1800, auto_resume=True)
    screen, status = open_terminal(page, box), page.get_by_role("status")
    page.keyboard.type(
        "(until [ -e go ]; do sleep 0.1; done; echo me$((1+1))nwhile) & cat > typed\n"
    )

    def wait_for_typed(text):
        wait_for(text, lambda: page.title() and box.run("cat typed").stdout == text, TIMEOUT)

    # What is typed while the shell still edits its line has no echo.
    wait_for("cat", lambda: page.title() and box.files.exists("typed"), TIMEOUT)
    page.keyboard.type("one\n")
    wait_for_typed("one\n")

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.route("**/SendInput", lose_the_answer, times=1)
    page.route("**/Connect", lambda route: route.abort())
    page.keyboard.type("two\n")
    expect(status).to_contain_text("Connecting again")
    box.run("touch go; until ! pgrep -x sleep; do :; done")
    page.unroute("**/Connect")
    wait_for_typed("one\ntwo\n")
    expect(screen).to_contain_text("me2nwhile")

    button(page, "Pause").click()
    expect(status).to_contain_text("The sandbox is paused")
    page.get_by_label("Terminal input").press_sequentially("three\n")
    assert box.info().state == "paused"
    button(page, "Resume").click()
    wait_for_typed("one\ntwo\nthree\n")
    expect(screen).to_contain_text("three")
    assert [screen.inner_text().count(it) for it in ("one", "me2nwhile", "three")] == [2, 1, 1]

    box.kill()
    expect(status).to_contain_text("The shell has ended")


def test_an_open_terminal_holds_off_the_timeout(daemon, page):
    page.clock.install()
    page.reload()
    box = Sandbox.create(timeout=1800)
    sign_in(page, daemon.env["SANDBOXD_API_KEY"])
    open_terminal(page, box)
    button(page, "Events").click()
    box.set_timeout(200)
    soon = box.info().ends_at
    page.clock.fast_forward(61_000)
    wait_for("a later end", lambda: page.title() and box.info().ends_at > soon, TIMEOUT)


def test_function_keys_ctrl_slash_line_drawing_and_typing_after_a_selection(inside):
    page, box = inside, Sandbox.create(timeout=1800)
    screen = open_terminal(page, box)
    page.keyboard.type(r"stty raw -echo; printf '\e(0lqk\e(B word%s' 42; head -c 10 > keys" "\n")
    expect(screen).to_contain_text("┌─┐ word42")
    for key in ("F1", "F12", "Control+/"):
        page.keyboard.press(key)
    screen.get_by_text("word42").dblclick(force=True)
    page.keyboard.type("x")
    wanted = "\x1bOP\x1b[24~\x1fx"
    wait_for("the keys", lambda: page.title() and box.run("cat keys").stdout == wanted, TIMEOUT)
