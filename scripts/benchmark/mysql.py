from pathlib import Path
from typing import Any

import connectorx

from servers import Mysql

from .measure import Usage, copy_to_parquet, measure


class MysqlBench:
    name = "MySQL"
    log_baseline = "mysqlbinlog"
    namespace = "shop"

    def __init__(self) -> None:
        # The last two only make loading quicker.
        settings = {"innodb-buffer-pool-size": "2G", "sync-binlog": "0", "innodb-flush-log-at-trx-commit": "0"}
        self.server = Mysql(settings)

    def execute(self, *statements: str) -> tuple[Any, ...]:
        """Returns the last statement's first row."""
        with self.server.connect() as connection, connection.cursor() as cursor:
            for statement in ("CREATE DATABASE IF NOT EXISTS shop", "USE shop", *statements):
                cursor.execute(statement)
                row = cursor.fetchone()
                while cursor.nextset():
                    pass
        return tuple(row or ())

    def totals(self) -> tuple[Any, ...]:
        return self.execute("SELECT count(*), sum(id), sum(amount) FROM orders")

    def source(self) -> dict[str, object]:
        # The baselines use no TLS either.
        address = {"hostname": "127.0.0.1", "port": self.server.port, "username": "root", "ssl.mode": "disable"}
        return {"type": "mysql", **address, "tables": "shop.orders"}

    def create(self) -> None:
        self.execute(Path(__file__).with_name("mysql.sql").read_text())

    def fill(self, rows: int) -> None:
        self.execute(f"CALL fill({rows})", "ANALYZE TABLE orders", "FLUSH BINARY LOGS")

    def plain_copy(self, file: Path) -> Usage:
        url, query = f"mysql://root@127.0.0.1:{self.server.port}/shop", "SELECT * FROM orders"
        return copy_to_parquet(
            lambda: connectorx.read_sql(url, query, return_type="arrow_stream", batch_size=65536), file
        )

    def flink_start(self, name: str) -> dict[str, object]:
        """The options with which Flink's job starts from here."""
        file, offset, *_ = self.execute("SHOW BINARY LOG STATUS")
        place = {"scan.startup.specific-offset.file": file, "scan.startup.specific-offset.pos": offset}
        return {"scan.startup.mode": "specific-offset", **place}

    def churn(self, rows: int, transactions: int, log: Path) -> Usage:
        """Makes the backlog, and returns what fetching it costs the server's own client, which decodes nothing."""
        first_file = self.execute("SHOW BINARY LOG STATUS")[0]
        self.execute(f"CALL churn({rows}, {transactions})")
        login = [
            "--no-defaults",
            "--host=127.0.0.1",
            f"--port={self.server.port}",
            "--user=root",
            "--ssl-mode=DISABLED",
        ]
        fetch = ["--read-from-remote-server", "--raw", "--to-last-log", f"--result-file={log.parent}/", first_file]
        return measure([self.server.base / "bin/mysqlbinlog", *login, *fetch], log)
