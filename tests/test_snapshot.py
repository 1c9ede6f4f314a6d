"""The lock-free snapshot, and each trap in it."""

import time

import pytest

from support.kafka import read_topic, replay
from support.kinds import heavy, on_every_database, on_every_postgres
from support.pipeline import history, in_order
from support.workload import Workload


def fill(db, rows, table="t", key="PRIMARY KEY"):
    db.execute(
        f"CREATE TABLE {table} (id int {key}, version int NOT NULL DEFAULT 0)",
        f"INSERT INTO {table} SELECT generate_series(1, {rows})",
    )
    if not key:
        db.log_whole_old_rows(table)


def copied_rows(pipeline):
    details = (pipeline.checkpoint() or {}).get("source", {}).get("details")
    return sum(progress["rows"] for _, progress in details["copies"]) if details else 0


def crash_during_copy(pipeline):
    """Returns the rows that were committed. On a slow machine, the first few checkpoints have none yet."""
    for passes in 2, 3, 5, 9:
        if not copied_rows(pipeline):
            pipeline.start(fault=f"cleaned:{passes}").wait()
    return copied_rows(pipeline)


def is_waiting_for_a_lock(db):
    return db.value("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'relation' AND query ~ 'ACCESS SHARE'")


def assert_delivered(db, pipeline, kafka, table="t"):
    pipeline.catch_up()
    assert replay(read_topic(kafka, f"{db.namespace}.{table}")) == db.rows(table)
    pipeline.assert_iceberg_is_current(table)


@on_every_database
def test_every_kind_of_key_gets_one_valid_history_under_writes(db, new_pipeline, kafka):
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", "iceberg", chunk=40)
    pipeline.settings["parallelism"] = 4
    with workload.running():
        pipeline.catch_up()
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("citext", "CASE WHEN n % 2 = 0 THEN 'A' ELSE 'a' END || md5(n::text) || '''\\'"),
        ("bigint", "n * n * n * 20000000000 - 9000000000000000000"),
        heavy("smallint", "32767 - n"),
        heavy("numeric", "n * 1.5"),
        ("numeric(9, 3)", "n / 8.0 - 20"),
        ("timestamptz", "'0001-01-01'::timestamptz + (n - 50) * interval '100 days 0.25 s'"),
        heavy("bytea", "decode(md5(n::text), 'hex')"),
        heavy("float8", "n / 7.0"),
        ("text[]", "ARRAY[md5(n::text), 'a\"b']"),
    ],
)
def test_keys_of_any_type_are_cut_into_ranges(db, new_pipeline, column, values):
    db.execute(
        "CREATE EXTENSION citext",
        f"CREATE TABLE t (id {column} PRIMARY KEY, n int, version int NOT NULL DEFAULT 0)",
        f"INSERT INTO t SELECT {values}, n FROM generate_series(0, 299::bigint) n",
    )
    pipeline = new_pipeline(db, "print", "iceberg", chunk=3)
    run = pipeline.start().until_started()
    updates = 0
    while "copied" not in run.log:
        db.execute("UPDATE t SET version = version + 1 WHERE n % 7 = 0")
        updates += 1
        assert run.process.poll() is None
    run.stop()
    pipeline.catch_up()
    copy = pipeline.iceberg("t").scan(selected_fields=("n", "version")).to_arrow()
    rows = sorted((row["n"], row["version"]) for row in copy.to_pylist())
    assert rows == [(n, 0 if n % 7 else updates) for n in range(300)]


def test_a_commit_that_is_logged_but_not_yet_visible_is_waited_for(new_database, new_pipeline, kafka):
    db = new_database(settings={"synchronous_standby_names": "absent", "synchronous_commit": "local"})
    fill(db, 3000)
    pipeline = new_pipeline(db, "kafka", "iceberg", chunk=2)
    run = pipeline.start()
    # By now it has waited for the table's writers, so only the reads' own check can catch the next one.
    run.until(lambda: copied_rows(pipeline), "the first ranges")
    with db.connect() as writer:
        writer.execute("SET synchronous_commit = on")
        writer.pgconn.send_query(b"UPDATE t SET version = 1 WHERE id = 3000")
        run.until_logged("to become visible")
        assert db.value("SELECT version FROM t WHERE id = 3000") == 0
        writer.cancel()
        while writer.pgconn.get_result():
            pass
    run.stop()
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 1000
    assert_delivered(db, pipeline, kafka)
    assert {"id": 3000, "version": 1} in pipeline.iceberg_rows("t")


