"""Sandboxes that give up their memory while they wait, with nobody noticing."""

import time

import pytest
from conftest import connected_daemon, from_host
from e2b import CommandExitException, PtySize, Sandbox
from support.guest import background, python, run, visit, wait_until
from support.internet import ALPHA
from support.shortage import MIB, fetch, held_mib, wait_until_asleep

from devtools.host import wait_for

EAGER = {"sleep.idle_seconds": 0.25}
WAKES = 'wake_seconds_count{cause="idle"}'
#: It holds 40 MiB of random bytes, some of them shared with a child, until it is told to go on.
HOLDER = """
import hashlib, os, sys
shared = os.urandom(8 << 20)
is_parent = os.fork()
own = os.urandom(16 << 20)
digest = hashlib.md5(shared + own).digest()
open('ready' if is_parent else 'child', 'w').close()
open('go' if is_parent else 'go-child').read()
assert hashlib.md5(shared + own).digest() == digest
sys.exit(os.wait()[1] != 0 if is_parent else 0)
"""


@pytest.fixture(scope="module")
def shared_daemon(seed):
    with connected_daemon(seed, EAGER | {"egress.dns_servers": [ALPHA]}) as daemon:
        yield daemon


def hold_memory(sandbox):
    sandbox.files.write("holder.py", HOLDER)
    holder = background(sandbox, "mkfifo go go-child; python holder.py")
    wait_until(sandbox, "test -e ready -a -e child")
    return holder


def check_memory(sandbox):
    run(sandbox, "echo > go-child; echo > go")


def test_a_sleeping_sandbox_costs_little_and_a_command_finds_it_as_it_was(daemon, sandbox):
    # It wakes once more when an idle connection is closed, so each look may need repeating.
    wait_for("its memory to go", lambda: held_mib(daemon, sandbox) < 2)
    holder = hold_memory(sandbox)
    wait_for("its data to be swapped", lambda: daemon.metrics()["swapped_bytes"] > 32 * MIB, 600)
    # A container keeps what a fork has left shared.
    wait_for("it to go again", lambda: held_mib(daemon, sandbox) < (2 if daemon.has_vms else 16))

    def shown():
        (listed,) = daemon.api.get("/sandboxd/v1/overview").json()["sandboxes"]
        return listed["state"], listed["activity"]

    wait_for("the overview", lambda: shown() == ("running", "asleep"))
    check_memory(sandbox)
    assert holder.wait().exit_code == 0
    assert daemon.metrics()[WAKES] >= 1


def test_it_sleeps_through_a_slow_reply_and_gets_it(daemon, sandbox):
    call = background(sandbox, fetch("/held"))
    wait_until(sandbox, "ss -Htn | grep :80")
    wait_until_asleep(daemon)
    from_host(daemon, f"http://{ALPHA}/release")
    assert call.wait().stdout == "b'released'\n"


@pytest.mark.parametrize(
    "wait",
    [
        "sleep {}",
        "timeout {} sleep 3000 || true",
        "python -c 'import select; select.poll().poll({}000)'",
        "python -c 'import signal; signal.signal(14, print); signal.alarm({}); signal.pause()'",
        "python -c 'import os; t = os.timerfd_create(1); os.timerfd_settime(t, initial={})\n"
        "os.read(t, 8)'",
    ],
    ids=["nanosleep", "posix_timer", "poll", "alarm", "timerfd"],
)
@pytest.mark.slow_on_qemu
def test_its_own_timer_wakes_it(daemon, sandbox, wait):
    """With no stream and no packet, nothing else would for five minutes."""
    seconds = 40 if daemon.host.is_lab else 4
    wait = wait.format(seconds)
    # On a busy host it may stay awake through one wait, so there are many.
    background(sandbox, f"mkfifo go; cat go; while :; do {wait}; touch done; done").disconnect()
    run(sandbox, "until [ -p go ]; do sleep 0.1; done; echo > go")

    def wakes_if_asleep():
        now = daemon.metrics()
        return now["asleep"] == 1 and [now.get(WAKES, 0)]

    (wakes,) = wait_for("it to sleep", wakes_if_asleep, 600)
    wait_for("it to wake", lambda: daemon.metrics().get(WAKES, 0) > wakes, 200)
    wait_until(sandbox, "test -e done")


@pytest.mark.slow_on_qemu
def test_a_commands_timeout_passes_while_it_sleeps(daemon, sandbox):
    seconds = 40 if daemon.host.is_lab else 8
    background(sandbox, "mkfifo open; cat open; date +%s > ended").disconnect()
    wait_until(sandbox, "[ -p open ]")
    sandbox.commands.run("sleep 3000 > open", background=True, timeout=seconds).disconnect()
    late = time.time() + 2 * seconds
    wait_until_asleep(daemon)
    # Any request would wake it, and it is awake too briefly for a look at the metrics.
    time.sleep(max(0, late + 1 - time.time()))
    assert int(run(sandbox, "cat ended")) < late
    assert sandbox.commands.list() == []


