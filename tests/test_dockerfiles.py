"""Templates from Dockerfiles, which Buildah builds in a guest."""

import os

import pytest
from conftest import connected_daemon, daemon_like
from e2b import Sandbox, Template
from support.builds import build, cli, context, layer_inodes, wait_for_layers
from support.guest import run, succeeds
from support.images import PASSWORD, USER, Image, busybox, entry, symlink, tar
from support.internet import ALPHA
from support.promises import assert_no_build_left

import sandboxd
from sandboxd import Recipe

FROM_WINDOWS = """\ufeff# As an editor on Windows saves it
ARG PARENT
from $PARENT
arg WHO=nobody
ENV GREETING="hello $WHO" \\
    # between lines
    PATH=/app/bin:$PATH
workdir /app
COPY . .
COPY --chown=user --chmod=700 *.txt /srv/
run echo "$WHO $(whoami) $PWD" > made \\
    && rm /usr/bin/wget && mkdir /var/run/app && echo 'a\\nb' > lines
EXPOSE 80
""".replace("\n", "\r\n")

STAGES = """
ARG VERSION=1
FROM unpublished AS unused
FROM tools:${VERSION} AS compile
COPY src /src
RUN --mount=type=cache,target=/cache --mount=type=secret,id=token \\
    echo run >> /cache/runs && mkdir /out && cp /cache/runs /src/* /out && \\
    wc -c < /run/secrets/token > /out/length

FROM passwords.test/app:1
RUN echo app:x:1000:1000::/:/bin/sh >> /etc/passwd
COPY --from=compile --link /out /out
COPY --from=extras:1 /extra /out/
RUN --mount=from=extras:1,target=/mounted --mount=from=compile,source=/src,target=/src \\
    cat /mounted/extra /src/main > /out/mounted
RUN cat > /out/script << 'EOF'
$HOME
EOF
ARG NAME=a.tar.gz
COPY <<EOF /out/${NAME%%.*}
${NAME#*.}
EOF
ADD packed.tar /out/
RUN rm -r /old && mkdir /old && (sleep 999 &)
WORKDIR /testbed
CMD ["from the Dockerfile"]
HEALTHCHECK CMD test -s /started
"""
ACCOUNTS = tar(
    entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\n"), entry("etc/group", b"root:x:0:\n")
)
ENTRYPOINT = ["/bin/sh", "-c", 'echo "$0" > /started; exec sleep 999']
SECRET = "correct horse battery staple"


@pytest.fixture(scope="module")
def shared_daemon(seed, registry):
    settings = {"Entrypoint": ENTRYPOINT, "Cmd": ["from the image"]}
    lower = tar(entry("old/file"), entry("gone"))
    registry.push("app", "1", Image([busybox(), ACCOUNTS, lower, tar(entry(".wh.gone"))], settings))
    registry.push("other/tools", "1", Image([busybox(), tar(entry("other"))]))
    registry.push("library/tools", "1", Image([busybox()]))
    registry.push("library/extras", "1", Image([tar(entry("extra", b"extra\n"))]))
    with daemon_like(seed, {"builds.mirrors": registry.mirrors}) as daemon:
        yield daemon.start()


@pytest.fixture
def daemon(daemon):
    yield daemon
    daemon.kill_all()
    assert_no_build_left(daemon)


def create(name):
    return Sandbox.create(name, timeout=1800)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def build_folder(name, folder, **options):
    """Builds with our SDK, and returns the log."""
    lines, recipe = [], Recipe.from_dockerfile(folder, **options)
    sandboxd.Template.build(name, recipe, memory_mib=512, on_log=lines.append)
    return "\n".join(lines)


def attempt(daemon, name, files, flags=""):
    return cli(daemon, f"build {name} {context(daemon, files)} --cpus 1 --memory 512 {flags}")


def build_files(daemon, name, files, flags=""):
    """Builds with the command, and returns the log."""
    done = attempt(daemon, name, files, flags)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.slow_on_qemu
