"""The Paimon sink's values, keys and partitions, as Paimon's own readers find them."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from servers.paimon import pypaimon_rows
from support.kinds import heavy
from support.outcomes import assert_verified, keep_dead_letters
from support.paimon import SINK, Lake
from support.pipeline import in_order

# Each column's type in PostgreSQL and in Paimon, and two values.
COLUMNS = {
    "flag": ("boolean", "BOOLEAN", "true", "false"),
    "small": ("smallint", "SMALLINT", "-32768", "32767"),
    "medium": ("int", "INT", "-2147483648", "2147483647"),
    "large": ("bigint", "BIGINT", "-9223372036854775808", "9223372036854775807"),
    "single": ("real", "FLOAT", "-1.5", "Infinity"),
    "double": ("float8", "DOUBLE", "0.1", "-1e308"),
    "digit": ("numeric(1, 0)", "DECIMAL(1, 0)", "-9", "9"),
    "nine": ("numeric(9, 2)", "DECIMAL(9, 2)", "-9999999.99", "0.01"),
    "eighteen": ("numeric(18, 18)", "DECIMAL(18, 18)", "-0.999999999999999999", "0"),
    "nineteen": ("numeric(19, 0)", "DECIMAL(19, 0)", "-9999999999999999999", "128"),
    "widest": ("numeric(38, 9)", "DECIMAL(38, 9)", "-" + "9" * 29 + "." + "9" * 9, "1"),
    "words": ("text", "STRING", "", "é😀"),
    "raw": ("bytea", "BYTES", "", r"\x00ff"),
    "day": ("date", "DATE", "0001-01-01", "9999-12-31"),
    "clock": ("time(3)", "TIME(3)", "00:00", "23:59:59.999"),
    "local": ("timestamp", "TIMESTAMP(6)", "1969-12-31 23:59:59.999999", "9999-12-31 23:59:59.999999"),
    "instant": ("timestamptz", "TIMESTAMP(6) WITH LOCAL TIME ZONE", "1900-01-01 00:00Z", "2031-05-09 08:15:00.000001Z"),
    "numbers": ("int[]", {"type": "ARRAY", "element": "INT"}, "{}", "{1,NULL}"),
    "digits": ("numeric(1, 0)[]", {"type": "ARRAY", "element": "DECIMAL(1, 0)"}, "{-1}", "{9,NULL}"),
    "clocks": ("time(3)[]", {"type": "ARRAY", "element": "TIME(3)"}, "{08:15:00.25}", "{NULL}"),
}
KEYS = {
    "boolean": ["true", "false"],
    "smallint": ["-300", "-1", "0", "1", "256"],
    "int": ["-2147483648", "-1", "0", "256", "70000"],
    "bigint": ["-9223372036854775808", "-1", "0", "4294967296"],
    "numeric(1, 0)": ["-9", "0", "9"],
    "numeric(18, 2)": ["-1.29", "0", "1.28", "9999999999999999.99"],
    "numeric(38, 2)": ["-1.29", "-1.28", "0", "1.27", "1.28", "9" * 36],
    # U+FF5E comes before the emoji in UTF-8, and after it in Java's strings.
    "text": ["", "B", "a", "1234567", "12345678", "é", "\uff5e", "😀", "x" * 300],
    "bytea": ["", r"\x00", r"\x7f", r"\x80", r"\xff00000000000000ff"],
    "date": ["0001-01-01", "1969-12-31", "1970-01-01", "9999-12-31"],
    "time(3)": ["00:00", "00:00:00.001", "23:59:59.999"],
    "timestamp": ["1969-12-31 23:59:59.999999", "1970-01-01", "1970-01-01 00:00:00.000001", "9999-12-31"],
    "timestamptz": ["1969-12-31 23:59:59.9995Z", "2031-05-09 08:15:00.123456Z", "2031-05-09 08:15:00.123457Z"],
}
NESTED = (
    "id INT, buyer ROW<id INT, at TIMESTAMP_LTZ, paid DECIMAL(1, 0)>, items ARRAY<ROW<sku STRING, due TIME>>, "
    "tags MAP<STRING, ARRAY<INT>>, stock MAP<INT, ROW<day DATE>>, extra JSON"
)
NESTED_RECORD = {
    "id": 1,
    "buyer": {"id": 7, "at": "2031-05-09 08:15:00.25Z", "paid": 3},
    "items": [{"sku": "a", "due": "08:15:00.25"}, None],
    "tags": {"k": [1, None], "none": None},
    "stock": {"4": {"day": "2031-05-09"}},
    "extra": {"a": [1]},
}
NESTED_ROW = NESTED_RECORD | {
    "buyer": {"id": 7, "at": datetime(2031, 5, 9, 8, 15, 0, 250_000, UTC), "paid": Decimal(3)},
    "items": [{"sku": "a", "due": time(8, 15, 0, 250_000)}, None],
    "stock": {4: {"day": date(2031, 5, 9)}},
    "extra": '{"a":[1]}',
}


@pytest.fixture
def lake(servers, tmp_path, db):
    return Lake(servers, tmp_path, db)


@pytest.fixture
def pipeline(db, new_pipeline):
    return new_pipeline(db, dict(SINK))


def read_file(pipeline, columns, records, **more):
    """Makes the pipeline's source a file, with the table `default.t`."""
    pipeline.file.with_name("t.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    pipeline.source = {"type": "file", "tables": [{"name": "t", "path": "t.jsonl", "columns": columns, **more}]}


def deliver_every_type(db, pipeline):
    def insert(first):
        rows = [", ".join(f"'{column[index]}'" for column in COLUMNS.values()) for index in (2, 3)]
        db.execute(f"INSERT INTO t VALUES ({first}, {rows[0]}), ({first + 1}, {rows[1]})")
        db.execute(f"INSERT INTO t VALUES ({first + 2})")

    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'{n} {c[0]}' for n, c in COLUMNS.items())})")
    insert(1)
    pipeline.sinks[0]["table.properties.bucket"] = 1
    pipeline.catch_up()
    insert(4)
    pipeline.catch_up()


