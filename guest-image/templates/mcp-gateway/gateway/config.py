"""Checks the `mcp` option, and finds the commands that install and run each of its servers."""

import itertools
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from . import GatewayError, catalog, require_docker

Command = list[str]
# A program would take a leading hyphen for an option.
Operand = Annotated[str, Field(pattern=r"^[^-]")]


class Source(BaseModel, extra="forbid"):
    prefix: str | None = None
    envs: dict[Annotated[str, Field(pattern=r"^[^=]+$")], str] = {}

    def install(self) -> dict[str, Command]:
        """The steps, by the names that an error gives them."""
        return {}

    def run(self) -> Command:
        raise NotImplementedError

    def variables(self) -> dict[str, str]:
        """What those commands get in addition to the sandbox's variables."""
        return self.envs


class Npm(Source):
    npm: Operand
    args: list[str] = []

    def run(self) -> Command:
        return ["npx", "--yes", self.npm, *self.args]


class Pypi(Source):
    pypi: Operand
    args: list[str] = []

    def run(self) -> Command:
        return ["uvx", self.pypi, *self.args]


class Image(Source):
    image: Operand
    args: list[str] = []
    volumes: list[str] = []

    def run(self) -> Command:
        options = [f"--env={name}={value}" for name, value in self.envs.items()]
        options += [f"--volume={volume}" for volume in self.volumes]
        # Docker would otherwise keep a copy of every message in the container's log.
        options += ["--rm", "--interactive", "--init", "--log-driver=none"]
        return ["docker", "run", *options, self.image, *self.args]

    def variables(self) -> dict[str, str]:
        return {}


class Shell(Source):
    # E2B's Python SDK changes these two to camel case, but only for servers from GitHub.
    run_cmd: str = Field(validation_alias=AliasChoices("run_cmd", "runCmd"))
    install_cmd: str | None = Field(
        None, validation_alias=AliasChoices("install_cmd", "installCmd")
    )

    def install(self) -> dict[str, Command]:
        return {"install_cmd": ["bash", "-c", self.install_cmd]} if self.install_cmd else {}

    def run(self) -> Command:
        return ["bash", "-c", self.run_cmd]


class Git(Shell):
    git: Operand

    def install(self) -> dict[str, Command]:
        # Unlike a shallow clone, this lets `install_cmd` check out any commit.
        clone = ["git", "clone", "--filter=blob:none", self.git, "."]
        return {"git clone": clone} | super().install()


# A server is of the first kind whose setting it has.
KINDS: dict[str, type[Source]] = {
    "npm": Npm,
    "pypi": Pypi,
    "image": Image,
    "git": Git,
    "run_cmd": Shell,
    "runCmd": Shell,
}


@dataclass(frozen=True)
class ServerSpec:
    name: str
    #: The names of its tools and prompts begin with this and a hyphen.
    prefix: str
    source: Source


def parse(config: object) -> list[ServerSpec]:
    if not isinstance(config, dict):
        raise GatewayError("the configuration must be an object with each server's settings")
    specs = []
    for name, settings in config.items():
        try:
            specs.append(parse_server(name, settings))
        except GatewayError as error:
            raise GatewayError(f"server '{name}': {error}") from None
    for one, other in itertools.permutations(specs, 2):
        if f"{other.prefix}-".startswith(f"{one.prefix}-"):
            raise GatewayError(
                f"tools of the servers '{one.name}' and '{other.name}' could get the same name, "
                f"since all of them begin with '{one.prefix}-'. Give one of the two a `prefix`"
            )
    return specs


def parse_server(name: str, settings: Any) -> ServerSpec:
    if not isinstance(settings, dict):
        raise GatewayError("its settings must be an object, which may be empty")
    prefix = name
    if name.startswith("github/"):
        if not re.fullmatch(r"github/[\w-]+/[\w.-]+", name) or "git" in settings:
            raise GatewayError(
                "write either github/<owner>/<repository>, or a plain name and `git`"
            )
        settings = settings | {"git": f"https://github.com/{name.removeprefix('github/')}"}
        prefix = name.rpartition("/")[2].replace(".", "_")
    elif not settings.keys() & KINDS:
        settings = catalog.expand(name, settings)

    kind = next(kind for key, kind in KINDS.items() if key in settings)
    try:
        source = kind.model_validate(settings)
    except ValidationError as error:
        # Pydantic's own text would repeat the values, which may be secrets.
        faults = (f"`{'.'.join(map(str, it['loc']))}`: {it['msg']}" for it in error.errors())
        known = ", ".join(sorted(kind.model_fields))
        raise GatewayError(f"{'; '.join(faults)}. Such a server's settings are {known}") from None
    if isinstance(source, Image):
        require_docker()
    prefix = prefix if source.prefix is None else source.prefix
    if not re.fullmatch(r"[\w-]{1,64}", prefix, re.ASCII):
        raise GatewayError(
            f"'{prefix}' can't begin the names of tools. Give it a `prefix` of at most 64 "
            "letters, digits, hyphens and underscores"
        )
    return ServerSpec(name, prefix, source)
