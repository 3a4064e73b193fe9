#!/bin/bash
# Buildah runs each RUN through this. It adds the operator's variables, where the step has none of
# their names. Buildah's own flag for variables would put them in the image.
set -eu
if [ "${1-} ${2-}" = 'create --bundle' ] && [ "$(<"${0%/*}/env.json")" != '[]' ]; then
    add='.process.env |= ($env[0] + . | reverse | unique_by(split("=")[0]))'
    jq --slurpfile env "${0%/*}/env.json" "$add" "$3/config.json" >"$3/config.new"
    mv "$3/config.new" "$3/config.json"
fi
exec crun --cgroup-manager=disabled "$@"
