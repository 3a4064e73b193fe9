"""The same restore with no daemon and no jail: the floor under an on-demand start.

It repeats the command line of a VMM that the daemon has started. The namespace, the tap, the disk
and even the fork are all made before the clock starts.
"""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

from .client import call, run_command

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
TUNSETIFF, TAP_WITH_VNET_HEADER = 0x400454CA, 0x5002
GUEST, CONTROL_PORT, ENVD_PORT = "169.254.0.21", 49982, 49983
LINK = """
link set tap0 address 02:73:62:78:00:22 up
address add 169.254.0.22/30 dev tap0
neighbour add 169.254.0.21 lladdr 02:73:62:78:00:21 dev tap0
"""
libc = ctypes.CDLL(None)


class Model:
    """What a VMM of the daemon's was given. Its guest must not have written to its disk yet."""

    def __init__(self, pid: int, scratch: str) -> None:
        self.arguments = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
        self.disk = Path(f"/proc/{pid}/root/vm/disk.qcow2").read_bytes()
        self.scratch = scratch
        mounts = (line.split() for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines())
        inside = {mount[4]: mount[3] for mount in mounts}
        # Those paths start at their file system's root, and the scratch folder is on the same one.
        top = next(path for path in Path(scratch).parents if path.is_mount())
        self.root, self.template = (top / inside[name][1:] for name in ("/", "/template"))


class BareVm:
    def __init__(self, model: Model, commands: int = 1) -> None:
        self.folder = tempfile.TemporaryDirectory(dir=model.scratch)
        Path(self.folder.name, "disk.qcow2").write_bytes(model.disk)
        self.is_qemu = "qemu" in model.arguments[0]
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("")
        listener.listen()
        self.control_address = listener.getsockname()
        self.signal, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.become_vmm(model, listener, theirs)
            finally:
                os._exit(1)
        theirs.close()
        listener.close()
        if not self.signal.recv(1):
            raise RuntimeError("preparing the bare VM failed")
        with open(f"/proc/{self.pid}/ns/net") as there, open("/proc/self/ns/net") as here:
            libc.setns(there.fileno(), CLONE_NEWNET)
            self.sockets = [socket.socket() for _ in range(1 + commands)]
            libc.setns(here.fileno(), CLONE_NEWNET)

    def become_vmm(self, model: Model, listener: socket.socket, parent: socket.socket) -> None:
        if libc.unshare(CLONE_NEWNS | CLONE_NEWNET) != 0:
            raise OSError("unshare failed")
        tap = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", b"tap0", TAP_WITH_VNET_HEADER))
        subprocess.run(["ip", "-batch", "-"], input=LINK, text=True, check=True)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        for source, name in [
            (model.template, "template"),
            (Path(self.folder.name), "vm"),
            (Path("/dev"), "dev"),
        ]:
            subprocess.run(["mount", "--bind", source, model.root / name], check=True)
        os.chroot(model.root)
        os.chdir("/")
        quiet = os.open("/dev/null", os.O_RDWR)
        parent.send(b".")
        parent.recv(1)
        copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10) for fd in (quiet, tap, listener)]
        for fd, target in zip([copies[0], *copies], (0, 1, 3, 4), strict=True):
            os.dup2(fd, target)
        os.execve(model.arguments[0], model.arguments, {"LD_LIBRARY_PATH": "/lib"})

    def create(self) -> None:
        """To the guest's first reply, which is to the call that lets it run commands."""
        self.signal.send(b".")
        with self.control() as control:
            (resume_qemu if self.is_qemu else resume_cloud_hypervisor)(control)
        identity = {
            "unix_nanos": time.time_ns(),
            "entropy": list(os.urandom(32)),
            "hostname": "bare",
            "machine_id": os.urandom(16).hex(),
            "env": {"LANG": "C.UTF-8"},
            "user": "user",
        }
        call(self.connect(CONTROL_PORT), "POST", "/identity", json.dumps(identity).encode())

    def run(self, command: str, shell: bool = True) -> None:
        run_command(self.connect(ENVD_PORT), command, shell)

    def save_whole(self) -> None:
        """The hypervisor's own snapshot, synced to disk."""
        folder = Path(self.folder.name, "full")
        folder.mkdir()
        with self.control() as control:
            (save_qemu if self.is_qemu else save_cloud_hypervisor)(control, "/vm/full")
        for path in [*folder.iterdir(), folder]:
            os.fsync(descriptor := os.open(path, os.O_RDONLY))
            os.close(descriptor)

    def control(self) -> socket.socket:
        control = socket.socket(socket.AF_UNIX)
        control.connect(self.control_address)
        return control

    def connect(self, port: int) -> HTTPConnection:
        connection = HTTPConnection(GUEST, port)
        connection.sock = self.sockets.pop()
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sock.connect((GUEST, port))
        return connection

    def kill(self) -> None:
        os.kill(self.pid, 9)
        os.waitpid(self.pid, 0)
        self.folder.cleanup()


class Qmp:
    def __init__(self, control: socket.socket) -> None:
        self.control, self.lines = control, control.makefile("rb")
        self.execute("qmp_capabilities")

    def execute(self, name: str, until: bytes = b'"return"', **arguments: object) -> None:
        self.control.sendall(json.dumps({"execute": name, "arguments": arguments}).encode())
        next(line for line in self.lines if until in line)


def save_qemu(control: socket.socket, folder: str) -> None:
    execute = Qmp(control).execute
    execute("stop")
    execute("migrate-set-parameters", b'"return"', **{"max-bandwidth": 1 << 40})
    execute("migrate", until=b'"completed"', uri=f"file:{folder}/stream")


def save_cloud_hypervisor(control: socket.socket, folder: str) -> None:
    connection = HTTPConnection("vmm")
    connection.sock = control
    call(connection, "PUT", "/api/v1/vm.pause")
    destination = json.dumps({"destination_url": f"file://{folder}"})
    call(connection, "PUT", "/api/v1/vm.snapshot", destination.encode())


def resume_qemu(control: socket.socket) -> None:
    execute = Qmp(control).execute
    wanted = [{"capability": name, "state": True} for name in ("x-ignore-shared", "events")]
    execute("migrate-set-capabilities", capabilities=wanted)
    execute("migrate-incoming", until=b'"completed"', uri="file:/template/state/stream")
    execute("cont", until=b'"RESUME"')


def resume_cloud_hypervisor(control: socket.socket) -> None:
    connection = HTTPConnection("vmm")
    connection.sock = control
    # The first tries may come before the restore has begun.
    for _ in range(10_000):
        connection.request("PUT", "/api/v1/vm.resume")
        reply = connection.getresponse()
        reply.read()
        if reply.status < 300:
            return
        time.sleep(0.001)
    raise RuntimeError("Cloud Hypervisor did not resume")
