"""Our Python SDK with no daemon: its surface, its types, its retries and hostile input."""

import io
import json
import random
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import sandboxd
from devtools.host import CHECKOUT, DEV_CACHE, free_ports
from sandboxd import Daemon, Sandbox
from sandboxd._archive import unpack
from sandboxd._capture import Capture
from sandboxd._frames import Frames, Lines, frame

pytestmark = pytest.mark.any_runtime

VIEW = {"sandboxID": "a", "domain": "d", "envdAccessToken": "t", "trafficAccessToken": None}
CREATED, BUSY, HANG_UP = (201, VIEW), (503, {"message": "full"}), None
STARTED = frame({"event": {"start": {"pid": 1}}})


@pytest.fixture
def mock(monkeypatch):
    """Answers each request with the next reply, and returns the list of requests."""
    replies, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append((self.path, self.headers))
            if reply := replies.pop(0):
                status, body = reply
                self.send_response(status)
                self.send_header("Retry-After", "1")
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_GET = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("SANDBOXD_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("SANDBOXD_API_KEY", "e2b_00\r\n")
        yield lambda *more: replies.extend(more) or requests
        server.shutdown()


def test_the_public_list_is_exact():
    names = {name for name in vars(sandboxd) if not name.startswith("_")}
    assert names - {"langchain", "deepagents"} == set(sandboxd.__all__)


def test_types_follow_the_mode(tmp_path):
    (program := tmp_path / "program.py").write_text("""
from typing import assert_type
from sandboxd import *

def blocking() -> None:
    box = assert_type(Sandbox.create(timeout=1), Sandbox)
    assert_type(box.fork(), list[Sandbox])
    assert_type(box.start("x").wait(), CommandResult)
    assert_type(next(box.files.stream("x")), bytes)
    assert_type(Template.build("x", Recipe()), str)
    box.run("x", timeot=1)  # type: ignore[call-arg]

async def awaiting() -> None:
    box = assert_type(await AsyncSandbox.create(), AsyncSandbox)
    assert_type(await box.fork(), list[AsyncSandbox])
    assert_type(await box.start("x"), Process[Async])
    assert_type(await anext(box.files.stream("x")), bytes)
    box.kill()  # type: ignore[unused-coroutine]
""")
    mypy = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={DEV_CACHE}/mypy-sdk", program]
    done = subprocess.run(mypy, cwd=CHECKOUT / "sdk-python/src", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_only_safe_calls_are_repeated(mock):
    requests = mock(HANG_UP, BUSY, CREATED)
    box = Sandbox.create()
    assert len({headers["Idempotency-Key"] for _, headers in requests}) == 1
    for call in (box.fork, box.snapshot, lambda: box.run("x"), lambda: box.files.write("x", "")):
        mock(HANG_UP).clear()
        with pytest.raises(sandboxd.DisconnectedError):
            call()
        assert len(requests) == 1
    assert "X-API-Key" not in requests[0][1]


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (b"\0\xff\xff\xff\xff", sandboxd.GuestError),
        (frame([]), sandboxd.GuestError),
        (b"\0\0\1\0\0" + b"[" * 65536, sandboxd.GuestError),
        (STARTED + frame({"event": {"data": {"stdout": 1}}}), sandboxd.GuestError),
        (STARTED + frame({"event": {"end": {"exitCode": float("inf")}}}), sandboxd.GuestError),
        (STARTED, sandboxd.DisconnectedError),
        (frame({"event": {"end": {"exitCode": 0}}}), sandboxd.GuestError),
    ],
    ids=range(7),
)
def test_a_guests_nonsense_is_one_of_our_errors(mock, body, error):
    mock(CREATED, (200, body), (200, {}))
    with pytest.raises(error):
        Sandbox.create().run("x")


