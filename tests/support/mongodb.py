"""A MongoDB database for one test, the rows that a pipeline should make of it, and writers that keep changing it."""

import json
import re
import struct
import time
import uuid
from datetime import UTC, datetime, timedelta

import bson
from bson import Binary, Decimal128, Int64, MaxKey, MinKey, ObjectId, Timestamp, json_util
from bson.raw_bson import RawBSONDocument
from pymongo.errors import DuplicateKeyError, PyMongoError

from servers.mongodb import Mongodb

from .kafka import read_topic, replay
from .pipeline import in_order
from .workload import LETTERS, ROWS, Workload

IMAGES = {"changeStreamPreAndPostImages": {"enabled": True}}
NO_IMAGES = {"changeStreamPreAndPostImages": {"enabled": False}}


def to_json(value, options=json_util.RELAXED_JSON_OPTIONS):
    return json_util.dumps(value, json_options=options, separators=(",", ":"), ensure_ascii=False)


def id_text(value):
    """The key of a row, where the `_id` may have any type."""
    if isinstance(value, ObjectId) or type(value) in (int, Int64):
        return str(value)
    if isinstance(value, str) and not re.fullmatch(r'[{"].*|[0-9a-f]{24}|true|false|null|0|-?[1-9]\d{0,17}', value):
        return value
    return to_json(value, json_util.CANONICAL_JSON_OPTIONS)


class MongodbDatabase:
    """`db["t"]` is pymongo's collection, and `db.handle` its database."""

    def __init__(self, server, client=None):
        self.server = server
        self.name = self.namespace = f"t{uuid.uuid4().hex[:10]}"
        self.client = client or server.connect(tz_aware=True)
        self.handle = self.client[self.name]
        # By a collection's name: its columns with their types, and its `id.type`.
        self.declared = {}

    def __getitem__(self, name):
        return self.handle[name]

    def create(self, name, documents=(), **options):
        """A collection with images, unless the options say otherwise."""
        collection = self.handle.create_collection(name, **(IMAGES | options))
        if documents := list(documents):
            collection.insert_many(documents)
        return collection

    def set_images(self, name, enabled):
        self.handle.command("collMod", name, changeStreamPreAndPostImages={"enabled": enabled})

    def declare(self, name, columns, id_type=None):
        """For the next call of `source`."""
        self.declared[name] = columns, id_type

    def source(self):
        tables = []
        for name, (columns, id_type) in self.declared.items():
            listed = ", ".join(f"{column} {column_type}" for column, column_type in columns.items())
            tables.append(
                {"name": f"{self.name}.{name}", "columns": listed} | ({"id.type": id_type} if id_type else {})
            )
        return {"type": "mongodb", "uri": self.server.url(), "tables": [*tables, rf"{self.name}.\.*"]}

    def rows(self, name):
        """Declared fields are given as pymongo reads them."""
        documents = list(self[name].find())
        if name not in self.declared:
            return in_order({"_id": id_text(each["_id"]), "document": to_json(each)} for each in documents)

        columns, id_type = self.declared[name]
        to_key = {None: id_text, "string": str, "uuid": lambda value: str(value.as_uuid())}[id_type]
        if columns["_id"] != "STRING":
            to_key = int
        rows = [{column: each.get(column) for column in columns} | {"_id": to_key(each["_id"])} for each in documents]
        return in_order(rows)

    def drop(self):
        if self.server.process:
            self.client.drop_database(self.name)
        self.client.close()


def shared_database(servers, cleanup):
    database = MongodbDatabase(servers("mongodb", Mongodb))
    cleanup.callback(database.drop)
    return database


def own_database(server, cleanup, client=None):
    """On a server that has been started for this test, and goes with it."""
    database = MongodbDatabase(server, client)
    cleanup.callback(database.client.close)
    return database


def direct_url(port):
    """For a proxy. Without this option, a client would go on to the address that the member advertises."""
    return f"mongodb://127.0.0.1:{port}/?directConnection=true"


def run_printed_commands(db, text):
    """Does what mongosh would with the lines that turn images on, and returns their collections."""
    pattern = r'db\.getSiblingDB\("(\w+)"\)\.runCommand\(\{collMod: (".*"), (\w+): \{enabled: true\}\}\)'
    names = set()
    for database, name, option in re.findall(pattern, text):
        db.client[database].command({"collMod": json.loads(name), option: {"enabled": True}})
        names.add(json.loads(name))
    return names


def numbers(count, **fields):
    return [{"_id": number, **fields} for number in range(count)]


def raw_document(fields, *elements):
    """Adds to the fields what pymongo does not write. An element is its type, its name and its bytes."""
    body = bson.encode(fields)[4:-1] + b"".join(bytes([tag]) + name + b"\0" + data for tag, name, data in elements)
    return RawBSONDocument(struct.pack("<i", len(body) + 5) + body + b"\0")


