"""A Jupyter kernel that has bash run each cell as a script, with no terminal in between.

`shell_state.sh` carries the folder, the variables and the functions from one cell to the next.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

from ipykernel.kernelapp import IPKernelApp

from .relay import RelayKernel

PRELUDE = Path(__file__).with_name("shell_state.sh")
RUN = '__state=$1; . "$2"; set --; . "$0"; { __save_state; } 2>/dev/null'


class Bash(RelayKernel):
    implementation = "bash"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._folder = Path(IPKernelApp.instance().connection_file).parent

    async def do_execute(self, code: str, *_: Any, **__: Any) -> dict[str, Any]:
        cell = self._folder / "cell.sh"
        cell.write_text(code)
        bash = subprocess.Popen(
            ["bash", "-c", RUN, cell, self._folder / "state.sh", PRELUDE],
            stdin=subprocess.DEVNULL,
            stdout=self.stdout,
            stderr=self.stderr,
        )
        exited = os.pidfd_open(bash.pid)
        self.relay_until(exited)
        os.close(exited)
        status = bash.wait()
        status = 128 - status if status < 0 else status
        error = {"ename": "ExitStatus", "evalue": str(status), "traceback": []}
        return self.conclude(error if status else None)
