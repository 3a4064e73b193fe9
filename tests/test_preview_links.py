"""Signed links to the ports of a private sandbox."""

from urllib.parse import urlsplit

import httpx
import pytest
from e2b import Sandbox as Stock
from support.chromium import local_chromium
from support.guest import TIMEOUT
from support.ports import EVERYWHERE, LOOPBACK, serve

import sandboxd
from devtools.host import wait_for
from sandboxd import Sandbox

pytestmark = pytest.mark.any_runtime

SOCKET = """(url) => new Promise((done) => {
  const socket = new WebSocket(url.replace("http", "ws") + "/socket");
  socket.onopen = () => done(true);
  socket.onerror = () => done(false);
})"""
LOADS = """(url) => new Promise((done) => {
  const script = Object.assign(document.createElement("script"), { src: url });
  script.onload = () => done(true);
  script.onerror = () => done(false);
  document.body.append(script);
})"""


def start(**options):
    box = Sandbox.create(timeout=1800, **options)
    serve(Stock.connect(box.id, timeout=1800))
    return box


def fetch(daemon, url, **headers):
    parts = urlsplit(url)
    target = f"{daemon.url}{parts.path}?{parts.query}"
    return httpx.get(target, headers={"Host": parts.netloc, **headers}, timeout=TIMEOUT)


def test_a_link_opens_one_port_of_one_sandbox_until_it_expires(daemon):
    box = start(public=False)
    (child,) = box.fork()
    link = box.signed_url(EVERYWHERE)
    reply = fetch(daemon, link.replace("/?", "/a?b=%7e&"), Cookie="own=1")
    assert (reply.json()["path"], reply.json()["headers"]["Cookie"]) == ("/a?b=%7e", "own=1")
    theirs, ours = reply.headers.get_list("set-cookie")
    assert (theirs, "HttpOnly" in ours, "Domain" in ours) == ("session=from-the-guest", True, False)
    cookies = f"sandboxd_preview=planted; {ours.split(';')[0]}; own=1"
    assert fetch(daemon, box.url(EVERYWHERE), Cookie=cookies).json()["headers"]["Cookie"] == "own=1"

    expiry = link.split("=")[1].split(".")[0]
    for wrong in [
        link.replace(f"//{EVERYWHERE}-", f"//{LOOPBACK}-"),
        link.replace(box.id, child.id),
        link.replace(expiry, str(int(expiry) + 1)),
        link[:-1],
    ]:
        assert fetch(daemon, wrong).status_code == 403
    box.pause()
    box.resume()
    assert fetch(daemon, link).is_success

    brief = box.signed_url(EVERYWHERE, expires_in=1)
    wait_for("it to expire", lambda: "has expired" in fetch(daemon, brief).text)
    with pytest.raises(sandboxd.InvalidRequestError, match="30 days"):
        box.signed_url(EVERYWHERE, expires_in=31 * 86400)


def test_a_person_can_use_the_page_and_another_sandboxs_page_cannot(daemon, tmp_path):
    box, other = start(public=False), start()
    url = box.url(EVERYWHERE)
    assert other.signed_url(EVERYWHERE) == other.url(EVERYWHERE) + "/"
    with local_chromium(tmp_path) as browser:
        page = browser.new_page()
        page.set_default_timeout(TIMEOUT * 1000)
        assert page.goto(url).status == 403
        assert page.goto(box.signed_url(EVERYWHERE)).status == 200
        assert page.goto(f"{url}/next").status == 200
        assert page.evaluate(SOCKET, url)
        assert page.evaluate(LOADS, f"{url}/script")
        assert page.evaluate(LOADS, f"{other.url(EVERYWHERE)}/script")

        page.goto(other.url(EVERYWHERE))
        assert not page.evaluate(SOCKET, url)
        assert not page.evaluate(LOADS, f"{url}/script")
