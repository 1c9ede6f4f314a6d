from pymysql.cursors import DictCursor

from .pipeline import in_order


def run(connection, statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        rows = cursor.fetchall()
        while cursor.nextset():
            pass
        return rows


class MysqlDatabase:
    """A database for one test, and a user of the same name with the least grants that a pipeline needs."""

    collated_text = "varchar(40) CHARACTER SET utf8mb4 COLLATE utf8mb4_general_ci"

    def __init__(self, server, name):
        self.server, self.name, self.namespace = server, name, name
        self.uuid = "uuid" if server.is_mariadb else "char(36)"
        with server.connect() as admin:
            run(admin, f"CREATE DATABASE {name} CHARACTER SET utf8mb4; CREATE USER {name} IDENTIFIED BY 'secret'")
            run(
                admin,
                f"GRANT SELECT ON {name}.* TO {name}; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {name}",
            )
            if server.settings.get("gtid-mode") == "OFF":
                run(admin, f"GRANT SELECT ON performance_schema.metadata_locks TO {name}")

    def connect(self):
        return self.server.connect(self.name)

    def execute(self, *statements):
        with self.connect() as connection:
            for statement in statements:
                run(connection, statement)

    def value(self, query):
        with self.connect() as connection:
            rows = run(connection, query)
            return rows[0][0] if rows else None

    def rows(self, table):
        with self.connect() as connection, connection.cursor(DictCursor) as cursor:
            cursor.execute(f"SELECT * FROM `{table}`")
            return in_order(cursor.fetchall())

    def head(self):
        with self.connect() as connection:
            return run(connection, "SHOW MASTER STATUS" if self.server.is_mariadb else "SHOW BINARY LOG STATUS")[0]

    def log_whole_old_rows(self, table):
        """The binlog always does."""

    def await_free_slot(self):
        """There is none."""

    def retype(self, table, column, sql_type):
        return f"ALTER TABLE {table} MODIFY {column} {sql_type}"

    def allow_null(self, table, column, sql_type):
        return f"ALTER TABLE {table} MODIFY {column} {sql_type} NULL"

    def change_key(self, table, columns):
        return f"ALTER TABLE {table} DROP PRIMARY KEY, ADD PRIMARY KEY ({columns})"

    def fill(self, table, columns, rows):
        """`columns` are expressions of n."""
        digits = " UNION ALL ".join(f"SELECT {digit} d" for digit in range(10))
        places = range(len(str(rows - 1)))
        number = " + ".join(f"p{place}.d * {10**place}" for place in places)
        numbers = f"SELECT 1 + {number} n FROM " + ", ".join(f"({digits}) p{place}" for place in places)
        return f"INSERT INTO {table} SELECT {columns} FROM ({numbers}) numbers WHERE n <= {rows}"

    def pattern(self, *tables):
        return ", ".join(f"{self.name}.{table}" for table in tables)

    def source(self):
        address = {"hostname": "127.0.0.1", "port": self.server.port}
        return {"type": "mysql", **address, "username": self.name, "password": "secret", "tables": self.pattern(r"\.*")}

    def drop(self):
        """The server's folder goes in the end."""
