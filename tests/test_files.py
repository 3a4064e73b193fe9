import asyncio
import contextlib
import functools
import hashlib
import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    Sandbox,
    SandboxException,
)
from support.guest import envd, python, run, succeeds, visit, wait_until

AWKWARD_NAMES = ["a b+c&d=e%20#?.txt", "ünï/文字.txt", 'q"uo\\te', "-rf $(id);'x'", "line\nbreak"]


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_bytes_come_back_as_they_were_sent(sandbox, options):
    for size in (3_000_000, 0, 700_000, 5):
        content = random.Random(size).randbytes(size)
        written = sandbox.files.write("deep/er/file", io.BytesIO(content), **options)
        assert written.path == "/home/user/deep/er/file"
        assert sandbox.files.read("~/deep/er/file", format="bytes") == content
        assert run(sandbox, "md5sum < deep/er/file")[:32] == hashlib.md5(content).hexdigest()
    assert run(sandbox, "stat -c %U:%a deep deep/er/file") == "user:755\nuser:644"


def test_names_stay_text(sandbox):
    files = [{"path": f"many/{name}", "data": name} for name in AWKWARD_NAMES]
    sandbox.files.write_files([*files[:2], files[3], {"path": "back\\slash", "data": ""}])
    for ambiguous in [files[2], files[4], {"path": "%22", "data": ""}]:
        with pytest.raises(Exception, match="may stand for itself"):
            sandbox.files.write_files([ambiguous, files[0]])
        sandbox.files.write_files([ambiguous])
    assert run(sandbox, "ls") == "%22\nback\\slash\nmany"
    for name in AWKWARD_NAMES:
        sandbox.files.write(f"one/{name}", name)
        assert sandbox.files.read(f"one/{name}") == sandbox.files.read(f"many/{name}") == name


def test_overwriting_keeps_the_mode_and_the_links(sandbox):
    run(sandbox, "echo a long first version > file; chmod 750 file; ln file hard; ln -s file soft")
    sandbox.files.write("soft", "new")
    assert run(sandbox, "cat hard; stat -c ' %a' file") == "new 750"


def test_stat_list_move_and_remove(sandbox):
    assert sandbox.files.make_dir("top/sub")
    assert not sandbox.files.make_dir("top/sub")
    sandbox.files.write("top/sub/file", "1234", metadata={"owner": "me"})
    run(sandbox, "ln -s sub/file top/link; ln -s gone top/broken")

    info = sandbox.files.get_info("top/sub/file")
    assert (info.size, info.permissions, info.owner) == (4, "-rw-r--r--", "user")
    assert info.metadata == {"owner": "me"}
    listed = [(entry.name, entry.type) for entry in sandbox.files.list("top", depth=2)]
    kinds = [FileType.SYMLINK, FileType.SYMLINK, FileType.DIR, FileType.FILE]
    assert listed == list(zip(["broken", "link", "sub", "file"], kinds, strict=True))
    assert sandbox.files.get_info("top/link").symlink_target == "/home/user/top/sub/file"

    assert sandbox.files.rename("top/sub", "new/place").path == "/home/user/new/place"
    assert sandbox.files.rename("/usr/share/doc", "/usr/share/moved").type == FileType.DIR
    sandbox.files.remove("new")
    sandbox.files.remove("new")
    assert not sandbox.files.exists("new/place/file")


