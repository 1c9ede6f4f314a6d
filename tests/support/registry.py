"""A stand-in for a schema registry, written from the documentation of Confluent's REST API."""

import base64
import json
import re
import threading
from http.server import ThreadingHTTPServer

import avro.schema
import fastavro
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType

from .gateway import Handler

LOGIN = "cdc:marked"


def can_read(new, old):
    """The registry's default rule, BACKWARD, as Apache Avro's own library checks it."""
    result = ReaderWriterCompatibilityChecker().get_compatibility(avro.schema.parse(new), avro.schema.parse(old))
    return result.compatibility == SchemaCompatibilityType.compatible


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.schemas, self.subjects, self.is_strict = f"http://127.0.0.1:{self.server_port}", [], {}, False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, method, path, headers, body):
        if headers.get("Authorization") != "Basic " + base64.b64encode(LOGIN.encode()).decode():
            return 401, {"error_code": 401}
        if path == "/schemas/types":
            return 200, ["AVRO"]
        if found := re.match(r"/schemas/ids/(\d+)", path):
            known = self.schemas[int(found[1]) - 1 :][:1]
            return (200, {"schema": known[0]}) if known else (404, {"error_code": 40403})
        if method == "POST" and (found := re.match(r"/subjects/(.+)/versions", path)):
            schema, versions = json.loads(body)["schema"], self.subjects.setdefault(found[1], [])
            fastavro.parse_schema(json.loads(schema))
            if versions and schema not in versions and (self.is_strict or not can_read(schema, versions[-1])):
                return 409, {"error_code": 409, "message": "incompatible"}
            versions += [schema] * (schema not in versions)
            self.schemas += [schema] * (schema not in self.schemas)
            return 200, {"id": self.schemas.index(schema) + 1}
        return 404, {"error_code": 40401, "message": "not found"}
