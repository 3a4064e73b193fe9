"""What a sleeping sandbox costs the host, how soon it answers, and how late its timer is."""

import argparse
import time
from collections.abc import Callable
from statistics import median

from devtools.daemon import Daemon
from devtools.host import Host, wait_for

from .client import Session
from .report import MIB, heading, kib_field, line

CONFIG = {"start.standbys": 0, "sleep.idle_seconds": 0.25, "limits.memory_overcommit": 1000}
#: The kernel's own memory counts: a jail's threads, page tables, mounts and network.
IN_USE = ["AnonPages", "Shmem", "PageTables", "SecPageTables", "KernelStack", "Slab", "Percpu"]
TIMER_SECONDS = 20


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=int, default=30)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading(f"sleep of {options.count}", host, runtime)
    with Daemon(host, runtime, CONFIG | {"start.spare_slots": 1}) as daemon:

        def start() -> Session:
            session = Session(daemon.port, daemon.env["E2B_API_KEY"])
            session.create()
            session.run("/bin/true", shell=False)
            return session

        def wait_until_all_sleep() -> None:
            def all_sleep() -> bool:
                now = daemon.metrics()
                return now["asleep"] == now["sandboxes"]

            daemon.settle()
            wait_for("all to sleep", all_sleep, 600)

        def in_use() -> int:
            # An idle connection to a guest is closed after some seconds, which wakes it once.
            time.sleep(6)
            wait_until_all_sleep()
            meminfo = host.read("/proc/meminfo")
            return sum(kib_field(meminfo, name) for name in IN_USE)

        sessions = [start()]
        before = in_use()
        sessions += [start() for _ in range(options.count)]
        each = (in_use() - before) / options.count / MIB
        line("asleep: the host's memory, with its kernel's", f"{each:.2f} MiB each")
        used = [daemon.memory(session.created["sandboxID"]) for session in sessions]
        for label, field in [("private", "privateBytes"), ("page tables", "pageTableBytes")]:
            line(f"  of that, {label}", f"{median(it[field] for it in used) / MIB:.2f} MiB")
        swapped = daemon.metrics()["swapped_bytes"] / len(sessions) / MIB
        line("asleep: on disk", f"{swapped:.1f} MiB each")

        wakes, creates = [], []
        for session in sessions[:10]:
            wait_until_all_sleep()
            session.connection.close()
            session.connection.connect()
            wakes.append(timed(lambda it=session: it.run("/bin/true", shell=False)))  # type: ignore[misc]
            wait_until_all_sleep()
            creates.append(timed(start))
        line("waking to a first reply, median", f"{median(wakes):.1f} ms")
        line("an on-demand create and first command, median", f"{median(creates):.1f} ms")
        line("waking / create", f"{median(wakes) / median(creates):.2f}")

        wait_until_all_sleep()
        session = start()
        plain = timed(lambda: session.run("sleep 0; date"))
        late = timed(lambda: session.run(f"sleep {TIMER_SECONDS}; date")) - TIMER_SECONDS * 1000
        line(
            f"`sleep {TIMER_SECONDS}; date` ends late by",
            f"{late:.0f} ms",
        )
        line("`sleep 0; date` takes", f"{plain:.0f} ms")
        daemon.kill_all()
