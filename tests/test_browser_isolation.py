"""Two agents in one browser, and the jail around it."""

import json
import re

import pytest
from e2b import Sandbox
from support.browser import (
    OTHER_SITE,
    SITE,
    Refused,
    attachment,
    attempt,
    browser_pids,
    cdp_url,
    need_jails,
    script,
    start_site,
    url,
    wait_for_counts,
)
from support.guest import run
from test_jail import namespaces, status
from websockets.exceptions import ConnectionClosed

from devtools.host import wait_for

pytestmark = pytest.mark.any_runtime

SECRET = "s3cret"
ALT, CONTROL = 1, 2
FIELD = "data:text/html,<textarea id=field></textarea><script>field.focus()</script>"
CHOOSER = "data:text/html,<input type=file style='width:99vw;height:99vh'>"
FIRST_FILE = "document.querySelector('input').files[0]"


@pytest.fixture
def pair(daemon, sandbox, cdp):
    """Two sandboxes, each with a client."""
    sandboxes = [sandbox, Sandbox.create(timeout=1800)]
    start_site(*sandboxes)
    clients = [cdp(daemon, it) for it in sandboxes]
    wait_for_counts(daemon, browsers=1, agents=2)
    return list(zip(sandboxes, clients, strict=True))


def refusal(client, method, session=None, **params):
    refused = attempt(client, method, session, **params)
    assert isinstance(refused, Refused), refused
    return str(refused)


def test_one_hears_nothing_of_what_the_other_does(pair):
    (box, owner), (other_box, spy) = pair
    _, spying = spy.open(f"{SITE}/who")
    assert spy.evaluate(spying, "document.body.innerText").split()[0] == other_box.sandbox_id
    for session in (None, spying, spy.call("Target.attachToBrowserTarget")["sessionId"]):
        spy.call("Target.setDiscoverTargets", session, discover=True, filter=[{}])
        spy.call(
            "Target.setAutoAttach",
            session,
            autoAttach=True,
            waitForDebuggerOnStart=True,
            flatten=True,
        )
        spy.call(
            "Browser.setDownloadBehavior",
            session,
            behavior="allow",
            downloadPath="/tmp",
            eventsEnabled=True,
        )
    spy.call("ServiceWorker.enable", spying)
    spy.call("Fetch.enable", spying)

    # The spy waits for every new page, and lets none go on. The owner's are not held up by that.
    context = owner.call("Target.createBrowserContext")["browserContextId"]
    frame = f"<iframe src='{url(SECRET, OTHER_SITE)}'></iframe><iframe name=near></iframe>"
    pages = [
        owner.open(url(frame, Set_Cookie=f"a={SECRET}")),
        owner.open(url(SECRET), browserContextId=context),
    ]
    session = pages[0][1]
    owner.call("Browser.setDownloadBehavior", behavior="default", eventsEnabled=True)
    owner.evaluate(session, f"localStorage.a = '{SECRET}'; open('{url(SECRET)}'); 0")
    owner.evaluate(session, f"new SharedWorker('{script(SECRET)}'); 0")
    owner.evaluate(
        session, f"navigator.serviceWorker.register('{script(f'// {SECRET}')}').then(() => 0)"
    )
    for opener, name in [("location", f"{SECRET}.txt"), ("near.location", f"{SECRET} (1).txt")]:
        owner.evaluate(session, f"{opener} = '{attachment(f'{SECRET}.txt', opener)}'")
        owner.event("Browser.downloadProgress", filePath=f"/home/user/Downloads/{name}")
        assert box.files.read(f"Downloads/{name}") == opener

    assert (
        spy.call("Storage.getCookies")
        == spy.call("Network.getAllCookies", spying)
        == {"cookies": []}
    )
    assert spy.evaluate(spying, "localStorage.length") == 0
    for session in (None, spying):
        assert len(spy.call("Target.getTargets", session)["targetInfos"]) == 4
        assert spy.call("Target.getBrowserContexts", session)["browserContextIds"] == []
    assert run(other_box, "ls Downloads /tmp/*.txt 2>/dev/null; true") == ""
    heard = json.dumps(spy.heard)
    assert not [word for word in [SECRET, "download", context, *owner.pages()] if word in heard]


