"""The application never fails, hangs or waits long because of the pipeline."""

import contextlib
import itertools
import os
import re
import select
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from servers import wait_for
from support.kinds import on
from support.outcomes import (
    SOON,
    assert_ends_holding_back,
    assert_shown_as_held_back,
    end,
    held_back,
    run_to_the_present,
    until_current,
)
from support.postgres import PostgresDatabase
from support.proxy import Proxy

OUR_BACKENDS = "pg_stat_activity WHERE datname = current_database() AND application_name ~ '^pipeline'"

on_both = on("postgres", "mysql")
by_any_signal = pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])


def is_postgres(db):
    return isinstance(db, PostgresDatabase)


def tables(db, *names):
    for name in names:
        db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, n int)", f"INSERT INTO {name} VALUES (1, 0), (2, 0)")


def patience(db):
    return "SET lock_timeout = '2s'" if is_postgres(db) else "SET lock_wait_timeout = 2, innodb_lock_wait_timeout = 2"


def as_the_application(db, *statements):
    """Each fails if it waits for a lock for two seconds."""
    db.execute(patience(db), *statements)


def our_connections(db):
    if is_postgres(db):
        return db.value(f"SELECT count(*) FROM {OUR_BACKENDS}")
    # The server notices that a reader of the binlog has gone only when it next writes to it.
    ours = f"user = '{db.name}' AND command NOT LIKE 'Binlog Dump%'"
    return db.value(f"SELECT count(*) FROM information_schema.processlist WHERE {ours}")


def is_waiting(db):
    if is_postgres(db):
        return db.value(f"SELECT count(*) FROM {OUR_BACKENDS} AND wait_event_type = 'Lock'")
    return db.value(
        f"SELECT count(*) FROM information_schema.processlist WHERE user = '{db.name}' AND state LIKE '%lock'"
    )


def names(log, *words):
    """Whether one line has them all."""
    return any(all(re.search(rf"(?<![\w.]){word}\b", line) for word in words) for line in log.splitlines())


def until_blocked(run, db, blocker):
    """A short wait may never be seen on the server."""
    run.until(lambda: is_waiting(db) or names(run.log, blocker), "it to wait for a lock", SOON)


def assert_ends_and_leaves_no_connection(run, db, how=signal.SIGTERM):
    run.process.send_signal(how)
    assert run.process.wait(timeout=10) == (0 if how == signal.SIGTERM else -how), run.log
    wait_for(lambda: not our_connections(db), "its connections to end", 5)


def finish(connection):
    """Awaits what was sent without waiting."""
    wait_for(lambda: connection.pgconn.consume_input() or not connection.pgconn.is_busy(), "a statement to end", 10)
    while result := connection.pgconn.get_result():
        assert not result.error_message


@contextlib.contextmanager
def index_build(db, table):
    """One that waits for an older reader until the block ends. Neither has written, so a slot can be made."""
    with db.connect() as reader, db.connect() as builder:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        builder.pgconn.send_query(f"CREATE INDEX CONCURRENTLY ON {table} (n)".encode())
        pid = builder.info.backend_pid
        wait_for(lambda: db.value(f"SELECT wait_event = 'virtualxid' FROM pg_stat_activity WHERE pid = {pid}"), "it")
        try:
            yield pid
        finally:
            reader.execute("ROLLBACK")
        finish(builder)


@pytest.mark.parametrize("occasion", ["first start", "added", "removed"])
def test_an_index_build_on_one_table_is_named_and_holds_up_no_other(db, new_pipeline, occasion):
    tables(db, "a", "busy", "c")
    pipeline = new_pipeline(db, "iceberg")
    if occasion != "first start":
        pipeline.source["tables"] = db.pattern("c") if occasion == "added" else db.pattern("busy", "c")
        pipeline.catch_up()
        pipeline.source["tables"] = db.pattern(r"\.*") if occasion == "added" else db.pattern("a", "c")
    with index_build(db, "busy") as builder:
        run = pipeline.start()
        until_blocked(run, db, builder)
        as_the_application(db, "ALTER TABLE a ADD more int", "INSERT INTO a VALUES (3)", "INSERT INTO c VALUES (3)")
        until_current(run, pipeline, "a", "c")
        run.until(lambda: names(run.log, f"{db.namespace}.busy", builder), "the log to name the blocker", SOON)
        as_the_application(db, "INSERT INTO busy VALUES (3)")
    if occasion == "removed":
        published = "SELECT count(*) FROM pg_publication_tables WHERE tablename = 'busy'"
        run.until(lambda: not db.value(published), "the table to be unpublished", SOON)
    else:
        until_current(run, pipeline, "busy")
    run.stop()


