"""A renamed table is renamed in the catalog, and is read again only for a sink that cannot follow."""

import pytest
from pyiceberg.exceptions import NoSuchTableError

from support.kafka import current_rows, read_topic
from support.kinds import heavy, on
from support.pipeline import REBUILD_BRANCH, crash_at, in_order, stop_in_rebuild

RENAME = ["INSERT INTO t VALUES (11, 0)", "ALTER TABLE t RENAME TO u", "UPDATE u SET v = 1 WHERE id = 1"]


def create(db, key="PRIMARY KEY"):
    db.execute(f"CREATE TABLE t (id int {key}, v int)", db.fill("t", "n, 0", 10))
    db.log_whole_old_rows("t")


def started(pipeline):
    """Returns the UUID of the Iceberg table."""
    pipeline.catch_up()
    return pipeline.iceberg("t").metadata.table_uuid


def assert_renamed(pipeline, uuid):
    assert pipeline.iceberg("u").metadata.table_uuid == uuid
    pipeline.assert_iceberg_is_current("u")
    with pytest.raises(NoSuchTableError):
        pipeline.iceberg("t")


@on("postgres", "mysql")
@pytest.mark.parametrize("key", ["PRIMARY KEY", heavy("")])
def test_the_table_keeps_its_rows_through_a_crash_and_its_old_name_is_free(db, new_pipeline, key):
    create(db, key)
    pipeline = new_pipeline(db, "print", "iceberg")
    uuid = started(pipeline)

    db.execute(*RENAME)
    crash_at(pipeline, "table-renamed", 1)
    db.execute("DELETE FROM u WHERE id = 2")
    printed = pipeline.printed()
    assert_renamed(pipeline, uuid)
    assert [record["op"] for record in printed if record["op"] == "r"] == []

    db.execute("CREATE TABLE t (id int PRIMARY KEY, w text)", "INSERT INTO t VALUES (1, 'x')", "UPDATE u SET v = 2")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t", "u")
    assert pipeline.iceberg("t").location() != pipeline.iceberg("u").location()


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_topic_beside_the_table_gets_every_row_under_the_new_name(db, new_pipeline, kafka, key):
    create(db, key)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    uuid = started(pipeline)

    db.execute(*RENAME)
    pipeline.catch_up()

    assert_renamed(pipeline, uuid)
    assert in_order(current_rows(read_topic(kafka, f"{db.namespace}.u"))) == db.rows("u")


def test_a_rest_catalog_renames_the_table(db, new_pipeline, rest):
    create(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.use_rest_catalog(rest)
    uuid = started(pipeline)
    db.execute(*RENAME)
    pipeline.catch_up()
    assert_renamed(pipeline, uuid)


def test_a_catalog_that_cannot_rename_gets_a_new_table(db, new_pipeline):
    create(db)
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.use_catalog({"type": "hadoop", "warehouse": str(pipeline.warehouse)})
    pipeline.catch_up()
    db.execute(*RENAME)

    assert sum(record["op"] == "r" for record in pipeline.printed()) == 11
    assert pipeline.command("verify").returncode == 0


def test_rows_that_hold_the_name_of_their_table_are_made_again(db, new_pipeline):
    create(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.rules["transform"] = [{"source-table": f"{db.namespace}.\\.*", "projection": "id, __table_name__ AS name"}]
    pipeline.catch_up()
    db.execute(*RENAME)
    pipeline.catch_up()
    assert {row["name"] for row in pipeline.iceberg_rows("u")} == {"u"}


def test_a_rewind_gives_the_table_its_former_name_and_follows_the_rename_again(db, new_pipeline, tmp_path):
    create(db)
    pipeline = new_pipeline(db, "iceberg")
    uuid = started(pipeline)
    pipeline.report("savepoint", "--to", tmp_path / "before", "--keep-log")
    db.execute(*RENAME)
    pipeline.catch_up()

    pipeline.catch_up("-s", tmp_path / "before", "--rewind")

    assert_renamed(pipeline, uuid)


def test_a_rename_and_back_keeps_the_deleted_rows_under_the_present_name(db, new_pipeline):
    create(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0]["sink.mode"] = "soft-delete"
    uuid = started(pipeline)
    for statement in "DELETE FROM t WHERE id = 1; ALTER TABLE t RENAME TO u", "ALTER TABLE u RENAME TO t":
        db.execute(statement)
        pipeline.catch_up()
    assert (pipeline.iceberg("t").metadata.table_uuid, len(pipeline.iceberg_rows("t"))) == (uuid, 10)


@pytest.mark.parametrize(
    ("db", "key", "mode"),
    [
        ("postgres", "PRIMARY KEY", "upsert"),
        ("mysql", "PRIMARY KEY", "soft-delete"),
        heavy("postgres", "", "soft-delete"),
    ],
    indirect=["db"],
)
def test_a_rebuild_goes_on_under_the_new_name(db, new_pipeline, key, mode):
    db.execute(f"CREATE TABLE t (id int {key}, v int)", db.fill("t", "n, n", 1000))
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0]["sink.mode"] = mode
    uuid = started(pipeline)
    db.execute(db.retype("t", "v", "text"), "DELETE FROM t WHERE id = 1")
    if key:
        stop_in_rebuild(pipeline)
    else:
        crash_at(pipeline, "schema-changed", 2)

    db.execute("DELETE FROM t WHERE id = 2", "ALTER TABLE t RENAME TO u", "UPDATE u SET v = 'new' WHERE id = 3")
    pipeline.catch_up()

    table = pipeline.iceberg("u")
    assert (table.metadata.table_uuid, REBUILD_BRANCH in table.refs()) == (uuid, False)
    assert "998 rows, equal" in pipeline.command("verify").stdout
    marked = sorted(row["v"] for row in pipeline.iceberg_rows("u") if row.get("_deleted"))
    assert marked[:2] == (["1", "2"] if mode == "soft-delete" else [])


@on("postgres", "mysql")
def test_a_table_that_one_migration_alters_and_renames_keeps_its_deleted_rows(db, new_pipeline, kafka):
    create(db)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.sinks[1]["sink.mode"] = "soft-delete"
    uuid = started(pipeline)
    db.execute("DELETE FROM t WHERE id = 1", "ALTER TABLE t DROP v, ADD w int DEFAULT 3", "ALTER TABLE t RENAME TO u")
    db.execute(db.retype("u", "w", "text"))
    pipeline.catch_up()

    assert pipeline.iceberg("u").metadata.table_uuid == uuid
    assert [row["id"] for row in pipeline.iceberg_rows("u") if row["_deleted"]] == [1]
    assert pipeline.command("verify").returncode == 0


def test_a_log_that_is_skipped_in_the_middle_of_a_rename_is_made_up_for(db, new_pipeline):
    create(db)
    pipeline = new_pipeline(db, "iceberg")
    uuid = started(pipeline)
    db.execute(*RENAME)
    crash_at(pipeline, "table-renamed", 1)
    db.execute("DELETE FROM u WHERE id = 2")
    db.await_free_slot()
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    assert_renamed(pipeline, uuid)
