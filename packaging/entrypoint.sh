#!/bin/bash
# The image's first process. It runs `sandboxd serve` with its arguments, and does for it what
# systemd does on a server.
set -euo pipefail
cgroups=/sys/fs/cgroup

# Makes the container's cgroup the root of all that the daemon sees, so that its sandboxes count
# against the container's limits and end with it.
if [ -z "${SANDBOXD_CGROUP_IS_OWN-}" ]; then
    if [ ! -w $cgroups/cgroup.subtree_control ]; then
        echo "error: sandboxd needs a privileged container, on a host with cgroup v2" >&2
        exit 1
    fi
    SANDBOXD_CGROUP_IS_OWN=1 exec unshare --cgroup "$0" "$@"
fi
umount --lazy $cgroups
mount -t cgroup2 cgroup2 $cgroups
# A cgroup whose children have limits may have no process of its own.
mkdir -p $cgroups/daemon
echo 0 >$cgroups/daemon/cgroup.procs
echo "+memory +cpu +pids" >$cgroups/cgroup.subtree_control
# Kubernetes has the kernel kill a whole container where one process would do.
echo 0 >$cgroups/memory.oom.group

# The container's end would kill every VM, so a daemon that has crashed is started again here, and
# adopts them. One that fails at once ends the container.
is_stopping=
trap 'is_stopping=1; kill "$!" 2>/dev/null || true' TERM INT
while true; do
    SECONDS=0
    sandboxd serve "$@" &
    # A signal ends a wait, but leaves `ended` unset.
    until wait -n -p ended "$!" && status=0 || status=$?; [ -n "${ended-}" ]; do :; done
    if [ -n "$is_stopping" ] || [ "$status" = 0 ] || [ "$SECONDS" -lt 10 ]; then
        exit "$status"
    fi
    echo "sandboxd exited with $status, and starts again" >&2
done
