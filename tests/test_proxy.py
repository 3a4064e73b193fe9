import socket

import httpx
import pytest
from e2b import Sandbox
from support.guest import envd, succeeds, visit
from support.ports import EVERYWHERE, LOOPBACK, LOOPBACK_6, serve
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect


def test_any_port_is_reached_by_its_host_name(daemon, sandbox):
    serve(sandbox)
    for port in (EVERYWHERE, LOOPBACK, LOOPBACK_6):
        reply = visit(daemon, sandbox, port, "/sandboxes/a%2Fb?c=d%20e")
        assert reply.json()["path"] == "/sandboxes/a%2Fb?c=d%20e"
        assert reply.json()["headers"]["Host"] == sandbox.get_host(port)
        assert reply.headers["set-cookie"] == "session=from-the-guest"
        content = bytes(range(256)) * 4000
        assert visit(daemon, sandbox, port, method="POST", content=content).content == content


def test_a_reply_streams_as_it_is_written(daemon, sandbox):
    headers = {"Host": serve(sandbox).get_host(LOOPBACK)}
    with httpx.stream("GET", f"{daemon.url}/events", headers=headers, timeout=600) as reply:
        lines = reply.iter_lines()
        assert next(lines) == "first"
        sandbox.files.write("go", "")
        assert list(lines) == ["second"]


@pytest.mark.parametrize("port", [EVERYWHERE, LOOPBACK])
def test_a_websocket_works_and_ends_with_its_sandbox(daemon, sandbox, port):
    url = f"ws://{serve(sandbox).get_host(port)}/socket"
    tcp = socket.create_connection(("127.0.0.1", daemon.port))
    with connect(url, sock=tcp, open_timeout=600, ping_interval=None) as websocket:
        for message in ("text", b"\x00\xff"):
            websocket.send(message)
            assert websocket.recv() == message
        sandbox.kill()
        with pytest.raises(ConnectionClosed):
            websocket.recv()


def test_on_the_apis_host_a_guest_gets_no_credentials_and_no_say(daemon, sandbox):
    routing = {"E2b-Sandbox-Id": serve(sandbox).sandbox_id, "E2b-Sandbox-Port": str(EVERYWHERE)}
    reply = daemon.api.get("/", headers=routing | {"Cookie": "dashboard=secret"})
    assert not {"X-Api-Key", "Cookie"} & set(reply.json()["headers"])
    assert "set-cookie" not in reply.headers
    assert reply.headers["content-security-policy"] == "sandbox"
    assert reply.headers["x-content-type-options"] == "nosniff"


def test_failures_have_the_words_that_clients_look_for(daemon, sandbox):
    closed = visit(daemon, sandbox, 9999).json()
    assert closed["code"] == 502
    assert "port is not open" in closed["message"]
    sandbox.kill()
    gone = visit(daemon, sandbox, 9999, method="POST", content=b"x" * 5_000_000).json()
    assert gone["code"] == 502
    assert (gone["message"], gone["sandboxId"]) == ("The sandbox was not found", sandbox.sandbox_id)
    assert "was not found: it was killed" in gone["reason"]


def test_a_refused_body_does_not_cost_the_next_request(daemon, sandbox):
    serve(sandbox)
    refused = visit(daemon, sandbox, EVERYWHERE, "/refuse", method="POST", content=b"unread")
    assert refused.status_code == 403
    assert visit(daemon, sandbox, EVERYWHERE).status_code == 200


def test_a_server_may_close_an_idle_connection_just_as_a_request_comes(daemon, sandbox):
    serve(sandbox)
    for port in (EVERYWHERE, LOOPBACK):
        assert [visit(daemon, sandbox, port, "/once").text for _ in range(5)] == ["once"] * 5
        assert visit(daemon, sandbox, port, method="POST", content=b"kept").text == "kept"


def test_envd_needs_its_own_sandboxs_token(daemon, sandbox):
    for token in ("", Sandbox.create()._envd_access_token):
        client = envd(daemon, sandbox, **{"X-Access-Token": token})
        assert client.post("/process.Process/List", json={}).json()["code"] == "unauthenticated"
        assert client.get("/files", params={"path": "/etc/shadow"}).status_code == 401
        assert client.get("/envs").status_code == 401


def test_only_the_daemon_reaches_the_identity_call(daemon, sandbox):
    assert "port is not open" in visit(daemon, sandbox, 49982, "/ready").json()["message"]
    assert envd(daemon, sandbox).post("/identity", json={}).status_code == 501
    assert succeeds(sandbox, "curl -f http://169.254.0.21:49983/health")
    assert not succeeds(sandbox, "curl -f http://169.254.0.21:49982/ready")


def test_a_private_sandbox_needs_its_traffic_token(daemon):
    sandbox = serve(Sandbox.create(network={"allow_public_traffic": False}, timeout=1800))
    for token, status in [("", 403), ("wrong", 403), (sandbox.traffic_access_token, 200)]:
        reply = visit(daemon, sandbox, EVERYWHERE, headers={"E2B-Traffic-Access-Token": token})
        assert reply.status_code == status
    assert "E2b-Traffic-Access-Token" not in reply.json()["headers"]


def test_the_host_can_be_masked_and_loopback_hidden(daemon):
    network = {"mask_request_host": "localhost:${PORT}", "expose_localhost_ports": False}
    sandbox = serve(Sandbox.create(network=network, timeout=1800))
    seen = visit(daemon, sandbox, EVERYWHERE).json()["headers"]
    assert seen["Host"] == f"localhost:{EVERYWHERE}"
    assert seen["X-Forwarded-Host"] == sandbox.get_host(EVERYWHERE)
    assert visit(daemon, sandbox, LOOPBACK).status_code == 502
