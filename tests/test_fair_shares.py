"""Teams get equal shares of a busy CPU and of a congested disk. `bench neighbours` times that."""

import pytest
from e2b import Sandbox
from support.guest import background, run
from support.quotas import new_key

from devtools.host import wait_for
from devtools.limits import use_small_disk

SPIN = "while :; do :; done"
WRITE = "while :; do dd if=/dev/zero of=$BASHPID bs=16M count=1 oflag=direct conv=notrunc; done"


def cgroup_file(daemon, sandbox, names):
    folders = daemon.cgroup_folders(daemon.slot_of(sandbox.sandbox_id))
    return daemon.host.attempt(f"cat {folders}/{names}").stdout.strip()


@pytest.mark.any_runtime
def test_a_team_with_most_of_the_cpu_yields_and_then_its_sandboxes_divide_its_share(new_daemon):
    daemon = new_daemon(start=False)
    daemon.wrapper = "taskset --cpu-list 0"
    daemon.start().use()
    other = Sandbox.create(timeout=1800, api_key=new_key(daemon))
    busy = [Sandbox.create(timeout=1800) for _ in range(2)]
    # Its jails get that one core, whatever else runs on this machine. The lab host has no other.
    if not daemon.host.is_lab:
        weights = f"{daemon.cgroup_folders()}cpu.{{weight,shares}}"
        daemon.host.run(f"echo 10000 | tee $(ls {weights} || true)")
    whole = int(cgroup_file(daemon, other, "cpu.{weight,shares}"))

    def share(sandbox):
        is_idle = cgroup_file(daemon, sandbox, "cpu.idle") == "1"
        return 0 if is_idle else int(cgroup_file(daemon, sandbox, "cpu.{weight,shares}")) / whole

    def wait_for_shares(*shares):
        wait_for(f"shares of {shares}", lambda: tuple(map(share, [other, *busy])) == shares)

    loops = [background(sandbox, SPIN) for sandbox in busy]
    wait_for_shares(1, 0, 0)
    background(other, SPIN)
    wait_for_shares(1, 0.5, 0.5)
    assert loops[0].kill()
    wait_for_shares(1, 1, 1)
    assert other.kill()


@pytest.mark.slow_on_qemu
def test_a_team_that_congests_the_disk_is_limited_while_another_team_is_there(new_daemon):
    config = {"limits.disk_reserve_mib": 64, "limits.memory_overcommit": 40, "start.spare_slots": 1}
    daemon = new_daemon(config, start=False)
    if daemon.runtime == "cloud-hypervisor":
        pytest.skip("each of its guests has one request in flight, so two can't congest a disk")
    use_small_disk(daemon, 1024)
    daemon.start().use()
    other = Sandbox.create(timeout=1800, api_key=new_key(daemon))
    writers = [Sandbox.create(timeout=1800) for _ in range(2)]

    def limit(sandbox):
        return cgroup_file(daemon, sandbox, "{io.max,blkio.throttle.write_bps_device}")

    for sandbox in writers:
        background(sandbox, f"for n in 1 2 3 4; do ({WRITE}) 2> /dev/null & done; wait")
    wait_for("limits", lambda: all(map(limit, writers)) and daemon.metrics()["disk_throttled"])
    assert run(other, "echo kept > file; sync file; cat file") == "kept"
    assert limit(other) == ""
    assert other.kill()
    wait_for("the limits to go", lambda: not any(map(limit, writers)))
    daemon.kill_all()
