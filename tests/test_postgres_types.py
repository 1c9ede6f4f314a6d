"""Every built-in type with its edge values: the same from snapshot and log, in Kafka and in Iceberg."""

import base64
import json
from decimal import Decimal

import pytest

from support.kafka import read_topic
from support.kinds import on_every_postgres
from support.types import DAY, assert_every_value_arrived

INT64_MAX = 2**63 - 1

# For each type, its Iceberg type and its cases: (literal, JSON value, Iceberg value). Dates and times in Iceberg are
# given as its numbers, since Python's own types end at the year 9999.
EXACT = {
    "boolean": ("boolean", [("t", True, True), ("f", False, False)]),
    "smallint": ("int", [(n, n, n) for n in (-32768, 32767)]),
    "integer": ("int", [(n, n, n) for n in (-(2**31), 2**31 - 1)]),
    "bigint": ("long", [(n, n, n) for n in (-(2**63), INT64_MAX)]),
    "oid": ("long", [(2**32 - 1,) * 3]),
    "positive": ("int", [(7, 7, 7)]),
    "real": ("float", [("1.5", Decimal("1.5"), 1.5), ("3.4028235e38", Decimal("3.4028235e38"), 3.4028234663852886e38)]),
    "double precision": (
        "double",
        [
            ("0.30000000000000004", Decimal("0.30000000000000004"), 0.30000000000000004),
            ("5e-324", Decimal("5e-324"), 5e-324),
            ("-Infinity", "-Infinity", float("-inf")),
            ("NaN", "NaN", "NaN"),
        ],
    ),
    "numeric(10, 2)": ("decimal(10, 2)", [(n, Decimal(n), Decimal(n)) for n in ("-0.05", "99999999.99", "0.00")]),
    "numeric(38, 0)": ("decimal(38, 0)", [("9" * 38, 10**38 - 1, Decimal("9" * 38))]),
    "numeric(38, 38)": ("decimal(38, 38)", [(n, Decimal(n), Decimal(n)) for n in ["-0." + "9" * 38]]),
    "price": ("decimal(6, 3)", [("1.5", Decimal("1.500"), Decimal("1.500"))]),
    "bytea": ("binary", [("\\x00ff5c", base64.b64encode(b"\0\xff\\").decode(), b"\0\xff\\"), ("", "", b"")]),
    "date": (
        "date",
        [
            ("2024-02-29", "2024-02-29", 19782),
            ("0001-12-31 BC", "0001-12-31 BC", -719163),
            ("5874897-12-31", "5874897-12-31", 2145042905),
            ("infinity", "infinity", 2**31 - 1),
            ("-infinity", "-infinity", -(2**31 - 1)),
        ],
    ),
    "time": ("time", [("00:00:00", "00:00:00", 0), ("23:59:59.999999", "23:59:59.999999", DAY - 1)]),
    "timestamp": (
        "timestamp",
        [
            ("1969-12-31 23:59:59.5", "1969-12-31 23:59:59.5", -500_000),
            ("10000-01-01", "10000-01-01 00:00:00", 2932897 * DAY),
            ("infinity", "infinity", INT64_MAX),
        ],
    ),
    "timestamptz": (
        "timestamptz",
        [
            ("1970-01-02 05:30:00.25+05:30", "1970-01-02 00:00:00.25Z", DAY + 250_000),
            ("-infinity", "-infinity", -INT64_MAX),
        ],
    ),
    "integer[]": ("list<int>", [("{1,NULL,-3}", [1, None, -3], [1, None, -3]), ("{}", [], [])]),
    "text[]": ("list<string>", [(r'{"a,b","",NULL,"NULL","\"\\{"}', *[["a,b", "", None, "NULL", '"\\{']] * 2)]),
    "mood[]": ("list<string>", [('{"so so",happy}', *[["so so", "happy"]] * 2)]),
    "numeric(4, 1)[]": ("list<decimal(4, 1)>", [("{1.5}", *[[Decimal("1.5")]] * 2)]),
    "bytea[]": ("list<binary>", [(r'{"\\x01"}', ["AQ=="], [b"\x01"])]),
    "timestamptz[]": ("list<timestamptz>", [('{"1970-01-01 01:00+01"}', ["1970-01-01 00:00:00Z"], [0])]),
}

