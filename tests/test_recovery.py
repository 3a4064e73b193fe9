"""The daemon may die at any moment."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox
from support.guest import STREAM, background, messages, run, start_request
from support.promises import assert_nothing_left, assert_slots_match

from devtools.host import wait_for


def reason(daemon, sandbox):
    view = daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()
    return view.get("message") or view["pausedReason"] or ""


def test_the_next_start_adopts_what_runs_and_reports_what_does_not(new_daemon):
    daemon = new_daemon({"start.standbys": 1, "limits.sandboxes": 3})
    kept = Sandbox.create(timeout=3000, metadata={"a": "b"}, idempotency_key="mine")
    crashed, expiring = Sandbox.create(timeout=3000), Sandbox.create(timeout=3000)
    cat = background(kept, "cat", stdin=True)
    kept.files.write("/dev/shm/note", "in memory")
    kept.set_timeout(4000)
    info, crashed_pid = kept.get_info(), daemon.vmm_pid(crashed.sandbox_id)
    daemon.settle()
    expiring.set_timeout(6)

    daemon.stop("KILL")
    daemon.host.run(f"kill -9 {crashed_pid}; mkdir {daemon.data_dir}/slots/slot-99; sleep 6")
    daemon.start()

    assert kept.get_info() == info
    assert kept.files.read("/dev/shm/note") == "in memory"
    again = kept.commands.connect(cat.pid, timeout=0)
    again.send_stdin("still here")
    again.close_stdin()
    assert again.wait().stdout == "still here"
    assert "while the daemon was not running" in reason(daemon, crashed)
    assert "timeout passed" in reason(daemon, expiring)
    assert_slots_match(daemon, sandboxes=1)

    retried = Sandbox.create(timeout=3000, metadata={"a": "b"}, idempotency_key="mine")
    assert retried.sandbox_id == kept.sandbox_id
    # An adopted sandbox counts against the limits, and is watched like any other.
    creates = [daemon.api.post("/v2/sandboxes", json={"templateID": "base"}) for _ in range(3)]
    assert [reply.status_code for reply in creates] == [201, 201, 503]
    daemon.host.run(f"kill -9 {daemon.vmm_pid(kept.sandbox_id)}")
    wait_for("its loss", lambda: "its VMM" in reason(daemon, kept))


def test_a_stop_pauses_the_sandboxes_unless_told_to_keep_them(new_daemon):
    daemon = new_daemon({"start.standbys": 1}, start=False)
    daemon.start("--keep-sandboxes").use()
    sandbox = Sandbox.create(timeout=3000)
    assert daemon.stop("INT") == 0
    assert daemon.jailed_pids() == {daemon.vmm_pid(sandbox.sandbox_id)}

    daemon.start()
    assert run(sandbox, "echo kept | tee /dev/shm/note") == "kept"
    sandbox.set_timeout(50_000)
    assert daemon.stop("TERM") == 0
    assert_nothing_left(daemon)
    daemon.start()
    assert sandbox.get_info().state == "paused"
    # Its owner never asked for the pause, so the next call undoes it.
    assert run(sandbox, "cat /dev/shm/note") == "kept"
    info = sandbox.get_info()
    assert (info.state, info.end_at.timestamp() > time.time() + 40_000) == ("running", True)


@pytest.mark.any_runtime
def test_a_stop_holds_a_timeout_only_while_no_daemon_serves(new_daemon):
    daemon = new_daemon()
    brief, saved = Sandbox.create(timeout=3000), Sandbox.create(timeout=3000)
    lasting = Sandbox.create(timeout=3000, lifecycle={"on_timeout": "pause"})
    for sandbox in (lasting, saved, brief):
        sandbox.set_timeout(10)
    for _ in range(2):
        daemon.stop()
        time.sleep(10)
        daemon.start()
    assert saved.pause()
    assert brief.get_info().state == "paused"
    wait_for("its end", lambda: "timeout passed" in reason(daemon, brief))
    assert [it.get_info().state for it in (saved, lasting)] == ["paused", "paused"]


@pytest.mark.any_runtime
def test_a_kill_on_a_full_disk_is_committed_or_refused(new_daemon):
    daemon = new_daemon(start=False)
    host, data, outside = daemon.host, daemon.data_dir, daemon.host.new_path("outside")
    # Only the database and its ballast lie on the small file system.
    host.run(
        f"set -e; mv {data} {outside}; cd {outside}; "
        f"mount -o X-mount.mkdir -t tmpfs -o size=16m full {data}; "
        f"mkdir slots snapshots; mv sandboxd.db* *-key {data}; ln -s $PWD/* {data}"
    )

    def kill_when_full(sandbox):
        host.attempt(f"cat /dev/zero >> {data}/filler")
        # The write-ahead log may have room of its own.
        path = f"/sandboxes/{sandbox.sandbox_id}"
        wait_for(
            "a failure", lambda: daemon.api.post(f"{path}/timeout", json={"timeout": 3000}).is_error
        )
        return daemon.api.delete(path)

    daemon.start().use()
    first, second = Sandbox.create(timeout=3000), Sandbox.create(timeout=3000)
    assert kill_when_full(first).status_code == 204
    host.run(f"rm {data}/ballast")
    reply = kill_when_full(second)
    assert (reply.status_code, "disk is full" in reply.text) == (507, True), reply.text
    assert run(second, "echo alive") == "alive"
    daemon.stop("KILL")
    host.run(f"rm {data}/filler")
    daemon.start()
    assert [it["sandboxID"] for it in daemon.api.get("/v2/sandboxes").json()] == [second.sandbox_id]


class Load:
    """Creates, uses and kills sandboxes, and remembers what the daemon has promised."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.numbers = itertools.count()
        self.lock = threading.Lock()
        self.running = {}  # acknowledged creates, by id
        self.unanswered = set()  # the keys of creates that were cut
        self.dying = set()  # kills that were cut
        self.killed = set()
        self.counts = {"created": 0, "cut": 0}

    def create(self, key):
        self.unanswered.add(key)
        body = {"templateID": "base", "timeout": 7200, "envVars": {"KEY": key}}
        reply = self.daemon.api.post("/v2/sandboxes", json=body, headers={"Idempotency-Key": key})
        created = reply.raise_for_status().json()
        with self.lock:
            self.unanswered.remove(key)
            self.running[created["sandboxID"]] = (key, created["envdAccessToken"])
            self.counts["created"] += 1

    def kill(self, sandbox_id):
        assert self.daemon.api.delete(f"/sandboxes/{sandbox_id}").status_code in (204, 404)
        self.dying.remove(sandbox_id)
        self.killed.add(sandbox_id)

    def check_identity(self, sandbox_id, key, token):
        headers = STREAM | {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": token}
        request = start_request(f'[ "$KEY $HOSTNAME" = "{key} {sandbox_id}" ]')
        reply = self.daemon.api.post("/process.Process/Start", content=request, headers=headers)
        *_, end, _ = messages([reply.raise_for_status().content])
        assert end["event"]["end"]["exitCode"] == 0

    def work(self, dice):
        try:
            while True:
                with self.lock:
                    victim = dice.choice(sorted(self.running)) if len(self.running) > 3 else None
                    if victim:
                        self.dying.add(victim)
                        secrets = self.running.pop(victim)
                if victim:
                    self.check_identity(victim, *secrets)
                    self.kill(victim)
                else:
                    self.create(f"key-{next(self.numbers)}")
        except httpx.TransportError as error:
            with self.lock:
                self.counts["cut"] += not isinstance(error, httpx.ConnectError)

    def reconcile(self):
        """Repeats what was cut, as a client would. The daemon must then agree with us exactly."""
        for key in list(self.unanswered):
            self.create(key)
        for sandbox_id in list(self.dying):
            self.kill(sandbox_id)
        listed = {item["sandboxID"] for item in self.daemon.api.get("/sandboxes").json()}
        assert listed == set(self.running)


@pytest.mark.slow
def test_fifty_kills_at_random_points_lose_no_sandbox_and_leave_no_orphan(new_daemon):
    dice = random.Random(2026)
    daemon = new_daemon({"start.standbys": 1, "start.spare_slots": 2})
    load = Load(daemon)
    # The kills fall anywhere within a few operations, however fast this machine is.
    began = time.monotonic()
    for _ in range(3):
        load.create(f"key-{next(load.numbers)}")
    span = time.monotonic() - began

    kills = 0
    while kills < 50:
        with ThreadPoolExecutor(2) as threads:
            workers = [threads.submit(load.work, random.Random(dice.random())) for _ in range(2)]
            time.sleep(dice.uniform(0, span))
            daemon.stop("KILL")
            kills += 1
        for worker in workers:
            worker.result()
        if dice.random() < 0.2:
            # This one dies during its recovery.
            daemon.launch()
            time.sleep(dice.uniform(0, span / 4))
            daemon.stop("KILL")
            kills += 1
        daemon.start()
        load.reconcile()

    for sandbox_id, secrets in load.running.items():
        load.check_identity(sandbox_id, *secrets)
    assert_slots_match(daemon, sandboxes=len(load.running))
    assert load.counts["cut"] >= 25
    assert len(load.killed) >= 10
    print(load.counts)
