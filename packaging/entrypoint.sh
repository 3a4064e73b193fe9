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

# The container's end would kill every VM. So for as long as there are any, a daemon that has failed
# is started again here, and adopts them.
is_stopping= daemon=
stop() {
    is_stopping=1
    kill "$daemon" 2>/dev/null || true
}
trap stop TERM INT
while true; do
    sandboxd serve "$@" &
    daemon=$!
    # The signal has gone to an earlier daemon, and this one can pause only what it has adopted.
    if [ -n "$is_stopping" ]; then (sleep 10 && stop) & fi
    # A signal ends a wait, but leaves `ended` unset.
    until wait -n -p ended "$daemon" && status=0 || status=$?; [ -n "${ended-}" ]; do :; done
    if [ "$status" = 0 ] || ! grep -qs "populated 1" $cgroups/sandboxd-????????????/cgroup.events; then
        exit "$status"
    fi
    echo "sandboxd exited with $status, and starts again" >&2
    sleep 2
done
