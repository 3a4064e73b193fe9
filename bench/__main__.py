"""`./dev bench`."""

import argparse
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from devtools.host import RUNTIMES, why_not
from devtools.lab import host_for

from . import (
    browser,
    browser_vms,
    checkpoints,
    churn,
    cluster,
    compare,
    density,
    disk,
    fleet,
    functions,
    images,
    interpreter,
    io,
    neighbours,
    page,
    paused,
    rdma,
    sleep,
    snapshot,
    soak,
    start,
    tiers,
    volumes,
)
from .agents import main as agents
from .report import SECTIONS, Section, line

VMS = [runtime for runtime in RUNTIMES if runtime != "container"]
#: Each with the runtimes that it fits.
BENCHMARKS = {
    "agents": (agents, RUNTIMES),
    "start": (start, RUNTIMES),
    "density": (density, VMS),
    "sleep": (sleep, RUNTIMES),
    "neighbours": (neighbours, RUNTIMES),
    "churn": (churn, RUNTIMES),
    "snapshot": (snapshot, VMS),
    "checkpoints": (checkpoints, VMS),
    "paused": (paused, ["container"]),
    "tiers": (tiers, VMS),
    "interpreter": (interpreter, RUNTIMES),
    "images": (images, RUNTIMES),
    "browser": (browser, RUNTIMES),
    "browser-vms": (browser_vms, VMS),
    "io": (io, RUNTIMES),
    "disk": (disk, VMS),
    "compare": (compare, ["qemu", "container"]),
    "volumes": (volumes, VMS),
    "functions": (functions, ["container"]),
    "cluster": (cluster, VMS),
    "fleet": (fleet, ["container"]),
    "rdma": (rdma, ["cloud-hypervisor"]),
    "soak": (soak, RUNTIMES),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev bench")
    verbs = parser.add_subparsers(required=True, dest="verb")

    def add(name: str, about: str | None, runtimes: list[str]) -> argparse.ArgumentParser:
        verb = verbs.add_parser(name, help=about, description=about)
        verb.add_argument("--runtime", action="append", choices=runtimes, help="default: each")
        verb.add_argument("--lab", action="store_true", help="use the lab host, needed or not")
        verb.add_argument("--out", type=Path, help="a folder for results.json and report.html")
        return verb

    for name, (module, runtimes) in BENCHMARKS.items():
        module.add_options(add(name, module.__doc__, runtimes))
    about = "Each of those but the soak, with one report, by default in bench-results."
    everything = add("all", about, RUNTIMES)
    everything.add_argument("--skip", action="append", choices=BENCHMARKS, default=["soak"])
    everything.set_defaults(out=Path("bench-results"))
    return parser


def measure(runtime: str, options: argparse.Namespace) -> tuple[list[Section], bool]:
    """Returns false too after a failure, which costs no other benchmark its run."""
    (module, _), failure = BENCHMARKS[options.verb], None
    if not (skipped := why_not(runtime)):
        try:
            with host_for(runtime, options.lab) as host:
                module.run(host, runtime, options)
        except Exception:
            failure = traceback.format_exc()
    if not SECTIONS:
        SECTIONS.append(Section(f"{options.verb}: {runtime}"))
        print(f"\n== {SECTIONS[-1].title}")
    if skipped or failure:
        line(f"skipped: {skipped}" if skipped else f"FAILED\n{failure}", "")
    SECTIONS[-1].method = " ".join((module.__doc__ or "").split())
    return SECTIONS, not failure


def main() -> int:
    parser, sections, results = make_parser(), [], []
    asked = parser.parse_args()
    names = [asked.verb] if asked.verb != "all" else [n for n in BENCHMARKS if n not in asked.skip]
    for name in names:
        _, fitting = BENCHMARKS[name]
        options = asked if asked.verb == name else parser.parse_args([name] + ["--lab"] * asked.lab)
        for runtime in (it for it in asked.runtime or fitting if it in fitting):
            # The threads that one's clients leave would stay outside the next one's network.
            with ProcessPoolExecutor(1) as process:
                found, succeeded = process.submit(measure, runtime, options).result()
            sections += found
            results.append(succeeded)
            if asked.out:
                page.write(asked.out, sections)
    if asked.out:
        print(f"\nThe report is {asked.out / 'report.html'}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
