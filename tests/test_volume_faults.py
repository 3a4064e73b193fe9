"""Mounts, open files and locks through pauses, forks, rollbacks, sleep and crashes."""

import pytest
from support.guest import out
from support.quotas import pause_disk
from support.shortage import wait_until_asleep
from support.volumes import Python, complaint, mounting, needs_vm

from devtools.host import wait_for
from sandboxd import Sandbox, Volume

pytestmark = needs_vm

#: It appends numbered lines and replaces a file, and notes on its own disk what it has synced.
WRITER = """
import itertools, os, sys
name = sys.argv[1]
log, synced = os.open("/v/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), open("synced", "w")
for number in itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count()):
    os.write(log, f"{name} {number}\\n".encode())
    os.fsync(log)
    with open(f"/v/{name}.new", "x") as new:
        print(number, file=new)
    os.rename(f"/v/{name}.new", f"/v/{name}")
    print(number, file=synced, flush=True)
open("stopped", "w")
"""
BROKEN = "OSError: Input/output error"
BUSY = "BlockingIOError: Resource temporarily unavailable"


@pytest.fixture
def volume(daemon):
    return Volume.create("v")


def test_two_writers_lose_and_repeat_nothing_through_pauses_and_a_killed_daemon(new_daemon):
    daemon = new_daemon()
    volume, boxes = Volume.create("v"), {"a": mounting("v"), "b": mounting("v")}
    log = daemon.data_dir / "volumes" / volume.id / "files/log"

    def wait_for_progress(names):
        def counts():
            return [daemon.host.attempt(f"cat {log}").stdout.count(name) for name in names]

        before = counts()
        wait_for(
            "more lines", lambda: all(a > b + 5 for a, b in zip(counts(), before, strict=True)), 600
        )

    for name, box in boxes.items():
        box.files.write("writer.py", WRITER)
        out(box, f"nohup python3 writer.py {name} >errors 2>&1 &")
    wait_for_progress("ab")
    boxes["a"].pause()
    daemon.stop("KILL")
    wait_for_progress("b")
    daemon.start()
    for _ in range(3):
        boxes["a"].resume()
        wait_for_progress("ab")
        boxes["a"].pause()
    boxes["a"].resume()
    daemon.stop("KILL")
    wait_for_progress("ab")
    daemon.start()

    stop = """touch stop; until test -e stopped -o -s errors; do sleep 0.1; done
        cat errors; tail -1 synced"""
    lasts = {name: int(out(box, stop)) for name, box in boxes.items()}
    lines = [line.split() for line in volume.files.read("log").splitlines()]
    for name, last in lasts.items():
        assert [int(number) for who, number in lines if who == name] == list(range(last + 1))
        assert int(volume.files.read(name)) == last


def test_open_files_survive_a_pause_a_fork_a_rollback_and_their_servers_death(daemon, volume):
    box = mounting("v")
    python = Python(box)
    python.do("os.mkdir('/v/d'); os.chdir('/v/d'); f = open('log', 'a', 1); f.write('1')")
    python.do("f.flush(); g = open('../moved', 'w+', 1); h = open('../deleted', 'w', 1)")
    python.do("os.unlink('../deleted')")
    snapshot = box.snapshot()
    box.pause()
    with mounting("v") as other:
        out(other, "cd /v; mkdir far; mv moved far/away; printf 2 >> d/log")
    assert box.files.read("/v/d/log") == "12"
    box.resume()
    python.do("print(3, file=f); print('found', file=g)")
    assert python("os.listdir(), os.getcwd()") == "(['log'], '/v/d')"
    assert python("print(file=h)") == "OSError: Stale file handle"

    (child,) = box.fork()
    Python(child, is_running=True).do("print('child', file=f)")
    box.roll_back(snapshot)
    python.do("print('rolled back', file=f)")
    daemon.host.run(f"kill -9 {daemon.owner(box.id).volume_server_pids().pop()}")
    assert out(box, "cat /v/far/away") == "found"
    python.do("print('new server', file=f)")
    assert volume.files.read("d/log") == "123\nchild\nrolled back\nnew server\n"

    # A sandbox from a snapshot has the mounts that its own create asks for.
    bare = Sandbox.create(snapshot, timeout=1800, volumes={"/elsewhere": "v"})
    assert out(bare, "ls /v; ls /elsewhere | xargs") == "d far"
    assert Python(bare, is_running=True)("print(file=f)") == BROKEN
    pause_disk(daemon, box)
    box.resume()
    assert out(box, "cat /v/far/away") == "found"


def test_a_lock_is_never_held_twice(volume):
    box, rival = mounting("v"), Python(mounting("v"))
    python, take = Python(box), "fcntl.lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    reopen = "f = open('/v/locked', 'ab', 0)"
    rival.do(reopen)
    python.do(f"{reopen}; journal = open('/v/journal', 'ab', 0); {take}")
    box.pause()
    box.resume()
    assert (python("f.write(b'a')"), rival(take)) == ("1", BUSY)

    (child,) = box.fork()
    in_child = Python(child, is_running=True)
    assert [in_child("f.write(b'x')"), in_child("journal.write(b'x')")] == [BROKEN] * 2
    assert any("lock in /v is lost" in it.message for it in child.logs())
    snapshot = box.snapshot()
    assert python("f.write(b'b')") == "1"
    box.roll_back(snapshot)
    assert python("f.write(b'x')") == BROKEN

    python.do(f"{reopen}; {take}")
    box.pause()
    rival.do("fcntl.lockf(f, fcntl.LOCK_EX); f.write(b'c'); f.close()")
    box.resume()
    assert (python("f.write(b'x')"), volume.files.read("locked")) == (BROKEN, "abc")


@pytest.mark.slow_on_qemu
def test_a_sandbox_with_a_volume_sleeps_and_is_paused_when_idle(new_daemon):
    daemon = new_daemon({"sleep.idle_seconds": 0.25})
    volume, box = Volume.create("v"), mounting("v")
    python = Python(box)
    python.do("f = open('/v/file', 'w+'); fcntl.flock(f, fcntl.LOCK_EX)")
    wait_until_asleep(daemon)
    with mounting("v") as other:
        assert complaint(other, "echo new > /v/file; flock -n /v/file true") == ""
    wait_until_asleep(daemon)
    assert python("f.read()") == "new"
    box.kill()

    daemon.stop()
    daemon.config["pause.idle_seconds"] = 2
    daemon.start()
    box = mounting(volume.name)
    wait_for("it to be paused", lambda: daemon.metrics()["sandboxes"] == 0, 600)
    assert out(box, "cat /v/file") == "new"
