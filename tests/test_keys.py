"""API keys that have names, are read-only or expire. test_teams.py has their removal."""

import json

import httpx
import pytest
from support.guest import TIMEOUT
from support.quotas import operate

from devtools.host import wait_for
from sandboxd import Daemon, Sandbox, SandboxdError, Team, Volume

pytestmark = pytest.mark.any_runtime


def listed(daemon, name):
    (key,) = [it for it in json.loads(operate(daemon, "key ls --json")) if it["name"] == name]
    return key


def test_a_read_only_key_looks_and_gets_into_nothing(daemon):
    key = operate(daemon, "key create --read-only --name 'the wall screen'").strip()
    assert listed(daemon, "the wall screen")["lastUsedAt"] is None
    box, reader = Sandbox.create(timeout=1800, public=False), Daemon(daemon.url, key)
    box.files.write("a", "secret")
    Volume.create("v").files.write("a", "secret")
    assert [it.id for it in Sandbox.list(daemon=reader)] == [box.id]
    wait_for("its use to be noted", lambda: listed(daemon, "the wall screen")["lastUsedAt"])
    assert "the wall screen  read-only" in operate(daemon, "key ls")

    seen = Sandbox.get(box.id, daemon=reader)
    for change in [seen.kill, seen.pause, seen.browser_url, lambda: Sandbox.create(daemon=reader)]:
        with pytest.raises(SandboxdError, match="read-only"):
            change()
    for reach in [lambda: seen.run("true"), lambda: seen.files.read("a")]:
        with pytest.raises(SandboxdError, match="token"):
            reach()
    with httpx.Client(base_url=daemon.url, headers={"X-API-Key": key}, trust_env=False) as api:
        volume = api.get("/volumes/v").json()
        token = {"Authorization": f"Bearer {volume['token']}"}
        content = api.get(f"/volumecontent/{volume['volumeID']}/file?path=/a", headers=token)
        upload = api.put(api.get("/templates/a/files/abc").json()["url"], content=b"")
        upgrade = {"Connection": "upgrade", "Upgrade": "tcp"}
        tunnel = api.get(f"/sandboxd/v1/sandboxes/{box.id}/tunnel?port=49983", headers=upgrade)
        logs = [api.get(f"{version}/sandboxes/{box.id}/logs") for version in ("", "/v2")]
    assert {it.status_code for it in (content, upload, tunnel, *logs)} <= {401, 403}


def test_a_key_expires_with_its_tokens(daemon):
    box = Sandbox.create(timeout=1800)
    key = operate(daemon, "key create --expires 1h --name brief").strip()
    borrowed = Sandbox.get(box.id, daemon=Daemon(daemon.url, key))
    link = borrowed.files.url("/etc/hosts")

    def status():
        return httpx.get(link, trust_env=False, timeout=TIMEOUT).status_code

    assert status() == 200
    assert listed(daemon, "brief")["expiresAt"] > listed(daemon, "brief")["createdAt"]
    daemon.query("UPDATE api_keys SET expires_at = created_at WHERE name = 'brief'")
    wait_for("the link to end", lambda: status() != 200)
    with pytest.raises(SandboxdError, match="has expired"):
        borrowed.info()
    assert box.run("true").ok


def test_only_an_admin_key_makes_and_removes_keys_and_that_is_recorded(daemon):
    key = operate(daemon, "key create --team admins --admin --name root --expires 1d").strip()
    with httpx.Client(
        base_url=daemon.url, headers={"Authorization": f"Bearer {key}"}, trust_env=False
    ) as admin:
        made = admin.post("/api-keys", json={"name": "ci"}).raise_for_status().json()
        own, path = {"X-API-Key": made["key"]}, f"/api-keys/{made['id']}"
        assert made["expiresAt"][:16] == listed(daemon, "root")["expiresAt"][:16]
        assert [it["name"] for it in admin.get("/teams", headers=own).json()] == ["admins"]
        assert admin.post("/api-keys", json={"name": "more"}, headers=own).status_code == 403
        assert (
            admin.delete(f"/api-keys/{daemon.api.get('/api-keys').json()[0]['id']}").status_code
            == 404
        )
        admin.patch(path, json={"name": "nightly"}).raise_for_status()
        keys = admin.get("/api-keys")
        assert [it["name"] for it in keys.json()] == ["root", "nightly"]
        assert made["key"] not in keys.text
        admin.delete(path).raise_for_status()
        assert admin.get("/teams", headers=own).status_code == 401
    events = Team.events(types="key", daemon=Daemon(daemon.url, key))
    assert [(it.type.split(".")[2], it.data["name"], it.key_name) for it in events] == [
        ("created", "root", "operator"),
        ("created", "ci", "root"),
        ("renamed", "nightly", "root"),
        ("removed", "nightly", "root"),
    ]
    operate(daemon, "team rm admins --force")
