"""What a pause and a fork cost, against the hypervisor's full snapshot and full copies."""

import argparse
import json
import time
from contextlib import ExitStack
from statistics import fmean

from devtools.daemon import Daemon
from devtools.host import Host, wait_for

from .client import Session
from .report import MIB, heading, line
from .start import ON_DEMAND, Bench, Times, pick, variant

SAVE, RESUME = 0, 1
PHASES = ["settle", "stop", "devices", "read", "sync"]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--forks", type=int, default=20)


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("snapshot", host, runtime)
    with ExitStack() as stack:
        bench = Bench(host, runtime, stack)
        daemon = bench.daemon(ON_DEMAND)
        compare_pauses(bench, daemon, options.rounds)
        measure_idle(daemon)
        if options.forks:
            measure_forks(daemon, options.forks)
        daemon.kill_all()


def start(daemon: Daemon, memory_mib: int | None = None) -> Session:
    session = Session(daemon.port, daemon.env["E2B_API_KEY"])
    session.create(memory_mib)
    return session


def compare_pauses(bench: Bench, daemon: Daemon, rounds: int) -> None:
    start(daemon, 4096).kill()
    model = start(daemon)
    job = {
        "bare": [daemon.vmm_pid(model.created["sandboxID"]), str(bench.host.scratch)],
        "variants": {f"{mib} MiB": variant(daemon, memory_mib=mib) for mib in (512, 4096)},
        "rounds": rounds,
    }
    command = f"{bench.python} bench.snapshot_driver"
    times: Times = json.loads(bench.host.run(command, json.dumps(job)))
    model.kill()

    full = pick(times.pop("full"), SAVE, 50)
    line(f"\n30 MiB dirty, {rounds} rounds; ms, p50", "       save  resume")
    line("  the hypervisor's full snapshot, 512 MiB", f"{full * 1000:10.0f}")
    for name, samples in times.items():
        cells = (pick(samples, end, 50) * 1000 for end in (SAVE, RESUME))
        line(f"  pause, {name}", "{:10.0f}{:8.0f}".format(*cells))
    small, large = (pick(samples, SAVE, 50) for samples in times.values())
    line("full snapshot / pause", f"{full / small:.2f}x")
    line("pause of 4096 MiB / of 512 MiB", f"{large / small:.2f}x")
    metrics = daemon.metrics()
    means = (metrics[f'save_seconds_sum{{phase="{phase}"}}'] / rounds / 2 for phase in PHASES)
    line("mean ms of " + ", ".join(PHASES), " ".join(f"{mean * 1000:.0f}" for mean in means))


def measure_idle(daemon: Daemon) -> None:
    wait_for("an empty store", lambda: not daemon.pool()["snapshots"]["storedBytes"])
    session = start(daemon)
    session.run("/bin/true")
    session.post("pause")
    stored = daemon.pool()["snapshots"]["storedBytes"]
    line("a paused idle sandbox, on disk", f"{stored / MIB:.1f} MiB")
    session.kill()


def measure_forks(daemon: Daemon, count: int) -> None:
    parent = start(daemon, 1024)
    parent.run("head -c 256M /dev/urandom > /dev/shm/data")
    # A copy would hold at least this.
    copy = daemon.memory(parent.created["sandboxID"])["privateBytes"]
    began = time.perf_counter()
    forks = json.loads(parent.post("fork", count=count, timeout=86400))
    line(f"{count} forks of a parent with 256 MiB of data", f"{time.perf_counter() - began:.1f} s")
    parent.kill()
    for fork in forks:
        parent.created = fork["sandbox"]
        parent.run("cat /dev/shm/data > /dev/null")
    used = [daemon.memory(fork["sandbox"]["sandboxID"])["proportionalBytes"] for fork in forks]
    line("  each, after reading all the data (Pss)", f"{fmean(used) / MIB:.0f} MiB")
    line("  a copy of what the parent owns", f"{copy / MIB:.0f} MiB")
    line("  forks / copies", f"{fmean(used) / copy:.2f}")
