"""Broker URLs. An error never quotes one: in a malformed URL any part could be the password."""

import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from dostavka.errors import ConfigurationError

PORTS = {"amqp": 5672, "amqps": 5671}
RANGES = {
    "heartbeat": (0, 65_535),
    "connection_timeout": (1, 600_000),
    "frame_max": (8192, 131_072),
    "channel_max": (0, 65_535),
    "prefetch": (1, 65_535),
}
TLS_OPTIONS = (
    "cacertfile",
    "certfile",
    "keyfile",
    "password",
    "server_name_indication",
    "auth_mechanism",
    "verify",
)
SHAPE = "write it as amqp://user:password@host:5672/vhost, percent-encoding any @ : / ? # [ ] in the password"


@dataclass(frozen=True, slots=True)
class Node:
    scheme: str
    host: str
    port: int
    vhost: str
    user: str
    password: str = field(repr=False)
    tls: dict[str, str] = field(repr=False)
    heartbeat: int = 10  # seconds
    connection_timeout: int = 10_000  # milliseconds, as in RabbitMQ's own URLs
    frame_max: int = 131_072
    channel_max: int = 0
    prefetch: int = 2000

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{quote(self.user, safe='')}@{host}:{self.port}/{quote(self.vhost, safe='')}"

    def tls_context(self) -> ssl.SSLContext:
        """Reads the files anew, so a reconnect picks up renewed certificates."""
        context = ssl.create_default_context(cafile=self.tls.get("cacertfile"))
        if certificate := self.tls.get("certfile"):
            # Without a password, even an empty one, OpenSSL would prompt on the terminal.
            context.load_cert_chain(certificate, self.tls.get("keyfile"), self.tls.get("password", ""))
        return context


def parse_url(url: str, which: str = "The broker URL") -> Node:
    try:
        parts = urlsplit(url.strip())
        port = parts.port
        query = parse_qsl(parts.query, keep_blank_values=True)
    except ValueError:
        parts = None  # Raising here would chain an error that quotes the URL.
    if not parts or parts.scheme not in PORTS or not parts.hostname:
        raise ConfigurationError(f"{which} is malformed; {SHAPE}")
    if "@" in parts.path + parts.query or "#" in url:
        raise ConfigurationError(f"{which} has a stray @ or #; {SHAPE}")
    if "," in parts.hostname or ";" in parts.hostname:
        raise ConfigurationError(f"{which} names several hosts; give a list with one URL for each node")

    numbers, tls = {}, {}
    for name, value in query:
        if name in RANGES:
            low, high = RANGES[name]
            if not (value.isdecimal() and len(value) < 10 and low <= int(value) <= high):
                raise ConfigurationError(f"{which} needs a whole number from {low} to {high} for {name}")
            numbers[name] = int(value)
        elif name not in TLS_OPTIONS:
            known = ", ".join([*RANGES, *TLS_OPTIONS])
            raise ConfigurationError(f"{which} has the unknown option {name!r}; the options are {known}")
        elif parts.scheme != "amqps":
            raise ConfigurationError(f"{which} has the TLS option {name}; begin it with amqps://")
        else:
            tls[name] = value
    if tls.get("auth_mechanism", "plain") not in ("plain", "external"):
        raise ConfigurationError(f"{which} needs plain or external for auth_mechanism")
    if tls.get("verify", "verify_peer") != "verify_peer":
        raise ConfigurationError(
            f"{which} needs verify_peer for verify: the broker's certificate is always verified;"
            " name a private CA with cacertfile=PATH"
        )
    if "certfile" not in tls and ("keyfile" in tls or tls.get("auth_mechanism") == "external"):
        raise ConfigurationError(f"{which} lacks the client certificate; add certfile=PATH")

    return Node(
        scheme=parts.scheme,
        host=parts.hostname,
        port=port or PORTS[parts.scheme],
        vhost=unquote(parts.path[1:]) or "/",
        user=unquote(parts.username or "guest"),
        password="guest" if parts.password is None else unquote(parts.password),
        tls=tls,
        **numbers,
    )
