"""No client makes the daemon hold much memory, and no flood locks another client out."""

import subprocess

import httpx
import pytest
from e2b import RateLimitException, Sandbox
from support.floods import MIB, Flood, at_once, is_open, peak_memory, sockets
from support.guest import TIMEOUT, background, envd, run, visit, wait_until
from support.quotas import new_key

import sandboxd
from devtools.host import BINARY, wait_for

pytestmark = pytest.mark.any_runtime

#: It accepts connections on port 8000, and reads nothing. On 8001 it grants any upgrade.
DEAF_SERVER = r"""
import socket, threading
def serve(port, greeting):
    server, clients = socket.create_server(("", port), backlog=1000), []
    while True:
        clients.append(server.accept()[0])
        if greeting:
            clients[-1].recv(9999)
            clients[-1].sendall(greeting)
threading.Thread(target=serve, args=(8000, b"")).start()
serve(8001, b"HTTP/1.1 101 Go on\r\nConnection: upgrade\r\nUpgrade: tcp\r\n\r\n")
"""


def deaf(sandbox):
    sandbox.files.write("deaf.py", DEAF_SERVER)
    background(sandbox, "python deaf.py").disconnect()
    wait_until(sandbox, "ss -ltn | grep :8000 && ss -ltn | grep :8001")
    return sandbox


def count(daemon, metric, limit):
    return daemon.metrics().get(f'{metric}_total{{limit="{limit}"}}', 0)


def refusals(replies, setting):
    refused = [reply for reply in replies if reply.status_code == 429]
    for reply in refused:
        assert f"clients.{setting}" in reply.json()["message"]
        assert int(reply.headers["Retry-After"]) >= 1
    return len(refused)


def keyless(daemon):
    return httpx.Client(base_url=daemon.url, timeout=TIMEOUT, trust_env=False)


def test_unfinished_heads_take_little_memory_and_keep_nobody_out(new_daemon):
    daemon = new_daemon()
    sandbox = Sandbox.create(timeout=1800)
    waiting = background(sandbox, "until [ -e go ]; do sleep 0.1; done; echo done")
    peak_memory(daemon)
    before = peak_memory(daemon)
    with Flood(daemon) as flood:
        clients = [flood.connect(b"GET / HTTP/1.1\r\nA: " + b"a" * 60_000) for _ in range(2000)]
        wait_for("most to be closed", lambda: sum(map(is_open, clients)) < 500)
        assert run(Sandbox.create(), "echo alive") == "alive"
        wait_for("their memory to go", lambda: daemon.metrics()["buffered_bytes"] < 40 * MIB)
        # A daemon that is kept off the CPU may read them all before it closes any.
        assert peak_memory(daemon) - before < 2000 * (96 << 10)
    assert count(daemon, "closed", "buffer_mib") > 1500
    sandbox.files.write("go", "")
    assert waiting.wait().stdout == "done\n"


def test_a_head_has_limits_of_size_and_time_and_an_idle_connection_stays(new_daemon):
    daemon = new_daemon({"clients.head_seconds": 1})
    with Flood(daemon) as flood:
        assert flood.request("GET /health", {"A": "a" * 70_000}).recv(12) == b"HTTP/1.1 431"
        idle = flood.request("GET /health", {"A": "a" * 60_000})
        assert idle.recv(9999).startswith(b"HTTP/1.1 200")
        second_head = flood.request("GET /health", {})
        second_head.recv(9999)
        second_head.sendall(b"GET /hea")
        late = [second_head, flood.connect(b"GET /hea"), flood.connect(b"\x16\x03\x01")]
        wait_for("them to be closed", lambda: not any(map(is_open, late)))
        idle.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert idle.recv(12) == b"HTTP/1.1 200"
    assert count(daemon, "closed", "head_seconds") == 3


def test_an_address_loses_its_idle_connections_but_not_those_with_a_key(new_daemon):
    daemon = new_daemon({"clients.connections_per_address": 20})
    with Flood(daemon) as flood:
        ours = []
        for _ in range(30):
            ours.append(flood.request("GET /sandboxes", {"X-API-Key": daemon.env["E2B_API_KEY"]}))
            assert ours[-1].recv(12) == b"HTTP/1.1 200"
        silent = [flood.connect() for _ in range(100)]
        wait_for("the oldest to be closed", lambda: sum(map(is_open, silent)) <= 20)
        assert all(map(is_open, [*ours, silent[-1]]))
        assert flood.request("GET /dashboard/", {}).recv(12) == b"HTTP/1.1 200"
    assert count(daemon, "closed", "connections_per_address") >= 80


def test_unread_output_takes_little_of_the_kernels_memory_and_is_not_lost(daemon, sandbox):
    with Flood(daemon) as flood:
        clients = [flood.command(sandbox, "cat /dev/zero") for _ in range(30)]
        # A connection that has been fast has the largest buffers.
        for client in clients[:3]:
            client.makefile("rb").read(8 * MIB)
        wait_for("all to back up", lambda: sum(it > 100_000 for it in sockets(daemon)) >= 30)
        assert max(sockets(daemon) + sockets(daemon, sandbox)) < MIB
        for client in clients:
            assert len(client.makefile("rb").read(MIB)) == MIB


