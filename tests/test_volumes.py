"""Volumes as a sandbox's programs find them."""

from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from support.guest import out, run
from support.quotas import MIB, assert_refused, create, new_team, set_quotas
from support.volumes import Python, complaint, mounting, needs_vm, wait_for_size

import sandboxd
from devtools.host import wait_for
from sandboxd import Mount, Sandbox, Volume

pytestmark = needs_vm


@pytest.fixture
def volume(daemon):
    return Volume.create("v")


@pytest.fixture
def pair(volume):
    return mounting("v"), mounting("v")


def assert_cannot_be_made_writable(box):
    """The server refuses too, whatever root does to the guest's own mount."""
    remount = "import ctypes; ctypes.CDLL(None).mount(None, b'/v', None, 32, None)"
    out(box, f'python3 -c "{remount}"; grep " /v fuse.sandboxd rw" /proc/mounts', user="root")
    assert "Read-only" in complaint(box, "touch /v/another", user="root")


def test_a_volume_outlives_the_sandbox_that_e2bs_sdk_mounts_it_in(daemon):
    volume = e2b.Volume.create("data")
    volume.write_file("/given", "by the API")
    first = e2b.Sandbox.create(timeout=1800, volume_mounts={"/mnt/data": volume})
    assert first.get_info().volume_mounts == [{"name": "data", "path": "/mnt/data"}]
    run(
        first,
        "cd /mnt/data; echo ', and a command' >> given; ln -s given link; ln -s /etc/hosts out",
    )
    first.files.write("/mnt/data/new/file", "by envd")
    with pytest.raises(e2b.VolumeException, match=first.sandbox_id):
        e2b.Volume.destroy(volume.volume_id)
    first.kill()

    assert volume.read_file("/link") == "by the API, and a command\n"
    assert volume.get_info("/out").target == "/etc/hosts"
    with pytest.raises(e2b.VolumeException, match="leads out"):
        volume.read_file("/out")
    second = mounting(Mount("data", read_only=True))
    assert second.files.read("/v/new/file") == "by envd"
    assert second.info().volumes == {"/v": Mount("data", read_only=True)}
    assert "Read-only" in complaint(second, "touch /v/given")
    assert_cannot_be_made_writable(second)
    reply = create(daemon, volumeMounts=[{"name": "data", "path": "/etc/passwd"}])
    assert_refused(reply, 400, "no volume can be mounted at /etc/passwd")


def test_it_has_what_a_posix_file_system_has(volume):
    box = mounting("v")
    script = """set -e; cd /v; mkdir -p a/b; echo one > a/b/f; ln a/b/f hard; ln -s a/b/f soft
        mv a c; chmod 2750 c; mkdir c/inherits; mkfifo pipe; truncate -s 5000 hard
        sudo chown 12:34 hard; sudo chown -h 56 soft; sudo touch -d @-1.5 hard; sudo mknod dev c 1 3
        printf '#!/bin/sh\\necho runs' > run; chmod +x run; ./run; cp /bin/echo .; ./echo maps
        sudo sh -c 'echo 3 > /proc/sys/vm/drop_caches'
        stat -c '%n %h %u:%g %A %s %.1Y' c/b/f; stat -c '%n %u %A %t,%T' soft c/inherits pipe dev
        mkdir many; cd many; seq 600 | xargs touch; ls | wc -l; cd ..; rm -r many; ls | xargs"""
    assert out(box, script).split("\n") == [
        *["runs", "maps", "c/b/f 2 12:34 -rw-r--r-- 5000 -1.5", "soft 56 lrwxrwxrwx 0,0"],
        *["c/inherits 1000 drwxr-sr-x 0,0", "pipe 1000 prw-r--r-- 0,0", "dev 0 crw-r--r-- 1,3"],
        *["600", "c dev echo hard pipe run soft"],
    ]
    assert "Permission denied" in complaint(box, "echo >> /v/hard")
    assert "Permission denied" in complaint(box, "cat /v/dev", user="root")
    python = Python(box)
    python.do("f = open('/v/mapped', 'w+b'); f.truncate(9000); m = mmap.mmap(f.fileno(), 0)")
    python.do("m[8000:8002] = b'ok'; m.flush()")
    assert volume.files.read_bytes("mapped")[8000:8003] == b"ok\0"
    python.do("os.unlink('/v/mapped'); f.write(b'more'); f.flush()")
    assert python("os.fstat(f.fileno()).st_nlink, os.pread(f.fileno(), 4, 0)") == "(0, b'more')"


