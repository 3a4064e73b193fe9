"""Three nodes, as users and their operator meet them."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, Template
from support.cluster import (
    contents,
    create_on,
    detail,
    fill,
    fork_to,
    introduce,
    on,
    pause_durably,
    reconfigure,
    resume_on,
)
from support.floods import at_once
from support.guest import TIMEOUT, background, envd, run
from support.promises import assert_no_snapshot_left

import sandboxd
from devtools.host import wait_for

pytestmark = pytest.mark.any_runtime
CONFIG = {"start.standbys": 0, "start.spare_slots": 2, "cluster.lease_seconds": 20}


def test_any_node_answers_for_any_sandbox(cluster):
    one, two, three = cluster.nodes
    sandbox, other = create_on(two), create_on(three)
    sandbox.files.write("note", "é" * 1_000_000)
    assert len(cluster.query("SELECT DISTINCT build_id FROM baked_templates")) == 1
    ids = {sandbox.sandbox_id, other.sandbox_id}
    for node in cluster.nodes:
        reply = envd(node, sandbox).get("/files", params={"path": "note"})
        assert (reply.headers["Sandboxd-Node"], len(reply.text)) == ("two", 1_000_000)
        assert detail(node, sandbox)["node"] == "two"
        shown = node.api.get("/sandboxd/v1/overview").json()["sandboxes"]
        assert {it["sandboxID"] for it in shown if it["usage"]} == ids
        measured = node.api.get("/sandboxes/metrics", params={"sandbox_ids": ",".join(ids)})
        assert set(measured.json()["sandboxes"]) == ids
        signed = httpx.URL(sandbox.download_url("note")).raw_path.decode()
        assert httpx.get(node.url + signed, trust_env=False).text == reply.text
    sandbox.kill()
    assert "it was killed" in detail(one, sandbox)["message"]


def test_only_nodes_are_served_between_nodes(cluster):
    one, two, _ = cluster.nodes
    path = f"/peer/v1/sandboxes/{create_on(two).sandbox_id}"
    assert two.api.get(path).status_code == 404
    assert two.api.get(path, headers={"Sandboxd-Hops": "1"}).status_code == 404
    request = f"GET {path} HTTP/1.1\r\nHost: two\r\n\r\n".encode()
    with one.place.dial(two.peer_port, two.place.ip) as plain:
        plain.sendall(request)
        assert not plain.recv(100).startswith(b"HTTP")
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        context.wrap_socket(one.place.dial(two.peer_port, two.place.ip)) as stranger,
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
    ):
        stranger.recv(100)


def test_a_history_follows_its_sandbox_to_another_node(cluster):
    one, two, _ = cluster.nodes
    sandbox = create_on(one)
    box = sandboxd.Sandbox.get(sandbox.sandbox_id)
    box.start_history()
    for text in "ab":
        run(sandbox, f"echo {text} | tee file > /dev/shm/memory")
    sandbox.pause()
    assert resume_on(two, sandbox).status_code == 201
    assert box.diff(1, 2).patch.endswith("-a\n+b\n")
    assert box.bisect("grep a /dev/shm/memory").first_bad.number == 2
    box.roll_back(1)
    assert run(sandbox, "cat file /dev/shm/memory") == "a\na"
    assert detail(cluster, sandbox)["node"] == "two"
    assert [it.has_checkpoint for it in box.history()] == [True] * 5


def test_a_sandbox_pauses_on_one_node_and_resumes_on_the_next(cluster):
    sandbox = create_on(cluster.nodes[0])
    expected, pid = fill(sandbox), background(sandbox, "sleep 9999").pid
    assert detail(cluster, sandbox)["durable"] is False
    for node in [*cluster.nodes[1:], cluster.nodes[0]]:
        sandbox.pause()
        assert resume_on(node, sandbox).status_code == 201
        assert (cluster.owner(sandbox.sandbox_id), contents(sandbox)) == (node, expected)
        run(sandbox, f"kill -0 {pid}")
    assert cluster.query("SELECT epoch FROM sandboxes WHERE ended_at IS NULL") == [["3"]]


def test_a_create_goes_where_the_pages_are_unless_that_node_is_full(cluster):
    one, two, _ = cluster.nodes
    with reconfigure(two, {"limits.sandboxes": 4}):
        introduce(cluster)
        parent = create_on(two)
        expected, name = fill(parent), parent.create_snapshot().snapshot_id
        assert "durable" in one.api.get("/snapshots").json()[0]
        body = {"templateID": name, "timeout": 3600}
        replies = [one.api.post("/sandboxes", json=body) for _ in range(5)]
        nodes = [reply.raise_for_status().headers["Sandboxd-Node"] for reply in replies]
        assert nodes[0] == "two"
        assert nodes.count("two") <= 3
        assert contents(Sandbox.connect(replies[-1].json()["sandboxID"])) == expected
        assert len(parent.fork(count=3)) == 3
        assert two.metrics()["sandboxes"] <= 4
        cluster.kill_all()


def test_our_sdk_tells_the_node_and_whether_a_sandbox_would_outlive_it(cluster):
    sandbox = create_on(cluster.nodes[1])
    (listed,) = sandboxd.Sandbox.list()
    assert (listed.node, listed.durable) == ("two", False)
    pause_durably(cluster, sandbox)
    assert sandboxd.Sandbox.list()[0].durable is True


def test_doctor_tries_the_database_and_the_bucket(cluster):
    one = cluster.nodes[0]

    def verdicts(config):
        usual, one.config = one.config, one.config | config
        command = one.command(
            f"doctor --quick --runtime {one.runtime} --cache-dir {one.host.image_cache}"
        )
        one.config = usual
        lines = one.host.attempt(f"{one.wrapper} {command}").stdout.splitlines()
        found = dict(line.split()[1::-1] for line in lines if line)
        return found["database"], found["bucket"], found["FUSE"]

    assert verdicts({}) == ("ok", "ok", "ok")
    assert verdicts({"s3.secret_access_key": "wrong"}) == ("ok", "FAIL", "ok")
    assert verdicts({"database_url": cluster.database.url + "_none"}) == ("FAIL", "ok", "ok")


def test_a_node_that_is_asked_for_must_be_there(cluster):
    body = {"templateID": "base"}
    reply = cluster.api.post("/sandboxes", json=body, headers={"Sandboxd-Node": "four"})
    assert (reply.status_code, reply.json()["message"]) == (400, "the cluster has no node 'four'")
    reply = cluster.api.post("/sandboxes", json=body, headers={"Sandboxd-Node": "TWO"})
    assert reply.headers["Sandboxd-Node"] == "two"


def test_a_teams_limit_and_its_idempotency_keys_hold_across_nodes(cluster):
    def create(node):
        body, key = {"templateID": "base", "timeout": 3600}, {"Idempotency-Key": "once"}
        return node.api.post("/sandboxes", json=body, headers=key).json()["sandboxID"]

    with ThreadPoolExecutor(6) as threads:
        assert len(set(threads.map(create, cluster.nodes * 2))) == 1
    one, two, _ = cluster.nodes
    create_on(one)
    with reconfigure(two, {"limits.sandboxes_per_team": 2}):
        create_on(one)
        refused = two.api.post("/sandboxes", json={"templateID": "base"}, headers=on(two))
        assert refused.status_code == 429


def test_a_request_is_charged_only_on_the_node_that_its_client_calls(cluster):
    one, two, _ = cluster.nodes
    rates = {f"clients.{payer}_requests_per_second": 1 for payer in ("key", "sandbox", "address")}
    with reconfigure(two, rates):
        introduce(cluster)
        sandbox = create_on(two)
        path = f"/sandboxes/{sandbox.sandbox_id}"
        for client, url in [(one.api, path), (envd(one, sandbox), "/envs")]:
            assert {client.get(url).status_code for _ in range(40)} == {200}
        assert 429 in {it.status_code for it in at_once(40, lambda: two.api.get(path))}


def test_a_template_is_built_on_one_node_and_starts_on_all(cluster, tmp_path):
    (tmp_path / "note").write_text("built")
    recipe = Template(file_context_path=tmp_path).from_template("base").copy("note", "/note")
    build = Template.build(recipe, "shared", cpu_count=1, memory_mb=512)
    status = f"/templates/shared/builds/{build.build_id}/status"
    wait_for("it to be durable", lambda: cluster.api.get(status).json()["durable"], TIMEOUT)
    before = [node.fetched() for node in cluster.nodes]
    for node in cluster.nodes:
        assert run(create_on(node, "shared"), "cat /note") == "built"
    # None fetches the layer of `base` again.
    assert all(
        node.fetched() - was < 400e6 for node, was in zip(cluster.nodes, before, strict=True)
    )


def test_a_drain_moves_every_sandbox_with_its_memory(cluster):
    one, two, _ = cluster.nodes
    busy, paused = create_on(one), create_on(one)
    (child,) = fork_to(cluster, busy, one)
    expected = {sandbox: fill(sandbox) for sandbox in (busy, paused, child)}
    pid, end = background(busy, "sleep 9999").pid, detail(cluster, busy)["endAt"]
    paused.pause()
    assert "may be stopped" in two.cli("node drain one")
    cluster.wait_for_states("drained", "ready", "ready")
    assert one.api.post("/sandboxes", json={"templateID": "base"}).headers["Sandboxd-Node"] != "one"
    assert "is up" in cluster.host.attempt(f"{two.wrapper} {two.command('node rm one')}").stderr
    assert one.stop() == 0
    assert "down" in two.cli("node ls")

    # They run again with nobody asking for them.
    wait_for("three VMs", lambda: sum(it.metrics()["sandboxes"] for it in cluster.nodes[1:]) == 3)
    assert [detail(cluster, it)["state"] for it in expected] == ["running", "paused", "running"]
    assert detail(cluster, busy)["endAt"] == end
    run(busy, f"kill -0 {pid}")
    paused.connect()
    assert {sandbox: contents(sandbox) for sandbox in expected} == expected
    two.cli("node undrain one")
    one.start()


def test_a_stopped_nodes_sandboxes_go_on_elsewhere(cluster):
    three = cluster.nodes[2]
    sandbox = create_on(three)
    expected = fill(sandbox)
    assert three.stop() == 0
    assert contents(sandbox) == expected
    assert detail(cluster, sandbox)["node"] != "three"
    three.start()


def test_a_cold_snapshot_is_left_to_the_bucket(cluster):
    one = cluster.nodes[0]
    with reconfigure(one, {"cluster.cache_seconds": 0}):
        parent = create_on(one)
        expected, name = fill(parent), parent.create_snapshot().snapshot_id
        parent.kill()
        assert_no_snapshot_left(cluster)
        stored = f"find {one.data_dir}/cluster/files -links 1 -size +1M ! -name '*.*'"
        wait_for("its eviction", lambda: not one.host.attempt(stored).stdout)
        assert contents(create_on(one, name)) == expected
        assert one.metrics()['fetched_bytes_total{source="bucket"}'] > 4 << 20


@pytest.mark.slow
def test_one_command_moves_a_single_nodes_data_into_the_cluster(cluster, new_daemon):
    single = new_daemon(start=False)
    # The cluster has begun with a copy of this.
    single.host.run(f"rm -r {single.data_dir}")
    single.start().use()
    sandbox = Sandbox.create(timeout=3600, metadata={"kept": "yes"})
    expected, name = fill(sandbox), sandbox.create_snapshot(name="kept").snapshot_id
    sandbox.pause()
    single.stop()

    def complaint(arguments=None):
        command = f"{arguments} --config {single.config_file()}"
        command = single.command(command) if arguments else single.serve_command()
        return single.host.attempt(f"{cluster.database.place.enter} {command}").stderr

    alone, place = dict(single.config), cluster.database.place
    single.config |= cluster.config | {"cluster.name": "old", "cluster.listen": f"{place.ip}:3001"}
    assert "sandboxd node import" in complaint()
    assert complaint("node import") == ""
    assert "no database of its own" in complaint("node import")
    joined, single.config = single.config, alone
    assert "a cluster's node" in complaint()
    single.config = joined | {"cluster.name": "new"}
    assert "is the node 'old'" in complaint()
    single.config = joined | {"s3.secret_access_key": "wrong"}
    assert "trying the bucket" in complaint()

    single.config, single.wrapper = joined, place.enter
    single.launch()
    wait_for("it to join", lambda: cluster.listing().get("old", {}).get("state") == "ready")
    assert single.stop() == 0
    owned = "SELECT id FROM sandboxes WHERE node = 'old'"
    wait_for("another to take its sandbox", lambda: not cluster.query(owned))
    cluster.nodes[0].cli("node rm old")
    teams = {key["team"] for key in json.loads(cluster.nodes[0].cli("key ls --json"))}
    assert teams == {"default", "default-old"}
    with cluster.as_team(single.env["E2B_API_KEY"]):
        assert detail(cluster, sandbox)["metadata"] == {"kept": "yes"}
        assert contents(Sandbox.connect(sandbox.sandbox_id)) == expected
        assert contents(Sandbox.create(name)) == expected
        pause_durably(cluster, Sandbox.connect(sandbox.sandbox_id))
        cluster.kill_all()


@pytest.mark.slow
def test_a_backup_of_the_database_and_the_bucket_are_all_that_it_takes(cluster):
    sandbox, running = create_on(cluster.nodes[0]), create_on(cluster.nodes[1])
    expected = fill(sandbox)
    pause_durably(cluster, sandbox)
    backup, later = cluster.database.dump(), create_on(cluster.nodes[2])
    for node in cluster.nodes:
        node.stop()
        node.host.run(f"rm -r {node.data_dir}")
    cluster.query(f"{backup}\nUPDATE public.nodes SET is_up = FALSE")
    for node in cluster.nodes:
        node.start()
    introduce(cluster)
    assert contents(Sandbox.connect(sandbox.sandbox_id)) == expected
    wait_for("its loss", lambda: "lost" in (detail(cluster, running)["pausedReason"] or ""))
    assert "state" not in detail(cluster, later)


def test_a_single_daemon_refuses_to_be_asked_for_a_node(new_daemon):
    reply = new_daemon().api.post(
        "/sandboxes", json={"templateID": "base"}, headers={"Sandboxd-Node": "a"}
    )
    assert reply.status_code == 400
