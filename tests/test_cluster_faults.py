"""Nodes that die or are cut off, and a database and a bucket that go away."""

import contextlib
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product
from pathlib import Path

import pytest
from e2b import Sandbox
from support.cluster import (
    assert_all_is_collected,
    contents,
    create_on,
    detail,
    fill,
    on,
    pause_durably,
    resume_on,
)
from support.guest import TIMEOUT, envd, run
from support.promises import assert_slots_match

from devtools.host import wait_for

pytestmark = pytest.mark.slow
CONFIG = {"start.standbys": 0, "start.spare_slots": 2, "cluster.lease_seconds": 8}
SEED = os.environ.get("SANDBOXD_FAULT_SEED")


def is_frozen(node):
    events = Path("/sys/fs/cgroup").glob(f"unified/{node.cgroup}/cgroup.events")
    text = next(events, Path(f"/sys/fs/cgroup/{node.cgroup}/cgroup.events")).read_text()
    return "frozen 1" in text or "populated 0" in text


def cut_power(node):
    pager = node.pager_pid()
    node.stop("KILL")
    node.host.attempt(f"kill -KILL {pager} {' '.join(map(str, node.jailed_pids()))}")


def wait_until_down(cluster, node):
    wait_for("it to be found down", lambda: cluster.listing()[node.name]["state"] == "down")
    # From here on, others may start its sandboxes.
    assert is_frozen(node)


def recover(cluster):
    def is_whole():
        cluster.revive()
        return all(it["state"] == "ready" for it in cluster.listing().values())

    wait_for("three nodes", is_whole)
    for node in cluster.nodes:
        wait_for("its lease", lambda node=node: node.api.get("/health").is_success)


def connect(node, sandbox):
    """Through a node that is known to be well, once the cluster has found its feet."""
    path = f"/sandboxes/{sandbox.sandbox_id}/connect"
    replies = []

    def is_answered():
        replies.append(node.api.post(path, json={"timeout": 3600}))
        return replies[-1].status_code != 503

    wait_for("an answer", is_answered)
    assert replies[-1].is_success, replies[-1].text
    node.use()
    return Sandbox.connect(sandbox.sandbox_id, timeout=3600)


@contextlib.contextmanager
def node_killed(cluster, victim):
    cut_power(victim)
    wait_until_down(cluster, victim)
    yield


@contextlib.contextmanager
def partition(cluster, victim):
    victim.place.set_link(False)
    try:
        wait_until_down(cluster, victim)
        yield
        assert is_frozen(victim)
    finally:
        victim.place.set_link(True)
    wait_for("it to learn of it", lambda: not victim.process.is_running())


@contextlib.contextmanager
def database_restart(cluster, victim):
    cluster.database.stop()
    cluster.database.start()
    yield


@contextlib.contextmanager
def bucket_outage(cluster, victim):
    cluster.s3.set_running(False)
    try:
        yield
        time.sleep(1)
    finally:
        cluster.s3.set_running(True)


FAULTS = [node_killed, partition, database_restart, bucket_outage]
OPERATIONS = ["drain", "pause", "fork"]
# With no seed, each fault comes once. All twelve pairs take three minutes.
PAIRS = product(FAULTS, OPERATIONS) if SEED else zip(FAULTS, cycle(OPERATIONS))


@pytest.mark.parametrize(("fault", "operation"), list(PAIRS))
def test_a_fault_at_a_random_moment_loses_nothing_durable(cluster, fault, operation):
    chance = random.Random(f"{SEED} {fault.__name__} {operation}")
    victim, witness, third = chance.sample(cluster.nodes, 3)
    subject, sleeper, plain = (create_on(victim) for _ in range(3))
    expected = {it: fill(it, 16) for it in (subject, sleeper)}
    name = subject.create_snapshot().snapshot_id
    for sandbox in expected:
        pause_durably(cluster, sandbox)
    wait_for("the snapshot", lambda: cluster.api.get("/snapshots").json()[0]["durable"])
    assert resume_on(victim, subject).status_code == 201

    def operate():
        path = f"/sandboxes/{subject.sandbox_id}/{operation}"
        body = {"count": 3} if operation == "fork" else {}
        return witness.api.post(path, json=body, headers=on(third))

    with ThreadPoolExecutor(1) as thread:
        if operation == "drain":
            cluster.query(f"UPDATE nodes SET is_draining = TRUE WHERE name = '{victim.name}'")
            wait_for("the drain", lambda: victim.metrics()["sandboxes"] < 2)
        answer = thread.submit(operate) if operation != "drain" else None
        time.sleep(chance.uniform(0, 0.3))
        with fault(cluster, victim):
            assert contents(connect(witness, sleeper)) == expected[sleeper]
        witness.cli(f"node undrain {victim.name}")
        recover(cluster)
        assert not answer or answer.result().status_code in (201, 204, 503), answer.result().text

    outcomes = [expected[subject]]
    if fault in (node_killed, partition) and detail(witness, subject)["pausedReason"]:
        # Its VM was lost before it was saved. It may have its latest files, and so no memory.
        outcomes.append(expected[subject].splitlines()[-1])
    assert contents(connect(witness, subject)) in outcomes
    assert contents(create_on(third, name)) == expected[subject]
    assert fault in (node_killed, partition) or not detail(witness, plain)["pausedReason"]
    assert run(connect(witness, plain), "echo here") == "here"
    # Each sandbox that runs has one VM in the whole cluster, and there is no other.
    for listed in witness.api.get("/v2/sandboxes").json():
        Sandbox.connect(listed["sandboxID"], timeout=3600)
    assert_slots_match(cluster, len(witness.api.get("/sandboxes").json()))


