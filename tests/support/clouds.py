"""Mocks on loopback of what the clouds are documented to do: AWS's STS, S3's regions and Google Cloud Storage."""

import hashlib
import json
import re
import ssl
import threading
import urllib.parse
import uuid
from datetime import UTC, datetime, timedelta
from xml.sax.saxutils import escape

from pyiceberg.io.pyarrow import PyArrowFileIO

from .fronts import CatalogFront, Front, StorageFront


def error(status, code, more=""):
    return status, {}, f"<Error><Code>{code}</Code>{more}</Error>".encode()


def key_of(headers):
    """The access key that has signed a request."""
    signed = re.search(r"Credential=([^/]+)/", headers.get("Authorization", ""))
    return signed and signed[1]


class Sts(Front):
    """Lets one key, or one web identity, assume a role. It checks no signature."""

    role = "arn:aws:iam::123456789012:role/lake"
    trusted_key, trusted_token, external_id = "AKIATRUSTED000000000", "marked-identity", "shop-7"

    def __init__(self):
        self.life = timedelta(hours=1)
        # The token of each key that it has issued, and when that ends.
        self.issued = {}
        # The code of an error that it gives to every request, while that is set.
        self.fault = None
        super().__init__(None)

    def answer(self, method, path, headers, body):
        if self.fault:
            fault = f"<Error><Code>{self.fault}</Code><Message>Try again</Message></Error>"
            return 400, {}, f"<ErrorResponse>{fault}</ErrorResponse>".encode()
        asked = dict(urllib.parse.parse_qsl(body.decode() or path.partition("?")[2]))
        is_trusted = key_of(headers) == self.trusted_key and asked.get("ExternalId") == self.external_id
        if asked["RoleArn"] != self.role or not (is_trusted or asked.get("WebIdentityToken") == self.trusted_token):
            refusal = "<Error><Code>AccessDenied</Code><Message>marked-detail</Message></Error>"
            return 403, {}, f"<ErrorResponse>{refusal}</ErrorResponse>".encode()

        key, token = f"ASIA{uuid.uuid4().hex[:16].upper()}", f"marked-{uuid.uuid4()}"
        end = (datetime.now(UTC) + self.life).replace(microsecond=0)
        self.issued[key] = token, end
        reply = f"<AccessKeyId>{key}</AccessKeyId><SecretAccessKey>marked-role</SecretAccessKey>"
        reply += f"<SessionToken>{token}</SessionToken><Expiration>{end:%Y-%m-%dT%H:%M:%SZ}</Expiration>"
        for element in "Credentials", f"{asked['Action']}Result", f"{asked['Action']}Response":
            reply = f"<{element}>{reply}</{element}>"
        return 200, {}, reply.encode()


class RoleFront(StorageFront):
    """An S3 that takes only the keys that an STS has issued, until they expire."""

    def __init__(self, s3, sts):
        super().__init__(s3)
        self.sts, self.used, self.expired = sts, set(), 0

    def answer(self, method, path, headers, body):
        token, end = self.sts.issued.get(key_of(headers), (None, None))
        if not token or headers["x-amz-security-token"] != token:
            return error(403, "InvalidAccessKeyId")
        if end < datetime.now(UTC):
            self.expired += 1
            return error(400, "ExpiredToken")
        self.used.add(key_of(headers))
        del headers["x-amz-security-token"]
        return super().answer(method, path, headers, body)


class OtherRegion(Front):
    """An S3 whose bucket is in eu-west-1. It redirects to nowhere, or refuses the signature's region."""

    def __init__(self, redirects):
        self.redirects = redirects
        super().__init__(None)

    def answer(self, method, path, headers, body):
        if self.redirects:
            status, _, reply = error(301, "PermanentRedirect")
        else:
            status, _, reply = error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>")
        return status, {"x-amz-bucket-region": "eu-west-1"}, b"" if method == "HEAD" else reply


class TlsFront(Front):
    """Another server, over HTTPS."""

    def __init__(self, target, key_and_certificate):
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(key_and_certificate)
        super().__init__(target)
        self.uri = self.uri.replace("http:", "https:")

    def get_request(self):
        connection, address = super().get_request()
        return self.context.wrap_socket(connection, server_side=True), address

    def answer(self, method, path, headers, body):
        status, headers, reply = self.forward(method, path, dict(headers), body)
        # A client takes a TLS stream that just ends for a broken one, unless it knows the length.
        return status, headers | ({} if method == "HEAD" else {"Content-Length": str(len(reply))}), reply


