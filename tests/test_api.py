import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection

import httpx
import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
)
from support.guest import background, run

from devtools.host import wait_for

pytestmark = pytest.mark.any_runtime


def listed(query=None, **options):
    pages, paginator = [], Sandbox.list(query, **options)
    while paginator.has_next:
        pages.append([info.sandbox_id for info in paginator.next_items()])
    return pages


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_create_get_connect_and_kill(daemon):
    sandbox = Sandbox.create(metadata={"job": "one"}, timeout=1000)
    info = sandbox.get_info()
    assert (info.name, info.state, info.metadata) == ("base", SandboxState.RUNNING, {"job": "one"})
    assert info.end_at - info.started_at == pytest.approx(
        timedelta(seconds=1000), abs=timedelta(seconds=1)
    )
    assert run(Sandbox.connect(sandbox.sandbox_id), "nproc") == str(info.cpu_count)

    assert sandbox.kill()
    assert not sandbox.kill()
    assert not sandbox.is_running()
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()
    assert "it was killed" in daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["message"]


def test_connect_only_extends_and_set_timeout_also_shortens(daemon, sandbox):
    sandbox.set_timeout(5000)
    sandbox.connect(timeout=10)
    assert 4000 < seconds_left(sandbox) < 5100
    sandbox.connect(timeout=9000)
    assert 8000 < seconds_left(sandbox) < 9100
    daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/refreshes", json={"duration": 20_000})
    assert seconds_left(sandbox) > 19_000

    waiting = background(sandbox, "sleep 3000")
    sandbox.set_timeout(1)
    with pytest.raises(SandboxException, match="killed or reached its end of life"):
        waiting.wait()
    assert "timeout passed" in daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["message"]


def test_list_filters_and_pages(daemon):
    awkward = {"a b": "c&d=%41+é"}
    boxes = [Sandbox.create(metadata=m, timeout=1800) for m in (awkward, {"a b": "x"}, awkward)]
    first, second, third = (box.sandbox_id for box in boxes)

    assert listed(limit=2) == [[third, second], [first]]
    assert listed(SandboxQuery(metadata=awkward), limit=1) == [[third], [first]]
    assert listed(SandboxQuery(state=[SandboxState.PAUSED])) == [[]]

    def ids(path, **params):
        return [item["sandboxID"] for item in daemon.api.get(path, params=params).json()]

    since = boxes[1].get_info().started_at.isoformat()
    assert ids("/v2/sandboxes", order="asc", startedAfter=since) == [second, third]
    assert ids("/v2/sandboxes", template="other") == []
    assert ids("/sandboxes", metadata="a%20b=x") == [second]


def test_metrics(daemon, sandbox):
    before = sandbox.get_metrics()[-1]
    assert 0 < before.mem_used < before.mem_total <= 512 << 20
    run(sandbox, "fallocate -l 100M file")
    wait_for("a sample", lambda: sandbox.get_metrics()[-1].disk_used > before.disk_used + 1e8)
    long_ago = datetime(2020, 1, 1, tzinfo=UTC)
    assert sandbox.get_metrics(start=long_ago, end=long_ago + timedelta(hours=1)) == []
    ids = {"sandbox_ids": f"{sandbox.sandbox_id},unknown"}
    latest = daemon.api.get("/sandboxes/metrics", params=ids).json()["sandboxes"]
    assert list(latest) == [sandbox.sandbox_id]


def test_logs(daemon, sandbox):
    failing = background(sandbox, "exit 3")
    with pytest.raises(SandboxException):
        failing.wait()

    def logs(**params):
        reply = daemon.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs", params=params)
        return [entry["message"] for entry in reply.json()["logs"]]

    ended = f"process {failing.pid} ended: exit status 3"
    assert logs() == ["sandbox started", f"process {failing.pid} started", ended]
    assert logs(level="warn") == logs(search="status") == logs(direction="backward", limit=1)
    old = daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}/logs").json()
    assert json.loads(old["logs"][1]["line"])["command"] == "/bin/bash -l -c exit 3"
    sandbox.kill()
    assert logs()[2:] == [ended, "sandbox ended: it was killed"]


