"""The Helm chart, linted and rendered. `tests/slow` installs it."""

import json
import re
import shutil
import subprocess
import tomllib

import pytest
import yaml

from devtools.host import BINARY, CHECKOUT

pytestmark = pytest.mark.container_only("it is the same for each runtime")
CHART = CHECKOUT / "packaging/chart"
EVERYTHING = {
    "domain": "sbx.example.com",
    "config": {
        "first_uid": 1_950_000_000,
        "limits": {"memory_overcommit": 2.5},
        "builds": {"mirrors": {"docker.io": "http://10.1.2.3:5000"}},
        "pool": {"tiers": [{"kind": "dax", "path": "/mnt/pmem", "size_mib": 100}]},
        "otlp": {"endpoint": "http://collector:4318", "headers": {"a": 'b"\n[x]'}},
    },
    "cluster": {
        "enabled": True,
        "existingSecret": "db",
        "s3": {"bucket": "b"},
        "volumesClaim": "v",
    },
    "ingress": {"enabled": True, "tlsSecret": "tls"},
    "autoscaling": {"enabled": True},
    "monitoring": {"prometheus": True, "existingSecret": "key", "grafana": True},
}


def helm(arguments, values):
    if not shutil.which("helm"):
        pytest.skip("Helm is not on PATH; with micromamba there, ./dev installs it")
    command = ["helm", *arguments, CHART, "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values):
    done = helm(["template", "sandboxd"], values)
    assert done.returncode == 0, done.stderr
    return {(it["kind"], it["metadata"]["name"]): it for it in yaml.safe_load_all(done.stdout)}


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["default", "everything"])
def test_it_lints_and_the_daemon_reads_its_settings(values, runtime, tmp_path):
    assert helm(["lint", "--strict"], values).returncode == 0
    text = render(values)["Secret", "sandboxd-config"]["stringData"]["config.toml"]
    assert values.get("config", {}).items() <= tomllib.loads(text).items()
    (tmp_path / "database-url").write_text("postgres://127.0.0.1:1/none\r\n")
    (config := tmp_path / "config.toml").write_text(
        text.replace("/run/secrets/cluster", str(tmp_path))
    )
    command = [BINARY, "node", "ls", "--config", config]
    said = subprocess.run(command, env={"SANDBOXD_ADVERTISE": "fd00::1"}, stderr=subprocess.PIPE)
    assert (b"Connection refused" if values else b"this is for a cluster") in said.stderr


def test_its_version_and_its_metrics_are_the_daemons(runtime):
    version = subprocess.check_output([BINARY, "--version"], text=True).split()[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    assert f"sandboxd:{version}" in (CHECKOUT / "packaging/compose.yaml").read_text()
    objects = render(EVERYTHING)
    assert json.loads(objects["ConfigMap", "sandboxd-grafana"]["data"]["sandboxd.json"])["panels"]
    used = set(re.findall(r"sandboxd_(\w+?)(?:_total|_count|_bucket)?\b", str(objects)))
    files = ("sandboxd/common/src/metrics.rs", "sandboxd/cluster/src/node/metrics.rs")
    source = "".join((CHECKOUT / file).read_text() for file in files)
    assert len(used) > 10
    assert [name for name in used if f'"{name}"' not in source] == []


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replicas": 2}, "needs cluster.enabled"),
        ({"replica": 2}, "replica"),
        ({"cluster": {"enabled": True, "s3": {"bucket": "b"}}}, "cluster.existingSecret"),
        ({"ingress": {"enabled": True}}, "needs domain"),
    ],
)
def test_a_mistake_is_named(values, named, runtime):
    assert named in helm(["template"], values).stderr
