"""E2B's option `mcp`, through its SDK and the official MCP client. Packages and repositories come
from stand-in servers."""

import asyncio
import contextlib
import io
import json
import shlex
import string
import tomllib
import typing
import zipfile

import httpx2
import mcp
import pytest
from conftest import connected_daemon, daemon_like
from e2b import CommandExitException, Sandbox, SandboxException, Template
from e2b.exceptions import BuildException
from e2b.sandbox.mcp import McpServer
from mcp.client.streamable_http import streamable_http_client
from support import packages
from support.builds import build
from support.guest import TIMEOUT, background, run, succeeds, visit, wait_until
from support.images import Image, busybox, entry, tar
from support.internet import ALPHA
from test_docker import serve_registry

from devtools.host import CHECKOUT

pytestmark = pytest.mark.slow_on_qemu

SITE = "http://alpha.example.org"
#: A server of the older protocol, with two pages of tools.
PYTHON = """
import json, os, sys

def answer(method, params, state={"count": 0}):
    if method == "initialize":
        about = {"name": "tiny", "version": "1"}
        return {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        names, more = (["exit"], {}) if params.get("cursor") else (["tell"], {"nextCursor": "2"})
        return {"tools": [{"name": it, "inputSchema": {"type": "object"}} for it in names], **more}
    if params["name"] == "exit":
        sys.exit("told to exit")
    state["count"] += 1
    told = {"args": sys.argv[1:], "env": dict(os.environ), "files": os.listdir(), **state}
    return {"content": [{"type": "text", "text": json.dumps(told)}]}

def main():
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = answer(request["method"], request.get("params") or {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)

if __name__ == "__main__":
    main()
"""
TINY = {"run_cmd": f"python3 -Sc {shlex.quote(PYTHON)}"}
#: A server that refuses the older protocol.
MODERN = """
import json, sys

results = {
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
    "tools/list": {"tools": [{"name": "tell", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "2026"}]},
}
for request in map(json.loads, sys.stdin):
    reply = {"error": {"code": -32601, "message": "no such method"}}
    if result := results.get(request["method"]):
        reply = {"result": result | {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
NODE = """#!/usr/bin/env node
const text = JSON.stringify({args: process.argv.slice(2), env: process.env});
const serverInfo = {name: "tiny", version: "1"};
const results = {
  "initialize": {protocolVersion: "2025-06-18", capabilities: {tools: {}}, serverInfo},
  "tools/list": {tools: [{name: "tell", inputSchema: {type: "object"}}]},
  "tools/call": {content: [{type: "text", text}]},
};
require("readline").createInterface({input: process.stdin}).on("line", line => {
  const {id, method} = JSON.parse(line);
  if (id !== undefined) console.log(JSON.stringify({jsonrpc: "2.0", id, result: results[method]}));
});
"""
BUSYBOX = r"""
while read -r line; do
    case $line in
    *'"initialize"'*) result='"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
        "serverInfo": {"name": "tiny", "version": "1"}' ;;
    *tools/list*) result='"tools": [{"name": "tell", "inputSchema": {"type": "object"}}]' ;;
    *tools/call*) result='"content": [{"type": "text",
        "text": "'"$EXA_API_KEY $* $(cat /data/note 2>/dev/null)"'"}]' ;;
    *) continue ;;
    esac
    id=$(echo "$line" | sed 's/.*"id":\([0-9]*\).*/\1/')
    echo '{"jsonrpc": "2.0", "id": '$id', "result": {'$result'}}'
done
"""
#: A server that is written with the official library, of which the gateway has a copy.
OFFICIAL = """
import anyio
from mcp.server.mcpserver import Context, MCPServer

server, released = MCPServer("official"), []

@server.tool()
async def add(a: int, b: int, context: Context) -> int:
    await context.report_progress(1, 2, "half")
    while not released:
        await anyio.sleep(0.05)
    return a + b

@server.tool()
def release(padding: str) -> str:
    released.append(True)
    return padding

@server.prompt()
def greet(name: str) -> str:
    return f"Greet {name}"

