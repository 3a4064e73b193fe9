"""Turns a name from E2B's catalog, and its settings, into those of an image."""

import json
import tomllib
from pathlib import Path
from string import Template
from typing import Any

from . import GatewayError

CATALOG = tomllib.loads(Path(__file__).with_name("catalog.toml").read_text())


def expand(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    if name not in CATALOG:
        raise GatewayError(
            'say where this server comes from, as in {"npm": "<package>"}, {"pypi": "<package>"}, '
            '{"image": "<image>"} or {"git": "<url>", "run_cmd": "<command>"}, and give its '
            "variables as `envs`. https://hub.docker.com/mcp has the image and the variables of "
            f"each server in E2B's catalog. Only these work by name: {', '.join(CATALOG)}"
        )
    entry = Template(json.dumps(CATALOG[name]))
    needed = entry.get_identifiers()
    if set(settings) != set(needed) or not all(isinstance(it, str) for it in settings.values()):
        raise GatewayError(
            f"its settings must be {json.dumps(dict.fromkeys(needed, '<string>'))}. For others, "
            f'write {{"image": "{CATALOG[name]["image"]}"}} with `envs`, `args` or `volumes`'
        )
    escaped = {key: json.dumps(value)[1:-1] for key, value in settings.items()}
    return dict(json.loads(entry.substitute(escaped)))
