"""One of the servers behind the gateway. All clients share its process."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
from collections.abc import AsyncIterator

import anyio
from mcp import ClientSession, MCPError, StdioServerParameters, stdio_client
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.message import SessionMessage

from . import FOLDERS, LOGS, GatewayError
from .config import Command, ServerSpec

log = logging.getLogger(__name__)
TAIL_BYTES = 2000


class Upstream:
    def __init__(self, spec: ServerSpec, env: dict[str, str]) -> None:
        self.spec = spec
        self._env = env | spec.source.variables()
        self._folder = FOLDERS / spec.prefix
        self._log = LOGS / "servers" / f"{spec.prefix}.log"
        self._task: asyncio.Task[None] | None = None
        #: The session of the current process, or why that didn't start.
        self._started: asyncio.Future[ClientSession | GatewayError] | None = None

    def error(self, what: str) -> GatewayError:
        """Says what happened, and what the server wrote last."""
        tail = ""
        with contextlib.suppress(OSError), self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - TAIL_BYTES))
            tail = file.read().decode(errors="replace").strip()
        ending = f". Its log ends with:\n{tail}" if tail else ""
        return GatewayError(f"server '{self.spec.name}': {what}{ending}")

    async def install(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        self._log.write_bytes(b"")
        for step, command in self.spec.source.install().items():
            if status := await self._call(command):
                raise self.error(f"{step} failed with status {status}")

    async def _call(self, command: Command) -> int:
        with self._log.open("ab") as output:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=self._folder,
                env=self._env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            return await process.wait()
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)

    async def session(self) -> ClientSession:
        """Starts the server unless it runs, as it doesn't after a crash or a reboot."""
        if self._started is None:
            self._started = asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._run(self._started))
        started = await asyncio.shield(self._started)
        if isinstance(started, GatewayError):
            raise started
        return started

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self, started: asyncio.Future[ClientSession | GatewayError]) -> None:
        failure = "it was stopped"
        try:
            async with self._connect() as (session, has_ended):
                await shake_hands(session)
                started.set_result(session)
                await has_ended.wait()
                self._started = None
                log.warning("%s", self.error("it has exited, and the next request starts it again"))
        except* ConnectionClosedError:
            failure = "it exited before it answered. It must speak MCP on stdin and stdout"
        except* Exception as errors:
            failure = f"it could not start: {first_of(errors)}"
        finally:
            if self._started is started:
                self._started = None
            if not started.done():
                started.set_result(self.error(failure))

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[tuple[ClientSession, asyncio.Event]]:
        """A session doesn't tell when its server has gone, so the messages pass through here."""
        program, *args = self.spec.source.run()
        server = StdioServerParameters(command=program, args=args, env=self._env, cwd=self._folder)
        sink, messages = anyio.create_memory_object_stream[SessionMessage | Exception]()
        has_ended = asyncio.Event()
        with self._log.open("a") as errors:
            async with (
                stdio_client(server, errors) as (output, requests),
                ClientSession(messages, requests) as session,
                anyio.create_task_group() as tasks,
            ):

                async def relay() -> None:
                    with sink:
                        async for message in output:
                            await sink.send(message)
                    has_ended.set()

                tasks.start_soon(relay)
                yield session, has_ended


async def shake_hands(session: ClientSession) -> None:
    """The older handshake comes first, because some servers exit at any other first message."""
    try:
        await session.initialize()
    except ConnectionClosedError:
        raise
    except MCPError as refusal:
        try:
            await session.discover()
        except MCPError:
            raise refusal from None


def first_of(error: BaseException) -> BaseException:
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