@pytest.mark.slow_on_qemu
def test_a_terminal_and_a_server_work_afterwards(daemon, sandbox):
    terminal = sandbox.pty.create(PtySize(24, 80), timeout=0)
    sandbox.pty.send_stdin(terminal.pid, b"x=41\n")
    server = "import http.server as h; s = h.HTTPServer(('', 8000), h.SimpleHTTPRequestHandler)"
    background(sandbox, f'echo hello > page; python -c "{server}\nwhile 1: s.handle_request()"')
    wait_until(sandbox, "ss -Hlnt | grep :8000")
    wait_until_asleep(daemon)
    assert visit(daemon, sandbox, 8000, "/page").text == "hello\n"
    wait_until_asleep(daemon)
    sandbox.pty.send_stdin(terminal.pid, b"exit $((x + 1))\n")
    with pytest.raises(CommandExitException) as ended:
        terminal.wait()
    assert ended.value.exit_code == 42


@pytest.mark.slow_on_qemu
def test_a_busy_guest_and_one_with_a_near_timer_stay_awake(daemon, sandbox):
    other = Sandbox.create(timeout=1800)
    background(sandbox, "while :; do :; done")
    background(other, "touch ticks; mkfifo idle; while :; do read -t 0.2 <> idle; done")
    wait_until(other, "test -e ticks")
    before = daemon.metrics().get('sleeps_total{cause="idle"}')
    time.sleep(3)
    assert daemon.metrics().get('sleeps_total{cause="idle"}') == before


@pytest.mark.slow_on_qemu
def test_one_that_sleeps_can_be_forked_paused_and_killed(daemon, sandbox):
    run(sandbox, "head -c 8M /dev/urandom > /dev/shm/data; md5sum /dev/shm/data > sum")
    wait_until_asleep(daemon)
    (child,) = sandbox.fork(count=1, timeout=1800)
    wait_until_asleep(daemon, 2)
    sandbox.pause()
    for box in (sandbox.connect(), child):
        run(box, "md5sum -c sum")
    wait_until_asleep(daemon, 2)
    assert child.kill()


@pytest.mark.parametrize("crash_at", [None, "swapping", "swapped-in"])
@pytest.mark.slow_on_qemu
def test_it_outlives_a_daemon_that_dies_while_it_sleeps_or_wakes(new_daemon, crash_at):
    daemon = new_daemon()
    sandbox = Sandbox.create(timeout=1800)
    holder = hold_memory(sandbox)
    holder.disconnect()
    daemon.stop("KILL")
    daemon.config |= EAGER
    if crash_at == "swapping":
        daemon.wrapper = f"env SANDBOXD_CRASH_AT={crash_at}"
        daemon.launch()
    else:
        wait_until_asleep(daemon.start())
        daemon.stop("KILL")
    if crash_at == "swapped-in":
        daemon.wrapper = f"env SANDBOXD_CRASH_AT={crash_at}"
        daemon.launch()
    wait_for("the crash", lambda: not daemon.is_running(), 600)
    daemon.wrapper = ""
    daemon.start()
    holder = sandbox.commands.connect(holder.pid, timeout=0)
    check_memory(sandbox)
    assert holder.wait().exit_code == 0


@pytest.mark.container_only("a VM's debugger is no concern of the host's")
def test_a_container_that_is_being_debugged_keeps_its_memory_and_runs_on(daemon, sandbox):
    tracer = "import ctypes, os, time\nif not os.fork(): ctypes.CDLL(None).ptrace(0, 0, 0, 0)"
    background(sandbox, f"python -c '{tracer}\ntime.sleep(3000)'")
    wait_for("the attempt", lambda: "may have a debugger" in daemon.logs())
    assert run(sandbox, "echo alive") == "alive"


@pytest.mark.vm_only("the host sees which of a container's pages are free")
def test_a_pause_does_not_save_what_the_guest_has_freed(new_daemon):
    daemon, sandbox = new_daemon(), Sandbox.create(timeout=1800)
    python(sandbox, "data = b'x' * (156 << 20)")
    sandbox.pause()
    sandbox.connect()
    assert daemon.memory(sandbox.sandbox_id)["guestPrivateBytes"] < 80 * MIB


@pytest.mark.slow_on_qemu
def test_kills_at_any_moment_of_falling_asleep_leave_nothing(daemon):
    for delay in range(6):
        sandbox = Sandbox.create(timeout=1800)
        hold_memory(sandbox)
        swappers = f"{daemon.cgroup_folders('swappers')}/cgroup.procs"
        daemon.host.attempt(f"timeout 5 bash -c 'until grep -qs . {swappers}; do :; done'")
        time.sleep(delay * 0.03)
        assert sandbox.kill()
