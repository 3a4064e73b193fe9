"""The template `desktop`: E2B's SDK for it, the `computer` tool, and the dashboard."""

from concurrent.futures import ThreadPoolExecutor

import e2b_desktop
import httpx
import pytest
from conftest import daemon_like
from playwright.sync_api import expect
from support.dashboard import button
from support.guest import TIMEOUT, out
from test_agent_tools import complains, through_mcp
from websockets.sync.client import connect

from devtools.host import wait_for
from sandboxd import Sandbox
from sandboxd.langchain import SandboxToolkit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_daemon(seed):
    with daemon_like(seed, {}) as daemon:
        daemon.start().prepare("desktop")
        yield daemon


def wait_for_window(box, title):
    def has_focus():
        return title in box.run("xdotool getactivewindow getwindowname", timeout=TIMEOUT).stdout

    wait_for(f"the window {title}", has_focus, TIMEOUT)


def open_editor():
    box = Sandbox.create("desktop", timeout=3600)
    out(box, "touch note.txt; xdg-open note.txt >/dev/null 2>&1 &")
    wait_for_window(box, "note.txt")
    return box


def computer(box, action, **arguments):
    (tool,) = SandboxToolkit(sandbox=box).get_tools(["computer"])
    (picture,) = tool.invoke({"action": action, **arguments})
    assert picture["mime_type"] == "image/jpeg"


def wait_for_note(box, text):
    wait_for(f"{text} to be saved", lambda: box.files.read("note.txt") == text, TIMEOUT)


def test_e2bs_sdk_finds_the_desktop_running_and_can_stream_it(daemon):
    desktop = e2b_desktop.Sandbox.create(timeout=3600)
    box = Sandbox.connect(desktop.sandbox_id)
    assert (desktop.get_screen_size(), desktop.get_cursor_position()) == ((1024, 768), (512, 384))
    with Sandbox.create("desktop") as untouched:
        servers = "pgrep -f '^(/usr/bin/Xvfb|xfce4-session)'"
        assert out(box, servers) == out(untouched, servers)
    assert not box.run("pgrep -x ssh-agent").ok
    assert desktop.screenshot().startswith(b"\x89PNG")
    desktop.launch("xfce4-terminal")
    wait_for_window(box, "Terminal")
    assert desktop.get_application_windows("xfce4-terminal") == [desktop.get_current_window_id()]
    desktop.write("echo typed > note.txt")
    desktop.press("enter")
    wait_for("the command", lambda: box.run("grep typed note.txt").ok, TIMEOUT)

    desktop.stream.start(require_auth=True)
    host = {"Host": httpx.URL(desktop.stream.get_url()).netloc.decode()}
    assert "noVNC" in daemon.api.get("/vnc.html", headers=host).text
    route = {"E2b-Sandbox-Id": box.id, "E2b-Sandbox-Port": "6080"}
    address = daemon.url.replace("http", "ws", 1) + "/websockify"
    with connect(address, additional_headers=route, proxy=None, open_timeout=TIMEOUT) as vnc:
        assert vnc.recv(TIMEOUT).startswith(b"RFB 003")
    desktop.stream.stop()


def test_e2bs_sdk_can_ask_for_another_size(daemon):
    desktop = e2b_desktop.Sandbox.create(timeout=3600, resolution=(1280, 720))
    assert desktop.get_screen_size() == (1280, 720)
    box = Sandbox.connect(desktop.sandbox_id)
    wait_for("a new session", lambda: box.run("start-desktop --check").ok, TIMEOUT)


def test_an_agent_types_is_forked_and_saves_another_file_in_each_fork(daemon):
    parent = open_editor()
    computer(parent, "type", text="Dear $HOME, é ")
    children = parent.fork(2, timeout=3600)
    for name, child in zip(["one", "two"], children, strict=True):
        computer(child, "type", text=name)
        computer(child, "key", text="ctrl+s")
        wait_for_note(child, f"Dear $HOME, é {name}")
    assert parent.files.read("note.txt") == ""


def test_firefox_opens_a_page(daemon):
    box = Sandbox.create("desktop", timeout=3600)
    out(box, "echo '<title>Lamps</title>' > a.html; xdg-open a.html >/dev/null 2>&1 &")
    wait_for_window(box, "Lamps")


async def test_mcp_has_the_tool_and_explains_its_errors(daemon):
    async with through_mcp(daemon, "desktop") as call:
        for action in ["screenshot", "right_click", "drag", "double_click"]:
            answer = await call("computer", action=action, x=500, y=300)
            assert answer.images[0].startswith(b"\xff\xd8"), answer.text
        assert "1024x768" in await complains(call("computer", action="click", x=1024))
        assert "no key 'Entr'" in await complains(call("computer", action="key", text="Entr"))
        assert "up, down" in await complains(call("computer", action="scroll", text="$(id)"))
    async with through_mcp(daemon, "base") as call:
        assert "no desktop" in await complains(call("computer", action="screenshot"))


def test_a_person_takes_it_over_in_the_dashboard_and_hands_it_back(daemon, inside):
    page, box = inside, open_editor()
    button(page, box.id).click()
    button(page, "Desktop").click()
    button(page, "Take over").click()
    expect(page.get_by_alt_text("The desktop")).to_be_focused()
    with ThreadPoolExecutor() as threads:
        agent = threads.submit(computer, box, "key", text="2 ctrl+s")
        page.keyboard.type("hunterr")
        page.keyboard.press("Backspace")
        page.keyboard.press("Control+s")
        wait_for_note(box, "hunter")
        assert not agent.done()
        button(page, "Hand back").click()
        agent.result()
    wait_for_note(box, "hunter2")
    assert "unter" not in daemon.api.get(f"/v2/sandboxes/{box.id}/logs").text
