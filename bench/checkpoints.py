"""What a snapshot, a rollback, a resume and a fork cost a sandbox with much memory of its own, and
what a history costs an agent."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from devtools import release
from devtools.daemon import Daemon
from devtools.host import Host

from .client import Session
from .report import MIB, heading, line
from .snapshot import PHASES

TIMEOUT = 86400
STEP = "head -c 4M /dev/urandom > /dev/shm/step"
#: What an agent does again and again.
AGENT = [
    "mkdir -p work; cd work; echo 'def add(a, b): return a + b' >> code.py",
    "ls -l work; cat work/code.py",
    "cd work; python -c 'import code, json; print(json.dumps(dir(code)))'",
    "grep -rn add work",
    "cd work; git init -q; git add -A; git commit -qm step",
]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--mib", type=int, default=512, help="the sandbox's own memory")
    parser.add_argument("--forks", type=int, default=50)
    parser.add_argument("--steps", type=int, default=100, help="of the agent")
    parser.add_argument("--think", type=float, default=1, help="seconds that its model takes")
    parser.add_argument("--before", type=Path, help="also measure this build of the first release")


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


class Bench:
    def __init__(self, daemon: Daemon, options: argparse.Namespace) -> None:
        self.daemon, self.options = daemon, options

    def session(self, created: dict[str, object] | None = None) -> Session:
        session = Session(self.daemon.port, self.daemon.env["E2B_API_KEY"])
        session.created = created or {}
        return session

    def create(self, **more: object) -> Session:
        session = self.session()
        session.create(self.options.mib * 2 + 256, "base", **more)
        return session

    def fork(self, box: Session, count: int = 1) -> list[Session]:
        forks = json.loads(box.post("fork", count=count, timeout=TIMEOUT))
        return [self.session(it["sandbox"]) for it in forks]

    def measure(self, label: str, take: Callable[[], float], over: float | None = None) -> float:
        took = median(take() for _ in range(self.options.rounds))
        line(label, f"{took * 1000:.0f} ms" + (f", {took / over:.2f} times" if over else ""))
        return took

    def snapshots(self, label: str, box: Session, over: float) -> float:
        def snapshot() -> float:
            box.run(STEP)
            return seconds(lambda: box.post("snapshots", name="step"))

        box.post("snapshots", name="step")
        before = self.daemon.metrics()
        took = self.measure(label, snapshot, over)
        after, keys = self.daemon.metrics(), [f'save_seconds_sum{{phase="{it}"}}' for it in PHASES]
        means = ((after[key] - before[key]) * 1000 / self.options.rounds for key in keys)
        line("  mean ms of " + ", ".join(PHASES), " ".join(f"{mean:.0f}" for mean in means))
        return took

    def memory(self, boxes: list[Session]) -> float:
        """Ends them too."""
        used = sum(self.daemon.memory(it.created["sandboxID"])["proportionalBytes"] for it in boxes)
        for box in boxes:
            box.kill()
        return used / MIB

    def engine(self) -> None:
        box, mib = self.create(), self.options.mib

        def first_command(start: Callable[[], Session]) -> float:
            began, started = time.monotonic(), start()
            started.run("true")
            took = time.monotonic() - began
            started.kill()
            box.settle(0)
            return took

        def roll_back() -> float:
            box.post("snapshots", name="step")
            box.run(STEP)
            took = seconds(lambda: box.post("rollback", "/sandboxd/v1", snapshotID="step"))
            took += seconds(lambda: box.run("true"))
            box.settle(0)
            return took

        def resume() -> float:
            box.post("pause")
            box.settle(0)
            took = seconds(lambda: box.post("connect", timeout=TIMEOUT))
            return took + seconds(lambda: box.run("true"))

        def beside_create(label: str, take: Callable[[], float]) -> None:
            """They take turns, so that they share the machine's moods."""
            pairs = [(take(), first_command(self.create)) for _ in range(self.options.rounds)]
            took, start = (median(it) * 1000 for it in zip(*pairs, strict=True))
            line(label, f"{took:.0f} ms, a create {start:.0f} ms, {took / start:.2f} times")

        box.run("sudo mount -o remount,size=100% /dev/shm")
        true = self.measure("a warm `true`", lambda: seconds(lambda: box.run("true")))
        small = self.snapshots("a snapshot after 4 MiB of writes, over that", box, true)
        box.run(f"head -c {mib}M /dev/urandom > /dev/shm/data")
        line(f"with {mib} MiB and a first command, over the create's", "")
        beside_create("  a rollback of one step", roll_back)
        beside_create("  a resume", resume)
        beside_create("  a fork", lambda: first_command(lambda: self.fork(box)[0]))
        if count := self.options.forks:
            fresh = self.memory([self.create() for _ in range(count)])
            forks = self.memory(self.fork(box, count))
            line(f"{count} idle sandboxes (Pss)", f"new {fresh:.0f} MiB, forks {forks:.0f} MiB")
        box.run(f"head -c {mib}M /dev/urandom > /dev/shm/more")
        self.snapshots(f"a snapshot with {2 * mib} MiB saved before, over the first", box, small)
        box.kill()

    def history(self) -> None:
        boxes = [self.create(), self.create(history=True)]

        def next_command(box: Session) -> float:
            box.run(STEP)
            return seconds(lambda: box.run("true"))

        true = self.measure("`true` after 4 MiB of writes", lambda: next_command(boxes[0]))
        self.measure("  its wait for a checkpoint", lambda: next_command(boxes[1]) - true, true)
        for think in (0, self.options.think):
            totals = [0.0, 0.0]
            for _ in range(self.options.steps // len(AGENT)):
                for index, box in enumerate(boxes):
                    began = time.monotonic()
                    for command in AGENT:
                        box.run(command)
                        time.sleep(think)
                    # The last checkpoint must not run into the other's turn.
                    box.post("refreshes")
                    totals[index] += time.monotonic() - began
            label = f"{self.options.steps} steps, {think} s apart: without and with a history"
            line(label, f"{totals[0]:.1f} s, {totals[1]:.1f} s, {totals[1] / totals[0]:.2f} times")
        path = f"/sandboxd/v1/sandboxes/{boxes[1].created['sandboxID']}"
        kept = self.daemon.api.get(f"{path}/history").json()
        count = sum(step["hasCheckpoint"] for step in kept["steps"])
        line(
            f"each of its {count} checkpoints stores", f"{kept['sizeBytes'] / MIB / count:.1f} MiB"
        )
        took = seconds(lambda: self.daemon.api.post(f"{path}/diff", json={}).raise_for_status())
        line("a diff from the template", f"{took:.1f} s")


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("checkpoints", host, runtime)
    config = {"start.standbys": 0, "limits.memory_overcommit": 100}
    with Daemon(host, runtime, config) as daemon:
        Bench(daemon, options).engine()
        if options.steps:
            Bench(daemon, options).history()
        daemon.kill_all()
    if options.before:
        line("\nthe first release", "")
        release.prepare(options.before)
        with release.released(host, options.before), Daemon(host, runtime, config) as daemon:
            Bench(daemon, options).engine()
            daemon.kill_all()
