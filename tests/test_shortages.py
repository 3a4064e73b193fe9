"""A daemon that has too little memory or disk space for all that its guests want."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox
from support.guest import background, python, run, wait_until
from support.quotas import new_key
from support.shortage import (
    MIB,
    fill_memory,
    finish_filling,
    held_mib,
    oom_kills,
    wait_until_asleep,
)

from devtools.host import wait_for
from devtools.limits import memory_limit, use_small_disk

#: It says how many blocks it has written and synced, and then checks them on the disk.
WRITER = """
set -e; head -c 4M /dev/urandom > /dev/shm/block
for n in $(seq {blocks}); do cp /dev/shm/block $n.bin; sync $n.bin; done
for n in $(seq {blocks}); do dd if=$n.bin iflag=direct bs=1M | cmp - /dev/shm/block; done
"""
SMALL_RESERVE = {"limits.disk_reserve_mib": 128, "start.spare_slots": 1}


def wait_for_gauge(daemon, name, value):
    wait_for(f"{name} to be {value}", lambda: daemon.metrics()[name] == value, 900)


@pytest.mark.slow_on_qemu
def test_three_guests_that_fill_750_mib_take_turns_and_harm_no_other_team(new_daemon):
    daemon = new_daemon({"start.standbys": 2}, start=False)
    with memory_limit(daemon, 750) as cgroup:
        daemon.start().use()
        assert daemon.metrics()["memory_total_bytes"] == 750 * MIB
        bystander = Sandbox.create(timeout=3600, api_key=new_key(daemon))
        sleeper = background(bystander, "mkfifo go; cat go")
        filled = fill_memory(3, 330)
        now = daemon.metrics()
        assert (now["standbys"], now['sleeps_total{cause="turn"}'] > 0) == (0, True)
        assert "busy sandboxes take turns" in daemon.logs()
        run(bystander, "echo alive > go")
        assert sleeper.wait().stdout == "alive\n"
        finish_filling(filled)
        assert oom_kills(daemon, cgroup) == 0
        assert bystander.kill()


@pytest.mark.any_runtime
def test_with_plenty_of_memory_nobody_sleeps_and_when_it_is_low_the_idle_do(new_daemon):
    daemon = new_daemon(start=False)
    with memory_limit(daemon, 2048) as cgroup:
        daemon.start().use()
        sandbox = Sandbox.create(timeout=1800)
        holder = background(sandbox, "python -c 'a = b\"x\" * (60 << 20); input()'", stdin=True)
        wait_for("its growth", lambda: held_mib(daemon, sandbox) > 60, 600)
        assert not any(name.startswith("sleeps_total") for name in daemon.metrics())

        daemon.host.run(f"echo 400M | tee $(ls {cgroup}/memory.{{max,limit_in_bytes}} || true)")
        wait_until_asleep(daemon)
        assert daemon.metrics()["memory_pressure"] > 0
        sandbox.commands.send_stdin(holder.pid, "\n")
        assert holder.wait().exit_code == 0


@pytest.mark.slow_on_qemu
@pytest.mark.vm_only("the kernel reclaims a container's page cache by itself")
def test_a_guest_gives_back_its_page_cache_and_free_pages_before_anybody_sleeps(new_daemon):
    daemon = new_daemon({"limits.memory_reserve_mib": 1000}, start=False)
    with memory_limit(daemon, 2200):
        daemon.start().use()
        sandbox = Sandbox.create(timeout=1800)
        run(sandbox, "head -c 120M /dev/zero | tr '\\0' x > file; sync")
        python(sandbox, "data = b'x' * (120 << 20)")

        def private_mib():
            return daemon.memory(sandbox.sandbox_id)["guestPrivateBytes"] / MIB

        wait_for("its memory's return", lambda: private_mib() < 60, 600)
        assert not any(name.startswith("sleeps_total") for name in daemon.metrics())
        assert run(sandbox, "tr -d x < file | wc -c; stat -c %s file") == f"0\n{120 * MIB}"


@pytest.mark.any_runtime
def test_no_more_is_admitted_than_memory_and_disk_can_hold(new_daemon):
    daemon = new_daemon(SMALL_RESERVE, start=False)
    daemon.config.pop("limits.memory_overcommit", None)
    use_small_disk(daemon, 1024)
    with memory_limit(daemon, 1024):
        daemon.start().use()
        replies = [daemon.api.post("/sandboxes", json={"templateID": "base"}) for _ in range(3)]
        assert [reply.status_code for reply in replies] == [201, 201, 503]
        assert "the data folder's free space" in replies[2].text


@pytest.mark.slow_on_qemu
def test_a_team_that_would_fill_the_data_folder_waits_and_others_go_on(new_daemon):
    daemon = new_daemon(SMALL_RESERVE | {"limits.memory_overcommit": 40}, start=False)
    use_small_disk(daemon, 512)
    daemon.host.run(f"fallocate -l 130M {daemon.data_dir}/other-data")
    daemon.start().use()
    other = Sandbox.create(timeout=1800, api_key=new_key(daemon))
    writer = background(Sandbox.create(timeout=1800), WRITER.format(blocks=50))
    wait_for_gauge(daemon, "waiting_for_disk", 1)

    run(other, "head -c 1M /dev/urandom > file; md5sum file > sum; sync")
    other.pause(keep_memory=False)
    assert run(other.connect(), "md5sum -c sum") == "file: OK"
    assert other.kill()

    daemon.host.run(f"rm {daemon.data_dir}/other-data")
    assert writer.wait().exit_code == 0
    daemon.kill_all()


def test_when_something_else_fills_the_data_folder_writers_wait_and_lose_nothing(new_daemon):
    daemon = new_daemon(SMALL_RESERVE | {"limits.memory_overcommit": 40}, start=False)
    use_small_disk(daemon, 512)
    daemon.start().use()
    sandbox, doomed = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    wait_until(sandbox, "sync")
    filler = f"{daemon.data_dir}/filler"

    def fill():
        # The daemon gives up the part of its reserve that it holds, so this takes two rounds.
        daemon.host.attempt(f"fallocate -l 1G $(mktemp {filler}XXXX)")
        return "has filled the data folder" in daemon.logs()

    wait_for("a full disk", fill)
    if daemon.runtime != "qemu":
        wait_for_gauge(daemon, "waiting_for_disk", 2)
    with ThreadPoolExecutor(1) as thread:
        try:
            writer = thread.submit(run, sandbox, WRITER.format(blocks=16), request_timeout=0)
            wait_for("the writer to wait", lambda: daemon.metrics()["waiting_for_disk"] >= 1, 900)
            fill()
            reply = daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause")
            assert reply.status_code in (503, 507), reply.text
            assert doomed.kill()
            assert not writer.done()
        finally:
            daemon.host.run(f"rm {filler}*")
        writer.result()
    sandbox.pause()
    run(sandbox.connect(), "cmp 16.bin /dev/shm/block && touch writable")
    daemon.kill_all()