# These arrive as PostgreSQL's text, which is each literal here.
TEXT = {
    "text": ["", 'quote " backslash \\ tab \t line \n \x01 é 数据 😀'],
    "varchar(5)": ["ab "],
    "char(4)": ["ab  "],
    '"char"': ["x"],
    "name": ["a name"],
    "mood": ["so so"],
    "numeric": ["1.10", "1" + "0" * 50, "NaN", "Infinity", "-Infinity"],
    "numeric(50, 2)": ["1" * 48 + ".00"],
    "money": ["-$1,234.56"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "json": ['{"b":  1e400, "b": null}'],
    "jsonb": ['{"a": [1.50, "é"]}', "null"],
    "jsonpath": ['$."a"[*]'],
    "xml": ["<a>&amp;</a>"],
    "interval": ["1 year 2 mons -3 days +04:05:06.789", "00:00:00"],
    "timetz": ["10:20:30.5+05:45"],
    "bit(3)": ["101"],
    "varbit": ["", "10000000001"],
    "inet": ["192.0.2.1", "2001:db8::/32"],
    "cidr": ["192.0.2.0/24"],
    "macaddr": ["08:00:2b:01:02:03"],
    "macaddr8": ["08:00:2b:01:02:03:04:05"],
    "point": ["(1.5,-2)"],
    "line": ["{1,-1,0}"],
    "lseg": ["[(0,0),(1,1)]"],
    "box": ["(1,1),(0,0)"],
    "box[]": ["{(1,1),(0,0);(2,2),(1,1)}"],
    "path": ["[(0,0),(1,1)]"],
    "polygon": ["((0,0),(1,1),(1,0))"],
    "circle": ["<(0,0),2>"],
    "int4range": ["[1,5)", "empty"],
    "int8range": ["(,5)"],
    "numrange": ["(1.5,2.50]"],
    "daterange": ["[2024-01-01,2024-02-01)"],
    "tsrange": ['["2024-01-01 00:00:00",infinity)'],
    "tstzrange": ['["2024-01-01 00:00:00+00",)'],
    "int4multirange": ["{[1,3),[5,7)}"],
    "tsvector": ["'cat':3 'fat':2"],
    "tsquery": ["'fat' & 'cat'"],
    "pg_lsn": ["16/B374D848"],
    "pg_snapshot": ["10:20:10,14"],
    "xid8": ["12345678901"],
    "tid": ["(0,1)"],
    "regclass": ["pg_class"],
    "pair": ['(1,"a b")'],
    "integer[][]": ["{{1,2},{3,4}}", "[0:1]={1,2}"],
}
TYPES = EXACT | {name: ("string", [(text,) * 3 for text in texts]) for name, texts in TEXT.items()}


@on_every_postgres
def test_every_type_is_the_same_in_snapshot_and_log(db, new_pipeline, kafka):
    columns = ", ".join(f"c{index} {name}" for index, name in enumerate(TYPES))
    db.execute(
        "CREATE TYPE mood AS ENUM ('happy', 'so so'); CREATE TYPE pair AS (a int, b text)",
        "CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE DOMAIN price AS numeric(6, 3)",
        f"CREATE TABLE t (id int PRIMARY KEY, {columns})",
        f"ALTER DATABASE {db.name} SET DateStyle = 'German'; ALTER DATABASE {db.name} SET IntervalStyle = 'iso_8601'",
    )

    def insert(number, literals):
        with db.connect() as connection:
            values = [number, *(None if literal is None else str(literal) for literal in literals)]
            connection.execute(f"INSERT INTO t VALUES (%s{', %s' * len(literals)})", values)

    assert_every_value_arrived(TYPES, insert, new_pipeline(db, "kafka", "iceberg"), kafka)


BEYOND_ICEBERG = [
    ("numeric(10, 2)", "NaN"),
    ("time", "24:00:00"),
    ("timestamp", "294276-12-31 23:59:59.999999"),
    ("int[]", "{{1},{2}}"),
    ("text[]", "[0:1]={a,b}"),
]


@pytest.mark.parametrize(("column", "value"), BEYOND_ICEBERG)
def test_a_value_that_iceberg_cannot_hold_stops_the_run_until_its_column_is_text(db, new_pipeline, column, value):
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, v {column})", "INSERT INTO t VALUES (1, NULL)")
    pipeline = new_pipeline(db, "iceberg", "print")
    pipeline.catch_up()
    db.execute(f"INSERT INTO t VALUES (7, '{value}')", "INSERT INTO t VALUES (8, NULL)")
    for _ in range(2):
        log = pipeline.refusal()
        assert f"table {db.namespace}.t, key id=7, column v, at LSN " in log
        assert f": {value} does not fit" in log
        assert len(pipeline.iceberg_rows("t")) == 1
        db.await_free_slot()

    pipeline.source["text-columns"] = f"{db.namespace}.t.v"
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    assert [row["v"] for row in pipeline.iceberg_rows("t")] == [None, value, None]


@pytest.mark.parametrize(("column", "value"), BEYOND_ICEBERG)
def test_json_carries_the_values_that_iceberg_cannot(db, new_pipeline, column, value):
    db.execute(f"CREATE TABLE t (id serial PRIMARY KEY, v {column})")
    pipeline = new_pipeline(db, "print")
    for _ in "snapshot", "log":
        db.execute(f"INSERT INTO t (v) VALUES (NULL), ('{value}'), (NULL)")
        assert [change["after"]["v"] for change in pipeline.printed()] == [None, value, None]


def test_names_of_any_kind_stay_text_from_source_to_sink(db, new_pipeline, kafka):
    table, key, column = "Or\"der's; ../数据", 'the "id"', "a.b c\\"
    quoted = ['"' + name.replace('"', '""') + '"' for name in (table, key, column)]
    db.execute(
        "CREATE TABLE {} ({} text PRIMARY KEY, {} int)".format(*quoted),
        f"INSERT INTO {quoted[0]} SELECT n || '''; --', n FROM generate_series(1, 9) n",
    )
    pipeline = new_pipeline(db, "kafka", "iceberg", chunk=2)
    pipeline.source["debezium.publication.name"] = 'it\'s "mine"'
    pipeline.catch_up()
    db.execute(f"DELETE FROM {quoted[0]} WHERE {quoted[2]} > 1")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current(table)
    assert pipeline.iceberg(table).location().startswith(f"file://{pipeline.warehouse}/{db.namespace}/or_der_s_")
    records = read_topic(kafka, f"{db.namespace}.Or_der_s__..___")
    assert {key: "1'; --"} in [json.loads(record.key) for record in records]
    assert {record.value["source"]["table"] for record in records} == {table}
