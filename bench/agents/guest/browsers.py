"""The three agents that browse. After each step, the model gets the page's text and its picture.

They speak CDP themselves: under emulation, a library such as Playwright would take more CPU than
the browser does.
"""

import json
import os
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from websockets.sync.client import ClientConnection, connect

from .serve import Run

GAME = Path.home() / "game.html"
LOADED = "document.readyState == 'complete' || new Promise(go => addEventListener('load', go))"


class Browser:
    """Each page opens in a new tab, and the earlier ones stay."""

    def __init__(self, socket: ClientConnection, site: str) -> None:
        self.socket, self.site, self.ids = socket, site, count(1)
        self.tab: str | None = None

    def call(self, method: str, **params: object) -> Any:
        command = {"id": (number := next(self.ids)), "method": method, "params": params}
        on_tab = {} if method.startswith("Target.") else {"sessionId": self.tab}
        self.socket.send(json.dumps(command | on_tab))
        answer = next(it for it in map(json.loads, self.socket) if it.get("id") == number)
        if "error" in answer:
            raise RuntimeError(f"{method}: {answer['error']}")
        return answer["result"]

    def evaluate(self, expression: str) -> Any:
        answer = self.call("Runtime.evaluate", expression=expression, awaitPromise=True)
        return answer["result"].get("value")

    def go(self, url: str) -> None:
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.tab = self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        self.call("Page.navigate", url=url)
        self.evaluate(LOADED)

    def open(self, path: str) -> None:
        self.go(f"{self.site}/{path}")

    def try_page(self, html: str) -> None:
        GAME.write_text(html.replace("$SITE", self.site))
        self.go(GAME.as_uri())

    def click(self, selector: str) -> None:
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    def press(self, keys: list[str]) -> None:
        for key in keys:
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key)

    def look(self) -> list[dict[str, object]]:
        text = self.evaluate("document.body.innerText.slice(0, 4000)")
        picture = self.call("Page.captureScreenshot", format="jpeg", quality=50)["data"]
        image = {"url": f"data:image/jpeg;base64,{picture}"}
        return [{"type": "text", "text": text}, {"type": "image_url", "image_url": image}]


def ask(run: Run, messages: list[dict[str, Any]]) -> dict[str, Any]:
    body = json.dumps({"model": run.agent, "messages": messages}).encode()
    with urlopen(Request(f"{run.url}/v1/chat/completions", body, {"X-Run": run.id})) as reply:
        return dict(json.load(reply)["choices"][0]["message"])


def browse(task: str, run: Run) -> str:
    messages: list[dict[str, Any]] = [{"role": "user", "content": task}]
    address = os.environ["BROWSER_CDP_URL"].replace("http", "ws", 1)
    with connect(address, compression=None, open_timeout=None, ping_interval=None) as socket:
        browser = Browser(socket, run.url)
        while (reply := ask(run, messages)).get("tool_calls"):
            (call,) = reply["tool_calls"]
            getattr(browser, call["function"]["name"])(**json.loads(call["function"]["arguments"]))
            # Only the latest picture is kept.
            if messages[-1]["role"] == "tool":
                del messages[-1]["content"][1:]
            seen = {"role": "tool", "tool_call_id": call["id"], "content": browser.look()}
            messages += [reply, seen]
    return str(reply["content"])


AGENTS: dict[str, Callable[[Run], str]] = {
    "shop-assistant": partial(browse, "Buy the brightest lamp that costs under $20."),
    "blog-summary": partial(browse, "Sum up the blog."),
    "game-design": partial(browse, "Make a game of collecting coins, and play it."),
}
#: A template has no browser while it is built.
WARM_UP_AGENTS: list[str] = []
