from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pymysql
from pymysql.constants import CLIENT

from .common import Server, installed


class Mysql(Server):
    """MySQL with GTIDs, or with `tool="mariadb"` MariaDB. User `root` has no password."""

    def __init__(self, settings: dict[str, str] | None = None, tool: str = "mysql") -> None:
        self.base, self.is_mariadb = installed(tool).resolve(), tool == "mariadb"
        super().__init__()
        own = {"log-bin": "binlog", "binlog-format": "ROW"} if self.is_mariadb else {"mysqlx": "OFF"}
        gtids = {} if self.is_mariadb else {"gtid-mode": "ON", "enforce-gtid-consistency": "ON"}
        self.settings = {"server-id": str(self.port), "binlog-row-metadata": "FULL", **own, **gtids, **(settings or {})}
        # `--user` matters only to root, whom the server refuses unless it is named.
        self.paths = ["--no-defaults", f"--basedir={self.base}", f"--datadir={self.folder}/data", "--user=root"]
        # A server that starts removes the temporary tables that it finds, whoever made them.
        self.paths.append(f"--tmpdir={self.folder}")

    def program(self, name: str) -> list[str | Path]:
        # MariaDB is unpacked from Debian's packages, with the libraries that it needs.
        libraries = ":".join(str(folder) for folder in self.base.glob("lib/*-linux-gnu"))
        return ["env", f"LD_LIBRARY_PATH={libraries}", self.base / name] if self.is_mariadb else [self.base / name]

    def initialize(self) -> None:
        if self.is_mariadb:
            options = ["--auth-root-authentication-method=normal", "--skip-test-db"]
            self.run([*self.program("bin/mariadb-install-db"), *self.paths, *options])
        else:
            self.run([*self.program("bin/mysqld"), *self.paths, "--initialize-insecure"])

    def command(self) -> Sequence[str | Path]:
        address = {"bind-address": "127.0.0.1", "port": str(self.port), "socket": f"{self.folder}/socket"}
        settings = [f"--{name}={value}" for name, value in (address | self.settings).items()]
        return [*self.program("sbin/mariadbd" if self.is_mariadb else "bin/mysqld"), *self.paths, *settings]

    def is_ready(self) -> bool:
        try:
            self.connect().close()
        except pymysql.OperationalError:
            return False
        return True

    def connect(self, database: str | None = None) -> "pymysql.Connection[Any]":
        login: dict[str, Any] = {"unix_socket": f"{self.folder}/socket", "user": "root", "database": database}
        return pymysql.connect(**login, autocommit=True, client_flag=CLIENT.MULTI_STATEMENTS)
