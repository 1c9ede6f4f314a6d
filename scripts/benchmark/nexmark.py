"""Nexmark's queries over one topic of nested JSON: each file of pipelines/nexmark beside its query in Flink SQL."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition

from servers import ROOT, FlinkJob
from servers.common import installed

from . import peers
from .bench import Bench, Block
from .limited import DID_NOT_FINISH, Figure, print_figures
from .measure import Usage, cpu_seconds, measure_process, median

EVENTS = 10_000_000
TIME_LIMIT = 1800
TOPIC, PARTITIONS = "nexmark", 2
# The generator makes a person, three auctions and 46 bids in turn. A partition gets whole turns, since one without
# people would hold their watermark still.
TURN = 50
SIDE_INPUT = [(key, f"value {key}") for key in range(10_000)]
QUERIES: dict[str, str] = dict(
    re.findall(r"^-- (q\d+)\n((?:.+\n)+)", Path(__file__).with_suffix(".sql").read_text(), re.MULTILINE)
)

# It logs where each partition ends. The offsets that Flink commits will not do, since it may exit before the last.
FLINK_READER = "org.apache.flink.connector.kafka.source.reader.KafkaPartitionSplitReader"
# The state is on the heap, and some queries keep every bid.
FLINK_JVM = ["-Xms4g", "-Xmx12g", "-XX:+UseParallelGC", f"-Dorg.slf4j.simpleLogger.log.{FLINK_READER}=debug"]
FLINK_SETTINGS = {
    "execution.checkpointing.interval": "3min",
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2s",
    "table.exec.mini-batch.size": "50000",
    "table.optimizer.distinct-agg.split.enabled": "true",
    "table.local-time-zone": "UTC",
    "taskmanager.memory.managed.size": "1g",
}
FLINK_SIDE_COLUMNS = """`key` BIGINT, `value` STRING, since AS TO_TIMESTAMP_LTZ(0, 3), WATERMARK FOR since AS since,
    PRIMARY KEY (`key`) NOT ENFORCED"""
FLINK_Q10_COLUMNS = """auction BIGINT, bidder BIGINT, price BIGINT, date_time TIMESTAMP_LTZ(6), extra STRING,
    dt STRING, hm STRING"""
HEADING = """
| Query | Events/CPU-s | Flink's | Times Flink's | Peak MB | Flink's | CPU-s | Flink's | Seconds | Flink's |
|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"""

# It gets the query and an empty folder, whose name no other run has.
Run = Callable[[Bench, str, Path], Usage]


def fill(bench: Bench) -> None:
    command = [str(installed("nexmark/bin/nexmark")), "--number", str(bench.plan.rows), "--no-wait"]
    bench.create_topic(TOPIC, PARTITIONS)
    producer = Producer({"bootstrap.servers": bench.kafka.address, "enable.idempotence": True, "log_level": 3})
    with subprocess.Popen(command, stdout=subprocess.PIPE) as generator:
        assert generator.stdout
        for number, line in enumerate(generator.stdout, 1):
            producer.produce(TOPIC, line.rstrip(), partition=(number - 1) // TURN % PARTITIONS)
            if number % 50_000 == 0:
                producer.flush()
    producer.flush()
    if generator.returncode != 0:
        raise RuntimeError(f"the generator exited with code {generator.returncode}")


def expect_all_read(bench: Bench, offsets: Iterable[int]) -> None:
    """The results are discarded, so this goes by the offsets at which a run has ended."""
    if (read := sum(offsets)) != bench.plan.rows:
        raise RuntimeError(f"it has read {read} events, not {bench.plan.rows}")


def committed_offsets(bench: Bench, group: str) -> list[int]:
    consumer = Consumer({"bootstrap.servers": bench.kafka.address, "group.id": group, "enable.auto.commit": False})
    try:
        partitions = consumer.committed([TopicPartition(TOPIC, number) for number in range(PARTITIONS)], timeout=60)
    finally:
        consumer.close()
    return [max(partition.offset, 0) for partition in partitions]


def pipeline_file(query: str) -> str:
    return (ROOT / f"pipelines/nexmark/{query}.yaml").read_text()


def run_pipeline(bench: Bench, query: str, folder: Path) -> Usage:
    bounded = rf"\g<0>\1scan.bounded.mode: latest-offset\n\1properties.group.id: {folder.name}\n"
    file = re.sub(r"( +)type: kafka\n", bounded, pipeline_file(query))
    (folder / f"{query}.yaml").write_text(file.replace("type: print", "type: blackhole"))
    side, log = folder / "side_input.csv", folder / "log"
    side.write_text("key,value\n" + "".join(f"{key},{value}\n" for key, value in SIDE_INPUT))
    command: list[str | Path] = [bench.plan.binary, "run", folder / f"{query}.yaml"]
    variables = os.environ | {"KAFKA_BROKERS": bench.kafka.address, "NEXMARK_SIDE_INPUT": str(side), "TZ": "UTC"}
    started = time.monotonic()
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=output) as run,
    ):
        try:
            usage = measure_process(run, started, log, bench.plan.time_limit)
        finally:
            run.kill()
    expect_all_read(bench, committed_offsets(bench, folder.name))
    return usage


def flink_events(bench: Bench, query: str) -> str:
    """A table with only the fields that the pipeline's file declares, and a view of each kind of event."""
    file = pipeline_file(query)
    rows = dict(re.findall(r"(\w+) ROW<([^>]*)>", file))
    columns = ", ".join(f"{kind} ROW<{fields}>" for kind, fields in rows.items())
    kinds = {kind: re.findall(r"(\w+) \w+", fields) for kind, fields in rows.items()}
    # Flink joins the side input by event time.
    has_watermark = "\nwatermark:" in file or query == "q13"
    if has_watermark:
        millis = ", ".join(f"{kind}.date_time" for kind in kinds)
        columns += f", event_time AS TO_TIMESTAMP_LTZ(COALESCE({millis}, 0), 3)"
        columns += ", WATERMARK FOR event_time AS event_time - INTERVAL '4' SECOND"

    def value(kind: str, field: str) -> str:
        if field == "date_time" and has_watermark:
            return "event_time"
        return f"TO_TIMESTAMP_LTZ({kind}.{field}, 3)" if field in ("date_time", "expires") else f"{kind}.`{field}`"

    options = {"connector": "kafka", "topic": TOPIC, "format": "json"}
    options |= {"properties.bootstrap.servers": bench.kafka.address, "properties.isolation.level": "read_committed"}
    options |= {"scan.startup.mode": "earliest-offset", "scan.bounded.mode": "latest-offset"}
    script = peers.flink_table("events", columns, options)
    for kind, fields in kinds.items():
        listed = ", ".join(f"{value(kind, field)} AS `{field}`" for field in fields)
        script += f"CREATE VIEW {kind.lower()}s AS SELECT {listed} FROM events WHERE {kind} IS NOT NULL;\n\n"
    return script


