"""A template's start command: `python -m guest.serve <module> <the world's URL>`.

It runs that module's agents as a warm-up, so that the snapshot has all their code loaded. Then
`GET /<agent>/<scale>/<run>` runs one, and is answered with its last words.
"""

import gc
import importlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT = 8000


@dataclass
class Run:
    agent: str
    #: Of the model and the sites, at this run's scale.
    url: str
    id: str


def main() -> None:
    module, world = importlib.import_module(f"guest.{sys.argv[1]}"), sys.argv[2]
    agents: dict[str, Callable[[Run], str]] = module.AGENTS
    for name in module.WARM_UP_AGENTS:
        agents[name](Run(name, f"{world}/0", "warm-up"))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            _, agent, scale, run = self.path.split("/")
            try:
                status, text = 200, agents[agent](Run(agent, f"{world}/{scale}", run))
            except Exception:
                status, text = 500, traceback.format_exc()
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(text.encode())

    gc.collect()
    gc.freeze()
    HTTPServer(("", PORT), Handler).serve_forever()


if __name__ == "__main__":
    main()
