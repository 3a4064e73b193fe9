import asyncio
import base64

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)
from support.guest import (
    STREAM,
    background,
    envd,
    frame,
    messages,
    run,
    start_request,
    succeeds,
    wait_until,
)


def test_output_and_exit_code(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo out; echo err > /dev/stderr; exit 3")
    assert (failure.value.stdout, failure.value.stderr) == ("out\n", "err\n")
    assert failure.value.exit_code == 3


def test_user_folder_and_environment(daemon):
    sandbox = Sandbox.create(envs={"A": "sandbox", "B": "sandbox", "PATH": "/opt:/usr/bin:/bin"})
    assert run(sandbox, "id -un; pwd; id -Gn") == "user\n/home/user\nuser sudo"
    assert run(sandbox, "id -un; pwd", user="root", cwd="/tmp") == "root\n/tmp"
    shown = run(sandbox, 'echo "$A|$B|$PATH|$E2B_SANDBOX_ID"', envs={"B": "a 'b' $(c)"})
    assert shown == f"sandbox|a 'b' $(c)|/opt:/usr/bin:/bin|{sandbox.sandbox_id}"


def test_a_bad_start_names_its_cause_and_leaves_nothing(daemon, sandbox):
    with pytest.raises(InvalidArgumentException, match="'/nowhere' does not exist"):
        sandbox.commands.run("true", cwd="/nowhere")
    with pytest.raises(AuthenticationException, match="invalid username: 'ghost'"):
        sandbox.commands.run("true", user="ghost")
    request = frame({"process": {"cmd": "/no/such/program"}})
    reply = envd(daemon, sandbox).post("/process.Process/Start", content=request, headers=STREAM)
    (end,) = messages([reply.content])
    assert end["error"]["code"] == "invalid_argument"
    assert "/no/such/program" in end["error"]["message"]
    assert sandbox.commands.list() == []
    assert run(sandbox, "ls -d /sys/fs/cgroup/commands/*/ | wc -l") == "1"


def test_long_output_arrives_whole_and_in_order(sandbox):
    done = sandbox.commands.run("seq 400000 & seq 300000 >&2; wait", timeout=600)
    assert done.stdout.split() == [str(n) for n in range(1, 400_001)]
    assert done.stderr.split() == [str(n) for n in range(1, 300_001)]


@pytest.mark.parametrize(
    "command",
    [
        "cd /tmp && nohup sleep 7001 >log 2>&1 &",
        "sleep 7001 &",
        "(while echo chatter >&2; do sleep 0.01; done; pkill sleep) & sleep 7001 &",
    ],
)
def test_a_command_ends_with_its_shell_and_its_children_live_on(sandbox, command):
    assert run(sandbox, f"seq 50000; {command}").split() == [str(n) for n in range(1, 50_001)]
    wait_until(sandbox, "pgrep -fx 'sleep 7001'")
    assert sandbox.commands.list() == []
    run(sandbox, "sleep 1")
    assert succeeds(sandbox, "pgrep -fx 'sleep 7001'")


def test_a_child_that_writes_much_after_the_end_is_not_blocked_and_can_be_killed(sandbox):
    child = "until [ -e go ]; do sleep 0.1; done; head -c 5M /dev/zero && touch done; sleep 7001"
    command = background(sandbox, f"({child}) &")
    assert command.wait().exit_code == 0
    sandbox.files.write("go", "")
    wait_until(sandbox, "test -e done && pgrep -fx 'sleep 7001'")
    assert command.kill()
    wait_until(sandbox, "! pgrep -x sleep")


def test_a_script_may_be_longer_than_one_argument(sandbox):
    text = "$HOME `é` \\ 'x'\n" * 15_000
    assert run(sandbox, f"cat > long <<'END'\n{text}END\necho $# $0") == "0 /bin/bash"
    assert sandbox.files.read("long") == text
    with pytest.raises(InvalidArgumentException, match="write the rest to a file"):
        run(sandbox, "true", envs={"A": text})


@pytest.mark.container_only("a VM inherits nothing from the daemon")
def test_a_command_inherits_no_ignored_or_blocked_signal(new_daemon):
    daemon = new_daemon(start=False)
    daemon.wrapper = "env --ignore-signal=QUIT,HUP,USR1 --block-signal=ALRM"
    daemon.start("--rebuild-templates").use()
    sandbox = Sandbox.create(timeout=1800)
    assert run(sandbox, "sh -c 'kill -QUIT $$'; echo $?") == "131"
    assert set(run(sandbox, "grep -E 'SigIgn|SigBlk' /proc/self/status | cut -f2")) == set("0\n")


def test_stdin(sandbox):
    counting = background(sandbox, "wc -c", stdin=True)
    for _ in range(3):
        counting.send_stdin(b"\0\xff" * 100_000)
    counting.close_stdin()
    assert counting.wait().stdout == "600000\n"

    deaf = background(sandbox, "sleep 600")
    with pytest.raises(SandboxException, match="no open stdin"):
        deaf.send_stdin("hello")


def test_streamed_input_keeps_its_order(daemon, sandbox):
    cat = background(sandbox, "head -n 50", stdin=True)
    lines = [f"{n}\n" for n in range(50)]
    events = [{"start": {"process": {"pid": cat.pid}}}, {"keepalive": {}}]
    events += [{"data": {"input": {"stdin": base64.b64encode(x.encode()).decode()}}} for x in lines]
    reply = envd(daemon, sandbox).post(
        "/process.Process/StreamInput", content=map(frame, events), headers=STREAM
    )
    assert list(messages([reply.content])) == [{}, {}]
    assert cat.wait().stdout == "".join(lines)


@pytest.mark.slow_on_qemu
def test_a_timeout_ends_the_children_too(sandbox):
    tree = "setsid sleep 7001 & (nohup sleep 7002 >/dev/null 2>&1 &); touch started; sleep 7003"
    # With the shell warm, the timeout is many times what the tree needs to start.
    run(sandbox, "setsid nohup sleep 0; touch warm")
    with pytest.raises(TimeoutException):
        sandbox.commands.run(tree, timeout=10)
    assert sandbox.files.exists("started")
    wait_until(sandbox, "! pgrep -x sleep")


@pytest.mark.slow_on_qemu
def test_a_server_left_in_the_background_outlives_its_commands_timeout(sandbox):
    run(sandbox, "nohup sleep 0")
    sandbox.commands.run("nohup sleep 7001 >/dev/null 2>&1 &", timeout=8)
    run(sandbox, "sleep 9")
    assert succeeds(sandbox, "pgrep -x sleep")


def test_kill_ends_the_children_too(sandbox):
    tree = background(sandbox, "setsid sleep 7001 & sleep 7002")
    wait_until(sandbox, "[ $(pgrep -cx sleep) = 2 ]")
    assert [process.pid for process in sandbox.commands.list()] == [tree.pid]
    assert tree.kill()
    with pytest.raises(CommandExitException) as failure:
        tree.wait()
    assert failure.value.exit_code == -1
    wait_until(sandbox, "! pgrep -x sleep")
    assert not tree.kill()


def test_sigterm_can_be_handled_and_a_tag_finds_the_process(daemon, sandbox):
    client = envd(daemon, sandbox)
    request = start_request("trap 'exit 7' TERM; echo ready; sleep 600 & wait", tag="mine")
    with client.stream("POST", "/process.Process/Start", content=request, headers=STREAM) as reply:
        events = messages(reply.iter_bytes())
        assert [list(next(events)["event"]) for _ in range(2)] == [["start"], ["data"]]
        signal = {"process": {"tag": "mine"}, "signal": "SIGNAL_SIGTERM"}
        assert client.post("/process.Process/SendSignal", json=signal).json() == {}
        assert next(events)["event"]["end"]["exitCode"] == 7


def test_a_command_survives_its_client_and_its_result_can_be_fetched(sandbox):
    command = background(sandbox, "until [ -e go ]; do sleep 0.1; done; echo done")
    command.disconnect()
    again = sandbox.commands.connect(command.pid, timeout=0)
    sandbox.files.write("go", "")
    assert again.wait().stdout == "done\n"
    assert sandbox.commands.connect(command.pid).wait().exit_code == 0
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999_999)


