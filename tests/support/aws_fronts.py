"""Stand-ins on loopback for what AWS and hosted REST catalogs are documented to do. Signatures are botocore's."""

import hashlib
import json
import re
import threading
import time
import urllib.parse
import uuid

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

from .fronts import Front, StorageFront

AUTHORIZATION = re.compile(r"AWS4-HMAC-SHA256 Credential=(.+?), ?SignedHeaders=(.+?), ?Signature=(\w+)")
JSON = {"Content-Type": "application/json"}


def is_signed(method, path, headers, body, s3, service):
    """Whether the request has the signature of the S3 server's keys, for that service in its region."""
    parts = AUTHORIZATION.fullmatch(headers.get("Authorization", ""))
    if not parts:
        return False
    credential, names, signature = parts.groups()
    moment, digest = headers["X-Amz-Date"], hashlib.sha256(body).hexdigest()
    if credential != f"{s3.access_key}/{moment[:8]}/{s3.region}/{service}/aws4_request":
        return False
    if headers.get("X-Amz-Content-SHA256", digest) != digest:
        return False

    path, _, query = path.partition("?")
    signed = {name: headers[name] for name in names.split(";")}
    request = AWSRequest(method, f"http://{headers['Host']}{path}", signed, body, urllib.parse.parse_qsl(query))
    request.context["timestamp"] = moment
    signer = SigV4Auth(Credentials(s3.access_key, s3.secret_key), service, s3.region)
    return signature == signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)


def in_json(code, answer):
    return code, JSON, json.dumps(answer).encode()


class GlueFront(Front):
    """Adds to the mock what Glue itself does: it checks signatures and versions, throttles, and lists in pages."""

    def __init__(self, glue, s3):
        super().__init__(glue)
        self.s3 = s3
        self.turn = threading.Lock()
        self.updates, self.conflicts, self.requests_to_throttle = [], 0, 0
        # Called once, between the pipeline's look at a table and its update.
        self.interloper = None
        # These reach Glue twice, as through a gateway that has lost the first reply.
        self.updates_to_repeat = 0

    def answer(self, method, path, headers, body):
        if not is_signed(method, path, headers, body, self.s3, "glue"):
            message = f"The signature does not match. The canonical string has {headers['X-Amz-Security-Token']}"
            return in_json(400, {"__type": "InvalidSignatureException", "message": message})
        action, request = headers["X-Amz-Target"].removeprefix("AWSGlue."), json.loads(body)
        with self.turn:
            if self.requests_to_throttle:
                self.requests_to_throttle -= 1
                return in_json(400, {"__type": "ThrottlingException", "Message": "Rate exceeded"})
            if action == "UpdateTable" and self.updates_to_repeat:
                self.updates_to_repeat -= 1
                self.call(headers, action, request)
            if action == "UpdateTable" and self.is_stale(headers, request):
                self.conflicts += 1
                return in_json(400, {"__type": "ConcurrentModificationException", "Message": "Update table failed"})
            code, answer = self.call(headers, action, request)
        if action == "GetTables" and code == 200:
            answer["TableList"], answer["NextToken"] = page_of(answer["TableList"], request.get("NextToken"))
        return in_json(code, answer)

    def call(self, headers, action, request):
        kept = {name: headers[name] for name in ("Authorization", "Content-Type")}
        body = json.dumps(request).encode()
        code, _, reply = self.forward("POST", "/", kept | {"X-Amz-Target": f"AWSGlue.{action}"}, body)
        return code, json.loads(reply)

    def is_stale(self, headers, update):
        self.updates.append(update)
        interloper, self.interloper = self.interloper, None
        if interloper:
            interloper()
        name = {"DatabaseName": update["DatabaseName"], "Name": update["TableInput"]["Name"]}
        _, current = self.call(headers, "GetTable", name)
        return "Table" in current and "VersionId" in update and update["VersionId"] != current["Table"]["VersionId"]


def page_of(items, token):
    """One item, and the token of the next page if there is one."""
    start = int(token or 0)
    return items[start : start + 1], str(start + 1) if start + 1 < len(items) else None


def refusal(code, kind, message):
    return in_json(code, {"error": {"code": code, "type": kind, "message": message}})


