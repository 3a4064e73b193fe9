"""Who gets which browser, and who may use its URLs."""

import json

import httpx
import pytest
from playwright.sync_api import sync_playwright
from support.browser import Cdp, Refused, attachment, need_jails, start_site, url, wait_for_counts
from support.guest import out
from support.quotas import assert_refused, create
from websockets.exceptions import ConnectionClosed, InvalidStatus

from sandboxd import Sandbox, SandboxdError

pytestmark = pytest.mark.any_runtime


def test_only_sandboxes_of_one_group_share_a_browser(new_daemon):
    daemon = new_daemon()
    boxes = [Sandbox.create(timeout=1800, browser_group=it) for it in ["a", "a", None, "b"]]
    for box, browsers in zip(boxes, [1, 1, 2, 3], strict=True):
        box.browser_url()
        assert daemon.metrics()["browsers"] == browsers
    for box in boxes[:3]:
        box.kill()
    boxes[3].pause()
    daemon.stop()
    daemon.start()
    boxes[3].resume()
    (child,) = boxes[3].fork()
    assert daemon.api.get(f"/sandboxes/{child.id}").json()["browserGroup"] == "b"
    for box in (boxes[3], child, Sandbox.create()):
        box.browser_url()
    wait_for_counts(daemon, browsers=2, agents=3)
    for group in ["", "a\nb", "a" * 257]:
        assert_refused(create(daemon, browserGroup=group), 400, "1 to 256 bytes")
    assert_refused(create(daemon, browserGroup="a", browser=False), 400, "no browser")
    daemon.kill_all()


def test_a_sandbox_with_no_browser_gets_none_and_neither_do_its_forks(daemon):
    parent = Sandbox.create(timeout=1800, browser=False)
    for box in (parent, *parent.fork()):
        with pytest.raises(SandboxdError, match="with no browser"):
            box.browser_url()
        assert "with no browser" in out(box, 'curl -sS "$BROWSER_CDP_URL/json/version"')
        assert daemon.api.get(f"/sandboxes/{box.id}").json()["browser"] is False
    assert daemon.metrics()["browser_agents"] == 0


def test_a_viewer_can_only_watch_and_urls_can_be_revoked(daemon):
    box = Sandbox.create(timeout=1800)
    addresses = [box.browser_url(), box.browser_url(watch_only=True)]
    owner, viewer = (Cdp(it, legacy=True) for it in addresses)
    target, _ = owner.open("data:text/html,seen")
    assert viewer.pages() == owner.pages()
    session = viewer.attach(target)
    viewer.call("Page.startScreencast", session)
    assert viewer.event("Page.screencastFrame")["data"]
    for method in ["Runtime.evaluate", "Input.insertText", "Page.navigate", "Network.enable"]:
        with pytest.raises(Refused, match="only for watching"):
            viewer.call(method, session)
    for method in ["Storage.getCookies", "Target.closeTarget", "Sandboxd.takeOver"]:
        with pytest.raises(Refused, match="only for watching"):
            viewer.call(method, targetId=target)
    described = httpx.get(addresses[1].replace("ws", "http", 1) + "/json/list", trust_env=False)
    assert all(it["webSocketDebuggerUrl"].startswith(addresses[1]) for it in described.json())

    more = [Cdp(addresses[1], legacy=True) for _ in range(7)]
    with pytest.raises(InvalidStatus, match="409"):
        Cdp(addresses[1], legacy=True)
    assert box.browser_url() == addresses[0]
    for client in more:
        client.socket.close()

    box.revoke_browser_urls()
    for client, address in zip([owner, viewer], addresses, strict=True):
        with pytest.raises(ConnectionClosed):
            client.wait(lambda _: False)
        with pytest.raises(InvalidStatus, match="404"):
            Cdp(address, legacy=True)
    new = box.browser_url()
    box.pause()
    box.resume()
    with (client := Cdp(new)).socket:
        assert "data:text/html,seen" in client.pages().values()
    box.pause()
    box.revoke_browser_urls()
    box.resume()
    with pytest.raises(InvalidStatus, match="404"):
        Cdp(new, legacy=True)


def test_its_own_preview_urls_open_and_a_download_can_be_saved(daemon, sandbox, cdp, tmp_path):
    box, other = Sandbox.connect(sandbox.sandbox_id), Sandbox.create(timeout=1800)
    start_site(sandbox)
    client, inner = cdp(daemon, sandbox), url("inner", site="")
    for site in [box.url(8000).rstrip("/"), f"https://8000-{box.id}.sbx.localhost"]:
        session = client.open(url(f"<iframe src='{inner}'></iframe>", site))[1]
        read = """fetch("/who").then(it => it.text())
            .then(who => [location.origin, who, frames[0].document.body.innerText])"""
        assert client.evaluate(session, read) == [site, f"{box.id} 127.0.0.1", "inner"]
        with (stranger := Cdp(other.browser_url())).socket:
            assert "errorText" in stranger.call("Page.navigate", stranger.open()[1], url=site)
    elsewhere = client.call("Page.navigate", session, url=f"http://8000-{box.id}.bank.test")
    assert "errorText" in elsewhere

    with sync_playwright() as playwright:
        page = playwright.chromium.connect_over_cdp(box.browser_url(), timeout=0).new_page()
        page.set_default_timeout(0)
        page.goto(url(f"<a href='{attachment('a.txt', 'saved')}'>Get</a>"))
        with page.expect_download() as started:
            page.click("a")
        box.files.download(str(started.value.path()), tmp_path / "a.txt")
    assert (tmp_path / "a.txt").read_text() == "saved"


@pytest.mark.slow
def test_chromium_is_updated_while_the_daemon_runs(new_daemon, host):
    cache = host.new_path("cache")
    daemon = new_daemon(start=False)
    need_jails(daemon)
    daemon.fetch("--browser")
    needed = "{base,chromium,criu,erofs,kernel,qemu}-*"
    host.run(f"mkdir {cache}; cp -al {host.image_cache}/{needed} {cache}")
    usual, host.image_cache = host.image_cache, cache
    try:
        daemon.start().use()
        first, second = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
        client = Cdp(first.browser_url(), legacy=True)
        versions = f"ls -d {cache}/chromium-* | grep -v '[.]lock$'"
        old = host.run(versions).split()[-1]
        # A copy, since the file itself is shared with the real cache.
        program = f"{old}/usr/lib/chromium/chromium-headless-shell"
        host.run(f"p={program}; cp $p $p.2; touch -d '40 days ago' $p.2; mv $p.2 $p")
        doctor = daemon.command(f"doctor --quick {daemon.host_options()}")
        assert "40 days old" in host.attempt(doctor).stdout

        update = daemon.command(f"prepare --update-browser {daemon.host_options()}")
        new = json.loads(host.run(update))["browser"]
        assert host.run(versions).split() == [old, new]
        assert "40 days old" not in host.attempt(doctor).stdout
        second.browser_url()
        wait_for_counts(daemon, browsers=2, agents=2)
        assert client.evaluate(client.open()[1], "1 + 1") == 2
        daemon.kill_all()
        wait_for_counts(daemon, browsers=1, agents=0)
        newest = json.loads(host.run(update))["browser"]
        assert host.run(versions).split() == [new, newest]
        daemon.stop()
    finally:
        host.image_cache = usual
