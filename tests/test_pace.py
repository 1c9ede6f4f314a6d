"""Each sink commits at its own pace, and one that is slow or down delays no other."""

import re
import shutil

import pytest

from servers.delay import DelayProxy
from support.kafka import read_topic, replay
from support.kinds import heavy, on
from support.pipeline import command, crash_at, history, in_order
from support.workload import Workload


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, note text)", db.fill("t", "n, 'first'", 10))
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.settings["http.listen"] = 0
    return pipeline


@pytest.fixture
def catalog(pipeline, rest, cleanup):
    """The pipeline reaches its catalog through this, and the test's own reader does not."""
    proxy = cleanup.enter_context(DelayProxy(rest.port, 0))
    pipeline.use_rest_catalog(rest)
    pipeline.sinks[-1]["catalog.properties.uri"] = proxy.uri
    return proxy


def topic_rows(db, kafka):
    return replay(read_topic(kafka, f"{db.namespace}.t", settled=False))


def insert_and_await_topic(db, kafka, run, key):
    db.execute(f"INSERT INTO t VALUES ({key}, 'later')")
    run.until(lambda: topic_rows(db, kafka) == db.rows("t"), f"row {key} in the topic")


def leave_a_row_in_icebergs_queue(db, pipeline, kafka):
    pipeline.sinks[1]["commit.interval"] = "1h"
    pipeline.catch_up()
    run = pipeline.start().until_started()
    insert_and_await_topic(db, kafka, run, 11)
    run.kill()


def test_kafka_goes_on_while_iceberg_waits_for_its_interval_and_the_slot_waits_with_it(db, pipeline, kafka):
    pipeline.sinks[1]["commit.interval"] = "1h"
    pipeline.catch_up()
    run = pipeline.start().until_started()
    before = db.value("SELECT pg_current_wal_insert_lsn()::text")
    for key in 11, 12, 13:
        insert_and_await_topic(db, kafka, run, key)
    after = db.value("SELECT pg_current_wal_insert_lsn()::text")

    assert len(pipeline.iceberg_rows("t")) == 10
    assert db.slot(f"confirmed_flush_lsn <= '{before}'")
    sinks = run.until(lambda: (sinks := run.status()["sinks"])["iceberg"]["queued_bytes"] and sinks)
    assert sinks["kafka"]["queued_bytes"] is None
    assert sinks["iceberg"]["lag_seconds"] > sinks["kafka"]["lag_seconds"]
    assert re.search(r'pipeline_sink_queue_bytes\{.*sink="iceberg"\} [1-9]', run.get("/metrics")[1])
    run.until(lambda: re.search(r"iceberg: [\d.]+s, with [1-9].* in its queue", pipeline.command("status").stdout))

    run.stop()
    pipeline.assert_iceberg_is_current("t")
    assert len(history(pipeline.iceberg("t"))) == 2
    assert db.slot(f"confirmed_flush_lsn >= '{after}'")


def test_a_catalog_that_is_down_delays_no_other_sink_through_a_migration_and_a_restart(db, pipeline, kafka, catalog):
    pipeline.catch_up()
    run = pipeline.start().until_started()
    catalog.refuse()
    insert_and_await_topic(db, kafka, run, 11)
    run.until(lambda: run.status()["sinks"]["iceberg"]["error"], "the outage to show")
    db.execute("CREATE TABLE u (id int PRIMARY KEY)", "INSERT INTO u VALUES (1)", "ALTER TABLE t ADD n int DEFAULT 7")
    db.execute("INSERT INTO t VALUES (12, 'later')")
    run.until(lambda: len(topic_rows(db, kafka)) == 12, "a row after the migration")
    run.until(lambda: read_topic(kafka, f"{db.namespace}.u", settled=False), "the new table's row")

    run.kill()
    run = pipeline.start().until_logged("going on without the iceberg sink")
    db.execute("INSERT INTO t VALUES (13, 'later')")
    run.until(lambda: len(topic_rows(db, kafka)) == 13, "a row after the restart")
    catalog.accept()
    run.until(lambda: pipeline.iceberg_is_current("t"), "the table to catch up")
    run.until(lambda: not run.status()["error"], "the error to go")
    pipeline.assert_iceberg_is_current("u")


