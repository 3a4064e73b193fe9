"""What keeps a container in, seen from inside it and from the host."""

import errno
import re
import socket
import termios

import httpx
import pytest
from e2b import CommandExitException, Sandbox, SandboxException, Template
from support.builds import cli, context
from support.guest import background, python, run, succeeds, wait_until
from support.images import Image, busybox, symlink, tar
from support.promises import assert_slots_match

from devtools.host import wait_for

pytestmark = pytest.mark.container_only("it is about containers")

MIB = 1 << 20
NAMESPACES = ["user", "pid", "mnt", "ipc", "uts", "net", "time"]


@pytest.fixture(params=["started", "restored"])
def box(request, sandbox):
    """The supervisor builds the one and CRIU the other, so each promise is tried on both."""
    if request.param == "restored":
        sandbox.pause()
        sandbox.connect(timeout=1800)
    return sandbox


def agent_pid(daemon, sandbox):
    supervisor = daemon.vmm_pid(sandbox.sandbox_id)
    return int(daemon.host.run(f"pgrep -P {supervisor} -x agent"))


def test_every_sandbox_reports_its_isolation(daemon, sandbox):
    assert daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["isolation"] == "container"
    assert [it["isolation"] for it in daemon.api.get("/v2/sandboxes").json()] == ["container"]


def test_it_has_its_own_namespaces_and_ids(daemon, box):
    host, pids = daemon.host, [agent_pid(daemon, it) for it in (box, Sandbox.create())]
    links = [f"/proc/{pid}/ns/{name}" for pid in [*pids, daemon.process.pid] for name in NAMESPACES]
    assert len(set(host.run("readlink " + " ".join(links)).split())) == len(links)
    first, second = (int(host.run(f"stat -c %u /proc/{pid}")) for pid in pids)
    assert min(first, second) >= 1 << 30
    assert abs(first - second) >= 65536
    assert run(box, "sudo id -u; stat -c %U /etc/passwd ~") == "0\nroot\nuser"


def test_the_hosts_files_processes_and_devices_are_out_of_reach(daemon, box):
    neighbour = Sandbox.create()
    background(neighbour, "echo secret > /tmp/theirs; exec sleep 3000")
    wait_until(neighbour, "pgrep -x sleep")

    def as_root(command):
        return run(box, command, user="root")

    assert set(as_root("ps -eo comm=; true").split()) == {"agent", "bash", "ps"}
    devices = as_root("find / -path /proc -prune -o -type b,c -print").split()
    assert {name.removeprefix("/dev/") for name in devices} == {
        *("null", "zero", "full", "random", "urandom", "tty", "pts/ptmx")
    }
    assert (
        as_root("ls /sys/devices /sys/devices/system -I system")
        == "/sys/devices:\n\n/sys/devices/system:\ncpu"
    )
    assert as_root("cat /proc/{cmdline,diskstats,kallsyms,keys,partitions}; ls /proc/fs") == ""
    for command in (
        f"ls {daemon.data_dir}",
        "ls /tmp/theirs",
        "mknod /disk b 7 0",
        "mount -t tmpfs none /mnt",
        "umount /proc/cmdline",
        "unshare --user true",
        "unshare --net true",
        "ip link set eth0 down",
        "hostname other",
        "dmesg",
        "echo h > /proc/sysrq-trigger",
        "echo 60 > /proc/sys/net/ipv4/tcp_fin_timeout",
        "echo >> /dev/.sandboxd/agent",
        "touch /dev/.sandboxd/pages/new",
        "echo > /proc/sys/kernel/random/boot_id",
        "chmod 666 /dev/null",
        "echo max > /sys/fs/cgroup/cgroup.max.descendants",
        "head -c1 /proc/1/environ",
    ):
        assert not succeeds(box, command, user="root"), command
    assert not succeeds(box, "ls /dev/.sandboxd")

    # Leaving a chroot is the classic way up.
    escape = """
import os
os.makedirs("/tmp/cell"); os.chroot("/tmp/cell")
for _ in range(40): os.chdir("..")
os.chroot("."); print(open("/etc/hostname").read())
"""
    assert python(box, escape, user="root") == box.sandbox_id


