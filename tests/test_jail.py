"""The jail, seen from outside on the running process."""

import re

import pytest
from e2b import Sandbox
from support.guest import background, run, succeeds, wait_until
from support.promises import assert_slots_match

from devtools.host import wait_for

NAMESPACES = ["mnt", "pid", "net", "ipc", "uts", "cgroup"]


def status(host, pid):
    lines = host.read(f"/proc/{pid}/status").splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def namespaces(host, pid):
    return host.run(f"cd /proc/{pid}/ns; readlink {' '.join(NAMESPACES)}").split()


def assert_unprivileged(host, pid):
    found = status(host, pid)
    (uid,) = set(found["Uid"] + found["Gid"])
    assert int(uid) >= 1_900_000_000
    assert found["Groups"] == []
    for name in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"):
        assert int(found[name][0], 16) == 0, name
    threads = host.run(f"grep -hE '^(NoNewPrivs|Seccomp):' /proc/{pid}/task/*/status | sort -u")
    assert threads.split() == ["NoNewPrivs:", "1", "Seccomp:", "2"]
    return uid


@pytest.mark.vm_only("a container has a supervisor, which test_container.py covers")
def test_each_vmm_has_no_privilege_and_shares_nothing(daemon, sandbox):
    host = daemon.host
    pids = [daemon.vmm_pid(box.sandbox_id) for box in (sandbox, Sandbox.create())]
    assert len({assert_unprivileged(host, pid) for pid in pids}) == 2
    seen = [name for pid in [*pids, daemon.process.pid] for name in namespaces(host, pid)]
    assert len(set(seen)) == 3 * len(NAMESPACES)

    pid = pids[0]
    assert status(host, pid)["NSpid"] == [str(pid), "1"]
    # The hypervisor's own filter lies over ours.
    filters = host.run(f"grep -h Seccomp_filters /proc/{pid}/task/*/status").split()[1::2]
    assert max(map(int, filters)) >= 2
    assert host.read(f"/proc/{pid}/environ") == "LD_LIBRARY_PATH=/lib\0"
    limits = host.read(f"/proc/{pid}/limits")
    for pattern in ("core file size +0 +0", "open files +1024 +1024", r"Max file size +\d+ +\d+"):
        assert re.search(pattern, limits), pattern


@pytest.mark.vm_only("a container has a supervisor, which test_container.py covers")
def test_its_root_holds_only_what_it_needs_and_shared_files_are_read_only(daemon, sandbox):
    host, pid = daemon.host, daemon.vmm_pid(sandbox.sandbox_id)
    mounts = [line.split() for line in host.read(f"/proc/{pid}/mountinfo").splitlines()]
    flags = {mount[4]: set(mount[5].split(",")) for mount in mounts}
    assert set(flags) == {"/", "/dev", "/dev/saving", "/template", "/vm"}
    assert flags["/"] >= {"ro", "nosuid", "nodev"}
    assert flags["/template"] >= {"ro", "nosuid", "nodev", "noexec"}
    assert flags["/vm"] >= {"rw", "nosuid", "nodev", "noexec"}

    root = f"/proc/{pid}/root"
    assert host.run(f"cd {root}; echo *") == "bin dev firmware lib lib64 template vm\n"
    assert len(host.run(f"ls {root}/bin").split()) == 1
    assert set(host.run(f"ls {root}/dev").split()) - {"kvm"} == {"null", "saving", "urandom"}
    uid = status(host, pid)["Uid"][0]
    assert host.run(f"cd {root}; find . -uid {uid} ! -path './dev/*'") == "./vm/disk.qcow2\n"
    assert host.run(f"cd {root}; find . -perm /022") == ""
    # Not even root can write through the jail's view.
    assert "Read-only file system" in host.attempt(f"echo >> {root}/template/memory").stderr

    allowed = r"anon_inode:|socket:|pipe:|/memfd:|/dev/(null|urandom|kvm|net/tun)$|/template/|/vm/"
    for target in host.run(f"readlink /proc/{pid}/fd/*").splitlines():
        assert re.match(allowed, target), target


