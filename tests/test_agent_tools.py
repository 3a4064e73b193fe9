"""The LangChain toolkit and `sandboxd mcp` have the same tools, so both take these tests."""

import base64
import contextlib
from dataclasses import dataclass

import mcp
import pytest
from e2b import Sandbox as Stock
from support.browser import attachment, start_site, url

from devtools.host import BINARY
from sandboxd import Sandbox
from sandboxd.langchain import SandboxToolkit

pytestmark = pytest.mark.any_runtime

FORM = """<title>Shop</title><form action="/target" target="_blank">
<label>Lamp <input name="q" value="old"></label><select name="size"><option>S<option>XL</select>
</form><button onclick="alert(1); this.innerText = 'Clicked'">Go</button>"""


@dataclass
class Answer:
    text: str
    images: list[bytes]
    is_error: bool


@contextlib.asynccontextmanager
async def through_mcp(daemon, template):
    arguments = ["mcp", "--template", template]
    server = mcp.StdioServerParameters(command=str(BINARY), args=arguments, env=daemon.env)
    async with mcp.Client(server) as client:

        async def call(tool, /, **arguments):
            result = await client.call_tool(tool, arguments)
            text = "\n".join(it.text for it in result.content if it.type == "text")
            images = [base64.b64decode(it.data) for it in result.content if it.type == "image"]
            return Answer(text, images, result.is_error)

        yield call


@contextlib.asynccontextmanager
async def through_langchain(_, template):
    async with SandboxToolkit(template) as toolkit:
        tools, calls = {tool.name: tool for tool in toolkit.get_tools()}, []

        async def call(tool, /, **arguments):
            """Blocking and async take turns."""
            calls.append({"type": "tool_call", "id": "1", "name": tool, "args": arguments})
            if len(calls) % 2:
                said = tools[tool].invoke(calls[-1])
            else:
                said = await tools[tool].ainvoke(calls[-1])
            blocks = [it for it in said.content_blocks if it["type"] == "image"]
            images = [base64.b64decode(it["base64"]) for it in blocks]
            return Answer(said.text, images, said.status == "error")

        yield call


@pytest.fixture(params=[through_langchain, through_mcp], ids=["langchain", "mcp"])
def tools(request, daemon):
    yield lambda template="base": request.param(daemon, template)
    assert daemon.api.get("/v2/sandboxes").json() == daemon.api.get("/snapshots").json() == []


async def says(answer):
    answer = await answer
    assert not answer.is_error, answer.text
    return answer.text


async def complains(answer):
    answer = await answer
    assert answer.is_error, answer.text
    return answer.text


async def test_shell_files_and_checkpoints(tools):
    async with tools() as call:
        assert await says(call("shell", command="echo é; exit 3")) == "é\n[exit status 3]"
        flood = await says(call("shell", command="seq 100000"))
        assert (len(flood) < 16_100, flood[:4], flood[-6:]) == (True, "1\n2\n", "100000")
        assert "longer timeout" in await complains(call("shell", command="sleep 99", timeout=1))
        assert "command" in await complains(call("shell"))
        assert "timeout" in await complains(call("shell", command="true", timeout=0))
        assert "in the shell" in await complains(call("python", code="1"))

        lines = "".join(f"{number:09}\r\n" for number in range(1, 2001))
        await says(call("write_file", path="a/b", content=lines))
        assert (await says(call("read_file", path="a/b"))).endswith("start_line=1455.]")
        assert await says(call("read_file", path="a/b", start_line=2000)) == "000002000\r\n"
        assert "no line 2001" in await says(call("read_file", path="a/b", start_line=2001))
        assert "not UTF-8" in await complains(call("read_file", path="/bin/true"))
        assert "does not exist" in await complains(call("read_file", path="missing"))

        assert "no checkpoint 'last'" in await complains(call("roll_back"))
        await says(call("checkpoint"))
        await says(call("shell", command="rm -r a"))
        await says(call("roll_back"))
        (info,) = Sandbox.list()
        Sandbox.connect(info.id).pause()
        assert await says(call("shell", command="ls a")) == "b"
        Sandbox.connect(info.id).kill()
        assert await says(call("shell", command="ls")) == (
            "[Your earlier sandbox has ended, and this one is new. Your checkpoints remain.]"
            "\n[no output]"
        )
        await says(call("roll_back"))
        await says(call("shell", command="(cd a && sleep 999) > log 2>&1 &"))
        assert await says(call("shell", command="ls a")) == "b"
        await says(call("write_file", path="long", content="x" * 20_000))
        assert "middle of a long line" in await says(call("read_file", path="long"))
        (fork,) = Sandbox.connect(Sandbox.list()[0].id).fork()
    assert [it.id for it in Sandbox.list()] == [fork.id]
    fork.kill()


