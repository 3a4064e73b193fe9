"""Teams' quotas on three nodes."""

import pytest
from support.cluster import on, reconfigure
from support.promises import assert_no_snapshot_left
from support.quotas import MIB, assert_refused, save_disk, set_quotas, upload

from devtools.host import wait_for
from sandboxd import Sandbox

pytestmark = pytest.mark.any_runtime
CONFIG = {"start.standbys": 0, "start.spare_slots": 2, "cluster.lease_seconds": 20}


def test_quotas_count_the_whole_cluster_and_its_bucket(cluster):
    one, two, _ = cluster.nodes

    def create_on(node):
        body = {"templateID": "base", "timeout": 1800}
        return node.api.post("/sandboxes", json=body, headers=on(node))

    def stored_mib(node):
        return node.api.get("/sandboxd/v1/quotas").json()["storageBytes"]["used"] / MIB

    with reconfigure(one, {"cluster.cache_seconds": 0}):
        box = Sandbox.connect(create_on(one).json()["sandboxID"])
        set_quotas(cluster, "--memory 1000")
        assert_refused(create_on(two), 429, "uses 512 MiB of memory")

        assert box.run("head -c 20M /dev/urandom > file").ok
        save_disk(cluster, box)
        box.kill()
        assert_no_snapshot_left(cluster)
        wait_for("the bucket's count", lambda: 20 <= stored_mib(two) < 38)
        assert upload(cluster, 30).is_success
        wait_for("all to agree", lambda: all(50 <= stored_mib(it) < 68 for it in cluster.nodes))
        set_quotas(cluster, "--memory default --storage 45m")
        for node in cluster.nodes:
            assert_refused(create_on(node), 429, "team set --storage")
        set_quotas(cluster, "--storage default")
