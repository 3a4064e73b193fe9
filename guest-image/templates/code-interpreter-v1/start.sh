#!/bin/sh
# Keeps the interpreter's server running. Its kernels run as root, as E2B's do.
[ "$(id -u)" = 0 ] || exec sudo --preserve-env env "PATH=$PATH" "$0"
export HOME=/root NODE_PATH="${NODE_PATH:+$NODE_PATH:}/usr/local/lib/node_modules"
cd /opt/sandboxd
while :; do
    /usr/bin/python3 -m interpreter
    sleep 1
done
