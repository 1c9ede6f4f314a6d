"""The Kafka source, on a real broker."""

import json
import time

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from servers import wait_for
from support.kafka import admin, create_topic, ordered_producer, produce


def ids(changes):
    return sorted(change["after"]["id"] for change in changes)


def numbered(*numbers):
    return [{"id": number} for number in numbers]


def group_client(topics):
    return Consumer({"bootstrap.servers": topics.kafka.address, "group.id": topics.name, "log_level": 0})


def test_several_topics_and_new_partitions_are_read_and_offsets_reach_the_group(topics, new_pipeline, kafka):
    topics.declare("t", "id INT")
    create_topic(kafka, topics.topic("more"))
    topics.tables[0]["topic"] += f", {topics.topic('more')}"
    pipeline = new_pipeline(topics, "print")
    pipeline.source |= {"properties.group.id": topics.name, "scan.topic-partition-discovery.interval": "200ms"}
    topics.send("t", *numbered(1, 2))
    topics.send("more", *numbered(3))
    run = pipeline.start().until_started()
    client = admin(kafka)
    client.create_partitions([NewPartitions(topics.topic("t"), 2)])[topics.topic("t")].result()
    topics.send("t", *numbered(4), partition=1)
    run.until(lambda: ids(run.printed()) == [1, 2, 3, 4])
    run.stop()
    committed = group_client(topics).committed([TopicPartition(topics.topic("t"), number) for number in (0, 1)], 30)
    assert [partition.offset for partition in committed] == [2, 1]
    topics.send("t", *numbered(5), partition=1)
    assert ids(pipeline.printed()) == [5]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({"scan.startup.mode": "latest-offset"}, []),
        ({"scan.startup.mode": "group-offsets"}, [3]),
        ({"scan.startup.mode": "timestamp", "scan.startup.timestamp-millis": 2}, [2, 3]),
        ({"scan.startup.mode": "specific-offsets", "scan.startup.specific-offsets": "partition:0,offset:1"}, [1, 2, 3]),
        ({"scan.bounded.mode": "specific-offsets", "scan.bounded.specific-offsets": "partition:0,offset:2"}, [0, 1]),
    ],
)
def test_each_startup_mode_and_bound(topics, new_pipeline, kafka, options, expected):
    topics.declare("t", "id INT")
    producer, start = ordered_producer(kafka, topics.topic("t")), int(time.time() * 1000)
    for number in range(4):
        producer.produce(topics.topic("t"), json.dumps({"id": number}), timestamp=start + number)
    producer.flush(30)
    group_client(topics).commit(offsets=[TopicPartition(topics.topic("t"), 0, 3)], asynchronous=False)
    pipeline = new_pipeline(topics, "print")
    pipeline.source |= options | {"properties.group.id": topics.name}
    if "scan.startup.timestamp-millis" in options:
        pipeline.source["scan.startup.timestamp-millis"] += start
    assert ids(pipeline.printed()) == expected
    topics.send("t", *numbered(9))
    assert ids(pipeline.printed()) == ([] if "scan.bounded.mode" in options else [9])


def test_a_stop_in_a_backlog_neither_skips_nor_repeats_what_was_read_ahead(topics, new_pipeline):
    topics.declare("t", "id INT", partitions=2)
    for partition in 0, 1:
        topics.send("t", *({"id": n, "more": "x" * 100} for n in range(partition, 100_000, 2)), partition=partition)
    pipeline = new_pipeline(topics, "print")
    run = pipeline.start()
    run.until(lambda: run.out_path.stat().st_size, "the first rows")
    run.stop()
    assert ids(run.printed() + pipeline.printed()) == list(range(100_000))


def test_only_committed_records_are_read(topics, new_pipeline, kafka):
    topics.declare("t", "id INT")
    producer = Producer({"bootstrap.servers": kafka.address, "transactional.id": topics.name})
    producer.init_transactions(60)
    for number, end in enumerate([producer.abort_transaction, producer.commit_transaction, producer.abort_transaction]):
        producer.begin_transaction()
        producer.produce(topics.topic("t"), json.dumps({"id": number}))
        producer.flush(30)
        end(30)
    topics.send("t", *numbered(3))
    run = new_pipeline(topics, "print").start()
    run.until(lambda: 3 in ids(run.printed()))
    assert ids(run.printed()) == [1, 3]


