# Installs packages, by their names in Debian, with whichever package manager the image has.
install_packages() {
    if command -v apt-get >/dev/null; then
        export DEBIAN_FRONTEND=noninteractive
        apt-get -qq -o Acquire::Retries=0 update && apt-get -qq --no-install-recommends install "$@" >/dev/null
    elif command -v apk >/dev/null; then
        apk add --quiet --no-cache "$@"
    elif command -v dnf >/dev/null; then
        dnf -qy install $(echo "$@" | sed 's/procps/procps-ng/; s/iproute2/iproute/')
    else
        false
    fi
}
