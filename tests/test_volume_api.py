"""Volumes with no sandbox: through E2B's SDK, ours, the command line and the dashboard."""

import io
import json
import os
import re
import stat

import e2b
import httpx
import pytest
from playwright.sync_api import expect
from support.dashboard import EVIL, button
from support.quotas import (
    MIB,
    assert_refused,
    create,
    key_of,
    new_key,
    new_team,
    operate,
    remove_key,
    set_quotas,
    wait_for_stored,
)
from support.shell import out, sh
from support.volumes import wait_for_size

import sandboxd
from devtools.host import wait_for
from sandboxd import AsyncVolume, Volume

pytestmark = pytest.mark.any_runtime


def content_api(daemon, name, team=None):
    view = daemon.api.get(f"/volumes/{name}", headers=key_of(team)).raise_for_status().json()
    url = f"{daemon.url}/volumecontent/{view['volumeID']}"
    headers = {"Authorization": f"Bearer {view['token']}"}
    return httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False)


def test_e2bs_sdk_has_its_whole_api(daemon):
    volume = e2b.Volume.create("my-data")
    assert [it.name for it in e2b.Volume.list()] == ["my-data"]
    written = volume.write_file("/a.txt", "hé", uid=7, gid=8, mode=0o4750)
    assert (written.path, written.size, written.uid, written.mode) == ("/a.txt", 3, 7, 0o4750)
    with pytest.raises(e2b.VolumeException, match="exists"):
        volume.write_file("/a.txt", "other")
    assert volume.write_file("a.txt", io.BytesIO(b"new"), force=True).mode == 0o4750
    with pytest.raises(e2b.NotFoundException):
        volume.make_dir("/x/y")
    assert volume.make_dir("/x/y", force=True, mode=0o700).type == e2b.VolumeFileType.DIRECTORY
    big = os.urandom(3 * MIB + 1)
    volume.write_file("/x/y/big", big)

    again = e2b.Volume.connect(volume.volume_id)
    assert b"".join(again.read_file("/x/y/big", format="stream")) == big
    assert [it.path for it in again.list("/", depth=2)] == ["/a.txt", "/x", "/x/y"]
    changed = again.update_metadata("/a.txt", gid=9, mode=0o600)
    assert (changed.uid, changed.gid, changed.mode) == (7, 9, 0o600)
    again.remove("/x")
    assert (again.exists("/x/y/big"), again.read_file("/a.txt")) == (False, "new")
    assert [e2b.Volume.destroy(volume.volume_id) for _ in range(2)] == [True, False]


