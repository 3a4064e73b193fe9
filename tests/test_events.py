"""The record of what a sandbox has done, and the ways in which it gets out."""

import asyncio
import base64
import csv
import hashlib
import json
import time

import e2b
import httpx
import pytest
from conftest import connected_daemon
from playwright.sync_api import expect
from support.api import StandIn, new_token
from support.api_server import HOOK_PORT
from support.dashboard import EVIL, button
from support.guest import TIMEOUT, background, out, run
from support.internet import ALPHA, API, BETA, LINK_LOCAL
from support.quotas import new_key, operate
from support.shell import out as shell

from devtools.host import wait_for
from sandboxd import AsyncTeam, Daemon, Network, Sandbox, SandboxdError, Secret, Team, Webhook

HOST = "api.example.org"
CONFIG = {"egress.dns_servers": [API], "events.retry_seconds": 1, "events.max_mib": 1}
HOOK = f"http://{API}:{HOOK_PORT}/hook"


@pytest.fixture(scope="module")
def world(seed):
    api = StandIn(seed.host)
    with (
        connected_daemon(seed, CONFIG, api.trust) as daemon,
        api.running(f"nsenter --net={daemon.servers_namespace}", API),
    ):
        yield daemon, api


@pytest.fixture
def shared_daemon(world):
    return world[0]


@pytest.fixture
def api(world):
    world[1].take()
    return world[1]


def summaries(box, *types):
    return [it.summary for it in box.events(types=types)]


def test_one_command_tells_who_made_it_what_it_ran_where_it_went_and_why_it_ended(daemon):
    ci = Daemon(daemon.url, operate(daemon, "key create --name nightly-ci").strip())
    Secret.set("key", token := new_token())
    options = {"network": Network(deny=[BETA]), "secrets": {"key": HOST}, "daemon": ci}
    box = Sandbox.create(timeout=1800, **options)
    box.files.write("in put", "12345")
    assert box.files.read("in put") == "12345"
    command = f'curl -H "Authorization: $KEY" "https://{HOST}/a?code=1"; curl {BETA}; exit 3'
    box.run(command, env={"PASSWORD": "hunter2"}, timeout=TIMEOUT)
    box.pause()
    Sandbox.connect(box.id).set_timeout(1)
    wait_for("its end", lambda: summaries(box, "sandbox.lifecycle.killed"), TIMEOUT)
    daemon.stop()
    daemon.start()

    printed = shell(f"sandboxd events {box.id}")
    lines = iter(printed.splitlines())
    for words in [
        ("created from base", "nightly-ci]"),
        ("wrote in put (5 bytes)", "nightly-ci]"),
        ("read in put (5 bytes)",),
        ("ran process", command, "nightly-ci]"),
        (f"allowed tcp {HOST}:443 ({API})",),
        (f"GET https://{HOST}/a with the secret key",),
        (f"refused tcp {BETA}:80",),
        ("exited with 3",),
        ("paused (request)", "nightly-ci]"),
        ("resumed  [key",),
        ("ended: its timeout passed",),
    ]:
        assert any(all(it in line for it in words) for line in lines), (words, printed)
    everything = shell(f"sandboxd events --json {box.id}")
    assert "hunter2" not in everything
    assert token not in everything
    assert "its timeout passed" in shell(f"sandboxd ls --ended | grep {box.id}")
    assert "curl" not in repr(daemon.query("SELECT * FROM events"))
    assert any("default" in line for line in daemon.logs().splitlines() if box.id in line)


def test_a_command_that_nobody_waits_for_has_its_exit_recorded(daemon, sandbox):
    run(sandbox, "mkfifo go")
    command = background(sandbox, "cat go; exit 7")
    command.disconnect()
    box = Sandbox.get(sandbox.sandbox_id)
    # By the end of this, the guest has seen the first client go.
    out(box, "sleep 1; echo > go")
    exited = f"process {command.pid} exited with 7"
    wait_for("its exit", lambda: exited in summaries(box), TIMEOUT)


def test_the_log_and_the_metrics_outlast_a_resume_and_the_end(daemon):
    box = Sandbox.create(timeout=1800)
    box.run("timeout 12 yes > /dev/null", timeout=TIMEOUT)
    box.pause()
    box.resume()
    life = ["sandbox started", "sandbox paused", "sandbox resumed"]
    assert [it.message for it in box.logs() if it.message.startswith("sandbox")] == life
    box.kill()
    first, started, ended, *_, last = box.logs()
    assert (first.message, last.message) == (life[0], "sandbox ended: it was killed")
    assert "timeout 12" in started.fields["command"]
    assert ended.message.endswith("status 124")
    assert max(it.cpu_percent for it in box.metrics()) > 1


