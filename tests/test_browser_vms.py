"""Browsers in VMs. With `--browser-vms`, all other tests of the browser use those too."""

import json

import pytest
from conftest import daemon_like
from e2b import Sandbox
from support.browser import (
    BROWSER_VMS,
    SITE,
    ask,
    attachment,
    browser_pids,
    browser_vmm_pids,
    start_site,
    wait_for_counts,
)
from support.guest import background, run
from websockets.exceptions import ConnectionClosed

pytestmark = pytest.mark.vm_only("a browser has a VM only where sandboxes have")

#: Prints the random bytes with which a TLS client greets it.
TLS_SERVER = """python3 -Sc 'import socket
server = socket.create_server(("127.0.0.1", 8443)); print("ready", flush=True)
open("hello", "w").write(server.accept()[0].recv(43, socket.MSG_WAITALL)[11:].hex())'"""


@pytest.fixture(scope="module")
def shared_daemon(seed):
    # With KVM, it is the default.
    with daemon_like(seed, {} if seed.has_browser_vms else BROWSER_VMS) as daemon:
        yield daemon.start()


@pytest.mark.slow_on_qemu
def test_no_chromium_runs_on_the_host_and_a_lost_vm_is_replaced(daemon, sandbox, cdp):
    start_site(sandbox)
    client = cdp(daemon, sandbox)
    session = client.open(f"{SITE}/who")[1]
    assert client.evaluate(session, "document.body.innerText") == f"{sandbox.sandbox_id} 127.0.0.1"
    client.call("Browser.setDownloadBehavior", behavior="default", eventsEnabled=True)
    client.call("Page.navigate", session, url=attachment("big", "x" * 100, times=30_000))
    client.event("Browser.downloadProgress", state="completed")
    assert sandbox.files.get_info("Downloads/big").size == 3_000_000
    refused = client.call("Page.navigate", client.open()[1], url="http://localhost:8001")
    assert refused["errorText"] == "net::ERR_SOCKS_CONNECTION_FAILED"

    assert browser_pids(daemon) == []
    programs = " ".join(f"/proc/{pid}/exe" for pid in daemon.jailed_pids())
    assert "chromium" not in daemon.host.attempt(f"readlink {programs}").stdout
    (vmm,) = browser_vmm_pids(daemon)
    sandbox.create_snapshot()
    daemon.host.run(f"kill -KILL {vmm}")
    with pytest.raises(ConnectionClosed):
        client.wait(lambda _: False)
    tabs = json.loads(run(sandbox, 'curl -fsS "$BROWSER_CDP_URL/json/list"'))
    assert f"{SITE}/who" in [tab["url"] for tab in tabs]
    wait_for_counts(daemon, browsers=1, agents=1)


def test_clones_of_one_chromium_share_no_random_numbers(daemon, cdp):
    secrets = []
    for _ in range(2):
        sandbox = Sandbox.create(timeout=1800)
        server = background(sandbox, TLS_SERVER)
        next(iter(server))
        ask(daemon, sandbox, dedicated=True).raise_for_status()
        client = cdp(daemon, sandbox)
        (first,) = client.pages()
        client.call("Page.navigate", client.attach(first), url="https://localhost:8443")
        server.wait()
        secrets += [first, sandbox.files.read("hello")]
    assert len(set(secrets)) == 4, secrets
