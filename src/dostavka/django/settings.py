"""Turns `settings.DOSTAVKA` into the project's service."""

import difflib
import functools
import inspect
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import import_string

from dostavka.errors import ConfigurationError
from dostavka.service import Service
from dostavka.store.dialects import dialect_for

_KEYS = [name.upper() for name in inspect.signature(Service).parameters]


def options() -> dict[str, Any]:
    """The arguments of `Service`, with an alias for its database."""
    given = getattr(settings, "DOSTAVKA", None)
    if not isinstance(given, dict):
        raise ConfigurationError('name the service in your settings, as in DOSTAVKA = {"NAME": "billing"}')
    for key in given.keys() - _KEYS:
        close = difflib.get_close_matches(str(key).upper(), _KEYS, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(_KEYS)}"
        raise ConfigurationError(f"DOSTAVKA has no setting {key!r}; {hint}")
    found = {"name": None, "database": DEFAULT_DB_ALIAS} | {key.lower(): given[key] for key in given}
    if not isinstance(found["database"], str) or found["database"] not in connections:
        raise ConfigurationError(
            f"DOSTAVKA['DATABASE'] must be an alias in DATABASES; use one of: {', '.join(connections)}"
        )
    return found


@functools.cache
def the_service() -> Service:
    found = options()
    connection = found["database"] = connections[found["database"]]
    for name, value in dialect_for(connection.vendor).django_options.items():
        connection.settings_dict["OPTIONS"].setdefault(name, value)
    contracts = found.pop("publishes", ())
    return Service(
        **found, publishes=[import_string(one) if isinstance(one, str) else one for one in contracts]
    )