@pytest.mark.any_runtime
def test_e2bs_routes_have_a_sandboxs_life(daemon):
    sandbox = e2b.Sandbox.create(timeout=1800, metadata={"a": "b"})
    run(sandbox, "true")
    (child,) = sandbox.fork()
    sandbox.set_timeout(900)
    sandbox.pause()
    sandbox.connect().kill()
    path = f"/events/sandboxes/{sandbox.sandbox_id}"
    events = daemon.api.get(path, params={"orderAsc": True}).json()
    kinds = ["created", "checkpointed", "updated", "paused", "resumed", "killed"]
    assert [it["type"] for it in events] == [f"sandbox.lifecycle.{it}" for it in kinds]
    assert {
        (it["sandboxTemplateId"], it["eventData"]["sandbox_metadata"]["a"]) for it in events
    } == {("base", "b")}
    assert events[-1]["eventData"]["kill_reason"] == "request"
    assert all(it["key"] for it in events)
    two = {"types": [events[0]["type"], events[3]["type"]], "offset": 1, "limit": 1}
    assert daemon.api.get(path, params=two).json() == events[:1]
    assert daemon.api.get("/events/sandboxes").json()[0] == events[-1]
    (forked,) = Team.events(sandbox_id=child.sandbox_id)
    assert (forked.data["parent_id"], forked.key_id) == (sandbox.sandbox_id, events[0]["key"]["id"])
    assert daemon.api.get(f"/unstable/sandboxes/{sandbox.sandbox_id}/record").json()["stoppedAt"]
    assert "no type of event" in daemon.api.get(path, params={"types": "sandbox.x"}).text


@pytest.mark.any_runtime
def test_another_team_sees_none_and_a_read_only_key_no_command(daemon):
    box = Sandbox.create(timeout=1800)
    out(box, "echo password")
    other = Daemon(daemon.url, new_key(daemon))
    reader = Daemon(daemon.url, operate(daemon, "key create --read-only").strip())
    assert Team.events(sandbox_id=box.id, daemon=other) == []
    seen = Team.events(sandbox_id=box.id, daemon=reader)
    assert [it.type for it in seen] == ["sandbox.lifecycle.created"]
    with pytest.raises(SandboxdError, match="read-only"):
        Team.events(types="sandbox.command.started", daemon=reader)
    # Nor can somebody who has only its id write to its record.
    stranger = {"E2b-Sandbox-Id": box.id}
    assert httpx.get(f"{daemon.url}/files?path=x", headers=stranger, trust_env=False).is_error
    assert summaries(box, "file") == []


@pytest.mark.any_runtime
def test_a_flood_is_counted_and_pushes_out_no_other_kind(daemon):
    box = Sandbox.create(timeout=1800, network=Network(internet=False))
    flood = f"""
import socket, time
udp = socket.socket(type=socket.SOCK_DGRAM)
for port in range(1, 40001):
    udp.sendto(b'', ('{ALPHA}', port))
    time.sleep(0.001 if port % 2 else 0)
"""
    out(box, ["python", "-c", flood])
    wait_for("the count", lambda: summaries(box, "sandbox.network.unrecorded"), TIMEOUT)
    size = "SELECT SUM(bytes) FROM events WHERE category = 'network'"
    wait_for("the oldest to go", lambda: int(daemon.query(size)[0][0]) < 1.1 * (1 << 20))
    assert len(box.events(types="network")) > 1000
    assert [len(summaries(box, it)) for it in ("lifecycle", "command")] == [1, 2]


@pytest.mark.any_runtime
def test_old_events_are_deleted(daemon):
    old, new = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    assert old.events()
    daemon.stop()
    daemon.query(f"UPDATE events SET at = at - 7 * 86400000000 WHERE sandbox_id = '{old.id}'")
    daemon.start()
    wait_for("them to go", lambda: not old.events())
    assert new.events()


@pytest.mark.any_runtime
def test_a_webhook_is_signed_and_tried_again_across_a_restart(daemon, api):
    daemon.host.run(f"touch {api.folder}/failing")
    types = ["sandbox.lifecycle.created", "sandbox.command.exited"]
    hook, requests = Webhook.create("ci", HOOK, secret="s3cret", types=types), []
    box = Sandbox.create(timeout=1800, metadata={"a": "é"})
    wait_for("a first try", lambda: requests.extend(api.take()) or requests)
    daemon.stop()
    daemon.host.run(f"rm {api.folder}/failing")
    daemon.start()
    path = f"/events/webhooks/{hook.id}"
    wait_for(
        "a success",
        lambda: not daemon.api.get(f"{path}/deliveries").json()[0]["nextAttemptAt"],
        TIMEOUT,
    )
    requests += api.take()
    assert len({it["body"] for it in requests}) == 1
    assert len({it["headers"]["e2b-delivery-id"] for it in requests}) == len(requests) > 1
    headers, body = requests[-1]["headers"], requests[-1]["body"]
    digest = base64.b64encode(hashlib.sha256(f"s3cret{body}".encode()).digest()).decode()
    assert (headers["e2b-signature"], headers["e2b-webhook-id"]) == (digest.rstrip("="), hook.id)
    event = json.loads(body)
    assert (event["sandbox_id"], event["event_data"]["sandbox_metadata"]) == (box.id, {"a": "é"})
    assert "delivered" in shell(f"sandboxd webhook ls {hook.id}")

    assert daemon.api.patch(path, json={"enabled": False}).json()["events"] == types
    out(Sandbox.connect(box.id), "exit 0")
    assert box.events()
    assert len(daemon.api.get(f"{path}/deliveries").json()) == 1
    assert "s3cret" not in daemon.api.get(path).text + repr(daemon.query("SELECT * FROM webhooks"))
    Webhook.remove(hook.id)
    assert Webhook.list() == []


