"""The tools of `tools.json` that use a sandbox's history and its forks."""

from collections.abc import Awaitable, Callable

from langchain_core.tools import ToolException

from .. import AsyncSandbox, Step
from ._content import MAX_TEXT_BYTES, Block, clip, text
from ._tools import SHELL_ENV, STATE_PREFIX, in_shell

#: A search has time for this many runs that each take their whole timeout.
BISECT_RUNS = 16
_TRUNCATED = "[Some files are left out. Give a narrower path.]\n"
_VERBS = {"command": "run", "code": "cell", "rollback": "roll back"}
_LETTERS = {"added": "A", "modified": "M", "removed": "D"}


def _action(step: Step) -> str:
    return f"{_VERBS.get(step.kind, step.kind)} {' '.join(step.description.split())[:200]}".rstrip()


def _line(step: Step) -> str:
    notes = [
        step.exit_code and f"exit code {step.exit_code}",
        step.undone and "undone",
        not step.has_checkpoint and "no checkpoint",
        step.has_checkpoint and not step.has_memory and "files only",
        step.error,
    ]
    shown = "; ".join(str(note) for note in notes if note)
    return f"{step.number}: {_action(step)}" + (shown and f" [{shown}]")


async def history(sandbox: AsyncSandbox, count: int) -> list[Block]:
    if not (steps := await sandbox.history()):
        raise ToolException("this sandbox keeps no history")
    return [text(clip("\n".join(map(_line, steps[-count:]))))]


async def go_to_step(sandbox: AsyncSandbox, step: int) -> list[Block]:
    await sandbox.roll_back(step)
    return [text(f"The sandbox is as it was after step {step}.")]


async def diff(sandbox: AsyncSandbox, from_step: int, to_step: int, path: str) -> list[Block]:
    found = await sandbox.diff(from_step, None if to_step < 0 else to_step, path=path)
    changes = [it for it in found.changes if not it.path.startswith(STATE_PREFIX)]
    words = "".join(it.patch or f"{_LETTERS[it.change]} {it.path}\n" for it in changes)
    return [text(clip(_TRUNCATED * found.truncated + words) or "[No file differs.]")]


async def bisect(sandbox: AsyncSandbox, command: str, timeout: int) -> list[Block]:
    if not (found := await sandbox.bisect(in_shell(command), env=SHELL_ENV, timeout=timeout)):
        return [text("The command passes after the last step.")]
    good, bad, result = found.last_good, found.first_bad, found.result
    words = f"The command passes after step {good.number}, and fails after step {bad.number}: "
    return [text(clip(f"{words}{_action(bad)}\n{result.stdout}{result.stderr}".rstrip()))]


async def try_each(
    sandbox: AsyncSandbox, commands: list[str], adopt: bool, timeout: int
) -> list[Block]:
    scripts, lines, end = list(map(in_shell, commands)), [], "[Your sandbox is unchanged.]"
    async with await sandbox.try_each(scripts, env=SHELL_ENV, timeout=timeout) as attempts:
        for number, attempt in enumerate(attempts, 1):
            result = attempt.result
            ending = "timed out" if result.error == "timed out" else f"exit code {result.exit_code}"
            output = (result.stdout + result.stderr).rstrip()[-(MAX_TEXT_BYTES // len(commands)) :]
            lines.append(f"[{number}: {ending}]\n{output}".rstrip())
            if adopt and result.ok:
                await sandbox.adopt(attempt)
                adopt, end = False, f"[Your sandbox now has the state of {number}.]"
    return [text("\n".join([*lines, end]))]


#: These are offered only with `history=True`.
HISTORY_TOOLS: dict[str, Callable[..., Awaitable[list[Block]]]] = {
    "history": history,
    "go_to_step": go_to_step,
    "diff": diff,
    "bisect": bisect,
    "try_each": try_each,
}
