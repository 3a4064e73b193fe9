"""A Dockerfile, and the local files that it may read."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from . import _archive

_ARCHIVE = re.compile(
    r"""(?:^\s*(?:from\s+(?:--\S+\s+)*)?|^\s*arg\s.*=["']?|from=)"""
    r"""((?:oci|docker)-archive:([^\s"',]+))""",
    re.IGNORECASE | re.MULTILINE,
)
_TOKEN = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^\]])*\]|.", re.DOTALL)


@dataclass(frozen=True)
class Dockerfile:
    folder: Path
    file: Path
    build_args: Mapping[str, str] = field(repr=False)
    secrets: Mapping[str, str | bytes] = field(repr=False)
    target: str | None
    registry: str | None

    def text(self) -> str:
        return self.file.read_text("utf-8-sig")

    def archives(self) -> dict[str, Path]:
        """The files of names such as `oci-archive:image.tar`."""
        found = _ARCHIVE.findall("\n".join([self.text(), *self.build_args.values()]))
        return {name: self.folder / path for name, path in found if (self.folder / path).exists()}

    def files(self) -> list[tuple[Path, str]]:
        """What is in the folder, less what `.dockerignore` names."""
        own = self.file.with_name(f"{self.file.name}.dockerignore")
        ignore = own if own.exists() else self.folder / ".dockerignore"
        rules = _rules(ignore.read_text("utf-8-sig")) if ignore.exists() else []

        def keeps(name: str) -> bool:
            path = PurePosixPath(name)
            names = [str(it) for it in (path, *path.parents) if it.name]
            verdicts = (keep for rule, keep in reversed(rules) if any(map(rule.fullmatch, names)))
            return next(verdicts, True)

        has_exceptions = any(keep for _, keep in rules)
        found = _archive.walk(self.folder.resolve(), ".", lambda it: has_exceptions or keeps(it))
        return [(path, name) for path, name in found if keeps(name)]


def _rules(text: str) -> list[tuple[re.Pattern[str], bool]]:
    """Each pattern, with whether it is an exception. They mean what `moby/patternmatcher` says."""
    rules = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("#") or not line.strip():
            continue
        try:
            pattern = _compile(line.strip().removeprefix("!").strip())
        except re.error as error:
            raise ValueError(f".dockerignore, line {number}: {line!r} is no pattern") from error
        rules.append((pattern, line.strip().startswith("!")))
    return rules


def _compile(pattern: str) -> re.Pattern[str]:
    if not pattern:
        raise re.error("it is empty")
    pattern = posixpath.normpath(pattern).lstrip("/")
    # Only before plain text does a leading `**` also stand for the start of a name.
    if plain := re.fullmatch(r"\*\*((?!/)[^*?\[\]\\]*)", pattern):
        return re.compile(".*" + re.escape(plain[1]), re.DOTALL)

    def translate(token: re.Match[str]) -> str:
        text = token[0]
        if text.startswith("**"):
            return ".*" if token.end() == len(pattern) else "(?:.*/)?"
        if text in ("[", "\\"):
            raise re.error(f"{text} has no end")
        if text.startswith("["):
            return text
        return {"*": "[^/]*", "?": "[^/]"}.get(text, re.escape(text[-1]))

    return re.compile(_TOKEN.sub(translate, pattern), re.DOTALL)
