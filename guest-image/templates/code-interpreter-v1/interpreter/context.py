"""A context runs one cell at a time, on a kernel that is started anew whenever it has died."""

import asyncio
import uuid
from contextlib import suppress

from .kernel import Kernel, KernelDiedError
from .languages import Language, User
from .outputs import Sink

#: A cell that still runs this long after its interrupt takes its kernel with it.
INTERRUPT_SECONDS = 30


class Context:
    def __init__(self, language: Language, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._kernel: Kernel | None = None
        self._turn = asyncio.Lock()
        self._is_closed = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language.name, "cwd": self.cwd}

    async def ready(self) -> Kernel:
        if self._is_closed:
            raise KernelDiedError("the context was removed")
        if not self._kernel or self._kernel.died.done():
            self._kernel = Kernel(self.language, self.cwd)
        kernel = self._kernel
        await kernel.ready()
        return kernel

    async def restart(self) -> None:
        self._stop("the context was restarted")
        await self.ready()

    def close(self) -> None:
        self._is_closed = True
        self._stop("the context was removed")

    def _stop(self, why: str) -> None:
        if self._kernel:
            self._kernel.kill(why)

    async def rehearse(self, code: str, sink: Sink) -> None:
        async with self._turn:
            kernel = await self.ready()
            await kernel.run(code, sink, counts=False)

    async def execute(
        self,
        code: str,
        variables: dict[str, str],
        user: User | None,
        sink: Sink,
        abandoned: asyncio.Event,
    ) -> None:
        async with self._turn:
            try:
                kernel = await self.ready()
                await kernel.set_user(user)
                await kernel.set_variables(variables)
                if abandoned.is_set():
                    return
                watch = asyncio.create_task(interrupt_when(abandoned, kernel))
                try:
                    await kernel.run(code, sink, counts=True)
                finally:
                    watch.cancel()
            except KernelDiedError as died:
                name, value = type(died).__name__, f"{died}; its variables are gone"
                trace = f"{name}: {value}"
                await sink({"type": "error", "name": name, "value": value, "traceback": trace})


async def interrupt_when(abandoned: asyncio.Event, kernel: Kernel) -> None:
    await abandoned.wait()
    # A kernel ignores a signal that comes before the cell has begun, so it is repeated.
    with suppress(TimeoutError):
        async with asyncio.timeout(INTERRUPT_SECONDS):
            while True:
                kernel.interrupt()
                await asyncio.sleep(INTERRUPT_SECONDS / 6)
    kernel.kill("the cell did not stop when it was interrupted")
