"""A Chromium on this machine's network, for pages that the daemon serves."""

import contextlib

from playwright.sync_api import sync_playwright

from devtools.host import images


@contextlib.contextmanager
def local_chromium(scratch):
    """It is the pool's own build, and can resolve no name but those of sandboxes."""
    root, launcher = images("--browser").entries[-1], scratch / "chromium"
    launcher.write_text(f"""#!/bin/sh
exec unshare --mount sh -ec 'cd {root}; mount -t tmpfs tmp tmp; mount --rbind /dev dev
    mount --rbind /proc proc; exec chroot . /usr/lib/chromium/chromium-headless-shell "$@"' sh "$@"
""")
    launcher.chmod(0o755)
    with sync_playwright() as playwright:
        rules = "MAP *.sbx.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        flags = [f"--host-resolver-rules={rules}"]
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/tmp"}
        yield playwright.chromium.launch(executable_path=launcher, args=flags, env=env)
