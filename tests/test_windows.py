"""Windows and joins, on real servers. `src/flow/tests` holds them against naive models."""

import csv
import json
import random
import threading
import time
from collections import Counter
from datetime import datetime
from decimal import Decimal

import pytest

from servers import ROOT
from support.kafka import read_topic, replay
from support.kinds import heavy, on
from support.pipeline import command, in_order
from support.topics import at

COMMIT_STEPS = ["prepared", "stored", "decided", "committed", "cleaned"]


def plain(cell):
    text = "" if cell is None else str(cell)
    return datetime.fromisoformat(text) if ":" in text else Decimal(text) if text[:1].isdigit() else text


@pytest.mark.parametrize("file", sorted(ROOT.glob("tests/fixtures/windows/*/*.csv")), ids=lambda file: str(file)[-30:])
def test_results_equal_flinks(file):
    result = command("run", file.with_name("pipeline.yaml"))
    assert result.returncode == 0, result.stderr
    (columns, *expected), found = csv.reader(file.read_text().splitlines()), Counter()
    for change in (json.loads(line, parse_float=Decimal) for line in result.stdout.splitlines()):
        for row, count in (change["before"], -1), (change["after"], 1):
            if row and change["table"] == file.stem:
                found[tuple(plain(row[column]) for column in columns)] += count
    assert found == Counter(tuple(map(plain, row)) for row in expected)


def counting(topics, new_pipeline, **watermark):
    topics.declare("t", "at TIMESTAMP(3)", partitions=2)
    pipeline = new_pipeline(topics, "print")
    window = {"name": "w", "source-table": "t", "type": "tumble", "size": "5m", "aggregate": "COUNT(*) AS n"}
    pipeline.rules["watermark"] = {"source-table": "t", "column": "at", "delay": "1m", **watermark}
    pipeline.rules["window"] = window | {"late-table": "late"}
    return pipeline


def shown(changes):
    return [(row.get("window_start") or row["at"], row.get("n", "late")) for row in (c["after"] for c in changes)]


def test_a_window_closes_when_every_partition_has_passed_it_and_the_watermark_outlasts_a_run(topics, new_pipeline):
    pipeline = counting(topics, new_pipeline)
    for minute, partition in (1, 0), (2, 1), (7, 0):
        topics.send("t", {"at": at(minute)}, partition=partition)
    assert pipeline.printed() == []
    topics.send("t", {"at": at(8)}, partition=1)
    assert shown(pipeline.printed()) == [(at(0), 2)]
    topics.send("t", {"at": at(4)})
    run = pipeline.catch_up()
    assert shown(run.printed()) == [(at(4), "late")]
    assert "late rows of t in window w: 1 so far" in run.log


def test_a_silent_partition_is_named_and_holds_results_until_its_idle_timeout(topics, new_pipeline):
    pipeline = counting(topics, new_pipeline)
    topics.send("t", {"at": at(0)}, {"at": at(2)}, partition=1)
    topics.send("t", *({"at": at(minute)} for minute in range(1, 22) if minute != 2))
    run = pipeline.start().until_logged("results are held back")
    assert f"waits for topic {topics.topic('t')}, partition 1 of table t" in run.log
    assert "Set `idle-timeout`" in run.log
    run.stop()
    assert run.printed() == []
    pipeline.rules["watermark"]["idle-timeout"] = "1s"
    run = pipeline.start()
    run.until(lambda: len(run.printed()) == 4)
    run.stop()
    assert shown(run.printed()) == [(at(minute), 5) for minute in (0, 5, 10, 15)]


def test_a_row_too_far_ahead_moves_nothing_and_an_end_bound_closes_all(topics, new_pipeline):
    pipeline = counting(topics, new_pipeline, **{"max-ahead": "1d"})
    pipeline.source["scan.bounded.mode"] = "latest-offset"
    for partition in 0, 1:
        topics.send("t", {"at": at(1)}, {"at": "2999-01-01 00:00:00"}, {"at": at(2)}, partition=partition)
    run = pipeline.start()
    assert run.wait() == 0
    assert sorted(shown(run.printed())) == [(at(0), 4), *[("2999-01-01 00:00:00", "late")] * 2]


