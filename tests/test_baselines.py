"""The ways of starting that the benchmarks measure against. Each must be what it says."""

import pytest
from e2b import Sandbox
from support.guest import run

MIB = 1 << 20
READ = "cat /usr/libexec/gcc/*/*/cc1 | wc -c"
CACHED = "awk '/^Cached:/ { print $2 * 1024 }' /proc/meminfo"


def refusal(daemon):
    return daemon.host.attempt(daemon.serve_command()).stderr


@pytest.mark.slow_on_qemu
def test_a_block_root_is_cached_by_each_guest_and_a_jail_can_be_new_each_time(new_daemon):
    config = {"start.root": "block", "start.restore": "copy", "start.spare_slots": 0}
    daemon = new_daemon(config, start=False)
    if not daemon.has_vms:
        assert 'start.root = "block" needs VMs' in refusal(daemon)
        return
    daemon.start().use()
    built = daemon.settle()["slots_built"]
    Sandbox.create().kill()
    daemon.settle()
    sandbox = Sandbox.create(timeout=1800)
    assert daemon.metrics()["slots_built"] == built + 2
    before, size, after = map(float, run(sandbox, f"{CACHED}; {READ}; {CACHED}").split())
    assert after - before > size / 2 > 8 * MIB
    assert run(sandbox, "ls /dev | grep -c pmem; cat /sys/block/vdb/ro").split() == ["0", "1"]
    sandbox.kill()


def test_a_lazy_restore_takes_pages_by_userfaultfd(new_daemon):
    daemon = new_daemon({"start.restore": "lazy"}, start=False)
    if daemon.runtime != "cloud-hypervisor":
        assert 'start.restore = "lazy" needs Cloud Hypervisor' in refusal(daemon)
        return
    daemon.start().use()
    sandbox = Sandbox.create(timeout=1800)
    assert run(sandbox, "echo hello") == "hello"
    assert "userfaultfd" in daemon.host.run(f"ls -l /proc/{daemon.vmm_pid(sandbox.sandbox_id)}/fd")
    sandbox.kill()
