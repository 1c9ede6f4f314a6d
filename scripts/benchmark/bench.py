"""What every workload has: servers, a folder, and ways to run the pipeline and to read what it wrote."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute
from confluent_kafka import OFFSET_BEGINNING, Consumer, Message, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from pyiceberg.table import Table

from servers import Kafka
from warehouse import open_catalog

from .measure import Row, Usage, measure, median
from .mysql import MysqlBench
from .postgres import PostgresBench

Block = dict[str, object]


@dataclass
class Plan:
    binary: Path
    rows: int
    child_rows: int
    runs: int
    peer_runs: int
    is_small: bool
    # The seconds after which a step of a workload with goals is given up.
    time_limit: float
    # Those of Nexmark to run. With none, all are run.
    queries: Sequence[str] = ()


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise RuntimeError(f"the sink holds {found}, not {expected}")


def totals(orders: Table) -> tuple[Any, ...]:
    """The same figures as a database's `totals`."""
    rows = orders.scan(selected_fields=("id", "amount")).to_arrow()
    return (len(rows), *(pyarrow.compute.sum(rows[column]).as_py() for column in ("id", "amount")))


@dataclass
class Bench:
    plan: Plan
    database: PostgresBench | MysqlBench
    kafka: Kafka
    folder: Path
    results: list[Row]

    @property
    def topics(self) -> Block:
        return {"type": "kafka", "properties.bootstrap.servers": self.kafka.address}

    def sink(self, kind: str, name: str) -> Block:
        """Its topics start with `name`, or its warehouse has that name."""
        iceberg: Block = {"type": "iceberg", "catalog.properties.warehouse": name}
        return self.topics | {"topic.prefix": name} if kind == "Kafka" else iceberg

    def topic(self, name: str, table: str = "orders") -> str:
        return f"{name}.{self.database.namespace}.{table}"

    def command(self, name: str, **blocks: object) -> list[str | Path]:
        """Its source is the database, unless another is given."""
        file = self.folder / f"{name}.yaml"
        file.write_text(json.dumps({"source": self.database.source(), **blocks}))
        return [self.plan.binary, "run", file]

    def catch_up(self, name: str, **blocks: object) -> Usage:
        return measure([*self.command(name, **blocks), "--until-caught-up"], self.folder / "log")

    def report(self, work: str, tool: str, rows: int, usages: Sequence[Usage]) -> None:
        if usages:
            self.results.append(Row(work, tool, rows, median(usages), len(usages)))
            print(self.results[-1], flush=True)

    def create_topic(self, topic: str, partitions: int = 1) -> None:
        admin = AdminClient({"bootstrap.servers": self.kafka.address})
        admin.create_topics([NewTopic(topic, partitions)])[topic].result()

    def consumer(self, isolation: str = "read_committed") -> Consumer:
        settings = {"group.id": "bench", "enable.partition.eof": True, "enable.auto.commit": False, "log_level": 0}
        settings |= {"fetch.queue.backoff.ms": 10, "isolation.level": isolation}
        return Consumer({"bootstrap.servers": self.kafka.address, **settings})

    def batches(self, *topics: str, start: int = OFFSET_BEGINNING) -> Iterator[list[Message]]:
        """The committed records of topics with one partition each."""
        consumer, unread = self.consumer(), set(topics)
        consumer.assign([TopicPartition(topic, 0, start) for topic in topics])
        while unread:
            messages = consumer.consume(20_000, 0.1)
            if len(topics) > 1 or (messages and messages[-1].error()):
                # A topic may report its end more than once.
                unread -= {message.topic() for message in messages if message.error()}
                messages = [message for message in messages if not message.error()]
            yield messages
        consumer.close()

    def count_records(self, *topics: str, start: int = OFFSET_BEGINNING) -> int:
        return sum(map(len, self.batches(*topics, start=start)))

    def end_offset(self, topic: str) -> int:
        consumer = self.consumer()
        end = consumer.get_watermark_offsets(TopicPartition(topic, 0), timeout=30)[1]
        consumer.close()
        return int(end)

    def expect_orders(self, warehouse: str) -> None:
        with open_catalog(self.folder / warehouse) as catalog:
            table = catalog.load_table((self.database.namespace, "orders"))
        expect(totals(table), self.database.totals())

    def count_rows(self, warehouse: str, *table: str) -> int:
        with open_catalog(self.folder / warehouse) as catalog:
            return int(catalog.load_table(table).scan().count())
