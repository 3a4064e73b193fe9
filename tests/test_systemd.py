"""A template that boots systemd, from Debian's own packages."""

import contextlib

import pytest
from e2b import Sandbox, SandboxException
from support.builds import cli, context
from support.guest import TIMEOUT, background, run, succeeds, wait_until
from support.images import Image, debian

import sandboxd
from devtools.host import wait_for

pytestmark = [pytest.mark.vm_only("containers refuse systemd"), pytest.mark.slow]

UNIT = """
[Service]
ExecStart=/bin/sh -c 'echo started $$RANDOM; exec sleep infinity'
Restart=always
[Install]
WantedBy=multi-user.target
"""
DOCKERFILE = """
FROM oci-archive:image
COPY app.service /etc/systemd/system/
RUN systemctl enable app
"""
MAIN_PID = "systemctl show --value -p MainPID app"


def test_services_run_through_a_fork_a_pause_and_a_reboot(daemon):
    image = Image([debian("systemd", "dbus", "kmod", "procps", "sudo", "curl", "iproute2")])
    files = {"Dockerfile": DOCKERFILE, "app.service": UNIT, "image": image.oci_archive()}
    done = cli(daemon, f"build services {context(daemon, files)} --systemd --memory 512")
    assert done.returncode == 0, done.stderr
    box = Sandbox.create("services", timeout=3600)
    assert run(box, "systemctl is-system-running; systemctl --failed -q") == "running"
    assert run(box, "cat /proc/1/comm; cat /etc/hostname") == f"systemd\n{box.sandbox_id}"
    assert run(box, "sudo journalctl -u app -o cat | grep ^started") == "started"

    # A command's pid is the one that it sees, and its end is reported.
    command = background(box, "echo $$ > /tmp/pid; exec sleep 999")
    wait_until(box, "[ -s /tmp/pid ]")
    assert run(box, "cat /tmp/pid") == str(command.pid)
    assert command.kill()
    assert not succeeds(box, f"[ -d /proc/{command.pid} ]")

    pid = run(box, MAIN_PID)
    (child,) = box.fork()
    child.pause()
    # Reading a paused sandbox's files starts none of its services.
    assert [child.files.exists(it) for it in ("/tmp/pid", "/run/systemd")] == [True, False]
    assert run(child.connect(timeout=3600), MAIN_PID) == pid
    run(child, "sudo systemd-run --on-active=1 --timer-property=AccuracySec=1 echo timer has fired")
    wait_until(child, "sudo journalctl -o cat | grep -x 'timer has fired'")

    # No signal reaches the agent, and systemd starts the service again.
    run(box, "kill -9 -1", user="root")
    wait_until(box, f"[ $({MAIN_PID}) -gt {pid} ]")

    boot_id = "cat /proc/sys/kernel/random/boot_id"
    before = run(child, boot_id)
    background(child, "systemctl reboot", user="root")

    def has_booted():
        # Until then, systemd or the end of the VM may cut a command short.
        with contextlib.suppress(SandboxException):
            return run(child, boot_id) != before

    wait_for("the reboot", has_booted, TIMEOUT)
    assert run(child, "systemctl is-active app; cat /tmp/pid") == f"active\n{command.pid}"

    # A child template inherits systemd, also by way of a snapshot.
    sandboxd.Template.build(
        "later", sandboxd.Recipe.from_template(child.create_snapshot().snapshot_id), memory_mib=512
    )
    later = Sandbox.create("later")
    assert run(later, "systemctl is-active app; cat /tmp/pid") == f"active\n{command.pid}"
