#!/usr/bin/env bash
# Usage: deb.sh BINARY FOLDER. Packs that sandboxd as a .deb in the folder, and prints its path.
set -euo pipefail
binary=$(realpath "$1") here=$(dirname "$(realpath "$0")")
mkdir -p "$2"
version=$("$binary" --version | cut -d' ' -f2)
deb=$(realpath "$2")/sandboxd_${version}_amd64.deb
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
umask 022
mkdir "$scratch/root" "$scratch/debian"
cd "$scratch/root"

put() { install -Dm644 /dev/stdin "$1"; }
install -Ds "$binary" usr/bin/sandboxd
put etc/sandboxd/config.toml <"$here/config.toml"
put lib/systemd/system/sandboxd.service <"$here/sandboxd.service"
(cat "$here/../LICENSE" && echo && cat "$here/../sandboxd/server/dashboard/licenses.txt") |
    put usr/share/doc/sandboxd/copyright
# The manual, and all that it links to.
(cd "$here/.." && cp -r --parents --no-preserve=mode -t "$scratch/root/usr/share/doc/sandboxd" \
    README.md CHANGELOG.md LICENSE docs examples/*.py examples/harbor-task hypervisor-patches packaging/config.toml \
    packaging/compose.yaml packaging/chart/values.yaml bench/agents/traces.toml sdk-python/src/sandboxd/_errors.py)
"$binary" completions bash | put usr/share/bash-completion/completions/sandboxd
"$binary" completions zsh | put usr/share/zsh/vendor-completions/_sandboxd
"$binary" completions fish | put usr/share/fish/vendor_completions.d/sandboxd.fish

# dpkg-shlibdeps insists on a source package's control file.
libraries=$(cd .. && touch debian/control && dpkg-shlibdeps -O "$binary" | cut -d= -f2-)
sed "s/@VERSION@/$version/; s/@SIZE@/$(du -sk . | cut -f1)/; s/@LIBRARIES@/$libraries/" \
    "$here/debian/control" | put DEBIAN/control
put DEBIAN/conffiles <"$here/debian/conffiles"
install "$here"/debian/{postinst,prerm,postrm} DEBIAN/
dpkg-deb --root-owner-group -Zgzip --build . "$deb" >/dev/null
echo "$deb"
