"""Times pauses. It runs on the daemon's host, with the standard library alone.

It reads a job as JSON and prints, for each variant, the seconds to save and to resume.
"""

import json
import sys
import time
from typing import Any

from .bare import BareVm, Model
from .client import Session

DIRTY = "head -c 30M /dev/urandom > /dev/shm/dirty"


def pause(variant: dict[str, Any]) -> list[float]:
    session = Session(variant["port"], variant["key"])
    session.create(variant["memory_mib"])
    session.run(DIRTY)
    began = time.perf_counter()
    session.post("pause")
    paused = time.perf_counter()
    session.settle(0)
    settled = time.perf_counter()
    session.post("connect")
    resumed = time.perf_counter()
    session.kill()
    session.settle(0)
    return [paused - began, resumed - settled]


def full_snapshot(model: Model) -> list[float]:
    vm = BareVm(model)
    vm.create()
    vm.run(DIRTY)
    began = time.perf_counter()
    vm.save_whole()
    saved = time.perf_counter()
    vm.kill()
    return [saved - began]


def main() -> None:
    job = json.load(sys.stdin)
    model, results = Model(*job["bare"]), dict[str, list[list[float]]]()
    for _ in range(job["rounds"]):
        results.setdefault("full", []).append(full_snapshot(model))
        for name, variant in job["variants"].items():
            # The last snapshot's files are removed meanwhile.
            time.sleep(1)
            results.setdefault(name, []).append(pause(variant))
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
