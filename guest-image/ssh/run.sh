#!/bin/sh
# Runs the OpenSSH program of its own name with our libraries, since the image's may be any.
here=${0%/*}
exec "$here/lib/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$here/lib" \
    --preload libnss_wrapper.so "$here/bin/${0##*/}" "$@"