def test_dangerous_system_calls_are_refused(box):
    calls = {
        "bpf": ([321], errno.EPERM),
        "perf_event_open": ([298], errno.EPERM),
        "userfaultfd": ([323], errno.EPERM),
        "open_by_handle_at": ([304], errno.EPERM),
        "a line discipline": ([16, 0, termios.TIOCSETD], errno.EPERM),
        "io_setup": ([206], errno.ENOSYS),
        "io_uring_setup": ([425], errno.ENOSYS),
        "keyctl": ([250], errno.ENOSYS),
        "x32": ([0x40000027], errno.ENOSYS),
        "packet sockets": ([41, 17, 3], errno.EAFNOSUPPORT),
        "crypto sockets": ([41, 38, 5], errno.EAFNOSUPPORT),
        "SCTP": ([41, 2, 1, 132], errno.EPROTONOSUPPORT),
        "SCTP by its type": ([41, 10, 5], errno.ESOCKTNOSUPPORT),
        "netfilter": ([41, 16, 3, 12], errno.EPROTONOSUPPORT),
        "TCP, with flags": ([41, 2, 1 | socket.SOCK_CLOEXEC | socket.SOCK_NONBLOCK, 6], 0),
        "routes": ([41, 16, 3], 0),
    }
    program = f"""
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
for call, _ in {list(calls.values())}:
    print(ctypes.get_errno() if libc.syscall(*call, 0, 0, 0) < 0 else 0)
"""
    found = dict(zip(calls, map(int, python(box, program, user="root").split()), strict=True))
    assert found == {name: answer for name, (_, answer) in calls.items()}


@pytest.mark.parametrize("name", ["dev", "proc", "sys"])
def test_an_image_cannot_steer_a_mount_with_a_link(daemon, name):
    archive = Image([busybox(), tar(symlink(name, "/tmp"))]).oci_archive()
    files = {"Dockerfile": "FROM oci-archive:image.tar", "image.tar": archive}
    done = cli(daemon, f"build linked {context(daemon, files)} --cpus 1 --memory 512")
    assert f"the image's /{name} must be a folder" in done.stderr


def test_files_in_memory_cannot_take_all_of_it(box):
    for fill in ("cat /dev/zero > /dev/shm/fill", "cd /dev/shm; seq 70000 | xargs touch"):
        with pytest.raises(CommandExitException, match="No space left"):
            run(box, fill)
    assert run(box, "stat -c %s /dev/shm/fill") == str(256 * MIB)


def test_its_boot_id_lasts_as_long_as_its_processes(daemon, sandbox):
    read = "cat /proc/sys/kernel/random/boot_id"
    first = run(sandbox, read)
    assert first != daemon.host.run(read).strip()
    for keep_memory in (True, False):
        sandbox.pause(keep_memory=keep_memory)
        assert (run(sandbox.connect(), read) == first) == keep_memory


def test_shared_memory_is_kept_whether_it_has_names_or_not(box):
    hold = "import multiprocessing as m; it = m.Value('i', 7); print(1); input(); print(it.value)"
    holder = background(box, f'python -uc "{hold}" > out', stdin=True)
    wait_until(box, "test -s out")
    for command in ("test -z $(ls /dev/shm)", "echo kept > /dev/shm/file"):
        run(box, command)
        box.pause()
        box.connect()
    box.commands.send_stdin(holder.pid, "\n")
    wait_until(box, "grep 7 out")
    assert run(box, "cat /dev/shm/file; stat -c %U:%a /dev/shm") == "kept\nroot:1777"


def test_a_fork_bomb_stays_inside(daemon, sandbox):
    neighbour = Sandbox.create()
    program = """
import os, time
while True:
    try: os.posix_spawn("/bin/sleep", ["sleep", "3000"], {})
    except OSError: open("/tmp/full", "w"); time.sleep(1)
"""
    sandbox.files.write("bomb.py", program)
    bomb = background(sandbox, "python bomb.py")
    wait_for("the limit", lambda: sandbox.files.exists("/tmp/full"))
    folders = daemon.cgroup_folders(daemon.slot_of(sandbox.sandbox_id))
    assert int(daemon.host.attempt(f"cat {folders}/pids.current").stdout) < 2100
    assert int(daemon.host.attempt(f"cat {folders}/pids.max").stdout) == 4352
    assert run(neighbour, "echo alive") == run(sandbox, "echo alive", user="root") == "alive"
    assert bomb.kill()
    wait_until(sandbox, "! pgrep -x sleep")


