"""Where the source's log does not tell all, the rows are still right, or the run says that they are not."""

import hashlib
import json
import re
import shutil
import signal
import subprocess
import time

import pytest

from servers import wait_for
from support.kafka import read_topic
from support.kinds import heavy, on
from support.mysql import run as execute
from support.outcomes import SOON, delivered, end, held_back_by, run_to_the_present, until_current
from support.pipeline import history, in_order
from support.topics import at

PLACEHOLDER = "__debezium_unavailable_value"


def simple_table(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 0), (2, 0)")


def refusal(pipeline):
    code, log = run_to_the_present(pipeline)
    assert code == 1, log
    return log


def catch_up_as_advised(pipeline, table="t"):
    """A run may copy the table again by itself, or stop and ask for that."""
    name = f"{pipeline.database.namespace}.{table}"
    code, log = run_to_the_present(pipeline)
    if code == 1:
        assert "resnapshot" in log
        assert name in log or "--skip-log" in log
        pipeline.resnapshot("--skip-log" if "--skip-log" in log else name)
        pipeline.catch_up()


def until_stopped_or_held_back(run):
    wait_for(lambda: run.process.poll() is not None or held_back_by(run), "it to stop or to hold a table back", SOON)
    end(run)


def restart(server, meanwhile=lambda data: None):
    server.stop(signal.SIGINT if server.settings.get("wal_level") else signal.SIGTERM)
    meanwhile(server.folder / "data")
    server.start()


def replicate(primary, replica):
    word = "MASTER" if replica.is_mariadb else "SOURCE"
    with primary.connect() as admin:
        execute(admin, "CREATE USER replica IDENTIFIED BY 'secret'; GRANT REPLICATION SLAVE ON *.* TO replica")
    login = f"{word}_USER = 'replica', {word}_PASSWORD = 'secret'"
    link = f"{word}_HOST = '127.0.0.1', {word}_PORT = {primary.port}, {login}"
    with replica.connect() as admin:
        if replica.is_mariadb:
            execute(admin, f"RESET MASTER; CHANGE MASTER TO {link}, MASTER_USE_GTID = slave_pos; START SLAVE")
        else:
            execute(admin, f"CHANGE REPLICATION SOURCE TO {link}, GET_SOURCE_PUBLIC_KEY = 1; START REPLICA")


@pytest.mark.parametrize("kind", ["mysql", heavy("mariadb")])
def test_a_replica_that_does_not_log_what_it_applies_is_refused(new_database, new_pipeline, kind):
    db = new_database(kind, settings={})
    primary, replica = db.server, new_database(kind, settings={"log-slave-updates": "OFF"}).server
    replicate(primary, replica)

    def write(*statements):
        with primary.connect(db.name) as writer, replica.connect() as reader:
            for statement in statements:
                execute(writer, statement)
            exists = f"SELECT 1 FROM information_schema.tables WHERE table_schema = '{db.name}'"
            rows = f"SELECT * FROM {db.name}.t"
            wait_for(lambda: execute(reader, exists) and execute(reader, rows) == execute(writer, rows), "it", SOON)

    write("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    db.server = replica
    pipeline, setting = new_pipeline(db, "iceberg"), "log_(replica|slave)_updates"
    assert re.search(setting, refusal(pipeline))
    result = pipeline.command("validate", "--connect")
    assert (result.returncode, bool(re.search(setting, result.stdout))) == (1, True)

    replica.settings["log-slave-updates"] = "ON"
    restart(replica)
    pipeline.catch_up()
    write("INSERT INTO t VALUES (2)")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"id": 1}, {"id": 2}]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["mysql", "mariadb"])
def test_a_server_that_becomes_such_a_replica_stops_the_run(new_database, new_pipeline, kind):
    db, primary = new_database(kind, settings={"log-slave-updates": "OFF"}), new_database(kind, settings={}).server
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    run = pipeline.start()
    until_current(run, pipeline, "t")
    with primary.connect() as admin:
        unlogged = f"CREATE DATABASE {db.name}; CREATE TABLE {db.name}.t (id int PRIMARY KEY, n int)"
        execute(admin, f"SET sql_log_bin = 0; {unlogged}; SET sql_log_bin = 1; INSERT INTO {db.name}.t VALUES (3, 0)")
    replicate(primary, db.server)
    wait_for(lambda: len(db.rows("t")) == 3, "the replica", SOON)
    # It looks at the server once a minute.
    assert run.wait() == 1
    assert re.search("log_(replica|slave)_updates", run.log)


