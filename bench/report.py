"""What the benchmarks share in working out and printing their figures."""

import math
from collections.abc import Iterable

from devtools.host import Host, has_kvm

MIB = 1 << 20


def percentile(values: Iterable[float], percent: int) -> float:
    """By nearest rank."""
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]


def heading(title: str, host: Host, runtime: str) -> None:
    emulated = "EMULATED lab host" if host.is_lab else "KVM" if has_kvm() else "EMULATED CPU"
    if runtime == "container" and not host.is_lab:
        emulated = "native"
    print(f"\n== {title}: {runtime}, {emulated}, {host.run('nproc').strip()} cores", flush=True)


def line(label: str, value: str) -> None:
    print(f"{label:58}{value}", flush=True)


def kib_field(text: str, name: str) -> int:
    """In bytes, from a file such as /proc/meminfo."""
    return next(
        int(row.split()[1]) << 10 for row in text.splitlines() if row.startswith(f"{name}:")
    )
