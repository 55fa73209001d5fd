"""Who may call: with a key, whoever sends it; without, programs on this machine, but no web page."""

import functools
import hmac
import ipaddress
import re

from abreast_server.replies import Refusal
from abreast_server.settings import Settings

_PORT = re.compile(r":\d+$")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


class Access:
    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key.encode() if settings.api_key else None
        self._allowed = {_host_name(name) for name in settings.allowed_host}
        self._objection = functools.lru_cache(256)(self._find_objection)

    def check(self, headers: dict[bytes, bytes], listening_on: str, public: bool = False) -> None:
        """`public` routes need no key."""
        if self._key is None:
            if objection := self._objection(listening_on, headers.get(b"host", b""), headers.get(b"origin")):
                raise Refusal("forbidden", objection)
        elif not (public or self.has_key(headers)):
            raise Refusal("unauthorized", "the API key is missing or wrong: send 'Authorization: Bearer KEY'")

    def has_key(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        return self._key is None or (scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key))

    def _find_objection(self, listening_on: str, host: bytes, origin: bytes | None) -> str | None:
        # A mounted service does not choose its address, so each request's is checked.
        if _address(listening_on) and not is_loopback(listening_on):
            return "a server that is reached other than by loopback needs an API key: set ABREAST_API_KEY"
        # A page can point its own name at 127.0.0.1, but its requests still carry that name.
        name = _host_name(host.decode("latin-1"))
        if not (is_loopback(name) or name == listening_on or name in self._allowed):
            return "the Host header does not name this machine: list a proxy's name with --allowed-host"
        if origin is not None:
            site = origin.partition(b"://")[2]
            if not site or (site != host and _host_name(site.decode("latin-1")) not in self._allowed):
                return "a page from another origin may not call this server: list it with --allowed-host"
        return None


def _host_name(authority: str) -> str:
    return _PORT.sub("", authority).strip("[]").lower()


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
