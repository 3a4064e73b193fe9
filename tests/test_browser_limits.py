"""The pool's sizes, each agent's limits, and crashes."""

import json

import pytest
from e2b import Sandbox
from support.browser import (
    Refused,
    ask,
    attachment,
    attempt,
    browser_pids,
    browser_vmm_pids,
    need_jails,
    start_site,
    url,
    wait_for_counts,
)
from support.guest import TIMEOUT, run
from websockets.exceptions import ConnectionClosed

from devtools.host import wait_for

pytestmark = pytest.mark.any_runtime

TIGHT = {
    "browser.max_tabs": 4,
    "browser.max_message_mib": 1,
    "browser.max_queued_mib": 4,
    "browser.max_transfer_mib": 1,
    "browser.max_page_mib": 200,
}
MAIN_PROCESS = "remote-debugging-pipe.--user"


def create(count, **options):
    return [Sandbox.create(timeout=1800, **options) for _ in range(count)]


def first_pids(daemon):
    """One process for each browser."""
    return browser_vmm_pids(daemon) | set(browser_pids(daemon, "browser-service"))


def test_on_a_busy_host_a_browser_gets_the_cpu_of_all_its_sandboxes(daemon):
    def weight(group):
        files = daemon.cgroup_folders(group) + "/cpu.{weight,shares}"
        return max(map(int, daemon.host.attempt(f"cat {files}").stdout.split()))

    sandboxes = create(3)
    for sandbox in sandboxes:
        ask(daemon, sandbox).raise_for_status()
    one = weight(daemon.slot_of(sandboxes[0].sandbox_id))
    heaviest = "slot-*" if daemon.has_browser_vms else "browser-*"
    wait_for("the weight of three", lambda: weight(heaviest) == 3 * one)
    sandboxes[0].kill()
    wait_for("the weight of two", lambda: weight(heaviest) == 2 * one)


def test_browsers_fill_up_stay_within_a_team_and_have_a_limit(new_daemon):
    daemon = new_daemon(
        {"browser.agents": 2, "browser.browsers": 3, "browser.browsers_per_team": 2}
    )
    assert daemon.metrics()["browsers"] == 0
    ours = create(3)
    for sandbox, browsers in zip(ours, (1, 1, 2), strict=True):
        ask(daemon, sandbox).raise_for_status()
        assert daemon.metrics()["browsers"] == browsers
    refused = ask(daemon, ours[2], dedicated=True)
    assert (refused.status_code, "browsers_per_team" in refused.text) == (429, True)
    assert ask(daemon, ours[2]).json()["dedicated"] is False

    key = daemon.host.run(daemon.command("key create --team other")).split()[-1]
    theirs = create(2, api_key=key)
    assert ask(daemon, theirs[0]).status_code == 404
    first_key, daemon.api.headers["X-API-Key"] = daemon.api.headers["X-API-Key"], key
    ask(daemon, theirs[0]).raise_for_status()
    wait_for_counts(daemon, browsers=3, agents=4)
    uids = daemon.host.run(f"ps -o uid= {' '.join(map(str, first_pids(daemon)))}; true").split()
    assert len(set(uids)) == 3
    assert ask(daemon, theirs[1], dedicated=True).status_code == 503
    # An empty browser gives way, and is not handed to the other team.
    ours[2].kill()
    wait_for_counts(daemon, browsers=3, agents=3)
    before = first_pids(daemon)
    ask(daemon, theirs[1], dedicated=True).raise_for_status()
    wait_for(
        "a new browser",
        lambda: len(first_pids(daemon) & before) == 2,
    )
    for sandbox in theirs:
        sandbox.kill()
    daemon.api.headers["X-API-Key"] = first_key
    daemon.kill_all()


def test_an_operator_can_turn_it_off(new_daemon):
    daemon = new_daemon({"browser.browsers": 0})
    (sandbox,) = create(1)
    assert ask(daemon, sandbox).status_code == 501
    assert "browser.browsers" in run(sandbox, 'curl -sS "$BROWSER_CDP_URL/json/version"')
    daemon.kill_all()


@pytest.mark.parametrize("limit", ["retire_agents", "retire_seconds", "retire_memory_mib"])
def test_a_worn_browser_takes_nobody_new_and_stops_once_drained(new_daemon, cdp, limit):
    daemon = new_daemon({f"browser.{limit}": 1})
    first, second = create(2)
    client = cdp(daemon, first)
    client.evaluate(client.open()[1], "new Promise(done => setTimeout(done, 1000))")
    ask(daemon, second).raise_for_status()
    wait_for_counts(daemon, browsers=2, agents=2)
    assert len(client.pages()) == 2
    first.kill()
    wait_for_counts(daemon, browsers=1, agents=1)
    daemon.kill_all()


def test_an_idle_sandbox_gives_up_its_browser_session_and_loses_nothing(new_daemon, cdp):
    daemon = new_daemon({"browser.idle_seconds": 2, "pause.idle_seconds": 2})
    (sandbox,) = create(1)
    client = cdp(daemon, sandbox)
    client.open("data:,kept")
    client.socket.close()
    wait_for_counts(daemon, browsers=0, agents=0)
    wait_for("its processes to go", lambda: not (browser_pids(daemon) or first_pids(daemon)))
    wait_for("the sandbox to be paused", lambda: daemon.metrics()["paused"] == 1, TIMEOUT)
    assert "data:,kept" in cdp(daemon, sandbox).pages().values()
    daemon.kill_all()


