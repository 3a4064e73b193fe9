"""Starts and stops a daemon, and looks at it from outside."""

import hashlib
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import httpx

import sandboxd

from .host import Host, Process, has_kvm, wait_for

Config = Mapping[str, Any]

#: With this, nothing that a guest sends leaves the machine.
NO_EGRESS: Config = {"egress.deny": ["0.0.0.0/0"]}
#: A name such as `python:3` is looked for on Docker Hub, which this puts at a closed port.
NO_DOCKER_HUB: Config = {"builds.mirrors": {"docker.io": "http://127.0.0.1:1"}}
#: A package cache keeps the index of Debian's testing past its week. The signature is checked.
CRIU_SOURCE: Config = {
    "container.criu_source": "deb [check-valid-until=no] http://deb.debian.org/debian forky main"
}
#: It too comes from Debian's testing.
BUILDAH_SOURCE: Config = {"builds.buildah_source": CRIU_SOURCE["container.criu_source"]}
#: The first release refuses the keys that start so.
NEWER_KEYS = ("builds.buildah_source", "volumes.", "browser.isolation", "encryption_key_file")
#: Under nested emulation, all is some ten times slower, and a second vCPU only adds to that.
LAB_CONFIG: Config = {
    "base.cpus": 1,
    "start.spare_slots": 4,
    "start.timeout_seconds": 300,
    "limits.queue_seconds": 300,
    "limits.memory_overcommit": 40,
    "builds.ready_seconds": 1800,
    "browser.cpus": 1,
    "browser.memory_mib": 2048,
}
TRUST = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")


def toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {toml(item)}' for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


