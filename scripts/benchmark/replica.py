"""A snapshot and then a backlog from PostgreSQL into another PostgreSQL server, by each tool."""

import shlex
import time

from servers import Postgres, wait_for

from . import peers
from .bench import Bench, Block, expect
from .measure import Usage, family_cpu_seconds, measure
from .postgres import PostgresBench
from .throughput import Run, Runs, take_turns

TOTALS = "SELECT count(*), sum(id), sum(amount) FROM orders"


class Replica:
    """One tool's database on the target server."""

    def __init__(self, bench: Bench, target: Postgres, name: str) -> None:
        assert isinstance(bench.database, PostgresBench)
        self.bench, self.source, self.target, self.name = bench, bench.database, target, name
        with target.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}".encode())

    def execute(self, statement: str) -> None:
        with self.target.connect(self.name) as connection:
            connection.execute(statement.encode())

    def settle(self) -> None:
        """Checks the rows, and leaves the server no work that the next tool would pay for."""
        with self.target.connect(self.name) as connection:
            expect(connection.execute(TOTALS).fetchall()[0], self.source.totals())
        self.execute("VACUUM ANALYZE orders")
        self.execute("CHECKPOINT")

    def dump_and_restore(self) -> Usage:
        programs = self.target.bin
        dump = [programs / "pg_dump", "--no-publications", "-t", "orders", self.source.server.url()]
        restore = [programs / "psql", "-q", "-v", "ON_ERROR_STOP=1", self.target.url(self.name)]
        script = " | ".join(shlex.join(map(str, command)) for command in (dump, restore))
        usage = measure(["bash", "-o", "pipefail", "-c", script], self.bench.folder / "log")
        self.settle()
        return Usage(usage.seconds, usage.cpu_seconds)

    def last_order(self) -> int:
        with self.target.connect(self.name) as connection:
            return int(connection.execute("SELECT max(id) FROM orders").fetchall()[0][0])


class PipelineRun(Replica):
    def snapshot(self) -> Usage:
        address = {"hostname": "127.0.0.1", "port": self.target.port, "username": "postgres", "password": "postgres"}
        usage = self.bench.catch_up(self.name, sink={"type": "postgres", **address, "database": self.name})
        self.settle()
        return usage

    def backlog(self, transactions: int) -> Usage:
        return self.snapshot()


class SubscriptionRun(Replica):
    """`pg_dump | psql` copies the table, and a subscription on its defaults goes on from there."""

    def snapshot(self) -> Usage:
        usage = self.dump_and_restore()
        # The subscription finds rows by the target's replica identity, and FULL would make it scan the table.
        self.execute("ALTER TABLE orders REPLICA IDENTITY DEFAULT")
        self.execute(
            f"CREATE SUBSCRIPTION {self.name} CONNECTION '{self.source.server.url()}' PUBLICATION peers "
            "WITH (copy_data = false, enabled = false)"
        )
        return usage

    def backlog(self, transactions: int) -> Usage:
        assert self.target.process
        before, last = self.last_order(), self.bench.plan.rows + 5 * transactions
        self.execute(f"ALTER SUBSCRIPTION {self.name} ENABLE")
        wait_for(lambda: self.last_order() > before, "the subscription's first row")
        started, cpu_started = time.monotonic(), family_cpu_seconds(self.target.process.pid)
        with self.target.connect(self.name) as connection:
            while connection.execute("SELECT max(id) FROM orders").fetchall()[0][0] < last:
                time.sleep(0.1)
        usage = Usage(time.monotonic() - started, family_cpu_seconds(self.target.process.pid) - cpu_started)
        self.settle()
        self.execute(f"DROP SUBSCRIPTION {self.name}")
        return usage


class FlinkRun(Replica):
    """Only its backlog is measured. Its JDBC sink upserts in batches, and is at least once."""

    def snapshot(self) -> Usage:
        usage = self.dump_and_restore()
        self.start = self.source.flink_start(self.name)
        return usage

    def backlog(self, transactions: int) -> Usage:
        url = f"jdbc:postgresql://127.0.0.1:{self.target.port}/{self.name}?reWriteBatchedInserts=true"
        target: Block = {"connector": "jdbc", "url": url, "table-name": "orders", "sink.buffer-flush.max-rows": 10_000}
        target |= {"username": "postgres", "password": "postgres"}
        job = peers.flink_job(self.bench, self.name, self.start, target)
        before = self.last_order()
        with job:
            usage = peers.watch(job, lambda: (self.last_order(),) * 2, before + 5 * transactions, before)
        self.settle()
        return usage


def measure_replica(bench: Bench) -> None:
    plan, database = bench.plan, bench.database
    with Postgres({"max_wal_size": "8GB", "wal_level": "replica"}) as target:
        database.fill(plan.rows)
        ours: list[Run] = [PipelineRun(bench, target, f"ours{number}") for number in range(plan.runs)]
        native: list[Run] = [SubscriptionRun(bench, target, f"native{number}") for number in range(plan.runs)]
        flink: list[Run] = [FlinkRun(bench, target, f"flink{number}") for number in range(plan.peer_runs)]

        runs: Runs = {("PostgreSQL", "pipeline"): ours, ("PostgreSQL", "pg_dump and psql"): native}
        take_turns(bench, "snapshot", plan.rows, runs, lambda run: run.snapshot())
        for run in flink:
            run.snapshot()

        transactions = plan.rows // 25
        database.churn(plan.rows, transactions, bench.folder / "log")
        runs = {("PostgreSQL", "pipeline"): ours, ("PostgreSQL", "subscription"): native}
        runs["PostgreSQL", "Flink"] = flink
        take_turns(bench, "backlog", 10 * transactions, runs, lambda run: run.backlog(transactions))
