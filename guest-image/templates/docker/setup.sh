# Fills /layer with what `docker` has over `base`. Runs inside a copy of `base`, as root, with this
# folder in /recipe, and the files of `packages` and of all that they need in /packages.
set -eu

cd /packages
find usr ! -type d ! -path 'usr/share/man/*' ! -path 'usr/share/locale/*' \
    \( ! -path 'usr/share/doc/*' -o -name copyright \) |
    while IFS= read -r file; do
        [ -e "/$file" ] || [ -L "/$file" ] || printf '%s\n' "$file"
    done | rsync --archive --files-from=- . /layer

# The packages' own scripts would do these two things.
for name in {iptables,ip6tables}{,-restore,-save}; do
    ln -s xtables-nft-multi "/layer/usr/sbin/$name"
done
groupadd --system --users user docker
mkdir /layer/etc
cp -a /etc/{group,gshadow} /layer/etc

install -D /recipe/start.sh /layer/usr/bin/start-docker
# Only Kubernetes needs this plugin, which keeps timers running.
mkdir -p /layer/usr/share/sandboxd
cat > /layer/usr/share/sandboxd/containerd.toml <<'END'
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri"]
END
