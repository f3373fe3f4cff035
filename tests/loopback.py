"""A Messages API on loopback. Its answers are scripted, and say nothing about any model."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ctxlab
from ctxlab.sources import wire

BATCHES = "/v1/messages/batches"


def message(text="ok", *, model="claude-haiku-4-5", content=None, stop_reason="end_turn", **usage):
    return {
        "id": "msg_test",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [{"type": "text", "text": text}] if content is None else content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": {"input_tokens": 20, "output_tokens": 10} | usage,
    }


def ask(text="Hello", **changes):
    return {
        "model": "claude-haiku-4-5",
        "max_tokens": 100,
        "messages": [{"role": "user", "content": text}],
    } | changes


class Server:
    """Set `answer(body, headers)` to return a message, a status code, (status, body), or "drop".

    `script` holds answers to give first. `requests` collects (path, headers, body).
    """

    def __init__(self):
        self.requests, self.script, self.batches = [], [], {}
        self.answer = lambda body, headers: message(f"reply {len(self.requests)}", model=body["model"])
        self.delay = 0
        self.headers = {}  # Added to every reply.
        self.mid_stream = lambda: None  # Called between a stream's first event and the rest.
        self.in_flight = self.most_in_flight = 0
        self.batch_result = lambda entry: None  # A result type other than "succeeded", or None.
        self.batches_end = True
        self.lock = threading.Lock()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()

    def connect(self, budget_usd=1.0, **options):
        return ctxlab.connect("live", budget_usd=budget_usd, base_url=self.url, api_key="dummy", **options)

    def connect_async(self, budget_usd=1.0, **options):
        options |= {"budget_usd": budget_usd, "base_url": self.url, "api_key": "dummy"}
        return ctxlab.connect_async("live", **options)

    def batch(self, name):
        ended = self.batches_end
        counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
        return {
            "id": name,
            "type": "message_batch",
            "processing_status": "ended" if ended else "in_progress",
            "request_counts": counts | {"succeeded" if ended else "processing": len(self.batches[name])},
            "created_at": "2026-12-31T00:00:00Z",
            "expires_at": "2027-01-01T00:00:00Z",
            "ended_at": "2026-12-31T00:01:00Z" if ended else None,
            "archived_at": None,
            "cancel_initiated_at": None,
            "results_url": f"{self.url}{BATCHES}/{name}/results" if ended else None,
        }

    def results(self, name):
        for entry in reversed(self.batches[name]):
            result = {"type": self.batch_result(entry) or "succeeded"}
            if result["type"] == "succeeded":
                result["message"] = self.answer(entry["params"], {})
                result["message"]["usage"]["service_tier"] = "batch"
            elif result["type"] == "errored":
                result["error"] = wire.error_body(529, "Overloaded") | {"request_id": None}
            yield {"custom_id": entry["custom_id"], "result": result}


class _Http(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # Some tests hang up on purpose.
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server.owner
        name, _, results = self.path.removeprefix(f"{BATCHES}/").partition("/")
        if results:
            self._send(200, "\n".join(map(json.dumps, server.results(name))).encode(), "application/binary")
        else:
            self._json(200, server.batch(name))

    def do_POST(self):
        server, path = self.server.owner, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        with server.lock:
            server.requests.append((path, headers, body))
            if path == BATCHES:
                name = f"msgbatch_{len(server.batches)}"
                server.batches[name] = body["requests"]
                answer = server.batch(name)
            elif path.endswith("/count_tokens"):
                answer = {"input_tokens": ctxlab.count_tokens(body)}
            else:
                answer = server.script.pop(0) if server.script else server.answer(body, headers)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(server.delay)
        with server.lock:
            server.in_flight -= 1
        if answer == "drop":
            start = wire.encode_event(next(wire.events_of(message(model=body.get("model")))))
            self._send(
                200, start, "text/event-stream" if body.get("stream") else "application/json", missing=99
            )
        elif isinstance(answer, int):
            self._json(answer, wire.error_body(answer, "Scripted failure"))
        elif isinstance(answer, tuple):
            self._json(*answer)
        elif body.get("stream"):
            self._send(200, b"".join(map(wire.encode_event, wire.events_of(answer))), "text/event-stream")
        else:
            self._json(200, answer)

    def _json(self, status, body):
        self._send(status, json.dumps(body).encode(), "application/json")

    def _send(self, status, content, kind, missing=0):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(content) + missing))
        self.send_header("retry-after-ms", "1")
        for name, value in self.server.owner.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if kind == "text/event-stream":
            first, gap, content = content.partition(b"\n\n")
            self.wfile.write(first + gap)
            self.server.owner.mid_stream()
        self.wfile.write(content)