def inherit(db, child, parent, key):
    db.execute(f"CREATE TABLE {child} (PRIMARY KEY (id)) INHERITS ({parent}); INSERT INTO {child} VALUES ({key}, 0)")


def test_a_parent_is_refused_until_the_tables_that_inherit_from_it_are_captured(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)")
    inherit(db, "t_2025", "t", 1)
    inherit(db, "t_2025_q4", "t_2025", 2)
    pipeline, name = new_pipeline(db, "iceberg"), db.namespace
    pipeline.source["tables"] = db.pattern("t")
    log = refusal(pipeline)
    assert ("t_2025" in log, "route" in log) == (True, True)
    assert pipeline.command("validate", "--connect").returncode == 1
    pipeline.source["tables"] = db.pattern("t", "t_2025")
    assert "t_2025_q4" in pipeline.command("validate", "--connect").stdout

    pipeline.source["tables"] = db.pattern("t", r"t_\.*")
    pipeline.rules["route"] = {"source-table": rf"{name}.t\.*", "sink-table": f"{name}.t", "keys-disjoint": True}
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 1")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"id": 1, "n": 1}, {"id": 2, "n": 1}]


def test_a_table_that_comes_to_inherit_from_a_captured_one_is_named(db, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"], pipeline.settings["http.listen"] = db.pattern("t"), 0
    run = pipeline.start()
    until_current(run, pipeline, "t")
    inherit(db, "t_2026", "t", 3)
    until_stopped_or_held_back(run)
    assert "t_2026" in run.log
    assert "t_2026" in refusal(pipeline)


@pytest.mark.parametrize("kind", ["postgres", heavy("mysql"), heavy("mysql-no-gtids"), heavy("mariadb")])
@pytest.mark.parametrize("writes_first", [False, True], ids=["refused first", "written first"])
def test_a_database_restored_from_a_cold_copy_is_refused_until_the_log_is_skipped(
    new_database, new_pipeline, kind, writes_first
):
    db = new_database(kind, settings={})
    simple_table(db)
    pipeline, backup = new_pipeline(db, "iceberg"), db.server.folder / "backup"
    pipeline.catch_up()

    def write(first, rows):
        """Transactions of one size, so that both histories have commits at the same offsets."""
        db.execute(*(f"INSERT INTO t VALUES ({key}, 0)" for key in range(first, first + rows)))

    def restore(data):
        shutil.rmtree(data)
        backup.rename(data)

    restart(db.server, lambda data: subprocess.run(["cp", "-a", data, backup], check=True))
    write(1000, 200)
    pipeline.catch_up()
    before = pipeline.iceberg_rows("t")
    assert len(before) == 202
    # A binlog file has its creation time in whole seconds, and MariaDB restarts faster than that.
    second = int(time.time())
    wait_for(lambda: int(time.time()) > second, "the next second")
    restart(db.server, restore)
    if not writes_first:
        assert "--skip-log" in refusal(pipeline)
    for first in 2000, 4000:
        write(first, 1000)
        assert "--skip-log" in refusal(pipeline)
    assert pipeline.iceberg_rows("t") == before
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def partitioned(db):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (100); INSERT INTO t VALUES (1, 0)",
    )


FILL = "INSERT INTO high VALUES (100, 0), (101, 0)"


