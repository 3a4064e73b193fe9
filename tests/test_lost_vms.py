"""A VM that is lost, powers off or reboots keeps its files."""

import pytest
from e2b import CommandExitException, Sandbox, SandboxException, Template
from support.builds import build
from support.cluster import detail
from support.guest import TIMEOUT, background, python, run, succeeds, visit
from support.promises import assert_slots_match
from support.witness import Witness

import sandboxd
from devtools.host import wait_for

PANIC = "echo c > /proc/sysrq-trigger; sleep 3000"


def log(daemon, sandbox):
    entries = daemon.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"]
    return "\n".join(entry["message"] for entry in entries)


def reason(daemon, sandbox):
    return wait_for("its loss", lambda: detail(daemon, sandbox)["pausedReason"], TIMEOUT)


def test_a_reboot_keeps_its_id_tokens_timeout_and_files(daemon):
    sandbox = Sandbox.create(timeout=1800, envs={"KEY": "kept"})
    info, waiting = sandbox.get_info(), background(sandbox, "sleep 3000")
    for refused in ("reboot", "sudo shutdown +5"):
        with pytest.raises(CommandExitException, match=r"use sudo|only an immediate"):
            run(sandbox, refused)
    with pytest.raises(SandboxException, match="is rebooting"):
        run(sandbox, "echo unsynced | tee file /dev/shm/file; sudo reboot")
    with pytest.raises(SandboxException, match="is rebooting"):
        waiting.wait()
    assert sandbox.get_info() == info
    assert run(sandbox, "cat file; echo $KEY; ls /dev/shm; pgrep -cx sleep || true").split() == [
        "unsynced",
        "kept",
        "0",
    ]
    assert "booted from its disk: its guest rebooted" in log(daemon, sandbox)


@pytest.mark.vm_only("a container has no kernel of its own")
def test_the_system_call_reboots_a_restored_guest(sandbox):
    run(sandbox, "echo synced > file; sync")
    with pytest.raises(SandboxException, match="is rebooting"):
        python(sandbox, "import ctypes; ctypes.CDLL(None).reboot(0x01234567)", user="root")
    assert run(sandbox, "cat file") == "synced"


@pytest.mark.slow_on_qemu
def test_a_power_off_pauses_it_and_the_next_boot_runs_the_start_command(daemon):
    serve = "test ! -e broken || sudo reboot; exec python -S -m http.server 8000"
    ready = "exec 3<>/dev/tcp/127.0.0.1/8000"
    build(Template().from_template("base").set_workdir("/code").set_start_cmd(serve, ready), "site")
    sandbox = Sandbox.create(
        "site", timeout=1800, lifecycle={"on_timeout": "pause", "auto_resume": True}
    )
    with pytest.raises(
        SandboxException, match="connect boots it from its disk, because its guest powered off"
    ):
        run(sandbox, "echo unsynced > /code/file; sudo poweroff")
    (info,) = sandboxd.Sandbox.list()
    assert (info.state, info.paused_reason, info.expires_at) == (
        "paused",
        "its guest powered off",
        None,
    )
    assert "paused: its guest powered off" in daemon.host.run(daemon.command("ls -a"))
    assert "sandbox paused: its guest powered off" in log(daemon, sandbox)
    # Anybody may send traffic, so that brings back no sandbox that has lost its processes.
    assert visit(daemon, sandbox, 8000).status_code == 502
    sandbox.connect()
    assert (
        wait_for(
            "its server",
            lambda: (it := visit(daemon, sandbox, 8000, "/file")).is_success and it.text,
            TIMEOUT,
        )
        == "unsynced\n"
    )

    if not daemon.has_vms:
        # A start command that reboots must neither loop for good nor keep the owner from the files.
        with pytest.raises(SandboxException, match="is rebooting"):
            run(sandbox, "touch /code/broken; sudo reboot")
        assert "shut down as it booted" in reason(daemon, sandbox)
        daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/connect", json={"memory": False})
        assert run(sandbox, "cat /code/file") == "unsynced"


@pytest.mark.vm_only("a container has no kernel of its own")
def test_a_panic_keeps_what_was_synced_since_the_last_pause(daemon, sandbox):
    run(sandbox, "echo older > older")
    sandbox.pause()
    run(sandbox.connect(timeout=1800), "echo newer > newer; sync")
    with pytest.raises(SandboxException, match="kernel panicked:"):
        run(sandbox, PANIC, user="root")
    assert "sysrq triggered crash" in reason(daemon, sandbox)
    assert run(sandbox.connect(), "cat older newer").split() == ["older", "newer"]
    assert "kernel panicked" in log(daemon, sandbox)


