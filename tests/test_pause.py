"""Pause and resume, as asked for, at a timeout and when idle."""

import time
from datetime import datetime, timedelta

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState
from support.guest import (
    STREAM,
    background,
    envd,
    run,
    start_request,
    succeeds,
    visit,
    wait_for_write_back,
    wait_until,
)
from support.promises import assert_slots_match
from support.witness import Witness

from devtools.host import wait_for

MIB = 1 << 20


def ids(state):
    return [
        info.sandbox_id
        for info in Sandbox.list(SandboxQuery(state=[SandboxState(state)])).next_items()
    ]


def test_a_paused_sandbox_holds_no_vm_and_little_disk_until_it_is_connected(daemon):
    sandbox = Sandbox.create(envs={"MINE": "yes"}, timeout=1800)
    names = run(sandbox, "hostname; cat /etc/machine-id")
    assert sandbox.pause()
    assert_slots_match(daemon, sandboxes=0)
    assert daemon.pool()["snapshots"]["storedBytes"] < 10 * MIB
    assert (ids("paused"), ids("running")) == ([sandbox.sandbox_id], [])
    assert not sandbox.pause()
    assert not sandbox.is_running()
    with pytest.raises(SandboxException, match="it is paused"):
        sandbox.commands.run("true")
    with pytest.raises(SandboxNotFoundException):
        sandbox.set_timeout(60)

    path = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    assert [daemon.api.post(path).status_code for _ in range(2)] == [201, 200]
    began = time.time()
    assert began - 2 < float(run(sandbox, "date +%s.%N")) < time.time() + 2
    assert run(sandbox, "hostname; cat /etc/machine-id; echo $MINE") == names + "\nyes"
    wait_for_write_back(daemon, sandbox)
    logs = daemon.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"]
    assert sum("machine-id" in entry["fields"].get("command", "") for entry in logs) == 2


@pytest.mark.slow
def test_all_that_lives_in_it_survives_fifty_rounds_and_a_restart(new_daemon):
    daemon = new_daemon()
    sandbox = Sandbox.create(timeout=3000)
    witness = Witness(daemon, sandbox)
    witness.open_terminal()
    for number in range(50):
        assert sandbox.pause()
        if number == 25:
            daemon.stop("KILL")
            daemon.start()
        sandbox.connect(timeout=3000)
        witness.check()
    witness.check_terminal()
    sandbox.pause()
    wait_for("the earlier ones to go", lambda: daemon.pool()["snapshots"]["snapshots"] == 1)
    assert daemon.pool()["snapshots"]["storedBytes"] < 100 * MIB


def test_writes_that_are_under_way_reach_the_disk(sandbox):
    # Each file takes a new cluster, and nothing flushes.
    write = "dd if=block of=out/$((++n)) bs=64k oflag=direct status=none"
    run(sandbox, "mkdir out; head -c 64k /dev/urandom > block")
    background(sandbox, f"until [ -e stop ]; do {write}; done; touch done").disconnect()
    for _ in range(3):
        wait_until(sandbox, "n=$(ls out | wc -l); sleep 1; [ $(ls out | wc -l) -gt $n ]")
        sandbox.pause()
        sandbox.connect(timeout=1800)
    sandbox.files.write("stop", "")
    wait_until(sandbox, "test -e done")
    assert run(sandbox, "md5sum block out/* | cut -c-32 | sort -u | wc -l") == "1"


def test_a_stream_says_why_it_ended_and_holds_up_no_command(daemon, sandbox):
    waiting = background(sandbox, "cat", stdin=True)
    flood = start_request("while [ ! -e stop ]; do seq 50000; done; touch done")
    with envd(daemon, sandbox).stream(
        "POST", "/process.Process/Start", content=flood, headers=STREAM
    ):
        wait_until(sandbox, "pgrep -x seq")
        sandbox.pause()
        with pytest.raises(SandboxException, match="was paused"):
            waiting.wait()
        sandbox.connect(timeout=1800)
        sandbox.files.write("stop", "")
        wait_until(sandbox, "test -e done")
    again = sandbox.commands.connect(waiting.pid, timeout=0)
    again.send_stdin("still here")
    again.close_stdin()
    assert again.wait().stdout == "still here"


def test_a_pause_without_memory_keeps_the_files_and_boots(daemon):
    sandbox = Sandbox.create(envs={"MINE": "yes"}, timeout=1800)
    names = run(sandbox, "echo kept | tee file > /dev/shm/lost; cat /etc/{hostname,machine-id}")
    assert sandbox.pause(keep_memory=False)
    sandbox.connect(timeout=1800)
    assert run(sandbox, "cat file /etc/{hostname,machine-id}; echo $MINE") == f"kept\n{names}\nyes"
    assert not succeeds(sandbox, "test -e /dev/shm/lost")

    run(sandbox, "echo again > /dev/shm/note")
    sandbox.pause()
    assert run(sandbox.connect(timeout=1800), "cat file /dev/shm/note") == "kept\nagain"