@pytest.mark.parametrize(
    ("fill", "is_running"),
    [
        (f"SAVEPOINT s; {FILL}; RELEASE s", False),
        (f"SAVEPOINT s; {FILL}; RELEASE s", True),
        (f"DO $$ BEGIN {FILL}; EXCEPTION WHEN unique_violation THEN NULL; END $$", False),
    ],
    ids=["savepoint-stopped", "savepoint-running", "exception block"],
)
def test_a_partition_that_is_made_filled_and_attached_in_one_transaction_arrives(db, new_pipeline, fill, is_running):
    partitioned(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    run = is_running and pipeline.start().until_started()
    db.execute(f"BEGIN; CREATE TABLE high (LIKE t); {fill}; ALTER TABLE t ATTACH PARTITION high DEFAULT; COMMIT")
    if run:
        until_current(run, pipeline, "t")
    else:
        pipeline.catch_up()
        pipeline.assert_iceberg_is_current("t")


LOAD = "INSERT INTO t VALUES (3, 0); UPDATE t SET n = 1 WHERE id = 2; DELETE FROM t WHERE id = 1"


@pytest.mark.parametrize(
    ("scope", "leave", "come_back"),
    [
        ("ALL TABLES", "ALTER TABLE t SET UNLOGGED", "ALTER TABLE t SET LOGGED"),
        ("TABLES IN SCHEMA {0}", "ALTER TABLE t SET UNLOGGED", "ALTER TABLE t SET LOGGED"),
        ("ALL TABLES", "ALTER TABLE t SET UNLOGGED", "ALTER TABLE t SET LOGGED|VACUUM FULL t"),
        (
            "TABLES IN SCHEMA {0}",
            "ALTER TABLE t SET SCHEMA public; SET search_path = public",
            "ALTER TABLE t SET SCHEMA {0}",
        ),
        (
            "TABLE t",
            "ALTER PUBLICATION theirs SET (publish = 'insert')",
            "ALTER PUBLICATION theirs SET (publish = 'insert, update, delete, truncate')",
        ),
    ],
    ids=["unlogged", "unlogged in a schema", "unlogged and vacuumed", "in another schema", "only inserts published"],
)
def test_changes_that_were_not_published_for_a_while_are_made_up_for(db, new_pipeline, scope, leave, come_back):
    if "SCHEMA" in scope and db.version() < 150_000:
        scope = "ALL TABLES"
    simple_table(db)
    db.execute(f"CREATE PUBLICATION theirs FOR {scope.format(db.namespace)}")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["debezium.publication.name"] = "theirs"
    pipeline.catch_up()
    db.execute(leave, LOAD, *come_back.format(db.namespace).split("|"))
    catch_up_as_advised(pipeline)
    pipeline.assert_iceberg_is_current("t")


def test_an_unlogged_partition_that_is_added_while_it_runs_is_named(db, new_pipeline):
    partitioned(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings["http.listen"] = 0
    run = pipeline.start()
    until_current(run, pipeline, "t")
    db.execute("CREATE UNLOGGED TABLE high PARTITION OF t DEFAULT", FILL)
    until_stopped_or_held_back(run)
    assert f"{db.namespace}.high" in run.log
    db.execute("ALTER TABLE high SET LOGGED")
    catch_up_as_advised(pipeline)
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize(
    ("column", "value", "statement"),
    [
        ("pair", "(1,sad)", "ALTER TYPE pair DROP ATTRIBUTE a"),
        ("pair", "(1,sad)", "ALTER TYPE pair ADD ATTRIBUTE c int"),
        ("pair", "(1,sad)", "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"),
        ("nest", '("(1,sad)")', "ALTER TYPE pair DROP ATTRIBUTE a"),
        ("named_pair", "(1,sad)", "ALTER TYPE pair DROP ATTRIBUTE a"),
        ("cidr", "10.1.2.3/32", "ALTER TABLE t ALTER v TYPE inet"),
    ],
    ids=["attribute dropped", "attribute added", "label in a composite", "nested", "domain", "cidr to inet"],
)
def test_ddl_that_changes_how_old_values_read_without_a_rewrite_is_noticed(db, new_pipeline, column, value, statement):
    db.execute(
        "CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (a int, b mood); CREATE TYPE nest AS (inside pair)",
        "CREATE DOMAIN named_pair AS pair",
        f"CREATE TABLE t (id int PRIMARY KEY, v {column}); INSERT INTO t VALUES (1, '{value}')",
    )
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute(statement)
    catch_up_as_advised(pipeline)
    assert pipeline.iceberg_rows("t") == [{"id": 1, "v": db.value("SELECT format('%s', v) FROM t")}]


@on("mysql")
@pytest.mark.parametrize("writes", [[], ["INSERT INTO t VALUES (3, 0)"]], ids=["emptied", "written to"])
def test_rows_that_a_change_of_engine_discards_go(db, new_pipeline, writes):
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute(
        "ALTER TABLE t ENGINE = BLACKHOLE", *writes, "ALTER TABLE t ENGINE = InnoDB", "INSERT INTO t VALUES (4, 0)"
    )
    catch_up_as_advised(pipeline)
    assert pipeline.iceberg_rows("t") == [{"id": 4, "n": 0}]


BY_INDEX = "CREATE UNIQUE INDEX i ON t (id); ALTER TABLE t REPLICA IDENTITY USING INDEX i"


@pytest.mark.parametrize(
    ("db", "add", "drop"),
    [
        (
            "postgres",
            "ALTER TABLE t ADD PRIMARY KEY (id), REPLICA IDENTITY FULL",
            "ALTER TABLE t DROP CONSTRAINT t_pkey",
        ),
        (
            "postgres",
            "ALTER TABLE t ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT",
            "ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL",
        ),
        ("postgres", BY_INDEX, "ALTER TABLE t REPLICA IDENTITY FULL; DROP INDEX i"),
        ("mysql", "ALTER TABLE t ADD PRIMARY KEY (id)", "ALTER TABLE t DROP PRIMARY KEY"),
    ],
    ids=["full identity", "default identity", "identity index", "mysql"],
    indirect=["db"],
)
def test_a_duplicate_that_came_and_went_while_there_was_no_key_takes_no_row_along(db, new_pipeline, add, drop):
    db.execute("CREATE TABLE t (id int NOT NULL, n int)", add, "INSERT INTO t VALUES (1, 0), (2, 0)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute(drop, "INSERT INTO t VALUES (1, 9)", "DELETE FROM t WHERE n = 9", add)
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"id": 1, "n": 0}, {"id": 2, "n": 0}]


@pytest.mark.parametrize("key", ["ALTER TABLE t ADD PRIMARY KEY (id)", BY_INDEX], ids=["primary key", "identity index"])
def test_a_rebuilt_key_causes_no_copy(db, new_pipeline, key):
    db.execute("CREATE TABLE t (id int NOT NULL, n int)", key, "INSERT INTO t VALUES (1, 0), (2, 0)")
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    db.execute("REINDEX TABLE CONCURRENTLY t", "UPDATE t SET n = 1 WHERE id = 1")
    assert [change["op"] for change in pipeline.printed()] == ["u"]
    db.execute("REINDEX TABLE t", "VACUUM FULL t")
    assert pipeline.printed() == []


OLD, NEW = (json.dumps({"k": word, "padding": word * 3000}) for word in ("old", "newer"))
# What follows an update that left the document alone.
SEQUELS = {
    "overwritten": f"UPDATE t SET n = 2, doc = '{NEW}'",
    "deleted": "DELETE FROM t",
    "made again": f"DELETE FROM t; INSERT INTO t VALUES (1, 2, '{NEW}')",
    "its key taken": f"UPDATE t SET id = 2; INSERT INTO t VALUES (1, 2, '{NEW}')",
}


def deliver_a_toasted_history(db, pipeline, sequel):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n int, doc text); ALTER TABLE t ALTER doc SET STORAGE EXTERNAL",
        f"INSERT INTO t VALUES (1, 0, '{OLD}'); CREATE TABLE other (id int PRIMARY KEY)",
    )
    pipeline.catch_up()
    # Another table's new column makes the sinks commit between the two.
    db.execute("UPDATE t SET n = 1", "ALTER TABLE other ADD more int", "INSERT INTO other VALUES (1)", SEQUELS[sequel])
    return pipeline.catch_up()


