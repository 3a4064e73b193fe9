"""VMs that start from another node's snapshot, and get its pages as they touch them."""

import contextlib

import pytest
from support.cluster import (
    contents,
    create_on,
    fill,
    fork_to,
    pause_durably,
    reconfigure,
    resume_on,
)
from support.guest import TIMEOUT, run

from devtools.host import wait_for

pytestmark = pytest.mark.vm_only("a container waits for all of a snapshot")
CONFIG = {"start.standbys": 0, "start.spare_slots": 2, "cluster.lease_seconds": 30}
NEVER_FILL = {"cluster.fill_after_seconds": 86400}
MIB = 1 << 20


def test_children_fetch_what_they_touch_and_each_page_once(cluster):
    one, two, three = cluster.nodes
    with reconfigure(two, NEVER_FILL):
        parent = create_on(one)
        expected = fill(parent, 96)
        children = fork_to(cluster, parent, two, count=3)
        assert [run(child, "hostname") for child in children] == [it.sandbox_id for it in children]
        assert two.fetched() < 48 * MIB
        assert [contents(child) for child in children] == [expected] * 3
        assert 96 * MIB < two.fetched() < 192 * MIB
        assert two.metrics()["refetched_bytes_total"] == 0
        assert two.memory(children[0].sandbox_id)["guestPrivateBytes"] < 48 * MIB

        run(children[0], "echo second > generation")
        (grandchild,) = fork_to(cluster, children[0], three)
        assert (contents(grandchild), run(grandchild, "cat generation")) == (expected, "second")
        cluster.kill_all()


@pytest.mark.slow_on_qemu
def test_a_later_node_fetches_through_an_earlier_one_and_spares_the_parents(cluster):
    one, two, three = cluster.nodes
    with reconfigure(two, NEVER_FILL):
        parent = create_on(one)
        expected = fill(parent, 32)
        name = parent.create_snapshot().snapshot_id
        before = [node.metrics()["served_bytes_total"] for node in (one, two)]
        children = [create_on(node, name) for node in (two, three)]
        assert [contents(child) for child in reversed(children)] == [expected] * 2
        served = [
            it.metrics()["served_bytes_total"] - was
            for it, was in zip((one, two), before, strict=True)
        ]
        assert 32 * MIB < served[1] <= served[0] < 64 * MIB
        cluster.kill_all()


@pytest.mark.slow_on_qemu
def test_a_child_outlives_its_daemon_and_then_its_parents_node(cluster):
    one, two, _ = cluster.nodes
    with reconfigure(two, NEVER_FILL):
        parent = create_on(one)
        expected = fill(parent, 32)
        (child,) = fork_to(cluster, parent, two)
        pager = two.pager_pid()
        status = cluster.host.read(f"/proc/{pager}/status")
        assert "\nUid:\t0" not in status
        assert "\nSeccomp:\t2" in status
        two.stop("KILL")
        two.config["cluster.fill_after_seconds"] = 0
        two.start()
        assert two.pager_pid() == pager
        wait_for("the rest", lambda: two.pool()["snapshots"]["storedBytes"] > 32 * MIB, TIMEOUT)
        parent.kill()
        one.stop()
        assert contents(child) == expected
        child.pause()
        assert contents(child.connect()) == expected
        one.start()
        cluster.kill_all()


@pytest.mark.slow_on_qemu
def test_a_node_that_stops_leaves_what_children_still_need_in_the_bucket(cluster):
    one, two, _ = cluster.nodes
    with reconfigure(two, NEVER_FILL):
        parent = create_on(one)
        expected = fill(parent, 16)
        (child,) = fork_to(cluster, parent, two)
        parent.kill()
        one.stop()
        assert contents(child) == expected
        assert two.metrics()['fetched_bytes_total{source="bucket"}'] > 8 * MIB
        one.start()
        cluster.kill_all()


def test_a_bad_chunk_never_reaches_a_guest(cluster):
    one, two, three = cluster.nodes
    sandbox = create_on(one)
    expected = fill(sandbox, 8)
    pause_durably(cluster, sandbox)
    packs = (
        "SELECT id, folder FROM files JOIN parcel_files ON id = file_id WHERE path LIKE 'packs/%'"
    )
    ((pack, folder),) = cluster.query(packs)
    damage = f"of={one.data_dir}/cluster/files/{pack} bs=1M count=6 conv=notrunc"
    cluster.host.run(f"dd if=/dev/zero {damage}")
    assert resume_on(two, sandbox).status_code == 201
    assert contents(sandbox) == expected
    assert two.metrics()["bad_chunks_total"] > 0

    # With no good copy anywhere, the resume fails, and works once there is one.
    pause_durably(cluster, sandbox)
    two.stop()
    map_ = "SELECT folder FROM files JOIN parcel_files ON id = file_id JOIN sandboxes "
    ((folder,),) = cluster.query(f"{map_} ON snapshot_id = parcel_id WHERE path = 'memory.map'")
    path = f"{cluster.bucket_root}/{folder}"
    path += "/" + cluster.s3.names(path)[0]
    good = cluster.s3.read(path)
    cluster.s3.write(path, good[:-1] + bytes([good[-1] ^ 1]))
    assert resume_on(three, sandbox).status_code == 503
    assert three.metrics()["bad_chunks_total"] > 0
    cluster.s3.write(path, good)
    assert resume_on(three, sandbox).status_code == 201
    assert contents(sandbox) == expected
    two.start()


@pytest.mark.slow_on_qemu
def test_nodes_that_share_a_pool_map_it_in_place(cluster):
    one, two, _ = cluster.nodes
    pool = cluster.host.new_path("pool")
    with contextlib.ExitStack() as stack:
        for node in (one, two):
            stack.enter_context(reconfigure(node, {"cluster.shared_pool": str(pool)}))
        parent = create_on(one)
        expected = fill(parent, 32)
        (child,) = fork_to(cluster, parent, two)
        assert contents(child) == expected
        fetched = {name: count for name, count in two.metrics().items() if "fetched_b" in name}
        assert 0 < fetched.pop('fetched_bytes_total{source="shared_pool"}') < 16 * MIB
        assert not any(fetched.values())
        inode = cluster.host.run(f"stat -c %i {pool}/*/files/*.image").strip()
        assert f" {inode} " in cluster.host.read(f"/proc/{cluster.vmm_pid(child.sandbox_id)}/maps")
        parent.kill()
        one.stop("KILL")
        assert two.api.post(f"/sandboxes/{child.sandbox_id}/pause").status_code == 204
        one.start()
        assert contents(child.connect()) == expected
        cluster.kill_all()
        wait_for("the pool to empty", lambda: not cluster.host.run(f"find {pool} -type f"))


def test_a_drain_moves_a_vm(cluster):
    one, two, _ = cluster.nodes
    sandbox = create_on(one)
    expected = fill(sandbox)
    two.cli("node drain one")
    assert contents(sandbox) == expected
    assert cluster.owner(sandbox.sandbox_id) is not one
    two.cli("node undrain one")
