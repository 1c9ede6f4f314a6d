"""A snapshot and then a backlog, to each sink, by each tool. Every run has its own slot, topic and table."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import zip_longest
from typing import Protocol

from . import peers
from .bench import Bench, expect
from .measure import Usage


class Run(Protocol):
    def snapshot(self) -> Usage: ...

    def backlog(self, transactions: int) -> Usage: ...


# By sink and tool.
Runs = dict[tuple[str, str], list[Run]]


class PipelineRun:
    def __init__(self, bench: Bench, name: str, sink: str) -> None:
        self.bench, self.name, self.sink, self.offset = bench, name, sink, 0

    def catch_up(self, records: int) -> Usage:
        bench, name = self.bench, self.name
        usage = bench.catch_up(name, sink=bench.sink(self.sink, name))
        if self.sink == "Kafka":
            expect(bench.count_records(bench.topic(name), start=self.offset), records)
            self.offset = bench.end_offset(bench.topic(name))
            return usage
        bench.expect_orders(name)
        return usage

    def snapshot(self) -> Usage:
        return self.catch_up(self.bench.plan.rows)

    def backlog(self, transactions: int) -> Usage:
        return self.catch_up(10 * transactions)


class DebeziumRun:
    def __init__(self, bench: Bench, name: str, cleanup: ExitStack) -> None:
        self.bench, self.topic, self.cleanup = bench, bench.topic(name), cleanup
        self.worker, self.offset = peers.Debezium(bench, name), 0

    def catch_up(self, records: int) -> Usage:
        usage = peers.watch_topic(self.bench, self.worker, self.topic, self.offset, records)
        self.worker.stop()
        expect(self.bench.count_records(self.topic, start=self.offset), records)
        self.offset = self.bench.end_offset(self.topic)
        return usage

    def snapshot(self) -> Usage:
        self.cleanup.enter_context(self.worker).capture()
        return self.catch_up(self.bench.plan.rows)

    def backlog(self, transactions: int) -> Usage:
        self.worker.process = self.worker.spawn(self.worker.command())
        return self.catch_up(10 * transactions)


class FlinkRun:
    """Its backlog is another job, which starts where the log stood after the snapshot."""

    def __init__(self, bench: Bench, name: str, sink: str) -> None:
        self.bench, self.name, self.sink = bench, name, sink

    def copy(self, name: str, start: dict[str, object] | None, rows: int, deletes: int, records: int) -> Usage:
        bench, warehouse = self.bench, self.bench.folder / name
        with peers.flink_copy(bench, name, self.sink, start) as job:
            if self.sink == "Kafka":
                usage = peers.watch_topic(bench, job, bench.topic(name), 0, records)
                expect(bench.count_records(bench.topic(name)), records)
            else:
                usage = peers.watch_table(job, warehouse, rows)
                expect(peers.flink_totals(warehouse), (rows, deletes))
        return usage

    def snapshot(self) -> Usage:
        usage = self.copy(self.name, None, self.bench.plan.rows, 0, self.bench.plan.rows)
        self.start = self.bench.database.flink_start(f"{self.name}_log")
        return usage

    def backlog(self, transactions: int) -> Usage:
        return self.copy(f"{self.name}_log", self.start, 9 * transactions, 5 * transactions, 10 * transactions)


def take_turns(bench: Bench, phase: str, rows: int, runs: Runs, step: Callable[[Run], Usage]) -> None:
    """Every tool's first run, then every tool's second, so that a machine's slow minutes fall on them all."""
    usages: dict[tuple[str, str], list[Usage]] = {key: [] for key in runs}
    for turn in zip_longest(*runs.values()):
        for (sink, tool), run in zip(runs, turn, strict=True):
            if run:
                usages[sink, tool].append(step(run))
                print(f"{phase} to {sink} by {tool}: {usages[sink, tool][-1]}", file=sys.stderr)
    for (sink, tool), each in usages.items():
        bench.report(f"{bench.database.name} {phase} to {sink}", tool, rows, each)


def measure(bench: Bench) -> None:
    plan, database = bench.plan, bench.database
    runs: Runs = {}
    with ExitStack() as cleanup:
        for sink in "Kafka", "Iceberg":
            names = [f"{sink.lower()}{number}" for number in range(max(plan.runs, plan.peer_runs))]
            runs[sink, "pipeline"] = [PipelineRun(bench, name, sink) for name in names[: plan.runs]]
            if sink == "Kafka":
                runs[sink, "Debezium"] = [
                    DebeziumRun(bench, f"dbz_{name}", cleanup) for name in names[: plan.peer_runs]
                ]
            runs[sink, "Flink"] = [FlinkRun(bench, f"flink_{name}", sink) for name in names[: plan.peer_runs]]
        database.fill(plan.rows)
        copies = [database.plain_copy(bench.folder / "plain.parquet") for _ in range(plan.runs)]
        bench.report(f"{database.name} snapshot", "plain copy", plan.rows, copies)
        take_turns(bench, "snapshot", plan.rows, runs, lambda run: run.snapshot())
        transactions = plan.rows // 25
        fetch = database.churn(plan.rows, transactions, bench.folder / "log")
        bench.report(f"{database.name} backlog", database.log_baseline, 10 * transactions, [fetch])
        take_turns(bench, "backlog", 10 * transactions, runs, lambda run: run.backlog(transactions))
