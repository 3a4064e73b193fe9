"""Short ways to use a sandbox's browser."""

import itertools
import json
import shlex
from pathlib import Path
from urllib.parse import urlencode

import playwright
import pytest
from websockets.sync.client import connect

from devtools.host import wait_for

from .guest import TIMEOUT, background

SITE = "http://localhost:8000"
#: The same server, and to a browser another site.
OTHER_SITE = "http://127.0.0.1:8000"
#: Playwright brings its own library for Node, and a Node that is new enough for Puppeteer.
DRIVER = Path(playwright.__file__).parent / "driver"
BROWSER_VMS = {
    "browser.isolation": "vm",
    "browser.cpus": 1,
    "browser.memory_mib": 2048,
    "start.timeout_seconds": 300,
}


def ask(daemon, sandbox, **options):
    return daemon.api.post(f"/sandboxd/v1/sandboxes/{sandbox.sandbox_id}/browser", json=options)


def cdp_url(daemon, sandbox, **options):
    answer = ask(daemon, sandbox, **options)
    assert answer.is_success, answer.text
    return answer.json()["cdpUrl"]


def start_site(*sandboxes):
    program = Path(__file__).with_name("site_server.py").read_text()
    for server in [background(it, f"python -Sc {shlex.quote(program)}") for it in sandboxes]:
        assert next(iter(server))[0].startswith("ready")
        server.disconnect()


def url(body, site=SITE, **headers):
    fields = {name.replace("_", "-"): value for name, value in headers.items()}
    return f"{site}/page?{urlencode({'body': body, **fields})}"


def script(body):
    return url(body, Content_Type="text/javascript")


def attachment(name, body, times=1):
    return url(body, times=times, Content_Disposition=f"attachment; filename={name}")


def browser_pids(daemon, pattern=""):
    """Of the processes in browsers' cgroups whose command line has `pattern`."""
    pids = daemon.jailed_pids("browser-*")
    files = " ".join(f"/proc/{pid}/cmdline" for pid in pids)
    found = daemon.host.attempt(f"grep -lsaE -e {shlex.quote(pattern)} /dev/null {files}").stdout
    return sorted(int(path.split("/")[2]) for path in found.split())


def browser_vmm_pids(daemon):
    def is_another(pid):
        return daemon.host.attempt(f"grep -qs /template/layer2.erofs /proc/{pid}/maps").returncode

    return {pid for pid in daemon.jailed_pids() if not is_another(pid)}


def need_jails(daemon):
    if daemon.has_browser_vms:
        pytest.skip("it looks at Chromium's processes, which are in a VM")


def wait_for_counts(daemon, browsers, agents):
    def match():
        now = daemon.metrics()
        return (now["browsers"], now["browser_agents"]) == (browsers, agents)

    wait_for(f"{browsers} browsers with {agents} agents", match, TIMEOUT)


class Refused(Exception):
    pass


def attempt(client, method, session=None, **params):
    try:
        return client.call(method, session, **params)
    except Refused as refused:
        return refused


class Cdp:
    """A client that sends what it is told to, and keeps all that it hears."""

    def __init__(self, address, **options):
        self.socket = connect(
            address, max_size=None, proxy=None, open_timeout=TIMEOUT, ping_interval=None, **options
        )
        self.heard = []
        self._ids = itertools.count(1)

    def send(self, method, session=None, **params):
        command = {"id": next(self._ids), "method": method, "params": params}
        self.socket.send(json.dumps(command | ({"sessionId": session} if session else {})))
        return command["id"]

    def wait(self, test):
        """The first message that passes `test`, also if it has come already."""
        for index in itertools.count():
            if index == len(self.heard):
                self.heard.append(json.loads(self.socket.recv(TIMEOUT)))
            if test(self.heard[index]):
                return self.heard[index]

    def event(self, method, **fields):
        def matches(message):
            return message.get("method") == method and fields.items() <= message["params"].items()

        return self.wait(matches)["params"]

    def call(self, method, session=None, **params):
        sent = self.send(method, session, **params)
        answer = self.wait(lambda message: message.get("id") == sent)
        if "error" in answer:
            raise Refused(answer["error"]["message"])
        return answer["result"]

    def attach(self, target):
        return self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]

    def open(self, address="about:blank", **options):
        """Returns a new page's target and session."""
        target = self.call("Target.createTarget", url="about:blank", **options)["targetId"]
        session = self.attach(target)
        self.call("Page.navigate", session, url=address)
        self.evaluate(session, "document.readyState == 'complete' || new Promise(r => onload = r)")
        return target, session

    def evaluate(self, session, expression):
        options = {"awaitPromise": True, "returnByValue": True, "userGesture": True}
        answer = self.call("Runtime.evaluate", session, expression=expression, **options)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def pages(self):
        infos = self.call("Target.getTargets")["targetInfos"]
        return {info["targetId"]: info["url"] for info in infos if info["type"] == "page"}