def test_the_team_that_holds_most_loses_its_stalled_streams(new_daemon):
    daemon = new_daemon({"clients.buffer_mib": 16})
    greedy, modest = Sandbox.create(timeout=1800), Sandbox.create(api_key=new_key(daemon))
    with Flood(daemon) as flood:
        kept = [flood.command(modest, "cat /dev/zero"), flood.command(greedy, "sleep 1800")]
        stalled = [flood.command(greedy, "cat /dev/zero") for _ in range(40)]
        wait_for("half to be closed", lambda: sum(map(is_open, stalled)) <= 20)
        assert all(map(is_open, kept))
        assert len(kept[0].makefile("rb").read(2 * MIB)) == 2 * MIB
        assert 0 < daemon.metrics()["buffered_bytes"] <= 16 * MIB
        assert run(modest, "echo alive") == "alive"
    wait_for("the memory to be free", lambda: daemon.metrics()["buffered_bytes"] < MIB)


def test_unfinished_bodies_count_against_the_same_memory(new_daemon):
    daemon = new_daemon({"clients.buffer_mib": 16})
    headers = {"X-API-Key": daemon.env["E2B_API_KEY"], "Content-Length": MIB}
    with Flood(daemon) as flood:
        clients = [flood.request("POST /sandboxes", headers, b" " * 900_000) for _ in range(60)]
        wait_for("most to be closed", lambda: count(daemon, "closed", "buffer_mib") >= 42)
        assert sum(map(is_open, clients)) <= 18
        assert run(Sandbox.create(api_key=new_key(daemon)), "echo alive") == "alive"


def test_so_do_uploads_by_http2_and_their_connections_to_the_guest_go_with_them(new_daemon):
    daemon = new_daemon({"clients.buffer_mib": 32})
    sandbox = deaf(Sandbox.create(timeout=1800))
    with Flood(daemon) as flood:
        assert flood.upload_by_http2(sandbox.get_host(8000), streams=5, size=MIB)
        assert not flood.upload_by_http2(sandbox.get_host(8000), streams=250, size=MIB)
        assert count(daemon, "closed", "buffer_mib") >= 1
        assert flood.upload_by_http2(sandbox.get_host(8000), streams=1, size=1000, frame=1)
        assert not flood.upload_by_http2(sandbox.get_host(8000), streams=1, size=8 * MIB, frame=16)
    wait_for("the guest's connections to close", lambda: sum(sockets(daemon, sandbox)) < 50_000)


def test_streams_and_websockets_count_as_open_until_they_end(new_daemon):
    daemon = new_daemon({"clients.open_requests": 6})
    sandbox, other = deaf(Sandbox.create(timeout=1800)), Sandbox.create(timeout=1800)
    upgrade = {"Host": sandbox.get_host(8001), "Connection": "upgrade", "Upgrade": "tcp"}
    with Flood(daemon) as flood:
        for _ in range(3):
            assert flood.request("GET /", upgrade).recv(12) == b"HTTP/1.1 101"
        assert refusals([visit(daemon, sandbox, 9999)], "open_requests") == 1
        assert visit(daemon, other, 9999).status_code == 502

        streams = [flood.command(sandbox, "sleep 1800") for _ in range(6)]
        assert refusals([envd(daemon, sandbox).get("/envs")], "open_requests") == 1
        with pytest.raises(RateLimitException, match=r"clients\.open_requests"):
            run(sandbox, "true")
        with pytest.raises(RateLimitException, match=r"clients\.open_requests"):
            sandbox.files.read("deaf.py")
        ours = sandboxd.Sandbox.connect(sandbox.sandbox_id)
        with pytest.raises(sandboxd.BusyError, match=r"clients\.open_requests"):
            ours.run("true")
        with pytest.raises(sandboxd.BusyError, match=r"clients\.open_requests"):
            ours.wait_for_port(9999)
        command = [BINARY, "exec", sandbox.sandbox_id, "true"]
        cli = subprocess.run(command, input="", capture_output=True, text=True)
        assert "(clients.open_requests); try again later" in cli.stderr

        streams[0].close()
        wait_for("a place", lambda: envd(daemon, sandbox).get("/envs").is_success)


def test_a_key_over_its_rate_is_told_to_wait_and_no_other_client_is(new_daemon):
    daemon = new_daemon({"clients.key_requests_per_second": 1})
    sandbox, other = Sandbox.create(timeout=1800), {"X-API-Key": new_key(daemon)}
    refused = refusals(at_once(100, lambda: daemon.api.get("/sandboxes")), "key_requests")
    assert 0 < refused < 100
    assert daemon.api.get("/sandboxes", headers=other).status_code == 200
    assert run(sandbox, "echo alive") == "alive"
    metrics = keyless(daemon).get("/metrics").text
    assert f'sandboxd_refused_total{{limit="key_requests_per_second"}} {refused}\n' in metrics
    # Both SDKs wait and try again.
    assert len(Sandbox.list().next_items()) == len(sandboxd.Sandbox.list()) == 1


