"""The lab host: an emulated machine whose CPU has AMD-V, so that real KVM runs inside it.

It lets Cloud Hypervisor be tested where there is no KVM, and it has cgroup v2 alone. Its times are
good only as ratios. It has no route out; ports on our loopback are forwarded into it.
"""

import ctypes
import hashlib
import os
import shlex
import shutil
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from . import lab_qemu
from .host import (
    BINARY,
    IMAGE_CACHE,
    Host,
    bootstrap,
    free_ports,
    has_kvm,
    images,
    local_host,
    wait_for,
)

RECIPE = Path(__file__).with_name("lab_image")
#: Of node 0. Its top 2 GiB are persistent memory, and node 1 has no CPU, like CXL memory.
MEMORY_GIB, FAR_GIB = 12, 2
FORWARDED_PORTS = 8
BOOT_SECONDS = 300
PIDFD_GETFD = 438


class Lab(Host):
    is_lab = True
    listen_ip = "0.0.0.0"
    #: Has copies of the files that it was made with.
    files = Path("/lab/files")

    def __init__(
        self, folder: Path, system: Path, with_systemd: bool, devices: Sequence[str]
    ) -> None:
        super().__init__(Path("/lab/scratch"))
        self.devices = devices
        self.folder, self.system, self.with_systemd = folder, system, with_systemd
        self.machine: subprocess.Popen[bytes] | None = None
        ssh_port, *ports = free_ports(1 + FORWARDED_PORTS)
        self._forwards = [(ssh_port, 22), *((port, port) for port in ports)]
        self.binary = Path("/lab/bin/sandboxd")
        self.image_cache = Path("/lab/cache")
        self._ports = ports
        options = {
            "IdentityFile": folder / "disk/key",
            "IdentitiesOnly": "yes",
            "BatchMode": "yes",
            "ConnectTimeout": 20,
            # Each lab is new, and listens on loopback alone.
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
            "LogLevel": "ERROR",
            "ControlMaster": "auto",
            "ControlPath": folder / "ssh",
            "ControlPersist": "yes",
        }
        flags = [f"-o{name}={value}" for name, value in options.items()]
        self.ssh = ["ssh", "-F/dev/null", *flags, f"-p{ssh_port}", "root@127.0.0.1"]

    def boot(self) -> None:
        """Its disks are as the last boot left them. A reboot ends its QEMU, as a power-off does."""
        print("lab: booting", file=sys.stderr)
        self.machine = machine = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *lab_qemu.command(), *self._options()],
            stdin=subprocess.DEVNULL,
            # Ctrl-C must leave it running until the daemons in it have stopped.
            start_new_session=True,
        )
        late = time.monotonic() + BOOT_SECONDS

        def is_up() -> bool:
            if machine.poll() is not None or time.monotonic() > late:
                raise self.failure("did not come up")
            quiet = subprocess.DEVNULL
            ask = subprocess.run(self.shell("true"), stdin=quiet, stdout=quiet, stderr=quiet)
            return ask.returncode == 0

        wait_for("the lab host", is_up, seconds=2 * BOOT_SECONDS)
        deepen_backlogs(machine.pid)

    def cut_power(self) -> None:
        """All that its kernel has not yet written to its disks is lost."""
        if self.machine:
            self.machine.kill()
            self.machine.wait()
            self.machine = None

    def reboot(self) -> None:
        assert self.machine
        self.attempt("systemctl reboot")
        self.machine.wait(timeout=3 * BOOT_SECONDS)
        self.boot()

    def failure(self, what: str) -> RuntimeError:
        console = (self.folder / "console").read_text(errors="replace")
        return RuntimeError(f"the lab host {what}; its console has:\n{console}")

    def _options(self) -> list[str]:
        folder, system = self.folder, self.system
        network = "".join(
            f",hostfwd=tcp:127.0.0.1:{ours}-:{theirs}" for ours, theirs in self._forwards
        )
        init = "/lab/init systemd" if self.with_systemd else "tini /lab/init"
        kernel_line = (
            "root=/dev/vda rw console=ttyS0 quiet panic=-1 net.ifnames=0 mitigations=off "
            f"no_timer_check tsc=reliable nowatchdog cryptomgr.notests memmap=2G!{MEMORY_GIB}G "
            "numa_balancing=disable init=/bin/sh -- "
            f'-c "mount --mkdir -o noatime /dev/vdb /lab && exec {init}"'
        )
        return [
            *shlex.split("-nodefaults -no-reboot -display none -machine q35 -accel tcg"),
            # With a second CPU, QEMU resets or hangs a busy guest of this machine now and then.
            *("-smp", "1"),
            # A fifth level of page tables would slow every nested walk.
            *("-cpu", "max,la57=off"),
            *("-m", f"{MEMORY_GIB + FAR_GIB}G,maxmem=32G,slots=1"),
            *("-serial", f"file:{folder / 'console'}"),
            *("-object", f"memory-backend-ram,id=near,size={MEMORY_GIB}G"),
            *("-object", f"memory-backend-ram,id=far,size={FAR_GIB}G"),
            *("-numa", "node,memdev=near,cpus=0", "-numa", "node,memdev=far"),
            *("-kernel", str(system / "vmlinuz"), "-initrd", str(system / "initrd.img")),
            *("-append", kernel_line),
            # An overlay's tables stay in QEMU's memory until a flush, so this one takes flushes.
            *("-drive", f"file={folder / 'root.qcow2'},format=qcow2,if=virtio"),
            *("-drive", f"file={folder / 'disk.raw'},format=raw,if=virtio,cache=unsafe"),
            *("-netdev", f"user,id=net,restrict=on{network}"),
            *("-device", "virtio-net-pci,netdev=net,romfile="),
            *self.devices,
        ]

    def take_program(self, path: Path) -> Path:
        copy = self.new_path("program") / path.name
        with path.open("rb") as source:
            subprocess.run(self.shell(f"install -D /dev/stdin {copy}"), stdin=source, check=True)
        return copy

    def shell(self, script: str) -> list[str]:
        return [*self.ssh, script]

    def share_port(self, port: int) -> None:
        self._tunnel(f"-R{port}:127.0.0.1:{port}")

    def forward(self, port: int, address: str) -> None:
        """Makes a port of our loopback lead to an address that the lab host reaches."""
        self._tunnel(f"-L127.0.0.1:{port}:{address}")

    def _tunnel(self, flag: str) -> None:
        command = [self.ssh[0], "-Oforward", flag, *self.ssh[1:]]
        subprocess.run(command, check=True, capture_output=True)

    def tier(self, kind: str) -> dict[str, object]:
        """The settings for a tier of the pool, of any kind."""
        if kind != "dax":
            return super().tier(kind) | ({"node": 1} if kind == "numa" else {})
        self.run(
            "mountpoint -q /mnt || { modprobe --all nd_e820 nd_pmem; "
            "until [ -b /dev/pmem0 ]; do sleep 0.1; done; "
            "mke2fs -qF -t ext4 -b 4096 -m 0 /dev/pmem0 && mount -o dax=always /dev/pmem0 /mnt; }"
        )
        return super().tier(kind) | {"path": "/mnt"}

    def take_port(self) -> int:
        return self._ports.pop(0)

    def give_back_port(self, port: int) -> None:
        self._ports.append(port)


