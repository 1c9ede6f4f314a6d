"""A count and a sum per card and hour, from a topic of two partitions to another."""

import json
import subprocess
import time

from servers import FlinkJob

from . import peers
from .bench import Bench, Block, expect
from .measure import Usage, cpu_seconds, measure_process

PER_CARD: Block = {"type": "tumble", "group-by": "card"}
HOP: Block = {"type": "hop", "slide": "1m", "group-by": "country, status"}


def blocks(bench: Bench, name: str, window: Block) -> Block:
    table = {"name": "orders", "topic": "public.orders", "columns": peers.COLUMNS}
    aggregate = "COUNT(*) AS n, SUM(amount) AS total"
    return {
        "source": bench.topics | {"scan.bounded.mode": "latest-offset", "tables": [table]},
        "watermark": {"source-table": "orders", "column": "placed_at", "delay": "5s"},
        "window": window | {"name": name, "source-table": "orders", "size": "1h", "aggregate": aggregate},
        "sink": bench.topics,
    }


def counted(bench: Bench, topic: str) -> int:
    return sum(json.loads(record.value() or b"")["after"]["n"] for batch in bench.batches(topic) for record in batch)


def run_pipeline(bench: Bench, name: str, window: Block, windows_a_row: int) -> Usage:
    usage = bench.catch_up(name, **blocks(bench, name, window))
    expect(counted(bench, name), windows_a_row * bench.plan.rows)
    return usage


def run_flink(bench: Bench, name: str) -> Usage:
    """The exported job, tuned. Its clock starts when the job runs."""
    binary, _, file = bench.command(name, **blocks(bench, name, PER_CARD))
    script = subprocess.check_output([binary, "export", file, "--to", "flink-sql"], text=True)
    tuning = "".join(f"'properties.{key}' = '{value}', " for key, value in peers.PRODUCER.items())
    script = script.replace("'on-event'", "'on-periodic'").replace("'sink.delivery", f"{tuning}'sink.delivery")
    bench.create_topic(name)
    with FlinkJob(peers.flink_settings(2) + script, peers.JVM) as job:
        assert job.process
        started, spent = time.monotonic(), cpu_seconds(job.process.pid)
        usage = measure_process(job.process, started, job.folder / "log")
    expect(counted(bench, name), bench.plan.rows)
    return Usage(usage.seconds, usage.cpu_seconds - spent, usage.megabytes)


def measure(bench: Bench) -> None:
    plan, work = bench.plan, "Window per card and hour"
    bench.database.fill(plan.rows)
    bench.create_topic("public.orders", 2)
    # One read at a time keeps the rows in the order of their times.
    bench.catch_up("load", sink=bench.topics | {"value.format": "json"}, pipeline={"parallelism": 1})
    bench.report(work, "pipeline", plan.rows, [run_pipeline(bench, f"card{n}", PER_CARD, 1) for n in range(plan.runs)])
    bench.report(work, "Flink", plan.rows, [run_flink(bench, f"flink{n}") for n in range(plan.peer_runs)])
    hops = [run_pipeline(bench, f"hop{n}", HOP, 60) for n in range(plan.runs)]
    bench.report("Hop of an hour every minute, per country and status", "pipeline", plan.rows, hops)