class Daemon:
    """`config` has dotted keys, such as `{"base.cpus": 2}`."""

    def __init__(
        self, host: Host, runtime: str, config: Config | None = None, data_dir: Path | None = None
    ) -> None:
        self.host = host
        self.runtime = runtime
        usual = {**NO_EGRESS, **NO_DOCKER_HUB, **CRIU_SOURCE, **(LAB_CONFIG if host.is_lab else {})}
        # Tests reach daemons in namespaces and in the lab host, where they aren't on loopback.
        self.config = {**usual, "tls.allow_http": True, **(config or {})}
        self.data_dir = data_dir or host.new_path("data")
        self.log: Path | None = host.new_path("log")
        self.port = host.take_port()
        self.url = f"http://127.0.0.1:{self.port}"
        #: Goes before the daemon's command line, and where it listens if not at `url`.
        self.wrapper = ""
        self.listen = f"{host.listen_ip}:{self.port}"
        self.env: dict[str, str] = {}
        self.trust: dict[str, str] = {}
        self.api = httpx.Client(base_url=self.url, timeout=600, trust_env=False)
        self.process: Process | None = None

    @property
    def has_vms(self) -> bool:
        return self.runtime != "container"

    @property
    def has_browser_vms(self) -> bool:
        has_kvm_guests = self.has_vms and (self.host.is_lab or has_kvm())
        isolation = self.config.get("browser.isolation", "vm" if has_kvm_guests else "jail")
        return bool(isolation == "vm")

    @property
    def has_served(self) -> bool:
        return bool(self.env)

    @property
    def first_uid(self) -> int:
        return int(self.config.get("first_uid", 1_900_000_000))

    @property
    def nodes(self) -> list["Daemon"]:
        return [self]

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def command(self, arguments: str) -> str:
        data_dir = shlex.quote(str(self.data_dir))
        return f"{shlex.quote(str(self.host.binary))} {arguments} --data-dir {data_dir}"

    def config_file(self) -> str:
        path = self.host.new_path("config")
        config = {**BUILDAH_SOURCE, **self.config}
        if self.host.runs_release:
            config = {key: it for key, it in config.items() if not key.startswith(NEWER_KEYS)}
        self.host.write(path, "".join(f"{k} = {toml(v)}\n" for k, v in config.items()))
        return str(path)

    def host_options(self) -> str:
        paths = ["--config", self.config_file(), "--cache-dir", str(self.host.image_cache)]
        return f"--runtime {self.runtime} {shlex.join(paths)}"

    def serve_command(self, flags: str = "") -> str:
        return self.command(f"serve --listen {self.listen} {self.host_options()} {flags}")

    def fetch(self, flags: str = "") -> None:
        """Fills the cache, so that it can start where there is no network."""
        self.host.run(self.command(f"prepare {self.host_options()} {flags}"))

    @property
    def for_sdk(self) -> sandboxd.Daemon:
        return sandboxd.Daemon(self.url, self.env["E2B_API_KEY"])

    def launch(self, flags: str = "") -> Process:
        self.process = Process(self.host, f"{self.wrapper} {self.serve_command(flags)}", self.log)
        return self.process

    def start(self, flags: str = "") -> Self:
        self.launch(flags)
        return self.wait_until_ready()

    def is_running(self) -> bool:
        return bool(self.process and self.process.is_running())

    def wait_until_ready(self) -> Self:
        def is_ready() -> bool:
            if not self.is_running():
                raise RuntimeError(f"the daemon exited:\n{self.logs()}")
            try:
                return self.api.get("/health", timeout=5).is_success
            except httpx.TransportError:
                return False

        wait_for("the daemon", is_ready, seconds=1800)
        if not self.env:
            exports = shlex.split(self.host.run(self.command("env")))
            self.env = dict(word.split("=", 1) for word in exports if word != "export")
            # They name files of the daemon's host, which this process must not come to depend on.
            self.trust = {name: self.env.pop(name) for name in TRUST if name in self.env}
            self.api.headers["X-API-Key"] = self.env["E2B_API_KEY"]
        return self

    def stop(self, signal: str = "TERM") -> int:
        assert self.process
        return self.process.end(signal)

    def close(self) -> None:
        if self.process:
            self.stop()
            if self.config.get("pool.tiers"):
                *tiers, _ = self.pool()["tiers"]
                self.host.run(shlex.join(["rm", "-rf", *(tier["folder"] for tier in tiers)]))
        self.api.close()
        self.host.give_back_port(self.port)

    def use(self) -> None:
        """Points E2B's clients in this process at the daemon."""
        os.environ.update(self.env)
        if "127.0.0.1" not in (direct := os.environ.get("no_proxy", "")):
            os.environ["no_proxy"] = f"127.0.0.1,{direct}"

    def logs(self) -> str:
        return self.host.read(self.log) if self.log else ""

    def copy_state_from(self, other: "Daemon") -> None:
        """Takes a stopped daemon's database and templates, which spares a boot."""
        source, target = shlex.quote(str(other.data_dir)), shlex.quote(str(self.data_dir))
        self.host.run(
            f"mkdir {target} && cp -al {source}/templates {target} "
            f"&& cp -a {source}/sandboxd.db* {source}/api-key {target} "
            # The first release has none.
            f"&& find {source} -maxdepth 1 -name encryption-key -exec cp -at {target} {{}} +"
        )

    def metrics(self) -> dict[str, float]:
        lines = self.api.get("/metrics").raise_for_status().text.splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("sandboxd_"): float(value) for name, value in pairs}

    def settle(self, standbys: int | None = None) -> dict[str, float]:
        """Waits until no slot is being built, cleaned or warmed, and returns the metrics."""
        wanted = self.config.get("start.standbys", 2) if standbys is None else standbys

        def settled() -> dict[str, float] | None:
            now = self.metrics()
            vms = now["standbys"] + now["sandboxes"] + now["browsers"] * self.has_browser_vms
            at_rest = now["slots"] == now["ready_slots"] + vms
            return now if at_rest and now["standbys"] == wanted else None

        return wait_for("the daemon to settle", settled, seconds=600)

    def memory(self, sandbox_id: str) -> dict[str, int]:
        reply = self.api.get(f"/sandboxd/v1/sandboxes/{sandbox_id}/memory").raise_for_status()
        return dict(reply.json())

    def pool(self) -> dict[str, Any]:
        command = self.command(f"pool --json --config {self.config_file()}")
        return dict(json.loads(self.host.run(command)))

    def kill_all(self) -> None:
        """Removes all that the first team has: sandboxes, snapshots, templates and volumes."""
        while sandboxes := self.api.get("/v2/sandboxes").raise_for_status().json():
            for listed in sandboxes:
                self.api.delete(f"/sandboxes/{listed['sandboxID']}")
        for listed in self.api.get("/snapshots").json():
            self.api.delete(f"/templates/{listed['snapshotID']}")
        for listed in self.api.get("/templates").json():
            self.api.delete(f"/templates/{listed['templateID']}")
        # The first release has no volumes.
        volumes = self.api.get("/volumes")
        for listed in volumes.json() if volumes.is_success else []:
            self.api.delete(f"/volumes/{listed['volumeID']}")
        self.api.delete("/sandboxd/v1/build-cache")

    def prepare(self, template: str) -> None:
        reply = self.api.post(f"/sandboxd/v1/templates/{template}/prepare", timeout=None)
        if reply.is_error:
            raise RuntimeError(f"preparing {template}: {reply.text}")

    @property
    def cgroup(self) -> str:
        """The name of its top-level cgroups."""
        return "sandboxd-" + hashlib.sha256(bytes(self.data_dir / "slots")).hexdigest()[:12]

    def cgroup_folders(self, below: str = "") -> str:
        """A shell pattern that matches on v2 and on hybrid hosts."""
        return f"/sys/fs/cgroup/{{,*/}}{self.cgroup}/{below}"

    def process_lists(self, slot: str = "slot-*") -> str:
        """A shell pattern for the files that list VMMs, supervisors and jailers."""
        if not self.has_vms:
            # Only v2 has a container in a group of its own.
            return f"/sys/fs/cgroup/{{,unified/}}{self.cgroup}/{slot}/cgroup.procs"
        return f"{self.cgroup_folders(slot)}/cgroup.procs"

    def jailed_pids(self, slot: str = "slot-*") -> set[int]:
        return set(map(int, self.host.attempt(f"cat {self.process_lists(slot)}").stdout.split()))

    def query(self, sql: str) -> list[list[str]]:
        script = (
            "import sqlite3, sys\n"
            "database = sqlite3.connect(sys.argv[1], isolation_level=None)\n"
            "for row in database.execute(sys.argv[2]): print(*row, sep='|')"
        )
        words = ["python3", "-Sc", script, str(self.data_dir / "sandboxd.db"), sql]
        return [line.split("|") for line in self.host.run(shlex.join(words)).splitlines()]

    def owner(self, sandbox_id: str) -> "Daemon":
        return self

    def slot_of(self, sandbox_id: str) -> str:
        return "slot-" + self.query(f"SELECT slot FROM sandboxes WHERE id = '{sandbox_id}'")[0][0]

    def egress_pids(self) -> list[int]:
        """One for each team that has had a guest lately, and a spare. The oldest comes first."""
        assert self.process
        rows = self.host.run(f"ps --ppid {self.process.pid} --sort=start_time -o pid=,args=")
        return [int(row.split()[0]) for row in rows.splitlines() if "sandboxd egress" in row]

    def volume_server_pids(self) -> set[int]:
        lists = f"/sys/fs/cgroup/{{,*/}}{self.cgroup}-volumes/cgroup.procs"
        return set(map(int, self.host.attempt(f"cat {lists}").stdout.split()))

    def vmm_pid(self, sandbox_id: str) -> int:
        (pid,) = self.jailed_pids(self.slot_of(sandbox_id))
        return pid