def test_a_full_disk_stays_inside(new_daemon):
    daemon = new_daemon({"base.disk_mib": 64})
    sandbox, neighbour = Sandbox.create(), Sandbox.create()
    with pytest.raises(CommandExitException, match="No space left"):
        run(sandbox, "cat /dev/urandom > /fill", user="root")
    slot = daemon.data_dir / "slots" / daemon.slot_of(sandbox.sandbox_id)
    assert int(daemon.host.run(f"du -sm {slot}").split()[0]) <= 65
    assert succeeds(neighbour, "head -c 30M /dev/zero > file")
    sandbox.pause()
    assert succeeds(sandbox.connect(), "rm /fill && echo > /file", user="root")


def limits(daemon, sandbox):
    folders = daemon.cgroup_folders(daemon.slot_of(sandbox.sandbox_id))
    settings = f"cat {folders}/memory.{{max,limit_in_bytes}} {folders}/cpu.{{max,cfs_quota_us}}"
    return list(map(int, daemon.host.attempt(settings).stdout.split()[:2]))


def test_its_cgroup_limits_cpu_and_memory(daemon, box):
    box.create_snapshot()
    assert limits(daemon, box) == [520 * MIB, box.get_info().cpu_count * 100_000]


def test_a_crash_during_a_checkpoint_does_not_leave_it_more_memory(new_daemon):
    daemon = new_daemon(start=False)
    daemon.wrapper = "prlimit --core=0 env SANDBOXD_CRASH_AT=devices"
    daemon.start().use()
    sandbox = Sandbox.create(timeout=1800)
    with pytest.raises(httpx.TransportError):
        daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={})
    daemon.stop("KILL")
    daemon.wrapper = ""
    daemon.start()
    assert succeeds(sandbox, "true")
    assert limits(daemon, sandbox)[0] == 520 * MIB


def test_one_whose_memory_is_nearly_full_resumes(sandbox):
    hold = "import os; it = [os.urandom(1 << 20) for _ in range(485)]; print(1); input(); print(2)"
    holder = background(sandbox, f'python -uc "{hold}" > out', stdin=True)
    wait_until(sandbox, "test -s out")
    sandbox.pause()
    sandbox.connect().commands.send_stdin(holder.pid, "\n")
    wait_until(sandbox, "grep 2 out")


def test_forked_memory_cannot_fill_the_hosts_disk_and_is_frozen_at_the_timeout(daemon):
    sandbox = Sandbox.create(timeout=1800, lifecycle={"on_timeout": "pause"})
    program = """
import os, time
held = os.urandom(100 << 20)
if all(os.fork() for _ in range(20)): open("forked", "w")
time.sleep(3000)
"""
    sandbox.files.write("hold.py", program)
    background(sandbox, "python hold.py")
    wait_until(sandbox, "test -e forked")
    with pytest.raises(SandboxException, match=r"hold 2\d{3} MiB.* at most 512 can be saved"):
        sandbox.pause()
    sandbox.set_timeout(0)
    wait_for("the pause", lambda: sandbox.get_info().state == "paused")
    assert succeeds(sandbox.connect(), "test $(pgrep -cx python) = 21")


