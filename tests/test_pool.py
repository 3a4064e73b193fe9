"""The tiers that guests map their memory and their base from."""

import httpx
import pytest
from e2b import Sandbox
from support.guest import run
from support.promises import assert_no_snapshot_left

from devtools.host import wait_for

pytestmark = pytest.mark.vm_only("a container has only its layers in a tier")


def names(tier):
    return sorted(file["name"].split("-")[0] + ":" + file["name"][-5:] for file in tier["files"])


@pytest.mark.parametrize("kind", ["tmpfs", "numa", "dax"])
def test_guests_map_a_tier_in_place_and_it_holds_no_only_copy(new_daemon, host, kind):
    if kind != "tmpfs" and not host.is_lab:
        pytest.skip(f"only the lab host has a {kind} tier")
    daemon = new_daemon({"pool.tiers": [host.tier(kind)]})
    tier, _ = daemon.pool()["tiers"]
    assert names(tier) == ["template:emory", "template:erofs"]
    sandbox = Sandbox.create(timeout=1800)
    digest = run(sandbox, "head -c 2M /dev/urandom | tee /dev/shm/data | md5sum")

    pid = daemon.vmm_pid(sandbox.sandbox_id)
    mapped = host.run(f"stat -c %d:%i /proc/{pid}/root/template/{{layer0.erofs,memory}} | sort")
    assert mapped == host.run(f"stat -c %d:%i {tier['folder']}/* | sort")
    assert "Read-only" in host.attempt(f"echo >> /proc/{pid}/root/template/memory").stderr
    if kind == "numa":
        (row,) = host.run(f"grep template/memory /proc/{pid}/numa_maps").splitlines()
        counts = dict(word.split("=") for word in row.split() if "=" in word)
        # What it has written lies beside its CPU, and the rest on the far node.
        assert counts["N0"] == counts["anon"]
        assert int(counts["N1"]) > 0

    sandbox.pause()
    assert daemon.pool()["snapshots"]["storedBytes"] < 12 << 20
    daemon.stop()
    host.run(f"rm -r {tier['folder']}")
    daemon.start()
    assert run(sandbox.connect(), "md5sum < /dev/shm/data") == digest


def test_what_does_not_fit_goes_to_the_next_tier(new_daemon, host):
    daemon = new_daemon({"pool.tiers": [host.tier("tmpfs") | {"size_mib": 520}]})
    # A guest may not map the pack of an unrelated one, so forks that have its pages need an image.
    fill = "seq 1000000 > /dev/shm/data"
    other, sandbox = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    run(other, f"{fill}; head -c 1M /dev/urandom > /dev/shm/secret")
    other.pause()
    run(sandbox, fill)
    children = sandbox.fork(count=2)
    fast, home = daemon.pool()["tiers"]
    assert names(fast) == ["template:emory"]
    assert [name.split(":")[0] for name in names(home)] == ["snapshot"]
    assert "tmpfs tier" in host.run(daemon.command(f"pool --config {daemon.config_file()}"))
    for child in children:
        assert run(child, "tail -1 /dev/shm/data") == "1000000"
        child.kill()
    wait_for("the image to go", lambda: not daemon.pool()["tiers"][1]["files"])


def test_a_working_set_alone_takes_a_small_tier(new_daemon, host):
    daemon = new_daemon({"pool.tiers": [host.tier("tmpfs") | {"size_mib": 64}]})
    assert names(daemon.pool()["tiers"][0]) == ["template:g-set"]
    sandbox = Sandbox.create(timeout=1800)
    digest = run(sandbox, "head -c 2M /dev/urandom | tee /dev/shm/data | md5sum")
    assert "g-set" in host.read(f"/proc/{daemon.vmm_pid(sandbox.sandbox_id)}/maps")
    sandbox.pause()
    assert run(sandbox.connect(), "md5sum < /dev/shm/data") == digest


def test_a_snapshot_is_mapped_in_place(daemon, sandbox):
    digest = run(sandbox, "head -c 48M /dev/urandom | tee /dev/shm/data | md5sum")
    sandbox.pause()
    for box in [sandbox.connect(), *sandbox.fork(count=2, timeout=1800)]:
        assert run(box, "md5sum < /dev/shm/data") == digest
        assert daemon.memory(box.sandbox_id)["guestPrivateBytes"] < 16 << 20
    assert daemon.pool()["tiers"][0]["files"] == []


def test_a_running_guest_maps_what_it_has_saved_also_through_a_crash(new_daemon):
    daemon = new_daemon()
    sandbox = Sandbox.create(timeout=1800)
    digest = run(sandbox, "head -c 80M /dev/urandom | tee /dev/shm/data | md5sum")
    daemon.stop("KILL")
    daemon.wrapper = "prlimit --core=0 env SANDBOXD_CRASH_AT=remap"
    daemon.start()
    with pytest.raises(httpx.TransportError):
        daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={})
    daemon.stop("KILL")
    daemon.wrapper = ""
    daemon.start()

    # The guest's pages must not go with the snapshot's name.
    Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)
    assert daemon.memory(sandbox.sandbox_id)["guestPrivateBytes"] < 32 << 20
    daemon.stop("KILL")
    daemon.start()
    assert_no_snapshot_left(daemon)
    sandbox.pause()
    assert run(sandbox.connect(), "md5sum < /dev/shm/data") == digest


def test_freed_memory_goes_back_to_the_host_even_with_plenty(daemon, sandbox):
    if daemon.runtime != "cloud-hypervisor":
        pytest.skip("only Cloud Hypervisor has free page reporting")

    def private_mib():
        return daemon.memory(sandbox.sandbox_id)["guestPrivateBytes"] >> 20

    run(sandbox, "head -c 64M /dev/zero > /dev/shm/data")
    assert private_mib() >= 64
    run(sandbox, "rm /dev/shm/data")
    wait_for("its return", lambda: private_mib() < 32)
    assert run(sandbox, "echo alive") == "alive"


def test_a_tier_that_is_not_what_it_says_is_refused(new_daemon, host):
    daemon = new_daemon(start=False)
    for change, words in [
        ({"kind": "dax", "path": "/dev/null"}, "daxctl reconfigure-device --mode=system-ram null"),
        ({"kind": "DAX"}, "don't get DAX"),
        ({"kind": "tmpfs"}, "not on a tmpfs"),
        ({"kind": "numa"}, "needs a node"),
        ({"kind": "cxl"}, "no kind of tier 'cxl'"),
    ]:
        daemon.config["pool.tiers"] = [host.tier("disk") | change]
        assert words in host.attempt(daemon.serve_command()).stderr
