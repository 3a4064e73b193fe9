"""The image and the chart on real Kubernetes, whose one machine is the lab host."""

import json
import os
import shlex
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from e2b import Sandbox
from support.guest import TIMEOUT, run
from support.witness import Witness

from devtools.host import CHECKOUT, wait_for
from devtools.kubernetes import kubernetes, why_no_kubernetes
from devtools.network import Place
from devtools.services import Postgres, Seaweed, why_no_cluster

CHART = CHECKOUT / "packaging/chart"
VALUES = {
    "config": {
        "runtime": "auto",
        "base": {"cpus": 1},
        "start": {"standbys": 0, "spare_slots": 2, "timeout_seconds": 300},
        "limits": {"queue_seconds": 300},
        "egress": {"deny": ["0.0.0.0/0"]},
    },
    "resources": {"requests": {"cpu": "100m", "memory": "1Gi"}, "limits": {"memory": "4Gi"}},
}


@pytest.fixture(scope="module")
def machine():
    if reason := why_no_kubernetes():
        pytest.skip(reason)
    with kubernetes() as machine:
        yield machine


def client_of(machine, release):
    """Points E2B's client at the release's Service."""
    url = machine.reach(release)
    key = machine.kubectl(f"exec {release}-0 -- sandboxd key create").strip()
    env = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": key}
    os.environ.update(env, E2B_DOMAIN="sbx.localhost:3000")
    api = httpx.Client(base_url=url, headers={"X-API-Key": key}, timeout=600, trust_env=False)
    service = SimpleNamespace(url=url, env=env, api=api)
    wait_until_served(service)
    return service


def wait_until_served(service):
    def is_served():
        try:
            return service.api.get("/health", timeout=10).is_success
        except httpx.TransportError:
            return False

    wait_for("the Service", is_served, seconds=900)


def uid_of(machine, pod):
    return machine.get(f"pod/{pod}")["metadata"]["uid"]


@pytest.fixture(scope="module")
def installed(machine):
    machine.add_disk()
    machine.helm(f"install sandboxd {CHART}", VALUES)
    return client_of(machine, "sandboxd")


@pytest.fixture
def service(machine, installed):
    yield installed
    print(machine.diagnosis())


@pytest.fixture
def cluster_values(machine):
    if reason := why_no_cluster():
        pytest.skip(reason)
    with ExitStack() as stack:
        s3, database = Seaweed(Place(machine.here)), Postgres(Place(machine.here))
        stack.callback(s3.process.end, "KILL")
        stack.callback(database.stop)
        s3.wait()
        bucket = {key.removeprefix("s3."): it for key, it in s3.config().items()}
        secret = {
            "database-url": machine.share_with_pods(database.url),
            "s3-access-key-id": bucket.pop("access_key_id"),
            "s3-secret-access-key": bucket.pop("secret_access_key"),
        }
        entries = " ".join(f"--from-literal={key}={it}" for key, it in secret.items())
        machine.kubectl(f"create secret generic services {entries}")
        bucket["endpoint"] = machine.share_with_pods(bucket["endpoint"])
        cluster = {"enabled": True, "existingSecret": "services", "s3": bucket}
        yield VALUES | {"cluster": cluster, "onePerMachine": False}
        print(machine.diagnosis())


def test_a_process_goes_on_after_an_upgrade_and_an_eviction(machine, service):
    sandbox = Sandbox.create(timeout=3600)
    assert run(sandbox, "python -c 'print(6 * 7)'") == "42"
    witness, pods = Witness(service, sandbox), [uid_of(machine, "sandboxd-0")]

    machine.helm(f"upgrade sandboxd {CHART}", VALUES | {"podAnnotations": {"upgraded": "yes"}})
    wait_until_served(service)
    pods.append(uid_of(machine, "sandboxd-0"))
    witness.check()

    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "sandboxd-0"}}
    path = "/api/v1/namespaces/default/pods/sandboxd-0/eviction"
    machine.kubectl(f"create --raw={path} --filename=-", json.dumps(eviction))
    machine.kubectl(f"wait pod --all --for=delete --timeout={TIMEOUT}s")
    wait_until_served(service)
    pods.append(uid_of(machine, "sandboxd-0"))
    witness.check()
    assert len(set(pods)) == 3
    sandbox.kill()


def test_sandboxes_count_against_their_pod_and_outlive_a_crash_of_the_daemon(machine, service):
    pod = f"/sys/fs/cgroup/kubepods/*/pod{uid_of(machine, 'sandboxd-0')}"

    def anonymous_mib():
        return int(machine.lab.run(f"grep ^anon\\  {pod}/memory.stat").split()[1]) >> 20

    sandbox = Sandbox.create(timeout=3600)
    witness, before = Witness(service, sandbox), anonymous_mib()
    run(sandbox, "yes | head -c 100M > /dev/shm/data")
    assert anonymous_mib() - before > 80
    metrics = service.api.get("/metrics").text.splitlines()
    assert f"sandboxd_memory_total_bytes {4 << 30}" in metrics
    assert 0 < float(dict(it.split()[-2:] for it in metrics)["sandboxd_load_ratio"]) < 1

    vmms = f"cat {pod}/*/sandboxd-*/slot-*/cgroup.procs | xargs ps -o pid=,comm= | grep cloud-"
    before = machine.lab.run(vmms)
    daemon = "pgrep -f " + shlex.quote("^sandboxd serve")
    machine.lab.run(f"kill -KILL $({daemon} | grep -xFf - {pod}/*/daemon/cgroup.procs)")
    wait_until_served(service)
    witness.check()
    assert machine.lab.run(vmms) == before
    assert machine.get("pod/sandboxd-0")["status"]["containerStatuses"][0]["restartCount"] == 0
    sandbox.kill()


def test_a_scale_down_moves_a_process_to_the_pod_that_stays(machine, cluster_values):
    name = "sandboxd-many"
    for _ in range(2):
        machine.add_disk()
    machine.helm(f"install {name} {CHART}", cluster_values)
    service = client_of(machine, name)
    machine.helm(f"upgrade {name} {CHART}", cluster_values | {"replicas": 2})

    def create():
        body, headers = {"templateID": "base", "timeout": 3600}, {"Sandboxd-Node": f"{name}-1"}
        reply = service.api.post("/sandboxes", json=body, headers=headers)
        return reply.is_success and Sandbox.connect(reply.json()["sandboxID"], timeout=3600)

    sandbox = wait_for("the second node", create, seconds=900)
    witness = Witness(service, sandbox)

    machine.helm(f"upgrade {name} {CHART}", cluster_values)
    machine.kubectl(f"wait pod/{name}-1 --for=delete --timeout=900s")
    witness.check()
    assert service.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["node"] == f"{name}-0"