def test_offsets_lost_to_retention_stop_the_run_until_the_gap_is_accepted(topics, new_pipeline, kafka):
    topics.declare("t", "id INT")
    pipeline = new_pipeline(topics, "print")
    topics.send("t", *numbered(0))
    pipeline.catch_up()
    topics.send("t", *numbered(1, 2, 3))
    client = admin(kafka)
    [deletion] = client.delete_records([TopicPartition(topics.topic("t"), 0, 3)]).values()
    wait_for(deletion.done, "the records to be deleted")
    assert f"topic {topics.topic('t')}, partition 0 are lost" in pipeline.refusal()
    pipeline.resnapshot("--skip-log")
    assert ids(pipeline.printed()) == [3]


def test_a_record_that_does_not_parse_is_named_and_follows_on_error(topics, new_pipeline):
    topics.declare("t", "id INT, at TIMESTAMP(3)", partitions=2)
    good = [{"id": 1, "at": "2026-03-01T10:00:00.5+01:00"}, {"id": "2", "at": "2026-03-01 10:00:00"}]
    topics.send("t", good[0], b"{not json", {"id": 3, "at": "noon"}, good[1], partition=1)
    pipeline = new_pipeline(topics, "print")
    assert f"at topic {topics.topic('t')}, partition 1, offset 1: the record is not JSON" in pipeline.refusal()
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    rows = {"t": [], "dead": []}
    for change in pipeline.printed():
        rows[change["table"]].append(change["after"])
    assert [row["at"] for row in rows["t"]] == ["2026-03-01 09:00:00.5", "2026-03-01 10:00:00"]
    assert [(row["position"][-8:], row["column"]) for row in rows["dead"]] == [("offset 1", None), ("offset 2", "at")]
    assert rows["dead"][0]["row"] == "{not json"


def test_the_records_of_a_paused_topic_wait_while_the_others_flow(topics, new_pipeline):
    topics.declare("good", "id INT")
    topics.declare("bad", "id INT")
    pipeline = new_pipeline(topics, "print")
    pipeline.settings["on-table-error"] = "pause"
    pipeline.catch_up()

    topics.send("bad", b"{not json", {"id": 1}, {"id": 2})
    topics.send("good", {"id": 3})
    run = pipeline.start("--until-caught-up")
    assert (run.wait(), set(ids(run.printed()))) == (1, {3}), run.log

    topics.send("bad", {"id": 4})
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    dead, *rows = pipeline.printed()
    assert (dead["after"]["row"], ids(rows)) == ("{not json", [1, 2, 4])


def test_debezium_json_and_tombstones_keep_iceberg_tables_current(topics, new_pipeline, kafka):
    topics.declare("changes", "id INT, v STRING", format="debezium-json", **{"primary-keys": "id"})
    topics.declare("upserts", "id INT, v STRING", **{"primary-keys": "id"})
    one, two, uno = {"id": 1, "v": "one"}, {"id": 2, "v": "two"}, {"id": 1, "v": "uno"}
    pipeline = new_pipeline(topics, "iceberg")
    topics.send("changes", {"op": "r", "after": one}, {"payload": {"op": "c", "after": two}})
    topics.send("upserts", one, two)
    pipeline.catch_up()
    topics.send("changes", {"op": "u", "before": one, "after": uno}, {"op": "d", "before": two}, ({"id": 2}, None))
    produce(kafka, topics.topic("upserts"), [uno, ({"id": 2}, None)])
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "changes") == pipeline.iceberg_table("default", "upserts") == [uno]


def test_a_blackhole_takes_every_record_and_prints_none(topics, new_pipeline):
    topics.declare("t", "id INT")
    pipeline = new_pipeline(topics, "blackhole")
    pipeline.source["properties.group.id"] = topics.name
    topics.send("t", *numbered(1, 2))
    assert pipeline.printed() == []
    assert group_client(topics).committed([TopicPartition(topics.topic("t"), 0)], 30)[0].offset == 2
