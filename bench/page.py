"""Writes what has been measured as JSON, and as one HTML page that needs no other file."""

import json
import os
import platform
import subprocess
from base64 import b64encode
from dataclasses import asdict
from datetime import UTC, datetime
from html import escape
from pathlib import Path

from devtools.host import BINARY, has_kvm

from . import plots
from .report import MIB, Section, kib_field

FORMAT = 1
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
pre { overflow-x: auto; background: #f5f5f4; padding: 1em; font-size: 14px }
th { text-align: left; padding-right: 2em } img { max-width: 100% }
"""
CAVEAT = (
    "Where a heading says EMULATED, only the ratios below it mean anything on other machines. "
    "docs/performance.md has each method in full."
)


def hardware() -> dict[str, str]:
    rows = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(row.partition(":")[2].strip() for row in rows if row.startswith("model name"))
    memory = kib_field(Path("/proc/meminfo").read_text(), "MemTotal")
    return {
        "CPU": f"{model}, {os.cpu_count()} cores",
        "Memory": f"{memory / MIB / 1024:.0f} GiB",
        "Kernel": platform.release(),
        "KVM": "yes" if has_kvm() else "no",
        "Version": subprocess.check_output([BINARY, "--version"], text=True).strip(),
        "Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    }


def html_of(section: Section) -> str:
    text = "\n".join(section.lines).strip("\n")
    drawn = plots.draw(section.data) if section.data else []
    pictures = (
        f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{b64encode(svg).decode()}">'
        for title, svg in drawn
    )
    head = f"<h2>{escape(section.title)}</h2><p>{escape(section.method)}</p>"
    return f"{head}{''.join(pictures)}<pre>{escape(text)}</pre>"


def write(folder: Path, sections: list[Section]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    machine = hardware()
    results = {"format": FORMAT, "hardware": machine, "sections": list(map(asdict, sections))}
    (folder / "results.json").write_text(json.dumps(results))
    facts = "".join(f"<tr><th>{name}<td>{escape(value)}" for name, value in machine.items())
    (folder / "report.html").write_text(
        f"<!doctype html><html lang=en><meta charset=utf-8><title>sandboxd's benchmarks</title>"
        f"<style>{STYLE}</style><h1>sandboxd's benchmarks</h1><table>{facts}</table><p>{CAVEAT}</p>"
        + "".join(map(html_of, sections)),
        encoding="utf-8",
    )
