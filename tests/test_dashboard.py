"""The dashboard, in real Chromium."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect
from support.dashboard import EVIL, SCREEN, button, sign_in
from support.guest import TIMEOUT
from support.quotas import new_team, operate

from devtools.host import wait_for
from sandboxd import BuildError, Daemon, Recipe, Sandbox, Template
from sandboxd.langchain import SandboxToolkit

pytestmark = pytest.mark.any_runtime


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


def test_it_shows_steps_and_their_changes_and_goes_back(inside):
    box = Sandbox.create(timeout=1800)
    button(inside, box.id).click()
    button(inside, "Steps").click()
    button(inside, "Keep a history").click()
    expect(button(inside, "Fork: step 0")).to_be_visible()
    box.files.write("note", EVIL)
    button(inside, "Changes: step 1").click()
    expect(inside.get_by_label("Changed files")).to_contain_text(f"+{EVIL}")
    button(inside, "Roll back: step 0").click()
    button(inside, "Roll it back").click()
    expect(inside.get_by_role("table", name="Steps")).to_contain_text("undone")
    assert not box.files.exists("note")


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


def test_an_agents_browser_is_seen_live_and_can_be_taken_over(inside):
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

    form = "<input aria-label=Name style='width:100vw; height:100vh' onchange='value += `!`'>"
    browser.invoke({"action": "open", "url": f"data:text/html,{form}"})
    button(page, "Take over").click()
    expect(picture).to_be_focused()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(browser.invoke, {"action": "read"})
        picture.click()
        page.keyboard.type("mee")
        page.keyboard.press("Backspace")
        page.keyboard.press("Enter")
        assert not waiting.done()
        button(page, "Hand back").click()
        assert waiting.result().endswith('"Name" me!')
    button(page, "Desktop").click()
    expect(page.locator("#detail")).to_contain_text("It has no desktop")
    button(page, "Browser").click()
    expect(picture).to_be_visible()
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


def test_it_shows_a_pull_that_is_under_way(new_daemon, page, host):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host.share_port(port := silent.getsockname()[1])
        mirrors = {"slow.test": f"http://127.0.0.1:{port}"}
        daemon = new_daemon({"builds.mirrors": mirrors})
        with pytest.raises(httpx.ReadTimeout):
            daemon.api.post("/sandboxd/v1/pulls", json={"image": "slow.test/app"}, timeout=1)
        other = page.context.browser.new_page()
        other.goto(daemon.url)
        sign_in(other, daemon.env["SANDBOXD_API_KEY"])
        other.get_by_role("link", name="Templates").click()
        expect(other.locator("#template-rows")).to_contain_text("slow.test/appbeing pulled: 0 of")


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


def test_no_row_moves_under_the_pointer(inside):
    page, (old, box) = inside, [Sandbox.create(timeout=1800) for _ in range(2)]
    rows = page.locator("#rows tr")
    expect(rows).to_have_count(2)
    pause = button(rows.filter(has_text=old.id), "Pause")
    pause.hover()
    place = pause.bounding_box()

    new = Sandbox.create(timeout=1800, metadata={"long": "x" * 500})
    box.fork()[0].pause()
    box.kill()
    expect(rows).to_contain_text(["ended", old.id, new.id])
    expect(rows).to_have_count(4)
    assert pause.bounding_box() == place
    page.mouse.down()
    page.mouse.up()
    expect(rows.nth(1)).to_contain_text("paused")
    assert (old.info().state, new.info().state) == ("paused", "running")

    page.mouse.move(0, 0)
    expect(rows).to_have_count(3)
    expect(rows.last).to_contain_text(old.id)


def test_the_filter_and_the_tree(inside):
    labels = {"first": "x" * 300, "owner": "y" * 100 + "Ada Lovelace"}
    page, root = inside, Sandbox.create(timeout=1800, metadata=labels)
    (parent,) = root.fork()
    (child,) = parent.fork(metadata={"task": "7"})
    other = Sandbox.create(timeout=1800, metadata={"task": "7"})
    parent.kill()
    child.pause()
    rows = page.locator("#rows tr")
    expect(rows).to_contain_text([other.id, root.id, f"└ {child.id}"])

    for terms, wanted in {
        "task=7": [other, child],
        "task=7 running": [other],
        "Paused running task": [other, child],
        '"ada love" base paused': [child],
    }.items():
        page.get_by_label("Filter").fill(terms)
        expect(rows).to_have_text([re.compile(it.id) for it in wanted])
    mark = rows.locator("mark")
    expect(mark).to_have_text("Ada Love")
    shown, cell = mark.bounding_box(), rows.locator(".labels").bounding_box()
    assert shown["x"] + shown["width"] <= cell["x"] + cell["width"]


def test_an_error_has_the_buttons_words_and_goes_with_its_cause(daemon, page):
    team, alert = new_team(daemon, "erring"), page.get_by_role("alert")
    operate(daemon, "team set erring --sandboxes 1")
    paused = Sandbox.create(timeout=1800, daemon=team)
    paused.pause()
    running = Sandbox.create(timeout=1800, daemon=team)

    page.route("**/*", lambda route: route.abort())
    sign_in(page, team.api_key)
    expect(alert).to_contain_text("does not answer")
    expect(page.locator("main")).to_be_hidden()
    page.unroute("**/*")
    expect(alert).to_be_hidden()
    expect(page.locator("main")).to_be_hidden()
    page.keyboard.press("Enter")

    button(page, "Resume").click()
    expect(alert).to_contain_text("quota")
    running.kill()
    expect(alert).to_be_hidden()
    button(page, paused.id).click()
    button(page, "Browser").click()
    expect(alert).to_have_text(f"sandbox {paused.id} is paused, and Resume lets it go on")
    paused.resume()
    expect(alert).to_be_hidden()
    page.goto("about:blank")
    operate(daemon, "team rm erring --force")


def test_a_panel_follows_new_builds_and_the_list_shows_a_failed_one(inside):
    page, small = inside, {"cpus": 1, "memory_mib": 512}
    Template.build("again", Recipe().run("seq 200; echo last-$((1 + 1))"), **small)
    page.get_by_role("link", name="Templates").click()
    button(page, "again").click()
    log = page.get_by_label("Build log")
    expect(log).to_contain_text("last-2")
    expect(page.locator("#builds .ready")).to_be_visible()
    assert log.evaluate(
        "it => it.scrollTop > 0 && it.scrollHeight - it.scrollTop - it.clientHeight < 5"
    )

    with pytest.raises(BuildError):
        Template.build(
            "again", Recipe().run(r"printf '\033[1;32mgr%sn\033[0m\n' ee; false"), **small
        )
    expect(page.locator("#template-rows")).to_contain_text("ready, but its last build failed")
    expect(log.get_by_text("green", exact=True)).to_have_css("color", "rgb(19, 122, 70)")
    assert "\x1b" not in log.inner_text()


def test_snapshots_are_listed_and_events_end_with_the_newest(inside):
    page, box = inside, Sandbox.create(timeout=1800)
    for number in range(20):
        box.run(f"echo number-{number}")
    button(page, box.id).click()
    last = page.get_by_label("Events").get_by_text("number-19")
    page.get_by_label("Events").scroll_into_view_if_needed()
    expect(last).to_be_in_viewport()

    box.snapshot("saved", metadata={"why": EVIL})
    page.get_by_role("link", name="Snapshots").click()
    expect(page.locator("#snapshot-rows tr")).to_have_text(
        [re.compile(rf"saved:default.*never.* MiB{box.id}basewhy={re.escape(EVIL)}")]
    )