def bson_string(data):
    return struct.pack("<i", len(data) + 1) + data + b"\0"


def documents_of(changes, side="after"):
    """The whole documents of printed changes."""
    return [change[side] and change[side]["document"] for change in changes]


# The values of which there is only one, and texts that look like the keys of other types.
RARE_IDS = [MinKey(), MaxKey(), None, True, False, float("nan"), float("inf"), float("-inf"), {}, "", "null", "true"]
RARE_IDS += ['{"$minKey":1}', '"null"', Int64(2**63 - 1), Int64(-(2**63)), {"a": MaxKey()}, {"a": [1, {"b": None}]}]
ID_MAKERS = [
    lambda n: n,
    lambda n: str(n - 1),
    lambda n: n + 0.5,
    lambda n: Decimal128(f"{n}.25"),
    lambda n: ObjectId(f"a{n + 1:023}"),
    lambda n: f"a{n:023}",
    lambda n: f"{LETTERS[n % 6]}{n}",
    lambda n: {"region": LETTERS[n % 6], "id": n},
    lambda n: Binary(n.to_bytes(2, "big") * (1 + n % 3), 128 + n % 2),
    lambda n: datetime(1969, 12, 1, tzinfo=UTC) + timedelta(hours=n),
    lambda n: Timestamp(n, 1),
]


def mixed_id(n):
    return RARE_IDS[n // 2] if n % 2 == 0 and n // 2 < len(RARE_IDS) else ID_MAKERS[n % len(ID_MAKERS)](n)


COLLATED = {"collation": {"locale": "en", "strength": 2}}
CLUSTERED = {"clusteredIndex": {"key": {"_id": 1}, "unique": True}}
# Each collection's `_id` for the number n, its declared type, its `id.type`, and the options that it is made with.
COLLECTIONS = {
    "numbered": (lambda n: n, "BIGINT", None, {}),
    "named": (lambda n: f"{LETTERS[n % 6]}{LETTERS[n // 6 % 6]}{n}", "STRING", "string", COLLATED),
    "uuids": (lambda n: Binary.from_uuid(uuid.uuid5(uuid.NAMESPACE_OID, str(n))), "STRING", "uuid", {}),
    "mixed": (mixed_id, "STRING", None, {}),
}


class MongodbWorkload(Workload):
    """Writers that use transactions and single writes, on collections with every kind of `_id`."""

    def __init__(self, database, collections=COLLECTIONS, rows=ROWS):
        self.database, self.collections, self.size = database, collections, rows
        for name, (to_id, declared_type, id_type, options) in collections.items():
            documents = ({"_id": to_id(n), "version": 0, "note": "first"} for n in range(0, 2 * rows, 2))
            database.create(name, documents, **options)
            database.declare(name, {"_id": declared_type, "version": "INT", "note": "STRING"}, id_type)
        self.commits, self.longest_pause, self.outlasts_restarts = 0, 0.02, False

    def tables(self):
        return list(self.collections)

    def change(self, dice, session):
        name = dice.choice(self.tables())
        collection = self.database[name]
        key = self.collections[name][0](dice.randrange(2 * self.size + 100))
        where, note = {"_id": {"$eq": key}}, f"n{dice.randrange(10**6)}"
        match dice.randrange(5):
            case 0:
                collection.insert_one({"_id": key, "version": 0}, session=session)
            case 1:
                collection.delete_one(where, session=session)
            case 2:
                # The oplog has this one as a replacement.
                fields = {"_id": "$_id", "version": {"$add": ["$version", 1]}}
                collection.update_one(where, [{"$replaceWith": fields}], session=session)
            case _:
                collection.update_one(where, {"$inc": {"version": 1}, "$set": {"note": note}}, session=session)

    def transact(self, dice, session):
        with session.start_transaction():
            for _ in range(dice.randint(1, 5)):
                self.change(dice, session)
            # Leaves time for a read to begin inside the transaction.
            time.sleep(dice.random() * self.longest_pause)
            if dice.random() < 0.05:
                session.abort_transaction()

    def write_while_connected(self, dice, stopping):
        with self.database.client.start_session() as session:
            while not stopping.is_set():
                try:
                    dice.choice([self.change, self.transact])(dice, session)
                    self.commits += 1
                except PyMongoError as error:
                    if not isinstance(error, DuplicateKeyError) and not error.has_error_label(
                        "TransientTransactionError"
                    ):
                        raise

    def assert_delivered(self, pipeline, kafka):
        kinds = {sink["type"] for sink in pipeline.sinks}
        for name in self.tables():
            source = self.database.rows(name)
            if "kafka" in kinds:
                assert replay(read_topic(kafka, f"{self.database.namespace}.{name}")) == source, name
            if "iceberg" in kinds:
                assert pipeline.iceberg_rows(name) == source, name
