"""Nested events in JSON, Avro and Protobuf: the items of each order are summed by country and article."""

import io
import json
import random
import subprocess
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import fastavro
from confluent_kafka import Producer
from google.protobuf import descriptor_pb2, message_factory

from .bench import Bench, Block, expect

DISTINCT_ORDERS = 10_000
COLUMNS = (
    "id BIGINT, buyer ROW<id BIGINT, country STRING>, items ARRAY<ROW<sku STRING, qty INT>>, tags MAP<STRING, STRING>"
)
PROTO = """syntax = "proto3";
message Order {
  message Buyer { int64 id = 1; string country = 2; }
  message Item { string sku = 1; int32 qty = 2; }
  int64 id = 1; Buyer buyer = 2; repeated Item items = 3; map<string, string> tags = 4;
}"""


def record(name: str, **fields: object) -> Block:
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


AVRO = record(
    "Order",
    id="long",
    buyer=record("Buyer", id="long", country="string"),
    items={"type": "array", "items": record("Item", sku="string", qty="int")},
    tags={"type": "map", "values": "string"},
)


class OneSchema(BaseHTTPRequestHandler):
    """A registry that has the same schema under every id."""

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"schema": json.dumps(AVRO)}).encode())

    def log_message(self, *_: object) -> None:
        pass


def new_order(dice: random.Random, number: int) -> dict[str, Any]:
    return {
        "id": number,
        "buyer": {"id": dice.randrange(10**6), "country": dice.choice(["DE", "FR", "NO", "US"])},
        "items": [{"sku": f"sku-{dice.randrange(100)}", "qty": dice.randint(1, 9)} for _ in range(dice.randint(1, 5))],
        "tags": {"channel": "web", "campaign": f"spring-{dice.randrange(20)}"},
    }


def as_avro(order: Block) -> bytes:
    out = io.BytesIO()
    fastavro.schemaless_writer(out, AVRO, order)
    return bytes([0, 0, 0, 0, 1]) + out.getvalue()


def compile_order(folder: Path) -> Any:
    (folder / "order.proto").write_text(PROTO)
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I.", "-oset", "order.proto"], cwd=folder, check=True)
    return message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString((folder / "set").read_bytes()).file)[
        "Order"
    ]


def fill(bench: Bench, topic: str, records: list[bytes], repeats: int) -> None:
    bench.create_topic(topic, 2)
    producer = Producer({"bootstrap.servers": bench.kafka.address})
    for repeat in range(repeats):
        for value in records:
            producer.produce(topic, value, partition=repeat % 2)
        producer.flush()


def blocks(bench: Bench, name: str, table: Block, registry: Block) -> Block:
    lines = {"name": "lines", "source-table": "orders", "unnest": "items AS item"}
    window = {"name": name, "source-table": "lines", "type": "tumble", "size": "1d", "time": "processing"}
    return {
        "source": bench.topics | registry | {"scan.bounded.mode": "latest-offset", "tables": [table]},
        "transform": lines | {"projection": "buyer.country, item.sku, item.qty"},
        "window": window | {"group-by": "country, sku", "aggregate": "SUM(qty) AS qty"},
        "sink": bench.topics,
    }


def measure(bench: Bench) -> None:
    dice, message = random.Random(1), compile_order(bench.folder)
    orders = [new_order(dice, number) for number in range(DISTINCT_ORDERS)]
    repeats = max(1, bench.plan.rows // 5 // DISTINCT_ORDERS)
    total = repeats * sum(item["qty"] for order in orders for item in order["items"])
    encoders: dict[str, Callable[[Block], bytes]] = {
        "json": lambda order: json.dumps(order, separators=(",", ":")).encode(),
        "avro-confluent": as_avro,
        "protobuf": lambda order: message(**order).SerializeToString(),
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), OneSchema) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for kind, encode in encoders.items():
            fill(bench, kind, [encode(order) for order in orders], repeats)
            table: Block = {"name": "orders", "topic": kind, "format": kind, "columns": COLUMNS}
            table |= {"protobuf.file": str(bench.folder / "order.proto")} if kind == "protobuf" else {}
            registry: Block = {"avro-confluent.url": f"http://127.0.0.1:{server.server_port}"} if "avro" in kind else {}
            usages = []
            for name in (f"{kind.replace('-', '_')}{turn}" for turn in range(bench.plan.runs)):
                usages.append(bench.catch_up(name, **blocks(bench, name, table, registry)))
                results = (json.loads(result.value() or b"") for batch in bench.batches(name) for result in batch)
                expect(sum(result["after"]["qty"] for result in results), total)
            bench.report(f"Nested events in {kind}", "pipeline", repeats * DISTINCT_ORDERS, usages)
        server.shutdown()
