"""What a template is built from."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ._files import LocalPath


@dataclass(frozen=True)
class Step:
    kind: str
    args: tuple[str, ...]
    #: What a COPY sends.
    source: Path | None = None


@dataclass(frozen=True)
class Recipe:
    """A parent and the steps that follow it. Each method returns a new recipe."""

    _parent: dict[str, object] = field(default_factory=lambda: {"fromTemplate": "base"})
    _steps: tuple[Step, ...] = ()
    _start: str | None = None
    _ready: str | None = None

    @classmethod
    def from_template(cls, name: str = "base") -> "Recipe":
        return cls({"fromTemplate": name})

    @classmethod
    def from_image(cls, image: str, *, login: tuple[str, str] | None = None) -> "Recipe":
        """From an OCI image. `login` is a user and a password for its registry."""
        registry = login and {"type": "registry", "username": login[0], "password": login[1]}
        return cls({"fromImage": image, "fromImageRegistry": registry})

    def __repr__(self) -> str:
        return f"<Recipe of {len(self._steps)} steps>"

    def _then(self, kind: str, *args: str, source: Path | None = None) -> "Recipe":
        return replace(self, _steps=(*self._steps, Step(kind, args, source)))

    def run(self, command: str, *, user: str = "") -> "Recipe":
        return self._then("RUN", command, user)

    def copy(self, local: LocalPath, destination: str, *, owner: str = "") -> "Recipe":
        """Copies a local file, or what is in a local folder, as a Dockerfile's COPY does."""
        return self._then("COPY", destination, owner, source=Path(local).absolute())

    def env(self, **variables: str) -> "Recipe":
        """`$NAME` in a value is replaced."""
        return self._then("ENV", *(word for pair in variables.items() for word in pair))

    def workdir(self, path: str) -> "Recipe":
        return self._then("WORKDIR", path)

    def user(self, name: str) -> "Recipe":
        return self._then("USER", name)

    def start(self, command: str, *, ready: str) -> "Recipe":
        """Each sandbox finds `command` running, as it was once the command `ready` succeeded."""
        return replace(self, _start=command, _ready=ready)
