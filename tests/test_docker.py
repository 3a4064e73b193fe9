"""The stock template `docker`, in a namespace whose only neighbours are stand-in servers."""

import base64
import re
import subprocess
import tarfile
from pathlib import Path

import pytest
from conftest import connected_daemon
from e2b import Sandbox, SandboxException
from support.api import StandIn, new_token
from support.guest import background, out, run, succeeds, visit, wait_until
from support.images import Image, busybox, debian, entry, tar
from support.internet import ALPHA, API, BETA

import sandboxd
from devtools.host import wait_for
from devtools.services import postgres_folder
from sandboxd import Network, Recipe, Secret, Template

pytestmark = [pytest.mark.vm_only("containers refuse Docker"), pytest.mark.slow]

COMPOSE = """
services:
  db:
    image: localhost:5000/postgres:postgres
    user: "1000"
    volumes: ["data:/data"]
    command:
      - sh
      - -c
      - >-
        initdb --no-sync --locale=C --auth=trust /data/db &&
        echo 'host all all all trust' >> /data/db/pg_hba.conf &&
        exec postgres -D /data/db -h '*' -k /data
  web:
    build: .
    ports: ["8000:80"]
volumes:
  data:
"""
DOCKERFILE = """
FROM localhost:5000/postgres:postgres
COPY --chmod=755 notes /www/cgi-bin/
CMD ["httpd", "-f", "-h", "/www"]
"""
#: Adds the query to a table, and lists that.
NOTES = """#!/bin/sh
echo
psql -h db -U db -d postgres -qAt -c 'create table if not exists notes (id serial, note text)' \\
    -c "insert into notes (note) values ('$QUERY_STRING')" -c 'select note from notes order by id'
"""


@pytest.fixture(scope="module")
def api(seed):
    return StandIn(seed.host)


@pytest.fixture(scope="module")
def shared_daemon(seed, api):
    seed.fetch("--docker")
    with (
        connected_daemon(seed, {"egress.dns_servers": [ALPHA]}, api.trust) as daemon,
        api.running(f"nsenter --net={daemon.servers_namespace}", API),
    ):
        daemon.prepare("docker")
        yield daemon


def postgres():
    """An image of the PostgreSQL that the cluster's tests use, with this host's libraries."""
    programs = postgres_folder()
    root = programs.parents[4]
    files = [programs / name for name in ("initdb", "postgres", "psql")]
    files += [programs.parent / f"lib/{name}.so" for name in ("dict_snowball", "plpgsql")]
    needed = subprocess.check_output(["ldd", *files[:3]], text=True)
    shared = (path for path in (root / "usr/share/postgresql").rglob("*") if path.is_file())
    layer = tar(
        *(entry(str(path.relative_to(root)), path.read_bytes()) for path in [*files, *shared]),
        *(entry(path[1:], Path(path).read_bytes()) for path in {*re.findall(r"(/\S+) \(", needed)}),
        entry("etc/passwd", b"root:x:0:0::/:/bin/sh\ndb:x:1000:1000::/data:/bin/sh\n"),
        entry("data", kind=tarfile.DIRTYPE, uid=1000),
    )
    return Image([busybox(), layer], {"Env": [f"PATH=/bin:/{programs.relative_to(root)}"]})


def serve_registry(sandbox, **images):
    """Each image has its name as its tag too."""
    files = {"server.py": (Path(__file__).parent / "support/registry_server.py").read_bytes()}
    for name, image in images.items():
        files |= image.blobs | {name: image.blobs[image.described["digest"]]}
    for name, data in files.items():
        sandbox.files.write(f"registry/{name}", data, request_timeout=0)
    background(sandbox, "cd registry && python3 server.py")
    wait_until(sandbox, "curl -f localhost:5000/v2/")


def test_containers_obey_the_sandboxs_rules_and_limits_and_outlast_a_reboot(daemon):
    sandbox = Sandbox.create("docker", timeout=3600, network={"deny_out": [BETA]})
    assert run(sandbox, "docker info -f '{{.Driver}} {{.CgroupVersion}}'") == "overlay2 2"
    serve_registry(sandbox, tiny=Image([busybox()]))
    script = f"""docker run -m 64m --name first localhost:5000/tiny:tiny sh -c '
        cat /sys/fs/cgroup/memory.max; wget -qO- alpha.example.org
        wget -qO- {BETA} || echo " no"'"""
    assert run(sandbox, script) == f"{64 << 20}\n{ALPHA} no"

    with pytest.raises(SandboxException, match="is rebooting"):
        run(sandbox, "sudo reboot")
    assert ALPHA in run(sandbox, "docker start --attach first")


def test_the_engine_that_was_already_running_logs_in_with_a_secret(daemon, api):
    Secret.set("token", token := new_token())
    box, host = sandboxd.Sandbox.create("docker", timeout=3600), "api.example.org"
    # With this, the engine has read the list of authorities before the team's is added.
    login = f'echo "${{TOKEN:-none}}" | docker login -u me --password-stdin {host}'
    assert "unknown authority" in box.run(login, timeout=600).stderr
    box.set_network(Network(), secrets={"token": host})
    assert "Login Succeeded" in out(box, login)
    assert api.tokens()[-1] == (host, "Basic " + base64.b64encode(f"me:{token}".encode()).decode())
    Secret.remove("token")


def test_each_fork_of_a_running_compose_project_has_its_own_database(daemon):
    if not postgres_folder():
        pytest.skip("PostgreSQL is not installed; ./dev unpacks it")
    parent = Sandbox.create("docker", timeout=7200)
    serve_registry(parent, postgres=postgres())
    files = {"compose.yaml": COMPOSE, "Dockerfile": DOCKERFILE, "notes": NOTES}
    parent.files.write_files([{"path": f"app/{name}", "data": it} for name, it in files.items()])
    parent.commands.run("docker compose up --detach", cwd="app", timeout=1500)

    def add(sandbox, note):
        return visit(daemon, sandbox, 8000, f"/cgi-bin/notes?{note}").text.split()

    ready = "cd app && docker compose logs db | grep 'ready to accept'"
    wait_for("PostgreSQL", lambda: succeeds(parent, ready), 1500)
    assert add(parent, "shared") == ["shared"]
    forks = parent.fork(count=3, timeout=7200)
    forks[0].pause()
    forks[0].connect(timeout=7200)
    for sandbox, name in zip([parent, *forks], "abcd", strict=True):
        assert add(sandbox, name) == ["shared", name]


def test_podman_runs_in_a_template_of_ones_own(daemon, seed, tmp_path):
    system = Image([debian("podman", "crun", "netavark", "nftables")])
    (tmp_path / "system").write_bytes(system.oci_archive())
    (tmp_path / "small").write_bytes(Image([busybox()]).oci_archive())
    (tmp_path / ".dockerignore").write_text("system")
    (tmp_path / "Dockerfile").write_text("FROM oci-archive:system\nCOPY small /")
    seed.fetch("--buildah")
    Template.build("own", Recipe.from_dockerfile(tmp_path), daemon=daemon.for_sdk)
    box = Sandbox.create("own", timeout=3600)
    fetch = f"podman run --rm $(podman pull -q oci-archive:/small) /bin/wget -qO- {ALPHA}"
    assert (
        run(box, f"{fetch}; echo; podman info -f '{{{{.Store.GraphDriverName}}}}'", user="root")
        == f"{ALPHA}\noverlay"
    )
