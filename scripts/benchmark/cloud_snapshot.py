"""A snapshot to distant S3, beside the same one to a local folder, and beside Flink's."""

from pyiceberg.exceptions import NoSuchTableError

from . import peers
from .bench import Bench, expect
from .cloud import Cloud, open_cloud
from .limited import Figure, RunFailed, catch_up, median_of, print_figures, ratio, repeat
from .measure import Usage


def to_folder(bench: Bench, name: str) -> Usage:
    usage = catch_up(bench, name, {"sink": bench.sink("Iceberg", name)})
    bench.expect_orders(name)
    return usage


def to_s3(bench: Bench, name: str) -> Usage:
    with open_cloud() as cloud:
        usage = catch_up(bench, name, {"sink": cloud.sink()})
        cloud.expect_orders(bench)
        return usage


def flink_rows(cloud: Cloud) -> int:
    """By the last snapshot's summary, since pyiceberg cannot read Flink's equality deletes."""
    try:
        head = cloud.load("db", "orders").current_snapshot()
    except NoSuchTableError:
        return 0
    return int(head.summary["total-records"] or 0) if head and head.summary else 0


def flink_to_s3(bench: Bench, name: str) -> Usage:
    with open_cloud() as cloud:

        def progress() -> tuple[int, int]:
            # Flink uploads a file only when it closes it, so its clock starts up to a checkpoint late, in its favour.
            return cloud.s3_proxy.requests().total(), flink_rows(cloud)

        catalog = {"catalog-type": "rest", "io-impl": "org.apache.iceberg.aws.s3.S3FileIO", **cloud.properties()}
        try:
            with peers.flink_copy(bench, name, "Iceberg", None, catalog) as job:
                usage = peers.watch(job, progress, bench.plan.rows, time_limit=bench.plan.time_limit)
        except RuntimeError as error:
            raise RunFailed(error) from error
        expect(flink_rows(cloud), bench.plan.rows)
        return usage


def measure(bench: Bench) -> None:
    plan = bench.plan
    bench.database.fill(plan.rows)

    def rate(usages: list[Usage]) -> float | None:
        return median_of([plan.rows / usage.seconds for usage in usages])

    local = rate(repeat(bench, "local", lambda name: to_folder(bench, name)))
    distant = rate(repeat(bench, "distant", lambda name: to_s3(bench, name)))
    figures = [
        Figure("To a local folder: rows/s", local, ",.0f"),
        Figure("To S3: rows/s", distant, ",.0f"),
        Figure("To S3: share of the local rate", ratio(distant, local), ".0%", "at least 70%"),
    ]
    if plan.peer_runs:
        flink = rate(repeat(bench, "flink", lambda name: flink_to_s3(bench, name), plan.peer_runs))
        figures.append(Figure("Flink to S3: rows/s", flink, ",.0f"))
        figures.append(Figure("To S3: times Flink's rate", ratio(distant, flink), ".1f", "at least 5"))
    print_figures(bench, f"A snapshot of {plan.rows:,} rows to Iceberg", figures)
