"""Whether creating and killing gets slower, or leaks, over many cycles."""

import argparse
import time
from statistics import median

from devtools.daemon import Daemon
from devtools.host import Host

from .client import Session
from .density import own_memory
from .report import heading, line


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cycles", type=int, default=1000)


def holdings(daemon: Daemon) -> dict[str, int]:
    assert daemon.process
    daemon.settle()
    # The daemon tidies its database once a minute.
    time.sleep(61)
    scripts = {
        "processes": f"pgrep -cP {daemon.process.pid}",
        "descriptors": f"ls /proc/{daemon.process.pid}/fd | wc -l",
        "descriptors of an egress process": f"ls /proc/{daemon.egress_pids()[0]}/fd | wc -l",
        "threads": f"ls /proc/{daemon.process.pid}/task | wc -l",
        "mounts": "wc -l < /proc/mounts",
        "cgroups": f"ls -d {daemon.cgroup_folders('{slot,browser}-*')} | wc -l",
        "slots on disk, KiB": f"du -sk {daemon.data_dir}/slots | cut -f1",
        "snapshots' files": f"find {daemon.data_dir}/snapshots -type f | wc -l",
        "the data folder, KiB": f"du -sk {daemon.data_dir} | cut -f1",
        "database on disk, KiB": f"du -ck {daemon.data_dir}/sandboxd.db* | tail -1 | cut -f1",
    }
    counts = {name: int(daemon.host.attempt(script).stdout) for name, script in scripts.items()}
    return counts | {"the daemon's memory, KiB": own_memory(daemon) >> 10}


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading(f"{options.cycles} cycles of create and kill", host, runtime)
    tenth = max(options.cycles // 10, 1)
    with Daemon(host, runtime, {"start.standbys": 0}) as daemon:
        session = Session(daemon.port, daemon.env["E2B_API_KEY"])

        def cycle() -> float:
            began = time.perf_counter()
            session.create()
            session.kill()
            return time.perf_counter() - began

        # The daemon's buffers and caches fill in the first few.
        for _ in range(10):
            cycle()
        before = holdings(daemon)
        seconds = [cycle() for _ in range(options.cycles)]
        after = holdings(daemon)
        first, last = median(seconds[:tenth]), median(seconds[-tenth:])
        line(f"first and last {tenth}, p50", f"{first * 1000:.0f} -> {last * 1000:.0f} ms")
        for name in before:
            line(name, f"{before[name]} -> {after[name]}")
        line("slots ever built", f"{daemon.metrics()['slots_built']:.0f}")
