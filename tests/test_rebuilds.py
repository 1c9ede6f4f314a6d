"""An Iceberg table that cannot be altered in place is built anew, and its readers see the old table or the new one."""

import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import polars
import pytest

from support.kafka import read_topic
from support.kinds import heavy, on_each_product
from support.pipeline import REBUILD_BRANCH, crash_at, in_order, read_with_duckdb, stop_in_rebuild

# A column's type, its value as an expression of n, and its new type.
RETYPED = {
    "postgres": [
        ("numeric(10, 2)", "n / 8.0", "numeric(12, 4)"),
        ("int", "n", "numeric(10, 2)"),
        ("int", "n", "text"),
        ("int", "n % 2", "boolean USING v::boolean"),
        ("date", "date '2026-01-01' + n", "timestamp"),
        ("timestamp", "timestamp '2026-01-01' + n * interval '1 hour'", "timestamptz"),
        ("text", "n", "text[] USING ARRAY[v]"),
    ],
    "mysql": [
        ("decimal(10, 2)", "n / 8.0", "decimal(12, 4)"),
        ("int", "n", "bigint unsigned"),
        ("int", "n", "varchar(20)"),
        ("date", "'2026-01-01' + INTERVAL n DAY", "datetime"),
    ],
}


@on_each_product
def test_no_change_of_type_stops_the_run(db, new_pipeline):
    changes = RETYPED[db.source()["type"]]
    tables = {f"{kind}_{number}": change for number, change in enumerate(changes) for kind in ("keyed", "empty")}
    tables["keyless"] = changes[2]
    for table, (old, value, _) in tables.items():
        db.execute(f"CREATE TABLE {table} (id int {'' if table == 'keyless' else 'PRIMARY KEY'}, v {old})")
        db.log_whole_old_rows(table)
        if not table.startswith("empty"):
            db.execute(db.fill(table, f"n, {value}", 50))
    pipeline = new_pipeline(db, "iceberg")
    run = pipeline.start()
    run.until(lambda: pipeline.report("status")["phase"] == "streaming")

    for table, (_, _, new) in tables.items():
        db.execute(db.retype(table, "v", new), f"DELETE FROM {table} WHERE id = 7")
    run.until_logged("has been rebuilt", len(tables))
    run.stop()
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current(*tables)
    assert [table for table in tables if REBUILD_BRANCH in pipeline.iceberg(table).refs()] == []
    assert pipeline.iceberg("empty_2").schema().find_type("v") == pipeline.iceberg("keyless").schema().find_type("v")


def test_rows_with_known_labels_of_an_enum_start_no_rebuild(db, new_pipeline):
    db.execute("CREATE TYPE mood AS ENUM ('sad', 'so: so'); CREATE TABLE t (id int PRIMARY KEY, v mood, vs mood[])")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (1, 'sad', '{sad}'), (2, 'so: so', NULL)")
    assert ("rebuil" in pipeline.catch_up().log, len(pipeline.iceberg_rows("t"))) == (False, 2)


MIGRATIONS = {
    "type": "ALTER TABLE t ALTER v TYPE text",
    "key's type": "ALTER TABLE t ALTER id TYPE text",
    "default": "ALTER TABLE t ADD w int NOT NULL DEFAULT 5",
    "computed default": "ALTER TABLE t ADD w float DEFAULT random()",
    "no key": "ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL",
}


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v int NOT NULL)", db.fill("t", "n, n % 3", 1500))
    return new_pipeline(db, "iceberg")


@pytest.mark.parametrize("migration", MIGRATIONS)
def test_no_version_of_the_table_is_half_filled(db, pipeline, migration):
    pipeline.catch_up()
    before, versions = db.rows("t"), len(pipeline.iceberg("t").history())
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 10
    run = pipeline.start().until_started()
    db.execute(MIGRATIONS[migration] + "; UPDATE t SET v = v WHERE id::int = 3")
    after = db.rows("t")

    def is_rebuilt():
        is_done = "has been rebuilt" in run.log
        assert pipeline.iceberg_rows("t") in ([after] if is_done else [before, after])
        return is_done

    run.until(is_rebuilt, "the rebuild to end")
    run.stop()
    table = pipeline.iceberg("t")
    for entry in table.history()[versions:]:
        assert in_order(table.scan(snapshot_id=entry.snapshot_id).to_arrow().to_pylist()) in (before, after)