def test_a_template_is_a_parent_and_children_share_its_files(daemon):
    files = {
        "Dockerfile": FROM_WINDOWS,
        ".dockerignore": "\ufeff# secrets\r\n**/*.key\r\nlogs\r\n!logs/keep\r\n",
        "bin/tool": "#!/bin/sh\necho tool\n",
        "bin/a.key": "",
        "logs/drop": "",
        "logs/keep": "",
        "a b.txt": "",
        "link": symlink("link", "/etc/passwd"),
    }
    flags = "--build-arg PARENT=e2bdev/base --build-arg WHO=you"
    assert "EXPOSE has no effect" in build_files(daemon, "parent:v1", files, flags)
    parent = create("parent:v1")
    assert (
        run(parent, "echo $USER $GREETING, ${WHO-unset}; cat made lines; tool")
        == "user hello you, unset\nyou root /app\na\nb\ntool"
    )
    assert run(parent, "echo bin/* logs/*; readlink link") == "bin/tool logs/keep\n/etc/passwd"
    assert run(parent, "stat -c '%U %a' made /srv/*") == "root 644\nuser 700"

    # Its layer renames a folder, which only overlayfs's own attributes can say.
    steps = Template().from_template("parent:v1").set_envs({"TOKEN": "t"})
    build(steps.run_cmd("mv logs moved", user="root"), "child:v2")
    text = "ARG TAG\nFROM template:child:$TAG\nRUN echo $TOKEN moved/* > seen\nUSER app"
    build_files(daemon, "grandchild", {"Dockerfile": text}, "--build-arg TAG=v2")
    last = create("grandchild")
    assert run(last, "cat seen; echo $USER ${TOKEN-unset}; tool") == "t moved/keep\napp unset\ntool"
    assert succeeds(last, "[ -d /run/app -a ! -e logs -a ! -e /usr/bin/wget ]")
    wait_for_layers(daemon, 1, count=3)
    assert len(set(layer_inodes(daemon, 0))) == len(set(layer_inodes(daemon, 1))) == 1

    rows = [row.split() for row in cli(daemon, "list").stdout.splitlines()]
    assert ["parent", "ready", "1", "512", "v1"] in rows
    assert cli(daemon, "rm parent").returncode == 0
    assert "'parent' not found" in cli(daemon, "rm parent").stderr
    assert run(create("grandchild"), "tool") == "tool"


@pytest.mark.slow_on_qemu
def test_stages_mounts_and_here_documents_give_dockers_results(daemon, tmp_path):
    packed = tar(entry("unpacked", b"unpacked\n"))
    write(tmp_path, {"Dockerfile": STAGES, "src/main": "one\n", "packed.tar": packed})
    options = {"secrets": {"token": SECRET}, "login": (USER, PASSWORD)}
    with pytest.raises(sandboxd.SandboxdError, match="which one the login is for"):
        build_folder("app", tmp_path, **options)
    options["registry"] = "passwords.test"
    build_folder("app", tmp_path, **options)

    box = create("app")
    found = run(box, "cd /out; cat a extra length main mounted runs script unpacked").split()
    assert found == f"tar.gz extra {len(SECRET)} one extra one run $HOME unpacked".split()
    assert run(box, "touch made && echo $(whoami) $PWD") == "root /testbed"
    assert run(box, "id -u app; id -u user; cat /started") == "1000\n1001\nfrom the Dockerfile"
    absent = "/gone /old/file /src /cache /mounted /run/secrets"
    assert run(box, f"for it in {absent}; do [ ! -e $it ] || echo $it; done") == ""
    # The cached disks are among the snapshots. The empty ones are too large to read.
    search = f"find snapshots builds -type f -size -1024M -exec grep -lF '{SECRET}' {{}} +"
    assert daemon.host.attempt(f"cd {daemon.data_dir}; {search} 2>&1").stdout == ""

    again = build_folder("app", tmp_path, **options)
    assert "CACHED [finalize] Saving" in again
    assert again.count("STEP FROM tools:1") == 1
    write(tmp_path, {"src/main": "two\n"})
    changed = build_folder("app", tmp_path, **options)
    assert "/etc/passwd\n  CACHED" in changed
    assert run(create("app"), "cat /out/runs /out/mounted") == "run\nrun\nextra\ntwo"

    build_folder("stage", tmp_path, target="compile", secrets={"token": b"\xff"})
    assert run(create("stage"), "whoami; cat /out/runs /out/length") == "user\nrun\n1"


