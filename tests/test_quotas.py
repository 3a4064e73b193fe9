"""Teams' quotas, and the queues in which teams take turns."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from support.promises import assert_no_snapshot_left
from support.quotas import (
    MIB,
    assert_refused,
    create,
    key_of,
    new_team,
    operate,
    pause_disk,
    save_disk,
    set_quotas,
    upload,
    wait_for_stored,
    with_data,
)

from devtools.host import wait_for
from devtools.limits import use_small_disk
from sandboxd import (
    AsyncTeam,
    BuildError,
    BusyError,
    Quota,
    Recipe,
    Sandbox,
    Team,
    Template,
)

pytestmark = pytest.mark.any_runtime


@pytest.fixture
def small_disk(new_daemon):
    """Makes a daemon that has `spare_mib` beyond a reserve of 64 MiB."""

    def make(spare_mib):
        daemon = new_daemon({"limits.disk_reserve_mib": 64, "start.spare_slots": 1}, start=False)
        use_small_disk(daemon, 64 + spare_mib, in_memory=True)
        daemon.start().use()
        return daemon

    return make


def free_mib(daemon):
    return int(daemon.host.run(f"df --output=avail -m {daemon.data_dir}").split()[1])


def test_quotas_are_set_while_the_daemon_runs_and_outlive_it(new_daemon):
    daemon = new_daemon({"limits.memory_mib_per_team": 1024})
    other, first = new_team(daemon, "other"), Sandbox.create(timeout=1800)
    operate(daemon, "team set DEFAULT --sandboxes 1")
    wait_for("the gauge", lambda: daemon.metrics().get('teams_at_quota{quota="sandboxes"}') == 1)
    assert_refused(create(daemon), 429, "its quota is 1 (sandboxd team set --sandboxes)")
    assert create(daemon, other).status_code == 201

    cpus = Team.quotas().cpus.used
    set_quotas(daemon, f"--sandboxes default --cpus {2 * cpus - 1}")
    assert_refused(create(daemon), 429, "team set --cpus")
    first.pause()
    second = Sandbox.create(timeout=1800)
    daemon.stop()
    daemon.start()
    second.resume()
    with pytest.raises(BusyError, match="team set --cpus"):
        first.resume()
    set_quotas(daemon, "--cpus default")
    first.resume()
    assert_refused(create(daemon), 429, "its quota is 1024 MiB (limits.memory_mib_per_team)")
    set_quotas(daemon, "--memory 2G")
    assert create(daemon).status_code == 201


def test_the_operator_and_the_team_see_the_same_and_the_metrics_name_nobody(new_daemon):
    daemon = new_daemon()
    other = new_team(daemon, "onlooker")
    Sandbox.create(timeout=1800)
    set_quotas(daemon, "--sandboxes 4 --memory 8G --storage 1t")
    quotas = Team.quotas()
    assert (quotas.sandboxes, quotas.memory_mib) == (Quota(1, 4), Quota(512, 8192))
    assert (quotas.cpus.limit, quotas.storage_bytes.limit) == (None, 1 << 40)
    theirs = asyncio.run(AsyncTeam.quotas(daemon=other))
    assert (theirs.sandboxes, theirs.variants) == (Quota(0, 1000), Quota(0, 16))

    assert "memory 512 MiB 8 GiB" in " ".join(operate(daemon, "quotas").split())
    shown = " ".join(operate(daemon, "team show default").split())
    assert "sandboxes 1 4 team set" in shown
    assert "variants 0 16 limits.variants_per_team" in shown
    assert "onlooker 0 / 1000 0 / none" in " ".join(operate(daemon, "team ls").split())
    listed = json.loads(operate(daemon, "team ls --json"))
    assert listed[0]["memoryMB"] == {"used": 512, "limit": 8192, "isDefault": False}

    share = 'fullest_quota_ratio{quota="sandboxes"}'
    wait_for("the gauge", lambda: daemon.metrics().get(share) == 0.25)
    text = daemon.api.get("/metrics").text
    assert not [
        it for row in daemon.query("SELECT id, name FROM teams") for it in row if it in text
    ]

    for arguments, complaint in [
        ("nobody --cpus 1", "there is no team 'nobody'"),
        ("default --cpus many", "use a whole number, or `default`"),
        ("default --storage 5x", "a size such as"),
        ("default", "--sandboxes"),
    ]:
        assert complaint in daemon.host.attempt(daemon.command(f"team set {arguments}")).stderr


def test_shared_files_count_once_and_a_restart_forgets_nothing(new_daemon):
    daemon = new_daemon()
    box = with_data(disk_mib=30)
    names = [save_disk(daemon, box) for _ in range(3)]
    box.kill()
    assert upload(daemon, 20).is_success
    wait_for_stored(50, 75)
    daemon.stop()
    daemon.start()
    wait_for_stored(50, 75)

    def recorded():
        return json.loads(operate(daemon, "team show default --json"))["storageBytes"]["used"]

    wait_for("the operator's figure", lambda: 50 * MIB <= recorded() <= 75 * MIB)
    for name in names:
        Template.remove(name)
    wait_for_stored(20, 21)
    daemon.api.delete("/sandboxd/v1/build-cache")
    wait_for_stored(0, 0)


def test_a_team_past_its_storage_can_add_nothing_and_loses_nothing(new_daemon):
    daemon = new_daemon()
    paused, running, lost, unwanted = (with_data(disk_mib=2) for _ in range(4))
    expected = [box.run("cksum file").stdout for box in (paused, running, lost)]
    paused.pause()
    name = save_disk(daemon, unwanted)
    set_quotas(daemon, "--storage 1m")

    words, path = "its quota is 1 MiB (sandboxd team set --storage)", f"/sandboxes/{running.id}"
    for route in ("snapshots", "fork", "pause"):
        assert_refused(daemon.api.post(f"{path}/{route}", json={}), 429, words)
    assert_refused(create(daemon), 429, words)
    assert_refused(upload(daemon, 1), 429, words)
    with pytest.raises(BusyError, match="--storage"):
        Template.build("new", Recipe.from_template("base").run("true"))
    assert create(daemon, new_team(daemon, "other")).status_code == 201

    # A disk that moves into a snapshot takes no more than it did.
    pause_disk(daemon, unwanted)
    unwanted.kill()
    Template.remove(name)
    paused.resume()
    daemon.host.run(f"kill -9 {daemon.vmm_pid(lost.id)}")
    wait_for("the loss", lambda: lost.info().state == "paused")
    lost.resume()
    assert daemon.stop() == 0
    daemon.start()
    for box in (paused, running, lost):
        box.resume()
    assert [box.run("cksum file").stdout for box in (paused, running, lost)] == expected


def test_a_template_counts_without_base_and_a_build_stops_at_the_quota(new_daemon):
    daemon = new_daemon()
    recipe = Recipe.from_template("base").run("head -c 20M /dev/urandom > file")
    Template.build("own", recipe, cpus=1, memory_mib=256)
    box = Sandbox.create("own", timeout=1800)
    pause_disk(daemon, box)
    daemon.api.delete("/sandboxd/v1/build-cache")
    # The sandbox still keeps the template's files.
    Template.remove("own")
    ((folder,),) = daemon.query("SELECT build_id FROM sandboxes")
    whole_mib = int(daemon.host.run(f"du -sm {daemon.data_dir}/templates/{folder}").split()[0])
    wait_for_stored(20, whole_mib - 100)
    box.kill()
    wait_for_stored(0, 0)

    set_quotas(daemon, "--storage 40m")
    base, flood = Recipe.from_template("base"), "head -c 80M /dev/urandom > file; sync; sleep 3000"
    for recipe in (base.run(flood), base.start(flood, ready="sleep 3000")):
        with pytest.raises(BuildError, match="its quota is 40 MiB"):
            Template.build("large", recipe, cpus=1, memory_mib=256)


def test_by_default_no_team_can_fill_the_data_folder(small_disk):
    daemon = small_disk(500)
    other = new_team(daemon, "other")
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda _: upload(daemon, 25), range(24)))
    for reply in replies:
        if not reply.is_success:
            assert_refused(reply, 429, "limits.storage_mib_per_team")
    wait_for("its share to be used up", lambda: upload(daemon, 2).status_code == 429)
    assert sum(reply.is_success for reply in replies) * 25 <= 400
    assert free_mib(daemon) >= 64 + 90

    box = with_data(disk_mib=1, daemon=other)
    pause_disk(daemon, box, other)
    box.resume()
    assert box.run("test -s file").ok
    # There may be no room to save its memory when the daemon stops.
    box.kill()


def test_pauses_at_the_timeout_wait_for_room_and_leave_the_reserve(small_disk):
    daemon = small_disk(300)
    boxes = [with_data(memory_mib=40, auto_pause=True) for _ in range(3)]
    set_quotas(daemon, "--storage 1g")
    daemon.host.run(f"fallocate -l {free_mib(daemon) - 64 - 30}M {daemon.data_dir}/filler")
    for box in boxes:
        box.set_timeout(0)
    refusals = 'refused_total{limit="disk_reserve_mib"}'
    wait_for("the refusals", lambda: daemon.metrics().get(refusals, 0) >= 3)
    assert_no_snapshot_left(daemon)
    assert_refused(daemon.api.post(f"/sandboxes/{boxes[0].id}/pause"), 507, "disk_reserve_mib")
    daemon.host.run(f"mount -o remount,size=2g {daemon.data_dir}")
    wait_for("the pauses", lambda: all(box.info().state == "paused" for box in boxes))


@pytest.mark.slow_on_qemu
def test_a_team_cannot_keep_every_size_in_use(new_daemon):
    daemon = new_daemon({"limits.variants": 2, "limits.variants_per_team": 1})
    other = new_team(daemon, "other")
    first = Sandbox.create(timeout=1800, memory_mib=256)
    assert create(daemon, other, memoryMB=258).status_code == 201
    # It makes no difference that another team has had this one built.
    assert_refused(create(daemon, memoryMB=258), 429, "limits.variants_per_team")
    Sandbox.create(memory_mib=256).kill()
    Sandbox.create().kill()
    name = save_disk(daemon, first)
    first.kill()
    assert Team.quotas().variants == Quota(1, 1)
    Template.remove(name)
    with ThreadPoolExecutor(2) as threads:
        replies = threads.map(lambda mib: create(daemon, memoryMB=mib), (256, 258))
    assert sorted(reply.status_code for reply in replies) == [201, 429]


def test_a_create_passes_another_teams_full_queue(new_daemon):
    limits = {"limits.concurrent_starts": 1, "limits.queued_starts": 4, "limits.queue_seconds": 600}
    daemon = new_daemon(limits | {"start.spare_slots": 1, "start.timeout_seconds": 600})
    other = new_team(daemon, "other")
    wait_for("the spare", lambda: daemon.settle()["ready_slots"] == 1)
    # Whoever gets this slot holds the turn until it is let go.
    jailer = daemon.jailed_pids().pop()
    daemon.host.run(f"kill -STOP {jailer}")
    with ThreadPoolExecutor(6) as threads:
        flood = [threads.submit(create, daemon) for _ in range(6)]
        try:
            assert_refused(next(as_completed(flood)).result(), 503, "limits.queued_starts")
            assert [create(daemon, other).status_code for _ in range(2)] == [201, 201]
            assert daemon.metrics()["queued_starts"] == 4
        finally:
            daemon.host.run(f"kill -CONT {jailer}")
    assert sorted(it.result().status_code for it in flood) == [201] * 5 + [503]


@pytest.mark.container_only("a VM that stands still gives up its turn after two seconds")
def test_a_pause_passes_another_teams_pauses(new_daemon):
    patient = {"start.timeout_seconds": 600, "limits.hung_seconds": 600}
    daemon = new_daemon({"limits.concurrent_starts": 1} | patient)
    theirs = Sandbox.create(timeout=1800, daemon=new_team(daemon, "other"))
    flood = [Sandbox.create(timeout=1800) for _ in range(5)]
    # The first of these then holds the turn until it is let go.
    vmms = " ".join(str(daemon.vmm_pid(box.id)) for box in flood)
    daemon.host.run(f"kill -STOP {vmms}")
    with ThreadPoolExecutor(5) as threads:
        pauses = [threads.submit(box.pause) for box in flood]
        try:
            wait_for("the queue", lambda: daemon.metrics()["queued_saves"] == 4)
            theirs.pause()
            assert daemon.metrics()["queued_saves"] == 4
        finally:
            daemon.host.run(f"kill -CONT {vmms}")
    assert [it.result() for it in pauses] == [None] * 5


def test_a_burst_leaves_the_last_standby_to_other_teams(new_daemon):
    daemon = new_daemon({"start.standbys": 2, "start.spare_slots": 0})
    other = new_team(daemon, "other")

    def kinds(team):
        overview = daemon.api.get("/sandboxd/v1/overview", headers=key_of(team))
        return [start["kind"] for start in overview.json()["starts"]]

    daemon.settle()
    assert create(daemon, other).status_code == 201
    daemon.settle()
    with ThreadPoolExecutor(6) as threads:
        assert {it.status_code for it in threads.map(create, [daemon] * 6)} == {201}
        assert daemon.metrics()["standbys"] >= 1
    assert create(daemon, other).status_code == 201
    assert kinds(other) == ["standby"] * 2
