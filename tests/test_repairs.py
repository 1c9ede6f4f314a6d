"""A new copy is a repair: a topic gets only what differs, and a replay of it equals the source."""

import json
import re
from collections import Counter

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from support.kafka import admin, current_rows, produce, read_topic
from support.kinds import heavy, on
from support.pipeline import crash_at, in_order
from support.registry import LOGIN, Registry


def topic_of(db, table="t"):
    return f"{db.namespace}.{table}"


def sent_by(action, kafka, topic):
    """How many records of each `op` the action adds to the topic."""

    def counts():
        return Counter(record.value["op"] for record in read_topic(kafka, topic) if record.raw)

    before = counts()
    action()
    return dict(counts() - before)


def assert_sinks_are_current(pipeline, kafka, table="t"):
    db = pipeline.database
    assert current_rows(read_topic(kafka, topic_of(db, table))) == db.rows(table)
    pipeline.assert_iceberg_is_current(table)


def filled(db, new_pipeline, rows=30, key="PRIMARY KEY", **more):
    db.execute(f"CREATE TABLE t (id int {key}, n int)", db.fill("t", "n, n", rows))
    if not key:
        db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "kafka", "iceberg", **more)
    pipeline.catch_up()
    return pipeline


def test_a_wider_integer_sends_a_json_topic_nothing(db, new_pipeline, kafka):
    pipeline = filled(db, new_pipeline)
    db.execute(db.retype("t", "id", "bigint"), db.retype("t", "n", "bigint"))
    assert sent_by(pipeline.catch_up, kafka, topic_of(db)) == {}
    assert_sinks_are_current(pipeline, kafka)


@pytest.mark.parametrize(("key", "sent"), [("PRIMARY KEY", {"u": 3}), ("", {"c": 3, "d": 3})])
def test_a_rewrite_sends_only_the_rows_that_it_changes(db, new_pipeline, kafka, key, sent):
    pipeline = filled(db, new_pipeline, key=key)
    db.execute("ALTER TABLE t ALTER n TYPE bigint USING CASE WHEN n <= 3 THEN -n ELSE n END")
    assert sent_by(pipeline.catch_up, kafka, topic_of(db)) == sent
    assert_sinks_are_current(pipeline, kafka)


@on("postgres", "mysql")
@pytest.mark.parametrize("key", ["PRIMARY KEY", heavy("")])
def test_a_truncate_deletes_each_row_before_its_key_comes_back(db, new_pipeline, kafka, key):
    pipeline = filled(db, new_pipeline, key=key)
    db.execute("INSERT INTO t VALUES (77, 7)", "TRUNCATE TABLE t", "INSERT INTO t VALUES (1, 1), (99, 9)")
    assert sent_by(pipeline.catch_up, kafka, topic_of(db)) == {"c": 3, "d": 31}
    assert_sinks_are_current(pipeline, kafka)
    db.execute("TRUNCATE TABLE t")
    assert sent_by(pipeline.catch_up, kafka, topic_of(db)) == {"d": 2}
    assert pipeline.report("verify")["different"] == 0


@on("postgres", heavy("mysql"))
def test_a_swap_sends_what_differs(db, new_pipeline, kafka):
    pipeline = filled(db, new_pipeline)
    pipeline.source["tables"] = db.pattern("t")
    db.execute("CREATE TABLE next (id int PRIMARY KEY, n int)", db.fill("next", "n + 2, n + 2", 29))
    db.execute("UPDATE next SET n = 0 WHERE id = 9")
    is_postgres = pipeline.source["type"] == "postgres"
    db.execute("DROP TABLE t; ALTER TABLE next RENAME TO t" if is_postgres else "RENAME TABLE t TO old, next TO t")
    assert sent_by(pipeline.catch_up, kafka, topic_of(db)) == {"d": 2, "u": 1, "c": 1}
    assert_sinks_are_current(pipeline, kafka)


def test_a_skipped_log_sends_every_row_and_deletes_those_that_are_gone(db, new_pipeline, kafka):
    pipeline = filled(db, new_pipeline)
    db.execute("DELETE FROM t WHERE id <= 4")
    pipeline.resnapshot("--skip-log")
    assert sent_by(pipeline.catch_up, kafka, topic_of(db)) == {"r": 26, "d": 4}
    assert_sinks_are_current(pipeline, kafka)


def test_a_renamed_key_leaves_no_row_under_its_old_name(db, new_pipeline, kafka):
    pipeline = filled(db, new_pipeline)
    db.execute("ALTER TABLE t RENAME id TO code", "UPDATE t SET n = 0 WHERE code = 1")
    pipeline.catch_up()
    assert_sinks_are_current(pipeline, kafka)


def test_a_topic_whose_records_have_expired_gets_those_rows_again(db, new_pipeline, kafka):
    pipeline = filled(db, new_pipeline)
    expired = sum(record.partition == 0 for record in read_topic(kafka, topic_of(db)))
    client = admin(kafka)
    for done in client.delete_records([TopicPartition(topic_of(db), 0, -1)]).values():
        done.result()
    db.execute(db.retype("t", "n", "bigint"))
    assert sent_by(pipeline.catch_up, kafka, topic_of(db)) == {"r": expired}
    assert "retention has taken records" in pipeline.runs[-1].log
    assert_sinks_are_current(pipeline, kafka)


