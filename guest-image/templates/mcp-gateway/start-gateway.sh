#!/bin/sh
# Keeps the gateway running, and Docker's engine if this is a VM. It returns at once if another
# copy of it does that already.
set -eu
[ "$(id -u)" = 0 ] || exec sudo "$0"
[ "${1-}" = --locked ] ||
    exec flock --nonblock --close --conflict-exit-code 0 /run/mcp-gateway.lock "$0" --locked

# Only a VM has its kernel's modules.
if [ -d "/lib/modules/$(uname -r)" ]; then
    start-docker
fi
mcp-gateway pull

mkdir -p /var/log/mcp-gateway/servers
cd /opt/sandboxd/mcp-gateway
while :; do
    /usr/bin/python3 -ES -m gateway </dev/null >>/var/log/mcp-gateway/gateway.log 2>&1 || sleep 1
done