def test_a_toasted_value_behind_a_savepoint_and_a_long_backlog_costs_no_copy(db, new_pipeline):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n int, doc text); ALTER TABLE t ALTER doc SET STORAGE EXTERNAL",
        f"INSERT INTO t VALUES (1, 0, '{OLD}'); CREATE TABLE other (id int PRIMARY KEY, filler text)",
    )
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.sinks[0]["tables"] = f"{db.namespace}.t"
    pipeline.catch_up()
    db.execute("BEGIN; SAVEPOINT s; UPDATE t SET n = 1; COMMIT", db.fill("other", "n, repeat('x', 1000)", 15_000))
    changes = pipeline.printed()
    assert [change["op"] for change in changes] == ["u", "u"]
    assert changes[-1]["after"] == {"id": 1, "n": 1, "doc": OLD}
    pipeline.assert_iceberg_is_current("t")


def versions_in_iceberg(pipeline, column):
    table = pipeline.iceberg("t")
    scans = (table.scan(snapshot_id=snapshot.snapshot_id).to_arrow().to_pylist() for snapshot in history(table))
    return {(row["n"], row[column]) for rows in scans for row in rows}


@pytest.mark.parametrize("sequel", SEQUELS)
def test_a_row_never_shows_a_toasted_value_that_it_did_not_have_then(db, new_pipeline, kafka, sequel):
    pipeline = new_pipeline(db, "kafka", "iceberg")
    deliver_a_toasted_history(db, pipeline, sequel)

    def brief(versions):
        return {(n, {OLD: "old", NEW: "new"}.get(doc, doc)) for n, doc in versions}

    records, true = read_topic(kafka, f"{db.namespace}.t"), {(0, "old"), (1, "old"), (2, "new")}
    rows = [record.value["after"] for record in records]
    assert brief((row["n"], row["doc"]) for row in rows if row) <= true | {(1, PLACEHOLDER)}
    latest = {record.key: record.value["after"] for record in records}
    assert in_order(filter(None, latest.values())) == db.rows("t")
    assert brief(versions_in_iceberg(pipeline, "doc")) <= true
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize("sequel", ["overwritten", "deleted"])
@pytest.mark.parametrize(
    ("expression", "evaluate"),
    [
        ("CAST(PARSE_JSON(doc)['k'] AS STRING)", lambda doc: json.loads(doc)["k"]),
        ("SHA256(doc)", lambda doc: hashlib.sha256(doc.encode()).hexdigest()),
    ],
    ids=["PARSE_JSON", "SHA256"],
)
def test_no_rule_is_evaluated_on_a_toasted_value_that_is_not_known(db, new_pipeline, expression, evaluate, sequel):
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", "projection": f"id, n, {expression} AS v"}
    run = deliver_a_toasted_history(db, pipeline, sequel)
    true = {(0, evaluate(OLD)), (1, evaluate(OLD)), (2, evaluate(NEW))}
    rows = [change["after"] for change in run.printed() if change["table"] == f"{db.namespace}.t"]
    assert {(row["n"], row["v"]) for row in rows if row} <= true | {(1, PLACEHOLDER)}
    assert versions_in_iceberg(pipeline, "v") <= true
    expected = [{"id": row["id"], "n": row["n"], "v": evaluate(row["doc"])} for row in db.rows("t")]
    assert (pipeline.iceberg_rows("t"), rows[-1]) == (expected, expected[0] if expected else None)


