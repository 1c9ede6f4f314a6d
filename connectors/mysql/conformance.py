"""The MySQL source in the conformance suite."""

from typing import ClassVar

from conformance import Type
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