def test_a_step_runs_on_the_layers_of_an_image(daemon, tmp_path):
    write(tmp_path, {"Dockerfile": "FROM passwords.test/app:1\nRUN echo /g* /old/* > /seen"})
    build_folder("app", tmp_path, login=(USER, PASSWORD))
    assert run(create("app"), "cat /seen") == "/g* /old/file"


@pytest.mark.slow_on_qemu
def test_no_change_is_hidden_by_the_cache(daemon, tmp_path):
    text = """
        FROM other/tools:1 AS first
        RUN echo {0} > /stage && printf 'no line end'
        FROM tools:1
        RUN --mount=type=bind,from=first,target=/m cp /m/stage /stage
        FROM tools:1 AS own
        RUN --mount=source=file,target=/m cp /m /bound
        FROM tools:1 AS flags
        COPY --chown={0} same /owned
        FROM tools:1
        ARG GIVEN USUAL={0}
        ENV FROM_ARGS=$GIVEN$USUAL
        COPY --from=1 /stage /
        COPY --from=own /bound /
        COPY --from=flags /owned /"""
    for value in "12":
        write(tmp_path, {"Dockerfile": text.format(value), "file": value, "same": ""})
        build_folder("app", tmp_path, build_args={"GIVEN": value})
        show = "echo $FROM_ARGS $(cat /stage /bound) $(stat -c %u /owned) /oth*"
        assert run(create("app"), show) == f"{value}{value} {value} {value} {value} /oth*"


@pytest.mark.slow_on_qemu
def test_a_child_may_repeat_a_layer_of_its_parent(daemon, tmp_path):
    write(tmp_path, {"file": "same"})
    for name, parent in [("parent", "base"), ("child", "parent")]:
        write(tmp_path, {"Dockerfile": f"FROM template:{parent}\nCOPY file /\nRUN true"})
        os.utime(tmp_path / "file", (0, 0))
        build_folder(name, tmp_path)
    assert run(create("child"), "cat /file") == "same"


@pytest.mark.slow_on_qemu
def test_start_and_ready_commands_run_in_the_dockerfiles_shell(daemon, tmp_path):
    text = """FROM template:base
        SHELL ["env", "VIA=shell", "sh", "-c"]
        CMD echo $VIA > /tmp/started; sleep 999
        HEALTHCHECK CMD test "$VIA" -a -s /tmp/started"""
    write(tmp_path, {"Dockerfile": text})
    build_folder("app", tmp_path)
    assert run(create("app"), "cat /tmp/started") == "shell"


@pytest.mark.slow_on_qemu
def test_an_images_own_command_runs_only_if_the_dockerfile_has_one(daemon, tmp_path):
    for name, last in [("plain", "ENV A=b"), ("cleared", "ENTRYPOINT []")]:
        write(tmp_path, {"Dockerfile": f"FROM passwords.test/app:1\n{last}"})
        assert "Starting" not in build_folder(name, tmp_path, login=(USER, PASSWORD))


@pytest.mark.slow_on_qemu
def test_a_failed_build_names_its_step_and_keeps_those_before(daemon):
    def failure(text, **files):
        done = attempt(daemon, "bad", files | {"Dockerfile": text})
        assert done.returncode == 1
        return done.stderr

    first = "FROM tools:1\nRUN echo slow\n"
    log = failure(first + "RUN echo why; exit 3")
    assert 'STEP "RUN echo why; exit 3": while running runtime: exit status 3' in log
    log = failure(first + "USER user\nRUN true")
    assert "RUN echo slow\n  CACHED" in log
    assert "must add its accounts itself" in log
    assert 'Unknown instruction: "JUMP"\n' in failure(first + "JUMP high")
    assert "no such file" in failure(first + "COPY out /", out=symlink("out", "/etc/shadow"))
    assert "pulling absent:1: it was not found" in failure(first + "COPY --from=absent:1 a b")
    assert "must be for linux/amd64" in failure("FROM --platform=linux/arm64 tools:1")
    assert "oci-archive:a.tar was not uploaded" in failure("FROM oci-archive:a.tar")
    assert "an image with no files" in failure("FROM scratch\nENV A=b")
    assert "no stages to build" in failure("# nothing")


