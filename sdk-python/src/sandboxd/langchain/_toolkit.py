"""The tools of `tools.json`, as LangChain wants them."""

import inspect
import json
from collections.abc import Iterable
from importlib.resources import files
from typing import Any, Literal, Self

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, BaseToolkit, ToolException
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, create_model

from .. import AsyncSandbox, AuthenticationError, Sandbox, SandboxdError, UnreachableError
from .._code import TEMPLATE
from .._modes import finish
from ._content import Block, clip, text
from ._history import BISECT_RUNS, HISTORY_TOOLS
from ._threads import OnBlockingWire, Threads
from ._tools import TOOLS, resolve

_SPECS = {
    it["name"]: it for it in json.loads(files(__package__).joinpath("tools.json").read_text())
}
_TYPES = {"string": str, "integer": int, "boolean": bool, "array": list[str]}
_NO_THREAD = ""
_REPLACED = "[Your earlier sandbox has ended, and this one is new. Your checkpoints remain.]\n"


def _schema(spec: Any) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, it in spec["inputSchema"]["properties"].items():
        kind: Any = Literal[*it["enum"]] if "enum" in it else _TYPES[it["type"]]
        bounds = {"ge": it.get("minimum"), "le": it.get("maximum")}
        bounds |= {"min_length": it.get("minItems"), "max_length": it.get("maxItems")}
        fields[name] = kind, Field(it.get("default", ...), description=it["description"], **bounds)
    return create_model(spec["name"], __config__=ConfigDict(extra="forbid"), **fields)


def _explain(error: Any) -> str:
    assert isinstance(error, ValidationError)
    faults = (f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors())
    return f"the arguments are invalid: {'; '.join(faults)}"


class SandboxTool(BaseTool):
    """One of a toolkit's tools. An error that a model can fix is returned to it as a message."""

    _threads: Threads = PrivateAttr()

    def _run(self, config: RunnableConfig, **arguments: Any) -> str | list[Block]:
        return finish(self._call(OnBlockingWire, config, arguments))

    async def _arun(self, config: RunnableConfig, **arguments: Any) -> str | list[Block]:
        return await self._call(AsyncSandbox, config, arguments)

    def _parse_input(self, tool_input: Any, tool_call_id: str | None) -> dict[str, Any]:
        """Fills the defaults in, also for a bare string."""
        if isinstance(tool_input, str):
            tool_input = {next(iter(self.args)): tool_input}
        schema: Any = self.args_schema
        return dict(schema.model_validate(tool_input))

    async def _call(
        self, kind: type[AsyncSandbox], config: RunnableConfig, arguments: dict[str, Any]
    ) -> str | list[Block]:
        thread = str(config.get("configurable", {}).get("thread_id", _NO_THREAD))
        seconds = arguments.get("timeout", 0) * (BISECT_RUNS if self.name == "bisect" else 1)
        # If there is no sandbox to be had, no model can help it.
        sandbox, is_new = await self._threads.sandbox(kind, thread, seconds)
        notice = _REPLACED if is_new else ""
        if self.name in ("checkpoint", "roll_back"):
            arguments["store"] = self._threads.checkpoints(thread)
        try:
            if "path" in arguments:
                arguments["path"] = await resolve(sandbox, arguments["path"])
            blocks = await (TOOLS | HISTORY_TOOLS)[self.name](sandbox, **arguments)
        except (UnreachableError, AuthenticationError):
            raise
        except SandboxdError as error:
            raise ToolException(notice + clip(str(error))) from error
        except ToolException as error:
            raise ToolException(f"{notice}{error}") from None
        if all(block["type"] == "text" for block in blocks):
            return notice + "\n".join(block["text"] for block in blocks)
        return [text(notice), *blocks] if notice else blocks


class SandboxToolkit(BaseToolkit):
    """A shell, Python, files, a browser and checkpoints, in one sandbox for each LangGraph thread.

    A sandbox starts at its thread's first tool call, pauses after `idle_seconds` without one, and
    resumes at the next. `close` kills them all, unless the toolkit has a `name`: then they stay,
    and a toolkit of that name in any process finds them. With a `sandbox`, all threads use that.
    With `history`, each sandbox takes a checkpoint after each step, and there are tools that go
    back, compare and search. The other keywords go to `Sandbox.create`.
    """

    _threads: Threads = PrivateAttr()
    _may_have_desktop: bool = PrivateAttr()

    def __init__(
        self,
        template: str = TEMPLATE,
        *,
        name: str | None = None,
        idle_seconds: int = 300,
        sandbox: Sandbox | AsyncSandbox | None = None,
        history: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        inspect.signature(Sandbox.create).bind(**options)
        if sandbox and (name or options or template != TEMPLATE):
            raise TypeError("a toolkit that is given a sandbox takes no options for new ones")
        if taken := {"timeout", "idempotency_key"} & options.keys():
            raise TypeError(f"the toolkit sets {taken.pop()} itself; it has idle_seconds and name")
        options = {"template": template, **options}
        self._threads = Threads(name, idle_seconds, sandbox, history, options)
        self._may_have_desktop = bool(sandbox) or template not in ("base", TEMPLATE)

    def get_tools(self, names: Iterable[str] | None = None) -> list[BaseTool]:
        """Returns the tools that `names` lists, or else all that its sandboxes may have use for."""
        if names is None:
            names = [name for name in _SPECS if name != "computer" or self._may_have_desktop]
            names = [name for name in names if name not in HISTORY_TOOLS or self._threads.history]
        return [self._tool(name) for name in names]

    def _tool(self, name: str) -> SandboxTool:
        if name not in _SPECS:
            raise ValueError(f"there is no tool {name!r}; there are {', '.join(_SPECS)}")
        tool = SandboxTool(
            name=name,
            description=_SPECS[name]["description"],
            args_schema=_schema(_SPECS[name]),
            handle_tool_error=True,
            handle_validation_error=_explain,
        )
        tool._threads = self._threads
        return tool

    def sandbox(self, thread_id: object = _NO_THREAD) -> Sandbox:
        """Returns a thread's sandbox, so that you can put files in or take them out."""
        sandbox, _ = finish(self._threads.sandbox(OnBlockingWire, str(thread_id)))
        return Sandbox(sandbox._guest)

    async def asandbox(self, thread_id: object = _NO_THREAD) -> AsyncSandbox:
        """The same as `sandbox`, for asyncio."""
        sandbox, _ = await self._threads.sandbox(AsyncSandbox, str(thread_id))
        return sandbox

    def forget(self, thread_id: object = _NO_THREAD) -> None:
        """Kills that thread's sandbox, and removes its checkpoints."""
        finish(self._threads.forget(OnBlockingWire, str(thread_id)))

    async def aforget(self, thread_id: object = _NO_THREAD) -> None:
        """The same as `forget`, for asyncio."""
        await self._threads.forget(AsyncSandbox, str(thread_id))

    def close(self) -> None:
        """Kills the toolkit's sandboxes, unless it has a name. So does the end of a `with`."""
        finish(self._threads.close(OnBlockingWire))

    async def aclose(self) -> None:
        """The same as `close`, for asyncio."""
        await self._threads.close(AsyncSandbox)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
