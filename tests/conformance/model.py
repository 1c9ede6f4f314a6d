"""Tables, rows and changes, as the cases and the drivers pass them to each other."""

import base64
import json
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any

# A `source` or `sink` block of a pipeline file.
Block = dict[str, Any]
# Each column's value by its name. NULL is None.
Row = dict[str, Any]


class Type(Enum):
    """Every type that a column can have. The values are those with which a Kafka or file source declares them."""

    BOOLEAN = "BOOLEAN"
    INT16 = "SMALLINT"
    INT32 = "INT"
    INT64 = "BIGINT"
    FLOAT32 = "FLOAT"
    FLOAT64 = "DOUBLE"
    DECIMAL = "DECIMAL(38, 9)"
    TEXT = "STRING"
    BYTES = "BYTES"
    DATE = "DATE"
    TIME = "TIME"
    TIMESTAMP = "TIMESTAMP"
    TIMESTAMP_TZ = "TIMESTAMP_LTZ"
    ARRAY = "ARRAY<INT>"


@dataclass(frozen=True)
class Table:
    """A table with its present columns. `key` is empty if it has no primary key."""

    namespace: str
    name: str
    columns: dict[str, Type]
    key: tuple[str, ...]

    @property
    def id(self) -> str:
        """The table's id in the pipeline, which is what a sink is given."""
        return f"{self.namespace}.{self.name}"

    def key_of(self, row: Row) -> tuple[Any, ...]:
        return tuple(row[column] for column in self.key)


@dataclass(frozen=True)
class Change:
    """`op` is `r` for a row that a snapshot read, `c` for an insert, `u`, `d`, or `t` for a truncate.

    In what a sink gives back, an update may lack `before`, and that of a delete may have only the key's values.
    """

    op: str
    before: Row | None = None
    after: Row | None = None

    @property
    def row(self) -> Row:
        """The new row, or for a delete the old one."""
        row = self.after or self.before
        assert row, f"{self} has no row"
        return row


def insert(row: Row) -> Change:
    return Change("c", after=row)


def update(row: Row, **values: Any) -> Change:
    return Change("u", before=row, after=row | values)


def delete(row: Row) -> Change:
    return Change("d", before=row)


def parse_json(text: str | bytes) -> Any:
    """Parses JSON and rounds no number."""
    return json.loads(text, parse_float=Decimal)


def to_json(value: Any) -> Any:
    """A value in the JSON form of docs/reference/types.md, as `parse_json` gives it."""
    match value:
        case float():
            return Decimal(repr(value))
        case bytes():
            return base64.b64encode(value).decode()
        case datetime():
            return f"{value.date()} {to_json(value.time())}{'Z' if value.tzinfo else ''}"
        case time():
            return value.isoformat("microseconds").rstrip("0").rstrip(".")
        case date():
            return value.isoformat()
        case _:
            return value


def row_to_json(row: Row) -> Row:
    return {column: to_json(value) for column, value in row.items()}
