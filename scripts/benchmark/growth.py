"""Ten times as much of one thing at a time, to Kafka and Iceberg at once; and a pipeline with nothing to do."""

import subprocess
import time
from dataclasses import dataclass, replace

from servers.common import wait_for

from .bench import Bench, Block, expect
from .measure import cpu_seconds


@dataclass
class Shape:
    rows: int
    tables: int = 1
    columns: int = 3
    # Of each column, in digests of 32 characters.
    width: int = 1
    # The rows come in one transaction, and not in the snapshot.
    is_logged: bool = False
    memory: str = "512MB"


def cases(rows: int) -> dict[str, Shape]:
    few = Shape(rows // 25)
    shapes = {f"{times * few.rows:,} rows": replace(few, rows=times * few.rows) for times in (1, 10)}
    shapes |= {f"{tables:,} tables": Shape(100, tables=tables) for tables in (100, 1000)}
    shapes |= {f"{columns} columns": Shape(rows // 100, columns=columns) for columns in (20, 200)}
    shapes |= {f"Rows of {kb} KB": Shape(rows // 2500, columns=1, width=32 * kb) for kb in (20, 200)}
    for times in 1, 10:
        shapes[f"One transaction of {times * few.rows:,}"] = replace(few, rows=times * few.rows, is_logged=True)
    return shapes | {f"{10 * few.rows:,} rows with `memory: 320MB`": replace(few, rows=10 * few.rows, memory="320MB")}


def await_records(bench: Bench, topics: list[str], records: int) -> None:
    """The broker answers a commit before it has marked each partition, which takes a while for a thousand."""

    def count_if_complete() -> int:
        found = bench.count_records(*topics)
        return found if found >= records else 0

    expect(wait_for(count_if_complete, f"{records:,} committed records", 60), records)


def measure(bench: Bench) -> None:
    for number, (work, shape) in enumerate(cases(bench.plan.rows).items()):
        name, tables = f"case{number}", [f"t{number}_{n}" for n in range(shape.tables)]
        columns = "".join(f", c{n} text" for n in range(shape.columns))
        # PostgreSQL would move each value of a row over 2 KB to its TOAST table, and look each up on its own.
        definition = f"(id int PRIMARY KEY{columns}) WITH (toast_tuple_target = 8160)"
        bench.database.execute(*(f"CREATE TABLE {table} {definition}" for table in tables))
        blocks: Block = {"source": bench.database.source() | {"tables": rf"postgres.public.t{number}_\d+"}}
        blocks |= {
            "sink": [bench.sink(kind, name) for kind in ("Kafka", "Iceberg")],
            "pipeline": {"memory": shape.memory},
        }
        if shape.is_logged:
            bench.catch_up(name, **blocks)
        values = f", repeat(digest, {shape.width})" * shape.columns
        select = f"SELECT n{values} FROM generate_series(1, {shape.rows}) n, md5(n::text) digest"
        bench.database.execute(*(f"INSERT INTO {table} {select}" for table in tables), "CHECKPOINT")
        usage = bench.catch_up(name, **blocks)
        await_records(bench, [bench.topic(name, table) for table in tables], shape.rows * shape.tables)
        expect(sum(bench.count_rows(name, "public", table) for table in tables), shape.rows * shape.tables)
        bench.database.execute(f"SELECT pg_drop_replication_slot('{name}')")
        bench.report(work, "pipeline", shape.rows * shape.tables, [usage])


def measure_idle(bench: Bench) -> None:
    bench.database.fill(100)
    sinks = [bench.sink(kind, "idle") for kind in ("Kafka", "Iceberg")]
    bench.catch_up("idle", sink=sinks)
    table = {"name": "orders", "topic": bench.topic("idle"), "format": "debezium-json", "columns": "id BIGINT"}
    commands = {
        "PostgreSQL to Kafka and Iceberg": bench.command("idle", sink=sinks),
        "Kafka to Kafka": bench.command("relay", source=bench.topics | {"tables": [table]}, sink=bench.topics),
    }
    runs = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands.values()]
    time.sleep(8)
    before = [cpu_seconds(run.pid) for run in runs]
    time.sleep(30)
    for work, run, spent in zip(commands, runs, before, strict=True):
        print(f"\nIdle, {work}: {100 * (cpu_seconds(run.pid) - spent) / 30:.2f}% of a core", flush=True)
        run.terminate()
        expect(run.wait(), 0)
