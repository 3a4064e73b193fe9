"""What must hold after every test. A look at a folder that isn't there fails the check."""

from devtools.host import wait_for


def assert_slots_match(daemon, sandboxes):
    assert sum(map(check_slots, daemon.nodes)) == sandboxes


def check_slots(daemon):
    """Each slot has one folder, one cgroup and one process, and a disk only if it holds a VM.
    Returns how many sandboxes run."""

    def observe():
        metrics = daemon.settle()
        listing = daemon.host.attempt(
            f"cd {daemon.data_dir}/slots; ls | wc -l; "
            "find . -path '*/vm/*' -printf '%h\\n' | sort -u | wc -l; "
            f"ls -d {daemon.cgroup_folders('slot-*')} | sed 's,.*/,,' | sort -u | wc -l; "
            f"cat {daemon.process_lists()} | sort -u | wc -l"
        )
        # A spare may have been built between the two looks.
        return (metrics, listing) if daemon.metrics()["slots"] == metrics["slots"] else None

    metrics, listing = wait_for("a steady pool", observe)
    slots, vms = int(metrics["slots"]), int(metrics["sandboxes"] + metrics["standbys"])
    vms += int(metrics["browsers"]) if daemon.has_browser_vms else 0
    assert [int(count) for count in listing.stdout.split()] == [slots, vms, slots, slots]
    return metrics["sandboxes"]


def assert_no_snapshot_left(daemon):
    """For a daemon whose sandboxes and snapshots have all been deleted."""
    script = "find snapshots pool -type f"
    wait_for("the snapshots' files to go", lambda: list_in_data_folders(daemon, script) == [])


def assert_no_build_left(daemon):
    """For a daemon whose templates have been deleted, and whose cache has been emptied."""

    def are_gone():
        captured = {build for (build,) in daemon.query("SELECT build_id FROM baked_templates")}
        found = list_in_data_folders(daemon, "ls templates && find builds -mindepth 2")
        return found is not None and set(found) == captured

    wait_for("the builds' files to go", are_gone)
    assert_slots_match(daemon, sandboxes=0)
    assert_no_snapshot_left(daemon)


def assert_nothing_left(daemon):
    """For a daemon that has been stopped."""
    for node in daemon.nodes:
        cgroups = f"find /sys/fs/cgroup -ignore_readdir_race -maxdepth 2 -name '{node.cgroup}*'"
        assert node.host.run(f"{cgroups} && ls -A {node.data_dir}/slots") == ""
        assert f"{node.data_dir}/" not in node.host.read("/proc/mounts")


def list_in_data_folders(daemon, script):
    """The words that it prints in all nodes' folders, or None if it fails, as `find` does when a
    folder is being removed."""
    runs = [daemon.host.attempt(f"cd {node.data_dir} && {script}") for node in daemon.nodes]
    if errors := "".join(run.stderr for run in runs if run.returncode):
        print(errors, end="")
        return None
    return "".join(run.stdout for run in runs).split()
