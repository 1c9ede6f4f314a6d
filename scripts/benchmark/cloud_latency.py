"""Kafka's p99 alone, beside a distant Iceberg table with scattered partitions, and while its catalog is down."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from servers import DelayProxy

from .bench import Bench, Block
from .cloud import open_cloud
from .cloud_partitions import partitioned_sink, scatter_orders
from .growth import await_records
from .latency import TRANSACTIONS_A_SECOND, percentiles
from .limited import Figure, Running, catch_up, median_of, print_figures, ratio, repeat


@dataclass
class Timing:
    """The load lasts two intervals and its first third is not counted, so a commit always falls in what is."""

    # This is Iceberg's `commit.interval`, and also how long the catalog is down.
    interval_seconds: int

    @property
    def transactions(self) -> int:
        return 2 * self.interval_seconds * TRANSACTIONS_A_SECOND

    @property
    def uncounted_seconds(self) -> float:
        return 2 * self.interval_seconds / 3


@contextmanager
def outage(proxy: DelayProxy, timing: Timing) -> Iterator[None]:
    """It starts when the counting does, and ends early enough that the recovery is counted too."""
    timers = [
        threading.Timer(timing.uncounted_seconds, proxy.refuse),
        threading.Timer(timing.uncounted_seconds + timing.interval_seconds, proxy.accept),
    ]
    for timer in timers:
        timer.start()
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
            timer.join()


def own_pace(bench: Bench, timing: Timing) -> Block:
    """The key that gives a sink its own interval, or nothing for a binary that does not know it."""
    pace: Block = {"commit.interval": f"{timing.interval_seconds}s"}
    binary, _, file = bench.command("pace", sink=[bench.sink("Kafka", "pace"), bench.sink("Iceberg", "pace") | pace])
    check = subprocess.run([binary, "validate", file], capture_output=True, text=True, timeout=bench.plan.time_limit)
    return {} if check.returncode != 0 and "commit.interval" in check.stdout + check.stderr else pace


def p99(bench: Bench, name: str, timing: Timing, others: list[Block], fault: AbstractContextManager[None]) -> float:
    bench.database.execute("TRUNCATE orders")
    source = bench.database.source() | {"scan.startup.mode": "latest-offset"}
    blocks: Block = {"source": source, "sink": [bench.sink("Kafka", name), *others]}
    catch_up(bench, name, blocks)
    with Running(bench, name, blocks) as run:
        run.wait_until_streaming()
        with fault:
            _, milliseconds = percentiles(bench, name, timing.transactions)
    # A sink with an interval of its own may still lack the last rows.
    catch_up(bench, name, blocks)
    await_records(bench, [bench.topic(name)], 10 * timing.transactions)
    return milliseconds


def p99_beside_iceberg(bench: Bench, name: str, timing: Timing, pace: Block, has_outage: bool) -> float:
    with open_cloud() as cloud:
        fault = outage(cloud.catalog_proxy, timing) if has_outage else nullcontext()
        milliseconds = p99(bench, name, timing, [partitioned_sink(cloud) | pace], fault)
        cloud.expect_orders(bench)
        return milliseconds


def measure(bench: Bench) -> None:
    timing = Timing(3 if bench.plan.is_small else 60)
    days = scatter_orders(bench)
    pace = own_pace(bench, timing)
    alone = median_of(repeat(bench, "alone", lambda name: p99(bench, name, timing, [], nullcontext())))
    beside = median_of(repeat(bench, "beside", lambda name: p99_beside_iceberg(bench, name, timing, pace, False)))
    down = median_of(repeat(bench, "down", lambda name: p99_beside_iceberg(bench, name, timing, pace, True)))
    figures = [Figure("Alone: ms", alone, ",.0f")]
    for what, value in ("Beside Iceberg", beside), (f"With the catalog down for {timing.interval_seconds} s", down):
        figures.append(Figure(f"{what}: ms", value, ",.0f"))
        figures.append(Figure(f"{what}: times the p99 alone", ratio(value, alone), ".2f", "at most 1.5"))
    interval = f"`commit.interval: {pace['commit.interval']}`" if pace else "no `commit.interval`"
    print_figures(bench, f"Kafka's p99; Iceberg has {days:,} day partitions and {interval}", figures)
