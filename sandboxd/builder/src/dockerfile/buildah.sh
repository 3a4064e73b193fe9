# Runs in Buildah's guest. $1 names one of the functions below, and $2 is the folder in memory that
# has the Dockerfile, its secrets and its images.
set -eu
exec 2>&1
action=$1 given=$2
shift 2
home=/var/lib/containers
export TMPDIR=$home/tmp

engine() {
    buildah --root $home/storage --runroot "$given/run" --cgroup-manager cgroupfs \
        --storage-driver overlay --storage-opt "overlay.imagestore=$given/images" "$@"
}

# The arguments go to Buildah. It leaves the image's config in $given/config.json, or else its own
# error in $given/error.
build() {
    # Buildah copies secrets to its containers' folders, and the disk is kept.
    mkdir -p "$TMPDIR" $home/context $home/storage/overlay-containers "$given/empty"
    mount -t tmpfs tmpfs $home/storage/overlay-containers
    trap 'rm -rf $home/context' EXIT
    if [ -e /dev/.sandboxd ]; then
        # This is a container. Steps get a new /proc, which must hide what this one does.
        while read -r _ _ _ _ path _; do
            [[ $path != /proc/* || $path = /proc/sys* ]] || set -- --security-opt "mask=$path" "$@"
        done </proc/self/mountinfo
    else
        set -- --cap-add MKNOD,NET_RAW "$@"
    fi
    local processes
    processes=$(ulimit -Hu)
    chmod +x "$given/runtime"
    cd "$given/empty"
    engine build --layers --format docker --pull=never --network host --cap-add AUDIT_WRITE \
        --runtime "$given/runtime" --shm-size 1g \
        --ulimit "nofile=$(ulimit -Sn):$(ulimit -Hn)" --ulimit "nproc=${processes/unlimited/-1}" \
        --file "$given/Dockerfile" --ignorefile /dev/null --iidfile "$given/id" \
        --logfile /dev/stdout "$@" $home/context 2>"$given/error" || {
        local status=$?
        [ -s "$given/error" ] || echo "Buildah ended with status $status" >"$given/error"
        return 0
    }
    : >"$given/error"
    engine inspect --type image --format '{{.Config}}' "$(<"$given/id")" >"$given/config.json"
}

# Writes the image's layers to $home/out, except for those whose digests are the arguments. It
# leaves the image's manifest in $given/manifest.json.
export_layers() {
    mkdir -p $home/out/blobs/sha256
    for digest; do : >"$home/out/blobs/sha256/$digest"; done
    # It uses gzip even if it is told not to compress.
    engine push --quiet --compression-level 0 --digestfile "$given/digest" "$(<"$given/id")" oci:$home/out
    cp "$home/out/blobs/$(tr : / <"$given/digest")" "$given/manifest.json"
}

$action "$@"
