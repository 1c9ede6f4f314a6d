"""`init`: the file that it writes, and the script that it prints."""

import json
import subprocess

import pytest
import yaml
from psycopg import sql

from servers import TOOLS
from support.kinds import on_each_product, on_every_postgres, on_mysql_and_mariadb
from support.pipeline import Run, command
from support.replica import new_replica
from support.search import new_indexes


@on_each_product
def test_init_writes_a_file_that_runs_and_a_schema_that_catches_mistakes(db, tmp_path):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v varchar(9))", "INSERT INTO t VALUES (1, 'one')")
    login = db.source()
    password = login.get("password", "")
    url = f"{login['type']}://{login['username']}:{password}@127.0.0.1:{login['port']}/{db.name}"
    file, environment = tmp_path / f"{db.name}.yaml", {"PGPASSWORD": password, "MYSQL_PWD": password}
    assert [command("init", url, cwd=tmp_path).returncode for _ in range(2)] == [0, 2]
    assert yaml.safe_load(file.read_text())["source"].get("password", "$").startswith("$")
    assert '{"id":1,"v":"one"}' in command("run", file, "--dry-run", env=environment).stdout
    assert json.loads(command("run", file, "--until-caught-up", env=environment).stdout)["after"]["v"] == "one"
    file.write_text(file.read_text() + f"transform: {{source-table: {db.namespace}.t, projection: 'id, w'}}\n")
    assert "unknown column `w`" in command("validate", file).stdout
    db.execute("ALTER TABLE t ADD w int")
    assert command("schema", file, env=environment).returncode == command("validate", file).returncode == 0


@pytest.mark.parametrize("sink", ["iceberg", "paimon", "kafka", "postgres", "mysql", "elasticsearch"])
def test_the_file_for_a_chosen_sink_runs(db, sink, kafka, servers, cleanup, tmp_path):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", db.fill("t", "n", 3))
    url, file = f"postgres://postgres@127.0.0.1:{db.server.port}/{db.name}", tmp_path / f"{db.name}.yaml"
    environment = {"PGPASSWORD": "postgres", "KAFKA_BROKERS": kafka.address}
    if sink in ("postgres", "mysql"):
        replica = new_replica(servers, sink, db.namespace)
        cleanup.callback(replica.drop)
        environment |= replica.variables()
        if sink == "mysql":
            replica.grant("pipeline")
    elif sink == "elasticsearch":
        indexes = new_indexes(servers, "opensearch", db.namespace)
        cleanup.callback(indexes.drop)
        environment["SEARCH_HOSTS"] = indexes.server.url
    result = command("init", url, "--sink", sink, cwd=tmp_path, env=environment)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert command("run", file, "--until-caught-up", env=environment).returncode == 0
    assert f"t in {sink}: 3 rows, equal" in command("verify", file, env=environment).stdout


def start(file, cleanup):
    run = Run(file, [], None, 0)
    cleanup.callback(run.process.wait)
    cleanup.callback(run.process.kill)
    return run


def run_as_administrator(db, script):
    """Returns psql's errors, after which it goes on."""
    psql = [TOOLS / "postgres/psql", "-qX", f"postgres://postgres:postgres@127.0.0.1:{db.server.port}/{db.name}"]
    return subprocess.run(psql, input=script, text=True, check=True, capture_output=True).stderr


def printed_tables(run):
    return {change["table"] for change in run.printed()}


