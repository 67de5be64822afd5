"""A stand-in for a carrier's API, which is slow and takes ten calls a second: python -m examples.labels.carrier"""

import json
import threading
import time
from collections import deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from .settings import CARRIER_URL

CALLS_A_SECOND = 10
SECONDS_A_CALL = 0.3

lock = threading.Lock()
latest_calls: deque[float] = deque(maxlen=CALLS_A_SECOND)
tracking_codes: dict[str, str] = {}
"""By idempotency key, so that a repeated call books nothing new."""


def is_within_quota() -> bool:
    now = time.monotonic()
    with lock:
        if len(latest_calls) == CALLS_A_SECOND and now - latest_calls[0] < 1:
            return False
        latest_calls.append(now)
        return True


class Pickups(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        parcel_id = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["parcel_id"]
        if not is_within_quota():
            print(f"refused {parcel_id}", flush=True)
            self.send_response(HTTPStatus.TOO_MANY_REQUESTS)
            self.send_header("Retry-After", "1")
            self.end_headers()
            return
        time.sleep(SECONDS_A_CALL)
        with lock:
            code = tracking_codes.setdefault(
                self.headers["Idempotency-Key"], f"TR{len(tracking_codes) + 1:06}"
            )
            print(f"booked {parcel_id} as {code}", flush=True)
        self.send_response(HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(json.dumps({"tracking_code": code}).encode())

    def log_message(self, format: str, *args: object) -> None:
        """Each call prints its own line."""


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", urlsplit(CARRIER_URL).port or 0), Pickups) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