def test_a_timeout_can_pause_and_traffic_can_resume(daemon):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = Sandbox.create(
        timeout=1800, lifecycle=lifecycle, network={"allow_public_traffic": False}
    )
    run(sandbox, "echo kept > /dev/shm/note")
    sandbox.set_timeout(0)
    wait_for("the pause", lambda: ids("paused"))
    assert visit(daemon, sandbox, 8000).status_code == 403
    assert visit(daemon, sandbox, 49983, "/health").status_code == 502
    assert sandbox.get_info().state == "paused"
    assert run(sandbox, "cat /dev/shm/note") == "kept"
    info = sandbox.get_info()
    assert (info.state, info.lifecycle["on_timeout"]) == ("running", "pause")
    assert info.end_at.timestamp() > time.time() + 1000


def test_a_paused_sandbox_is_kept_for_its_retention(new_daemon):
    daemon = new_daemon({"pause.retention_seconds": 1})
    brief, kept = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    kept.set_paused_retention(3600)
    assert kept.pause()
    info = daemon.api.get(f"/sandboxes/{kept.sandbox_id}").json()
    paused_at, expires_at = (datetime.fromisoformat(info[key]) for key in ("endAt", "expiresAt"))
    assert expires_at - paused_at == timedelta(hours=1)
    assert brief.pause()
    path = f"/sandboxes/{brief.sandbox_id}"
    wait_for("its end", lambda: "retention" in daemon.api.get(path).json().get("message", ""))
    kept.set_paused_retention(None)
    assert daemon.api.get(f"/sandboxes/{kept.sandbox_id}").json()["expiresAt"] is None
    wait_for("its files to go", lambda: daemon.pool()["snapshots"]["snapshots"] == 1)


@pytest.mark.slow_on_qemu
def test_an_idle_sandbox_sleeps_unnoticed_and_one_that_is_waited_for_does_not(new_daemon):
    daemon = new_daemon({"pause.idle_seconds": 4, "limits.sandboxes": 2})
    awaited = Sandbox.create(timeout=1800)
    waiting = background(awaited, "cat", stdin=True)
    idle = Sandbox.create(timeout=1800)
    run(idle, "echo kept > /dev/shm/note")
    wait_for("its sleep", lambda: daemon.metrics()["paused"] == 1, 600)
    assert len(ids("running")) == 2
    assert daemon.api.post("/v2/sandboxes", json={"templateID": "base"}).status_code == 503
    idle.set_timeout(3000)
    assert run(idle, "cat /dev/shm/note") == "kept"
    waiting.close_stdin()
    assert waiting.wait().exit_code == 0

    wait_for("their sleep", lambda: daemon.metrics()["paused"] == 2, 600)
    idle.set_timeout(0)
    assert awaited.pause()
    wait_for("its end", lambda: not ids("running"))
    assert ids("paused") == [awaited.sandbox_id]


def test_a_cold_snapshot_is_compressed_and_resumes(new_daemon):
    daemon = new_daemon({"pause.compress_after_seconds": 3})
    sandbox = Sandbox.create(timeout=1800)
    digest = run(sandbox, "seq 1000000 | tee /dev/shm/numbers | md5sum")
    sandbox.pause()

    def has_halved():
        usage = daemon.pool()["snapshots"]
        return usage["compressedPacks"] and usage["storedBytes"] < usage["unsharedBytes"] / 2

    wait_for("compression", has_halved)
    assert run(sandbox.connect(timeout=1800), "md5sum < /dev/shm/numbers") == digest


def test_pages_that_the_host_has_swapped_out_are_saved(daemon, sandbox):
    if not daemon.host.is_lab:
        pytest.skip("it turns on swap, which only the lab host may be made to do")
    host, swap = daemon.host, daemon.host.new_path("swap")
    witness, pid = Witness(daemon, sandbox), daemon.vmm_pid(sandbox.sandbox_id)
    host.run(f"fallocate -l 128M {swap}; chmod 600 {swap}; mkswap {swap}; swapon {swap}")
    try:
        cgroup = f"/sys/fs/cgroup/{daemon.cgroup}/{daemon.slot_of(sandbox.sandbox_id)}"
        host.attempt(f"echo 1G > {cgroup}/memory.reclaim")
        swapped = f"sed -n '/template.memory/,/Swap:/p' /proc/{pid}/smaps | tail -1"
        assert int(host.run(swapped).split()[1]) > 2048
        sandbox.pause()
    finally:
        host.run(f"swapoff {swap}; rm {swap}")
    sandbox.connect(timeout=1800)
    witness.check()
