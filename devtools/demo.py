"""`./dev demo`: several sandboxes analyse a file each, through the unmodified E2B SDK."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from e2b import Sandbox

from .daemon import Daemon
from .host import IMAGE_CACHE, local_host

CITIES = ["Oslo", "Cairo", "Lima", "Perth"]
MIB = 1 << 20

PROGRAM = """\
import csv, sys

with open(sys.argv[1]) as file:
    degrees = [float(row["celsius"]) for row in csv.DictReader(file)]
print(f"mean {sum(degrees) / len(degrees):4.1f}, max {max(degrees):4.1f} of {len(degrees)} days")
"""


def made_up_year(city: str) -> str:
    dice = random.Random(city)
    mean = dice.uniform(8, 25)
    return "day,celsius\n" + "".join(f"{day},{dice.gauss(mean, 5):.1f}\n" for day in range(365))


def analyse(sandbox: Sandbox, city: str) -> str:
    sandbox.files.write("weather.csv", made_up_year(city))
    sandbox.files.write("analyse.py", PROGRAM)
    return sandbox.commands.run("python analyse.py weather.csv").stdout.strip()


def main() -> None:
    with local_host() as host, ExitStack() as stack:
        # The folder stays, so that a second demo finds its template built.
        daemon = Daemon(host, "auto", data_dir=IMAGE_CACHE / "demo")
        daemon.log = None
        stack.enter_context(daemon).use()
        daemon.settle()

        sandboxes, starts = [], []
        for _ in CITIES:
            began = time.perf_counter()
            sandboxes.append(stack.enter_context(Sandbox.create()))
            starts.append(time.perf_counter() - began)
        idle = [daemon.memory(sandbox.sandbox_id) for sandbox in sandboxes]
        with ThreadPoolExecutor() as threads:
            results = list(threads.map(analyse, sandboxes, CITIES))
        used = [daemon.memory(sandbox.sandbox_id) for sandbox in sandboxes]
        size = sandboxes[0].get_info().memory_mb

    print(f"\n{'':59}{'own guest RAM':>18}")
    print(f"{'upload':8}{'start':>8}  {'what Python made of it':41}{'idle':>9}{'after':>9}  VMM")
    for city, start, result, before, after in zip(CITIES, starts, results, idle, used, strict=True):
        sizes = before["guestPrivateBytes"], after["guestPrivateBytes"], after["privateBytes"]
        costs = "".join(f"{size / MIB:5.1f} MiB" for size in sizes)
        print(f"{city:8}{start * 1000:5.0f} ms  {result:41}{costs}")
    print(
        f"\nEach guest has {size} MiB, and shares what it has not written with all the others."
        "\nThe last column is all that its VMM holds alone; emulated, mostly translated code."
        "\nThe first two came from standbys; the rest were restored on demand."
    )


if __name__ == "__main__":
    main()