@pytest.mark.heavy
@pytest.mark.parametrize("is_dropped", [False, True], ids=["inactive", "dropped"])
def test_a_log_that_waits_for_an_absent_standby_shows_as_lag(new_database, new_pipeline, is_dropped):
    db = new_database("postgres-17", {})
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings |= {"http.listen": 0, "http.stall-timeout": "3s"}
    run = pipeline.start()
    until_current(run, pipeline, "t")
    db.execute(
        "SELECT pg_create_physical_replication_slot('absentee', true)",
        "ALTER SYSTEM SET synchronized_standby_slots = 'absentee'",
        "SELECT pg_reload_conf()",
    )
    wait_for(lambda: db.value("SHOW synchronized_standby_slots"), "the setting")
    if is_dropped:
        db.execute("SELECT pg_drop_replication_slot('absentee')")
    db.execute("INSERT INTO t VALUES (3, 0)")
    run.until(lambda: run.get("/healthz")[0] == 503, "it to go red", SOON)
    run.until(lambda: pipeline.command("status", "--max-lag", "3s").returncode == 1, "the lag to grow", SOON)
    run.until(lambda: "absentee" in run.log, "the log to name the slot", SOON)
    assert len(pipeline.iceberg_rows("t")) == 2

    db.execute("ALTER SYSTEM RESET synchronized_standby_slots", "SELECT pg_reload_conf()")
    until_current(run, pipeline, "t")
    run.until(lambda: run.get("/healthz")[0] == 200, "it to go green", SOON)


