#!/bin/sh
# Stands in for xdpyinfo. E2B's SDK uses that to wait for its Xvfb, so the display that is about to be replaced must not answer.
while pgrep -f '^(/bin/sh /usr/local/bin/|/bin/bash -l -c )Xvfb :0 [^;&|]*$' >/dev/null; do sleep 0.05; done
exec /usr/bin/xdpyinfo "$@"
