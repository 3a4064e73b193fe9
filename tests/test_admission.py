import json
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.promises import assert_slots_match

from devtools.host import wait_for

pytestmark = pytest.mark.any_runtime

BODY = {"templateID": "base", "timeout": 1800}


def create(daemon, key=None):
    return daemon.api.post("/v2/sandboxes", json=BODY, headers={"X-API-Key": key} if key else {})


def assert_refused(reply, status, limit):
    assert (reply.status_code, reply.json()["code"]) == (status, status)
    assert f"limits.{limit})" in reply.json()["message"]
    assert int(reply.headers["Retry-After"]) > 0


def burst(daemon, count):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda _: create(daemon), range(count)))


def test_a_team_and_the_node_each_have_a_limit(new_daemon):
    daemon = new_daemon({"limits.sandboxes": 3, "limits.sandboxes_per_team": 2})
    other = daemon.host.run(daemon.command("key create --team other")).strip()
    replies = sorted(burst(daemon, 4), key=lambda reply: reply.status_code)
    assert [reply.status_code for reply in replies] == [201, 201, 429, 429]
    assert_refused(replies[-1], 429, "sandboxes_per_team")
    assert create(daemon, other).status_code == 201
    assert_refused(create(daemon, other), 503, "sandboxes")

    daemon.api.delete(f"/sandboxes/{replies[0].json()['sandboxID']}")
    assert create(daemon, other).status_code == 201
    assert daemon.metrics()['refused_total{limit="sandboxes_per_team"}'] == 2
    assert_slots_match(daemon, sandboxes=3)


@pytest.mark.parametrize(
    ("limit", "value"),
    [("memory_overcommit", 1e-4), ("memory_reserve_mib", 2**31), ("disk_reserve_mib", 2**31)],
)
def test_memory_and_disk_have_limits(new_daemon, limit, value):
    assert_refused(
        create(new_daemon({f"limits.{limit}": value, "limits.queue_seconds": 1})), 503, limit
    )


def test_a_burst_beyond_the_spare_slots_queues_and_is_served(new_daemon):
    config = {"limits.concurrent_starts": 2, "limits.queue_seconds": 600, "start.spare_slots": 1}
    daemon = new_daemon(config)
    assert [reply.status_code for reply in burst(daemon, 6)] == [201] * 6
    assert_slots_match(daemon, sandboxes=6)


def test_a_full_queue_refuses_and_a_start_that_never_ends_gives_up(new_daemon):
    limits = {"limits.concurrent_starts": 1, "limits.queued_starts": 1, "limits.queue_seconds": 3}
    daemon = new_daemon(limits | {"start.spare_slots": 1, "start.timeout_seconds": 10})
    wait_for("the spare", lambda: daemon.settle()["ready_slots"] == 1)
    # Whoever gets this slot holds the one turn until the timeout.
    daemon.host.run(f"kill -STOP {daemon.jailed_pids().pop()}")
    messages = Counter(
        reply.json()["message"].split("(")[1].split(")")[0] for reply in burst(daemon, 4)
    )
    assert messages == {
        "start.timeout_seconds": 1,
        "limits.queue_seconds": 1,
        "limits.queued_starts": 2,
    }
    assert_slots_match(daemon, sandboxes=0)


def test_a_create_whose_caller_hangs_up_leaves_nothing(new_daemon):
    daemon = new_daemon({"start.spare_slots": 1, "start.timeout_seconds": 3000})
    wait_for("the spare", lambda: daemon.settle()["ready_slots"] == 1)
    daemon.host.run(f"kill -STOP {daemon.jailed_pids().pop()}")
    body = json.dumps(BODY)
    head = f"POST /v2/sandboxes HTTP/1.1\r\nHost: api\r\nX-API-Key: {daemon.env['E2B_API_KEY']}"
    with socket.create_connection(("127.0.0.1", daemon.port)) as caller:
        caller.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for("the start", lambda: daemon.metrics()["slots"] == 2)
    assert_slots_match(daemon, sandboxes=0)


@pytest.mark.container_only("only containers start faster than their slots are cleaned")
def test_kills_do_not_outrun_the_cleaning_of_their_slots(new_daemon):
    daemon = new_daemon({"start.standbys": 0, "start.spare_slots": 6})

    def cycle(_):
        created = create(daemon).raise_for_status()
        daemon.api.delete(f"/sandboxes/{created.json()['sandboxID']}").raise_for_status()
        return daemon.metrics()

    with ThreadPoolExecutor(8) as threads:
        seen = [*threads.map(cycle, range(400)), daemon.settle()]
    assert max(it["slots"] for it in seen) < 200
    assert max(it["ready_slots"] for it in seen) <= 6
