"""A Jupyter kernel for JavaScript and TypeScript, which has `evaluate.js` run the cells."""

import codecs
import json
import os
import select
import signal
import subprocess
from pathlib import Path
from typing import Any

from ipykernel.kernelbase import Kernel


class JavaScript(Kernel):
    implementation = language = "javascript"
    implementation_version = banner = "1"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self.language_info = {"name": self.language}
        replies, theirs = os.pipe()
        self._node = subprocess.Popen(
            ["node", Path(__file__).with_name("evaluate.js"), str(theirs), self.language],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[theirs],
        )
        os.close(theirs)
        self._replies = os.fdopen(replies, "rb")
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {
            pipe.fileno(): (name, decoder("replace"))
            for name, pipe in [("stdout", self._node.stdout), ("stderr", self._node.stderr)]
            if pipe
        }
        self._await_reply()

    def pre_handler_hook(self) -> None:
        """An interrupt goes to the whole process group, and is for Node alone."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def post_handler_hook(self) -> None:
        pass

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        assert self._node.stdin
        self._node.stdin.write(json.dumps(code).encode() + b"\n")
        self._node.stdin.flush()
        reply, count = self._await_reply(), {"execution_count": self.execution_count}
        if "error" in reply:
            self._publish("error", reply["error"])
            return {"status": "error", **count, **reply["error"]}
        if "data" in reply and not silent:
            self._publish("execute_result", {"data": reply["data"], "metadata": {}, **count})
        return {"status": "ok", "payload": [], "user_expressions": {}, **count}

    def _await_reply(self) -> dict[str, Any]:
        """Node writes to pipes at once, so all of a cell's output is there before its reply."""
        while True:
            ready, _, _ = select.select([*self._streams, self._replies.fileno()], [], [])
            for pipe in ready:
                if pipe in self._streams:
                    self._pass_on(pipe)
            if self._replies.fileno() in ready:
                break
        if not (line := self._replies.readline()):
            os._exit(self._node.wait() & 0xFF)
        for pipe in select.select(list(self._streams), [], [], 0)[0]:
            self._pass_on(pipe)
        return dict(json.loads(line))

    def _pass_on(self, pipe: int) -> None:
        name, decoder = self._streams[pipe]
        if chunk := os.read(pipe, 1 << 20):
            self._publish("stream", {"name": name, "text": decoder.decode(chunk)})
        else:
            del self._streams[pipe]

    def _publish(self, kind: str, content: dict[str, Any]) -> None:
        self.send_response(self.iopub_socket, kind, content)  # type: ignore[no-untyped-call]


class TypeScript(JavaScript):
    implementation = language = "typescript"
