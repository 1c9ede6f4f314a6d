"""What the options of pgoutput change for the server. A reader that decodes nothing fetches the same log with each."""

import os
import select
import time
from dataclasses import dataclass

import psycopg

from .bench import Bench
from .limited import Figure, print_figures
from .postgres import PostgresBench

# The pipeline pauses for as long in a backlog, since a reader that wakes for each change halves the server's speed.
PAUSE_SECONDS = 0.03
SHORT_READ_BYTES = 16 << 10
# A keepalive has this header, then the position that the server has sent, its clock and a flag.
KEEPALIVE = b"d\0\0\0\x16k"
KEEPALIVE_BYTES = 23
TEXT = "proto_version '1'"
BACKLOG_OPTIONS = {"text": TEXT, "binary": f"{TEXT}, binary 'true'"}
TRANSACTION_OPTIONS = {"spilled": TEXT, "streamed": "proto_version '2', streaming 'on'"}


@dataclass
class Fetch:
    seconds: float
    megabytes: float


def fetch(database: PostgresBench, slot: str, options: str, end: int) -> Fetch:
    with psycopg.connect(database.server.url(), replication="database", autocommit=True) as connection:
        connection.execute("SET wal_sender_timeout = 0")
        command = f"START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options}, publication_names 'peers')"
        started = time.monotonic()
        connection.pgconn.exec_(command.encode())
        socket = connection.pgconn.socket
        tail = b""
        total = 0
        while not (tail.startswith(KEEPALIVE) and int.from_bytes(tail[len(KEEPALIVE) :][:8]) >= end):
            select.select([socket], [], [])
            chunk = os.read(socket, 1 << 20)
            if not chunk:
                raise RuntimeError(f"the server has ended the stream of slot {slot}")
            total += len(chunk)
            tail = (tail + chunk[-KEEPALIVE_BYTES:])[-KEEPALIVE_BYTES:]
            if len(chunk) < SHORT_READ_BYTES:
                time.sleep(PAUSE_SECONDS)
        seconds = time.monotonic() - started
        connection.close()
    return Fetch(seconds, total / 1e6)


def compare(database: PostgresBench, what: str, work: str, options: dict[str, str]) -> list[Figure]:
    database.execute(*(f"SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')" for slot in options))
    database.execute("SET synchronous_commit = off", work, "CHECKPOINT")
    with database.server.connect() as connection:
        end = int(connection.execute("SELECT pg_current_wal_flush_lsn() - '0/0'").fetchall()[0][0])
    figures = []
    for slot, own in options.items():
        fetched = fetch(database, slot, own, end)
        figures.append(Figure(f"{what}, {slot}: seconds", fetched.seconds, ".1f"))
        figures.append(Figure(f"{what}, {slot}: MB", fetched.megabytes, ",.0f"))
    return figures


def measure(bench: Bench) -> None:
    database = bench.database
    assert isinstance(database, PostgresBench)
    rows = bench.plan.rows // 5
    database.execute("ALTER TABLE orders SET (autovacuum_enabled = false)")
    database.fill(rows)
    figures = compare(database, "One transaction", "UPDATE orders SET amount = amount + 1", TRANSACTION_OPTIONS)
    figures += compare(database, "Transactions of ten", f"CALL churn({rows}, {rows // 10})", BACKLOG_OPTIONS)
    print_figures(bench, f"Fetching {rows:,} changes", figures)
