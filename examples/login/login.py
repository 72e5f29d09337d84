"""A login that Tidegate guards, with nothing but the standard library.

tidegate serve &
python3 login.py &
curl -i http://127.0.0.1:3000/login -d 'account=alice&password=guess'
"""

import hmac
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.error import HTTPError
from urllib.parse import parse_qsl
from urllib.request import Request, urlopen

GATE = os.environ.get("TIDEGATE_URL", "http://127.0.0.1:8081")


def gate(path: str, fields: dict[str, object]) -> tuple[int, dict[str, Any]]:
    """Calls the gate. A refusal is an answer too."""
    call = Request(GATE + path, json.dumps(fields).encode(), {"Content-Type": "application/json"})
    try:
        with urlopen(call, timeout=5) as reply:
            return reply.status, json.load(reply)
    except HTTPError as refusal:
        return refusal.code, json.load(refusal)


def log_in(address: str, account: str, password: str) -> tuple[int, dict[str, str]]:
    """Gives the status and headers to answer with."""
    # Asking first reserves the attempt, so guesses sent in parallel gain nothing.
    status, verdict = gate("/v1/check", {"ip": address, "attrs": {"step": "login", "account": account}})
    if status != 200:
        wait = verdict.get("retry_after_ms")
        return status, {"Retry-After": str((wait + 999) // 1000)} if wait else {}

    is_right = account == "alice" and hmac.compare_digest(password.encode(), b"tide")  # your own check
    if "ticket" in verdict:
        gate("/v1/report", {"ticket": verdict["ticket"], "outcome": "success" if is_right else "failure"})
    return 200 if is_right else 401, {}


class Site(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        length = min(abs(int(self.headers.get("Content-Length", 0))), 4096)
        form = dict(parse_qsl(self.rfile.read(length).decode(errors="replace")))
        try:
            status, headers = log_in(self.client_address[0], form.get("account", ""), form.get("password", ""))
        except OSError:
            status, headers = 503, {}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", "3000"))), Site).serve_forever()
