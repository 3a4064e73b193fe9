"""Forks, named snapshots, rollbacks and other sizes."""

import json
import socket
import time

import pytest
from e2b import Sandbox, SandboxException
from support.guest import background, envd, run, size_of, succeeds, wait_until
from support.promises import assert_slots_match
from support.witness import Witness

from devtools.host import wait_for

MIB = 1 << 20
FILL = "head -c 16M /dev/urandom > /dev/shm/data; md5sum < /dev/shm/data"


def stored(daemon):
    return daemon.pool()["snapshots"]["storedBytes"]


def roll_back(daemon, sandbox, snapshot_id, **more):
    path = f"/sandboxd/v1/sandboxes/{sandbox.sandbox_id}/rollback"
    return daemon.api.post(path, json={"snapshotID": snapshot_id, **more})


def test_forks_share_their_parents_pages_and_nothing_else(daemon):
    parent = Sandbox.create(timeout=1800, envs={"MINE": "yes"}, metadata={"a": "b"})
    digest, waiting = run(parent, FILL), background(parent, "cat", stdin=True)
    children = parent.fork(count=2, timeout=1800)
    family = [parent, *children]
    waiting.send_stdin("undisturbed")
    waiting.close_stdin()
    assert waiting.wait().stdout == "undisturbed"

    for child in children:
        assert run(child, "md5sum < /dev/shm/data") == digest
        if daemon.has_vms:
            assert daemon.memory(child.sandbox_id)["guestPrivateBytes"] < 10 * MIB
        assert run(child, "echo $MINE $HOSTNAME $E2B_SANDBOX_ID").split() == [
            "yes",
            *[child.sandbox_id] * 2,
        ]
        assert child.get_info().metadata == {"a": "b"}
        theirs = {"X-Access-Token": parent._envd_access_token}
        assert envd(daemon, child, **theirs).get("/envs").status_code == 401
    if daemon.has_vms:
        assert daemon.pool()["vmSavedBytes"] > 16 * MIB
    assert len({box._envd_access_token for box in family}) == 3
    assert len({run(box, "od -An -N16 -tx8 /dev/urandom") for box in family}) == 3
    run(children[0], "echo mine > file; rm /dev/shm/data")
    assert not any(box.files.exists("file") for box in (parent, children[1]))

    # This one's own pages lie over an image, which its snapshot must not depend on.
    parent.kill()
    children[1].pause()
    assert run(children[1].connect(timeout=1800), "md5sum < /dev/shm/data") == digest


def test_no_command_runs_in_a_fork_before_its_clock_and_entropy_are_fresh(daemon, sandbox):
    background(sandbox, "while [ ! -e stop ]; do echo $EPOCHREALTIME >> times; done").disconnect()
    wait_until(sandbox, "test -s times")
    snapshot = sandbox.create_snapshot()
    sandbox.kill()
    # Both children have this loop's past, and would differ if it went on by the stale clock.
    taken = time.time()
    pasts = []
    for _ in range(2):
        child = Sandbox.create(snapshot.snapshot_id, timeout=1800)
        pasts.append(run(child, f"touch stop; awk '$1 < {taken}' times | md5sum"))
    assert pasts[0] == pasts[1]


@pytest.mark.slow_on_qemu
def test_a_fork_ten_deep_outlives_all_its_ancestors(daemon, sandbox):
    witness = Witness(daemon, sandbox)
    witness.open_terminal()
    for depth in range(10):
        child, *twins = witness.sandbox.fork(count=1 + depth % 2, timeout=1800)
        for other in (witness.sandbox, *twins):
            other.kill()
        witness = witness.copy(child)
        witness.check()
    witness.check_terminal()
    wait_for("the ancestors' files to go", lambda: daemon.pool()["snapshots"]["snapshots"] == 1)


def test_a_snapshot_is_a_template_that_can_be_deleted_at_any_time(daemon):
    source = Sandbox.create(timeout=1800, envs={"OLD": "1", "BOTH": "1"})
    witness = Witness(daemon, source)
    first = source.create_snapshot(name="My-App")
    assert first.snapshot_id == "my-app:default"
    at_first = witness.copy()
    witness.check()
    second = source.create_snapshot(name="my-app:v2")
    source.kill()

    pages = Sandbox.list_snapshots(name="my-app", limit=1)
    assert [pages.next_items(), pages.next_items(), pages.has_next] == [[second], [first], False]
    old = Sandbox.create("my-app", envs={"BOTH": "2"}, timeout=1800)
    assert Sandbox.delete_snapshot(first.snapshot_id)
    assert not Sandbox.delete_snapshot(first.snapshot_id)
    assert run(old, "echo $OLD $BOTH $E2B_TEMPLATE_ID") == "1 2 my-app"
    old.pause()
    at_first.copy(old.connect(timeout=1800)).check()
    witness.copy(Sandbox.create(second.snapshot_id, timeout=1800)).check()


