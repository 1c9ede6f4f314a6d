"""What transforms, many tables and windows cost."""

import json
from collections.abc import Iterator
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from servers import Kafka
from warehouse import open_catalog

from .measure import Usage, measure, report
from .postgres import PostgresBench

ROWS = 5_000_000
KEYS = 10_000_000
TABLES = 1000
COLUMNS = """id BIGINT, customer_id INT, card STRING, status STRING, country STRING, amount DECIMAL(10, 2),
    quantity SMALLINT, gift BOOLEAN, note STRING, placed_at TIMESTAMP(6)"""
# The rows stay as many and about as wide, so the sinks have the same to do.
TRANSFORM = {
    "source-table": "public.orders",
    "projection": r"""\*, UPPER(status) AS status, amount * quantity AS amount, '****-' || SUBSTR(card, 6) AS card,
        CASE WHEN country IN ('IT', 'DE') THEN 'EU' ELSE country END AS country, COALESCE(note, '-') AS note""",
    "filter": "quantity > 0 AND status <> 'void'",
}
Block = dict[str, object]


class RuleBench:
    def __init__(self, binary: str, database: PostgresBench, kafka: Kafka, folder: Path) -> None:
        self.binary, self.database, self.kafka, self.folder = binary, database, kafka, folder
        self.topics: Block = {"type": "kafka", "properties.bootstrap.servers": kafka.address}

    def run(self, name: str, **blocks: object) -> Usage:
        file = self.folder / f"{name}.yaml"
        file.write_text(json.dumps(blocks))
        return measure([self.binary, "run", file, "--until-caught-up"], self.folder / "log")

    def values(self, *topics: str, partitions: int = 1) -> Iterator[bytes]:
        settings = {"group.id": "bench", "enable.partition.eof": True, "enable.auto.commit": False}
        consumer = Consumer({"bootstrap.servers": self.kafka.address, "fetch.queue.backoff.ms": 10, **settings})
        consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for topic in topics for n in range(partitions)])
        unread = partitions * len(topics)
        while unread:
            for message in consumer.consume(20_000, 0.1):
                if message.error():
                    unread -= 1
                else:
                    yield message.value() or b""
        consumer.close()

    def copy(self, name: str, sink: str, tables: list[str], rows: int, **blocks: object) -> Usage:
        """Of the source's tables, into the namespace `name`."""
        iceberg = {"type": "iceberg", "catalog.properties.warehouse": name}
        route = {"source-table": r"public.\.*", "sink-table": f"{name}.<>", "replace-symbol": "<>"}
        blocks = {"source": self.database.source(), "route": route, **blocks}
        usage = self.run(name, sink=self.topics if sink == "Kafka" else iceberg, **blocks)
        if sink == "Kafka":
            expect(sum(1 for _ in self.values(*(f"{name}.{table}" for table in tables))), rows)
        else:
            expect(sum(count_rows(self.folder / name, name, table) for table in tables), rows)
        self.database.execute(f"SELECT pg_drop_replication_slot('{name}')")
        return usage

    def transform(self) -> None:
        self.database.fill(ROWS)
        for sink in "Kafka", "Iceberg":
            plain = self.copy(f"plain_{sink.lower()}", sink, ["orders"], ROWS)
            report(f"Snapshot to {sink}", ROWS, plain)
            transformed = self.copy(f"transformed_{sink.lower()}", sink, ["orders"], ROWS, transform=TRANSFORM)
            report(f"Snapshot to {sink}, transformed", ROWS, transformed, plain)

    def tables(self) -> None:
        self.database.fill(100)
        tables = [f"t{number}" for number in range(TABLES)]
        self.database.execute(
            *(f"CREATE TABLE {t} AS TABLE orders; ALTER TABLE {t} ADD PRIMARY KEY (id)" for t in tables)
        )
        source = self.database.source() | {"tables": r"postgres.public.t\d+"}
        for sink in "Kafka", "Iceberg":
            usage = self.copy(sink.lower(), sink, tables, 100 * TABLES, source=source)
            report(f"{TABLES:,} tables to {sink}", 100 * TABLES, usage)

    def window(self) -> None:
        self.database.fill(ROWS)
        admin = AdminClient({"bootstrap.servers": self.kafka.address})
        admin.create_topics([NewTopic("public.orders", 2)])["public.orders"].result()
        # One read at a time keeps the rows in the order of their times.
        sink = self.topics | {"value.format": "json"}
        self.run("load", source=self.database.source(), sink=sink, pipeline={"parallelism": 1})
        table = {"name": "orders", "topic": "public.orders", "columns": COLUMNS}
        source = self.topics | {"scan.bounded.mode": "latest-offset", "tables": [table]}
        watermark = {"source-table": "orders", "column": "placed_at", "delay": "5s"}

        def count(name: str, windows_a_row: int, window: Block) -> Usage:
            window |= {"name": name, "source-table": "orders", "size": "1h"}
            window["aggregate"] = "COUNT(*) AS n, SUM(amount) AS total"
            usage = self.run(name, source=source, watermark=watermark, window=window, sink=self.topics)
            expect(sum(json.loads(value)["after"]["n"] for value in self.values(name)), windows_a_row * ROWS)
            return usage

        tumble = count("per_card", 1, {"type": "tumble", "group-by": "card"})
        report("Window per card and hour", ROWS, tumble)
        hop = count("per_country", 60, {"type": "hop", "slide": "1m", "group-by": "country, status"})
        report("Hop of an hour every minute, per country and status", ROWS, hop, tumble)

    def keys(self) -> None:
        """Every key stays open to the end, and then one in a hundred comes again."""
        with (self.folder / "keys.jsonl").open("w") as file:
            for numbers in range(KEYS), range(0, KEYS, 100):
                file.writelines(f'{{"k":{n * 7368787 % KEYS},"at":"2026-01-01 10:00:00"}}\n' for n in numbers)
        window = {"name": "w", "source-table": "t", "type": "tumble", "size": "1h", "group-by": "k"}
        usage = self.run(
            "keys",
            source={"type": "file", "tables": [{"name": "t", "path": "keys.jsonl", "columns": "k INT, at TIMESTAMP"}]},
            watermark={"source-table": "t", "column": "at"},
            window=window | {"aggregate": "COUNT(*) AS n, SUM(k) AS total", "having": "n > 1"},
            sink={"type": "iceberg", "catalog.properties.warehouse": "keys"},
        )
        expect(count_rows(self.folder / "keys", "default", "w"), KEYS // 100)
        report(f"{KEYS:,} open keys", KEYS, usage)


def count_rows(warehouse: Path, *table: str) -> int:
    with open_catalog(warehouse) as catalog:
        return int(catalog.load_table(table).scan().count())


def expect(found: int, expected: int) -> None:
    if found != expected:
        raise RuntimeError(f"the sink holds {found}, not {expected}")


RULE_WORKLOADS = {
    "transform": RuleBench.transform,
    "tables": RuleBench.tables,
    "window": RuleBench.window,
    "keys": RuleBench.keys,
}
