"""Requests that Schemathesis makes up from the OpenAPI file, valid and not, for every route."""

import os
import re
import subprocess
import sys

import pytest

from sandboxd import Recipe, Sandbox, Template

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance,ignored_auth"
#: Made-up creates and forks stay few, and need no template of another size.
LIMITS = {"limits.sandboxes_per_team": 6, "limits.max_cpus": 2, "limits.max_memory_mib": 1024}
#: It makes up ids that name nothing, so most requests get real ones. The build has ended, so a plan
#: for it is checked and then refused, and no image is pulled. It takes no ids from answers, so it
#: leaves the bystander alone.
CONFIG = """
[checks.not_a_server_error]
expected-statuses = ["1xx", "2xx", "3xx", "4xx", "501"]
[phases]
coverage.extra-data-sources.responses = false
fuzzing.extra-data-sources.responses = false
[dictionaries.ids]
values = ["{running}", "{paused}", "base", "app"]
[dictionaries.templates]
values = ["base", "app", "{snapshot}"]
[dictionaries.builds]
values = ["{build}"]
[dictionaries.tokens]
values = ["{token}"]
[parameters]
"path.id" = {{ dictionary = "ids", probability = 0.8 }}
"path.build" = {{ dictionary = "builds", probability = 0.8 }}
"path.token" = {{ dictionary = "tokens", probability = 0.7 }}
"body.templateID" = {{ dictionary = "templates", probability = 0.7 }}
"body.snapshotID" = {{ dictionary = "templates", probability = 0.5 }}
"""


@pytest.mark.any_runtime
def test_no_request_gets_a_server_error_or_an_answer_that_is_not_described(new_daemon, tmp_path):
    daemon = new_daemon(LIMITS)
    running, paused = Sandbox.create(timeout=1800), Sandbox.create(timeout=1800)
    bystander = Sandbox.create(timeout=1800)
    paused.pause()
    Template.build("app", Recipe.from_template(), cpus=1, memory_mib=512)
    names = {
        "running": running.id,
        "paused": paused.id,
        "snapshot": running.snapshot(),
        "token": running.browser_url().rsplit("/", 1)[1],
        "build": daemon.api.get("/v2/templates/app").json()["buildID"],
    }
    (tmp_path / "schemathesis.toml").write_text(CONFIG.format(**names))
    options = {
        "url": daemon.url,
        "header": f"X-API-Key: {daemon.env['E2B_API_KEY']}",
        "checks": CHECKS,
        "phases": "coverage,fuzzing",
        "seed": os.environ.get("PROPTEST_RNG_SEED", 1),
        "max-examples": int(os.environ.get("PROPTEST_CASES", 2000)) // 100,
        "request-timeout": 600,
    }

    def fuzz(*selection):
        """Returns how many operations it has tested."""
        command = [sys.executable, "-m", "schemathesis.cli", "run", *selection]
        command += [f"{daemon.url}/sandboxd/v1/openapi.json"]
        command += [f"--{name}={value}" for name, value in options.items()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        return int(re.search(r"Tested: (\d+)", done.stdout)[1])

    # What ends the sandboxes and templates that the others need goes last.
    ends = "^(kill|deleteTemplate|removeTags|setTimeout)$"
    tested = fuzz(f"--exclude-operation-id-regex={ends}")
    tested += fuzz(f"--include-operation-id-regex={ends}")
    paths = daemon.api.get("/sandboxd/v1/openapi.json").json()["paths"]
    # It leaves out the one that gave it the file.
    assert tested == sum(map(len, paths.values())) - 1
    assert bystander.run("echo alive").stdout == "alive\n"
    daemon.kill_all()
