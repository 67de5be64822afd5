"""The web console, as an ASGI application: `app.mount("/ops", Console(shop, catalog, token=...))`."""

from dostavka.errors import require

require("starlette", "console")
require("jinja2", "console")

from dostavka.console.app import Console  # noqa: E402

__all__ = ["Console"]