@pytest.mark.vm_only("a container has a supervisor, which test_container.py covers")
def test_its_cgroup_limits_cpu_memory_and_pids(daemon, sandbox):
    folders = daemon.cgroup_folders(daemon.slot_of(sandbox.sandbox_id))

    def setting(names):
        return int(daemon.host.attempt(f"cat {folders}/{names}").stdout.split()[0])

    cpus = sandbox.get_info().cpu_count
    assert setting("memory.{max,limit_in_bytes}") == (512 + 8 + 256) << 20
    assert setting("cpu.{max,cfs_quota_us}") == cpus * 100_000 + 50_000
    assert setting("pids.max") == cpus + 64


def test_a_guest_can_use_all_of_its_memory_within_that_limit(sandbox):
    assert succeeds(sandbox, "dd if=/dev/zero of=/dev/null bs=350M count=1")


def test_the_egress_process_has_no_privilege(daemon, sandbox):
    # The newest may be a spare that is just starting.
    assert assert_unprivileged(daemon.host, daemon.egress_pids()[0]) == str(daemon.first_uid)


@pytest.mark.vm_only("a container has a supervisor, which test_container.py covers")
def test_a_reused_slot_shows_nothing_of_its_last_tenant(new_daemon):
    daemon = new_daemon()
    host = daemon.host
    built = wait_for("the spares", lambda: (m := daemon.settle())["ready_slots"] == 4 and m)
    last = Sandbox.create(envs={"SECRET": "s3cret"}, network={"deny_out": ["0.0.0.0/0"]})
    run(last, "echo $SECRET | tee /dev/ttyS0 /dev/shm/left > /left; sync", user="root")
    # It dies with a connection open, and data under way in both directions.
    background(last, "yes $SECRET")
    background(last, "while :; do echo $SECRET > /dev/udp/198.51.100.1/9; done")
    wait_until(last, "pgrep -x yes")
    slot, old_pid = daemon.slot_of(last.sandbox_id), daemon.vmm_pid(last.sandbox_id)
    network = host.run(f"readlink /proc/{old_pid}/ns/net")
    rules = host.run(f"nsenter -n -t {old_pid} nft list ruleset")
    assert "s3cret" in host.read(f"/proc/{old_pid}/fd/1")
    last.kill()
    assert_slots_match(daemon, sandboxes=0)

    (waiting,) = daemon.jailed_pids(slot)
    assert host.attempt(f"test -e /proc/{old_pid}").returncode == 1
    assert host.run(f"readlink /proc/{waiting}/ns/net") == network
    inside = f"nsenter -n -t {waiting}"
    assert host.run(f"{inside} ss -Hantuw") == ""
    assert host.run(f"{inside} nft list ruleset") == rules
    assert host.attempt(f"cat /proc/{waiting}/net/nf_conntrack").stdout == ""
    assert set(host.run(f"grep tap0 /proc/{waiting}/net/dev").split()[1:]) == {"0"}
    assert host.run(f"ls -A /proc/{waiting}/root/vm") == ""
    assert host.read(f"/proc/{waiting}/fd/1").strip("\0") == ""

    following = Sandbox.create()
    assert daemon.vmm_pid(following.sandbox_id) == waiting
    assert not succeeds(
        following, "ls /left || ls /dev/shm/left || pgrep -x yes || printenv SECRET"
    )
    assert not last.is_running()
    assert daemon.metrics()["slots_built"] == built["slots_built"]


def test_a_spare_whose_jailer_has_died_is_passed_over(new_daemon):
    daemon = new_daemon()
    wait_for("the spares", lambda: daemon.settle()["ready_slots"] == 4)
    pids = " ".join(map(str, daemon.jailed_pids()))
    daemon.host.run(f"kill -9 {pids}")
    wait_for("their end", lambda: not daemon.jailed_pids())
    assert run(Sandbox.create(), "echo hello") == "hello"
