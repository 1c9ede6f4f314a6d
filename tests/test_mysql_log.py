"""Positions in the binlog, events that cannot be read, and what `validate --connect` asks of the server."""

import json
import signal
import time
import uuid

import pytest

from servers import wait_for
from support.kafka import read_topic, replay
from support.kinds import heavy, on, on_every_mysql, on_mysql_and_mariadb
from support.mysql import run
from support.pipeline import crash_at
from support.proxy import Proxy
from support.ways_on import follow_advice

own_mysql_and_mariadb = pytest.mark.parametrize("kind", ["mysql", pytest.param("mariadb", marks=pytest.mark.heavy)])


def simple_table(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 0)")


def ids(changes):
    return [(change["op"], change["after"]["id"]) for change in changes]


@pytest.fixture
def pipeline(db, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.catch_up()
    return pipeline


@on_every_mysql
def test_each_startup_mode(db, new_pipeline):
    simple_table(db)
    file, offset, *_ = head = db.head()
    gtids = db.value("SELECT @@gtid_binlog_pos") if db.server.is_mariadb else head[4]
    # MariaDB's times are in whole seconds.
    second = int(time.time()) + 1
    wait_for(lambda: time.time() > second, "the next second")
    db.execute("FLUSH BINARY LOGS", "INSERT INTO t VALUES (2, 0)")
    specific = "scan.startup.specific-offset"
    cases = [
        ("initial", {}, [("r", 1), ("r", 2)]),
        ("snapshot", {}, [("r", 1), ("r", 2)]),
        ("latest-offset", {}, []),
        ("earliest-offset", {}, [("c", 1), ("c", 2)]),
        ("timestamp", {"scan.startup.timestamp-millis": second * 1000}, [("c", 2)]),
        ("specific-offset", {f"{specific}.file": file, f"{specific}.pos": offset}, [("c", 2)]),
        *([("specific-offset", {f"{specific}.gtid-set": gtids}, [("c", 2)])] if gtids else []),
    ]
    pipelines = []
    for number, (mode, options, expected) in enumerate(cases):
        pipeline = new_pipeline(db, "print")
        pipeline.source |= {"scan.startup.mode": mode, **options}
        pipeline.settings["state.dir"] = f"state{number}"
        assert ids(pipeline.printed()) == expected, (mode, options)
        pipelines.append(pipeline)
    db.execute("INSERT INTO t VALUES (3, 0)")
    for (mode, _, _), pipeline in zip(cases, pipelines, strict=True):
        assert ids(pipeline.printed()) == ([] if mode == "snapshot" else [("c", 3)]), mode


@on("mysql")
def test_holes_and_tags_in_the_gtid_set_are_kept(db, pipeline):
    other = uuid.uuid4()

    def commit(gtid, key):
        db.execute(f"SET gtid_next = '{other}:{gtid}'", f"BEGIN; INSERT INTO t VALUES ({key}, 0); COMMIT")

    for gtid, key in ("1", 11), ("2", 12), ("5", 15), ("blue:2", 22):
        commit(gtid, key)
    assert len(pipeline.printed()) == 4
    assert f"{other}:1-2:5-5,{other}:blue:2-2" in pipeline.checkpoint()["source"]["position"]["gtids"]
    commit("4", 14)
    commit("blue:1", 21)
    assert ids(pipeline.printed()) == [("c", 14), ("c", 21)]


@pytest.mark.parametrize("kind", ["mysql", heavy("mysql-no-gtids"), heavy("mariadb")])
def test_checkpoints_advance_while_idle_and_a_purged_binlog_stops_the_run(new_database, new_pipeline, kind):
    db = new_database(kind, settings={})
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"] = db.pattern("t")
    pipeline.catch_up()

    def purge():
        db.execute(f"PURGE BINARY LOGS TO '{db.head()[0]}'")
        return db.value("SHOW BINARY LOGS") == db.head()[0]

    running = pipeline.start().until_started()
    db.execute("CREATE TABLE busy (id int)", "INSERT INTO busy VALUES (1)", "FLUSH BINARY LOGS")
    running.until(lambda: pipeline.checkpoint()["source"]["position"]["file"] == db.head()[0], "an idle checkpoint")
    running.kill()
    wait_for(purge, "the purge")
    db.execute("INSERT INTO t VALUES (2, 0)")
    pipeline.catch_up()

    db.execute("DELETE FROM t WHERE id = 1", "FLUSH BINARY LOGS")
    wait_for(purge, "the purge")
    assert f"pipeline resnapshot {pipeline.file} --skip-log" in pipeline.refusal()
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize("kind", ["mysql", heavy("mysql-no-gtids"), heavy("mariadb")])
def test_a_promoted_replica_is_continued_by_gtid_and_refused_without(new_database, new_pipeline, kafka, kind):
    db = new_database(kind, settings={})
    replica = new_database(kind, settings={"log-slave-updates": "ON"}).server
    db.execute("CREATE USER replica IDENTIFIED BY 'secret'", "GRANT REPLICATION SLAVE ON *.* TO replica")
    word = "MASTER" if replica.is_mariadb else "SOURCE"
    login = f"{word}_USER = 'replica', {word}_PASSWORD = 'secret'"
    link = f"{word}_HOST = '127.0.0.1', {word}_PORT = {db.server.port}, {login}"
    with replica.connect() as admin:
        if replica.is_mariadb:
            run(admin, f"RESET MASTER; CHANGE MASTER TO {link}, MASTER_USE_GTID = slave_pos; START SLAVE")
        else:
            run(admin, f"CHANGE REPLICATION SOURCE TO {link}, GET_SOURCE_PUBLIC_KEY = 1; START REPLICA")
    simple_table(db)
    pipeline = new_pipeline(db, "kafka")
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (2, 0)", "CREATE DATABASE replicated")
    with replica.connect() as admin:
        wait_for(lambda: run(admin, "SHOW DATABASES LIKE 'replicated'"), "the replica")
        run(admin, "STOP REPLICA")
    db.server.stop()
    db.server, pipeline.source["port"] = replica, replica.port
    db.execute("INSERT INTO t VALUES (3, 0)")
    if kind == "mysql-no-gtids":
        assert "and there are no GTIDs" in pipeline.refusal()
    else:
        pipeline.catch_up()
        assert replay(read_topic(kafka, f"{db.name}.t")) == db.rows("t")


@on("mysql", "mysql-no-gtids")
def test_a_compressed_transaction_arrives_once(db, pipeline):
    db.execute("SET binlog_transaction_compression = ON", db.fill("t", "n + 1, 0", 1000), "DELETE FROM t WHERE id = 5")
    pipeline.start(fault="stored:2").wait()
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize(
    ("db", "statements", "words"),
    [
        ("mysql", ["SET binlog_row_image = MINIMAL", "UPDATE t SET n = 5"], "with columns left out"),
        ("mysql", ["SET binlog_format = STATEMENT", "UPDATE t SET n = 5"], "logged as a statement, without its rows"),
        heavy(
            "mariadb",
            ["SET GLOBAL log_bin_compress = ON", "UPDATE j SET id = 2", "SET GLOBAL log_bin_compress = OFF"],
            "compressed",
        ),
    ],
    indirect=["db"],
)
def test_rows_that_cannot_be_read_stop_the_run_and_only_for_captured_tables(
    db, new_pipeline, tmp_path, statements, words
):
    simple_table(db)
    db.execute("CREATE TABLE j (id int PRIMARY KEY, doc json)", "CREATE TABLE other (id int PRIMARY KEY)")
    db.execute("INSERT INTO j VALUES (1, JSON_OBJECT('k', 1, 'padding', REPEAT('x', 5000)))")
    pipeline, bystander = new_pipeline(db, "iceberg"), new_pipeline(db, "print")
    bystander.source["tables"], bystander.settings["state.dir"] = db.pattern("other"), "bystander"
    bystander.settings["acknowledge"] = ["statement-logging"]
    pipeline.catch_up()
    bystander.catch_up()
    db.execute(*statements)
    db.execute("INSERT INTO other VALUES (1)")
    assert ids(bystander.printed()) == [("c", 1)]
    assert "again" not in bystander.runs[-1].log
    for _ in range(2):
        assert words in pipeline.refusal()
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t", "j", "other")


@on_mysql_and_mariadb
@pytest.mark.parametrize(
    "write",
    ["UPDATE {0}.v SET n = 5", "INSERT INTO log VALUES (1)", "DO {0}.f()"],
    ids=["view", "trigger", "function"],
)
def test_a_logged_statement_that_may_reach_a_captured_table_stops_the_run(db, new_database, new_pipeline, write):
    other = new_database("mariadb" if db.server.is_mariadb else "mysql")
    simple_table(db)
    db.execute("CREATE VIEW v AS SELECT * FROM t")
    db.execute("CREATE FUNCTION f() RETURNS int DETERMINISTIC BEGIN UPDATE t SET n = 5; RETURN 1; END")
    other.execute("CREATE TABLE log (id int)", "CREATE TABLE apart (id int)")
    other.execute(f"CREATE TRIGGER copies AFTER INSERT ON log FOR EACH ROW UPDATE {db.name}.t SET n = 5")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    if not db.server.is_mariadb:
        other.execute("SET binlog_format = STATEMENT", "INSERT INTO apart VALUES (1)")
        pipeline.catch_up()

    other.execute("SET binlog_format = STATEMENT", write.format(db.name))
    follow_advice(pipeline, pipeline.refusal())
    assert pipeline.iceberg_rows("t") == [{"id": 1, "n": 5}]


@on_mysql_and_mariadb
def test_an_xa_transaction_that_was_prepared_before_the_start_arrives_when_it_commits(db, new_pipeline):
    simple_table(db)
    db.execute(f"XA START '{db.name}'; UPDATE t SET n = 5; XA END '{db.name}'; XA PREPARE '{db.name}'")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute(f"XA COMMIT '{db.name}'")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"id": 1, "n": 5}]


