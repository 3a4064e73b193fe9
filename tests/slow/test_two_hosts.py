"""RDMA and the shared memory device, between two lab hosts that run Cloud Hypervisor."""

import re

import e2b
import pytest
from support.cluster import contents, create_on, fill, fork_to
from support.guest import run

from devtools.host import wait_for, why_not
from devtools.lab_pair import lab_pair

MIB = 1 << 20


@pytest.fixture(scope="module")
def hosts():
    if reason := why_not("cloud-hypervisor"):
        pytest.skip(reason)
    with lab_pair() as pair:
        yield pair


@pytest.fixture
def pair(hosts):
    hosts.one.use()
    yield hosts
    print(*(it.logs()[-4000:] for it in (hosts.one, hosts.two) if it.lab.machine))
    hosts.one.kill_all()


def mapped_from_device(pair, node, sandbox):
    """The files that its VMM maps from the device's partitions, and their offsets on the device."""
    ((slot,),) = pair.database.query(
        f"SELECT slot FROM sandboxes WHERE id = '{sandbox.sandbox_id}'"
    )
    (pid,) = node.jailed_pids(f"slot-{slot}")
    partitions = node.host.run(
        "cd /sys/block/pmem0; for it in pmem0p*; do echo $(cat $it/dev $it/start); done"
    )
    starts = dict(line.split() for line in partitions.splitlines())
    rows = re.findall(r" (\w+):(\w+) \d+ +\S*/(\S+)$", node.host.read(f"/proc/{pid}/maps"), re.M)
    devices = {name: f"{int(major, 16)}:{int(minor, 16)}" for major, minor, name in rows}
    return {name: int(starts[it]) * 512 for name, it in devices.items() if it in starts}


def cached_mib(node):
    return int(re.findall(r"^Cached: +(\d+)", node.host.read("/proc/meminfo"), re.M)[0]) >> 10


def test_guests_on_both_hosts_run_from_one_copy_of_a_template(pair):
    nodes = (pair.one, pair.two)
    sizes = "SELECT SUM(bytes) FROM parcel_files JOIN file_sizes ON sized_id = file_id WHERE path"
    ((others,),) = pair.database.query(f"{sizes} !~ '^(memory|layer)'")
    assert sum(map(pair.two.fetched, ("node", "rdma", "bucket"))) <= int(others) + MIB
    assert pair.two.fetched("shared_device") > 500 * MIB

    sandboxes = [create_on(node) for node in nodes]
    first, second = (mapped_from_device(pair, *it) for it in zip(nodes, sandboxes, strict=True))
    assert first == second
    assert {"memory", "layer0.erofs"} <= set(first)
    # What a guest writes is its own.
    expected = [fill(it, 2) for it in sandboxes]
    assert [contents(it) for it in sandboxes] == expected != expected[::-1]
    read = "cat /usr/libexec/gcc/*/*/cc1 /usr/lib/gcc/*/*/cc1 2> /dev/null | wc -c"
    for node, sandbox in zip(nodes, sandboxes, strict=True):
        node.host.run("sync; echo 1 > /proc/sys/vm/drop_caches")
        run(sandbox, "true")
        before = cached_mib(node)
        assert int(run(sandbox, read)) > 24 * MIB
        assert cached_mib(node) - before < 8


def test_a_fork_is_read_by_rdma_until_its_snapshot_goes(pair):
    one, two = pair.one, pair.two
    parent = create_on(one)
    expected = fill(parent, 24)
    before = two.fetched("rdma"), two.rdma_packets(), one.metrics()["served_bytes_total"]
    (child,) = fork_to(one, parent, two)
    assert contents(child) == expected
    assert two.fetched("rdma") - before[0] > 24 * MIB
    # A packet has at most 4 KiB.
    assert two.rdma_packets() - before[1] > 24 * MIB / 4096
    assert one.metrics()["served_bytes_total"] == before[2]

    one.kill_all()
    wait_for(
        "the snapshot to go",
        lambda: (
            not pair.database.query(
                "SELECT 1 FROM holders JOIN parcels ON id = parcel_id WHERE team_id IS NOT NULL"
            )
        ),
    )
    wait_for("its grants to end", lambda: one.metrics()["rdma_pinned_bytes"] == 0)
    wait_for("its regions to go", lambda: not one.host.run("rdma resource show mr"))


def test_a_fork_goes_on_by_tcp_when_the_rdma_link_is_lost(pair):
    one, two = pair.one, pair.two
    parent = create_on(one)
    expected = fill(parent, 24)
    before = two.fetched("rdma"), two.fetched("node")
    (child,) = fork_to(one, parent, two)
    run(child, "true")
    assert two.fetched("rdma") > before[0]
    one.set_rdma_link(False)
    try:
        assert contents(child) == expected
    finally:
        one.set_rdma_link(True)
    assert two.fetched("node") - before[1] > 12 * MIB


def test_a_templates_space_is_kept_while_a_host_maps_it_and_freed_afterwards(pair):
    def extents():
        used = "SELECT DISTINCT start FROM device_extents JOIN extent_users ON extent_id = id"
        return {int(start) for (start,) in pair.database.query(f"{used} WHERE is_written")}

    of_base = extents()
    recipe = e2b.Template().from_template("base").run_cmd("echo built > ~/note")
    e2b.Template.build(recipe, "app", cpu_count=1, memory_mb=256, request_timeout=600)
    wait_for("its memory and its layer", lambda: len(extents() - of_base) >= 2, seconds=600)
    sandboxes = [create_on(node, "app") for node in (pair.one, pair.two)]
    own = set(mapped_from_device(pair, pair.two, sandboxes[1]).values()) - of_base
    assert len(own) >= 2

    pair.one.api.delete("/templates/app").raise_for_status()
    sandboxes[0].kill()
    users = "SELECT 1 FROM extent_users WHERE node = 'host-1' HAVING COUNT(*) = "
    wait_for("the first host to let go", lambda: pair.database.query(f"{users}{len(of_base)}"), 300)
    assert own <= extents()
    assert run(sandboxes[1], "cat note") == "built"
    sandboxes[1].kill()
    wait_for("the second to let go", lambda: extents() == of_base, seconds=300)


def test_a_host_that_dies_while_it_writes_harms_nobody(pair):
    """It is the last test, since that host stays off."""
    one, two = pair.one, pair.two
    running = create_on(one)
    expected = fill(running, 2)
    create_on(two, memoryMB=384).kill()
    unfinished = (
        "SELECT start, bytes FROM device_extents JOIN extent_users ON extent_id = id "
        "WHERE node = 'host-2' AND NOT is_written"
    )
    ((start, size),) = wait_for("a write", lambda: pair.database.query(unfinished), seconds=300)
    two.lab.cut_power()
    assert pair.database.query(unfinished) == [[start, size]]

    create_on(one, memoryMB=320).kill()
    own = "SELECT 1 FROM extent_users JOIN device_extents ON extent_id = id WHERE node = 'host-1'"
    wait_for("its write", lambda: len(pair.database.query(f"{own} AND is_written")) > 2, 300)

    def starts_on_device():
        sandbox = create_on(one, memoryMB=320)
        found = mapped_from_device(pair, one, sandbox).get("memory")
        assert run(sandbox, "echo $((6 * 7))") == "42"
        sandbox.kill()
        return found

    offset = wait_for("a guest on the device", starts_on_device, seconds=300)
    assert not int(start) <= offset < int(start) + int(size)
    assert pair.database.query(unfinished) == [[start, size]]
    assert contents(running) == expected
