"""Turns the driver's samples into tables."""

import math
from itertools import pairwise
from typing import Any

from ..report import MIB, line, percentile
from .plans import BASELINE, LAZY, MIXES, OURS, SLEEP
from .traces import TRACES

#: What the driver printed, by the set-up's name.
Trial = dict[str, Any]


def peak(found: Any) -> float:
    return float(max(used for _, used in found["memory"]) / MIB)


def memory_time(found: Any) -> float:
    """In GiB seconds."""
    steps = pairwise([(0, 0), *found["memory"]])
    return float(sum((end - began) * used for (began, _), (end, used) in steps) / (1 << 30))


def times(found: Any, until: str, agent: str | None = None) -> list[float]:
    return [run[until] for run in found["runs"] if until in run and agent in (None, run["agent"])]


def seconds(found: Any, until: str, percent: int, agent: str | None = None) -> float:
    return percentile(times(found, until, agent) or [math.nan], percent)


def failures(found: Any) -> list[str]:
    return [run["failure"] for run in found["runs"] if "failure" in run]


def most_at_once(found: Any) -> int:
    """How many were under way at the same time, from their create to their answer."""
    spans = [(run["create"], run["end"]) for run in found["runs"]]
    return max(sum(began <= at < ended for began, ended in spans) for at, _ in spans)


def change(label: str, values: dict[str, float]) -> None:
    """Against the better baseline."""
    name = min((BASELINE, LAZY), key=lambda name: values.get(name, math.inf))
    best, ours = values[name], values[OURS]
    line(f"  {label}", f"{best:8.2f} ->{ours:8.2f}{ours / best - 1:+7.0%}  against the {name}")


def show(title: str, trial: Trial) -> None:
    count = len(next(iter(trial.values()))["runs"])
    line(
        f"\n{title}: {count} agents in all; s",
        "start p50   p99  end p50   p99  peak MiB   GiB*s  CPU s  failed",
    )
    for name, found in trial.items():
        failed = failures(found)
        cells = [seconds(found, until, p) for until in ("start", "end") for p in (50, 99)]
        cells += [peak(found), memory_time(found), found["cpu"], len(failed)]
        line(f"  {name}", "{:9.2f}{:6.2f}{:9.1f}{:6.1f}{:10.0f}{:8.1f}{:7.1f}{:8}".format(*cells))
        if failed:
            line("    its first failure", failed[0])
    # An agent that fails takes less memory, and has no time.
    if not {BASELINE, OURS} <= set(trial) or any(map(failures, trial.values())):
        return
    change("start, p50, s", {name: seconds(it, "start", 50) for name, it in trial.items()})
    change("peak memory, MiB", {name: peak(it) for name, it in trial.items()})
    change("memory * time, GiB*s", {name: memory_time(it) for name, it in trial.items()})
    if SLEEP in trial:
        sleeping = {name: memory_time(it) for name, it in trial.items()}
        change("  with sleep", sleeping | {OURS: sleeping[SLEEP]})
        awake, asleep = (seconds(trial[name], "end", 99) for name in (OURS, SLEEP))
        line(
            "  end, p99, s, from no sleep to sleep",
            f"{awake:8.2f} ->{asleep:8.2f}{asleep / awake - 1:+7.0%}",
        )
    agents = {run["agent"] for found in trial.values() for run in found["runs"]}
    for agent in sorted(agents, key=list(TRACES).index) if title in MIXES else []:
        ends = {name: seconds(found, "end", 99, agent) for name, found in trial.items()}
        change(f"{agent}: end, p99, s", ends)


def show_shape(agent: str, found: Any, scale: float) -> None:
    """Its memory is what came on top of the files that its warm-up has left cached."""
    own = peak(found) - found["idle"] / MIB
    here = f"{seconds(found, 'end', 50):.1f} s, {own:.0f} MiB, {found['cpu']:.1f} CPU s"
    paper = "{} s, {} MB, {} CPU s".format(*TRACES[agent]["paper"])
    line(f"{agent} alone, at scale {scale}", f"{here}; in the paper, {paper}")
