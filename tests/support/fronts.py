"""Stand-ins on loopback, before the tests' own REST catalog and S3, for what hosted ones are documented to do."""

import hashlib
import hmac
import http.client
import json
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENCRYPTION = "x-amz-server-side-encryption"


class Front(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, target, tls=None):
        """With an `ssl.SSLContext` for `tls`, it serves HTTPS."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.target, self.uri = target, f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def forward(self, method, path, headers, body):
        """The code, the headers and the body."""
        connection = http.client.HTTPConnection("127.0.0.1", self.target.port, timeout=30)
        try:
            connection.request(method, path, body or None, headers)
            reply = connection.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()
        finally:
            connection.close()


class CatalogFront(Front):
    def __init__(self, rest):
        super().__init__(rest)
        self.ignores_case = False
        # `by default`: a drop takes the files too, unless it says otherwise. `only`: one that does is refused.
        self.purges = "on request"
        # Properties for its clients, by where they are sent: `defaults`, `overrides`, `config` or `credentials`.
        self.sends = {}

    def answer(self, method, path, headers, body):
        path, _, query = path.partition("?")
        if self.ignores_case:
            path, body = path.lower(), body and json.dumps(in_lower_case(json.loads(body))).encode()
        if method == "DELETE":
            asked = dict(urllib.parse.parse_qsl(query)).get("purgeRequested", "").lower()
            if self.purges == "only" and asked == "false":
                error = {"message": "only drops with purge enabled are supported", "type": "BadRequestException"}
                return 400, {}, json.dumps({"error": error | {"code": 400}}).encode()
            query = f"purgeRequested={asked or str(self.purges != 'on request').lower()}"
        code, _, reply = self.forward(method, f"{path}?{query}", {"Content-Type": "application/json"}, body)
        if not reply:
            return code, {}, reply
        answer = json.loads(reply)
        if path == "/v1/config":
            answer |= {part: answer.get(part, {}) | self.sends.get(part, {}) for part in ("defaults", "overrides")}
        if "metadata" in answer and "config" in self.sends:
            answer["config"] = self.sends["config"]
        if "metadata" in answer and "credentials" in self.sends:
            given = self.target.storage() | self.sends["credentials"]
            answer["storage-credentials"] = [{"prefix": answer["metadata"]["location"], "config": given}]
        return code, {}, json.dumps(answer).encode()


def in_lower_case(request):
    """The names of its table and its namespace."""
    if "identifier" in request:
        request["identifier"] = in_lower_case(request["identifier"])
    if "name" in request:
        request["name"] = request["name"].lower()
    if "namespace" in request:
        request["namespace"] = [part.lower() for part in request["namespace"]]
    return request


class StorageFront(Front):
    """Notes how each upload asks to be encrypted. The server behind it has no keys, so it is not asked."""

    def __init__(self, s3):
        super().__init__(s3)
        self.uploads = []

    def answer(self, method, path, headers, body):
        headers = {name.lower(): value for name, value in headers.items()}
        if (method == "PUT" and "partNumber=" not in path) or (method == "POST" and "?uploads" in path):
            self.uploads.append({name: value for name, value in headers.items() if name.startswith(ENCRYPTION)})
        kept = {name: value for name, value in headers.items() if not name.startswith((ENCRYPTION, "authorization"))}
        return self.forward(method, path, kept | {"authorization": self.signature(method, path, kept)}, body)

    def signature(self, method, path, headers):
        """AWS's version 4, since the client's own covers the headers that were taken out."""
        s3, moment, (path, _, query) = self.target, headers["x-amz-date"], path.partition("?")
        names = sorted(name for name in headers if name == "host" or name.startswith("x-amz-"))
        pairs = sorted(urllib.parse.parse_qsl(query, keep_blank_values=True))
        request = [method, path, urllib.parse.urlencode(pairs, quote_via=urllib.parse.quote)]
        request += [*(f"{name}:{headers[name]}" for name in names), "", ";".join(names)]
        digest = hashlib.sha256("\n".join([*request, headers["x-amz-content-sha256"]]).encode()).hexdigest()
        scope, key = f"{moment[:8]}/{s3.region}/s3/aws4_request", f"AWS4{s3.secret_key}".encode()
        for part in *scope.split("/"), f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{digest}":
            key = hmac.digest(key, part.encode(), "sha256")
        parts = f"Credential={s3.access_key}/{scope}, SignedHeaders={';'.join(names)}, Signature={key.hex()}"
        return f"AWS4-HMAC-SHA256 {parts}"


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        code, headers, reply = self.server.answer(self.command, self.path, self.headers, body)
        self.send_response_only(code)
        for name, value in headers.items():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        # Over TLS, a client takes a body that ends with its connection for one that was cut short.
        if self.command != "HEAD" and "content-length" not in map(str.lower, headers):
            self.send_header("Content-Length", len(reply))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *_):
        pass