def test_meanwhile_every_reader_sees_the_old_table_and_its_lag_is_told(db, pipeline):
    pipeline.catch_up()
    before = db.rows("t")
    db.execute(MIGRATIONS["type"])
    stop_in_rebuild(pipeline)

    folder = pipeline.warehouse / db.name / "t"
    assert read_with_duckdb(folder) == before
    assert in_order(polars.scan_iceberg(str(folder)).collect().to_dicts()) == pipeline.iceberg_rows("t") == before
    assert len(pipeline.report("peek", "t", "-n", 1000)["tables"][0]["rows"]) == 1000

    # An open transaction that has written to the table keeps its snapshot from going on.
    with db.connect() as writer, writer.transaction():
        writer.execute("UPDATE t SET v = v WHERE id = 1")
        run = pipeline.start("--listen", "0")
        run.until(lambda: "is being rebuilt" in pipeline.command("status", "--max-lag", "2s").stderr)
        run.until(lambda: run.status()["tables"].get(f"{db.name}.t", {}).get("phase") == "rebuilding")
        assert f'pipeline_rebuild_lag_seconds{{pipeline="{db.name}",table="{db.name}.t"}}' in run.get("/metrics")[1]
    run.until(lambda: pipeline.command("status", "--max-lag", "2s").returncode == 0)
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize("passes", [1, 2, 3, 4])
def test_a_crash_after_any_step_of_a_rebuild_loses_nothing(db, pipeline, passes):
    pipeline.catch_up()
    before = db.rows("t")
    db.execute(MIGRATIONS["type"], "DELETE FROM t WHERE id < 100")
    crash_at(pipeline, "schema-changed", passes)
    assert pipeline.iceberg_rows("t") in (before, db.rows("t"))
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize(("catalog", "version"), [("local", 3), ("rest", 2), heavy("rest", 3)])
def test_a_partition_column_changes_its_type_twice_in_one_rebuild(db, pipeline, catalog, version, request):
    if catalog == "rest":
        pipeline.use_rest_catalog(request.getfixturevalue("rest"))
    pipeline.sinks[0] |= {"partition.key": f"{db.name}.t:v", "table.properties.format-version": version}
    pipeline.catch_up()
    db.execute("ALTER TABLE t ALTER v TYPE numeric(5, 1)")
    stop_in_rebuild(pipeline)
    db.execute("ALTER TABLE t ALTER v TYPE text, ADD w int")
    pipeline.catch_up()
    db.execute("UPDATE t SET v = 'moved' WHERE id % 100 = 0")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    table = pipeline.iceberg("t")
    assert (table.scan("v = 'moved'").to_arrow().num_rows, table.schema().identifier_field_names()) == (15, {"id"})


def test_a_topic_gets_no_rows_for_a_change_that_only_iceberg_needs_them_for(db, new_pipeline, kafka):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v numeric(10, 2))", db.fill("t", "n, n", 20))
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.catch_up()
    db.execute("ALTER TABLE t ALTER v TYPE numeric", "INSERT INTO t VALUES (21, 1.555)")
    pipeline.catch_up()
    assert {row["id"]: row["v"] for row in pipeline.iceberg_rows("t")} == {
        row["id"]: str(row["v"]) for row in db.rows("t")
    }
    assert len(read_topic(kafka, f"{db.name}.t")) == 21


@pytest.mark.parametrize("is_finished", [False, True], ids=["under way", "finished"])
def test_a_rewind_undoes_a_rebuild(db, pipeline, tmp_path, is_finished):
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "saved", "--keep-log")
    db.execute(MIGRATIONS["type"], "DELETE FROM t WHERE id < 100")
    if is_finished:
        pipeline.catch_up()
    else:
        stop_in_rebuild(pipeline)
    pipeline.catch_up("--from-savepoint", tmp_path / "saved", "--rewind")
    pipeline.assert_iceberg_is_current("t")


def test_a_branch_that_another_program_removes_is_not_taken_for_the_table(db, pipeline):
    pipeline.catch_up()
    before = db.rows("t")
    db.execute(MIGRATIONS["type"])
    stop_in_rebuild(pipeline)
    with pipeline.open_catalog() as catalog:
        catalog.load_table((db.name, "t")).manage_snapshots().remove_branch(REBUILD_BRANCH).commit()
    assert ("resnapshot" in pipeline.refusal(), pipeline.iceberg_rows("t")) == (True, before)
    pipeline.resnapshot(f"{db.name}.t")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_a_rebuild_ends_although_the_table_loses_its_key_meanwhile(db, pipeline):
    pipeline.catch_up()
    db.execute(MIGRATIONS["type"])
    stop_in_rebuild(pipeline)
    db.execute(MIGRATIONS["no key"], "DELETE FROM t WHERE v = '1'")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_a_half_filled_branch_is_not_shown_when_another_table_is_routed_there(db, pipeline):
    pipeline.rules["route"] = {"source-table": rf"{db.name}.\.*", "sink-table": f"{db.name}.t"}
    db.execute("ALTER TABLE t RENAME TO first")
    pipeline.catch_up()
    before = db.rows("first")
    db.execute("ALTER TABLE first ALTER v TYPE text")
    stop_in_rebuild(pipeline)
    db.execute("DROP TABLE first; CREATE TABLE second (id int PRIMARY KEY, v text NOT NULL)")
    assert ("so the new table would lack some" in pipeline.refusal(), pipeline.iceberg_rows("t")) == (True, before)
    pipeline.resnapshot(f"{db.name}.second")
    pipeline.catch_up()


