"""The ways in which an agent can get a browser, and what each has cost."""

import asyncio
import os
import shlex
import subprocess
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from e2b import Sandbox

from devtools.daemon import Daemon
from devtools.host import CHECKOUT, IMAGE_CACHE, bootstrap, wait_for

from .report import kib_field

SHELL, FULL = "chromium-headless-shell", "chromium"
FLAGS = CHECKOUT / "browser-pool/src/service/flags.txt"
FONTS = "fontconfig,fonts-dejavu-core,fonts-liberation,fonts-noto-color-emoji,fonts-wqy-zenhei"
PACKAGES = f"{SHELL},{FULL},base-files,util-linux,{FONTS}"
CGROUPS = Path("/sys/fs/cgroup")
NOBODY = 65534


def baseline_root() -> Path:
    """Both of Debian's Chromiums, with the pool's fonts."""
    root = IMAGE_CACHE / "bench-chromiums"
    if not root.exists():
        with TemporaryDirectory(dir=IMAGE_CACHE) as scratch:
            tree = Path(scratch, "tree")
            bootstrap(tree, "--variant=extract", f"--include={PACKAGES}")
            subprocess.run(["chroot", tree, "/usr/bin/fc-cache"], check=True)
            tree.chmod(0o755)
            tree.rename(root)
    return root


def groups(name: str, controller: str) -> Path:
    """On v2 and on hybrid hosts."""
    is_hybrid = (CGROUPS / "unified").exists()
    return (CGROUPS / controller if is_hybrid else CGROUPS) / name


def cpu_seconds(group: Path) -> float:
    return int((group / "cpu.stat").read_text().split()[1]) / 1e6


def pss(pids: list[str]) -> int:
    total = 0
    for pid in pids:
        with suppress(OSError, StopIteration):
            total += kib_field(Path(f"/proc/{pid}/smaps_rollup").read_text(), "Pss")
    return total


class Way(ABC):
    """One round of agents, none of which has a browser yet."""

    @abstractmethod
    async def endpoint(self, agent: int) -> str: ...

    @abstractmethod
    def cost(self) -> tuple[float, int]:
        """CPU seconds so far, and bytes now."""

    @abstractmethod
    def close(self) -> None: ...


class Separate(Way):
    """A browser each, with the pool's flags and Chromium's sandbox. Together they get the share of
    the CPU that the daemon's cgroups have."""

    def __init__(self, program: str) -> None:
        self.program, self.root = program, baseline_root()
        self.group = groups(f"sandboxd-bench-{os.getpid()}", "unified")
        self.groups = {self.group, groups(self.group.name, "cpu")}
        for group in self.groups:
            group.mkdir()
        self.processes: list[subprocess.Popen[bytes]] = []

    async def endpoint(self, agent: int) -> str:
        flags = [line for line in FLAGS.read_text().splitlines() if line.startswith("--")]
        own = ["--headless", "--remote-debugging-port=0", "--user-data-dir=/tmp/profile"]
        script = (
            f"for group in {' '.join(map(str, self.groups))}; "
            "do echo 0 > $group/cgroup.procs; done; "
            f"mount --bind {self.root} {self.root}; cd {self.root}; mount -t proc proc proc; "
            "mount --rbind /dev dev; mount -t tmpfs tmp tmp; /usr/sbin/pivot_root . var; "
            f"exec /usr/bin/setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "
            + shlex.join([f"/usr/lib/chromium/{self.program}", *flags, *own, "about:blank"])
        )
        command = ["unshare", "--mount", "--pid", "--fork", "sh", "-ec", script]
        env = {"HOME": "/tmp", "PATH": os.defpath}
        process = subprocess.Popen(command, stderr=subprocess.PIPE, env=env)
        self.processes.append(process)

        def read_url() -> str:
            lines = (line.decode() for line in process.stderr or [])
            return next(
                (it.split()[-1] for it in lines if "listening on ws" in it), "it has failed"
            )

        return await asyncio.to_thread(read_url)

    def cost(self) -> tuple[float, int]:
        return cpu_seconds(self.group), pss((self.group / "cgroup.procs").read_text().split())

    def close(self) -> None:
        (self.group / "cgroup.kill").write_text("1")
        for process in self.processes:
            process.communicate()
        wait_for("the browsers to end", lambda: not (self.group / "cgroup.procs").read_text())
        for group in self.groups:
            group.rmdir()


class Shared(Way):
    """The pool. Its cost includes what the daemon and the egress processes use meanwhile."""

    def __init__(self, daemon: Daemon, agents: int) -> None:
        daemon.use()
        self.daemon = daemon
        self.sandboxes = [Sandbox.create(timeout=1800) for _ in range(agents)]
        for sandbox in self.sandboxes:
            # An agent has used its sandbox by the time that it wants a browser.
            sandbox.files.write("task", "buy lamps")
            sandbox.files.read("task")
        daemon.settle()
        assert daemon.process
        self.helpers = [*map(str, [daemon.process.pid, *daemon.egress_pids()])]
        self.before = self.helpers_cost()
        self.api = httpx.AsyncClient(
            base_url=daemon.url, headers=daemon.api.headers, trust_env=False
        )

    def helpers_cost(self) -> tuple[float, int]:
        stats = (Path(f"/proc/{pid}/stat").read_text().split() for pid in self.helpers)
        return sum(int(stat[13]) + int(stat[14]) for stat in stats) / 100, pss(self.helpers)

    async def endpoint(self, agent: int) -> str:
        route = f"/sandboxd/v1/sandboxes/{self.sandboxes[agent].sandbox_id}/browser"
        return str((await self.api.post(route, timeout=None)).raise_for_status().json()["cdpUrl"])

    def cost(self) -> tuple[float, int]:
        jails = list(groups(self.daemon.cgroup, "unified").glob("browser-*"))
        pids = [pid for jail in jails for pid in (jail / "cgroup.procs").read_text().split()]
        (cpu, memory), (cpu_before, memory_before) = self.helpers_cost(), self.before
        return sum(map(cpu_seconds, jails)) + cpu - cpu_before, pss(pids) + max(
            0, memory - memory_before
        )

    def close(self) -> None:
        self.daemon.kill_all()
        wait_for("the browser to stop", lambda: not self.daemon.jailed_pids("browser-*"))
