"""The publishing example's rules, with each service in a process of its own."""

import json
import os
import re
import shlex
import sys
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from sqlalchemy import make_url

from tests.examples.checkout import clone, run
from tests.examples.publishing import expect
from tests.samples import MATERIAL_PUBLISHED

on_servers = pytest.mark.parametrize("publishing", ["servers"], indirect=True)


@pytest.fixture
def sample():
    return MATERIAL_PUBLISHED


def like(sample, **changes):
    return json.dumps(json.loads(sample) | {"eventId": str(uuid.uuid4())} | changes).encode()


def test_the_api_emits_the_samples_shape_and_nothing_for_a_refusal(publishing, sample):
    publishing.start()
    model, article = json.loads(sample), "article-58"
    answer = publishing.ask("publish", article, 0, **model["payload"])
    first = answer.json()["event_id"]
    assert (answer.status_code, answer.json()) == (
        202,
        {"status": "accepted", "event_id": first, "revision": 1},
    )
    expect(publishing.catalog, {article: (1, True, *model["payload"].values())})

    assert publishing.ask("publish", article, 0).status_code == 409
    assert publishing.ask("withdraw", article, 7).status_code == 409
    assert publishing.ask("withdraw", "unknown", 0).status_code == 409
    for title in ("", "  ", "a\0b", "x" * 501):
        assert publishing.ask("publish", article, 1, title=title).status_code == 422
    second = publishing.accept("withdraw", article, 1)
    assert publishing.ask("withdraw", article, 2).status_code == 409
    expect(publishing.audited, [first, second])
    expect(publishing.catalog, {article: (2, False, *model["payload"].values())})
    assert publishing.query("editorial", "SELECT id, revision FROM articles") == [(article, 2)]

    published, withdrawn = map(json.loads, publishing.audit())
    for emitted, changes in ((published, {}), (withdrawn, {"type": "material.withdrawn", "revision": 2})):
        own = {"eventId": str(uuid.UUID(emitted["eventId"])), "occurredAt": emitted["occurredAt"]}
        assert json.dumps(emitted) == json.dumps(model | changes | own)  # as text, so order and types count
        assert datetime.fromisoformat(emitted["occurredAt"]).tzinfo is not None
        assert emitted["occurredAt"].endswith("+00:00")

    # Of editors who start from one revision, exactly one is accepted.
    winners = []
    with ThreadPoolExecutor(6) as pool:
        for revision in range(3):
            answers = list(pool.map(publishing.ask, ["publish"] * 6, ["contested"] * 6, [revision] * 6))
            assert sorted(one.status_code for one in answers) == [202] + [409] * 5
            winners += [one.json()["event_id"] for one in answers if one.is_success]
    expect(publishing.audited, [first, second, *winners])


def test_either_subscriber_can_be_down_and_gets_each_revisions_own_payload(publishing):
    publishing.start()
    publishing.processes.kill("audit")
    ids = [publishing.accept("publish", "a", revision, title=f"Take {revision}") for revision in range(2)]
    expect(publishing.catalog, {"a": (2, True, "Take 1", "/url")})
    assert publishing.audit() == []

    publishing.processes.kill("catalog")
    ids.append(publishing.accept("publish", "a", 2, title="Take 2"))
    publishing.processes.start("audit")
    expect(publishing.audited, ids)
    assert [json.loads(one)["payload"]["title"] for one in publishing.audit()] == [
        "Take 0",
        "Take 1",
        "Take 2",
    ]
    assert publishing.catalog()["a"][0] == 2
    expect(lambda: publishing.progress(ids[-1]).json(), {"sent": True, "in_catalog": False})
    publishing.processes.start("catalog")
    expect(publishing.catalog, {"a": (3, True, "Take 2", "/url")})
    assert publishing.progress(ids[-1]).json() == {"sent": True, "in_catalog": True}
    assert publishing.progress(uuid.uuid4()).status_code == 404


