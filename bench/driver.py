"""Times starts. It runs on the daemon's host, with the standard library alone.

It reads a job as JSON and prints, for each variant, the seconds to the end of create and of the
first command. Variants take turns in each round, so that they share the machine's moods.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .bare import BareVm, Model
from .client import Session
from .runc import Runc


def measure(vm: Session | BareVm | Runc, began: float, shell: bool) -> tuple[float, float]:
    vm.create()
    created = time.perf_counter()
    vm.run("/bin/true", shell)
    return created - began, time.perf_counter() - began


def evict(folder: str) -> None:
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(
    variant: dict[str, Any], model: Model | None, count: int
) -> list[tuple[float, float]]:
    daemon = Session(variant["port"], variant["key"])
    for folder in variant.get("evict", []):
        evict(folder)

    def make() -> Session | BareVm | Runc:
        if "runc" in variant:
            return Runc(variant["runc"])
        if model:
            return BareVm(model)
        return Session(variant["port"], variant["key"], variant.get("memory_mib"))

    vms = [make() for _ in range(count)]
    with ThreadPoolExecutor(count) as threads:
        began = time.perf_counter()
        times = list(threads.map(lambda vm: measure(vm, began, variant.get("shell", True)), vms))
    for vm in vms:
        vm.kill()
    daemon.settle(variant["standbys"])
    return times


def main() -> None:
    job = json.load(sys.stdin)
    variants = job["variants"]
    models = {name: Model(*v["bare"]) for name, v in variants.items() if "bare" in v}
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in variants}
    # The first round only warms the caches.
    for number in range(1 + job["rounds"]):
        for name, variant in variants.items():
            times = one_round(variant, models.get(name), job["at_once"] if number else 1)
            results[name] += times if number else []
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
