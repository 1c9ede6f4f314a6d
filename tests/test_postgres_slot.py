"""Slots, publications, startup modes, and keeping the source unharmed."""

import signal
import subprocess

import pytest

from servers import wait_for
from support.kinds import on_every_postgres
from support.pipeline import BINARY
from support.proxy import Proxy


def simple_table(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")


def ids(changes):
    return [(change["op"], change["after"]["id"]) for change in changes]


def existing_slot(db, pipeline):
    db.execute(
        "CREATE PUBLICATION theirs FOR TABLE t",
        f"SELECT pg_create_logical_replication_slot('{db.name}_theirs', 'pgoutput')",
        "INSERT INTO t VALUES (2)",
    )
    pipeline.source |= {"slot.name": f"{db.name}_theirs", "debezium.publication.name": "theirs"}


@pytest.mark.parametrize(
    ("mode", "first_run"), [("initial", [("r", 1), ("r", 2)]), ("committed-offset", [("c", 2)]), ("latest-offset", [])]
)
def test_each_startup_mode_on_an_existing_slot_and_publication(db, new_pipeline, mode, first_run):
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    existing_slot(db, pipeline)
    pipeline.source["scan.startup.mode"] = mode
    assert ids(pipeline.printed()) == first_run
    db.execute("INSERT INTO t VALUES (3)")
    assert ids(pipeline.printed()) == [("c", 3)]
    assert db.value("SELECT array_agg(pubname) FROM pg_publication") == ["theirs"]


def test_once_the_startup_mode_is_removed_only_added_tables_are_copied(db, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    existing_slot(db, pipeline)
    pipeline.source["scan.startup.mode"] = "committed-offset"
    pipeline.catch_up()
    del pipeline.source["scan.startup.mode"]
    db.execute("CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (7)", "ALTER PUBLICATION theirs ADD TABLE u")
    assert ids(pipeline.printed()) == [("r", 7)]


def test_committed_offset_refuses_a_named_slot_that_is_missing(db, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    pipeline.source |= {"scan.startup.mode": "committed-offset", "slot.name": "misspelt"}
    assert "there is no such slot" in pipeline.refusal()


def test_latest_offset_makes_its_own_slot_and_reads_no_old_row(db, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["scan.startup.mode"] = "latest-offset"
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (2)", "DELETE FROM t WHERE id = 1")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"id": 2}]


def test_snapshot_mode_ends_by_itself_and_leaves_nothing_on_the_server(db, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["scan.startup.mode"] = "snapshot"
    assert pipeline.start().wait() == 0
    assert (db.slot("slot_name"), db.value("SELECT pubname FROM pg_publication")) == (None, None)
    db.execute("INSERT INTO t VALUES (2)")
    assert "nothing to do" in pipeline.catch_up().log
    assert pipeline.iceberg_rows("t") == [{"id": 1}]


def test_a_slot_that_the_file_does_not_name_is_not_adopted(db, new_pipeline):
    simple_table(db)
    db.execute(f"SELECT pg_create_logical_replication_slot('{db.name}', 'pgoutput')")
    assert f"adopt the slot with `slot.name: {db.name}`" in new_pipeline(db, "print").refusal()


def test_a_publication_of_someone_elses_is_never_altered(db, new_pipeline):
    simple_table(db)
    db.execute("CREATE TABLE u (id int PRIMARY KEY)")
    pipeline = new_pipeline(db, "print")
    existing_slot(db, pipeline)
    assert f'ALTER PUBLICATION "theirs" ADD TABLE ONLY "{db.namespace}"."u";' in pipeline.refusal()

    pipeline.source["tables"] = db.pattern("t")
    run = pipeline.start().until_logged("copied")
    db.execute("ALTER PUBLICATION theirs DROP TABLE t")
    assert run.wait() == 1
    assert f"publication theirs does not hold table {db.namespace}.t" in run.log

    db.execute("INSERT INTO t VALUES (3)", "ALTER PUBLICATION theirs ADD TABLE t")
    db.await_free_slot()
    assert ("r", 3) in ids(pipeline.printed())


@on_every_postgres
def test_a_table_without_replica_identity_is_not_published(db, new_pipeline):
    db.execute("CREATE TABLE k (a int)", "INSERT INTO k VALUES (1)")
    assert f"ALTER TABLE {db.namespace}.k REPLICA IDENTITY FULL;" in new_pipeline(db, "print").refusal()
    db.execute("UPDATE k SET a = 2")
    assert (db.slot("slot_name"), db.value("SELECT pubname FROM pg_publication")) == (None, None)


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        (["SELECT pg_drop_replication_slot('{}')"], "no longer exists"),
        (["SELECT pg_replication_slot_advance('{}', pg_current_wal_lsn())"], "has been advanced or made anew"),
        (
            ["SELECT pg_drop_replication_slot('{}')", "SELECT pg_create_logical_replication_slot('{}', 'pgoutput')"],
            "has been advanced or made anew",
        ),
    ],
    ids=["dropped", "advanced", "recreated"],
)
def test_a_gap_in_the_log_stops_the_run_until_a_resnapshot(db, new_pipeline, statements, cause):
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.await_free_slot()
    db.execute("INSERT INTO t VALUES (2); DELETE FROM t WHERE id = 1", *(s.format(db.name) for s in statements))
    log = pipeline.refusal()
    assert cause in log
    assert f"pipeline resnapshot {pipeline.file} --skip-log" in log
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"id": 2}]


def test_a_slot_that_is_given_up_for_another_is_dropped(db, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    pipeline.source["slot.name"] = f"{db.name}_2"
    assert f"the checkpoint is from slot {db.name}" in pipeline.refusal()
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    assert db.slot("array_agg(slot_name)") == [f"{db.name}_2"]


def test_an_invalidated_slot_is_warned_of_and_then_fails_at_once(new_database, new_pipeline):
    db = new_database(settings={"max_slot_wal_keep_size": "64MB", "min_wal_size": "32MB", "max_wal_size": "1GB"})
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    segment = ["INSERT INTO t SELECT max(id) + 1 FROM t", "SELECT pg_switch_wal()"]
    db.execute(*segment * 3)
    assert "will be lost after" in pipeline.command("validate", "--connect").stdout
    db.execute(*segment * 4, "CHECKPOINT")
    assert "has lost its WAL" in pipeline.refusal()


def test_another_server_behind_the_same_file_is_refused(db, new_database, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    other = new_database(settings={}).server
    with other.connect() as admin:
        admin.execute(f"CREATE DATABASE {db.name}")
    pipeline.source["port"] = other.port
    assert "the checkpoint is from database" in pipeline.refusal()


def test_the_slot_advances_while_the_captured_tables_are_idle(db, new_database, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"] = db.pattern("t")
    pipeline.catch_up()
    commits = len(pipeline.iceberg("t").snapshots())
    busy = "CREATE TABLE busy AS SELECT generate_series(1, 100000)"
    db.execute(busy)
    run = pipeline.start().until_started()
    new_database().execute(busy)
    end = db.value("SELECT pg_current_wal_lsn()::text")
    run.until(lambda: db.slot(f"confirmed_flush_lsn >= '{end}'"), "the slot to advance")
    table = pipeline.iceberg("t")
    assert len(table.snapshots()) == commits
    assert db.slot("confirmed_flush_lsn::text") in table.properties["pipeline.marker"]


def test_a_stalled_sink_neither_times_the_stream_out_nor_moves_the_slot(new_database, new_pipeline):
    db = new_database(settings={"wal_sender_timeout": "2s"})
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    db.execute("ALTER TABLE t ADD padding text")
    pipeline.catch_up()
    start = db.value("SELECT pg_current_wal_lsn()::text")
    db.execute("INSERT INTO t SELECT n, repeat('x', 1000) FROM generate_series(2, 100001) n")
    command = [BINARY, "run", pipeline.file, "--until-caught-up"]
    # Nobody reads its output yet, which stalls the sink.
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        stalled = "SELECT wait_event = 'WalSenderWriteData' AND now() - backend_start > '7s' FROM pg_stat_activity"
        wait_for(lambda: db.value(f"{stalled} WHERE backend_type = 'walsender'"), "the sender to outlast its timeout")
        assert db.slot(f"confirmed_flush_lsn < '{start}'::pg_lsn + 100000")
        output, log = run.communicate()
    assert (run.returncode, output.count("\n"), "trying again" in log) == (0, 100_000, False)


def test_a_restarted_server_is_not_held_up_and_is_retried_with_growing_pauses(new_database, new_pipeline):
    db = new_database(settings={})
    simple_table(db)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings["checkpoint.interval"] = "1h"
    run = pipeline.start().until_logged("copied")
    # A fast shutdown waits for its replication clients, and this one has confirmed nothing of the copy.
    db.server.stop(signal.SIGINT)
    run.until_logged("trying again in 1s").until_logged("trying again in 2s").until_logged("trying again in 4s")
    db.server.start()
    db.execute("INSERT INTO t VALUES (2)")
    run.until_logged("copied", 2).stop()
    pipeline.assert_iceberg_is_current("t")


def test_cut_and_silent_connections_are_replaced(new_database, new_pipeline, cleanup):
    db = new_database(settings={"wal_sender_timeout": "2s"})
    simple_table(db)
    proxy = cleanup.enter_context(Proxy(db.server.port))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["port"] = proxy.port
    run = pipeline.start().until_logged("copied")
    for number, fault in enumerate([proxy.cut, proxy.mute_all], start=2):
        fault()
        db.execute(f"INSERT INTO t VALUES ({number})")
        run.until(lambda: pipeline.iceberg_is_current("t"), "the row")
    assert "has been silent" in run.log


def test_tls_is_used_when_offered_and_can_be_demanded(db, new_database, new_pipeline):
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    pipeline.source["ssl.mode"] = "require"
    assert "does not offer TLS" in pipeline.refusal()

    db = new_database(settings={})
    data = db.server.folder / "data"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run(
        [*request, "-keyout", data / "server.key", "-out", data / "server.crt"], check=True, capture_output=True
    )
    for name in "server.key", "server.crt":
        (data / name).chmod(0o600)
        db.server.own(data / name)
    (data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
    db.server.stop(signal.SIGINT)
    db.server.settings["ssl"] = "on"
    db.server.start()
    simple_table(db)
    pipeline = new_pipeline(db, "print")
    assert len(pipeline.printed()) == 1
    db.execute("INSERT INTO t SELECT generate_series(2, 20001)")
    pipeline.source["ssl.mode"] = "require"
    assert len(pipeline.printed()) == 20_000
    pipeline.source["ssl.mode"] = "disable"
    assert "pg_hba.conf" in pipeline.refusal()


def test_a_wrong_password_stops_the_run_at_once_and_is_not_shown(db, new_pipeline):
    pipeline = new_pipeline(db, "print")
    pipeline.source["password"] = "hunter2"
    log = pipeline.refusal()
    assert "password authentication failed" in log
    assert "hunter2" not in log
