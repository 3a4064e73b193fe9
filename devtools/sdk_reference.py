"""Writes `docs/python-reference.md` from the SDK's signatures and docstrings."""

import ast
import importlib
import re
import subprocess
import sys
from collections.abc import Iterator
from copy import copy

from .host import CHECKOUT

PAGE = CHECKOUT / "docs/python-reference.md"
SOURCE = CHECKOUT / "sdk-python/src/sandboxd"
MODULES = ["sandboxd", "sandboxd.langchain", "sandboxd.deepagents"]
#: These come first. The other classes follow by name, with the errors last.
MAIN_CLASSES = ["Sandbox", "AsyncSandbox", "Files", "Process", "Template", "AsyncTemplate"]
INTRODUCTION = """\
<!-- Generated from the SDK's docstrings by `./dev fmt`. -->

# Python SDK reference

This page lists every public class and method. [The guide](python.md) shows how they are used
together. Import them from the package, as in `from sandboxd import Sandbox`, unless a heading
names another module.

| In a signature | Means |
|---|---|
| `Command` | A string for bash, or a list of a program and its arguments |
| `Data` | Text, bytes, an open binary file, or an iterable of bytes |
| `LocalPath` | A path on your own machine, as a string or a `Path` |
| `OnText` | A function that takes a string, or `None` |
| `SecretHosts` | A mapping from secrets' names to a host, or to a list of hosts |
"""

TEXTS = [path.read_text() for path in SOURCE.rglob("*.py")]
STATEMENTS = [(node, text.splitlines()) for text in TEXTS for node in ast.parse(text).body]
CLASSES = {node.name: (node, lines) for node, lines in STATEMENTS if isinstance(node, ast.ClassDef)}
CONSTANTS = {
    ast.unparse(node.targets[0]): ast.unparse(node.value)
    for node, _ in STATEMENTS
    if isinstance(node, ast.Assign)
}

Function = ast.FunctionDef | ast.AsyncFunctionDef


def render() -> str:
    """Ruff wraps the long signatures."""
    page = "\n\n".join([INTRODUCTION.strip(), *sections()]) + "\n"
    ruff = [sys.executable, "-m", "ruff", "format", f"--stdin-filename={PAGE}"]
    return subprocess.check_output(ruff, input=page, text=True, cwd=CHECKOUT)


def sections() -> Iterator[str]:
    for module in map(importlib.import_module, MODULES):
        for kind in sorted((getattr(module, name) for name in module.__all__), key=rank):
            name, node = kind.__name__, CLASSES[kind.__name__][0]
            yield f"## {name}" if module.__name__ == "sandboxd" else f"## {module.__name__}.{name}"
            if issubclass(kind, Exception):
                yield f"{docstring(node)} It is a subclass of `{kind.__bases__[0].__name__}`."
                continue
            yield docstring(node)
            # An async twin has the methods of its blocking form.
            if name.startswith("Async"):
                continue
            ours = [it for it in reversed(kind.__mro__) if it.__module__.startswith("sandboxd")]
            for base in ours:
                yield from members(name, *CLASSES[base.__name__], is_adapter=is_adapter(kind))


def rank(kind: type) -> tuple[int, bool, str]:
    name = kind.__name__
    place = MAIN_CLASSES.index(name) if name in MAIN_CLASSES else len(MAIN_CLASSES)
    return place, issubclass(kind, Exception), name


def is_adapter(kind: type) -> bool:
    """Users construct these themselves, and another library documents the methods they override."""
    return kind.__name__ in ("SandboxToolkit", "SandboxdBackend")


def members(owner: str, node: ast.ClassDef, lines: list[str], is_adapter: bool) -> Iterator[str]:
    if fields := [line for it in node.body for line in field(it, lines)]:
        yield "```python\n" + "\n".join(fields) + "\n```"
    for function in node.body:
        if not isinstance(function, Function):
            continue
        if function.name == "__init__" and is_adapter:
            yield signature(function)
        elif not function.name.startswith("_") and (ast.get_docstring(function) or not is_adapter):
            yield from (f"### {owner}.{function.name}", signature(function), docstring(function))


def field(node: ast.stmt, lines: list[str]) -> list[str]:
    """A public field, with the `#:` comment above it."""
    if not isinstance(node, ast.AnnAssign) or ast.unparse(node.target).startswith("_"):
        return []
    shown, above = copy(node), lines[node.lineno - 2].strip()
    if isinstance(node.value, ast.Call):
        shown.value = next((it.value for it in node.value.keywords if it.arg == "default"), None)
    return [*([above.replace("#:", "#")] if above.startswith("#:") else []), ast.unparse(shown)]


def signature(function: Function) -> str:
    """As the blocking form has it."""
    arguments = ast.unparse(function.args).replace("cls: Any", "cls")
    arguments = re.sub(r"(?<==)[A-Z_]+\b", lambda name: CONSTANTS[name[0]], arguments)
    result = ast.unparse(function.returns or ast.Constant(None)).strip("'")
    for internal, shown in {
        "builtins.": "",
        "Own": "Sandbox",
        "[Mode]": "",
        "AsyncGenerator": "Generator",
    }.items():
        result = result.replace(internal, shown)
    decorators = {ast.unparse(it) for it in function.decorator_list}
    prefix = "@property\n" * ("property" in decorators)
    prefix += "@classmethod\n" * bool(decorators & {"classmethod", "class_operation"})
    prefix += "async " * (isinstance(function, ast.AsyncFunctionDef) and not decorators)
    return f"```python\n{prefix}def {function.name}({arguments}) -> {result}: ...\n```"


def docstring(node: ast.ClassDef | Function) -> str:
    if not (text := ast.get_docstring(node)):
        raise ValueError(f"{node.name} is public, so it needs a docstring")
    return text


if __name__ == "__main__":
    PAGE.write_text(render())
