"""What a snapshot to local Iceberg does to the latency of the database's other clients, with a limit and without."""

import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from servers import wait_for

from .bench import Bench, Block
from .limited import Figure, catch_up, median_of, print_figures, ratio, repeat
from .postgres import PostgresBench

ROWS_A_SECOND = 50_000
# At a fixed rate pgbench leaves room on the cores, as an application does, and counts the time that a client queues.
TRANSACTIONS_A_SECOND = 300
CLIENTS = 8


@dataclass
class Transaction:
    # In seconds since 1970.
    ended: float
    milliseconds: float


@dataclass
class Load:
    p99: float
    seconds: float


def pgbench(bench: Bench, *options: str) -> list[str | Path]:
    assert isinstance(bench.database, PostgresBench)
    server = bench.database.server
    return [server.bin / "pgbench", *options, server.url()]


def read_transactions(log: Path) -> list[Transaction]:
    # pgbench writes its log in blocks, so the last line may be cut short.
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    transactions = []
    for line in lines:
        _, _, latency, _, seconds, microseconds, *_ = line.split()
        transactions.append(Transaction(int(seconds) + int(microseconds) / 1e6, int(latency) / 1000))
    return transactions


def load_during(bench: Bench, name: str, work: Callable[[], object]) -> Load:
    """Of the transactions that were under way at any time during the work."""
    # Each run starts with no dirty pages, so that one run's writes do not fall in the next.
    bench.database.execute("CHECKPOINT")
    options = [f"--rate={TRANSACTIONS_A_SECOND}", f"--client={CLIENTS}", "--time=86400", "--no-vacuum", "--log"]
    command = pgbench(bench, *options, f"--log-prefix={bench.folder / name}")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        log = bench.folder / f"{name}.{process.pid}"

        def wait_until_logged(moment: float) -> None:
            wait_for(
                lambda: any(each.ended - each.milliseconds / 1000 > moment for each in read_transactions(log)),
                "pgbench to log its transactions",
                bench.plan.time_limit,
            )

        try:
            # The first change of each page after a checkpoint is slower, so pgbench gets a head start.
            wait_until_logged(time.time() + (0 if bench.plan.is_small else 5))
            started = time.time()
            work()
            ended = time.time()
            wait_until_logged(ended)
        finally:
            process.kill()
    during = [each for each in read_transactions(log) if started < each.ended < ended + each.milliseconds / 1000]
    return Load(statistics.quantiles([each.milliseconds for each in during], n=100)[98], ended - started)


def beside_snapshot(bench: Bench, name: str, limit: Block) -> Load:
    blocks: Block = {"source": bench.database.source() | limit, "sink": bench.sink("Iceberg", name)}
    load = load_during(bench, name, lambda: catch_up(bench, name, blocks, bench.plan.rows / ROWS_A_SECOND))
    bench.expect_orders(name)
    return load


def measure(bench: Bench) -> None:
    plan = bench.plan
    scale = 1 if plan.is_small else 10
    seconds_alone = 2 if plan.is_small else 60
    subprocess.run(pgbench(bench, "--initialize", f"--scale={scale}"), check=True, capture_output=True)
    bench.database.fill(plan.rows)
    limit: Block = {"scan.snapshot.rows-per-second": ROWS_A_SECOND}
    alone = repeat(bench, "alone", lambda name: load_during(bench, name, lambda: time.sleep(seconds_alone)))
    limited = repeat(bench, "limited", lambda name: beside_snapshot(bench, name, limit))
    unlimited = repeat(bench, "unlimited", lambda name: beside_snapshot(bench, name, {}))
    base = median_of([load.p99 for load in alone])

    def beside(what: str, loads: list[Load], goal: str) -> list[Figure]:
        p99 = median_of([load.p99 for load in loads])
        return [
            Figure(f"{what}: ms", p99, ".1f"),
            Figure(f"{what}: times the p99 alone", ratio(p99, base), ".2f", goal),
            Figure(f"{what}: the snapshot's seconds", median_of([load.seconds for load in loads]), ".1f"),
        ]

    figures = [
        Figure("Alone: ms", base, ".1f"),
        *beside(f"At {ROWS_A_SECOND:,} rows a second", limited, "at most 1.2"),
        *beside("With no limit", unlimited, ""),
    ]
    title = f"pgbench's p99 at {TRANSACTIONS_A_SECOND} transactions a second, beside a snapshot of {plan.rows:,} rows"
    print_figures(bench, title, figures)