def test_a_reused_slot_holds_nothing_of_its_last_tenant(new_daemon):
    daemon = new_daemon()
    built = wait_for("the spares", lambda: (m := daemon.settle())["ready_slots"] == 4 and m)
    last = Sandbox.create(envs={"SECRET": "s3cret"})
    leave = "echo $SECRET | tee /dev/shm/left > /left; ipcmk -M 4096; mkdir /sys/fs/cgroup/left"
    run(last, leave, user="root")
    background(last, "yes $SECRET")
    background(last, "python -m http.server 8000")
    wait_until(last, "curl localhost:8000")
    slot = daemon.slot_of(last.sandbox_id)
    network = daemon.host.run(f"readlink /proc/{daemon.vmm_pid(last.sandbox_id)}/ns/net")
    last.kill()
    assert_slots_match(daemon, sandboxes=0)

    following = Sandbox.create()
    assert daemon.slot_of(following.sandbox_id) == slot
    supervisor = daemon.vmm_pid(following.sandbox_id)
    assert daemon.host.run(f"readlink /proc/{supervisor}/ns/net") == network
    for command in (
        "ls /left || ls /dev/shm/left || ls /sys/fs/cgroup/left",
        "pgrep -x yes || printenv SECRET",
        "ipcs -m | grep 4096",
        "ss -Hant | grep :8000",
    ):
        assert not succeeds(following, command, user="root"), command
    disk = f"{daemon.data_dir}/slots/{slot}/vm/live.raw"
    assert daemon.host.attempt(f"tar -cS {disk} | grep -c s3cret").stdout == "0\n"
    assert daemon.metrics()["slots_built"] == built["slots_built"]


SERVER = """
import ctypes, hashlib, os, random, socketserver, threading
data = [random.Random(n).randbytes(1000) for n in range(40_000)]
big = bytearray(b"x" * (8 << 20))

def churn():
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    del data[10_000:]
    libc.malloc_trim(0)
    big.extend(b"y" * (64 << 20))
    assert (big.count(b"x"), big.count(b"y")) == (8 << 20, 64 << 20)
    for size in [1000] * 40_000 + [1 << 20] * 20:
        assert ctypes.string_at(libc.calloc(size, 1), size) == bytes(size)
    if not os.fork():
        data.clear()
        os._exit(0)
    os.wait()

class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        if self.rfile.readline() == b"churn\\n":
            churn()
        self.wfile.write(hashlib.sha256(b"".join(data[:10_000])).hexdigest().encode())

socketserver.ThreadingTCPServer(("", 9000), Handler).serve_forever()
"""


def ask(sandbox, word):
    return run(sandbox, f"exec 3<>/dev/tcp/127.0.0.1/9000; echo {word} >&3; cat <&3")


def build_server(name, preamble=""):
    template = (
        Template()
        .from_base_image()
        .run_cmd(f"cat > /home/user/server.py <<'END'\n{preamble}{SERVER}END")
        .set_start_cmd("python /home/user/server.py", "ss -Hlnt | grep :9000")
    )
    Template.build(template, name)


def test_python_maps_its_templates_pages_and_its_allocators_do_not_mind(daemon):
    build_server("mapped")
    first, second = Sandbox.create("mapped"), Sandbox.create("mapped")
    assert succeeds(first, "grep /dev/.sandboxd/pages /proc/$(pgrep -x python)/maps")
    assert daemon.memory(first.sandbox_id)["privateBytes"] < 10 * MIB
    digest = ask(first, "read")
    assert re.fullmatch("[0-9a-f]{64}", digest)
    assert ask(first, "churn") == ask(second, "read") == digest
    second.pause()
    assert ask(second.connect(), "churn") == digest


def test_a_process_with_unknown_code_gets_a_copy(daemon):
    build_server("copied", "import mmap")
    sandbox = Sandbox.create("copied")
    assert not succeeds(sandbox, "grep /dev/.sandboxd/pages /proc/$(pgrep -x python)/maps")
    assert daemon.memory(sandbox.sandbox_id)["privateBytes"] > 40 * MIB


def test_layers_are_read_from_a_tier(new_daemon, host):
    daemon = new_daemon({"pool.tiers": [host.tier("tmpfs")]})
    assert python(Sandbox.create(), "print(6 * 7)") == "42"
    (tier, _), files = daemon.pool()["tiers"], host.run("cat /sys/block/loop*/loop/backing_file")
    assert f"{tier['folder']}/{tier['files'][0]['name']}" in files.split()


