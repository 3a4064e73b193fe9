"""What the kernels share that have another program run their cells."""

import codecs
import json
import os
import select
import signal
import subprocess
from pathlib import Path
from typing import Any

from ipykernel.kernelbase import Kernel

#: The most that a pipe can hold.
PIPE_BYTES = 1 << 20


class RelayKernel(Kernel):
    """Publishes what is written to `stdout` and `stderr`, which are for the program to inherit."""

    implementation_version = banner = "1"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self.language_info = {"name": self.implementation}
        (out, self.stdout), (err, self.stderr) = os.pipe(), os.pipe()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {out: ("stdout", decoder("replace")), err: ("stderr", decoder("replace"))}

    def pre_handler_hook(self) -> None:
        """An interrupt goes to the whole process group, and is not for this process. A signal that
        is ignored would stay so in the program."""
        signal.signal(signal.SIGINT, lambda *_: None)

    def post_handler_hook(self) -> None:
        pass

    def relay_until(self, descriptor: int) -> None:
        """Returns once it can be read, and all that was written before that is published."""
        while descriptor not in (ready := select.select([*self._streams, descriptor], [], [])[0]):
            self._pass_on(ready)
        self._pass_on(select.select(list(self._streams), [], [], 0)[0])

    def _pass_on(self, pipes: list[int]) -> None:
        for pipe in pipes:
            name, decoder = self._streams[pipe]
            if text := decoder.decode(os.read(pipe, PIPE_BYTES)):
                self.publish("stream", {"name": name, "text": text})

    def publish(self, kind: str, content: dict[str, Any]) -> None:
        self.send_response(self.iopub_socket, kind, content)  # type: ignore[no-untyped-call]

    def conclude(self, error: dict[str, Any] | None) -> dict[str, Any]:
        """Returns the reply to a cell."""
        count = {"execution_count": self.execution_count}
        if error:
            self.publish("error", error)
            return {"status": "error", **count, **error}
        return {"status": "ok", "payload": [], "user_expressions": {}, **count}


class EvaluatorKernel(RelayKernel):
    """Keeps one program running, which reads each cell as a line, and replies with a line of JSON.
    A reply may have `data` and `error`. The first says only that the program is ready."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.pre_handler_hook()
        replies, theirs = os.pipe()
        self._program = subprocess.Popen(
            self.command(theirs),
            stdin=subprocess.PIPE,
            stdout=self.stdout,
            stderr=self.stderr,
            pass_fds=[theirs],
        )
        os.close(theirs)
        self._replies = os.fdopen(replies, "rb")
        self._await_reply()

    def command(self, replies: int) -> list[str | Path]:
        """`replies` is the descriptor that it must reply on."""
        raise NotImplementedError

    def encode(self, code: str) -> bytes:
        raise NotImplementedError

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        assert self._program.stdin
        self._program.stdin.write(self.encode(code) + b"\n")
        self._program.stdin.flush()
        reply = self._await_reply()
        if "data" in reply and not silent:
            count = {"execution_count": self.execution_count}
            self.publish("execute_result", {"data": reply["data"], "metadata": {}, **count})
        return self.conclude(reply.get("error"))

    def _await_reply(self) -> dict[str, Any]:
        """The program writes all of a cell's output before its reply."""
        self.relay_until(self._replies.fileno())
        if not (line := self._replies.readline()):
            os._exit(self._program.wait() & 0xFF)
        return dict(json.loads(line))
