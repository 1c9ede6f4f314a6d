"""A column with a constant default reaches the old rows in Iceberg with no read of the source. Comments come along."""

import pytest

from support.kinds import heavy, on
from support.outcomes import until_current
from support.pipeline import crash_at, history, in_order

VERSIONS = pytest.mark.parametrize("version", [2, 3])
COLUMNS = [
    "n int NOT NULL DEFAULT 5",
    "big bigint DEFAULT -7",
    "is_new boolean NOT NULL DEFAULT true",
    "price decimal(6, 2) DEFAULT 1.5",
    "state varchar(9) NOT NULL DEFAULT 'it''s'",
]


def started(db, new_pipeline, version=2, key="PRIMARY KEY"):
    db.execute(f"CREATE TABLE t (id int {key}, v int)", db.fill("t", "n, n", 30))
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0]["table.properties.format-version"] = version
    pipeline.catch_up()
    return pipeline


def assert_current_with_no_read(pipeline, run):
    pipeline.assert_iceberg_is_current("t")
    assert " again" not in run.log, run.log


@on("postgres", "mysql")
@pytest.mark.parametrize(("version", "key"), [(2, "PRIMARY KEY"), (3, ""), heavy(2, ""), heavy(3, "PRIMARY KEY")])
def test_old_rows_get_a_constant_default_with_no_read(db, new_pipeline, version, key):
    pipeline = started(db, new_pipeline, version, key)
    files = {task.file.file_path for task in pipeline.iceberg("t").scan().plan_files()}

    db.execute(*(f"ALTER TABLE t ADD {column}" for column in COLUMNS), "ALTER TABLE t ALTER n SET DEFAULT 6")
    db.execute("INSERT INTO t (id, big) VALUES (31, NULL)", "UPDATE t SET v = 0 WHERE id = 1")
    db.execute("DELETE FROM t WHERE id = 2", "ALTER TABLE t ADD unwritten int DEFAULT 9")
    assert_current_with_no_read(pipeline, pipeline.catch_up())

    is_rewritten = files.isdisjoint(task.file.file_path for task in pipeline.iceberg("t").scan().plan_files())
    assert is_rewritten == (version == 2)
    assert pipeline.command("verify").returncode == 0

    # Compaction must keep the values.
    pipeline.sinks[0]["sink.compaction.commit.interval"] = 1
    db.execute("DELETE FROM t WHERE id = 3")
    assert_current_with_no_read(pipeline, pipeline.catch_up())


@on("postgres")
@VERSIONS
def test_times_and_other_types_are_filled(db, new_pipeline, version):
    pipeline = started(db, new_pipeline, version)
    db.execute(
        "ALTER TABLE t ADD at timestamptz DEFAULT now(), ADD day date DEFAULT '1900-02-03', ADD x float8 DEFAULT 0.1",
        """ALTER TABLE t ADD local timestamp DEFAULT '1960-01-01 01:02:03.45', ADD note text DEFAULT 'é "{,}" NULL'""",
    )
    assert_current_with_no_read(pipeline, pipeline.catch_up())

    db.execute("ALTER TABLE t ADD tags int[] DEFAULT '{1,2}', ADD raw bytea DEFAULT 'x'")
    assert "copying" in pipeline.catch_up().log
    pipeline.assert_iceberg_is_current("t")


def test_readers_never_see_the_column_empty_whatever_step_a_crash_ends(db, new_pipeline):
    pipeline = started(db, new_pipeline)
    for number, (point, passes) in enumerate([("schema-changed", 1), ("schema-changed", 2), ("rewritten", 1)]):
        db.execute(f"ALTER TABLE t ADD c{number} int DEFAULT 5", f"UPDATE t SET v = 0 WHERE id = {number + 1}")
        crash_at(pipeline, point, passes)
        assert {row.get(f"c{number}", 5) for row in pipeline.iceberg_rows("t")} == {5}
        assert_current_with_no_read(pipeline, pipeline.catch_up())