def test_what_one_has_closed_the_next_to_open_it_sees(volume, pair):
    one, other = pair
    changes = ["echo 1 > f", "echo 2 > f", "echo 33 > new; mv new f", "echo 4 >> f", "rm f"]
    changes += ["mkdir d; echo 5 > d/f; ln -s d/f f", "mv d e; mkdir d; echo 6 > d/f"]
    look = "cd /v; cat f 2>/dev/null | xargs; ls | xargs"
    assert out(other, look) == ""
    for change in changes:
        assert out(one, f"cd /v; {change}; {look}") == out(other, look), change
    # Neither has a lease now. A third sandbox does, and must hear of changes that it doesn't open.
    third = mounting("v")
    assert out(third, "stat -c %s /v/d/f") == "2"
    volume.files.write("d/f", "longer")
    wait_for("the recall", lambda: out(third, "stat -c %s /v/d/f") == "6", 200)

    append = "cd /v; for i in $(seq 150); do printf '%0999d\\n' {} >> log; done"
    replace = "cd /v; for i in $(seq 100); do echo x > {0}; mv {0} d/f; cat d/f >/dev/null; done"
    for script in [append, replace]:
        with ThreadPoolExecutor() as threads:
            list(
                threads.map(
                    lambda box, n, it=script: out(box, "set -e;" + it.format(n)), pair, "12"
                )
            )
    lines = volume.files.read("log").split()
    assert sorted(lines) == [f"{n:0999d}" for n in [1, 2] for _ in range(150)]


def test_locks_hold_between_sandboxes(pair):
    one, other = map(Python, pair)
    for python in (one, other):
        python.do("f = open('/v/lock', 'a+')")
    busy = "BlockingIOError: Resource temporarily unavailable"
    one.do("fcntl.flock(f, fcntl.LOCK_EX); fcntl.lockf(f, fcntl.LOCK_EX, 10, 0)")
    assert other("fcntl.flock(f, fcntl.LOCK_SH | fcntl.LOCK_NB)") == busy
    assert other("fcntl.lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 9)") == busy
    other.do("fcntl.lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 10)")
    assert out(pair[1], "timeout 1 flock /v/lock true; echo $?") == "124"
    waiter = pair[1].start("flock /v/lock echo mine")
    one.do("f.close()")
    assert waiter.wait().stdout == "mine\n"
    # A sandbox that is killed closes nothing.
    assert one("fcntl.lockf(f := open('/v/lock', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)") == busy
    pair[1].kill()
    one.do("fcntl.lockf(f, fcntl.LOCK_EX)")


def test_whoever_gets_a_lock_sees_what_was_done_under_it_to_other_files(pair):
    steps = """for _ in range(60):
        with open("/v/lock", "a") as f:
            fcntl.lockf(f, fcntl.LOCK_EX)
            step = os.fstat(f.fileno()).st_size
            assert os.stat("/v/count").st_size == step, "a stale size"
            assert os.path.exists("/v/mark") == (step % 3 != 0), "a stale name"
            os.truncate("/v/count", step + 1), f.truncate(step + 1)
            os.unlink("/v/mark") if step % 3 == 2 else open("/v/mark", "a").close()
        time.sleep(0.01)"""
    out(pair[0], "touch /v/count")
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda box: Python(box).do(steps), pair))
    assert out(pair[0], "wc -c < /v/count") == "120"


def test_two_sandboxes_share_a_sqlite_database_and_none_corrupts_one_in_wal_mode(pair):
    pythons = one, other = tuple(map(Python, pair))
    for python in pythons:
        python.do("db = sqlite3.connect('/v/db', timeout=600, isolation_level=None)")
    one.do("db.execute('create table t as select 0 as n')")
    with ThreadPoolExecutor() as threads:
        add = "for _ in range(40): db.execute('update t set n = n + 1')"
        list(threads.map(lambda python: python.do(add), pythons))
    for python in pythons:
        assert (
            python("db.execute('select * from t, pragma_integrity_check').fetchall()")
            == "[(80, 'ok')]"
        )

    other.do("db.execute('pragma busy_timeout = 0')")
    one.do("db.execute('pragma journal_mode = wal'); db.execute('update t set n = 81')")
    assert other("db.execute('update t set n = 0')").startswith("OperationalError")
    other.do("db.close()")
    one.do("db.close()")
    assert other("sqlite3.connect('/v/db').execute('select n from t').fetchall()") == "[(81,)]"


@pytest.mark.slow_on_qemu
def test_git_pip_and_npm_work_on_it(volume):
    script = """set -e; cd /v; git init -q first; cd first
        echo '{"name": "first", "version": "1.0.0", "bin": "run.js"}' > package.json
        printf '#!/usr/bin/env node\\nconsole.log("npm")' > run.js
        git add .; git commit -qm one; git gc -q; cd ..; git clone -q first second
        git -C second fsck; git -C second status --porcelain
        mkdir app; cd app; npm install --silent --offline --install-links ../second; npx first
        python3 -m venv env; env/bin/pip --version | grep -c /v/app/env"""
    assert out(mounting("v"), script) == "npm\n1"


