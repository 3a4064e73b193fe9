"""What our SDK can tell of a sandbox: its processes and their output, its logs, its labels and its
snapshots, and its files while it is paused."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import Sandbox as Stock
from support.guest import TIMEOUT
from support.promises import assert_no_snapshot_left
from support.quotas import MIB, with_data

import sandboxd
from devtools.host import wait_for
from sandboxd import AsyncSandbox, FileEvent, Sandbox

any_runtime = pytest.mark.any_runtime
UNTIL_GO = "until [ -e go ]; do sleep 0.1; done"


@pytest.fixture
def box(daemon):
    return Sandbox.create(timeout=1800, metadata={"kept": "1", "role": "parent"}, env={"A": "a"})


def let_finish(box):
    box.files.write("go", "")
    wait_for("its end", lambda: box.processes() == [], TIMEOUT)


def test_attach_gives_the_output_that_nobody_has_read(box):
    process = box.start(f"echo read; {UNTIL_GO}; echo unread; echo late >&2; exit 3")
    assert next(process.output()).data == b"read\n"
    box.pause()
    (child,) = box.fork()
    box.resume()
    for sandbox in (box, child):
        let_finish(sandbox)
        result = sandbox.attach(process.pid).wait()
        assert (result.stdout, result.stderr, result.exit_code) == ("unread\n", "late\n", 3)
        assert not result.truncated
    assert Sandbox.get(box.id).attach(process.pid).wait().stdout == "read\nunread\n"


@any_runtime
def test_output_that_was_too_much_to_keep_is_reported_as_truncated(box):
    process = box.start(f"{UNTIL_GO}; seq 500000", detach=True)
    let_finish(box)
    result = box.attach(process.pid).wait()
    assert (result.truncated, result.stdout[-7:]) == (True, "500000\n")
    assert 0.9 * MIB < len(result.stdout) <= MIB


@any_runtime
def test_processes_logs_and_metrics(box):
    began = datetime.now(UTC) - timedelta(minutes=1)
    sleeper, terminal = box.start(["sleep", "999"], cwd="/tmp"), box.terminal(["sh"])
    assert [(it.pid, it.command, it.cwd, it.is_terminal) for it in box.processes()] == [
        (sleeper.pid, ["sleep", "999"], "/tmp", False),
        (terminal.pid, ["sh"], None, True),
    ]
    box.run("exit 7")
    *_, started, ended = box.logs(since=began)
    assert (started.fields["command"][-6:], ended.level) == ("exit 7", "warn")
    assert box.logs(since=began + timedelta(hours=1)) == []
    sample = box.metrics()[-1]
    assert began < sample.time
    assert 0 < sample.memory_used_bytes < sample.memory_total_bytes <= 512 * MIB
    box.kill()
    assert "it was killed" in box.logs()[-1].message


@any_runtime
async def test_a_folder_is_watched(box):
    with box.files.watch(".", recursive=True) as watch:
        box.run("mkdir a")
        assert next(watch.events()) == FileEvent("create", "a")
        box.run("mv a b")
        assert [next(watch.events()) for _ in "ab"] == [
            FileEvent("rename", "a"),
            FileEvent("create", "b"),
        ]
    assert list(box.files.watch("b", timeout=5).events()) == []
    with pytest.raises(sandboxd.NotFoundError, match="missing"):
        box.files.watch("missing")

    same = await AsyncSandbox.get(box.id)
    async with await same.files.watch("b") as watch:
        await same.run(": > b/c")
        assert await anext(watch.events()) == FileEvent("create", "c")


@any_runtime
def test_forks_take_labels_and_variables_and_labels_can_change(box):
    (child,) = box.fork(metadata={"role": "child", "kept": None}, env={"B": "b"})
    assert (child.info().metadata, child.run("echo $A$B").stdout) == ({"role": "child"}, "ab\n")
    assert box.run("echo $A$B").stdout == "a\n"

    def with_role(role):
        return [it.id for it in Sandbox.list(metadata={"role": role})]

    child.pause()
    child.update_metadata({"role": "winner", "score": "9"})
    box.update_metadata({"role": None})
    assert [with_role(it) for it in ("parent", "child", "winner")] == [[], [], [child.id]]
    with pytest.raises(sandboxd.InvalidRequestError, match="at most 64 KiB"):
        box.update_metadata({"big": "x" * 70_000, "kept": None})
    with pytest.raises(sandboxd.InvalidRequestError, match="no name for a variable"):
        box.fork(env={"a=b": "c"})
    assert box.info().metadata == {"kept": "1"}
    child.resume()
    assert child.fork()[0].info().metadata == {"role": "winner", "score": "9"}


@any_runtime
def test_snapshots_are_described_and_expire(daemon):
    box = with_data(disk_mib=4, memory_mib=4, metadata={"task": "7"})
    name = box.snapshot("described", metadata={"step": "1"}, expires_in=3600)
    (found,) = Sandbox.list_snapshots(metadata={"step": "1"})
    assert (found.name, found.sandbox_id, found.template) == (name, box.id, "base")
    assert found.metadata == {"task": "7", "step": "1"}
    assert found.expires_at - found.created_at == timedelta(hours=1)
    assert 8 * MIB <= found.size_bytes < 100 * MIB
    assert Sandbox.list_snapshots(metadata={"step": "2"}) == []

    box.snapshot("described")
    assert Sandbox.list_snapshots(sandbox_id=box.id)[0].expires_at is None
    box.snapshot("described", expires_in=1)
    wait_for("it to expire", lambda: Sandbox.list_snapshots() == [])
    with pytest.raises(sandboxd.NotFoundError):
        Sandbox.create(name)
    assert_no_snapshot_left(daemon)


def test_a_paused_sandboxs_files_are_read_and_it_stays_as_it_was(daemon, box, tmp_path):
    box.run("mkdir out; echo result > out/a; (while sleep 0.1; do echo >> ticks; done) &")
    stock, link = Stock.connect(box.id, timeout=1800), box.files.url("out/a")
    box.pause()
    files = Sandbox.get(box.id).files
    assert files.read("out/a") == stock.files.read("out/a") == "result\n"
    assert httpx.get(link, timeout=TIMEOUT).text == "result\n"
    assert ([it.name for it in files.list("out")], files.exists("missing")) == (["a"], False)
    files.download("out", tmp_path)
    assert (tmp_path / "a").read_text() == "result\n"
    for change in (
        lambda: files.write("b", ""),
        lambda: files.remove("out"),
        lambda: box.run("true"),
    ):
        with pytest.raises(sandboxd.NotRunningError, match="is paused"):
            change()
    assert box.info().state == "paused"

    box.resume()
    assert box.run("pgrep -f '[t]icks' && echo later > out/a").ok
    box.pause()
    assert files.read("out/a") == "later\n"
    wait_for("the copy's VM to end", lambda: daemon.owner(box.id).settle()["sandboxes"] == 0)
