"""The OpenAPI file that the daemon serves, against the daemon."""

import re

import jsonschema
from openapi_spec_validator import validate

from devtools.host import CHECKOUT
from sandboxd import Sandbox

PREFIX = "/sandboxd/v1"


def test_it_is_valid_and_names_each_of_our_routes(daemon):
    spec = daemon.api.get(f"{PREFIX}/openapi.json", headers={"X-API-Key": ""}).json()
    validate(spec)
    router = (CHECKOUT / "sandboxd/src/api/mod.rs").read_text()
    routes = re.findall(rf'"({PREFIX}/[^"]+?)/?",\s+(\w+)\(', router)
    described = {
        (re.sub("/json/.*", "/{*rest}", path), *verbs) for path, verbs in spec["paths"].items()
    }
    assert described == set(routes)
    assert f'version = "{spec["info"]["version"]}"' in (CHECKOUT / "Cargo.toml").read_text()


def test_each_operation_answers_as_it_says(daemon, cdp, sandbox):
    spec, box = daemon.api.get(f"{PREFIX}/openapi.json").json(), Sandbox.connect(sandbox.sandbox_id)
    box.fork()[0].pause()
    upload = daemon.api.get("/templates/a/files/abc").json()["url"]
    values = {"id": box.id, "token": box.browser_url().rsplit("/", 1)[1]}
    ids = {"prepareTemplate": "base", "upload": upload.rsplit("/", 1)[1]}
    bodies = {"rollBack": {"snapshotID": box.snapshot()}, "openBrowser": {"dedicated": False}}

    def check(value, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(value, {**schema, "components": spec["components"]})

    for template, verbs in spec["paths"].items():
        ((verb, operation),) = verbs.items()
        name, (status, _) = operation["operationId"], operation["responses"]
        if status == "101":
            assert cdp(daemon, sandbox).call("Browser.getVersion")["product"]
            continue
        if body := bodies.get(name):
            check(body, operation["requestBody"])
        path = template.format(**values | {"id": ids.get(name, box.id)})
        keyless = daemon.api.request(verb, path, json=body, headers={"X-API-Key": ""})
        assert keyless.status_code == (401 if operation.get("security", True) else int(status))
        if keyless.is_error:
            check(keyless.json(), spec["components"]["responses"]["Error"])
        reply = daemon.api.request(verb, path, json=body)
        assert reply.status_code == int(status), reply.text
        if "content" in operation["responses"][status]:
            check(reply.json(), operation["responses"][status])
        else:
            assert reply.content == b""


def test_the_overview_shows_only_the_teams_own(daemon, sandbox):
    key = daemon.host.run(daemon.command("key create --team onlooker")).strip()
    theirs = daemon.api.get(f"{PREFIX}/overview", headers={"X-API-Key": key}).json()
    assert theirs["sandboxes"] == theirs["starts"] == []
    ours = daemon.api.get(f"{PREFIX}/overview").json()
    assert (len(ours["sandboxes"]), ours["starts"][-1]["kind"]) == (1, "on_demand")
