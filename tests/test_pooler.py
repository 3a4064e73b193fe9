"""A cluster's database behind the real PgBouncer."""

import json

import pytest

from devtools.daemon import Daemon
from devtools.host import DEV_CACHE, Process, free_ports, wait_for
from devtools.network import Place
from devtools.services import Postgres, postgres_folder

PGBOUNCER = DEV_CACHE / "pgbouncer/usr"


@pytest.mark.container_only("the daemon's part is the same for each runtime")
def test_the_database_works_through_pgbouncer_in_session_mode(host):
    if not (postgres_folder() and PGBOUNCER.exists()):
        pytest.skip("PostgreSQL or PgBouncer is not installed; ./dev unpacks them")
    database, (port,) = Postgres(Place(host)), free_ports(1)
    password, config = database.url.split(":")[2].split("@")[0], host.new_path("pgbouncer")
    host.write(
        config,
        f"[databases]\npostgres = host=127.0.0.1 port={database.port} user=postgres "
        f"password={password}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
        "auth_type = any\nunix_socket_dir =\n",
    )
    libraries = f"env LD_LIBRARY_PATH={PGBOUNCER}/lib/x86_64-linux-gnu"
    command = f"{database.as_user} {libraries} {PGBOUNCER}/sbin/pgbouncer {config}"
    pooler = Process(host, command, log := host.new_path("log"))
    try:
        wait_for("PgBouncer", lambda: "process up" in host.attempt(f"cat {log}").stdout)
        url = f"postgres://postgres@127.0.0.1:{port}/postgres"
        settings = {"database_url": url, "s3.bucket": "a", "cluster.listen": "127.0.0.1:1"}
        node = Daemon(host, "container", settings)
        key = node.command(f"key --config {node.config_file()}")
        host.run(f"{key} create --team pooled")
        assert [it["team"] for it in json.loads(host.run(f"{key} ls --json"))] == ["pooled"]
    finally:
        pooler.end()
        database.stop()
