"""Our Python SDK, on real sandboxes."""

import asyncio
import io
import os
import stat
import threading

import httpx
import pytest
from playwright.sync_api import sync_playwright
from support.guest import TIMEOUT

import sandboxd
from devtools.host import wait_for
from sandboxd import AsyncSandbox, Network, Recipe, Sandbox, Template

pytestmark = pytest.mark.any_runtime

NO_SLEEP = "! pgrep -x sleep"


@pytest.fixture
def box(daemon):
    with Sandbox.create(timeout=1800) as sandbox:
        yield sandbox


def read_until(process, wanted):
    seen = b""
    for output in process.output():
        if wanted in (seen := seen + output.data):
            return seen
    raise AssertionError(seen)


def test_commands(box):
    result = box.run(
        "echo $A $PWD $USER; echo no >&2; exit 3", env={"A": "é"}, cwd="/", user="root"
    )
    assert (result.stdout, result.stderr, result.exit_code) == ("é / root\n", "no\n", 3)
    assert box.run(["printf", "%s|", "$HOME", "a b"]).stdout == "$HOME|a b|"
    assert [box.run(it).exit_code for it in (["missing"], "kill $$", "kill -1 $$")] == [
        127,
        143,
        129,
    ]
    with pytest.raises(sandboxd.CommandError, match="exit status 1: why") as failure:
        box.run("echo why >&2; false", check=True)
    assert failure.value.result.exit_code == 1
    with pytest.raises(sandboxd.InvalidRequestError, match="/nowhere"):
        box.run("true", cwd="/nowhere")

    heard = []
    result = box.run(
        r"printf '\303'; sleep 0.2; printf '\251'; seq 9999", on_stdout=heard.append, max_output=20
    )
    assert "".join(heard).startswith("é1\n2\n")
    assert result.truncated
    assert result.stdout == "é1\n2\n3\n4\n\n[48870 bytes left out]\n9998\n9999\n"


def test_stdin_flows_while_output_is_read(box):
    text = "0123456789abcdef" * 400_000
    assert box.run("cat", stdin=text).stdout == text
    assert box.run("head -c 3", stdin=iter(lambda: b"y" * 100_000, None)).stdout == "yyy"

    def broken():
        yield b"half"
        raise OSError("a bad disk")

    with pytest.raises(OSError, match="a bad disk"):
        box.run("cat > in && mv in whole", stdin=broken())
    assert not box.files.exists("whole")


def test_a_timeout_or_an_interrupt_kills_the_tree(box):
    with pytest.raises(sandboxd.TimedOutError):
        box.run("setsid sleep 999 & sleep 999", timeout=2)
    wait_for("the children to go", lambda: box.run(NO_SLEEP).ok)

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        box.run("setsid sleep 999 & echo up; sleep 999", on_stdout=interrupt)
    wait_for("the children to go", lambda: box.run(NO_SLEEP).ok)


def test_processes_and_terminals_outlast_a_pause(box):
    process = box.start("while read line; do echo got $line; done", stdin=True)
    process.write("one\n")
    assert read_until(process, b"\n") == b"got one\n"
    terminal = box.terminal(["sh"], size=(91, 17))
    terminal.write("stty size\n")
    read_until(terminal, b"17 91")
    terminal.resize(50, 10)
    terminal.write("stty size; exit 4\n")
    ended = terminal.wait()
    assert ("10 50" in ended.stdout, ended.exit_code) == (True, 4)

    ends_at = box.info().ends_at
    box.pause()
    box.pause()
    with pytest.raises(sandboxd.DisconnectedError, match="paused"):
        process.wait()
    with pytest.raises(
        sandboxd.NotRunningError, match=rf"^sandbox {box.id} is paused; call resume"
    ):
        box.files.write("x", "")
    box.resume()
    assert box.info().ends_at >= ends_at
    process = box.attach(process.pid)
    process.write("two\n")
    process.close_stdin()
    assert process.wait().stdout == "got two\n"


