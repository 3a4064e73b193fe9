# Starts an SSH session's shell with the sandbox's variables, which sshd has dropped. They are in
# the file $1.
. "$1"
[ -x "$SHELL" ] || SHELL=/bin/sh
case ${SHELL##*/} in nologin | false) SHELL=/bin/sh ;; esac
if [ -z "${SSH_ORIGINAL_COMMAND-}" ]; then
    exec "$SHELL" -l
fi
set -- "$SSH_ORIGINAL_COMMAND"
unset SSH_ORIGINAL_COMMAND
exec "$SHELL" -c "$1"
