"""The first release, whose stored data every later one must open.

Run as a program, it has that release store things, and writes the small part of them that
`tests/fixtures/format-1` keeps.
"""

import json
import re
import subprocess
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from e2b import Sandbox, Template

from .cluster import Cluster, cluster_of
from .daemon import Daemon
from .host import BINARY, CHECKOUT, DEV_CACHE, IMAGE_CACHE, Host, local_host, wait_for

COMMIT = "34ca247"
FIXTURES = CHECKOUT / "tests/fixtures/format-1"
#: It counts in its memory alone, and answers on a pipe.
COUNTER = """
mkfifo ask answer; count=41; secret=in-memory-$((6 * 7))
while read < ask; do count=$((count + 1)); echo $secret $count > answer; done
"""
ASK = "echo > ask; cat answer"
TIMEOUT = 600


@dataclass(frozen=True)
class Stored:
    """Each of these has the file `note`. All but the first two have the counter running."""

    template: str
    paused_without_memory: str
    snapshot: str
    paused: str
    running: str


def binary() -> Path:
    """It is built from git once, and cached."""
    program = DEV_CACHE / f"release-{COMMIT}/sandboxd"
    if not program.exists():
        program.parent.mkdir(exist_ok=True)
        with TemporaryDirectory(dir=program.parent) as scratch:
            build(Path(scratch)).rename(program)
    return program


def build(scratch: Path) -> Path:
    (sources := scratch / "sources").mkdir()
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", COMMIT])
    # Cargo tells this code from today's only by its files' times, so they must be the newest.
    subprocess.run(["tar", "--touch", "-xC", sources], input=archive, check=True)
    # For the same reason it gets a copy of today's compiled libraries, and not the folder itself.
    (target := scratch / "target").mkdir()
    subprocess.run(["cp", "-a", BINARY.parent, BINARY.parents[1] / "agent", target], check=True)
    command = ["cargo", "build", "--release", "--locked", "--package=sandboxd"]
    # Its own crates build several times sooner unoptimized, and it stores the same.
    for manifest in sources.glob("*/**/Cargo.toml"):
        name = tomllib.loads(manifest.read_text())["package"]["name"]
        command.append(f"--config=profile.release.package.{name}.opt-level=0")
    subprocess.run([*command, "--target-dir", target], cwd=sources, check=True)
    return target / "release/sandboxd"


def prepare(program: Path | None = None) -> None:
    """Puts the release's own `base` in the cache."""
    command = [str(program or binary()), "prepare", "--runtime=qemu", f"--cache-dir={IMAGE_CACHE}"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


@contextmanager
def released(host: Host, program: Path | None = None) -> Iterator[None]:
    """Daemons that start meanwhile are the release's."""
    todays, host.binary = host.binary, host.take_program(program or binary())
    host.runs_release = True
    try:
        yield
    finally:
        host.binary, host.runs_release = todays, False


def store(daemon: Daemon) -> Stored:
    daemon.use()
    recipe = Template().from_template("base").set_envs({"FROM": "the-template"})
    Template.build(
        recipe.run_cmd("echo on-disk-$((6 * 7)) > ~/note"), "app:v1", cpu_count=1, memory_mb=512
    )

    def create(template: str) -> Sandbox:
        return Sandbox.create(template, timeout=7200, envs={"KEY": "välue"}, metadata={"a": "it's"})

    cold, paused = create("app:v1"), create("app:v1")
    cold.pause(keep_memory=False)
    paused.commands.run(f"exec bash -c '{COUNTER}'", background=True, timeout=0).disconnect()
    paused.commands.run("until test -e answer; do sleep 0.1; done; cp note copy", timeout=TIMEOUT)
    snapshot = paused.create_snapshot(name="saved").snapshot_id
    paused.pause()
    return Stored(
        "app:v1", cold.sandbox_id, snapshot, paused.sandbox_id, create(snapshot).sandbox_id
    )


def pack(name: str, daemon: Daemon, stored: Stored) -> None:
    """The templates' own files have hundreds of megabytes, so only their descriptions are kept."""
    folder = daemon.data_dir
    (folder / "stored.json").write_text(json.dumps(asdict(stored)))
    names = [
        "stored.json",
        "api-key",
        "snapshots",
        "sandboxd.db*",
        "templates/*/*.json",
        "cluster.sql",
        "bucket",
    ]
    paths = [str(path.relative_to(folder)) for name in names for path in folder.glob(name)]
    tar = ["tar", "--sparse", "--use-compress-program=zstd -19 --long", "-C", str(folder), "-cf"]
    subprocess.run([*tar, FIXTURES / f"{name}.tar.zst", *paths], check=True)


def export_services(cluster: Cluster, stored: Stored) -> Daemon:
    """Puts the database and the paused sandbox's objects in its node's folder, and returns that."""
    url = f"/sandboxes/{stored.paused}"
    wait_for("the upload", lambda: cluster.api.get(url).json()["durable"], TIMEOUT)
    node = cluster.owner(stored.paused)
    dump = cluster.database.dump("--inserts --no-owner --exclude-table-data=secrets")
    (node.data_dir / "cluster.sql").write_text(re.sub(r"(?m)^\\.*$", "", dump))
    for (folder,) in cluster.query(
        "SELECT folder FROM files JOIN parcel_files ON file_id = files.id JOIN sandboxes "
        f"ON snapshot_id = parcel_id WHERE sandboxes.id = '{stored.paused}'"
    ):
        (node.data_dir / "bucket" / folder).mkdir(parents=True, exist_ok=True)
        for name in cluster.s3.names(path := f"{cluster.bucket_root}/{folder}"):
            (node.data_dir / "bucket" / folder / name).write_bytes(
                cluster.s3.read(f"{path}/{name}")
            )
    return node


def main() -> None:
    FIXTURES.mkdir(parents=True, exist_ok=True)
    config = {"start.standbys": 0}
    with local_host() as host, released(host):
        with Daemon(host, "qemu", config) as daemon:
            stored = store(daemon)
        pack("sqlite-and-vms", daemon, stored)
        with cluster_of(host, "container", config, is_isolated=False) as cluster:
            cluster.make_home(cluster.members[0])
            stored = store(cluster)
            pack("postgres-and-containers", export_services(cluster, stored), stored)


if __name__ == "__main__":
    main()
