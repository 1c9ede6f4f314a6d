"""A count and a sum per card and hour, from a topic of two partitions to another."""

import json
import time
from collections.abc import Iterator
from typing import Any

from servers import FlinkJob

from . import peers
from .bench import Bench, Block, expect
from .measure import Usage, cpu_seconds, measure_process

PER_CARD: Block = {"type": "tumble", "group-by": "card"}
HOP: Block = {"type": "hop", "slide": "1m", "group-by": "country, status"}
FLINK_WATERMARK = "WATERMARK FOR placed_at AS placed_at - INTERVAL '5' SECOND"
FLINK_RESULTS = "window_start TIMESTAMP(3), window_end TIMESTAMP(3), card STRING, n BIGINT, total DECIMAL(38, 2)"
FLINK_QUERY = """INSERT INTO target SELECT window_start, window_end, card, COUNT(*), SUM(amount)
    FROM TABLE(TUMBLE(TABLE source, DESCRIPTOR(placed_at), INTERVAL '1' HOUR))
    GROUP BY window_start, window_end, card"""


def blocks(bench: Bench, name: str, window: Block) -> Block:
    table = {"name": "orders", "topic": "public.orders", "columns": peers.COLUMNS}
    aggregate = "COUNT(*) AS n, SUM(amount) AS total"
    return {
        "source": bench.topics | {"scan.bounded.mode": "latest-offset", "tables": [table]},
        "watermark": {"source-table": "orders", "column": "placed_at", "delay": "5s"},
        "window": window | {"name": name, "source-table": "orders", "size": "1h", "aggregate": aggregate},
        "sink": bench.topics,
    }


def results(bench: Bench, topic: str) -> Iterator[Any]:
    return (json.loads(record.value() or b"") for batch in bench.batches(topic) for record in batch)


def run_pipeline(bench: Bench, name: str, window: Block, windows_a_row: int) -> Usage:
    usage = bench.catch_up(name, **blocks(bench, name, window))
    expect(sum(result["after"]["n"] for result in results(bench, name)), windows_a_row * bench.plan.rows)
    return usage


def run_flink(bench: Bench, name: str) -> Usage:
    """Its clock starts when the job runs. The job that `export` writes would be slower than this one."""
    source = {"connector": "kafka", "topic": "public.orders", "format": "json"}
    source |= {"properties.bootstrap.servers": bench.kafka.address, "properties.isolation.level": "read_committed"}
    source |= {"scan.startup.mode": "earliest-offset", "scan.bounded.mode": "latest-offset"}
    columns = peers.COLUMNS.replace("TIMESTAMP(6)", "TIMESTAMP(3)")
    tables = peers.flink_table("source", f"{columns}, {FLINK_WATERMARK}", source)
    target = peers.flink_topic(bench, name, name) | {"connector": "kafka", "format": "json"}
    tables += peers.flink_table("target", FLINK_RESULTS, target)
    with FlinkJob(peers.flink_settings(2) + tables + FLINK_QUERY, peers.JVM) as job:
        assert job.process
        started, spent = time.monotonic(), cpu_seconds(job.process.pid)
        usage = measure_process(job.process, started, job.folder / "log")
    expect(sum(result["n"] for result in results(bench, name)), bench.plan.rows)
    return Usage(usage.seconds, usage.cpu_seconds - spent, usage.megabytes)


def measure(bench: Bench) -> None:
    plan, work = bench.plan, "Window per card and hour"
    bench.database.fill(plan.rows)
    bench.create_topic("public.orders", 2)
    # One read at a time keeps the rows in the order of their times.
    bench.catch_up("load", sink=bench.topics | {"value.format": "json"}, pipeline={"parallelism": 1})
    own, flink = [], []
    for turn in range(max(plan.runs, plan.peer_runs)):
        if turn < plan.runs:
            own.append(run_pipeline(bench, f"card{turn}", PER_CARD, 1))
        if turn < plan.peer_runs:
            flink.append(run_flink(bench, f"flink{turn}"))
    bench.report(work, "pipeline", plan.rows, own)
    bench.report(work, "Flink", plan.rows, flink)
    hops = [run_pipeline(bench, f"hop{n}", HOP, 60) for n in range(plan.runs)]
    bench.report("Hop of an hour every minute, per country and status", "pipeline", plan.rows, hops)