@server.resource("notes://first")
def first() -> str:
    return "the first"

@server.resource("notes://by/{author}")
def by(author: str) -> str:
    return f"by {author}"

server.run()
"""


@pytest.fixture(scope="module")
def shared_daemon(seed):
    # Only a daemon outside the stand-in internet can fetch the template's files.
    with daemon_like(seed, {}) as first:
        first.start().prepare("mcp-gateway")
        first.stop()
        with connected_daemon(first, {"egress.dns_servers": [ALPHA]}) as daemon:
            yield daemon


@contextlib.asynccontextmanager
async def connect(daemon, sandbox, mode="auto"):
    address = httpx2.URL(sandbox.get_mcp_url())
    headers = {"Host": address.netloc, "Authorization": f"Bearer {sandbox.get_mcp_token()}"}
    async with httpx2.AsyncClient(headers=headers, timeout=TIMEOUT, trust_env=False) as http:
        transport = streamable_http_client(
            daemon.url + address.path, http_client=http, max_sse_event_size=None
        )
        async with mcp.Client(transport, mode=mode) as client:
            yield client


async def tools(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def tell(client, prefix):
    return json.loads((await client.call_tool(f"{prefix}-tell")).content[0].text)


def configure(sandbox, config, seconds=TIMEOUT - 60, token="second"):
    """As the SDK does, but with the time that an emulated CPU may need."""
    command = f"mcp-gateway --timeout {seconds} --config {shlex.quote(json.dumps(config))}"
    run(sandbox, command, user="root", envs={"GATEWAY_ACCESS_TOKEN": token})
    return Sandbox.connect(sandbox.sandbox_id, timeout=3600)


def status(daemon, sandbox, authorization=None):
    headers = {"Authorization": authorization} if authorization else {}
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    return visit(daemon, sandbox, 50005, "/mcp", "POST", headers, json=ping).status_code


def publish(sandbox):
    """Puts a server in an npm registry, in a Python index and in a git repository."""
    manifest = {"name": "tiny", "version": "1.0.0", "bin": {"tiny": "index.js"}}
    release = manifest | {"dist": {"tarball": f"{SITE}/npm/tiny.tgz"}}
    index = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", PYTHON)
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "entry_points.txt": "[console_scripts]\ntiny = tiny:main\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"tiny-1.0.dist-info/{name}", text)
    files = {
        "out/npm/tiny": json.dumps(index),
        "out/npm/tiny.tgz": packages.tar(
            {"package/package.json": json.dumps(manifest), "package/index.js": NODE}
        ),
        "out/simple/tiny/tiny-1.0-py3-none-any.whl": wheel.getvalue(),
        "source/server.py": PYTHON,
    }
    sandbox.files.write_files([{"path": path, "data": data} for path, data in files.items()])
    run(
        sandbox,
        "cd source && git init -q && git add . && git commit -qm first && cd ../out && "
        "git clone -q --bare --template= ../source owner/tiny.py && "
        "git -C owner/tiny.py update-server-info && "
        f"find * -type f -printf '-T %p {SITE}/%p\\n' | xargs curl -sf -H Expect:",
    )


async def test_a_create_serves_the_holder_of_the_token_until_it_is_configured_anew(daemon):
    config = {"one": TINY | {"envs": {"OWN": "a 'b'"}}, "two": TINY}
    sandbox = Sandbox.create(mcp=config, envs={"SHARED": "yes"}, timeout=3600)
    for mode in ("auto", "legacy"):
        async with connect(daemon, sandbox, mode) as client:
            assert await tools(client) == ["one-tell", "one-exit", "two-tell", "two-exit"]
            one, two = (await tell(client, "one"))["env"], (await tell(client, "two"))["env"]
            assert (one["OWN"], one["SHARED"], "OWN" in two) == ("a 'b'", "yes", False)
            assert sandbox.get_mcp_token() not in one.values()
            with pytest.raises(mcp.MCPError, match="no tool 'tell'; names begin with"):
                await client.call_tool("tell")

    token = Sandbox.connect(sandbox.sandbox_id).get_mcp_token()
    assert status(daemon, sandbox, f"Bearer {token}") == 200
    for wrong in (None, "Bearer", token, f"Basic {token}", f"Bearer {token[:-1]}", b"Bearer \xe9"):
        assert status(daemon, sandbox, wrong) == 401
    assert not succeeds(sandbox, "cat /etc/mcp-gateway/.token")

    async with connect(daemon, configure(sandbox, {"three": TINY})) as client:
        assert await tools(client) == ["three-tell", "three-exit"]
    assert status(daemon, sandbox, f"Bearer {token}") == 401
    assert run(sandbox, "pgrep -cf '^python3 -Sc'") == "1"


async def test_servers_come_from_npm_pypi_git_and_github(daemon):
    mirrors = {
        "npm_config_registry": f"{SITE}/npm",
        "UV_DEFAULT_INDEX": f"{SITE}/simple",
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{SITE}/.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://github.com/",
    }
    first = Sandbox.create("mcp-gateway", envs=mirrors, timeout=3600)
    assert status(daemon, first, "Bearer None") == 401
    publish(first)
    cloned = {"install_cmd": "touch $MADE", "run_cmd": "python3 server.py", "envs": {"MADE": "x"}}
    config = {
        "node": {"npm": "tiny@1.0.0", "args": ["--a", "b c"]},
        "python": {"pypi": "tiny==1.0", "args": ["--a", "b c"]},
        "own": {"git": f"{SITE}/owner/tiny.py", **cloned},
    }
    async with connect(daemon, configure(first, config)) as client:
        assert (await tell(client, "node"))["args"] == ["--a", "b c"]
        assert (await tell(client, "python"))["args"] == ["--a", "b c"]
        assert {*(await tell(client, "own"))["files"]} == {".git", "server.py", "x"}

    second = Sandbox.create(mcp={"github/owner/tiny.py": cloned}, envs=mirrors, timeout=3600)
    async with connect(daemon, second) as client:
        assert {*(await tell(client, "tiny_py"))["files"]} == {".git", "server.py", "x"}


async def test_progress_prompts_resources_and_large_messages_pass_through(daemon):
    official = {
        "run_cmd": f"python3 -c {shlex.quote(OFFICIAL)}",
        "envs": {"PYTHONPATH": "/opt/sandboxd/mcp-gateway"},
    }
    sandbox = configure(Sandbox.create(mcp={}, timeout=3600), {"tiny": TINY, "real": official})
    async with connect(daemon, sandbox) as new, connect(daemon, sandbox, "legacy") as old:
        reports = asyncio.Queue()

        async def report(*progress):
            reports.put_nowait(progress)

        sums = asyncio.gather(
            new.call_tool("real-add", {"a": 1, "b": 2}, progress_callback=report),
            old.call_tool("real-add", {"a": 3, "b": 4}, progress_callback=report),
        )
        assert [await reports.get(), await reports.get()] == [(1, 2, "half")] * 2
        padding = "é" * 2_500_000
        assert (await new.call_tool("real-release", {"padding": padding})).content[
            0
        ].text == padding
        assert [it.structured_content["result"] for it in await sums] == [3, 7]

        for client in (new, old):
            assert (await client.call_tool("real-add", {"a": "one"})).is_error
            assert [it.name for it in (await client.list_prompts()).prompts] == ["real-greet"]
            prompt = await client.get_prompt("real-greet", {"name": "Ada"})
            assert prompt.messages[0].content.text == "Greet Ada"
            assert [it.uri for it in (await client.list_resources()).resources] == ["notes://first"]
            assert len((await client.list_resource_templates()).resource_templates) == 1
            assert (await client.read_resource("notes://by/Ada")).contents[0].text == "by Ada"
            with pytest.raises(mcp.MCPError, match="no server has notes://other"):
                await client.read_resource("notes://other")


async def test_servers_outlast_a_pause_and_a_fork_and_return_after_a_crash_or_a_reboot(daemon):
    sandbox = Sandbox.create(mcp={"tiny": TINY | {"install_cmd": "mktemp -p ."}}, timeout=3600)
    async with connect(daemon, sandbox, "legacy") as client:
        before = await tell(client, "tiny")
        sandbox.pause()
        sandbox.connect(timeout=3600)
        assert (await tell(client, "tiny"))["count"] == 2
        (fork,) = sandbox.fork(timeout=3600)
        async with connect(daemon, fork) as other:
            assert [(await tell(it, "tiny"))["count"] for it in (other, other, client)] == [3, 4, 3]

        with pytest.raises(mcp.MCPError, match=r"(?s)'tiny': it exited during.*told to exit"):
            await client.call_tool("tiny-exit")
        assert await tell(client, "tiny") == before

        with pytest.raises(SandboxException, match="is rebooting"):
            run(sandbox, "sudo reboot")
        wait_until(sandbox, "curl -s localhost:50005")
        assert await tell(client, "tiny") == before

        sandbox.pause(keep_memory=False)
        background(sandbox.connect(timeout=3600), "start-mcp-gateway", user="root")
        wait_until(sandbox, "curl -s localhost:50005")
        assert await tell(client, "tiny") == before


async def test_a_server_of_the_newest_protocol_goes_on_beside_one_that_cannot_restart(daemon):
    once = {"run_cmd": f"mkdir started && exec {TINY['run_cmd']}"}
    modern = {"run_cmd": f"python3 -Sc {shlex.quote(MODERN)}", "prefix": "new"}
    sandbox = Sandbox.create(mcp={"once": once, "a b": modern}, timeout=3600)
    async with connect(daemon, sandbox, "legacy") as client:
        with pytest.raises(mcp.MCPError, match="exited during"):
            await client.call_tool("once-exit")
        with pytest.raises(mcp.MCPError, match="File exists"):
            await client.call_tool("once-tell")
        assert (await tools(client), await tell(client, "new")) == (["new-tell"], 2026)


def test_the_catalog_takes_the_settings_that_the_sdk_declares():
    text = (CHECKOUT / "guest-image/templates/mcp-gateway/gateway/catalog.toml").read_text()
    declared, page = (
        typing.get_type_hints(McpServer),
        (CHECKOUT / "docs/mcp-gateway.md").read_text(),
    )
    for name, server in tomllib.loads(text).items():
        settings = string.Template(json.dumps(server)).get_identifiers()
        assert {*settings} == {*getattr(declared[name], "__annotations__", ())}
        assert f"`{name}`" in page


def test_what_is_wrong_is_explained(daemon):
    broken = {"good": TINY, "bad": {"run_cmd": "echo no key >&2; exit 3"}}
    with pytest.raises(SandboxException, match=r"(?s)server 'bad': it exited before.*no key"):
        Sandbox.create(mcp=broken)

    sandbox = Sandbox.create(mcp={"tiny": TINY}, timeout=3600)

    def refusal(config, **options):
        with pytest.raises(CommandExitException) as failed:
            configure(sandbox, config, **options)
        return failed.value.stderr

    for config, cause in [
        ([], "must be an object"),
        ({"a": None}, "must be an object"),
        ({"mongodb": {"connectionString": "secret"}}, "Only these work by name: airtable"),
        ({"exa": {"key": "secret"}}, 'must be {"apiKey": "<string>"}'),
        ({"a": {"npm": "a", "env": {"KEY": "secret"}}}, "`env`: Extra inputs"),
        ({"a": {"npm": "a", "pypi": "a"}}, "`pypi`: Extra inputs"),
        ({"github/a/b": {}}, "`run_cmd`: Field required"),
        ({"github/a": TINY}, "github/<owner>/<repository>"),
        ({"../a": TINY}, "Give it a `prefix`"),
        ({"a": TINY, "a-b": TINY}, "could get the same name"),
    ]:
        assert cause in (said := refusal(config))
        assert "secret" not in said
    assert "set GATEWAY_ACCESS_TOKEN" in refusal({}, token="")
    if not daemon.has_vms:
        assert "only in sandboxes that are VMs" in refusal({"duckduckgo": {}})
    assert status(daemon, sandbox, f"Bearer {sandbox.get_mcp_token()}") == 200

    assert "git clone failed with status 128" in refusal({"a": TINY | {"git": f"{SITE}/none"}})
    failing = TINY | {"install_cmd": "echo full; exit 4"}
    assert "install_cmd failed with status 4. Its log ends with:\nfull" in refusal({"a": failing})
    silent = {"a": {"run_cmd": "sleep 900"}, "b": TINY | {"install_cmd": "sleep 900; true"}}
    assert "it was not ready in time" in refusal(silent, seconds=3)
    wait_until(sandbox, "! pgrep -f '^(sleep 900|python3 -Sc)'")
    assert status(daemon, sandbox, "Bearer second") == 401


async def test_a_template_may_install_servers_and_have_its_own_start_command(daemon):
    template = Template().from_template("mcp-gateway")
    template = template.run_cmd(f"echo {shlex.quote(PYTHON)} > /opt/server.py", user="root")
    build(template.set_start_cmd("sleep infinity", "true"), "own", memory_mb=1024)
    sandbox = Sandbox.create("own", timeout=3600)
    sandbox = configure(sandbox, {"tiny": {"run_cmd": "python3 /opt/server.py"}})
    async with connect(daemon, sandbox) as client:
        assert (await tell(client, "tiny"))["count"] == 1

    with pytest.raises(BuildException, match="can't pull 'mongodb'"):
        build(Template().from_template("mcp-gateway").add_mcp_server("mongodb"), "unknown")
    if not daemon.has_vms:
        with pytest.raises(BuildException, match="only in sandboxes that are VMs"):
            build(Template().from_template("mcp-gateway").add_mcp_server("fetch"), "image")


@pytest.mark.vm_only("containers refuse Docker")
async def test_images_run_by_their_own_names_and_by_those_of_the_catalog(daemon):
    layers = [busybox(), tar(entry("server", BUSYBOX.encode()))]
    image = Image(layers, {"Env": ["PATH=/bin"], "Entrypoint": ["sh", "/server"]})
    source = Sandbox.create("mcp-gateway", timeout=3600)
    serve_registry(source, latest=image)
    mirror = json.dumps({"registry-mirrors": ["http://localhost:5000"]})
    source.files.write("/etc/docker/daemon.json", mirror, user="root")
    source.files.write("data/note", "mounted")
    run(source, "sudo pkill -HUP -x dockerd")
    wait_until(source, "docker info | grep localhost:5000")

    own = {"args": ["a", "b"], "envs": {"EXA_API_KEY": "own"}, "volumes": ["/home/user/data:/data"]}
    config = {"exa": {"apiKey": "k$y"}, "own": {"image": "localhost:5000/tiny", **own}}
    sandbox = configure(source, config)
    (fork,) = sandbox.fork(timeout=3600)
    async with connect(daemon, fork) as client:
        said = [(await client.call_tool(name)).content[0].text for name in await tools(client)]
        assert said == ["k$y ", "own a b mounted"]
    configure(sandbox, {})
    wait_until(sandbox, '[ -z "$(docker ps -aq)" ]')

    # The template's files have the registry, which its start command runs for the pull.
    files = "/home/user/registry /etc/docker/daemon.json"
    run(sandbox, f"tar c {files} | curl -sf -H Expect: -XPUT --data-binary @- {SITE}/registry.tar")
    template = Template().from_template("mcp-gateway").add_mcp_server("exa")
    template = template.run_cmd(f"curl -sf {SITE}/registry.tar | tar xC /", user="root")
    start = "cd /home/user/registry; python3 server.py & start-mcp-gateway"
    build(template.set_start_cmd(start, "curl -s localhost:50005"), "pulled", memory_mb=1024)
    assert run(Sandbox.create("pulled"), "docker images --format '{{.Repository}}'") == "mcp/exa"
