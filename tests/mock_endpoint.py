"""An OpenAI-compatible endpoint on this machine. `respond` gives a text, a body or a status.

It may also give a status with a body, or None for no reply.
"""

import http.server
import json
import threading

import pytest

KEY = "sk-made-up-for-this-test"


def completion(content, finish_reason="stop", **fields):
  message = {"role": "assistant", "content": content, **fields}
  return {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


class Handler(http.server.BaseHTTPRequestHandler):
  def do_POST(self):
    request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
    self.server.requests.append(request)
    status, body = 200, self.server.respond(request)
    if self.headers["Authorization"] != f"Bearer {KEY}":
      status, body = 401, {"error": {"message": f"bad key: {self.headers['Authorization']}"}}
    elif isinstance(body, int):
      status, body = body, {"error": {"message": "not now"}}
    elif isinstance(body, tuple):
      status, body = body
    elif body is None:  # No reply until the test is over.
      self.server.is_over.wait()
      return
    elif isinstance(body, str):
      body = {"choices": [{"index": 0, "message": {"role": "assistant", "content": body}}]}
    self.send_response(status)
    self.send_header("Content-Type", "application/json")
    self.send_header("Retry-After-Ms", "1")
    self.end_headers()
    self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

  def log_message(self, *_):
    pass


@pytest.fixture
def server(monkeypatch):
  monkeypatch.setenv("OPENAI_API_KEY", KEY)
  monkeypatch.setenv("NO_PROXY", "127.0.0.1")
  with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    server.requests, server.is_over = [], threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    server.respond = lambda _: "<ANSWER>A</ANSWER>"
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.is_over.set()
    server.shutdown()