def test_a_missing_daemon_names_the_fix(mock, monkeypatch, tmp_path):
    requests = mock((302, b"<html>"))
    with pytest.raises(sandboxd.UnreachableError, match="check SANDBOXD_URL"):
        Sandbox.connect("../..")
    assert [path for path, _ in requests] == ["/v2/sandboxes/%2E%2E%2F%2E%2E/connect"]
    with pytest.raises(sandboxd.UnreachableError, match="sandboxd serve"):
        Sandbox.list(daemon=Daemon(f"http://127.0.0.1:{free_ports(1)[0]}", "k"))
    with pytest.raises(sandboxd.UnreachableError, match="such as http://"):
        Daemon("localhost:3000", "k")
    monkeypatch.delenv("SANDBOXD_URL")
    monkeypatch.delenv("SANDBOXD_API_KEY")
    monkeypatch.setenv("SANDBOXD_DATA_DIR", str(tmp_path))
    with pytest.raises(sandboxd.UnreachableError, match="sandboxd env"):
        Sandbox.create()


@pytest.mark.parametrize("seed", range(20))
def test_streams_survive_any_chunking(seed):
    chance = random.Random(seed)

    def chunks(data):
        cuts = sorted(chance.choices(range(len(data) + 1), k=chance.randrange(30)))
        return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    sent = [chance.randbytes(chance.randrange(9)).decode("latin-1") for _ in range(9)]
    for decoder, encode in [
        (Frames(), frame),
        (Lines(), lambda it: json.dumps(it).encode() + b"\n"),
    ]:
        wire = chunks(b"".join(map(encode, sent)))
        assert [message for chunk in wire for message in decoder.feed(chunk)] == sent

    text, capture = chance.randbytes(chance.randrange(40)).hex(), Capture(20)
    for chunk in chunks(text.encode()):
        capture.add(chunk)
    cut = f"{text[:10]}\n[{len(text) - 20} bytes left out]\n{text[-10:]}"
    assert capture.text() == (cut if len(text) > 20 else text)


@pytest.mark.parametrize("seed", range(10))
def test_no_archive_reaches_outside_its_folder(tmp_path, seed):
    chance, secret = random.Random(seed), tmp_path / "secret"
    secret.write_text("kept")
    names = [
        "a",
        "b",
        "a/b",
        "a/secret",
        "b/..",
        "..",
        "../secret",
        str(secret),
        str(tmp_path),
        ".",
    ]
    kinds = [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE]
    for _ in range(50):
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            for _ in range(3):
                entry = tarfile.TarInfo(chance.choice(names[:5] * 4 + names))
                entry.type, entry.linkname = chance.choice(kinds), chance.choice(names)
                tar.addfile(entry)
        archive.seek(0)
        try:
            unpack(archive, tmp_path / "into")
        except (sandboxd.GuestError, OSError):
            subprocess.run(["rm", "-r", tmp_path / "into"], check=True)
        assert {it.name for it in tmp_path.iterdir()} <= {"secret", "into"}
        assert (secret.read_text(), secret.stat().st_nlink) == ("kept", 1)


@pytest.mark.parametrize("way", ["loop/../out/secret", "relay/secret", "out/secret"])
@pytest.mark.parametrize("is_hard_link", [False, True])
def test_no_link_is_followed(tmp_path, way, is_hard_link):
    (secret := tmp_path / "secret").write_text("kept")
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, target in {"loop": "loop", "out": str(tmp_path), "relay": "loop/../out"}.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
        entry = tarfile.TarInfo("stolen" if is_hard_link else way)
        entry.type, entry.linkname = tarfile.LNKTYPE if is_hard_link else tarfile.REGTYPE, way
        tar.addfile(entry)
    archive.seek(0)
    with pytest.raises(sandboxd.GuestError, match="lead out"):
        unpack(archive, tmp_path / "into")
    assert (secret.read_text(), secret.stat().st_nlink) == ("kept", 1)


def test_an_endless_name_is_refused(tmp_path):
    entry = tarfile.TarInfo("name")
    entry.type, entry.size = tarfile.GNUTYPE_LONGNAME, 1 << 40
    with pytest.raises(sandboxd.GuestError, match="too long"):
        unpack(io.BytesIO(entry.tobuf(tarfile.GNU_FORMAT)), tmp_path)


def test_a_notebook_shows_a_guests_text_as_text():
    evil = '"><script>alert(1)</script>'
    results = [sandboxd.Result(text=evil, **{form: evil}) for form in ("html", "svg", "markdown")]
    error = sandboxd.CellError(evil, evil, evil)
    for it in (
        sandboxd.Execution(results, evil, evil, error),
        sandboxd.CommandResult(1, evil, evil),
    ):
        assert "<script" not in it._repr_html_()
