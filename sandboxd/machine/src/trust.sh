# Adds $AUTHORITY to each list of authorities that the guest has, and writes $PROFILE.
set -e
PATH=$PATH:/usr/bin:/bin:/usr/sbin
umask 022
if [ ! -s "$BUNDLE" ]; then
    mkdir -p "${BUNDLE%/*}"
    [ -s /etc/pki/tls/certs/ca-bundle.crt ]
    cat /etc/pki/tls/certs/ca-bundle.crt >"$BUNDLE"
fi
# Its last line of base64 may be short, but the one before is part of its signature.
mark=${AUTHORITY%?-----END*}
mark=${mark%
*}
mark=${mark##*
}
for list in "$BUNDLE" /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/cert.pem /etc/ssl/ca-bundle.pem \
    "$SSL_CERT_FILE" "$REQUESTS_CA_BUNDLE" "$NODE_EXTRA_CA_CERTS" "$AWS_CA_BUNDLE" \
    "$CURL_CA_BUNDLE" "$GIT_SSL_CAINFO"; do
    case $seen in *"|$list|"*) continue ;; esac
    seen="$seen|$list|"
    if [ -f "$list" ] && ! grep -qF -e "$mark" "$list"; then
        printf '\n%s' "$AUTHORITY" >>"$list"
    fi
done
# From here, it gets into the lists again when a package rebuilds them.
for folder in /usr/local/share/ca-certificates /etc/pki/ca-trust/source/anchors; do
    if [ -d "$folder" ]; then
        printf %s "$AUTHORITY" >"$folder/sandboxd-egress.crt"
    fi
done
# Docker's engine reads those lists only once, but a registry's own folder at each use.
if command -v dockerd >/dev/null; then
    for host in $HOSTS; do
        mkdir -p "/etc/docker/certs.d/$host"
        printf %s "$AUTHORITY" >"/etc/docker/certs.d/$host/sandboxd-egress.crt"
    done
fi
profile=/etc/profile.d/sandboxd-egress.sh
if [ -n "$PROFILE" ] || [ -s $profile ]; then
    mkdir -p ${profile%/*}
    printf %s "$PROFILE" >$profile
fi
