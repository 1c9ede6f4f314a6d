"""A window or a join survives a new copy of its input."""

from collections import Counter

import pytest

from support.kafka import current_rows, read_topic, replay
from support.pipeline import crash_at, in_order

# It changes every row, and logs none of them.
REWRITE = "ALTER TABLE t ALTER n TYPE bigint USING n * 10"


def insert(db, table, *rows):
    """Each row is an id and a minute."""
    values = ", ".join(f"({id}, timestamp '2026-01-01' + {minute} * interval '1 min', {id})" for id, minute in rows)
    db.execute(f"INSERT INTO {table} VALUES {values}")


def windowed(db, new_pipeline, *rows, key="PRIMARY KEY", **window):
    db.execute(f"CREATE TABLE t (id int {key}, at timestamp NOT NULL, n int)")
    db.log_whole_old_rows("t")
    insert(db, "t", *rows)
    pipeline, name = new_pipeline(db, "kafka", "iceberg"), f"{db.namespace}.t"
    if window["type"] != "global":
        pipeline.rules["watermark"] = {"source-table": name, "column": "at"}
    pipeline.rules["window"] = {"name": f"{db.namespace}.w", "source-table": name, "aggregate": "SUM(n) AS n", **window}
    pipeline.catch_up()
    return pipeline


def sums(pipeline, kafka):
    """By the minute at which each window starts. No result may have been sent twice."""
    in_kafka = replay(read_topic(kafka, f"{pipeline.database.namespace}.w"))
    found = {row["window_start"].minute: row["n"] for row in pipeline.iceberg_rows("w")}
    assert sorted(row["n"] for row in in_kafka) == sorted(found.values())
    assert not any(pipeline.report("status")["late_rows"].values())
    return found


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_closed_windows_stay_and_open_ones_are_counted_again(db, new_pipeline, kafka, key):
    pipeline = windowed(db, new_pipeline, (1, 1), (2, 2), (3, 11), (4, 12), key=key, type="tumble", size="10m")
    db.execute(REWRITE)
    pipeline.catch_up()
    insert(db, "t", (5, 21))
    pipeline.catch_up()
    assert sums(pipeline, kafka) == {0: 3, 10: 70}


def test_an_open_session_keeps_the_rows_that_are_behind_the_watermark(db, new_pipeline, kafka):
    rows = (1, 1), (2, 10), (3, 13), (4, 16), (5, 19), (6, 22)
    pipeline = windowed(db, new_pipeline, *rows, type="session", gap="4m")
    db.execute(REWRITE)
    pipeline.catch_up()
    insert(db, "t", (7, 40))
    pipeline.catch_up()
    assert sums(pipeline, kafka) == {1: 1, 10: 200}


def test_a_global_window_ends_right_through_writes_and_crashes(db, new_pipeline, kafka):
    pipeline = windowed(db, new_pipeline, *((id, id % 7) for id in range(300)), type="global", **{"group-by": "at"})
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 4
    db.execute(REWRITE)
    for number, point in enumerate(["stored", "committed", "decided", "prepared"]):
        crash_at(pipeline, point, 3)
        db.execute(f"UPDATE t SET n = n + 1 WHERE id % 9 = {number}", f"DELETE FROM t WHERE id % 31 = {number}")
    pipeline.catch_up()
    db.execute("CREATE VIEW expected AS SELECT at, sum(n)::bigint AS n FROM t GROUP BY at")
    assert pipeline.iceberg_rows("w") == db.rows("expected")
    in_kafka = replay(read_topic(kafka, f"{db.namespace}.w"))
    assert sorted(row["n"] for row in in_kafka) == sorted(row["n"] for row in db.rows("expected"))


def test_a_global_window_is_computed_afresh_when_its_state_has_the_wrong_type(db, new_pipeline, kafka):
    pipeline = windowed(db, new_pipeline, (1, 1), (2, 1), (3, 2), type="global", **{"group-by": "at"})
    db.execute("ALTER TABLE t ALTER n TYPE numeric(9, 2) USING n / 4.0", "DELETE FROM t WHERE id = 3")
    assert "computed afresh" in pipeline.catch_up().log
    assert [float(row["n"]) for row in pipeline.iceberg_rows("w")] == [0.75]
    assert [float(row["n"]) for row in current_rows(read_topic(kafka, f"{db.namespace}.w"))] == [0.75]


def test_final_results_are_not_given_up_unasked(db, new_pipeline):
    pipeline = windowed(db, new_pipeline, (1, 1), (2, 11), type="tumble", size="10m")
    db.execute("ALTER TABLE t ALTER n TYPE numeric(9, 2)")
    assert f"resnapshot {pipeline.file} {db.namespace}.w" in pipeline.refusal()
    pipeline.resnapshot(f"{db.namespace}.w")
    pipeline.catch_up()
    assert [row["n"] for row in pipeline.iceberg_rows("w")] == [1]


@pytest.mark.parametrize("statement", [REWRITE, "ALTER TABLE t ADD fee int DEFAULT 7"])
def test_a_left_join_gives_each_pair_once_and_no_false_miss(db, new_pipeline, statement):
    db.execute("CREATE TABLE orders (order_id int PRIMARY KEY, placed timestamp, m int)")
    db.execute("CREATE TABLE t (id int PRIMARY KEY, at timestamp, n int)")
    for table in "orders", "t":
        db.log_whole_old_rows(table)
    insert(db, "orders", (1, 1), (2, 20), (3, 21))
    insert(db, "t", (1, 2), (2, 22))
    pipeline, left, right = new_pipeline(db, "iceberg"), f"{db.namespace}.orders", f"{db.namespace}.t"
    pipeline.rules["watermark"] = [{"source-table": left, "column": "placed"}, {"source-table": right, "column": "at"}]
    join = {"name": f"{db.namespace}.j", "type": "left", "left": left, "right": right}
    pipeline.rules["join"] = join | {"key": "order_id = id", "after": "5m"}
    pipeline.catch_up()
    db.execute(statement)
    pipeline.catch_up()
    insert(db, "orders", (4, 50))
    insert(db, "t", (4, 51))
    pipeline.catch_up()

    rows = in_order(pipeline.iceberg_rows("j"))
    is_rewrite = statement == REWRITE
    assert Counter((row["order_id"], row["n"]) for row in rows) == Counter(
        [(1, 1), (2, 20 if is_rewrite else 2), (3, None), (4, 4)]
    )
    assert is_rewrite or [row["fee"] for row in rows if row["order_id"] in (2, 4)] == [7, 7]
