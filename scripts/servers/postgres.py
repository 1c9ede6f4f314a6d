import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psycopg

from .common import Server, installed


class Postgres(Server):
    """It has a superuser `postgres` with password `postgres`, and logins use SCRAM."""

    stop_signal = signal.SIGQUIT

    def __init__(self, settings: dict[str, str] | None = None, tool: str = "postgres") -> None:
        self.bin = installed(tool).resolve()
        # PostgreSQL refuses to run as root.
        super().__init__(unprivileged=True)
        self.settings = {"wal_level": "logical", **(settings or {})}

    def initialize(self) -> None:
        (self.folder / "password").write_text("postgres")
        self.own(self.folder / "password")
        login = ["--username=postgres", "--pwfile=password", "--auth=scram-sha-256"]
        self.run([self.bin / "initdb", "-D", "data", "--no-sync", "--encoding=UTF8", "--locale=C", *login])

    def command(self) -> Sequence[str | Path]:
        address = {"listen_addresses": "127.0.0.1", "port": str(self.port), "unix_socket_directories": ""}
        settings = [f"--{name}={value}" for name, value in (address | self.settings).items()]
        return [self.bin / "postgres", "-D", "data", *settings]

    def is_ready(self) -> bool:
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres:postgres@127.0.0.1:{self.port}/{database}"

    def connect(self, database: str = "postgres") -> psycopg.Connection[tuple[Any, ...]]:
        return psycopg.connect(self.url(database), autocommit=True, prepare_threshold=None)