def test_a_table_that_waits_to_be_published_is_not_reported_as_caught_up(db, new_pipeline):
    tables(db, "a", "busy")
    pipeline = new_pipeline(db, "iceberg")
    with index_build(db, "busy"):
        run = pipeline.start("--until-caught-up")
        until_current(run, pipeline, "a")
        assert pipeline.command("status", "--max-lag", "1h").returncode == 1
    if run.process.wait(timeout=SOON) != 0:
        assert f"{db.namespace}.busy" in run.log
        pipeline.catch_up()
    pipeline.assert_iceberg_is_current("a", "busy")


@pytest.mark.parametrize("statement", ["ADD", "DROP"])
def test_a_table_that_is_replaced_while_the_publication_is_altered_is_left_alone(db, new_pipeline, statement):
    tables(db, "a", "t")
    pipeline = new_pipeline(db, "iceberg")
    selections = [db.pattern("a"), pipeline.source["tables"]]
    before, after = selections if statement == "ADD" else reversed(selections)
    pipeline.source["tables"] = before
    pipeline.catch_up()
    pipeline.source["tables"] = after
    is_awaited = "EXISTS (SELECT FROM pg_locks WHERE relation = 't'::regclass AND NOT granted)"
    with db.connect() as migration:
        migration.execute("BEGIN; LOCK t IN SHARE UPDATE EXCLUSIVE MODE; SET LOCAL statement_timeout = '60s'")
        run = pipeline.start()
        migration.execute(f"DO $$ BEGIN WHILE NOT {is_awaited} LOOP PERFORM pg_sleep(0.002); END LOOP; END $$")
        migration.execute("DROP TABLE t; CREATE TABLE t (id int); INSERT INTO t VALUES (1); COMMIT")
    run.until_logged("was replaced while the publication was altered")
    db.execute("UPDATE t SET id = 2", "INSERT INTO a VALUES (3)")
    until_current(run, pipeline, "a")
    run.stop()


@by_any_signal
def test_a_statement_that_waits_to_publish_does_not_outlive_the_run(db, new_pipeline, how):
    tables(db, "a", "busy")
    pipeline = new_pipeline(db, "iceberg")
    with index_build(db, "busy") as builder:
        run = pipeline.start()
        until_blocked(run, db, builder)
        assert_ends_and_leaves_no_connection(run, db, how)
        as_the_application(db, "ALTER TABLE a ADD more int", "INSERT INTO a VALUES (3)")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("a", "busy")


@pytest.mark.parametrize("occasion", ["publishing", "reading partitions"])
def test_a_migration_of_two_tables_is_not_deadlocked(db, new_pipeline, occasion):
    tables(db, "old")
    pipeline = new_pipeline(db, "iceberg")
    if occasion == "publishing":
        pipeline.catch_up()
        tables(db, "a", "b")
    else:
        db.execute(
            "CREATE TABLE a (id int PRIMARY KEY, n int) PARTITION BY RANGE (id)",
            "CREATE TABLE b PARTITION OF a DEFAULT; INSERT INTO a VALUES (1, 0)",
        )
        pipeline.catch_up()
        pipeline.resnapshot(f"{db.namespace}.a")
    with db.connect() as migration, migration.transaction():
        migration.execute(f"{patience(db)}; LOCK TABLE b")
        run = pipeline.start()
        until_blocked(run, db, migration.info.backend_pid)
        # The server looks for a deadlock once in each wait, and ends whoever finds it.
        long_wait = f"SELECT count(*) FROM {OUR_BACKENDS} AND wait_event_type = 'Lock' AND now() - query_start > '1.2s'"
        run.until(lambda: db.value(long_wait) or names(run.log, migration.info.backend_pid), "it to keep waiting", SOON)
        migration.execute("ALTER TABLE a ADD more int; UPDATE b SET n = 1")
    until_current(run, pipeline, "a")
    run.stop()


@on_both
def test_a_copy_of_a_locked_table_holds_up_no_other_and_ends_with_the_run(db, new_pipeline):
    tables(db, "busy", "other")
    pipeline = new_pipeline(db, "iceberg")
    run = pipeline.start()
    until_current(run, pipeline, "busy", "other")
    with db.connect() as migration, migration.cursor() as cursor:
        cursor.execute("BEGIN; LOCK TABLE busy" if is_postgres(db) else "LOCK TABLES busy WRITE")
        pipeline.resnapshot(f"{db.namespace}.busy")
        # MySQL shows another user's connections only to those with more grants.
        words = [f"{db.namespace}.busy", migration.info.backend_pid if is_postgres(db) else r"(?i:lock)\w*"]
        run.until(lambda: is_waiting(db) or names(run.log, *words), "the copy to wait", SOON)
        db.execute("INSERT INTO other VALUES (3, 0)")
        until_current(run, pipeline, "other")
        run.until(lambda: names(run.log, *words), "the log to say what it waits for", SOON)
        assert_ends_and_leaves_no_connection(run, db)
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("busy")


