"""A sandbox's network settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from ._errors import InvalidRequestError

#: The hosts that may be sent each secret, by its name.
SecretHosts = Mapping[str, str | Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class Network:
    """Says where a sandbox may connect to.

    `allow` takes precedence over `deny`, and an address that neither names is allowed.
    """

    #: If this is false, only what `allow` names can be reached.
    internet: bool = True
    #: IP addresses, CIDR ranges, domains and patterns such as `*.example.com`.
    allow: Sequence[str] = ()
    #: IP addresses and CIDR ranges.
    deny: Sequence[str] = ()
    #: By host, headers to set on its HTTPS requests. A value may have a secret's `placeholder`.
    headers: Mapping[str, Mapping[str, str]] | None = field(default=None, repr=False)
    #: For all outbound TCP: `socks5://user:password@host:1080`, or `socks5+tls://` for TLS to it.
    proxy: str | None = field(default=None, repr=False)


def outbound(network: Network, secrets: SecretHosts | None) -> dict[str, object]:
    """The API's fields."""
    fields: dict[str, object] = {"allowOut": _list(network.allow), "denyOut": _list(network.deny)}
    if network.headers:
        rules = network.headers.items()
        fields["rules"] = {host: [{"transform": {"headers": dict(it)}}] for host, it in rules}
    if network.proxy:
        fields["egressProxy"] = _proxy(network.proxy)
    if secrets:
        if not isinstance(secrets, Mapping):
            raise TypeError("secrets maps each name to its hosts, as in {'gh_token': 'github.com'}")
        fields["secrets"] = {name: _list(hosts) for name, hosts in secrets.items()}
    return fields


def _list(given: Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _proxy(text: str) -> dict[str, object]:
    url = urlsplit(text)
    if url.scheme not in ("socks5", "socks5+tls"):
        raise InvalidRequestError("proxy must be like socks5://user:password@host:1080")
    return {
        "address": url.netloc.rpartition("@")[2],
        "username": url.username and unquote(url.username),
        "password": url.password and unquote(url.password),
        "tls": {"enabled": url.scheme == "socks5+tls"},
    }
