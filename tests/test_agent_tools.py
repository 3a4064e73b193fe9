"""The LangChain toolkit and `sandboxd mcp` have the same tools, so both take these tests."""

import base64
import contextlib
from dataclasses import dataclass

import httpx
import mcp
import pytest
from e2b import Sandbox as Stock
from support.browser import OTHER_SITE, SITE, attachment, start_site, url
from support.guest import TIMEOUT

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
async def through_mcp(daemon, template, history):
    arguments = ["mcp", "--template", template, *["--history"] * history]
    server = mcp.StdioServerParameters(command=str(BINARY), args=arguments, env=daemon.env)
    async with mcp.Client(server) as client:

        async def call(tool, /, **arguments):
            result = await client.call_tool(tool, arguments)
            text = "\n".join(it.text for it in result.content if it.type == "text")
            images = [base64.b64decode(it.data) for it in result.content if it.type == "image"]
            return Answer(text, images, result.is_error)

        yield call


@contextlib.asynccontextmanager
async def through_langchain(_, template, history):
    async with SandboxToolkit(template, history=history) as toolkit:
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
    yield lambda template="base", history=False: request.param(daemon, template, history)
    assert daemon.api.get("/v2/sandboxes").json() == daemon.api.get("/snapshots").json() == []


async def says(answer):
    answer = await answer
    assert not answer.is_error, answer.text
    return answer.text


async def complains(answer):
    answer = await answer
    assert answer.is_error, answer.text
    return answer.text


async def test_history_and_searches(tools):
    async with tools(history=True) as call:
        await says(call("shell", command="mkdir p; cd p"))
        await says(call("write_file", path="state", content="ok\n"))
        await says(call("shell", command="echo bad > state; false"))
        assert await says(call("history", count=3)) == (
            "1: run mkdir p; cd p\n2: write /home/user/p/state\n"
            "3: run echo bad > state; false [exit code 1]"
        )
        assert (await says(call("diff", from_step=2, path="state"))).endswith("-ok\n+bad\n")
        assert await says(call("bisect", command="grep -c ok state")) == (
            "The command passes after step 2, and fails after step 3: "
            "run echo bad > state; false\n0"
        )
        assert await says(call("try_each", commands=["cat state; false", "echo new > state"])) == (
            "[1: exit code 1]\nbad\n[2: exit code 0]\n[Your sandbox now has the state of 2.]"
        )
        assert await says(call("shell", command="cat state")) == "new"
        assert "commands" in await complains(call("try_each", commands=[]))
        assert "no step 99" in await complains(call("go_to_step", step=99))
        await says(call("go_to_step", step=2))
        assert await says(call("shell", command="cat state")) == "ok"


async def test_shell_files_and_checkpoints(tools):
    async with tools() as call:
        assert await says(call("shell", command="echo é; exit 3")) == "é\n[exit status 3]"
        flood = await says(call("shell", command="seq 100000"))
        assert (len(flood) < 16_100, flood[:4], flood[-6:]) == (True, "1\n2\n", "100000")
        assert "longer timeout" in await complains(call("shell", command="sleep 99", timeout=1))
        assert "command" in await complains(call("shell"))
        assert "timeout" in await complains(call("shell", command="true", timeout=0))
        assert "offset" in await complains(call("read_file", path="/etc/hosts", offset=2))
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
        await says(call("shell", command="truncate -s 40 a.png"))
        assert "left out" in await says(call("read_file", path="a.png"))


async def test_python_and_the_shell_are_one_user(tools):
    async with tools("code-interpreter-v1") as call:
        code = "import os; os.system('git init -q repo'); open('repo/a', 'w').close(); x = 1"
        await says(call("python", code=code))
        commit = "cd repo && echo b >> a && git add a && git commit -qm first && stat -c %U a"
        assert await says(call("shell", command=commit)) == "user"
        code = "!cd repo && git log --format=%s && echo $HOME && sudo id -un"
        assert (await says(call("python", code=code))).split() == ["first", "/home/user", "root"]
        cell = Sandbox.get(Sandbox.list()[0].id).run_code("os.getuid(), os.environ['HOME'], x")
        assert cell.text == "(0, '/root', 1)"
        assert await says(call("python", code="os.getuid()")) == "1000"

        code = "%cd -q repo\n!git -c color.ui=always log --format=%C\\(red\\)%s"
        assert (await says(call("python", code=code))).strip() == "first"
        assert "SystemExit: 3" in await complains(call("python", code="exit(3); x = 2"))
        assert await says(call("python", code="import time; time.sleep(1); x")) == "1"


async def test_the_shell_keeps_its_folder_and_variables(tools):
    async with tools() as call:

        def shell(command):
            return says(call("shell", command=command))

        await shell(
            "touch mine; mkdir a; cd a; export A='x\n y'; B=(1 2); f() { echo $A ${B[1]}; }"
        )
        assert await shell("set -e; C=3; false; echo never") == "[exit status 1]"
        assert await shell("false; f; echo $C $PWD") == "x y 2\n3 /home/user/a"
        wrote = await says(call("write_file", path="new", content="text"))
        assert wrote == "Wrote 4 bytes to /home/user/a/new."
        assert await says(call("read_file", path="~/a/new")) == "text"
        await shell("trap 'echo own' EXIT; unset B; rm -r ../a")
        assert sorted((await shell("rm -f *; f; ls ~")).splitlines()) == [
            "[The working folder /home/user/a no longer exists; leave it with cd.]",
            "mine",
            "x y",
        ]
        assert "syntax error" in await shell("cd; f(")
        await shell("cd; python3 -m venv --without-pip env && . env/bin/activate")
        assert await shell("which python") == "/home/user/env/bin/python"
        assert await shell(f"wc -c <<'END'\n{'$x' * 100_000}\nEND") == "200001"