KEYED = "CREATE TABLE t (id int PRIMARY KEY, n int)"
# How the table is made, how it loses its replica identity, and how it gets one again.
LOSSES = {
    "key dropped": (KEYED, "ALTER TABLE t DROP CONSTRAINT t_pkey", "ALTER TABLE t ADD PRIMARY KEY (id)"),
    "identity nothing": (KEYED, "ALTER TABLE t REPLICA IDENTITY NOTHING", "ALTER TABLE t REPLICA IDENTITY DEFAULT"),
    "index dropped": (
        "CREATE TABLE t (id int NOT NULL, n int); CREATE UNIQUE INDEX i ON t (id);"
        "ALTER TABLE t REPLICA IDENTITY USING INDEX i",
        "DROP INDEX i",
        "CREATE UNIQUE INDEX i ON t (id); ALTER TABLE t REPLICA IDENTITY USING INDEX i",
    ),
    "no longer full": (
        "CREATE TABLE t (id int, n int); ALTER TABLE t REPLICA IDENTITY FULL",
        "ALTER TABLE t REPLICA IDENTITY DEFAULT",
        "ALTER TABLE t REPLICA IDENTITY FULL",
    ),
    "new keyless partition": (
        "CREATE TABLE t (id int, n int) PARTITION BY RANGE (id); ALTER TABLE t REPLICA IDENTITY FULL;"
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (9); ALTER TABLE low REPLICA IDENTITY FULL",
        "CREATE TABLE high PARTITION OF t DEFAULT; INSERT INTO t VALUES (9, 0)",
        "ALTER TABLE high REPLICA IDENTITY FULL",
    ),
}


def can_delete(db):
    try:
        as_the_application(db, "DELETE FROM t WHERE id IN (1, 9)")
    except psycopg.errors.ObjectNotInPrerequisiteState:
        return False
    return True


def test_a_table_that_loses_its_key_is_unpublished_and_copied_again_once_it_has_one(db, new_pipeline):
    tables(db, "t", "other")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings["http.listen"] = 0
    run = pipeline.start()
    until_current(run, pipeline, "t", "other")
    db.execute("ALTER TABLE t DROP CONSTRAINT t_pkey")
    run.until(lambda: can_delete(db), "the application's DELETE to work", SOON)
    assert_shown_as_held_back(run, pipeline, "t")
    db.execute("UPDATE t SET n = 1", "UPDATE other SET n = 1")
    tables(db, "later")
    until_current(run, pipeline, "other", "later")
    db.execute("ALTER TABLE t ADD PRIMARY KEY (id)")
    until_current(run, pipeline, "t")
    run.until(lambda: not held_back(run.status()), "the table to be let go", SOON)
    run.stop()


