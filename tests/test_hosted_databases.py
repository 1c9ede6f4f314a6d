"""RDS, Aurora and Cloud SQL, imitated on real servers by their roles, variables, procedures and IAM login."""

import json

import pytest

from support import iam
from support.kinds import database_on, new_server
from support.rds import RdsFront


def problems(pipeline):
    """Each message of `validate --connect`, with its fix."""
    result = pipeline.command("validate", "--connect", "--format", "json")
    found = json.loads(result.stdout)["files"][0]["problems"]
    return {problem["message"]: problem.get("fix") for problem in found}


def fix_for(pipeline, words):
    found = problems(pipeline)
    fixes = [fix for message, fix in found.items() if words in message]
    assert len(fixes) == 1, found
    return fixes[0]


def passes_strictly(pipeline):
    return pipeline.command("validate", "--connect", "--strict").returncode == 0


def add_table(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")


def behind_rds(db, new_pipeline, pki, cleanup):
    """A pipeline that logs in with IAM, and what it logs in to."""
    if db.source()["type"] == "postgres":
        (db.server.folder / "data/pg_hba.conf").write_text("host all all 127.0.0.1/32 trust")
        db.execute("SELECT pg_reload_conf()")
    else:
        db.execute(f"ALTER USER {db.name} IDENTIFIED BY ''")
    add_table(db)
    front = cleanup.enter_context(RdsFront(db, pki))
    pipeline = new_pipeline(db, "print")
    del pipeline.source["password"]
    pipeline.source |= {"port": front.port, "authentication": "rds-iam", **iam.OPTIONS}
    return pipeline, front


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_each_connection_logs_in_with_the_token_that_botocore_makes(new_database, new_pipeline, pki, cleanup, kind):
    db = new_database(kind, {})
    pipeline, front = behind_rds(db, new_pipeline, pki, cleanup)
    right = pipeline.source

    pipeline.source = right | {"aws.region": "us-east-1"}
    assert "`rds-db:connect`" in pipeline.refusal()
    pipeline.source = {key: value for key, value in right.items() if not key.startswith(("aws.", "authentication"))}
    pipeline.source["password"] = "secret"
    assert "`authentication: rds-iam`" in pipeline.refusal()
    pipeline.source, front.offers_tls = right, False
    assert "does not offer TLS" in pipeline.refusal()
    assert front.accepted == []

    pipeline.source, front.offers_tls = right | {"ssl.ca": f"{pki}/ca.crt"}, True
    run = pipeline.start("-vv")
    run.until(lambda: len(run.printed()) == 1)
    earlier = set(front.accepted)
    db.server.stop()
    db.server.start()
    db.execute("INSERT INTO t VALUES (2)")
    run.until(lambda: 2 in [change["after"]["id"] for change in run.printed()])
    run.stop()
    assert front.accepted[-1] not in earlier

    files = [path for path in pipeline.file.parent.rglob("*") if path.is_file() and path != pipeline.file]
    assert [path for path in files if b"marked" in path.read_bytes() or b"X-Amz" in path.read_bytes()] == []


@pytest.mark.heavy
def test_rds_must_take_iam_on_replication_connections(new_database, new_pipeline, pki, cleanup):
    db = new_database("postgres", {})
    setting = f"ALTER DATABASE {db.name} SET rds.iam_auth_for_replication"
    db.execute("CREATE ROLE rds_replication", f"{setting} = off")
    pipeline, _ = behind_rds(db, new_pipeline, pki, cleanup)
    assert fix_for(pipeline, "with IAM") == "-- set rds.iam_auth_for_replication to 1 in the parameter group"
    db.execute(f"{setting} = on")
    assert len(pipeline.printed()) == 1


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("authentication: rds-iam, ssl.mode: prefer", "unencrypted"),
        ("authentication: rds-iam, password: marked", "would not be used"),
        ("authentication: rds-iam, aws.session-token: marked", "needs `aws.access-key-id`"),
        ("aws.profile: lake", "set `authentication: rds-iam`"),
    ],
)
@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_an_iam_option_that_cannot_be_honoured_is_an_error(check, kind, keys, words):
    result = check(f"source: {{type: {kind}, {keys}}}\nsink: {{type: print}}\n")
    assert (words in result.stdout, "marked" in result.stdout) == (True, False), result.stdout


AURORA = "CREATE FUNCTION aurora_version() RETURNS text RETURN '16.4.0'"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("marks", "advice", "grant"),
    [
        (
            ["CREATE ROLE rds_replication"],
            "rds.logical_replication to 1 in the parameter group",
            "GRANT rds_replication",
        ),
        (["CREATE ROLE rds_replication", AURORA], "to 1 in the DB cluster parameter group", "GRANT rds_replication"),
        (["CREATE ROLE cloudsqlsuperuser"], "flag cloudsql.logical_decoding to on", "member of cloudsqlsuperuser"),
    ],
    ids=["rds", "aurora", "cloud-sql"],
)
def test_a_hosted_postgresql_gets_fixes_in_its_own_words(new_database, new_pipeline, marks, advice, grant):
    db = new_database("postgres", {"wal_level": "replica", "max_replication_slots": "0"})
    add_table(db)
    db.execute(*marks, "CREATE ROLE cdc LOGIN PASSWORD 'cdc'", f"GRANT USAGE ON SCHEMA {db.name} TO cdc")
    pipeline = new_pipeline(db, "print")
    pipeline.source |= {"username": "cdc", "password": "cdc"}
    assert advice in fix_for(pipeline, "wal_level")
    assert fix_for(pipeline, "no slot is free").startswith("-- set ")
    assert "ALTER SYSTEM" not in str(problems(pipeline))

    fix = fix_for(pipeline, "may not replicate")
    assert grant in fix
    db.execute(fix)
    assert "may not replicate" not in str(problems(pipeline))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["mysql", "mariadb"])
