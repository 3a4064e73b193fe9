#!/bin/sh
# Stands in for Xvfb. If the display :0 runs with these very options, it is left as it is. With
# others, such as another size, it is ended first, and its programs with it.
if [ "${1-}" = :0 ] && running=$(pgrep -f '^/usr/bin/Xvfb :0 '); then
    [ "$(ps -o args= -ww "$running")" != "/usr/bin/Xvfb $*" ] || exit 0
    pkill -KILL -x xfce4-session
    kill "$running"
    while [ -e "/proc/$running/cwd" ]; do sleep 0.05; done
fi
exec /usr/bin/Xvfb "$@"
