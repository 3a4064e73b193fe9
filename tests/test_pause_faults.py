"""What a pause promises when things go wrong."""

import contextlib
import random
import shlex
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxException
from support.guest import run, wait_for_write_back
from support.promises import assert_no_snapshot_left, assert_slots_match
from support.witness import Witness

from devtools.host import Process, wait_for

# Traces a vCPU's thread, and holds it for three seconds when the signal for a pause comes.
HOLD_VCPU = """
import ctypes, os, pathlib, sys, time
ptrace, SEIZE, DETACH, ALL = ctypes.CDLL(None).ptrace, 0x4206, 17, 0x40000000
tasks = pathlib.Path(f"/proc/{sys.argv[1]}/task").iterdir()
vcpu = next(int(it.name) for it in tasks if (it / "comm").read_text() == "vcpu0\\n")
assert ptrace(SEIZE, vcpu, 0, 0) == 0
print("attached", flush=True)
kick = os.WSTOPSIG(os.waitpid(vcpu, ALL)[1])
time.sleep(3)
ptrace(DETACH, vcpu, 0, kick)
"""


def post(daemon, sandbox, route, **body):
    return daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body)


@pytest.mark.slow_on_qemu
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


def test_a_panic_in_the_daemon_fails_one_call_and_the_sandbox_runs_on(new_daemon):
    daemon = new_daemon(start=False)
    daemon.wrapper = "env SANDBOXD_PANIC_AT=devices"
    daemon.start().use()
    sandbox = Sandbox.create(timeout=3000)
    witness = Witness(daemon, sandbox)
    reply = post(daemon, sandbox, "pause")
    assert reply.status_code == 500, reply.text
    witness.check()
    assert sandbox.kill()
    assert_slots_match(daemon, sandboxes=0)


def test_a_pause_that_the_hypervisor_fails_leaves_the_guest_running(daemon, sandbox):
    if daemon.runtime != "cloud-hypervisor":
        pytest.skip("only Cloud Hypervisor gives up on a pause")
    witness, pid = Witness(daemon, sandbox), daemon.vmm_pid(sandbox.sandbox_id)
    holder = Process(daemon.host, f"python3 -Sc {shlex.quote(HOLD_VCPU)} {pid}")
    try:
        assert holder.read_line() == "attached\n"
        reply = post(daemon, sandbox, "pause")
        assert (reply.status_code, "vm.pause" in reply.text) == (500, True), reply.text
    finally:
        holder.end()
    witness.check()
    assert sandbox.get_info().state == "running"


def test_a_sandbox_whose_disk_is_gone_too_is_back_at_its_last_pause(new_daemon):
    daemon = new_daemon()
    sandbox = Sandbox.create(timeout=3000, lifecycle={"on_timeout": "pause", "auto_resume": True})
    witness, plain = Witness(daemon, sandbox), Sandbox.create(timeout=3000)
    sandbox.pause()
    witness.copy(sandbox.connect(timeout=3000)).check()
    daemon.stop("KILL")
    daemon.host.run(f"rm -r {daemon.data_dir}/slots")
    daemon.start()
    with pytest.raises(SandboxException, match=r"as it was at its last pause.*its VMM"):
        sandbox.commands.run("true")
    assert "its disk is gone" in post(daemon, plain, "connect").json()["message"]
    sandbox.connect(timeout=3000)
    witness.check()


@pytest.mark.slow_on_qemu
def test_a_pause_on_a_full_disk_leaves_the_sandbox_running(full_disk):
    daemon = full_disk.daemon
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

    full_disk.make_room()
    wait_for("the pause", lambda: sandbox.get_info().state == "paused")
    sandbox.connect(timeout=3000)
    witness.check()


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


def test_auto_restores_with_the_hypervisor_that_saved_and_starts_with_the_better(new_daemon):
    daemon = new_daemon(start=False)
    if daemon.runtime != "cloud-hypervisor":
        pytest.skip("it needs two hypervisors, so it runs with cloud-hypervisor")
    daemon.runtime = "qemu"
    daemon.start().use()
    old = Sandbox.create(timeout=3000)
    witness = Witness(daemon, old)
    daemon.stop()
    daemon.runtime = "auto"
    daemon.start()
    (child,) = old.connect(timeout=3000).fork(timeout=3000)
    witness.copy(child).check()
    witness.check()
    pids = (daemon.vmm_pid(it.sandbox_id) for it in (old, child, Sandbox.create()))
    names = [daemon.host.read(f"/proc/{pid}/comm")[:4] for pid in pids]
    assert names == ["qemu", "qemu", "clou"]


@pytest.mark.vm_only("a container can't change its network")
@pytest.mark.slow_on_qemu
@pytest.mark.parametrize("is_asked", [False, True])
def test_a_silent_guest_is_not_paused_until_it_has_to_be(new_daemon, is_asked):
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
    if is_asked:
        post(daemon, sandbox, "pause", requireHealthyGuest=False).raise_for_status()
    else:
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
