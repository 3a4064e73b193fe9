"""How soon a new sandbox has run its first command, by mmap and by copy, or against runc."""

import argparse
import json
from contextlib import ExitStack
from typing import Any

from devtools.daemon import Config, Daemon
from devtools.host import Host

from .report import heading, line, percentile
from .stage import ship

Times = dict[str, list[list[float]]]
CREATE, COMMAND = 0, 1
ON_DEMAND: Config = {"start.standbys": 0}
PARTS = ["main", "burst", "sizes", "cold"]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all of them")


class Bench:
    def __init__(self, host: Host, runtime: str, stack: ExitStack) -> None:
        self.host, self.runtime, self.stack = host, runtime, stack
        self.python = ship(host)

    def daemon(self, config: Config, like: Daemon | None = None) -> Daemon:
        """With `like`, it starts from that daemon's template."""
        daemon = Daemon(self.host, self.runtime, {"start.spare_slots": 2, **config})
        if like:
            daemon.copy_state_from(like)
        self.stack.enter_context(daemon).settle()
        return daemon

    def measure(self, variants: dict[str, dict[str, Any]], rounds: int, at_once: int = 1) -> Times:
        job = json.dumps({"variants": variants, "rounds": rounds, "at_once": at_once})
        times: Times = json.loads(self.host.run(f"{self.python} bench.driver", job))
        line(f"\n{at_once} at once, {rounds} rounds; ms", "  create p50   p95  command p50   p95")
        for name, samples in times.items():
            cells = [pick(samples, end, p) * 1000 for end in (CREATE, COMMAND) for p in (50, 95)]
            line(f"  {name}", "{:11.1f}{:6.0f}{:13.0f}{:6.0f}".format(*cells))
        return times


def variant(daemon: Daemon, **more: object) -> dict[str, Any]:
    standbys = daemon.config.get("start.standbys", 2)
    return {"port": daemon.port, "key": daemon.env["E2B_API_KEY"], "standbys": standbys, **more}


def pick(samples: list[list[float]], end: int, percent: int) -> float:
    return percentile((sample[end] for sample in samples), percent)


def ratio(times: Times, slow: str, fast: str, end: int, percent: int = 50) -> None:
    value = pick(times[slow], end, percent) / pick(times[fast], end, percent)
    what = "create" if end == CREATE else "first command"
    line(f"{slow} / {fast}, {what}, p{percent}", f"{value:.2f}x")


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("start", host, runtime)
    parts, rounds = options.part or PARTS, options.rounds
    with ExitStack() as stack:
        bench = Bench(host, runtime, stack)
        if runtime == "container":
            return compare_runc(bench, rounds)
        mmap = bench.daemon({**ON_DEMAND, "start.spare_slots": 16})
        unfetched = bench.daemon({**ON_DEMAND, "start.prefetch": False}, like=mmap)
        # This goes first, because a page that any VM has mapped can't be evicted.
        if "cold" in parts:
            compare_cold(bench, mmap, unfetched, rounds)
        if {"main", "burst"} & set(parts):
            body = {"templateID": "base", "timeout": 86400}
            model = unfetched.api.post("/v2/sandboxes", json=body).json()["sandboxID"]
            bare = variant(mmap, bare=[unfetched.vmm_pid(model), str(host.scratch)])
            if "main" in parts:
                compare_methods(bench, mmap, unfetched, bare, rounds)
            if "burst" in parts:
                times = bench.measure(
                    {"bare": bare, "mmap": variant(mmap)}, max(rounds // 3, 1), 10
                )
                ratio(times, "mmap", "bare", COMMAND, 95)
            unfetched.api.delete(f"/sandboxes/{model}")
        if "sizes" in parts:
            compare_sizes(bench, mmap, rounds)


def compare_methods(
    bench: Bench, mmap: Daemon, unfetched: Daemon, bare: dict[str, Any], rounds: int
) -> None:
    variants = {
        "copy": variant(bench.daemon({**ON_DEMAND, "start.restore": "copy"})),
        "bare": bare,
        "mmap, no prefetch": variant(unfetched),
        "mmap": variant(mmap),
        "standby": variant(bench.daemon({"start.standbys": 1}, like=mmap)),
    }
    times = bench.measure(variants, rounds)
    for slow, fast in [("copy", "mmap"), ("mmap", "standby")]:
        ratio(times, slow, fast, CREATE)
        ratio(times, slow, fast, COMMAND)
    ratio(times, "mmap", "bare", COMMAND)
    ratio(times, "mmap, no prefetch", "bare", COMMAND)
    ratio(times, "mmap, no prefetch", "mmap", COMMAND)


def compare_runc(bench: Bench, rounds: int) -> None:
    """runc runs /bin/true with no shell, so all do."""
    host, bundle, most = bench.host, bench.host.new_path("bundle"), 24
    on_demand = bench.daemon({**ON_DEMAND, "start.spare_slots": 2 * most})
    standby = bench.daemon({"start.standbys": most}, like=on_demand)
    host.run(
        f"set -e; mkdir -p {bundle}/rootfs; "
        f"mount -o loop,ro {on_demand.data_dir}/templates/*/layer0.erofs {bundle}/rootfs"
    )
    bench.stack.callback(host.run, f"umount {bundle}/rootfs")
    host.run(f"{bench.python} bench.runc {bundle}")
    variants = {
        "runc": variant(on_demand, runc=str(bundle)),
        "on demand": variant(on_demand, shell=False),
        "standby": variant(standby, shell=False),
    }
    for at_once in (1, most):
        times = bench.measure(variants, rounds, at_once)
        for ours in ("on demand", "standby"):
            ratio(times, "runc", ours, COMMAND)
            ratio(times, "runc", ours, COMMAND, 95)


def compare_sizes(bench: Bench, mmap: Daemon, rounds: int) -> None:
    variants = {"mmap 512 MiB": variant(mmap)}
    variants["another template, which maps pages of base"] = variant(mmap, memory_mib=514)
    for method, gib in [("mmap", 2), ("copy", 2), ("mmap", 4)]:
        config = {**ON_DEMAND, "start.restore": method, "base.memory_mib": gib << 10}
        variants[f"{method} {gib} GiB"] = variant(bench.daemon(config))
    times = bench.measure(variants, rounds)
    ratio(times, "another template, which maps pages of base", "mmap 512 MiB", COMMAND)
    ratio(times, "copy 2 GiB", "mmap 2 GiB", CREATE)
    ratio(times, "mmap 4 GiB", "mmap 512 MiB", COMMAND)


def compare_cold(bench: Bench, mmap: Daemon, unfetched: Daemon, rounds: int) -> None:
    """With the template out of the page cache. Only the lab's own disk is ever retuned."""
    evict = [str(mmap.data_dir / "templates")]
    variants = {
        "cold, no prefetch": variant(unfetched, evict=evict),
        "cold, prefetch": variant(mmap, evict=evict),
    }
    ratio(bench.measure(variants, rounds), "cold, no prefetch", "cold, prefetch", COMMAND)
    if not bench.host.is_lab:
        line("readahead off", "needs --lab, since it changes a disk's setting")
        return
    setting = "/sys/block/vdb/queue/read_ahead_kb"
    before = bench.host.read(setting).strip()
    bench.host.run(f"echo 0 > {setting}")
    bench.measure(
        {f"{name}, readahead 0, not {before} KiB": v for name, v in variants.items()}, rounds
    )
    bench.host.run(f"echo {before} > {setting}")
