"""Every built-in type with its edge values: the same from snapshot and log, in Kafka and in Iceberg."""

import base64
import random
import struct
from decimal import Decimal

import pytest

from support.kafka import read_topic
from support.kinds import on, on_mysql_and_mariadb
from support.types import DAY, assert_every_value_arrived

FIRST_DAY = -719_162


def same(*values):
    return [(repr(value), value, value) for value in values]


def decimals(*texts):
    return [(text, Decimal(text), Decimal(text)) for text in texts]


def binary(literal, value):
    return literal, base64.b64encode(value).decode(), value


POINT = struct.pack("<IbIdd", 0, 1, 1, 1.5, -2)

# For each type, its Iceberg type and its cases: (SQL, JSON value, Iceberg value).
TYPES = {
    # A YEAR before the other numbers shifts the log's bitmap of unsigned columns.
    "year": ("int", same(0, 1901, 2155)),
    "tinyint": ("int", same(-128, 127)),
    "tinyint unsigned": ("int", same(255)),
    "boolean": ("boolean", same(True, False)),
    "smallint": ("int", same(-32768, 32767)),
    "smallint unsigned": ("int", same(65535)),
    "mediumint": ("int", same(-5, -(2**23), 2**23 - 1)),
    "mediumint unsigned": ("int", same(2**24 - 1)),
    "int": ("int", same(-(2**31), 2**31 - 1)),
    "int(10) zerofill": ("long", same(7, 4_000_000_000)),
    "bigint": ("long", same(-(2**63), 2**63 - 1)),
    "bigint unsigned": ("decimal(20, 0)", same(2**64 - 1)),
    "float": (
        "float",
        [("16777216", Decimal(16777216), 16777216.0), ("1.2345678", Decimal("1.2345678"), 1.2345677614212036)],
    ),
    "double": (
        "double",
        [(text, Decimal(text), float(text)) for text in ("0.30000000000000004", "-1.7976931348623157e308")],
    ),
    "decimal(10, 2)": ("decimal(10, 2)", decimals("-0.05", "99999999.99", "0.00")),
    "decimal(38, 30)": ("decimal(38, 30)", decimals("-12345678." + "123456789" * 3 + "123")),
    "decimal(9, 9)": ("decimal(9, 9)", decimals("0.000000001")),
    "decimal(65, 10)": ("string", same("-" + "9" * 55 + ".0000000001", "0.5000000000")),
    "bit(1)": ("boolean", [("1", True, True), ("0", False, False)]),
    "bit(10)": ("binary", [binary("b'1000000001'", b"\x02\x01")]),
    "bit(64)": ("binary", [binary("18446744073709551615", b"\xff" * 8)]),
    "date": (
        "date",
        [
            ("'2024-02-29'", "2024-02-29", 19782),
            ("'9999-12-31'", "9999-12-31", 2932896),
            ("0", "0000-00-00", FIRST_DAY),
        ],
    ),
    "time": ("time", [("'23:59:59'", "23:59:59", DAY - 1_000_000)]),
    "time(3)": ("time", [("'00:00:00.001'", "00:00:00.001", 1000)]),
    "datetime": (
        "timestamp",
        [
            ("'1970-01-02 00:00:01'", "1970-01-02 00:00:01", DAY + 1_000_000),
            ("0", "0000-00-00 00:00:00", FIRST_DAY * DAY),
        ],
    ),
    "datetime(1)": ("timestamp", [("'1969-12-31 23:59:59.5'", "1969-12-31 23:59:59.5", -500_000)]),
    "datetime(6)": ("timestamp", [("'9999-12-31 23:59:59.999999'", "9999-12-31 23:59:59.999999", 2932897 * DAY - 1)]),
    # The server's time zone is +09:00.
    "timestamp(4) NULL": (
        "timestamptz",
        [
            ("'1970-01-02 09:00:00.0025'", "1970-01-02 00:00:00.0025Z", DAY + 2500),
            ("0", "0000-00-00 00:00:00Z", FIRST_DAY * DAY),
        ],
    ),
    "point": ("binary", [binary("POINT(1.5, -2)", POINT)]),
    "geometry": ("binary", [binary("POINT(1.5, -2)", POINT)]),
    "char(100)": ("string", [("'é 😀  '", "é 😀", "é 😀")]),
    "varchar(10)": ("string", same("", "a  ")),
    "varchar(300)": ("string", same('quote " backslash \\ line \n 数据')),
    "tinytext": ("string", same("t")),
    "mediumtext": ("string", same("m" * 70_000)),
    "longtext": ("string", same("l")),
    "varchar(9) CHARACTER SET latin1": ("string", same("é€", "plain")),
    "text CHARACTER SET gbk": ("string", same("数据 a")),
    "text CHARACTER SET sjis": ("string", same("ｱ表示")),
    "text CHARACTER SET ujis": ("string", same("丂あ")),
    "char(9) CHARACTER SET utf16": ("string", same("数😀")),
    "text CHARACTER SET utf32": ("string", same("😀")),
    "text CHARACTER SET utf8mb3": ("string", same("é")),
    "binary(4)": ("binary", [binary("x'CAFE'", b"\xca\xfe\0\0")]),
    "varbinary(4)": ("binary", [binary("x'00FF00'", b"\0\xff\0"), binary("''", b"")]),
    "blob": ("binary", [binary("x'FE'", b"\xfe")]),
    "enum('lo', 'hé') CHARACTER SET latin1": ("string", [*same("hé", "lo"), ("'invalid'", "", "")]),
    "set('a', 'b', 'c')": ("list<string>", [("'c,a'", ["a", "c"], ["a", "c"]), ("''", [], [])]),
    "json": ("string", same('{"a": [1, null, "é"]}', "null")),
}
MARIADB_TYPES = {
    "uuid": ("string", same("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a00", "123e4567-e89b-12d3-a456-426614174000")),
    "inet6": ("string", same("2001:db8::", "::1")),
    "inet4": ("string", same("192.0.2.0")),
}


