"""`connect-json` and `avro-confluent`. test_debezium.py holds the first against Debezium itself."""

import base64
import json
from decimal import Decimal

from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from support import debezium
from support.kafka import read_topic
from support.kinds import heavy, on, on_each_product
from support.registry import STRATEGY, Registry


def as_json(value):
    if isinstance(value, Decimal):
        sign, digits, _ = value.as_tuple()
        unscaled = int("".join(map(str, digits))) * (-1) ** sign
        value = unscaled.to_bytes((unscaled + (unscaled < 0)).bit_length() // 8 + 1, "big", signed=True)
    return base64.b64encode(value).decode()


@on("postgres", heavy("mysql"))
def test_avro_holds_what_json_does_and_is_read_back_as_a_source(db, new_pipeline, kafka, cleanup):
    (columns, changes), registry = debezium.create(db), cleanup.enter_context(Registry())
    db.log_whole_old_rows("t")
    pipeline, topic = new_pipeline(db, "kafka", "kafka"), f"{db.name}.t"
    pipeline.sinks[0] |= {"value.format": "avro-confluent", "topic.creation.partitions": 1, **registry.settings()}
    pipeline.sinks[1] |= {"value.format": "connect-json", "topic.creation.partitions": 1, "topic.prefix": "json"}
    pipeline.sinks[1]["sink.delivery-guarantee"] = "at-least-once"
    pipeline.catch_up()
    db.execute(*changes)
    pipeline.catch_up()
    read = AvroDeserializer(registry.client(), conf=STRATEGY)
    pairs = list(zip(read_topic(kafka, topic), read_topic(kafka, f"json.{topic}"), strict=True))
    for avro, plain in pairs:
        assert read(avro.key, SerializationContext(topic, MessageField.KEY)) == json.loads(plain.key)["payload"]
        found = json.loads(json.dumps(read(avro.raw, SerializationContext(topic, MessageField.VALUE)), default=as_json))
        for part in ("before", "after", "op") * bool(plain.raw):
            assert found[part] == json.loads(plain.raw)["payload"][part]
    ops = [plain.value and plain.value["payload"]["op"] for _, plain in pairs]
    assert ops == ["r", "c", "c", "u", "d", None, "c", "d", None]
    assert [pairs[4][0].headers, pairs[6][0].headers] == [
        {"__debezium.newkey": b'{"id":4}'},
        {"__debezium.oldkey": b'{"id":2}'},
    ]
    assert [table["skipped"] for table in pipeline.report("verify")["tables"]] == ["this sink cannot be read", None]

    registry.is_strict = True
    db.execute("ALTER TABLE t ADD more int", "INSERT INTO t (id, n) VALUES (5, 5)")
    assert f"subject {topic}-value was refused: 409" in pipeline.refusal()
    pipeline.sinks[0]["avro-confluent.basic-auth.user-info"] = "cdc:wrong"
    assert "401" in pipeline.refusal()

    named = {sql.replace("numeric", "decimal").replace("datetime(6)", "at"): name for name, sql in columns.items()}
    at = named.get("at", named["timestamp"])
    declared = f"id INT, {named['decimal(10, 2)']} DECIMAL(10, 2), {named['date']} DATE, {at} TIMESTAMP(3)"
    table = {"name": "t", "topic": topic, "format": "avro-confluent", "columns": declared, "primary-keys": "id"}
    pipeline.source = {
        "type": "kafka",
        "properties.bootstrap.servers": kafka.address,
        "tables": [table],
        **registry.settings(),
    }
    pipeline.sinks, pipeline.settings = [{"type": "print"}], {"name": "reader"}
    printed = pipeline.printed()
    assert "".join(change["op"] for change in printed) == "rccudcd"
    assert list(printed[0]["after"].values()) == [1, -1.5, "2024-03-05", "2024-03-05 10:20:30.5"]


def test_plain_avro_rows_are_inserts_and_other_records_dead_letters(topics, new_pipeline, cleanup):
    registry = cleanup.enter_context(Registry())
    topics.declare("t", "id BIGINT, kind STRING, tags ARRAY<STRING>", format="avro-confluent")
    kind = {"type": "enum", "name": "Kind", "symbols": ["A", "B"]}
    types = {
        "id": "long",
        "kind": kind,
        "tags": {"type": "array", "items": "string"},
        "other": {"type": "map", "values": "Kind"},
    }
    schema = {
        "type": "record",
        "name": "T",
        "namespace": "x",
        "fields": [{"name": n, "type": t} for n, t in types.items()],
    }
    client = registry.client()
    row, context = {"id": -7, "kind": "B", "tags": ["é", ""]}, SerializationContext("t", MessageField.VALUE)
    record = AvroSerializer(client, json.dumps(schema), conf=STRATEGY)(row | {"other": {"k": "A"}}, context)
    topics.send("t", record, record[:-1], b"\0\0\0\0\x63\0", b"{}")
    pipeline = new_pipeline(topics, "print")
    pipeline.source |= registry.settings()
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    printed = pipeline.printed()
    assert [change["after"] for change in printed if change["table"] == "t"] == [row]
    assert len(printed) == 4


@on("postgres", heavy("mysql"))
def test_a_column_that_gains_digits_loses_none_and_a_value_with_no_form_stops_the_run(db, new_pipeline, kafka):
    is_postgres = db.source()["type"] == "postgres"
    clock, odd, value = (
        ("timestamp", "numeric(5, 1)", "'NaN'") if is_postgres else ("datetime", "bigint unsigned", 2**63)
    )
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, at {clock}(0), odd {odd})")
    pipeline = new_pipeline(db, "kafka")
    pipeline.sinks[0] |= {"value.format": "connect-json", "connect-json.schemas.enable": False}
    pipeline.rules["transform"] = {"source-table": f"{db.name}.t", "projection": "id, at, odd"}
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (1, '1970-01-01 00:00:01', 1)", db.retype("t", "at", f"{clock}(6)"))
    db.execute("INSERT INTO t VALUES (2, '1970-01-01 00:00:01.000001', 1)")
    pipeline.catch_up()
    logged = [record.value["after"] for record in read_topic(kafka, f"{db.name}.t") if record.value["op"] == "c"]
    assert {row["id"]: row["at"] for row in logged} == {1: 1000, 2: 1_000_001}
    db.execute(f"INSERT INTO t VALUES (3, NULL, {value})")
    assert "Debezium's format cannot hold the value" in pipeline.refusal()


@on_each_product
def test_avro_schemas_stay_backward_compatible_through_required_columns(db, new_pipeline, kafka, cleanup):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL, b int)", "INSERT INTO t VALUES (0, 0, 0)")
    pipeline, registry = new_pipeline(db, "kafka"), cleanup.enter_context(Registry())
    pipeline.sinks[0] |= {"value.format": "avro-confluent", "topic.creation.partitions": 1, **registry.settings()}
    pipeline.catch_up()
    require = "ALTER b SET NOT NULL" if db.source()["type"] == "postgres" else "MODIFY b int NOT NULL"
    for alteration in "ADD flag boolean NOT NULL DEFAULT false", require, "RENAME COLUMN a TO c":
        db.execute(f"ALTER TABLE t {alteration}")
        pipeline.catch_up()
        db.execute("UPDATE t SET b = b + 1")
        pipeline.catch_up()
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()

    topic = f"{db.namespace}.t"
    read = AvroDeserializer(registry.client(), conf=STRATEGY)
    last = read(read_topic(kafka, topic)[-1].raw, SerializationContext(topic, MessageField.VALUE))
    assert last["after"] == {"id": 0, "c": 0, "b": 3, "flag": False}
