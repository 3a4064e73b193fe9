# Gives an image what E2B's clients count on. $1 is its working folder.
set -eu

missing=
for pair in bash:bash sudo:sudo curl:curl pgrep:procps ss:iproute2 git:git jq:jq socat:socat ssh:openssh-client; do
    has_program "${pair%:*}" || missing="$missing ${pair#*:}"
done
[ -e /etc/ssl/certs/ca-certificates.crt ] || missing="$missing ca-certificates"
[ -z "$missing" ] || install_packages $missing || echo "Going on without:$missing"

# Clients run every command with `/bin/bash -l -c`.
if [ ! -e /bin/bash ]; then
    printf '#!/bin/sh\nexec %s "$@"\n' "$(command -v bash || echo /bin/sh)" >/bin/bash
    chmod 755 /bin/bash
fi

has_line /etc/passwd root || echo 'root:x:0:0::/root:/bin/sh' >>/etc/passwd
has_line /etc/group root || echo 'root:x:0:' >>/etc/group
add_account user
mkdir -p /root /tmp /code /usr/local /etc/sudoers.d "$1"
chmod 1777 /tmp
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
# Folders alone, since a file whose mode changes is copied, and no longer shared.
chmod 777 /code /usr/local
! command -v find >/dev/null || find /usr/local -type d -exec chmod a+rwx {} +
