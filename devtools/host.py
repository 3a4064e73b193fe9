"""A machine on which daemons run."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import TypeVar

T = TypeVar("T")

RUNTIMES = ["qemu", "cloud-hypervisor", "container"]
CHECKOUT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("SANDBOXD_BINARY", CHECKOUT / "target/release/sandboxd"))
DEV_CACHE = Path(os.environ.get("SANDBOXD_DEV_CACHE", Path.home() / ".cache/sandboxd-dev"))
IMAGE_CACHE = Path(os.environ.get("SANDBOXD_CACHE_DIR", "/var/cache/sandboxd")).resolve()


def wait_for(what: str, check: Callable[[], T | None], seconds: float = 120) -> T:
    """Polls until `check` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return found


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


@dataclass(frozen=True)
class Images:
    """What `sandboxd prepare` has put in the cache."""

    qemu: list[str]
    entries: list[Path]


@cache
def images(*flags: str) -> Images:
    command = [str(BINARY), "prepare", "--runtime=qemu", f"--cache-dir={IMAGE_CACHE}", *flags]
    paths = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    root = Path(paths["vmm_root"])
    files = (paths[it] for it in ("kernel", "base", "interpreter", "docker", "ssh"))
    parents = [Path(file).parent for file in files if file]
    browser = [Path(paths["browser"])] if paths["browser"] else []
    return Images(
        qemu=[*paths["vmm_command"], "-L", str(root / "firmware")],
        entries=[root, Path(paths["erofs_utils"]), *parents, *browser],
    )


def bootstrap(tree: Path, *flags: str, suite: str = "trixie") -> None:
    """Runs mmdebstrap, with the product's own keys: Ubuntu's copy of Debian's is too old."""
    # With anything less than a whole line, it insists on the host's keyring. A package cache keeps
    # the index of Debian's testing past its week.
    source = f"deb [check-valid-until=no] http://deb.debian.org/debian {suite} main"
    command = "unshare --mount-proc --pid --kill-child mmdebstrap --quiet --dpkgopt=force-unsafe-io"
    # The checkout may be closed to the user that apt downloads as.
    with NamedTemporaryFile(suffix=".gpg") as keys:
        shutil.copy(CHECKOUT / "guest-image/debian-keys.gpg", keys.name)
        os.chmod(keys.name, 0o644)
        subprocess.run(
            [*command.split(), f"--keyring={keys.name}", *flags, suite, tree, source], check=True
        )


def loader_of(tree: Path) -> list[str]:
    """The words that run a program of an unpacked Debian with that Debian's libraries."""
    libraries = tree / "usr/lib/x86_64-linux-gnu"
    return [
        f"{libraries}/ld-linux-x86-64.so.2",
        "--inhibit-cache",
        "--library-path",
        str(libraries),
    ]


class Host:
    """This machine. `Lab` is the other kind."""

    is_lab = False
    #: The address to listen on so that 127.0.0.1 here reaches it.
    listen_ip = "127.0.0.1"

    #: Whether `binary` is that of the first release.
    runs_release = False

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.binary = BINARY
        self.image_cache = IMAGE_CACHE
        self._names = 0

    def shell(self, script: str) -> list[str]:
        """The command that runs `script` there."""
        return ["bash", "-c", script]

    def attempt(self, script: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(self.shell(script), input=stdin, capture_output=True, text=True)

    def run(self, script: str, stdin: str = "") -> str:
        done = self.attempt(script, stdin)
        if done.returncode != 0:
            raise RuntimeError(f"`{script}` exited with {done.returncode}: {done.stderr}")
        return done.stdout

    def share_port(self, port: int) -> None:
        """Makes a server on our loopback answer on the host's."""

    def take_program(self, path: Path) -> Path:
        """Where the host has that file of ours."""
        return path

    def cpu_seconds(self, pid: int) -> float:
        """Of one process, without its children."""
        fields = self.read(f"/proc/{pid}/stat").rsplit(")")[-1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def read(self, path: Path | str) -> str:
        return self.run(f"cat {shlex.quote(str(path))}")

    def write(self, path: Path, text: str) -> None:
        self.run(f"cat > {shlex.quote(str(path))}", text)

    def new_path(self, kind: str) -> Path:
        self._names += 1
        return self.scratch / f"{kind}-{self._names}"

    def tier(self, kind: str) -> dict[str, object]:
        """The settings for a tier of the pool. Only the lab host has `dax` and `numa`."""
        path = self.scratch if kind == "disk" else "/dev/shm"
        return {"kind": kind, "path": str(path), "size_mib": 1700}

    def take_port(self) -> int:
        return free_ports(1)[0]

    def give_back_port(self, port: int) -> None:
        pass


class Process:
    """A program that runs on a host until it is ended, by its pid."""

    def __init__(self, host: Host, command: str, log: Path | None = None) -> None:
        self.host = host
        redirect = f" 2>> {shlex.quote(str(log))}" if log else ""
        script = f"echo $$; exec {command}{redirect}"
        self._waiter = subprocess.Popen(
            host.shell(script), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )
        self.pid = int(self.read_line())

    def read_line(self) -> str:
        assert self._waiter.stdout
        return str(self._waiter.stdout.readline())

    def is_running(self) -> bool:
        return self._waiter.poll() is None

    def end(self, signal: str = "TERM") -> int:
        """Returns its exit status."""
        if self.is_running():
            self.host.attempt(f"kill -{signal} {self.pid}")
        status = self._waiter.wait(timeout=300)
        assert self._waiter.stdout
        self._waiter.stdout.close()
        return status


def has_kvm() -> bool:
    flags = Path("/proc/cpuinfo").read_text().split()
    return os.access("/dev/kvm", os.R_OK | os.W_OK) and ("vmx" in flags or "svm" in flags)


def why_not(runtime: str) -> str | None:
    """Why that runtime can't be used from this machine, if it can't."""
    if runtime == "cloud-hypervisor" and not shutil.which(runtime):
        return "no cloud-hypervisor (release 53 or later) is on PATH"
    return None


@contextmanager
def local_host() -> Iterator[Host]:
    images()
    # Beside the images, so that templates link to them, and on a disk, for O_DIRECT.
    with TemporaryDirectory(prefix="scratch-", dir=IMAGE_CACHE) as scratch:
        yield Host(Path(scratch))
