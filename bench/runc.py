"""`runc run` of /bin/true, with a new network namespace and cgroup. Its root is mounted already."""

import json
import subprocess
import sys
import uuid
from pathlib import Path


def write_bundle(folder: Path) -> None:
    """runc's own defaults, with a sandbox's limits. `folder` has the root as `rootfs`."""
    subprocess.run(["runc", "spec"], cwd=folder, check=True)
    spec = json.loads((folder / "config.json").read_text())
    spec["process"] |= {"args": ["/bin/true"], "terminal": False}
    spec["linux"]["resources"] |= {
        "memory": {"limit": 512 << 20},
        "cpu": {"quota": 200_000, "period": 100_000},
        "pids": {"limit": 4096},
    }
    (folder / "config.json").write_text(json.dumps(spec))


class Runc:
    def __init__(self, bundle: str) -> None:
        self.bundle, self.name = bundle, f"bench-{uuid.uuid4().hex}"
        self.runc = ["runc", f"--root={bundle}/state"]

    def create(self) -> None:
        """With --keep, its removal is not timed, as a sandbox's is not."""
        command = [*self.runc, "run", "--keep", f"--bundle={self.bundle}", self.name]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)

    def run(self, command: str, shell: bool) -> None:
        """That was part of `create`."""

    def kill(self) -> None:
        subprocess.run([*self.runc, "delete", self.name], check=True)


if __name__ == "__main__":
    write_bundle(Path(sys.argv[1]))
