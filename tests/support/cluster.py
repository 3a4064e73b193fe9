"""Clusters for tests, and short ways to steer a sandbox to a node."""

import contextlib
from itertools import product, starmap

import pytest
from e2b import Sandbox

from devtools.cluster import Cluster
from devtools.host import wait_for
from devtools.services import why_no_cluster

from .guest import TIMEOUT, run
from .promises import assert_no_snapshot_left, assert_nothing_left, assert_slots_match


@contextlib.contextmanager
def cluster_like(seed, config, **options):
    if reason := why_no_cluster():
        pytest.skip(reason)
    if seed.host.is_lab:
        pytest.skip("the lab host takes longer to pass a template on than nodes wait for it")
    config = {"cluster.keep_deleted_seconds": 0, **config}
    with Cluster(seed.host, seed.runtime, config, seed, **options) as cluster:
        yield cluster
        print(cluster.logs())
    assert_nothing_left(cluster)
    seed.host.run("rm -r " + " ".join(str(node.data_dir) for node in cluster.nodes))


@contextlib.contextmanager
def reconfigure(node, config):
    usual = dict(node.config)
    node.restart(config)
    try:
        yield
    finally:
        node.config = usual
        node.restart({})


def on(node):
    return {"Sandboxd-Node": node.name}


def introduce(cluster):
    """A node's list of the others is seconds old, unless it is asked for one that it lacks."""

    def knows(node, other):
        reply = node.api.post("/sandboxes", json={"templateID": "none"}, headers=on(other))
        return reply.status_code == 404

    pairs = list(product(cluster.nodes, repeat=2))
    wait_for("the nodes to know each other", lambda: all(starmap(knows, pairs)))


def attach(answer):
    return Sandbox.connect(answer["sandboxID"], timeout=3600)


def create_on(node, template="base", **fields):
    body = {"templateID": template, "timeout": 3600, **fields}
    reply = node.api.post("/sandboxes", json=body, headers=on(node))
    assert reply.status_code == 201, reply.text
    return attach(reply.json())


def fork_to(cluster, parent, node, count=1):
    path = f"/sandboxes/{parent.sandbox_id}/fork"
    reply = cluster.api.post(path, json={"count": count}, headers=on(node))
    assert reply.status_code == 201, reply.text
    assert all("sandbox" in it for it in reply.json()), reply.text
    return [attach(child["sandbox"]) for child in reply.json()]


def resume_on(node, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}/connect"
    return node.api.post(path, json={"timeout": 3600}, headers=on(node))


def detail(daemon, sandbox):
    return daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()


def pause_durably(cluster, sandbox):
    sandbox.pause()
    wait_for("it to be durable", lambda: detail(cluster, sandbox)["durable"], TIMEOUT)


def fill(sandbox, mib=4):
    """Gives it data in memory and on disk, and returns what `contents` must say from now on."""
    run(sandbox, f"head -c {mib}M /dev/urandom >/dev/shm/data; head -c 1M /dev/urandom >data; sync")
    return contents(sandbox)


def contents(sandbox):
    return run(sandbox, "cksum /dev/shm/data; dd if=data iflag=direct bs=1M status=none | cksum")


def assert_all_is_collected(cluster):
    """For a cluster whose sandboxes, snapshots and templates have all been deleted."""
    assert_slots_match(cluster, sandboxes=0)
    assert_no_snapshot_left(cluster)
    strays = (
        "SELECT id FROM parcels WHERE id NOT IN (SELECT build_id FROM baked_templates) "
        "UNION SELECT id FROM files WHERE id NOT IN (SELECT file_id FROM parcel_files) "
        "UNION SELECT id FROM sandboxes WHERE ended_at IS NULL"
    )
    wait_for("the rows to go", lambda: not cluster.query(strays))
    files, root = dict(cluster.query("SELECT id, folder FROM files")), cluster.bucket_root

    def left():
        folders = set(cluster.s3.names(root)) - {"in-use", *files.values()}
        listed = (cluster.host.run(f"ls -A {it.data_dir}/cluster/files") for it in cluster.nodes)
        stored = {name.split(".")[0] for name in "".join(listed).split()}
        objects = [f"{it}/{name}" for it in folders for name in cluster.s3.names(f"{root}/{it}")]
        return {"in the bucket": objects, "in the file stores": stored - set(files)}

    try:
        wait_for("the bucket and the file stores to be trimmed", lambda: not any(left().values()))
    except TimeoutError as error:
        error.add_note(f"left: {left()}")
        raise
