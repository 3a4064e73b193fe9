"""The start of a kernel's process."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import wait

from .packing import PACKERS


def launch(kernel: str | tuple[str, ...], connection_file: str, cwd: str) -> None:
    # The server imports this module too, and has no use for the kernel's libraries.
    from ipykernel.kernelapp import IPKernelApp
    from traitlets.config import Config

    os.setsid()
    os.chdir(cwd)
    threading.Thread(target=end_with_server, daemon=True).start()
    if not isinstance(kernel, str):
        # An interrupt goes to the whole process group, and is not for this process.
        signal.signal(signal.SIGINT, lambda *_: None)
        os._exit(subprocess.call([*kernel, connection_file]) & 0xFF)
    # Cells get Python's usual way to start processes, and not the one that started this.
    multiprocessing.set_start_method(None, force=True)
    config = Config()
    config.Session.update(PACKERS)
    config.HistoryManager.enabled = False
    config.IPKernelApp.kernel_class = kernel
    config.IPKernelApp.matplotlib = "inline"
    sys.argv = ["ipykernel_launcher", "-f", connection_file]
    IPKernelApp.launch_instance(config=config)


def end_with_server() -> None:
    server = multiprocessing.parent_process()
    assert server
    wait([server.sentinel])
    os.killpg(0, 9)