def drop_during_rebuild(db, pipeline):
    """Returns the log of the run that follows the drop."""
    pipeline.catch_up()
    db.execute(MIGRATIONS["type"], "CREATE TABLE other (id int PRIMARY KEY)")
    stop_in_rebuild(pipeline)
    db.execute("INSERT INTO t VALUES (0, 'last')", "DROP TABLE t")
    return pipeline.catch_up().log


def test_the_last_changes_of_a_table_that_is_dropped_during_its_rebuild_can_be_read(db, pipeline):
    before = db.rows("t")
    [snapshot] = re.findall(r"changes stay in Iceberg snapshot (\d+)", drop_during_rebuild(db, pipeline))
    assert pipeline.iceberg_rows("t") == before
    assert {"id": 0, "v": "last"} in pipeline.iceberg("t").scan(snapshot_id=int(snapshot)).to_arrow().to_pylist()


def test_a_drop_that_marks_every_row_ends_the_rebuild(db, pipeline):
    pipeline.sinks[0] |= {"sink.mode": "soft-delete", "include.schema.changes": ["all"]}
    drop_during_rebuild(db, pipeline)
    rows = {row["id"]: (row["v"], row["_deleted"]) for row in pipeline.iceberg_rows("t")}
    assert rows == {0: ("last", True)} | {n: (str(n % 3), True) for n in range(1, 1501)}


KEEPS_DELETED_ROWS = {"filter": "__data_event_type__ <> '-D'"}


def test_rows_that_a_filter_keeps_after_their_delete_outlast_every_copy(db, pipeline):
    pipeline.rules["transform"] = {"source-table": f"{db.name}.t", **KEEPS_DELETED_ROWS}
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id > 10", MIGRATIONS["default"])
    pipeline.catch_up()
    pipeline.resnapshot(f"{db.name}.t")
    pipeline.catch_up()
    assert {row["id"]: row["w"] for row in pipeline.iceberg_rows("t")} == dict.fromkeys(range(1, 1501), 5)

    db.execute(MIGRATIONS["type"])
    pipeline.catch_up()
    rows = pipeline.iceberg_rows("t")
    assert (len(rows), {type(row["v"]) for row in rows}) == (1500, {type(db.rows("t")[0]["v"])})


@pytest.mark.heavy
@on_each_product
@pytest.mark.parametrize("seed", [1, 2])
def test_under_writes_and_kills_a_reader_only_ever_sees_whole_tables(db, new_pipeline, seed, cleanup):
    """Every row has a value in every column, and the writer keeps the number of rows as it is."""
    dice, tables, is_over = random.Random(seed), {"keyed": "PRIMARY KEY", "keyless": ""}, threading.Event()
    for table, key in tables.items():
        db.execute(f"CREATE TABLE {table} (id int {key}, n int, v int)", db.fill(table, "n, 0, n", 600))
        db.log_whole_old_rows(table)
    pipeline = new_pipeline(db, "iceberg", chunk=10)
    pipeline.sinks[0]["sink.compaction.commit.interval"] = 3
    pipeline.catch_up()

    def write(dice):
        while not is_over.wait(0.02):
            db.execute(f"UPDATE {dice.choice(list(tables))} SET n = n + 1 WHERE id = {dice.randint(1, 600)}")

    def read():
        for table in tables:
            rows = pipeline.iceberg(table).scan().to_arrow()
            assert (sorted(rows["id"].to_pylist()), sum(column.null_count for column in rows)) == (
                list(range(1, 601)),
                0,
            )

    writer = cleanup.enter_context(ThreadPoolExecutor()).submit(write, random.Random(-seed))
    cleanup.callback(is_over.set)
    run = pipeline.start().until_started()
    for number in range(16):
        table = dice.choice(list(tables))
        retype = db.retype(table, "v", dice.choice(["decimal(12, 0)", "decimal(14, 2)", "decimal(16, 4)", "bigint"]))
        db.execute(dice.choice([retype, retype, f"ALTER TABLE {table} ADD c{number} int DEFAULT {number}"]))
        for _ in range(dice.randrange(25)):
            read()
        if dice.random() < 0.5:
            run.kill()
            read()
            run = pipeline.start().until_started()
    is_over.set()
    writer.result()
    run.stop()
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current(*tables)


