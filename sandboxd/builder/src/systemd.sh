# Readies an image to boot systemd.
set -eu

has_systemd() { [ -x /usr/lib/systemd/systemd ] || [ -x /lib/systemd/systemd ]; }
missing=
has_systemd || missing='systemd dbus'
# Without it, the unit that loads modules fails.
command -v kmod >/dev/null || missing="$missing kmod"
[ -z "$missing" ] || install_packages $missing || true
has_systemd || { echo 'The image lacks systemd, and its package manager could not install it.' && exit 1; }
# Images for Docker have this file, which keeps a package from starting its service.
rm -f /usr/sbin/policy-rc.d
