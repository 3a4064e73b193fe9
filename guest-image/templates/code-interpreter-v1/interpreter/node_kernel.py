"""A Jupyter kernel for JavaScript and TypeScript, which has `evaluate.js` run the cells."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from .relay import RelayKernel


class JavaScript(RelayKernel):
    implementation = "javascript"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        replies, theirs = os.pipe()
        self._node = subprocess.Popen(
            ["node", Path(__file__).with_name("evaluate.js"), str(theirs), self.implementation],
            stdin=subprocess.PIPE,
            stdout=self.stdout,
            stderr=self.stderr,
            pass_fds=[theirs],
        )
        os.close(theirs)
        self._replies = os.fdopen(replies, "rb")
        self._await_reply()

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        assert self._node.stdin
        self._node.stdin.write(json.dumps(code).encode() + b"\n")
        self._node.stdin.flush()
        reply = self._await_reply()
        if "data" in reply and not silent:
            count = {"execution_count": self.execution_count}
            self.publish("execute_result", {"data": reply["data"], "metadata": {}, **count})
        return self.conclude(reply.get("error"))

    def _await_reply(self) -> dict[str, Any]:
        """Node writes to pipes at once, so all of a cell's output is there before its reply."""
        self.relay_until(self._replies.fileno())
        if not (line := self._replies.readline()):
            os._exit(self._node.wait() & 0xFF)
        return dict(json.loads(line))


class TypeScript(JavaScript):
    implementation = "typescript"