def test_every_type_arrives_from_the_snapshot_and_the_log_and_outlasts_a_compaction(db, lake, pipeline):
    deliver_every_type(db, pipeline)
    assert lake.table("t").describe().columns == {"id": "INT NOT NULL"} | {n: c[1] for n, c in COLUMNS.items()}
    lake.assert_is_current("t")
    lake.assert_finds_each_row("t", "digit", "nine", "nineteen", "clock", "local")
    assert_verified(pipeline)

    # Files whose keys do not overlap would only be moved to another level.
    db.execute("UPDATE t SET small = 0 WHERE id IN (3, 6)")
    pipeline.catch_up()
    lake.table("t").compact()
    lake.assert_is_current("t")
    assert_verified(pipeline)


@pytest.mark.heavy
def test_pypaimon_reads_every_type_and_merges_changes(db, lake, pipeline):
    deliver_every_type(db, pipeline)
    db.execute("DELETE FROM t WHERE id = 3", "ALTER TABLE t ADD note text", "ALTER TABLE t RENAME words TO said")
    db.execute("UPDATE t SET note = 'new' WHERE id = 2")
    pipeline.catch_up()
    assert in_order(pypaimon_rows(lake.warehouse, lake.name("t"))) == db.rows("t")
    assert [row["note"] for row in pypaimon_rows(lake.warehouse, lake.name("t"), {"id": 2})] == ["new"]


@pytest.mark.heavy
def test_pypaimon_reads_nested_types_in_a_partitioned_append_table(lake, pipeline):
    read_file(pipeline, NESTED, [NESTED_RECORD, {"id": 2}])
    pipeline.sinks[0]["partition.key"] = "t:id"
    pipeline.catch_up()
    assert pypaimon_rows(lake.warehouse, "default.t", {"id": 1}) == [NESTED_ROW]


def test_nested_columns_gain_and_widen_fields_beside_compacted_files(servers, tmp_path, topics, new_pipeline):
    topics.declare("t", NESTED, **{"primary-keys": "id"})
    lake, pipeline = Lake(servers, tmp_path, topics), new_pipeline(topics, SINK | {"table.properties.bucket": 1})
    empty = dict.fromkeys(NESTED_ROW) | {"id": 2, "items": [], "tags": {}}
    for _ in range(2):
        topics.send("t", NESTED_RECORD, empty)
        pipeline.catch_up()
        assert lake.rows("default.t") == in_order([NESTED_ROW, empty])
    lake.table("default.t").compact()

    columns = NESTED.replace("ROW<id INT", "ROW<vip BOOLEAN, id BIGINT").replace("sku STRING, ", "")
    topics.tables[0]["columns"] = columns
    topics.send("t", {"id": 3, "buyer": {"vip": True, "id": 2**40}})
    pipeline.catch_up("--on-edit", "continue")
    old = NESTED_ROW | {"buyer": {"vip": None} | NESTED_ROW["buyer"], "items": [{"due": time(8, 15, 0, 250_000)}, None]}
    new = dict.fromkeys(NESTED_ROW) | {"id": 3, "buyer": {"vip": True, "id": 2**40, "at": None, "paid": None}}
    assert lake.rows("default.t") == in_order([old, empty, new])
    assert len(pipeline.report("peek", "t")["tables"][0]["rows"]) == 3
    lake.table("default.t").compact()
    assert lake.rows("default.t") == in_order([old, empty, new])


