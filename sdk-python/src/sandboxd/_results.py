"""What calls return. A notebook shows a sandbox's HTML in a frame in which no script runs."""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from html import escape
from typing import Any, Literal


@dataclass(frozen=True)
class Output:
    """A piece of a process's output. All of a terminal's is `stdout`."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class CommandResult:
    """How a command ended, and what it printed."""

    #: 128 plus its number, if a signal ended the command.
    exit_code: int
    stdout: str
    stderr: str
    #: Whether output is missing, for being past `max_output` or too old for `attach`.
    truncated: bool = False
    #: Why it failed, such as `signal: killed (the sandbox ran out of memory)`.
    error: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the exit code is 0."""
        return self.exit_code == 0

    def _repr_html_(self) -> str:
        return _pre(self.stdout) + _pre(self.stderr, "#b45309") + _pre(self.error, "#dc2626")


@dataclass(frozen=True)
class Result:
    """A value that a cell displayed or ended with, in each format that the value has."""

    is_main: bool = False
    text: str | None = None
    html: str | None = field(default=None, repr=False)
    markdown: str | None = field(default=None, repr=False)
    latex: str | None = field(default=None, repr=False)
    svg: str | None = field(default=None, repr=False)
    png: bytes | None = field(default=None, repr=False)
    jpeg: bytes | None = field(default=None, repr=False)
    pdf: bytes | None = field(default=None, repr=False)
    json: Any = field(default=None, repr=False)
    #: A data frame's columns.
    data: Any = field(default=None, repr=False)
    #: A matplotlib figure's type, labels and points.
    chart: Any = field(default=None, repr=False)

    def _repr_html_(self) -> str:
        pictures = {"png": self.png, "jpeg": self.jpeg, "svg+xml": (self.svg or "").encode()}
        for kind, picture in pictures.items():
            if picture:
                source = f"data:image/{kind};base64,{b64encode(picture).decode()}"
                return f'<img src="{source}" alt="{escape(self.text or "")}">'
        if self.html:
            height = min(600, 40 + 26 * (self.text or self.html).count("\n") + 26)
            page = escape(_FRAME_HEAD + self.html)
            style = f"width:100%;height:{height}px;border:0;resize:vertical;background:#fff"
            return f'<iframe sandbox srcdoc="{page}" style="{style}"></iframe>'
        return _pre(self.markdown or self.text)


@dataclass(frozen=True)
class CellError:
    """The exception that a cell raised."""

    name: str
    value: str
    traceback: str = field(repr=False)


@dataclass(frozen=True)
class Execution:
    """All that a cell produced. If its code raised an exception, that is in `error`."""

    results: list[Result]
    stdout: str
    stderr: str
    error: CellError | None = None
    #: Whether output or results were left out, for being past `max_output`.
    truncated: bool = False

    @property
    def text(self) -> str | None:
        """The value of the cell's last expression, as text."""
        return next((result.text for result in self.results if result.is_main), None)

    def _repr_html_(self) -> str:
        shown = "".join(result._repr_html_() for result in self.results)
        failure = _pre(self.error.traceback if self.error else None, "#dc2626")
        return _pre(self.stdout) + _pre(self.stderr, "#b45309") + shown + failure


@dataclass(frozen=True)
class FileInfo:
    """A file or a folder in a sandbox or in a volume."""

    name: str
    path: str
    #: In a sandbox, a link has the type of what it leads to, and only a broken one is a `symlink`.
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    owner: str
    modified: datetime
    symlink_target: str | None


@dataclass(frozen=True)
class Mount:
    """A volume, and how a sandbox mounts it."""

    #: Its name, or `host/<name>` for a folder that the operator offers.
    volume: str
    #: By default, only what can't be written is read-only.
    read_only: bool | None = None


@dataclass(frozen=True)
class VolumeInfo:
    """A volume's state at the time of the call."""

    id: str
    name: str
    #: What it counts for against the team's storage.
    used_bytes: int
    frozen: bool
    created_at: datetime


