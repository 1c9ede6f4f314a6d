"""From a commit in PostgreSQL to a `read_committed` consumer, under ten inserts every 5 ms."""

import json
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from itertools import islice

from confluent_kafka import TopicPartition

from servers import wait_for

from .bench import Bench, expect
from .peers import Debezium

TRANSACTIONS_A_SECOND = 200
TRANSACTIONS = 60 * TRANSACTIONS_A_SECOND


def insert_steadily(bench: Bench, transactions: int) -> threading.Thread:
    def insert() -> None:
        started, first = time.monotonic(), bench.database.totals()[0]
        with bench.database.server.connect() as connection, connection.cursor() as cursor:
            for number in range(transactions):
                time.sleep(max(0, started + number / TRANSACTIONS_A_SECOND - time.monotonic()))
                cursor.execute("SELECT add_orders(%s, %s)", [first + 10 * number + 1, first + 10 * number + 10])

    writer = threading.Thread(target=insert, daemon=True)
    writer.start()
    return writer


def commit_times(bench: Bench, topic: str, transactions: int) -> Iterator[float]:
    """Of each change as it arrives, in seconds since 1970. The number of transactions sets the deadline."""
    seconds = transactions / TRANSACTIONS_A_SECOND + bench.plan.time_limit
    deadline = time.monotonic() + seconds
    consumer = bench.consumer()
    consumer.assign([TopicPartition(topic, 0, 0)])
    try:
        while time.monotonic() < deadline:
            message = consumer.poll(1)
            if message is not None and not message.error():
                yield json.loads(message.value() or b"")["source"]["ts_ms"] / 1000
    finally:
        consumer.close()
    raise TimeoutError(f"waited {seconds:.0f} s for the changes to arrive")


def percentiles(bench: Bench, name: str, transactions: int = TRANSACTIONS) -> tuple[float, float]:
    """The median and the 99th, in milliseconds, over the last two thirds of the transactions."""
    writer = insert_steadily(bench, transactions)
    times = commit_times(bench, bench.topic(name), transactions)
    try:
        delays = [time.time() - committed for committed in islice(times, 10 * transactions)]
    finally:
        writer.join()
    cuts = statistics.quantiles(delays[len(delays) // 3 :], n=100)
    return 1000 * cuts[49], 1000 * cuts[98]


def of_pipeline(bench: Bench, name: str, interval: str) -> tuple[float, float]:
    source = bench.database.source() | {"scan.startup.mode": "latest-offset"}
    blocks = {"source": source, "sink": bench.sink("Kafka", name), "pipeline": {"checkpoint.interval": interval}}
    bench.catch_up(name, **blocks)
    with subprocess.Popen(bench.command(name, **blocks), stderr=subprocess.DEVNULL) as run:
        try:
            return percentiles(bench, name)
        finally:
            run.terminate()


def of_debezium(bench: Bench, name: str) -> tuple[float, float]:
    with Debezium(bench, name) as worker:
        worker.capture(**{"snapshot.mode": "no_data", "poll.interval.ms": 10, "producer.override.linger.ms": 1})
        wait_for(lambda: "Processing messages" in (worker.folder / "log").read_text(), "Debezium to stream")
        return percentiles(bench, name)


def measure(bench: Bench) -> None:
    plan, tools = bench.plan, {}
    for interval in "100ms", "1ms":
        tools[f"pipeline, every {interval}"] = [
            of_pipeline(bench, f"p{interval}{n}", interval) for n in range(plan.runs)
        ]
    tools["Debezium"] = [of_debezium(bench, f"debezium{n}") for n in range(plan.peer_runs)]
    for tool, runs in filter(lambda entry: entry[1], tools.items()):
        p50, p99 = map(statistics.median, zip(*runs, strict=True))
        print(f"\nLatency of {tool}: p50 {p50:.0f} ms, p99 {p99:.0f} ms", flush=True)


def measure_restart(bench: Bench) -> None:
    """From the start of a run that follows a SIGKILL under load, until a consumer has a row from after it."""
    sink, delays = bench.sink("Kafka", "restart"), []
    bench.catch_up("restart", sink=sink)
    writer, times = insert_steadily(bench, 5000), commit_times(bench, bench.topic("restart"), 5000)
    for _ in range(6):
        started = time.time()
        with subprocess.Popen(bench.command("restart", sink=sink), stderr=subprocess.DEVNULL) as run:
            next(committed for committed in times if committed > started)
            delays.append(time.time() - started)
            time.sleep(1.05)
            run.kill()
    writer.join()
    bench.catch_up("restart", sink=sink)
    expect(bench.count_records(bench.topic("restart")), 50_000)
    print(f"\nRestart after SIGKILL: median {statistics.median(delays[1:]):.2f} s, longest {max(delays[1:]):.2f} s")