@pytest.mark.parametrize("buckets", [heavy(1), 3])
def test_java_finds_and_merges_keys_of_every_type(db, lake, pipeline, buckets):
    keys = {f"k{number}": "k" for number in range(len(KEYS))}
    for table, (sql_type, values) in zip(keys, KEYS.items(), strict=True):
        rows = ", ".join(f"('{value}', {number})" for number, value in enumerate(values))
        db.execute(f"CREATE TABLE {table} (k {sql_type} PRIMARY KEY, n int); INSERT INTO {table} VALUES {rows}")
    db.execute(
        "CREATE TABLE mixed (n int, a text, b numeric(38, 2), c timestamp, PRIMARY KEY (c, a, b))",
        db.fill("mixed", "n, repeat('é', n % 6), n - 6, timestamp '1970-01-01' - n % 3 * interval '1 us'", 12),
    )
    keys["mixed"] = "a b c"
    pipeline.sinks[0]["table.properties.bucket"] = buckets
    pipeline.catch_up()
    db.execute(";".join(f"UPDATE {t} SET n = -n WHERE n % 2 = 0; DELETE FROM {t} WHERE n = 1" for t in keys))
    pipeline.catch_up()

    for table, key in keys.items():
        lake.assert_is_current(table)
        lake.assert_finds_each_row(table, *key.split())
        # Java's versions replace the sink's only if both have put them in one bucket.
        lake.table(table).write(db.rows(table))
        lake.table(table).compact()
        lake.assert_is_current(table)
    assert lake.table("mixed").describe().primary_keys == ["c", "a", "b"]


def test_java_finds_partitions_with_odd_names(db, lake, pipeline):
    names = ["", " ", "\u00a0", "a b", "a/b", "..", "50%", "a=b:c", "é😀", "x\ny", "*?[]{}^#\\\"''", "+&,;<>@~|$"]
    db.execute(
        'CREATE TABLE t (id int, "a:b" text, day date, n int, PRIMARY KEY (day, id, "a:b"))',
        "CREATE TABLE events (name text, flag boolean, small smallint, large bigint)",
        "INSERT INTO events VALUES (NULL, NULL, NULL, NULL), ('', true, -1, -1), ('a', false, 300, 5000000000)",
        *(f"INSERT INTO t VALUES (1, '{name}', date '1969-12-31' + {n % 3}, {n})" for n, name in enumerate(names)),
    )
    pipeline.source["append-only-tables"] = db.pattern("events")
    pipeline.sinks[0]["partition.key"] = f"{db.namespace}.events:name,flag,small,large"
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", "partition-keys": "a:b, day"}
    pipeline.catch_up()
    db.execute("""UPDATE t SET "a:b" = 'moved' WHERE n = 4""", "UPDATE t SET n = -n WHERE n > 5")
    pipeline.catch_up()

    assert lake.table("t").describe().partition_keys == ["a:b", "day"]
    lake.assert_finds_each_row("t", "a:b", "day", "id")
    lake.assert_finds_each_row("events", "name", "flag", "small", "large")
    lake.table("t").compact()
    lake.assert_is_current("t", "events")
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    lake.assert_is_current("t")
    assert pipeline.command("verify").returncode == 0


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [("at", "08:15:00.000001", "does not fit"), ("part", "x" * 300, "partition"), ("code", None, "NULL")],
    ids=["microseconds", "long partition", "null key"],
)
def test_a_value_that_paimon_cannot_hold_fails_only_its_row(db, lake, pipeline, column, value, words):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, code text, part text, at time)")
    db.log_whole_old_rows("t")
    keys = {"primary-keys": "code, part", "partition-keys": "part"}
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", **keys}
    pipeline.catch_up()
    with db.connect() as connection:
        for number, odd in (1, {}), (2, {column: value}), (3, {}):
            row = {"id": number, "code": f"c{number}", "part": "p", "at": "08:15"} | odd
            connection.execute("INSERT INTO t VALUES (%s, %s, %s, %s)", list(row.values()))
    log = pipeline.refusal()
    assert (f"{db.namespace}.t" in log, column in log, words in log) == (True, True, True), log

    keep_dead_letters(pipeline)
    pipeline.catch_up()
    assert (lake.values("t", "id"), len(lake.rows("dead"))) == ([1, 3], 1)