def test_a_read_ends_where_the_log_holds_all_that_it_saw(new_database, new_pipeline, kafka):
    """With asynchronous commits, readers see a transaction before the WAL's written position has reached it."""
    db = new_database(settings={"synchronous_commit": "off", "wal_writer_delay": "10s"})
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", chunk=100)
    with workload.running():
        pipeline.catch_up()
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""], ids=["keyed", "keyless"])
def test_a_rewrite_between_a_reads_start_and_its_lock_hides_no_row(db, new_pipeline, key):
    fill(db, 2000, key=key)
    pipeline = new_pipeline(db, "iceberg", chunk=10)
    # A crash after the first checkpoint leaves the table published and its copy not begun.
    pipeline.start(fault="cleaned:1").wait()
    with db.connect() as migration, migration.transaction():
        migration.execute("ALTER TABLE t ALTER version TYPE int USING version + 5")
        run = pipeline.start("--until-caught-up")
        run.until(lambda: is_waiting_for_a_lock(db), "a read to wait for the ALTER")
    assert run.wait() == 0, run.log
    assert pipeline.iceberg_rows("t") == in_order({"id": n, "version": 5} for n in range(1, 2001))


@on_every_postgres
def test_a_table_added_later_waits_for_its_open_writer_while_the_others_stream(db, new_pipeline, kafka):
    fill(db, 10, "streaming")
    fill(db, 10)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.source["tables"] = db.pattern("streaming")
    pipeline.catch_up()
    pipeline.source["tables"] = db.pattern("streaming", "t")
    with db.connect() as writer, writer.transaction():
        writer.execute("INSERT INTO t VALUES (11)")
        run = pipeline.start().until_logged("which is writing to it")
        db.execute("UPDATE streaming SET version = 1")
        run.until(lambda: pipeline.iceberg_is_current("streaming"), "the other table to stream")
        writer.execute("INSERT INTO t VALUES (12)")
    run.until_logged(f"copied {db.namespace}.t: 12 rows").stop()
    assert_delivered(db, pipeline, kafka)
    assert_delivered(db, pipeline, kafka, "streaming")


def test_the_snapshot_takes_no_lock_that_a_writer_waits_for(db, new_pipeline):
    fill(db, 3000)
    pipeline = new_pipeline(db, "iceberg", chunk=10)
    modes = set()
    with db.connect() as reader, reader.transaction(), db.connect() as writer:
        reader.execute("SELECT count(*) FROM t")
        writer.execute("SET lock_timeout = '1ms'")
        run = pipeline.start("--until-caught-up")
        while run.process.poll() is None:
            writer.execute("UPDATE t SET version = version + 1 WHERE id = 2999")
            locks = "SELECT mode FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE relation = 't'::regclass"
            modes.update(mode for (mode,) in writer.execute(f"{locks} AND application_name ~ '^pipeline'"))
            time.sleep(0.005)
    assert run.wait() == 0
    # Publishing a table takes the second, as VACUUM does.
    assert modes - {"ShareUpdateExclusiveLock"} == {"AccessShareLock"}


@pytest.mark.parametrize(("key", "rows"), [("PRIMARY KEY", 4000), heavy("", 700_000)], ids=["keyed", "keyless"])
def test_an_interrupted_snapshot_goes_on_where_it_was(db, new_pipeline, key, rows):
    fill(db, rows, key=key)
    db.execute("ALTER TABLE t ADD padding text DEFAULT repeat('x', 100)")
    pipeline = new_pipeline(db, "iceberg", chunk=1)
    done = crash_during_copy(pipeline)
    assert 0 < done < rows
    db.execute(f"DELETE FROM t WHERE id = {rows}", "UPDATE t SET version = 1 WHERE id = 1")
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 1000
    left = rows - done + (0 if key else 2)
    assert f"caught up: {left:,} changes" in pipeline.catch_up().log
    copy = pipeline.iceberg("t").scan(selected_fields=("id", "version")).to_arrow()
    assert sorted(copy["id"].to_pylist()) == list(range(1, rows))
    assert sum(copy["version"].to_pylist()) == 1
    assert not list(pipeline.state.glob("spools/*"))


