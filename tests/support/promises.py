"""What must hold after every test."""

from devtools.host import wait_for


def assert_slots_match(daemon, sandboxes):
    """Each slot has one folder, one cgroup and one process, and a disk only if it holds a VM."""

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
    slots, vms = int(metrics["slots"]), sandboxes + int(metrics["standbys"])
    assert metrics["sandboxes"] == sandboxes
    assert [int(count) for count in listing.stdout.split()] == [slots, vms, slots, slots]


def assert_no_snapshot_left(daemon):
    """For a daemon whose sandboxes and snapshots have all been deleted."""
    script = f"find {daemon.data_dir}/snapshots {daemon.data_dir}/pool -type f"
    wait_for("the snapshots' files to go", lambda: daemon.host.attempt(script).stdout == "")


def assert_no_build_left(daemon):
    """For a daemon whose templates have been deleted, and whose cache has been emptied."""
    script = (
        "import sqlite3, sys; "
        "print(*sqlite3.connect(sys.argv[1]).execute('SELECT COUNT(*) FROM templates').fetchone())"
    )
    check = (
        f"cd {daemon.data_dir}; "
        f'[ $(ls templates | wc -l) = $(python3 -Sc "{script}" sandboxd.db) ] '
        '&& [ -z "$(find builds -mindepth 2)" ]'
    )
    wait_for("the builds' files to go", lambda: daemon.host.attempt(check).returncode == 0)
    assert_slots_match(daemon, sandboxes=0)
    assert_no_snapshot_left(daemon)


def assert_nothing_left(daemon):
    """For a daemon that has been stopped."""
    left = daemon.host.attempt(
        f"ls -d {daemon.cgroup_folders()} {daemon.data_dir}/slots/*; "
        f"grep {daemon.data_dir}/ /proc/mounts"
    )
    assert left.stdout == ""
