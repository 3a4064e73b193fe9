"""A checkpoint after each step, and what is built on that: rollbacks, diffs and searches."""

import asyncio
import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox as Stock
from support import shell
from support.guest import out, run
from support.promises import assert_no_snapshot_left

from devtools.host import wait_for
from sandboxd import (
    AsyncSandbox,
    ConflictError,
    DisconnectedError,
    InvalidRequestError,
    NotRunningError,
    Sandbox,
    Template,
)

any_runtime = pytest.mark.any_runtime


@pytest.fixture
def box(daemon):
    return Sandbox.create(history=True, timeout=1800)


def numbers(steps, **having):
    return [it.number for it in steps if having.items() <= vars(it).items()]


def test_each_step_is_saved_with_its_memory_before_the_next_begins(box):
    for number in range(1, 5):
        box.run(f"echo {number} | tee file > /dev/shm/memory; exit {number % 2}")
    box.files.write("file", "written\n")
    assert box.files.read("file") == "written\n"
    steps = box.history()
    assert [it.kind for it in steps] == ["start", *["command"] * 4, "write"]
    assert [it.exit_code for it in steps] == [None, 1, 0, 1, 0, None]
    assert steps[2].description == "echo 2 | tee file > /dev/shm/memory; exit 0"

    (fork,) = box.fork(step=steps[3], history=False)
    assert (out(fork, "cat file /dev/shm/memory"), fork.history()) == ("3\n3", [])
    box.roll_back(2)
    assert out(box, "cat file /dev/shm/memory") == "2\n2"
    assert numbers(box.history(), undone=True) == [3, 4, 5]
    box.pause()
    box.roll_back(5)
    assert out(box, "cat file /dev/shm/memory") == "written\n4"
    assert numbers(box.history(), undone=True) == [6, 7]


@any_runtime
def test_the_stock_clients_calls_are_steps_too(daemon):
    stock = Stock.create(timeout=1800)
    box = Sandbox.get(stock.sandbox_id)
    with pytest.raises(ConflictError, match="keeps no history"):
        box.roll_back(0)
    box.start_history()
    stock.files.make_dir("/tmp/a")
    stock.files.write_files([{"path": f"/tmp/a/{it}", "data": it} for it in "bc"])
    stock.files.rename("/tmp/a/b", "/tmp/a/d")
    stock.files.remove("/tmp/a/c")
    stock.files.list("/tmp/a")
    run(stock, "echo secret-word")
    assert [(it.kind, it.description) for it in box.history()[1:]] == [
        ("mkdir", "/tmp/a"),
        ("write", "/tmp/a/b, /tmp/a/c"),
        ("move", "/tmp/a/b to /tmp/a/d"),
        ("remove", "/tmp/a/c"),
        ("command", "echo secret-word"),
    ]
    assert {text[:4] for (text,) in daemon.query("SELECT details FROM sandbox_steps")} == {"enc:"}
    with pytest.raises(InvalidRequestError, match="no step 9"):
        box.fork(step=9)
    url = f"/sandboxd/v1/sandboxes/{box.id}/rollback"
    assert daemon.api.post(url, json={"step": 1, "snapshotID": "a"}).status_code == 400

    box.delete_history()
    out(box, "true")
    assert box.history() == []
    assert_no_snapshot_left(daemon)


@any_runtime
def test_a_cell_is_a_step(daemon):
    box = Sandbox.create("code-interpreter-v1", history=True, timeout=1800)
    for code in ("x = 1", "x += 1", "x += 1"):
        box.run_code(code)
    assert [it.description for it in box.history()] == ["", "x = 1", "x += 1", "x += 1"]
    box.roll_back(2)
    assert box.run_code("x").text == "2"


@any_runtime
def test_old_checkpoints_are_thinned_and_the_rest_outlive_a_crash(new_daemon):
    daemon = new_daemon({"limits.history_checkpoints": 5, "limits.history_mib": 24})
    box = Sandbox.create(history=True, timeout=1800)
    for number in range(1, 9):
        out(box, f"echo {number} > file")
    kept = numbers(box.history(), has_checkpoint=True)
    assert (len(kept), kept[0], kept[-2:]) == (5, 0, [7, 8])
    with pytest.raises(ConflictError, match="thinned out"):
        box.roll_back(min(set(range(9)) - set(kept)))

    daemon.stop("KILL")
    daemon.wrapper = "prlimit --core=0 env SANDBOXD_CRASH_AT=checkpoint"
    daemon.start()
    box.start("true")
    wait_for("the crash", lambda: not daemon.process.is_running())
    daemon.wrapper = ""
    daemon.start()
    box.roll_back(kept[1])
    assert out(box, "cat file") == str(kept[1])

    for _ in range(4):
        out(box, "head -c 10M /dev/urandom > /dev/shm/data")
    history = daemon.api.get(f"/sandboxd/v1/sandboxes/{box.id}/history").json()
    assert 10 << 20 < history["sizeBytes"] <= 24 << 20
    box.kill()
    assert_no_snapshot_left(daemon)
    assert daemon.query("SELECT * FROM sandbox_steps") == []