def host_for(runtime: str, force_lab: bool = False) -> AbstractContextManager[Host]:
    """This machine, unless the runtime needs a KVM that it lacks."""
    needs_lab = force_lab or (runtime == "cloud-hypervisor" and not has_kvm())
    return lab_host() if needs_lab else local_host()


@contextmanager
def lab_host(
    with_systemd: bool = False, files: Sequence[Path] = (), devices: Sequence[str] = ()
) -> Iterator[Lab]:
    """With systemd it is a fresh server, which has neither sandboxd nor a hypervisor on PATH.
    `devices` are more options for its QEMU."""
    system = build_system()
    with TemporaryDirectory(prefix="lab-run-", dir=IMAGE_CACHE) as name:
        build_disks(Path(name), system, files)
        lab = Lab(Path(name), system, with_systemd, devices)
        try:
            lab.boot()
            yield lab
        finally:
            if lab.machine and (status := lab.machine.poll()) is not None:
                raise lab.failure(f"has stopped, and its QEMU's status is {status}")
            lab.cut_power()


def deepen_backlogs(pid: int) -> None:
    """QEMU listens on forwarded ports with a backlog of one, which resets a burst of clients."""
    with ExitStack() as stack:
        process = os.pidfd_open(pid)
        stack.callback(os.close, process)
        for number in os.listdir(f"/proc/{pid}/fd"):
            if (copy := ctypes.CDLL(None).syscall(PIDFD_GETFD, process, int(number), 0)) < 0:
                continue
            if not stat.S_ISSOCK(os.fstat(copy).st_mode):
                os.close(copy)
                continue
            found = stack.enter_context(socket.socket(fileno=copy))
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.listen(1024)