class HostedFront(Front):
    """Stands before the tests' REST catalog. It lists in pages, and does nothing else until a test asks for it."""

    def __init__(self, rest, tls=None):
        super().__init__(rest, tls)
        self.requests = []
        self.overrides = {}
        # The AWS service for which every request must be signed.
        self.service = None
        # `former` or `current`: the protocol by which it signs requests to S3. It signs none if `refuses_to_sign`.
        self.signs = None
        self.refuses_to_sign = False
        # An `ExpiringStorage`, for which it hands out keys.
        self.vends = None
        # As Iceberg's Java library before 1.10 does, it takes one id in each `remove-snapshots`.
        self.is_old = False
        # Called with each request's method, path and body. A reply that it returns is given in the catalog's place.
        self.intercept = lambda *_: None

    def answer(self, method, path, headers, body):
        self.requests.append((method, path))
        if reply := self.intercept(method, path, body):
            return reply
        if self.service and not is_signed(method, path, headers, body, self.target.s3, self.service):
            token = headers["X-Amz-Security-Token"]
            return in_json(403, {"message": f"The signature does not match.\n\nThe canonical string has {token}"})
        path, _, query = path.partition("?")
        request = json.loads(body or "{}")
        if method == "POST" and path.endswith("/sign"):
            return self.sign(path, headers, request)
        if self.is_old and any(len(update.get("snapshot-ids", [])) > 1 for update in request.get("updates", [])):
            return refusal(400, "IllegalArgumentException", "Invalid set of snapshot ids to remove")

        is_listing = method == "GET" and path.endswith("/tables")
        code, _, reply = self.forward(method, path if is_listing else f"{path}?{query}", JSON, body)
        if not reply:
            return code, {}, reply
        answer = json.loads(reply)
        if path == "/v1/config":
            answer["overrides"] |= self.overrides
        if is_listing and code == 200:
            token = dict(urllib.parse.parse_qsl(query)).get("pageToken")
            answer["identifiers"], answer["next-page-token"] = page_of(answer["identifiers"], token)
        if "metadata" in answer:
            answer |= self.access(headers.get("X-Iceberg-Access-Delegation", ""))
        return in_json(code, answer)

    def access(self, wanted):
        if self.vends and "vended-credentials" in wanted:
            return {"storage-credentials": [{"prefix": "s3://", "config": self.vends.new_keys()}]}
        if self.signs == "former" and "remote-signing" in wanted:
            return {"config": {"s3.remote-signing-enabled": "true", "s3.signer.endpoint": "v1/own/sign"}}
        if self.signs == "current" and "remote-signing" in wanted:
            return {"remote-signing-config": {"properties": {"ticket": "7"}, "headers": {"X-Signer": ["marked-pass"]}}}
        return {}

    def sign(self, path, headers, question):
        if self.signs == "former":
            is_expected = path == "/v1/own/sign"
        else:
            has_extras = (headers["X-Signer"], question.get("properties")) == ("marked-pass", {"ticket": "7"})
            is_expected = has_extras and re.fullmatch(r"/v1/namespaces/\w+/tables/\w+/sign", path)
        if self.refuses_to_sign or not is_expected:
            return refusal(403, "ForbiddenException", "this user may not have signatures")

        s3, given = self.target.s3, {name: ",".join(values) for name, values in question["headers"].items()}
        request = AWSRequest(question["method"], question["uri"], given)
        request.context["client_config"] = Config(s3={"payload_signing_enabled": False})
        S3SigV4Auth(Credentials(s3.access_key, s3.secret_key), "s3", question["region"]).add_auth(request)
        return in_json(200, {"uri": request.url, "headers": {name: [value] for name, value in request.headers.items()}})


class ExpiringStorage(StorageFront):
    """Takes only the session tokens that it has given out, and each for a few seconds."""

    SECONDS = 4

    def __init__(self, s3):
        super().__init__(s3)
        self.ends, self.refusals = {}, 0

    def new_keys(self):
        token = f"marked-{uuid.uuid4()}"
        self.ends[token] = time.time() + self.SECONDS
        keys = {"s3.access-key-id": "vended", "s3.secret-access-key": "marked-vended", "s3.session-token": token}
        return keys | {"s3.session-token-expires-at-ms": str(int(self.ends[token] * 1000))}

    def answer(self, method, path, headers, body):
        if self.ends.get(headers["X-Amz-Security-Token"], 0) < time.time():
            self.refusals += 1
            return 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"
        del headers["X-Amz-Security-Token"]
        return super().answer(method, path, headers, body)
