"""A table of every type that has a form of its own in Debezium's records, and changes to it."""

POSTGRES = {
    "boolean": "true",
    "smallint": "-3",
    "integer": "7",
    "bigint": "-9223372036854775808",
    "real": "1.5",
    "float8": "2",
    "numeric(10, 2)": "-1.50",
    "numeric(50, 3)": "'1" + "0" * 44 + ".128'",
    "numeric": "2.50",
    "text": "'é\"'",
    "char(3)": "'a'",
    "bytea": r"'\xfbfe'",
    "date": "'2024-03-05'",
    "time": "'10:20:30.5'",
    "time(3)": "'10:20:30.5'",
    "timetz": "'10:20:30.5+02'",
    "timestamp": "'2024-03-05 10:20:30.5'",
    "timestamp(0)": "'1969-03-05 10:20:30'",
    "timestamptz": "'2024-03-05 10:20:30.5Z'",
    "timestamptz(3)": "'2024-03-05 10:20:30+01'",
    "interval": "'1 year 2 mons -3 days 04:05:06.5'",
    "jsonb": """'{"a": 1}'""",
    "uuid": "'6b1e0c1e-52b0-4bd6-9c0e-3f1d7a9b2c44'",
    "xml": "'<a/>'",
    "inet": "'10.0.0.1'",
    "int4range": "'[1,5)'",
    "bit": "'1'",
    "bit(10)": "'1000000001'",
    "mood": "'happy'",
    "integer[]": "'{1,NULL}'",
    "text[]": "'{a}'",
    "oid": "7",
}
MYSQL = {
    "tinyint": "-128",
    "tinyint unsigned": "255",
    "boolean": "true",
    "smallint": "-3",
    "smallint unsigned": "65535",
    "mediumint": "-5",
    "int": "7",
    "int unsigned": "4000000000",
    "bigint": "-9",
    "bigint unsigned": "9",
    "float": "1.5",
    "double": "2",
    "decimal(10, 2)": "-1.50",
    "decimal(50, 3)": "'1" + "0" * 44 + ".128'",
    "varchar(9)": "'é\"'",
    "text": "'t'",
    "varbinary(4)": "X'FBFE'",
    "blob": "X'00'",
    "date": "'2024-03-05'",
    "time(3)": "'10:20:30.5'",
    "year": "2024",
    "datetime": "'2024-03-05 10:20:30'",
    "datetime(6)": "'2024-03-05 10:20:30.5'",
    "timestamp": "'2024-03-05 10:20:30'",
    "timestamp(3)": "'2024-03-05 10:20:30.5'",
    "bit(1)": "1",
    "bit(10)": "b'1000000001'",
    "json": "'[1]'",
    "enum('a', 'b')": "'b'",
    "set('a', 'b', 'c')": "'a,c'",
}


def create(db):
    """Returns each column's type, and the statements that change the table in every way."""
    is_postgres = db.source()["type"] == "postgres"
    types = POSTGRES if is_postgres else MYSQL
    columns = {f"c{number}": sql for number, sql in enumerate(types)}
    listed, values = ", ".join(f"{name} {sql} NULL" for name, sql in columns.items()), ", ".join(types.values())
    db.execute(*["CREATE TYPE mood AS ENUM ('sad', 'happy')"] * is_postgres)
    db.execute(
        f"CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL, {listed})", f"INSERT INTO t VALUES (1, 1, {values})"
    )
    inserts = [f"INSERT INTO t VALUES (2, 2, {values})", "INSERT INTO t (id, n) VALUES (3, 3)"]
    return columns, [
        *inserts,
        "UPDATE t SET n = 9 WHERE id = 2",
        "UPDATE t SET id = 4 WHERE id = 2",
        "DELETE FROM t WHERE id = 3",
    ]


def connector(db):
    source = db.source()
    config = {"database.hostname": "127.0.0.1", "database.port": source["port"], "table.include.list": f"{db.name}.t"}
    config |= {"database.user": source["username"], "database.password": source["password"]}
    if source["type"] == "postgres":
        own = {"database.dbname": db.name, "plugin.name": "pgoutput", "publication.name": "dbz"}
        own["message.prefix.exclude.list"] = ".*"
        return config | own | {"connector.class": "io.debezium.connector.postgresql.PostgresConnector"}
    own = {
        "schema.history.internal": "io.debezium.relational.history.MemorySchemaHistory",
        "include.schema.changes": False,
    }
    own |= {"snapshot.locking.mode": "none", "database.include.list": db.name, "database.connectionTimeZone": "+09:00"}
    return config | own | {"connector.class": "io.debezium.connector.mysql.MySqlConnector"}


# Debezium has its own text, or a number, for a value of these types, so what is read from it equals no direct copy.
RESPELT = {"numeric", "timetz", "interval", "bit"}


def differences(found, expected, columns, respelt=RESPELT):
    """A line for each type whose values differ between two tables."""
    lines = set()
    for ours, row in zip(*(sorted(rows, key=lambda row: row["id"]) for rows in (found, expected)), strict=True):
        for name in row:
            if ours[name] != row[name] and columns.get(name) not in respelt:
                lines.add(f"{columns.get(name, name)}: {ours[name]!r:.80} is not {row[name]!r:.80}")
    return lines
