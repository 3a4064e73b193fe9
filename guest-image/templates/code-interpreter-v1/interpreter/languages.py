"""The languages, by the names that clients give them."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

#: None removes a variable.
Changes = Mapping[str, str | None]
#: An account as envd describes it: `name`, `uid`, `gid`, `groups` and `home`.
User = Mapping[str, Any]


@dataclass(frozen=True)
class Language:
    name: str
    #: The kernel's class.
    kernel: str
    #: Gives the code that changes the kernel's environment.
    setter: Callable[[Changes], str]


def set_in_python(changes: Changes) -> str:
    return f"get_ipython().kernel.set_variables({dict(changes)!r})"


def set_in_javascript(changes: Changes) -> str:
    return (
        f"for (const [name, value] of {json.dumps(list(changes.items()))}) "
        "value === null ? delete process.env[name] : process.env[name] = value"
    )


def set_in_bash(changes: Changes) -> str:
    return "; ".join(
        f"unset {shlex.quote(name)}"
        if value is None
        else f"export {shlex.quote(f'{name}={value}')}"
        for name, value in changes.items()
    )


PYTHON = Language("python", f"{__package__}.python_kernel.Python", set_in_python)
JAVASCRIPT = Language("javascript", f"{__package__}.node_kernel.JavaScript", set_in_javascript)
TYPESCRIPT = Language("typescript", f"{__package__}.node_kernel.TypeScript", set_in_javascript)
BASH = Language("bash", f"{__package__}.bash_kernel.Bash", set_in_bash)

LANGUAGES = {language.name: language for language in (PYTHON, JAVASCRIPT, TYPESCRIPT, BASH)}
LANGUAGES |= {"js": JAVASCRIPT, "ts": TYPESCRIPT}
