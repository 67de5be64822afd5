"""Says in a few words why a connection failed."""

import ssl

from dostavka.transports.rabbitmq.compat import pika
from dostavka.transports.rabbitmq.nodes import Node


def explain(error: BaseException, node: Node) -> str:
    """The cause at the bottom of pika's wrappers, with its fix if there is one."""
    while inner := _wrapped(error):
        error = inner
    kind, text = type(error).__name__, str(error)
    # pika guesses "probable authentication error" for any early disconnect. Only the broker's word counts.
    if "ACCESS_REFUSED" in text:
        return f"the login of user {node.user!r} was refused; check the user name and password"
    if "NOT_ALLOWED" in text and "vhost" in text and "limit" not in text:
        if "not found" in text:
            return f"the virtual host {node.vhost!r} does not exist; create it or correct the URL"
        return f"user {node.user!r} may not use the virtual host {node.vhost!r}; grant it permissions there"
    if isinstance(error, pika.exceptions.ConnectionClosedByBroker):
        return f"the broker closed the connection ({error.reply_code} {error.reply_text})"
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its TLS certificate was rejected ({error.verify_message}); "
            "use the host name that it was issued for, and name a private CA with cacertfile=PATH"
        )
    if isinstance(error, ssl.SSLError) or "SSLError" in text:
        return f"TLS failed ({text}); check that this is a TLS port, and whether it needs certfile=PATH"
    if kind == "AMQPHeartbeatTimeout":
        return "the broker's heartbeats stopped"
    if "Timeout" in kind:
        return "it did not answer in time"
    if isinstance(error, OSError):
        return error.strerror or text
    if kind == "StreamLostError":
        return "the connection was cut"
    if kind == "AuthenticationError":
        return "the broker does not offer this login mechanism; check auth_mechanism"
    if kind in ("IncompatibleProtocolError", "ProbableAuthenticationError", "ProbableAccessDeniedError"):
        return f"the connection ended during the AMQP handshake ({text})"
    return f"{kind}: {text}"


def _wrapped(error: BaseException) -> BaseException | None:
    """pika keeps a cause in `exception`, at the end of `exceptions`, or among the arguments."""
    places = (getattr(error, "exception", None), *getattr(error, "exceptions", ())[-1:], *error.args)
    return next((found for found in places if isinstance(found, BaseException)), None)