@any_runtime
def test_a_step_that_cant_be_saved_says_why(full_disk):
    box = Sandbox.create(history=True, timeout=1800)
    out(box, "head -c 4M /dev/urandom > /dev/shm/data")
    step = box.history()[-1]
    assert (step.has_checkpoint, "space" in step.error) == (False, True)
    full_disk.make_room()
    out(box, "true")
    assert box.history()[-1].has_checkpoint
    box.kill()


@any_runtime
def test_a_stream_of_steps_holds_up_no_request(box):
    def write_until_paused():
        with contextlib.suppress(NotRunningError, DisconnectedError):
            while True:
                box.files.write("file", "text")

    with ThreadPoolExecutor(3) as threads:
        writers = [threads.submit(write_until_paused) for _ in range(3)]
        wait_for("some steps", lambda: len(box.history()) > 6)
        box.pause()
    assert (box.info().state, [it.exception() for it in writers]) == ("paused", [None] * 3)


@pytest.mark.slow_on_qemu
def test_a_checkpoint_builds_on_the_last_after_a_fork_and_a_restart(new_daemon):
    daemon = new_daemon()
    box = Sandbox.create(history=True, timeout=1800)
    out(box, "head -c 80M /dev/urandom > /dev/shm/data; head -c 20M /dev/urandom > data")
    box.fork(history=False)[0].kill()
    count = f"find {daemon.data_dir}/snapshots -name manifest.jsonl | wc -l"
    wait_for("the fork's snapshot to go", lambda: int(daemon.host.run(count)) <= 2 + daemon.has_vms)
    out(box, "true")
    box.history()
    daemon.stop("KILL")
    daemon.start()
    out(box, "true")
    history = daemon.api.get(f"/sandboxd/v1/sandboxes/{box.id}/history").json()
    assert (len(history["steps"]), history["sizeBytes"] < 20 << 20) == (4, True), history


@pytest.mark.vm_only("a container has no overlay")
def test_a_quiet_guest_sheds_an_overlay_that_slows_its_checkpoints(daemon, box):
    first = daemon.slot_of(box.id)
    box.start("sleep 9999", detach=True)
    digest = out(box, "head -c 40M /dev/urandom | tee data | md5sum")
    wait_for("a new VMM", lambda: daemon.slot_of(box.id) != first)
    assert out(box, "md5sum < data; pgrep -cx sleep") == f"{digest}\n1"
    assert [it.has_checkpoint for it in box.history()] == [True] * 4


@any_runtime
def test_a_rollback_cuts_a_command_off_without_making_it_a_step(box):
    sleeper = box.start("sleep 999")
    box.roll_back(0)
    with pytest.raises(DisconnectedError):
        sleeper.wait()
    assert [it.kind for it in box.history()] == ["start", "rollback"]


@pytest.mark.slow_on_qemu
def test_a_diff_has_each_kind_of_change_and_no_other(box, tmp_path):
    setup = r"""mkdir -p work/gone && cd work && echo x > gone/file && ln -s old link
        printf 'one\ntwo\r\nth\rree' > text
        echo aaa > 'same "size'; echo . > touched; echo . > mode"""
    out(box, setup)
    out(
        box,
        r"""cd work; rm -r gone; ln -sfn new link; sed -i s/one/1/ text; touch touched
        touch -r 'same "size' /tmp/t; echo bbb > 'same "size'; touch -r /tmp/t 'same "size'
        rm /tmp/t; chmod 700 mode; printf '\0' > $'bin\xff'; echo . > /dev/shm/memory
        sudo mv /etc/skel /etc/moved; sudo rm /usr/bin/yes""",
    )
    box.pause()
    diff = box.diff(1)
    changes = {it.path.removeprefix("/home/user/work/"): it for it in diff.changes}
    assert (changes.pop("/etc/skel/.bashrc").change, changes.pop("/etc/moved/.bashrc").change) == (
        "removed",
        "added",
    )
    # sudo leaves files too.
    others = ("/etc/", "/run/", "/home/user/.")
    ours = {path: it for path, it in changes.items() if not path.startswith(others)}
    assert {path: (it.change, bool(it.patch)) for path, it in ours.items()} == {
        "/usr/bin/yes": ("removed", False),
        "bin\ufffd": ("added", False),
        "gone": ("removed", False),
        "gone/file": ("removed", True),
        "link": ("modified", False),
        "mode": ("modified", False),
        'same "size': ("modified", True),
        "text": ("modified", True),
    }
    assert (ours["link"].after.symlink_target, ours["mode"].after.mode) == ("new", 0o700)
    assert box.info().state == "paused"

    subprocess.run(["bash", "-c", setup], cwd=tmp_path, check=True)
    patch = "".join(it.patch or "" for it in ours.values()).encode()
    subprocess.run(["git", "apply", "-p3"], input=patch, cwd=tmp_path, check=True)
    assert (tmp_path / "work/text").read_bytes() == b"1\ntwo\r\nth\rree"
    assert (tmp_path / 'work/same "size').read_text() == "bbb\n"


