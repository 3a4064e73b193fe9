"""Commands and terminals."""

import codecs
import secrets
from asyncio import CancelledError
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any

from ._capture import MAX_OUTPUT, Capture
from ._errors import (
    CommandError,
    DisconnectedError,
    InvalidRequestError,
    NotFoundError,
    SandboxdError,
    TimedOutError,
    untrusted,
)
from ._frames import Frames
from ._guest import GRACE_SECONDS, Data, Guest, pieces
from ._http import Reply
from ._modes import Async, Modal, Mode, operation, streaming
from ._results import CommandResult, Output, ProcessInfo
from ._wire import notify

#: Text is run by bash. A list is a program and its arguments, which no shell reads.
Command = str | Sequence[str]
OnText = Callable[[str], object] | None

_SERVICE = "/process.Process/"
_MAX_LISTING = 32 << 20
_SIGNALS = {"killed": 9, "terminated": 15}
#: Finds the program on the sandbox's PATH, and exits with 127 if it is missing.
_EXEC = ["/bin/sh", "-c", 'exec "$@"', "sh"]


class Events:
    """One process's stream, from its pid to its end."""

    def __init__(self, guest: Guest, reply: Reply, asked_offset: int | None) -> None:
        self.reply, self.pid = reply, 0
        self._offsets, self._asked_offset, self._offset = guest.offsets, asked_offset, 0
        self.has_gap = False
        self.end: tuple[int, str | None] | None = None
        self.items = self._read()

    @classmethod
    async def open(cls, guest: Guest, reply: Reply, asked_offset: int | None = None) -> "Events":
        events = cls(guest, reply, asked_offset)
        await anext(events.items)
        return events

    async def _read(self) -> AsyncGenerator[Output, None]:
        frames = Frames()
        async with aclosing(self.reply.chunks()) as chunks:
            async for chunk in chunks:
                for message in frames.feed(chunk):
                    with untrusted():
                        output = self._take(message["event"])
                    if output:
                        yield output
        if not self.end:
            raise DisconnectedError("the stream ended before the process did")

    def _take(self, event: Any) -> Output | None:
        if not self.pid:
            self.pid = int(event["start"]["pid"])
            # The agent of a template that the first release has built keeps no output.
            offset = event["start"].get("offset")
            self.has_gap, self._offset = offset != self._asked_offset, int(offset or 0)
            self._offsets[self.pid] = self._offset
            return Output("stdout", b"")
        if "data" in event:
            ((name, text),) = event["data"].items()
            data = b64decode(text)
            self._offsets[self.pid] = self._offset = self._offset + len(data)
            return Output("stderr" if name == "stderr" else "stdout", data)
        if end := event.get("end"):
            self._offsets.pop(self.pid, None)
            code = int(end["exitCode"])
            if code < 0:
                signal = end["status"].removeprefix("signal: ")
                code = 128 + (_SIGNALS.get(signal) or int(signal))
            self.end = code, end.get("error") and str(end["error"])
        return None


async def start(
    guest: Guest,
    command: Command,
    *,
    tag: str | None = None,
    stdin: bool = False,
    terminal: tuple[int, int] | None = None,
    timeout: float | None = None,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    user: str | None = None,
    reads_only: bool = False,
    description: str | None = None,
) -> Events:
    if timeout is not None and timeout <= 0:
        raise ValueError("a timeout is a number of seconds above 0, or None")
    program, *args = (
        ["/bin/bash", "-lc", command] if isinstance(command, str) else [*_EXEC, *command]
    )
    request = {
        "process": {"cmd": program, "args": args, "envs": dict(env or {}), "cwd": cwd},
        "tag": tag,
        "description": description,
        "stdin": stdin,
        "pty": terminal and _pty(*terminal),
    }
    reply = await guest.open(_SERVICE + "Start", request, user, timeout, reads_only=reads_only)
    return await Events.open(guest, reply)


async def attach(guest: Guest, pid: int) -> Events:
    offset = guest.offsets.get(pid, 0)
    reply = await guest.open(_SERVICE + "Connect", {"process": {"pid": pid}, "offset": offset})
    return await Events.open(guest, reply, offset)


async def list_all(guest: Guest) -> list[ProcessInfo]:
    answer = await guest.call(_SERVICE + "List", {"details": True}, limit=_MAX_LISTING)
    with untrusted():
        return [_info(it) for it in answer["processes"]]


def _info(listed: Any) -> ProcessInfo:
    config = listed["config"]
    words = [str(word) for word in [config["cmd"], *config["args"]]]
    return ProcessInfo(
        pid=int(listed["pid"]),
        command=words[len(_EXEC) :] if words[: len(_EXEC)] == _EXEC else words,
        cwd=config.get("cwd"),
        is_terminal=bool(listed.get("terminal")),
    )


def _pty(columns: int, rows: int) -> dict[str, object]:
    return {"size": {"cols": columns, "rows": rows}}