@pytest.mark.parametrize("is_partitioned", [False, heavy(True)])
def test_a_new_type_of_the_key_does_not_double_a_table_that_keeps_deleted_rows(db, pipeline, is_partitioned):
    pipeline.rules["transform"] = {"source-table": f"{db.name}.t", **KEEPS_DELETED_ROWS}
    if is_partitioned:
        pipeline.sinks[0]["partition.key"] = f"{db.name}.t:bucket[2](id)"
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id > 10", "ALTER TABLE t ALTER id TYPE text USING 'n' || id")
    assert "route it to another name" in pipeline.refusal()
    assert len(pipeline.iceberg_rows("t")) == 1500


@pytest.mark.parametrize("has_key", [False, True])
def test_kept_rows_that_no_new_row_can_be_matched_with_are_neither_lost_nor_doubled(db, pipeline, has_key):
    pipeline.rules["transform"] = {"source-table": f"{db.name}.t", **KEEPS_DELETED_ROWS}
    if not has_key:
        db.execute(MIGRATIONS["no key"])
    pipeline.catch_up()
    new_key = "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD n serial PRIMARY KEY"
    db.execute("DELETE FROM t WHERE id > 10", new_key if has_key else MIGRATIONS["type"])
    assert "route it to another name" in pipeline.refusal()
    if has_key:
        pipeline.rules["route"] = {"source-table": f"{db.name}.t", "sink-table": f"{db.name}.new"}
        pipeline.catch_up("--on-edit", "copy")
        assert pipeline.iceberg_rows("new") == db.rows("t")
    assert len(pipeline.iceberg_rows("t")) == 1500


@pytest.mark.parametrize(
    ("mode", "catalog", "version"),
    [("soft-delete", "local", 3), ("changelog", "rest", 2), heavy("soft-delete", "rest", 3)],
)
def test_kept_rows_follow_a_new_type_of_their_partition_columns(db, new_pipeline, mode, catalog, version, request):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, at timestamp NOT NULL, v int)")
    db.execute(db.fill("t", "n, timestamp '2026-01-01' + n * interval '1 hour', n", 100))
    pipeline = new_pipeline(db, "iceberg")
    if catalog == "rest":
        pipeline.use_rest_catalog(request.getfixturevalue("rest"))
    terms = f"{db.name}.t:day(at),bucket[2](id)"
    pipeline.sinks[0] |= {"sink.mode": mode, "partition.key": terms, "table.properties.format-version": version}
    pipeline.catch_up()

    db.execute("ALTER TABLE t REPLICA IDENTITY FULL", "DELETE FROM t WHERE id > 10")
    db.execute("SET timezone = 'UTC'; ALTER TABLE t ALTER at TYPE timestamptz, ALTER id TYPE text, ALTER v TYPE text")
    db.execute("UPDATE t SET v = 'new' WHERE id = '2'")
    crash_at(pipeline, "schema-changed", 2)
    pipeline.catch_up()

    table = pipeline.iceberg("t")
    assert REBUILD_BRANCH not in table.refs()
    for n in (2, 3, 99):
        at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=n)
        found = table.scan(f"id = '{n}' AND at = '{at.isoformat()}'").to_arrow().to_pylist()
        found.sort(key=lambda row: row.get("_sequence", 0))
        assert found[-1]["v"] == ("new" if n == 2 else str(n))
    assert mode == "changelog" or len(pipeline.iceberg_rows("t")) == 100
    # Five days have two buckets each, and the first of them has had changes since.
    assert len(table.scan("at >= '2026-01-02T00:00:00+00:00'").plan_files()) == 8


@pytest.mark.parametrize("projection", ["id", "id, SHA256(v) AS v"])
def test_a_mask_that_is_added_during_a_rebuild_hides_the_column_at_once(db, pipeline, projection):
    pipeline.catch_up()
    db.execute(MIGRATIONS["type"])
    stop_in_rebuild(pipeline)
    pipeline.rules["transform"] = {"source-table": f"{db.name}.t", "projection": projection}

    # An open transaction that has written to the table keeps its snapshot from going on.
    with db.connect() as writer, writer.transaction():
        writer.execute("UPDATE t SET v = v WHERE id = 1")
        run = pipeline.start("--on-edit", "copy").until_started()
        assert pipeline.iceberg_rows("t") == in_order({"id": n} for n in range(1, 1501))
    run.until_logged("has been rebuilt").stop()
    assert "1,500 rows, equal" in pipeline.command("verify").stdout