def test_padding_does_not_count_in_a_comparison_and_is_still_delivered(db, new_pipeline, kafka):
    db.execute(
        "CREATE TABLE t (state char(8) PRIMARY KEY, short char(5), loose varchar(9))",
        "INSERT INTO t VALUES ('paid', 'paid', 'paid'), ('open', 'void', 'void')",
    )
    conditions = [
        "state = 'paid'",
        "state = 'paid  '",
        "state <> 'paid'",
        "state IN ('paid', 'sent')",
        "state > 'open'",
        "state BETWEEN 'a' AND 'paid'",
        "state IS DISTINCT FROM 'paid'",
        "state = short",
        "state = loose",
        "CASE state WHEN 'paid' THEN true ELSE false END",
        "NULLIF(state, 'paid') IS NULL",
    ]
    projection = ", ".join(["state", *(f"{condition} AS c{n}" for n, condition in enumerate(conditions))])
    pipeline = new_pipeline(db, "kafka", "iceberg")
    rule = {"projection": projection, "filter": "state = 'paid' OR state = 'open'"}
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", **rule}
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES ('void', '', '')", "UPDATE t SET short = 'open' WHERE state = 'open'")
    pipeline.catch_up()
    db.execute(f"CREATE VIEW expected AS SELECT {projection} FROM t WHERE {rule['filter']}")
    assert pipeline.iceberg_rows("t") == db.rows("expected")
    keys = {record.key for record in read_topic(kafka, f"{db.namespace}.t")}
    assert keys == {b'{"state":"paid    "}', b'{"state":"open    "}'}


def test_padding_does_not_count_in_a_join(db, new_pipeline):
    for table, column in ("a", "char(8)"), ("b", "varchar(8)"):
        db.execute(
            f"CREATE TABLE {table} (id int PRIMARY KEY, {table}_code {column}, at timestamp NOT NULL)",
            f"ALTER TABLE {table} REPLICA IDENTITY FULL",
            f"INSERT INTO {table} VALUES (1, 'x', '{at(0)}'), (2, '{table}', '{at(0)}')",
        )
    pipeline, name = new_pipeline(db, "iceberg"), db.namespace
    join = {"name": f"{name}.j", "left": f"{name}.a", "right": f"{name}.b", "key": "a_code = b_code", "after": "1d"}
    pipeline.rules["watermark"] = {"source-table": rf"{name}.\.*", "column": "at", "delay": "30d"}
    pipeline.rules["join"] = join | {"projection": "a_code, b_code"}
    pipeline.catch_up()
    assert delivered(pipeline, "j") == [{"a_code": "x       ", "b_code": "x"}]


def test_padding_does_not_count_in_a_group(db, new_pipeline):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, fixed char(8), loose bpchar); ALTER TABLE t REPLICA IDENTITY FULL",
        "INSERT INTO t VALUES (1, 'paid', 'x'), (2, 'paid', 'x  '), (3, 'open', 'x ')",
    )
    pipeline, name = new_pipeline(db, "iceberg"), db.namespace
    window = {"source-table": f"{name}.t", "type": "global"}
    pipeline.rules["window"] = [
        window | {"name": f"{name}.by_fixed", "group-by": "fixed", "aggregate": "COUNT(DISTINCT loose) AS n"},
        window
        | {"name": f"{name}.by_loose", "group-by": "loose", "aggregate": "COUNT(*) FILTER (WHERE fixed = 'paid') AS n"},
    ]
    pipeline.catch_up()
    assert [(row["loose"].rstrip(), row["n"]) for row in pipeline.iceberg_rows("by_loose")] == [("x", 2)]
    assert pipeline.iceberg_rows("by_fixed") == [{"fixed": "open    ", "n": 1}, {"fixed": "paid    ", "n": 1}]


