"""The package on a fresh server: the lab host, under systemd, with no hypervisor on PATH."""

import hashlib
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException
from support.cluster import detail
from support.guest import TIMEOUT, run
from support.mirror import mirror
from support.witness import Witness

from devtools.daemon import Daemon, toml
from devtools.host import BINARY, CHECKOUT, wait_for, why_not
from devtools.lab import lab_host


class Service(Daemon):
    """The daemon that systemd runs."""

    def __init__(self, lab, deb):
        super().__init__(lab, "auto", {"start.standbys": 0}, data_dir=Path("/lab/data"))
        self.deb, lab.binary = lab.take_program(deb), Path("/usr/bin/sandboxd")

    def install(self):
        self.host.run(f"dpkg --force-confold -i {self.deb}")
        self.wait_until_ready()

    def is_running(self):
        return self.host.attempt("systemctl is-failed sandboxd").returncode != 0

    def logs(self):
        return self.host.attempt("journalctl -o cat -u sandboxd").stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    if reason := why_not("cloud-hypervisor"):
        pytest.skip(f"{reason}, for the stand-in to serve")
    pack = [CHECKOUT / "packaging/deb.sh", BINARY, tmp_path_factory.mktemp("deb")]
    deb = Path(subprocess.check_output(pack, text=True).strip())
    program = Path(shutil.which("cloud-hypervisor")).read_bytes()
    with lab_host(with_systemd=True) as lab:
        service = Service(lab, deb)
        assert lab.attempt("command -v sandboxd cloud-hypervisor qemu-system-x86_64").stdout == ""
        with mirror(program) as server:
            lab.share_port(server.server_port)
            config = service.config | {
                "listen": service.listen,
                "cloud_hypervisor.url": server.url,
                "cloud_hypervisor.sha256": hashlib.sha256(program).hexdigest(),
            }
            text = "".join(f"{key} = {toml(value)}\n" for key, value in config.items())
            lab.run("install -Dm644 /dev/stdin /etc/sandboxd/config.toml", text)
            service.install()
        yield service


@pytest.fixture
def service(installed):
    installed.use()
    yield installed
    print(installed.logs()[-6000:])
    installed.kill_all()


def test_the_stock_sdk_runs_pauses_and_forks_a_program_on_cloud_hypervisor(service):
    sandbox = Sandbox.create(timeout=3600)
    witness = Witness(service, sandbox)
    assert (
        service.host.read(f"/proc/{service.vmm_pid(sandbox.sandbox_id)}/comm")
        == "cloud-hyperviso\n"
    )
    sandbox.pause()
    sandbox.connect(timeout=3600)
    for child in sandbox.fork(count=2):
        witness.copy(child).check()
    witness.check()


def test_an_upgrade_keeps_processes(service):
    witness = Witness(service, Sandbox.create(timeout=3600))
    service.install()
    witness.check()


def test_the_kernel_kills_one_vmm_and_all_else_runs_on(service):
    victim, neighbour = Sandbox.create(timeout=3600), Sandbox.create(timeout=3600)
    main = service.host.run("systemctl show -P MainPID sandboxd")
    run(victim, "echo kept > file; sync")
    group = f"/sys/fs/cgroup/{service.cgroup}/{service.slot_of(victim.sandbox_id)}"
    service.host.run(f"echo 80M > {group}/memory.max")
    with pytest.raises(SandboxException, match="killed for want of memory"):
        run(victim, "head -c 200M /dev/urandom > /dev/shm/data")
    assert run(neighbour, "echo alive") == "alive"
    assert run(victim.connect(), "cat file") == "kept"

    # The egress process is in the service's own cgroup, where a kill would stop the service.
    hog = "echo $$ > $0/cgroup.procs; echo 1000 > /proc/self/oom_score_adj; tail /dev/zero"
    own = "/sys/fs/cgroup/system.slice/sandboxd.service"
    service.host.attempt(f"echo 400M > {own}/memory.max; sh -c {shlex.quote(hog)} {own}")
    assert "oom_kill 1" in service.host.run(f"echo max > {own}/memory.max; cat {own}/memory.events")
    wait_for("systemd to notice", lambda: "OOM killer" in service.logs())
    assert run(neighbour, "echo alive") == "alive"
    assert service.host.run("systemctl show -P MainPID -P SubState sandboxd") == f"{main}running\n"


def test_with_keep_sandboxes_a_restart_adopts_and_a_reboot_pauses(service):
    start = "/usr/bin/sandboxd serve --config /etc/sandboxd/config.toml --keep-sandboxes"
    override = "/etc/systemd/system/sandboxd.service.d/override.conf"
    service.host.run(
        f"install -Dm644 /dev/stdin {override}", f"[Service]\nExecStart=\nExecStart={start}\n"
    )
    service.install()
    sandbox = Sandbox.create(timeout=3600)
    witness, pid = Witness(service, sandbox), service.vmm_pid(sandbox.sandbox_id)
    service.install()
    assert service.vmm_pid(sandbox.sandbox_id) == pid
    service.host.reboot()
    service.wait_until_ready()
    assert (detail(service, sandbox)["state"], detail(service, sandbox)["pausedReason"]) == (
        "paused",
        None,
    )
    witness.check()


def test_a_power_cut_keeps_synced_files(service):
    service.host.run("sync")
    plain, resumed = Sandbox.create(timeout=3600), Sandbox.create(timeout=3600)
    resumed.pause()
    for sandbox in (resumed.connect(timeout=3600), plain):
        run(sandbox, "echo $HOSTNAME > file; sync")
    service.host.cut_power()
    service.host.boot()
    service.wait_until_ready()
    for sandbox in (plain, resumed):
        assert "power cut" in detail(service, sandbox)["pausedReason"]
        assert run(sandbox.connect(request_timeout=TIMEOUT), "cat file") == sandbox.sandbox_id
