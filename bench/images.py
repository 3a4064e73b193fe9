"""Sandboxes from many images: the time to a first command, and their disk and memory."""

import argparse
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from devtools.daemon import Daemon
from devtools.host import Host, wait_for
from sandboxd import Recipe, Sandbox, Template

from .image_registry import Registry
from .report import MIB, heading, line

PARTS = ["start", "pull", "memory", "disk"]
#: A mapping of a template's file, which is the guest's memory or a layer, and its Pss.
GUEST_MAPPING = re.compile(r" /template/.*\n(?:.*\n)+?Pss: +(\d+) kB")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all of them")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--running", type=int, default=20, help="how many run Python at once")
    parser.add_argument("--build", action="store_true", help="build a template for each of those")


def name(number: int) -> str:
    return f"bench.test/task:{number}"


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def first_command(template: str) -> float:
    began = time.monotonic()
    with Sandbox.create(template, timeout=3600) as box:
        box.run("/bin/true", timeout=600, check=True)
        return time.monotonic() - began


def remove_layers(daemon: Daemon) -> None:
    daemon.kill_all()
    left = f"cd {daemon.data_dir}; ls builds/cache; find templates -name 'image*.erofs' || true"
    wait_for("the layers to go", lambda: not daemon.host.run(left))


def compare_starts(daemon: Daemon, rounds: int) -> None:
    images: list[float] = []
    base: list[float] = []
    for number in range(rounds):
        Template.pull(name(number))
        daemon.host.run("sync")
        for times, template in [(images, name(number)), (base, "base")]:
            daemon.settle()
            times.append(first_command(template))
    line("create and first command: base, on demand", f"{median(base) * 1000:.0f} ms")
    ratio = median(images) / median(base)
    line("  an image that has never run", f"{median(images) * 1000:.0f} ms, {ratio:.2f} times")


def compare_pulls(daemon: Daemon, port: int, rounds: int) -> None:
    host, ours, theirs = daemon.host, [], []
    if host.attempt("command -v podman").returncode:
        return line("against Podman", "left out, since podman is not on PATH")
    for number in range(rounds):
        remove_layers(daemon)
        host.run("sync")
        daemon.settle()
        ours.append(first_command(name(number)))
        root = host.new_path("podman")
        podman = f"unshare -m podman --root {root} --runroot {root}/run --storage-driver overlay"
        pull = f"{podman} pull -q --tls-verify=false 127.0.0.1:{port}/task:{number}"
        host.run("sync")
        theirs.append(seconds(partial(host.run, pull)))
        host.run(f"rm -rf {root}")
    line("Podman's pull", f"{median(theirs):.2f} s")
    ratio = median(ours) / median(theirs)
    line("  a pull, a create and a first command", f"{median(ours):.2f} s, {ratio:.2f} times")


def measure_memory(daemon: Daemon, count: int, builds: bool) -> None:
    for number in range(count):
        template = name(number)
        if builds:
            template = Template.build(f"task{number}", Recipe.from_image(template))
        box = Sandbox.create(template, timeout=86400)
        box.run("python3 -c 'import json, re, subprocess'", timeout=600, check=True)
    maps = (daemon.host.read(f"/proc/{pid}/smaps") for pid in daemon.jailed_pids())
    kib = sum(int(size) for text in maps for size in GUEST_MAPPING.findall(text))
    line(f"{count} images that have run Python: guests' memory and files", f"{kib >> 10} MiB")
    daemon.kill_all()


def measure_disk(daemon: Daemon, count: int, unpacked_bytes: int) -> None:
    def used() -> int:
        return int(daemon.host.run(f"du -sB1 --exclude=slots {daemon.data_dir} || true").split()[0])

    remove_layers(daemon)
    before = used()
    with ThreadPoolExecutor(2) as threads:
        took = seconds(lambda: list(threads.map(first_command, map(name, range(count)))))
    grown = used() - before
    line(f"a sandbox from each of {count} images, two at a time", f"{took:.0f} s")
    line("  their distinct layers, unpacked", f"{unpacked_bytes / MIB:.0f} MiB")
    line("  the data folder grows", f"{grown / MIB:.0f} MiB, {grown / unpacked_bytes:.2f} times")


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("images", host, runtime)
    parts = options.part or PARTS
    with Registry(options.count) as registry:
        host.share_port(port := registry.server_port)
        config = {"start.standbys": 0, "builds.mirrors": {"bench.test": f"http://127.0.0.1:{port}"}}
        with Daemon(host, runtime, config) as daemon:
            daemon.use()
            if not options.build:
                # This one waits for the boot that all later ones do without.
                Template.pull(name(options.count - 1))
            if "start" in parts:
                compare_starts(daemon, options.rounds)
            if "pull" in parts:
                compare_pulls(daemon, port, min(options.rounds, 5))
            if "memory" in parts and daemon.has_vms:
                measure_memory(daemon, options.running, options.build)
            if "disk" in parts:
                measure_disk(daemon, options.count, registry.unpacked_bytes)
            daemon.kill_all()
        registry.shutdown()
