"""A fork between two lab hosts over Soft-RoCE, against one over TCP. Soft-RoCE is the kernel's
emulation of a card, so its work falls on the same emulated CPUs."""

import argparse
import time
from statistics import median

from devtools.host import Host
from devtools.lab_pair import LabNode, Pair, lab_pair

from .cluster import fork, start
from .report import MIB, heading, line

DATA_MIB = 32


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3)


def daemon_seconds(node: LabNode) -> float:
    assert node.process
    return node.host.cpu_seconds(node.process.pid)


def measure(pair: Pair, source: str) -> tuple[float, ...]:
    one, two = pair.one, pair.two
    two.set_rdma_link(source == "rdma")
    parent = start(one)
    parent.run(f"head -c {DATA_MIB}M /dev/urandom > /dev/shm/data")
    fetched, began = two.fetched(source), time.perf_counter()
    (child,) = fork(parent, two)
    child.run("/bin/true", shell=False)
    started, used = time.perf_counter() - began, daemon_seconds(one)
    began = time.perf_counter()
    child.run("cat /dev/shm/data > /dev/null")
    read, used = time.perf_counter() - began, daemon_seconds(one) - used
    fetched = two.fetched(source) - fetched
    child.kill()
    parent.kill()
    return started, read, used, fetched / MIB


def compare(pair: Pair, rounds: int) -> None:
    samples = [[measure(pair, source) for source in ("node", "rdma")] for _ in range(rounds)]
    tcp, rdma = (
        [median(it) for it in zip(*rows, strict=True)] for rows in zip(*samples, strict=True)
    )
    line("p50", "     TCP    RDMA   ratio")
    labels = (
        "s from the fork to the end of /bin/true",
        f"s to read {DATA_MIB} MiB",
        "s of CPU that the parent's daemon takes for that",
        "MiB fetched that way",
    )
    for label, by_tcp, by_rdma in zip(labels, tcp, rdma, strict=True):
        line(f"  {label}", f"{by_tcp:8.2f}{by_rdma:8.2f}{by_rdma / by_tcp:8.2f}")


def run(_: Host, runtime: str, options: argparse.Namespace) -> None:
    with lab_pair() as pair:
        heading("rdma", pair.one.host, runtime)
        compare(pair, options.rounds)
