"""A sandbox's disk, against that of the same VM with no daemon, no jail and no limits."""

import argparse
import json
from contextlib import ExitStack
from statistics import median

from devtools.host import Host

from .report import heading, line
from .snapshot import start
from .start import ON_DEMAND, Bench, variant

SMALL_CALLS = 1000


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mib", type=int, default=256)


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("disk", host, runtime)
    large, small = f"bs=1M count={options.mib}", f"bs=4k count={SMALL_CALLS}"
    loads = {
        "writing, MiB/s": (options.mib, f"if=/dev/zero of=file {large} oflag=direct conv=fsync"),
        "reading, MiB/s": (options.mib, f"if=file of=/dev/null {large} iflag=direct"),
        "reads of 4 KiB a second": (SMALL_CALLS, f"if=file of=/dev/null {small} iflag=direct"),
        "synced writes of 4 KiB a second": (
            SMALL_CALLS,
            f"if=/dev/zero of=log {small} oflag=dsync",
        ),
    }
    with ExitStack() as stack:
        bench = Bench(host, runtime, stack)
        daemon = bench.daemon(ON_DEMAND)
        model = daemon.vmm_pid(start(daemon).created["sandboxID"])
        commands = [f"cd /tmp; dd {arguments}" for _, arguments in loads.values()]
        job = variant(
            daemon, bare=[model, str(host.scratch)], rounds=options.rounds, loads=commands
        )
        rounds = json.loads(host.run(f"{bench.python} bench.disk_driver", json.dumps(job)))
        daemon.kill_all()
    for index, (label, (amount, _)) in enumerate(loads.items()):
        ours, bare = (amount / median(it[side][index] for it in rounds) for side in (0, 1))
        line(label, f"ours {ours:.0f}, bare {bare:.0f}, {ours / bare:.2f} of that")
