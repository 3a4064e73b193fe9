"""What runs in a sandbox: commands, cells, servers and its browser."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self

from . import _code, _process
from ._capture import MAX_OUTPUT
from ._errors import DisconnectedError, PortClosedError, TimedOutError, untrusted
from ._files import Files
from ._guest import Data
from ._http import PATIENCE
from ._lifecycle import Lifecycle, Own
from ._modes import Async, Blocking, Mode, operation
from ._process import Command, OnText, Process
from ._results import CommandResult, Execution, Result

_TERMINAL_ENV = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
_PROBE_SECONDS = 0.1
#: A server that has taken the connection and says nothing for this long is there.
_SILENCE_SECONDS = 5


class BaseSandbox(Lifecycle[Mode, Own]):
    @property
    def files(self) -> Files[Mode]:
        return Files(self._mode, self._guest)

    @operation
    async def run(
        self,
        command: Command,
        *,
        stdin: Data | None = None,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        check: bool = False,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        max_output: int = MAX_OUTPUT,
    ) -> CommandResult:
        """Runs a command to its end: text through bash, or a list with no shell.

        It is killed with all its children at the `timeout`, and when the caller is interrupted or
        cancelled. With `check`, a failure raises `CommandError`. The callbacks get all the text as
        it comes; the result keeps `max_output` bytes of each stream, from its start and its end.
        """
        return await _process.run(
            self._guest,
            command,
            stdin=stdin,
            timeout=timeout,
            cwd=cwd,
            env=env,
            user=user,
            check=check,
            on_stdout=on_stdout,
            on_stderr=on_stderr,
            max_output=max_output,
        )

    @operation
    async def start(
        self,
        command: Command,
        *,
        stdin: bool = False,
        detach: bool = False,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> Process[Mode]:
        """Starts a command and returns at once. `detach` drops its output, as suits a server."""
        events = await _process.start(
            self._guest, command, stdin=stdin, timeout=timeout, cwd=cwd, env=env, user=user
        )
        if detach:
            await events.items.aclose()
        return Process(self._mode, self._guest, events, is_terminal=False)

    @operation
    async def terminal(
        self,
        command: Command = ("bash", "-il"),
        *,
        size: tuple[int, int] = (80, 24),
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> Process[Mode]:
        """Starts a command on a PTY of that many columns and rows."""
        env = {**_TERMINAL_ENV, **(env or {})}
        events = await _process.start(
            self._guest, command, terminal=size, cwd=cwd, env=env, user=user
        )
        return Process(self._mode, self._guest, events, is_terminal=True)

    @operation
    async def attach(self, pid: int, *, terminal: bool = False) -> Process[Mode]:
        """Picks a process up, as after a pause or in a fork. Its earlier output is not replayed."""
        return Process(self._mode, self._guest, await _process.attach(self._guest, pid), terminal)

    @operation
    async def run_code(
        self,
        code: str,
        *,
        language: str | None = None,
        context: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_result: Callable[[Result], object] | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Execution:
        """Runs a notebook cell, in a sandbox of the template `code-interpreter-v1`.

        Variables last from cell to cell, in each `language` (Python unless it is given) or in a
        `context` from `create_context`.
        """
        body = {
            "code": code,
            "language": language,
            "context_id": context,
            "env_vars": dict(env or {}),
        }
        reply = await _code.post(self._guest, "/execute", body, timeout)
        callbacks = {"stdout": on_stdout, "stderr": on_stderr, "result": on_result}
        return await _code.follow(reply, _code.Cell(max_output), callbacks)

    @operation
    async def create_context(self, language: str = "python", *, cwd: str | None = None) -> str:
        """Starts a further kernel, and returns its id."""
        reply = await _code.post(
            self._guest, "/contexts", {"language": language, "cwd": cwd}, PATIENCE
        )
        answer = await reply.json()
        with untrusted():
            return str(answer["id"])

    def url(self, port: int) -> str:
        """Where a server in the sandbox is reached from outside."""
        scheme, _ = self._guest.http.daemon.url.split(":", 1)
        return f"{scheme}://{port}-{self.id}.{self._guest.domain}"

    @property
    def traffic_headers(self) -> dict[str, str]:
        """What a request to `url` needs, if the sandbox is not public."""
        return self._guest.traffic_headers

    @operation
    async def wait_for_port(self, port: int, *, timeout: float = 60) -> str:
        """Returns its URL once something listens on the port, which gets one `OPTIONS /`."""
        deadline, guest = time.monotonic() + timeout, self._guest
        while True:
            with suppress(PortClosedError):
                with suppress(DisconnectedError):
                    reply = await guest.send(port, "OPTIONS", "/", {}, patience=_SILENCE_SECONDS)
                    await (guest.http.check(reply) if reply.status == 502 else reply.close())
                return self.url(port)
            if time.monotonic() > deadline:
                raise TimedOutError(f"nothing listens on port {port} after {timeout} s")
            await guest.wire.sleep(_PROBE_SECONDS)

    @operation
    async def browser_url(self, *, dedicated: bool | None = None) -> str:
        """The CDP address of its browser, for `playwright.chromium.connect_over_cdp`.

        A `dedicated` browser serves no other sandbox.
        """
        body = {"dedicated": dedicated}
        answer = await self._call("POST", "/browser", body, is_repeatable=True, patience=None)
        return str(answer["cdpUrl"])


class Sandbox(BaseSandbox[Blocking, "Sandbox"]):
    """A Linux microVM. The end of a `with` block kills it."""

    _mode = Blocking

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class AsyncSandbox(BaseSandbox[Async, "AsyncSandbox"]):
    """`Sandbox` for asyncio: `async with await AsyncSandbox.create() as sandbox`."""

    _mode = Async

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.kill()
