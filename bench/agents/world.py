"""All that the agents can reach: a model that replays its traces in OpenAI's protocol, and their
sites. It runs on the daemon's host, with the standard library alone."""

import json
import sys
import time

from ..web import Reply, Request, serve
from . import sites
from .traces import TRACES

#: The waits are this many times as long as the scale of the data would make them.
STRETCH = float(sys.argv[1])
#: When each run first called the model, by the host's monotonic clock.
first_calls: dict[str, float] = {}


def as_json(value: object, status: int = 200) -> Reply:
    return Reply("application/json", json.dumps(value), status)


def complete(request: Request, scale: float) -> Reply:
    first_calls.setdefault(request.headers["x-run"], time.monotonic())
    asked = json.loads(request.body)
    turn = sum(message["role"] == "assistant" for message in asked["messages"])
    last = asked["messages"][-1]["content"]
    text = last if isinstance(last, str) else last[0]["text"]
    steps = enumerate(TRACES[asked["model"]]["steps"])
    fitting = [it for place, it in steps if it.get("turn", place) == turn and it["expects"] in text]
    if not fitting:
        why = f"{asked['model']} has no reply number {turn} to {text[-500:]!r}"
        return as_json({"error": {"message": why}}, 400)
    step = fitting[0]
    time.sleep(step["seconds"] * scale * STRETCH)
    message = {"role": "assistant", "content": step.get("say")}
    if "call" in step:
        function = {"name": step["call"][0], "arguments": json.dumps(step["call"][1])}
        message["tool_calls"] = [{"id": f"call{turn}", "type": "function", "function": function}]
    reason = "tool_calls" if "call" in step else "stop"
    choices = [{"index": 0, "message": message, "finish_reason": reason}]
    return as_json({"id": "replayed", "model": asked["model"], "choices": choices})


def respond(request: Request) -> Reply:
    """Below `/<scale>/`, but for what the driver asks."""
    first, _, path = request.path[1:].partition("/")
    if first == "first-call":
        return as_json(first_calls.pop(path, None))
    if path == "v1/chat/completions":
        return complete(request, float(first))
    return sites.respond(path, float(first)) if path else Reply("text/plain", "", 404)


if __name__ == "__main__":
    serve(respond)
