"""The operator's power over keys and teams, and over the disk that they take."""

import json
import socket

import httpx
import pytest
from e2b import Sandbox as Stock
from support.guest import TIMEOUT, background, envd, visit, wait_until
from support.ports import EVERYWHERE, serve
from support.quotas import MIB, key_of, new_team, operate, remove_key, with_data
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import sandboxd
from devtools.host import wait_for
from sandboxd import Recipe, Sandbox, Template

pytestmark = pytest.mark.any_runtime


def refusal(daemon, arguments):
    node = daemon.nodes[0]
    done = node.host.attempt(node.command(f"{arguments} --config {node.config_file()}"))
    assert done.returncode == 1, done.stdout
    return done.stderr


def status(url, **options):
    return httpx.get(url, timeout=TIMEOUT, trust_env=False, **options).status_code


class Holder:
    """All that a client can get with one key."""

    def __init__(self, daemon, team, sandbox_id):
        self.daemon, self.box = daemon, Sandbox.connect(sandbox_id, daemon=team)
        self.file, self.browser = self.box.files.url("server.py"), self.box.browser_url()
        self.stock = Stock.connect(sandbox_id, api_key=team.api_key)
        self.preview = self.box.signed_url(EVERYWHERE).split("?")[1]
        self.upload = daemon.api.get("/templates/a/files/abc", headers=key_of(team)).json()["url"]

    def statuses(self):
        daemon, stock = self.daemon, self.stock
        return [
            envd(daemon, stock).get("/envs").status_code,
            status(self.file),
            visit(daemon, stock, EVERYWHERE, headers=self.box.traffic_headers).status_code,
            visit(daemon, stock, EVERYWHERE, f"/?{self.preview}").status_code,
            status(self.browser.replace("ws", "http", 1) + "/json/version"),
            httpx.put(self.upload, content=b"", timeout=TIMEOUT).status_code,
        ]

    def open_streams(self):
        self.command = self.box.start("cat", stdin=True)
        self.sockets = [
            connect(self.browser, open_timeout=TIMEOUT, ping_interval=None),
            connect(
                f"ws://{self.stock.get_host(EVERYWHERE)}/socket",
                sock=socket.create_connection(("127.0.0.1", self.daemon.port)),
                additional_headers=self.box.traffic_headers,
                open_timeout=TIMEOUT,
                ping_interval=None,
            ),
        ]


def own_secret(daemon, sandbox):
    """The proxy sends it to the interpreter's port, in place of a client's token."""
    server = """
import http.server as h
class Echo(h.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200), self.end_headers()
        self.wfile.write(self.headers['X-Access-Token'].encode())
h.HTTPServer(('', 49999), Echo).serve_forever()
"""
    sandbox.files.write("echo.py", server)
    background(sandbox, "python echo.py")
    wait_until(sandbox, "curl -f -H 'X-Access-Token: a' localhost:49999")
    tokens = {
        "X-Access-Token": sandbox._envd_access_token,
        "E2B-Traffic-Access-Token": sandbox.traffic_access_token,
    }
    return visit(daemon, sandbox, 49999, headers=tokens).raise_for_status().text


def test_removing_a_key_ends_what_was_got_with_it_and_nothing_else(daemon):
    leaving, staying = new_team(daemon, "two-keys"), new_team(daemon, "two-keys")
    box = Sandbox.create(timeout=1800, public=False, auto_resume=True, daemon=leaving)
    serve(Stock.connect(box.id, api_key=leaving.api_key))
    gone, kept = (Holder(daemon, team, box.id) for team in (leaving, staying))
    assert gone.statuses() == kept.statuses() == [200] * 6
    # An earlier release has handed this out, and root in the guest can read it.
    secret = own_secret(daemon, kept.stock)
    with_secret = envd(daemon, kept.stock, **{"X-Access-Token": secret})
    assert with_secret.get("/envs").status_code == 200
    gone.open_streams()
    kept.open_streams()

    remove_key(daemon, leaving.api_key)
    wait_for("the refusals", lambda: gone.statuses() == [401, 401, 403, 403, 404, 403])
    assert with_secret.get("/envs").status_code == 401
    with pytest.raises(sandboxd.DisconnectedError):
        gone.command.wait()
    for websocket in gone.sockets:
        with pytest.raises(ConnectionClosed):
            websocket.recv(TIMEOUT)

    assert kept.statuses() == [200] * 6
    kept.command.write("still here")
    kept.command.close_stdin()
    assert kept.command.wait().stdout == "still here"
    for websocket in kept.sockets:
        websocket.send('{"id": 1, "method": "Browser.getVersion"}')
        assert json.loads(websocket.recv(TIMEOUT))["id"] == 1
        websocket.close()

    kept.box.pause()
    assert gone.statuses() == [502, 401, 403, 403, 404, 403]
    assert kept.box.info().state == "paused"
    assert kept.box.run("true").ok
    operate(daemon, "team rm two-keys --force")


