"""`columns.exclude`: the values of such a column are never selected, and never leave the source's process."""

import re

import pytest

from support.kinds import on
from support.mysql import run
from support.outcomes import assert_ends_holding_back, delivered, run_to_the_present
from support.pipeline import in_order

SECRET = "hunter2"


def is_mysql(db):
    return db.source()["type"] == "mysql"


def excluding(db, new_pipeline, *columns):
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.source["columns.exclude"] = [f"{db.namespace}.{column}" for column in columns]
    return pipeline


def without(rows, *names):
    return in_order([{name: value for name, value in row.items() if name not in names} for row in rows])


def assert_kept_secret(pipeline):
    for run_ in pipeline.runs:
        assert SECRET not in run_.log + run_.out_path.read_text()
    for file in pipeline.state.rglob("*"):
        assert not file.is_file() or SECRET.encode() not in file.read_bytes(), file
    assert SECRET not in pipeline.command("run", "--dry-run").stdout


def apply_grants(db, pipeline):
    """Runs the statements that a check of the file advises, until it passes."""
    for _ in range(5):
        result = pipeline.command("validate", "--connect")
        if result.returncode == 0:
            return
        statements = re.findall(r"(?:GRANT|ALTER PUBLICATION) .*;", result.stdout + result.stderr)
        assert statements, result.stdout + result.stderr
        db.execute(*statements)
    pytest.fail("the advice does not help")


def with_no_grant(db, pipeline):
    if is_mysql(db):
        with db.server.connect() as admin:
            run(admin, f"REVOKE SELECT ON {db.name}.* FROM {db.name}")
            run(admin, f"GRANT SELECT (id, name, bio) ON {db.name}.users TO {db.name}")
    else:
        db.execute(
            f"CREATE ROLE {db.name} LOGIN REPLICATION PASSWORD 'x'; GRANT USAGE ON SCHEMA {db.name} TO {db.name}",
            f"CREATE PUBLICATION {db.name} FOR TABLE users",
        )
        pipeline.source |= {"username": db.name, "password": "x"}


def create_users(db):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, pass varchar(20), name varchar(20), bio text)")
    db.execute(db.fill("users", f"n, '{SECRET}', 'a', 'b'", 5))


@on("postgres", "mysql", "mariadb", "postgres-18")
def test_an_excluded_column_needs_no_grant(db, new_pipeline):
    create_users(db)
    if not is_mysql(db):
        db.execute("UPDATE users SET bio = (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 900) n)")
    pipeline = excluding(db, new_pipeline, "users.pass")
    with_no_grant(db, pipeline)
    apply_grants(db, pipeline)
    pipeline.catch_up()

    db.execute(f"UPDATE users SET name = 'c' WHERE id = 1; INSERT INTO users VALUES (9, '{SECRET}', 'd', 'e')")
    db.execute("DELETE FROM users WHERE id = 2")
    assert "again" not in pipeline.catch_up().log
    assert pipeline.iceberg_rows("users") == without(db.rows("users"), "pass")
    assert pipeline.command("verify").returncode == 0
    assert_kept_secret(pipeline)


def test_an_administrators_column_list_may_omit_only_excluded_columns(db, new_pipeline):
    create_users(db)
    db.execute(f"CREATE PUBLICATION {db.name} FOR TABLE users (id, name)")
    pipeline = excluding(db, new_pipeline, "users.pass")
    assert '("id", "name", "bio");' in pipeline.refusal()
    apply_grants(db, pipeline)
    pipeline.catch_up()

    db.execute("UPDATE users SET name = 'c', bio = 'd' WHERE id = 1")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("users") == without(db.rows("users"), "pass")


@on("postgres", "mysql")
def test_an_excluded_column_stays_excluded_when_it_swaps_names_with_another(db, new_pipeline):
    create_users(db)
    pipeline = excluding(db, new_pipeline, "users.pass")
    pipeline.catch_up()

    renames = [("pass", "old"), ("name", "title"), ("old", "name")]
    for old, new in renames:
        db.execute(f"ALTER TABLE users RENAME COLUMN {old} TO {new}", "UPDATE users SET bio = concat(bio, 'x')")
    assert SECRET not in pipeline.command("run", "--dry-run").stdout
    pipeline.catch_up()
    pipeline.resnapshot(f"{db.namespace}.users")
    pipeline.catch_up()

    assert pipeline.iceberg_rows("users") == without(db.rows("users"), "name")
    assert pipeline.command("verify").returncode == 0
    assert_kept_secret(pipeline)


