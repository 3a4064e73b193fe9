"""Volumes on a file system that a cluster's nodes share."""

import pytest
from support.cluster import create_on, fork_to, pause_durably, resume_on
from support.guest import out
from support.volumes import Python, needs_vm, wait_for_size

import sandboxd
from sandboxd import Sandbox, Volume

CONFIG = {"start.standbys": 0, "start.spare_slots": 2, "cluster.lease_seconds": 20}
MOUNTS = [{"name": "v", "path": "/v"}]


def at(node):
    return sandboxd.Daemon(node.url, node.env["E2B_API_KEY"])


@pytest.mark.any_runtime
def test_any_node_reaches_a_volume_whose_first_node_is_gone(cluster):
    one, two, three = cluster.members
    volume = Volume.create("v", daemon=at(one))
    volume.files.write("file", bytes(1 << 20))
    one.stop()
    try:
        Volume.get("v", daemon=at(two)).files.write("other", "x")
        volume = Volume.get("v", daemon=at(three))
        assert [(it.name, it.size) for it in volume.files.list()] == [
            ("file", 1 << 20),
            ("other", 1),
        ]
        wait_for_size(volume, lambda size: size == (1 << 20) + 3 * 4096)
    finally:
        one.start()


@needs_vm
@pytest.mark.slow_on_qemu
def test_mounts_and_locks_hold_across_nodes_and_follow_a_move(cluster):
    one, two, three = cluster.members
    volume = Volume.create("v")
    first, second = (create_on(node, volumeMounts=MOUNTS) for node in (one, two))
    mover, other = (Python(Sandbox.get(it.sandbox_id)) for it in (first, second))
    mover.do("f = open('/v/log', 'ab', 0); fcntl.flock(f, fcntl.LOCK_EX); f.write(b'1')")
    take = "fcntl.flock(open('/v/log'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    assert (other("open('/v/log').read()"), other(take)[:15]) == ("1", "BlockingIOError")

    pause_durably(cluster, first)
    resume_on(three, first).raise_for_status()
    assert cluster.owner(first.sandbox_id) is three
    mover.do("f.write(b'2')")
    assert (other("open('/v/log').read()"), other(take)[:15]) == ("12", "BlockingIOError")
    (child,) = fork_to(cluster, second, one)
    assert out(Sandbox.get(child.sandbox_id), "cat /v/log") == "12"

    for box in (first, second, child):
        box.kill()
    volume.freeze()
    for node in (one, two):
        box = Sandbox.get(create_on(node, volumeMounts=MOUNTS).sandbox_id)
        assert out(box, "findmnt -no FSTYPE /v; cat /v/log") == "erofs\n12"
