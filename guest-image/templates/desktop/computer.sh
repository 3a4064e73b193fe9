#!/bin/bash
# Does one thing on the desktop, and then prints its screen as a JPEG in base64. The agents'
# `computer` tool and the dashboard run it.
#
#     sandboxd-computer [--person] ACTION [X Y TEXT AMOUNT]
#
# A call with --person prints nothing, and takes the desktop over: other calls then wait, until the
# action hand_back, or until the person has been silent for 15 seconds. The action watch never waits.
# For half a minute, it prints a line with the screen whenever that has changed.
set -eu
export DISPLAY=${DISPLAY:-:0}
taken=/tmp/.desktop-taken-over
fail() { echo "$1" >&2; exit 1; }

is_person=false
if [ "${1-}" = --person ]; then
    shift
    is_person=true
    touch "$taken"
elif [ "${1-}" != watch ]; then
    while [ -n "$(find "$taken" -newermt '-15 seconds' 2>/dev/null)" ]; do
        [ "$SECONDS" -lt 120 ] || fail "a person has taken over the desktop; try again when they are done"
        sleep 0.5
    done
fi
action=${1-} x=${2:-0} y=${3:-0} text=${4-${COMPUTER_TEXT-}} amount=${5:-3}
size=$(xdotool getdisplaygeometry 2>/dev/null) || fail "the desktop is not running; start-desktop starts it"
[ "$x" -lt "${size% *}" ] && [ "$y" -lt "${size#* }" ] || fail "($x, $y) is off the screen, which has ${size/ /x} pixels"

at() { xdotool mousemove "$x" "$y" "$@"; }
screen() { scrot --pointer --quality 80 --format jpg - | base64 --wrap=0; }

case $action in
screenshot) screen; exit ;;
watch)
    shown=
    while [ "$SECONDS" -lt 30 ]; do
        picture=$(screen)
        [ "$picture" = "$shown" ] || echo "$picture"
        shown=$picture
        sleep 0.2
    done
    exit
    ;;
keep) ;;
hand_back) rm -f "$taken" ;;
wait) sleep "$amount" ;;
move) at ;;
click) at click 1 ;;
middle_click) at click 2 ;;
right_click) at click 3 ;;
double_click) at click --repeat 2 1 ;;
drag) xdotool mousedown 1 sleep 0.1 mousemove_relative 1 1 sleep 0.1 mousemove "$x" "$y" sleep 0.1 mouseup 1 ;;
scroll)
    declare -A buttons=([up]=4 [down]=5 [left]=6 [right]=7)
    [[ $text =~ ^(up|down|left|right)$ ]] || fail "scroll takes up, down, left or right as its text"
    at click --repeat "$amount" "${buttons[$text]}"
    ;;
type) printf %s "$text" | xdotool type --file - ;;
key)
    read -ra names <<< "$text"
    [ ${#names[@]} -gt 0 ] || fail "key takes the name of a key as its text"
    # One at a time, since xdotool may take a further word for a command. It only warns of a name that it doesn't know.
    for name in "${names[@]}"; do
        complaint=$(xdotool key -- "$name" 2>&1) && [ -z "$complaint" ] ||
            fail "there is no key '$name'; use X11's names, as in Return, Escape, Page_Down or ctrl+s"
    done
    ;;
*) fail "there is no action '$action'" ;;
esac

# Programs need a moment to draw what has changed.
$is_person || { sleep 0.7; screen; }
