"""A sandbox's history, and the searches that run commands in its forks."""

import builtins
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Self, cast

from . import _process
from ._errors import ConflictError, InvalidRequestError, SandboxdError, TimedOutError
from ._http import Http, route
from ._lifecycle import Lifecycle, Own, kill
from ._modes import Modal, Mode, finish, operation
from ._process import Command
from ._results import CommandResult
from ._steps import Bisection, Diff, Step, diff_of, revision, step_of

#: How long a fork outlasts its command's timeout, if nobody removes it.
_SPARE_SECONDS = 300
#: As from the program `timeout`.
_TIMED_OUT = 124
#: As from a shell.
_NOT_STARTED = 127


@dataclass(frozen=True)
class Attempt(Generic[Own]):
    """One of the commands of `try_each`."""

    command: Command
    #: The fork in which it ran.
    sandbox: Own
    #: After a timeout, the exit code is 124.
    result: CommandResult


class Attempts(Modal[Mode], list[Attempt[Own]], Generic[Mode, Own]):
    """A list of `Attempt`s. Used in a `with` or `async with` block, it kills their forks at the
    block's end."""

    def __init__(self, mode: type[Mode], http: Http, attempts: Iterable[Attempt[Own]]) -> None:
        super().__init__(attempts)
        self._mode, self._http = mode, http
        self._forks = [attempt.sandbox for attempt in self]

    @operation
    async def kill(self) -> None:
        """Kills all the forks."""
        await self.__aexit__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        finish(self.__aexit__())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _remove(self._http, self._forks)


class History(Lifecycle[Mode, Own]):
    @operation
    async def history(self) -> builtins.list[Step]:
        """Lists the sandbox's steps, oldest first. It is empty if the sandbox keeps no history."""
        return await self._steps()

    async def _steps(self) -> builtins.list[Step]:
        return [step_of(it) for it in (await self._call("GET", "/history"))["steps"]]

    @operation
    async def start_history(self) -> None:
        """Has a running sandbox keep a history from now on, as `create(history=True)` does."""
        await self._call("PUT", "/history")

    @operation
    async def delete_history(self) -> None:
        """Deletes the sandbox's steps and their checkpoints, and takes no more."""
        await self._call("DELETE", "/history")

    @operation
    async def diff(
        self,
        before: str | int | Step | None = None,
        after: str | int | Step | None = None,
        *,
        path: str | None = None,
        patches: bool = True,
    ) -> Diff:
        """Returns the files that differ between two states, anywhere on the sandbox's disk.

        Each state is a step or the name of a snapshot. `before` defaults to the sandbox's template,
        and `after` to the sandbox as it is now. `path` is the absolute path of the only file or
        folder to compare. Two guests boot for this, without the sandbox's processes.
        """
        body = {"from": revision(before), "to": revision(after), "path": path, "patches": patches}
        return diff_of(await self._call("POST", "/diff", body, is_repeatable=True))

    @operation
    async def bisect(
        self,
        command: Command,
        *,
        timeout: float = 600,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> Bisection | None:
        """Finds the step after which a command began to fail, by running it in forks.

        It returns `None` if the command passes after the last step, and raises `ConflictError` if
        it passes after none. A run that takes `timeout` seconds has failed. `cwd`, `env` and `user`
        are as in `run`.
        """
        steps = [it for it in reversed(await self._steps()) if it.has_checkpoint and not it.undone]
        if not steps:
            raise ConflictError(f"sandbox {self.id} has no history to search")
        results: dict[int, CommandResult] = {}
        while (age := _next_to_try(len(steps), results)) is not None:
            step = {"step": steps[age].number}
            try:
                tried = await self._try([command], step, timeout, cwd=cwd, env=env, user=user)
            # Its folder, its user or its program is missing at that step.
            except InvalidRequestError as error:
                results[age] = CommandResult(_NOT_STARTED, "", str(error), error=str(error))
                continue
            async with tried:
                results[age] = tried[0].result
        if (good := _newest_good(results)) is None:
            said = (results[0].stdout + results[0].stderr).rstrip().rpartition("\n")[2]
            raise ConflictError(
                "the command fails after every step that has a checkpoint; "
                f"after the last it said: {said or 'nothing'}"
            )
        return Bisection(steps[good], steps[good - 1], results[good - 1]) if good else None

    @operation
    async def try_each(
        self,
        commands: Sequence[Command],
        *,
        timeout: float = 600,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> Attempts[Mode, Own]:
        """Runs each command in a fork of its own, all at once, and waits for them.

        The sandbox itself stays as it is, until you `adopt` one. The forks keep no history. Unless
        you kill them sooner, they end five minutes after the commands' `timeout` would have passed.
        `cwd`, `env` and `user` are as in `run`.
        """
        if isinstance(commands, str):
            raise TypeError("try_each takes a list of commands")
        return await self._try(commands, {}, timeout, cwd=cwd, env=env, user=user)

    async def _try(
        self, commands: Sequence[Command], more: dict[str, int], timeout: float, **options: Any
    ) -> Attempts[Mode, Own]:
        async def attempt(command: Command, fork: Any) -> Attempt[Own]:
            try:
                result = await _process.run(fork._guest, command, timeout=timeout, **options)
            except TimedOutError as late:
                result = CommandResult(_TIMED_OUT, late.stdout, late.stderr, error="timed out")
            return Attempt(command, fork, result)

        body = {"count": len(commands), "timeout": math.ceil(timeout) + _SPARE_SECONDS, **more}
        forks = await self._fork({**body, "history": False, "temporary": True})
        http = self._guest.http
        try:
            attempts = await http.wire.gather(builtins.list(map(attempt, commands, forks)))
        except BaseException:
            await _remove(http, forks)
            raise
        return Attempts(self._mode, http, attempts)

    @operation
    async def adopt(self, other: Own | Attempt[Own]) -> None:
        """Gives the sandbox the processes and files of a fork, which runs on.

        As in `roll_back`, the sandbox keeps its id, its variables and its timeout.
        """
        fork = cast(Lifecycle[Mode, Own], other.sandbox if isinstance(other, Attempt) else other)
        name = f"adopted-from-{fork.id}:{self.id}"
        await fork._call("POST", "snapshots", {"name": name, "ttlSeconds": 3600})
        try:
            await self._roll_back(name)
        finally:
            # Otherwise it expires.
            with suppress(SandboxdError):
                await self._guest.http.call("DELETE", route("templates", name))


async def _remove(http: Http, forks: Iterable[Any]) -> None:
    for fork in forks:
        # Otherwise it ends at its timeout.
        with suppress(SandboxdError):
            await kill(http, fork.id)


def _newest_good(results: Mapping[int, CommandResult]) -> int | None:
    return min((age for age, result in results.items() if result.ok), default=None)


def _next_to_try(count: int, results: Mapping[int, CommandResult]) -> int | None:
    """Steps are counted back from the newest. The search starts there, since the first steps often
    fail too, for lack of the project's files."""
    if (good := _newest_good(results)) is None:
        strides = [2**power - 1 for power in range(count.bit_length())]
        return next((age for age in [*strides, *range(count)] if age not in results), None)
    bad = max((age for age in results if age < good), default=-1)
    return (bad + good) // 2 if good - bad > 1 else None