def test_a_quiet_stream_gets_keepalives(daemon, sandbox):
    headers = STREAM | {"Keepalive-Ping-Interval": "1"}
    request = start_request("sleep 600")
    with envd(daemon, sandbox).stream(
        "POST", "/process.Process/Start", content=request, headers=headers
    ) as reply:
        events = messages(reply.iter_bytes())
        assert [list(next(events)["event"]) for _ in range(3)] == [["start"], *[["keepalive"]] * 2]


def test_orphans_are_reaped(sandbox):
    run(sandbox, "for i in 1 2 3; do (true &) ; done")
    wait_until(sandbox, "! ps -eo stat | grep -q Z")


def test_a_terminal_resizes_and_passes_on_ctrl_c(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"sleep 7001\n")
    wait_until(sandbox, "pgrep -x sleep")
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    wait_until(sandbox, "! pgrep -x sleep")
    # The job that keeps the terminal open must not keep the stream open.
    sandbox.pty.send_stdin(terminal.pid, b"sleep 600 & disown; stty size; seq 20000; exit\n")
    screen = bytearray()
    assert terminal.wait(on_pty=screen.extend).exit_code == 0
    assert b"30 100\r\n" + b"".join(b"%d\r\n" % n for n in range(1, 20_001)) in screen


def test_many_commands_at_once_from_the_async_client(daemon):
    async def main():
        sandbox = await AsyncSandbox.create()
        commands = (sandbox.commands.run(f"echo {n}", timeout=600) for n in range(30))
        return [done.stdout for done in await asyncio.gather(*commands)]

    assert asyncio.run(main()) == [f"{n}\n" for n in range(30)]
