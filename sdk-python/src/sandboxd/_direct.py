"""Sends a sandbox's traffic straight to its node, in a cluster whose nodes clients can reach."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ._errors import UnreachableError
from ._http import Http, Reply

#: A firewall may drop the packets, and there is another way.
_CONNECT_SECONDS = 1.0
_REST_SECONDS = 300.0
#: By a node's URL, when it is tried again.
_avoided_until: dict[str, float] = {}


async def send_to_node(
    http: Http, url: str | None, method: str, path: str, headers: Mapping[str, str], **options: Any
) -> Reply:
    """Falls back to the daemon's own URL, which leads to any node, if nothing has been sent yet."""
    is_safe = url and (url.startswith("https:") or http.daemon.url.startswith("http:"))
    if url and is_safe and _avoided_until.get(url, 0) <= time.monotonic():
        direct = replace(http, daemon=replace(http.daemon, url=url))
        try:
            reply = await direct.send(method, path, headers, connect=_CONNECT_SECONDS, **options)
        except UnreachableError:
            _avoided_until[url] = time.monotonic() + _REST_SECONDS
        else:
            # The node may have lost its lease, and the sandbox may have passed to another.
            if reply.status == 503 and "Sandboxd-Node" not in reply.headers:
                _avoided_until[url] = time.monotonic() + _REST_SECONDS
            return reply
    return await http.send(method, path, headers, **options)
