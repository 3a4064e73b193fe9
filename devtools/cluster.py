"""A cluster on one machine. `./dev cluster` runs this."""

import argparse
import contextlib
import json
import random
import re
import secrets
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

from .daemon import Config, Daemon
from .host import RUNTIMES, Host, free_ports, local_host, wait_for
from .network import Place, Relay, bridged
from .services import PgBouncer, Postgres, Seaweed, why_no_cluster

NAMES = ("one", "two", "three")


class Node(Daemon):
    def __init__(self, cluster: "Cluster", number: int, place: Place) -> None:
        self.name, self.place, self.peer_port = NAMES[number], place, free_ports(1)[0]
        own = {
            "cluster.name": self.name,
            "cluster.listen": f"{place.ip}:{self.peer_port}",
            # Nodes on one machine must not share these.
            "first_uid": 1_910_000_000 + number * 2_000_000,
            "container.first_id": (1 << 30) + ((number + 1) << 27),
        }
        super().__init__(cluster.host, cluster.runtime, {**cluster.config, **own})
        self.wrapper = place.enter

    def command(self, arguments: str) -> str:
        config = "" if "--config" in arguments else f" --config {self.config_file()}"
        return super().command(arguments + config)

    def cli(self, arguments: str) -> str:
        return self.host.run(f"{self.wrapper} {self.command(arguments)}")

    def restart(self, config: Config) -> None:
        self.stop()
        self.config |= config
        self.start()

    def close(self) -> None:
        # One that has died has left its pager and its guests, which only a daemon removes.
        with contextlib.suppress(RuntimeError):
            if self.process and not self.process.is_running():
                self.restart({})
        super().close()

    def fetched(self) -> float:
        return sum(n for name, n in self.metrics().items() if name.startswith("fetched_bytes"))

    def pager_pid(self) -> int:
        listed = self.host.attempt(f"cat /sys/fs/cgroup/{{,*/}}{self.cgroup}-pager/cgroup.procs")
        (pid,) = set(map(int, listed.stdout.split()))
        return pid