@pytest.mark.any_runtime
def test_a_webhook_reaches_only_what_a_sandbox_may(daemon):
    hosts = [LINK_LOCAL, "127.0.0.1", "localhost", "[::1]", "2130706433"]
    ids = [shell(f"sandboxd webhook create a 'http://{it}/' --secret s") for it in hosts]
    Sandbox.create(timeout=1800)
    for id in ids:
        wait_for("a try", lambda id=id: "may not reach" in shell(f"sandboxd webhook ls {id}"))
        shell(f"sandboxd webhook rm {id}")
    for wrong in [{"url": "file:///etc"}, {"events": ["x"]}, {"signatureSecret": ""}]:
        body = {"name": "a", "url": HOOK, "events": ["team.key.created"], "signatureSecret": "s"}
        reply = daemon.api.post("/events/webhooks", json=body | wrong)
        assert (reply.status_code, next(iter(wrong)) in reply.text) == (400, True)


@pytest.mark.any_runtime
def test_usage_counts_running_time_and_bytes(daemon):
    team, began = Daemon(daemon.url, new_key(daemon, "metered")), time.time()
    box = Sandbox.create(timeout=1800, daemon=team)
    size, running_from = box.info(), time.time()
    out(box, f"curl -s {ALPHA}/bytes/1000000 | wc -c; sleep 1")
    least = time.time() - running_from
    box.pause()
    most = time.time() - began
    time.sleep(1)
    box.kill()

    def total(name):
        return sum(getattr(it, name) for it in asyncio.run(AsyncTeam.usage(daemon=team)))

    wait_for("its bytes", lambda: total("received_bytes") > 1_000_000)
    assert total("received_bytes") < 1_001_000
    assert 0 < total("sent_bytes") < 1000
    assert least <= (seconds := total("vcpu_seconds") / size.cpus) <= most
    assert total("memory_gib_seconds") == pytest.approx(seconds * size.memory_mib / 1024, 0.01)
    headers = {"X-API-Key": team.api_key}
    table = daemon.api.get("/sandboxd/v1/usage.csv?period=month", headers=headers).text
    assert table.strip() in shell(
        "sandboxd usage --csv --period month", env={"SANDBOXD_API_KEY": team.api_key}
    )
    row = next(csv.DictReader(table.splitlines()))
    assert (row["team"], row["sandboxesStarted"], row["start"][7:]) == (
        "metered",
        "1",
        "-01T00:00:00Z",
    )

    (own,) = daemon.api.get("/teams", headers={"X-API-Key": team.api_key}).json()
    path = f"/teams/{own['teamID']}/metrics"
    assert (
        sum(it["sandboxStartRate"] for it in daemon.api.get(path, headers=headers).json()) == 1 / 60
    )
    assert (
        daemon.api.get(f"{path}/max?metric=concurrent_sandboxes", headers=headers).json()["value"]
        == 1
    )
    assert daemon.api.get(path).status_code == 403


@pytest.mark.any_runtime
def test_the_dashboard_has_an_ended_sandboxs_timeline_and_the_secrets(daemon, inside):
    page, box = inside, Sandbox.create(timeout=1800, metadata={"note": EVIL})
    out(box, f"echo '{EVIL}'")
    button(page, box.id).click()
    button(page, "Timeline").click()
    expect(page.get_by_label("Details").get_by_label("Timeline")).to_contain_text(EVIL)
    box.kill()
    page.get_by_role("link", name="History").click()
    button(page.get_by_label("Ended sandboxes"), box.id).click()
    panel = page.get_by_label("Ended sandbox", exact=True)
    expect(panel.get_by_label("Timeline")).to_contain_text(f"echo '{EVIL}'")
    panel.get_by_label("Category").select_option("Life")
    expect(panel.get_by_label("Timeline")).not_to_contain_text("echo")
    expect(panel.get_by_label("Timeline")).to_contain_text("ended: it was killed")
    Secret.set("shown", new_token())
    page.get_by_role("link", name="Secrets").click()
    expect(page.get_by_label("Changes")).to_contain_text("created the secret 'shown'")