@pytest.mark.slow_on_qemu
def test_a_killed_vmm_leaves_its_disk_until_the_timeout(daemon, sandbox):
    run(sandbox, "echo parent > parent")
    (child,), expiring, saved = sandbox.fork(timeout=1800), Sandbox.create(), Sandbox.create()
    run(child, "echo child > child; sync")
    waiting = background(child, "sleep 3000")
    pids = " ".join(str(daemon.vmm_pid(it.sandbox_id)) for it in (child, expiring, saved))
    for box in (saved, expiring):
        box.set_timeout(15)
    daemon.host.run(f"kill -9 {pids}")
    with pytest.raises(
        SandboxException, match="from its disk, because its VMM was killed by signal 9"
    ):
        waiting.wait()
    reason(daemon, saved)
    assert detail(daemon, saved)["expiresAt"]
    assert saved.pause()
    assert run(child.connect(), "cat parent child").split() == ["parent", "child"]

    wait_for("its end", lambda: "timeout passed" in detail(daemon, expiring).get("message", ""))
    assert (detail(daemon, saved)["state"], detail(daemon, saved)["expiresAt"]) == ("paused", None)
    assert run(sandbox, "echo alive") == "alive"


@pytest.mark.slow_on_qemu
def test_a_hung_vmm_leaves_its_disk_even_if_that_is_full(new_daemon):
    daemon = new_daemon({"limits.hung_seconds": 5})
    sandbox = Sandbox.create(timeout=1800)
    fill = "for size in 1G 32M 1M 4K; do while fallocate -l $size $(mktemp -p .); do :; done; done"
    run(sandbox, f"echo kept > file; sync; {fill} 2>/dev/null; sync")
    assert not succeeds(sandbox, "head -c 64K /dev/zero > more")
    daemon.host.run(f"kill -STOP {daemon.vmm_pid(sandbox.sandbox_id)}")
    assert "did not answer for 5s" in reason(daemon, sandbox)
    assert daemon.metrics()['lost_total{cause="hang"}'] == 1
    assert run(sandbox.connect(), "cat file") == "kept"


def test_its_disk_waits_in_its_slot_for_room_and_through_a_crash(full_disk):
    daemon = full_disk.daemon
    sandbox, unwanted = Sandbox.create(timeout=3000), Sandbox.create(timeout=3000)
    for box in (sandbox, unwanted):
        digest = run(box, "yes | head -c 2M > file; sync; cksum file")
        daemon.host.run(f"kill -9 {daemon.vmm_pid(box.sandbox_id)}")
        reason(daemon, box)
    reply = daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/connect", json={})
    assert (reply.status_code, "No space left" in reply.text) == (507, True), reply.text
    assert unwanted.kill()
    assert daemon.stop() == 0

    full_disk.make_room()
    daemon.wrapper = "prlimit --core=0 env SANDBOXD_CRASH_AT=salvage"
    process = daemon.launch()
    wait_for("its crash", lambda: not process.is_running())
    daemon.stop()
    daemon.wrapper = ""
    daemon.start()
    assert run(sandbox.connect(), "cksum file") == digest
    assert_slots_match(daemon, sandboxes=1)


def test_a_power_cut_keeps_what_was_synced_and_what_was_acknowledged(new_daemon):
    daemon = new_daemon(start=False)
    host, data, outside = daemon.host, daemon.data_dir, daemon.host.new_path("outside")
    if host.attempt("modprobe loop; losetup --find").returncode != 0:
        pytest.skip("this host has no loop devices")
    # The data folder gets a disk of its own, whose file holds only what was synced.
    host.run(
        f"set -e; mv {data} {outside}; mkdir {data}; cd {outside}; "
        f"mke2fs -q -t ext4 disk 3G; mount -o loop,commit=3000 disk {data}; "
        f"mv sandboxd.db* *-key {data}; ln -s $PWD/templates {data}; sync -f {data}"
    )
    try:
        daemon.start().use()
        sandbox, killed, paused = (Sandbox.create(timeout=3000) for _ in range(3))
        witness = Witness(daemon, paused)
        paused.pause()
        run(sandbox, "echo synced > file; sync file .")
        unused = Sandbox.create(timeout=3000)
        killed.kill()
        host.run(f"cp --sparse=always {outside}/disk {outside}/cut")
        daemon.stop("KILL")
        host.attempt(f"kill -9 {' '.join(map(str, daemon.jailed_pids()))}")
        host.run(f"umount -l {data}; mount -o loop {outside}/cut {data}")
        daemon.start()
        assert "it was killed" in detail(daemon, killed)["message"]
        assert "as in a power cut" in reason(daemon, sandbox)
        assert run(sandbox.connect(), "cat file") == "synced"
        assert run(unused.connect(), "echo booted") == "booted"
        paused.connect(timeout=3000)
        witness.check()
    finally:
        daemon.stop()
        host.run(f"rm -r {outside}")


@pytest.mark.vm_only("a container has no overlay")
def test_a_vm_whose_overlay_outgrows_its_disk_gets_a_new_one(daemon, sandbox):
    """Cloud Hypervisor 53.0 wastes room in it, and may corrupt it when none is left."""
    witness, old = Witness(daemon, sandbox), daemon.vmm_pid(sandbox.sandbox_id)
    daemon.host.run(f"truncate -s 10600M /proc/{old}/root/vm/disk.qcow2")
    wait_for("a new VMM", lambda: daemon.host.attempt(f"test -e /proc/{old}").returncode, TIMEOUT)
    witness.check()
    new = daemon.vmm_pid(sandbox.sandbox_id)
    assert int(daemon.host.run(f"stat -c %s /proc/{new}/root/vm/disk.qcow2")) < 100 << 20