@pytest.mark.slow_on_qemu
def test_only_the_files_that_are_needed_and_not_ignored_are_sent(new_daemon, registry, tmp_path):
    registry.push("library/triggers", "1", Image([busybox()], {"OnBuild": ["COPY . /all"]}))
    daemon = new_daemon({"builds.mirrors": registry.mirrors, "builds.max_upload_mib": 1})
    files = {"Dockerfile": "FROM triggers:1", "large": bytes(2 << 20)}
    assert "--whole-context" in attempt(daemon, "a", files).stderr
    assert "max_upload_mib" in attempt(daemon, "a", files, "--whole-context").stderr

    ignored = ["a/b/prod.env", "secrets/a", "token", "d.txt", "logs/drop", "x/y/z.key", "*"]
    kept = ["a/envs", "a/secret", "b.txt", "logs/keep/a", "x/token"]
    rules = "\ufeff**.env\r\nsecret**\nx/../token\n[^a-c].txt\n/logs/\n! logs/keep\n**/*.key\n\\*\n"
    files = dict.fromkeys(ignored + kept, "") | {"Dockerfile": "FROM triggers:1"}
    files[".dockerignore"] = rules + "Dockerfile\n.dockerignore"
    write(tmp_path, files)
    build_files(daemon, "by-command", files, "--whole-context")
    build_folder("by-sdk", tmp_path)
    for name in ("by-command", "by-sdk"):
        assert run(create(name), "cd /all; find . -type f | cut -c3- | sort").split() == kept


@pytest.mark.slow_on_qemu
def test_steps_get_the_operators_settings_and_templates_do_not(seed, tmp_path):
    seed.fetch("--buildah")
    ca_file = seed.host.new_path("ca")
    env = {"PIP_INDEX_URL": "http://mirror.test", "ftp_proxy": "http://proxy.test"}
    config = {"builds.env": env, "builds.ca_file": str(ca_file), "egress.dns_servers": [ALPHA]}
    fetch = f"curl -s --resolve stand-in:443:{ALPHA} https://stand-in"
    show = f"echo $PIP_INDEX_URL $ftp_proxy $({fetch})"
    with connected_daemon(seed, config) as daemon:
        daemon.host.run(f"openssl x509 -in {daemon.internet_files}/tls.pem -out {ca_file}")
        text = f"""FROM template:base
            ADD http://alpha.example.org/bytes/5 /added
            RUN {show} > /step
            ARG PIP_INDEX_URL=own
            RUN echo $PIP_INDEX_URL >> /step"""
        write(tmp_path, {"Dockerfile": text})
        recipe = Recipe.from_dockerfile(tmp_path).run(f"{show} >> /step")
        sandboxd.Template.build("a", recipe, memory_mib=512, daemon=daemon.for_sdk)
        daemon.use()
        box, given = create("a"), f"http://mirror.test http://proxy.test {ALPHA}"
        assert run(box, "cat /step; stat -c %s /added") == f"{given}\nown\n{given}\n5"
        assert run(box, f"{show}; ls -A /dev/shm") == ""
        daemon.kill_all()


@pytest.mark.container_only("a VM's steps are behind its own kernel")
def test_steps_in_a_container_gain_nothing_from_buildahs_right_to_mount(daemon):
    checks = [
        "! mount -t tmpfs none /bin",
        "! unshare -m true",
        "! unshare -U true",
        '[ -z "$(cat /proc/cmdline /proc/diskstats /proc/kallsyms /proc/partitions)" ]',
        "[ ! -e /sys/block -a $$ = 1 ]",
    ]
    text = "FROM tools:1\nRUN " + " && ".join(checks) + " && echo all $((2 + 3)) hold; exit 1"
    assert "all 5 hold" in attempt(daemon, "a", {"Dockerfile": text}).stderr
