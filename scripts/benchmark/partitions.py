"""What it costs when a partitioned table loses one partition and gains another, beside the cost of its full copy."""

import json
import sqlite3
import statistics
import subprocess
import sys
import time
import urllib.request
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from servers import free_port, wait_for
from warehouse import open_catalog

from .bench import Bench, expect, totals
from .measure import Usage, median
from .postgres import PostgresBench

PARTITIONS = 100
POLL_SECONDS = 0.01
# Entries of an index are counted, and not the rows fetched through it, so that a scan of the index alone counts too.
ROWS_READ = """
    SELECT t.relname, t.seq_tup_read + coalesce(sum(i.idx_tup_read), 0)
    FROM pg_stat_user_tables t LEFT JOIN pg_stat_user_indexes i USING (relid) GROUP BY t.relname, t.seq_tup_read"""
OTHER_SESSIONS = """
    SELECT pid FROM pg_stat_activity
    WHERE backend_type IN ('client backend', 'walsender', 'parallel worker') AND pid <> pg_backend_pid()"""


@dataclass
class Swap:
    """The times count from the DROP."""

    noticed_seconds: float
    right_seconds: float
    rows_read: int


def bounds(number: int, size: int) -> str:
    return f"FOR VALUES FROM ({number * size + 1}) TO ({(number + 1) * size + 1})"


def create(database: PostgresBench, size: int, spares: int) -> None:
    """The table `orders` in partitions by its key, and filled tables that can be attached after the last one."""
    numbers = range(PARTITIONS + spares)
    database.execute(
        "ALTER TABLE orders RENAME TO template",
        "CREATE TABLE orders (LIKE template INCLUDING ALL) PARTITION BY RANGE (id)",
        *(f"CREATE TABLE part{number} PARTITION OF orders {bounds(number, size)}" for number in numbers),
    )
    database.fill(len(numbers) * size)
    for number in numbers[PARTITIONS:]:
        # Without the constraint ATTACH would itself scan the table, and that read would count as the pipeline's.
        database.execute(
            f"ALTER TABLE orders DETACH PARTITION part{number}",
            f"ALTER TABLE part{number} ADD CHECK (id >= {number * size + 1} AND id < {(number + 1) * size + 1})",
        )


def rows_read(database: PostgresBench) -> dict[str, int]:
    """By table. A session may keep its counts to itself until it ends."""
    with database.server.connect() as connection:
        wait_for(lambda: not connection.execute(OTHER_SESSIONS).fetchall(), "the other sessions to end")
        return {table: int(count) for table, count in connection.execute(ROWS_READ)}


def is_streaming(port: int) -> bool:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/status.json") as reply:
            status = json.load(reply)
    except OSError:
        return False
    return bool(status["phase"] == "streaming" and status["checkpoint"])


def swap(bench: Bench, database: PostgresBench, name: str, number: int, size: int) -> Swap:
    port, log, new = free_port(), bench.folder / "log", PARTITIONS + number
    command = bench.command(name, sink=bench.sink("Iceberg", name), pipeline={"http.listen": port})
    before = rows_read(database)
    with (
        open_catalog(bench.folder / name) as catalog,
        closing(sqlite3.connect(bench.folder / name / "catalog.db")) as pointers,
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as run,
    ):

        def has_changed() -> bool:
            """Only the metadata file is read while the clock runs. pyiceberg would take a core from the pipeline."""
            if run.poll() is not None:
                raise RuntimeError(f"a run failed:\n{log.read_text()[-3000:]}")
            [(location,)] = pointers.execute("SELECT metadata_location FROM iceberg_tables").fetchall()
            metadata = json.loads(Path(location.removeprefix("file://")).read_bytes())
            [head] = (each for each in metadata["snapshots"] if each["snapshot-id"] == metadata["current-snapshot-id"])
            live = int(head["summary"]["total-records"]) - int(head["summary"]["total-position-deletes"])
            return bool(head["snapshot-id"] != copied and live == PARTITIONS * size)

        def has_noticed() -> bool:
            return " again, because" in log.read_text() or run.poll() is not None

        try:
            copied = catalog.load_table((database.namespace, "orders")).metadata.current_snapshot_id
            wait_for(lambda: is_streaming(port), "the run to follow the log")
            # The run has only just read the catalog, so the wait for its next look is about as long as it can be.
            with database.server.connect() as connection:
                started = time.monotonic()
                connection.execute(f"DROP TABLE part{number}".encode())
                connection.execute(f"ALTER TABLE orders ATTACH PARTITION part{new} {bounds(new, size)}".encode())
            wait_for(has_noticed, "the run to notice", interval=POLL_SECONDS)
            noticed = time.monotonic() - started
            wait_for(has_changed, "Iceberg to follow the partitions", 600, POLL_SECONDS)
            seconds = time.monotonic() - started
            table = catalog.load_table((database.namespace, "orders"))
        finally:
            run.terminate()
    expect(run.returncode, 0)
    read = sum(count - before[part] for part, count in rows_read(database).items())
    if read < size:
        raise RuntimeError(f"the server's statistics show {read} rows read, but the new partition has {size}")
    expect(totals(table), database.totals())
    return Swap(noticed, seconds, read)


def measure(bench: Bench) -> None:
    database, size = bench.database, bench.plan.rows // PARTITIONS
    assert isinstance(database, PostgresBench)
    create(database, size, bench.plan.runs)
    rows, copies, swaps = PARTITIONS * size, list[Usage](), list[Swap]()
    for number in range(bench.plan.runs):
        name = f"parts{number}"
        copies.append(bench.catch_up(name, sink=bench.sink("Iceberg", name)))
        bench.expect_orders(name)
        swaps.append(swap(bench, database, name, number, size))
        database.execute(f"SELECT pg_drop_replication_slot('{name}')")
        print(f"full copy: {copies[-1]}; {swaps[-1]}", file=sys.stderr)
    bench.report(f"PostgreSQL snapshot to Iceberg, {PARTITIONS} partitions", "pipeline", rows, copies)
    right = statistics.median(each.right_seconds for each in swaps)
    read = statistics.median(each.rows_read for each in swaps)
    work = statistics.median(each.right_seconds - each.noticed_seconds for each in swaps)
    copy = median(copies).seconds
    print(
        "\n| One partition dropped and one attached | Measured | Of the copy or the table | Goal |\n|---|--:|--:|--:|",
        f"| Seconds until Iceberg is right | {right:.2f} | {right / copy:.1%} | under 5% |",
        f"| Of those, after the pipeline has noticed | {work:.2f} | {work / copy:.1%} | |",
        f"| Rows that the server read | {read:,.0f} | {read / rows:.1%} | under 5% |",
        sep="\n",
        flush=True,
    )
