"""The languages, by the names that clients give them."""

import json
import os
import shlex
import shutil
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
    #: The kernel's class, or a command to which the connection file is added.
    kernel: str | tuple[str, ...]
    #: Gives the code that changes the kernel's environment.
    setter: Callable[[Changes], str]
    #: The Debian package that it needs, if the stock template lacks that, and a test for it.
    package: str = ""
    is_installed: Callable[[], object] = lambda: True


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


def set_in_r(changes: Changes) -> str:
    def text(value: str) -> str:
        return json.dumps(value, ensure_ascii=False)

    return "; ".join(
        f"Sys.unsetenv({text(name)})"
        if value is None
        else f"Sys.setenv({text(name)}={text(value)})"
        for name, value in changes.items()
    )


def set_in_java(changes: Changes) -> str:
    """Java can't change its environment, so these become properties, as on E2B."""
    return "".join(
        f"System.clearProperty({json.dumps(name)});"
        if value is None
        else f"System.setProperty({json.dumps(name)}, {json.dumps(value)});"
        for name, value in changes.items()
    )


def has_irkernel() -> bool:
    folders = "/usr/lib/R/site-library", "/usr/local/lib/R/site-library"
    return any(os.path.isdir(f"{folder}/IRkernel") for folder in folders)


PYTHON = Language("python", f"{__package__}.python_kernel.Python", set_in_python)
JAVASCRIPT = Language("javascript", f"{__package__}.node_kernel.JavaScript", set_in_javascript)
TYPESCRIPT = Language("typescript", f"{__package__}.node_kernel.TypeScript", set_in_javascript)
BASH = Language("bash", f"{__package__}.bash_kernel.Bash", set_in_bash)
R = Language(
    "r",
    ("R", "--slave", "-e", "IRkernel::main()", "--args"),
    set_in_r,
    "r-cran-irkernel",
    has_irkernel,
)
JAVA = Language(
    "java",
    f"{__package__}.java_kernel.Java",
    set_in_java,
    "default-jdk-headless",
    lambda: shutil.which("jshell"),
)

LANGUAGES = {it.name: it for it in (PYTHON, JAVASCRIPT, TYPESCRIPT, BASH, R, JAVA)}
LANGUAGES |= {"js": JAVASCRIPT, "ts": TYPESCRIPT}