def test_one_cannot_use_the_others_ids_or_act_on_the_whole_browser(daemon, pair):
    (_, owner), (_, thief) = pair
    context = owner.call("Target.createBrowserContext")["browserContextId"]
    target, session = owner.open(url(SECRET), browserContextId=context)
    window = owner.call("Browser.getWindowForTarget", targetId=target)["windowId"]
    own_session, pids = thief.open()[1], browser_pids(daemon, "remote-debugging-pipe.--user")

    assert "not found" in refusal(thief, "Runtime.evaluate", session, expression="1")
    for via in (None, own_session, thief.call("Target.attachToBrowserTarget")["sessionId"]):
        for method in ("attachToTarget", "activateTarget", "closeTarget", "getTargetInfo"):
            unknown = refusal(thief, f"Target.{method}", via, targetId="0" * 32, flatten=True)
            assert refusal(thief, f"Target.{method}", via, targetId=target, flatten=True) == unknown
        assert "No target" in refusal(thief, "Browser.getWindowForTarget", via, targetId=target)
        assert "No session" in refusal(thief, "Target.detachFromTarget", via, sessionId=session)
        assert "window" in refusal(
            thief, "Browser.setWindowBounds", via, windowId=window, bounds={}
        )
        for method in [
            "Target.createTarget",
            "Target.disposeBrowserContext",
            "Storage.getCookies",
            "Storage.clearCookies",
            "Browser.grantPermissions",
            "Browser.setDownloadBehavior",
            "Browser.cancelDownload",
        ]:
            assert "Failed to find" in refusal(thief, method, via, browserContextId=context, url="")
        for method in [
            "Tracing.start",
            "SystemInfo.getProcessInfo",
            "Browser.crash",
            "Browser.getHistograms",
            "Browser.getBrowserCommandLine",
            "Target.exposeDevToolsProtocol",
            "Target.sendMessageToTarget",
            "Target.autoAttachRelated",
            "Memory.simulatePressureNotification",
            "DOM.getFileInfo",
        ]:
            assert "does not offer it" in refusal(thief, method, via)
        assert "flatten" in refusal(thief, "Target.setAutoAttach", via, autoAttach=True)
    assert "only on a page" in refusal(thief, "Fetch.enable")
    for address in (
        "chrome://inducebrowsercrashforrealz",
        "chrome://gpu",
        "view-source:chrome://gpu",
    ):
        assert "does not open" in refusal(thief, "Page.navigate", own_session, url=address)
        assert "does not open" in refusal(thief, "Target.createTarget", url=address)

    # Each of these would crash Chromium, if it were passed on as it is.
    assert "2 MiB" in refusal(thief, "Page.navigate", own_session, url="http://a/" + "é" * 10**7)
    doomed = thief.call("Target.createBrowserContext")
    page, _ = thief.open(**doomed)
    thief.send("Target.disposeBrowserContext", **doomed)
    thief.send("Browser.getWindowForTarget", targetId=page)
    for _ in range(100):
        thief.send("Target.attachToBrowserTarget")
    wait_for(
        "the limit",
        lambda: thief.pages() and "limit" in str(attempt(thief, "Target.attachToBrowserTarget")),
    )

    thief.call("Browser.close", own_session)
    list(thief.socket)
    assert thief.socket.close_reason == "Browser.close was called"
    assert owner.evaluate(session, "document.body.innerText") == SECRET
    assert browser_pids(daemon, "remote-debugging-pipe.--user") == pids


def test_paths_and_file_urls_mean_the_sandboxs_own_files(daemon, pair):
    in_jail = "/usr/lib/chromium/vk_swiftshader_icd.json"
    assert "ICD" in daemon.host.run(f"cat {daemon.host.image_cache}/chromium-*{in_jail}")
    for box, _ in pair:
        page = "<script src='a b.js'></script><iframe src=framed.html></iframe>"
        framed = f"<script>parent.postMessage('{box.sandbox_id}', '*')</script>"
        files = {
            "index.html": page,
            "a b.js": "said = new Promise(r => onmessage = e => r(e.data))",
            "framed.html": framed,
            "id": box.sandbox_id,
        }
        box.files.write_files(
            [{"path": f"/tmp/{name}", "data": text} for name, text in files.items()]
        )
    shown = [client.open("file:///tmp/index.html")[1] for _, client in pair]

    for (box, client), session in zip(pair, shown, strict=True):
        assert client.evaluate(session, "said") == box.sandbox_id
        embed = f"""new Promise(done => document.body.append(Object.assign(
            document.createElement("script"),
            {{src: "{in_jail}", onload: () => done("read"), onerror: () => done("missing")}})))"""
        assert client.evaluate(session, embed) == "missing"
        for prefix in ("", "view-source:"):
            assert box.sandbox_id in client.evaluate(
                client.open(f"{prefix}file:///etc/hostname")[1], "document.body.innerText"
            )
            for path in (in_jail, "/files/", "/proc/1/root/usr/lib/chromium/"):
                assert "errorText" in client.call(
                    "Page.navigate", session, url=f"{prefix}file://{path}"
                )
        frame = client.call("Page.getFrameTree", session)["frameTree"]["frame"]["id"]
        for method in ("Network.loadNetworkResource", "Fetch.continueRequest"):
            assert "does not open" in refusal(
                client, method, session, url=f"file://{in_jail}", frameId=frame
            )

        for method in ("DOM.setFileInputFiles", "Input.dispatchDragEvent"):
            session = client.open(CHOOSER)[1]
            field = client.call(
                "Runtime.evaluate", session, expression="document.querySelector('input')"
            )

            def choose(path, client=client, session=session, field=field, method=method):
                if method == "DOM.setFileInputFiles":
                    return client.call(
                        method, session, files=[path], objectId=field["result"]["objectId"]
                    )
                data = {"items": [], "files": [path], "dragOperationsMask": 1}
                for step in ("dragEnter", "dragOver", "drop"):
                    client.call(method, session, type=step, x=50, y=50, data=data)

            for path, why in [(in_jail, "no such file"), ("/tmp", "is a directory")]:
                with pytest.raises(Refused, match=why):
                    choose(path)
            choose("/tmp/id")
            assert client.evaluate(session, f"{FIRST_FILE}.name") == "id"
            assert client.evaluate(session, f"{FIRST_FILE}.text()") == box.sandbox_id


