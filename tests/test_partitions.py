"""Partitions by any column, with the values that other libraries compute."""

import json
import re
import subprocess
from pathlib import Path

import fastavro
import pyarrow as pa
import pyarrow.parquet
import pytest
from pyiceberg.avro.decoder import StreamingBinaryDecoder
from pyiceberg.types import IntegerType, LongType

from servers import lake
from support.pipeline import history, in_order

pytestmark = pytest.mark.filterwarnings("ignore:Iceberg does not have a dictionary type")

# With what Java makes of each. It leaves letters beyond ASCII as they are, which not every Avro library takes.
NAMES = {
    "Order Date": "Order_x20Date",
    "a-b": "a_x2Db",
    "1st": "_1st",
    "a.b": "a_x2Eb",
    "price $": "price_x20_x24",
    "año": None,
    "日付": None,
}


def local(path):
    return Path(path.removeprefix("file://"))


def partitioned_by(db, new_pipeline, column, term="{}"):
    db.execute(f'CREATE TABLE t (id int PRIMARY KEY, "{column}" int, n int)', db.fill("t", "n, n % 3, 0", 12))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0] |= {"partition.key": f"{db.namespace}.t:{term.format(column)}"}
    return pipeline


def manifests(table):
    return [local(manifest.manifest_path) for manifest in table.current_snapshot().manifests(table.io)]


def partition_names(manifest):
    with manifest.open("rb") as file:
        return [name for entry in fastavro.reader(file) for name in entry["data_file"]["partition"]]


def change_and_compact(db, pipeline, column):
    pipeline.sinks[0]["sink.compaction.commit.interval"] = 2
    db.execute(f'UPDATE t SET n = 1 WHERE id < 4; UPDATE t SET "{column}" = 7 WHERE id = 5; DELETE FROM t WHERE id = 6')
    assert "upkeep" not in pipeline.catch_up().log
    pipeline.assert_iceberg_is_current("t")
    assert "replace" in {snapshot.summary.operation.value for snapshot in history(pipeline.iceberg("t"))}


@pytest.mark.parametrize(("column", "term"), [*((name, "{}") for name in NAMES), ("Order Date", "bucket[2]({})")])
def test_a_partition_column_may_have_a_name_that_avro_does_not_allow(db, new_pipeline, column, term):
    pipeline = partitioned_by(db, new_pipeline, column, term)
    pipeline.catch_up()
    change_and_compact(db, pipeline, column)
    assert pipeline.report("verify")["different"] == 0
    table = pipeline.iceberg("t")
    assert table.spec().fields[0].name.startswith(column)
    for manifest in manifests(table) if NAMES[column] else []:
        assert all(name.startswith(NAMES[column]) for name in partition_names(manifest))


