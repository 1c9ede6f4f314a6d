"""One odd row or one quiet table does not stop event time, and results stay equal to the query on the source."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from support.capped import catch_up_within_memory
from support.kinds import heavy, on
from support.pipeline import crash_at
from support.topics import at
from support.ways_on import catch_up_or_follow_advice


def ahead(**span):
    """Of the clock, at the start of an hour."""
    return str((datetime.now(UTC) + timedelta(**span)).replace(minute=0, second=0, microsecond=0, tzinfo=None))


def count_in_windows(pipeline, table="t", **watermark):
    window = {"name": "w", "source-table": table, "type": "tumble", "size": "5m", "aggregate": "COUNT(*) AS n"}
    pipeline.rules["watermark"] = {"source-table": table, "column": "at", **watermark}
    pipeline.rules["window"] = window | {"late-table": "late"}
    return pipeline


@pytest.fixture
def counting(topics, new_pipeline):
    topics.declare("t", "at TIMESTAMP(3)")
    return count_in_windows(new_pipeline(topics, "print"))


def send(topics, *times):
    topics.send("t", *({"at": time} for time in times))


def shown(changes):
    return [(row.get("window_start") or row["at"], row.get("n", "late")) for row in (c["after"] for c in changes)]


@pytest.mark.parametrize("days", [2, 365])
def test_a_row_far_ahead_of_the_clock_counts_in_its_window_and_makes_no_other_late(topics, counting, days):
    future = ahead(days=days)
    send(topics, at(1), future, at(2), at(6))
    run = counting.catch_up()
    assert shown(run.printed()) == [(at(0), 2)]
    assert future[:10] in run.log
    send(topics, at(7), at(11))
    assert shown(counting.printed()) == [(at(5), 2)]


def test_a_row_far_ahead_of_the_clock_has_its_result_when_the_source_ends(topics, counting):
    future = ahead(days=365)
    counting.source["scan.bounded.mode"] = "latest-offset"
    send(topics, at(1), future, at(2))
    assert shown(counting.printed()) == [(at(0), 2), (future, 1)]


def test_the_end_of_a_bounded_source_expires_no_key(topics, counting):
    del counting.rules["window"]
    counting.rules["deduplicate"] = {"name": "d", "source-table": "t", "key": "YEAR(at) AS y", "ttl": "1h"}
    counting.source["scan.bounded.mode"] = "latest-offset"
    send(topics, at(1), at(2))
    assert [change["after"]["at"] for change in counting.printed()] == [at(1)]
    del counting.source["scan.bounded.mode"]
    send(topics, at(3), at(70), at(71))
    assert [change["after"]["at"] for change in counting.printed()] == [at(70)]


@pytest.mark.parametrize(("hours", "watermark"), [(20, {}), (24 * 365, {"max-ahead": "400d"})])
def test_a_row_that_is_not_too_far_ahead_moves_the_watermark(topics, counting, hours, watermark):
    counting.rules["watermark"] |= watermark
    send(topics, at(1), ahead(hours=hours))
    assert shown(counting.printed()) == [(at(0), 1)]
    send(topics, at(7))
    assert shown(counting.printed()) == [(at(7), "late")]


def test_a_stored_watermark_far_ahead_of_the_clock_is_dropped(topics, counting):
    counting.rules["watermark"]["max-ahead"] = "400d"
    send(topics, at(1), ahead(days=365))
    assert shown(counting.printed()) == [(at(0), 1)]
    del counting.rules["watermark"]["max-ahead"]
    send(topics, at(6), at(7), at(11))
    assert shown(counting.printed()) == [(at(5), 2)]
    send(topics, at(16))
    assert shown(counting.printed()) == [(at(10), 1)]


@on("postgres", "mysql")
def test_a_row_far_ahead_in_a_snapshot_makes_no_other_late_even_after_a_new_copy(db, new_pipeline):
    moment = "timestamp" if db.source()["type"] == "postgres" else "datetime"
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, at {moment})")
    db.execute(f"INSERT INTO t VALUES (1, '{at(1)}'), (2, '{ahead(days=365)}')")
    db.log_whole_old_rows("t")
    pipeline = count_in_windows(new_pipeline(db, "print"), f"{db.namespace}.t")
    assert pipeline.printed() == []
    db.execute(f"INSERT INTO t VALUES (3, '{at(2)}'), (4, '{at(6)}')")
    assert shown(pipeline.printed()) == [(at(0), 2)]
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    db.execute(f"INSERT INTO t VALUES (5, '{at(7)}'), (6, '{at(11)}')")
    assert shown(pipeline.printed()) == [(at(5), 2)]


def test_a_file_has_no_clock_to_be_ahead_of(check, tmp_path):
    times = ["2999-01-01 00:01:00", "2999-01-01 00:06:00", "2999-01-01 00:02:00"]
    (tmp_path / "t.json").write_text("".join(json.dumps({"at": time}) + "\n" for time in times))
    text = """
        source: {type: file, tables: [{name: t, path: t.json, columns: at TIMESTAMP(3)}]}
        watermark: {source-table: t, column: at}
        window: {name: w, source-table: t, type: tumble, size: 5m, aggregate: COUNT(*) AS n, late-table: late}
        sink: {type: print}
    """
    printed = sorted(shown(map(json.loads, check(text, name="run").stdout.splitlines())))
    assert printed == [("2999-01-01 00:00:00", 1), (times[2], "late"), ("2999-01-01 00:05:00", 1)]


def alert_on_unpaid_orders(pipeline, prefix="", **watermark):
    """As pipelines/unpaid-orders.yaml does."""
    orders, payments = f"{prefix}orders", f"{prefix}payments"
    join = {"name": "unpaid", "type": "left", "left": orders, "right": payments, "key": "id = order_id", "after": "15m"}
    pipeline.rules = {
        "watermark": {"source-table": f"{orders}, {payments}", "column": "at", "delay": "5s", **watermark},
        "join": join | {"projection": "id, orders.at AS at", "filter": "order_id IS NULL"},
    }
    return pipeline


@pytest.fixture
def unpaid(topics, new_pipeline):
    topics.declare("orders", "id INT, at TIMESTAMP(3)")
    topics.declare("payments", "order_id INT, at TIMESTAMP(3)", partitions=2)
    return alert_on_unpaid_orders(new_pipeline(topics, "print"), **{"idle-timeout": "500ms"})


def await_alerts(run, *expected):
    run.until(lambda: len(run.printed()) >= len(expected), "the alerts", 12)
    assert sorted(change["after"]["id"] for change in run.printed()) == list(expected)


def test_rows_far_ahead_on_both_sides_of_a_join_make_no_other_late(topics, new_pipeline):
    topics.declare("orders", "id INT, at TIMESTAMP(3)")
    topics.declare("payments", "order_id INT, at TIMESTAMP(3)")
    pipeline = alert_on_unpaid_orders(new_pipeline(topics, "print"))
    topics.send("orders", {"id": 1, "at": at(0)}, {"id": 9, "at": ahead(days=365)})
    topics.send("payments", {"order_id": 8, "at": ahead(days=365)})
    assert pipeline.printed() == []
    topics.send("orders", {"id": 2, "at": at(1)}, {"id": 3, "at": at(30)})
    topics.send("payments", {"order_id": 1, "at": at(2)}, {"order_id": 3, "at": at(30)})
    assert [change["after"]["id"] for change in pipeline.printed()] == [2]


@pytest.mark.parametrize("payments", ["never", "once"])
def test_an_idle_side_does_not_hold_a_join_back(topics, unpaid, payments):
    topics.send("orders", {"id": 1, "at": at(0)}, {"id": 2, "at": at(1)}, {"id": 3, "at": at(30)})
    if payments == "once":
        topics.send("payments", {"order_id": 2, "at": at(2)})
    expected, run = [1] if payments == "once" else [1, 2], unpaid.start()
    await_alerts(run, *expected)
    # The side counts again once it has a row, and an order that was still open is met by it.
    topics.send("payments", {"order_id": 3, "at": at(31)})
    run.stop()
    unpaid.catch_up()
    topics.send("orders", {"id": 4, "at": at(32)}, {"id": 5, "at": at(60)})
    await_alerts(unpaid.start(), 4)


def test_an_order_that_comes_after_both_sides_fell_idle_moves_the_join_on(topics, unpaid):
    topics.send("orders", {"id": 1, "at": at(0)})
    run = unpaid.start("--listen", "127.0.0.1:0")

    def are_all_idle():
        lines = [line for line in run.get("/metrics")[1].splitlines() if line.startswith("pipeline_partition_idle")]
        return [float(line.split()[-1]) for line in lines] == [1, 1, 1]

    run.until(are_all_idle, "every partition to be idle", 15)
    assert run.printed() == []
    topics.send("orders", {"id": 2, "at": at(30)})
    await_alerts(run, 1)


def test_an_idle_left_side_does_not_hold_back_a_join_or_the_window_that_reads_it(topics, unpaid):
    window = {"name": "w", "source-table": "unpaid", "type": "tumble", "size": "5m", "aggregate": "COUNT(*) AS n"}
    unpaid.rules["window"] = window
    topics.send("orders", {"id": 1, "at": at(0)}, {"id": 2, "at": at(1)})
    topics.send("payments", {"order_id": 7, "at": at(60)})
    run = unpaid.start()
    assert shown(run.until(run.printed, "the result", 12)) == [(at(0), 2)]


def test_an_idle_table_of_a_database_does_not_hold_a_join_back(db, new_pipeline):
    for table, key in ("orders", "id"), ("payments", "order_id"):
        db.execute(f"CREATE TABLE {table} ({key} int PRIMARY KEY, at timestamp)")
        db.log_whole_old_rows(table)
    pipeline = alert_on_unpaid_orders(new_pipeline(db, "print"), f"{db.namespace}.", **{"idle-timeout": "500ms"})
    pipeline.catch_up()
    db.execute(f"INSERT INTO orders VALUES (1, '{at(0)}'), (2, '{at(30)}')")
    await_alerts(pipeline.start(), 1)


WINDOWS = {
    "global": {"type": "global"},
    "tumble": {"type": "tumble", "size": "1h"},
    "hop": {"type": "hop", "size": "1h", "slide": "30m"},
    "session": {"type": "session", "gap": "1h"},
}
# Values that come and go again.
PASSING = {"overflow": [1.7e308, 1.7e308], "negative overflow": [-1e308] * 4, "three magnitudes": [1e300, 1e150]}


@pytest.mark.parametrize(
    ("kind", "case"), [*((kind, "overflow") for kind in WINDOWS), *(("global", case) for case in list(PASSING)[1:])]
)
def test_a_double_sum_forgets_the_huge_values_that_are_deleted(db, new_pipeline, kind, case):
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, x float8, at timestamp DEFAULT '{at(1)}')")
    db.execute("INSERT INTO t VALUES (1, 1.5)")
    db.log_whole_old_rows("t")
    pipeline, table = new_pipeline(db, "iceberg"), f"{db.namespace}.t"
    window = {"name": f"{db.namespace}.w", "source-table": table, "aggregate": "SUM(x) AS s, AVG(x) AS a"}
    pipeline.rules["window"] = window | WINDOWS[kind]
    # While it overflows, the result fails as a row does.
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": f"{db.namespace}.dead"}
    if kind != "global":
        pipeline.rules["watermark"] = {"source-table": table, "column": "at"}
        pipeline.rules["window"] |= {"emit": "on-change", "allowed-lateness": "forever"}
    pipeline.catch_up()
    db.execute(*(f"INSERT INTO t VALUES ({n}, {x})" for n, x in enumerate(PASSING[case], 10)))
    db.execute("INSERT INTO t VALUES (2, 2.5)")
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id >= 10")
    pipeline.catch_up()
    assert {(row["s"], row["a"]) for row in pipeline.iceberg_rows("w")} == {(4, 2)}


@pytest.mark.parametrize(
    ("db", "side"), [("postgres", "orders"), ("postgres", "payments"), ("mysql", "orders")], indirect=["db"]
)
def test_the_rows_that_a_join_holds_get_the_default_of_a_new_column(db, new_pipeline, side):
    moment, name = "timestamp" if db.source()["type"] == "postgres" else "datetime", db.namespace
    other = "payments" if side == "orders" else "orders"
    for table in "orders", "payments":
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, at {moment} NOT NULL)")
        db.log_whole_old_rows(table)
    db.execute(
        f"INSERT INTO {side} VALUES (1, '{at(0)}'), (2, '{at(0)}')", f"INSERT INTO {other} VALUES (1, '{at(0)}')"
    )
    pipeline = new_pipeline(db, "iceberg")
    join = {"name": f"{name}.j", "left": f"{name}.orders", "right": f"{name}.payments", "key": "id", "after": "1d"}
    pipeline.rules = {"watermark": {"source-table": rf"{name}.\.*", "column": "at", "delay": "1d"}, "join": join}
    pipeline.catch_up()
    db.execute(f"ALTER TABLE {side} ADD c int NOT NULL DEFAULT 5", f"INSERT INTO {side} VALUES (3, '{at(0)}', 6)")
    db.execute(f"INSERT INTO {other} VALUES (2, '{at(0)}'), (3, '{at(0)}')")
    catch_up_or_follow_advice(pipeline, f"{name}.{side}")

    def pairs():
        return sorted((row["orders_id"], row["c"]) for row in pipeline.iceberg_rows("j"))

    assert pairs() == [(1, 5), (2, 5), (3, 6)]
    db.execute(f"UPDATE {side} SET c = 7 WHERE id = 1", f"DELETE FROM {side} WHERE id = 2")
    pipeline.catch_up()
    assert pairs() == [(1, 7), (3, 6)]


def tenfold(function, times):
    text = "s"
    for _ in range(times):
        text = f"{function}({text}, 'x', '{'x' * 10}')"
    return text


GROWING = {
    "REPLACE": {"projection": f"id, {tenfold('REPLACE', 11)} AS s"},
    "REPLACE in a filter": {"filter": f"CHAR_LENGTH({tenfold('REPLACE', 11)}) > 0"},
    "REPLACE by itself": {"projection": f"id, REPLACE({tenfold('REPLACE', 5)}, 'x', {tenfold('REPLACE', 5)}) AS s"},
    "REGEXP_REPLACE": {"projection": f"id, REGEXP_REPLACE({tenfold('REPLACE', 5)}, 'x', {tenfold('REPLACE', 5)}) AS s"},
}


@pytest.mark.parametrize("rule", GROWING)
def test_text_that_an_expression_grows_beyond_memory_fails_its_row_and_not_the_process(db, new_pipeline, rule):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, s text)", "INSERT INTO t VALUES (1, 'a'), (2, 'x'), (3, 'b')")
    db.log_whole_old_rows("t")
    pipeline, table = new_pipeline(db, "print"), f"{db.namespace}.t"
    pipeline.rules["transform"] = {"source-table": table, **GROWING[rule]}
    pipeline.settings["memory"] = "320MB"
    log = catch_up_within_memory(pipeline, code=1).log
    assert table in log and "id=2" in log
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    rows = [(change["table"], change["after"]) for change in catch_up_within_memory(pipeline).printed()]
    assert [row for name, row in rows if name == table] == [{"id": 1, "s": "a"}, {"id": 3, "s": "b"}]
    assert [row["key"] for name, row in rows if name == "dead"] == ['{"id":2}']


@on("postgres", heavy("mysql"))
@pytest.mark.parametrize("is_killed", [heavy(False), True])
def test_a_watermark_goes_by_a_column_that_was_renamed_while_the_pipeline_was_stopped(db, new_pipeline, is_killed):
    """The table's other timestamp is days later, so it would make every row late if it counted."""
    db.execute("CREATE TABLE t (id int PRIMARY KEY, due timestamp NULL, placed timestamp NULL)")
    db.log_whole_old_rows("t")

    def insert(*minutes):
        db.execute(*(f"INSERT INTO t VALUES ({minute}, '{at(5000)}', '{at(minute)}')" for minute in minutes))

    insert(1, 2)
    pipeline = new_pipeline(db, "iceberg")
    count_in_windows(pipeline, f"{db.namespace}.t", column="placed")
    pipeline.catch_up()
    insert(3)
    db.execute("ALTER TABLE t RENAME COLUMN placed TO ordered")
    insert(6)

    pipeline.rules["watermark"]["column"] = "ordered"
    if is_killed:
        crash_at(pipeline, "committed", 1, "--on-edit", "copy")
    pipeline.catch_up("--on-edit", "copy")
    insert(7, 60)
    pipeline.catch_up()
    assert sorted(row["n"] for row in pipeline.iceberg_table("default", "w")) == [2, 3]
