"""A JSON server on loopback with routes that any file can add to, and faults that tests inject."""

import functools
import json
import re
import threading
import time
import traceback
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Refusal(Exception):
    """Raise this in a route to answer with one of Google's error bodies."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@dataclass
class Request:
    method: str
    path: str
    query: dict
    body: dict
    headers: dict
    received_at: float


@dataclass
class Fault:
    method: str
    pattern: str
    status: int | None
    message: str
    times: float
    after_handling: bool


def parse(message_type, body):
    """Return `body` as Google's own message type reads it, with enums by name. Unknown fields are refused."""
    from google.protobuf.json_format import ParseError

    try:
        message = message_type.from_json(json.dumps(body))
    except ParseError as error:
        raise Refusal(400, f"Invalid JSON payload received. {error}") from None
    return message_type.to_dict(
        message,
        use_integers_for_enums=False,
        preserving_proto_field_name=False,
        always_print_fields_with_no_presence=False,
    )


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s."
        time.sleep(0.03)
    return result


class Listener(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that is killed in the middle of a call is part of the rehearsal."""

    def close(self):
        self.shutdown()
        self.server_close()


class JsonServer:
    def __init__(self):
        self.requests, self.bugs, self.lock = [], [], threading.RLock()
        self.latency_seconds = 0
        self._routes, self._faults = [], []
        self._listener = Listener(functools.partial(_Handler, self))
        self.url = self._listener.url

    def route(self, method, pattern, handler):
        """Answer paths that match `pattern` in full with `handler(request, *groups)`. A later route wins."""
        self._routes.insert(0, (method, re.compile(pattern), handler))

    def fail(self, method, pattern, status, message="Injected fault.", *, times=1, after_handling=False):
        """Fail the next calls whose path contains `pattern`. A status of `None` drops the connection.

        With `after_handling` the call takes effect, and only its reply is lost.
        """
        self._faults.append(Fault(method, pattern, status, message, times, after_handling))

    def heal(self):
        self._faults.clear()

    def calls(self, method, pattern):
        return [r for r in list(self.requests) if r.method == method and re.search(pattern, r.path)]

    def answer(self, request):
        with self.lock:
            self.requests.append(request)
            due = (f for f in self._faults if f.times and f.method == request.method)
            fault = next((f for f in due if re.search(f.pattern, request.path)), None)
            if fault is None:
                return self._dispatch(request)
            fault.times -= 1
            if fault.after_handling:
                self._dispatch(request)
            raise Refusal(fault.status, fault.message)

    def _dispatch(self, request):
        for method, pattern, handler in self._routes:
            if method == request.method and (match := pattern.fullmatch(request.path)):
                return handler(request, *match.groups())
        raise Refusal(404, f"No route for {request.method} {request.path}.")

    def close(self):
        self._listener.close()


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, owner, *arguments):
        self._owner = owner
        super().__init__(*arguments)

    def _serve(self):
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), body, dict(self.headers), time.time())
        time.sleep(self._owner.latency_seconds)
        try:
            with self._owner.lock:
                status, content = 200, json.dumps(self._owner.answer(request) or {})
        except Refusal as refusal:
            if refusal.status is None:
                return
            status, content = refusal.status, json.dumps({"error": {"code": refusal.status, "message": str(refusal)}})
        except Exception:
            self._owner.bugs.append(traceback.format_exc())
            status, content = 501, "{}"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content.encode())

    do_GET = do_HEAD = do_POST = do_PATCH = do_DELETE = _serve

    def log_message(self, *arguments):
        pass
