"""All that the first release stored opens with today's code."""

import contextlib

import pytest
from e2b import Sandbox
from support.cluster import cluster_like, introduce, pause_durably
from support.guest import run

from devtools import release
from devtools.daemon import Daemon
from devtools.host import wait_for

CONFIG = {"start.standbys": 0, "start.spare_slots": 2}


@pytest.fixture(scope="session", autouse=True)
def releases_images():
    """The lab host has no network, so this comes before it boots."""
    release.prepare()


def check(stored):
    def check_files(sandbox):
        assert run(sandbox, "cat note; echo $KEY").split() == ["on-disk-42", "välue"]
        return sandbox

    def count(sandbox):
        secret, number = run(check_files(sandbox), release.ASK).split()
        assert secret == "in-memory-42"
        return int(number)

    paused = Sandbox.connect(stored.paused, timeout=3600)
    assert (count(paused), paused.get_info().metadata) == (42, {"a": "it's"})
    assert count(Sandbox.connect(stored.running, timeout=3600)) == 42
    assert count(Sandbox.create(stored.snapshot)) == 42
    check_files(Sandbox.connect(stored.paused_without_memory))
    check_files(Sandbox.create(stored.template, envs={"KEY": "välue"}))
    # Its guest has the release's agent, and today's daemon saves it.
    (child,) = paused.fork()
    paused.pause()
    assert [count(child), count(paused.connect())] == [43, 43]
    return paused


@pytest.mark.parametrize("flags", ["", "--keep-sandboxes"])
def test_its_data_folder_opens(host, runtime, flags):
    daemon = Daemon(host, runtime, CONFIG)
    try:
        with release.released(host):
            stored = release.store(daemon.start(flags))
            pid = daemon.vmm_pid(stored.running)
            assert daemon.stop() == 0
        daemon.start()
        assert (pid in daemon.jailed_pids()) == bool(flags)
        sandbox = check(stored)
        assert not host.attempt(f"grep -ls välue {daemon.data_dir}/sandboxd.db*").stdout
        run(sandbox, "echo newer > newer; sync")
        host.run(f"kill -9 {daemon.vmm_pid(sandbox.sandbox_id)}")
        wait_for("its loss", lambda: sandbox.get_info().state == "paused")
        assert run(sandbox.connect(), "cat newer") == "newer"
    finally:
        daemon.close()
        print(daemon.logs()[-6000:])


def restart_empty(cluster):
    for node in cluster.nodes:
        assert node.stop() == 0
        cluster.host.run(f"rm -r {node.data_dir}")
    for node in cluster.nodes:
        node.start()
    introduce(cluster)


def test_its_database_and_bucket_open_on_empty_nodes(host, runtime):
    if runtime != "container":
        pytest.skip("the bucket's format is the same for VMs")
    with contextlib.ExitStack() as stack:
        with release.released(host):
            with Daemon(host, runtime, CONFIG) as seed:
                pass
            cluster = stack.enter_context(cluster_like(seed, CONFIG))
            introduce(cluster)
            stored = release.store(cluster)
            # The named snapshot was due for upload before this.
            pause_durably(cluster, Sandbox.connect(stored.running))
        restart_empty(cluster)
        check(stored)
        wait_for("the rows to be encrypted", lambda: "välue" not in cluster.database.dump())
        assert "PRIVATE KEY" not in cluster.database.dump()

        def plain_objects():
            root = cluster.bucket_root.replace("/v2", "/v1")
            folders = set(cluster.s3.names(root)) - {"in-use"}
            return [it for name in folders for it in cluster.s3.names(f"{root}/{name}")]

        wait_for("the objects to be encrypted", lambda: not plain_objects(), 600)
        restart_empty(cluster)
        assert run(Sandbox.create(stored.snapshot), release.ASK) == "in-memory-42 42"
