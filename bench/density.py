"""What idle sandboxes cost the host."""

import argparse
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from devtools.daemon import Daemon
from devtools.host import Host

from .client import Session
from .report import MIB, heading, kib_field, line

IDLE_SECONDS = 10
PYTHON = "python -c 'import json; print(json.dumps(sum(range(10**5))))'"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--python", type=int, default=10, help="how many then run Python")


def cpu_seconds(daemon: Daemon) -> float:
    """Of the daemon, its egress processes and every VMM."""
    assert daemon.process
    pids = ",".join(map(str, [*daemon.jailed_pids(), daemon.process.pid, *daemon.egress_pids()]))
    stats = daemon.host.run(f"cat /proc/{{{pids}}}/stat")
    # User and system time, in hundredths of a second.
    ticks = (row.rpartition(")")[2].split()[11:13] for row in stats.splitlines())
    return sum(int(user) + int(system) for user, system in ticks) / 100


def own_memory(daemon: Daemon) -> int:
    """Of the daemon and its egress processes."""
    assert daemon.process
    files = (f"/proc/{pid}/status" for pid in (daemon.process.pid, *daemon.egress_pids()))
    return sum(kib_field(daemon.host.read(file), "RssAnon") for file in files)


def report_memory(daemon: Daemon, sessions: list[Session], when: str) -> None:
    used = [daemon.memory(session.created["sandboxID"]) for session in sessions]
    for label, field in [
        ("private guest RAM", "guestPrivateBytes"),
        ("VMM, private", "privateBytes"),
        ("VMM, proportional (Pss)", "proportionalBytes"),
        ("page tables", "pageTableBytes"),
    ]:
        sizes = [memory[field] / MIB for memory in used]
        line(f"{when}: {label}", f"{fmean(sizes):.1f} MiB each, at most {max(sizes):.1f}")


def report_template(daemon: Daemon) -> None:
    """What the host must cache for the first sandbox of another template."""
    session = Session(daemon.port, daemon.env["E2B_API_KEY"])
    session.create(514)
    session.run("/bin/true")
    smaps = daemon.host.read(f"/proc/{daemon.vmm_pid(session.created['sandboxID'])}/smaps")
    mapped = Counter[bool]()
    for path, fields in re.findall(r"(\S+/memory)\n(.*?)VmFlags", smaps, re.DOTALL):
        mapped[path == "/template/memory"] += kib_field(fields, "Rss") - kib_field(
            fields, "Anonymous"
        )
    own, shared = mapped[True] / MIB, mapped[False] / MIB
    line("another template's clone maps", f"{own:.1f} MiB of its own, {shared:.1f} MiB of base")


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading(f"density of {options.count}", host, runtime)
    with Daemon(host, runtime, {"start.standbys": 0, "limits.memory_overcommit": 1000}) as daemon:

        def start(_: int) -> Session:
            session = Session(daemon.port, daemon.env["E2B_API_KEY"])
            session.create()
            session.run("/bin/true")
            # It reconnects when it is used again.
            session.connection.close()
            return session

        def available() -> int:
            return kib_field(host.read("/proc/meminfo"), "MemAvailable")

        start(0).kill()
        daemon.settle()
        available_before, own_before = available(), own_memory(daemon)
        with ThreadPoolExecutor(2) as threads:
            sessions = list(threads.map(start, range(options.count)))
        time.sleep(IDLE_SECONDS)

        fall, growth = available_before - available(), own_memory(daemon) - own_before
        report_memory(daemon, sessions, "idle")
        line("fall in the host's available memory", f"{fall / options.count / MIB:.1f} MiB each")
        line("the daemon's own growth", f"{growth / options.count / MIB:.2f} MiB each")
        began, cpu_before = time.monotonic(), cpu_seconds(daemon)
        time.sleep(IDLE_SECONDS)
        cores = (cpu_seconds(daemon) - cpu_before) / (time.monotonic() - began)
        line("CPU of all of them, idle", f"{cores:.2f} cores")

        for session in sessions[: options.python]:
            session.run(PYTHON)
        report_memory(daemon, sessions[: options.python], "after Python")
        report_template(daemon)
        daemon.kill_all()