@pytest.mark.parametrize("version", [2, 3])
def test_java_reads_a_table_that_is_partitioned_by_such_names(db, new_pipeline, version):
    columns, values = ", ".join(f'"{name}" int' for name in NAMES), ", ".join("n % 2" for _ in NAMES)
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, {columns})", db.fill("t", f"n, {values}", 6))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.use_catalog({"type": "hadoop", "warehouse": "warehouse"})
    pipeline.sinks[0]["partition.key"] = f"{db.namespace}.t:{','.join(NAMES)}"
    pipeline.sinks[0]["table.properties.format-version"] = version
    pipeline.catch_up()
    db.execute('UPDATE t SET "a-b" = 5 WHERE id = 1; DELETE FROM t WHERE id = 2')
    pipeline.catch_up()
    command = lake("read", str(pipeline.warehouse / db.namespace / "t"))
    command.insert(1, "-Dfile.encoding=UTF-8")
    command.insert(1, "-Dstdout.encoding=UTF-8")
    printed = subprocess.run(command, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    spelt = ({name: str(value) for name, value in row.items()} for row in db.rows("t"))
    assert in_order(json.loads(printed.stdout)) == in_order(spelt)


@pytest.mark.parametrize("column", ["Order Date", "año"])
def test_another_engines_manifests_with_such_names_are_read(db, new_pipeline, column):
    pipeline = partitioned_by(db, new_pipeline, column)
    pipeline.catch_up()
    with pipeline.open_catalog() as catalog:
        table = catalog.load_table((db.namespace, "t"))
        table.overwrite(table.scan().to_arrow())
    change_and_compact(db, pipeline, column)


def spell_as_it_is(manifest, column):
    """Version 0.1 put the column's own name in the Avro schema. Spaces keep the file's length."""
    [name], content = set(partition_names(manifest)), manifest.read_bytes()
    with manifest.open("rb") as file:
        schema = fastavro.reader(file).metadata["avro.schema"].encode()
    written = f'"{name}"'.encode()
    assert written in schema
    manifest.write_bytes(content.replace(schema, schema.replace(written, f'"{column}"'.encode().ljust(len(written)))))


@pytest.mark.parametrize("column", ["Order Date", "a-b", "año"])
def test_a_table_whose_manifests_have_such_names_as_they_are_recovers(db, new_pipeline, column):
    pipeline = partitioned_by(db, new_pipeline, column)
    pipeline.catch_up()
    run = pipeline.start(fault="stored:2").until_started()
    db.execute("UPDATE t SET n = 9 WHERE id = 9")
    run.wait()
    assert "fault point" in run.log, run.log
    for manifest in manifests(pipeline.iceberg("t")):
        spell_as_it_is(manifest, column)
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    change_and_compact(db, pipeline, column)


CALENDAR = ["year", "month", "day"]
MOMENTS = [
    "0001-01-01 00:00:00",
    "1582-10-10 12:00:00.5",
    "1677-09-21 00:12:43.145224",
    "1900-02-28 23:59:59.999999",
    "1968-12-31 23:59:59.999999",
    "1969-01-01 00:00:00",
    "1969-12-30 23:59:59.5",
    "1969-12-31 00:00:00",
    "1969-12-31 23:00:00",
    "1969-12-31 23:59:59.999999",
    "1970-01-01 00:00:00",
    "1970-01-01 00:59:59.999999",
    "2024-02-29 23:59:59.999999",
    "2262-04-11 23:47:16.854776",
    "9999-12-31 23:59:59.999999",
]
NUMBERS = [-11, -10, -1, 0, 1, 9, 10]
# For each type, the transforms that it takes and values at their edges.
EDGES = {
    "boolean": (["identity"], ["true", "false"]),
    "smallint": (["identity", "bucket[7]", "truncate[10]"], [-(2**15), *NUMBERS, 2**15 - 1]),
    "int": (["identity", "bucket[7]", "truncate[10]", "truncate[2147483647]"], [-(2**31), *NUMBERS, 2**31 - 1]),
    "bigint": (["identity", "bucket[2147483647]", "truncate[10]"], [-(2**63), *NUMBERS, 2**63 - 1]),
    "real": (["identity"], ["-Infinity", "-0", 0, 0.1, 3.4e38, "Infinity", "NaN"]),
    "float8": (["identity"], ["-Infinity", "-0", 0, 0.1, 5e-324, 1.7976931348623157e308, "Infinity", "NaN"]),
    "numeric(5, 2)": (["identity", "bucket[7]", "truncate[50]"], [-999.5, -1.29, -1.28, -0.01, 0, 1.27, 1.28, 999.99]),
    "numeric(38, 0)": (["identity", "bucket[7]", "truncate[10]"], [10 - 10**38, -(2**63) - 1, -1, 0, 10**38 - 1]),
    "text": (
        ["identity", "bucket[7]", "truncate[2]"],
        ["", " ", "a", "abc", "null", "../=%", "é日本", "😀😀😀", "x" * 300],
    ),
    "uuid": (["identity", "bucket[7]", "truncate[2]"], ["f79c3e09-677c-4bbd-a479-3f349cb785e7"]),
    "bytea": (
        ["identity", "bucket[7]", "truncate[2]"],
        [r"\x", r"\x00", r"\x0001", r"\x000102", r"\xffc328", r"\x0a0b"],
    ),
    "date": (["identity", "bucket[7]", *CALENDAR], sorted({moment[:10] for moment in MOMENTS})),
    "time": (["identity", "bucket[7]"], ["00:00:00", "00:00:00.000001", "23:59:59.999999"]),
    "timestamp": (["identity", "bucket[7]", *CALENDAR, "hour"], MOMENTS),
    "timestamptz": (["identity", "bucket[7]", *CALENDAR, "hour"], [f"{moment}Z" for moment in MOMENTS]),
}


def a_table_for_each(db, new_pipeline, sql_type, transforms, values):
    """Returns the pipeline, and the transform of each table."""
    tables = {re.sub(r"\W", "_", f"by_{transform}"): transform for transform in transforms}
    rows = ", ".join(["(0, NULL, 0)", *(f"({n}, '{value}', 0)" for n, value in enumerate(values, 1))])
    for table in tables:
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, v {sql_type}, n int); INSERT INTO {table} VALUES {rows}")
    pipeline = new_pipeline(db, "iceberg")
    terms = (f"{db.namespace}.{table}:{transform}(v)" for table, transform in tables.items())
    pipeline.sinks[0] |= {"partition.key": ";".join(terms), "sink.compaction.commit.interval": 2}
    return pipeline, tables


