"""One changed row in each of many tables, from the source's commit until a distant catalog has them all."""

import time
from collections import Counter
from dataclasses import dataclass

from servers.delay import Request

from .bench import Bench, Block
from .cloud import Cloud, open_cloud
from .limited import Figure, Running, may_not_finish, median_of, print_figures

ROWS = 100
# Reading the tables would take the cores from the pipeline, so it waits until the catalog has been quiet this long.
QUIET_SECONDS = 2
SETTINGS: Block = {"checkpoint.interval": "1s"}


@dataclass
class Commit:
    seconds: float
    requests: Counter[Request]


class Tables:
    """The first row of each table has a `version`, and each commit raises them all."""

    def __init__(self, bench: Bench, cloud: Cloud, count: int) -> None:
        self.bench = bench
        self.cloud = cloud
        self.names = [f"t{number}" for number in range(count)]
        self.version = 0
        for name in self.names:
            bench.database.execute(
                f"CREATE TABLE {name} (id int PRIMARY KEY, version int NOT NULL, note text)",
                f"INSERT INTO {name} SELECT n, 0, md5(n::text) FROM generate_series(1, {ROWS}) n",
            )

    def is_current(self, metadata_file: str) -> bool:
        rows = self.cloud.load_version(metadata_file).scan(selected_fields=("id", "version")).to_arrow()
        found = sorted((row["id"], row["version"]) for row in rows.to_pylist())
        return found == [(1, self.version), *((key, 0) for key in range(2, ROWS + 1))]

    def wait_until_current(self, run: Running, before: dict[str, str]) -> float:
        """Returns when the last table became current. Other commits, such as a compaction, do not stop the clock."""
        latest = dict(before)
        # For each table that is not known to be current: its unread metadata files, and when each appeared.
        unread: dict[str, dict[str, float]] = {name: {} for name in self.names}
        arrivals: list[float] = []
        last_change = time.monotonic()

        def are_all_current() -> bool:
            nonlocal last_change
            for name, file in self.cloud.metadata_files().items():
                if name in unread and file != latest.get(name):
                    latest[name] = file
                    last_change = unread[name][file] = time.monotonic()
            if not all(unread.values()) or time.monotonic() < last_change + QUIET_SECONDS:
                return False
            for name, files in list(unread.items()):
                arrival = next((seen for file, seen in files.items() if self.is_current(file)), None)
                files.clear()
                if arrival is not None:
                    arrivals.append(arrival)
                    del unread[name]
            return not unread

        run.wait_for(are_all_current, "the catalog to have every table's rows")
        return max(arrivals)

    def commit(self, run: Running) -> Commit:
        self.version += 1
        files = self.cloud.metadata_files()
        requests = self.cloud.requests()
        updates = "".join(f"UPDATE {name} SET version = {self.version} WHERE id = 1;" for name in self.names)
        # PostgreSQL runs the statements of one query in one transaction.
        self.bench.database.execute(updates)
        committed = time.monotonic()
        return Commit(self.wait_until_current(run, files) - committed, self.cloud.requests() - requests)


def commit_figures(what: str, commits: list[Commit], tables: int) -> list[Figure]:
    return [
        Figure(f"{what}: seconds", median_of([commit.seconds for commit in commits]), ".1f", "under 5"),
        Figure(f"{what}: requests a table", median_of([each.requests.total() / tables for each in commits]), ".1f"),
    ]


def measure(bench: Bench) -> None:
    count = 4 if bench.plan.is_small else 200
    source = bench.database.source() | {"tables": r"postgres.public.t\d+"}
    start_seconds: float | None = None
    restart_seconds: float | None = None
    first: list[Commit] = []
    later: list[Commit] = []
    after_restart: list[Commit] = []
    with may_not_finish(bench, "cloud-tables"), open_cloud() as cloud:
        tables = Tables(bench, cloud, count)
        blocks: Block = {"source": source, "sink": cloud.sink()}
        with Running(bench, "tables", blocks, SETTINGS) as run:
            run.wait_until_streaming()
            start_seconds = tables.wait_until_current(run, {}) - run.started
            first = [tables.commit(run)]
            later = [tables.commit(run) for _ in range(bench.plan.runs)]
        with Running(bench, "tables", blocks, SETTINGS) as run:
            run.wait_until_streaming()
            restart_seconds = time.monotonic() - run.started
            after_restart = [tables.commit(run)]
    figures = [
        Figure("The first start, until the catalog has every row: seconds", start_seconds, ".1f"),
        *commit_figures("The first commit", first, count),
        *commit_figures("A later commit", later, count),
        Figure("A restart, until it follows the log: seconds", restart_seconds, ".1f"),
        *commit_figures("The first commit after the restart", after_restart, count),
    ]
    requests = sum((commit.requests for commit in later), Counter[Request]())
    for request, total in sorted(requests.items()):
        figures.append(Figure(f"A later commit: {request.method} {request.kind}", total / len(later) / count, ".2f"))
    print_figures(bench, f"One changed row in each of {count} tables", figures)
