"""`dostavka run`."""

import logging
from contextlib import ExitStack

import click

from dostavka import tracebacks
from dostavka.cli.common import load_service
from dostavka.cli.reloading import run_and_reload
from dostavka.errors import ConfigurationError
from dostavka.runtime.process import run_until_signal
from dostavka.runtime.runtime import Only, Runtime
from dostavka.telemetry import Endpoints, JsonFormatter

log = logging.getLogger("dostavka")


@click.command()
@click.argument("apps", metavar="APP...", nargs=-1, required=True)
@click.option("--only", type=click.Choice(["relay", "handlers"]), help="Run one half of the service.")
@click.option(
    "--http-port", type=click.IntRange(0, 65535), help="Serve /live, /ready and /metrics on this port."
)
@click.option("--http-host", help="The address for --http-port.  [default: 127.0.0.1]")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option(
    "--tracebacks", "shows_tracebacks", is_flag=True, help="Log whole errors, which may quote messages."
)
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. Implies --tracebacks.")
def run(
    apps: tuple[str, ...],
    only: Only,
    http_port: int | None,
    http_host: str | None,
    log_format: str,
    shows_tracebacks: bool,
    reload: bool,
) -> None:
    """Relay and handle messages until SIGTERM. Several services share one process, and stop together."""
    if http_host is not None and http_port is None:
        raise ConfigurationError("--http-host serves nothing alone; add --http-port")
    if reload:
        _log_as(log_format)
        run_and_reload()
        return
    if shows_tracebacks:
        tracebacks.turn_on()
    services = [load_service(app) for app in apps]
    names = [service.full_name for service in services]
    for app, name in zip(apps, names, strict=True):
        if names.count(name) > 1:
            raise ConfigurationError(f"{app} and another APP are both the service {name}; give each one once")
    _log_as(log_format)
    with ExitStack() as stack:
        if http_port is not None:
            host = http_host or "127.0.0.1"
            port = stack.enter_context(Endpoints(*services).serving(http_port, host))
            for service in services:
                log.info("%s serves /live, /ready and /metrics on %s port %d", service.name, host, port)
        run_until_signal([Runtime(service, only) for service in services])


def _log_as(log_format: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s")
    if log_format == "json":
        logging.captureWarnings(True)
        for handler in logging.getLogger().handlers:  # the application's own too, if it has set some up
            handler.setFormatter(JsonFormatter())
    if not log.level:
        log.setLevel(logging.INFO)
