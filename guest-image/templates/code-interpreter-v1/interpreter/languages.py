"""The languages, by the names that clients give them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

#: None removes a variable.
Changes = Mapping[str, str | None]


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
    # This goes through a terminal, where a tab or a control character would be a key.
    def quote(text: str) -> str:
        return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode()) + "'"

    return "; ".join(
        f"unset {quote(name)}" if value is None else f"export {quote(f'{name}={value}')}"
        for name, value in changes.items()
    )


PYTHON = Language("python", f"{__package__}.python_kernel.Python", set_in_python)
JAVASCRIPT = Language("javascript", f"{__package__}.node_kernel.JavaScript", set_in_javascript)
TYPESCRIPT = Language("typescript", f"{__package__}.node_kernel.TypeScript", set_in_javascript)
BASH = Language("bash", "bash_kernel.kernel.BashKernel", set_in_bash)

LANGUAGES = {language.name: language for language in (PYTHON, JAVASCRIPT, TYPESCRIPT, BASH)}
LANGUAGES |= {"js": JAVASCRIPT, "ts": TYPESCRIPT}