@dataclass(frozen=True)
class SandboxInfo:
    """A sandbox's state at the time of the call."""

    id: str
    template: str
    state: Literal["running", "paused"]
    cpus: int
    memory_mib: int
    metadata: Mapping[str, str]
    #: The sandbox that it is a fork of.
    parent_id: str | None
    started_at: datetime
    #: When its timeout passes, or when it was paused.
    ends_at: datetime
    #: A container shares the host's kernel.
    isolation: Literal["vm", "container"] = "vm"
    #: In a cluster, the node that has it, and whether it would outlive that node.
    node: str | None = None
    durable: bool | None = None
    #: What went wrong, if that is why it is paused: a panic, a power-off or a lost VMM.
    paused_reason: str | None = None
    #: When a paused sandbox is deleted, if ever.
    expires_at: datetime | None = None
    #: What it has mounted, by path.
    volumes: Mapping[str, Mount] = field(default_factory=dict)

    def _repr_html_(self) -> str:
        rows = (f"<tr><th>{k}<td>{escape(str(v))}" for k, v in vars(self).items())
        return f"<table>{''.join(rows)}</table>"


@dataclass(frozen=True)
class SnapshotInfo:
    """A snapshot, which `Sandbox.create` takes by its name."""

    name: str
    created_at: datetime
    #: When it is deleted, if ever.
    expires_at: datetime | None
    #: The sandbox that it was taken of, and what that was created from.
    sandbox_id: str
    template: str | None
    #: What differs from its template. Snapshots share what is equal, so together they take less.
    size_bytes: int | None
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class ProcessInfo:
    """A command or a terminal that is running."""

    pid: int
    #: The program and its arguments. A string that bash runs is the last of them.
    command: list[str]
    cwd: str | None
    is_terminal: bool


@dataclass(frozen=True)
class LogEntry:
    """An event in a sandbox's life, such as the start or the end of a command."""

    time: datetime
    level: Literal["debug", "info", "warn", "error"]
    message: str
    #: Such as `command`, `pid` and `user`.
    fields: Mapping[str, str]


@dataclass(frozen=True)
class Metrics:
    """What a sandbox used at one moment, as its guest saw it."""

    time: datetime
    cpus: int
    #: From 0 to 100, for all of its CPUs together.
    cpu_percent: float
    memory_used_bytes: int
    memory_total_bytes: int
    disk_used_bytes: int
    disk_total_bytes: int


@dataclass(frozen=True)
class FileEvent:
    """A change in a folder that is watched."""

    #: A rename is reported for the old path, and the new one is then created.
    type: Literal["create", "write", "remove", "rename", "chmod"]
    #: Relative to the folder.
    path: str


@dataclass(frozen=True)
class TemplateInfo:
    """A template, with the status and the size of its build."""

    name: str
    tags: list[str]
    status: Literal["waiting", "building", "ready", "error"]
    cpus: int
    memory_mib: int


_FRAME_HEAD = (
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    "<style>body{font:13px sans-serif}table{border:0;border-collapse:collapse}"
    "td,th{border:0;border-bottom:1px solid #ddd;padding:4px 10px;text-align:right}</style>"
)


@dataclass(frozen=True)
class Quota:
    """How much of one thing a team uses, and may use."""

    used: int
    #: `None` if there is no limit.
    limit: int | None


@dataclass(frozen=True)
class Quotas:
    """A team's quotas, which count all nodes of a cluster together."""

    #: Those that run, and their sizes added up. A build counts as one.
    sandboxes: Quota
    cpus: Quota
    memory_mib: Quota
    #: Unless the operator has set this limit, it follows the server's free space.
    storage_bytes: Quota
    #: The other sizes of templates that its sandboxes and snapshots use.
    variants: Quota


def _pre(text: str | None, colour: str = "inherit") -> str:
    return f'<pre style="color:{colour}">{escape(text)}</pre>' if text else ""
