"""What programs expect of a Linux machine: modules, devices, cgroups, swap, names and sizes."""

import pytest
from e2b import Template
from support.builds import build, cli, context
from support.guest import out, run, succeeds
from support.images import Image, busybox, entry, tar
from support.promises import assert_no_build_left

import sandboxd
from sandboxd import Recipe, Sandbox

KERNEL = "a container has the host's kernel"


@pytest.fixture
def daemon(daemon):
    yield daemon
    daemon.kill_all()
    assert_no_build_left(daemon)


@pytest.mark.vm_only(KERNEL)
def test_modules_load_on_demand_also_in_a_fork(sandbox):
    assert not succeeds(sandbox, "grep -E '^(bridge|tun|loop|wireguard) ' /proc/modules")
    (child,) = sandbox.fork()
    run(child, "exec 3<>/dev/fuse 4<>/dev/net/tun")
    script = """set -e
        ip link add br0 type bridge; ip link add wg0 type wireguard
        truncate -s 1M /tmp/disk; losetup --find --show /tmp/disk
        modprobe nf_tables; lsmod | grep -cE '^(bridge|tun|loop|wireguard|nf_tables) '"""
    assert run(child, script, user="root") == "/dev/loop0\n5"


@pytest.mark.vm_only(KERNEL)
def test_a_cgroup_of_the_guests_own_is_within_the_commands_limits(sandbox):
    script = """set -e; cd /sys/fs/cgroup
        mkdir own; echo $$ > own/cgroup.procs; cat /proc/self/cgroup /proc/1/cgroup
        python3 -c 'x = b"x" * (420 << 20)' || grep 'oom_kill ' memory.events"""
    assert run(sandbox, script, user="root").split("\n") == [
        "0::/own",
        "0::/../agent",
        "oom_kill 1",
    ]


@pytest.mark.vm_only(KERNEL)
def test_swap_files_and_overlays_work_in_the_folders_for_them(sandbox):
    script = """set -e; cd /var/lib/swap
        fallocate -l 32M file; chmod 600 file; mkswap -q file; swapon file; wc -l < /proc/swaps
        cd /var/lib/docker; mkdir up work root
        mount -t overlay -o lowerdir=/etc,upperdir=up,workdir=work none root
        echo kept > root/new"""
    assert run(sandbox, script, user="root") == "2"
    sandbox.pause(keep_memory=False)
    assert run(sandbox.connect(), "cat /var/lib/docker/up/new") == "kept"


@pytest.mark.slow_on_qemu
def test_an_image_with_no_tools_has_its_name_its_files_and_modules(daemon):
    own = tar(entry("etc/hosts", b"10.0.0.1 db"), entry("var/lib/docker/mine", b"mine"))
    files = {
        "Dockerfile": "FROM oci-archive:image\nRUN mkdir -p /var/lib/containers/built\n",
        "image": Image([busybox(), own]).oci_archive(),
    }
    done = cli(daemon, f"build tiny {context(daemon, files)} --memory 256")
    assert done.returncode == 0, done.stderr
    box = Sandbox.create("tiny", timeout=1800)
    for each in (box, box.fork()[0]):
        assert out(each, "cat /etc/hosts") == f"10.0.0.1 db\n169.254.0.21\t{each.id} # this sandbox"
        assert out(each, "hostname -i") == "169.254.0.21"
    assert out(box, "cat /var/lib/docker/mine; ls /var/lib/containers") == "minebuilt"
    if daemon.has_vms:
        assert "br0" in out(box, "brctl addbr br0 && ls /sys/class/net", user="root")


@pytest.mark.slow_on_qemu
def test_a_create_can_ask_for_a_larger_disk(new_daemon):
    new_daemon()
    box = Sandbox.create(disk_mib=30_000, timeout=1800)
    box.pause()
    box.resume()
    assert out(box, "df --output=size -BG / | tail -1") == "30G"
    with pytest.raises(sandboxd.SandboxdError, match=r"builds\.max_disk_mib"):
        Sandbox.create(disk_mib=200_000)


@pytest.mark.slow_on_qemu
def test_a_snapshot_comes_back_larger_as_a_templates_parent(daemon):
    box = Sandbox.create(env={"KEY": "välue"}, timeout=1800)
    out(box, "echo kept > note; sudo rm /usr/bin/wget; sleep 999 >/dev/null 2>&1 &")
    recipe, log = Recipe.from_template(box.snapshot("small")).run("cp note copy"), []
    for name in ("large", "again"):
        sandboxd.Template.build(name, recipe, memory_mib=768, disk_mib=20_000, on_log=log.append)
    assert sum("Packing the snapshot's files" in line for line in log) == 1
    sandboxd.Template.remove("small")

    large = Sandbox.create("large", timeout=1800)
    assert out(large, "cat copy; echo $KEY; which wget; pgrep sleep; true") == "kept\nvälue"
    assert large.info().memory_mib == 768
    assert out(large, "df --output=size -BG / | tail -1") == "20G"


@pytest.mark.any_runtime
def test_a_team_keeps_the_name_docker_for_its_own(daemon):
    box = Sandbox.create(timeout=1800)
    out(box, "echo snapshot > whose")
    box.snapshot("docker")
    assert out(Sandbox.create("docker"), "cat whose") == "snapshot"
    sandboxd.Template.remove("docker")
    assert daemon.api.get("/templates/aliases/docker").json()["public"]
    build(Template().from_base_image().run_cmd("echo template > whose"), "docker:v1")
    assert out(Sandbox.create("docker:v1"), "cat whose") == "template"
    with pytest.raises(sandboxd.NotFoundError):
        Sandbox.create("docker")
    assert not daemon.api.get("/templates/aliases/docker").json()["public"]


@pytest.mark.container_only("a VM has all of these")
def test_containers_refuse_docker_and_systemd_by_name(daemon):
    with pytest.raises(sandboxd.SandboxdError, match="the template 'docker' needs a VM"):
        Sandbox.create("docker")
    with pytest.raises(sandboxd.SandboxdError, match="systemd needs a VM"):
        sandboxd.Template.build("services", Recipe().systemd())
