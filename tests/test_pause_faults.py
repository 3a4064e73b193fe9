"""What a pause promises when things go wrong."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxException
from support.guest import run, wait_for_write_back
from support.promises import assert_no_snapshot_left, assert_slots_match
from support.witness import Witness

from devtools.host import wait_for


def post(daemon, sandbox, route, **body):
    return daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body)


def test_a_crash_at_any_step_of_a_pause_or_a_resume_loses_nothing(new_daemon):
    daemon = new_daemon()
    sandbox = Sandbox.create(timeout=3000)
    witness = Witness(daemon, sandbox)
    for step in ("settle", "stop", "devices", "read", "sync", "record", "resume"):
        daemon.stop("KILL")
        daemon.wrapper = f"prlimit --core=0 env SANDBOXD_CRASH_AT={step}"
        daemon.start()
        with pytest.raises(httpx.TransportError):
            post(daemon, sandbox, "connect" if step == "resume" else "pause")
        daemon.stop("KILL")
        daemon.wrapper = ""
        daemon.start()
        is_paused = step in ("record", "resume")
        assert sandbox.get_info().state == ("paused" if is_paused else "running"), step
        assert_slots_match(daemon, sandboxes=not is_paused)
        if not is_paused:
            witness.check()
            wait_for_write_back(daemon, sandbox)
            assert_no_snapshot_left(daemon)
    sandbox.connect(timeout=3000)
    witness.check()


def test_a_pause_survives_a_power_cut(new_daemon):
    daemon = new_daemon(start=False)
    host, data, outside = daemon.host, daemon.data_dir, daemon.host.new_path("outside")
    if host.attempt("modprobe loop; losetup --find").returncode != 0:
        pytest.skip("this host has no loop devices")
    # The database and the snapshots get a disk of their own, whose file holds only what was synced.
    host.run(
        f"set -e; mv {data} {outside}; mkdir {data} {outside}/slots; cd {outside}; "
        f"mke2fs -q -t ext4 disk 300M; mount -o loop,commit=3000 disk {data}; "
        f"mv sandboxd.db* api-key {data}; ln -s $PWD/templates $PWD/slots {data}; sync -f {data}"
    )
    try:
        daemon.start().use()
        sandbox = Sandbox.create(timeout=3000)
        witness = Witness(daemon, sandbox)
        sandbox.pause()
        host.run(f"cp {outside}/disk {outside}/cut")
        daemon.stop("KILL")
        host.run(f"umount -l {data}; mount -o loop {outside}/cut {data}")
        daemon.start()
        sandbox.connect(timeout=3000)
        witness.check()
    finally:
        daemon.stop()
        host.run(f"umount -l {data}; rm -r {outside}")


def test_a_sandbox_whose_vm_is_lost_is_back_at_its_last_pause(new_daemon):
    daemon = new_daemon()
    sandbox = Sandbox.create(timeout=3000, lifecycle={"on_timeout": "pause", "auto_resume": True})
    witness = Witness(daemon, sandbox)
    sandbox.pause()
    for dies_with_daemon in (False, True):
        witness.copy(sandbox.connect(timeout=3000)).check()
        pid = daemon.vmm_pid(sandbox.sandbox_id)
        if dies_with_daemon:
            daemon.stop("KILL")
        daemon.host.run(f"kill -9 {pid}")
        if dies_with_daemon:
            daemon.start()
        wait_for("the loss", lambda: sandbox.get_info().state == "paused")
        with pytest.raises(SandboxException, match=r"as it was at its last pause.*its VMM"):
            sandbox.commands.run("true")


def test_a_pause_on_a_full_disk_leaves_the_sandbox_running(new_daemon):
    daemon = new_daemon(start=False)
    host, folder = daemon.host, daemon.data_dir / "snapshots"
    host.run(f"mount --mkdir -t tmpfs -o size=1m full {folder}")
    try:
        daemon.start().use()
        sandbox = Sandbox.create(timeout=3000, lifecycle={"on_timeout": "pause"})
        witness = Witness(daemon, sandbox)
        for route in ("pause", "snapshots", "fork"):
            reply = post(daemon, sandbox, route)
            assert (reply.status_code, "No space left" in reply.text) == (507, True), reply.text
            witness.check()
        assert_no_snapshot_left(daemon)
        sandbox.set_timeout(0)
        assert daemon.stop() == 1
        daemon.start()
        witness.check()

        host.run(f"mount -o remount,size=200m {folder}")
        wait_for("the pause", lambda: sandbox.get_info().state == "paused")
        sandbox.connect(timeout=3000)
        witness.check()
    finally:
        daemon.stop()
        host.run(f"umount -l {folder}")


@pytest.mark.parametrize("victim", ["packs/*", "*/manifest.jsonl"])
def test_a_damaged_snapshot_is_refused_and_its_files_can_be_had(daemon, sandbox, victim):
    run(sandbox, "echo kept > file")
    sandbox.pause()
    folder = f"cd {daemon.data_dir}/snapshots/$(cd {daemon.data_dir}/snapshots; ls -t | head -1)"
    (name,) = daemon.host.run(f"{folder}; ls | grep -v packs").split()
    daemon.host.run(f"{folder}; printf damage | dd of=$(ls {victim}) bs=1 seek=200 conv=notrunc")
    before = daemon.host.run(f"{folder}; find . -type f -exec md5sum {{}} +")

    reply = post(daemon, sandbox, "connect")
    assert reply.status_code == 409
    assert f"snapshot {name} is damaged" in reply.json()["message"]
    assert daemon.host.run(f"{folder}; find . -type f -exec md5sum {{}} +") == before
    assert post(daemon, sandbox, "connect", memory=False).status_code == 201
    assert run(sandbox, "cat file") == "kept"
    sandbox.pause()
    assert run(sandbox.connect(), "cat file") == "kept"


def test_a_damaged_disk_boots_only_when_that_is_asked_for(daemon, sandbox):
    run(sandbox, "echo kept > file; echo some-other-file > other")
    sandbox.pause(keep_memory=False)
    daemon.host.run(
        f"sed -i s/some-other-file/some-OTHER-file/ {daemon.data_dir}/snapshots/*/*/disk/*"
    )
    assert "disk/0.qcow2 fails its checksum" in post(daemon, sandbox, "connect").json()["message"]
    assert post(daemon, sandbox, "connect", memory=False).status_code == 201
    assert run(sandbox, "cat file") == "kept"


def test_an_idle_sandbox_whose_snapshot_is_damaged_shows_as_paused(new_daemon):
    daemon = new_daemon({"pause.idle_seconds": 4})
    sandbox = Sandbox.create(timeout=3000)
    wait_for("its sleep", lambda: daemon.metrics()["paused"], 600)
    daemon.host.run(f"rm {daemon.data_dir}/snapshots/*/packs/*")
    assert "is damaged" in post(daemon, sandbox, "connect").json()["message"]
    assert sandbox.get_info().state == "paused"
    assert post(daemon, sandbox, "connect", memory=False).status_code == 201


def test_a_snapshot_from_another_hypervisor_is_refused_and_its_files_can_be_had(new_daemon):
    daemon = new_daemon(start=False)
    if daemon.runtime != "cloud-hypervisor":
        pytest.skip("it needs two hypervisors, so it runs with cloud-hypervisor")
    daemon.start().use()
    sandbox = Sandbox.create(timeout=3000)
    run(sandbox, "echo kept > file")
    daemon.stop()
    daemon.runtime = "qemu"
    daemon.start()
    reply = post(daemon, sandbox, "connect")
    assert (reply.status_code, "saved by cloud-hypervisor" in reply.text) == (409, True)
    assert post(daemon, sandbox, "connect", memory=False).status_code == 201
    run(sandbox, "cp file /dev/shm")
    sandbox.pause()
    assert run(sandbox.connect(), "cat /dev/shm/file") == "kept"


@pytest.mark.vm_only("a container can't change its network")
def test_a_silent_guest_is_not_paused_until_it_has_to_be(new_daemon):
    daemon = new_daemon({"limits.hung_seconds": 5})
    sandbox = Sandbox.create(timeout=3000, lifecycle={"on_timeout": "pause"})
    silence = "echo kept > /file; sync; setsid sh -c 'sleep 1; ip link set eth0 down' &>/dev/null &"
    run(sandbox, silence, user="root")
    reply = wait_for(
        "its silence", lambda: (r := post(daemon, sandbox, "snapshots")).is_error and r
    )
    assert reply.json()["error_code"] == "sandbox_snapshot_guest_agent_unresponsive"
    assert post(daemon, sandbox, "pause").status_code == 503
    assert sandbox.get_info().state == "running"
    sandbox.set_timeout(0)
    wait_for("the pause", lambda: sandbox.get_info().state == "paused")
    assert run(sandbox.connect(), "cat /file") == "kept"


def test_calls_that_race_never_jam_a_sandbox(daemon):
    sandbox = Sandbox.create(timeout=1800, lifecycle={"on_timeout": "pause", "auto_resume": True})
    witness = Witness(daemon, sandbox)
    calls = [("pause", {}), ("connect", {}), ("fork", {"timeout": 1}), ("timeout", {"timeout": 0})]

    def work(seed):
        dice = random.Random(seed)
        replies = [post(daemon, sandbox, route, **body) for route, body in dice.choices(calls, k=6)]
        with contextlib.suppress(SandboxException):
            sandbox.is_running()
        return {reply.status_code for reply in replies}

    allowed = {200, 201, 204, 404, 409}
    with ThreadPoolExecutor(4) as threads:
        assert set().union(*threads.map(work, range(3))) <= allowed
        sandbox.connect(timeout=1800)
        witness.check()
        racing = threads.map(work, range(3, 6))
        assert sandbox.kill()
        assert set().union(*racing) <= allowed
    assert daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}").status_code == 404
