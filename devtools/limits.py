"""Gives a daemon little memory, or a small file system."""

from collections.abc import Iterator
from contextlib import contextmanager

from .daemon import Daemon
from .host import wait_for


@contextmanager
def memory_limit(daemon: Daemon, mib: int) -> Iterator[str]:
    """The daemon's next starts are in a new cgroup with that limit. Yields the cgroup's folder."""
    host, name = daemon.host, f"limit-{daemon.cgroup}"
    if host.attempt("test -d /sys/fs/cgroup/memory").returncode == 0:
        folder, limit = f"/sys/fs/cgroup/memory/{name}", "memory.limit_in_bytes"
    else:
        folder, limit = f"/sys/fs/cgroup/{name}", "memory.max"
        host.run("echo +memory > /sys/fs/cgroup/cgroup.subtree_control")
    host.run(f"mkdir {folder} && echo {mib}M > {folder}/{limit}")
    daemon.wrapper = f"""sh -c 'echo 0 > {folder}/cgroup.procs && exec "$@"' sh {daemon.wrapper}"""
    try:
        yield folder
    finally:
        if daemon.is_running():
            daemon.kill_all()
            daemon.stop()
        wait_for("its cgroup to go", lambda: host.attempt(f"rmdir {folder}").returncode == 0)


def use_small_disk(daemon: Daemon, mib: int, in_memory: bool = False) -> None:
    """Moves a stopped daemon's data to a new file system, which is ext4, or else a tmpfs that a
    remount can resize. Its templates lie apart."""
    data, outside = daemon.data_dir, daemon.host.new_path("outside")
    ext4 = f"mke2fs -q -t ext4 -m 0 disk {mib}M; mount -o X-mount.mkdir,loop disk {data}; rm disk"
    tmpfs = f"mount -o X-mount.mkdir -t tmpfs -o size={mib}m small {data}"
    daemon.host.run(
        f"set -e; modprobe loop 2>/dev/null || true; mv {data} {outside}; cd {outside}; "
        f"{tmpfs if in_memory else ext4}; "
        f"mv sandboxd.db* *-key {data}; ln -s $PWD/templates {data}"
    )
