"""The command line, the config and the data folder."""

import json
import re

import pytest
from e2b import Sandbox
from support.guest import run, size_of

pytestmark = pytest.mark.any_runtime


def builds(daemon):
    return daemon.host.run(f"ls {daemon.data_dir}/templates").split()


def test_env_points_every_url_at_the_daemon(daemon):
    key = daemon.env["E2B_API_KEY"]
    assert re.fullmatch("e2b_[0-9a-f]{40}", key)
    assert daemon.env == {
        "E2B_API_URL": daemon.url,
        "E2B_SANDBOX_URL": daemon.url,
        "E2B_VOLUME_API_URL": daemon.url,
        "E2B_DOMAIN": f"sbx.localhost:{daemon.port}",
        "E2B_API_KEY": key,
        "SANDBOXD_URL": daemon.url,
        "SANDBOXD_API_KEY": key,
    }
    assert set(daemon.nodes[0].trust) == {"SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"}


def test_a_key_is_stored_hashed_and_can_be_revoked(daemon):
    key = daemon.host.run(daemon.command("key create --team Revoked")).strip()
    assert daemon.api.get("/sandboxes", headers={"X-API-Key": key}).status_code == 200
    assert daemon.host.attempt(f"grep {key[4:]} {daemon.data_dir}/sandboxd.db*").returncode == 1
    assert daemon.host.run(f"cd {daemon.data_dir}; stat -c %a *-key *.db* | uniq") == "600\n"

    listing = daemon.host.run(daemon.command("key ls")).splitlines()
    (row,) = [line.split() for line in listing if line.endswith("revoked")]
    assert row[1] == f"e2b_...{key[-4:]}"
    daemon.host.run(daemon.command(f"key rm {row[0]}"))
    assert daemon.api.get("/sandboxes", headers={"X-API-Key": key}).status_code == 401


def test_a_start_that_cannot_work_says_why(daemon, new_daemon):
    second = daemon.host.attempt(daemon.serve_command())
    assert f"another sandboxd is using {daemon.data_dir}" in second.stderr

    other = new_daemon(start=False)
    other.listen = daemon.listen
    assert "Address already in use" in other.host.attempt(other.serve_command()).stderr
    other.config["limits.sandboxs"] = 1
    assert "unknown field `sandboxs`" in other.host.attempt(other.serve_command()).stderr

    empty = daemon.host.attempt(f"{daemon.host.binary} env --data-dir /no/such/folder")
    assert (empty.returncode, empty.stdout) == (1, "")
    assert "run `sandboxd serve` first" in empty.stderr


def test_a_template_is_reused_until_it_is_damaged(new_daemon, seed):
    daemon = new_daemon()
    (build,) = builds(seed)
    assert builds(daemon) == [build]
    daemon.stop()
    memory = f"{daemon.data_dir}/templates/{build}/memory"
    daemon.host.run(f"rm {memory}; echo cut short > {memory}")

    daemon.start()
    assert len(builds(daemon)) == 1
    assert builds(daemon) != [build]
    assert run(Sandbox.create(), "echo hello") == "hello"


def test_a_new_shape_applies_to_new_sandboxes_while_old_ones_run_on(new_daemon):
    daemon = new_daemon(start=False)
    daemon.start("--keep-sandboxes").use()
    old = Sandbox.create(timeout=3000)
    daemon.stop()
    # Above 3 GiB, guest memory is two regions of the one file.
    daemon.config |= {"base.cpus": 2, "base.memory_mib": 4096, "base.disk_mib": 200}
    daemon.start()

    new = Sandbox.create(cpu_count=2, memory_mb=4096)
    assert size_of(new) == (2, 4)
    assert 150 << 20 < new.get_metrics()[-1].disk_total <= 200 << 20
    assert old.get_info().memory_mb == 512
    assert run(old, "echo still here") == "still here"
    assert len(builds(daemon)) == 2


def test_logs_can_be_json_and_hold_no_secret(new_daemon):
    daemon = new_daemon(start=False)
    daemon.start("--log-format json").use()
    sandbox = Sandbox.create(envs={"PASSWORD": "hunter2"})
    daemon.stop()
    entries = [json.loads(line) for line in daemon.logs().splitlines()]
    assert any(entry.get("id") == sandbox.sandbox_id for entry in entries)
    for secret in ("hunter2", sandbox._envd_access_token, daemon.env["E2B_API_KEY"]):
        assert secret not in daemon.logs()


def test_metrics_time_each_phase_of_a_start(daemon, sandbox):
    metrics = daemon.metrics()
    phases = ["admit", "queue", "slot", "restore", "resume", "connect", "identity", "record"]
    *parts, total = (
        metrics[f'start_seconds_sum{{kind="on_demand",phase="{phase}"}}']
        for phase in [*phases, "total"]
    )
    assert all(seconds > 0 for seconds in parts)
    assert abs(sum(parts) - total) < 1e-6
    assert metrics["sandboxes"] == 1
