"""A sandbox or a snapshot comes back in another size."""

import e2b
import pytest
from support.guest import out

from sandboxd import InvalidRequestError, Sandbox

#: Within the default size, it is killed.
TAKE_600_MIB = "python3 -c 'x = b\"x\" * (600 << 20)'"


def size(box):
    info = box.info()
    return info.cpus, info.memory_mib


@pytest.mark.slow_on_qemu
def test_a_sandbox_keeps_its_files_in_another_size_and_can_go_back(daemon):
    box = Sandbox.create(timeout=3600)
    usual = size(box)
    out(box, "echo before > note")
    saved = box.snapshot()
    out(box, "echo unsynced >> note; sleep 3600 > /dev/null 2>&1 &")
    box.pause()
    daemon.host.run(daemon.command(f"resize {box.id} --cpus 2 -m 1g"))

    assert size(box) == (2, 1024)
    assert out(box, f"{TAKE_600_MIB} && cat note; pgrep -x sleep || true") == "before\nunsynced"
    box.pause()
    (child,) = box.fork()
    assert (size(child), out(child, "cat note")) == ((2, 1024), "before\nunsynced")
    box.roll_back(saved)
    assert (size(box), out(box, "cat note")) == (usual, "before")


@pytest.mark.slow_on_qemu
def test_e2bs_connect_resizes_only_a_paused_sandbox_and_only_by_a_reboot(daemon):
    box, larger = Sandbox.create(timeout=3600), {"memory_mb": 1024}
    out(box, "echo kept > note")
    sandbox = e2b.Sandbox.connect(box.id, timeout=3600, on_resume=larger)
    assert sandbox.get_info().memory_mb == 512
    box.pause()
    with pytest.raises(e2b.SandboxException, match="needs a boot"):
        sandbox.connect(on_resume=larger)
    sandbox.connect(3600, on_resume={"action": "reboot", **larger}, request_timeout=1800)
    assert out(box, f"{TAKE_600_MIB} && cat note") == "kept"


@pytest.mark.vm_only("a container's disk can't grow")
def test_a_snapshot_starts_with_a_larger_disk_that_outlasts_the_daemon(new_daemon):
    daemon = new_daemon()
    small = Sandbox.create(disk_mib=1024, timeout=3600)
    digest = out(small, "head -c 9M /dev/urandom > old; md5sum < old")
    large = Sandbox.create(small.snapshot("small"), disk_mib=20 << 10, timeout=3600)
    small.kill()
    out(large, "fallocate -l 2G room; cat old >> room; sync")
    assert 19 <= int(out(large, "df -BG --output=size / | tail -1 | tr -d G")) <= 20
    large.pause()
    daemon.stop()
    daemon.start()
    large.resume()
    large.resize(disk_mib=21 << 10)
    assert out(large, "md5sum < old; tail -c 9M room | md5sum") == f"{digest}\n{digest}"
    with pytest.raises(InvalidRequestError, match="can't shrink"):
        large.resize(disk_mib=1024)


@pytest.mark.any_runtime
def test_a_resize_that_is_refused_changes_nothing(new_daemon):
    daemon = new_daemon({"limits.memory_mib_per_team": 1024})
    box = Sandbox.create(timeout=3600)
    usual, pid = size(box), out(box, "sleep 3600 > /dev/null 2>&1 & echo $!")
    refusal = daemon.api.post(f"/sandboxd/v1/sandboxes/{box.id}/resize", json={"memoryMB": 2048})
    assert (refusal.status_code, "memory_mib_per_team" in refusal.text) == (429, True)
    with pytest.raises(InvalidRequestError, match="max_cpus"):
        box.resize(cpus=999)
    box.resize(memory_mib=usual[1])
    assert (size(box), out(box, "pgrep -x sleep")) == (usual, pid)

    box.pause()
    refusal = daemon.api.post(f"/sandboxd/v1/sandboxes/{box.id}/resize", json={"memoryMB": 2048})
    assert (refusal.status_code, box.info().state) == (429, "paused")

    saved = box.snapshot()
    box.resize(memory_mib=1024)
    box.kill()
    refusal = daemon.api.post("/v2/sandboxes", json={"templateID": saved, "memoryMB": 2048})
    assert (refusal.status_code, Sandbox.list()) == (429, [])