def test_a_range_that_outgrows_its_memory_is_cut(db, new_pipeline):
    db.execute(
        "CREATE TABLE t (id text PRIMARY KEY, n int, doc text)",
        "ALTER TABLE t REPLICA IDENTITY FULL",
        "INSERT INTO t SELECT 'k' || n, 0, repeat('x', 300000) FROM generate_series(1, 250) n",
    )
    pipeline = new_pipeline(db, "iceberg")
    run = pipeline.start("--until-caught-up")
    while run.process.poll() is None:
        db.execute("UPDATE t SET n = n + 1 WHERE id IN ('k1', 'k99')")
        time.sleep(0.1)
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_a_new_collation_during_the_snapshot_starts_it_again(db, new_pipeline):
    db.execute(
        f"CREATE TABLE t (id {db.collated_text} PRIMARY KEY)",
        "INSERT INTO t SELECT letter || n FROM generate_series(1, 600) n, unnest('{a,B,c,D}'::text[]) letter",
    )
    pipeline = new_pipeline(db, "iceberg", chunk=1)
    assert 0 < crash_during_copy(pipeline) < 2400
    db.execute('ALTER TABLE t ALTER id TYPE varchar(40) COLLATE "C"')
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 1000
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_a_truncate_during_the_snapshot_ends_it(db, new_pipeline):
    fill(db, 20_000)
    pipeline = new_pipeline(db, "iceberg", chunk=2)
    run = pipeline.start()
    run.until(lambda: copied_rows(pipeline), "the first ranges")
    db.execute("TRUNCATE t; INSERT INTO t VALUES (1, 7), (19999, 7)")
    run.until_logged("copied").stop()
    pipeline.assert_iceberg_is_current("t")


def test_rows_deleted_meanwhile_go_when_a_table_is_copied_again_and_it_is_never_empty(db, new_pipeline):
    fill(db, 1500)
    fill(db, 10, "keyless", key="")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    # Changes that the pipeline never hears of.
    db.execute(
        f"ALTER PUBLICATION {db.name} SET (publish = '')",
        "DELETE FROM t WHERE id % 3 = 0; UPDATE t SET version = 9 WHERE id % 3 = 1; DELETE FROM keyless WHERE id < 4",
        f"ALTER PUBLICATION {db.name} SET (publish = 'insert, update, delete, truncate')",
    )
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 1
    run = pipeline.start().until_started()
    pipeline.resnapshot(f"{db.namespace}.t", f"{db.namespace}.keyless")
    run.until(lambda: copied_rows(pipeline), "the copy to begin")
    db.execute("INSERT INTO t VALUES (3, 1), (1497, 1); DELETE FROM t WHERE id IN (1, 1499)")
    run.kill()
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 100
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t", "keyless")
    table = pipeline.iceberg("t")
    first_full = next(n for n, old in enumerate(history(table)) if old.summary["total-records"] == "1500")
    for snapshot in history(table)[first_full:]:
        ids = table.scan(snapshot_id=snapshot.snapshot_id).to_arrow()["id"].to_pylist()
        assert len(set(ids)) == len(ids) >= 1000


def test_a_table_that_returns_to_the_file_is_copied_again(db, new_pipeline):
    fill(db, 10)
    fill(db, 1, "other")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    pipeline.source["tables.exclude"] = f"{db.namespace}.t"
    pipeline.catch_up()
    assert db.value("SELECT array_agg(tablename) FROM pg_publication_tables") == ["other"]
    db.execute("DELETE FROM t WHERE id < 5")
    del pipeline.source["tables.exclude"]
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_a_snapshot_with_a_pace_reads_no_further_than_it_allows(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", db.fill("t", "n", 5000))
    pipeline = new_pipeline(db, "print")
    pipeline.source["scan.snapshot.rows-per-second"], pipeline.settings["memory"] = 100, "320MB"
    started, run = time.monotonic(), pipeline.start()
    run.until(lambda: len(run.printed()) >= 200)
    run.stop()
    # Each of the reads under way has a quarter of a second's worth. A slow machine only reads less.
    assert len(run.printed()) <= 100 * (time.monotonic() - started + 1)
    del pipeline.source["scan.snapshot.rows-per-second"]
    assert sorted(change["after"]["id"] for change in run.printed() + pipeline.printed()) == list(range(1, 5001))