def test_a_full_queue_holds_the_source_until_its_sink_is_back(db, pipeline, kafka, catalog):
    pipeline.settings["queue.max-size"] = "1MB"
    pipeline.catch_up()
    run = pipeline.start().until_started()
    catalog.refuse()
    db.execute(db.fill("t", "n + 100, repeat('x', 1000)", 1500))
    run.until_logged("has reached `pipeline.queue.max-size`")
    db.execute("INSERT INTO t VALUES (11, 'held')")
    failures = run.status()["recoveries"]
    run.until(lambda: run.status()["recoveries"] > failures, "another try")
    assert len(topic_rows(db, kafka)) == 1510

    catalog.accept()
    run.until(lambda: pipeline.iceberg_is_current("t"), "the table to catch up")
    assert topic_rows(db, kafka) == db.rows("t")


def test_a_second_exactly_once_sink_on_one_cluster_needs_markers_of_its_own(db, pipeline, kafka):
    pipeline.sinks[1] = pipeline.sinks[0] | {"topic": f"{db.namespace}-audit", "commit.interval": "1s"}
    assert "give the sink that is new a `marker.id`" in pipeline.command("validate").stdout
    pipeline.sinks[1]["marker.id"] = "audit"
    pipeline.catch_up()

    for key, point in enumerate(["follower-prepared", "follower-stored", "follower-committed", "stored"], 11):
        db.execute(f"INSERT INTO t VALUES ({key}, 'later')")
        crash_at(pipeline, point, 2)
    pipeline.catch_up()
    for topic in f"{db.namespace}.t", f"{db.namespace}-audit":
        assert replay(read_topic(kafka, topic)) == db.rows("t")


@pytest.mark.parametrize("state", ["local", heavy("s3")])
@pytest.mark.parametrize("follower", ["iceberg", heavy("kafka")])
def test_a_crash_at_each_step_of_a_followers_commit_loses_and_repeats_nothing(
    db, new_pipeline, kafka, request, follower, state
):
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", "iceberg", chunk=200)
    next(sink for sink in pipeline.sinks if sink["type"] == follower)["commit.interval"] = "500ms"
    if state == "s3":
        pipeline.keep_state_on(request.getfixturevalue("s3"))
    with workload.running():
        for point in "follower-prepared", "follower-stored", "follower-committed", "decided":
            crash_at(pipeline, point, 3)
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


@on("postgres", heavy("mysql"))
def test_sinks_at_different_markers_go_on_from_a_savepoint_when_the_state_is_lost(db, pipeline, kafka, tmp_path):
    pipeline.sinks[1]["commit.interval"] = "1h"
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "savepoint")
    if db.source()["type"] == "mysql":
        db.execute("FLUSH BINARY LOGS")
    run = pipeline.start().until_started()
    for key in 11, 12:
        insert_and_await_topic(db, kafka, run, key)
    run.kill()
    assert len(pipeline.iceberg_rows("t")) == 10
    shutil.rmtree(pipeline.state)

    db.execute("UPDATE t SET note = 'last' WHERE id = 12")
    assert "continues from their markers" in pipeline.catch_up("--from-savepoint", tmp_path / "savepoint").log
    pipeline.assert_iceberg_is_current("t")
    assert replay(read_topic(kafka, f"{db.namespace}.t")) == db.rows("t")


def test_a_sink_that_comes_to_lead_first_delivers_its_queue(db, pipeline, kafka):
    leave_a_row_in_icebergs_queue(db, pipeline, kafka)

    pipeline.sinks[0]["commit.interval"], pipeline.sinks[1]["commit.interval"] = "2s", "100ms"
    for key in 12, 13:
        db.execute(f"INSERT INTO t VALUES ({key}, 'later')")
        pipeline.catch_up()
    assert list(pipeline.checkpoint()["queues"]) == ["kafka"]
    assert pipeline.iceberg_rows("t") == replay(read_topic(kafka, f"{db.namespace}.t")) == in_order(db.rows("t"))


def test_a_table_that_is_dropped_beneath_its_queue_is_copied_again_as_the_error_advises(db, pipeline, kafka):
    leave_a_row_in_icebergs_queue(db, pipeline, kafka)
    with pipeline.open_catalog() as catalog:
        catalog.drop_table((db.namespace, "t"))

    assert "resnapshot" in pipeline.refusal()
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_teardown_names_the_changes_that_still_wait_for_a_sink(db, pipeline, kafka):
    leave_a_row_in_icebergs_queue(db, pipeline, kafka)
    asked = command("teardown", pipeline.file, answer="no\n")
    assert asked.returncode == 1 and "of changes that the iceberg sink has yet to commit" in asked.stderr
