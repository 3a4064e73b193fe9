"""Our SDK against E2B's for each command, and the memory that a large transfer takes."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import e2b

import sandboxd
from devtools.daemon import Daemon
from devtools.host import IMAGE_CACHE, Host

from .report import MIB, heading, kib_field, line

#: In a process of its own, whose peak is the SDK's alone.
TRANSFER = """
import asyncio, pathlib, sys, time, sandboxd
mode, sandbox, source, copy = sys.argv[1:]
box = sandboxd.Sandbox.connect(sandbox)
done = lambda result: result
if mode == "async":
    box, done = asyncio.run(sandboxd.AsyncSandbox.connect(sandbox)), asyncio.run
began = time.monotonic()
done(box.files.upload(source, "large"))
middle = time.monotonic()
done(box.files.download("large", copy))
print(middle - began, time.monotonic() - middle)
done(box.files.remove("large"))
print(pathlib.Path("/proc/self/status").read_text())
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--commands", type=int, default=300)
    parser.add_argument("--mib", type=int, default=1024)


def commands(ours: sandboxd.Sandbox, count: int) -> None:
    """They take turns on one sandbox, and each goes first in half of them."""
    theirs = e2b.Sandbox.connect(ours.id)
    calls: dict[str, Callable[[], object]] = {
        "e2b": lambda: theirs.commands.run("true"),
        "sandboxd": lambda: ours.run("true", timeout=60, check=True),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    for turn in range(count):
        for name in sorted(calls, reverse=turn % 2 == 0):
            began, cpu = time.monotonic(), time.process_time()
            calls[name]()
            times[name].append((time.monotonic() - began, time.process_time() - cpu))
    for index, label in enumerate(["a command, median", "the client's CPU for it"]):
        stock, own = (median(it[index] for it in times[name]) * 1000 for name in calls)
        line(label, f"e2b {stock:.2f} ms, ours {own:.2f} ms, {own / stock:.2f} of that")


def transfers(daemon: Daemon, sandbox: str, mib: int) -> None:
    assert daemon.process
    with TemporaryDirectory(dir=IMAGE_CACHE) as scratch:
        source, copy = Path(scratch, "source"), Path(scratch, "copy")
        subprocess.run(f"head -c {mib}M /dev/urandom > {source}", shell=True, check=True)
        for mode in ("blocking", "async"):
            # This resets the peak.
            daemon.host.run(f"echo 5 > /proc/{daemon.process.pid}/clear_refs")
            program = [sys.executable, "-c", TRANSFER, mode, sandbox, str(source), str(copy)]
            report = subprocess.run(program, stdout=subprocess.PIPE, text=True, check=True).stdout
            subprocess.run(["cmp", source, copy], check=True)
            up, down = (mib / float(seconds) for seconds in report.split()[:2])
            status = daemon.host.read(f"/proc/{daemon.process.pid}/status")
            peaks = [kib_field(text, "VmHWM") / MIB for text in (report, status)]
            line(f"{mib} MiB, {mode}", f"up {up:.0f} MiB/s, down {down:.0f} MiB/s")
            line("  peak resident memory", f"SDK {peaks[0]:.0f} MiB, daemon {peaks[1]:.0f} MiB")


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("commands and transfers", host, runtime)
    with Daemon(host, runtime, {"start.standbys": 0}) as daemon:
        daemon.use()
        with sandboxd.Sandbox.create(timeout=86400) as sandbox:
            commands(sandbox, options.commands)
            transfers(daemon, sandbox.id, options.mib)
