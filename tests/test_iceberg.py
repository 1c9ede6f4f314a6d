import json
import random
import shutil

import pyarrow as pa
import pytest
from pyiceberg.manifest import DataFileContent

from support.pipeline import history
from support.ways_on import catch_up_or_follow_advice
from warehouse import open_catalog


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t SELECT n, 0 FROM generate_series(1, 100) n")
    return new_pipeline(db, "iceberg")


def test_deletes_are_by_position_and_no_commit_is_empty(db, pipeline):
    steps = [
        "SELECT",
        "UPDATE t SET n = 1 WHERE id < 11",
        "SELECT",
        "DELETE FROM t WHERE id > 95",
        "TRUNCATE t",
        "TRUNCATE t",
    ]
    for statement in steps:
        db.execute(statement)
        pipeline.catch_up()
        pipeline.assert_iceberg_is_current("t")
    table = pipeline.iceberg("t")
    summaries = [snapshot.summary for snapshot in history(table)]
    assert [(s.operation.value, s["total-records"], s["total-position-deletes"]) for s in summaries] == [
        ("append", "100", "0"),
        ("overwrite", "110", "10"),
        ("delete", "110", "15"),
        ("delete", "0", "0"),
    ]
    contents = table.inspect.files(history(table)[2].snapshot_id)["content"].to_pylist()
    assert sorted(contents) == [DataFileContent.DATA] * 2 + [DataFileContent.POSITION_DELETES] * 2
    assert (table.format_version, table.schema().identifier_field_names()) == (2, {"id"})
    assert not list(pipeline.warehouse.glob("**/*.removals.stats"))


def test_equal_rows_without_a_key_are_deleted_one_for_one(db, new_pipeline):
    db.execute("CREATE TABLE t (a int, b text)")
    db.log_whole_old_rows("t")
    pipeline, dice = new_pipeline(db, "iceberg"), random.Random(3)
    for _ in range(4):
        statements = []
        for _ in range(60):
            a, b = dice.choice(["1", "2", "NULL"]), dice.choice(["'x'", "''", "NULL"])
            one = f"WHERE ctid = (SELECT min(ctid) FROM t WHERE a IS NOT DISTINCT FROM {a})"
            insert = f"INSERT INTO t VALUES ({a}, {b})"
            statements.append(dice.choice([insert, insert, f"DELETE FROM t {one}", f"UPDATE t SET b = {b} {one}"]))
        db.execute(*statements)
        assert "found no old row" not in pipeline.catch_up().log
        pipeline.assert_iceberg_is_current("t")


def test_long_keys_and_a_hot_row(db, new_pipeline):
    db.execute(
        "CREATE TABLE t (id text PRIMARY KEY, n int)",
        "INSERT INTO t SELECT repeat(md5(n::text), 1 + n % 5), 0 FROM generate_series(1, 2000) n",
    )
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute(
        "DELETE FROM t WHERE id IN ((SELECT min(id) FROM t), (SELECT max(id) FROM t)) OR id ~ '^.0'",
        "DO $$ BEGIN FOR i IN 1..2000 LOOP UPDATE t SET n = i WHERE id = md5('5'); END LOOP; END $$",
    )
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.filterwarnings("ignore:Iceberg does not have a dictionary type")
def test_another_engine_may_rewrite_and_expire_between_commits(db, pipeline):
    run = pipeline.start().until_started()
    for number in range(1, 3):
        db.execute(f"UPDATE t SET n = {number} WHERE id % 2 = 0", f"DELETE FROM t WHERE id = {number}")
        run.until(lambda: pipeline.iceberg_is_current("t"), "the changes")
        with open_catalog(pipeline.warehouse) as catalog:
            table = catalog.load_table((db.namespace, "t"))
            table.overwrite(table.scan().to_arrow().sort_by([("id", "descending")]))
            table.maintenance.expire_snapshots().by_ids([old.snapshot_id for old in history(table)[:-1]]).commit()
    run.kill()
    db.execute("UPDATE t SET n = 9 WHERE id % 3 = 0")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_a_table_that_is_not_the_pipelines_own_is_left_alone(db, pipeline):
    pipeline.warehouse.mkdir()
    with open_catalog(pipeline.warehouse) as catalog:
        catalog.create_namespace(db.namespace)
        catalog.create_table((db.namespace, "t"), pa.schema([("id", pa.int32())]))
        assert "exists, and no pipeline made it" in pipeline.refusal()
        assert db.slot("slot_name") is None
        catalog.drop_table((db.namespace, "t"))
    pipeline.catch_up()
    shutil.rmtree(pipeline.state)
    assert "but the state in `state.dir` is missing" in pipeline.refusal()


@pytest.mark.parametrize("accident", ["dropped", "restored"])
def test_a_table_that_has_lost_commits_is_filled_again(db, pipeline, accident):
    pipeline.catch_up()
    backup = (pipeline.warehouse / "catalog.db").read_bytes()
    db.execute("DELETE FROM t WHERE id > 10")
    pipeline.catch_up()
    if accident == "dropped":
        shutil.rmtree(pipeline.warehouse)
    else:
        (pipeline.warehouse / "catalog.db").write_bytes(backup)
    if accident == "dropped":
        assert "dropped or replaced" in pipeline.refusal()
        db.await_free_slot()
        pipeline.resnapshot(f"{db.namespace}.t")
    catch_up_or_follow_advice(pipeline, f"{db.namespace}.t")
    pipeline.assert_iceberg_is_current("t")


def test_a_sink_added_later_does_not_start_half_way(db, pipeline):
    iceberg = pipeline.sinks.pop()
    pipeline.sinks.append({"type": "print"})
    pipeline.catch_up()
    pipeline.sinks.append(iceberg)
    assert "without its earlier rows" in pipeline.refusal()
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_each_sink_gets_its_own_tables(db, pipeline):
    db.execute("CREATE TABLE u (id int PRIMARY KEY)", "INSERT INTO u VALUES (1)")
    pipeline.sinks[0]["tables"] = f"{db.namespace}.t"
    assert f"no sink takes table {db.namespace}.u" in pipeline.refusal()
    pipeline.sinks.append({"type": "print", "tables": [f"{db.namespace}.u"]})
    assert pipeline.printed() == [{"table": f"{db.namespace}.u", "op": "r", "before": None, "after": {"id": 1}}]
    with open_catalog(pipeline.warehouse) as catalog:
        assert catalog.list_tables(db.namespace) == [(db.namespace, "t")]
    assert json.loads(pipeline.iceberg("t").properties["pipeline.marker"])["pipeline"] == db.name
