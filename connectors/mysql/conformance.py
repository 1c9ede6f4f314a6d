"""The MySQL source and sink in the conformance suite."""

import json
from datetime import UTC, datetime
from typing import Any, ClassVar

from conformance import Row, Table, Type
from conformance.sinks import ReplicaDriver
from conformance.sources import DatabaseDriver


class Mysql(DatabaseDriver):
    name = "mysql"
    use_utc = "SET time_zone = '+00:00'"
    sql_types: ClassVar[dict[Type, str]] = {
        Type.BOOLEAN: "tinyint(1)",
        Type.INT16: "smallint",
        Type.INT32: "int",
        Type.INT64: "bigint",
        Type.FLOAT32: "float",
        Type.FLOAT64: "double",
        Type.DECIMAL: "decimal(38, 9)",
        Type.TEXT: "text",
        Type.BYTES: "blob",
        Type.DATE: "date",
        Type.TIME: "time(6)",
        Type.TIMESTAMP: "datetime(6)",
        Type.TIMESTAMP_TZ: "timestamp(6) NULL",
    }
    types = frozenset(sql_types)


class MysqlWithoutGtids(Mysql):
    name = "mysql-no-gtids"
    is_variant = True


class Mariadb(Mysql):
    name = "mariadb"
    is_variant = True


class MysqlSink(ReplicaDriver):
    name = "mysql"

    def rows(self, table: Table) -> list[Row]:
        rows = super().rows(table)
        return [{name: to_python(value, table.columns.get(name)) for name, value in row.items()} for row in rows]


class MariadbSink(MysqlSink):
    name = "mariadb"
    is_variant = True


def to_python(value: Any, column_type: Type | None) -> Any:
    """MySQL has no type of its own for these, or PyMySQL gives them in another."""
    match column_type:
        case _ if value is None:
            return None
        case Type.BOOLEAN:
            return {0: False, 1: True}[value]
        case Type.TIME:
            return (datetime.min + value).time()
        case Type.TIMESTAMP_TZ:
            return value.replace(tzinfo=UTC)
        case Type.ARRAY:
            return json.loads(value)
        case _:
            return value
