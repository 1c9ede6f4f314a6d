"""The Paimon sink's tables: how they are made, changed, copied again and refused."""

import json

import pytest

from support.kafka import read_topic, replay
from support.kinds import heavy
from support.outcomes import assert_verified
from support.paimon import SINK, Lake
from support.pipeline import in_order

COLUMNS = {"id": "INT NOT NULL", "n": "INT"}


@pytest.fixture
def lake(servers, tmp_path, db):
    return Lake(servers, tmp_path, db)


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL)", db.fill("t", "n, n", 20))
    return new_pipeline(db, dict(SINK))


def skip_the_log(pipeline):
    """The next run learns of the changes so far only by reading the tables."""
    pipeline.database.await_free_slot()
    pipeline.resnapshot("--skip-log")


def test_a_new_table_has_the_files_options_and_commits_named_by_their_checkpoint(db, lake, pipeline):
    pipeline.sinks[0] |= {"table.properties.snapshot.time-retained": "6h"}
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id = 1")
    pipeline.catch_up()

    table = lake.table("t").describe()
    assert (table.columns, table.primary_keys, table.schema_id) == (COLUMNS, ["id"], 0)
    assert (table.options["bucket"], table.options["snapshot.time-retained"]) == ("4", "6h")
    first, second = table.snapshots
    assert (first.user, first.kind, second.kind) == (second.user, "APPEND", "APPEND")
    assert first.identifier < second.identifier <= pipeline.checkpoint()["id"]
    assert {(file.bucket, file.level) for file in table.files} == {(bucket, 0) for bucket in range(4)}


def test_columns_change_beside_compacted_files(db, lake, pipeline):
    db.execute("ALTER TABLE t ADD price numeric(5, 2) DEFAULT 1.5, ADD ratio real DEFAULT 0.5, ADD gone int DEFAULT 7")
    pipeline.catch_up()
    db.execute("UPDATE t SET n = -n WHERE id < 9")
    pipeline.catch_up()
    lake.table("t").compact()

    db.execute(
        "ALTER TABLE t RENAME id TO code",
        "ALTER TABLE t RENAME n TO m",
        "ALTER TABLE t DROP gone",
        "UPDATE t SET m = 0 WHERE code = 1",
        "ALTER TABLE t ADD gone text, ADD n text",
        "UPDATE t SET gone = 'back', n = 'other' WHERE code = 2",
        "ALTER TABLE t ALTER m TYPE bigint, ALTER price TYPE numeric(22, 2), ALTER ratio TYPE float8",
        "INSERT INTO t VALUES (21, 5000000000, 1e19, 0.1)",
        "DELETE FROM t WHERE code = 3",
    )
    pipeline.catch_up()
    for _ in "before a compaction", "after it":
        lake.assert_is_current("t")
        lake.assert_finds_each_row("t", "code")
        assert_verified(pipeline)
        lake.table("t").compact()
    table = lake.table("t").describe()
    assert (table.primary_keys, table.columns["m"], table.columns["price"]) == (["code"], "BIGINT", "DECIMAL(22, 2)")


@pytest.mark.parametrize(
    "change",
    [
        "DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n, id)",
        "ALTER id TYPE bigint",
        heavy("ALTER id TYPE text"),
        "ALTER n TYPE text",
    ],
)
def test_another_key_or_type_stops_the_run_until_a_re_snapshot_writes_the_table_anew(db, lake, pipeline, change):
    pipeline.catch_up()
    lake.table("t").compact()
    before = lake.rows("t")
    db.execute(
        f"ALTER TABLE t {change}", "INSERT INTO t VALUES (21, 21)", "DELETE FROM t WHERE id::int BETWEEN 2 AND 15"
    )
    assert "writes it anew" in pipeline.refusal()
    assert lake.rows("t") == before

    pipeline.resnapshot(f"{db.namespace}.t")
    assert "is emptied and written anew" in pipeline.catch_up().log
    for _ in "before a compaction", "after it":
        lake.assert_is_current("t")
        lake.assert_finds_each_row("t", "id", "n")
        lake.table("t").compact()


@pytest.mark.parametrize("edit", ["buckets", "partitions"])
def test_other_buckets_or_partitions_are_refused_until_a_re_snapshot(db, lake, pipeline, edit):
    db.execute(db.change_key("t", "id, n"))
    pipeline.catch_up()
    edits = {"buckets": {"table.properties.bucket": 2}, "partitions": {"partition.key": f"{db.namespace}.t:n"}}
    pipeline.sinks[0] |= edits[edit]
    assert "writes it anew" in pipeline.refusal()
    lake.assert_is_current("t")

    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    table = lake.table("t").describe()
    assert (table.options["bucket"], table.partition_keys) == {"buckets": ("2", []), "partitions": ("4", ["n"])}[edit]
    for _ in "before a compaction", "after it":
        lake.assert_is_current("t")
        lake.assert_finds_each_row("t", "id", "n")
        lake.table("t").compact()


