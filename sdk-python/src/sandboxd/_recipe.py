"""What a template is built from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ._dockerfile import Dockerfile
from ._files import LocalPath


@dataclass(frozen=True)
class Step:
    kind: str
    args: tuple[str, ...]
    #: What a COPY sends.
    source: Path | None = None


@dataclass(frozen=True)
class Recipe:
    """Says how to build a template: a parent, and then steps. Each method returns a new recipe."""

    _parent: dict[str, object] = field(default_factory=lambda: {"fromTemplate": "base"})
    _steps: tuple[Step, ...] = ()
    _start: str | None = None
    _ready: str | None = None
    _systemd: bool | None = None
    _dockerfile: Dockerfile | None = None

    @classmethod
    def from_template(cls, name: str = "base") -> "Recipe":
        """Starts from the files of another template, or of a snapshot."""
        return cls({"fromTemplate": name})

    @classmethod
    def from_image(cls, image: str, *, login: tuple[str, str] | None = None) -> "Recipe":
        """Starts from a container image. `login` is a user and a password for its registry."""
        return cls({"fromImage": image, **_login_field(login)})

    @classmethod
    def from_dockerfile(
        cls,
        folder: LocalPath = ".",
        *,
        file: LocalPath | None = None,
        build_args: Mapping[str, str] | None = None,
        secrets: Mapping[str, str | bytes] | None = None,
        target: str | None = None,
        login: tuple[str, str] | None = None,
        registry: str | None = None,
    ) -> "Recipe":
        """Starts from what a Dockerfile builds. All of `folder` is sent, less what `.dockerignore`
        names.

        `file` is by default the folder's `Dockerfile`. `secrets` are for `RUN --mount=type=secret`,
        by their ids. `target` is the stage to use in place of the last. `login` goes only to
        `registry`, which may be left out if only one image is named.
        """
        folder = Path(folder).absolute()
        file = Path(file).absolute() if file else folder / "Dockerfile"
        dockerfile = Dockerfile(
            folder, file, dict(build_args or {}), dict(secrets or {}), target, registry
        )
        return cls(_login_field(login), _dockerfile=dockerfile)

    def __repr__(self) -> str:
        return f"<Recipe of {len(self._steps)} steps>"

    def _then(self, kind: str, *args: str, source: Path | None = None) -> "Recipe":
        return replace(self, _steps=(*self._steps, Step(kind, args, source)))

    def run(self, command: str, *, user: str = "") -> "Recipe":
        """Runs a shell command, as the current user unless `user` names another."""
        return self._then("RUN", command, user)

    def copy(self, local: LocalPath, destination: str, *, owner: str = "") -> "Recipe":
        """Copies a local file, or a local folder's contents, as a Dockerfile's COPY does."""
        return self._then("COPY", destination, owner, source=Path(local).absolute())

    def env(self, **variables: str) -> "Recipe":
        """Sets variables for later steps and for sandboxes. `$NAME` in a value is expanded."""
        return self._then("ENV", *(word for pair in variables.items() for word in pair))

    def workdir(self, path: str) -> "Recipe":
        """Sets the working folder for later steps and for sandboxes."""
        return self._then("WORKDIR", path)

    def user(self, name: str) -> "Recipe":
        """Sets the user for later steps and for sandboxes, and adds the account if needed."""
        return self._then("USER", name)

    def systemd(self, enabled: bool = True) -> "Recipe":
        """Has the sandboxes run systemd, which is installed before the first step if it is missing.

        Without this call, they run it if the parent's do.
        """
        return replace(self, _systemd=enabled)

    def start(self, command: str, *, ready: str) -> "Recipe":
        """Runs `command` at the end of the build, and saves the template once the command `ready`
        succeeds.

        Every sandbox then starts with `command` already running.
        """
        return replace(self, _start=command, _ready=ready)


def _login_field(login: tuple[str, str] | None) -> dict[str, object]:
    registry = login and {"type": "registry", "username": login[0], "password": login[1]}
    return {"fromImageRegistry": registry}
