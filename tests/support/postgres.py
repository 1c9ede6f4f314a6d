from psycopg import sql
from psycopg.rows import dict_row

from servers import wait_for

from .pipeline import in_order


class PostgresDatabase:
    """A database for one test. Its tables are in a schema of the same name, so that their topics are the test's own."""

    uuid = "uuid"

    def __init__(self, server, name):
        self.server, self.name, self.namespace = server, name, name
        with server.connect() as admin:
            admin.execute(f"CREATE DATABASE {name}")
            admin.execute(f"ALTER DATABASE {name} SET search_path = {name}")
        self.execute(f"CREATE SCHEMA {name}")
        # conda-forge's PostgreSQL 14 is built without ICU.
        has_icu = self.version() >= 150_000 or self.value("SELECT true FROM pg_collation WHERE collname = 'und-x-icu'")
        self.collated_text = 'varchar(40) COLLATE "und-x-icu"' if has_icu else "varchar(40)"

    def version(self):
        return int(self.value("SHOW server_version_num"))

    def connect(self):
        return self.server.connect(self.name)

    def execute(self, *statements):
        """Each argument is a transaction."""
        with self.connect() as connection:
            for statement in statements:
                connection.execute(statement)

    def value(self, query):
        with self.connect() as connection:
            row = connection.execute(query).fetchone()
            return row and row[0]

    def rows(self, table):
        with self.connect() as connection, connection.cursor(row_factory=dict_row) as cursor:
            cursor.execute("SET extra_float_digits = 1")
            return in_order(cursor.execute(sql.SQL("SELECT * FROM {}").format(sql.Identifier(table))).fetchall())

    def log_whole_old_rows(self, table):
        self.execute(f"ALTER TABLE {table} REPLICA IDENTITY FULL")

    def retype(self, table, column, sql_type):
        return f"ALTER TABLE {table} ALTER {column} TYPE {sql_type}"

    def allow_null(self, table, column, sql_type):
        return f"ALTER TABLE {table} ALTER {column} DROP NOT NULL"

    def change_key(self, table, columns):
        key = self.value(f"SELECT conname FROM pg_constraint WHERE conrelid = '{table}'::regclass AND contype = 'p'")
        return f"ALTER TABLE {table} DROP CONSTRAINT {key}, ADD PRIMARY KEY ({columns})"

    def fill(self, table, columns, rows):
        """`columns` are expressions of n."""
        return f"INSERT INTO {table} SELECT {columns} FROM generate_series(1, {rows}) n"

    def pattern(self, *tables):
        return ", ".join(f"{self.name}.{self.namespace}.{table}" for table in tables)

    def source(self):
        login = {"username": "postgres", "password": "postgres"}
        address = {"hostname": "127.0.0.1", "port": self.server.port}
        return {"type": "postgres", **address, **login, "tables": self.pattern(r"\.*")}

    def slot(self, column):
        return self.value(f"SELECT {column} FROM pg_replication_slots WHERE database = current_database()")

    def await_free_slot(self):
        wait_for(lambda: not self.slot("active"), "the slot to be released")

    def drop(self):
        if self.server.process:
            with self.server.connect() as admin:
                busy = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{self.name}'"
                wait_for(lambda: not admin.execute(busy).fetchall(), "the test's sessions to end")
                admin.execute(f"DROP DATABASE {self.name} WITH (FORCE)")