def test_a_partition_far_ahead_waits_for_one_with_a_backlog(topics, new_pipeline):
    pipeline = counting(topics, new_pipeline)
    pipeline.sinks[0]["tables"] = "t, w, late"
    topics.send("t", *({"at": at(0, n // 100), "padding": "x" * 1000} for n in range(5000)))
    topics.send("t", *({"at": at(600 + n), "padding": "x" * 1000} for n in range(5000)), partition=1)
    is_ahead = [change["after"]["at"] >= at(600) for change in pipeline.printed() if change["table"] == "t"]
    assert len(is_ahead) == 10_000
    assert sum(is_ahead[:6000]) < 1600


def test_processing_time_closes_by_the_clock_and_a_ttl_frees_a_key(topics, new_pipeline):
    topics.declare("t", "k INT")
    pipeline, common = new_pipeline(topics, "print"), {"source-table": "t", "time": "processing", "group-by": "k"}
    common["aggregate"] = "COUNT(*) AS n"
    pipeline.rules["window"] = [
        {"name": "bursts", "type": "session", "gap": "2s", **common},
        {"name": "totals", "type": "global", "ttl": "1s", **common},
    ]
    topics.send("t", {"k": 1}, {"k": 1})
    run = pipeline.start()
    run.until(lambda: any(change["table"] == "bursts" for change in run.printed()))
    topics.send("t", {"k": 1})
    run.until(lambda: len(run.printed()) >= 4)
    found = [(change["table"], change["op"], change["after"]["n"]) for change in run.printed()[:4]]
    assert found == [("totals", "c", 1), ("totals", "u", 2), ("bursts", "c", 2), ("totals", "c", 1)]


def test_state_is_reset_only_when_told_and_other_edits_keep_it(topics, new_pipeline):
    pipeline = counting(topics, new_pipeline)
    topics.send("t", {"at": at(1)}, {"at": at(2)})
    pipeline.catch_up()
    pipeline.rules["watermark"]["delay"] = "0s"
    pipeline.rules["window"]["having"] = "n > 0"
    for partition in 0, 1:
        topics.send("t", {"at": at(5)}, partition=partition)
    assert shown(pipeline.printed()) == [(at(0), 2)]
    pipeline.rules["window"]["size"] = "10m"
    assert "window w or what it reads has changed, so its state would be reset" in pipeline.refusal()
    for partition in 0, 1:
        topics.send("t", {"at": at(6)}, {"at": at(10)}, partition=partition)
    assert shown(pipeline.printed("--on-edit", "continue")) == [(at(0), 2)]
    pipeline.resnapshot("w")
    assert shown(pipeline.printed()) == [(at(0), 6)]
    assert len(list(pipeline.state.glob("windows/*"))) == 1


def crash_repeatedly(pipeline):
    dice = random.Random(1)
    for point in COMMIT_STEPS:
        run = pipeline.start(fault=f"{point}:3")
        run.wait()
        assert f"fault point {point}" in run.log, run.log
        run = pipeline.start().until_started()
        # The moment is the point of this sleep.
        time.sleep(dice.uniform(0.1, 0.8))
        run.kill()


def while_writing(write, work):
    """Calls `write` with 0, 1, 2 and so on during `work`."""
    stopping, counter = threading.Event(), iter(range(10**9))

    def loop():
        while not stopping.wait(0.02):
            write(next(counter))

    writer = threading.Thread(target=loop)
    writer.start()
    try:
        work()
        assert writer.is_alive()
    finally:
        stopping.set()
        writer.join()


def test_kafka_to_kafka_gives_each_result_once_through_crashes(topics, new_pipeline, kafka):
    topics.declare("orders", "id INT, card INT, at TIMESTAMP(3)", partitions=2)
    topics.declare("payments", "order_id INT, at TIMESTAMP(3)")
    pipeline, orders = new_pipeline(topics, "kafka"), []
    window = {"name": "w", "source-table": "orders", "type": "hop", "size": "2m", "slide": "1m", "group-by": "card"}
    join = {"name": "j", "type": "left", "left": "orders", "right": "payments", "key": "id = order_id", "after": "1m"}
    pipeline.rules = {
        "watermark": {"source-table": "orders, payments", "column": "at", "delay": "1m"},
        "window": window | {"aggregate": "COUNT(*) AS n"},
        "join": join | {"projection": "id, order_id"},
        "route": topics.route(),
    }

    def write(round_number):
        numbers = range(20 * round_number, 20 * round_number + 20)
        orders.extend(numbers)
        topics.send("orders", *({"id": n, "card": n % 7, "at": at(0, n)} for n in numbers), partition=round_number % 2)
        topics.send("payments", *({"order_id": n, "at": at(0, n + 30)} for n in numbers if n % 3))

    while_writing(write, lambda: crash_repeatedly(pipeline))
    for table, partition in ("orders", 0), ("orders", 1), ("payments", 0):
        topics.send(table, {"at": at(100_000)}, partition=partition)
    pipeline.catch_up()
    counts = Counter((at(n // 60 - back), n % 7) for n in orders for back in (0, 1))
    found = replay(read_topic(kafka, f"{topics.name}.w"))
    assert sorted((row["window_start"], row["card"], row["n"]) for row in found) == sorted(
        (*k, n) for k, n in counts.items()
    )
    pairs = replay(read_topic(kafka, f"{topics.name}.j"))
    assert pairs == in_order({"id": n, "order_id": n if n % 3 else None} for n in orders)


def shop(db, new_pipeline, chunk=None):
    """A window and a join over two tables, and the views that must equal them."""
    moment = "timestamp" if db.source()["type"] == "postgres" else "datetime"
    db.execute(
        f"CREATE TABLE orders (id int PRIMARY KEY, card int, amount decimal(9, 2), at {moment} NOT NULL)",
        f"CREATE TABLE payments (id int PRIMARY KEY, order_id int, at {moment} NOT NULL)",
        f"INSERT INTO orders VALUES {', '.join(f'({n}, {n % 5}, {n % 17}, {at(n * 7)!r})' for n in range(600))}",
        f"INSERT INTO payments VALUES {', '.join(f'({n}, {n * 2}, {at(n * 14 + 5)!r})' for n in range(300))}",
    )
    for table in "orders", "payments":
        db.log_whole_old_rows(table)
    aggregates = "COUNT(*) AS n, COUNT(DISTINCT amount) AS d, SUM(amount) AS s, MIN(amount) AS lo, MAX(amount) AS hi"
    pipeline, name = new_pipeline(db, "iceberg", chunk=chunk), db.namespace
    pipeline.source["tables"] = db.pattern("orders", "payments")
    window = {"name": f"{name}.w", "source-table": f"{name}.orders", "type": "tumble", "size": "1d", "group-by": "card"}
    window |= {"aggregate": aggregates, "emit": "on-change", "allowed-lateness": "forever"}
    join = {"name": f"{name}.j", "left": f"{name}.orders", "right": f"{name}.payments", "key": "id = order_id"}
    pipeline.rules = {
        "watermark": {"source-table": rf"{name}.\.*", "column": "at", "delay": "30d"},
        "window": window
        | {"projection": "CAST(window_start AS DATE) AS day, card, n, d, s, lo, hi", "primary-keys": "day, card"},
        "join": join | {"after": "1d", "projection": "orders.id AS o, amount, payments.id AS p"},
    }
    db.execute(
        f"CREATE VIEW w AS SELECT CAST(at AS date) AS day, card, {aggregates} FROM orders GROUP BY 1, 2",
        "CREATE VIEW j AS SELECT o.id AS o, amount, p.id AS p FROM orders o JOIN payments p ON o.id = order_id "
        "AND p.at BETWEEN o.at AND o.at + INTERVAL '1' DAY",
    )
    return pipeline


@on("postgres", heavy("mysql"), "mariadb")
def test_a_database_to_iceberg_equals_its_own_group_by_and_join_through_crashes(db, new_pipeline):
    pipeline, dice = shop(db, new_pipeline, chunk=3), random.Random(2)

    def write(number):
        one, other = (dice.randrange(600) for _ in range(2))
        db.execute(
            f"UPDATE orders SET amount = {dice.choice(['NULL', one / 4])} WHERE id = {one}",
            f"UPDATE orders SET card = {one % 6}, at = {at(other * 7 - one * 3)!r} WHERE id = {other}",
            f"DELETE FROM {dice.choice(['orders', 'payments'])} WHERE id = {dice.randrange(2000)}",
            f"INSERT INTO payments VALUES ({1000 + number}, {one}, {at(one * 7 + other)!r})",
        )

    while_writing(write, lambda: crash_repeatedly(pipeline))
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("w", "j")


def test_results_follow_a_truncate_an_edit_and_a_new_copy(db, new_pipeline):
    pipeline = shop(db, new_pipeline)
    pipeline.catch_up()
    db.execute("ALTER TABLE orders ADD note text", "DELETE FROM orders WHERE id < 300")
    pipeline.resnapshot(f"{db.namespace}.payments")
    assert f"the state of {db.namespace}.w starts afresh" in pipeline.catch_up().log
    pipeline.assert_iceberg_is_current("w", "j")
    pipeline.rules["join"]["after"] = "1m"
    assert "its state would be reset" in pipeline.refusal()
    pipeline.catch_up("--on-edit", "copy")
    assert pipeline.iceberg_rows("j") == []
    pipeline.assert_iceberg_is_current("w")
    db.execute("TRUNCATE orders", f"INSERT INTO orders VALUES (1, 1, 1, {at(0)!r})")
    pipeline.catch_up()
    assert len(pipeline.iceberg_rows("w")) == 1
    pipeline.assert_iceberg_is_current("w")


def test_a_window_needs_whole_old_rows(db, new_pipeline):
    pipeline = shop(db, new_pipeline)
    db.execute("ALTER TABLE payments REPLICA IDENTITY DEFAULT")
    result = pipeline.command("validate", "--connect")
    assert result.returncode == 1
    assert f"join {db.namespace}.j needs whole old rows" in result.stdout
    assert "REPLICA IDENTITY FULL" in pipeline.refusal()


def test_a_row_that_was_never_counted_is_not_taken_out_and_a_replaced_column_stops_the_run(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a int)", "INSERT INTO t VALUES (1, 30), (2, 2)")
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "print")
    pipeline.source["scan.startup.mode"] = "latest-offset"
    window = {"name": "w", "source-table": f"{db.namespace}.t", "type": "global", "aggregate": "SUM(a) AS s"}
    pipeline.rules["window"] = window
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (3, 1), (4, 2)", "DELETE FROM t WHERE id < 4")
    assert [change["after"]["s"] for change in pipeline.printed()] == [1, 3, 2]
    db.execute("ALTER TABLE t DROP a, ADD a int", "UPDATE t SET a = 1")
    assert "window w cannot go on with its state" in pipeline.refusal()


def test_resetting_a_window_resets_those_that_read_it(topics, new_pipeline):
    topics.declare("t", "k INT")
    pipeline = new_pipeline(topics, "print")
    pipeline.rules["window"] = [
        {"name": "w", "source-table": "t", "type": "global", "group-by": "k", "aggregate": "COUNT(*) AS n"},
        {"name": "v", "source-table": "w", "type": "global", "aggregate": "COUNT(*) AS n"},
    ]
    for _ in range(2):
        topics.send("t", {"k": 1})
        assert [change["after"] for change in pipeline.printed()] == [{"n": 1}]
        pipeline.resnapshot("w")
