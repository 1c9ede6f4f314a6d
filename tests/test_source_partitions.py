"""A partition that comes or goes costs that partition, and the file may keep its rows."""

import re

import pytest

from support.kafka import current_rows, read_topic
from support.kinds import heavy, on, on_every_postgres, on_mysql_and_mariadb
from support.pipeline import in_order

DAYS = ["2026-01-01", "2026-01-02", "2026-01-03"]


def by_days(db, key=", PRIMARY KEY (id, day)", day_type="date", function="COLUMNS (day)", bound="'{}'"):
    """A table with ten rows in each of the partitions p1, p2 and p3."""
    create = f"CREATE TABLE t (id int NOT NULL, day {day_type} NOT NULL, n int{key}) PARTITION BY RANGE"
    ends = [*DAYS[1:], "2026-01-04"]
    if db.source()["type"] == "postgres":
        db.execute(f"{create} (day)")
        db.log_whole_old_rows("t")
        for number, (start, end) in enumerate(zip(DAYS, ends, strict=True), 1):
            db.execute(f"CREATE TABLE p{number} PARTITION OF t FOR VALUES FROM ('{start}') TO ('{end}')")
            db.log_whole_old_rows(f"p{number}")
    else:
        parts = (f"PARTITION p{number} VALUES LESS THAN ({bound.format(end)})" for number, end in enumerate(ends, 1))
        db.execute(f"{create} {function} ({', '.join(parts)})")
    for number, day in enumerate(DAYS):
        db.execute(db.fill("t", f"n + {10 * number}, '{day}', 0", 10))


def drop(db, partition):
    return (
        f"DROP TABLE {partition}" if db.source()["type"] == "postgres" else f"ALTER TABLE t DROP PARTITION {partition}"
    )


def rows_read(run):
    assert "copying" not in run.log, run.log
    return sum(map(int, re.findall(r"copied \S+: (\d+) row", run.log)))


def ids_in_sinks(pipeline, kafka):
    in_kafka = current_rows(read_topic(kafka, f"{pipeline.database.namespace}.t"))
    return [sorted(row["id"] for row in rows) for rows in (in_kafka, pipeline.iceberg_rows("t"))]


def assert_current(pipeline, kafka):
    assert ids_in_sinks(pipeline, kafka) == [sorted(row["id"] for row in pipeline.database.rows("t"))] * 2
    assert pipeline.report("verify")["different"] == 0


@on_every_postgres
@pytest.mark.parametrize(
    ("statement", "read"),
    [
        ("DROP TABLE p1", 0),
        heavy("ALTER TABLE t DETACH PARTITION p2 CONCURRENTLY", 0),
        ("TRUNCATE p2; INSERT INTO t VALUES (99, '2026-01-02', 0)", 1),
        heavy("VACUUM FULL p3", 9),
        (
            "CREATE TABLE p4 (LIKE t INCLUDING ALL);"
            "INSERT INTO p4 VALUES (41, '2026-01-04', 0), (42, '2026-01-05', 0);"
            "ALTER TABLE t ATTACH PARTITION p4 FOR VALUES FROM ('2026-01-04') TO (MAXVALUE)",
            2,
        ),
    ],
)
def test_only_the_partition_is_read(db, new_pipeline, kafka, statement, read):
    by_days(db)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.source["tables"] = db.pattern("t")
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 1 WHERE id IN (1, 11, 21)", statement, "DELETE FROM t WHERE id = 22")
    assert rows_read(pipeline.catch_up()) == read
    assert_current(pipeline, kafka)


@pytest.mark.parametrize("key", [", PRIMARY KEY (id, region, day)", heavy("")])
def test_lists_and_subpartitions_are_told_by_their_values(db, new_pipeline, kafka, key):
    db.execute(
        f"CREATE TABLE t (id int, region text, day timestamptz{key}) PARTITION BY LIST (region)",
        "CREATE TABLE odd PARTITION OF t FOR VALUES IN ('it''s, \\ odd', 'é')",
        "CREATE TABLE eu PARTITION OF t FOR VALUES IN ('eu') PARTITION BY RANGE (day)",
        "CREATE TABLE early PARTITION OF eu FOR VALUES FROM (MINVALUE) TO ('2026-01-02')",
        "CREATE TABLE late PARTITION OF eu DEFAULT",
        *(f"ALTER TABLE {table} REPLICA IDENTITY FULL" for table in ["t", "odd", "early", "late"]),
        "INSERT INTO t VALUES (1, 'it''s, \\ odd', '2026-01-01'), (2, 'é', '2026-01-01'), "
        "(3, 'eu', '2026-01-01 23:59:59.999999'), (4, 'eu', '2026-01-02')",
    )
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.catch_up()
    db.execute("DROP TABLE odd, early")
    run = pipeline.catch_up()
    assert not key or rows_read(run) == 0
    assert_current(pipeline, kafka)