class GoogleStorage(Front):
    """The XML API of one bucket, in memory, with a bearer token and conditional writes. It has no multipart uploads."""

    bucket, token = "lake", "google-marked-token"
    root = f"gs://{bucket}"

    def __init__(self):
        self.objects, self.lock = {}, threading.Lock()
        super().__init__(None)

    def settings(self):
        return {"gcs.service.host": self.uri, "gcs.oauth2.token": self.token}

    def names(self, prefix):
        with self.lock:
            return sorted(name for name in self.objects if name.startswith(f"{prefix}/"))

    def read(self, name):
        return self.objects[name][0]

    def answer(self, method, path, headers, body):
        path, _, query = path.partition("?")
        bucket, _, name = urllib.parse.unquote(path[1:]).partition("/")
        with self.lock:
            if headers["Authorization"] != f"Bearer {self.token}":
                status, reply_headers, reply = error(401, "AuthenticationRequired")
            elif bucket != self.bucket:
                status, reply_headers, reply = error(404, "NoSuchBucket")
            elif name:
                status, reply_headers, reply = self.answer_for_object(method, name, headers, body)
            else:
                status, reply_headers, reply = 200, {}, self.listing(dict(urllib.parse.parse_qsl(query)))
        return status, reply_headers | {"Content-Length": str(len(reply))}, b"" if method == "HEAD" else reply

    def answer_for_object(self, method, name, headers, body):
        if method == "PUT":
            if headers["x-goog-if-generation-match"] == "0" and name in self.objects:
                return error(412, "PreconditionFailed")
            self.objects[name] = body, datetime.now(UTC)
        if name not in self.objects:
            return error(404, "NoSuchKey")
        if method == "DELETE":
            del self.objects[name]
            return 204, {}, b""

        content, written = self.objects[name]
        facts = {"ETag": f'"{hashlib.md5(content).hexdigest()}"', "Last-Modified": f"{written:%a, %d %b %Y %T} GMT"}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")):
            first, last = int(part[1]), min(int(part[2]), len(content) - 1)
            return 206, facts | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]
        return 200, facts, b"" if method == "PUT" else content

    def listing(self, asked):
        prefix, entries = asked.get("prefix", ""), ""
        for name, (content, written) in sorted(self.objects.items()):
            is_deeper = "delimiter" in asked and "/" in name.removeprefix(prefix)
            if name.startswith(prefix) and name > asked.get("start-after", "") and not is_deeper:
                entries += f"<Contents><Key>{escape(name)}</Key><Size>{len(content)}</Size>"
                entries += f"<LastModified>{written:%Y-%m-%dT%TZ}</LastModified></Contents>"
        return f"<ListBucketResult>{entries}</ListBucketResult>".encode()


class VendingFront(CatalogFront):
    """A REST catalog whose tables are in another store, for which it hands out a login."""

    def __init__(self, rest, root, login):
        super().__init__(rest)
        self.root, self.login = root, login

    def answer(self, method, path, headers, body):
        status, headers, reply = super().answer(method, path, headers, body)
        answer = json.loads(reply or "{}")
        if "metadata" not in answer:
            return status, headers, reply
        location = answer["metadata"]["location"].replace(f"s3://{self.target.s3.bucket}", self.root)
        answer["metadata"]["location"] = location
        answer["storage-credentials"] = [{"prefix": location, "config": self.login}]
        return status, headers, json.dumps(answer).encode()


class DownloadedFiles(PyArrowFileIO):
    """Lets pyiceberg read a bucket from a local copy, since it needs further libraries for Azure and Google."""

    def new_input(self, location):
        return super().new_input(location.replace(self.properties["root"], self.properties["copy"], 1))


def download(store, prefix, folder):
    """Returns the properties with which pyiceberg reads the copy."""
    for name in store.names(prefix):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(store.read(name))
    return {"py-io-impl": f"{__name__}.DownloadedFiles", "root": store.root, "copy": f"file://{folder}"}