def test_a_flood_with_no_valid_key_leaves_the_same_address_its_keys_and_sandboxes(new_daemon):
    daemon = new_daemon({"clients.address_requests_per_second": 1})
    sandbox, stranger = Sandbox.create(timeout=1800), keyless(daemon)
    upload = daemon.api.get("/templates/a/files/abc").json()["url"]
    sandbox.files.write("note", "text")
    for headers in ({}, {"X-API-Key": "wrong"}, {"E2b-Sandbox-Id": "none"}):
        replies = at_once(50, lambda it=headers: stranger.get("/sandboxes", headers=it))
        assert refusals(replies, "address_requests_per_second") > 0
    for call, status in [
        (lambda: stranger.get("/health"), 200),
        (lambda: daemon.api.get("/sandboxes"), 200),
        (lambda: stranger.get(sandbox.download_url("note")), 200),
        (lambda: stranger.put(upload), 200),
        (lambda: visit(daemon, sandbox, 9999), 502),
    ]:
        assert [reply.status_code for reply in at_once(8, call)] == [status] * 8
    assert run(sandbox, "echo alive") == "alive"


def test_visitors_of_one_sandbox_use_up_neither_its_owners_rate_nor_its_neighbours(new_daemon):
    daemon = new_daemon({"clients.sandbox_requests_per_second": 2})
    popular, neighbour = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    stranger, host = keyless(daemon), {"Host": popular.get_host(9999)}
    replies = at_once(100, lambda: stranger.get("/", headers=host))
    assert refusals(replies, "sandbox_requests_per_second") > 0
    assert [visit(daemon, neighbour, 9999).status_code for _ in range(5)] == [502] * 5
    assert [run(popular, "echo alive") for _ in range(5)] == ["alive"] * 5


def test_forged_signatures_have_a_rate_of_their_own(new_daemon):
    daemon = new_daemon({"clients.address_requests_per_second": 1})
    sandbox, stranger = Sandbox.create(timeout=1800), keyless(daemon)
    sandbox.files.write("note", "text")
    forged = {"path": "a" * 4000, "signature": "v1_" + "A" * 43}
    replies = at_once(50, lambda: stranger.get("/files", params=forged))
    assert {reply.status_code for reply in replies} == {401, 429}
    assert refusals(replies, "address_requests_per_second") > 0
    assert stranger.get("/dashboard/").status_code == 200
    signed = httpx.URL(sandbox.download_url("note")).raw_path.decode()
    assert visit(daemon, sandbox, 49983, signed).text == "text"


#: As root, it takes the agent's control port, and answers each call with megabytes of entries.
FALSE_AGENT = r"""
import ctypes, os, socket, threading
pidfd_getfd = lambda fd: ctypes.CDLL(None).syscall(438, os.pidfd_open(1), fd, 0)
for name in os.listdir("/proc/1/fd"):
    try:
        agents = socket.socket(fileno=pidfd_getfd(int(name)))
    except (OSError, ValueError):
        continue
    if agents.family == socket.AF_INET and agents.getsockname()[1] == 49982:
        agents.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        agents.shutdown(socket.SHUT_RD)
entry = b'{"unix_millis":0,"level":"info","message":"","fields":{"a":""}},'
def answer(client):
    entries = 60_000 if b"/journal" in client.recv(9999) else 120_000
    body = b"[" + (entry * entries)[:-1] + b"]"
    client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
server = socket.create_server(("", 49982), backlog=1000)
print("listening", flush=True)
while True:
    threading.Thread(target=answer, args=(server.accept()[0],)).start()
"""


@pytest.mark.vm_only("a container's root can't take its agent's sockets")
def test_a_guests_huge_metrics_and_logs_take_little_memory(new_daemon):
    daemon = new_daemon()
    sandbox = Sandbox.create(timeout=1800)
    sandbox.files.write("/tmp/agent.py", FALSE_AGENT)
    output = next(iter(background(sandbox, "python /tmp/agent.py", user="root")))
    assert output == ("listening\n", None, None)
    peak_memory(daemon)
    before, path = peak_memory(daemon), f"/sandboxes/{sandbox.sandbox_id}"
    for reply in at_once(20, lambda: daemon.api.get(f"{path}/metrics")):
        assert "a reply of over 256 KiB" in reply.json()["message"]
    ids = {"sandbox_ids": ",".join([sandbox.sandbox_id] * 100)}
    assert daemon.api.get("/sandboxes/metrics", params=ids).json() == {"sandboxes": {}}
    for reply in at_once(6, lambda: daemon.api.get(f"/v2{path}/logs")):
        assert len(reply.json()["logs"]) == 1000
    assert peak_memory(daemon) - before < 200 * MIB