@on("postgres", "mysql", "mariadb")
def test_a_running_pipeline_shows_the_column_with_no_further_change(db, new_pipeline):
    pipeline = started(db, new_pipeline)
    run = pipeline.start()
    run.until_started()
    db.execute("ALTER TABLE t ADD n int DEFAULT 5")
    until_current(run, pipeline, "t")
    db.execute("UPDATE t SET n = 6 WHERE id = 1")
    until_current(run, pipeline, "t")
    assert_current_with_no_read(pipeline, run)
    assert history(pipeline.iceberg("t"))[-1] == pipeline.iceberg("t").current_snapshot()


def test_a_merged_table_is_read_so_that_only_one_origin_gets_the_default(db, new_pipeline):
    for table, key in [("a", 1), ("b", 2)]:
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY)", f"INSERT INTO {table} VALUES ({key})")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.rules["route"] = [{"source-table": f"{db.namespace}.\\.*", "sink-table": f"{db.namespace}.both"}]
    pipeline.catch_up()

    db.execute("ALTER TABLE a ADD n int DEFAULT 5")
    pipeline.catch_up()

    assert pipeline.iceberg_rows("both") == in_order([{"id": 1, "n": 5}, {"id": 2, "n": None}])


@on("mysql")
def test_a_column_that_is_altered_before_its_first_row_is_read(db, new_pipeline):
    pipeline = started(db, new_pipeline)
    db.execute("ALTER TABLE t ADD a int DEFAULT 1, ADD b int DEFAULT 2", "ALTER TABLE t DROP b, RENAME COLUMN a TO b")
    db.execute("ALTER TABLE t ADD c varchar(9) DEFAULT 'a\\nb'")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@on("postgres")
def test_the_default_of_one_partition_is_not_given_to_the_others(db, new_pipeline):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1)",
        "INSERT INTO t VALUES (1)",
    )
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"] = db.pattern("t")
    pipeline.catch_up()

    db.execute(
        "ALTER TABLE t ADD n int; CREATE TABLE t2 (id int PRIMARY KEY); INSERT INTO t2 VALUES (2)",
        "ALTER TABLE t2 ADD n int DEFAULT 5; ALTER TABLE t ATTACH PARTITION t2 FOR VALUES IN (2)",
    )
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@on("postgres", "mysql")
def test_comments_become_the_docs_of_the_fields_that_pass_unchanged(db, new_pipeline):
    def comment(column, text):
        is_mysql = db.source()["type"] == "mysql"
        db.execute(
            f"ALTER TABLE t MODIFY {column} int COMMENT '{text}'"
            if is_mysql
            else f"COMMENT ON COLUMN t.{column} IS '{text}'"
        )

    def docs():
        pipeline.catch_up()
        return {field.name: field.doc for field in pipeline.iceberg("t").schema().fields if field.doc}

    db.execute("CREATE TABLE t (id int PRIMARY KEY, v int, w int)")
    comment("v", "In cents")
    comment("w", "Hidden")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.rules["transform"] = [{"source-table": f"{db.namespace}.t", "projection": "id, v AS price, w + 1 AS w"}]
    assert docs() == {"price": "In cents"}

    comment("v", "In €")
    assert docs() == {"price": "In €"}


@on("mariadb")
def test_a_default_that_names_a_column_is_read(db, new_pipeline):
    pipeline = started(db, new_pipeline)
    db.execute("ALTER TABLE t ADD copied varchar(9) DEFAULT `v`")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_an_initial_default_stays_through_a_rewind(db, new_pipeline, tmp_path):
    pipeline = started(db, new_pipeline, version=3)
    db.execute("ALTER TABLE t ADD n int DEFAULT 5")
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "saved", "--keep-log")
    db.execute("DELETE FROM t WHERE id = 1")
    pipeline.catch_up()
    assert_current_with_no_read(pipeline, pipeline.catch_up("-s", tmp_path / "saved", "--rewind"))
