"""What a snapshot, a rollback, a resume and a fork cost a sandbox with much memory of its own."""

import argparse
import time
from collections.abc import Callable
from statistics import median

from devtools.daemon import Daemon
from devtools.host import Host
from sandboxd import Sandbox, Template

from .report import MIB, heading, line

TIMEOUT = 86400
STEP = "head -c 4M /dev/urandom > /dev/shm/step"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--mib", type=int, default=512, help="the sandbox's own memory")
    parser.add_argument("--forks", type=int, default=50)


def do(box: Sandbox, command: str = "true") -> None:
    box.run(command, timeout=3600, check=True)


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def snapshot(box: Sandbox) -> float:
    do(box, STEP)
    names: list[str] = []
    took = seconds(lambda: names.append(box.snapshot()))
    Template.remove(*names)
    return took


def roll_back(box: Sandbox) -> float:
    name = box.snapshot()
    do(box, STEP)
    took = seconds(lambda: box.roll_back(name)) + seconds(lambda: do(box))
    Template.remove(name)
    return took


def resume(box: Sandbox) -> float:
    box.pause()
    return seconds(lambda: box.resume(timeout=TIMEOUT)) + seconds(lambda: do(box))


def first_command(start: Callable[[], Sandbox]) -> float:
    began = time.monotonic()
    with start() as box:
        do(box)
        return time.monotonic() - began


def memory(daemon: Daemon, boxes: list[Sandbox]) -> float:
    """Ends them too."""
    used = sum(daemon.memory(box.id)["proportionalBytes"] for box in boxes)
    for box in boxes:
        box.kill()
    return used / MIB


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("checkpoints", host, runtime)
    with Daemon(host, runtime, {"start.standbys": 0, "limits.memory_overcommit": 100}) as daemon:
        daemon.use()

        def create() -> Sandbox:
            return Sandbox.create(timeout=TIMEOUT, memory_mib=options.mib * 2 + 256)

        def measure(label: str, take: Callable[[], float], over: float | None = None) -> float:
            took = median(take() for _ in range(options.rounds))
            line(label, f"{took * 1000:.0f} ms" + (f", {took / over:.1f} times" if over else ""))
            return took

        box = create()
        start = measure("a create and a first command", lambda: first_command(create))
        true = measure("a warm `true`", lambda: seconds(lambda: do(box)))
        small = measure("a snapshot after 4 MiB of writes, over that", lambda: snapshot(box), true)
        do(box, f"head -c {options.mib}M /dev/urandom > /dev/shm/data")
        box.snapshot()
        measure(f"the same with {options.mib} MiB saved before", lambda: snapshot(box), small)
        line("with a first command, over the create's", "")
        measure("  a rollback of one step", lambda: roll_back(box), start)
        measure("  a resume", lambda: resume(box), start)
        measure("  a fork", lambda: first_command(lambda: box.fork()[0]), start)
        if count := options.forks:
            fresh = memory(daemon, [create() for _ in range(count)])
            forks = memory(daemon, box.fork(count, timeout=TIMEOUT))
            line(
                f"{count} idle sandboxes (Pss)", f"new ones {fresh:.0f} MiB, forks {forks:.0f} MiB"
            )
        daemon.kill_all()
