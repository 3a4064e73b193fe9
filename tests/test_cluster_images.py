"""One node of a cluster converts an image, and the others read it from there."""

import pytest
from support.cluster import cluster_like, create_on, introduce, pause_durably, resume_on
from support.guest import run
from support.images import Image, busybox, entry, tar

pytestmark = [pytest.mark.any_runtime, pytest.mark.slow_on_qemu]


def test_one_node_converts_and_all_run_it(seed, registry):
    registry.push("library/app", "1", Image([busybox(), tar(entry("text", b"hello"))]))
    config = {"start.standbys": 0, "builds.mirrors": registry.mirrors}
    with cluster_like(seed, config, is_isolated=False) as cluster:
        cluster.use()
        introduce(cluster)
        boxes = [create_on(node, "app:1") for node in cluster.members]
        assert [run(box, "cat /text") for box in boxes] == ["hello"] * 3
        layers = "SELECT COUNT(*), COUNT(DISTINCT node) FROM build_cache WHERE key LIKE 'oci%'"
        assert cluster.query(layers) == [["2", "1"]]

        run(boxes[0], "echo more >> /text")
        pause_durably(cluster, boxes[0])
        resume_on(cluster.members[1], boxes[0]).raise_for_status()
        assert run(boxes[0], "cat /text") == "hellomore"
        cluster.kill_all()