def test_files_and_folders(box, tmp_path):
    files, odd = box.files, 'a b/%22 "&+#?é\n.txt'
    for data in ("é", "é".encode(), io.BytesIO("é".encode()), iter([b"\xc3", b"", b"\xa9"])):
        files.write(odd, data)
        assert files.read(odd) == "é"
    files.write("copy", files.stream(odd))
    files.move("copy", "a b/moved")
    assert [(it.name, it.size) for it in files.list("a b")] == [(odd[4:], 2), ("moved", 2)]
    files.remove("a b")
    with pytest.raises(sandboxd.NotFoundError, match="a b"):
        files.read(odd)

    (source := tmp_path / "source/empty").mkdir(parents=True)
    source, content = source.parent, os.urandom(2_500_000)
    (source / "run").write_bytes(content)
    (source / "run").chmod(0o755)
    (source / "link").symlink_to("/etc/passwd")
    os.link(source / "run", source / ("long" * 40))
    files.upload(source, "-up/here")
    assert (files.stat("-up/here/run").owner, files.stat("-up/here/run").mode) == ("user", 0o755)
    for _ in range(2):
        files.download("-up/here", back := tmp_path / "back")
    assert sorted(os.listdir(back)) == sorted(os.listdir(source))
    assert (os.readlink(back / "link"), (back / "run").read_bytes()) == ("/etc/passwd", content)

    files.upload(source / "empty", "/tmp")
    assert files.stat("/tmp").mode == 0o777
    with pytest.raises(sandboxd.InvalidRequestError, match="is a link"):
        files.download("-up/here", back / "link")

    files.upload(source / "run", "one")
    os.mknod(null := tmp_path / "null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    files.download("one", null)
    assert null.is_char_device()
    files.download("one", one := tmp_path / "one")
    assert (one.read_bytes(), one.stat().st_mode & 0o777) == (content, 0o755)
    with pytest.raises(sandboxd.GuestError, match="over 10 bytes"):
        files.read_bytes("one", max_bytes=10)


def test_forks_snapshots_and_listing(daemon):
    label = {"a b": "c&d=%20+"}
    with Sandbox.create(timeout=1800, metadata=label, env={"A": "a"}) as box:
        box.files.write("f", "old")
        saved = box.snapshot("Saved:v1.0")
        box.files.write("f", "new")
        (child,) = box.fork()
        box.roll_back(saved)
        later = Sandbox.create(saved)
        assert [it.files.read("f") for it in (box, child, later)] == ["old", "new", "old"]
        assert [it.id for it in Sandbox.list(metadata=label)] == [child.id, box.id]
        assert Sandbox.connect(child.id).run("echo $A").stdout == "a\n"
        assert Template.snapshots() == [saved]
        Template.remove(saved)
        box.set_network(Network(internet=False, allow="example.org"))
        assert daemon.api.get(f"/sandboxes/{box.id}").json()["network"]["allowOut"] == [
            "example.org"
        ]
        later.set_timeout(0)
        wait_for("its timeout", lambda: len(Sandbox.list()) == 2)
        with pytest.raises(sandboxd.NotRunningError, match=r"its timeout passed.*longer timeout"):
            later.run("true")
    box.kill()
    with pytest.raises(sandboxd.NotRunningError, match=r"Sandbox.list\(\)"):
        Sandbox.connect(child.id[:6])
    with pytest.raises(sandboxd.UnreachableError, match="sandboxd env --https"):
        Sandbox.list(daemon=sandboxd.Daemon(f"https://127.0.0.1:{daemon.port}", "k"))
    assert [it.id for it in Sandbox.list()] == [child.id]
    with pytest.raises(sandboxd.AuthenticationError, match="sandboxd env"):
        Sandbox.list(daemon=sandboxd.Daemon(daemon.url, "e2b_00"))


def test_ports_and_the_browser(daemon):
    box = Sandbox.create(timeout=1800, public=False)
    with pytest.raises(sandboxd.TimedOutError, match="port 8000"):
        box.wait_for_port(8000, timeout=0)
    with pytest.raises(sandboxd.PortClosedError, match="code-interpreter-v1"):
        box.run_code("1")
    box.files.write("index.html", "<h1>Hi</h1>")
    box.start("python -m http.server 8000", detach=True)
    host = {"Host": box.wait_for_port(8000, timeout=TIMEOUT).removeprefix("http://")}
    visits = (
        httpx.get(daemon.url, headers=host | it, timeout=TIMEOUT)
        for it in ({}, box.traffic_headers)
    )
    assert [visit.status_code for visit in visits] == [403, 200]
    with sync_playwright() as playwright:
        page = playwright.chromium.connect_over_cdp(box.browser_url(), timeout=0).new_page()
        page.goto("http://localhost:8000", timeout=0)
        assert page.inner_text("h1") == "Hi"


def test_cells(daemon):
    box, shown = Sandbox.create("code-interpreter-v1", timeout=1800), []
    code = "import pandas as pd; x = 2; print('out'); display(3); pd.DataFrame({'a': [x]})"
    cell = box.run_code(code, on_result=shown.append)
    assert (cell.stdout, cell.results[1].data, shown) == ("out\n", {"a": [2]}, cell.results)
    assert "<iframe sandbox" in cell._repr_html_()
    assert box.run_code("1 / 0").error.name == "ZeroDivisionError"
    with pytest.raises(sandboxd.TimedOutError):
        box.run_code("import time\nwhile True: print(1, flush=True); time.sleep(0.1)", timeout=2)
    assert box.run_code("x").text == "2"
    assert box.run_code("6 * 7", context=box.create_context("js")).text == "42"


def test_a_build_reports_its_progress_and_its_failure(daemon, tmp_path):
    (tmp_path / "note").write_text("copied")
    recipe = Recipe().copy(tmp_path, "/app").copy(tmp_path / "note", "/app/again").env(A="a")
    lines, small = [], {"cpus": 1, "memory_mib": 512}
    name = Template.build(
        "ours", recipe.workdir("/app").run("cat note"), on_log=lines.append, **small
    )
    assert any("copied" in line for line in lines)
    assert Sandbox.create(name).run("echo $A; cat again").stdout == "a\ncopied"
    assert (name, "ready") in [(it.name, it.status) for it in Template.list()]
    with pytest.raises(sandboxd.BuildError, match="missing"):
        Template.build("ours", Recipe.from_template("missing"), **small)


def count_threads():
    """Less those of the relay before a cluster."""
    return sum(thread.name != "relay" for thread in threading.enumerate())


async def test_async_calls_overlap_on_one_thread_and_can_be_cancelled(daemon):
    async with await AsyncSandbox.create(timeout=1800) as box:
        await box.run("mkfifo pipe")
        threads, heard = count_threads(), asyncio.Queue()
        reader, _ = await asyncio.gather(box.run("cat pipe"), box.run("cat > pipe", stdin="met"))
        assert (reader.stdout, count_threads()) == ("met", threads)

        await box.files.write("a", "text")
        await box.files.write("b", box.files.stream("a"))
        assert [chunk async for chunk in box.files.stream("b")] == [b"text"]
        task = asyncio.create_task(box.run("echo up; sleep 999", on_stdout=heard.put))
        await heard.get()
        task.cancel()
        await asyncio.wait([task])
        assert (await box.run(NO_SLEEP)).ok
    assert await AsyncSandbox.list() == []


def test_one_async_sandbox_serves_several_event_loops(daemon):
    box = asyncio.run(AsyncSandbox.create(timeout=1800))
    assert [asyncio.run(box.run("echo 1")).stdout for _ in range(2)] == ["1\n", "1\n"]


def test_a_local_daemon_is_found(daemon, monkeypatch):
    if daemon.host.is_lab:
        pytest.skip("the daemon's data folder is on the lab host")
    monkeypatch.setenv("SANDBOXD_DATA_DIR", str(daemon.data_dir))
    monkeypatch.delenv("SANDBOXD_API_KEY")
    with pytest.raises(sandboxd.AuthenticationError, match="SANDBOXD_API_KEY is not"):
        Sandbox.list()
    monkeypatch.delenv("SANDBOXD_URL")
    assert Sandbox.list() == []