@on_mysql_and_mariadb
def test_every_type_is_the_same_in_snapshot_and_log(db, new_pipeline, kafka, monkeypatch):
    monkeypatch.setenv("TZ", "America/Denver")
    types = TYPES | (MARIADB_TYPES if db.server.is_mariadb else {})
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{n} {name}' for n, name in enumerate(types))})")

    def insert(number, literals):
        values = ", ".join(literal or "NULL" for literal in literals)
        db.execute("SET sql_mode = 'ALLOW_INVALID_DATES'", f"INSERT INTO t VALUES ({number}, {values})")

    pipeline = new_pipeline(db, "kafka", "iceberg")
    assert_every_value_arrived(types, insert, pipeline, kafka)
    assert "Iceberg has no date 0000-00-00" in pipeline.runs[0].log


@pytest.mark.parametrize("db", ["mysql"], indirect=True)
@pytest.mark.parametrize(("kind", "value"), [("date", "2023-00-09"), ("datetime", "2023-02-30 08:00:00")])
def test_a_date_that_is_in_no_calendar_reaches_iceberg_only_as_text(db, new_pipeline, kind, value):
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, v {kind})")
    db.execute("SET sql_mode = 'ALLOW_INVALID_DATES'", f"INSERT INTO t VALUES (1, '{value}')")
    pipeline = new_pipeline(db, "iceberg")
    assert f"{value} does not fit" in pipeline.refusal()
    pipeline.source["text-columns"] = db.pattern("t.v")
    pipeline.resnapshot(db.pattern("t"))
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"id": 1, "v": value}]


@on_mysql_and_mariadb
def test_negative_and_long_times_are_exact_and_iceberg_takes_them_as_text(db, new_pipeline):
    times = ["-700:10:20", "838:59:59", "-00:00:01.25", "-00:00:00.01", "24:00:00"]
    db.execute("CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, t2 time(2), t4 time(4), t6 time(6))")
    insert = "INSERT INTO t (t2, t4, t6) VALUES " + ", ".join(f"('{time}', '{time}', '{time}')" for time in times)
    pipeline = new_pipeline(db, "print")
    for _ in "snapshot", "log":
        db.execute(insert)
        assert [list(change["after"].values())[1:] for change in pipeline.printed()] == [[time] * 3 for time in times]

    pipeline.sinks[0] = {"type": "iceberg", "catalog.properties.warehouse": "warehouse"}
    pipeline.resnapshot(f"{db.name}.t")
    assert "key id=1, column t2, at the snapshot: -700:10:20 does not fit Iceberg's TIME" in pipeline.refusal()
    pipeline.source["text-columns"] = rf"{db.name}.t.t\d"
    pipeline.resnapshot(f"{db.name}.t")
    pipeline.catch_up()
    assert sorted(row["t6"] for row in pipeline.iceberg_rows("t")) == sorted(times * 2)


