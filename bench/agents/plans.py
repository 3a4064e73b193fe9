"""What is compared, and under which arrivals."""

import random
from dataclasses import dataclass

from devtools.daemon import Config

from .traces import template_of

BASELINE, LAZY, OURS, SLEEP = "baseline", "lazy baseline", "sandboxd", "+ sleep"
MIXES = ["steady", "bursty", "overcommitted"]

_BASELINE: Config = {
    "start.restore": "copy",
    "start.root": "block",
    "start.spare_slots": 0,
    "sleep.enabled": False,
    "browser.agents": 1,
    "browser.retire_agents": 1,
}
#: From the baseline, each step has one technique more.
SETUPS: dict[str, Config] = {
    BASELINE: _BASELINE,
    LAZY: {**_BASELINE, "start.restore": "lazy"},
    "+ reused jails": (_jails := {**_BASELINE, "start.spare_slots": 16}),
    "+ mapped memory": (_mapped := {**_jails, "start.restore": "mmap"}),
    "+ pmem and O_DIRECT": {**_mapped, "start.root": "pmem"},
    OURS: {"start.spare_slots": 16},
    SLEEP: {"start.spare_slots": 16, "sleep.idle_seconds": 0.25},
}


@dataclass
class Plan:
    #: Each is a delay in seconds, and an agent.
    arrivals: list[tuple[float, str]]
    rounds: int
    #: These run first, untimed, so that the page cache is warm.
    warm_up: list[str]


def at_once(agent: str, count: int, rounds: int = 1) -> Plan:
    return Plan([(0, agent)] * count, rounds, [agent])


def mix(kind: str, agents: list[str], count: int, scale: float) -> Plan:
    """With as many of one agent as of another."""
    chance = random.Random(1)
    order = [agents[number % len(agents)] for number in range(count)]
    chance.shuffle(order)
    span = max(600 * scale, 90)
    delays = {
        "steady": sorted(chance.uniform(0, span) for _ in order),
        "bursty": [span / 3 * (3 * number // count) for number in range(count)],
        "overcommitted": [0.0] * count,
    }
    one_of_each = {template_of(agent, scale): agent for agent in reversed(agents)}
    return Plan(list(zip(delays[kind], order, strict=True)), 1, list(one_of_each.values()))
