"""What each tool of `tools.json` does."""

import posixpath
import re
import shlex
import time
from base64 import b64decode
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from importlib.resources import files

from langchain_core.tools import ToolException

from .. import (
    AsyncSandbox,
    NotFoundError,
    NotRunningError,
    PortClosedError,
    TimedOutError,
    _process,
)
from .._capture import Capture
from .._errors import untrusted
from .._http import TIMEOUT
from ._content import MAX_IMAGES, MAX_TEXT_BYTES, Block, clip, image, image_type, text

MAX_FILE_BYTES = 16 << 20
_ACTION_SECONDS = 600
_NO_OUTPUT = "[no output]"
_NOT_TEXT = "the file is not UTF-8 text; inspect or convert it in the shell"
SHELL_ENV = {"__prelude": files(__package__).joinpath("shell_state.sh").read_text()}
_FOLDER = files(__package__).joinpath("shell_folder.sh").read_text()
_COLORS = re.compile(r"\x1b\[[0-9;]*[mK]")
STATE_PREFIX = "/var/tmp/.sandboxd-shell-"


def in_shell(command: str) -> str:
    """It needs `SHELL_ENV`."""
    return (
        f'__state={STATE_PREFIX}$UID; eval "$__prelude"; eval {shlex.quote(command)}; '
        "{ __save_state; } 2>/dev/null"
    )


async def shell(sandbox: AsyncSandbox, command: str, timeout: int) -> list[Block]:
    output = Capture(MAX_TEXT_BYTES)

    def keep(words: str) -> None:
        output.add(words.encode())

    try:
        result = await _process.run(
            sandbox._guest,
            in_shell(command),
            description=command[:1024],
            env=SHELL_ENV,
            timeout=timeout,
            on_stdout=keep,
            on_stderr=keep,
            max_output=0,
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
        cell = await sandbox.run_code(code, timeout=timeout, as_default_user=True)
    except PortClosedError:
        raise ToolException("this sandbox has no Python kernel; run Python in the shell") from None
    except TimedOutError as late:
        raise ToolException(
            f"{clip(late.stdout + late.stderr)}\n[Interrupted after {timeout} s. "
            "Variables remain. Give it a longer timeout.]".lstrip()
        ) from None
    pictures = [picture for result in cell.results if (picture := result.png or result.jpeg)]
    values = [f"{it.text}\n" for it in cell.results if it.text and not (it.png or it.jpeg)]
    words = _COLORS.sub("", "".join([cell.stdout, cell.stderr, *values]))
    if error := cell.error:
        raise ToolException(clip(words + (error.traceback or f"{error.name}: {error.value}")))
    if len(pictures) > MAX_IMAGES:
        words += f"[Only {MAX_IMAGES} of {len(pictures)} images are shown.]"
    blocks = [text(clip(words.rstrip("\n")))] if words.strip() else []
    return blocks + [image(picture) for picture in pictures[:MAX_IMAGES]] or [text(_NO_OUTPUT)]


async def resolve(sandbox: AsyncSandbox, path: str) -> str:
    """A relative path starts in the shell's folder."""
    if path.startswith(("/", "~")):
        return path
    script = f"__state={STATE_PREFIX}$UID\n{_FOLDER}"
    found = await _process.run(sandbox._guest, script, max_output=MAX_TEXT_BYTES, reads_only=True)
    return posixpath.join(found.stdout.rpartition("\0")[2], path)


async def _load(sandbox: AsyncSandbox, path: str) -> bytearray:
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
    return data


async def read_file(sandbox: AsyncSandbox, path: str, start_line: int) -> list[Block]:
    data = await _load(sandbox, path)
    if image_type(bytes(data[:12])):
        return [image(bytes(data))]
    if 0 in data[:MAX_TEXT_BYTES]:
        raise ToolException(_NOT_TEXT)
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


async def edit_file(
    sandbox: AsyncSandbox, path: str, old_text: str, new_text: str, replace_all: bool
) -> list[Block]:
    if not old_text:
        raise ToolException("old_text is empty; write_file makes a new file")
    if old_text == new_text:
        raise ToolException("old_text and new_text are the same")
    try:
        content = (await _load(sandbox, path)).decode()
    except UnicodeDecodeError:
        raise ToolException(_NOT_TEXT) from None
    # Models write LF, whatever the file has.
    if content.count("\r\n") == content.count("\n") > 0:
        old_text, new_text = (
            it.replace("\r\n", "\n").replace("\n", "\r\n") for it in (old_text, new_text)
        )
    if not (count := content.count(old_text)):
        raise ToolException(
            "old_text is not in the file; it must match exactly, with its indentation"
        )
    if count > 1 and not replace_all:
        raise ToolException(
            f"old_text is in the file {count} times; give more of what is around it, "
            "or set replace_all"
        )
    if len(content) + count * (len(new_text) - len(old_text)) > MAX_FILE_BYTES:
        raise ToolException(
            f"the file would have over {MAX_FILE_BYTES >> 20} MiB; edit it in the shell"
        )
    await sandbox.files.write(path, content.replace(old_text, new_text).encode(errors="replace"))
    return [text(f"Replaced {count} {'place' if count == 1 else 'places'} in {path}.")]


async def share_file(sandbox: AsyncSandbox, path: str, minutes: int) -> list[Block]:
    if (await sandbox.files.stat(path)).type == "directory":
        raise ToolException("it is a folder; pack it into a file in the shell first")
    return [text(sandbox.files.url(path, expires_in=minutes * 60))]


async def preview_url(sandbox: AsyncSandbox, port: int, minutes: int) -> list[Block]:
    url = await sandbox.signed_url(port, expires_in=minutes * 60)
    try:
        await sandbox.wait_for_port(port, timeout=0)
    except TimedOutError:
        url += f"\n[Nothing listens on port {port} yet.]"
    return [text(url)]


async def browser(sandbox: AsyncSandbox, **action: object) -> list[Block]:
    view = await sandbox._call("POST", "/browser-actions", action, timeout=_ACTION_SECONDS)
    with untrusted():
        return [image(b64decode(view["jpeg"])) if "jpeg" in view else text(clip(view["text"]))]


async def computer(
    sandbox: AsyncSandbox, action: str, x: int, y: int, text: str, amount: int
) -> list[Block]:
    command = shlex.join(["sandboxd-computer", action, str(x), str(y), text, str(amount)])
    try:
        done = await sandbox.run(command, timeout=_ACTION_SECONDS, max_output=8 << 20)
    except TimedOutError:
        raise ToolException("the desktop gave no answer") from None
    if done.exit_code == 127:
        raise ToolException("this sandbox has no desktop")
    if not done.ok:
        raise ToolException(clip(done.stderr.rstrip()))
    with untrusted():
        # A login shell's own output may come first.
        return [image(b64decode(done.stdout.rpartition("\n")[2]))]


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
    "edit_file": edit_file,
    "share_file": share_file,
    "preview_url": preview_url,
    "browser": browser,
    "computer": computer,
    "checkpoint": checkpoint,
    "roll_back": roll_back,
}
