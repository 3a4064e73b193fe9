"""A fork onto another node, against a local one and against copying first; and what a second hop
costs a request."""

import argparse
import json
import time
from pathlib import Path
from statistics import median

from devtools.cluster import Cluster, Node, cluster_of
from devtools.daemon import Daemon
from devtools.host import Host, wait_for
from devtools.lab_pair import LabNode

from .client import Session, call
from .report import MIB, heading, line

DATA_MIB, MEMORY_MIB = 512, 1280
CONFIG = {"start.standbys": 0, "base.memory_mib": MEMORY_MIB, "cluster.keep_deleted_seconds": 0}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--children", type=int, default=20)
    parser.add_argument(
        "--mbit", type=int, action="append", help="the link's speed; default: 0 (no limit) and 1000"
    )


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("cluster", host, runtime)
    if host.is_lab:
        return line("skipped: the lab host is too slow for a cluster", "")
    with cluster_of(host, runtime, CONFIG) as cluster:
        one, _, three = cluster.members
        three.restart({"cluster.fetch": "first"})
        undurable = "SELECT 1 FROM parcels WHERE NOT is_durable"
        wait_for("the template's upload", lambda: not cluster.query(undurable))
        for megabits in options.mbit or (0, 1000):
            one.place.limit(megabits)
            compare_forks(cluster, megabits, options.rounds)
        one.place.limit(None)
        if options.children:
            measure_children(cluster, options.children)
        measure_hop(cluster)


def session_at(node: Daemon, created: dict[str, object] | None = None) -> Session:
    session = Session(node.port, node.env["E2B_API_KEY"])
    session.created = created or {}
    return session


def start(node: Node | LabNode) -> Session:
    body, pin = {"templateID": "base", "timeout": 86400}, {"Sandboxd-Node": node.name}
    return session_at(node, node.api.post("/v2/sandboxes", json=body, headers=pin).json())


def fork(parent: Session, node: Node | LabNode, count: int = 1) -> list[Session]:
    path, body = f"/sandboxes/{parent.created['sandboxID']}/fork", json.dumps({"count": count})
    headers = {"x_api_key": parent.key, "sandboxd_node": node.name}
    forks = json.loads(call(parent.connection, "POST", path, body.encode(), **headers))
    return [session_at(node, child["sandbox"]) for child in forks]


def received(node: Node) -> int:
    """By its network card, so with all that TLS, TCP and the database add."""
    assert node.place.holder
    rows = Path(f"/proc/{node.place.holder.pid}/net/dev").read_text().splitlines()
    return next(int(row.split(":")[1].split()[0]) for row in rows if "eth0:" in row)


def wait_until_clean(cluster: Cluster) -> None:
    """So that no fork finds pages that an earlier one has stored or fetched."""
    folders = " ".join(
        f"{it.data_dir}/snapshots {it.data_dir}/cluster/files" for it in cluster.nodes
    )
    script = f"find {folders} -path '*/packs/*' -o -type f -size +9M -links 1 ! -name '*.tables'"
    wait_for("the last snapshot to go", lambda: not cluster.host.attempt(script).stdout)
    cluster.settle()


def new_parent(cluster: Cluster) -> Session:
    """A parent keeps the pages that it has saved, so each fork gets a new one."""
    wait_until_clean(cluster)
    parent = start(cluster.members[0])
    parent.run(f"head -c {DATA_MIB}M /dev/urandom > /dev/shm/data")
    return parent


def compare_forks(cluster: Cluster, megabits: int, rounds: int) -> None:
    one = cluster.members[0]
    ways = dict(zip(("local", "on demand", "copied first"), cluster.members, strict=True))
    samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in ways}

    def saving() -> float:
        return one.metrics().get('save_seconds_sum{phase="total"}', 0)

    for _ in range(rounds):
        for name, node in ways.items():
            parent = new_parent(cluster)
            saved, bytes_before, began = saving(), received(node), time.perf_counter()
            (child,) = fork(parent, node)
            child.run("/bin/true", shell=False)
            took, moved = time.perf_counter() - began, received(node) - bytes_before
            samples[name].append((took, took - (saving() - saved), moved))
            child.kill()
            parent.kill()

    link = f"{megabits} Mbit/s" if megabits else "no limit"
    line(
        f"\nfork to the end of /bin/true; link: {link}; p50",
        "      ms  after the snapshot  MiB moved",
    )
    p50 = {name: [median(it) for it in zip(*rows, strict=True)] for name, rows in samples.items()}
    for name, (took, rest, size) in p50.items():
        line(f"  {name}", f"{took * 1000:8.0f}{rest * 1000:20.0f}{size / MIB:11.1f}")
    local, lazy, copied = p50.values()
    line("on demand / local", f"{lazy[0] / local[0]:8.2f}{lazy[1] / local[1]:20.2f}")
    line("copied first / on demand", f"{copied[0] / lazy[0]:8.2f}{copied[1] / lazy[1]:20.2f}")
    line(f"moved on demand, of {DATA_MIB} MiB", f"{lazy[2] / MIB / DATA_MIB:8.1%}")


def measure_children(cluster: Cluster, count: int) -> None:
    one, two, _ = cluster.members
    parent = new_parent(cluster)
    before, children = received(two), fork(parent, two, count)
    for child in children:
        child.run("cat /dev/shm/data > /dev/null")
    moved, stored = received(two) - before, one.pool()["snapshots"]["storedBytes"]
    line(f"\n{count} children on one node, each reading all the data", "")
    line("  received / the snapshot's size", f"{moved / MIB:.0f} / {stored / MIB:.0f} MiB")
    for session in (*children, parent):
        session.kill()


def measure_hop(cluster: Cluster) -> None:
    one, two, _ = cluster.members
    wait_until_clean(cluster)
    owner = start(one)
    times: dict[Session, list[float]] = {owner: [], session_at(two, owner.created): []}
    for _ in range(200):
        for session, samples in times.items():
            began = time.perf_counter()
            sandbox = session.created["sandboxID"]
            call(session.connection, "GET", "/health", e2b_sandbox_id=sandbox)
            samples.append(time.perf_counter() - began)
    direct, relayed = (median(samples) * 1000 for samples in times.values())
    line("\na request to a guest, at its node and at another", f"{direct:.2f} and {relayed:.2f} ms")
    owner.kill()
