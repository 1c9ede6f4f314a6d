"""The kinds of database that a test can run against."""

import pytest

from servers import Mysql, Postgres

from .mysql import MysqlDatabase
from .postgres import PostgresDatabase

# With defaults that would change how values are spelt, if the pipeline relied on them.
POSTGRES = {"fsync": "off", "timezone": "Asia/Kathmandu", "bytea_output": "escape", "extra_float_digits": "-3"}
MYSQL = {"sync-binlog": "0", "innodb-flush-log-at-trx-commit": "2", "default-time-zone": "+09:00"}
WITHOUT_GTIDS = {"gtid-mode": "OFF", "enforce-gtid-consistency": "OFF"}


def new_server(kind, settings):
    if kind.startswith("postgres"):
        return Postgres(POSTGRES | settings, kind)
    return Mysql(MYSQL | (WITHOUT_GTIDS if kind == "mysql-no-gtids" else {}) | settings, kind.removesuffix("-no-gtids"))


def database_on(server, name):
    return PostgresDatabase(server, name) if isinstance(server, Postgres) else MysqlDatabase(server, name)


def heavy(*values):
    """One set of a test's parameters that is left to `make test-all`, so that `make test` fits CI's time."""
    return pytest.param(*values, marks=pytest.mark.heavy)


def on(*kinds):
    """Runs a test on these kinds of database. Those that `make test` does not install are always heavy."""
    kinds = [heavy(kind) if isinstance(kind, str) and kind not in ("postgres", "mysql") else kind for kind in kinds]
    return pytest.mark.parametrize("db", kinds, indirect=True)


def between(*pairs):
    """Runs a test from each kind of `db` to a kind of `replica`. A pair is written as `postgres>mysql`."""
    cases = []
    for pair in pairs:
        kinds = pair.removeprefix("heavy ").split(">")
        is_heavy = pair.startswith("heavy ") or not set(kinds) <= {"postgres", "mysql"}
        cases.append(heavy(*kinds) if is_heavy else kinds)
    return pytest.mark.parametrize(("db", "replica"), cases, indirect=True)


EVERY_POSTGRES = ["postgres", "postgres-14", "postgres-17", "postgres-18"]
EVERY_MYSQL = ["mysql", "mysql-no-gtids", "mariadb"]

on_every_postgres = on(*EVERY_POSTGRES)
on_every_mysql = on(*EVERY_MYSQL)
on_every_database = on(*EVERY_POSTGRES, *EVERY_MYSQL)
on_mysql_and_mariadb = on("mysql", "mariadb")
on_each_product = on("postgres", "mysql", "mariadb")