def flink_script(bench: Bench, query: str, folder: Path) -> str:
    script = peers.flink_settings(PARTITIONS)
    script += "".join(f"SET '{key}' = '{value}';\n\n" for key, value in FLINK_SETTINGS.items())
    script += flink_events(bench, query)
    if query == "q13":
        side = folder / "side_input.json"
        side.write_text("".join(json.dumps({"key": key, "value": value}) + "\n" for key, value in SIDE_INPUT))
        options: Block = {"connector": "filesystem", "path": side.as_uri(), "format": "json"}
        script += peers.flink_table("side_input", FLINK_SIDE_COLUMNS, options)
    if query == "q10":
        options = {"connector": "iceberg", "catalog-name": query, "catalog-type": "hadoop", "format-version": 2}
        target = peers.flink_table("target", FLINK_Q10_COLUMNS, options | {"warehouse": folder.as_uri()})
        return (
            f"{script}{target.replace(' WITH ', ' PARTITIONED BY (dt, hm) WITH ')}INSERT INTO target {QUERIES[query]}"
        )
    script += f"CREATE VIEW results AS {QUERIES[query]};\n\n"
    return f"{script}CREATE TABLE target WITH ('connector' = 'blackhole') AS SELECT * FROM results"


def run_flink(bench: Bench, query: str, folder: Path) -> Usage:
    """Its clock starts when the job runs."""
    with FlinkJob(flink_script(bench, query, folder), FLINK_JVM) as job:
        assert job.process
        started, spent = time.monotonic(), cpu_seconds(job.process.pid)
        usage = measure_process(job.process, started, job.folder / "log", bench.plan.time_limit)
        ends = dict(re.findall(r"(\S+) has reached stopping offset (\d+)", (job.folder / "log").read_text()))
    expect_all_read(bench, map(int, ends.values()))
    return Usage(usage.seconds, usage.cpu_seconds - spent, usage.megabytes)


