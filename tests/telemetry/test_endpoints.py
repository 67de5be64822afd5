import json
import logging
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dostavka.errors import ConfigurationError
from dostavka.telemetry import Endpoints, JsonFormatter
from tests.docs import DOCS, Page
from tests.waiting import until


def get(port, path, method="GET"):
    return httpx.request(method, f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=30)


def test_a_service_without_its_broker_is_live_and_not_ready(world, probe):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        world.subscriber().setup()
        service = world.subscriber(broker=f"amqp://user:s3cret@127.0.0.1:{closed.getsockname()[1]}")
        probe.instrument(service)
        with Endpoints(service).serving(0) as port:
            assert get(port, "/live").status_code == 503
            with service.start():
                assert get(port, "/live").status_code == 200
                ready = get(port, "/ready")
                assert ready.status_code == 503
                assert "catalog relay" in ready.json()["failing"]
                metrics = get(port, "/metrics").text
                assert 'dostavka_database_up{service="catalog"} 1' in metrics
                assert "s3cret" not in ready.text + metrics
            assert get(port, "/live").json()["failing"] == ["catalog is not running"]
            assert (get(port, "/").status_code, get(port, "/live", "POST").status_code) == (404, 405)
            with pytest.raises(ConfigurationError, match="choose a free port"):
                Endpoints(service).serving(port).__enter__()


def test_the_command_serves_on_loopback_and_logs_json(tmp_path):
    page, log = Page("telemetry.md", tmp_path), tmp_path / "log"
    page.run("dostavka", "setup", "app:service")
    command = "dostavka", "run", "app:service", "--http-port", "0", "--log-format", "json"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=tmp_path, env=page.env, stderr=errors) as process,
    ):
        try:
            port = until(
                lambda: re.search(r"on 127\.0\.0\.1 port (\d+)", log.read_text()), 90, log.read_text
            )[1]
            until(lambda: get(port, "/ready").status_code == 200)
            families = {one.name for one in text_string_to_metric_families(get(port, "/metrics").text)}
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert [json.loads(line) for line in log.read_text().splitlines()][-1]["message"] == "shop has stopped"

    manual = (DOCS / "telemetry.md").read_text()
    ours = {name for name in families if name.startswith("dostavka_") and not name.endswith("_created")}
    assert [name for name in ours if re.sub("^dostavka_((in|out)box_)?", "", name) not in manual] == []
    assert {name.removesuffix("_total") for name in re.findall(r"dostavka_\w+[a-z]\b", manual)} <= ours


def test_the_manual_mounts_them_in_an_application(tmp_path):
    page = Page("telemetry.md", tmp_path)
    page.write(
        "check.py",
        "from fastapi.testclient import TestClient\nfrom web import app, service\nservice.setup()\n"
        "with TestClient(app) as client:\n"
        "    print([client.get(f'/ops/{path}').status_code for path in ('live', 'ready', 'metrics', 'other')])\n",
    )
    assert page.run(sys.executable, "check.py").stdout == "[200, 200, 200, 404]\n"


def test_a_json_line_is_one_line_with_its_trace_and_without_passwords(probe):
    url = "postgresql://shop:s3cret@db/shop"
    try:
        raise OSError(url)
    except OSError:
        fields = {"msg": "a\n\x1b\ud800 %s", "args": (url,), "exc_info": sys.exc_info(), "levelname": "ERROR"}
    record = logging.makeLogRecord(fields | {"order": 42, "ratio": float("nan"), "where": {"url": url}})
    with probe.tracer.start_as_current_span("request") as span:
        line = JsonFormatter().format(record)
    found = json.loads(line, parse_constant=pytest.fail)
    assert line.isprintable() and "s3cret" not in line
    assert (found["level"], found["order"]) == ("error", 42)
    assert int(found["trace_id"], 16) == span.get_span_context().trace_id
    assert "OSError: postgresql://shop:***@db" in found["exception"]
