"""Sandboxes that start from an image, with no build."""

import base64
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from e2b.exceptions import ServiceBusyException
from support.builds import context
from support.flaky_registry import FlakyRegistry
from support.guest import out, run
from support.images import PASSWORD, USER, Image, busybox, debian, entry, folder, tar
from support.promises import assert_no_build_left

from devtools.host import wait_for
from sandboxd import InvalidRequestError, NotFoundError, Recipe, Sandbox, Template


@pytest.fixture(scope="module")
def flaky(registry, host):
    with FlakyRegistry(registry, host) as flaky:
        yield flaky


@pytest.fixture
def start(new_daemon, registry, flaky):
    started = []

    def start(config=()):
        mirrors = registry.mirrors | {"flaky.test": flaky.url}
        started.append(new_daemon({"builds.mirrors": mirrors, **dict(config)}))
        return started[0]

    yield start
    started[0].kill_all()
    assert_no_build_left(started[0])


def small(text, **settings):
    return Image([busybox(), tar(entry("text", text.encode()))], settings)


def of(image, **options):
    return Sandbox.create(image=image, timeout=3600, **options)


def test_images_share_their_layers_and_one_saved_guest(start, registry):
    daemon = start()
    registry.push("library/one", "1", small("one", Env=["MODE=a=b"], WorkingDir="/work"))
    registry.push("team/two", "1", small("two", User="7:8"))
    first = e2b.Sandbox.create("one:1", timeout=3600)
    assert run(first, "echo $(id -u) $PWD $MODE $(cat /text) $E2B_TEMPLATE_ID") == (
        "0 /work a=b one one:1"
    )
    second = of("team/two:1", env={"MORE": "1"})
    assert out(second, "echo $(id -u):$(id -g) $PWD $MORE $(cat /text)") == "7:8 / 1 two"
    assert out(second, "touch /tmp/a; hostname -i") == "169.254.0.21"
    assert daemon.logs().count("booting the") == 1
    inodes = f"cd {daemon.data_dir}/templates; stat -c %i */image0.erofs | uniq -c"
    assert daemon.host.run(inodes).split()[::2] == ["2"]

    # What is paused needs neither the cache nor the registry.
    out(second, "sleep 3600 > /dev/null 2>&1 &")
    second.pause()
    daemon.api.delete("/sandboxd/v1/build-cache").raise_for_status()
    daemon.stop()
    daemon.start()
    (child,) = second.fork()
    assert out(child, "pidof sleep > /dev/null && cat /text") == "two"
    child.resize(memory_mib=512)
    assert out(child, "ls /tmp; cat /text") == "a\ntwo"
    assert daemon.host.run(f"{daemon.command('run --rm')} docker.io/team/two:1 cat /text") == "two"


@pytest.mark.slow_on_qemu
def test_an_image_of_any_depth_runs_and_can_be_built_on(start, registry):
    start()
    steps = [
        tar(entry(f"all/{n}"), entry(f"last/{n}"), entry(f"last/.wh.{n - 1}")) for n in range(130)
    ]
    gone = tar(folder("new"), entry("new/.wh.never-there"), entry(".wh.old"), entry("old/kept"))
    layers = [busybox(), tar(), tar(entry("old/hidden")), *steps, tar(), gone]
    registry.push("library/deep", "1", Image(layers))
    look, seen = "echo $(ls /all | wc -l) $(ls -A /last) $(ls -A /new) $(ls /old)", "130 129 kept"
    box = of("deep:1")
    assert out(box, f"{look}; touch /mine") == seen
    Template.build("built", Recipe.from_image("deep:1"), memory_mib=512)
    assert out(Sandbox.create("built"), look) == seen
    Template.build("saved", Recipe.from_template(box.snapshot()), memory_mib=512)
    assert out(Sandbox.create("saved"), f"test -e /mine && {look}") == seen


@pytest.mark.any_runtime
def test_commands_get_an_images_path_and_its_bashrc(start, registry):
    start()
    bashrc = entry("root/.bashrc", b'[ -z "$PS1" ] && return\nexport ACTIVE=yes\n')
    settings = {"Env": ["PATH=/opt/venv/bin:/usr/bin"], "WorkingDir": "/testbed"}
    registry.push("library/debian", "13", Image([debian(), tar(bashrc)], settings))
    box = of("debian:13")
    assert out(box, "touch a; echo $(whoami) $HOME $PATH $ACTIVE $PWD/*") == (
        "root /root /opt/venv/bin:/usr/bin yes /testbed/a"
    )


