"""The toolkit in LangChain's own suites, and in agents."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_tests.integration_tests import ToolsIntegrationTests
from langchain_tests.unit_tests import ToolsUnitTests
from langgraph.checkpoint.memory import InMemorySaver
from support.scripted import Scripted

from devtools.host import wait_for
from sandboxd import Sandbox
from sandboxd.langchain import SandboxToolkit

pytestmark = pytest.mark.any_runtime

EXAMPLES = {
    "shell": {"command": "echo hi"},
    "python": {"code": "1 + 1"},
    "read_file": {"path": "/etc/hosts"},
    "write_file": {"path": "a", "content": "a"},
    "browser": {"action": "read"},
    "checkpoint": {},
    "roll_back": {"name": "last"},
}


class EachTool:
    @pytest.fixture(autouse=True, params=EXAMPLES)
    def _choose(self, request, toolkit):
        (self.chosen,) = toolkit.get_tools([request.param])

    @property
    def tool_constructor(self):
        return self.chosen

    @property
    def tool_invoke_params_example(self):
        return EXAMPLES[self.chosen.name]


class TestUnit(EachTool, ToolsUnitTests):
    @pytest.fixture
    def toolkit(self):
        return SandboxToolkit()


class TestIntegration(EachTool, ToolsIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def toolkit(cls, shared_daemon):
        shared_daemon.use()
        with SandboxToolkit() as toolkit:
            yield toolkit


def test_a_mistaken_option_is_refused_at_once():
    with pytest.raises(TypeError, match="memory_mb"):
        SandboxToolkit(memory_mb=1)
    with pytest.raises(ValueError, match="there are shell, python"):
        SandboxToolkit().get_tools(["bash"])


async def test_each_thread_has_one_sandbox(daemon):
    model = Scripted(script=lambda command: [("shell", {"command": command})])
    async with SandboxToolkit("base", metadata={"app": "mine"}) as toolkit:
        agent = create_agent(model, toolkit.get_tools(), checkpointer=InMemorySaver())

        async def ask(thread, words):
            state = await agent.ainvoke(
                {"messages": [words]}, {"configurable": {"thread_id": thread}}
            )
            return state["messages"][-1].text

        (shell,), config = toolkit.get_tools(["shell"]), {"configurable": {"thread_id": 1}}
        await asyncio.gather(*(shell.ainvoke(f"touch {name}", config) for name in "abc"))
        assert [await ask("1", "ls"), await ask("2", "ls")] == ["a\nb\nc", "[no output]"]
        assert toolkit.sandbox(1).files.exists("a")
        assert not await (await toolkit.asandbox("2")).files.exists("a")
        assert len(Sandbox.list(metadata={"app": "mine"})) == 2
        await toolkit.aforget("2")
        assert len(Sandbox.list()) == 1
    assert Sandbox.list() == []


def test_a_named_toolkits_sandboxes_pause_and_are_found_again(daemon):
    with SandboxToolkit("base", name="app", idle_seconds=600) as toolkit:
        sandbox = toolkit.sandbox("thread")
        sandbox.files.write("kept", "yes")
    sandbox.set_timeout(0)
    wait_for("the pause", lambda: sandbox.info().state == "paused")
    again = SandboxToolkit("base", name="app")
    assert again.sandbox("thread").files.read("kept") == "yes"
    again.forget("thread")
    assert Sandbox.list() == []
