"""The MongoDB source in the conformance suite. Collections are written and read with pymongo."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import pytest
from bson import Decimal128

from conformance import Block, Change, Feature, Row, Table, Type
from conformance.model import to_json
from conformance.sources import ChunkedDriver
from conformance.writers import Writers
from support.mongodb import MongodbWorkload, shared_database

DECIMAL128_DIGITS = 34


class Mongodb(ChunkedDriver):
    """A collection's key is always `_id`, so that holds a case's key, and a transform gives the key its names."""

    name = "mongodb"
    features = Feature.RESUMES | Feature.SNAPSHOTS

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self.database = shared_database(self.fixture("servers"), self.cleanup)
        self.namespace = self.database.namespace
        self.transforms: list[Block] = []

    def block(self) -> Block:
        block: Block = self.database.source()
        return block

    def rules(self) -> Block:
        return {"transform": self.transforms} if self.transforms else {}

    def create(self, table: Table) -> None:
        columns = {name: column_type.value for name, column_type in table.columns.items()}
        transform = {"source-table": table.id}
        if len(table.key) == 1:
            id_type = columns.pop(table.key[0])
            transform["projection"] = ", ".join([f"_id AS {table.key[0]}", *columns])
        else:
            id_type = Type.TEXT.value
            transform |= {"projection": ", ".join(columns), "primary-keys": ", ".join(table.key)}
        self.database.create(table.name)
        self.database.declare(table.name, {"_id": id_type, **columns})
        self.transforms.append(transform)

    def write(self, table: Table, changes: Sequence[Change]) -> None:
        collection = self.database[table.name]
        with self.database.client.start_session() as session, session.start_transaction():
            for change in changes:
                old = change.before and to_document(table, change.before)
                new = change.after and to_document(table, change.after)
                if old and new and old["_id"] == new["_id"]:
                    collection.replace_one({"_id": old["_id"]}, new, session=session)
                    continue
                # An `_id` cannot change, so this is also how a document gets another key.
                if old:
                    collection.delete_one({"_id": old["_id"]}, session=session)
                if new:
                    collection.insert_one(new, session=session)

    def writers(self, *, with_keyless: bool) -> Writers:
        return CollectionWriters(self.database)


class CollectionWriters:
    """Three writers on four collections, with every kind of `_id`."""

    def __init__(self, database: Any) -> None:
        self.workload = MongodbWorkload(database)
        self.tables = [
            Table(database.namespace, name, {column: Type(each) for column, each in columns.items()}, ("_id",))
            for name, (columns, _) in database.declared.items()
        ]

    def running(self) -> AbstractContextManager[None]:
        return self.workload.running()

    def rows(self, table: Table) -> list[Row]:
        rows: list[Row] = self.workload.database.rows(table.name)
        return rows


def to_document(table: Table, row: Row) -> Row:
    fields = {name: to_bson(value) for name, value in row.items()}
    if len(table.key) == 1:
        return {"_id": fields.pop(table.key[0]), **fields}
    return {"_id": {name: fields[name] for name in table.key}, **fields}


def to_bson(value: Any) -> Any:
    """A value that BSON cannot hold exactly is written as text."""
    match value:
        case Decimal():
            return Decimal128(value) if len(value.as_tuple().digits) <= DECIMAL128_DIGITS else str(value)
        case datetime() if value.microsecond % 1000 == 0:
            return value
        case datetime() | time():
            return to_json(value)
        case date():
            return datetime.combine(value, time())
        case _:
            return value
