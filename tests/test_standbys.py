import pytest
from e2b import Sandbox
from support.guest import run
from support.promises import assert_slots_match

from devtools.host import wait_for


def starts(daemon):
    metrics = daemon.metrics()
    kinds = ("standby", "on_demand")
    return [metrics.get(f'start_seconds_count{{kind="{kind}",phase="total"}}', 0) for kind in kinds]


def test_a_standby_is_handed_out_as_new_and_replaced(new_daemon):
    daemon = new_daemon({"start.standbys": 1})
    daemon.settle()
    sandbox = Sandbox.create(envs={"MINE": "yes"}, timeout=1800)
    assert starts(daemon) == [1, 0]
    logs = daemon.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"]
    assert [entry["message"] for entry in logs] == ["sandbox started"]
    assert run(sandbox, "echo $MINE") == "yes"
    assert_slots_match(daemon, sandboxes=1)
    assert len(daemon.api.get("/sandboxes").json()) == 1


def test_no_timer_can_end_a_waiting_standbys_connection(new_daemon):
    """It is paused, so keepalive probes would go unanswered."""
    daemon = new_daemon({"start.standbys": 1, "start.spare_slots": 0})
    daemon.settle()
    (pid,) = daemon.jailed_pids()

    def sockets():
        return daemon.host.run(f"nsenter --net --target {pid} ss -Htno state established")

    wait_for("the last delayed ACK", lambda: "timer" not in sockets(), seconds=30)
    assert len(sockets().splitlines()) == 1


def test_a_dead_standby_costs_the_caller_nothing(new_daemon):
    daemon = new_daemon({"start.standbys": 1, "start.spare_slots": 0})
    daemon.settle()
    (pid,) = daemon.jailed_pids()
    daemon.host.run(f"kill -9 {pid}")
    assert run(Sandbox.create(), "echo hello") == "hello"
    assert starts(daemon) == [0, 1]


@pytest.mark.slow_on_qemu
def test_an_idle_template_loses_its_standbys_until_it_is_used(new_daemon, host):
    # Long enough for a start and a warm-up, several times over.
    idle = 45 if host.is_lab else 12
    daemon = new_daemon({"start.standbys": 1, "start.standby_idle_seconds": idle})
    daemon.settle(standbys=1)
    daemon.settle(standbys=0)
    Sandbox.create().kill()
    assert starts(daemon) == [0, 1]
    daemon.settle(standbys=1)


@pytest.mark.slow_on_qemu
def test_other_templates_and_sizes_share_a_limit(new_daemon):
    daemon = new_daemon({"start.standbys": 2, "start.other_standbys": 1})
    request = {"templateID": "base", "memoryMB": 256}
    for _ in range(2):
        wait_for("the size", lambda: daemon.api.post("/sandboxes", json=request).is_success, 900)
        daemon.kill_all()
        daemon.settle(standbys=2 + 1)
    assert starts(daemon) == [1, 1]