def test_neither_a_download_nor_a_worker_gets_at_the_browsers_files(daemon, sandbox, cdp):
    need_jails(daemon)
    client = cdp(daemon, sandbox)
    service = browser_pids(daemon, "browser-service")[0]
    daemon.host.run(f"echo 'self.got = 1' > /proc/{service}/root/tmp/cell.js")
    sandbox.files.write("/tmp/a.html", "<a href=cell.js style='font-size:200px'>link</a>")
    session = client.open("file:///tmp/a.html")[1]
    client.call("Browser.setDownloadBehavior", behavior="default", eventsEnabled=True)
    for step in ("mousePressed", "mouseReleased"):
        click = {"x": 50, "y": 100, "button": "left", "clickCount": 1, "modifiers": ALT}
        client.call("Input.dispatchMouseEvent", session, type=step, **click)
    assert client.event("Browser.downloadProgress", state="canceled")["totalBytes"] == 0
    assert not sandbox.files.exists("Downloads/cell.js")

    program = "try { importScripts('file:///tmp/cell.js') } finally { postMessage(self.got ?? 0) }"
    worker = f"new Worker(URL.createObjectURL(new Blob([{json.dumps(program)}])))"
    assert client.evaluate(session, f"new Promise(r => {worker}.onmessage = e => r(e.data))") == 0


def test_the_clipboard_is_read_only_in_a_browser_of_ones_own(daemon, sandbox, cdp):
    other = Sandbox.create(timeout=1800)
    paste = {"type": "keyDown", "windowsVirtualKeyCode": ord("V"), "modifiers": CONTROL}

    def copy(client):
        session = client.open(FIELD)[1]
        client.call("Input.insertText", session, text=SECRET)
        client.call(
            "Input.dispatchKeyEvent", session, type="keyDown", commands=["selectAll", "cut"]
        )
        return session

    copy(cdp(daemon, other))
    thief = cdp(daemon, sandbox)
    session = thief.open(FIELD)[1]
    for key in [
        paste,
        paste | {"windowsVirtualKeyCode": 45, "modifiers": 8},
        paste | {"windowsVirtualKeyCode": CONTROL << 16 | ord("V"), "modifiers": 0},
        {"type": "rawKeyDown", "commands": ["PasteAndMatchStyle"]},
        {"type": "keyDown", "key": "Paste"},
    ]:
        refusal(thief, "Input.dispatchKeyEvent", session, **key)
    assert "clipboard" in refusal(
        thief, "Browser.grantPermissions", permissions=["clipboardReadWrite"]
    )
    assert "clipboard" in refusal(
        thief, "Browser.setPermission", permission={"name": "clipboard-read"}, setting="granted"
    )
    for step in ("mousePressed", "mouseReleased"):
        thief.call(
            "Input.dispatchMouseEvent",
            session,
            type=step,
            x=30,
            y=20,
            button="middle",
            clickCount=1,
        )
    assert thief.evaluate(session, "document.execCommand('paste'); field.value") == ""

    cdp_url(daemon, sandbox, dedicated=True)
    alone = cdp(daemon, sandbox)
    session = copy(alone)
    alone.call("Input.dispatchKeyEvent", session, **paste)
    assert alone.evaluate(session, "field.value") == SECRET


