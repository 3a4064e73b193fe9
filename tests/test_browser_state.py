"""What follows a sandbox through a pause, a fork, a rollback, a move and a restart."""

import json
from unittest.mock import ANY

import pytest
from e2b import Sandbox, ServiceBusyException
from support.browser import OTHER_SITE, SITE, ask, cdp_url, start_site, url, wait_for_counts
from support.guest import TIMEOUT, run

from devtools.host import wait_for

STATE = "/var/lib/sandboxd/browser.json"
READ = "[document.cookie, localStorage.note]"


def write(client, session, note):
    client.evaluate(session, f"document.cookie = 'note={note}'; localStorage.note = '{note}'")


def read(client, address):
    (target,) = [target for target, shown in client.pages().items() if shown == address]
    return client.evaluate(client.attach(target), READ)


def test_a_fork_and_a_pause_carry_cookies_storage_and_tabs(daemon, sandbox, cdp, playwright):
    start_site(sandbox)
    address = cdp_url(daemon, sandbox)
    context = playwright(daemon, sandbox).contexts[0]
    (page,) = context.pages
    # Neither this origin's tab nor the one with the cookie is open at the end.
    page.goto(url("", OTHER_SITE, Set_Cookie="login=yes; HttpOnly"))
    page.evaluate(r"localStorage.setItem('__proto__', '\ud83d\"\n')")
    page.goto(url("one"))
    page.evaluate("document.cookie = 'note=parent'; localStorage.note = 'parent'")
    context.new_page().goto(url("two"))
    watcher = cdp(daemon, sandbox)
    apart = watcher.call("Target.createBrowserContext")["browserContextId"]
    write(watcher, watcher.open(url("apart"), browserContextId=apart)[1], "apart")
    passing = watcher.call("Target.createBrowserContext", disposeOnDetach=True)
    watcher.open(url("passing"), **passing)
    watcher.call("Target.setDiscoverTargets", discover=True, filter=[{}])
    watcher.heard.clear()

    (child,) = sandbox.fork(timeout=1800)
    assert len(watcher.pages()) == 4
    assert not [it for it in watcher.heard if it.get("method") == "Target.targetCreated"]
    assert cdp_url(daemon, child).split("/")[-1] != address.split("/")[-1]
    forked = cdp(daemon, child)
    assert sorted(forked.pages().values()) == [url("apart"), url("one"), url("two")]
    assert read(forked, url("one")) == ["note=parent", "parent"]
    assert read(forked, url("apart")) == ["note=apart", "apart"]
    write(forked, forked.open(url("child"))[1], "child")
    assert page.evaluate(READ) == ["note=parent", "parent"]
    # The guest's address is the same in both, and leads each to its own.
    listed = 'curl -sS "$BROWSER_CDP_URL/json/list"'
    assert ["child" in run(it, listed) for it in (sandbox, child)] == [False, True]

    child.pause()
    list(forked.socket)
    assert "the sandbox has stopped" in forked.socket.close_reason
    wait_for_counts(daemon, browsers=1, agents=1)
    assert "paused" in ask(daemon, child).json()["message"]
    child.connect(timeout=1800)
    resumed = cdp(daemon, child)
    assert read(resumed, url("child")) == ["note=child", "child"]
    session = resumed.open(f"{OTHER_SITE}/cookie")[1]
    found = resumed.evaluate(
        session, "[document.body.innerText, document.cookie, localStorage.getItem('__proto__')]"
    )
    assert found == ["login=yes", "", '\ud83d"\n']


def test_tabs_keep_their_session_storage_forms_and_scroll_position(daemon, sandbox, cdp):
    start_site(sandbox)
    page = """<script>early = sessionStorage.note</script><body style="height: 9000px">
        <input><input type=checkbox id=a checked><input type=password><textarea>old</textarea>
        <select><option>S<option>XL</select><div></div><script>setTimeout(() => document
        .querySelector("div").attachShadow({mode: "open"}).innerHTML = "<input>", 300)</script>"""
    fields = """fields = [...document.querySelectorAll("input, textarea, select"),
        document.querySelector("div").shadowRoot.firstChild]"""
    client = cdp(daemon, sandbox)
    for note in ["one", "two"]:
        session = client.open(url(page) + f"#{note}")[1]
        client.evaluate(session, "new Promise(wake => setTimeout(wake, 400))")
        client.evaluate(
            session,
            rf"""{fields}; fields[1].checked = false; fields[4].value = "XL"; scrollTo(0, 700);
            for (at of [0, 2, 3, 5]) fields[at].value = '"{note}\ud83d';
            sessionStorage.note = "{note}" """,
        )
    client.send("Runtime.evaluate", client.open(url("stuck"))[1], expression="alert()")
    snapshot = sandbox.create_snapshot().snapshot_id
    client.evaluate(session, "fields[0].value = sessionStorage.note = 'later'")
    route = f"/sandboxd/v1/sandboxes/{sandbox.sandbox_id}/rollback"
    daemon.api.post(route, json={"snapshotID": snapshot}).raise_for_status()
    read = f"""{fields}; [early, scrollY,
        ...fields.map(it => it.type == "checkbox" ? it.checked : it.value)]"""
    for box in (sandbox, Sandbox.create(snapshot, timeout=1800)):
        restored = cdp(daemon, box)
        for note in ["one", "two"]:
            text = f'"{note}\ud83d'
            wait_for_tab(restored, f"#{note}", read, [note, 700, text, False, "", text, "XL", text])


