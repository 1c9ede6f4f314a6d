"""The PostgreSQL source and sink in the conformance suite."""

from typing import ClassVar

from conformance import Type
from conformance.sinks import ReplicaDriver
from conformance.sources import DatabaseDriver


class Postgres(DatabaseDriver):
    name = "postgres"
    crash_points = ("slot-created",)
    use_utc = "SET timezone = 'UTC'"
    sql_types: ClassVar[dict[Type, str]] = {
        Type.BOOLEAN: "boolean",
        Type.INT16: "smallint",
        Type.INT32: "integer",
        Type.INT64: "bigint",
        Type.FLOAT32: "real",
        Type.FLOAT64: "double precision",
        Type.DECIMAL: "numeric(38, 9)",
        Type.TEXT: "text",
        Type.BYTES: "bytea",
        Type.DATE: "date",
        Type.TIME: "time",
        Type.TIMESTAMP: "timestamp",
        Type.TIMESTAMP_TZ: "timestamptz",
        Type.ARRAY: "integer[]",
    }


class Postgres14(Postgres):
    name = "postgres-14"
    is_variant = True


class Postgres17(Postgres):
    name = "postgres-17"
    is_variant = True


class Postgres18(Postgres):
    name = "postgres-18"
    is_variant = True


class PostgresSink(ReplicaDriver):
    name = "postgres"


class Postgres14Sink(ReplicaDriver):
    name = "postgres-14"
    is_variant = True


class Postgres18Sink(ReplicaDriver):
    name = "postgres-18"
    is_variant = True
