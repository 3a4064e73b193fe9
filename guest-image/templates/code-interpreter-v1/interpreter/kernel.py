"""One Jupyter kernel, seen from the server.

Kernels are forked from a process that has imported the slow libraries, and share its memory.
"""

import asyncio
import multiprocessing
import os
import shutil
import signal
import tempfile
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

import zmq
from jupyter_client.asynchronous.client import AsyncKernelClient

from .languages import Language, User
from .launch import launch
from .outputs import Sink, event_of
from .packing import encodable

T = TypeVar("T")

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([f"{__package__}.preload"])


class KernelDiedError(Exception):
    pass


class Kernel:
    def __init__(self, language: Language, cwd: str) -> None:
        self._language = language
        self._variables: dict[str, str] = {}
        self._user: User | None = None
        self._folder = tempfile.mkdtemp(prefix="kernel-", dir="/run")
        self._client = AsyncKernelClient(
            transport="ipc",
            ip=f"{self._folder}/channel",
            connection_file=f"{self._folder}/connection.json",
        )
        # Past the default limit, output that a slow client hasn't read would be dropped.
        self._client.context.setsockopt(zmq.RCVHWM, 0)
        self._client.write_connection_file()
        self._process = FORKS.Process(
            target=launch, args=(language.kernel, self._client.connection_file, cwd)
        )
        self._process.start()
        loop = asyncio.get_running_loop()
        #: Says why.
        self.died: asyncio.Future[str] = loop.create_future()
        loop.add_reader(self._process.sentinel, self._bury)
        self._client.start_channels(stdin=False, hb=False, control=False)
        self._started = asyncio.ensure_future(self._while_alive(self._client.wait_for_ready()))

    async def ready(self) -> None:
        await asyncio.shield(self._started)

    async def set_variables(self, wanted: dict[str, str]) -> None:
        """Sets those that differ from the last call's, and removes the rest of that call's."""
        changes: dict[str, str | None] = {
            name: wanted.get(name)
            for name in self._variables | wanted
            if wanted.get(name) != self._variables.get(name)
        }
        if changes:
            await self.run(self._language.setter(changes), None, counts=False)
            self._variables = wanted

    async def set_user(self, wanted: User | None) -> None:
        """`None` is root. Only Python's kernel can be anybody else."""
        if wanted != self._user:
            await self.run(f"get_ipython().kernel.become({wanted!r})", None, counts=False)
            self._user = wanted

    async def run(self, code: str, sink: Sink | None, counts: bool) -> None:
        request = self._client.execute(
            encodable(code), silent=not counts, allow_stdin=False, stop_on_error=False
        )
        await self._while_alive(self._relay(request, sink))

    async def _relay(self, request: str, sink: Sink | None) -> None:
        while True:
            message = await self._client.get_iopub_msg()
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            if sink and (event := event_of(message)):
                await sink(event)
        # The reply says nothing new, but replies must not pile up.
        while await self._client.shell_channel.msg_ready():
            await self._client.get_shell_msg()

    async def _while_alive(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self.died]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.died.done():
            task.cancel()
            raise KernelDiedError(self.died.result())
        return task.result()

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def kill(self, why: str) -> None:
        if not self.died.done():
            self.died.set_result(why)
            self._process.kill()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            assert self._process.pid
            os.killpg(self._process.pid, number)

    def _bury(self) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._process.sentinel)
        self._process.join()
        self._signal(signal.SIGKILL)
        if not self.died.done():
            self.died.set_result(describe_exit(self._process.exitcode or 0))
        # After whoever waits on a channel has been told.
        loop.call_later(1, self._client.stop_channels)
        shutil.rmtree(self._folder, ignore_errors=True)


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "the kernel was killed, perhaps for want of memory"
    how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    return f"the kernel died ({how})"
