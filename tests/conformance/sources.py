"""What the drivers of like sources share: SQL databases, and sources whose tables are declared in the file."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import pytest

from support.workload import Workload, with_text_ids

from .drivers import Feature, SourceDriver
from .model import Block, Change, Row, Table, Type, row_to_json
from .writers import Writers

CHUNK_SIZE = "scan.incremental.snapshot.chunk.size"


class ChunkedDriver(SourceDriver):
    """For a source that takes the shared snapshot, in chunks."""

    def set_chunk_size(self, rows: int | None) -> None:
        if rows is None:
            self.pipeline.source.pop(CHUNK_SIZE, None)
        else:
            self.pipeline.source[CHUNK_SIZE] = rows

    def is_copying(self) -> bool:
        details = (self.pipeline.checkpoint() or {}).get("source", {}).get("details")
        return not details or bool(details["copies"])


class DatabaseDriver(ChunkedDriver):
    """For a database that the fixture `new_database` can make under the driver's `name`."""

    features = Feature.RESUMES | Feature.SNAPSHOTS | Feature.SCHEMA_CHANGES | Feature.WIDENING | Feature.TRUNCATE
    sql_types: ClassVar[dict[Type, str]]
    # The statement that makes a session read times as UTC.
    use_utc: ClassVar[str]

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self.database = self.fixture("new_database")(self.name)
        self.namespace = self.database.namespace
        self.selection: Block = {}

    def block(self) -> Block:
        return {**self.database.source(), **self.selection}

    def create(self, table: Table) -> None:
        columns = ", ".join(f"{name} {self.sql_types[column_type]}" for name, column_type in table.columns.items())
        self.database.execute(f"CREATE TABLE {table.name} ({columns}, PRIMARY KEY ({', '.join(table.key)}))")

    def write(self, table: Table, changes: Sequence[Change]) -> None:
        with self.database.connect() as connection:
            cursor = connection.cursor()
            cursor.execute(self.use_utc)
            cursor.execute("BEGIN")
            for change in changes:
                cursor.execute(*to_statement(table, change))
            cursor.execute("COMMIT")

    def writers(self, *, with_keyless: bool) -> Writers:
        writers = DatabaseWriters(self.database)
        if not with_keyless:
            writers.tables = [table for table in writers.tables if table.key]
            self.selection = {"tables": self.database.pattern(*(table.name for table in writers.tables))}
        return writers

    def add_column(self, table: Table, column: str, column_type: Type) -> None:
        self.database.execute(f"ALTER TABLE {table.name} ADD {column} {self.sql_types[column_type]}")

    def rename_column(self, table: Table, column: str, new_name: str) -> None:
        self.database.execute(f"ALTER TABLE {table.name} RENAME COLUMN {column} TO {new_name}")

    def drop_column(self, table: Table, column: str) -> None:
        self.database.execute(f"ALTER TABLE {table.name} DROP COLUMN {column}")

    def widen_column(self, table: Table, column: str, column_type: Type) -> None:
        self.database.execute(self.database.retype(table.name, column, self.sql_types[column_type]))

    def truncate(self, table: Table) -> None:
        self.database.execute(f"TRUNCATE TABLE {table.name}")


def to_statement(table: Table, change: Change) -> tuple[str, list[Any]]:
    """The SQL of a change, and its parameters."""
    row = change.row
    if change.before is None:
        places = ", ".join("%s" for _ in row)
        return f"INSERT INTO {table.name} ({', '.join(row)}) VALUES ({places})", [*row.values()]

    condition = " AND ".join(f"{column} = %s" for column in table.key)
    key = table.key_of(change.before)
    if change.after is None:
        return f"DELETE FROM {table.name} WHERE {condition}", [*key]

    assignments = ", ".join(f"{column} = %s" for column in row)
    return f"UPDATE {table.name} SET {assignments} WHERE {condition}", [*row.values(), *key]


class DatabaseWriters:
    """Three writers on five tables, with every kind of key."""

    def __init__(self, database: Any) -> None:
        self.workload = Workload(database)
        namespace = database.namespace
        values = {"version": Type.INT32, "note": Type.TEXT}
        self.tables = [
            Table(namespace, "numbered", {"id": Type.INT64, **values}, ("id",)),
            Table(namespace, "composite", {"region": Type.INT16, "id": Type.INT32, **values}, ("region", "id")),
            Table(namespace, "named", {"id": Type.TEXT, **values}, ("id",)),
            Table(namespace, "uuids", {"id": Type.TEXT, **values}, ("id",)),
            Table(namespace, "keyless", {"id": Type.INT32, **values}, ()),
        ]

    def running(self) -> AbstractContextManager[None]:
        return self.workload.running()

    def rows(self, table: Table) -> list[Row]:
        return [with_text_ids(row) for row in self.workload.database.rows(table.name)]


class DeclaredDriver(SourceDriver):
    """For a source whose block declares its tables, and which reads `debezium-json`."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        # The block's `tables`.
        self.declarations: list[Block] = []

    @abstractmethod
    def create_log(self, table: Table) -> Block:
        """Makes an empty place for a table's records, and returns the keys that name it in the declaration."""

    @abstractmethod
    def append(self, table: Table, records: list[bytes]) -> None:
        """Adds records there, in order."""

    def create(self, table: Table) -> None:
        columns = ", ".join(f"{name} {column_type.value}" for name, column_type in table.columns.items())
        declaration = {"name": table.id, "columns": columns, "primary-keys": ", ".join(table.key)}
        self.declarations.append({**declaration, "format": "debezium-json", **self.create_log(table)})

    def write(self, table: Table, changes: Sequence[Change]) -> None:
        self.append(table, [to_record(change) for change in changes])


def to_record(change: Change) -> bytes:
    before = change.before and row_to_json(change.before)
    after = change.after and row_to_json(change.after)
    # A Decimal is written in quotes, which these sources accept for any number.
    return json.dumps({"op": change.op, "before": before, "after": after}, default="{:f}".format).encode()