@pytest.mark.slow_on_qemu
def test_a_snapshot_stores_only_what_is_new_to_its_team(new_daemon):
    daemon = new_daemon()
    key = daemon.host.run(daemon.command("key create --team other")).strip()
    first, second, stranger = (Sandbox.create(timeout=1800, api_key=k) for k in (None, None, key))
    for sandbox in (first, second, stranger):
        run(sandbox, "seq 3000000 | head -c 20M > /dev/shm/data")

    def cost(sandbox):
        before = stored(daemon)
        sandbox.create_snapshot(name=sandbox.sandbox_id + f":{before}")
        return (stored(daemon) - before) / MIB

    run(first, "head -c 8M /dev/urandom > file")
    assert cost(first) > 28
    assert cost(first) < 4
    assert cost(second) < 10
    assert cost(stranger) > 20

    (theirs,) = Sandbox.list_snapshots(api_key=key).next_items()
    assert roll_back(daemon, first, theirs.snapshot_id).status_code == 404
    assert not Sandbox.delete_snapshot(theirs.snapshot_id)
    with pytest.raises(SandboxException, match="404"):
        Sandbox.create(theirs.snapshot_id)


def test_a_rollback_keeps_the_id_and_the_token(daemon, sandbox):
    witness = Witness(daemon, sandbox)
    snapshot, then, info = sandbox.create_snapshot(), witness.copy(), sandbox.get_info()
    witness.check()
    run(sandbox, "touch later")
    assert roll_back(daemon, sandbox, "no-such").status_code == 404
    witness.check()

    reply = roll_back(daemon, sandbox, snapshot.snapshot_id)
    assert reply.json()["envdAccessToken"] == sandbox._envd_access_token
    assert sandbox.get_info() == info
    then.copy().check()
    assert not sandbox.files.exists("later")

    sandbox.pause()
    assert roll_back(daemon, sandbox, snapshot.snapshot_id).status_code == 200
    then.check()


def test_a_snapshot_of_the_disk_alone_boots(daemon, sandbox):
    run(sandbox, "echo kept | tee file > /dev/shm/lost")
    reply = daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={"memory": False})
    booted = Sandbox.create(reply.json()["snapshotID"], timeout=1800)
    assert run(booted, "cat file") == "kept"
    assert [succeeds(box, "test -e /dev/shm/lost") for box in (sandbox, booted)] == [True, False]
    if daemon.has_vms:
        with pytest.raises(SandboxException):
            run(booted, "echo b > /proc/sysrq-trigger; sleep 3000", user="root")
        reason = daemon.api.get(f"/sandboxes/{booted.sandbox_id}").json()["pausedReason"]
        assert "its VMM" in reason
        assert "No such file" not in reason


def test_a_client_that_hangs_up_during_a_fork_leaves_no_child(daemon, sandbox):
    def listed():
        return [it["sandboxID"] for it in daemon.api.get("/v2/sandboxes").json()]

    body = json.dumps({"count": 40, "timeout": 1800})
    with socket.create_connection(("127.0.0.1", daemon.port)) as client:
        client.sendall(
            f"POST /sandboxes/{sandbox.sandbox_id}/fork HTTP/1.1\r\nHost: api\r\n"
            f"X-API-Key: {daemon.env['E2B_API_KEY']}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for("the first child", lambda: len(listed()) > 1, 600)
    wait_for("the children to go", lambda: listed() == [sandbox.sandbox_id], 600)
    assert_slots_match(daemon, sandboxes=1)


@pytest.mark.vm_only("a container has the host's clock and entropy")
def test_a_clones_timers_stand_still_while_it_is_saved(sandbox):
    """Else one that the first release's agent sets would thaw its commands before the reseed."""
    before, began = float(run(sandbox, "cut -d' ' -f1 /proc/uptime")), time.monotonic()
    sandbox.pause()
    time.sleep(5)
    after = float(run(sandbox.connect(), "cut -d' ' -f1 /proc/uptime"))
    assert after - before < time.monotonic() - began - 4


@pytest.mark.slow_on_qemu
def test_another_size_is_built_once_and_outlives_a_rebuild(new_daemon):
    daemon = new_daemon({"limits.variants": 1})

    def builds():
        return set(daemon.host.run(f"ls {daemon.data_dir}/templates").split())

    # Above 3 GiB, guest memory is two regions of the one file.
    size = {"cpu_count": 2, "memory_mb": 4096, "request_timeout": 600}
    sandbox = Sandbox.create(timeout=3000, **size)
    assert size_of(sandbox) == (2, 4)
    digest, built = run(sandbox, FILL), builds()
    with pytest.raises(SandboxException, match=r"limits.variants.*\[2x4096\]"):
        Sandbox.create(memory_mb=1024)
    daemon.stop()
    daemon.start()
    assert Sandbox.create(**size).kill()
    assert builds() == built

    daemon.stop()
    daemon.start("--rebuild-templates")
    assert (len(builds()), len(builds() & built)) == (2, 1)
    assert run(sandbox.connect(timeout=1800), "md5sum < /dev/shm/data") == digest

    # A size that nothing uses makes way for another.
    for memory_mb in (256, 258):
        assert Sandbox.create(memory_mb=memory_mb, request_timeout=600).kill()
    assert len(builds()) == 3


def test_a_team_can_store_only_so_many(new_daemon):
    daemon = new_daemon({"limits.snapshots_per_team": 1, "limits.sandboxes": 2})
    sandbox = Sandbox.create(timeout=1800)
    sandbox.create_snapshot()
    path = f"/sandboxes/{sandbox.sandbox_id}"
    for route in ("pause", "snapshots"):
        assert "limits.snapshots_per_team" in daemon.api.post(f"{path}/{route}").json()["message"]
    assert daemon.api.post(f"{path}/fork", json={"count": 101}).status_code == 400
    forks = daemon.api.post(f"{path}/fork", json={"count": 2}).json()
    assert sorted(fork.get("error", {}).get("code", 0) for fork in forks) == [0, 503]
