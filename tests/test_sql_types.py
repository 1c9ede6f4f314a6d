"""The SQL sinks give each column the nearest type, and change no value on its way into any type."""

import json

import pytest

from support.kinds import between
from support.outcomes import assert_verified, keep_dead_letters
from support.values import MYSQL_EDGES, MYSQL_VALUES, POSTGRES_EDGES, POSTGRES_VALUES


@pytest.fixture
def pipeline(db, replica, new_pipeline):
    return new_pipeline(db, replica.block())


def is_postgres(db):
    return db.source()["type"] == "postgres"


@between(
    "postgres>postgres", "mysql>mysql", "postgres>mysql", "mysql>postgres", "mariadb>mariadb", "mysql>mariadb",
    "mariadb>mysql", "postgres>mariadb", "postgres-18>postgres-14",
)  # fmt: skip
def test_every_type_arrives_in_a_table_with_a_key_and_in_one_without(db, replica, pipeline):
    values, edges = (POSTGRES_VALUES, POSTGRES_EDGES) if is_postgres(db) else (MYSQL_VALUES, MYSQL_EDGES)
    is_alike = db.source()["type"] == replica.type
    rows = [list(values.values()), ["NULL"] * len(values)] + [[edges.get(ty, "NULL") for ty in values]] * is_alike
    columns = ", ".join(f"c{number} {ty}" for number, ty in enumerate(values))
    db.execute(
        f"CREATE TABLE keyed (id int PRIMARY KEY, n int, {columns})", f"CREATE TABLE loose (id int, n int, {columns})"
    )
    db.log_whole_old_rows("loose")
    mode = "" if is_postgres(db) else "SET sql_mode = '';"

    for first in 0, 10:
        for table in "keyed", "loose":
            inserted = ", ".join(f"({number}, 0, {', '.join(row)})" for number, row in enumerate(rows, first))
            db.execute(f"{mode} INSERT INTO {table} VALUES {inserted}", f"{mode} UPDATE {table} SET n = n + 1")
        pipeline.catch_up()
        assert_verified(pipeline)
    if not is_alike:
        return

    query = "SELECT t::text FROM {} t ORDER BY 1" if is_postgres(db) else "SELECT * FROM {} ORDER BY id"
    if is_postgres(db) or db.server.is_mariadb == replica.server.is_mariadb:
        declared = in_utc(db, replica.COLUMNS.format(namespace=db.namespace, table="keyed"))
        assert replica.columns("keyed") == dict(declared)
        for table in "keyed", "loose":
            assert in_utc(replica, query.format(table)) == in_utc(db, query.format(table))


def in_utc(database, query):
    with database.connect() as connection:
        cursor = connection.cursor()
        is_mysql = "pymysql" in type(connection).__module__
        cursor.execute("SET time_zone = '+00:00'" if is_mysql else "SET timezone = 'UTC'; SET extra_float_digits = 1")
        cursor.execute(query)
        return list(cursor.fetchall())


def test_a_type_of_the_users_is_used_where_the_target_has_it(db, replica, pipeline):
    shared = (
        "CREATE TYPE mood AS ENUM ('low', 'high'); CREATE DOMAIN code AS varchar(3) NOT NULL CHECK (VALUE <> 'bad')"
    )
    db.execute(shared, "CREATE TYPE shelf AS ENUM ('new')")
    replica.execute(shared)
    db.execute("CREATE TABLE t (id int PRIMARY KEY, m mood, ms mood[], c code, s shelf)")
    db.execute("INSERT INTO t VALUES (1, 'low', '{high}', 'abc', 'new'), (2, NULL, NULL, 'x', NULL)")
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id = 2")
    pipeline.catch_up()
    assert replica.columns("t") == {"id": "integer", "m": "mood", "ms": "mood[]", "c": "code", "s": "text"}
    assert_verified(pipeline)


# The source's type, a value that fits, and one that the target would change without an error.
UNFIT_IN_BOTH = {
    "decimal(5, 2)": ("numeric", "1.5", "1.005"),
    "int": ("numeric(9, 2)", "7", "7.5"),
    "varchar(3)": ("text", "'abc'", "'abc  '"),
    "char(3)": ("text", "'a'", "'a '"),
    "time(0)": ("time", "'08:15:00'", "'08:15:00.5'"),
    "date": ("timestamp", "'2031-05-09'", "'2031-05-09 08:00'"),
    "float(24)": ("double precision", "0.5", "0.30000000000000004"),
    "smallint NOT NULL DEFAULT 0": ("int", "1", "NULL"),
}
UNFIT = {
    "postgres": {
        "inet": ("text", "'10.0.0.1'", "'no address'"),
        "numeric(3, 1)[]": ("numeric[]", "'{1.5}'", "'{1.55}'"),
    },
    "mysql": {
        "varchar(9) CHARACTER SET latin1": ("text", "'é'", "'😀'"),
        "enum('a')": ("text", "'a'", "'A'"),
        "binary(2)": ("bytea", "'\\x0102'", "'\\x01'"),
        "timestamp NULL": ("timestamptz", "'2031-05-09 08:00Z'", "'2141-05-09 08:00Z'"),
        "double": ("double precision", "1", "'NaN'"),
        "datetime": ("timestamp", "'2031-05-09'", "'infinity'"),
    },
}


