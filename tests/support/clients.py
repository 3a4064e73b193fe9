"""Clients whose own dependencies clash with ours, or are not Python's. Each is installed once."""

import os
import subprocess
import sys

from devtools.host import DEV_CACHE


def _install(name, command):
    folder = DEV_CACHE / name
    if not folder.exists():
        subprocess.run(command(f"{folder}.partial"), check=True)
        os.rename(f"{folder}.partial", folder)
    return folder


def from_pypi(*pins):
    """A folder for PYTHONPATH, with packages such as `e2b==2.31.0`."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", *pins]
    key = f"{'-'.join(pins).replace('==', '-')}-python-{sys.version_info.minor}"
    return _install(key, lambda folder: [*pip, "--target", folder])


def from_npm(name, version):
    """A folder for NODE_PATH."""
    npm = ["npm", "install", "--silent", "--ignore-scripts", "--no-audit", f"{name}@{version}"]
    return _install(f"{name}-{version}", lambda folder: [*npm, "--prefix", folder]) / "node_modules"