def test_a_table_that_java_rescales_is_refused_until_its_rows_are_overwritten(db, lake, pipeline):
    pipeline.catch_up()
    lake.table("t").set_option("bucket", "3")
    db.execute("UPDATE t SET n = 0 WHERE id < 9")
    assert "its option `bucket` is 3, and it has files for 4 buckets" in pipeline.refusal()
    lake.table("t").overwrite(lake.rows("t"))
    pipeline.catch_up()
    lake.assert_is_current("t")
    lake.assert_finds_each_row("t", "id")


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_re_snapshot_deletes_the_rows_that_are_gone(db, lake, pipeline, is_compacted):
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 0 WHERE id < 6", "DELETE FROM t WHERE id = 20")
    pipeline.catch_up()
    if is_compacted:
        lake.compact_and_expire("t")
    db.execute("DELETE FROM t WHERE id % 3 = 0", "INSERT INTO t VALUES (20, -1)")
    skip_the_log(pipeline)
    pipeline.catch_up()
    lake.assert_is_current("t")


def merge(db, pipeline, **route):
    db.execute("CREATE TABLE u (id int PRIMARY KEY, n int)", db.fill("u", "n + 100, n", 5))
    pipeline.rules["route"] = {"source-table": rf"{db.namespace}.\.*", "sink-table": "shop.merged", **route}


def test_a_re_snapshot_or_a_truncate_of_one_merged_table_takes_only_its_rows(db, lake, pipeline):
    merge(db, pipeline)
    keys = {"projection": r"\*, __table_name__ AS origin", "primary-keys": "origin, id"}
    pipeline.rules["transform"] = {"source-table": rf"{db.namespace}.\.*", **keys}
    pipeline.catch_up()
    lake.table("shop.merged").compact()
    db.execute("DELETE FROM t WHERE id > 2", "DELETE FROM u WHERE id > 102")
    skip_the_log(pipeline)
    pipeline.catch_up()
    assert lake.values("shop.merged", "id") == [1, 2, 101, 102]

    db.execute("INSERT INTO t VALUES (3, 3); TRUNCATE t; INSERT INTO t VALUES (4, 4)")
    pipeline.catch_up()
    assert lake.values("shop.merged", "id") == [4, 101, 102]
    pipeline.sinks[0]["include.schema.changes"] = ["all", "drop.table"]
    db.execute("DROP TABLE u")
    pipeline.catch_up()
    assert lake.values("shop.merged", "id") == [4]


def test_a_truncate_of_a_merged_table_whose_rows_cannot_be_told_apart_stops_the_run(db, lake, pipeline):
    merge(db, pipeline, **{"keys-disjoint": True})
    pipeline.catch_up()
    db.execute("TRUNCATE u")
    assert "__table_name__" in pipeline.refusal()
    assert len(lake.rows("shop.merged")) == 25


def test_a_truncate_empties_the_table_and_so_does_a_drop(db, lake, pipeline):
    pipeline.sinks[0]["include.schema.changes"] = ["all", "drop.table"]
    db.execute("CREATE TABLE u (id int PRIMARY KEY)")
    pipeline.catch_up()
    lake.table("t").compact()
    db.execute("INSERT INTO t VALUES (21, 21); TRUNCATE t; INSERT INTO t VALUES (1, -1)")
    pipeline.catch_up()
    assert lake.rows("t") == [{"id": 1, "n": -1}]
    assert [snapshot.kind for snapshot in lake.table("t").describe().snapshots[-2:]] == ["OVERWRITE", "APPEND"]
    lake.table("t").expire()
    assert len(list(lake.folder("t").glob("bucket-*/*"))) == 1

    db.execute("DROP TABLE t")
    pipeline.catch_up()
    assert lake.rows("t") == []
    db.execute("CREATE TABLE t (code text PRIMARY KEY)", "INSERT INTO t VALUES ('a')")
    pipeline.catch_up()
    assert lake.table("t").rows({"code": "a"}) == [{"code": "a"}]


def test_an_append_table_keeps_equal_rows_and_those_that_the_source_removes(db, lake, pipeline):
    db.execute("CREATE TABLE events (n int)", "INSERT INTO events VALUES (1), (1)")
    assert "it has no key" in pipeline.refusal()
    pipeline.source["append-only-tables"] = db.pattern("events")
    pipeline.catch_up()
    db.execute("DELETE FROM events", "ALTER TABLE events ADD note text", "INSERT INTO events VALUES (2, 'x')")
    pipeline.catch_up()
    lake.compact_and_expire("events")
    db.execute("INSERT INTO events VALUES (1)")
    pipeline.catch_up()

    assert lake.values("events", "n") == [1, 1, 1, 2]
    table = lake.table("events").describe()
    assert (table.primary_keys, table.options.get("bucket")) == ([], None)


