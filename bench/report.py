"""What the benchmarks share in working out their figures, and in printing and keeping them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from devtools.host import Host, has_kvm

MIB = 1 << 20


@dataclass
class Section:
    """What one benchmark has found on one runtime."""

    title: str
    method: str = ""
    #: As they were printed.
    lines: list[str] = field(default_factory=list)
    #: The numbers of each line that has some, with its label.
    figures: list[tuple[str, list[float]]] = field(default_factory=list)
    #: Its samples, if it has plots.
    data: dict[str, Any] = field(default_factory=dict)


SECTIONS: list[Section] = []


def percentile(values: Iterable[float], percent: int) -> float:
    """By nearest rank."""
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]


def heading(title: str, host: Host, runtime: str) -> Section:
    emulated = "EMULATED lab host" if host.is_lab else "KVM" if has_kvm() else "EMULATED CPU"
    if runtime == "container" and not host.is_lab:
        emulated = "native"
    SECTIONS.append(Section(f"{title}: {runtime}, {emulated}, {host.run('nproc').strip()} cores"))
    print(f"\n== {SECTIONS[-1].title}", flush=True)
    return SECTIONS[-1]


def line(label: str, value: str) -> None:
    if numbers := [float(it) for it in re.findall(r"(?<![\w.])[-+]?\d+(?:\.\d+)?", value)]:
        SECTIONS[-1].figures.append((label.strip(), numbers))
    gap, text = ("\n", label[1:]) if label.startswith("\n") else ("", label)
    SECTIONS[-1].lines.append(f"{gap}{text:58}{value}".rstrip())
    print(SECTIONS[-1].lines[-1], flush=True)


def kib_field(text: str, name: str) -> int:
    """In bytes, from a file such as /proc/meminfo."""
    return next(
        int(row.split()[1]) << 10 for row in text.splitlines() if row.startswith(f"{name}:")
    )