class Process(Modal[Mode]):
    """A command or a terminal that has started. `pid` is its process id in the sandbox.

    No output is dropped, so a process whose output nobody reads blocks after a few MiB. Read the
    output, or call `detach`.
    """

    def __init__(self, mode: type[Mode], guest: Guest, events: Events, is_terminal: bool) -> None:
        self._mode, self._guest, self._events = mode, guest, events
        self._input = "pty" if is_terminal else "stdin"
        self.pid = events.pid

    def __repr__(self) -> str:
        return f"<Process {self.pid} of sandbox {self._guest.id}>"

    async def _call(
        self, name: str, timeout: float | None = GRACE_SECONDS, **fields: object
    ) -> None:
        message = {"process": {"pid": self.pid}, **fields}
        await self._guest.call(_SERVICE + name, message, timeout=timeout)

    @streaming
    async def output(self) -> AsyncGenerator[Output, None]:
        """Yields output as it comes, until the process ends. A later call continues from there."""
        async for output in self._events.items:
            yield output

    @operation
    async def wait(
        self, *, on_stdout: OnText = None, on_stderr: OnText = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        """Waits for the process to end. The result has the output that was not read before.

        If the wait is interrupted, the process is detached and runs on.
        """
        callbacks = {"stdout": on_stdout, "stderr": on_stderr}
        kept = {name: Capture(max_output) for name in callbacks}
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in callbacks}
        try:
            async for output in self._events.items:
                kept[output.stream].add(output.data)
                callback = callbacks[output.stream]
                if callback and (text := decoders[output.stream].decode(output.data)):
                    await notify(callback, text)
        except TimedOutError:
            late = TimedOutError("the command's timeout passed, so it and its children were killed")
            late.stdout, late.stderr = (capture.text() for capture in kept.values())
            raise late from None
        if not self._events.end:
            raise DisconnectedError(f"no stream leads to process {self.pid}; attach to it again")
        (code, error), (stdout, stderr) = self._events.end, kept.values()
        is_truncated = stdout.is_truncated or stderr.is_truncated or self._events.has_gap
        return CommandResult(code, stdout.text(), stderr.text(), is_truncated, error)

    @operation
    async def write(self, data: Data) -> None:
        """Sends data to the process's stdin, or types it into its terminal."""
        async for piece in pieces(self._guest.wire, data):
            await self._call("SendInput", None, input={self._input: b64encode(piece).decode()})

    @operation
    async def close_stdin(self) -> None:
        """Closes the process's stdin, so that it reads the end of its input."""
        await self._call("CloseStdin", None)

    @operation
    async def resize(self, columns: int, rows: int) -> None:
        """Changes the size of the process's terminal."""
        await self._call("Update", pty=_pty(columns, rows))

    @operation
    async def terminate(self) -> None:
        """Sends SIGTERM to the process, and not to its children."""
        with suppress(NotFoundError):
            await self._call("SendSignal", signal="SIGNAL_SIGTERM")

    @operation
    async def kill(self) -> None:
        """Kills the process and all its children."""
        with suppress(NotFoundError):
            await self._call("SendSignal", signal="SIGNAL_SIGKILL")

    @operation
    async def detach(self) -> None:
        """Lets the process run on unread. The sandbox keeps its last MiB of output for `attach`."""
        await self._events.items.aclose()


async def run(
    guest: Guest,
    command: Command,
    *,
    stdin: Data | None = None,
    check: bool = False,
    on_stdout: OnText = None,
    on_stderr: OnText = None,
    max_output: int = MAX_OUTPUT,
    **options: Any,
) -> CommandResult:
    tag = secrets.token_hex(16)

    async def abandon() -> None:
        """By its tag, since its pid may not have arrived."""
        message = {"process": {"tag": tag}, "signal": "SIGNAL_SIGKILL"}
        with suppress(SandboxdError):
            await guest.call(_SERVICE + "SendSignal", message, timeout=GRACE_SECONDS)

    try:
        events = await start(guest, command, tag=tag, stdin=stdin is not None, **options)
    except (CancelledError, KeyboardInterrupt):
        await abandon()
        raise
    process, failures = Process(Async, guest, events, False), []

    async def feed(data: Data) -> None:
        try:
            async for piece in pieces(guest.wire, data):
                if not await _is_taken(process.write(piece)):
                    return
            await _is_taken(process.close_stdin())
        except Exception as error:
            # It must not take a part of its input for the whole.
            failures.append(error)
            await abandon()

    feeder = None if stdin is None else guest.wire.beside(feed(stdin))
    try:
        result = await process.wait(on_stdout=on_stdout, on_stderr=on_stderr, max_output=max_output)
    except BaseException as error:
        await process.detach()
        # After a pause it may be picked up again.
        if not isinstance(error, DisconnectedError | TimedOutError):
            await abandon()
        raise
    finally:
        if feeder:
            feeder.cancel()
    if failures:
        raise failures[0]
    return checked(result) if check else result


async def _is_taken(sending: Any) -> bool:
    """A command need not read all of its input."""
    with suppress(InvalidRequestError, NotFoundError):
        await sending
        return True
    return False


def checked(result: CommandResult) -> CommandResult:
    if result.ok:
        return result
    last_words = result.stderr.strip()[-1000:]
    error = CommandError(f"the command failed with {result.error}{last_words and ': '}{last_words}")
    error.result = result
    raise error
