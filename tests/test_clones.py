"""Clones share their template, and nothing else."""

import contextlib
import time

import pytest
from e2b import Sandbox, SandboxException
from support.guest import python, run, succeeds

import sandboxd

MIB = 1 << 20
FINGERPRINT = (
    "head -c 16 /dev/urandom | od -An -tx1; cat /proc/sys/kernel/random/{uuid,boot_id}; "
    "cat /etc/machine-id /etc/hostname; echo $SRANDOM$SRANDOM; mktemp -u"
)


def template_digests(daemon):
    # tar skips the holes of the sparse files.
    script = "for f in $(find . -type f); do echo $f $(tar -cS $f | cksum); done"
    return daemon.host.run(f"cd {daemon.data_dir}/templates && {script}")


def test_clones_that_write_change_neither_the_template_nor_each_other(daemon):
    before = template_digests(daemon)
    assert "/memory " in before
    writer, neighbour = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    run(
        writer,
        "yes secret | head -c 30M | tee /dev/shm/secret > /secret; echo secret >> /etc/passwd; "
        "rm /usr/bin/git; sync",
        user="root",
    )
    assert daemon.memory(writer.sandbox_id)["guestPrivateBytes"] > 30 * MIB

    for other in (neighbour, Sandbox.create(timeout=1800)):
        assert not succeeds(other, "ls /secret || ls /dev/shm/secret || grep secret /etc/passwd")
        assert succeeds(other, "git --version")

    # Root can also write to the base's device, below the file system. That may end the guest.
    with contextlib.suppress(SandboxException):
        writer.commands.run("head -c 4M /dev/zero > /dev/pmem0", user="root", timeout=30)
    assert python(neighbour, "print(6 * 7)") == "42"
    writer.kill()
    assert template_digests(daemon) == before


@pytest.mark.parametrize("standbys", [0, 2])
def test_each_clone_has_its_own_identity_and_the_right_time(new_daemon, standbys):
    daemon = new_daemon({"start.standbys": standbys})
    daemon.settle()
    # A clock that was not set would now be behind by this much at least.
    time.sleep(5)
    boxes = [Sandbox.create(timeout=1800) for _ in range(2)]
    assert daemon.metrics().get('start_seconds_count{kind="standby",phase="total"}', 0) == standbys

    first, second = (run(box, FINGERPRINT).splitlines() for box in boxes)
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert boxes[0]._envd_access_token != boxes[1]._envd_access_token
    for box in boxes:
        assert run(box, "hostname") == box.sandbox_id
        earliest = float(daemon.host.run("date +%s.%N"))
        clock = float(run(box, "date +%s.%N"))
        assert earliest - 3 < clock < float(daemon.host.run("date +%s.%N")) + 3


@pytest.mark.vm_only("a container has the host's page cache")
def test_reading_the_base_does_not_grow_the_page_cache(sandbox):
    program = """
import mmap, os
def cached():
    return int(open("/proc/meminfo").read().split("\\nCached:")[1].split()[0]) << 10
before, total = cached(), 0
for folder, _, names in os.walk("/usr/libexec/gcc"):
    for path in (os.path.join(folder, name) for name in names):
        if not os.path.islink(path) and total < 64 << 20:
            with open(path, "rb") as file:
                while chunk := file.read(1 << 20):
                    total += len(chunk)
                sum(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[::4096])
print(total, cached() - before)
"""
    total, growth = map(int, python(sandbox, program).split())
    assert total >= 64 * MIB
    assert growth < MIB


@pytest.mark.vm_only("a container has the host's page cache")
def test_every_file_of_the_base_has_dax(sandbox):
    program = """
import ctypes, os
DAX, statx, found = 0x200000, ctypes.CDLL(None).statx, ctypes.create_string_buffer(256)
count, folders = 0, [b"/usr", b"/var", b"/home"]
while folders:
    for entry in os.scandir(folders.pop()):
        if entry.is_dir(follow_symlinks=False):
            folders.append(entry.path)
        elif entry.is_file(follow_symlinks=False):
            assert statx(0, entry.path, 0, 0, found) == 0
            assert int.from_bytes(found[8:16], "little") & DAX, entry.path
            count += 1
print(count)
"""
    assert int(python(sandbox, program, user="root")) > 10_000


@pytest.mark.parametrize("prefetch", [True, False])
def test_an_idle_clone_holds_at_most_4_mib_of_its_own(new_daemon, prefetch):
    daemon = new_daemon({"start.prefetch": prefetch})
    sandbox = Sandbox.create(timeout=1800)
    run(sandbox, "/bin/true")
    time.sleep(10)
    assert daemon.memory(sandbox.sandbox_id)["guestPrivateBytes"] <= 4 * MIB


@pytest.mark.vm_only("a container has no guest memory to map")
def test_prefetch_maps_pages_that_the_guest_has_not_touched(new_daemon):
    shared = {}
    for prefetch in (False, True):
        daemon = new_daemon({"start.prefetch": prefetch})
        sandbox = Sandbox.create()
        time.sleep(2)
        shared[prefetch] = daemon.memory(sandbox.sandbox_id)["guestSharedBytes"]
    assert shared[True] > shared[False] + 2 * MIB


@pytest.mark.vm_only("a container has no guest memory to map")
def test_another_template_maps_the_pages_that_it_shares_with_base(new_daemon):
    daemon = new_daemon({"start.standbys": 0})
    (base,) = daemon.host.run(f"ls {daemon.data_dir}/templates/*/memory").split()
    box = sandboxd.Sandbox.create(memory_mib=384, timeout=1800)
    box.run("head -c 2M /dev/urandom | tee /dev/shm/data > data", check=True)
    for _ in range(2):
        box.run("cmp data /dev/shm/data", check=True)
        maps = daemon.host.read(f"/proc/{daemon.vmm_pid(box.id)}/maps").splitlines()
        ranges = [it.split()[0].split("-") for it in maps if it.endswith(base)]
        assert sum(int(end, 16) - int(start, 16) for start, end in ranges) > 4 * MIB
        box.pause()
        box.resume()


@pytest.mark.vm_only("a container has the host's page cache")
def test_the_disk_bypasses_the_hosts_page_cache(daemon, sandbox):
    pid = daemon.vmm_pid(sandbox.sandbox_id)
    find = f"find /proc/{pid}/fd -lname /vm/disk.qcow2 -printf '/proc/{pid}/fdinfo/%f\\n'"
    flags = daemon.host.run(f"grep -h ^flags $({find})").split()[1::2]
    assert flags
    assert all(int(word, 8) & 0o40000 for word in flags)
