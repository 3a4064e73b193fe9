"""The PostgreSQL and the S3 store of a local cluster. Run as a program, it runs a command with
`SANDBOXD_TEST_DATABASE_URL` set."""

import contextlib
import http.client
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from .host import DEV_CACHE, IMAGE_CACHE, Host, Process, bootstrap, free_ports, loader_of, wait_for
from .network import Place

BUCKET = "sandboxd"


def postgres_folder() -> Path | None:
    return next(DEV_CACHE.glob("postgresql/usr/lib/postgresql/*/bin"), None)


def why_no_cluster() -> str | None:
    if not postgres_folder():
        return "PostgreSQL is not installed; ./dev unpacks it"
    if not shutil.which("weed"):
        return "SeaweedFS's weed is not on PATH; with micromamba there, ./dev installs it"
    return None


class Postgres:
    """Its data is thrown away, so by default it is not synced."""

    def __init__(self, place: Place, flags: str = "-F") -> None:
        self.place, self.programs, self.flags = place, postgres_folder(), flags
        self.folder, (self.port,) = place.host.new_path("postgres"), free_ports(1)
        self.log, password = place.host.new_path("log"), secrets.token_hex(16)
        self.url = f"postgres://postgres:{password}@{place.ip}:{self.port}/postgres"
        # It refuses to run as root, so it gets a namespace in which we have another number.
        self.as_user = "unshare --map-user=1000 --map-group=1000"
        options = "--username=postgres --auth=scram-sha-256 --no-sync --encoding=UTF8 --locale=C"
        place.host.run(
            f"{self.as_user} {self.programs}/initdb {options} --pwfile=/dev/stdin {self.folder} && "
            f"echo 'host all all all scram-sha-256' >> {self.folder}/pg_hba.conf",
            password,
        )
        self.start()

    def start(self) -> None:
        options = f"{self.flags} -D {self.folder} -h {self.place.ip} -p {self.port} -k ''"
        command = f"{self.place.enter} {self.as_user} {self.programs}/postgres {options}"
        self.process = Process(self.place.host, command, self.log)
        wait_for("PostgreSQL", lambda: self._psql("SELECT 1").returncode == 0)

    def stop(self) -> None:
        """At once, as in a crash."""
        self.process.end("QUIT")

    def _psql(self, sql: str) -> subprocess.CompletedProcess[str]:
        psql = f"{self.place.enter} {self.programs}/psql -XAt -v ON_ERROR_STOP=1 {self.url}"
        return self.place.host.attempt(psql, sql)

    def cpu_seconds(self) -> float:
        """Of all its processes, ended ones too."""
        pid = self.process.pid
        pids, ticks = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()], 0
        for it in pids:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                fields = Path(f"/proc/{it}/stat").read_text().rsplit(")")[-1].split()
                ticks += sum(map(int, fields[11:15]))
        return ticks / os.sysconf("SC_CLK_TCK")

    def dump(self, flags: str = "--clean") -> str:
        """By default, as SQL that replaces whatever the database has by then."""
        return self.place.host.run(f"{self.place.enter} {self.programs}/pg_dump {flags} {self.url}")

    def query(self, sql: str) -> list[list[str]]:
        done = self._psql(sql)
        assert done.returncode == 0, done.stderr
        return [line.split("|") for line in done.stdout.splitlines()]