async def test_python(tools):
    async with tools("code-interpreter-v1") as call:
        assert await says(call("python", code="x = 2; print('out'); x * 21")) == "out\n42"
        assert "ZeroDivisionError" in await complains(call("python", code="1 / 0"))
        endless = call("python", code="import time; time.sleep(999)", timeout=2)
        assert "Variables remain" in await complains(endless)
        code = (
            "from PIL import Image; a = Image.new('L', (x, x)); a.save('a.png'); display(*[a] * 4)"
        )
        drawn = await call("python", code=code, timeout=900)
        assert (drawn.text, len(drawn.images)) == ("[Only 4 of 5 images are shown.]", 4)
        assert (await call("read_file", path="a.png")).images[0].startswith(b"\x89PNG")
        await says(call("shell", command="sudo truncate -s 40 a.png"))
        assert "left out" in await says(call("read_file", path="a.png"))


async def test_browser(tools):
    async with tools() as call:

        def browser(action, **arguments):
            return call("browser", action=action, **arguments)

        assert "nothing listens" in await complains(browser("open", url="localhost:8000"))
        start_site(Stock.connect(Sandbox.list()[0].id))
        page = await says(browser("open", url=url(FORM)))
        assert page.startswith("Shop <http://localhost:8000/")
        assert page.endswith(
            '[1] text "Lamp" old\n[2] select-one "size" S of S, XL\n[3] submit "Go"'
        )
        assert "Clicked" in await says(browser("click", element=3))
        assert "no element 9" in await complains(browser("click", element=9))
        await says(browser("type", element=2, text="XL"))
        page = await says(browser("type", element=1, text='a"); é', submit=True))
        assert "\n/target?q=a%22%29%3B+" in page
        assert page.endswith("&size=XL")
        assert (await says(browser("back"))).startswith("Shop")
        assert (await browser("screenshot")).images[0].startswith(b"\xff\xd8")
        assert "part 1 of 2" in await says(browser("open", url=url("word ", times=2000)))
        assert "action" in await complains(browser("dance"))


async def test_the_browser_shows_the_slow_page_that_an_action_leads_to(tools):
    slow = url("Arrived", delay=2)
    page = f"""<title>Start</title><a href="{slow}">Now</a>
    <button onclick="setTimeout(() => location = '{slow}', 100)">Soon</button>
    <form action="/target"><input name="delay"></form>
    <a href="{attachment("a.txt", "a")}&delay=2">Download</a>"""
    async with tools() as call:
        await says(call("shell", command="true"))
        start_site(Stock.connect(Sandbox.list()[0].id))
        for order, expected in [
            ({"action": "click", "element": 1}, "\nArrived"),
            ({"action": "click", "element": 2}, "\nArrived"),
            ({"action": "type", "element": 3, "text": "2", "submit": True}, "\n/target?delay=2"),
            ({"action": "click", "element": 4}, "Start <"),
        ]:
            await says(call("browser", action="open", url=url(page)))
            assert expected in await says(call("browser", **order)), order