def test_wrong_paths_are_named(sandbox):
    run(sandbox, "touch file; mkfifo pipe")
    for call, error, words in [
        (lambda: sandbox.files.read("missing"), FileNotFoundException, "/home/user/missing"),
        (lambda: sandbox.files.read("/tmp"), InvalidArgumentException, "is a directory"),
        (lambda: sandbox.files.read("pipe"), InvalidArgumentException, "not a regular file"),
        (lambda: sandbox.files.write("/tmp", "x"), InvalidArgumentException, "is a directory"),
        (lambda: sandbox.files.write("file/x", "x"), InvalidArgumentException, "not a directory"),
        (lambda: sandbox.files.list("file"), InvalidArgumentException, "not a directory"),
        (lambda: sandbox.files.rename("missing", "a/b"), FileNotFoundException, "missing"),
        (lambda: sandbox.files.remove(""), InvalidArgumentException, "is empty"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert run(sandbox, "ls") == "file\npipe"


@pytest.mark.vm_only("a container can't change the kernel's settings")
def test_the_kernels_files_can_be_read_and_written(sandbox):
    assert sandbox.files.read("/proc/version").startswith("Linux version")
    sandbox.files.write("/proc/sys/vm/swappiness", "7\n", user="root")
    assert sandbox.files.read("/proc/sys/vm/swappiness") == "7\n"


def test_ranges_and_composing(daemon, sandbox):
    client = envd(daemon, sandbox)
    sandbox.files.write_files([{"path": "a", "data": "01234"}, {"path": "b", "data": "56789"}])
    reply = client.post("/files/compose", json={"source_paths": ["a", "b"], "destination": "c"})
    assert reply.json()["path"] == "/home/user/c"
    assert run(sandbox, "ls") == "c"
    part = client.get("/files", params={"path": "c"}, headers={"Range": "bytes=3-6"})
    assert (part.status_code, part.text) == (206, "3456")


def test_signed_urls_reach_their_own_sandbox_and_nothing_else(daemon, sandbox):
    other = Sandbox.create()
    for box in (sandbox, other):
        httpx.post(box.upload_url("id"), files={"file": box.sandbox_id.encode()}).raise_for_status()
    for box in (sandbox, other):
        assert httpx.get(box.download_url("id", "user", 600)).text == box.sandbox_id

    url = sandbox.download_url("id")
    assert httpx.get(url.replace("path=id", "path=/etc/shadow")).status_code == 401
    assert httpx.post(url, files={"file": b"a read signature"}).status_code == 401
    assert visit(daemon, other, 49983, url.removeprefix(daemon.url)).status_code == 401
    expired = httpx.get(sandbox.download_url("id", "user", -600))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_a_full_disk_loses_nothing_and_leaves_nothing(sandbox):
    sandbox.files.write("precious", "the old content")
    run(sandbox, "fallocate -l $(( $(df --output=avail -B1 / | tail -1) - 2000000 )) filler")
    for path in ("precious", "new/folder/file"):
        with pytest.raises(NotEnoughSpaceException, match="disk is full"):
            sandbox.files.write(path, b"x" * 30_000_000, request_timeout=600)
    assert sandbox.files.read("precious") == "the old content"
    assert run(sandbox, "ls") == "filler\nprecious"

    assert not succeeds(sandbox, "head -c 30M /dev/zero > more")
    sandbox.files.remove("filler")
    sandbox.files.write("precious", "room again")
    assert sandbox.files.read("precious") == "room again"


def test_an_upload_that_breaks_off_changes_nothing(daemon, sandbox):
    sandbox.files.write("precious", "the old content")

    def half(path):
        yield b"x" * 1_000_000
        wait_until(sandbox, f"test -e {path}")
        raise ConnectionAbortedError

    for path in ("precious", "new"):
        with pytest.raises((ConnectionAbortedError, httpx.TransportError)):
            envd(daemon, sandbox).post("/files", params={"path": path}, content=half(path))
    wait_until(sandbox, "! test -e new")
    assert sandbox.files.read("precious") == "the old content"


@pytest.mark.parametrize("breaks_off", [False, True])
def test_a_first_attempt_that_ends_late_does_not_undo_its_retry(daemon, sandbox, breaks_off):
    def stalled():
        yield b"x" * 1_000_000
        wait_until(sandbox, "test -e file")
        sandbox.files.write("file", "from the retry")
        yield b"x" * 1_000_000
        if breaks_off:
            raise ConnectionAbortedError

    with pytest.raises(ConnectionAbortedError) if breaks_off else contextlib.nullcontext():
        client = envd(daemon, sandbox)
        client.post("/files", params={"path": "file"}, content=stalled()).raise_for_status()
    # Nothing shows when the agent has noticed.
    run(sandbox, "sleep 0.5")
    assert sandbox.files.read("file") == "from the retry"


def test_a_retry_outlasts_a_first_attempt_that_takes_its_folder_away(daemon, sandbox):
    is_retrying = threading.Event()

    def first():
        yield b"x" * 1_000_000
        is_retrying.wait(60)
        raise ConnectionAbortedError

    def retry():
        # More than all buffers on the way hold, so the agent has begun on it.
        yield b"y" * 20_000_000
        is_retrying.set()
        wait_until(sandbox, "! test -e new")

    def upload(content):
        return envd(daemon, sandbox).post("/files", params={"path": "new/file"}, content=content)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(upload, first())
        wait_until(sandbox, "test -e new/file")
        upload(retry()).raise_for_status()
    assert run(sandbox, "tr -d y < new/file; wc -c < new/file") == "20000000"


def test_uploads_to_one_path_at_once_all_succeed_and_leave_one_whole(sandbox):
    contents = ["a" * 600_000, "b" * 300_000, "c" * 9, "d"]
    with ThreadPoolExecutor(len(contents)) as threads:
        for name in map(str, range(5)):
            list(threads.map(functools.partial(sandbox.files.write, name), contents))
            assert sandbox.files.read(name) in contents


def test_the_most_metadata_that_is_accepted_fits(sandbox):
    sandbox.files.write("file", "first", metadata={"k": "x" * 4036})
    with pytest.raises(InvalidArgumentException, match="at most 4096"):
        sandbox.files.write("file", "second", metadata={"k": "x" * 4037})
    run(sandbox, "touch -d 1969-01-01 file")
    assert sandbox.files.read("file") == "first"


def test_a_polled_watch_follows_new_and_renamed_folders(sandbox):
    sandbox.files.make_dir("top")
    watch = sandbox.files.watch_dir("top", recursive=True)
    run(sandbox, "mkdir -p top/a/b && echo 1 > top/a/b/file")
    events = {(event.type.value, event.name) for event in watch.get_new_events()}
    assert events >= {("create", "a"), ("create", "a/b/file"), ("write", "a/b/file")}

    run(sandbox, "mv top/a top/z")
    assert [(event.type.value, event.name) for event in watch.get_new_events()] == [
        ("rename", "a"),
        ("create", "z"),
    ]
    run(sandbox, "chmod 600 top/z/b/file; rm top/z/b/file")
    assert [(event.type.value, event.name) for event in watch.get_new_events()] == [
        ("chmod", "z/b/file"),
        ("remove", "z/b/file"),
    ]
    watch.stop()


@pytest.mark.slow_on_qemu
def test_a_watch_that_nobody_reads_says_that_it_lost_events(sandbox):
    sandbox.files.make_dir("top")
    watch = sandbox.files.watch_dir("top")
    files = "files = [open(name, 'wb', 0) for name in 'ab']"
    python(sandbox, f"{files}\nfor file in files * 9000: file.write(b'x')", cwd="top")
    assert len(watch.get_new_events()) == 16_384
    with pytest.raises(SandboxException, match="some were lost"):
        watch.get_new_events()


def test_a_streamed_watch(daemon):
    async def main():
        sandbox = await AsyncSandbox.create()
        events = asyncio.Queue()
        watch = await sandbox.files.watch_dir("/tmp", events.put_nowait, include_entry=True)
        await sandbox.files.make_dir("/tmp/new")
        event = await events.get()
        await watch.stop()
        return event.type.value, event.name, event.entry.path

    assert asyncio.run(main()) == ("create", "new", "/tmp/new")


def test_a_move_crosses_file_systems_and_layers(sandbox):
    run(sandbox, "cd /dev/shm; mkdir -p a/b; echo x > a/b/c; chmod 751 a/b/c; ln -s b/c a/link")
    run(sandbox, "cd /dev/shm; mkfifo a/pipe; touch -d 2001-01-01 a/b/c a/b; echo y > file")
    describe = "find . -printf '%p %y %m %u %Ts %l\\n' | sort"
    before = run(sandbox, describe, cwd="/dev/shm/a")
    sandbox.files.rename("/dev/shm/a", "new/a")
    sandbox.files.rename("/dev/shm/file", "new/file")
    assert run(sandbox, describe, cwd="new/a") == before
    assert run(sandbox, "ls -A /dev/shm new; cat new/a/link") == "/dev/shm:\n\nnew:\na\nfile\nx"

    sandbox.files.rename("/usr/share/doc/bash", "from-the-base")
    assert run(sandbox, "ls from-the-base; ls /usr/share/doc | grep -cx bash; :") == "copyright\n0"
    run(sandbox, "mkdir /dev/shm/kept")
    with pytest.raises(InvalidArgumentException, match="not empty"):
        sandbox.files.rename("/dev/shm/kept", "new")
    assert run(sandbox, "ls /dev/shm; ls -A | grep -c sandboxd; :") == "kept\n0"


def test_a_running_program_can_be_written_over(sandbox):
    run(sandbox, "cp /bin/sleep program; ln -s program link; ./program 7001 &")
    wait_until(sandbox, "pgrep -x program")
    sandbox.files.write("link", "#!/bin/sh\necho new")
    assert run(sandbox, "./program; readlink link; pgrep -cx program") == "new\nprogram\n1"
