"""Six agents with the shapes that TrEnv measured, on sandboxd and on a peer's usual design."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from statistics import fmean
from typing import Any

from devtools.daemon import CRIU_SOURCE, Config, Daemon
from devtools.host import Host, has_kvm
from devtools.limits import memory_limit

from ..report import MIB, heading, kib_field, line
from ..stage import private_network, ship
from ..web import ADDRESS
from . import figures, templates
from .plans import BASELINE, LAZY, MIXES, OURS, SETUPS, SLEEP, Plan, at_once, mix
from .traces import TRACES, template_of

PARTS = ["start", "each", *MIXES, "steps", "capacity"]
CAPACITY_MIB = 2048
CAPACITY_AGENTS = ["bug-fixer", "map-reduce"]
#: For every set-up. No limit may decide a figure, and no standby hides a start.
CONFIG: Config = {
    "egress.deny": [],
    "egress.allow": [f"{ADDRESS}/32"],
    "start.standbys": 0,
    "start.timeout_seconds": 600,
    "limits.queue_seconds": 600,
    "limits.memory_overcommit": 1000,
    "limits.queued_starts": 100_000,
    "limits.sandboxes": 100_000,
    "limits.sandboxes_per_team": 100_000,
    "builds.in_containers": True,
    "builds.ready_seconds": 1800,
    "container.criu_source": "",
    "browser.browsers": 1000,
    "browser.browsers_per_team": 1000,
    "browser.cpus": 1024,
    "browser.memory_mib": 32768,
    "browser.retire_memory_mib": 32768,
    "browser.spin_seconds": 600,
    "browser.idle_seconds": 5,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all of them")
    parser.add_argument("--agent", action="append", choices=TRACES, help="default: each")
    parser.add_argument(
        "--scale", type=float, help="of waits and data; default: 0.1 if emulated, else 1"
    )
    parser.add_argument("--waits", type=float, help="the scale of the waits alone")
    parser.add_argument("--count", type=int, default=10, help="how many of one agent run at once")
    parser.add_argument("--factor", type=int, default=10, help="of the baseline's capacity, to try")
    parser.add_argument("--rounds", type=int, default=5, help="of blackjack's start")


class Bench:
    def __init__(self, host: Host, runtime: str, agents: list[str], scale: float) -> None:
        self.host, self.runtime, self.agents, self.scale = host, runtime, agents, scale
        self.python = ship(host)
        self.templates = {template_of(agent, scale) for agent in agents}
        self.cores = int(host.run("nproc"))
        self.room = kib_field(host.read("/proc/meminfo"), "MemAvailable") * 3 / 4 / MIB

    def fitting(self, count: int, agents: list[str]) -> int:
        """That many, or fewer if the baseline would run the host out of memory."""
        each = fmean(templates.most_mib(agent, self.scale) for agent in agents)
        return max(min(count, int(self.room / each)), len(agents))

    def daemon(self, config: Config) -> Daemon:
        return Daemon(self.host, self.runtime, {**CONFIG, **config})

    def build(self, daemon: Daemon) -> None:
        for template in self.templates:
            templates.build(daemon, template)

    def prepare(self, daemon: Daemon) -> None:
        """Saves the templates again, if the daemon's way differs from their builder's."""
        for template in self.templates:
            daemon.prepare(template)

    def measure(self, daemon: Daemon, plan: Plan) -> Any:
        job = {"port": daemon.port, "key": daemon.env["E2B_API_KEY"], "scale": self.scale}
        command = f"sync; {self.python} bench.agents.driver"
        return json.loads(self.host.run(command, json.dumps(job | asdict(plan))))


def plans(bench: Bench, setup: str, options: argparse.Namespace) -> dict[str, Plan]:
    parts, cores = options.part or PARTS, bench.cores
    count = bench.fitting(12 * cores, bench.agents)
    mixes = {kind: mix(kind, bench.agents, count, bench.scale) for kind in MIXES}
    chosen = {"bursty": mixes["bursty"]} if "steps" in parts else {}
    if setup not in (BASELINE, LAZY, OURS, SLEEP):
        return chosen
    if "start" in parts and "blackjack" in bench.agents:
        for count in (1, 2 * cores):
            plan = at_once("blackjack", count, options.rounds)
            chosen[f"blackjack's start, {count} at once"] = plan
    if "each" in parts:
        for agent in bench.agents:
            count = bench.fitting(options.count, [agent])
            chosen[f"{agent}, {count} at once"] = at_once(agent, count)
    return chosen | {kind: mixes[kind] for kind in MIXES if kind in parts}


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    is_native = runtime == "container" or (has_kvm() and not host.is_lab)
    scale = options.scale or (1 if is_native else 0.1)
    waits = options.waits or scale
    section = heading(f"agents with data at scale {scale} and waits at {waits}", host, runtime)
    agents = options.agent or list(TRACES)
    if host.is_lab:
        line("no agent browses, since the lab host would emulate the browsers too", "")
        agents = [agent for agent in agents if TRACES[agent]["module"] != "browsers"]
    else:
        Daemon(host, runtime).fetch("--browser")
    templates.packages()
    bench = Bench(host, runtime, agents, scale)
    with private_network(host, f"{bench.python} bench.agents.world {waits / scale}"):
        if runtime == "container":
            return measure_shapes(bench)
        line("The baselines are sandboxd with its techniques turned off. They are not E2B.", "")
        try:
            compare(bench, options, section.data)
        finally:
            for title, trial in section.data.items():
                figures.show(title, trial)
    if any(figures.failures(it) for trial in section.data.values() for it in trial.values()):
        raise RuntimeError("some agents have failed")


def compare(bench: Bench, options: argparse.Namespace, trials: dict[str, figures.Trial]) -> None:
    """The set-ups take turns at each plan, since a machine's pace can change within minutes."""
    chosen = {setup: plans(bench, setup, options) for setup in SETUPS}
    if bench.runtime != "cloud-hypervisor":
        line("The lazy one is missing, since only Cloud Hypervisor has it.", "")
        del chosen[LAZY]
    with bench.daemon(SETUPS[OURS]) as builder:
        bench.build(builder)
    with ExitStack() as stack:
        daemons = {setup: bench.daemon(SETUPS[setup]) for setup in chosen if chosen[setup]}
        for daemon in daemons.values():
            daemon.copy_state_from(builder)
            bench.prepare(stack.enter_context(daemon))
        for title, plan in chosen[OURS].items():
            for setup in (it for it in daemons if title in chosen[it]):
                print(f"{setup}: {title}", file=sys.stderr, flush=True)
                found = bench.measure(daemons[setup], plan)
                trials.setdefault(title, {})[setup] = found
    if "capacity" in (options.part or PARTS):
        for agent in (it for it in CAPACITY_AGENTS if it in bench.agents):
            find_capacity(bench, builder, agent, options.factor)