@pytest.mark.parametrize("key", [{}, {"primary-keys": "id"}], ids=["append", "keyed"])
def test_a_file_that_is_read_again_replaces_its_rows(lake, pipeline, tmp_path, key):
    pipeline.source = {"type": "file", "tables": [{"name": "t", "path": "t.jsonl", "columns": "id INT", **key}]}
    for numbers in [1, 2, 3], [2, 3, 4], [5]:
        (tmp_path / "t.jsonl").write_text("".join(f'{{"id": {number}}}\n' for number in numbers))
        pipeline.catch_up()
        assert lake.values("default.t", "id") == numbers


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        (COLUMNS, {"bucket": "2", "deletion-vectors.enabled": "true"}, "`deletion-vectors.enabled` = `true`"),
        (COLUMNS, {}, "no fixed number of buckets"),
        (COLUMNS | {"id": "BIGINT NOT NULL", "n": "DATE"}, {"bucket": "2"}, "its column n is DATE"),
    ],
    ids=["deletion vectors", "dynamic buckets", "type"],
)
def test_a_table_of_javas_that_does_not_fit_is_refused_and_left_alone(lake, pipeline, columns, options, words):
    lake.table("t").create(columns, ["id"], options=options)
    before = lake.table("t").describe()
    assert words in pipeline.refusal()
    assert lake.table("t").describe() == before


@pytest.mark.parametrize("producer", [heavy("none"), "lookup", heavy("full-compaction")])
def test_an_empty_table_of_javas_is_taken_over_with_its_options_and_columns(db, lake, pipeline, producer):
    columns = {"note": "VARCHAR(9)", "n": "BIGINT NOT NULL", "id": "INT NOT NULL"}
    lake.table("t").create(columns, ["id"], options={"bucket": "3", "changelog-producer": producer})
    pipeline.catch_up()
    lake.table("t").add_column("later", "TINYINT")
    db.execute("DELETE FROM t WHERE id > 2", "ALTER TABLE t ADD m int", "UPDATE t SET m = 5")
    pipeline.catch_up()
    for _ in "before a compaction", "after it":
        assert lake.rows("t") == [row | {"note": None, "later": None} for row in db.rows("t")]
        lake.table("t").compact()
    table = lake.table("t").describe()
    assert (table.options["bucket"], table.columns["n"]) == ("3", "BIGINT")
    assert_verified(pipeline)


def test_a_table_with_rows_of_another_writer_or_pipeline_is_refused(db, lake, pipeline):
    lake.table("t").create(COLUMNS, ["id"], options={"bucket": "1"})
    lake.table("t").write([{"id": 99}])
    assert "rows that the pipeline has not written" in pipeline.command("validate", "--connect").stdout
    assert "rows that the pipeline has not written" in pipeline.refusal()
    assert lake.values("t", "id") == [99]

    lake.table("t").drop()
    pipeline.catch_up()
    pipeline.settings["name"] = f"{db.name}_other"
    assert "another pipeline writes it" in pipeline.refusal()
    lake.assert_is_current("t")


def test_verify_names_planted_rows_and_peek_shows_current_ones(db, lake, pipeline):
    pipeline.catch_up()
    lake.table("t").compact()
    db.execute("DELETE FROM t WHERE id > 15", "UPDATE t SET n = 0 WHERE id = 9")
    pipeline.catch_up()
    assert_verified(pipeline)
    [peeked] = pipeline.report("peek", "t", "-n", 100)["tables"]
    assert sorted(peeked["rows"]) == sorted([str(row["id"]), str(row["n"])] for row in db.rows("t"))

    lake.table("t").write([{"id": 2, "n": -1}, {"id": 99, "n": 1}])
    lake.table("t").write([{"id": 3}], "-D")
    result = pipeline.command("verify", "--format", "json")
    [table] = json.loads(result.stdout)["tables"]
    found = {(difference["kind"], difference["key"]) for difference in table["differences"]}
    assert (result.returncode, found) == (1, {("altered", "id=2"), ("missing", "id=3"), ("extra", "id=99")})


def test_it_follows_beside_kafka_through_a_crash_and_a_schema_change(db, lake, pipeline, kafka):
    pipeline.sinks.append({"type": "kafka", "properties.bootstrap.servers": kafka.address})
    pipeline.sinks[0]["commit.interval"] = "1s"
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id > 5", "ALTER TABLE t ADD m int", "UPDATE t SET m = 1")
    run = pipeline.start(fault="follower-stored:1")
    run.wait()
    assert "fault point" in run.log
    pipeline.catch_up()
    lake.assert_is_current("t")
    assert in_order(replay(read_topic(kafka, f"{db.namespace}.t"))) == db.rows("t")


def test_shards_are_refused(pipeline):
    result = pipeline.command("run", "--shard", "0/2")
    assert (result.returncode, "cannot be split into shards" in result.stderr) == (2, True)
