"""A snapshot in which every read has rows of every day partition, to distant Iceberg and to Kafka at once."""

from dataclasses import dataclass

from servers.delay import Request

from .bench import Bench, Block, expect
from .cloud import Cloud, open_cloud
from .growth import await_records
from .limited import Figure, catch_up, median_of, print_figures, repeat
from .measure import Usage


@dataclass
class Snapshot:
    usage: Usage
    data_files: int
    uploads: int
    requests: int


def scatter_orders(bench: Bench) -> int:
    """Gives `orders` a random key and a day that has nothing to do with it. Returns the number of days."""
    days = 5 if bench.plan.is_small else 1095
    bench.database.execute(
        "ALTER TABLE orders DROP CONSTRAINT orders_pkey",
        "ALTER TABLE orders ADD COLUMN uuid uuid PRIMARY KEY DEFAULT gen_random_uuid()",
        f"""ALTER TABLE orders ADD COLUMN due_at timestamp NOT NULL
            DEFAULT timestamp '2023-01-01' + floor(random() * {days}) * interval '1 day'""",
    )
    return days


def partitioned_sink(cloud: Cloud) -> Block:
    return cloud.sink() | {"partition.key": "public.orders:day(due_at)"}


def snapshot(bench: Bench, name: str, rows: int, days: int) -> Snapshot:
    with open_cloud() as cloud:
        usage = catch_up(bench, name, {"sink": [bench.sink("Kafka", name), partitioned_sink(cloud)]})
        await_records(bench, [bench.topic(name)], rows)
        cloud.expect_orders(bench)
        files = [task.file for task in cloud.load("public", "orders").scan().plan_files()]
        expect(len({file.partition[0] for file in files}), days)
        requests = cloud.requests()
        return Snapshot(usage, len(files), requests[Request("PUT", "data file")], requests.total())


def measure(bench: Bench) -> None:
    rows = 5_000 if bench.plan.is_small else 2_000_000
    days = scatter_orders(bench)
    bench.database.fill(rows)
    runs = repeat(bench, "scattered", lambda name: snapshot(bench, name, rows, days))
    figures = [
        Figure("Seconds", median_of([run.usage.seconds for run in runs]), ".1f", "under 60"),
        Figure("Data files in the table", median_of([run.data_files for run in runs]), ",.0f", "under 2,500"),
        Figure("Uploads of data files or their parts", median_of([run.uploads for run in runs]), ",.0f"),
        Figure("All requests", median_of([run.requests for run in runs]), ",.0f"),
        Figure("Peak MB", median_of([run.usage.megabytes for run in runs]), ",.0f", "under 512"),
    ]
    print_figures(bench, f"{rows:,} rows with UUID keys into {days:,} day partitions, beside Kafka", figures)