@pytest.mark.parametrize("loss", LOSSES)
def test_a_start_unpublishes_a_table_that_has_lost_its_replica_identity(db, new_pipeline, loss):
    create, lose, regain = LOSSES[loss]
    tables(db, "other")
    db.execute(create, "INSERT INTO t VALUES (1, 0), (2, 0)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute(lose, "UPDATE other SET n = 1")
    assert not can_delete(db)
    run_to_the_present(pipeline)
    assert can_delete(db)
    assert_ends_holding_back(pipeline, "t")
    pipeline.assert_iceberg_is_current("other")
    db.execute("UPDATE t SET n = 1", regain)
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.fixture
def prepared(new_database, cleanup):
    """A database with a transaction `forgotten` that is prepared."""
    db = new_database(settings={"max_prepared_transactions": "2"})
    tables(db, "t")
    db.execute("BEGIN; INSERT INTO t VALUES (3, 0); PREPARE TRANSACTION 'forgotten'")
    cleanup.callback(
        lambda: db.value("SELECT gid FROM pg_prepared_xacts") and db.execute("COMMIT PREPARED 'forgotten'")
    )
    return db


def test_a_prepared_transaction_that_holds_up_the_first_start_is_named(prepared, new_pipeline):
    pipeline = new_pipeline(prepared, "iceberg")
    assert "forgotten" in pipeline.command("validate", "--connect").stdout
    run = pipeline.start()
    run.until(lambda: "forgotten" in run.log, "the log to name the transaction", SOON)
    prepared.execute("COMMIT PREPARED 'forgotten'")
    until_current(run, pipeline, "t")


@by_any_signal
def test_a_run_that_ends_while_its_slot_waits_for_a_prepared_transaction_leaves_no_slot(prepared, new_pipeline, how):
    pipeline = new_pipeline(prepared, "iceberg")
    run = pipeline.start()
    until_blocked(run, prepared, "forgotten")
    assert_ends_and_leaves_no_connection(run, prepared, how)
    prepared.execute("COMMIT PREPARED 'forgotten'")
    assert prepared.slot("slot_name") is None
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_an_open_transaction_that_holds_up_the_first_start_is_named_and_no_slot_is_left(db, new_pipeline):
    tables(db, "t")
    pipeline = new_pipeline(db, "iceberg")
    with db.connect() as writer, writer.transaction():
        writer.execute("INSERT INTO t VALUES (3, 0)")
        run = pipeline.start()
        run.until(lambda: names(run.log, writer.info.backend_pid), "the log to name the writer", SOON)
        assert_ends_and_leaves_no_connection(run, db)
    assert db.slot("slot_name") is None
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def documents(db, rows):
    """They are stored out of line even when compressed, so the log omits them from an update."""
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int, doc text)", db.fill("t", "n, 0, repeat('x', 400000)", rows))


def test_a_wait_for_toasted_values_is_named_and_ends_with_the_run(db, new_pipeline):
    documents(db, 1)
    pipeline = new_pipeline(db, "print", "iceberg")
    run = pipeline.start()
    until_current(run, pipeline, "t")
    run.process.send_signal(signal.SIGSTOP)
    db.execute("UPDATE t SET n = 1")
    with db.connect() as migration, migration.transaction():
        migration.execute("LOCK TABLE t")
        run.process.send_signal(signal.SIGCONT)
        words = f"{db.namespace}.t", migration.info.backend_pid
        run.until(lambda: names(run.log, *words), "the log to name the blocker", SOON)
        assert_ends_and_leaves_no_connection(run, db)
    assert [pipeline.printed()[-1]["after"]] == db.rows("t")
    pipeline.assert_iceberg_is_current("t")


def test_no_transaction_stays_open_while_toasted_values_wait_for_a_sink(db, new_pipeline, cleanup):
    documents(db, 600)
    pipeline = new_pipeline(db, "print")
    pipeline.source["scan.startup.mode"], pipeline.settings["memory"] = "latest-offset", "320MB"
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 1")
    # The next run prints into a pipe that nobody reads.
    pipe = pipeline.file.with_suffix(f".{len(pipeline.runs)}.out")
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    cleanup.callback(os.close, reader)
    run = pipeline.start()
    run.until(lambda: select.select([reader], [], [], 0)[0], "the first row", SOON)
    as_the_application(db, "ALTER TABLE t ADD more int", "CREATE INDEX CONCURRENTLY ON t (n)")
    in_transaction = (
        f"SELECT count(*) FROM {OUR_BACKENDS} AND backend_type = 'client backend' AND xact_start IS NOT NULL"
    )
    run.until(lambda: not db.value(in_transaction), "its transactions to end", 5)


def require_standbys(db, value):
    db.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{value}'", "SELECT pg_reload_conf()")
    wait_for(lambda: db.value("SHOW synchronous_standby_names") == value, "the setting")


def synchronous_standbys(db):
    counted = "SELECT application_name FROM pg_stat_replication WHERE sync_state IN ('sync', 'quorum') ORDER BY 1"
    return db.value(f"SELECT ARRAY({counted})")


@pytest.fixture
def streaming(new_database, new_pipeline, cleanup):
    """A run that has told the server of a position, which makes it a candidate."""
    db = new_database(settings={})
    # Dropping the database would wait for a standby.
    cleanup.callback(db.server.stop)
    tables(db, "t")
    pipeline = new_pipeline(db, "iceberg")
    run = pipeline.start()
    until_current(run, pipeline, "t")
    run.until(lambda: db.value("SELECT flush_lsn FROM pg_stat_replication"), "it to confirm a position", SOON)
    return db, pipeline, run