@pytest.mark.any_runtime
def test_a_name_that_could_be_a_mistyped_template_is_never_pulled(start, registry):
    daemon = start()
    for name in ["library/my-agent", "library/my-agnet", "library/plain", "acme/agent"]:
        for tag in ["latest", "v2"]:
            registry.push(name, tag, small(name))
    Sandbox.create().snapshot("my-agent:v1")
    for name in ["my-agent:v2", "my-agnet:v2", "plain", "acme/agent:v2", "base:v2"]:
        with pytest.raises(NotFoundError, match="template"):
            Sandbox.create(name)
    assert daemon.query("SELECT key FROM build_cache") == []
    with pytest.raises(NotFoundError, match="pulling absent:1: it was not found"):
        Sandbox.create("absent:1")
    with pytest.raises(NotFoundError, match=r"template .* not found; .* can't be reached"):
        Sandbox.create("down.test/a")
    with pytest.raises(InvalidRequestError, match="not the name of an image"):
        of("a b")
    with pytest.raises(InvalidRequestError, match="one of templateID and image"):
        Sandbox.create("base", image="plain")
    assert out(of("my-agnet:v2"), "cat /text") == "library/my-agnet"


@pytest.mark.any_runtime
def test_a_pull_outlasts_a_registrys_faults_and_is_made_once(start, registry, flaky):
    daemon, held = start(), threading.Event()
    data = random.Random(1).randbytes(3 << 20)
    registry.push("flaky", "1", Image([tar(entry("data", data))]))
    flaky.faults += [(429, {"Retry-After": "3600"})]
    with pytest.raises(InvalidRequestError, match="429 Too Many Requests, and asks to wait 3600 s"):
        Template.pull("flaky.test/flaky:1")

    flaky.requests.clear()
    flaky.faults += [(429, {"Retry-After": "1"}), (503, {}), 1 << 20, held]
    with ThreadPoolExecutor() as threads:
        boxes = [threads.submit(of, "flaky.test/flaky:1") for _ in range(2)]
        try:
            wait_for("the last fault", lambda: not flaky.faults)
            (pull,) = daemon.api.get("/sandboxd/v1/pulls").json()
        finally:
            held.set()
    assert (pull["doneBytes"], pull["totalBytes"] >> 20) == (1 << 20, 3)
    assert [box.result().files.read_bytes("/data") == data for box in boxes] == [True, True]
    assert flaky.requests == [*[("GET", "blobs", None)] * 3, ("GET", "blobs", "bytes=1048576-")]

    # A build asks what the tag means, and needs no manifest for that.
    flaky.requests.clear()
    with pytest.raises(Exception, match="the image has no shell"):
        Template.build("app", Recipe.from_image("flaky.test/flaky:1"), memory_mib=512)
    assert flaky.requests == [("HEAD", "manifests", None)]


@pytest.mark.any_runtime
def test_only_the_teams_that_the_operator_names_get_the_operators_login(start, registry, host):
    config = host.new_path("docker.json")
    daemon = start({"builds.docker_config": str(config), "builds.docker_config_teams": ["default"]})
    login = json.dumps({"Username": USER, "Secret": PASSWORD})
    tools = context(daemon, {"docker-credential-test": f"#!/bin/sh\ncat >&2; echo '{login}'"})
    auth = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    logins = {"auths": {"passwords.test": {"auth": auth}}, "credHelpers": {"tokens.test": "test"}}
    host.run(f"cat > {config}", json.dumps(logins))
    daemon.stop()
    daemon.wrapper = f"env PATH={tools}:$PATH"
    daemon.start()
    registry.push("private", "1", small("private"))
    for name in ["passwords.test/private:1", "tokens.test/private:1"]:
        Template.pull(name)

    other = {"X-API-Key": host.run(daemon.command("key create --team other")).strip()}
    body = {"image": "passwords.test/private:1"}

    def pull():
        return daemon.api.post("/sandboxd/v1/pulls", json=body, headers=other)

    wait_for("the key to work", lambda: pull().status_code != 401)
    assert "needs a user name and password" in pull().text
    body["imageRegistry"] = {"type": "registry", "username": USER, "password": PASSWORD}
    assert pull().status_code == 204
    layers = "SELECT COUNT(DISTINCT id) FROM build_cache WHERE key LIKE 'oci layer%'"
    assert daemon.query(layers) == [["4"]]
    daemon.api.delete("/sandboxd/v1/build-cache", headers=other)


@pytest.mark.slow_on_qemu
def test_e2bs_sdk_is_told_what_a_create_waits_for(start, registry, flaky, host):
    if host.is_lab:
        pytest.skip("the lab host needs a longer timeout for a start than this test can wait")
    start({"start.timeout_seconds": 6})
    registry.push("slow", "1", small("slow"))
    flaky.faults.append(held := threading.Event())
    try:
        with pytest.raises(ServiceBusyException, match=r"slow:1 is being pulled \(0 of 1 MiB\)"):
            e2b.Sandbox.create("flaky.test/slow:1", request_timeout=8)
    finally:
        held.set()
    Template.pull("flaky.test/slow:1")
