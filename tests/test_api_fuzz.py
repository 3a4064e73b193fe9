"""Requests that Schemathesis makes up from the OpenAPI file, valid and not."""

import os
import subprocess
import sys

import pytest

from sandboxd import Sandbox

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance,ignored_auth"
#: It makes up ids that name nothing, so most requests get real ones.
CONFIG = """
[dictionaries.ids]
values = ["{running}", "{paused}", "base"]
[dictionaries.tokens]
values = ["{token}"]
[dictionaries.snapshots]
values = ["{snapshot}"]
[parameters]
"path.id" = {{ dictionary = "ids", probability = 0.7 }}
"path.token" = {{ dictionary = "tokens", probability = 0.7 }}
"body.snapshotID" = {{ dictionary = "snapshots", probability = 0.3 }}
"""


@pytest.mark.any_runtime
def test_no_request_gets_a_server_error_or_an_answer_that_is_not_described(daemon, tmp_path):
    running, paused = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    paused.pause()
    token = running.browser_url().rsplit("/", 1)[1]
    names = {"running": running.id, "paused": paused.id, "snapshot": running.snapshot()}
    (tmp_path / "schemathesis.toml").write_text(CONFIG.format(token=token, **names))
    options = {
        "url": daemon.url,
        "header": f"X-API-Key: {daemon.env['E2B_API_KEY']}",
        "checks": CHECKS,
        "phases": "coverage,fuzzing",
        "seed": os.environ.get("PROPTEST_RNG_SEED", 1),
        "max-examples": int(os.environ.get("PROPTEST_CASES", 2000)) // 100,
        "request-timeout": 600,
    }
    command = [sys.executable, "-m", "schemathesis.cli", "run"]
    command += [f"{daemon.url}/sandboxd/v1/openapi.json"]
    command += [f"--{name}={value}" for name, value in options.items()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    paths = daemon.api.get("/sandboxd/v1/openapi.json").json()["paths"]
    assert f"Tested: {sum(map(len, paths.values()))}\n" in done.stdout
    assert running.run("echo alive").stdout == "alive\n"
