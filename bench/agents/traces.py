"""The six agents, as `traces.toml` has them."""

import tomllib
from pathlib import Path
from typing import Any

TRACES: dict[str, Any] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def guest_mib(agent: str, scale: float) -> int:
    """The least that a guest can have holds the agent, and 50 MiB of data. No browser is in it."""
    return 256 + 2 * round(max(TRACES[agent].get("data_mib", 0) * scale - 50, 0) / 2)


def template_of(agent: str, scale: float) -> str:
    return f"{TRACES[agent]['module']}-{guest_mib(agent, scale)}"


def answer_of(agent: str) -> str:
    return str(TRACES[agent]["steps"][-1]["say"])
