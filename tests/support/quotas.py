"""Short ways to make teams, set their quotas and fill them."""

import json
import os

from devtools.host import wait_for
from sandboxd import Daemon, Sandbox, Team

MIB = 1 << 20


def operate(daemon, arguments):
    node = daemon.nodes[0]
    command = node.command(f"{arguments} --config {node.config_file()}")
    return node.host.run(f"{node.wrapper} {command}")


def new_key(daemon, team="other"):
    return operate(daemon, f"key create --team {team}").strip()


def new_team(daemon, name):
    return Daemon(daemon.url, new_key(daemon, name))


def set_quotas(daemon, flags):
    """A node that is asked for the quotas reads them anew, so they are in force after this."""
    operate(daemon, f"team set default {flags}")
    for node in daemon.nodes:
        node.api.get("/sandboxd/v1/quotas").raise_for_status()


def key_of(team):
    return {"X-API-Key": team.api_key} if team else {}


def create(daemon, team=None, **fields):
    body = {"templateID": "base", "timeout": 1800, **fields}
    return daemon.api.post("/v2/sandboxes", json=body, headers=key_of(team))


def upload(daemon, mib):
    link = daemon.api.get(f"/templates/any/files/{os.urandom(8).hex()}").json()
    return daemon.api.put(link["url"], content=bytes(mib * MIB))


def pause_disk(daemon, box, team=None):
    path = f"/sandboxes/{box.id}/pause"
    daemon.api.post(path, json={"memory": False}, headers=key_of(team)).raise_for_status()


def save_disk(daemon, box):
    reply = daemon.api.post(f"/sandboxes/{box.id}/snapshots", json={"memory": False})
    return reply.raise_for_status().json()["snapshotID"]


def with_data(disk_mib=0, memory_mib=0, **options):
    box = Sandbox.create(**{"timeout": 1800, **options})
    fill = "head -c {}M /dev/urandom > file; head -c {}M /dev/urandom > /dev/shm/file; sync"
    assert box.run(fill.format(disk_mib, memory_mib), timeout=600).ok
    return box


def wait_for_stored(low_mib, high_mib):
    def is_within():
        return low_mib * MIB <= Team.quotas().storage_bytes.used <= high_mib * MIB

    wait_for(f"{low_mib} to {high_mib} MiB to be stored", is_within)


def assert_refused(reply, status, words):
    assert (reply.status_code, words in reply.text) == (status, True), reply.text


def remove_key(daemon, key):
    (found,) = [
        it for it in json.loads(operate(daemon, "key ls --json")) if it["key"].endswith(key[-4:])
    ]
    operate(daemon, f"key rm {found['id']}")