def test_a_guest_that_fills_its_teams_storage_gets_an_error_and_can_make_room(new_daemon):
    daemon = new_daemon()
    volume, box = Volume.create("v"), mounting("v")
    set_quotas(daemon, "--storage 60")
    wait_for("df to show it", lambda: int(out(box, "df -m --output=size /v").split()[1]) <= 60)
    assert "quota exceeded" in complaint(box, "truncate -s 1G /v/sparse")
    assert "quota exceeded" in complaint(box, "dd if=/dev/zero of=/v/full bs=1M count=100")
    wait_for_size(volume, lambda size: 30 * MIB < size <= 60 * MIB)
    # A file counts for as long as it is open.
    python = Python(box)
    python.do("f = open('/v/full'); os.unlink('/v/full')")
    assert "quota exceeded" in complaint(box, "head -c 30M /dev/zero > /v/more")
    python.do("f.close()")
    out(box, "head -c 30M /dev/zero > /v/more")


def test_a_frozen_volume_is_mapped_and_not_copied(daemon, volume):
    with mounting("v") as box:
        script = """cd /v; mkdir d; head -c 64M /dev/urandom > d/big; echo x > .wh.kept
            ln .wh.kept h; ln -s d/big link; chmod 700 d; cksum < link"""
        expected = out(box, script)
        with pytest.raises(sandboxd.ConflictError, match=box.id):
            volume.freeze()
        snapshot = box.snapshot()
    volume.freeze()
    assert volume.info().frozen
    assert_refused(
        create(daemon, volumeMounts=[{"name": "v", "path": "/v", "readOnly": False}]),
        400,
        "read-only",
    )
    box = mounting("v")
    cached = "awk '/^Cached/ { print int($2 / 1024) }' /proc/meminfo"
    before, found, after = out(box, f"{cached}; cksum < /v/link; {cached}").split("\n")
    assert (found, int(after) - int(before) < 4) == (expected, True)
    assert out(box, "cd /v; stat -c '%n %h %a %u' .wh.kept d").split("\n") == [
        *[".wh.kept 2 644 1000", "d 2 700 1000"]
    ]
    box.pause()
    box.resume()
    (child,) = box.fork()
    assert out(child, "findmnt -no FSTYPE /v; cksum < /v/link") == f"erofs\n{expected}"
    # A snapshot can't gain a device, so its sandboxes read through the server.
    late = Sandbox.create(snapshot, timeout=1800, volumes={"/v": "v"})
    assert out(late, "findmnt -no FSTYPE /v; cksum < /v/link") == f"fuse.sandboxd\n{expected}"
    daemon.kill_all()
    variants = "SELECT id FROM baked_templates WHERE id LIKE '%+%'"
    wait_for("the template with its image to go", lambda: not daemon.query(variants))


def test_the_operator_offers_host_folders_to_some_teams(new_daemon, host):
    folder = host.new_path("offered")
    host.run(f"mkdir {folder} && cd {folder} && echo host > file && chown -R 4321 .")
    offers = {
        "rw": {"path": str(folder), "teams": ["default"], "writable": True},
        "ro": {"path": str(folder), "teams": ["default", "other"]},
    }
    daemon = new_daemon({"volumes.host_folders": offers})
    other = new_team(daemon, "other")
    with pytest.raises(sandboxd.NotFoundError, match="no folder 'host/rw'"):
        mounting("host/rw", daemon=other)
    reader, writer = mounting("host/ro", daemon=other), mounting("host/rw")
    out(writer, "cd /v; echo guest >> file; cp /bin/true .; chmod 6755 true; ln -s /etc/hostname h")
    assert host.run(f"cd {folder}; cat file; stat -c '%u %a' true") == "host\nguest\n4321 755\n"
    assert "not permitted" in complaint(writer, "mknod /v/disk b 8 0", user="root")
    host.run(f"echo changed > {folder}/file")
    assert out(reader, "cat /v/file /v/h") == f"changed\n{reader.id}"
    assert_cannot_be_made_writable(reader)

    daemon.stop("KILL")
    del offers["rw"]
    daemon.start()
    writer.pause()
    writer.resume()
    assert "Input/output error" in complaint(writer, "cat /v/file")
    assert any("no longer exists" in it.message for it in writer.logs())
    assert out(reader, "cat /v/file") == "changed"
