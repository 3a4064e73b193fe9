# Turns a fresh Debian tree into the `base` template. Runs inside that tree, as root.
set -eu

useradd --create-home --uid 1000 --shell /bin/bash --groups sudo user
chmod 755 /home/user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# As on E2B, `user` installs packages system-wide with no sudo and no venv. The setting lives in
# pip.conf because an upgrade of Python would bring a deleted EXTERNALLY-MANAGED marker back.
cat > /etc/pip.conf <<'END'
[global]
break-system-packages = true
root-user-action = ignore
disable-pip-version-check = true
END
# Debian has no uv, so it comes from its makers' wheel.
echo 'uv==0.14.0 --hash=sha256:db600d1278ae358b79cad74f956e1e147a9d234303dbf67c2749bb9f0446bb66' |
    pip install --quiet --no-cache-dir --no-compile --only-binary :all: --require-hashes \
        --cert /host-certificates --requirement /dev/stdin
rm /host-certificates
mkdir /etc/uv
printf '[pip]\nbreak-system-packages = true\n' > /etc/uv/uv.toml

# Git refuses to commit until it knows an author. A user's own settings take precedence.
git config --system user.name 'Sandbox user'
git config --system user.email user@sandbox.invalid
git config --system init.defaultBranch master

mkdir -p /code /usr/local/lib/node_modules \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
chmod -R a+rwX /code /usr/local

# Every command runs in a login shell. Debian's profile would drop the caller's PATH, and it
# starts two programs to do so.
cat > /etc/profile <<'END'
if [ -n "${PS1-}" ] && [ -n "${BASH-}" ] && [ -f /etc/bash.bashrc ]; then
    . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then
        . "$script"
    fi
done
unset script
END

# The agent is init, and takes the signals that BusyBox's does. The command then waits, so that
# whatever its caller does next happens after the boot.
cat > /usr/local/sbin/shutdown <<'END'
#!/bin/sh
name=${0##*/}
case $name in reboot) signal=TERM ;; *) signal=USR2 ;; esac
for word; do
    case $word in
    -r | --reboot) signal=TERM ;;
    -f | --force | -h | -H | -p | -P | --halt | --poweroff | now | +0) ;;
    *) echo "$name: only an immediate reboot or poweroff is supported, not '$word'" >&2 && exit 2 ;;
    esac
done
[ "$(id -u)" = 0 ] || { echo "$name: this takes root; use sudo" >&2 && exit 1; }
if [ -d /run/systemd/system ] && [ -S /run/systemd/private ]; then
    [ "$signal" = TERM ] && verb=reboot || verb=poweroff
    systemctl "$verb" && exec sleep 60
fi
kill -s "$signal" 1 && exec sleep 60
END
chmod 755 /usr/local/sbin/shutdown
for name in reboot poweroff halt; do
    ln -s shutdown "/usr/local/sbin/$name"
done

# The bootstrap copies these from the build host, or fills them with its mirror.
rm -f /etc/apt/sources.list /etc/apt/sources.list.d/* \
    /etc/dpkg/dpkg.cfg.d/99mmdebstrap /etc/resolv.conf /etc/hostname /etc/machine-id
cp /usr/share/doc/apt/examples/debian.sources /etc/apt/sources.list.d/
touch /etc/resolv.conf /etc/hostname /etc/machine-id
printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' > /etc/hosts

find /usr/share/doc -type f ! -name copyright -delete
rm -rf /usr/share/man/*/* /usr/share/info/* /usr/share/locale/*/
rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old /etc/shadow- /etc/passwd- /etc/group- /etc/gshadow-

# Bytecode names its source's time, so sources get the time that they will have in the image
# first. Without valid bytecode every sandbox would compile, and hold, a copy of its own.
find /usr -name __pycache__ -prune -exec rm -rf {} +
find /usr /etc -name '*.py' -newermt "@$SOURCE_DATE_EPOCH" \
    -exec touch --no-dereference --date="@$SOURCE_DATE_EPOCH" {} +
PYTHONHASHSEED=0 python3 -B -m compileall -qq --invalidation-mode timestamp /usr/lib/python3* \
    /usr/local/lib/python3*
