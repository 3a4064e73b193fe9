"""Which daemon to call, and with which key."""

import json
import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from ._errors import AuthenticationError, UnreachableError

_USUAL_URL = "http://127.0.0.1:3000"
_USUAL_CONFIG = "/etc/sandboxd/config.toml"
_USUAL_DATA_DIR = "/var/lib/sandboxd"
FIX = 'run `eval "$(sudo sandboxd env)"` on its host, or set SANDBOXD_URL and SANDBOXD_API_KEY'


@dataclass(frozen=True)
class Daemon:
    """A daemon's URL and a team's API key. Pass one as `daemon` to choose the server."""

    url: str
    api_key: str = field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", self.url.strip().rstrip("/"))
        object.__setattr__(self, "api_key", self.api_key.strip())
        if not _is_url(self.url):
            raise UnreachableError(f"{self.url!r} is no URL of a daemon, such as {_USUAL_URL}")
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise AuthenticationError(f"the API key holds characters that no key has; {FIX}")

    @classmethod
    def find(cls) -> "Daemon":
        """Returns the daemon that `SANDBOXD_URL` and `SANDBOXD_API_KEY` name, or else the local
        one.

        Only root can read the local daemon's key, and that key is never sent to another URL.
        """
        url, key = os.environ.get("SANDBOXD_URL"), os.environ.get("SANDBOXD_API_KEY")
        if key:
            return cls(url or _USUAL_URL, key)
        if url:
            raise AuthenticationError(f"SANDBOXD_URL is set, but SANDBOXD_API_KEY is not; {FIX}")
        try:
            folder = _data_dir()
            url = json.loads((folder / "endpoint.json").read_bytes())["url"]
            return cls(url, (folder / "api-key").read_text())
        except (OSError, ValueError) as error:
            raise UnreachableError(f"no local daemon can be used ({error}); {FIX}") from None


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _data_dir() -> Path:
    if folder := os.environ.get("SANDBOXD_DATA_DIR"):
        return Path(folder)
    config = Path(os.environ.get("SANDBOXD_CONFIG") or _USUAL_CONFIG)
    settings = tomllib.loads(config.read_text("utf-8-sig")) if config.exists() else {}
    return Path(settings.get("data_dir", _USUAL_DATA_DIR))
