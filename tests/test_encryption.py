"""What the database and the bucket hold is of no use without the operator's key."""

import secrets

import pytest
from support.api import StandIn, new_token
from support.cluster import cluster_like, introduce, on
from support.guest import TIMEOUT, out
from support.quotas import operate

from devtools.host import wait_for
from sandboxd import Sandbox, Secret

pytestmark = pytest.mark.any_runtime
HOST = "api.example.org"


def refusal(daemon):
    with pytest.raises(RuntimeError) as error:
        daemon.start()
    return str(error.value).strip().splitlines()[-1]


def test_the_key_can_be_moved_and_replaced_but_not_done_without(new_daemon):
    daemon = new_daemon()
    host, own, file = daemon.host, daemon.data_dir / "encryption-key", daemon.host.new_path("key")
    box = Sandbox.create(timeout=1800, env={"A": (value := new_token())})
    snapshot = box.snapshot()
    daemon.stop()
    for text in value, "PRIVATE KEY":
        assert not host.attempt(f"grep -ls '{text}' {daemon.data_dir}/*").stdout

    old, new = host.read(own), secrets.token_hex(32)
    host.run(f"rm {own}")
    assert "restore that from a backup" in refusal(daemon)
    daemon.config["encryption_key_file"] = str(file)
    host.write(file, new)
    assert "encrypted with another key" in refusal(daemon)
    for keys in f"{new}\r\n{old}", new:
        host.write(file, keys)
        daemon.start()
        assert (
            out(Sandbox.create(snapshot), "echo $A")
            == out(Sandbox.connect(box.id), "echo $A")
            == value
        )
        daemon.stop()
    host.write(file, old)
    assert "encrypted with another key" in refusal(daemon)
    host.write(file, new)
    daemon.start().kill_all()


def test_the_local_authority_can_be_replaced(new_daemon):
    daemon = new_daemon()

    def after_restart():
        daemon.stop()
        return daemon.start().host.run(f"cat {daemon.data_dir}/ca-sbx.localhost.pem")

    first = after_restart()
    assert after_restart() == first
    operate(daemon, "rotate ca")
    assert after_restart() != first
    trusted = f"--cacert {daemon.data_dir}/ca-sbx.localhost.pem --noproxy '*'"
    daemon.host.run(f"curl -f {trusted} https://api.sbx.localhost:{daemon.port}/health")


def test_a_clusters_dump_and_bucket_show_nothing_and_its_nodes_share_secrets(seed):
    config = {
        "egress.deny": [],
        "egress.allow": ["10.77.0.1/32"],
        "egress.dns_servers": ["10.77.0.1"],
    }
    with (
        cluster_like(seed, config | {"start.standbys": 0, "start.spare_slots": 2}) as cluster,
        StandIn(seed.host).running(cluster.s3.place.enter, "10.77.0.1") as api,
    ):
        one, two, _ = cluster.nodes
        peers = cluster.query("SELECT value FROM secrets WHERE name = 'peers'")
        operate(cluster, "rotate peers")
        for node in cluster.nodes:
            node.stop()
        for node in cluster.nodes:
            node.wrapper += f" {api.trust}"
            node.start()
        assert cluster.query("SELECT value FROM secrets WHERE name = 'peers'") != peers
        introduce(cluster)
        cluster.use()

        Secret.set("key", token := new_token())
        cluster.make_home(one)
        box = Sandbox.create(timeout=1800, secrets={"key": HOST}, env={"A": (value := new_token())})
        out(box, "head -c 2M /dev/urandom > data; echo $A >> data")
        forked = two.api.post(f"/sandboxes/{box.id}/fork", json={}, headers=on(two)).json()
        assert "sandbox" in forked[0], forked
        child = Sandbox.get(forked[0]["sandbox"]["sandboxID"])
        one.api.post("/secrets/key", json={"value": f"{token}-2"}).raise_for_status()

        def sent():
            out(child, f'curl -s -H "Authorization: $KEY" https://{HOST}/')
            return api.tokens() == [(HOST, f"{token}-2")]

        wait_for("the other node to use it", sent, TIMEOUT)
        assert child.info().node == two.name
        assert child.events()[0].key_id
        box.pause()
        wait_for("it to be durable", lambda: box.info().durable, TIMEOUT)

        dump, root = cluster.database.dump(), cluster.bucket_root
        assert box.id in dump
        assert not [it for it in (token, value, "PRIVATE KEY", "urandom") if it in dump]
        assert not cluster.s3.names(root.replace("/v2", "/v1"))
        folders = cluster.query(
            "SELECT folder FROM files JOIN parcel_files ON file_id = id WHERE parcel_id IN "
            f"(SELECT snapshot_id FROM sandboxes WHERE id = '{box.id}')"
        )
        paths = [
            f"{root}/{it}/{name}" for (it,) in folders for name in cluster.s3.names(f"{root}/{it}")
        ]
        objects = [cluster.s3.read(path) for path in paths]
        assert objects
        assert not [it for it in objects if value.encode() in it or it[0] != 1]
        cluster.kill_all()
