import json
import shutil
import signal
import time

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import ConfigResource

from servers import Kafka, wait_for
from support.kafka import QUICK_JVM, admin, create_topic, read_topic, replay, topics
from support.kinds import heavy


@pytest.fixture
def table(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, note text)", "INSERT INTO t VALUES (7, 'first')")
    return f"{db.namespace}.t"


def with_broker(new_pipeline, db, address):
    sink = {"type": "kafka", "properties.bootstrap.servers": address, "properties.transaction.timeout.ms": 4000}
    return new_pipeline(db, sink, "iceberg")


def assert_exactly_once(db, pipeline, kafka):
    assert replay(read_topic(kafka, f"{db.namespace}.t")) == db.rows("t")
    pipeline.assert_iceberg_is_current("t")


def test_a_debezium_json_record(db, new_pipeline, kafka, table):
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "kafka")
    pipeline.catch_up()
    before = int(time.time() * 1000)
    db.execute("UPDATE t SET note = 'second'")
    pipeline.catch_up()
    record = read_topic(kafka, table)[1]
    committed, processed = record.value["source"]["ts_ms"], record.value["ts_ms"]
    assert before <= committed <= processed <= time.time() * 1000
    assert record.key == b'{"id":7}'
    assert record.raw.decode() == (
        '{"before":{"id":7,"note":"first"},"after":{"id":7,"note":"second"},"op":"u",'
        f'"source":{{"db":"{db.namespace}","table":"t","ts_ms":{committed}}},"ts_ms":{processed}}}'
    )


def test_json_is_the_row_alone_and_keys_are_placed_as_java_does(db, new_pipeline, kafka, table):
    create_topic(kafka, table, partitions=12)
    pipeline = new_pipeline(db, "kafka")
    pipeline.sinks[0] |= {"value.format": "json", "properties.compression.type": "zstd"}
    pipeline.catch_up()
    db.execute("UPDATE t SET id = 8")
    pipeline.catch_up()
    assert sorted(((r.partition, r.key, r.raw) for r in read_topic(kafka, table)), key=lambda record: record[0]) == [
        (6, b'{"id":8}', b'{"id":8,"note":"first"}'),
        (9, b'{"id":7}', b'{"id":7,"note":"first"}'),
        (9, b'{"id":7}', None),
    ]


def test_tables_that_a_topic_cannot_take_are_refused(db, new_pipeline):
    db.execute('CREATE TABLE "a b" (id int PRIMARY KEY); CREATE TABLE a_b (id int)')
    db.log_whole_old_rows("a_b")
    pipeline = new_pipeline(db, "kafka")
    pipeline.sinks[0]["value.format"] = "json"
    log = pipeline.refusal()
    assert "would share topic" in log
    assert "has no key, so `json` cannot" in log


def test_only_exactly_once_has_a_compacted_marker_topic_and_the_guarantee_can_change(db, new_pipeline, kafka, table):
    pipeline, markers = new_pipeline(db, "kafka"), f"pipeline.{db.name}.markers"
    for number, guarantee in enumerate(["at-least-once", "exactly-once", "at-least-once", "exactly-once"]):
        pipeline.sinks[0]["sink.delivery-guarantee"] = guarantee
        db.execute(f"INSERT INTO t VALUES ({number})")
        pipeline.catch_up()
        assert (markers in topics(kafka)) == (number > 0)
    assert replay(read_topic(kafka, table)) == db.rows("t")
    client = admin(kafka)
    [settings] = client.describe_configs([ConfigResource("topic", markers)]).values()
    assert settings.result()["cleanup.policy"].value == "compact"


