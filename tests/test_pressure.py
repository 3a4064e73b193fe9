"""A guest, or a client, that takes all it can."""

import base64
import time

import pytest
from e2b import CommandExitException, SandboxException
from support.guest import STREAM, background, envd, messages, run, start_request, wait_until

from devtools.host import wait_for

MIB = 1 << 20


def test_a_slow_reader_holds_back_only_its_own_command(daemon, sandbox):
    def written():
        return int(run(sandbox, "awk '/^wchar/ {print $2}' /proc/$(pgrep -x seq)/io"))

    def stalled():
        before = written()
        time.sleep(2)
        return before if written() == before else None

    request = start_request("exec seq -f %0999.0f 1 1e9")
    with envd(daemon, sandbox).stream(
        "POST", "/process.Process/Start", content=request, headers=STREAM
    ) as reply:
        wait_until(sandbox, "pgrep -x seq")
        held = wait_for("the writer to stall", stalled, 600)
        # All of it is in socket buffers, which the kernels bound.
        assert held < 48 * MIB
        assert run(sandbox, "echo others run") == "others run"

        output = bytearray()
        for message in messages(reply.iter_bytes()):
            output += base64.b64decode(message["event"].get("data", {}).get("stdout", ""))
            if len(output) > held + MIB:
                break
    lines = output.split(b"\n")[:-1]
    assert [int(line) for line in lines] == list(range(1, len(lines) + 1))


def test_a_killed_command_ends_even_if_its_reader_has_stalled(daemon, sandbox):
    request = start_request("exec yes")
    with envd(daemon, sandbox).stream(
        "POST", "/process.Process/Start", content=request, headers=STREAM
    ):
        before = "a=$(cat /proc/$(pgrep -x yes)/io); sleep 2"
        wait_until(sandbox, f'{before}; [ "$a" = "$(cat /proc/$(pgrep -x yes)/io)" ]')
        (process,) = sandbox.commands.list()
        assert sandbox.commands.kill(process.pid)
        wait_for("its end", lambda: sandbox.commands.list() == [])


def test_the_agent_answers_when_the_cpu_is_taken(daemon, sandbox):
    hog = background(sandbox, "for i in {1..40}; do (while :; do :; done) & done; touch all; wait")
    wait_for("the loops", lambda: sandbox.files.exists("all"), 600)
    assert run(sandbox, "echo alive") == "alive"
    # A guest takes its CPU for busy also while the host runs others on it.
    busy = 90 if daemon.has_vms else 10
    wait_for("a busy sample", lambda: sandbox.get_metrics()[-1].cpu_used_pct > busy)
    assert hog.kill()


def test_the_agent_answers_when_memory_runs_out(daemon, sandbox):
    bystander, mib = background(sandbox, "sleep 3000"), 420 if daemon.has_vms else 1100
    with pytest.raises(CommandExitException) as failure:
        run(sandbox, f"exec dd if=/dev/zero of=/dev/null bs={mib}M count=1")
    assert "ran out of memory" in failure.value.error
    assert [process.pid for process in sandbox.commands.list()] == [bystander.pid]
    assert run(sandbox, "echo alive") == "alive"


def test_the_agent_survives_root_killing_everything(sandbox):
    with pytest.raises(CommandExitException):
        run(sandbox, "kill -9 1; kill -9 -1; kill -9 $$", user="root")
    assert run(sandbox, "echo alive") == "alive"


@pytest.mark.vm_only("a container has no console")
def test_a_flooded_console_costs_the_host_nothing(daemon, sandbox):
    # When the log is full, QEMU drops the rest and Cloud Hypervisor leaves the writer waiting.
    flood = background(sandbox, "yes > /dev/ttyS0", user="root")
    pid = daemon.vmm_pid(sandbox.sandbox_id)
    wait_for("a full log", lambda: "\0" not in daemon.host.read(f"/proc/{pid}/fd/1"), 600)
    assert daemon.host.run(f"stat -Lc %s /proc/{pid}/fd/[12]").split() == ["65536"] * 2
    assert flood.kill()
    assert run(sandbox, "echo alive") == "alive"


@pytest.mark.vm_only("a container can't change its network")
@pytest.mark.slow_on_qemu
def test_a_stream_breaks_when_its_guest_goes_silent(sandbox):
    silence = "sleep 1; ip link set eth0 down; sleep 3000"
    command = sandbox.commands.run(silence, user="root", background=True, timeout=0)
    with pytest.raises(SandboxException):
        command.wait()
    assert sandbox.kill()
