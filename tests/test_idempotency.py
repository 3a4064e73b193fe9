"""Requests that are repeated with an Idempotency-Key. test_api.py has the create."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import Sandbox, Secret, Template

pytestmark = pytest.mark.any_runtime


def test_a_fork_a_snapshot_and_a_secret_are_made_once(daemon):
    box = Sandbox.create(timeout=1800)
    calls = {
        f"/sandboxes/{box.id}/fork": ({"count": 2}, {"count": 0}),
        f"/sandboxes/{box.id}/snapshots": ({}, {"ttlSeconds": 0}),
        "/secrets": ({"name": "once", "value": "a"}, {"name": "", "value": "a"}),
    }
    for path, (good, bad) in calls.items():

        def post(body, path=path):
            return daemon.api.post(path, json=body, headers={"Idempotency-Key": f"{box.id}{path}"})

        # One that has failed doesn't use the key up.
        assert post(bad).status_code == 400
        with ThreadPoolExecutor() as threads:
            replies = list(threads.map(post, [good] * 4))
        assert {(it.status_code, it.text) for it in replies} == {(201, replies[0].text)}
        assert "different request" in post(bad).text
    (snapshot,) = Sandbox.list_snapshots()
    assert len(Sandbox.list()) == 3
    Template.remove(snapshot.name)
    Secret.remove("once")
