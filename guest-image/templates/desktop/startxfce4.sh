#!/bin/sh
# Stands in for startxfce4, and does nothing on a display that has a session.
export XFCE_PANEL_MIGRATE_DEFAULT=1
if [ "${DISPLAY-}" != :0 ]; then
    # A bus has room for one session.
    exec dbus-run-session /usr/bin/startxfce4 "$@"
fi
for session in $(pgrep -x xfce4-session); do
    ! grep -qszx 'DISPLAY=:0\(\.0\)\?' "/proc/$session/environ" || exit 0
done
exec /usr/bin/startxfce4 "$@"
