"""Measures a release build beside its peers and baselines, on Linux. A run counts only if its output is complete.

docs/benchmarks.md says what each workload is.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmark import (
    cascades,
    cloud_latency,
    cloud_partitions,
    cloud_snapshot,
    cloud_tables,
    comparison,
    growth,
    latency,
    many_tables,
    mongodb,
    nested,
    nexmark,
    paimon,
    partitions,
    pgoutput,
    rules,
    search,
    table_join,
    throttled_snapshot,
    throughput,
    window,
)
from benchmark.bench import Bench, Plan
from benchmark.measure import HEADING, Row
from benchmark.mysql import MysqlBench
from benchmark.postgres import PostgresBench
from benchmark.replica import measure_replica
from benchmark.upkeep import measure_upkeep
from servers import ROOT, Kafka

ROWS, TIME_LIMIT = 5_000_000, 300
WORKLOADS: dict[str, Callable[[Bench], None]] = {
    "postgres": throughput.measure,
    "mysql": throughput.measure,
    "mongodb": mongodb.measure,
    "paimon": paimon.measure,
    "replica": measure_replica,
    "search": search.measure,
    "window": window.measure,
    "nested": nested.measure,
    "nexmark": nexmark.measure,
    "table-join": table_join.measure,
    "latency": latency.measure,
    "restart": latency.measure_restart,
    "transform": rules.measure_transform,
    "keys": rules.measure_keys,
    "growth": growth.measure,
    "idle": growth.measure_idle,
    "upkeep": measure_upkeep,
    "partitions": partitions.measure,
    "pgoutput": pgoutput.measure,
    "cascades": cascades.measure,
    "cloud-tables": cloud_tables.measure,
    "cloud-partitions": cloud_partitions.measure,
    "cloud-latency": cloud_latency.measure,
    "cloud-snapshot": cloud_snapshot.measure,
    "many-tables": many_tables.measure,
    "throttled-snapshot": throttled_snapshot.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--rows", type=int, help=f"by default {ROWS:,}, and for nexmark {nexmark.EVENTS:,}")
    parser.add_argument("--child-rows", type=int, default=400_000, help="for cascades; half of them are changed")
    parser.add_argument("--runs", type=int, default=3, help="of which the median counts")
    parser.add_argument("--peer-runs", type=int, help="if other than --runs; 0 leaves the peers out")
    parser.add_argument("--chart", action="store_true", help="draw docs/benchmarks.svg")
    parser.add_argument(
        "--small", action="store_true", help="one run with few rows and tables and no peers, to try a workload"
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help=f"for each step of cloud-*, many-tables and throttled-snapshot ({TIME_LIMIT}), "
        f"and each run of nexmark ({nexmark.TIME_LIMIT})",
    )
    parser.add_argument(
        "--queries", nargs="+", choices=nexmark.QUERIES, default=[], metavar="QUERY", help="for nexmark, such as q0 q5"
    )
    if parser.parse_args().small:
        parser.set_defaults(rows=50_000, child_rows=4_000, runs=1, peer_runs=0)
    given = parser.parse_args()
    peer_runs = given.runs if given.peer_runs is None else given.peer_runs
    rows: list[Row] = []
    print(HEADING)
    for name in given.workloads or WORKLOADS:
        size, time_limit = (nexmark.EVENTS, nexmark.TIME_LIMIT) if name == "nexmark" else (ROWS, TIME_LIMIT)
        plan = Plan(
            given.binary.resolve(),
            given.rows or size,
            given.child_rows,
            given.runs,
            peer_runs,
            given.small,
            given.time_limit or time_limit,
            given.queries,
        )
        database = MysqlBench() if name in ("mysql", "cascades") else PostgresBench()
        with database.server, Kafka(java_options=["-Xmx1g"]) as kafka, tempfile.TemporaryDirectory() as folder:
            database.create()
            WORKLOADS[name](Bench(plan, database, kafka, Path(folder), rows))
    if pairs := comparison.beside_fastest_peer(rows):
        print(f"\n{comparison.table(pairs)}")
        if given.chart:
            (ROOT / "docs/benchmarks.svg").write_text(comparison.chart(pairs))


if __name__ == "__main__":
    main()