@on_every_postgres
def test_on_postgres_the_script_is_enough_for_a_role_that_owns_nothing_now_and_later(
    db, tmp_path, cleanup, monkeypatch
):
    odd = 'it\'s $$ "odd" /* schemas */'
    schema = sql.Identifier(odd).as_string()
    db.execute(
        f"CREATE ROLE {db.name} LOGIN PASSWORD 'secret'; CREATE ROLE {db.name}_app",
        f"CREATE SCHEMA {schema}; GRANT ALL ON SCHEMA {db.name}, {schema} TO {db.name}_app",
    )

    def as_application(statements):
        db.execute(f"SET ROLE {db.name}_app; {statements}")

    as_application("CREATE TABLE keyed (id int PRIMARY KEY); CREATE TABLE keyless (v int)")
    as_application(f"CREATE TABLE {schema}.t (id int PRIMARY KEY)")
    as_application("CREATE TABLE indexed (code int NOT NULL); CREATE UNIQUE INDEX by_code ON indexed (code)")
    as_application(
        "CREATE TABLE log (v int) PARTITION BY LIST (v); CREATE TABLE log_0 PARTITION OF log FOR VALUES IN (0)"
    )
    monkeypatch.setenv("PGPASSWORD", "secret")
    result = command("init", f"postgres://{db.name}@127.0.0.1:{db.server.port}/{db.name}", cwd=tmp_path)
    assert (result.returncode, "run it as an administrator" in result.stderr) == (1, True)
    assert '"indexed" REPLICA IDENTITY USING INDEX "by_code"' in result.stdout

    assert run_as_administrator(db, result.stdout) == ""
    file = tmp_path / f"{db.name}.yaml"
    assert command("validate", "--connect", file).returncode == 0

    run = start(file, cleanup).until_started()
    as_application(f"CREATE TABLE later (id int PRIMARY KEY); CREATE TABLE {schema}.later (id int PRIMARY KEY)")
    as_application("CREATE TABLE keyed_later (id int); INSERT INTO keyed_later VALUES (1)")
    # PostgreSQL would refuse this update, if the table had been published before it had a key.
    as_application("UPDATE keyed_later SET id = 2")
    as_application("ALTER TABLE keyed_later ADD PRIMARY KEY (id)")
    as_application("CREATE TABLE log_1 PARTITION OF log FOR VALUES IN (1); CREATE TABLE log_2 (v int)")
    as_application("ALTER TABLE log ATTACH PARTITION log_2 FOR VALUES IN (2)")
    as_application("UPDATE log SET v = v")
    for table in "log", "keyed", "keyless", "indexed", "later", f"{schema}.t", f"{schema}.later":
        as_application(f"INSERT INTO {table} VALUES (1)")
    expected = {f"{db.name}.{table}" for table in ("log", "keyed", "keyless", "indexed", "later", "keyed_later")}
    run.until(lambda: printed_tables(run) == expected | {f"{odd}.t", f"{odd}.later"}, "a row of every table")

    as_application("ALTER TABLE keyed DROP CONSTRAINT keyed_pkey")
    as_application("UPDATE keyed SET id = 2")
    as_application("DROP INDEX by_code")
    as_application("UPDATE indexed SET code = 2")


@on_every_postgres
def test_a_script_that_fails_in_part_never_breaks_the_applications_updates(db, tmp_path):
    virtual = ", w int GENERATED ALWAYS AS (v + 1) VIRTUAL" if db.version() >= 180_000 else ""
    db.execute(
        f"CREATE ROLE {db.name} LOGIN PASSWORD 'secret'",
        f"CREATE TABLE busy (v int); CREATE TABLE keyless (v int{virtual})",
        f"CREATE TABLE whole (v int PRIMARY KEY{virtual}); ALTER TABLE whole REPLICA IDENTITY FULL",
    )
    url = f"postgres://{db.name}:secret@127.0.0.1:{db.server.port}/{db.name}"
    script = command("init", url, cwd=tmp_path).stdout
    with db.connect() as reader, reader.transaction():
        reader.execute("SELECT FROM busy")
        assert "lock timeout" in run_as_administrator(db, script)
    db.execute("UPDATE busy SET v = 1; UPDATE keyless SET v = 1; UPDATE whole SET v = 1")


@on_mysql_and_mariadb
def test_on_mysql_the_script_is_enough_for_an_account_with_no_rights_now_and_later(db, tmp_path, cleanup, monkeypatch):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    db.execute(f"CREATE USER new_{db.name} IDENTIFIED BY 'secret'")
    monkeypatch.setenv("MYSQL_PWD", "secret")
    url = f"mysql://new_{db.name}@127.0.0.1:{db.server.port}/{db.name}"
    result = command("init", url, cwd=tmp_path)
    assert (result.returncode, "run `pipeline init` again" in result.stderr) == (1, True)
    db.execute(result.stdout)
    result = command("init", url, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr

    run = start(tmp_path / f"{db.name}.yaml", cleanup).until_started()
    db.execute("CREATE TABLE later (id int PRIMARY KEY)", "INSERT INTO later VALUES (1)")
    run.until(lambda: printed_tables(run) == {f"{db.name}.t", f"{db.name}.later"}, "a row of both tables")
