"""What must hold after every test."""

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
    assert [int(count) for count in listing.stdout.split()] == [slots, vms, slots, slots]
    return metrics["sandboxes"]


def assert_no_snapshot_left(daemon):
    """For a daemon whose sandboxes and snapshots have all been deleted."""
    folders = (f"{it.data_dir}/snapshots {it.data_dir}/pool" for it in daemon.nodes)
    script = f"find {' '.join(folders)} -type f"
    wait_for("the snapshots' files to go", lambda: daemon.host.attempt(script).stdout == "")


def assert_no_build_left(daemon):
    """For a daemon whose templates have been deleted, and whose cache has been emptied."""

    def are_gone():
        baked = {build for (build,) in daemon.query("SELECT build_id FROM baked_templates")}
        script = "cd {}; ls templates; find builds -mindepth 2"
        found = (daemon.host.attempt(script.format(it.data_dir)).stdout for it in daemon.nodes)
        return set("".join(found).split()) == baked

    wait_for("the builds' files to go", are_gone)
    assert_slots_match(daemon, sandboxes=0)
    assert_no_snapshot_left(daemon)


def assert_nothing_left(daemon):
    """For a daemon that has been stopped."""
    for node in daemon.nodes:
        left = node.host.attempt(
            f"ls -d /sys/fs/cgroup/{{,*/}}{node.cgroup}* {node.data_dir}/slots/*; "
            f"grep {node.data_dir}/ /proc/mounts"
        )
        assert left.stdout == ""
