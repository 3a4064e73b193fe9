#!/bin/sh
# Starts the desktop on the display :0 unless it runs, and returns once it is up. Its log is /tmp/desktop.log.
set -eu
[ "$(id -un)" = user ] || exec sudo --set-home --user=user "$0" "$@"
export DISPLAY=:0 DBUS_SESSION_BUS_ADDRESS=unix:abstract=sandboxd-desktop LANG=C.UTF-8 NO_AT_BRIDGE=1
cd

is_up() {
    xdotool search --onlyvisible --class xfdesktop && xdotool search --onlyvisible --class xfce4-panel
} >/dev/null 2>&1
# Its programs must also have finished starting, or each clone of a template would do the rest.
ticks() { pgrep -u user 'xf|Thunar|wrapper|Xvfb' | sed 's,.*,/proc/&/stat,' | xargs cat | awk '{ sum += $14 + $15 } END { print sum }'; }
if [ "${1-}" = --check ]; then
    is_up
    before=$(ticks)
    sleep 2
    exec test $(($(ticks) - before)) -le 4
fi

# Waits for the command $2, for as long as the process $1 lives.
wait_for() {
    until $2 >/dev/null 2>&1; do
        sleep 0.5
        pgrep -x "$1" >/dev/null || { tail -n 20 /tmp/desktop.log >&2; exit 1; }
    done
}
spawn() { setsid -f "$@" </dev/null >>/tmp/desktop.log 2>&1; }

# Its address is fixed, since the usual way to find a bus depends on the machine id, which each sandbox has anew.
pgrep -fx "dbus-daemon --session .*" >/dev/null || spawn dbus-daemon --session --address="$DBUS_SESSION_BUS_ADDRESS"
if ! pgrep -x Xvfb >/dev/null; then
    rm -f /tmp/.X0-lock
    spawn /usr/bin/Xvfb :0 -ac -screen 0 1024x768x24 -retro -dpi 96 -nolisten tcp -nolisten unix
fi
wait_for Xvfb /usr/bin/xdpyinfo
spawn /usr/local/bin/startxfce4
wait_for Xvfb is_up