def test_a_wrong_key_is_refused(daemon):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    reply = httpx.get(f"{daemon.url}/v2/sandboxes")
    assert (reply.status_code, reply.json()["code"]) == (401, 401)
    assert "X-API-Key" in reply.json()["message"]


def test_another_teams_sandbox_looks_like_none(daemon, sandbox):
    key = daemon.host.run(daemon.command("key create --team others")).strip()
    assert listed(api_key=key) == [[]]
    for method, path in [
        ("GET", "/sandboxes/{}"),
        ("DELETE", "/sandboxes/{}"),
        ("POST", "/sandboxes/{}/timeout"),
        ("POST", "/v2/sandboxes/{}/connect"),
        ("PUT", "/sandboxes/{}/network"),
        ("GET", "/sandboxes/{}/metrics"),
        ("GET", "/sandboxes/{}/logs"),
        ("GET", "/sandboxd/v1/sandboxes/{}/memory"),
    ]:
        url, headers = path.format(sandbox.sandbox_id), {"X-API-Key": key}
        reply = daemon.api.request(method, url, json={"timeout": 0}, headers=headers)
        message = f"sandbox {sandbox.sandbox_id} was not found"
        assert reply.json() == {"code": 404, "message": message}
    assert sandbox.is_running()


def test_a_refusal_leaves_its_connection_open(daemon):
    def late_body():
        time.sleep(0.3)
        yield b"{}"

    with contextlib.closing(HTTPConnection("127.0.0.1", daemon.port)) as connection:
        for key, status in [("wrong", 401), (daemon.env["E2B_API_KEY"], 404)] * 2:
            connection.request("POST", "/sandboxes/abc/pause", late_body(), {"X-API-Key": key})
            reply = connection.getresponse()
            assert (reply.status, json.load(reply)["code"]) == (status, status)


def body(**fields):
    return json.dumps({"templateID": "base", **fields})


BAD_CREATES = [
    (body(templateID="nope"), 404, "template 'nope' not found"),
    ("{", 400, "not a valid JSON object"),
    ("[]", 400, "not a valid JSON object"),
    ("", 400, "one of templateID and image"),
    ('{"a":' * 100_000, 400, "recursion limit"),
    (body(timeout=-1), 400, "timeout"),
    (body(timeout=4_000_000_000), 400, "at most 2592000 seconds"),
    (body(metadata={"a": 1}), 400, "metadata.a"),
    (body(metadata={"a": "x" * 70_000}), 400, "at most 64 KiB"),
    (body(envVars={"A=B": ""}), 400, "no name for a variable"),
    (body(envVars={"A": "\0"}), 400, "NUL"),
    (body(envVars={"A": "x" * 5_000_000}), 413, "limit of 1 MiB"),
    (body(network={"denyOut": ["example.org"]}), 400, "'example.org'"),
    (body(network={"maskRequestHost": "a\r\nb: c"}), 400, "maskRequestHost"),
    (body(autoPause=True, autoPauseMemory=False, autoResume={"enabled": True}), 400, "autoResume"),
    (body(pausedRetentionSeconds=5), 400, "pausedRetentionSeconds"),
    (body(memoryMB=1 << 20), 400, "limits.max_memory_mib"),
    (body(memoryMB=513), 400, "even number"),
    (body(cpuCount=0), 400, "cpuCount"),
    (body(volumeMounts=[{"name": "a", "path": "/a"}]), 404, "no volume 'a'"),
    (body(network={"egressProxy": {"address": "proxy"}}), 400, "egressProxy.address"),
    (body(network={"egressProxy": {"address": "10.0.0.1:1080"}}), 400, "may not reach"),
    (body(network={"egressProxy": {"address": "a.org:1", "password": "x"}}), 400, "go together"),
    (body(network={"httpsPorts": [49983]}), 400, "httpsPorts"),
    (body(network={"dnsServers": ["dns.example"]}), 400, "dnsServers"),
    (body(network={"rules": {"*": []}}), 400, "'*'"),
    (body(network={"rules": {"a.org": [{"transform": {"headers": {"Host": "b"}}}]}}), 400, "Host"),
    (body(network={"secrets": {"none": ["a.org"]}}), 400, "no secret 'none'"),
]


