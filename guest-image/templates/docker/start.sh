#!/bin/sh
# Starts Docker's engine unless it runs, and returns once it answers. Its log is /var/log/docker.log.
set -eu
[ "$(id -u)" = 0 ] || exec sudo "$0"

# Starts the daemon $1 unless it runs, and waits until the command $2 succeeds.
start() {
    daemon=$1 check=$2
    shift 2
    pgrep -x "$daemon" >/dev/null || setsid -f "$daemon" "$@" </dev/null >>/var/log/docker.log 2>&1
    until $check; do
        sleep 0.5
        if ! pgrep -x "$daemon" >/dev/null; then
            tail -n 20 /var/log/docker.log >&2
            exit 1
        fi
    done
}

# /run is on the disk, and the daemons must not find the state of an earlier boot there.
for folder in /run/containerd /run/docker; do
    mountpoint -q "$folder" || mount -t tmpfs -o mode=755,X-mount.mkdir tmpfs "$folder"
done
# What is loaded before a template is saved is shared among its sandboxes.
modprobe --all br_netfilter veth xt_nat xt_tcpudp

# dockerd would start containerd itself, but gives up on it after 15 seconds, which a busy or
# emulated host may need.
socket=/run/containerd/containerd.sock
start containerd "test -S $socket" --config /usr/share/sandboxd/containerd.toml
start dockerd 'curl -sfo /dev/null --unix-socket /run/docker.sock http://docker/_ping' \
    --containerd "$socket" --pidfile /run/docker/dockerd.pid
