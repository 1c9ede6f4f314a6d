from pathlib import Path
from typing import Any

import adbc_driver_postgresql.dbapi

from servers import Postgres

from .measure import Usage, copy_to_parquet, measure


class PostgresBench:
    name = "PostgreSQL"
    log_baseline = "pg_recvlogical"
    namespace = "public"

    def __init__(self) -> None:
        self.server = Postgres({"max_wal_size": "8GB", "max_replication_slots": "64"})

    def execute(self, *statements: str) -> None:
        with self.server.connect() as connection:
            for statement in statements:
                connection.execute(statement.encode())

    def totals(self) -> tuple[Any, ...]:
        with self.server.connect() as connection:
            return connection.execute("SELECT count(*), sum(id), sum(amount) FROM orders").fetchall()[0]

    def source(self) -> dict[str, object]:
        address = {"hostname": "127.0.0.1", "port": self.server.port, "username": "postgres", "password": "postgres"}
        return {"type": "postgres", **address, "tables": "postgres.public.orders"}

    def create(self) -> None:
        self.execute(Path(__file__).with_name("postgres.sql").read_text(), "CREATE PUBLICATION peers FOR TABLE orders")

    def fill(self, rows: int) -> None:
        self.execute(f"CALL fill({rows})", "VACUUM ANALYZE orders", "CHECKPOINT")

    def plain_copy(self, file: Path) -> Usage:
        with adbc_driver_postgresql.dbapi.connect(self.server.url()) as connection, connection.cursor() as cursor:
            return copy_to_parquet(lambda: cursor.execute("SELECT * FROM orders").fetch_record_batch(), file)

    def flink_start(self, name: str) -> dict[str, object]:
        """The options with which Flink's job of this name starts from here."""
        self.execute(f"SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')")
        return {"scan.startup.mode": "committed-offset"}

    def churn(self, rows: int, transactions: int, log: Path) -> Usage:
        """Makes the backlog, and returns what reading it costs the server's own client, which decodes nothing."""
        self.execute("SELECT pg_create_logical_replication_slot('baseline', 'pgoutput')")
        self.execute(
            "SET synchronous_commit = off", f"CALL churn({rows}, {transactions})", "VACUUM orders", "CHECKPOINT"
        )
        with self.server.connect() as connection:
            end = connection.execute("SELECT pg_current_wal_flush_lsn()::text").fetchall()[0][0]
        options = ["-o", "proto_version=1", "-o", "publication_names=peers", "--fsync-interval=0"]
        command = ["-d", self.server.url(), "-S", "baseline", "--start", f"--endpos={end}", "-f", "/dev/null", *options]
        return measure([self.server.bin / "pg_recvlogical", *command], log)
