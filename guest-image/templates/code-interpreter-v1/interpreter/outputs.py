"""Turns a kernel's messages into the events that E2B's clients read."""

import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

Event = dict[str, Any]
Sink = Callable[[Event], Awaitable[None]]

DATA, CHART = "application/vnd.sandboxd.data+json", "application/vnd.sandboxd.chart+json"
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    DATA: "data",
    CHART: "chart",
}
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
QUOTED = re.compile(r"""(['"])(.*)\1""", re.DOTALL)


def event_of(message: dict[str, Any]) -> Event | None:
    content = message["content"]
    match message["msg_type"]:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "display_data" | "execute_result" as kind:
            is_main = kind == "execute_result"
            return {"type": "result", "is_main_result": is_main, **formats_of(content["data"])}
        case "error":
            return {
                "type": "error",
                "name": content["ename"],
                "value": content["evalue"],
                "traceback": COLOUR.sub("", "\n".join(content["traceback"])),
            }
    return None


def formats_of(data: dict[str, Any]) -> Event:
    formats = {FORMATS[kind]: value for kind, value in data.items() if kind in FORMATS}
    # E2B gives a string without the quotes that a kernel shows around it.
    if quoted := QUOTED.fullmatch(str(formats.get("text"))):
        formats["text"] = quoted[2]
    if extra := {kind: value for kind, value in data.items() if kind not in FORMATS}:
        formats["extra"] = extra
    return formats