@pytest.mark.parametrize("value", ["*", "ANY 1 (*)"], ids=["first", "quorum"])
def test_commits_wait_only_for_a_real_standby(streaming, cleanup, tmp_path, value):
    db, pipeline, run = streaming
    (tmp_path / "wal").mkdir()
    receive = [db.server.bin / "pg_receivewal", "--synchronous", "--no-loop", "--directory", tmp_path / "wal"]
    standby = cleanup.enter_context(subprocess.Popen([*receive, "-d", f"{db.server.url()}?application_name=real"]))
    cleanup.callback(standby.kill)
    require_standbys(db, value)
    wait_for(lambda: synchronous_standbys(db) == ["real"], "the real standby to be the only one", SOON)
    wait_for(lambda: "synchronous_standby_names" in run.log, "the log to say why", SOON)

    run.process.send_signal(signal.SIGSTOP)
    with contextlib.closing(db.connect()) as writer:
        writer.pgconn.send_query(b"INSERT INTO t VALUES (3, 0)")
        finish(writer)
    run.process.send_signal(signal.SIGCONT)
    require_standbys(db, "real")
    end(run)
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_it_never_acknowledges_a_commit_in_the_place_of_a_standby(streaming):
    db, pipeline, run = streaming
    require_standbys(db, "*")
    wait_for(lambda: "synchronous_standby_names" in run.log, f"the log to say why:\n{run.log}", SOON)
    wait_for(lambda: not synchronous_standbys(db), "it to stand down", 5)
    with contextlib.closing(db.connect()) as writer:
        writer.pgconn.send_query(b"INSERT INTO t VALUES (3, 0)")
        waited = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND now() - query_start > '2s'"
        wait_for(lambda: db.value(f"{waited} AND pid = {writer.info.backend_pid}"), "the commit to keep waiting", 10)
        assert synchronous_standbys(db) == []
        require_standbys(db, "")
        finish(writer)
    end(run)
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def is_being_read(db, table):
    if is_postgres(db):
        ours = f"pid IN (SELECT pid FROM {OUR_BACKENDS}) AND mode = 'AccessShareLock'"
        return db.value(f"SELECT count(*) FROM pg_locks WHERE relation = '{table}'::regclass AND granted AND {ours}")
    locks = "performance_schema.metadata_locks JOIN performance_schema.threads ON thread_id = owner_thread_id"
    return db.value(f"SELECT count(*) FROM {locks} WHERE object_name = '{table}' AND processlist_user = '{db.name}'")


@contextlib.contextmanager
def writing(db, *names):
    """The application's ordinary work, whose first failure fails the test."""
    done = threading.Event()

    def write():
        while not done.wait(0.05):
            as_the_application(db, *(f"UPDATE {name} SET n = n + 1 WHERE id = 1" for name in names))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            yield
        finally:
            done.set()
        writer.result()


@on_both
def test_migrations_beside_starts_copies_and_stops_neither_fail_nor_wait(db, new_pipeline, cleanup):
    rows, numbers, made = 30_000, itertools.count(), []
    tables(db, "a", "b")
    db.execute("CREATE TABLE keyless (id int, n int, body text)", db.fill("keyless", "n, 0, repeat('x', 1000)", rows))
    db.log_whole_old_rows("keyless")
    # A slow network stands in for a table that takes minutes to read.
    proxy = cleanup.enter_context(Proxy(db.server.port))
    proxy.bytes_per_second = 1_000_000
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["port"] = proxy.port

    def index(table):
        concurrently = "CONCURRENTLY" if is_postgres(db) else ""
        return f"CREATE INDEX {concurrently} i{next(numbers)} ON {table} (n)"

    def add_column(table):
        return f"ALTER TABLE {table} ADD c{next(numbers)} int"

    def migrate():
        made.append(f"new{next(numbers)}")
        tables(db, made[-1])
        as_the_application(db, index("a"), f"{add_column('b')}; {add_column('a')}", index(made[-1]))

    with writing(db, "a", "b"):
        # On PostgreSQL an index build waits for every older snapshot, whatever table that reads.
        for beside_the_read in add_column("keyless"), index("b"), index("keyless"):
            run = pipeline.start()
            migrate()
            run.until_started()
            pipeline.resnapshot(f"{db.namespace}.a", f"{db.namespace}.keyless")
            run.until(lambda: is_being_read(db, "keyless"), "the long read", SOON)
            as_the_application(db, beside_the_read)
            migrate()
            run.process.send_signal(signal.SIGTERM)
            as_the_application(db, add_column("keyless"))
            assert run.process.wait(timeout=SOON) == 0, run.log
    proxy.bytes_per_second = float("inf")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("a", "b", *made)
    copy = pipeline.iceberg("keyless").scan(selected_fields=("id",)).to_arrow()
    assert sorted(copy["id"].to_pylist()) == list(range(1, rows + 1))