async def test_editing_sharing_and_previews(daemon, tools):
    async with tools() as call:

        def edit(old, new, **options):
            return call("edit_file", path="a b&c", old_text=old, new_text=new, **options)

        await says(call("write_file", path="a b&c", content="\ufeffone\r\ntwo\r\ntwo\r\n"))
        assert "2 times" in await complains(edit("two", "2"))
        assert "not in the file" in await complains(edit("three", "3"))
        assert "the same" in await complains(edit("one", "one"))
        assert "is empty" in await complains(edit("", "x"))
        assert await says(edit("one\ntwo", "é\ntwo")) == "Replaced 1 place in /home/user/a b&c."
        assert (
            await says(edit("two", "2", replace_all=True))
            == "Replaced 2 places in /home/user/a b&c."
        )
        binary = call("edit_file", path="/bin/true", old_text="ELF", new_text="")
        assert "not UTF-8" in await complains(binary)

        link = await says(call("share_file", path="a b&c"))
        assert httpx.get(link, timeout=TIMEOUT).content == "\ufeffé\r\n2\r\n2\r\n".encode()
        assert "does not exist" in await complains(call("share_file", path="missing"))
        assert "a folder" in await complains(call("share_file", path="/tmp"))

        assert "Nothing listens on port 8000" in await says(call("preview_url", port=8000))
        await says(call("shell", command="echo page > index.html; python -m http.server &"))
        Sandbox.get(Sandbox.list()[0].id).wait_for_port(8000, timeout=TIMEOUT)
        host = httpx.URL(await says(call("preview_url", port=8000))).netloc
        assert httpx.get(daemon.url, headers={"Host": host}, timeout=TIMEOUT).text == "page\n"
        Sandbox.get(Sandbox.list()[0].id).pause()
        assert httpx.get(daemon.url, headers={"Host": host}, timeout=TIMEOUT).text == "page\n"


async def test_browser(tools):
    async with tools() as call:

        def browser(action, **arguments):
            return call("browser", action=action, **arguments)

        assert "nothing listens" in await complains(browser("open", url="localhost:8000"))
        start_site(Stock.connect(Sandbox.list()[0].id))
        page = await says(browser("open", url=url(FORM)))
        assert page.startswith("Shop <http://localhost:8000/")
        assert page.endswith('[1] textbox "Lamp" old\n[2] combobox "" S of S, XL\n[3] button "Go"')
        assert "Clicked" in await says(browser("click", element=3))
        assert "no element 9" in await complains(browser("click", element=9))
        await says(browser("type", element=2, text="XL"))
        page = await says(browser("type", element=1, text='a"); é', submit=True))
        assert "\n/target?q=a%22%29%3B+" in page
        assert page.endswith("&size=XL")
        assert (await says(browser("close"))).startswith("Shop")
        await says(browser("open", url=url("other")))
        assert (await says(browser("back"))).startswith("Shop")
        assert (await browser("screenshot")).images[0].startswith(b"\xff\xd8")
        assert "part 1 of 2" in await says(browser("open", url=url("word ", times=3000)))
        assert "action" in await complains(browser("dance"))


async def test_the_browser_sees_frames_the_shadow_dom_and_popups(tools):
    def frame(name, site):
        body = f"<button onclick='this.innerText += 2'>{name}</button>"
        return f'<iframe title={name} src="{url(body, site)}"></iframe>'

    login = url("<title>Login</title><button onclick=setTimeout(window.close,100)>Done")
    page = f"""<h2>Top</h2><p>Some <b>bold</b> text<script>document.write("\\ud83d")</script></p>
    <table><tr><th>A<th>B<tr><td>1<td>2</table>{frame("Near", SITE)}{frame("Far", OTHER_SITE)}
    <div><template shadowrootmode=closed><input aria-label=Hidden></template></div>
    <input type=password value=secret><input type=checkbox aria-label=Agree>
    <div onclick="document.body.prepend(document.createElement('button'))">More</div>
    <button onclick="window.open('{login}')">Pop"""
    async with tools() as call:

        def browser(action, **arguments):
            return says(call("browser", action=action, **arguments))

        await says(call("shell", command="true"))
        start_site(Stock.connect(Sandbox.list()[0].id))
        listing = await browser("open", url=url(page))
        assert listing.replace("\ufffd", "").split("\n")[2:] == [
            *["## Top", "Some bold text", "A | B", "1 | 2"],
            *['<frame "Near">', '[1] button "Near"', "</frame>"],
            *['<frame "Far">', '[2] button "Far"', "</frame>"],
            *['[3] textbox "Hidden"', '[4] textbox "" ••••••', '[5] checkbox "Agree" unchecked'],
            *['[6] clickable ""', "More", '[7] button "Pop"'],
        ]
        assert (await browser("click", element=6)).split("\n")[2] == '[8] button ""'
        assert '[1] button "Near2"' in await browser("click", element=1)
        assert '[2] button "Far2"' in await browser("click", element=2)
        assert '[3] textbox "Hidden" typed' in await browser("type", element=3, text="typed")
        assert '"Agree" checked' in await browser("click", element=5)

        popup = await browser("click", element=7)
        assert (popup[:7], "Tab 2 (this one): Login" in popup) == ("Login <", True)
        assert '[7] button "Pop"' in await browser("switch", tab=1)
        assert "no tab 3" in await complains(call("browser", action="switch", tab=3))
        await browser("switch", tab=2)
        assert '[7] button "Pop"' in await browser("click", element=1)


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
