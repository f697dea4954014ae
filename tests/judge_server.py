"""A scripted OpenAI-compatible server on this machine."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-a-secret-key"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers, body))
        reply = self.server.reply(json.loads(body["messages"][1]["content"]))
        if isinstance(reply, int):
            reply = reply, f"bad key {KEY}"
        status, content = reply if isinstance(reply, tuple) else (200, reply)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}], "error": content}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def judge_server(monkeypatch):
    """Has `url` and `requests`. Set `reply` to a function from a case to a text, an HTTP status, or (status, error)."""
    monkeypatch.setenv("POLIA_JUDGE_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.url = [], f"http://127.0.0.1:{running.server_port}/v1"
        running.handle_error = lambda *_: None  # a client that timed out has closed its end
        running.reply = lambda case: case["answer"]
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        try:
            yield running
        finally:
            running.shutdown()