@on_servers
def test_another_producers_envelopes(publishing, sample):
    publishing.start()
    watch_catalog(publishing)
    payload = json.loads(sample)["payload"]
    publishing.send(sample)
    expect(publishing.catalog, {"article-58": (1, True, *payload.values())})

    # The repeat changes nothing, and neither does a revision 1 that is later by the clock.
    withdrawal = like(sample, type="material.withdrawn", revision=2)
    late = like(sample, occurredAt="2099-01-01T00:00:00+00:00")
    last = like(sample, revision=3)
    publishing.send(sample, withdrawal, late, sample, last)
    expect(publishing.audit, [sample, withdrawal, late, last])
    expect(lambda: catalog_changes(publishing), {"article-58": [1, 2, 3]})

    faults = [
        ("schemaVersion", {"schemaVersion": True}),
        ("schemaVersion", {"schemaVersion": "1"}),
        ("version 2", {"schemaVersion": 2, "revision": 99, "articleId": "article-58"}),
        ("eventId", {"eventId": "event-1"}),
        ("occurredAt", {"occurredAt": "2026-10-12T09:00:00"}),
        ("author", {"payload": payload | {"author": "A"}}),
        ("url", {"payload": {"title": "No link"}}),
    ]
    bad = {like(sample, **{"articleId": f"bad-{n}"} | fault): name for n, (name, fault) in enumerate(faults)}
    good = like(sample, articleId="good")
    publishing.send(*bad, good)
    # The audit has no contracts, so it turns away only what does not fit the envelope.
    no_envelope = [body for body, name in bad.items() if name in ("eventId", "occurredAt")]
    for service, refused in (("catalog", bad), ("audit", no_envelope)):
        expect(lambda service=service: publishing.dead(service).keys(), set(refused))
        for body, error in publishing.dead(service).items():
            assert bad[body] in error
    expect(lambda: set(publishing.audit()), {sample, withdrawal, late, last, good, *bad} - {*no_envelope})
    expect(lambda: catalog_changes(publishing), {"article-58": [1, 2, 3], "good": [1]})


def watch_catalog(publishing):
    """The catalog keeps only the last revision, so a trigger notes every write."""
    for statement in (
        "CREATE TABLE changes (number serial, article_id text, revision int)",
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " INSERT INTO changes (article_id, revision) VALUES (NEW.article_id, NEW.revision); RETURN NULL; END $$",
        "CREATE TRIGGER note AFTER INSERT OR UPDATE ON catalog FOR EACH ROW EXECUTE FUNCTION note()",
    ):
        publishing.query("catalog", statement)


def by_article(pairs):
    found = defaultdict(list)
    for article, revision in pairs:
        found[article].append(revision)
    return found


def catalog_changes(publishing):
    return by_article(publishing.query("catalog", "SELECT article_id, revision FROM changes ORDER BY number"))


@on_servers
@pytest.mark.chaos
@pytest.mark.timeout(600)
def test_ten_thousand_events_with_rollbacks_while_audit_is_down_for_half(publishing):
    def count(service, table):
        return lambda: publishing.query(service, f"SELECT count(*) FROM {table}")[0][0]

    publishing.start()
    watch_catalog(publishing)
    ids = publishing.python("tests.examples.bulk_editor", "0", "50").split()
    publishing.processes.kill("audit")
    ids += publishing.python("tests.examples.bulk_editor", "50", "50").split()
    expect(count("catalog", "changes"), 10_000, 240)
    assert count("audit", "audit")() <= 5_000
    publishing.processes.start("audit")
    expect(count("audit", "audit"), 10_000, 240)
    publishing.processes.stop()

    expected = {f"article-{number}": list(range(1, 101)) for number in range(100)}
    envelopes = [json.loads(envelope) for envelope in publishing.audit()]
    assert catalog_changes(publishing) == expected
    assert by_article((one["articleId"], one["revision"]) for one in envelopes) == expected
    assert sorted(one["eventId"] for one in envelopes) == sorted(set(ids))
    assert not [one for one in envelopes if one["payload"]["title"] == "rolled back"]
    assert publishing.query("catalog", "SELECT sum(skipped) FROM dostavka_revisions") == [(0,)]
    for service, table in (("editorial", "outbox"), ("catalog", "inbox"), ("audit", "inbox")):
        assert count(service, f"dostavka_{table}")() == 0


@pytest.mark.timeout(600)
def test_make_demo_in_a_clean_clone(publishing, tmp_path):
    checkout = clone(tmp_path)
    # This interpreter stands in for the environment that make would build.
    (python := checkout / ".venv-demo/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o700)
    (checkout / ".venv-demo/.installed").touch()
    environment = publishing.environment | {"PYTHONPATH": str(checkout / "src"), "COLUMNS": "80"}
    del environment["DEMO_FOLDER"]
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the demo's processes compiles the clone

    for turn in (1, 2):
        output = run("make", "demo", cwd=checkout, env=environment)
        assert output.count("refused,") == 2
        assert "the catalog is behind on 3 articles" in output
        assert re.search(rf"article-107 +{2 * turn} +no +HTTP", output)
        assert re.search(rf"article-109 +{turn} +yes", output)
        assert "5 requests accepted, 5 envelopes stored." in output
    assert run("git", "status", "--porcelain", cwd=checkout) == ""
    if publishing.broker:
        assert len(publishing.audit()) == 10
        assert f":{make_url(publishing.broker).password}@" not in output

    status, trace, console = re.findall(r"\.demo/dostavka .*", output)
    assert "catalog" in run("sh", "-c", status, cwd=checkout, env=os.environ)
    assert "material.withdrawn" in run("sh", "-c", trace, cwd=checkout, env=os.environ)
    assert console.split()[1:] == ["console", *trace.split()[3:]]
