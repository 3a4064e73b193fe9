"""What the calls for a sandbox's history return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from ._results import CommandResult


@dataclass(frozen=True)
class Step:
    """One entry of a sandbox's history."""

    number: int
    kind: Literal["start", "command", "code", "write", "move", "remove", "mkdir", "rollback"]
    #: The command, the code or the paths, cut to 1 KiB.
    description: str
    exit_code: int | None
    time: datetime = field(repr=False)
    #: The step that it went on from. After a rollback to a step, it is that one.
    parent: int | None
    #: Whether a rollback has taken it back.
    undone: bool
    #: Whether the state after it is still stored. Old checkpoints are thinned out.
    has_checkpoint: bool
    #: False if the checkpoint has only the files.
    has_memory: bool = field(repr=False)
    #: Why it got no checkpoint, or one without memory.
    error: str | None = field(repr=False)


@dataclass(frozen=True)
class FileState:
    """One side of a `FileChange`."""

    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    uid: int
    gid: int
    symlink_target: str | None


@dataclass(frozen=True)
class FileChange:
    """A file, a folder or a link that differs between two states."""

    path: str
    change: Literal["added", "modified", "removed"]
    before: FileState | None = field(repr=False)
    after: FileState | None = field(repr=False)
    #: A unified diff, for UTF-8 text of up to 256 KiB whose content differs.
    patch: str | None = field(repr=False)


@dataclass(frozen=True)
class Diff:
    """The files that differ between two states, in the order of their paths."""

    changes: list[FileChange]
    #: Whether some may be left out, for being past 10,000 or in a very deep folder.
    truncated: bool

    @property
    def patch(self) -> str:
        """All the patches as one, which `patch -p1` applies in `/`.

        It lacks the changes that have no patch, such as an empty or a binary file.
        """
        return "".join(change.patch or "" for change in self.changes)


@dataclass(frozen=True)
class Bisection:
    """Where in a history a command began to fail."""

    last_good: Step
    #: The next step that has a checkpoint. Any step between the two may be the cause.
    first_bad: Step
    #: How the command failed there.
    result: CommandResult


def revision(state: str | int | Step | None) -> str | int | None:
    return state.number if isinstance(state, Step) else state


def step_of(view: Mapping[str, Any]) -> Step:
    return Step(
        number=view["number"],
        kind=view["kind"],
        description=view["description"],
        exit_code=view["exitCode"],
        time=datetime.fromisoformat(view["at"]),
        parent=view["parent"],
        undone=view["undone"],
        has_checkpoint=view["hasCheckpoint"],
        has_memory=view["memory"],
        error=view["error"],
    )


def diff_of(view: Mapping[str, Any]) -> Diff:
    changes = [
        FileChange(it["path"], it["change"], _state(it["before"]), _state(it["after"]), it["patch"])
        for it in view["changes"]
    ]
    return Diff(changes, view["truncated"])


def _state(view: Any) -> FileState | None:
    if view is None:
        return None
    kind: Any = "directory" if view["type"] == "dir" else view["type"]
    return FileState(kind, view["size"], view["mode"], view["uid"], view["gid"], view["target"])
