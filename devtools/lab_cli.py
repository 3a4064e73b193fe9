"""`./dev lab`: the lab host from the command line."""

import argparse
import contextlib
import shlex
import signal
import subprocess
import sys

from .daemon import Daemon
from .host import RUNTIMES, why_not
from .lab import lab_host


def serve(runtime: str) -> int:
    with lab_host() as lab:
        daemon = Daemon(lab, runtime)
        daemon.log = None
        with daemon, contextlib.suppress(KeyboardInterrupt):
            for name, value in daemon.env.items():
                print(f"export {name}={shlex.quote(value)}")
            print(f"# A shell there: {shlex.join(lab.ssh)}\n# Ctrl-C stops the lab.", flush=True)
            signal.pause()
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./dev lab",
        description="test: run the end-to-end suite, passing the arguments to pytest. "
        "serve: run a daemon and print its settings. shell: open a shell, or run a command.",
    )
    parser.add_argument("--runtime", default="cloud-hypervisor", choices=RUNTIMES)
    parser.add_argument("verb", choices=["test", "serve", "shell"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.verb == "test":
        pytest = [sys.executable, "-m", "pytest", "--lab", f"--runtime={options.runtime}"]
        return subprocess.run([*pytest, *options.arguments]).returncode
    if options.verb == "shell":
        with lab_host() as lab:
            return subprocess.run([*lab.ssh, *options.arguments]).returncode
    if reason := why_not(options.runtime):
        parser.error(reason)
    return serve(options.runtime)


if __name__ == "__main__":
    sys.exit(main())