@on_mysql_and_mariadb
@pytest.mark.parametrize(
    ("day_type", "function", "bound"),
    [
        ("date", "COLUMNS (day)", "'{}'"),
        ("datetime", "(TO_DAYS(day))", "TO_DAYS('{}')"),
        heavy("timestamp", "(UNIX_TIMESTAMP(day))", "UNIX_TIMESTAMP('{}')"),
    ],
)
def test_mysql_reads_only_the_partitions_that_a_statement_names(db, new_pipeline, kafka, day_type, function, bound):
    by_days(db, day_type=day_type, function=function, bound=bound)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.catch_up()
    # The next partition takes the values of a dropped one.
    db.execute(drop(db, "p1"), "INSERT INTO t VALUES (98, '2025-05-05', 0)", "ALTER TABLE t TRUNCATE PARTITION P2")
    db.execute("INSERT INTO t VALUES (99, '2026-01-02', 0)")
    assert rows_read(pipeline.catch_up()) == 1
    assert_current(pipeline, kafka)


@on("mysql", "mariadb")
def test_mysql_lists_that_are_exchanged_or_reorganized(db, new_pipeline, kafka):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id) "
        "(PARTITION a VALUES IN (1, 2), PARTITION b VALUES IN (3, 4), PARTITION c VALUES IN (5, 6))",
        "CREATE TABLE spare (id int PRIMARY KEY); INSERT INTO spare VALUES (2)",
        "INSERT INTO t VALUES (1), (3), (4), (5)",
    )
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.source["tables"] = db.pattern("t")
    pipeline.catch_up()
    db.execute("ALTER TABLE t EXCHANGE PARTITION a WITH TABLE spare")
    db.execute("ALTER TABLE t REORGANIZE PARTITION b INTO (PARTITION b VALUES IN (3))")
    assert rows_read(pipeline.catch_up()) == 2
    assert_current(pipeline, kafka)


@on("postgres", "mysql")
def test_the_rows_of_a_skipped_partition_stay_through_every_copy(db, new_pipeline, kafka):
    by_days(db)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    for sink in pipeline.sinks:
        sink["exclude.schema.changes"] = ["drop.partition"]
    pipeline.catch_up()
    db.execute(drop(db, "p1"))
    pipeline.catch_up()
    assert ids_in_sinks(pipeline, kafka) == [list(range(1, 31))] * 2

    db.execute("DELETE FROM t WHERE id = 30")
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    db.execute(db.retype("t", "n", "bigint"), "ALTER TABLE t ADD note varchar(9) DEFAULT 'new'")
    pipeline.catch_up()
    assert ids_in_sinks(pipeline, kafka) == [list(range(1, 30))] * 2
    tables = pipeline.report("verify")["tables"]
    assert [(table["different"], table["kept"]) for table in tables] == [(0, 10)] * 2


def test_one_sink_may_keep_what_the_other_drops(db, new_pipeline, kafka):
    by_days(db)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.sinks[1]["exclude.schema.changes"] = ["drop.partition"]
    pipeline.catch_up()
    db.execute("TRUNCATE p1")
    pipeline.catch_up()
    assert ids_in_sinks(pipeline, kafka) == [list(range(11, 31)), list(range(1, 31))]


def test_a_partition_that_goes_during_a_copy_is_kept_too(db, new_pipeline):
    by_days(db)
    db.execute(db.fill("t", "n + 100, '2026-01-02', 0", 300), "INSERT INTO t VALUES (999, '2026-01-01', 0)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0]["exclude.schema.changes"] = ["drop.partition"]
    pipeline.catch_up()
    rows = db.rows("t")
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 5
    pipeline.resnapshot(f"{db.namespace}.t")
    run = pipeline.start().until_started()
    db.execute("DROP TABLE p1")
    run.until_logged("copied ").stop()
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == in_order(rows)


def test_a_keys_changes_stay_in_order_while_one_partitions_repair_waits_for_anothers(db, new_pipeline, kafka):
    by_days(db)
    pipeline = new_pipeline(db, "kafka")
    pipeline.catch_up()
    run = pipeline.start().until_started()

    def update_until(text, times):
        def has_logged():
            db.execute("UPDATE t SET n = n + 1 WHERE id = 25")
            return run.log.count(text) >= times

        run.until(has_logged, text)

    for number in 1, 2:
        db.execute(drop(db, f"p{number}"))
        update_until("copied", number)
    update_until("sending deletes", 2)
    run.stop()
    pipeline.catch_up()

    rows = [record.value["after"] for record in read_topic(kafka, f"{db.namespace}.t") if record.value]
    counts = [row["n"] for row in rows if row and row["id"] == 25]
    assert counts == list(range(db.value("SELECT n FROM t WHERE id = 25") + 1))
