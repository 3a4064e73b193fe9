"""The layering of the Rust code: modules form no cycles, and crates follow the code map."""

import graphlib
import re
import tomllib

import pytest

from devtools.host import CHECKOUT

pytestmark = pytest.mark.any_runtime


def cargo_toml(folder):
    return tomllib.loads((CHECKOUT / folder / "Cargo.toml").read_text())


CRATES = cargo_toml(".")["workspace"]["members"]


def code_of(file):
    """A file's text, without its comments and its unit tests."""
    text = re.split(r"#\[cfg\(test\)]\n.*mod \w+ \{", file.read_text())[0]
    return re.sub(r"//.*", "", text)


def names_after(prefix, code):
    """The first name of each path: `a` and `c` for `crate::{a::{b}, c}`, if `prefix` is `crate`."""
    for paths in re.findall(rf"\b{prefix}::(\{{[^;]*|\w+)", code):
        while "::" in paths:
            paths, count = re.subn(r"::(\w+|\*|\{[^{}]*})(?!\w|::)", "", paths)
            assert count, f"can't parse {paths}"
        yield from re.findall(r"\w+", paths)


def module_graph(src):
    """Maps each top-level module of a crate to the others that it uses."""
    root = code_of(src / "lib.rs" if (src / "lib.rs").exists() else src / "main.rs")
    graph = {module: set() for module in re.findall(r"mod (\w+);", root) if module != "tests"}
    # `crate::Name` counts as a use of the module that the root re-exports it from.
    owners = {name: module for module in graph for name in names_after(f"use {module}", root)}
    owners |= {module: module for module in graph}
    for file in src.rglob("*.rs"):
        parts = file.relative_to(src).with_suffix("").parts
        if parts[0] in graph and "tests" not in parts:
            supers = "::".join(["super"] * (len(parts) - (parts[-1] == "mod")))
            names = names_after(f"(?:crate|{supers})", code_of(file))
            graph[parts[0]] |= {owners[name] for name in names if name in owners} - {parts[0]}
    return graph


def test_no_crate_has_a_cycle_among_its_modules():
    graphs = {crate: module_graph(CHECKOUT / crate / "src") for crate in CRATES}
    assert len(graphs) > 25
    assert sum(len(used) for graph in graphs.values() for used in graph.values()) > 300
    cycles = {}
    for crate, graph in graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycles[crate] = " uses ".join(reversed(error.args[1]))
    assert cycles == {}


def test_each_crate_depends_only_on_those_below_it_in_the_code_map():
    table = (CHECKOUT / "docs/architecture.md").read_text().split("## Code map")[1]
    rows = re.findall(r"^\| `([\w/-]+)` (.*)", table, re.MULTILINE)
    # A crate that is named only inside a row, such as `oci/`, counts as that row.
    row_of = {
        f"{folder}/{inner}": row
        for row, (folder, text) in enumerate(rows)
        for inner in re.findall(r"`([\w-]+)/`", text)
    }
    row_of |= {folder: row for row, (folder, _) in enumerate(rows)}
    crates = [crate for crate in CRATES if not crate.startswith("devtools/")]
    assert [crate for crate in crates if crate not in row_of] == []

    folder_of = {cargo_toml(crate)["package"]["name"]: crate for crate in CRATES}
    edges = [
        (crate, folder_of[name])
        for crate in crates
        for section in ("dependencies", "build-dependencies")
        for name in cargo_toml(crate).get(section, {})
        if name in folder_of
    ]
    assert len(edges) > 50
    assert [(user, used) for user, used in edges if row_of[used] < row_of[user]] == []
