#!/bin/sh
# Serves one SSH connection on stdin and stdout, as the user that runs it. $1 is the login name.
#
# Whoever can start a command in the sandbox needs no further proof. So sshd gets a list of
# accounts of its own, through nss_wrapper, in which that login has no password.
set -eu
here=${0%/*}
state=$(mktemp -d /dev/shm/ssh.XXXXXX)
trap 'rm -rf "$state"' EXIT
trap exit HUP TERM
export -p >"$state/env"

uid=$(id -u) gid=$(id -g)
printf '%s\n' "$1::$uid:$gid::$HOME:/bin/sh" 'sshd:*:65534:65534::/:/bin/false' >"$state/passwd"
printf '%s\n' "$1::1:0:99999:7:::" >"$state/shadow"
printf '%s\n' 'tty:x:5:' >"$state/group"
export NSS_WRAPPER_PASSWD="$state/passwd" NSS_WRAPPER_SHADOW="$state/shadow"
export NSS_WRAPPER_GROUP="$state/group"
[ "$uid" != 0 ] || mkdir -p /run/sshd

cat >"$state/config" <<END
HostKey $state/key
SshdSessionPath $here/sshd-session
SshdAuthPath $here/sshd-auth
Subsystem sftp $here/sftp-server
ForceCommand exec /bin/sh $here/session $state/env
PermitEmptyPasswords yes
PermitRootLogin yes
AcceptEnv COLORTERM GIT_PROTOCOL NO_COLOR
PrintLastLog no
PrintMotd no
LogLevel FATAL
# A client that has vanished is noticed after half an hour.
ClientAliveInterval 600
END
"$here/ssh-keygen" -q -t ed25519 -N '' -C '' -f "$state/key" </dev/null
"$here/sshd" -i -e -f "$state/config"
