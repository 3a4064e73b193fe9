# Carries a shell's folder, variables, functions and umask over to the next bash that runs this.
# `__state` names the file that keeps them. Options such as `set -e` end with their script.

# The agents' tools pass this script in a variable, which their commands need not see.
unset __prelude

# Only what differs from these is kept, so the sandbox's own variables can still change.
declare -A __initial=()
for __name in $(compgen -v); do
    __initial[$__name]=${!__name-}
done

__describe_state() {
    local IFS=$'\n' __name
    printf '__enter %q\n' "$PWD"
    umask -p
    for __name in $(compgen -v); do
        case $__name in
        __* | _ | BASH* | COMP_* | DIRSTACK | EPOCH* | FUNCNAME | GROUPS | HISTCMD | IFS | LINENO | \
            OPTIND | PIPESTATUS | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM) ;;
        *) [[ ${__initial[$__name]+set} && ${__initial[$__name]} == "${!__name}" ]] ||
            declare -p "$__name" ;;
        esac
    done
    for __name in "${!__initial[@]}"; do
        [[ $__name == __* || ${!__name+set} ]] || [[ -z ${__initial[$__name]} ]] ||
            echo "unset $__name"
    done
    for __name in $(compgen -A function); do
        [[ $__name == __* ]] || declare -f "$__name"
    done
}

# It returns the status that it found. A script that changed nothing writes nothing, so it doesn't
# undo what another has saved meanwhile.
__save_state() {
    local __status=$? __now
    set +eux
    trap - ERR DEBUG
    __now=$(__describe_state)
    if [[ $__now != "$__loaded" ]]; then
        __loaded=$__now
        (umask 077 && printf '%s\n' "$__now" >|"$__state.$$" && command -p mv -f "$__state.$$" "$__state")
    fi
    return $__status
}

# A shell whose folder has been deleted stays in it. Anywhere else, `rm *` would do harm.
__enter() {
    local gone
    builtin cd -- "$1" 2>/dev/null && return
    gone=$(command -p mktemp -d) && builtin cd "$gone" && command -p rmdir "$gone"
    PWD=$1 __is_gone=yes
}

if [[ -O $__state ]]; then
    # A function can't be read without this if it has such a pattern.
    shopt -s extglob
    { . "$__state"; } 2>/dev/null
    shopt -u extglob
    [[ -z ${__is_gone-} ]] || echo "[The working folder $PWD no longer exists; leave it with cd.]" >&2
fi
__loaded=$(__describe_state)
trap '{ __save_state; } 2>/dev/null' EXIT
