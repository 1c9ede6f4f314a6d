"""A snapshot and then a backlog from PostgreSQL into a Paimon table with a primary key, beside Flink."""

import json
import subprocess
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from servers import FlinkJob
from servers.common import installed

from . import peers
from .bench import Bench, Block, expect
from .measure import Usage
from .throughput import Runs, take_turns

# With `write-only`, neither tool compacts.
OPTIONS = {"bucket": "4", "write-only": "true"}


class PaimonJob(FlinkJob):
    def command(self) -> Sequence[str | Path]:
        command = list(super().command())
        class_path = command.index("-cp") + 1
        command[class_path] = f"{command[class_path]}:{next(installed('paimon').glob('paimon-flink-*.jar'))}"
        return command


class Warehouse:
    """One run's catalog, with its table of orders."""

    def __init__(self, bench: Bench, name: str) -> None:
        self.bench, self.name = bench, name
        self.table = bench.folder / name / "public.db/orders"

    def check(self) -> None:
        """That it has the columns, the options and the rows that every tool's table must have."""
        schema = json.loads((self.table / "schema/schema-0").read_text())
        columns = (f"{field['name']} {field['type'].removesuffix(' NOT NULL')}" for field in schema["fields"])
        expect(", ".join(columns), " ".join(peers.COLUMNS.split()))
        expect((schema["primaryKeys"], {key: schema["options"].get(key) for key in OPTIONS}), (["id"], OPTIONS))
        reader = Path(__file__).with_name("PaimonTotals.java")
        command: list[str | Path] = [installed("java"), "-Xmx2g", "-cp", f"{installed('paimon')}/*", reader]
        read = subprocess.run([*command, self.bench.folder / self.name], capture_output=True, text=True)
        if read.returncode != 0:
            raise RuntimeError(f"Paimon cannot read the table:\n{read.stderr[-3000:]}")
        expect(tuple(map(Decimal, read.stdout.split())), self.bench.database.totals())


class PipelineRun(Warehouse):
    def snapshot(self) -> Usage:
        sink = {"type": "paimon", "catalog.properties.warehouse": self.name}
        sink |= {f"table.properties.{key}": value for key, value in OPTIONS.items()}
        usage = self.bench.catch_up(self.name, sink=sink)
        self.check()
        return usage

    def backlog(self, transactions: int) -> Usage:
        return self.snapshot()


class FlinkRun(Warehouse):
    """Its backlog is another job on the same table, which starts where the log stood after the snapshot."""

    def __init__(self, bench: Bench, name: str, rows: int) -> None:
        super().__init__(bench, name)
        self.rows = rows

    def records(self) -> int:
        """Those that are committed, with old versions and deletes."""
        try:
            latest = (self.table / "snapshot/LATEST").read_text()
            return int(json.loads((self.table / f"snapshot/snapshot-{latest}").read_text())["totalRecordCount"])
        except FileNotFoundError:
            return 0

    def files(self) -> int:
        return len(list(self.table.glob("bucket-*/*")))

    def copy(self, slot: str, start: Block | None, records: int) -> Usage:
        target: Block = {"connector": "paimon", "path": f"file://{self.table}", "auto-create": "true", **OPTIONS}
        old_records, old_files = self.records(), self.files()
        script = peers.flink_script(self.bench, slot, start, target)
        with PaimonJob(script, peers.JVM) as job:
            usage = peers.watch(job, lambda: (self.files() - old_files, self.records() - old_records), records)
        self.check()
        return usage

    def snapshot(self) -> Usage:
        usage = self.copy(self.name, None, self.rows)
        self.start = self.bench.database.flink_start(f"{self.name}_log")
        return usage

    def backlog(self, transactions: int) -> Usage:
        return self.copy(f"{self.name}_log", self.start, 10 * transactions)


def measure(bench: Bench) -> None:
    plan, database = bench.plan, bench.database
    rows = plan.rows * 2 // 5
    runs: Runs = {
        ("Paimon", "pipeline"): [PipelineRun(bench, f"paimon{number}") for number in range(plan.runs)],
        ("Paimon", "Flink"): [FlinkRun(bench, f"flink{number}", rows) for number in range(plan.peer_runs)],
    }
    database.fill(rows)
    take_turns(bench, "snapshot", rows, runs, lambda run: run.snapshot())
    transactions = rows // 25
    fetch = database.churn(rows, transactions, bench.folder / "log")
    bench.report(f"{database.name} backlog", database.log_baseline, 10 * transactions, [fetch])
    take_turns(bench, "backlog", 10 * transactions, runs, lambda run: run.backlog(transactions))