@pytest.mark.parametrize(("column", "sent"), [("n", {"r": 1}), ("id", {"d": 5, "r": 5})])
def test_an_avro_topic_is_repaired_and_keys_with_other_bytes_are_deleted(
    db, new_pipeline, kafka, cleanup, column, sent
):
    registry = cleanup.enter_context(Registry())
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, n", 5))
    pipeline = new_pipeline(db, "kafka")
    pipeline.sinks[0] |= {"value.format": "avro-confluent", "topic.creation.partitions": 1}
    pipeline.sinks[0] |= {"avro-confluent.url": registry.url, "avro-confluent.basic-auth.user-info": LOGIN}
    pipeline.catch_up()
    db.execute(f"ALTER TABLE t ALTER {column} TYPE bigint USING CASE WHEN id = 1 THEN -1 ELSE {column} END")
    pipeline.catch_up()

    read = AvroDeserializer(SchemaRegistryClient({"url": registry.url, "basic.auth.user.info": LOGIN}))
    context = SerializationContext(topic_of(db), MessageField.VALUE)
    changes = [(record.key, read(record.raw, context)) for record in read_topic(kafka, topic_of(db)) if record.raw]
    assert Counter(change["op"] for _, change in changes[5:]) == sent
    latest = {key: change["after"] for key, change in changes}
    assert in_order(row for row in latest.values() if row) == db.rows("t")


@pytest.mark.parametrize("point", ["stored", "committed"])
def test_a_repair_goes_on_through_crashes_and_sends_nothing_twice(db, new_pipeline, kafka, point):
    pipeline = filled(db, new_pipeline, rows=400, chunk=10)
    # The odd keys go, as many come above the others, and every fiftieth row changes.
    db.execute("ALTER TABLE t ALTER id TYPE bigint USING id + id % 2 * 401")
    db.execute("ALTER TABLE t ALTER n TYPE bigint USING n + (n % 50 = 0)::int")

    def repair():
        for passes in 3, 2, 3, 4:
            crash_at(pipeline, point, passes)
            db.execute(f"INSERT INTO t VALUES ({1000 + len(pipeline.runs)}, 0)")
        pipeline.catch_up()

    sent = sent_by(repair, kafka, topic_of(db))
    assert sent == {"d": 200, "u": 8, "c": 204}
    assert_sinks_are_current(pipeline, kafka)


def test_a_topic_that_others_write_too_can_be_left_alone(db, new_pipeline, kafka):
    pipeline = filled(db, new_pipeline)
    pipeline.sinks[0]["topic.repair.enabled"] = False
    db.execute("TRUNCATE TABLE t")
    assert sent_by(pipeline.catch_up, kafka, topic_of(db)) == {}


def test_a_truncate_of_one_merged_table_deletes_only_its_rows(db, new_pipeline, kafka):
    for table in "a", "b":
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY)", db.fill(table, "n", 4))
    pipeline = new_pipeline(db, "kafka")
    every_table = rf"{db.namespace}.\.*"
    projection = {"projection": "id, __table_name__ AS origin", "primary-keys": "origin, id"}
    pipeline.rules["transform"] = {"source-table": every_table, **projection}
    pipeline.rules["route"] = {"source-table": every_table, "sink-table": topic_of(db)}
    pipeline.catch_up()
    db.execute("TRUNCATE a")
    pipeline.catch_up()
    assert current_rows(read_topic(kafka, topic_of(db))) == [{"id": n, "origin": "b"} for n in range(1, 5)]


@pytest.mark.parametrize("is_running", [False, heavy(True)])
def test_verify_repairs_exactly_what_it_finds(db, new_pipeline, kafka, is_running):
    pipeline, topic = filled(db, new_pipeline), topic_of(db)
    partitions = {json.loads(record.key)["id"]: record.partition for record in read_topic(kafka, topic)}
    planted = [(1, "d", {"id": 1}, None), (2, "u", None, {"id": 2, "n": 0}), (250, "c", None, {"id": 250, "n": 1})]
    for key, op, before, after in planted:
        value = json.dumps({"before": before, "after": after, "op": op}, separators=",:").encode()
        produce(kafka, topic, [(b'{"id":%d}' % key, value)], partitions.get(key, 0))
    with pipeline.open_catalog() as catalog:
        table = catalog.load_table((db.namespace, "t"))
        schema = table.scan().to_arrow()
        table.overwrite(schema.from_pylist([{"id": 4, "n": 0}, {"id": 999, "n": 1}], schema.schema), "id in (3, 4)")
    assert "verify --repair FILE" in pipeline.command("verify").stderr

    def repair():
        run = pipeline.start().until_started() if is_running else None
        result = pipeline.command("verify", "--repair")
        assert result.returncode == 0, result.stderr
        if run:
            run.until_logged("copied ").stop()
        pipeline.catch_up()

    assert sent_by(repair, kafka, topic) == {"c": 1, "u": 1, "d": 1}
    assert re.findall(r"copied \S+: (\d+) rows", "".join(run.log for run in pipeline.runs[1:])) == ["4"]
    assert_sinks_are_current(pipeline, kafka)
    assert pipeline.report("verify")["different"] == 0
