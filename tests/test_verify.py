"""`verify` finds what is planted, and nothing else."""

import json

import pytest

from support.kafka import produce, read_topic
from support.kinds import heavy, on, on_each_product
from support.outcomes import assert_verified_under_writes
from support.workload import Workload
from warehouse import open_catalog


def differences(pipeline):
    result = pipeline.command("verify", "--format", "json")
    assert result.returncode == 1, result.stderr
    tables = json.loads(result.stdout)["tables"]
    return {(t["sink"], d["kind"], d["key"], *d.get("columns", [])) for t in tables for d in t["differences"]}


@pytest.mark.heavy
@on_each_product
def test_constant_writes_raise_no_alarm(db, new_pipeline):
    assert_verified_under_writes(new_pipeline(db, "kafka", "iceberg"), Workload(db), table_count=10)


@on("postgres", heavy("mysql"), "mariadb")
@pytest.mark.parametrize("is_running", [heavy(False), True])
def test_planted_rows_are_named(db, new_pipeline, kafka, is_running):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a int, b varchar(9))", db.fill("t", "n, n, 'low'", 300))
    pipeline, topic = new_pipeline(db, "kafka", "iceberg", chunk=50), f"{db.namespace}.t"
    pipeline.rules["transform"] = {"source-table": topic, "projection": "id, a, UPPER(b) AS b", "filter": "id <= 200"}
    pipeline.catch_up()
    assert [table["rows"] for table in pipeline.report("verify")["tables"]] == [200, 200]

    partitions = {json.loads(record.key)["id"]: record.partition for record in read_topic(kafka, topic)}
    for key, op, before, after in [(1, "d", {"id": 1}, None), (2, "u", None, {"id": 2, "a": 2, "b": "low"})]:
        produce(kafka, topic, [({"id": key}, {"op": op, "before": before, "after": after})], partitions[key])
    produce(kafka, topic, [({"id": 250}, {"op": "c", "before": None, "after": {"id": 250, "a": 1, "b": "LOW"}})])
    with open_catalog(pipeline.warehouse) as catalog:
        table = catalog.load_table((db.namespace, "t"))
        rows = table.scan().to_arrow().slice(0, 0)
        planted = [{"id": 4, "a": 0, "b": "LOW"}, {"id": 999, "a": 1, "b": None}, {"id": 5, "a": 5, "b": "LOW"}]
        table.overwrite(rows.from_pylist(planted, rows.schema), "id in (3, 4)")
    if is_running:
        pipeline.start().until_started()
    assert differences(pipeline) == {
        ("kafka", "missing", "id=1"),
        ("kafka", "altered", "id=2", "b"),
        ("kafka", "extra", "id=250"),
        ("iceberg", "missing", "id=3"),
        ("iceberg", "altered", "id=4", "a"),
        ("iceberg", "extra", "id=5"),
        ("iceberg", "extra", "id=999"),
    }
    assert "  altered  id=4: a\n" in pipeline.command("verify").stdout


@pytest.mark.heavy
def test_types_schema_changes_and_merges_raise_no_alarm(db, new_pipeline):
    columns = "id int PRIMARY KEY, n numeric(6, 2), f real, at timestamptz, b bytea, l text[], j jsonb, s smallint"
    values = """1.50, 0.1, '2026-01-01 10:00:00.5Z', '\\xCAFE', '{a,NULL}', '{"a": 1}', 3"""
    db.execute(f"CREATE TABLE t1 ({columns}); CREATE TABLE t2 ({columns}); CREATE TABLE u ({columns})")
    for number, table in enumerate(["t1", "t2", "u"]):
        db.execute(f"INSERT INTO {table} VALUES ({number}, {values})", f"INSERT INTO {table} VALUES ({number + 10})")
    pipeline = new_pipeline(db, "kafka", "iceberg", "print")
    merge = {"source-table": rf"{db.namespace}.t\d", "sink-table": f"{db.namespace}.t", "keys-disjoint": True}
    pipeline.rules["route"] = merge
    stamped = r"\*, NOW() AS seen"
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.u", "projection": stamped}
    pipeline.catch_up()
    db.execute("ALTER TABLE u ADD c int DEFAULT 7, ALTER s TYPE bigint", "ALTER TABLE u RENAME b TO raw")
    db.execute("INSERT INTO u VALUES (20)", "DELETE FROM t2 WHERE id = 11")
    pipeline.catch_up()
    found = [(t["sink"], t["skipped"], t["skipped_columns"]) for t in pipeline.report("verify")["tables"]]
    assert found[3:] == [
        ("kafka", None, ["seen"]),
        ("iceberg", None, ["seen"]),
        ("print", "this sink cannot be read", ["seen"]),
    ]
