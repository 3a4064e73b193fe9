"""The OpenAPI file that the daemon serves, against the daemon."""

import jsonschema
import pytest
from openapi_spec_validator import validate

from devtools.host import CHECKOUT
from sandboxd import Sandbox

pytestmark = pytest.mark.any_runtime

PREFIX = "/sandboxd/v1"
#: Generated clients have these names from the first release on.
OWN_OPERATIONS = {
    "describe": "get /openapi.json",
    "overview": "get /overview",
    "quotas": "get /quotas",
    "memory": "get /sandboxes/{id}/memory",
    "rollBack": "post /sandboxes/{id}/rollback",
    "history": "get /sandboxes/{id}/history",
    "startHistory": "put /sandboxes/{id}/history",
    "deleteHistory": "delete /sandboxes/{id}/history",
    "diff": "post /sandboxes/{id}/diff",
    "resize": "post /sandboxes/{id}/resize",
    "changeMetadata": "patch /sandboxes/{id}/metadata",
    "previewLink": "post /sandboxes/{id}/preview",
    "openTunnel": "get /sandboxes/{id}/tunnel",
    "installSshServer": "post /sandboxes/{id}/ssh-server",
    "openBrowser": "post /sandboxes/{id}/browser",
    "actInBrowser": "post /sandboxes/{id}/browser-actions",
    "connectBrowser": "get /sandboxes/{id}/browser/{token}",
    "browserVersion": "get /sandboxes/{id}/browser/{token}/json/version",
    "browserTabs": "get /sandboxes/{id}/browser/{token}/json/list",
    "prepareTemplate": "post /templates/{id}/prepare",
    "freezeVolume": "post /volumes/{id}/freeze",
    "upload": "put /uploads/{id}",
    "pullImage": "post /pulls",
    "listPulls": "get /pulls",
    "emptyBuildCache": "delete /build-cache",
    "listEndedSandboxes": "get /ended-sandboxes",
    "listEvents": "get /events",
    "usage": "get /usage",
    "usageAsCsv": "get /usage.csv",
}


def operations(spec, are_own):
    for path, verbs in spec["paths"].items():
        if path.startswith(PREFIX) == are_own:
            yield from ((verb, path, operation) for verb, operation in verbs.items())


def test_it_is_valid_and_names_each_of_our_routes(daemon):
    spec = daemon.api.get(f"{PREFIX}/openapi.json", headers={"X-API-Key": ""}).json()
    validate(spec)
    assert {
        operation["operationId"]: f"{verb} {path.removeprefix(PREFIX)}"
        for verb, path, operation in operations(spec, are_own=True)
    } == OWN_OPERATIONS
    assert {"Connection", "Memory", "Overview", "Sandbox"} < set(spec["components"]["schemas"])
    assert f'version = "{spec["info"]["version"]}"' in (CHECKOUT / "Cargo.toml").read_text()


def test_each_of_e2bs_routes_needs_a_key(daemon):
    found = list(operations(daemon.api.get(f"{PREFIX}/openapi.json").json(), are_own=False))
    assert ("post", "/v2/sandboxes") in [(verb, path) for verb, path, _ in found]
    for verb, path, operation in found:
        url = path.format(id="a", build="b", hash="c")
        reply = daemon.api.request(verb, url, headers={"X-API-Key": ""})
        secret = "volumeToken" if path.startswith("/volumecontent") else "apiKey"
        assert (reply.status_code, operation["security"]) == (401, [{secret: []}]), path


def test_each_of_our_operations_answers_as_it_says(daemon, cdp, sandbox):
    spec, box = daemon.api.get(f"{PREFIX}/openapi.json").json(), Sandbox.connect(sandbox.sandbox_id)
    box.fork()[0].pause()
    box.start_history()
    box.files.write("changed", "text")
    upload = daemon.api.get("/templates/a/files/abc").json()["url"]
    values = {"id": box.id, "token": box.browser_url().rsplit("/", 1)[1]}
    ids = {"prepareTemplate": "base", "upload": upload.rsplit("/", 1)[1]}
    ids["freezeVolume"] = daemon.api.post("/volumes", json={"name": "data"}).json()["volumeID"]
    bodies = {
        "resize": {"memoryMB": box.info().memory_mib},
        "rollBack": {"snapshotID": box.snapshot()},
        "diff": {"path": "/home"},
        "openBrowser": {"dedicated": False},
        "actInBrowser": {"action": "read"},
        "changeMetadata": {"metadata": {"a": "b", "c": None}},
        "previewLink": {"port": 80},
    }

    def check(value, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(value, {**schema, "components": spec["components"]})

    for verb, template, operation in operations(spec, are_own=True):
        name, (status, *errors) = operation["operationId"], operation["responses"]
        assert errors == ["429", "default"]
        if name == "openTunnel":
            upgrade = {"Connection": "upgrade", "Upgrade": "tcp"}
            with daemon.api.stream(
                verb, template.format(**values), params={"port": 49983}, headers=upgrade
            ) as reply:
                assert reply.status_code == int(status)
            continue
        if name == "pullImage":
            # It has no registry here.
            reply = daemon.api.request(verb, template, json={"image": "a"})
            check(reply.json(), spec["components"]["responses"]["Error"])
            continue
        if status == "101":
            assert cdp(daemon, sandbox).call("Browser.getVersion")["product"]
            continue
        if body := bodies.get(name):
            check(body, operation["requestBody"])
        path = template.format(**values | {"id": ids.get(name, box.id)})
        keyless = daemon.api.request(verb, path, json=body, headers={"X-API-Key": ""})
        assert keyless.status_code == (401 if operation["security"] else int(status))
        if keyless.is_error:
            check(keyless.json(), spec["components"]["responses"]["Error"])
        reply = daemon.api.request(verb, path, json=body)
        assert reply.status_code == int(status), reply.text
        if "text/csv" in operation["responses"][status].get("content", ()):
            assert reply.headers["Content-Type"].startswith("text/csv")
        elif "content" in operation["responses"][status]:
            check(reply.json(), operation["responses"][status])
        else:
            assert reply.content == b""


def test_the_overview_shows_only_the_teams_own(daemon, sandbox):
    key = daemon.host.run(daemon.command("key create --team onlooker")).strip()
    theirs = daemon.api.get(f"{PREFIX}/overview", headers={"X-API-Key": key}).json()
    assert theirs["sandboxes"] == theirs["starts"] == []
    ours = daemon.api.get(f"{PREFIX}/overview").json()
    assert (len(ours["sandboxes"]), ours["starts"][-1]["kind"]) == (1, "on_demand")
