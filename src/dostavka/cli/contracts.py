"""dostavka contracts export | check | asyncapi. None of them needs a server."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from dostavka.cli.common import emit_json, json_option, load_service, say
from dostavka.contracts import Raw, spec_of
from dostavka.contracts.asyncapi import asyncapi
from dostavka.contracts.catalog import DECLARATION, Catalog, CatalogSubscription
from dostavka.contracts.compatibility import Break, against_export, between
from dostavka.errors import ContractError, DostavkaError

apps_argument = click.argument("apps", metavar="APP...", nargs=-1, required=True)
directory_option = click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="contracts",
    show_default=True,
    help="Where the exported schemas are kept, in a folder per service.",
)


@click.group()
def contracts() -> None:
    """Export, check and describe a service's contracts."""


@contracts.command()
@apps_argument
@directory_option
@click.option("--force", is_flag=True, help="Record changes even if they would break a reader.")
@json_option
def export(apps: tuple[str, ...], directory: Path, force: bool, as_json: bool) -> None:
    """Write each contract's JSON Schema to a file, for `check` to compare against."""
    found = [(catalog, _read(directory / catalog.folder, lenient=force)) for catalog in _catalogs(apps)]
    breaks = [] if force else [b for catalog, old in found for b in _against(catalog, old, directory)]
    report: dict[str, list[str]] = {"written": [], "unchanged": [], "removed": []}
    try:
        for catalog, old in [] if breaks else found:
            new = catalog.documents()
            for name in sorted(old.keys() | new.keys()):
                path = directory / catalog.folder / name
                outcome = (
                    "removed" if name not in new else "unchanged" if old.get(name) == new[name] else "written"
                )
                if outcome == "removed":
                    path.unlink()
                elif outcome == "written":
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(json.dumps(new[name], indent=2, ensure_ascii=False).encode() + b"\n")
                report[outcome].append(str(path))
    except OSError as error:
        raise DostavkaError(
            f"cannot write {error.filename}: {error.strerror}; choose another --dir"
        ) from error
    lines = [f"{outcome} {path}" for outcome, paths in report.items() for path in paths]
    _finish(report, lines, breaks, as_json, "; nothing was written, and --force records them anyway")


@contracts.command()
@apps_argument
@directory_option
@json_option
def check(apps: tuple[str, ...], directory: Path, as_json: bool) -> None:
    """Fail if a change would break a running reader or a stored message.

    Compares each service with its exported schemas, and each producer with each consumer.
    """
    catalogs = _catalogs(apps)
    exports = [_read(directory / catalog.folder) for catalog in catalogs]
    # Several services can be checked against each other alone, unless a mistyped --dir is why.
    source = click.get_current_context().get_parameter_source("directory")
    only_each_other = len(catalogs) > 1 and not any(exports) and source is click.core.ParameterSource.DEFAULT
    breaks, notes = between(catalogs), []
    for catalog, old in zip(catalogs, exports, strict=True):
        if not old and not only_each_other:
            raise DostavkaError(
                f"{directory / catalog.folder} holds no exported contracts; "
                "run `dostavka contracts export APP` and commit the files, or give --dir"
            )
        changes = _against(catalog, old, directory)
        breaks += changes
        if not changes and old != catalog.documents():
            state = "has compatible changes" if old else "was checked only against the other services"
            notes.append(f"{catalog.service} {state}; run `dostavka contracts export` and commit the files.")
    count = sum(len(catalog.documents()) for catalog in catalogs)
    verdict = [] if breaks else [f"No breaking changes in {count} contract{'s' * (count != 1)}."]
    _finish({"checked": count, "notes": notes}, [*notes, *verdict], breaks, as_json)


@contracts.command("asyncapi")
@click.argument("app")
@click.option("--api-version", default="1.0.0", show_default=True, help="The document's info.version.")
@click.option("--json", is_flag=True, expose_value=False, help="Print JSON, as it does anyway.")
def describe(app: str, api_version: str) -> None:
    """Print an AsyncAPI 3 document of what the service handles and declares that it publishes."""
    emit_json(asyncapi(_catalog(app), api_version))


def _catalog(app: str) -> Catalog:
    service = load_service(app)
    intakes = (
        CatalogSubscription(
            s.name,
            s.queue.name,
            tuple(
                c for c in s.reader.contracts if spec_of(c).type not in s.internal and not issubclass(c, Raw)
            ),
            s.queue.owned,
        )
        for s in service.subscriptions.values()
    )
    return Catalog(service.name, service.namespace, tuple(service.publishes), tuple(intakes))


def _catalogs(apps: tuple[str, ...]) -> list[Catalog]:
    catalogs: dict[str, Catalog] = {}
    for app in apps:
        catalog = _catalog(app)
        if not catalog.publishes and not catalog.subscriptions:
            raise DostavkaError(f"{app} has no contracts; list what it sends in Service(publishes=[...])")
        if catalogs.setdefault(catalog.service, catalog) != catalog:
            raise DostavkaError(f"two of the services are named {catalog.service}; give each one once")
    return list(catalogs.values())


def _read(folder: Path, *, lenient: bool = False) -> dict[str, dict[str, Any]]:
    """Reads only where `export` writes, so other files may share the folder."""
    documents = {}
    for path in sorted([*folder.glob("publishes/*.v*.json"), *folder.glob("handles/*/*.v*.json")]):
        try:
            document = json.loads(path.read_bytes())
            if not {"type", "version"} <= document[DECLARATION].keys():
                raise KeyError(DECLARATION)
        except (OSError, ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
            if lenient:
                continue
            cause = error if isinstance(error, OSError | ValueError) else f"it has no valid {DECLARATION}"
            raise _damaged(path, cause) from error
        documents[path.relative_to(folder).as_posix()] = document
    return documents


def _against(catalog: Catalog, exported: dict[str, dict[str, Any]], directory: Path) -> list[Break]:
    try:
        return against_export(catalog, exported)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(directory / catalog.folder, f"a schema is malformed: {error!r}") from error


def _damaged(path: Path, cause: object) -> DostavkaError:
    return DostavkaError(
        f"cannot read {path} ({cause}); restore it from version control, "
        "or run `dostavka contracts export --force`"
    )


def _finish(
    report: dict[str, Any], lines: list[str], breaks: list[Break], as_json: bool, hint: str = ""
) -> None:
    if as_json:
        emit_json({"ok": not breaks, "breaks": [asdict(found) for found in breaks], **report})
    else:
        for line in [*map(str, breaks), *lines]:
            say(line)
    if breaks:
        count = f"{len(breaks)} breaking change{'s' * (len(breaks) > 1)}"
        raise ContractError(f"{count}{hint}. The first: {breaks[0]}")
