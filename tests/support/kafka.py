"""Reads topics as a `read_committed` consumer, and checks what the records add up to."""

import json
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from servers import wait_for

from .pipeline import in_order

QUICK_JVM = ["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


@dataclass
class Record:
    partition: int
    key: bytes | None
    raw: bytes | None
    headers: dict

    @property
    def value(self):
        return self.raw and json.loads(self.raw, parse_float=Decimal)


def consumer(kafka, isolation):
    settings = {"group.id": "tests", "enable.auto.commit": False, "enable.partition.eof": True, "log_level": 0}
    return Consumer(
        {"bootstrap.servers": kafka.address, "isolation.level": isolation, "fetch.wait.max.ms": 10, **settings}
    )


def admin(kafka):
    return AdminClient({"bootstrap.servers": kafka.address, "log_level": 0})


def topics(kafka):
    return set(admin(kafka).list_topics(timeout=30).topics)


def create_topic(kafka, name, partitions=1, **config):
    client = admin(kafka)
    client.create_topics([NewTopic(name, partitions, config=config)])[name].result()


def ordered_producer(kafka, topic, **settings):
    """A new topic may refuse a first batch. Without idempotence, its retry would land behind the second."""
    producer = Producer({"bootstrap.servers": kafka.address, "log_level": 0, "enable.idempotence": True, **settings})
    # Until it knows a broker, it asks for its id only twice a second.
    producer.list_topics(topic, timeout=30)
    return producer


def produce(kafka, topic, records, partition=0):
    """A record is bytes, what is to be written as JSON, or a key and one of those."""
    producer = ordered_producer(kafka, topic)
    for record in records:
        parts = record if isinstance(record, tuple) else (None, record)
        key, value = (part if isinstance(part, bytes | None) else json.dumps(part).encode() for part in parts)
        producer.produce(topic, value, key, partition=partition)
    assert producer.flush(60) == 0


def read_topic(kafka, topic, settled=True):
    """With `settled`, no transaction may stay open: a commit returns before consumers can see it."""
    committed, everything = consumer(kafka, "read_committed"), consumer(kafka, "read_uncommitted")
    try:
        numbers = wait_for(lambda: committed.list_topics(topic, timeout=30).topics[topic].partitions, f"topic {topic}")
        partitions = [TopicPartition(topic, number, OFFSET_BEGINNING) for number in numbers]

        def ends(client):
            return [client.get_watermark_offsets(partition, timeout=30)[1] for partition in partitions]

        if settled:
            wait_for(lambda: ends(committed) == ends(everything), "transactions to end")
        committed.assign(partitions)
        records, unread = [], set(numbers)
        while unread:
            for message in committed.consume(10_000, 0.02):
                if not message.error():
                    records.append(
                        Record(message.partition(), message.key(), message.value(), dict(message.headers() or []))
                    )
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
        return records
    finally:
        committed.close()
        everything.close()


def replay(records):
    """The rows that `debezium-json` records leave. It fails unless each key has one valid history.

    Where a table has a column `version`, writers start it at 0 and add 1 in each update, so a gap or a repeat shows.
    """
    rows, seen, keyless = {}, set(), Counter()
    for record in records:
        change, key = record.value, record.key
        op, before, after = change["op"], change["before"], change["after"]
        if key is None:
            if before:
                assert keyless[tuple(before.items())] > 0, f"no such row: {change}"
                keyless[tuple(before.items())] -= 1
            if after:
                keyless[tuple(after.items())] += 1
            continue
        old = rows.pop(key, None)
        assert (old is None) == (op in "rc"), f"{change} after {old}"
        assert op != "r" or key not in seen, f"{change} is not its key's first record"
        if before and before.get("version") is not None:
            assert before == old, f"{change} after {old}"
        if op == "u" and "version" in after:
            assert after["version"] == old["version"] + 1, f"{change} after {old}"
        if after:
            rows[key] = after
        seen.add(key)
    return in_order([*rows.values(), *map(dict, keyless.elements())])


def current_rows(records, has_gaps=False):
    """The rows that `debezium-json` records leave, where a copy may have sent a key again.

    No delete may come twice, unless the topic has missed changes: one of those may have been the key's insert.
    """
    rows, keyless = {}, Counter()
    for record in records:
        if not (change := record.value):
            continue
        before, after = change["before"], change["after"]
        if record.key is not None:
            assert after or has_gaps or rows.get(record.key, True), f"deleted twice: {change}"
            rows[record.key] = after
            continue
        if before:
            assert keyless[tuple(before.items())] > 0, f"no such row: {change}"
            keyless[tuple(before.items())] -= 1
        if after:
            keyless[tuple(after.items())] += 1
    return in_order([*filter(None, rows.values()), *map(dict, keyless.elements())])
