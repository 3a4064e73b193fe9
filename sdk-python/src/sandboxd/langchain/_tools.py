"""What each tool of `tools.json` does."""

import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from langchain_core.tools import ToolException

from .. import AsyncSandbox, NotFoundError, NotRunningError, PortClosedError, TimedOutError
from .._capture import Capture
from .._http import TIMEOUT
from ._browser import browser
from ._content import MAX_IMAGES, MAX_TEXT_BYTES, Block, clip, image, image_type, text

MAX_FILE_BYTES = 16 << 20
_NO_OUTPUT = "[no output]"


async def shell(sandbox: AsyncSandbox, command: str, timeout: int) -> list[Block]:
    output = Capture(MAX_TEXT_BYTES)

    def keep(words: str) -> None:
        output.add(words.encode())

    try:
        result = await sandbox.run(
            command, timeout=timeout, on_stdout=keep, on_stderr=keep, max_output=0
        )
    except TimedOutError:
        raise ToolException(
            f"{output.text()}\n[Killed after {timeout} s. Give it a longer timeout, "
            "or run it as `(commands) > log 2>&1 &`.]".lstrip()
        ) from None
    ending = "" if result.ok else f"\n[{clip(result.error or '')}]"
    return [text((output.text().rstrip("\n") + ending).lstrip("\n") or _NO_OUTPUT)]


async def python(sandbox: AsyncSandbox, code: str, timeout: int) -> list[Block]:
    try:
        cell = await sandbox.run_code(code, timeout=timeout)
    except PortClosedError:
        raise ToolException("this sandbox has no Python kernel; run Python in the shell") from None
    except TimedOutError as late:
        raise ToolException(
            f"{clip(late.stdout + late.stderr)}\n[Interrupted after {timeout} s. "
            "Variables remain. Give it a longer timeout.]".lstrip()
        ) from None
    pictures = [picture for result in cell.results if (picture := result.png or result.jpeg)]
    values = [f"{it.text}\n" for it in cell.results if it.text and not (it.png or it.jpeg)]
    words = "".join([cell.stdout, cell.stderr, *values])
    if error := cell.error:
        raise ToolException(clip(words + (error.traceback or f"{error.name}: {error.value}")))
    if len(pictures) > MAX_IMAGES:
        words += f"[Only {MAX_IMAGES} of {len(pictures)} images are shown.]"
    blocks = [text(clip(words.rstrip("\n")))] if words.strip() else []
    return blocks + [image(picture) for picture in pictures[:MAX_IMAGES]] or [text(_NO_OUTPUT)]


async def read_file(sandbox: AsyncSandbox, path: str, start_line: int) -> list[Block]:
    data, deadline = bytearray(), time.monotonic() + TIMEOUT
    async with aclosing(sandbox.files.stream(path)) as chunks:
        async for chunk in chunks:
            data += chunk
            if time.monotonic() > deadline:
                raise ToolException("the sandbox gave no answer")
            if len(data) > MAX_FILE_BYTES:
                raise ToolException(
                    f"the file has over {MAX_FILE_BYTES >> 20} MiB; read a part of it in the shell"
                )
    if image_type(bytes(data[:12])):
        return [image(bytes(data))]
    if 0 in data[:MAX_TEXT_BYTES]:
        raise ToolException("the file is not UTF-8 text; inspect or convert it in the shell")
    *before, rest = data.split(b"\n", start_line - 1)
    if len(before) < start_line - 1 or not rest:
        return [text(f"[The file has no line {start_line}.]")]
    shown, note = rest[:MAX_TEXT_BYTES], ""
    if len(rest) > MAX_TEXT_BYTES:
        shown = shown[: shown.rfind(b"\n") + 1 or None]
        lines = shown.count(b"\n")
        note = f"[Cut here; go on with start_line={start_line + lines}.]"
        if not shown.endswith(b"\n"):
            note = "[Cut in the middle of a long line; read the rest in the shell.]"
    return [text(shown.decode(errors="replace") + note)]


async def write_file(sandbox: AsyncSandbox, path: str, content: str) -> list[Block]:
    data = content.encode(errors="replace")
    await sandbox.files.write(path, data)
    return [text(f"Wrote {len(data)} bytes to {path}.")]


async def checkpoint(sandbox: AsyncSandbox, store: str, name: str) -> list[Block]:
    await sandbox.snapshot(f"{store}:{name}")
    return [text(f"Saved the checkpoint '{name}'.")]


async def roll_back(sandbox: AsyncSandbox, store: str, name: str) -> list[Block]:
    try:
        await sandbox.roll_back(f"{store}:{name}")
    except NotRunningError:
        raise
    except NotFoundError:
        raise ToolException(f"there is no checkpoint '{name}'; `checkpoint` saves one") from None
    return [text(f"The sandbox is back at the checkpoint '{name}'.")]


TOOLS: dict[str, Callable[..., Awaitable[list[Block]]]] = {
    "shell": shell,
    "python": python,
    "read_file": read_file,
    "write_file": write_file,
    "browser": browser,
    "checkpoint": checkpoint,
    "roll_back": roll_back,
}
