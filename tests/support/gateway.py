"""What stands before a REST catalog in production: a realm, tokens, a prefix and vended keys. It can lose a reply."""

import json
import threading
import urllib.error
import urllib.parse
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "oauth-marked-secret"


class Gateway(ThreadingHTTPServer):
    def __init__(self, rest):
        super().__init__(("127.0.0.1", 0), Handler)
        self.rest, self.uri = rest, f"http://127.0.0.1:{self.server_port}"
        self.tokens, self.granted, self.replies_to_lose = set(), 0, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, method, path, headers, body):
        if headers.get("Realm") != "main":
            return 401, {"error": {"message": "no realm"}}
        if path == "/v1/oauth/tokens":
            if dict(urllib.parse.parse_qsl(body.decode())).get("client_secret") != SECRET:
                return 401, {"error": "invalid_client"}
            self.tokens.add(token := f"marked-{uuid.uuid4()}")
            self.granted += 1
            return 200, {"access_token": token, "token_type": "bearer", "expires_in": 3600}
        if headers.get("Authorization", "").removeprefix("Bearer ") not in self.tokens:
            return 401, {"error": {"message": "no"}}
        if path == "/v1/config?warehouse=main+lake":
            return 200, {"defaults": {}, "overrides": {"prefix": "ws/7"}}
        if not path.startswith("/v1/ws/7/"):
            return 400, {"error": {"message": "no prefix"}}
        url, kind = self.rest.uri + path.replace("/ws/7", ""), {"Content-Type": "application/json"}
        try:
            reply = urllib.request.urlopen(urllib.request.Request(url, body or None, kind, method=method))
        except urllib.error.HTTPError as refusal:
            reply = refusal
        answer = json.loads(reply.read() or "{}")
        if b"add-snapshot" in body and self.replies_to_lose:
            self.replies_to_lose -= 1
            return 503, {}
        if "metadata" in answer and "vended-credentials" in headers.get("X-Iceberg-Access-Delegation", ""):
            answer["storage-credentials"] = [{"prefix": answer["metadata"]["location"], "config": self.rest.storage()}]
        return reply.status, answer


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        code, answer = self.server.answer(self.command, self.path, self.headers, body)
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = serve

    def log_message(self, *_):
        pass