def test_a_binlog_that_soon_expires_fails_a_strict_check(new_database, new_pipeline, kind):
    db = new_database(kind, {"binlog-expire-logs-seconds": "60"})
    add_table(db)
    pipeline = new_pipeline(db, "print")
    assert (pipeline.command("validate", "--connect").returncode, passes_strictly(pipeline)) == (0, False)
    pipeline.settings["acknowledge"] = ["binlog-retention"]
    assert passes_strictly(pipeline)
    del pipeline.settings["acknowledge"]
    db.execute(fix_for(pipeline, "binlog_expire_logs_seconds is 60"))
    assert passes_strictly(pipeline)
    db.execute("SET GLOBAL binlog_expire_logs_seconds = 0")
    assert passes_strictly(pipeline)


RDS_OBJECTS = [
    "CREATE TABLE mysql.rds_configuration (name varchar(100) PRIMARY KEY, value varchar(100), description text)",
    "INSERT INTO mysql.rds_configuration VALUES ('binlog retention hours', NULL, ''), ('source delay', 0, '')",
    "CREATE PROCEDURE mysql.rds_show_configuration() SELECT * FROM mysql.rds_configuration",
    "CREATE PROCEDURE mysql.rds_set_configuration(n text, v int)"
    " UPDATE mysql.rds_configuration SET value = v WHERE name = n",
    "CREATE TABLE mysql.rds_heartbeat2 (id int PRIMARY KEY, value bigint)",
]


def mysql_on_rds(cleanup, folder):
    """A server whose `basedir` is named as on RDS."""
    server = new_server("mysql", {})
    base = server.folder / "rdsdbbin" / folder
    base.mkdir(parents=True)
    for entry in server.base.iterdir():
        (base / entry.name).symlink_to(entry)
    server.settings["basedir"] = str(base)
    db = database_on(cleanup.enter_context(server), "shop")
    db.execute(*RDS_OBJECTS)
    add_table(db)
    return db


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("folder", "group"),
    [("mysql-8.4.2.R1", "the parameter group"), ("oscar-8.0.mysql_aurora.3.08.0", "the DB cluster parameter group")],
    ids=["rds", "aurora"],
)
def test_rds_is_asked_how_long_it_keeps_its_binlog(new_pipeline, cleanup, folder, group):
    db = mysql_on_rds(cleanup, folder)
    pipeline = new_pipeline(db, "print")
    db.execute("SET GLOBAL binlog_row_metadata = MINIMAL")
    assert fix_for(pipeline, "binlog_row_metadata").startswith(f"-- set binlog_row_metadata to FULL in {group}")
    db.execute("SET GLOBAL binlog_row_metadata = FULL")

    for words in "may not read `binlog retention hours`", "`binlog retention hours` is not set":
        assert not passes_strictly(pipeline)
        db.execute(fix_for(pipeline, words))
    assert passes_strictly(pipeline)

    db.execute(f"REVOKE EXECUTE ON PROCEDURE mysql.rds_show_configuration FROM {db.name}")
    db.execute(f"GRANT SELECT ON mysql.rds_configuration TO {db.name}")
    db.execute("CALL mysql.rds_set_configuration('binlog retention hours', 1)")
    assert "rds_set_configuration" in fix_for(pipeline, "`binlog retention hours` is 1,")


@pytest.mark.heavy
def test_the_heartbeat_that_rds_logs_as_a_statement_stops_no_run(new_pipeline, cleanup):
    db = mysql_on_rds(cleanup, "mysql-8.4.2.R1")
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    heartbeat = "INSERT INTO mysql.rds_heartbeat2(id, value) values (1,2) ON DUPLICATE KEY UPDATE value = 2"
    db.execute("USE mysql", "SET binlog_format = STATEMENT", heartbeat)
    db.execute("INSERT INTO t VALUES (2)")
    assert [change["after"] for change in pipeline.printed()] == [{"id": 2}]


@pytest.mark.heavy
def test_cloud_sql_is_told_of_its_flags(new_database, new_pipeline):
    # Cloud SQL is known by its version, which only MariaDB lets a test set.
    settings = {"version": "10.11.0-MariaDB-google", "binlog-row-metadata": "MINIMAL"}
    db = new_database("mariadb", settings | {"binlog-expire-logs-seconds": "60"})
    add_table(db)
    pipeline = new_pipeline(db, "print")
    assert fix_for(pipeline, "binlog_row_metadata") == "-- set the database flag binlog_row_metadata to full"
    assert fix_for(pipeline, "binlog_expire").startswith("-- set the database flag binlog_expire_logs_seconds")
