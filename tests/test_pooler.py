"""Three nodes behind the real PgBouncer, in transaction mode, with fewer sessions than they use."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cluster import contents, create_on, fill, on, pause_durably, reconfigure, resume_on
from support.quotas import set_quotas

from devtools.host import free_ports, wait_for
from devtools.network import Relay
from sandboxd import Sandbox

pytestmark = pytest.mark.container_only("the daemon's part is the same for each runtime")
CONFIG = {"start.standbys": 0, "start.spare_slots": 2, "cluster.lease_seconds": 24}
OPTIONS = {"is_isolated": False, "is_pooled": True}


def test_a_sandbox_moves_and_no_session_keeps_a_lock(cluster):
    one, two, _ = cluster.nodes
    sandbox = create_on(one)
    expected = fill(sandbox)
    pause_durably(cluster, sandbox)
    assert resume_on(two, sandbox).status_code == 201
    assert contents(sandbox) == expected
    locks = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"
    wait_for("the locks to go", lambda: not cluster.query(locks))


def test_creates_at_once_on_all_nodes_take_exactly_the_quota(cluster):
    def create(node):
        return node.api.post("/sandboxes", json={"templateID": "base"}, headers=on(node))

    set_quotas(cluster, "--sandboxes 4")
    try:
        with ThreadPoolExecutor(12) as threads:
            replies = list(threads.map(create, cluster.nodes * 4))
        assert Counter(reply.status_code for reply in replies) == {201: 4, 429: 8}
        # Its place is free on every node as soon as a kill has returned.
        last = next(reply for reply in replies if reply.is_success)
        for node in cluster.nodes:
            assert cluster.api.delete(f"/sandboxes/{last.json()['sandboxID']}").is_success
            assert (last := create(node)).status_code == 201
        assert cluster.query("SELECT * FROM quota_claims") == []
    finally:
        set_quotas(cluster, "--sandboxes default")


def test_our_sdk_goes_straight_to_a_node_for_as_long_as_that_answers(cluster):
    (one, *_), (port,), dials = cluster.nodes, free_ports(1), []

    def dial():
        dials.append(one.place.dial(one.port))
        return dials[-1]

    with reconfigure(one, {"cluster.url": f"http://127.0.0.1:{port}/"}):
        with Relay(port, dial):
            box = Sandbox.connect(create_on(one).sandbox_id, daemon=one.for_sdk)
            assert box.run("echo straight").stdout == "straight\n"
            assert dials
        for stream in dials:
            stream.shutdown(2)
        wait_for("the relay to hang up", lambda: all(it.fileno() < 0 for it in dials))
        assert box.run("echo around").stdout == "around\n"
        box.kill()
