"""What a warm, shared interpreter saves, and what the cache saves a build."""

import argparse
import time
from statistics import median

from e2b import Template

from devtools.daemon import Daemon
from devtools.host import Host

from .client import Session
from .report import MIB, heading, line

TEMPLATE = "code-interpreter-v1"
CELL = (
    "import pandas as pd; print(pd.DataFrame({'k': [1, 1, 2], 'v': [3, 4, 5]}).groupby('k').sum())"
)
#: A plain ipykernel, started by a client whose own imports are done.
COLD_CELL = f"""
from jupyter_client.manager import start_new_kernel
reply = start_new_kernel(startup_timeout=900)[1].execute_interactive({CELL!r})
assert reply["content"]["status"] == "ok"
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--count", type=int, default=10)


def start(daemon: Daemon, cell: str) -> Session:
    session = Session(daemon.port, daemon.env["E2B_API_KEY"])
    session.create(template=TEMPLATE)
    session.run_cell(cell)
    return session


def first_cells(daemon: Daemon, rounds: int, how: str) -> None:
    times: dict[str, list[float]] = {CELL: [], COLD_CELL: []}
    for cell in [*times] * rounds:
        # Of `base` too.
        daemon.settle(2 * daemon.config["start.standbys"])
        began = time.monotonic()
        session = start(daemon, cell)
        times[cell].append(time.monotonic() - began)
        session.kill()
    warm, cold = map(median, times.values())
    line(f"{how}: create and a first cell, warm kernel", f"{warm:.2f} s")
    line(f"{how}: the same with a cold kernel", f"{cold:.2f} s, {cold / warm:.1f} times as long")


def memory(daemon: Daemon, count: int) -> float:
    """Of all their VMMs after a first cell, with shared pages counted once."""
    sessions = [start(daemon, CELL) for _ in range(count)]
    used = sum(daemon.memory(it.created["sandboxID"])["proportionalBytes"] for it in sessions)
    daemon.kill_all()
    return used / MIB


def builds(daemon: Daemon) -> None:
    daemon.use()
    steps = Template().from_base_image().run_cmd("python -m venv --without-pip env")
    template = steps.set_envs({"MODE": "test"}).run_cmd("seq 1000000 > numbers")
    times = []
    for _ in range(2):
        began = time.monotonic()
        Template.build(template, "bench", cpu_count=1)
        times.append(time.monotonic() - began)
    first, again = times
    line("a first build", f"{first:.2f} s")
    line("a cached rebuild", f"{again:.2f} s, {again / first:.3f} of that")
    daemon.kill_all()


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("the code interpreter", host, runtime)
    config = {"start.standbys": 0, "limits.memory_overcommit": 1000}
    with Daemon(host, runtime, config) as daemon:
        daemon.prepare(TEMPLATE)
        first_cells(daemon, options.rounds, "on demand")
        shared = memory(daemon, options.count)
        builds(daemon)
    with Daemon(host, runtime, config | {"start.standbys": 1}, daemon.data_dir) as daemon:
        daemon.prepare(TEMPLATE)
        first_cells(daemon, options.rounds, "from a standby")
    with Daemon(host, runtime, {**config, "start.restore": "copy"}) as daemon:
        daemon.prepare(TEMPLATE)
        copied = memory(daemon, options.count)
    line(f"{options.count} interpreters, copied (Pss)", f"{copied:.0f} MiB")
    line(
        f"{options.count} interpreters, mapped (Pss)",
        f"{shared:.0f} MiB, {shared / copied:.2f} of that",
    )