async def test_our_sdk_copies_folders_both_ways(daemon, tmp_path):
    (tmp_path / "in/empty").mkdir(parents=True)
    (tmp_path / "in/run %41?.sh").write_text("echo")
    (tmp_path / "in/run %41?.sh").chmod(0o755)
    volume = await AsyncVolume.create("data")
    await volume.files.upload(tmp_path / "in", "/deep/er")
    await volume.files.write("pieces", iter([b"a", b"b"]))

    same = Volume.create("data", exist_ok=True)
    assert (same.id, Volume.get(same.id).files.read("pieces")) == (volume.id, "ab")
    same.files.download("deep/er", tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["empty", "run %41?.sh"]
    assert stat.S_IMODE((tmp_path / "out/run %41?.sh").stat().st_mode) == 0o755
    same.files.change("pieces", uid=0, mode=0o400)
    assert (same.files.stat("pieces").owner, same.files.stat("pieces").mode) == ("0", 0o400)

    (tmp_path / "in/link").symlink_to("/etc/passwd")
    with pytest.raises(sandboxd.InvalidRequestError, match="link is neither"):
        same.files.upload(tmp_path / "in", "refused")
    with pytest.raises(sandboxd.ConflictError):
        Volume.create("data")
    for path in ["deep", "pieces", "missing"]:
        same.files.remove(path)
    assert same.files.list() == []
    wait_for_size(same, lambda size: size == 0)
    await volume.remove()
    assert await AsyncVolume.list() == []


def test_the_command_line_fills_lists_and_removes_them(daemon, tmp_path):
    script = """
        mkdir -p src/sub; echo one > src/sub/file; chmod +x src/sub/file
        sandboxd volume create data; sandboxd volume cp src data:; sandboxd volume cp src/. data:all
        echo two | sandboxd volume cp - data:new/file; sandboxd volume cp src/sub/file data:new/b
        sandboxd volume cp data:new/file -; sandboxd volume cp data: back; find back -type f | sort
        test -x back/all/sub/file; sandboxd volume rm data:src data:all"""
    assert out(script, cwd=tmp_path).split() == [
        *["data", "two", "back/all/sub/file", "back/new/b", "back/new/file", "back/src/sub/file"]
    ]
    assert re.fullmatch(
        r"NAME .*\nb +4 +0755 .*\nfile +4 +0644 .*", out("sandboxd volume ls data:new")
    )
    assert "names no path" in sh("sandboxd volume rm data:").stderr
    assert "by its path" in sh("sandboxd run -v ./here:/there base").stderr
    assert re.search(r"\ndata +frozen", out("sandboxd volume freeze data; sandboxd volume ls"))
    assert "is frozen" in sh("sandboxd volume cp - data:more").stderr
    assert out("sandboxd volume rm data; sandboxd volume ls --json") == "[]"


def test_the_dashboard_lists_them_and_their_files(inside):
    page = inside
    Volume.create("shown").files.write(f"folder/{EVIL}", "12345")
    page.get_by_role("link", name="Volumes").click()
    expect(page.locator("#volume-rows tr")).to_have_text([re.compile(r"shownwritable0\.0 MiB")])
    button(page, "Files").click()
    button(page, "folder/").click()
    expect(page.locator("#volume-files tbody tr")).to_have_text([re.compile(re.escape(EVIL) + "5")])
    button(page, "Up").click()
    expect(page.get_by_role("heading", name="shown:/", exact=True)).to_be_visible()


def test_bad_requests_are_refused_with_their_cause(daemon):
    for name in ["", "a b", "../x", "é", "x" * 129]:
        assert_refused(daemon.api.post("/volumes", json={"name": name}), 400, "letters, digits")
    Volume.create("v").files.write("file", "kept")
    with content_api(daemon, "v") as api:
        for method, kind, query, status, words in [
            ("GET", "file", {"path": "../format"}, 400, "leads out"),
            ("GET", "file", {"path": "a\0b"}, 400, "NUL"),
            ("GET", "file", {"path": "/"}, 400, "no regular file"),
            ("GET", "file", {}, 400, "path"),
            ("GET", "dir", {"path": "file"}, 400, "must be a folder"),
            ("GET", "path", {"path": "file/below"}, 404, "has no"),
            ("PUT", "file", {"path": "x" * 256}, 400, "too long"),
            ("PUT", "file", {"path": "new", "mode": 0o10000}, 400, "4095"),
            ("PUT", "file", {"path": "file/below", "force": True}, 409, "is no folder"),
            ("POST", "dir", {"path": "file"}, 409, "exists"),
            ("DELETE", "path", {"path": "/"}, 400, "below the volume's top"),
        ]:
            assert_refused(api.request(method, kind, params=query), status, words)

        def breaks_off():
            yield bytes(MIB)
            raise EOFError

        with pytest.raises(EOFError):
            api.put("file", params={"path": "file", "force": True}, content=breaks_off())
        assert api.get("file", params={"path": "file"}).text == "kept"
        wait_for_size(Volume.get("v"), lambda size: size == 8192)

    def mounts(*paths, **more):
        return create(daemon, volumeMounts=[{"name": "v", "path": it, **more} for it in paths])

    for paths, words in [
        (["v"], "absolute"),
        (["/a/../b"], "absolute"),
        (["/"], "must not be /"),
        (["/proc/v"], "/proc"),
        (["/a", "/a//b/"], "overlaps the mount at /a"),
        ([f"/{it}" for it in range(17)], "16"),
    ]:
        assert_refused(mounts(*paths), 400, words)
    assert_refused(mounts("/a", subPath="b"), 400, "subPath")
    assert_refused(mounts("/a", name="host/etc"), 404, "offers your team no folder")
    if not daemon.has_vms:
        assert_refused(mounts("/a"), 501, "mounting a volume needs a VM")


def test_a_volume_is_its_teams_alone_and_a_token_ends_with_its_key(new_daemon):
    daemon = new_daemon({"volumes.per_team": 2})
    ours, other = Volume.create("ours"), new_team(daemon, "other")
    ours.files.write("secret", "secret")
    theirs = Volume.create("ours", daemon=other)
    assert theirs.files.list() == []
    for method, path in [("GET", ""), ("DELETE", ""), ("POST", "/freeze")]:
        url = f"{'/sandboxd/v1' * bool(path)}/volumes/{ours.id}{path}"
        assert daemon.api.request(method, url, headers=key_of(other)).status_code == 404
    mount = {"name": ours.id, "path": "/v"}
    assert_refused(create(daemon, other, volumeMounts=[mount]), 404, "no volume")
    with content_api(daemon, "ours", other) as api:
        reply = api.get(f"{daemon.url}/volumecontent/{ours.id}/file?path=secret")
        assert_refused(reply, 401, "no valid bearer token")

    second = sandboxd.Daemon(daemon.url, new_key(daemon, "default"))
    with content_api(daemon, "ours", second) as api:
        assert api.get("file?path=secret").text == "secret"
        remove_key(daemon, second.api_key)
        assert (api.get("file?path=secret").status_code, ours.files.read("secret")) == (
            401,
            "secret",
        )

    Volume.create("second")
    assert_refused(daemon.api.post("/volumes", json={"name": "third"}), 429, "volumes.per_team")
    theirs.files.write("file", "x")
    operate(daemon, "team rm other --force")
    folder = daemon.data_dir / "volumes" / theirs.id
    wait_for("its files to go", lambda: daemon.host.attempt(f"test -e {folder}").returncode)


def test_volumes_count_against_the_teams_storage_and_outlive_the_daemon(new_daemon):
    daemon = new_daemon()
    set_quotas(daemon, "--storage 20")
    volume = Volume.create("data")
    volume.files.write("first", bytes(12 * MIB))
    wait_for_stored(12, 13)
    with pytest.raises(sandboxd.DiskFullError, match="no storage left"):
        volume.files.write("second", bytes(12 * MIB))
    with pytest.raises(sandboxd.BusyError, match="storage"):
        volume.freeze()
    volume.files.write("small", "still writable")
    assert [it.name for it in volume.files.list()] == ["first", "small"]

    (server,) = daemon.volume_server_pids()
    status = daemon.host.read(f"/proc/{server}/status")
    assert re.search(r"Uid:\t1900999998\t.*CapEff:\t0+\n.*Seccomp:\t2", status, re.DOTALL)
    daemon.stop()
    assert daemon.volume_server_pids() == set()
    daemon.start()
    wait_for_stored(12, 13)
    (part,) = [
        it for it in json.loads(operate(daemon, "df --json"))["parts"] if it["name"] == "data"
    ]
    assert (part["kind"], part["bytes"] // MIB) == ("volume", 12)
    volume.files.remove("first")
    volume.files.write("second", bytes(12 * MIB))
    volume.remove()
    wait_for_stored(0, 1)
    assert daemon.host.run(f"ls {daemon.data_dir}/volumes") == ""
