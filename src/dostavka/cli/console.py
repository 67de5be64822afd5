"""`dostavka console`."""

import contextlib
import logging
import os
import socket

import click

from dostavka.cli import render
from dostavka.cli.common import load_service
from dostavka.errors import ConfigurationError, require

TOKEN = "DOSTAVKA_CONSOLE_TOKEN"


@click.command()
@click.argument("apps", metavar="APP...", nargs=-1, required=True)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8787, show_default=True, help="0 takes a free one."
)
@click.option("--host", default="127.0.0.1", show_default=True, help=f"Any but loopback needs {TOKEN} set.")
def console(apps: tuple[str, ...], port: int, host: str) -> None:
    """Serve the web console for these services."""
    uvicorn = require("uvicorn", "console")
    from dostavka.console import Console, access

    # From the environment only: an argument would show in the list of processes and the shell's history.
    token = os.environ.get(TOKEN)
    if token is None and not access.is_loopback(host):
        raise ConfigurationError(
            f"other machines could reach --host {host!r}, so the console needs a token;"
            f" set {TOKEN} to the output of: {access.NEW_TOKEN}"
        )
    services = {app: load_service(app) for app in apps}
    application = Console(
        *services.values(),
        token=token,
        authorize=access.local_only(render.operator()) if token is None else None,
        references={service.name: app for app, service in services.items()},
    )
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise ConfigurationError(
            f"cannot listen on {host} port {port}: {error.strerror}; choose another --port or --host"
        ) from None
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s")
    if not logging.getLogger("dostavka").level:
        logging.getLogger("dostavka").setLevel(logging.INFO)
    place = f"[{host}]" if ":" in host else host
    click.echo(f"The console is at http://{place}:{listener.getsockname()[1]}/ (Ctrl+C stops it)")
    # No access log: addresses hold message keys. Forwarding headers would let a client choose its logged address.
    config = uvicorn.Config(
        application, log_level="warning", access_log=False, proxy_headers=False, ws="none"
    )
    with listener, contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
