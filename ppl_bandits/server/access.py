"""Who may ask for what. docs/serving.md has the rules."""

import base64
import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ppl_bandits.errors import InputError

TOKEN, ADMIN_TOKEN = "PPL_BANDITS_TOKEN", "PPL_BANDITS_ADMIN_TOKEN"
SHORTEST_TOKEN = 16

type Headers = Mapping[bytes, bytes]


class Refusal(NamedTuple):
    status: int
    reason: str


def is_loopback(host: str) -> bool:
    """No other name is looked up, since whoever owns a name decides what it stands for."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True, repr=False)
class Tokens:
    """Each is empty if it is not set."""

    client: bytes
    admin: bytes

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> "Tokens":
        given = (environment.get(name, "").strip() for name in (TOKEN, ADMIN_TOKEN))
        return cls(*(token.encode(errors="surrogateescape") for token in given))

    def check(self, host: str) -> None:
        """Refuse to listen on an address that these would not protect."""
        if self.client and self.client == self.admin:
            raise InputError(f"{ADMIN_TOKEN} must differ from {TOKEN}.")
        if is_loopback(host):
            return
        if not self.client:
            raise InputError(
                f"Other machines could reach {host!r}, so set {TOKEN} to a secret that clients "
                "must send. `openssl rand -hex 16` makes one."
            )
        for name, token in (TOKEN, self.client), (ADMIN_TOKEN, self.admin):
            if 0 < len(token) < SHORTEST_TOKEN:
                raise InputError(f"{name} must have at least {SHORTEST_TOKEN} characters.")


def refusal(tokens: Tokens, method: str, path: str, headers: Headers) -> Refusal | None:
    if _is_from_another_site(method, headers):
        return Refusal(403, "Another site's page may not use this service.")
    # A page can point its own name at this machine, and is then no other site to the browser.
    if not tokens.client and not _names_loopback(headers.get(b"host", b"")):
        return Refusal(403, f"The Host header must name loopback, unless {TOKEN} is set.")
    if path.startswith("/arms/") and (tokens.client or tokens.admin):
        if not tokens.admin:
            return Refusal(403, f"Arms cannot be changed, since {ADMIN_TOKEN} is not set.")
        if not _has(headers, tokens.admin):
            status = 403 if _has(headers, tokens.client) else 401
            return Refusal(status, f"Changing arms needs the token from {ADMIN_TOKEN}.")
    elif tokens.client and path != "/health" and not _has(headers, tokens.client, tokens.admin):
        return Refusal(
            401, f"Send the token from {TOKEN} as a bearer token, or as a browser's password."
        )
    return None


def _is_from_another_site(method: str, headers: Headers) -> bool:
    """A link from one may be followed. Other clients than browsers send none of these headers."""
    if (site := headers.get(b"sec-fetch-site")) is not None:
        is_link = method == "GET" and headers.get(b"sec-fetch-dest") == b"document"
        return site not in (b"same-origin", b"none") and not is_link
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host")


@lru_cache(16)
def _names_loopback(host: bytes) -> bool:
    text = host.decode("latin-1")
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    return is_loopback(name)


def _has(headers: Headers, *tokens: bytes) -> bool:
    """Whether any of these is the bearer token, or the password under any user name."""
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return False
    elif scheme.lower() != b"bearer":
        return False
    return any(token and hmac.compare_digest(given.strip(), token) for token in tokens)
