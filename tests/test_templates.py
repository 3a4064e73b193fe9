"""Templates that are built on `base`, with E2B's client and with our command."""

import httpx
import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_port
from support.builds import SMALL, build, cli, layer_inodes, status, wait_for_layers, wait_for_line
from support.guest import run, succeeds
from support.promises import assert_no_build_left

import sandboxd


@pytest.fixture
def daemon(daemon):
    yield daemon
    daemon.kill_all()
    assert_no_build_left(daemon)


def create(name):
    return Sandbox.create(name, timeout=1800)


@pytest.mark.slow_on_qemu
def test_a_template_from_its_first_build_to_its_deletion(daemon, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("first")

    def definition(last_step):
        return (
            Template(file_context_path=tmp_path)
            .from_base_image()
            .set_envs({"ANSWER": "42", "PATH": "/opt/bin:$PATH"})
            .run_cmd(
                "sleep 999 & rm -r /usr/share/zoneinfo/Asia; mv /usr/share/perl5 /opt", user="root"
            )
            .set_user("app")
            .set_workdir("/srv/www")
            .copy("site", ".")
            .run_cmd(last_step)
            .set_start_cmd(
                "echo $ANSWER $(date +%N) > /tmp/start; python3 -m http.server 8000",
                wait_for_port(8000),
            )
        )

    log = build(definition("echo one | tee step"), "Web")
    assert "  one" in log.splitlines()
    assert "CACHED" not in log
    first, second = create("web"), create("web")
    assert run(first, "echo $USER $PWD $(cat step)") == "app /srv/www one"
    assert run(first, "cat /tmp/start").startswith("42 ")
    assert [it.envs for it in first.commands.list()] == [{}]
    assert run(first, "stat -c %U . index.html; curl -s localhost:8000") == "app\napp\nfirst"
    assert run(first, "cat /tmp/start") == run(second, "cat /tmp/start")
    assert succeeds(first, "[ ! -e /usr/share/zoneinfo/Asia -a ! -e /usr/share/perl5 ]")
    assert succeeds(first, "[ -s /opt/perl5/Git.pm ] && ! pgrep -x sleep")
    assert run(first, "df --output=used -m / | tail -1") < "9"
    assert len(set(layer_inodes(daemon, 0))) == 1

    again = build(definition("echo one | tee step"), "web", tags=["stable"])
    assert again.count("CACHED") == 7
    wait_for_layers(daemon, 1, count=1)

    with pytest.raises(BuildException, match=r"command 'echo why; exit 3': exit status 3\s+why"):
        build(definition("echo why; exit 3"), "web")
    failed = daemon.api.get("/templates/web/builds?statuses=error").json()[0]["buildID"]
    assert daemon.api.get(f"/templates/web/builds/{failed}/status").json()["reason"]["step"] == "6"
    assert run(create("web"), "cat step") == "one"

    changed = build(definition("echo two | tee step"), "web")
    assert changed.count("CACHED") == 4
    assert [run(create(name), "cat step") for name in ("web", "web:stable")] == ["two", "one"]

    Template.assign_tags("web:stable", ["old"])
    Template.remove_tags("web", ["stable"])
    assert [it.tag for it in Template.get_tags("web")] == ["default", "old"]
    (listed,) = daemon.api.get("/v2/templates").json()
    assert (listed["names"], listed["buildCount"], listed["spawnCount"]) == (["web"], 4, 5)
    with pytest.raises(SandboxException, match="'web' is the name of a template"):
        first.create_snapshot(name="web")

    first.pause()
    for running in daemon.api.get("/v2/sandboxes?state=running").json():
        Sandbox.kill(running["sandboxID"])
    assert Template.exists("web")
    assert daemon.api.delete("/templates/web").status_code == 204
    assert not Template.exists("web")
    wait_for_layers(daemon, 1, count=1)
    assert run(first.connect(), "curl -s localhost:8000") == "first"


@pytest.mark.any_runtime
def test_e2bs_variables_reach_builds_and_no_sandbox(daemon):
    show = "echo ${TOKEN-unset} ${PATH%%:*}"
    secret = Template().from_base_image().set_envs({"TOKEN": "t", "PATH": "/opt/bin:$PATH"})
    build(secret.run_cmd(f"{show} > step"), "parent")
    assert run(create("parent"), f"cat step; {show}") == "t /opt/bin\nunset /usr/local/sbin"

    recipe = sandboxd.Recipe.from_template("parent").env(PATH="/own:$PATH").run(f"{show} > step")
    sandboxd.Template.build("child", recipe, memory_mib=512)
    assert run(create("child"), f"cat step; {show}") == "t /own\nunset /own"


def test_a_build_that_is_cut_short_says_so_and_leaves_nothing(new_daemon):
    daemon = new_daemon()
    endless = Template().from_base_image().run_cmd("echo running; sleep 999")
    started = Template.build_in_background(endless, "cut", **SMALL)
    wait_for_line(daemon, started, "  running")
    daemon.stop("KILL")
    daemon.start()
    reason = status(daemon, started)["reason"]
    assert (reason["step"], reason["message"][:35]) == ("1", "the daemon stopped during the build")

    Template.build_in_background(endless, "cut", **SMALL)
    daemon.kill_all()
    assert_no_build_left(daemon)


def test_a_start_command_that_fails_ends_the_build(daemon):
    template = Template().from_template("base").set_start_cmd("echo no port; exit 7", "false")
    with pytest.raises(BuildException, match=r"start command .* failed: exit status 7\s+no port"):
        build(template, "broken")
    with pytest.raises(SandboxException, match="'broken' not found"):
        create("broken")


def test_bad_requests_are_refused_by_name(new_daemon):
    daemon = new_daemon({"builds.max_upload_mib": 1})

    def refusal(method, path, **body):
        reply = daemon.api.request(method, path, json=body)
        return f"{reply.status_code} {reply.json()['message']}"

    assert refusal("POST", "/v3/templates", name="base").startswith("400 'base' is the name of a")
    assert "not '../a'" in refusal("POST", "/v3/templates", name="../a")
    assert "limits.max_cpus" in refusal("POST", "/v3/templates", name="a", cpuCount=99)
    build_id = daemon.api.post("/v3/templates", json={"name": "a"}).json()["buildID"]
    start = f"/v2/templates/a/builds/{build_id}"
    assert "step 1: there is no step JUMP" in refusal(
        "POST", start, fromImage="a", steps=[{"type": "jump"}]
    )
    assert refusal("POST", start, fromImage="a", fromImageRegistry={"type": "aws"})[:3] == "501"
    assert refusal("PATCH", "/v2/templates/a", public=True)[:3] == "501"
    assert daemon.api.post(start, json={"fromTemplate": "missing"}).status_code == 202
    assert "started before" in refusal("POST", start, fromTemplate="base")

    url = daemon.api.get("/templates/a/files/abc").json()["url"]
    assert httpx.put(url.replace(".abc.", ".abd."), content=b"x").status_code == 403
    assert httpx.put(url, content=iter([bytes(2 << 20)])).status_code == 413
    assert not daemon.api.get("/templates/a/files/abc").json()["present"]
    assert httpx.put(url, content=b"x").status_code == 200
    assert daemon.api.get("/templates/a/files/abc").json()["present"]

    other = {"X-API-Key": daemon.host.run(daemon.command("key create --team other")).strip()}
    assert not daemon.api.get("/templates/a/files/abc", headers=other).json()["present"]
    assert daemon.api.get("/templates", headers=other).json() == []
    for path in ("/templates/aliases/a", f"/templates/a/builds/{build_id}/status"):
        assert daemon.api.get(path, headers=other).status_code == 404


@pytest.mark.slow_on_qemu
def test_a_template_is_saved_again_where_its_state_does_not_fit(new_daemon):
    daemon = new_daemon({"limits.variants": 0})
    template = Template().from_base_image().set_start_cmd("exec sleep 999", "pgrep -x sleep")
    build(template, "kept")
    daemon.stop()
    daemon.host.run(
        f"cd {daemon.data_dir}/templates; "
        """sed -i 's/"machine": "./"machine": "?/' $(grep -l 'sleep 999' */template.json)"""
    )
    daemon.start().prepare("kept")
    wait_for_layers(daemon, 0, count=3)
    assert succeeds(create("kept"), "pgrep -x sleep")
    daemon.kill_all()
    assert_no_build_left(daemon)


@pytest.mark.any_runtime
def test_a_replaced_build_is_still_found_by_its_id(daemon):
    def build_id(value):
        sandboxd.Template.build("job", sandboxd.Recipe().env(BUILD=value), memory_mib=512)
        return Template.get_tags("job")[0].build_id

    first, second, _ = map(build_id, "123")
    assert [it.tag for it in Template.get_tags("job")] == ["default"]
    names = f"job:{first}", f"job:{second}", "job"
    assert [run(create(name), "echo $BUILD") for name in names] == ["1", "2", "3"]

    assert cli(daemon, f"rm job:{first}").returncode == 0
    with pytest.raises(SandboxException, match="does not exist"):
        create(f"job:{first}")
    assert cli(daemon, "prune").returncode == 0
    with pytest.raises(SandboxException, match="does not exist"):
        create(f"job:{second}")
    assert run(create("job"), "echo $BUILD") == "3"
