"""`sandboxd backup` and `restore`, for one machine and for a cluster; and `export` and `import`."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from support.cluster import cluster_like
from support.guest import out
from support.promises import assert_no_snapshot_left
from support.quotas import MIB

from devtools.host import Process, wait_for
from devtools.services import Postgres
from sandboxd import NotRunningError, Sandbox, Secret, Volume

pytestmark = pytest.mark.slow


def attempt(daemon, verb, folder):
    return daemon.host.attempt(daemon.command(f"{verb} {folder} --config {daemon.config_file()}"))


def succeed(daemon, verb, folder):
    done = attempt(daemon, verb, folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def empty_machine(new_daemon, config=None):
    daemon = new_daemon(config, start=False)
    daemon.host.run(f"rm -r {daemon.data_dir}")
    return daemon


def remembering(text, *template, **options):
    box = Sandbox.create(*template, timeout=1800, **options)
    out(box, f"echo {text} | tee file > /dev/shm/memory; sleep 9999 > /dev/null 2>&1 &")
    return box


def memory_of(box):
    return set(out(box, "cat file /dev/shm/memory; pgrep -cx sleep").split())


@contextlib.contextmanager
def load(daemon):
    """Pauses and snapshots come and go, so files are deleted all the time."""
    is_over = threading.Event()

    def churn():
        box = remembering("busy", metadata={"load": "yes"})
        while not is_over.is_set():
            out(box, "head -c 2M /dev/urandom | tee noise > /dev/shm/noise")
            box.snapshot("changing")
            box.pause()
            box.resume()

    def write():
        box = Sandbox.create(timeout=1800, volumes={"/v": "data"})
        while not is_over.is_set():
            out(box, "cd /v; rm -rf busy; mkdir busy; cd busy; seq 30 | xargs touch")

    with ThreadPoolExecutor(3) as threads:
        workers = [threads.submit(it) for it in [churn, churn] + [write] * daemon.has_vms]
        try:
            wait_for("the load", lambda: len(Sandbox.list_snapshots()) == 2, seconds=600)
            yield
        finally:
            is_over.set()
    assert [it.exception() for it in workers] == [None] * len(workers)


def test_a_backup_taken_under_load_has_all_that_was_stored(new_daemon):
    old = new_daemon()
    recipe = e2b.Template().from_template("base").run_cmd("echo built > ~/note")
    e2b.Template.build(recipe, "app", cpu_count=1, memory_mb=512)
    Secret.set("token", "hunter2")
    volume = Volume.create("data")
    volume.files.write("/kept", "in the volume")
    mounts = {"volumes": {"/v": "data"}} if old.has_vms else {}
    paused = remembering("paused", "app", history=True, **mounts)
    if old.has_vms:
        out(paused, "cd /v; ln -s kept link; chmod 751 kept; ln kept twin; truncate -s 9M holes")
        # No archive could be unpacked with a path as long as this one ends up.
        deep = f"for _ in $(seq 30); do mkdir new; mv {'d' * 200} new; mv new {'d' * 200}; done"
        out(paused, f"cd /v; mkdir {'d' * 200}; {deep}")
    paused.pause()
    saved, running = remembering("saved"), remembering("running")
    saved.snapshot("saved")
    saved.kill()
    resumed = remembering("resumed")
    resumed.pause()
    resumed.resume()
    out(resumed, "echo later > file")

    backup = old.host.new_path("backup")
    # A volume's row is copied earlier than its files, so its count may be wrong.
    old.query(f"UPDATE volumes SET bytes = bytes + {100 * MIB}")
    with load(old):
        assert "templates: 1, snapshots: 2, volumes: 1" in succeed(old, "backup", backup)
    assert old.host.run(f"find {old.data_dir}/backup -type f; stat -c %a {backup}") == "700\n"
    old.stop()
    old.host.run(f"rm -r {old.data_dir}/{{templates,snapshots,volumes}}")

    new = empty_machine(new_daemon)
    assert "Now start the daemon" in succeed(new, "restore", backup)
    new.start().use()
    assert new.env["E2B_API_KEY"] == old.env["E2B_API_KEY"]
    box = Sandbox.connect(paused.id)
    assert (memory_of(box), out(box, "cat note")) == ({"paused", "1"}, "built")
    if new.has_vms:
        state = out(box, "cd /v; cat link; echo; stat -c '%a %h %U' twin; readlink link")
        assert state == "in the volume\n751 2 user\nkept"
        wait_for("the count", lambda: 9 * MIB < Volume.get("data").info().used_bytes < 20 * MIB)
    box.roll_back(0)
    assert not box.files.exists("file")
    assert Volume.get("data").files.read("/kept") == "in the volume"
    assert memory_of(Sandbox.create("saved", timeout=1800)) == {"saved", "1"}
    assert memory_of(Sandbox.create("changing", timeout=1800)) == {"busy", "1"}
    assert out(Sandbox.create("app", timeout=1800), "cat note") == "built"
    for it in Sandbox.list(metadata={"load": "yes"}):
        assert memory_of(Sandbox.connect(it.id)) == {"busy", "1"}
    # A create decrypts the secrets that it is given.
    Sandbox.create(secrets={"token": "api.example.org"})
    assert new.query("SELECT * FROM team_secrets") == old.query("SELECT * FROM team_secrets") != []
    assert "backup" in Sandbox.get(resumed.id).info().paused_reason
    assert memory_of(Sandbox.connect(resumed.id)) == {"resumed", "1"}
    with pytest.raises(NotRunningError, match="running when the backup was taken"):
        Sandbox.connect(running.id)


def test_nothing_is_collected_while_a_backup_makes_its_links(new_daemon):
    daemon = new_daemon()
    box = Sandbox.create(timeout=1800)
    box.pause()
    script = f"exec 9< {daemon.data_dir}/templates; flock 9; echo locked; exec sleep 999"
    backup = Process(daemon.host, f"bash -c '{script}'")
    try:
        backup.read_line()
        box.kill()
        daemon.host.run("sleep 2")
        assert daemon.pool()["snapshots"]["snapshots"] == 1
    finally:
        backup.end()
    assert_no_snapshot_left(daemon)


def test_bad_backups_and_used_folders_are_refused_and_a_volume_that_survived_stays(
    new_daemon, seed
):
    host, backup, volumes = seed.host, seed.host.new_path("backup"), seed.host.new_path("volumes")
    host.run(f"mkdir {volumes}")
    old = new_daemon(config := {"volumes.folder": str(volumes)})
    Volume.create("data").files.write("/file", "before")
    succeed(old, "backup", backup)
    Volume.get("data").files.write("/file", "after")
    assert "must be a new folder" in attempt(old, "backup", backup).stderr
    assert "another sandboxd is using" in attempt(old, "restore", backup).stderr
    old.stop()
    assert "has data already" in attempt(old, "restore", backup).stderr
    host.run(f"cd {old.data_dir}; mkdir backup/files; touch backup/files/of-a-killed-backup")
    old.start()
    wait_for("its links to go", lambda: not host.run(f"ls {old.data_dir}/backup"))
    old.stop()

    new, bad = empty_machine(new_daemon, config), host.new_path("bad")
    for damage, words in [
        ("rm backup.json", "an unfinished one"),
        ('sed -i \'s/"format": 1/"format": 2/\' backup.json', "upgrade sandboxd"),
        ("head -c 1M data.tar.zst > cut; mv cut data.tar.zst", "unpacking"),
    ]:
        host.run(f"rm -rf {bad}; cp -al {backup} {bad}; cd {bad}; {damage}")
        assert words in attempt(new, "restore", bad).stderr
    assert "has its files already" in succeed(new, "restore", backup)
    new.start().use()
    assert Volume.get("data").files.read("/file") == "after"


def test_a_clusters_backup_is_restored_beside_it_and_needs_nothing_of_it(seed):
    config = {"start.standbys": 0, "start.spare_slots": 2, "cluster.keep_deleted_seconds": 3600}
    with cluster_like(seed, config, is_isolated=False) as old:
        old.use()
        host, (first, *_), backup = old.host, old.nodes, old.host.new_path("backup")
        recipe = e2b.Template().from_template("base").run_cmd("echo built > ~/note")
        e2b.Template.build(recipe, "app", cpu_count=1, memory_mb=512)
        Secret.set("token", "hunter2")
        Volume.create("data").files.write("/kept", "in the volume")
        saved, running, resumed = (remembering(it) for it in ("saved", "running", "resumed"))
        saved.snapshot("saved")
        saved.kill()
        resumed.pause()
        wait_for("its upload", lambda: resumed.info().durable)
        resumed.resume()
        out(resumed, "echo later > file")
        paused = remembering("paused", "app", metadata={"found": "yes"})
        with load(old):
            paused.pause()
            assert "templates: 1, snapshots: " in succeed(first, "backup", backup)
        assert host.attempt(f"grep -rla 'hunter2\\|echo paused' {backup}").stdout == ""
        assert "a cluster's backup" in attempt(seed, "restore", backup).stderr

        database, (*others, new) = Postgres(first.place), old.nodes
        try:
            for node in old.nodes:
                node.stop()
            host.run(f"rm -r {new.data_dir} {new.config['volumes.folder']}/*")
            assert "has data already" in attempt(new, "restore", backup).stderr
            new.config["database_url"] = database.url
            succeed(new, "restore", backup)
            for folder in old.s3.names(old.bucket_root):
                old.s3.remove(f"{old.bucket_root}/{folder}")
            new.start().use()
            assert host.read(new.data_dir / "api-key") == host.read(others[0].data_dir / "api-key")

            (found,) = Sandbox.list(metadata={"found": "yes"})
            box = Sandbox.connect(found.id)
            assert (memory_of(box), out(box, "cat note")) == ({"paused", "1"}, "built")
            assert memory_of(Sandbox.create("saved", timeout=1800)) == {"saved", "1"}
            assert out(Sandbox.create("app", timeout=1800), "cat note") == "built"
            assert Volume.get("data").files.read("/kept") == "in the volume"
            Sandbox.create(secrets={"token": "api.example.org"})
            assert memory_of(Sandbox.connect(resumed.id)) == {"resumed", "1"}
            with pytest.raises(NotRunningError, match="when the backup was taken"):
                Sandbox.connect(running.id)
            new.kill_all()
            assert database.query("SELECT SUM(sandboxes), SUM(stored) FROM team_counts") == [
                ["0", "0"]
            ]
        finally:
            new.stop()
            database.stop()


def test_a_template_and_a_snapshot_pass_to_another_daemon_in_files(new_daemon):
    old = new_daemon()
    recipe = e2b.Template().from_template("base").run_cmd("echo built > ~/note")
    e2b.Template.build(recipe, "app", cpu_count=1, memory_mb=512)
    remembering("saved", "app", env={"KEPT": "yes"}).snapshot("saved")
    files = {name: old.host.new_path("export") for name in ("app", "saved")}
    for name, file in files.items():
        succeed(old, f"export {name}", file)
    assert "exists already" in attempt(old, "export app", files["app"]).stderr
    assert "not found" in attempt(old, "export none", old.host.new_path("export")).stderr
    assert old.api.post("/sandboxd/v1/imports", json={}).status_code == 401
    old.kill_all()
    old.stop()

    new = new_daemon()
    assert succeed(new, "import", files["saved"]).startswith("saved")
    assert "name of a snapshot" in attempt(new, "import --name saved", files["app"]).stderr
    assert "unpacking" in attempt(new, "import", new.config_file()).stderr
    assert succeed(new, "import --name other:v1", files["app"]) == "other:v1\n"
    new.stop()
    new.start()
    box = Sandbox.create("saved", timeout=1800)
    assert (memory_of(box), out(box, "echo $KEPT; cat note")) == ({"saved", "1"}, "yes\nbuilt")
    assert out(Sandbox.create("other:v1", timeout=1800), "cat note") == "built"
    new.kill_all()
    assert_no_snapshot_left(new)