def wait_for_tab(client, ending, script, expected):
    """A client waits only so long for slow pages, which may still be loading when it connects."""

    def find():
        return [target for target, shown in client.pages().items() if shown.endswith(ending)]

    session = client.attach(*wait_for(ending, find, TIMEOUT))
    script = f"try {{ {script} }} catch {{}}"
    wait_for(ending, lambda: client.evaluate(session, script) == expected)


def test_a_rollback_takes_the_browser_back_too(daemon, sandbox, cdp):
    start_site(sandbox)
    client = cdp(daemon, sandbox)
    session = client.open(SITE + "/")[1]
    write(client, session, "before")
    snapshot = sandbox.create_snapshot().snapshot_id
    write(client, session, "after")
    route = f"/sandboxd/v1/sandboxes/{sandbox.sandbox_id}/rollback"
    daemon.api.post(route, json={"snapshotID": snapshot}).raise_for_status()
    assert read(cdp(daemon, sandbox), SITE + "/") == ["note=before", "before"]


@pytest.mark.any_runtime
def test_a_later_save_sees_what_has_changed_in_origins_that_are_closed(daemon, sandbox, cdp):
    start_site(sandbox)
    client = cdp(daemon, sandbox)
    session = client.open()[1]
    sites = [f"http://{name}.localhost:8000" for name in ("kept", "changed", "emptied")]

    def save(*scripts):
        for site, script in scripts:
            client.call("Page.navigate", session, url=site)
            client.evaluate(session, script)
        client.call("Page.navigate", session, url="about:blank")
        sandbox.create_snapshot()
        return json.loads(sandbox.files.read(STATE))["contexts"][0]["localStorage"]

    first = save(*((site, "localStorage.n = 1") for site in sites))
    assert first == dict.fromkeys(sites, '[["n","1"]]')
    second = save((sites[1], "localStorage.n = 2"), (sites[2], "localStorage.clear()"))
    assert second == {sites[0]: '[["n","1"]]', sites[1]: '[["n","2"]]'}


def test_state_that_cannot_be_read_or_written_is_named_and_kept(daemon, sandbox, cdp):
    for text, why in [("{", "EOF"), ('{"format": 9}', "format 9")]:
        sandbox.files.write(STATE, text, user="root")
        message = ask(daemon, sandbox).json()["message"]
        assert STATE in message
        assert why in message
    assert "format 9" in run(sandbox, 'curl -sS "$BROWSER_CDP_URL/json/version"')

    cookies = [{"name": "good", "value": "1", "domain": "a.org"}, {"name": "no domain"}]
    context = {"cookies": cookies, "urls": ["chrome://gpu", "data:,a"]}
    sandbox.files.write(STATE, json.dumps({"format": 1, "contexts": [context]}), user="root")
    client = cdp(daemon, sandbox)
    assert list(client.pages().values()) == ["data:,a"]
    assert [cookie["name"] for cookie in client.call("Storage.getCookies")["cookies"]] == ["good"]

    run(sandbox, f"rm {STATE}; mkdir {STATE}", user="root")
    with pytest.raises(ServiceBusyException, match=r"saving the browser's state.*is a directory"):
        sandbox.pause()
    assert list(client.pages().values()) == ["data:,a"]


@pytest.mark.any_runtime
def test_it_outlasts_a_move_to_a_browser_of_its_own_and_a_restart(new_daemon, cdp):
    daemon = new_daemon()
    mover, other = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    start_site(mover)
    client, _ = cdp(daemon, mover), cdp(daemon, other)
    write(client, client.open(SITE + "/")[1], "shared")
    address = cdp_url(daemon, mover, dedicated=True)
    wait_for_counts(daemon, browsers=2, agents=2)
    client = cdp(daemon, mover)
    assert read(client, SITE + "/") == ["note=shared", "shared"]

    write(client, client.open(url("own"))[1], "own")
    daemon.stop()
    daemon.start("--keep-sandboxes")
    mover.connect()
    assert ask(daemon, mover).json() == {
        "watchUrl": ANY,
        "cdpUrl": address,
        "httpUrl": address.replace("ws", "http", 1),
        "dedicated": True,
    }
    client = cdp(daemon, mover)
    assert read(client, url("own")) == ["note=own", "own"]

    write(client, client.open(url("kept"))[1], "kept")
    daemon.stop()
    daemon.start()
    assert read(cdp(daemon, mover), url("kept")) == ["note=kept", "kept"]
    # What a killed daemon leaves of a browser, the next one removes.
    daemon.stop("KILL")
    daemon.start()
    assert read(cdp(daemon, mover), url("kept")) == ["note=kept", "kept"]
    mover.kill()
    wait_for_counts(daemon, browsers=0, agents=0)