class PgBouncer:
    """In transaction mode, before a database on loopback."""

    def __init__(self, database: Postgres, server_connections: int) -> None:
        host, (port,), tree = database.place.host, free_ports(1), self._unpack()
        config, log = host.new_path("pgbouncer"), host.new_path("log")
        self.url = f"postgres://postgres@127.0.0.1:{port}/postgres"
        host.write(
            config,
            f"[databases]\npostgres = host=127.0.0.1 port={database.port} user=postgres "
            f"password={urlsplit(database.url).password}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nauth_type = any\nunix_socket_dir =\npool_mode = transaction\n"
            f"default_pool_size = {server_connections}\nmax_client_conn = 10000\n"
            "max_prepared_statements = 200\nlog_connections = 0\nlog_disconnections = 0\n",
        )
        command = shlex.join([*loader_of(tree), str(tree / "usr/sbin/pgbouncer"), str(config)])
        self.process = Process(host, f"{database.as_user} {command}", log)
        wait_for("PgBouncer", lambda: "process up" in host.attempt(f"cat {log}").stdout)

    @staticmethod
    def _unpack() -> Path:
        """Debian 12's is too old for prepared statements."""
        tree = IMAGE_CACHE / "pgbouncer-trixie"
        if not tree.exists():
            with TemporaryDirectory(prefix="pgbouncer-", dir=IMAGE_CACHE) as name:
                bootstrap(Path(name, "tree"), "--variant=extract", "--include=pgbouncer")
                Path(name, "tree").rename(tree)
        return tree


class Seaweed:
    def __init__(self, place: Place) -> None:
        self.place, folder = place, place.host.new_path("seaweed")
        self.log, self.secret = place.host.new_path("log"), secrets.token_hex(16)
        parts = ("master", "volume", "filer", "s3")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        folder.mkdir()
        keys = [{"accessKey": BUCKET, "secretKey": self.secret}]
        user = {"name": BUCKET, "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = self.ports | {
            "dir": folder,
            "ip": place.ip,
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "filer.localSocket": folder / "filer.sock",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 32,
        }
        options = shlex.join(f"-{name}={value}" for name, value in flags.items())
        command = f"{place.enter} weed -logtostderr server -filer -s3 {options}"
        self.process = Process(place.host, command, self.log)

    def wait(self) -> None:
        def is_ready() -> bool:
            assert self.process.is_running(), self.log.read_text()
            with contextlib.suppress(OSError):
                self.place.dial(self.ports["s3.port"], self.place.ip).close()
                return self._filer("PUT", "/ready", b"." * 4096)[0] == 201
            return False

        wait_for("SeaweedFS", is_ready)

    def config(self) -> dict[str, str]:
        return {
            "s3.bucket": BUCKET,
            "s3.endpoint": f"http://{self.place.ip}:{self.ports['s3.port']}",
            "s3.access_key_id": BUCKET,
            "s3.secret_access_key": self.secret,
        }

    def set_running(self, is_running: bool) -> None:
        self.place.host.run(f"kill -{'CONT' if is_running else 'STOP'} {self.process.pid}")

    def _filer(self, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(self.place.ip)) as filer:
            filer.sock = self.place.dial(self.ports["filer.port"], self.place.ip)
            filer.request(method, f"/buckets/{BUCKET}{path}", body, {"Accept": "application/json"})
            reply = filer.getresponse()
            return reply.status, reply.read()

    def names(self, path: str) -> list[str]:
        status, body = self._filer("GET", f"{path}/?limit=100000")
        entries = (json.loads(body)["Entries"] or []) if status == 200 else []
        return [entry["FullPath"].rsplit("/", 1)[1] for entry in entries]

    def read(self, path: str) -> bytes:
        return self._filer("GET", path)[1]

    def remove(self, path: str) -> None:
        assert self._filer("DELETE", f"{path}?recursive=true")[0] == 204

    def write(self, path: str, data: bytes) -> None:
        assert self._filer("PUT", path, data)[0] == 201


def main() -> int:
    if not postgres_folder():
        return subprocess.run(sys.argv[1:]).returncode
    with TemporaryDirectory() as scratch:
        database = Postgres(Place(Host(Path(scratch))))
        try:
            url = {"SANDBOXD_TEST_DATABASE_URL": database.url}
            return subprocess.run(sys.argv[1:], env=os.environ | url).returncode
        finally:
            database.stop()


if __name__ == "__main__":
    sys.exit(main())