class Cluster(Daemon):
    """Three nodes and both services, behind a port that gives each request to a random node.

    With `is_isolated`, each node has a network namespace, and the services a fourth. With a
    `seed`, the first node imports that stopped daemon's data. With `is_pooled`, which needs no
    namespaces, the nodes reach the database through PgBouncer.
    """

    def __init__(
        self,
        host: Host,
        runtime: str,
        config: Config | None = None,
        seed: Daemon | None = None,
        is_isolated: bool = True,
        is_pooled: bool = False,
    ) -> None:
        super().__init__(host, runtime, config)
        self.seed, self.is_isolated, self.is_pooled = seed, is_isolated, is_pooled
        self.members: list[Node] = []
        self._home: Node | None = None
        self._stack = contextlib.ExitStack()

    @property
    def nodes(self) -> list[Daemon]:
        return list(self.members)

    @property
    def first_uid(self) -> int:
        return (self._home or self.members[0]).first_uid

    def start(self, flags: str = "") -> Self:
        stack = self._stack
        places = [Place(self.host)] * 4
        if self.is_isolated:
            places = stack.enter_context(bridged(self.host, 4))
        self.s3 = Seaweed(places[0])
        stack.callback(self.s3.process.end, "KILL")
        self.database = Postgres(places[0])
        stack.callback(self.database.stop)
        self.s3.wait()
        self.config |= self.s3.config() | {"database_url": self.database.url}
        if self.is_pooled:
            pooler = PgBouncer(self.database, server_connections=4)
            stack.callback(pooler.process.end, "KILL")
            self.config["database_url"] = pooler.url
        self.config["encryption_key_file"] = str(key_file := self.host.new_path("key"))
        self.host.write(key_file, secrets.token_hex(32))
        self.config.setdefault("domain", f"sbx.localhost:{self.port}")
        # On one machine, a plain folder is a file system that all nodes share.
        if "volumes.folder" not in self.config:
            self.config["volumes.folder"] = str(folder := self.host.new_path("volumes"))
            self.host.run(f"mkdir -m 700 {folder}")
        self.members = [Node(self, number, place) for number, place in enumerate(places[1:])]
        for node in self.members:
            if self.is_isolated:
                stack.enter_context(Relay(node.port, lambda it=node: it.place.dial(it.port)))  # type: ignore[misc]
            stack.callback(node.close)
        self._start_nodes(flags)
        first, choice = self.members[0], random.Random(1).choice

        def dial() -> Any:
            node = choice([it for it in self.members if it.process and it.process.is_running()])
            return node.place.dial(node.port)

        stack.enter_context(Relay(self.port, dial, self._pin))
        self.env = {name: it.replace(first.url, self.url) for name, it in first.env.items()}
        self.api.headers["X-API-Key"] = self.env["E2B_API_KEY"]
        self.data_dir, self.process = first.data_dir, first.process
        return self

    def make_home(self, node: Node) -> None:
        """New sandboxes then start on this node, wherever they are asked for, and this object's
        folders, cgroups and metrics are that node's."""
        self._home, self.data_dir, self.process = node, node.data_dir, node.process

    def _pin(self, request: bytes) -> bytes:
        if not (self._home and re.match(rb"POST (/v2)?/sandboxes ", request)):
            return request
        return request.replace(b"\r\n", f"\r\nSandboxd-Node: {self._home.name}\r\n".encode(), 1)

    def _start_nodes(self, flags: str) -> None:
        first, *others = self.members
        if self.seed:
            first.copy_state_from(self.seed)
            first.cli("node import")
        # The others then take its `base`, and don't each build their own.
        first.start(flags)
        for node in others:
            self.host.run(f"mkdir {node.data_dir} && cp {first.data_dir}/api-key {node.data_dir}")
            node.launch(flags)
        for node in others:
            node.wait_until_ready()
        self.wait_for_states("ready", "ready", "ready")

    def close(self) -> None:
        self._stack.close()
        self.api.close()
        self.host.give_back_port(self.port)

    def command(self, arguments: str) -> str:
        return (self._home or self.members[0]).command(arguments)

    def config_file(self) -> str:
        return (self._home or self.members[0]).config_file()

    def logs(self) -> str:
        return "".join(f"-- {node.name}\n{node.logs()[-6000:]}" for node in self.members)

    def metrics(self) -> dict[str, float]:
        total: Counter[str] = Counter()
        for node in [self._home] if self._home else self.members:
            total.update(node.metrics())
        return dict(total)

    def settle(self, standbys: int | None = None) -> dict[str, float]:
        for node in self.members:
            node.settle(standbys)
        return self.metrics()

    def prepare(self, template: str) -> None:
        for node in self.members:
            node.prepare(template)

    def query(self, sql: str) -> list[list[str]]:
        return self.database.query(sql)

    @property
    def bucket_root(self) -> str:
        ((name,),) = self.query("SELECT value FROM secrets WHERE name = 'cluster'")
        return f"/{name}/{'v1' if self.host.runs_release else 'v2'}"

    def owner(self, sandbox_id: str) -> Node:
        ((name,),) = self.query(f"SELECT node FROM sandboxes WHERE id = '{sandbox_id}'")
        return self.members[NAMES.index(name)]

    def vmm_pid(self, sandbox_id: str) -> int:
        (pid,) = self.owner(sandbox_id).jailed_pids(self.slot_of(sandbox_id))
        return pid

    def listing(self) -> dict[str, dict[str, Any]]:
        # A node may be cut off, and the database's own place never is.
        enter = self.database.place.enter
        listed = json.loads(self.host.run(f"{enter} {self.command('node ls --json')}"))
        return {node["name"]: node for node in listed}

    def wait_for_states(self, *states: str) -> None:
        def are_there() -> bool:
            listing = self.listing()
            return tuple(listing.get(name, {}).get("state") for name in NAMES) == states

        wait_for(f"the nodes to be {states}", are_there, seconds=600)

    @contextlib.contextmanager
    def as_team(self, key: str) -> Iterator[None]:
        def use(key: str) -> None:
            self.env["E2B_API_KEY"] = self.api.headers["X-API-Key"] = key
            self.use()

        usual = self.env["E2B_API_KEY"]
        use(key)
        try:
            yield
        finally:
            use(usual)

    def revive(self) -> None:
        """Starts the nodes that have exited, as systemd would."""
        for node in self.members:
            if node.process and not node.process.is_running():
                node.stop()
                node.start()


@contextlib.contextmanager
def cluster_of(host: Host, runtime: str, config: Config, **options: Any) -> Iterator[Cluster]:
    """What needs the network is fetched outside the namespaces, by a daemon that is imported."""
    alone = {key: value for key, value in config.items() if not key.startswith("cluster.")}
    with Daemon(host, runtime, alone) as seed:
        pass
    with Cluster(host, runtime, config, seed, **options) as cluster:
        yield cluster


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev cluster", description=Cluster.__doc__)
    parser.add_argument("--runtime", default="qemu", choices=RUNTIMES)
    runtime = parser.parse_args().runtime
    if reason := why_no_cluster():
        parser.error(reason)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        local_host() as host,
        cluster_of(host, runtime, {}) as cluster,
    ):
        for name, value in cluster.env.items():
            print(f"export {name}={shlex.quote(value)}")
        for node in cluster.members:
            print(f"# The node {node.name} alone is at {node.url}, and logs to {node.log}")
        print(f"# To list them: sudo {cluster.members[0].wrapper} {cluster.command('node ls')}")
        print("# Ctrl-C stops it all, and removes its data.", flush=True)
        while True:
            time.sleep(1)
            cluster.revive()
    return 0


if __name__ == "__main__":
    sys.exit(main())
