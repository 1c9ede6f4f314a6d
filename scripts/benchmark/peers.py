"""Debezium and Flink, tuned. Their clock runs from their first row to the commit of their last, so start-up is free."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from confluent_kafka import TopicPartition

from servers import Connect, FlinkJob
from servers.common import Server, installed

from .bench import Bench, Block
from .measure import Usage, cpu_seconds, peak_megabytes
from .postgres import PostgresBench

JVM = ["-Xms1g", "-Xmx2g", "-XX:+UseParallelGC"]
PRODUCER = {"compression.type": "lz4", "batch.size": "1000000", "linger.ms": "20"}
COLUMNS = """id BIGINT, customer_id INT, card STRING, status STRING, country STRING, amount DECIMAL(10, 2),
    quantity SMALLINT, gift BOOLEAN, note STRING, placed_at TIMESTAMP(6)"""
# How much has been written, and how much committed.
Progress = Callable[[], tuple[int, int]]


def watch(peer: Server, progress: Progress, goal: int, before: int = 0, time_limit: float = 1800) -> Usage:
    """Until `goal` is committed and nothing more has been for a while. Offsets also count the ends of transactions."""
    assert peer.process
    first, last, seen, deadline = None, (0.0, 0.0), before, time.monotonic() + time_limit
    while seen < goal or time.monotonic() < last[0] + 4:
        if peer.process.poll() is not None or time.monotonic() > deadline:
            raise peer.failure()
        (written, committed), now = progress(), (time.monotonic(), cpu_seconds(peer.process.pid))
        first = first or (now if written > before else None)
        # An empty transaction moves the offset by one.
        last, seen = now if committed > seen + 1 else last, committed
        time.sleep(0.2)
    assert first
    return Usage(last[0] - first[0], last[1] - first[1], peak_megabytes(peer.process.pid))


def watch_topic(bench: Bench, peer: Server, topic: str, before: int, records: int) -> Usage:
    consumers = [bench.consumer("read_uncommitted"), bench.consumer()]

    def progress() -> tuple[int, int]:
        written, committed = (each.get_watermark_offsets(TopicPartition(topic, 0), timeout=60)[1] for each in consumers)
        return written, committed

    try:
        return watch(peer, progress, before + records, before)
    finally:
        for consumer in consumers:
            consumer.close()


class Debezium(Connect):
    """A distributed worker, since only that has exactly-once. It keeps its connector over a restart."""

    def __init__(self, bench: Bench, name: str) -> None:
        super().__init__(bench.kafka)
        self.bench, self.name = bench, name

    def worker_settings(self) -> dict[str, str]:
        settings = {"group.id": self.name, "exactly.once.source.support": "enabled", "session.timeout.ms": "6000"}
        settings |= {f"{part}.converter.schemas.enable": "false" for part in ("key", "value")}
        for kind in "offset", "config", "status":
            settings |= {f"{kind}.storage.topic": f"{self.name}-{kind}", f"{kind}.storage.replication.factor": "1"}
        settings |= {f"{kind}.storage.partitions": "1" for kind in ("offset", "status")}
        return settings | {"scheduled.rebalance.max.delay.ms": "0"}

    def command(self) -> Sequence[str | Path]:
        main = "org.apache.kafka.connect.cli.ConnectDistributed"
        return [installed("java"), *JVM, "-cp", f"{installed('kafka')}/*", main, "properties"]

    def capture(self, **more: object) -> None:
        source, table = self.bench.database.source(), f"{self.bench.database.namespace}.orders"
        config: Block = {f"database.{key}": source.get(key, "") for key in ("hostname", "port", "password")}
        config |= {"database.user": source["username"], "topic.prefix": self.name, "table.include.list": table}
        config |= {"exactly.once.support": "required", "tombstones.on.delete": False, "extended.headers.enabled": False}
        config |= {"max.batch.size": 8192, "max.queue.size": 32768, "poll.interval.ms": 50}
        config |= {f"producer.override.{key}": value for key, value in PRODUCER.items()}
        if isinstance(self.bench.database, PostgresBench):
            config |= {
                "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
                "plugin.name": "pgoutput",
            }
            config |= {"database.dbname": "postgres", "slot.name": self.name, "publication.name": "peers"}
            config |= {"message.prefix.exclude.list": ".*"}
        else:
            config |= {"connector.class": "io.debezium.connector.mysql.MySqlConnector", "database.ssl.mode": "disabled"}
            config |= {"database.server.id": self.port, "include.schema.changes": False}
            config |= {"schema.history.internal.kafka.bootstrap.servers": self.kafka.address}
            config |= {"schema.history.internal.kafka.topic": f"{self.name}-history"}
        self.bench.create_topic(self.bench.topic(self.name))
        self.add(self.name, config | more)


def flink_settings(parallelism: int) -> str:
    settings = {"pipeline.object-reuse": "true", "parallelism.default": parallelism}
    settings |= {"execution.checkpointing.interval": "2s", "table.exec.sink.upsert-materialize": "NONE"}
    return "".join(f"SET '{key}' = '{value}';\n\n" for key, value in settings.items())


def flink_table(name: str, columns: str, options: Mapping[str, object]) -> str:
    listed = ", ".join(f"'{key}' = '{value}'" for key, value in options.items())
    return f"CREATE TABLE {name} ({columns}) WITH ({listed});\n\n"


def flink_topic(bench: Bench, name: str, topic: str) -> Block:
    """Creates the topic, and returns the options of a sink that writes it exactly once."""
    bench.create_topic(topic)
    client = PRODUCER | {"bootstrap.servers": bench.kafka.address, "transaction.timeout.ms": "600000"}
    options: Block = {"topic": topic, "sink.delivery-guarantee": "exactly-once", "sink.transactional-id-prefix": name}
    return options | {f"properties.{key}": value for key, value in client.items()}


def flink_script(bench: Bench, name: str, start: Block | None, target: Block) -> str:
    """Copies the orders into a sink with the options in `target`: a snapshot, or with `start` the log from there."""
    database, given = bench.database, bench.database.source()
    source: Block = {key: given.get(key, "") for key in ("hostname", "port", "username", "password")}
    source |= {"table-name": "orders", "scan.incremental.snapshot.chunk.size": 50_000}
    # By default a reader waits half a second for the last rows of each chunk, which leaves a core idle.
    source |= start or {"debezium.poll.interval.ms": 50}
    if isinstance(database, PostgresBench):
        source |= {"connector": "postgres-cdc", "database-name": "postgres", "schema-name": "public"}
        source |= {"slot.name": name, "decoding.plugin.name": "pgoutput", "debezium.publication.name": "peers"}
        source |= {"scan.incremental.snapshot.enabled": "true"}
    else:
        source |= {"connector": "mysql-cdc", "database-name": "shop", "server-time-zone": "UTC"}
        source |= {"jdbc.properties.useSSL": "false", "debezium.database.ssl.mode": "disabled"}
    columns = f"{COLUMNS}, PRIMARY KEY (id) NOT ENFORCED"
    tables = flink_table("source", columns, source) + flink_table("target", columns, target)
    return f"{flink_settings(1 if start else 2)}{tables}INSERT INTO target SELECT * FROM source"


def flink_job(bench: Bench, name: str, start: Block | None, target: Block) -> FlinkJob:
    return FlinkJob(flink_script(bench, name, start, target), JVM)


def flink_copy(
    bench: Bench, name: str, sink: str, start: Block | None, catalog: Mapping[str, str] | None = None
) -> FlinkJob:
    """To Kafka or Iceberg. Iceberg's catalog is a local folder, unless one is given."""
    target: Block = {"connector": "iceberg", "catalog-name": name, "catalog-type": "hadoop", "format-version": 2}
    target |= {"warehouse": f"file://{bench.folder}/{name}", "catalog-database": "db", "catalog-table": "orders"}
    if catalog:
        del target["warehouse"]
        target |= catalog
    if sink == "Kafka":
        target = flink_topic(bench, name, bench.topic(name))
        target |= {"connector": "upsert-kafka", "key.format": "json", "value.format": "json"}
    return flink_job(bench, name, start, target)


def flink_totals(warehouse: Path) -> tuple[int, int]:
    """The rows and the deletes in its table's last snapshot. pyiceberg cannot read its equality deletes."""
    try:
        folder = warehouse / "db/orders/metadata"
        metadata = json.loads((folder / f"v{(folder / 'version-hint.text').read_text()}.metadata.json").read_text())
        summary = max(metadata["snapshots"], key=lambda snapshot: snapshot["sequence-number"])["summary"]
    except (OSError, ValueError):
        return 0, 0
    return int(summary["total-records"]), int(summary["total-equality-deletes"])


def watch_table(peer: Server, warehouse: Path, rows: int) -> Usage:
    def progress() -> tuple[int, int]:
        committed = flink_totals(warehouse)[0]
        return committed or int(any(warehouse.glob("db/orders/data/*"))), committed

    return watch(peer, progress, rows)
