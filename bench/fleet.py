"""What a cluster costs its database as it grows. Real schedulers with fake VMs run in one process,
behind PgBouncer, against a PostgreSQL that syncs its commits. All share this machine's cores."""

import argparse
import json
import resource
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any

from devtools.host import BINARY, Host
from devtools.network import Place
from devtools.services import PgBouncer, Postgres, Seaweed

from .report import heading, line, percentile

#: On each node. Each paused sandbox has a snapshot of four files, which the bucket alone has.
RUNNING, PAUSED = 50, 200
RATE, CLIENTS = 100, 32
STORED = """
BEGIN;
CREATE TEMPORARY TABLE copies AS SELECT sandboxes.* FROM (SELECT MIN(id) AS first FROM sandboxes
    GROUP BY node) AS firsts JOIN sandboxes ON id = first, generate_series(1, {count});
UPDATE copies SET id = md5(random()::TEXT), snapshot_id = gen_random_uuid(), snapshot_is_own = TRUE,
    paused = '{{"at":"2020-01-01T00:00:00Z","cause":"owner","keep":"memory","fault":null}}';
INSERT INTO parcels SELECT snapshot_id, team_id, build_id, TRUE, TRUE FROM copies;
INSERT INTO files SELECT snapshot_id || n, snapshot_id || n, '{{}}', TRUE
    FROM copies, generate_series(1, 4) AS n;
INSERT INTO file_sizes SELECT id, 1 FROM files;
INSERT INTO parcel_files SELECT snapshot_id, n, snapshot_id || n
    FROM copies, generate_series(1, 4) AS n;
INSERT INTO sandboxes SELECT * FROM copies;
INSERT INTO sandbox_deadlines SELECT id, epoch, NULL, node FROM copies;
COMMIT;
VACUUM ANALYZE;
CHECKPOINT;
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=int, action="append", help="default: 10 and 200")
    parser.add_argument("--seconds", type=int, default=60, help="for each of the measurements")


class Fleet:
    def __init__(
        self, database: Postgres, pooler: PgBouncer, nodes: "subprocess.Popen[str]"
    ) -> None:
        self.database, self.pooler, self.nodes = database, pooler, nodes

    def ask(self, command: str = "") -> Any:
        assert self.nodes.stdin
        assert self.nodes.stdout
        if command:
            print(command, file=self.nodes.stdin, flush=True)
        return json.loads(self.nodes.stdout.readline())

    def cpu_seconds(self) -> list[float]:
        """Of the database, the pooler and the nodes."""
        pids = (self.pooler.process.pid, self.nodes.pid)
        return [self.database.cpu_seconds(), *map(self.database.place.host.cpu_seconds, pids)]

    def cores_during(
        self, seconds: int, clients: int, gap_millis: int
    ) -> tuple[list[float], list[float]]:
        """Also returns how long each create took."""
        before, began = self.cpu_seconds(), time.perf_counter()
        millis = self.ask(f"churn {seconds} {clients} {gap_millis}")["millis"]
        time.sleep(max(0, began + seconds - time.perf_counter()))
        took, after = time.perf_counter() - began, self.cpu_seconds()
        return [(now - was) / took for was, now in zip(before, after, strict=True)], millis


@contextmanager
def fleet_of(host: Host, count: int, s3: Seaweed) -> Iterator[Fleet]:
    with ExitStack() as stack:
        database = Postgres(Place(host), flags="-c shared_buffers=1GB")
        stack.callback(database.stop)
        pooler = PgBouncer(database, server_connections=16)
        stack.callback(pooler.process.end, "KILL")
        bucket = {f"AWS_{key.removeprefix('s3.').upper()}": it for key, it in s3.config().items()}
        command = [str(BINARY.with_name("sandboxd-fleet")), pooler.url, str(host.new_path("fleet"))]
        pipe = subprocess.PIPE
        nodes = subprocess.Popen(
            [*command, str(count)], stdin=pipe, stdout=pipe, text=True, env=bucket
        )
        fleet = Fleet(database, pooler, stack.enter_context(nodes))
        fleet.ask()
        yield fleet


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("fleet", host, runtime)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    s3, costs = Seaweed(Place(host)), []
    try:
        s3.wait()
        for count in sorted(options.nodes or (10, 200)):
            with fleet_of(host, count, s3) as fleet:
                costs.append(measure(fleet, count, options.seconds))
    finally:
        s3.process.end("KILL")
    idle, create = (large / small for small, large in zip(costs[0], costs[-1], strict=True))
    line("\nthe largest / the smallest: an idle node, and a create", f"{idle:.2f} and {create:.2f}")


def measure(fleet: Fleet, count: int, seconds: int) -> tuple[float, float]:
    line(f"\n{count} nodes, each with {RUNNING} running and {PAUSED} paused sandboxes", "")
    fleet.ask(f"run {RUNNING}")
    fleet.database.query(STORED.format(count=PAUSED))
    # Each connection plans its statements, and each node counts its new sandboxes.
    fleet.cores_during(15, 0, 0)
    idle, _ = fleet.cores_during(seconds, 0, 0)
    per_node = idle[0] / count * 1000
    line("  the database's CPU for each idle node", f"{per_node:.2f} ms/s")

    steady, millis = fleet.cores_during(seconds, CLIENTS, 1000 * CLIENTS // RATE)
    per_create = (steady[0] - idle[0]) * seconds / len(millis) * 1000
    line(f"  for a create and its kill, at {RATE} a second", f"{per_create:.2f} ms")
    line(
        "  a create's time; p50 and p99",
        f"{median(millis):.1f} and {percentile(millis, 99):.1f} ms",
    )

    busy, millis = fleet.cores_during(seconds := max(1, seconds // 3), CLIENTS, 0)
    line(
        f"  creates a second, with {CLIENTS} clients that never wait",
        f"{len(millis) / seconds:.0f}",
    )
    line(
        "  the database's CPU for each of those",
        f"{(busy[0] - idle[0]) * seconds / len(millis) * 1000:.2f} ms",
    )
    line("  cores of the database, the pooler and the nodes", ", ".join(f"{it:.2f}" for it in busy))
    totals = fleet.database.query("SELECT SUM(sandboxes), SUM(stored) FROM team_counts")
    assert totals == [[str(count * RUNNING), str(count * PAUSED)]], totals
    return per_node, per_create