@any_runtime
def test_a_diff_against_the_template_and_a_snapshot_needs_no_history(daemon):
    box = Sandbox.create(timeout=1800)
    box.files.write("a", "1\n")
    name = box.snapshot()
    box.files.write("b", "2\n")
    assert [it.path for it in box.diff().changes] == ["/home/user/a", "/home/user/b"]
    assert box.diff(name).patch == "--- /dev/null\n+++ b/home/user/b\n@@ -0,0 +1 @@\n+2\n"
    assert [it.patch for it in box.diff(None, name, path="/home/", patches=False).changes] == [None]
    for path, words in [("a", "absolute"), ("/home/nobody", "neither")]:
        with pytest.raises(InvalidRequestError, match=words):
            box.diff(path=path)
    if daemon.has_vms:
        out(box, "mkdir hidden; touch hidden/c; sudo umount /run/lock; sudo rmdir /run/lock")
        out(box, "sudo ln -s ~/hidden /run/lock; sudo touch /var/lib/docker/d")
        paths = {it.path for it in box.diff(name).changes}
        assert {"/home/user/hidden/c", "/var/lib/docker/d"} < paths
    out(box, f"for _ in $(seq 30); do mkdir {'d' * 200}; cd {'d' * 200}; done")
    assert box.diff(name).truncated
    out(box, "mkdir many; cd many; seq 10100 | xargs touch")
    many = box.diff(name)
    assert (len(many.changes), many.truncated) == (10_000, True)
    Template.remove(name)


@any_runtime
def test_bisect_finds_the_step_in_forks(box):
    for command in ["true", "echo ok > state", "mkdir a", "echo bad > state", "true", "true"]:
        out(box, command)
    assert box.bisect("grep ok ../state", cwd="a").last_good.number == 3
    with pytest.raises(ConflictError, match="/b' does not exist"):
        box.bisect("true", cwd="b")
    found = box.bisect("cat state; grep -q ok state")
    assert (found.last_good.number, found.first_bad.description) == (3, "echo bad > state")
    assert (found.result.stdout, box.bisect("true")) == ("bad\n", None)
    box.roll_back(1)
    with pytest.raises(ConflictError, match="fails after every step"):
        box.bisect(["test", "-e", "state"])
    assert [it.id for it in Sandbox.list()] == [box.id]


@any_runtime
def test_try_each_and_adopt(daemon):
    commands = ["echo a > won; false", "echo b > won; sleep 999 > /dev/null 2>&1 &", "sleep 999"]
    box = Sandbox.create(history=True, auto_pause=True, timeout=1800)
    with box.try_each(commands, timeout=3) as attempts:
        assert [it.result.exit_code for it in attempts] == [1, 0, 124]
        detail = daemon.api.get(f"/sandboxes/{attempts[0].sandbox.id}").json()
        assert (detail["lifecycle"]["onTimeout"], detail["history"]) == ("kill", False)
        assert not box.files.exists("won")
        box.adopt(attempts[1])
    assert out(box, "cat won; pgrep -cx sleep; echo $E2B_SANDBOX_ID") == f"b\n1\n{box.id}"

    async def again():
        twin = await AsyncSandbox.get(box.id)
        async with await twin.try_each([["sh", "-c", "echo c >> won"]]) as (attempt,):
            await twin.adopt(attempt.sandbox)
        return await twin.files.read("won")

    assert asyncio.run(again()) == "b\nc\n"
    assert ([it.id for it in Sandbox.list()], Sandbox.list_snapshots()) == ([box.id], [])


@any_runtime
def test_the_command_line(daemon):
    box = shell.out("sandboxd run -d --history base")
    for text in ("ok", "bad"):
        shell.out(f"sandboxd exec {box} sh -c 'echo {text} > state'")
    assert "run sh -c 'echo bad > state'" in shell.out(f"sandboxd history {box}").splitlines()[-1]
    assert shell.out(f"sandboxd diff {box} 0") == "A /home/user/state"
    assert shell.out(f"sandboxd diff -p {box} 1 2").endswith("-ok\n+bad")
    found = json.loads(shell.out(f"sandboxd bisect --json {box} grep ok state"))
    assert found["firstBad"]["number"] == 2

    fork = shell.out(f"sandboxd fork --step 1 {box}")
    shell.out(f"sandboxd adopt {box} {fork} && sandboxd rm {fork}")
    assert shell.out(f"sandboxd exec {box} cat state") == "ok"
    assert shell.out(f"sandboxd rollback {box} 2; sandboxd exec {box} cat state") == "bad"
    assert shell.sh(f"sandboxd try --adopt {box} false").returncode == 1
    assert ", adopted): echo new" in shell.out(
        f"sandboxd try --adopt {box} false 'echo new > state'"
    )
    assert shell.out(f"sandboxd exec {box} cat state; sandboxd ls -q") == f"new\n{box}"
    shell.out(f"sandboxd history --delete {box}")
    assert "--start" in shell.sh(f"sandboxd history {box}").stderr
