"""Git and large files on a volume against the sandbox's own disk, and a dataset's memory."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from devtools.daemon import Daemon
from devtools.host import Host
from sandboxd import Sandbox, Volume

from .report import MIB, heading, kib_field, line

PLACES = {"disk": "/home/user/own", "volume": "/v"}
#: Files of 1 to 8 kB of text, twenty to a folder.
REPOSITORY = """
import os, random, sys
random.seed(1)
words = [f"word{n}" for n in range(2000)]
for number in range(int(sys.argv[1])):
    os.makedirs(folder := f"source/a{number // 400}/b{number // 20}", exist_ok=True)
    text = " ".join(random.choices(words, k=random.randint(110, 900)))
    open(f"{folder}/file{number}.txt", "w").write(text)
"""
STEPS = {
    "git clone": "git clone -q --no-hardlinks ~/source copy",
    # The first one rewrites the index, since it can't trust the times of files so new.
    "git status, the first": "git -C copy status --short",
    "git status, again": "git -C copy status --short",
    "rm -r": "rm -rf copy",
    "write 128 MiB, and sync": "dd if=/dev/zero of=large bs=1M count=128 conv=fsync",
    "read them, uncached": "dd if=large of=/dev/null bs=1M iflag=direct; rm large",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--part", action="append", choices=["files", "dataset"])
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--readers", type=int, default=20)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the dataset")


def seconds(box: Sandbox, command: str, folder: str) -> float:
    """By the guest's shell, so without the start of the command."""
    timed = f"TIMEFORMAT=%R; time {{ {command}; }} >/dev/null 2>&1"
    return float(box.run(timed, cwd=folder, timeout=3600, check=True).stderr)


def files(count: int, rounds: int) -> None:
    Volume.create("files")
    with Sandbox.create(timeout=86400, volumes={"/v": "files"}) as box:
        box.run(["python3", "-c", REPOSITORY, str(count)], timeout=3600, check=True)
        commit = "git init -q; git add .; git commit -qm all; git gc -q; mkdir ../own; sync"
        box.run(commit, cwd="source", timeout=3600, check=True)
        times: dict[tuple[str, str], list[float]] = {}
        for turn in range(rounds):
            for place in sorted(PLACES, reverse=turn % 2 == 1):
                for step, command in STEPS.items():
                    times.setdefault((step, place), []).append(seconds(box, command, PLACES[place]))
                box.run("sync", timeout=3600)
    medians = {step: [median(times[step, place]) for place in PLACES] for step in STEPS}
    clone, status, *_ = medians.values()
    both = [sum(pair) for pair in zip(clone, status, strict=True)]
    for step, (own, volume) in {"the clone and the first status": both, **medians}.items():
        line(step, f"disk {own:.2f} s, volume {volume:.2f} s, {volume / own:.1f} times")


def dataset(daemon: Daemon, readers: int, mib: int) -> None:
    host = daemon.host
    volume, block = Volume.create("dataset"), os.urandom(MIB)
    volume.files.write("data", (block[at:] + block[:at] for at in range(mib)))
    began = time.monotonic()
    volume.freeze()
    line(f"\nfreezing {mib} MiB", f"{time.monotonic() - began:.1f} s")

    def used() -> int:
        """With the page cache, and without page tables."""
        meminfo = host.read("/proc/meminfo")
        total, *others = (kib_field(meminfo, it) for it in ["MemTotal", "MemFree", "PageTables"])
        return total - sum(others)

    def mapped() -> int:
        return sum(daemon.memory(box.id)["proportionalBytes"] for box in boxes)

    def start(_: int) -> Sandbox:
        box = Sandbox.create(timeout=86400, volumes={"/v": "dataset"})
        box.run("dd if=/dev/zero of=/dev/null bs=1M count=1", timeout=600, check=True)
        return box

    with ThreadPoolExecutor(2) as threads:
        boxes = list(threads.map(start, range(readers)))
        host.run("sync; echo 3 > /proc/sys/vm/drop_caches")
        before, mapped_before, read = used(), mapped(), "dd if=data of=/dev/null bs=1M"
        took = list(threads.map(lambda box: seconds(box, read, "/v"), boxes))
    line(
        f"{readers} sandboxes read it: the host's memory grows",
        f"{(used() - before) / MIB:.0f} MiB",
    )
    line("  their VMMs' Pss grows", f"{(mapped() - mapped_before) / MIB:.0f} MiB")
    line("  each read, median", f"{mib / median(took):.0f} MiB/s")


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("volumes", host, runtime)
    parts = options.part or ["files", "dataset"]
    with Daemon(host, runtime, {"start.standbys": 0}) as daemon:
        daemon.use()
        if "files" in parts:
            files(options.files, options.rounds)
        if "dataset" in parts:
            dataset(daemon, options.readers, options.mib)
        daemon.kill_all()