@on("postgres", "mysql")
def test_a_copy_of_the_table_is_held_back_until_its_column_is_excluded_too(db, new_pipeline):
    create_users(db)
    pipeline = excluding(db, new_pipeline, "users.pass")
    pipeline.catch_up()

    like = "LIKE users" if is_mysql(db) else "(LIKE users INCLUDING ALL)"
    db.execute(f"CREATE TABLE people {like}", "INSERT INTO people SELECT * FROM users")
    assert_ends_holding_back(pipeline, "people")
    assert delivered(pipeline, "people") is None

    pipeline.source["columns.exclude"].append(f"{db.namespace}.people.pass")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("people") == without(db.rows("people"), "pass")
    assert_kept_secret(pipeline)


def test_a_renamed_table_keeps_its_column_excluded(db, new_pipeline):
    create_users(db)
    pipeline = excluding(db, new_pipeline, "users.pass")
    pipeline.catch_up()
    db.execute("ALTER TABLE users RENAME TO people; ALTER TABLE people RENAME pass TO word; UPDATE people SET bio = ''")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("people") == without(db.rows("people"), "word")
    assert_kept_secret(pipeline)


@on("mysql")
def test_a_rename_that_the_binlog_lacks_holds_the_table_back(db, new_pipeline):
    db.execute(f"CREATE TABLE users (id int PRIMARY KEY, pass text); INSERT INTO users VALUES (1, '{SECRET}')")
    pipeline = excluding(db, new_pipeline, "users.pass")
    pipeline.catch_up()
    db.execute("SET sql_log_bin = 0; ALTER TABLE users RENAME COLUMN pass TO word")
    assert_ends_holding_back(pipeline, "users")

    pipeline.source["columns.exclude"] = f"{db.namespace}.users.word"
    db.execute(f"INSERT INTO users VALUES (2, '{SECRET}')")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("users") == [{"id": 1}, {"id": 2}]
    assert_kept_secret(pipeline)


@on("postgres", "mysql")
def test_an_edit_excludes_a_column_from_the_unread_log_and_brings_it_back(db, new_pipeline):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, pass text, name text); INSERT INTO users VALUES (1, 'a', 'b')")
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.catch_up()

    db.execute(f"INSERT INTO users VALUES (2, '{SECRET}', 'c')")
    pipeline.source["columns.exclude"] = f"{db.namespace}.users.pass"
    assert "again" not in pipeline.catch_up().log
    assert pipeline.iceberg_rows("users") == without(db.rows("users"), "pass")
    assert_kept_secret(pipeline)

    del pipeline.source["columns.exclude"]
    db.execute("INSERT INTO users VALUES (3, 'd', 'e')")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("users")


@on("postgres", "mysql", "mariadb")
def test_a_key_cannot_be_excluded(db, new_pipeline):
    db.execute("CREATE TABLE users (id int, pass varchar(9), name text, bio text, PRIMARY KEY (id, pass))")
    pipeline = excluding(db, new_pipeline, "users.pass")
    assert "is in the key" in pipeline.refusal()
    with_no_grant(db, pipeline)
    if is_mysql(db):
        db.execute(f"GRANT SHOW VIEW ON users TO {db.name}")
    assert "is in the key" in pipeline.refusal()


def test_a_misspelt_column_is_refused(db, new_pipeline):
    create_users(db)
    log = excluding(db, new_pipeline, "users.pas").refusal()
    assert f"`{db.namespace}.users.pass`" in log


@on("mysql")
def test_cascades_reach_a_table_with_an_excluded_column(db, new_pipeline):
    db.execute(
        "CREATE TABLE team (id int PRIMARY KEY); INSERT INTO team VALUES (1), (2)",
        """CREATE TABLE users (id int PRIMARY KEY, pass text, team int,
           FOREIGN KEY (team) REFERENCES team (id) ON DELETE CASCADE)""",
        f"INSERT INTO users VALUES (1, '{SECRET}', 1), (2, '{SECRET}', 2)",
    )
    assert "through column team" in excluding(db, new_pipeline, "users.team").refusal()

    pipeline = excluding(db, new_pipeline, "users.pass")
    pipeline.catch_up()
    db.execute(f"INSERT INTO users VALUES (3, '{SECRET}', 1)", "DELETE FROM team WHERE id = 1")
    assert "again" not in pipeline.catch_up().log
    assert pipeline.iceberg_rows("users") == [{"id": 2, "team": 2}]
    assert_kept_secret(pipeline)


@on("postgres", "mysql")
def test_an_excluded_column_that_is_added_again_and_renamed_stays_excluded(db, new_pipeline):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, pass text)")
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.source["columns.exclude"] = f"{db.namespace}.users.pass"
    pipeline.catch_up()

    db.execute("ALTER TABLE users DROP pass", "ALTER TABLE users ADD pass text")
    db.execute(f"INSERT INTO users VALUES (1, '{SECRET}')", "ALTER TABLE users RENAME COLUMN pass TO word")
    db.execute(f"INSERT INTO users VALUES (2, '{SECRET}')")
    run_to_the_present(pipeline)

    assert SECRET not in pipeline.runs[-1].out_path.read_text() + str(delivered(pipeline, "users"))
