"""Measures a release build beside cheap baselines, and checks each run's output before it counts. Linux only.

Usage: bench.py BINARY [WORKLOAD...], where the workloads are the keys of WORKLOADS and RULE_WORKLOADS
"""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pyarrow.compute
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from benchmark.measure import Usage, measure, report
from benchmark.mysql import MysqlBench
from benchmark.postgres import PostgresBench
from benchmark.rules import RULE_WORKLOADS, RuleBench
from benchmark.upkeep import measure_upkeep
from servers import Kafka
from warehouse import open_catalog

ROWS = 5_000_000
TRANSACTIONS = 200_000
SINKS = ("Kafka", "Iceberg")


class Bench:
    def __init__(self, binary: str, database: PostgresBench | MysqlBench, kafka: Kafka, folder: Path) -> None:
        self.binary, self.database, self.kafka, self.folder = binary, database, kafka, folder

    def command(self, sink: str) -> list[str | Path]:
        kafka = {"type": "kafka", "properties.bootstrap.servers": self.kafka.address}
        iceberg = {"type": "iceberg", "catalog.properties.warehouse": "warehouse"}
        file = self.folder / f"{sink.lower()}.yaml"
        file.write_text(json.dumps({"source": self.database.source(), "sink": kafka if sink == "Kafka" else iceberg}))
        return [self.binary, "run", file]

    def catch_up(self, sink: str, records: int) -> Usage:
        """`records` is how many the topic must have by then."""
        usage = measure([*self.command(sink), "--until-caught-up"], self.folder / "log")
        found, expected = (
            (self.count_records(), records) if sink == "Kafka" else (self.totals(), self.database.totals())
        )
        if found != expected:
            raise RuntimeError(f"{sink} holds {found}, not {expected}")
        return usage

    def consumer(self) -> Consumer:
        settings = {"group.id": "bench", "enable.partition.eof": True, "enable.auto.commit": False}
        consumer = Consumer({"bootstrap.servers": self.kafka.address, "fetch.queue.backoff.ms": 10, **settings})
        consumer.assign([TopicPartition(f"{self.database.namespace}.orders", 0, OFFSET_BEGINNING)])
        return consumer

    def count_records(self) -> object:
        consumer, count = self.consumer(), 0
        while not (messages := consumer.consume(20_000, 0.1)) or not messages[-1].error():
            count += sum(not message.error() for message in messages)
        consumer.close()
        return count + sum(not message.error() for message in messages)

    def totals(self) -> object:
        with open_catalog(self.folder / "warehouse") as catalog:
            table = catalog.load_table((self.database.namespace, "orders"))
        rows = table.scan(selected_fields=("id", "amount")).to_arrow()
        return len(rows), *(pyarrow.compute.sum(rows[column]).as_py() for column in ("id", "amount"))

    def throughput(self) -> None:
        name = self.database.name
        self.database.fill(ROWS)
        baseline = self.database.plain_copy(self.folder / "plain.parquet")
        report(f"{name} plain copy", ROWS, baseline)
        for sink in SINKS:
            report(f"{name} snapshot to {sink}", ROWS, self.catch_up(sink, ROWS), baseline)
        changes, baseline = 10 * TRANSACTIONS, self.database.churn(ROWS, TRANSACTIONS, self.folder / "log")
        report(self.database.log_baseline, changes, baseline)
        for sink in SINKS:
            report(f"{name} backlog to {sink}", changes, self.catch_up(sink, ROWS + changes), baseline)

    def transaction(self) -> None:
        for sink in SINKS:
            self.catch_up(sink, 0)
        self.database.fill(ROWS)
        for sink in SINKS:
            report(f"{self.database.name}, one transaction of inserts to {sink}", ROWS, self.catch_up(sink, ROWS))
        # Only Iceberg keeps anything for a row that is deleted.
        self.database.execute("DELETE FROM orders WHERE id > 1")
        report(f"{self.database.name}, one transaction of deletes to Iceberg", ROWS - 1, self.catch_up("Iceberg", 0))

    def insert_steadily(self, transactions: int) -> None:
        started = time.monotonic()
        with self.database.server.connect() as connection, connection.cursor() as cursor:
            for number in range(transactions):
                time.sleep(max(0, started + number * 0.005 - time.monotonic()))
                cursor.execute("SELECT add_orders(%s, %s)", [10 * number + 1, 10 * number + 10])

    def latency(self) -> None:
        """Ten inserts every 5 ms for a minute. The last 40 s count, from the commit to a `read_committed` consumer."""
        transactions, delays = 12_000, list[float]()
        self.catch_up("Kafka", 0)
        writer, consumer = threading.Thread(target=self.insert_steadily, args=(transactions,)), self.consumer()
        with subprocess.Popen(self.command("Kafka"), stderr=subprocess.DEVNULL) as run:
            writer.start()
            while len(delays) < 10 * transactions and run.poll() is None:
                message = consumer.poll(1)
                if message and not message.error():
                    delays.append(time.time() * 1000 - json.loads(message.value() or b"")["source"]["ts_ms"])
            run.terminate()
        writer.join()
        consumer.close()
        if len(delays) != 10 * transactions:
            raise RuntimeError(f"only {len(delays)} changes arrived")
        percentiles = statistics.quantiles(delays[len(delays) // 3 :], n=100)
        print(f"\nLatency: p50 {percentiles[49]:.0f} ms, p99 {percentiles[98]:.0f} ms", flush=True)

    def restart(self) -> None:
        """From the start of a run that follows a SIGKILL under load, until a consumer has a row from after it."""
        self.catch_up("Kafka", 0)
        writer, consumer, delays = threading.Thread(target=self.insert_steadily, args=(6000,)), self.consumer(), []
        writer.start()
        for _ in range(6):
            started = time.time()
            with subprocess.Popen(self.command("Kafka"), stderr=subprocess.DEVNULL) as run:
                while run.poll() is None:
                    message = consumer.poll(1)
                    if (
                        message
                        and not message.error()
                        and json.loads(message.value() or b"")["source"]["ts_ms"] > started * 1000
                    ):
                        delays.append(time.time() - started)
                        time.sleep(1.05)
                        run.kill()
                        run.wait()
        writer.join()
        consumer.close()
        self.catch_up("Kafka", 60_000)
        print(
            f"\nRestart after SIGKILL: median {statistics.median(delays[1:]):.2f} s, longest {max(delays[1:]):.2f} s",
            flush=True,
        )

    def upkeep(self) -> None:
        measure_upkeep(self.binary, self.database, self.folder)


WORKLOADS = {
    "postgres": Bench.throughput,
    "mysql": Bench.throughput,
    "transaction": Bench.transaction,
    "latency": Bench.latency,
    "restart": Bench.restart,
    "upkeep": Bench.upkeep,
}


def main(binary: str, *workloads: str) -> None:
    print("| Work | Seconds | Rows/s | Rows/CPU-s | Peak MB | Speed ÷ baseline |\n|---|--:|--:|--:|--:|--:|")
    for name in workloads or [*WORKLOADS, *RULE_WORKLOADS]:
        database = MysqlBench() if name == "mysql" else PostgresBench()
        with database.server, Kafka(java_options=["-Xmx1g"]) as kafka, tempfile.TemporaryDirectory() as folder:
            database.create()
            if isinstance(database, PostgresBench) and name in RULE_WORKLOADS:
                RULE_WORKLOADS[name](RuleBench(binary, database, kafka, Path(folder)))
            else:
                WORKLOADS[name](Bench(binary, database, kafka, Path(folder)))


if __name__ == "__main__":
    main(*sys.argv[1:])
