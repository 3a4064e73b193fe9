# Installs packages, by their names in Debian, with whichever package manager the image has.
has_program() { command -v "$1" >/dev/null; }

install_packages() {
    if has_program apt-get; then
        export DEBIAN_FRONTEND=noninteractive
        apt-get -qq -o Acquire::Retries=0 update && apt-get -qq --no-install-recommends install "$@" >/dev/null
    elif has_program apk; then
        apk add --quiet --no-cache "$@"
    elif has_program pacman; then
        # Arch supports no partial upgrade.
        pacman -Syuq --noconfirm --needed $(echo "$@" | sed 's/procps/procps-ng/; s/openssh-client/openssh/')
    else
        set -- $(echo "$@" | sed 's/procps/procps-ng/; s/iproute2/iproute/; s/openssh-client/&s/')
        if has_program dnf; then
            dnf -qy --setopt=strict=0 install "$@"
        elif has_program microdnf; then
            microdnf -y install "$@"
        else
            has_program yum && yum -qy install "$@"
        fi
    fi
}
