#!/bin/sh
# Serves noVNC's pages, and passes their WebSocket on to a VNC server. It takes the options that E2B's SDK gives.
set -eu
vnc=localhost:5900 listen=6080 web=/opt/noVNC
while [ $# -gt 0 ]; do
    case $1 in
    --vnc) vnc=$2 ;;
    --listen) listen=$2 ;;
    --web) web=$2 ;;
    *) echo "novnc_proxy takes --vnc, --listen and --web, and not $1" >&2; exit 2 ;;
    esac
    shift 2
done
exec /usr/bin/python3 -m websockify --web "$web" "$listen" "$vnc"