def stored_values(path):
    """Times as the numbers that Iceberg keeps."""
    column = pyarrow.parquet.read_table(local(path))["v"]
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32() if pa.types.is_date(column.type) else pa.int64())
    return column.to_pylist()


def assert_partitions_are_pyicebergs(table):
    [field], source = table.spec().fields, table.schema().find_field("v").field_type
    half = {IntegerType(): 2**31, LongType(): 2**63}.get(source)
    for task in table.scan().plan_files():
        found = task.file.partition[0]
        for value in stored_values(task.file.file_path):
            expected = field.transform.transform(source)(value)
            if half and expected is not None:
                # The least numbers truncate to less than their type holds, and wrap around as in Java.
                expected = (expected + half) % (2 * half) - half
            assert repr(found) == repr(expected), f"{field.transform} of {value!r}"


def live_through_changes(db, pipeline, tables, check=lambda table: None):
    for change in "SELECT FROM {}", "UPDATE {} SET n = 1", "DELETE FROM {} WHERE id % 3 = 1":
        db.execute(*(change.format(table) for table in tables))
        assert "upkeep" not in pipeline.catch_up().log
        for name in tables:
            table = pipeline.iceberg(name)
            check(table)
            rows = table.scan(selected_fields=("id", "n")).to_arrow().sort_by("id").to_pylist()
            with db.connect() as connection:
                expected = connection.execute(f"SELECT id, n FROM {name} ORDER BY id").fetchall()
            assert [(row["id"], row["n"]) for row in rows] == expected, name
    assert pipeline.report("verify")["different"] == 0


@pytest.mark.parametrize("sql_type", EDGES)
def test_each_transform_gives_pyicebergs_partitions_at_its_edges(db, new_pipeline, sql_type, monkeypatch):
    # Its compiled decoder reads a double with the precision of a float.
    monkeypatch.setattr("pyiceberg.avro.file.new_decoder", StreamingBinaryDecoder)
    pipeline, tables = a_table_for_each(db, new_pipeline, sql_type, *EDGES[sql_type])
    live_through_changes(db, pipeline, tables, assert_partitions_are_pyicebergs)


@pytest.mark.parametrize("sql_type", ["date", "timestamp", "timestamptz"])
def test_times_beyond_pythons_calendar_have_partitions_too(db, new_pipeline, sql_type):
    values = ["-infinity", "4713-01-01 BC", "0044-03-15 BC", "10000-01-01", "290000-01-01", "infinity"]
    pipeline, tables = a_table_for_each(db, new_pipeline, sql_type, EDGES[sql_type][0], values)
    live_through_changes(db, pipeline, tables)


def test_a_decimal_may_truncate_to_more_digits_than_its_column_has(db, new_pipeline):
    pipeline, tables = a_table_for_each(db, new_pipeline, "numeric(5, 2)", ["truncate[100]"], [-999.99, 1, -999.01])
    live_through_changes(db, pipeline, tables, assert_partitions_are_pyicebergs)
