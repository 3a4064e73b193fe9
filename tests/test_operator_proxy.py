"""A server whose only way out is its company's proxy."""

from urllib.parse import quote

import pytest
from conftest import connected_daemon
from support.api import StandIn, new_token
from support.api_server import BEHIND_PROXY, LOGIN, PROXY_PORT
from support.guest import TIMEOUT, out
from support.internet import ALPHA, API, LINK_LOCAL, MIRROR

from devtools.host import wait_for
from sandboxd import Sandbox, Secret, Webhook

pytestmark = pytest.mark.any_runtime


def test_all_traffic_goes_through_it_but_that_for_allowed_ranges(seed):
    proxy = f"http://{LOGIN[0]}:{quote(LOGIN[1])}@{API}:{PROXY_PORT}"
    config = {"egress.dns_servers": [API], "egress.allow": ["10.8.0.0/24"], "egress.proxy": proxy}
    api = StandIn(seed.host)
    with (
        connected_daemon(seed, config, api.trust) as daemon,
        api.running(f"nsenter --net={daemon.servers_namespace}", API),
    ):
        daemon.use()
        Secret.set("key", token := new_token())
        box = Sandbox.create(timeout=1800, secrets={"key": BEHIND_PROXY})
        urls = (
            f"https://{BEHIND_PROXY}/ https://other.example.org/ http://{BEHIND_PROXY}/a?b {MIRROR}"
        )
        assert (
            out(box, f'curl -sk -H "Authorization: $KEY" {urls}') == f"okokfrom the proxy{MIRROR}"
        )
        seen = api.take()
        assert [it["target"] for it in seen if "proxy" in it] == [
            f"{BEHIND_PROXY}:443",
            "other.example.org:443",
            f"http://{BEHIND_PROXY}/a?b",
        ]
        assert seen[1]["headers"]["authorization"] == token

        # The proxy refuses the first, and is never asked for the others.
        for command in [f"curl {ALPHA}:7", f"curl {LINK_LOCAL}", "curl http://intranet/"]:
            assert not box.run(command, timeout=TIMEOUT).ok, command
        assert [it["target"] for it in api.take()] == [f"{ALPHA}:7"]
        out(box, f"echo hello > /dev/udp/{ALPHA}/7")
        refused = f"refused udp {ALPHA}:7"
        wait_for("its record", lambda: refused in [it.summary for it in box.events()])

        Webhook.create("hook", f"https://{BEHIND_PROXY}/hook", secret="s")
        box.kill()
        seen = []
        wait_for("the webhook", lambda: seen.extend(api.take()) or len(seen) == 2)
        assert [seen[0]["target"], seen[1]["path"]] == [f"{BEHIND_PROXY}:443", "/hook"]
        assert LOGIN[1] not in daemon.logs()
