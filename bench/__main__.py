"""`./dev bench`."""

import argparse

from devtools.host import RUNTIMES, why_not
from devtools.lab import host_for

from . import browser, churn, cluster, density, functions, interpreter, io, snapshot, start, tiers

ALL = [start, density, churn, snapshot, tiers, interpreter, browser, io, functions, cluster]
VMS = [runtime for runtime in RUNTIMES if runtime != "container"]
FITTING = {density: VMS, snapshot: VMS, tiers: VMS, cluster: VMS, functions: ["container"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench")
    verbs = parser.add_subparsers(required=True)
    for module in ALL:
        verb = verbs.add_parser(module.__name__.removeprefix("bench."), help=module.__doc__)
        fitting = FITTING.get(module, RUNTIMES)
        verb.add_argument("--runtime", action="append", choices=fitting, help="default: each")
        verb.add_argument("--lab", action="store_true", help="use the lab host, needed or not")
        module.add_options(verb)
        verb.set_defaults(run=module.run, fitting=fitting)
    options = parser.parse_args()
    for runtime in options.runtime or options.fitting:
        if reason := why_not(runtime):
            print(f"\n== {runtime} is skipped: {reason}")
            continue
        with host_for(runtime, options.lab) as host:
            options.run(host, runtime, options)


if __name__ == "__main__":
    main()
