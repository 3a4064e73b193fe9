"""`sandboxd doctor`."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from support.guest import run

STEPS = ["boot", "start", "command", "pause", "resume", "fork"]


def doctor(daemon, flags="", before=""):
    """Returns its exit status, and each check's verdict and text."""
    done = daemon.host.attempt(
        f"{before} {daemon.command(f'doctor {daemon.host_options()} {flags}')}"
    )
    lines = re.findall(r"^(ok|no|FAIL) +(.{17}) (.*)", done.stdout, re.M)
    print(done.stdout, done.stderr)
    return done.returncode, {name.strip(): (verdict, text) for verdict, name, text in lines}


@pytest.mark.slow_on_qemu
def test_it_tries_a_sandbox_beside_a_daemon_and_writes_a_report(daemon, sandbox, runtime):
    path = daemon.host.new_path("report")
    status, found = doctor(daemon, f"--report {path} --sandboxes 2")
    assert (status, [found[step][0] for step in STEPS]) == (0, ["ok"] * len(STEPS))
    assert found["runtime"][1].lower().startswith(runtime.replace("-", " "))
    assert {"KVM", "cgroups", "DAX", "network", "data folder"} <= set(found)
    assert daemon.host.attempt(f"test -e {daemon.data_dir}/doctor").returncode == 1
    assert run(sandbox, "echo unharmed") == "unharmed"

    report = json.loads(daemon.host.read(path))
    assert report["host"]["kernel"] == daemon.host.run("uname -r").strip()
    assert [line["check"] for line in report["checks"]] == list(found)
    figures = report["benchmarks"]
    assert figures["hypervisor"]["name"] == runtime
    for name in ("first_command_on_demand", "pause", "resume", "fork"):
        assert figures["one_at_a_time"][name]["count"] == 2
        assert figures["one_at_a_time"][name]["p50_ms"] > 0
    assert 0 < figures["bytes_per_idle_sandbox"]["private"] < 512 << 20


@pytest.mark.any_runtime
def test_a_runtime_that_cannot_run_fails(daemon):
    status, found = doctor(daemon, "--quick")
    assert (status, "boot" in found) == (0, False)
    command = daemon.command(
        f"doctor --quick --runtime cloud-hypervisor --cache-dir {daemon.host.new_path('empty')}"
    )
    without = daemon.host.attempt(f"PATH=/none {command}")
    assert without.returncode == 1
    assert re.search("^no +Cloud Hypervisor .*on PATH", without.stdout, re.M)
    assert re.search("^FAIL +runtime", without.stdout, re.M)


def test_a_musl_vmm_is_admitted_and_a_refused_call_is_named(daemon, tmp_path):
    if daemon.runtime != "qemu" or daemon.host.is_lab:
        pytest.skip("its program stands in for this machine's QEMU")
    for name in ("bios-256k.bin", "kvmvapic.bin", "linuxboot_dma.bin", "pvh.bin"):
        (tmp_path / name).touch()
    source, program = Path(__file__).parent / "support/musl_vmm.c", tmp_path / "qemu-system-x86_64"
    subprocess.run(
        ["musl-gcc", "-static", f'-DFIRMWARE="{tmp_path}"', "-o", program, source], check=True
    )
    bundles = set(daemon.host.image_cache.glob("qemu-system-*"))
    status, found = doctor(daemon, before=f"PATH={tmp_path}:$PATH")
    daemon.host.run(
        f"rm -r {' '.join(map(str, set(daemon.host.image_cache.glob('qemu-system-*')) - bundles))}"
    )
    assert (status, found["boot"][0], "start" in found) == (1, "FAIL", False)
    assert found["boot"][1].endswith(
        "it said: every call was admitted; its jail refused the system calls mount"
    )


@pytest.mark.parametrize(
    ("folder", "file", "text", "named"),
    [
        ("/proc/sys/kernel", "yama/ptrace_scope", "3", "ptrace_scope=3"),
        ("/sys/kernel/mm", "transparent_hugepage/shmem_enabled", "[force]", "shmem_enabled=force"),
    ],
)
def test_a_kernel_setting_that_breaks_snapshots_is_refused_by_name(
    daemon, folder, file, text, named
):
    if "shmem" in named and daemon.runtime != "cloud-hypervisor":
        pytest.skip("only Cloud Hypervisor restores from a tmpfs's holes")
    # The real ptrace_scope can't be lowered again, so this one lies in a mount namespace.
    cover = f"mount -t tmpfs none {folder} && echo {text} | install -D /dev/stdin {folder}/{file}"
    status, found = doctor(daemon, before=f"""unshare -m sh -fc '{cover} && exec "$@"' sh""")
    assert (status, found["kernel settings"][0]) == (1, "FAIL")
    assert named in found["kernel settings"][1]