@between("postgres>postgres", "postgres>mysql", "postgres>mariadb")
def test_a_value_that_the_target_cannot_hold_fails_its_row(db, replica, pipeline):
    cases = UNFIT_IN_BOTH | UNFIT[replica.type]
    sources, fitting, unfit = zip(*cases.values(), strict=True)
    for database, types in (db, sources), (replica, cases):
        database.execute(
            f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{n} {ty}' for n, ty in enumerate(types))})"
        )
    rows = [[unfit[n] if n == bad else fitting[n] for n in range(len(cases))] for bad in range(-1, len(cases))]
    db.execute("INSERT INTO t VALUES " + ", ".join(f"({n}, {', '.join(row)})" for n, row in enumerate(rows, -1)))
    assert "key id=0, column c0" in pipeline.refusal()

    keep_dead_letters(pipeline)
    pipeline.catch_up()
    assert replica.query("SELECT id FROM t") == [(-1,)]
    assert sorted(json.loads(letter["key"])["id"] for letter in replica.rows("dead")) == list(range(len(cases)))


@between("mysql>postgres")
def test_what_only_mysql_can_hold_fails_its_row_in_postgresql(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, note text, day date, span time)")
    rows = "(1, 'a\\0', NULL, NULL), (2, '', '0000-00-00', NULL), (3, '', NULL, '25:00:00'), (4, '', NULL, NULL)"
    db.execute(f"SET sql_mode = ''; INSERT INTO t VALUES {rows}")
    keep_dead_letters(pipeline)
    pipeline.catch_up()
    assert replica.query("SELECT id FROM t") == [(4,)]
    assert sorted(letter["column"] for letter in replica.rows("dead")) == ["day", "note", "span"]


@between("postgres>postgres", "postgres>mysql", "postgres>mariadb")
def test_names_and_values_stay_text(db, replica, pipeline):
    table, column, value = "a\"b`c'; --", "x\"`' ?$1\\", "'); DROP TABLE t; -- \\' ? $1"
    quoted = [name.replace('"', '""') for name in (table, column)]
    db.execute(f'CREATE TABLE "{quoted[0]}" ("{quoted[1]}" text PRIMARY KEY, n int)')
    db.execute(f'INSERT INTO "{quoted[0]}" VALUES ($v${value}$v$, 0)')
    pipeline.catch_up()
    db.execute(f'ALTER TABLE "{quoted[0]}" ADD later text DEFAULT $v${value}$v$', f'UPDATE "{quoted[0]}" SET n = 1')
    pipeline.catch_up()
    assert replica.rows(table) == [{column: value, "n": 1, "later": value}]


@between("mysql>mysql", "mariadb>mariadb")
def test_a_longer_text_or_a_new_label_is_followed_in_order_with_the_rows(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, note varchar(2) CHARACTER SET latin1, kind enum('a'))")
    replica.execute(
        "CREATE TABLE t (id int PRIMARY KEY, note varchar(2) CHARACTER SET latin1 DEFAULT 'x', kind enum('a'), "
        "KEY (note))"
    )
    pipeline.catch_up()
    db.execute(
        "ALTER TABLE t MODIFY note varchar(5) CHARACTER SET utf8mb4, MODIFY kind enum('a', 'é')",
        "INSERT INTO t VALUES (1, '😀😀😀😀😀', 'é')",
        "ALTER TABLE t MODIFY note varchar(9) CHARACTER SET utf8mb4",
        "INSERT INTO t VALUES (2, '123456789', 'a')",
    )
    pipeline.catch_up()
    replica.assert_is_current(db, "t")
    replica.execute("INSERT INTO t (id) VALUES (3)")
    assert (replica.columns("t")["note"], replica.value("SELECT note FROM t WHERE id = 3")) == ("varchar(9)", "x")


@between("postgres>postgres", "postgres>mysql")
def test_a_row_that_the_server_refuses_in_a_large_snapshot_is_the_only_one_that_fails(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, note text)", db.fill("t", "n, repeat('x', 1000)", 40_000))
    replica.execute("CREATE TABLE t (id int PRIMARY KEY, note text, CHECK (id <> 7))")
    keep_dead_letters(pipeline)
    pipeline.catch_up()
    assert (replica.count("t"), replica.count("dead")) == (39_999, 1)
