"""One team's command, alone and while another team fills its disk, burns the CPU and floods the
API."""

import argparse
import contextlib
import shlex
import time

from devtools.daemon import Daemon
from devtools.host import Host, Process, wait_for
from devtools.limits import use_small_disk

from .client import Session
from .report import heading, line, percentile

CONFIG = {"start.standbys": 0, "limits.memory_overcommit": 1000}
DISK_MIB = 2048
WRITE = "dd if=/dev/zero of=file bs=1M count=1 oflag=direct conv=notrunc status=none"
REWRITE = "dd if=/dev/zero of=$BASHPID bs=16M count=1 oflag=direct conv=notrunc"
#: It has the least priority, since a real flood would take the CPU of another machine.
FLOOD = """
import asyncio, sys
head = ["GET /v2/sandboxes HTTP/1.1", "host: x", f"x-api-key: {sys.argv[2]}", "", ""]
request = "\\r\\n".join(head).encode()
async def flood():
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
        while await (writer.write(request) or reader.read(1 << 20)):
            pass
async def main():
    await asyncio.gather(*(flood() for _ in range(64)), return_exceptions=True)
asyncio.run(main())
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--busy", type=int, default=12, help="how many sandboxes burn the CPU")
    parser.add_argument("--rounds", type=int, default=100)


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading(f"a neighbour with {options.busy} busy sandboxes", host, runtime)
    with Daemon(host, runtime, CONFIG) as daemon, contextlib.ExitStack() as stack:
        daemon.stop()
        use_small_disk(daemon, DISK_MIB)
        stack.callback(host.run, f"umount -l {daemon.data_dir}")
        stack.callback(daemon.stop)
        daemon.start()
        stack.callback(daemon.kill_all)
        key = host.run(daemon.command("key create --team quiet")).strip()
        quiet = Session(daemon.port, key)
        quiet.create()
        stack.callback(quiet.kill)

        def measure(label: str, command: str = "true") -> float:
            times = []
            for _ in range(options.rounds):
                time.sleep(0.1)
                began = time.perf_counter()
                quiet.run(command)
                times.append((time.perf_counter() - began) * 1000)
            line(label, f"p50 {percentile(times, 50):.1f} ms, p95 {percentile(times, 95):.1f} ms")
            return percentile(times, 95)

        measure("a command, to warm up")
        usual, usual_write = measure("alone"), measure("a write of 1 MiB, alone", WRITE)
        noisy = [Session(daemon.port, daemon.env["E2B_API_KEY"]) for _ in range(options.busy + 1)]
        for session in noisy:
            session.create()
        for session in noisy[1:5]:
            session.run(
                f"for n in 1 2 3 4; do (while :; do {REWRITE}; done) > /dev/null 2>&1 & done"
            )
        beside_write = measure("a write, while the neighbour congests the disk", WRITE)
        line("p95, beside / alone", f"{beside_write / usual_write:.2f}")
        for session in noisy[1:5]:
            session.run("pkill -f '[o]flag' || true")
        for session in noisy[1:]:
            session.run("for n in $(seq $(nproc)); do yes > /dev/null 2>&1 & done")
        flood = shlex.join(["python3", "-Sc", FLOOD, str(daemon.port), noisy[0].key])
        flooder = Process(host, f"chrt --idle 0 {flood}")
        stack.callback(flooder.end)
        noisy[0].run("dd if=/dev/zero of=file bs=1M oflag=direct > /dev/null 2>&1 &")
        beside = measure("beside the neighbour")
        line("p95, beside / alone", f"{beside / usual:.2f}")

        wait_for("the writer to wait", lambda: daemon.metrics()["waiting_for_disk"] > 0, 900)
        began = time.perf_counter()
        quiet.post("pause")
        line("its pause, once the neighbour's disk is full", f"{time.perf_counter() - began:.2f} s")
        refused = sum(n for name, n in daemon.metrics().items() if name.startswith("refused_total"))
        line("requests of the flood that were refused", f"{refused:.0f}")
        flooder.end()