def test_pages_reach_neither_the_agent_nor_the_endpoint_nor_each_other(pair):
    (_, client), _ = pair
    session = client.open()[1]
    for address in (
        "localhost:49983/health",
        "169.254.0.21:49982/ready",
        "169.254.0.22:9222/json/list",
    ):
        assert (
            client.call("Page.navigate", session, url=f"http://{address}")["errorText"]
            == "net::ERR_SOCKS_CONNECTION_FAILED"
        )
    # With no way but the proxy, it finds no address, and doesn't say that it has given up.
    gather = """new Promise(done => {
        const peer = new RTCPeerConnection();
        peer.onicecandidate = event => done(event.candidate);
        peer.createDataChannel("");
        peer.setLocalDescription().then(() => setTimeout(done, 1000));
    })"""
    assert client.evaluate(client.open(SITE)[1], gather) is None


def test_malformed_cdp_gets_an_error_and_harms_nobody(pair):
    (_, careless), (_, neighbour) = pair
    session, own = neighbour.open(url("alive"))[1], careless.open()[1]
    start = f'{{"id":5,"sessionId":"{own}","method":"Runtime.evaluate","params":'
    for text, has_id in [
        ("", False),
        ("[1]", False),
        ('{"id":"5"}', False),
        ('{"id":5.5}', False),
        ("{" * 100_000, False),
        (start + '{}}\0{"id":1,"method":"Browser.crash"}', False),
        ('{"id":5}', True),
        ('{"id":5,"method":3}', True),
        ('{"id":5,"method":"Browser.getVersion","sessionId":4}', True),
        ('{"id":5,"method":"Browser.getVersion","method":"Browser.crash"}', True),
        ('{"id":5,"method":"Target.createTarget","params":{"url":[]}}', True),
        (start + "7}", True),
        (start + "{}}", True),
        (start + '{"expression":"1","a":1e999}}', True),
        (start + '{"expression":"1","a":' + "[" * 9999 + "]" * 9999 + "}}", True),
    ]:
        careless.socket.send(text)
        answer = json.loads(careless.socket.recv(600))
        assert (answer.get("id") == 5, "message" in answer["error"]) == (has_id, True), text[:99]
    assert careless.evaluate(own, "document.title = '\ud83d'") == "\ud83d"
    assert "\ud83d" in careless.evaluate(own, "document.title")
    assert len(careless.pages()) == 2
    careless.socket.send(b"\xff")
    with pytest.raises(ConnectionClosed, match="are text"):
        careless.socket.recv(600)
    assert neighbour.evaluate(session, "document.body.innerText") == "alive"


def test_the_browser_is_jailed_and_its_renderers_are_sandboxed(daemon, sandbox, cdp):
    need_jails(daemon)
    cdp(daemon, sandbox).open()
    host, (service,) = daemon.host, browser_pids(daemon, "browser-service")
    chromium = browser_pids(daemon, "remote-debugging-pipe.--user")[0]
    for pid in (service, chromium):
        found = status(host, pid)
        assert set(found["Uid"] + found["Gid"]) == {str(daemon.first_uid + 1_000_000)}
        assert [int(found[name][0], 16) for name in ("CapPrm", "CapBnd", "NoNewPrivs")] == [0, 0, 1]
        assert not set(namespaces(host, pid)) & set(namespaces(host, daemon.process.pid))
    assert re.findall(r"(\w+):", host.read(f"/proc/{chromium}/net/dev")) == ["lo"]
    mounts = [line.split() for line in host.read(f"/proc/{chromium}/mountinfo").splitlines()]
    access = {mount[4]: mount[5][:2] for mount in mounts}
    assert access == {"/": "ro", "/dev": "ro", "/proc": "rw", "/tmp": "rw", "/files": "rw"}
    assert (
        host.run(f"cd /proc/{chromium}/root; ls usr; find usr -perm /6000")
        == "include\nlib\nlib64\nshare\n"
    )
    # The service holds the sandboxes' tokens, so it is closed to the uid that it shares.
    assert host.run(f"stat -c %u /proc/{service}/mem") == "0\n"
    folders = daemon.cgroup_folders("browser-0")
    limits = host.attempt(f"cat {folders}/memory.{{max,limit_in_bytes}} {folders}/pids.max").stdout
    assert limits.split() == [str(16384 << 20), "8192"]

    renderer = browser_pids(daemon, "type=renderer")[-1]
    assert status(host, renderer)["Seccomp"] == ["2"]
    for name in ("user", "pid", "net"):
        assert (
            len(set(host.run(f"readlink /proc/{{{renderer},{chromium}}}/ns/{name}").split())) == 2
        )
