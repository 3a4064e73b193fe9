"""The agents' templates, in which their process is already running."""

import hashlib
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import sandboxd
from devtools.daemon import Daemon
from devtools.host import IMAGE_CACHE, images

from ..web import SITE
from .guest.serve import PORT
from .traces import TRACES, guest_mib

HERE = Path(__file__).parent
REQUIREMENTS = HERE / "requirements.txt"
#: For `base`'s Python.
WHEELS = "--python-version=3.13 --only-binary=:all: --no-compile --no-warn-conflicts --quiet"
FOLDER = "/opt/agents"


def packages() -> Path:
    """Installed on this machine, since the agents' has no way out. They are cached."""
    key = hashlib.sha256(REQUIREMENTS.read_bytes()).hexdigest()[:16]
    folder = IMAGE_CACHE / f"bench-agents-{key}"
    if folder.exists():
        return folder
    (base,) = (image for entry in images().entries for image in entry.glob("root.erofs"))
    with TemporaryDirectory(dir=IMAGE_CACHE) as scratch:
        tree = Path(scratch, "packages")
        pip = [sys.executable, "-m", "pip", "install", *WHEELS.split()]
        subprocess.run([*pip, f"--target={tree}", f"--requirement={REQUIREMENTS}"], check=True)
        script = (
            f"mount --mkdir -o loop,ro {shlex.quote(str(base))} root; "
            "mount --bind packages root/mnt; chroot root python3 -m compileall -q "
            f"--invalidation-mode unchecked-hash -d {FOLDER} /mnt"
        )
        subprocess.run(["unshare", "--mount", "sh", "-ec", script], cwd=scratch, check=True)
        tree.rename(folder)
    return folder


def most_mib(agent: str, scale: float) -> float:
    """What the baseline may take for one: its guest, its VMM and its browser."""
    browser = 200 + TRACES[agent]["paper"][1] * scale
    return float(guest_mib(agent, scale) + 100 + browser * (TRACES[agent]["module"] == "browsers"))


def build(daemon: Daemon, template: str) -> None:
    module, size = template.split("-")
    files = sandboxd.Recipe().copy(packages(), FOLDER).copy(HERE / "guest", f"{FOLDER}/guest")
    recipe = files.workdir(FOLDER).start(
        f"python -m guest.serve {module} {SITE}", ready=f"ss -Hlnt | grep -q :{PORT}"
    )
    sandboxd.Template.build(template, recipe, cpus=1, memory_mib=int(size), daemon=daemon.for_sdk)