@pytest.mark.parametrize(
    ("db", "blind", "exact"),
    [("postgres", "citext", "text"), ("mysql", "varchar(9)", "varchar(9) COLLATE utf8mb4_0900_bin")],
    ids=["postgres", "mysql"],
    indirect=["db"],
)
def test_a_comparison_on_a_column_that_ignores_case_draws_a_warning(db, new_pipeline, blind, exact):
    if blind == "citext":
        db.execute("CREATE EXTENSION citext")
    db.execute(
        f"CREATE TABLE t (id int PRIMARY KEY, state {blind}, code {exact})",
        "INSERT INTO t VALUES (1, 'paid', 'a'), (2, 'PAID', 'a'), (3, 'open', 'a')",
    )
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "iceberg")

    def warnings(condition):
        pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", "filter": condition}
        problems = pipeline.report("validate", "--connect")["files"][0]["problems"]
        return [problem for problem in problems if problem.get("id") == "collation"]

    for condition in "state = 'paid'", "state IN ('paid', 'sent')":
        assert [("state" in found["message"], "LOWER" in found["fix"]) for found in warnings(condition)] == [
            (True, True)
        ]
    assert warnings("code = 'a' AND state IS NOT NULL") == warnings("LOWER(state) = 'paid'") == []
    pipeline.catch_up()
    assert sorted(row["id"] for row in pipeline.iceberg_rows("t")) == [1, 2]


@on("mysql")
def test_a_generated_key_that_the_catalog_hides_is_not_a_cause_for_copy_after_copy(db, new_pipeline, cleanup):
    setting = "SET GLOBAL show_gipk_in_create_table_and_information_schema"
    cleanup.callback(db.execute, f"{setting} = ON")
    db.execute(f"{setting} = OFF", "SET sql_generate_invisible_primary_key = ON", "CREATE TABLE t (id int, n int)")
    db.execute("INSERT INTO t VALUES (1, 0)")
    pipeline, changes = new_pipeline(db, "print", "iceberg"), []
    pipeline.catch_up()
    for statement in "INSERT INTO t VALUES (2, 0)", "UPDATE t SET n = 1 WHERE id = 1", "DELETE FROM t WHERE id = 2":
        db.execute(statement)
        changes.append([change["op"] for change in pipeline.printed()])
    assert changes[1:] == [["u"], ["d"]]
    assert [(row["id"], row["n"]) for row in pipeline.iceberg_rows("t")] == [(1, 1)]


@pytest.mark.parametrize("phase", ["copy", "log"])
def test_a_byte_that_is_no_utf8_fails_its_row_alone(db, new_pipeline, phase):
    with db.server.connect() as admin:
        admin.execute(f"DROP DATABASE {db.name} WITH (FORCE)")
        admin.execute(f"CREATE DATABASE {db.name} ENCODING 'SQL_ASCII' TEMPLATE template0")
        admin.execute(f"ALTER DATABASE {db.name} SET search_path = {db.namespace}")
        admin.execute(f"ALTER DATABASE {db.name} SET client_encoding = 'UTF8'")
    db.execute(f"CREATE SCHEMA {db.namespace}; CREATE TABLE t (id int PRIMARY KEY, word text)")
    pipeline = new_pipeline(db, "iceberg")
    if phase == "log":
        pipeline.catch_up()
    db.execute(r"INSERT INTO t VALUES (1, 'café'), (2, E'caf\xe9'), (3, 'tea')")
    log = refusal(pipeline)
    assert all(word in log for word in (f"{db.namespace}.t", "id=2", "word", "dead-letter")), log

    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": f"{db.namespace}.dead"}
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"id": 1, "word": "café"}, {"id": 3, "word": "tea"}]
    assert [letter["key"] for letter in pipeline.iceberg_rows("dead")] == ['{"id":2}']
    db.execute("UPDATE t SET word = 'café' WHERE id = 2")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@on("mariadb")
def test_an_ed25519_login_works(db, new_pipeline):
    simple_table(db)
    db.execute("INSTALL SONAME 'auth_ed25519'", f"ALTER USER {db.name} IDENTIFIED VIA ed25519 USING PASSWORD('secret')")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (3, 0)")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    pipeline.source["password"] = "hunter2"
    log = pipeline.refusal()
    assert ("Access denied" in log, "hunter2" in log) == (True, False)