def build_system() -> Path:
    """Debian with its stock kernel, which has KVM's modules. It is built once, and cached."""
    packages = ",".join((RECIPE / "packages").read_text().split())
    system = IMAGE_CACHE / f"lab-{hashlib.sha256(packages.encode()).hexdigest()[:16]}"
    if system.exists():
        return system
    print("lab: building its system (once; it is cached)", file=sys.stderr)
    with TemporaryDirectory(prefix="lab-build-", dir=IMAGE_CACHE) as name:
        tree, built = Path(name, "tree"), Path(name, "built")
        bootstrap(tree, "--variant=minbase", f"--include={packages}")
        (tree / "etc/resolv.conf").write_text("")
        built.mkdir()
        for file in ("vmlinuz", "initrd.img"):
            shutil.copy(tree / file, built / file)
        make_ext4(tree, built / "root.raw", "3G")
        built.rename(system)
    return system


def build_disks(folder: Path, system: Path, files: Sequence[Path]) -> None:
    """An overlay on the system, and a disk with today's programs and the cached images."""
    overlay = ["-f", "qcow2", "-F", "raw", "-b", system / "root.raw", folder / "root.qcow2"]
    subprocess.run(["qemu-img", "create", "-q", *map(str, overlay)], check=True)
    disk = folder / "disk"
    for name in ("bin", "cache", "files", "scratch"):
        (disk / name).mkdir(parents=True)
    for file in files:
        shutil.copy(file, disk / "files")
    shutil.copy(RECIPE / "init", disk)
    for program in filter(None, [str(BINARY), shutil.which("cloud-hypervisor")]):
        shutil.copy(program, disk / "bin")
    # The lab has no route out, so it has these three only if they have been used here.
    wanted = images("--interpreter", "--docker", "--ssh", "--browser")
    cached = {*wanted.entries, *IMAGE_CACHE.glob("criu-*[0-9]")}
    cached |= {path.parent for path in IMAGE_CACHE.glob("buildah-*/root.erofs")}
    cached |= {path.parent for path in IMAGE_CACHE.glob("desktop-*/root.erofs")}
    # And the release has its own `base` and kernel there only if it has prepared those here.
    cached |= {path.parent for path in IMAGE_CACHE.glob("base-*/root.erofs")}
    cached |= {path.parent for path in IMAGE_CACHE.glob("kernel-*/vmlinux")}
    subprocess.run(["cp", "-al", *map(str, cached), str(disk / "cache")], check=True)
    subprocess.run(["ssh-keygen", "-q", "-ted25519", "-N", "", "-f", disk / "key"], check=True)
    make_ext4(disk, folder / "disk.raw", "60G")


def make_ext4(tree: Path, image: Path, size: str) -> None:
    command = ["/usr/sbin/mke2fs", "-q", "-t", "ext4", "-d", str(tree), str(image), size]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
