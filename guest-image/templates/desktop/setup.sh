# Fills /layer with what `desktop` has over `base`. Runs inside a copy of `base`, as root, with this
# folder in /recipe, and the files of `packages` and of all that they need in /packages.
set -eu

list() { (cd / && find etc opt usr var/cache var/lib | sort); }
list > /recipe/before

# Of the Python packages that noVNC's has as dependencies, it needs only websockify.
cd /packages
find usr/lib/python3/dist-packages -mindepth 1 -maxdepth 1 ! -name 'websockify*' -exec rm -r {} +
rm -rf etc/apt etc/dpkg usr/share/{locale,man,help} $(grep -lIs '^#!/usr/bin/python3' usr/bin/*)
find usr/share/doc ! -type d ! -name copyright -delete
rsync --archive --ignore-existing --keep-dirlinks --omit-dir-times etc usr /

# The packages' own scripts would do these things.
libraries=/usr/lib/x86_64-linux-gnu
ldconfig
glib-compile-schemas /usr/share/glib-2.0/schemas
"$libraries/gdk-pixbuf-2.0/gdk-pixbuf-query-loaders" --update-cache
update-mime-database /usr/share/mime
update-desktop-database
for theme in /usr/share/icons/*/index.theme; do
    gtk-update-icon-cache --quiet "${theme%/*}"
done
fc-cache --system-only
ln -s xfce4-terminal.wrapper /usr/bin/x-terminal-emulator
ln -s firefox-esr /usr/bin/x-www-browser

install /recipe/start.sh /usr/bin/start-desktop
install /recipe/computer.sh /usr/bin/sandboxd-computer
# E2B's SDK starts a desktop in each new sandbox. These let it find the one that runs.
install /recipe/xvfb.sh /usr/local/bin/Xvfb
install /recipe/xdpyinfo.sh /usr/local/bin/xdpyinfo
install /recipe/startxfce4.sh /usr/local/bin/startxfce4
mkdir -p /opt/noVNC
cp -rL /usr/share/novnc/. /opt/noVNC
ln -sf vnc.html /opt/noVNC/index.html
install -D /recipe/novnc_proxy.sh /opt/noVNC/utils/novnc_proxy

cat > /etc/xdg/mimeapps.list <<'END'
[Default Applications]
inode/directory=thunar.desktop
text/plain=org.xfce.mousepad.desktop
text/html=firefox-esr.desktop
application/pdf=firefox-esr.desktop
x-scheme-handler/http=firefox-esr.desktop
x-scheme-handler/https=firefox-esr.desktop
END
# Shadows cost CPU, and hide nothing that a model needs.
cat > /etc/xdg/xfce4/xfconf/xfce-perchannel-xml/xfwm4.xml <<'END'
<channel name="xfwm4" version="1.0">
  <property name="general" type="empty"><property name="use_compositing" type="bool" value="false"/></property>
</channel>
END
# Each clone would have the same agent, with the same random numbers.
sed -i 's,</channel>,<property name="startup" type="empty"><property name="ssh-agent" type="empty"><property name="enabled" type="bool" value="false"/></property></property>&,' \
    /etc/xdg/xfce4/xfconf/xfce-perchannel-xml/xfce4-session.xml
mkdir -p /etc/firefox/policies
cat > /etc/firefox/policies/policies.json <<'END'
{"policies": {"DisableTelemetry": true, "OverrideFirstRunPage": "", "DontCheckDefaultBrowser": true, "SkipTermsOfUse": true}}
END

{ list | comm -13 /recipe/before -; echo etc/ld.so.cache; } | rsync --archive --hard-links --files-from=- / /layer
