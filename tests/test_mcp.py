"""`sandboxd mcp` and the official client. test_agent_tools.py has what its tools do."""

import asyncio
import contextlib
import subprocess

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from support.guest import TIMEOUT

from devtools.host import BINARY, wait_for
from sandboxd import Sandbox
from sandboxd.langchain import SandboxToolkit

pytestmark = pytest.mark.any_runtime


@pytest.fixture
def endpoint(daemon):
    command = [BINARY, "mcp", "--template", "base", "--http", "127.0.0.1:0"]
    env = {"SANDBOXD_URL": daemon.url}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
        yield server.stderr.readline().split()[-1]
        server.terminate()
    assert server.returncode == 0


@contextlib.asynccontextmanager
async def over_http(url, key, mode="auto"):
    headers = {"Authorization": f"Bearer {key}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=TIMEOUT, trust_env=False) as http,
        mcp.Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


async def shell(client, command):
    return (await client.call_tool("shell", {"command": command})).content[0].text


async def test_over_http_each_name_and_team_has_its_own_sandbox(daemon, endpoint):
    key = daemon.env["SANDBOXD_API_KEY"]
    for headers in ({}, {"Authorization": "Bearer e2b_00"}):
        assert httpx2.post(endpoint, headers=headers, timeout=TIMEOUT).status_code == 401
    with pytest.RaisesGroup(
        pytest.RaisesExc(match="does not know the API key"), flatten_subgroups=True
    ):
        async with over_http(endpoint, "e2b_00"):
            pass
    async with over_http(endpoint, key) as client:
        listed = {
            it.name: set(it.input_schema["properties"]) for it in (await client.list_tools()).tools
        }
        assert listed == {it.name: set(it.args) for it in SandboxToolkit().get_tools()}
        await asyncio.gather(shell(client, "touch a"), shell(client, "touch b"))
    async with over_http(f"{endpoint}/", key, mode="legacy") as client:
        assert await shell(client, "ls") == "a\nb"
    async with over_http(f"{endpoint}/other", key) as client:
        assert await shell(client, "ls") == "[no output]"

    stranger = daemon.host.run(daemon.command("key create --team mcp")).strip()
    async with over_http(endpoint, stranger) as client:
        theirs = await shell(client, "ls; hostname")
    assert daemon.api.delete(f"/sandboxes/{theirs}", headers={"X-API-Key": stranger}).is_success


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_cancelled_command_is_killed_and_a_given_sandbox_stays(daemon, mode):
    box = Sandbox.create(timeout=1800)
    arguments = ["mcp", "--sandbox", box.id[:8]]
    server = mcp.StdioServerParameters(command=str(BINARY), args=arguments, env=daemon.env)

    def sleeps(wanted):
        return asyncio.to_thread(wait_for, "sleep", lambda: box.run("pgrep -x sleep").ok == wanted)

    async with mcp.Client(server, mode=mode) as client:
        call = asyncio.create_task(
            client.call_tool("shell", {"command": "sleep 999", "timeout": 999})
        )
        await sleeps(True)
        call.cancel()
        await sleeps(False)
    assert box.info().state == "running"


async def test_it_checks_origins_annotates_tools_and_reports_progress(daemon, endpoint):
    key = daemon.env["SANDBOXD_API_KEY"]
    headers = {"Authorization": f"Bearer {key}", "Origin": "https://page.test"}
    assert httpx2.post(endpoint, headers=headers, timeout=TIMEOUT).status_code == 403
    arguments = ["mcp", "--template", "base"]
    stdio = mcp.StdioServerParameters(command=str(BINARY), args=arguments, env=daemon.env)
    for connection in (over_http(endpoint, key), mcp.Client(stdio)):
        async with connection as client:
            tools, seconds = (await client.list_tools()).tools, []
            assert [it.name for it in tools if it.annotations.read_only_hint] == ["read_file"]
            with pytest.raises(mcp.MCPError, match="no tool 'dance'") as unknown:
                await client.call_tool("dance", {})
            assert unknown.value.code == -32602

            async def note(progress, *_, seconds=seconds):
                seconds.append(progress)

            done = await client.call_tool("shell", {"command": "sleep 3"}, progress_callback=note)
            assert (done.is_error, seconds[0] >= 2) == (False, True)
