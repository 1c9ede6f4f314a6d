"""Protobuf, Avro, CSV and raw records, what a record has beside its value, and `init kafka://`."""

import io
import json
import subprocess
import sys
from datetime import UTC, datetime

import fastavro
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from google.protobuf import descriptor_pb2, message_factory

from support.kafka import create_topic, ordered_producer
from support.pipeline import command, final_rows, in_order
from support.registry import Registry

ITEM = 'syntax = "proto3"; package shop; message Item { string sku = 1; uint32 qty = 2; }'
ORDER = """
syntax = "proto3";
package shop;
import "item.proto";
import "google/protobuf/timestamp.proto";
message Other { int32 x = 1; }
message Order {
  enum State { NEW = 0; PAID = 1; }
  int64 id = 1;
  State state = 2;
  repeated Item items = 3;
  map<string, int32> tags = 4;
  google.protobuf.Timestamp at = 5;
  optional string note = 6;
  bytes blob = 7;
}
"""


def compile_order(folder):
    (folder / "item.proto").write_text(ITEM)
    (folder / "order.proto").write_text(ORDER)
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", "-oset", "order.proto"]
    subprocess.run(protoc, cwd=folder, check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString((folder / "set").read_bytes()).file
    return message_factory.GetMessages(files)["shop.Order"]


def frame(id):
    return b"\0" + id.to_bytes(4)


@pytest.mark.parametrize("schemas", ["file", "registry"])
def test_protobuf_is_read_by_its_own_schema(topics, new_pipeline, tmp_path, cleanup, schemas):
    order = compile_order(tmp_path)
    topics.declare("t", None, format="protobuf")
    pipeline, prefix = new_pipeline(topics, "iceberg"), b""
    if schemas == "file":
        topics.tables[0] |= {"protobuf.file": "order.proto", "protobuf.message": "Order"}
    else:
        registry = cleanup.enter_context(Registry())
        pipeline.source |= registry.settings()
        registry.client().register_schema("item", Schema(ITEM, "PROTOBUF"))
        schema = Schema(ORDER, "PROTOBUF", [SchemaReference("item.proto", "item", 1)])
        # One index follows, and it names the file's second message.
        prefix = frame(registry.client().register_schema("order", schema)) + bytes([2, 2])
    at = datetime(2026, 3, 1, 10, 0, 0, 500, UTC)
    full = {
        "id": -(2**63),
        "state": "PAID",
        "items": [{"sku": "é", "qty": 2**32 - 1}],
        "at": at,
        "note": "",
        "blob": b"\xff",
    }
    records = [order(**full, tags={"a": 1}).SerializeToString(), order(id=1).SerializeToString(), b"\x1a\x7f"]
    topics.send("t", *(prefix + record for record in records))
    assert f"topic {topics.topic('t')}, partition 0, offset 2" in pipeline.refusal()
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    pipeline.catch_up()
    defaults = {"id": 1, "state": "NEW", "items": [], "tags": [], "at": None, "note": None, "blob": b""}
    assert sorted(pipeline.iceberg_table("default", "t"), key=lambda row: row["id"]) == [
        full | {"tags": [("a", 1)]},
        defaults,
    ]


def test_avro_with_references_outlasts_a_registry_that_lags(topics, new_pipeline, cleanup):
    registry = cleanup.enter_context(Registry())
    buyer = {"type": "record", "name": "Buyer", "namespace": "shop", "fields": [{"name": "country", "type": "string"}]}
    fields = [("id", "long"), ("buyer", "shop.Buyer"), ("seen", {"type": "long", "logicalType": "timestamp-nanos"})]
    order = {"type": "record", "name": "Order", "fields": [{"name": name, "type": type} for name, type in fields]}
    registry.client().register_schema("buyer", Schema(json.dumps(buyer), "AVRO"))
    schema = Schema(json.dumps(order), "AVRO", [SchemaReference("shop.Buyer", "buyer", 1)])
    record, named = io.BytesIO(), {}
    record.write(frame(registry.client().register_schema("order", schema)))
    fastavro.parse_schema(buyer, named)
    fastavro.schemaless_writer(
        record, fastavro.parse_schema(order, named), {"id": 1, "buyer": {"country": "NO"}, "seen": 1}
    )
    topics.declare("t", "id BIGINT, buyer ROW<country STRING>", format="avro-confluent")
    topics.send("t", record.getvalue())
    pipeline = new_pipeline(topics, "print")
    pipeline.source |= registry.settings()
    registry.misses = 1
    assert final_rows(pipeline.printed(), "t") == [{"id": 1, "buyer": {"country": "NO"}}]


def test_raw_and_csv_records_with_their_metadata_from_topics_that_come_later(topics, new_pipeline, kafka):
    metadata = {"k": "STRING:key", "sent": "TIMESTAMP_LTZ:timestamp", "name": "STRING:topic", "p": "INT:partition"}
    metadata |= {"o": "BIGINT:offset", "trace": "STRING:headers.trace", "absent": "STRING:headers.absent"}
    columns = ", ".join("{} {} METADATA FROM '{}'".format(name, *rest.split(":")) for name, rest in metadata.items())
    topics.declare("csv", "id INT, note STRING", format="csv", **{"csv.field-delimiter": ";"})
    topics.tables.append(
        {"name": "t", "topic-pattern": topics.topic(r"raw\.*"), "format": "raw", "columns": f"line STRING, {columns}"}
    )
    create_topic(kafka, topics.topic("raw1"))
    topics.send("csv", b'1;"a;""b"""\r\n', b";x")
    pipeline = new_pipeline(topics, "print")
    pipeline.source["scan.topic-partition-discovery.interval"] = "200ms"
    run = pipeline.start().until_started()

    create_topic(kafka, later := topics.topic("raw2"), 2)
    producer, now = ordered_producer(kafka, later), datetime.now(UTC).replace(microsecond=0)
    producer.produce(later, '{"é', "k1", partition=1, timestamp=int(now.timestamp()) * 1000, headers={"trace": "x"})
    producer.flush(30)
    [row] = run.until(lambda: final_rows(run.printed(), "t"))
    assert datetime.fromisoformat(row.pop("sent")) == now
    assert row == {"line": '{"é', "k": "k1", "name": later, "p": 1, "o": 0, "trace": "x", "absent": None}
    assert final_rows(run.printed(), "csv") == [{"id": 1, "note": 'a;"b"'}, {"id": None, "note": "x"}]


def test_a_record_that_nests_too_deep_is_named(topics, new_pipeline):
    topics.declare("t", "id INT, extra JSON")
    topics.send("t", b'{"id": 1, "extra": ' + b"[" * 100_000 + b"]" * 100_000 + b"}")
    assert f"topic {topics.topic('t')}, partition 0, offset 0" in new_pipeline(topics, "print").refusal()


NESTED = [
    {"id": 1, "price": 2, "buyer": {"country": "NO", "note": None}, "items": [], "odd": [], "unnamed": {"": 1}},
    {"id": 2, "price": 2.5, "buyer": None, "items": [{"sku": "a", "tags": []}], "odd": {"a": 1}, "unnamed": None},
]
EVENT = {"id": "a", "type": "insert", "data": {"n": 1}}
CANAL = {"database": "shop", "table": "t", "type": "INSERT", "pkNames": ["id"], "data": [{"id": "1"}]}


@pytest.mark.parametrize(
    ("records", "rows"),
    [
        (NESTED, NESTED),
        ([EVENT], [EVENT]),
        ([CANAL, CANAL], [{"id": "1"}]),
        ([(b"u1", {"n": 1, "id": "u1"}), (b"u2", {"n": 2, "id": "u2"}), (b"u1", None)], [{"n": 2, "id": "u2"}]),
        ([{"n": 2**53 + 1}, {"n": 0.5}], [{"n": "0.5"}, {"n": str(2**53 + 1)}]),
    ],
    ids=["nested", "event", "canal", "tombstone", "numbers"],
)
def test_init_writes_a_file_that_reads_its_sample_whole(topics, kafka, tmp_path, records, rows):
    create_topic(kafka, topics.topic("t"))
    topics.send("t", *records)
    result = command("init", f"kafka://{kafka.address}/{topics.topic('t')}", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    [file] = tmp_path.glob("*.yaml")
    result = command("run", file, "--until-caught-up", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    changes = [json.loads(line) for line in result.stdout.splitlines()]
    assert final_rows(changes, changes[0]["table"]) == in_order(rows)


def test_an_event_with_a_schema_and_a_payload_of_its_own_is_a_row(topics, new_pipeline):
    topics.declare("t", "id INT")
    topics.send("t", {"schema": {"type": "order"}, "id": 7, "payload": {"id": 99}})
    assert final_rows(new_pipeline(topics, "print").printed(), "t") == [{"id": 7}]


CLEAN = 'id,name,price\n1,"é, ""x""",1.50\n2,b,\n'
SAVED = {
    "csv": [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n2", "\n\n2").strip(),
        CLEAN.replace("id,name,price", "ID,Name,Price").replace("1.50", '"1.50"'),
        'price,other,id,name\n1.50,,1,"é, ""x"""\n,,2,b\n',
    ],
    "json": ['\ufeff{"id": "1", "name": "\\u00e9, \\"x\\"", "price": "1.5"}\r\n\r\n{"ID": 2, "name": "b"}'],
}


@pytest.mark.parametrize(("format", "text"), [(format, text) for format, texts in SAVED.items() for text in texts])
def test_a_file_as_people_save_it_gives_the_same_rows(check, tmp_path, format, text):
    (tmp_path / "rows").write_bytes(text.encode())
    table = {"name": "t", "path": "rows", "format": format, "columns": "id INT, name STRING, price DECIMAL(5, 2)"}
    result = check(json.dumps({"source": {"type": "file", "tables": [table]}, "sink": {"type": "print"}}), name="run")
    rows = [json.loads(line)["after"] for line in result.stdout.splitlines()]
    assert rows == [{"id": 1, "name": 'é, "x"', "price": 1.5}, {"id": 2, "name": "b", "price": None}], result.stderr


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"format": "raw", "columns": "a STRING"}, ["\t", "", " \t "]),
        (
            {"format": "csv", "columns": "a STRING, b STRING", "csv.field-delimiter": "\t", "csv.header": False},
            ["", " "],
        ),
    ],
)
def test_white_space_may_be_a_row(check, tmp_path, table, expected):
    (tmp_path / "rows").write_text("\t\n\n \t \n")
    source = {"type": "file", "tables": [{"name": "t", "path": "rows", **table}]}
    result = check(json.dumps({"source": source, "sink": {"type": "print"}}), name="run")
    assert [json.loads(line)["after"]["a"] for line in result.stdout.splitlines()] == expected, result.stderr