def test_a_binlog_whose_numbers_start_again_is_followed_by_gtid(new_database, new_pipeline):
    db = new_database("mysql", settings={})
    db.execute(*["FLUSH BINARY LOGS"] * 3)
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    db.execute(
        "RESET BINARY LOGS AND GTIDS", f"SET GLOBAL gtid_purged = '{db.head()[4]}'", "INSERT INTO t VALUES (2, 0)"
    )
    assert ids(pipeline.printed()) == [("c", 2)]


@on_mysql_and_mariadb
def test_without_a_copy_a_new_table_is_captured_from_its_first_row(db, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["scan.startup.mode"] = "latest-offset"
    running = pipeline.start().until_started()
    running.process.send_signal(signal.SIGSTOP)
    db.execute("CREATE TABLE n (id int PRIMARY KEY, flag boolean)", "INSERT INTO n VALUES (1, true)")
    running.process.send_signal(signal.SIGCONT)
    running.until_logged(f"created Iceberg table {db.name}.n").stop()
    pipeline.catch_up()
    assert [row["flag"] is True for row in pipeline.iceberg_rows("n")] == [True]


@on("mysql-no-gtids", "mariadb")
def test_rows_that_are_logged_and_then_rolled_back_do_not_stay(db, pipeline):
    db.execute(f"CREATE DATABASE {db.name}x", f"CREATE TABLE {db.name}x.m (id int) ENGINE = MyISAM")
    db.execute(
        "BEGIN; INSERT INTO t VALUES (2, 0); SAVEPOINT s; INSERT INTO t VALUES (3, 0)",
        f"INSERT INTO {db.name}x.m VALUES (1); ROLLBACK TO s; COMMIT",
    )
    log = pipeline.catch_up().log
    pipeline.assert_iceberg_is_current("t")
    # MySQL 8.4 takes them out of its log.
    assert ("were rolled back" in log) == db.server.is_mariadb


@on_mysql_and_mariadb
def test_statements_that_concern_no_captured_table_never_stop_it(db, pipeline):
    pipeline.source["tables"] = db.pattern("t")
    db.execute(
        f"ALTER USER {db.name} IDENTIFIED BY 'secret'",
        "CREATE TABLE o (d date DEFAULT (curdate())) PARTITION BY KEY (d) PARTITIONS 2",
        "CREATE TABLE copy SELECT * FROM t",
        "CREATE TABLE IF NOT EXISTS t (id int)",
        "CREATE PROCEDURE p() BEGIN DELETE FROM t; DROP TABLE t; END",
        "ALTER TABLE t ADD INDEX (n), ENGINE = InnoDB, COMMENT = 'drop n'",
        "INSERT INTO t VALUES (2, 0)",
    )
    assert ids(pipeline.printed()) == [("c", 2)]


@on_mysql_and_mariadb
@pytest.mark.parametrize(("shadow", "old"), [("_t_gho", "_t_del"), ("_t_new", "_t_old")], ids=["gh-ost", "pt-osc"])
def test_an_online_migration_is_an_alter_and_its_copy_is_not_delivered(db, pipeline, shadow, old):
    for key, change in (2, "ADD c int DEFAULT 9"), (3, "RENAME COLUMN n TO m"):
        db.execute(
            f"CREATE TABLE {shadow} LIKE t",
            f"ALTER TABLE {shadow} {change}",
            f"INSERT INTO {shadow} SELECT *{', 9' if key == 2 else ''} FROM t",
            f"RENAME TABLE t TO {old}, {shadow} TO t",
            f"DROP TABLE {old}",
            f"INSERT INTO t VALUES ({key}, 1, 1)",
        )
    assert [(change["table"], change["after"]) for change in pipeline.printed()] == [
        (f"{db.name}.t", {"id": 2, "n": 1, "c": 1}),
        (f"{db.name}.t", {"id": 3, "m": 1, "c": 1}),
    ]
    pipeline.assert_iceberg_is_current("t")
    assert pipeline.iceberg("t").schema().find_field("m").field_id == 2


@on_mysql_and_mariadb
@pytest.mark.parametrize(
    "statements",
    [
        ["ALTER TABLE p MODIFY at datetime(0)"],
        ["ALTER TABLE p DROP PARTITION low"],
        ["ALTER TABLE p ADD twice int AS (id * 2) STORED"],
        ["SET sql_mode = ''", "ALTER TABLE p MODIFY word varchar(2)"],
        ["SET sql_log_bin = 0", "ALTER TABLE p ADD c int DEFAULT 3"],
        [
            "SET sql_log_bin = 0",
            "ALTER TABLE p RENAME COLUMN word TO w",
            "SET sql_log_bin = 1",
            "DELETE FROM p LIMIT 1",
        ],
        ["ALTER TABLE p ADD c datetime(6)", "UPDATE p SET c = at", "ALTER TABLE p MODIFY c datetime"],
        [
            "CREATE TABLE _p_new LIKE p",
            "INSERT INTO _p_new SELECT * FROM p LIMIT 2",
            "RENAME TABLE p TO r, _p_new TO p",
        ],
        ["CREATE TABLE q LIKE p", "INSERT INTO q (id) VALUES (77)", "RENAME TABLE p TO r, q TO p"],
    ],
)
def test_ddl_that_changes_old_rows_copies_the_table_again(db, new_pipeline, statements):
    db.execute(
        "CREATE TABLE p (id int PRIMARY KEY, at datetime(3), word varchar(9)) PARTITION BY RANGE (id)"
        "(PARTITION low VALUES LESS THAN (5), PARTITION high VALUES LESS THAN MAXVALUE)",
        db.fill("p", "n, '2024-01-01 10:00:00.7', 'longer'", 9),
    )
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute(*statements)
    assert "again, because" in pipeline.catch_up().log
    pipeline.assert_iceberg_is_current("p")


@pytest.mark.parametrize("has_grant", [heavy(True), False], ids=["by commit locks", "by gtid_executed"])
def test_a_commit_that_is_logged_but_not_yet_visible_is_waited_for(new_database, new_pipeline, has_grant):
    db = new_database("mysql", settings={})
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, 0", 3000))
    if has_grant:
        db.execute(f"GRANT SELECT ON performance_schema.metadata_locks TO {db.name}")
    # With no replica to acknowledge it, a commit waits between the binlog and the engine.
    db.execute("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'")
    pipeline = new_pipeline(db, "iceberg", chunk=4)
    running = pipeline.start().until_started()
    db.execute("SET GLOBAL rpl_semi_sync_source_timeout = 15000, GLOBAL rpl_semi_sync_source_enabled = 1")
    db.execute("UPDATE t SET n = 1 WHERE id = 3000")
    assert "copied" not in running.log
    running.stop()
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 1000
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@own_mysql_and_mariadb
@pytest.mark.heavy
def test_a_restarted_server_and_cut_and_silent_connections_cost_no_row(new_database, new_pipeline, cleanup, kind):
    db = new_database(kind, settings={})
    simple_table(db)
    proxy = cleanup.enter_context(Proxy(db.server.port))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["port"] = proxy.port
    running = pipeline.start().until_logged("copied")

    def restart():
        db.server.stop(signal.SIGTERM)
        db.server.start()

    for number, fault in enumerate([proxy.cut, proxy.mute_all, restart], start=2):
        fault()
        db.execute(f"INSERT INTO t VALUES ({number}, 0)")
        running.until(lambda: pipeline.iceberg_is_current("t"), "the row")
    assert "has been silent" in running.log


@own_mysql_and_mariadb
def test_validate_prints_the_statements_that_fix_the_server(new_database, new_pipeline, kind):
    wrong = {"binlog-row-metadata": "MINIMAL", "binlog-row-image": "MINIMAL", "binlog-format": "MIXED"}
    db = new_database(kind, settings=wrong)
    db.execute(
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE old (id int PRIMARY KEY) ENGINE = MyISAM",
        "CREATE TABLE child (id int PRIMARY KEY,"
        "CONSTRAINT up FOREIGN KEY (id) REFERENCES parent (id) ON DELETE CASCADE)",
        f"REVOKE REPLICATION SLAVE, REPLICATION CLIENT ON *.* FROM {db.name}",
    )
    pipeline = new_pipeline(db, "print")

    def problems():
        return json.loads(pipeline.command("validate", "--connect", "--format", "json").stdout)["files"][0]["problems"]

    fixes = [problem["fix"] for problem in problems() if problem["severity"] == "error"]
    assert len(fixes) == 6
    assert any("binlog_row_metadata = 'FULL'" in fix for fix in fixes)
    db.execute(*fixes)
    assert problems() == []
    pipeline.source["scan.cascades.enabled"] = False
    [warning] = problems()
    assert f"such as {db.name}.child" in warning["message"]


@on("mysql")
def test_logins(db, pipeline):
    """Users have caching_sha2_password. Without TLS, a first login goes by the server's public key."""
    for key, mode in enumerate(["disable", "require"], start=2):
        db.execute("FLUSH PRIVILEGES", f"INSERT INTO t VALUES ({key}, 0)")
        pipeline.source["ssl.mode"] = mode
        assert ids(pipeline.printed()) == [("c", key)]
    db.execute(f"ALTER USER {db.name} REQUIRE SSL")
    del pipeline.source["ssl.mode"]
    pipeline.catch_up()
    pipeline.source["password"] = "hunter2"
    log = pipeline.refusal()
    assert "Access denied" in log
    assert "hunter2" not in log


@on("mysql")
@pytest.mark.parametrize(
    "statements",
    [
        ["ALTER TABLE u DROP a, ADD c bigint DEFAULT 5"],
        ["ALTER TABLE u ADD c bigint DEFAULT 5", "ALTER TABLE u DROP a"],
        ["ALTER TABLE u RENAME COLUMN a TO c, ADD a bigint"],
    ],
    ids=["one statement", "two statements", "rename"],
)
def test_a_column_that_comes_as_another_goes_is_one_change_even_across_a_crash(db, new_pipeline, statements):
    db.execute("CREATE TABLE u (id int PRIMARY KEY, a text, b text)", "INSERT INTO u VALUES (1, 'a', 'b')")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings["schema.change.behavior"] = "evolve"
    pipeline.catch_up()
    db.execute(*statements)
    crash_at(pipeline, "committed", 2)
    pipeline.catch_up()

    pipeline.assert_iceberg_is_current("u")
    shown = {frozenset(schema.column_names) for schema in pipeline.iceberg("u").schemas().values()}
    assert shown == {frozenset(["id", "a", "b"]), frozenset(db.rows("u")[0])}
    assert not any(" again" in run.log for run in pipeline.runs)