@pytest.mark.parametrize("limit", ["client", heavy("broker")])
def test_a_record_that_is_too_large_stops_the_run_and_is_not_lost(db, new_pipeline, kafka, table, limit):
    create_topic(kafka, table, **({"max.message.bytes": "9000000"} if limit == "client" else {}))
    pipeline = new_pipeline(db, "kafka")
    pipeline.catch_up()
    large = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 100000) n)"
    db.execute("INSERT INTO t VALUES (1)", f"INSERT INTO t VALUES (2, {large})", "INSERT INTO t VALUES (3)")
    if limit == "broker":
        pipeline.sinks[0]["properties.max.request.size"] = 9_000_000
    log = pipeline.refusal()
    assert (f"table {table}, key id=2" if limit == "client" else f'topic {table}, key {{"id":2}}') in log
    assert "3200" in log
    assert "max.message.bytes" in log
    assert 3 not in [record.value["after"]["id"] for record in read_topic(kafka, table)]

    if limit == "client":
        pipeline.sinks[0]["properties.max.request.size"] = 9_000_000
        db.await_free_slot()
        pipeline.catch_up()
        assert replay(read_topic(kafka, table)) == db.rows("t")


def test_state_and_markers_must_belong_together(db, new_pipeline, kafka, table, tmp_path):
    pipeline = new_pipeline(db, "kafka")
    pipeline.catch_up()
    shutil.move(pipeline.state, tmp_path / "current")
    assert "but the state in `state.dir` is missing" in pipeline.refusal()

    shutil.rmtree(pipeline.state)
    shutil.move(tmp_path / "current", pipeline.state)
    client = admin(kafka)
    [deleted] = client.delete_topics([f"pipeline.{db.name}.markers"]).values()
    deleted.result()
    wait_for(lambda: f"pipeline.{db.name}.markers" not in topics(kafka), "the topic to go")
    assert "the kafka sink holds no marker" in pipeline.refusal()


def test_another_producers_open_transaction_does_not_hide_the_last_marker(db, new_pipeline, kafka, table):
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.catch_up()
    run = pipeline.start(fault="decided:2").until_started()
    other = Producer({"bootstrap.servers": kafka.address, "transactional.id": f"other.{db.name}"})
    other.init_transactions()
    other.begin_transaction()
    other.produce(f"pipeline.{db.name}.markers", key="other", value=json.dumps({}), partition=0)
    other.flush()
    db.execute("INSERT INTO t VALUES (1)")
    run.wait()

    run = pipeline.start("--until-caught-up").until_logged("another producer has a transaction open")
    other.abort_transaction()
    assert run.wait() == 0
    assert_exactly_once(db, pipeline, kafka)


def test_nothing_is_written_behind_a_transaction_that_may_be_hanging(db, new_pipeline, kafka, table):
    pipeline, topic = new_pipeline(db, "kafka", "iceberg"), f"{db.namespace}.t"
    pipeline.catch_up()
    other = Producer({"bootstrap.servers": kafka.address, "transactional.id": f"other.{db.name}"})
    other.init_transactions()
    other.begin_transaction()
    other.produce(topic, key="other", value="{}", partition=2)
    other.flush()
    db.execute("INSERT INTO t VALUES (1)")
    run = pipeline.start("--until-caught-up").until_logged(f"a transaction open on topic {topic}, partition 2")
    assert "continues from" not in run.log
    other.abort_transaction()
    assert run.wait() == 0
    assert_exactly_once(db, pipeline, kafka)


@pytest.mark.heavy
def test_a_broker_that_hangs_or_dies_costs_no_row(db, new_pipeline, cleanup, table):
    kafka = cleanup.enter_context(Kafka(java_options=QUICK_JVM))
    pipeline = with_broker(new_pipeline, db, kafka.address)
    run = pipeline.start().until_logged("copied")

    kafka.process.send_signal(signal.SIGSTOP)
    db.execute("INSERT INTO t VALUES (1)")
    run.until_logged("trying again")
    kafka.process.send_signal(signal.SIGCONT)
    run.until(lambda: pipeline.iceberg_is_current("t"), "the row")

    kafka.stop()
    retries, start = run.log.count("trying again"), db.value("SELECT pg_current_wal_lsn()::text")
    db.execute("INSERT INTO t SELECT generate_series(100, 199)")
    run.until_logged("trying again", retries + 1).kill()
    assert db.slot(f"confirmed_flush_lsn <= '{start}'")
    kafka.start()
    pipeline.catch_up()
    assert_exactly_once(db, pipeline, kafka)
