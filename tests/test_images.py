"""Templates from OCI images, in a registry and in archives."""

import pytest
from e2b import BuildException, Sandbox, Template
from support.builds import build, cli, context
from support.guest import run, succeeds
from support.images import (
    MTIME,
    PASSWORD,
    USER,
    Image,
    busybox,
    debian,
    entry,
    folder,
    hard_link,
    symlink,
    tar,
)
from support.promises import assert_no_build_left

pytestmark = pytest.mark.any_runtime

NET_RAW = "\x01\0\0\x02\0\x20" + "\0" * 14
ATTRIBUTES = {"SCHILY.xattr.user.e2b.note": "kept", "SCHILY.xattr.security.capability": NET_RAW}


@pytest.fixture
def start(new_daemon, registry):
    started = []

    def start(**limits):
        config = {f"builds.{name}": value for name, value in limits.items()}
        started.append(new_daemon({"builds.mirrors": registry.mirrors} | config))
        return started[0]

    yield start
    started[0].kill_all()
    assert_no_build_left(started[0])


def failure(name, **credentials):
    with pytest.raises(BuildException) as raised:
        build(Template().from_image(name, **credentials), "failing")
    return str(raised.value)


def test_layers_apply_as_the_format_says_and_stay_in_their_tree(start, registry):
    daemon = start()
    outside = daemon.host.new_path("outside")
    daemon.host.run(f"mkdir {outside}; echo safe > {outside}/file")
    lower = tar(
        *(entry(name) for name in ("gone/deep/a", "emptied/old", "emptied/sub/old", "was-file")),
        entry("data", b"data", uid=7, gid=8, mode=0o4750, pax_headers=ATTRIBUTES),
        hard_link("twin", "data"),
        symlink("etc/resolv.conf", "/run/systemd/resolve/stub-resolv.conf"),
    )
    upper = tar(
        entry(".wh.gone"),
        entry("emptied/sub/new"),
        entry("emptied/.wh..wh..opq"),
        folder("was-file"),
        symlink("escape", outside),
        entry("escape/file", b"inside"),
    )
    settings = {"Env": ["PATH=/opt:/bin", "MODE=a=b"], "User": "7:8", "WorkingDir": "/work"}
    image = Image([busybox(), lower, upper], settings)
    registry.push("team/app", "1", Image([tar(entry("arm"))], architecture="arm64"), image)
    build(Template().from_image("passwords.test/team/app:1", USER, PASSWORD), "app")

    sandbox = Sandbox.create("app", timeout=1800)
    assert run(sandbox, "echo $(id -u):$(id -g) $PWD $PATH $MODE") == "7:8 /work /opt:/bin a=b"
    assert run(sandbox, "find /emptied -type f; cat /escape/file") == "/emptied/sub/new\ninside"
    assert succeeds(sandbox, "[ ! -e /gone -a -d /was-file -a /data -ef /twin ]")
    assert run(sandbox, "stat -c '%u %g %a %Y' /data") == f"7 8 4750 {MTIME}"
    assert sandbox.files.get_info("/data").metadata == {"note": "kept"}
    assert run(sandbox, "echo $HOME", user="user") == "/home/user"
    assert daemon.host.read(outside / "file") == "safe\n"

    # The same files from anywhere else are the same layer.
    by_digest = f"tokens.test/team/app@{image.described['digest']}"
    assert "CACHED [finalize]" in build(Template().from_image(by_digest, USER, PASSWORD), "again")
    assert "needs a user name and password" in failure("tokens.test/team/app:1")
    for kind, archive in [("oci", image.oci_archive()), ("docker", image.docker_archive())]:
        files = {"Dockerfile": f"FROM {kind}-archive:image.tar", "image.tar": archive}
        done = cli(daemon, f"build {kind} {context(daemon, files)} --cpus 1 --memory 512")
        assert "CACHED [finalize]" in done.stderr


def test_a_debian_image_gains_what_clients_count_on(start, registry):
    start()
    image = Image([debian()], {"Env": ["PATH=/opt/venv/bin:/usr/bin"]})
    registry.push("library/debian", "13", image)
    log = build(
        Template().from_debian_image("13").run_cmd("touch made /code/a /usr/local/bin/b"), "os"
    )
    # Here apt has no way out.
    assert "Going on without: sudo curl" in log
    sandbox = Sandbox.create("os", timeout=1800)
    assert (
        run(sandbox, "echo $(whoami) $PWD $PATH *") == "user /home/user /opt/venv/bin:/usr/bin made"
    )
    assert succeeds(sandbox, "[ -s .bashrc ] && getent hosts localhost && apt --version")


def test_what_is_wrong_with_an_image_is_named(start, registry):
    daemon = start(max_unpacked_mib=4, max_files=500)
    for name, image, named in [
        ("arm", Image([tar()], architecture="arm64"), "it is for linux/arm64"),
        ("dots", Image([tar(entry("../../x"))]), "leads out of the tree"),
        ("link", Image([tar(hard_link("x", "/etc/passwd"))]), "no file of its layer"),
        ("bomb", Image([tar(entry("zeros", bytes(5 << 20)))]), "builds.max_unpacked_mib"),
        ("padded", Image([tar() + bytes(9 << 20)]), "builds.max_unpacked_mib"),
        ("many", Image([tar(*(entry(str(n)) for n in range(501)))]), "builds.max_files"),
        ("deep", Image([tar(entry("d/" * 300 + "x"))]), "folders deep"),
        ("long", Image([tar(entry("x" * 5000))]), "over 4096 bytes"),
        ("bare", Image([tar(entry("program"))]), "the image has no shell"),
    ]:
        registry.push(f"library/{name}", "latest", image)
        assert named in failure(name)

    image = Image([tar(entry("damaged"))])
    registry.push("library/damaged", "latest", image)
    registry.damage(image.manifest["layers"][0]["digest"])
    assert "layer 1 of 1: it is damaged: its digest should be" in failure("damaged")
    assert "pulling absent: it was not found" in failure("absent")
    assert "refuses the user name" in failure("passwords.test/a", username=USER, password="no")
    assert "can't be reached" in failure("down.test/a")
    assert "not the name of an image" in failure("a b")
    for host in ("127.0.0.1", "localhost"):
        assert "is closed to pulls" in failure(f"{host}:{daemon.port}/a")

    archive = tar(symlink("manifest.json", daemon.data_dir / "endpoint.json"))
    files = {"Dockerfile": "FROM docker-archive:a.tar", "a.tar": archive}
    assert "has no index.json" in cli(daemon, f"build a {context(daemon, files)}").stderr