def test_each_limit_stops_one_agent_and_not_its_neighbour(new_daemon, host, cdp, pytestconfig):
    # Under emulation, a renderer is busy for seconds just to start.
    is_emulated = host.is_lab or pytestconfig.getoption("browser_vms")
    daemon = new_daemon(TIGHT | {"browser.spin_seconds": 30 if is_emulated else 3})
    greedy, modest = create(2)
    start_site(greedy)
    client, neighbour = cdp(daemon, greedy), cdp(daemon, modest)
    alive = neighbour.open("data:,alive")[1]
    client.call("Target.setDiscoverTargets", discover=True)
    _, session = client.open("data:text/html,<input type=file>")

    client.evaluate(session, "popups = Array.from({length: 5}, () => open()); 0")
    wait_for("the excess to close", lambda: len(client.pages()) == 4, TIMEOUT)
    with pytest.raises(Refused, match="max_tabs"):
        client.open()
    client.evaluate(session, "popups.forEach(popup => popup?.close())")
    wait_for("the popups to close", lambda: len(client.pages()) == 2, TIMEOUT)

    for hog in [
        "while (true) {}",
        "new Worker(URL.createObjectURL(new Blob(['while (true) {}'])))",
        "kept = Array.from({length: 30}, () => new Uint8Array(1e7).fill(1)); 0",
    ]:
        target, hogs = client.open("data:,hog")
        client.send("Runtime.evaluate", hogs, expression=hog)
        client.event("Target.targetDestroyed", targetId=target)

    with pytest.raises(Refused, match="max_message_mib"):
        client.evaluate(session, "'x'.repeat(3e6)")
    large = {"action": "open", "url": url("<p>word</p>", times=5000)}
    listing = daemon.api.post(
        f"/sandboxd/v1/sandboxes/{greedy.sandbox_id}/browser-actions", json=large
    )
    assert "too large to list its links and controls.]\nword\n" in listing.json()["text"]
    run(greedy, "head -c 2000000 /dev/zero > big")
    with pytest.raises(Refused, match="max_transfer_mib"):
        client.call("DOM.setFileInputFiles", session, files=["big"], nodeId=1)
    client.call("Browser.setDownloadBehavior", behavior="default", eventsEnabled=True)
    client.call("Page.navigate", session, url=attachment("huge", "x" * 100, times=20_000))
    client.event("Browser.downloadProgress", state="canceled")
    assert not greedy.files.exists("Downloads/huge")
    client.heard.clear()
    nowhere = {"behavior": "allow", "downloadPath": "/proc/nowhere", "eventsEnabled": True}
    client.call("Browser.setDownloadBehavior", **nowhere)
    client.call("Page.navigate", session, url=attachment("small", "x"))
    client.event("Browser.downloadProgress", state="canceled", receivedBytes=1)

    waiting = cdp(daemon, greedy)
    stuck = waiting.attach(next(iter(waiting.pages())))
    for _ in range(2048):
        waiting.send(
            "Runtime.evaluate",
            stuck,
            expression="self.p ??= new Promise(() => {})",
            awaitPromise=True,
        )
    with pytest.raises(Refused, match="unanswered"):
        waiting.pages()
    assert len(neighbour.pages()) == 2
    waiting.socket.close()
    wait_for(
        "room for commands", lambda: not isinstance(attempt(client, "Browser.getVersion"), Refused)
    )

    client.send("Runtime.evaluate", session, expression=" " * (1 << 20))
    with pytest.raises(ConnectionClosed, match="max_message_mib"):
        client.wait(lambda _: False)

    loud = cdp(daemon, greedy)
    context = loud.call("Target.createBrowserContext", disposeOnDetach=True)
    session = loud.open(**context)[1]
    loud.call("Runtime.addBinding", session, name="say")
    with pytest.raises(ConnectionClosed, match="event was too large"):
        loud.evaluate(session, "say('x'.repeat(2e6))")

    # This one stops reading, so its events pile up in the service.
    deaf, witness = cdp(daemon, greedy, max_queue=1), cdp(daemon, greedy)
    context = deaf.call("Target.createBrowserContext", disposeOnDetach=True)
    target, noisy = deaf.open(**context)
    witness.call("Target.setDiscoverTargets", discover=True)
    deaf.call("Runtime.addBinding", noisy, name="say")
    deaf.send("Runtime.evaluate", noisy, expression="setInterval(() => say('x'.repeat(5e5)), 20)")
    witness.event("Target.targetDestroyed", targetId=target)
    deaf.socket.socket.close()

    assert neighbour.evaluate(alive, "document.body.innerText") == "alive"
    assert witness.evaluate(witness.open()[1], "1 + 1") == 2
    daemon.kill_all()


def test_after_a_crash_clients_are_told_and_can_come_back_at_once(daemon, cdp):
    need_jails(daemon)
    sandboxes = create(2)
    clients = [cdp(daemon, sandbox) for sandbox in sandboxes]
    clients[0].open("data:,saved")
    sandboxes[0].create_snapshot()
    clients[0].open("data:,lost")
    daemon.host.run(f"kill -KILL {browser_pids(daemon, MAIN_PROCESS)[0]}")
    for client in clients:
        list(client.socket)
        assert (client.socket.close_code, client.socket.close_reason) == (
            1001,
            "the browser has crashed",
        )
    assert (
        json.loads(run(sandboxes[1], 'curl -fsS "$BROWSER_CDP_URL/json/list"'))[0]["type"] == "page"
    )
    client = cdp(daemon, sandboxes[0])
    assert sorted(client.pages().values()) == ["about:blank", "data:,saved"]

    daemon.host.run(f"kill -KILL {browser_pids(daemon, 'browser-service')[0]}")
    with pytest.raises(ConnectionClosed):
        client.wait(lambda _: False)
    assert len(cdp(daemon, sandboxes[0]).pages()) == 2
    wait_for_counts(daemon, browsers=1, agents=1)
