"""Paused sandboxes cost the daemon next to nothing, and a save holds up no kill."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox
from support.guest import run
from support.promises import assert_no_snapshot_left

from devtools.copies import copy_paused
from devtools.host import wait_for

MIB = 1 << 20


def peak_memory(daemon):
    return (
        int(daemon.host.run(f"awk '/VmHWM/ {{print $2}}' /proc/{daemon.process.pid}/status")) << 10
    )


def listed(daemon, path="/v2/sandboxes", **params):
    return daemon.api.get(path, params=params).raise_for_status().json()


@pytest.mark.container_only("the daemon's part is the same for each runtime")
def test_the_variables_of_paused_sandboxes_stay_out_of_the_daemons_memory(new_daemon):
    daemon = new_daemon()
    sandbox = Sandbox.create(envs={f"V{n}": "x" * 100_000 for n in range(9)})
    sandbox.pause()
    with_one = peak_memory(daemon)
    daemon.stop()
    copy_paused(daemon, sandbox.sandbox_id, range(1, 510))
    daemon.start()

    overview = listed(daemon, "/sandboxd/v1/overview")
    assert (len(overview["sandboxes"]), overview["olderPaused"]) == (500, 10)
    assert (len(listed(daemon, state="paused")), daemon.metrics()["paused"]) == (100, 510)
    (copy,) = listed(daemon, metadata="copy=7")
    # A boot gives the guest its variables anew.
    daemon.api.post(f"/sandboxes/{copy['sandboxID']}/connect", json={"memory": False})
    assert run(Sandbox.connect(copy["sandboxID"]), "echo ${#V8}") == "100000"
    assert peak_memory(daemon) < with_one + 32 * MIB


@pytest.mark.container_only("it starts many sandboxes")
def test_lists_of_much_metadata_come_in_pieces_and_are_whole(daemon):
    metadata = {"large": "x" * 65_000}
    ids = {Sandbox.create(metadata=metadata).sandbox_id for _ in range(34)}
    assert {it["sandboxID"] for it in listed(daemon, "/sandboxes")} == ids
    pages = Sandbox.list()
    first = pages.next_items()
    assert len(first) < len(ids)
    assert {it.sandbox_id for it in first + pages.next_items()} == ids
    shown = listed(daemon, "/sandboxd/v1/overview")["sandboxes"]
    assert {it["sandboxID"] for it in shown} == ids
    assert {it["metadata"] == metadata for it in shown} == {True, False}

    for body, cause in [
        ({"metadata": {str(n): "" for n in range(1001)}}, "1000 keys"),
        ({"network": {"denyOut": [" " * 300 + "10.0.0.1"]}}, "300 bytes"),
    ]:
        reply = daemon.api.post("/sandboxes", json={"templateID": "base", **body})
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text


def test_a_signed_url_and_a_deadline_find_sandboxes_that_nobody_has_asked_for(new_daemon):
    daemon = new_daemon({"pause.retention_seconds": 4})
    kept = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    daemon.api.put(
        f"/sandboxes/{kept.sandbox_id}/paused-retention", json={"pausedRetentionSeconds": None}
    ).raise_for_status()
    kept.files.write("note", "kept")
    kept.pause()
    Sandbox.create().pause()
    daemon.stop("KILL")
    daemon.start()
    wait_for("the other's end", lambda: len(listed(daemon)) == 1)
    signed = httpx.URL(kept.download_url("note")).raw_path.decode()
    assert daemon.api.get(signed).text == "kept"
    assert kept.kill()
    assert_no_snapshot_left(daemon)


@pytest.mark.container_only("a VM's kernel writes more")
def test_a_nearly_empty_container_is_paused_in_about_a_mib(daemon, sandbox):
    run(sandbox, "echo kept > file")
    sandbox.pause()
    assert daemon.pool()["snapshots"]["storedBytes"] < 1.25 * MIB
    assert run(sandbox.connect(), "cat file") == "kept"


def test_a_kill_cuts_into_a_pause_that_is_stuck(daemon, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    daemon.host.run(f"kill -STOP {daemon.vmm_pid(sandbox.sandbox_id)}")
    with ThreadPoolExecutor(1) as thread:
        pause = thread.submit(daemon.api.post, f"{path}/pause")
        # From the start of a pause, the sandbox has no guest to measure.
        wait_for("the pause", lambda: not any(daemon.memory(sandbox.sandbox_id).values()))
        assert sandbox.kill()
        reply = pause.result()
    assert (reply.status_code, "it was killed" in reply.text) == (404, True), reply.text