def test_a_bad_create_names_its_cause(daemon):
    for content, status, words in BAD_CREATES:
        for route in ("/sandboxes", "/v2/sandboxes"):
            reply = daemon.api.post(route, content=content)
            assert (reply.status_code, reply.json()["code"]) == (status, status), words
            assert words in reply.json()["message"]
    assert listed() == [[]]


def test_a_bad_route_or_query_names_its_cause(daemon):
    for method, path, status, words in [
        ("GET", "/v2/sandboxes?limit=0", 400, "limit"),
        ("GET", "/v2/sandboxes?limit=many", 400, "limit"),
        ("GET", "/v2/sandboxes?state=asleep", 400, "'asleep'"),
        ("GET", "/v2/sandboxes?nextToken=zzz", 400, "nextToken"),
        ("GET", "/sandboxes/%ff", 400, "UTF-8"),
        ("POST", "/sandboxes/abc/pause", 404, "abc was not found"),
        ("GET", "/snapshots?name=../b", 400, "'../b'"),
        ("DELETE", "/templates/base", 400, "stock template"),
        ("GET", "/templates/base/tags/groups", 501, "templates"),
        ("POST", "/v2/templates", 501, "templates"),
        ("POST", "/access-tokens", 501, "access tokens"),
        ("PATCH", "/sandboxes", 405, "PATCH"),
        ("GET", "/nothing", 404, "no route GET /nothing"),
    ]:
        reply = daemon.api.request(method, path)
        assert (reply.status_code, reply.json()["code"]) == (status, status), path
        assert words in reply.json()["message"]


def test_the_old_route_secures_a_sandbox_unless_told_not_to(daemon):
    for fields, status in [({}, 401), ({"secure": False}, 200)]:
        content = "\ufeff" + body(timeout=600, autoPause=False, **fields) + "\r\n"
        created = daemon.api.post("/sandboxes", content=content).json()
        assert ("envdAccessToken" in created) == (status == 401)
        reply = httpx.get(f"{daemon.url}/envs", headers={"E2b-Sandbox-Id": created["sandboxID"]})
        assert reply.status_code == status


def test_creates_with_one_idempotency_key_give_one_sandbox(daemon):
    with ThreadPoolExecutor(4) as threads:
        boxes = list(threads.map(lambda _: Sandbox.create(idempotency_key="job-1"), range(4)))
    assert [[box.sandbox_id] for box in boxes] == listed() * 4
    assert run(boxes[-1], "echo hello") == "hello"
    with pytest.raises(SandboxException, match="used for a different request"):
        Sandbox.create(idempotency_key="job-1", metadata={"other": "request"})

    boxes[0].kill()
    assert Sandbox.create(idempotency_key="job-1").sandbox_id != boxes[0].sandbox_id


def test_no_body_has_an_option_that_is_ignored(daemon, sandbox):
    for verb, route, known in [
        ("POST", "timeout", {"timeout": 60}),
        ("POST", "refreshes", {}),
        ("PUT", "paused-retention", {"pausedRetentionSeconds": None}),
    ]:
        path = f"/sandboxes/{sandbox.sandbox_id}/{route}"
        reply = daemon.api.request(verb, path, json=known | {"force": True})
        assert (reply.status_code, "force" in reply.json()["message"]) == (501, True)