def attempt(bench: Bench, query: str, tool: str, run: Run, turn: int) -> Usage | None:
    """None if the run fails, takes too long or leaves events unread, which does not end the benchmark."""
    folder = bench.folder / f"{query}-{tool}{turn}"
    folder.mkdir()
    try:
        return run(bench, query, folder)
    except Exception as error:
        print(f"{query} of {tool} {DID_NOT_FINISH}: {error}", file=sys.stderr, flush=True)
        return None
    finally:
        shutil.rmtree(folder)


@dataclass
class Result:
    query: str
    # The medians, or None for a tool that did not run or did not finish.
    own: Usage | None
    flink: Usage | None

    @property
    def ratio(self) -> float | None:
        return self.flink.cpu_seconds / self.own.cpu_seconds if self.own and self.flink else None


def compare(bench: Bench, query: str) -> Result:
    """The tools take turns. One that does not finish a run has no result, so that luck does not count."""
    plan = bench.plan
    own: list[Usage | None] = []
    flink: list[Usage | None] = []
    for turn in range(max(plan.runs, plan.peer_runs)):
        if turn < plan.runs and all(own):
            own.append(attempt(bench, query, "pipeline", run_pipeline, turn))
        if turn < plan.peer_runs and all(flink):
            flink.append(attempt(bench, query, "Flink", run_flink, turn))
    return Result(query, *(median([*filter(None, runs)]) if runs and all(runs) else None for runs in (own, flink)))


def line(bench: Bench, result: Result) -> str:
    def cells(usage: Usage | None, runs: int) -> list[str]:
        if not usage:
            return [DID_NOT_FINISH if runs else "", "", "", ""]
        rate = f"{bench.plan.rows / usage.cpu_seconds / 1000:,.1f}k"
        return [rate, f"{usage.megabytes:,.0f}", f"{usage.cpu_seconds:.1f}", f"{usage.seconds:.1f}"]

    pairs = zip(cells(result.own, bench.plan.runs), cells(result.flink, bench.plan.peer_runs), strict=True)
    rates, *others = map(" | ".join, pairs)
    ratio = "" if result.ratio is None else f"{result.ratio:.2f}"
    return f"| {result.query} | {rates} | {ratio} | {' | '.join(others)} |"


def summary(bench: Bench, results: list[Result]) -> list[Figure]:
    """Each figure says how many of the queries it covers."""
    ratios = {result.query: result.ratio for result in results if result.ratio is not None}
    memory = {result.query: result.own.megabytes for result in results if result.own}
    figures = []
    if ratios:
        among, slowest = f"of {len(ratios)} of {len(results)} queries", min(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        figures.append(Figure(f"Times Flink's events/CPU-s, the geometric mean {among}", mean, ".2f", "at least 5"))
        figures.append(Figure(f"The lowest ratio {among}, in {slowest}", ratios[slowest], ".2f", "at least 1"))
    elif bench.plan.peer_runs:
        figures.append(Figure("Times Flink's events/CPU-s", None, "", "at least 5"))
    if memory:
        among, largest = f"of {len(memory)} of {len(results)} queries", max(memory, key=memory.__getitem__)
        figures.append(Figure(f"The highest peak MB {among}, in {largest}", memory[largest], ",.0f", "under 512"))
    return figures


def measure(bench: Bench) -> None:
    fill(bench)
    print(HEADING, flush=True)
    results = []
    for query in bench.plan.queries or QUERIES:
        results.append(compare(bench, query))
        print(line(bench, results[-1]), flush=True)
    print_figures(bench, f"Nexmark, {bench.plan.rows:,} events", summary(bench, results))
