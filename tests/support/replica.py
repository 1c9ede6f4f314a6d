"""The databases that the SQL sinks write to. The pipeline logs in to them as a user with no special rights."""

import uuid

from psycopg import sql
from psycopg.rows import dict_row
from pymysql.cursors import DictCursor

from .kinds import new_server
from .mysql import run
from .pipeline import in_order

# A mode in which the server would cut and round values, if the pipeline relied on it.
CARELESS_MYSQL = {"sql-mode": ""}


class Replica:
    """`namespace` is the schema, or on MySQL the database, that the test's tables go to."""

    def __init__(self, server, namespace):
        self.server, self.namespace = server, namespace
        self.user = f"u{uuid.uuid4().hex[:10]}"

    def block(self):
        address = {"hostname": "127.0.0.1", "port": self.server.port}
        return {"type": self.type, **address, "username": self.user, "password": "secret"}

    def variables(self):
        """For a file that `init` has written, or an example."""
        login = {"HOST": "127.0.0.1", "PORT": self.server.port, "USER": self.user, "PASSWORD": "secret"}
        return {f"SINK_{name}": str(value) for name, value in (login | {"DATABASE": self.user}).items()}

    def value(self, query):
        rows = self.query(query)
        return rows[0][0] if rows else None

    def count(self, table):
        return self.value(f"SELECT count(*) FROM {self.quote(table)}")

    def columns(self, table):
        """Each column's name with its type, in order."""
        return dict(self.query(self.COLUMNS.format(namespace=self.namespace, table=table)))

    def tables(self, namespace=None):
        query = "SELECT table_name FROM information_schema.tables WHERE table_schema = '{}'"
        return sorted(name for (name,) in self.query(query.format(namespace or self.namespace)))

    def stages(self):
        return [name for name in self.tables(self.marker_schema) if name.startswith("stage_")]

    def assert_is_current(self, db, *tables):
        for table in tables:
            assert self.rows(table) == db.rows(table), table


class PostgresReplica(Replica):
    type = "postgres"
    marker_schema = "pipeline"
    COLUMNS = """SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
        WHERE attrelid = '{namespace}.{table}'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""

    def __init__(self, server, namespace):
        super().__init__(server, namespace)
        with server.connect() as admin:
            admin.execute(f"CREATE ROLE {self.user} LOGIN PASSWORD 'secret'")
            admin.execute(f"CREATE DATABASE {self.user} OWNER {self.user}")
        self.execute(f"CREATE SCHEMA {namespace}")

    def block(self):
        return super().block() | {"database": self.user}

    def quote(self, table):
        return sql.Identifier(table).as_string()

    def connect(self):
        connection = self.server.connect(self.user)
        connection.execute(f"SET ROLE {self.user}; SET search_path = {self.namespace}; SET extra_float_digits = 1")
        return connection

    def execute(self, *statements):
        with self.connect() as connection:
            for statement in statements:
                connection.execute(statement)

    def query(self, query):
        with self.connect() as connection:
            return connection.execute(query).fetchall()

    def rows(self, table):
        with self.connect() as connection, connection.cursor(row_factory=dict_row) as cursor:
            return in_order(cursor.execute(f"SELECT * FROM {self.quote(table)}").fetchall())

    def drop(self):
        if self.server.process:
            with self.server.connect() as admin:
                admin.execute(f"DROP DATABASE {self.user} WITH (FORCE)")


class MysqlReplica(Replica):
    type = "mysql"
    COLUMNS = """SELECT column_name, column_type FROM information_schema.columns
        WHERE table_schema = '{namespace}' AND table_name = '{table}' AND extra NOT LIKE '%INVISIBLE%'
        ORDER BY ordinal_position"""

    def __init__(self, server, namespace):
        super().__init__(server, namespace)
        self.marker_schema = self.user
        with server.connect() as admin:
            run(admin, f"CREATE DATABASE {namespace} CHARACTER SET utf8mb4")
            run(admin, f"CREATE USER {self.user} IDENTIFIED BY 'secret'")
        for database in namespace, self.marker_schema:
            self.grant(database)

    def grant(self, database):
        rights = "SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, INDEX, DROP, TRIGGER, CREATE TEMPORARY TABLES"
        self.execute(f"GRANT {rights} ON {database}.* TO {self.user}")

    def block(self):
        return super().block() | {"marker.schema": self.marker_schema}

    def quote(self, table):
        return "`" + table.replace("`", "``") + "`"

    def connect(self):
        connection = self.server.connect(self.namespace)
        run(connection, "SET time_zone = '+00:00'")
        return connection

    def execute(self, *statements):
        with self.connect() as connection:
            for statement in statements:
                run(connection, statement)

    def query(self, query):
        with self.connect() as connection:
            return list(run(connection, query))

    def rows(self, table):
        with self.connect() as connection, connection.cursor(DictCursor) as cursor:
            cursor.execute(f"SELECT * FROM {self.quote(table)}")
            return in_order(cursor.fetchall())

    def drop(self):
        """The server's folder goes in the end."""


def new_replica(servers, kind, namespace):
    """A MySQL sink has a server of its own, since its databases have the names of the source's."""
    if kind.startswith("postgres"):
        return PostgresReplica(servers(kind, lambda: new_server(kind, {})), namespace)
    return MysqlReplica(servers(f"{kind} replica", lambda: new_server(kind, CARELESS_MYSQL)), namespace)
