# Prints a NUL and the folder in which the next call of the agents' shell would start.
# The first line of the file that `__state` names enters that folder.
__enter() { PWD=$1; }
[[ ! -O $__state ]] || eval "$(command -p head -n 1 "$__state")"
printf '\0%s' "$PWD"