def test_root_sees_and_ends_the_sandboxes_of_a_team_with_no_key(daemon):
    team, own = new_team(daemon, "keyless"), Sandbox.create(timeout=1800)
    box = Sandbox.create(timeout=1800, daemon=team)
    box.run("echo a-command")
    remove_key(daemon, team.api_key)

    def teams(command):
        return {it["sandboxID"]: it["team"] for it in json.loads(operate(daemon, command))}

    assert teams("ls -a --json") == teams("top --json") == {box.id: "keyless", own.id: "default"}
    assert f"{box.id}  keyless" in operate(daemon, "ls -a")
    assert operate(daemon, "ls -aq").split() == [own.id]
    assert operate(daemon, "ls -aq --team keyless").split() == [box.id]
    assert "echo a-command" in operate(daemon, f"logs --json {box.id[:8]}")
    node = daemon.nodes[0]
    inspect = f"{node.host.binary} exec --data-dir {node.data_dir} --team keyless {box.id} hostname"
    assert node.host.run(inspect).strip() == box.id
    assert "there is no team 'nobody'" in refusal(daemon, "ls --team nobody")
    for key in (daemon.env["E2B_API_KEY"], ":keyless", f"{daemon.env['E2B_API_KEY']}:keyless"):
        assert daemon.api.get("/sandboxd/v1/teams", headers={"X-API-Key": key}).status_code == 401
    assert daemon.api.get("/sandboxes", headers={"X-API-Key": key}).status_code == 401

    assert operate(daemon, f"rm {box.id[:8]}").split() == [box.id]
    assert "it was killed" in operate(daemon, f"logs --json {box.id}")
    operate(daemon, "team rm keyless")


def test_a_team_is_suspended_with_nothing_lost_and_removed_with_nothing_left(daemon):
    team, own = new_team(daemon, "tenant"), Sandbox.create(timeout=1800)
    box = Sandbox.create(timeout=1800, auto_resume=True, daemon=team)
    stock = serve(Stock.connect(box.id, api_key=team.api_key))
    box.snapshot("kept")
    command = box.start("sleep 999")

    operate(daemon, "team suspend tenant")
    with pytest.raises(sandboxd.DisconnectedError):
        command.wait()
    wait_for("the pause", lambda: "paused" in operate(daemon, "ls -a --team tenant"))
    for call in (box.info, lambda: box.run("true"), lambda: Sandbox.create(daemon=team)):
        with pytest.raises(sandboxd.InvalidRequestError, match="suspended this team"):
            call()
    assert visit(daemon, stock, EVERYWHERE).status_code == 403
    assert "suspended" in operate(daemon, "team ls")
    assert own.run("true").ok

    operate(daemon, "team resume tenant")
    assert visit(daemon, stock, EVERYWHERE).status_code == 200
    box.fork()[0].pause()
    assert "2 sandboxes, 1 snapshots and 0 templates" in refusal(daemon, "team rm tenant")
    assert operate(daemon, "team rm tenant --force") == ""
    assert "tenant" not in operate(daemon, "team ls") + operate(daemon, "key ls")
    assert visit(daemon, stock, EVERYWHERE).status_code == 502
    assert Sandbox.list(daemon=new_team(daemon, "tenant")) == []


def test_env_refuses_a_first_key_that_was_removed_and_says_what_to_do(new_daemon):
    daemon = new_daemon()
    box = Sandbox.create(timeout=1800)
    remove_key(daemon, daemon.env["E2B_API_KEY"])
    assert f"`sandboxd key create > {daemon.data_dir}/api-key`" in refusal(daemon, "env")
    assert box.id in operate(daemon, "ls")
    daemon.host.run(f"{daemon.command('key create')} > {daemon.data_dir}/api-key")
    assert daemon.host.read(daemon.data_dir / "api-key").strip() in operate(daemon, "env")


def test_df_adds_up_and_prune_frees_what_it_is_told_to(new_daemon):
    daemon = new_daemon()
    team = new_team(daemon, "other")
    recipe = Recipe().run("head -c 6M /dev/urandom > made")
    Template.build("built", recipe, cpus=1, memory_mib=512, daemon=team)
    running, paused = with_data(disk_mib=5), with_data(memory_mib=8, daemon=team)
    running.snapshot("saved")
    paused.pause()
    daemon.settle()

    def sizes():
        parts = json.loads(operate(daemon, "df --json"))["parts"]
        return {(it["team"], it["kind"], it["name"]): it["bytes"] for it in parts}

    def adds_up():
        du = daemon.host.attempt(f"du -sB1 {daemon.data_dir}").stdout.split()[0]
        return abs(sum(sizes().values()) - int(du)) < 64 << 10

    wait_for("df to equal du", adds_up)
    found = sizes()
    for part, least_mib in {
        (None, "template", "base"): 300,
        ("other", "template", "built:default"): 6,
        ("other", "buildCache", "finished steps"): 6,
        ("other", "sandbox", paused.id): 8,
        ("default", "sandbox", running.id): 5,
        ("default", "snapshot", "saved:default"): 5,
    }.items():
        assert found[part] >= least_mib * MIB, found
    assert found["other", "template", "built:default"] < 300 * MIB
    assert [line.split()[0] for line in operate(daemon, "df").splitlines()[:4]] == [
        "TEAM",
        "(server)",
        "default",
        "other",
    ]
    pool = operate(daemon, "pool")
    assert "other/built:default" in pool
    assert (daemon.pool()["snapshots"]["snapshots"], daemon.pool()["cachedSteps"] > 0) == (2, True)
    assert daemon.pool()["buildCacheBytes"] > 6 * MIB

    assert paused.id in refusal(daemon, "prune --paused")
    operate(daemon, "prune --paused --snapshots --older-than 1d --force")
    wait_for("the cache to go", lambda: "buildCache" not in {kind for _, kind, _ in sizes()})
    assert paused.info().state == "paused"
    assert "saved:default" in operate(daemon, "prune --paused --snapshots --force")
    assert {name for team, _, name in sizes() if team} == {"built:default", running.id}
