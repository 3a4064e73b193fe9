# Adds an account unless it is there. An image may have no tool for that, so this needs few.
has_line() {
    [ -e "$1" ] || return
    while IFS=: read -r name _ number _; do
        [ "$name" = "$2" ] || [ "$number" = "$2" ] && return
    done <"$1"
    false
}

add_account() {
    has_line /etc/passwd "$1" && return
    id=1000
    while has_line /etc/passwd $id || has_line /etc/group $id; do id=$((id + 1)); done
    echo "$1:x:$id:$id::/home/$1:/bin/bash" >>/etc/passwd
    has_line /etc/group "$1" || echo "$1:x:$id:" >>/etc/group
    [ ! -e /etc/shadow ] || echo "$1:*:20000:0:99999:7:::" >>/etc/shadow
    mkdir -p "/home/$1"
    [ ! -d /etc/skel ] || cp -R /etc/skel/. "/home/$1"
    [ -e "/home/$1/.bashrc" ] || : >"/home/$1/.bashrc"
    chown -R $id:$id "/home/$1"
}
