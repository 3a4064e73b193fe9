"""Builds templates as users do."""

import base64
import shlex

from e2b import Template

from devtools.host import wait_for
from support.images import entry, tar

SMALL = {"cpu_count": 1, "memory_mb": 512}


def build(template, name, **options):
    """Returns the log."""
    lines = []
    Template.build(
        template, name, on_build_logs=lambda it: lines.append(it.message), **SMALL | options
    )
    return "\n".join(lines)


def status(daemon, started):
    return daemon.api.get(
        f"/templates/{started.template_id}/builds/{started.build_id}/status"
    ).json()


def wait_for_line(daemon, started, line):
    wait_for(f"'{line}' in the log", lambda: line in status(daemon, started)["logs"], seconds=900)


def cli(daemon, arguments):
    return daemon.host.attempt(daemon.command(f"template {arguments}"))


def context(daemon, files):
    """A folder on the daemon's host. Each file is given as text, as bytes or as a tar's entry."""
    path = daemon.host.new_path("context")
    contents = ((name, it.encode() if isinstance(it, str) else it) for name, it in files.items())
    packed = tar(*(entry(name, it) if isinstance(it, bytes) else it for name, it in contents))
    quoted = shlex.quote(str(path))
    daemon.host.run(
        f"mkdir {quoted} && base64 -d | tar -xC {quoted}", base64.b64encode(packed).decode()
    )
    return path


def layer_inodes(daemon, height):
    """Of all but the interpreter, which the daemon has only if another test has used it."""
    other = daemon.api.get("/v2/templates/code-interpreter-v1").json()["buildID"]
    files = f"-name layer{height}.erofs ! -path '*/{other}/*'"
    return daemon.host.attempt(
        f"find {daemon.data_dir}/templates {files} -printf '%i '"
    ).stdout.split()


def wait_for_layers(daemon, height, count):
    """The folders that a build has no more use for go in the background."""
    wait_for(f"{count} copies of the layer", lambda: len(layer_inodes(daemon, height)) == count)
