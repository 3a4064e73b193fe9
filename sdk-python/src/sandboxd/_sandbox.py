"""What runs in a sandbox: commands, cells, servers and its browser."""

import builtins
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self

from . import _code, _process
from ._capture import MAX_OUTPUT
from ._errors import DisconnectedError, PortClosedError, TimedOutError, untrusted
from ._files import Files
from ._guest import Data
from ._history import History
from ._http import TIMEOUT
from ._lifecycle import Own
from ._modes import Async, Blocking, Mode, operation
from ._process import Command, OnText, Process
from ._results import CommandResult, Execution, ProcessInfo, Result

_TERMINAL_ENV = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
_PROBE_SECONDS = 0.1
#: A server that has taken the connection and says nothing for this long is there.
_SILENCE_SECONDS = 5


class BaseSandbox(History[Mode, Own]):
    @property
    def files(self) -> Files[Mode]:
        """Reads and writes the sandbox's files. See `Files`."""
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
        """Runs a command and waits for it to end.

        What the command has left running in the background lives on, and is not waited for.

        A string is run by bash. A list is a program and its arguments, and no shell reads it.
        `cwd`, `env` and `user` set the working folder, more variables and the account. `stdin` is
        text, bytes, an open file or an iterable of bytes.

        The command and all its children are killed after `timeout` seconds, which raises
        `TimedOutError`, and when the caller is interrupted or cancelled. Any other failure is
        returned as a result, or raises `CommandError` if `check` is true.

        The callbacks get all the text as it comes. The result keeps `max_output` bytes of each
        stream (32 MiB by default), from its start and its end.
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
        """Starts a command and returns at once.

        `timeout`, `cwd`, `env` and `user` are as in `run`. With `stdin=True`, you can write to the
        process. With `detach=True`, nobody reads its output, which suits a server.
        """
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
        """Starts a command on a terminal (a PTY). `size` is the columns and the rows."""
        env = {**_TERMINAL_ENV, **(env or {})}
        events = await _process.start(
            self._guest, command, terminal=size, cwd=cwd, env=env, user=user
        )
        return Process(self._mode, self._guest, events, is_terminal=True)

    @operation
    async def attach(self, pid: int, *, terminal: bool = False) -> Process[Mode]:
        """Connects to a process that runs or has lately ended, as after a pause or in a fork.

        Its output goes on from where this object last read it, or else from its start. The sandbox
        keeps the last MiB, and the result is `truncated` if anything is missing. Set `terminal` if
        `terminal` started it.
        """
        return Process(self._mode, self._guest, await _process.attach(self._guest, pid), terminal)

    @operation
    async def processes(self) -> builtins.list[ProcessInfo]:
        """Lists the commands and terminals that are running, oldest first."""
        return await _process.list_all(self._guest)

    @operation
    async def run_code(
        self,
        code: str,
        *,
        language: str | None = None,
        context: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        as_default_user: bool = False,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_result: Callable[[Result], object] | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Execution:
        """Runs a notebook cell.

        The sandbox must come from `code-interpreter-v1`, or from a template that is built on it.
        Variables last from cell to cell. Each `language` has its own (Python is the default), and
        so does each `context` from `create_context`. A cell that is still running after `timeout`
        seconds is interrupted, which raises `TimedOutError`. `on_result` gets each value that the
        cell displays.

        Cells run as root, as on E2B. With `as_default_user`, a Python cell runs as the user that
        commands have, so that they can change the files that it makes.
        """
        body = {
            "code": code,
            "language": language,
            "context_id": context,
            "env_vars": dict(env or {}),
            "as_default_user": as_default_user,
        }
        reply = await _code.post(self._guest, "/execute", body, timeout)
        callbacks = {"stdout": on_stdout, "stderr": on_stderr, "result": on_result}
        return await _code.follow(reply, _code.Cell(max_output), callbacks)

    @operation
    async def create_context(self, language: str = "python", *, cwd: str | None = None) -> str:
        """Starts another notebook kernel, and returns its id for `run_code`."""
        reply = await _code.post(
            self._guest, "/contexts", {"language": language, "cwd": cwd}, TIMEOUT
        )
        answer = await reply.json()
        with untrusted():
            return str(answer["id"])

    def url(self, port: int) -> str:
        """Returns the URL at which a server on that port of the sandbox is reached from outside."""
        scheme, _ = self._guest.http.daemon.url.split(":", 1)
        return f"{scheme}://{port}-{self.id}.{self._guest.domain}"

    @operation
    async def signed_url(self, port: int, *, expires_in: float = 3600) -> str:
        """Returns a link to that port which a person can open, also if the sandbox is not public.

        It works for `expires_in` seconds, and at most for 30 days. A public sandbox's link is its
        `url`, which doesn't expire.
        """
        body = {"port": port, "ttlSeconds": math.ceil(expires_in)}
        return str((await self._call("POST", "/preview", body, is_repeatable=True))["url"])

    @property
    def traffic_headers(self) -> dict[str, str]:
        """The headers that a request to `url` needs if the sandbox is not public."""
        return self._guest.traffic_headers

    @operation
    async def wait_for_port(self, port: int, *, timeout: float = 60) -> str:
        """Waits until a server listens on the port, and returns its URL.

        The server gets one `OPTIONS /` request. After `timeout` seconds, this raises
        `TimedOutError`.
        """
        deadline, guest = time.monotonic() + timeout, self._guest
        while True:
            with suppress(PortClosedError):
                with suppress(DisconnectedError):
                    reply = await guest.send(port, "OPTIONS", "/", {}, timeout=_SILENCE_SECONDS)
                    is_daemons = reply.status == 502 or "Sandboxd-Limit" in reply.headers
                    await (guest.http.check(reply) if is_daemons else reply.close())
                return self.url(port)
            if time.monotonic() >= deadline:
                raise TimedOutError(f"nothing listens on port {port} after {timeout} s")
            await guest.wire.sleep(_PROBE_SECONDS)

    @operation
    async def browser_url(self, *, dedicated: bool | None = None, watch_only: bool = False) -> str:
        """Returns the address of the sandbox's browser, for `playwright.chromium.connect_over_cdp`.

        With `dedicated=True`, the sandbox gets a browser that serves no other sandbox. With
        `False`, it goes back to a shared one. With `watch_only`, a client can only list the tabs
        and get their pictures.
        """
        body = {"dedicated": dedicated}
        answer = await self._call("POST", "/browser", body, is_repeatable=True, timeout=None)
        return str(answer["watchUrl" if watch_only else "cdpUrl"])

    @operation
    async def revoke_browser_urls(self) -> None:
        """Ends all addresses that `browser_url` has given so far, and their connections."""
        await self._call("POST", "/browser", {"revoke": True}, is_repeatable=True)


class Sandbox(BaseSandbox[Blocking, "Sandbox"]):
    """A Linux microVM. Used in a `with` block, it is killed when the block ends."""

    _mode = Blocking

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class AsyncSandbox(BaseSandbox[Async, "AsyncSandbox"]):
    """The same as `Sandbox`, for asyncio. Each call that reaches the daemon is awaited, also on the
    `Files` and `Process` objects that it returns, and callbacks may be async.

    Write `async with await AsyncSandbox.create() as sandbox`.
    """

    _mode = Async

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.kill()