def find_capacity(bench: Bench, builder: Daemon, agent: str, factor: int) -> None:
    """The baseline gets one agent more until one fails or has to wait. The kernel is what stops it,
    so it has no reserve. sandboxd has its defaults, and gets `factor` times as many."""

    @contextmanager
    def limited(config: Config) -> Iterator[Callable[[int], int]]:
        daemon = bench.daemon(config)
        daemon.copy_state_from(builder)

        def under_way(count: int) -> int:
            found = bench.measure(daemon, at_once(agent, count))
            failed = figures.failures(found)
            most = 0 if failed else figures.most_at_once(found)
            ended = f"the last ended after {figures.seconds(found, 'end', 100):.0f} s"
            line(f"  of {count}", f"{most} at once, {len(failed)} failed; {ended}")
            if failed:
                line("    its first failure", failed[0])
            return most

        with memory_limit(daemon, CAPACITY_MIB):
            bench.prepare(daemon.start())
            yield under_way
        daemon.close()

    line(f"\n{agent} in {CAPACITY_MIB} MiB: the baseline", "")
    count = max(int(CAPACITY_MIB / templates.most_mib(agent, bench.scale)), 1)
    with limited({**SETUPS[BASELINE], "limits.memory_reserve_mib": 0}) as under_way:
        most = 0
        while under_way(count) == count:
            most, count = count, count + 1
    line(f"{agent} in {CAPACITY_MIB} MiB: sandboxd", "")
    with limited(SETUPS[OURS]) as under_way:
        ours = under_way(factor * max(most, 1))
    line("  under way at once, and all finish", f"{most} -> {ours}")


def measure_shapes(bench: Bench) -> None:
    """Natively, each alone, with all that the host spends on it."""
    with bench.daemon({**CRIU_SOURCE, "start.restore": "copy"}) as daemon:
        bench.build(daemon)
        bench.prepare(daemon)
        for agent in bench.agents:
            figures.show_shape(agent, bench.measure(daemon, at_once(agent, 1)), bench.scale)
