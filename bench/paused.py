"""What paused sandboxes cost: the disk space of one, and the daemon's memory, its start and its
lists with many. One container is really paused. The others are copies of its row and of its
snapshot's folder, which are made while the daemon is stopped and share its pages."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection
from statistics import median

from devtools.copies import copy_paused
from devtools.daemon import Daemon
from devtools.host import Host

from .client import Session, call
from .report import MIB, heading, kib_field, line

#: By then, the first garbage collection has read every snapshot.
SETTLE_SECONDS = 10
PAGES = {
    "a page of those that are paused": "/v2/sandboxes?state=paused",
    "a page of those that run, which is empty": "/v2/sandboxes?state=running",
    "a page by a template": "/v2/sandboxes?template=base",
    "a page by metadata that all have": "/v2/sandboxes?metadata=app%3Dbench",
    "a page by metadata that one has": "/v2/sandboxes?metadata=app%3Dbench%26copy%3D7",
    "the overview": "/sandboxd/v1/overview",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--variables-kb", type=int, default=0, help="for each sandbox")


def millis(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def start(daemon: Daemon) -> None:
    """Returns as soon as it is healthy, which `Daemon.start` looks at too seldom."""
    daemon.launch()
    while True:
        try:
            call(HTTPConnection("127.0.0.1", daemon.port), "GET", "/health")
            return
        except (OSError, RuntimeError):
            if not daemon.is_running():
                raise
            time.sleep(0.003)


def pause_one(daemon: Daemon, variables_kb: int) -> str:
    session = Session(daemon.port, daemon.env["E2B_API_KEY"])
    variables = {f"V{number}": "x" * 1000 for number in range(variables_kb)}
    body = {"templateID": "base", "metadata": {"app": "bench"}, "envVars": variables}
    session.created = daemon.api.post("/v2/sandboxes", content=json.dumps(body)).json()
    session.run("echo hello > file")
    session.post("pause")
    return str(session.created["sandboxID"])


def measure(daemon: Daemon, original: str) -> dict[str, float]:
    # This one indexes the copies, as the first start after an upgrade does.
    start(daemon)
    time.sleep(SETTLE_SECONDS)
    starts = []
    for _ in range(7):
        daemon.stop()
        starts.append(millis(partial(start, daemon)))
    found = {"a start, ms": median(starts)}
    time.sleep(SETTLE_SECONDS)

    session = Session(daemon.port, daemon.env["E2B_API_KEY"])
    session.created = {"sandboxID": original}
    for label, path in PAGES.items():
        get = partial(call, session.connection, "GET", path, x_api_key=session.key)
        found[f"{label}, ms"] = median(millis(get) for _ in range(21))
    cycles = [millis(lambda: (session.post("connect"), session.post("pause"))) for _ in range(5)]
    found["a resume and a pause, ms"] = median(cycles)
    assert daemon.process
    status = daemon.host.read(f"/proc/{daemon.process.pid}/status")
    found["the daemon's own memory after all that, MiB"] = kib_field(status, "RssAnon") / MIB
    found["its peak, with its program, MiB"] = kib_field(status, "VmHWM") / MIB
    return found


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    counts = sorted(options.counts)
    heading(f"{' and '.join(map(str, counts))} paused sandboxes", host, runtime)
    with Daemon(host, runtime, {"start.standbys": 0}) as daemon:
        original = pause_one(daemon, options.variables_kb)
        used = host.run(f"du -sk {daemon.data_dir}/snapshots").split()[0]
        line("the snapshot of the first, KiB", used)
        results = []
        for before, count in zip([1, *counts], counts, strict=False):
            daemon.stop()
            copy_paused(daemon, original, range(before, count))
            results.append(measure(daemon, original))
        for label, first in results[0].items():
            figures = " -> ".join(f"{result[label]:.1f}" for result in results)
            line(label, f"{figures}, {results[-1][label] / first:.2f} times")