def test_without_criu_only_disks_are_saved_and_doctor_says_why(new_daemon):
    daemon = new_daemon({"container.criu_source": ""})
    sandbox = Sandbox.create()
    run(sandbox, "echo kept > file")
    for route in ("pause", "fork", "snapshots"):
        reply = daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json={})
        assert (reply.status_code, "need CRIU" in reply.text) == (501, True), reply.text
    with pytest.raises(SandboxException, match="need CRIU"):
        Sandbox.create("code-interpreter-v1")
    sandbox.pause(keep_memory=False)
    assert run(sandbox.connect(), "cat file") == "kept"
    report = daemon.host.run(daemon.command(f"doctor {daemon.host_options()}"))
    assert re.search("^no +pause +containers need CRIU", report, re.M)
    assert re.search("^no +CRIU +container.criu_source is empty", report, re.M)


def hold_what_criu_cannot_save(sandbox):
    """CRIU refuses a netlink socket that has an answer waiting."""
    program = """
import socket, struct, time
link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
link.send(struct.pack("IHHII", 32, 18, 0x301, 1, 0) + bytes(16))
open("held", "w").write("yes")
time.sleep(3000)
"""
    sandbox.files.write("hold.py", program)
    holder = background(sandbox, "python hold.py")
    wait_until(sandbox, "test -s held")
    return holder


def test_what_criu_cannot_save_runs_on(sandbox):
    holder = hold_what_criu_cannot_save(sandbox)
    with pytest.raises(SandboxException, match="CRIU failed"):
        sandbox.pause()
    assert [it.pid for it in sandbox.commands.list()] == [holder.pid]
    assert holder.kill()
    assert sandbox.pause()


def test_what_criu_cannot_save_is_frozen_when_its_timeout_pauses_it(new_daemon):
    daemon = new_daemon()
    sandbox = Sandbox.create(timeout=600, lifecycle={"on_timeout": "pause"})
    holder = hold_what_criu_cannot_save(sandbox)
    holder.disconnect()

    def info():
        return daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()

    def time_out():
        sandbox.set_timeout(1)
        wait_for("the pause", lambda: info()["state"] == "paused")
        assert "frozen in memory" in str(info())

    def pids():
        return [it.pid for it in sandbox.connect(timeout=600).commands.list()]

    time_out()
    assert pids() == [holder.pid]

    time_out()
    daemon.stop("KILL")
    daemon.start()
    assert info()["state"] == "paused"
    assert pids() == [holder.pid]

    # A full stop leaves no process behind.
    time_out()
    daemon.stop()
    daemon.start()
    assert "frozen processes were lost" in str(info())
    assert (pids(), run(sandbox, "cat held")) == ([], "yes")
    assert_slots_match(daemon, 1)


@pytest.mark.slow
def test_nothing_moves_between_containers_and_vms(new_daemon):
    daemon = new_daemon(start=False)
    for saver, other in (("qemu", "container"), ("container", "qemu")):
        daemon.runtime = saver
        daemon.start().use()
        sandbox = Sandbox.create(timeout=3000)
        daemon.stop()
        daemon.runtime = other
        daemon.start()
        reply = daemon.api.post(f"/sandboxes/{sandbox.sandbox_id}/connect", json={"memory": False})
        assert (reply.status_code, f"on the runtime {saver}" in reply.text) == (409, True)
        daemon.stop()


@pytest.mark.slow
def test_steps_can_run_in_containers_for_a_template_of_vms(new_daemon):
    daemon = new_daemon({"builds.in_containers": True}, start=False)
    daemon.runtime = "qemu"
    daemon.start().use()
    steps = "uname -r > /kernel; rm /usr/bin/git; mv /usr/share/doc /usr/share/moved"
    Template.build(Template().from_base_image().run_cmd(steps, user="root"), "quick")
    sandbox = Sandbox.create("quick")
    assert run(sandbox, "cat /kernel") == daemon.host.run("uname -r").strip()
    assert daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["isolation"] == "vm"
    assert not succeeds(sandbox, "ls /usr/bin/git || ls /usr/share/doc")
    assert succeeds(sandbox, "ls /usr/share/moved/bash")


def test_the_memory_total_counts_what_no_process_maps(daemon, sandbox):
    run(sandbox, "head -c 64M /dev/urandom > /dev/shm/data")
    used = daemon.memory(sandbox.sandbox_id)
    assert used["proportionalBytes"] >= used["privateBytes"] >= 64 << 20
