"""What the kernels share that have another program run their cells."""

import codecs
import os
import select
import signal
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
