"""A stand-in for a schema registry, written from the documentation of Confluent's REST API."""

import base64
import json
import re
import threading
from http.server import ThreadingHTTPServer

import avro.schema
import fastavro
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from confluent_kafka.schema_registry import SchemaRegistryClient

from .gateway import Handler

LOGIN = "cdc:marked"
STRATEGY = {"subject.name.strategy.type": "TOPIC"}


def can_read(new, old):
    """The registry's default rule, BACKWARD, as Apache Avro's own library checks it."""
    result = ReaderWriterCompatibilityChecker().get_compatibility(avro.schema.parse(new), avro.schema.parse(old))
    return result.compatibility == SchemaCompatibilityType.compatible


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.schemas, self.subjects, self.is_strict = f"http://127.0.0.1:{self.server_port}", [], {}, False
        # The type and references of each schema, and how many lookups are yet to fail, as on a replica that lags.
        self.details, self.misses = {}, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def settings(self):
        return {"avro-confluent.url": self.url, "avro-confluent.basic-auth.user-info": LOGIN}

    def client(self):
        return SchemaRegistryClient({"url": self.url, "basic.auth.user.info": LOGIN})

    def describe(self, schema):
        return self.details.get(schema, {}) | {"schema": schema, "id": self.schemas.index(schema) + 1}

    def answer(self, method, path, headers, body):
        if headers.get("Authorization") != "Basic " + base64.b64encode(LOGIN.encode()).decode():
            return 401, {"error_code": 401}
        if path == "/schemas/types":
            return 200, ["AVRO"]
        if found := re.match(r"/schemas/ids/(\d+)", path):
            self.misses -= 1
            known = self.schemas[int(found[1]) - 1 :][:1] if self.misses < 0 else []
            return (200, self.describe(known[0])) if known else (404, {"error_code": 40403})
        if method == "GET" and (found := re.match(r"/subjects/(.+)/versions/(\d+)", path)):
            return 200, self.describe(self.subjects[found[1]][int(found[2]) - 1])
        if method == "POST" and (found := re.fullmatch(r"/subjects/([^/?]+)(\?.*)?", path)):
            schema = json.loads(body)["schema"]
            return 200, self.describe(schema) | {"version": self.subjects[found[1]].index(schema) + 1}
        if method == "POST" and (found := re.match(r"/subjects/(.+)/versions", path)):
            details = json.loads(body)
            schema, versions = details.pop("schema"), self.subjects.setdefault(found[1], [])
            self.details[schema] = details
            if details.get("schemaType", "AVRO") == "AVRO" and not details.get("references"):
                fastavro.parse_schema(json.loads(schema))
                if versions and schema not in versions and (self.is_strict or not can_read(schema, versions[-1])):
                    return 409, {"error_code": 409, "message": "incompatible"}
            versions += [schema] * (schema not in versions)
            self.schemas += [schema] * (schema not in self.schemas)
            return 200, {"id": self.schemas.index(schema) + 1}
        return 404, {"error_code": 40401, "message": "not found"}