@on("mysql")
def test_json_has_the_servers_own_text_in_both_phases(db, new_pipeline):
    dice = random.Random(5)
    doubles = [f"{dice.uniform(-10, 10):.{dice.randrange(17)}f}e{dice.randint(-25, 25)}" for _ in range(300)]
    documents = [
        f"JSON_ARRAY({', '.join(doubles)}, 0e0, -0e0, 1e15, 1e14, 1e-15, 1e-16, 1234567890123456.5e0)",
        "JSON_OBJECT('a', 1e20, 'd', NOW(6), 'n', 1.50, 'day', DATE'2024-02-29', 't', TIME'-100:00:01.5')",
        "JSON_ARRAY(x'CAFE', CAST(REPEAT('b', 200) AS BINARY), b'101', -0.5, CAST(1 AS DECIMAL(65, 30)))",
        "JSON_ARRAY(-1, 65535, -70000, 4294967295, -9223372036854775808, 18446744073709551615, true, false, '')",
        r"""CAST('{"k\"\\": "\u0001\b\f\n\r\t\u007f/😀", "": {"x": [[], {}]}}' AS JSON)""".replace("\\", "\\\\"),
        "JSON_OBJECT('large', REPEAT('x', 70000), 'n', 70000, 'list', JSON_ARRAY(1, 'a'))",
        "CAST('\"alone\"' AS JSON)",
    ]
    db.execute("CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, n int, doc json)")
    db.execute(*(f"INSERT INTO t (doc) VALUES ({document})" for document in documents))
    pipeline = new_pipeline(db, "print")
    read = [change["after"]["doc"] for change in pipeline.printed()]
    db.execute("UPDATE t SET n = 1")
    for change, expected in zip(pipeline.printed(), read, strict=True):
        assert change["after"]["doc"].split(", ") == expected.split(", ")
    assert len(read) == len(documents)


@on_mysql_and_mariadb
def test_enum_labels_are_those_of_the_rows_time(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, e enum('lo', 'hi'))")
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    db.execute(
        "INSERT INTO t VALUES (1, 'hi')",
        "ALTER TABLE t MODIFY e enum('hi', 'x', 'lo')",
        "INSERT INTO t VALUES (2, 'hi')",
    )
    assert [change["after"]["e"] for change in pipeline.printed()] == ["hi", "hi"]


@on_mysql_and_mariadb
@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("a enum('z', 'm', 'a'), b set('y', 'x', 'w')", "1 + n % 3, n % 8"),
        ("a varchar(9) CHARACTER SET latin1, b bit(9)", "ELT(1 + n % 4, 'a', 'B', 'É', 'z'''), n"),
        ("a time(1), b float", "SEC_TO_TIME(n % 5 * 1000.5), n / 7"),
        ("a bigint unsigned, b varbinary(16)", "18446744073709551615 - n % 9, UNHEX(MD5(n))"),
        ("a timestamp(2), b decimal(50, 2)", "'2020-01-01' + INTERVAL n % 11 * 0.25 SECOND, n - 100.5"),
    ],
)
def test_keys_of_any_type_are_cut_into_ranges(db, new_pipeline, kafka, key, values):
    db.execute(
        f"CREATE TABLE t ({key}, n int, version int, PRIMARY KEY (a, b, n))", db.fill("t", f"{values}, n, 0", 200)
    )
    pipeline = new_pipeline(db, "kafka", chunk=3)
    run, updates = pipeline.start().until_started(), 0
    while "copied" not in run.log and run.process.poll() is None:
        db.execute("UPDATE t SET version = version + 1 WHERE n % 7 = 0")
        updates += 1
    run.stop()
    pipeline.catch_up()
    histories = {}
    for record in read_topic(kafka, f"{db.name}.t"):
        histories.setdefault(record.value["after"]["n"], []).append(record.value["after"]["version"])
    assert histories == {n: list(range(histories[n][0], 1 if n % 7 else updates + 1)) for n in range(1, 201)}
