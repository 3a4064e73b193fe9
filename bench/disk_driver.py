"""Times a guest's disk. It runs on the daemon's host, with the standard library alone.

It reads a job as JSON and prints, for each load, the seconds in a sandbox and in a bare VM.
"""

import json
import sys
import time

from .bare import BareVm, Model
from .client import Session


def measure(vm: Session | BareVm, loads: list[str]) -> list[float]:
    """Leaves out the time that any command takes."""
    vm.create()
    times = []
    for command in ["true", "true", *loads]:
        began = time.perf_counter()
        vm.run(command)
        times.append(time.perf_counter() - began)
    vm.kill()
    return [took - times[1] for took in times[2:]]


def main() -> None:
    job = json.load(sys.stdin)
    model, results = Model(*job["bare"]), []
    for _ in range(job["rounds"]):
        session = Session(job["port"], job["key"])
        ours = measure(session, job["loads"])
        session.settle(0)
        results.append([ours, measure(BareVm(model, len(job["loads"]) + 2), job["loads"])])
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