def test_without_its_database_a_cluster_serves_commands_for_a_lease_and_then_waits(cluster):
    one, two, _ = cluster.nodes
    long_lease = {"cluster.lease_seconds": 3600}
    for node in (one, two):
        node.restart(long_lease)
    kept, frozen = create_on(one), create_on(cluster.nodes[2])
    expected = fill(frozen)
    cluster.database.stop()
    try:
        assert envd(two, kept).get("/envs").status_code == 200
        for reply in (one.api.get("/v2/sandboxes"), two.api.post("/sandboxes", json={})):
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
            assert "database is not available" in reply.json()["message"]
        wait_for("the short lease to lapse", lambda: is_frozen(cluster.nodes[2]))
        assert cluster.nodes[2].api.get("/health").status_code == 503
        assert envd(two, kept).get("/envs").status_code == 200
    finally:
        cluster.database.start()
    recover(cluster)
    assert contents(frozen) == expected
    for node in (one, two):
        node.restart(CONFIG)


def test_a_dead_daemons_sandboxes_are_frozen_before_others_take_them(cluster):
    one, two, _ = cluster.nodes
    sandbox, plain = create_on(one), create_on(one)
    expected = fill(sandbox)
    pause_durably(cluster, sandbox)
    assert resume_on(one, sandbox).status_code == 201
    run(plain, "echo kept > file; sync")
    left = {cluster.vmm_pid(it.sandbox_id) for it in (sandbox, plain)}
    one.stop("KILL")
    wait_until_down(cluster, one)
    assert left <= one.jailed_pids()
    assert contents(connect(two, sandbox)) == expected
    refused = resume_on(two, plain)
    assert (refused.status_code, "on the node that ran it" in refused.text) == (503, True)
    assert "lost with the node" in detail(two, plain)["pausedReason"]
    recover(cluster)
    assert not left & one.jailed_pids()
    # The node has found both disks. One sandbox has gone on without its own, and the other waited.
    assert run(connect(two, plain), "cat file") == "kept"
    assert_slots_match(cluster, sandboxes=2)


def test_a_stopping_node_keeps_its_lease_for_as_long_as_its_uploads_take(cluster):
    one = cluster.nodes[0]
    sandbox = create_on(one)
    with ThreadPoolExecutor(1) as thread, bucket_outage(cluster, None):
        stopping = thread.submit(one.stop)
        wait_for("its slots to go", lambda: not one.jailed_pids())
        time.sleep(CONFIG["cluster.lease_seconds"])
    is_durable = detail(cluster.nodes[1], sandbox).get("durable")
    one.start()
    assert (stopping.result(), is_durable) == (0, True)


def test_an_upload_that_its_snapshots_deletion_overtakes_leaves_nothing(cluster):
    one = cluster.nodes[0]
    sandbox = create_on(one)
    fill(sandbox, 32)
    undurable = "SELECT 1 FROM parcels WHERE NOT is_durable"
    wait_for("the template's own upload", lambda: not cluster.query(undurable), TIMEOUT)
    logged, sent = len(one.logs()), one.metrics()["uploaded_bytes_total"]
    one.place.limit(20)
    try:
        sandbox.pause()
        wait_for("a first chunk", lambda: one.metrics()["uploaded_bytes_total"] > sent + (1 << 19))
        sandbox.kill()
        assert_all_is_collected(cluster)
    finally:
        one.place.limit(None)
    # What was still on its way is there by the time that a later upload is.
    pause_durably(cluster, create_on(one))
    assert "uploading" not in one.logs()[logged:]


def test_what_a_collection_failed_to_remove_goes_once_the_bucket_is_back(cluster):
    sandbox = create_on(cluster.nodes[0])
    pause_durably(cluster, sandbox)
    stored, place = cluster.query("SELECT 1 FROM files"), cluster.s3.place
    refuse = f"tcp dport {cluster.s3.ports['s3.port']} reject with tcp reset"
    rules = f"table ip shut {{ chain in {{ type filter hook input priority 0; {refuse}; }}; }}"
    cluster.host.run(f"{place.enter} nft -f -", rules)
    try:
        sandbox.kill()
        wait_for("the rows to go", lambda: cluster.query("SELECT 1 FROM files") != stored)
        time.sleep(2)
    finally:
        cluster.host.run(f"{place.enter} nft delete table ip shut")
    assert_all_is_collected(cluster)


def test_a_snapshot_that_missed_the_bucket_waits_for_its_node_until_that_is_given_up(cluster):
    one, two, _ = cluster.nodes
    sandbox = create_on(one)
    run(sandbox, "echo first > note")
    pause_durably(cluster, sandbox)
    assert resume_on(one, sandbox).status_code == 201
    run(sandbox, "echo second > note")
    with bucket_outage(cluster, None):
        sandbox.pause()
        assert detail(cluster, sandbox)["durable"] is False
        cut_power(one)
    wait_until_down(cluster, one)
    refused = resume_on(two, sandbox)
    assert refused.status_code == 503
    assert "only on the node one, which is down" in refused.json()["message"]
    two.cli("node rm one")
    assert run(connect(two, sandbox), "cat note") == "first"
    one.start()
    wait_for("its base", lambda: len(cluster.query("SELECT 1 FROM baked_templates")) == 3, TIMEOUT)
