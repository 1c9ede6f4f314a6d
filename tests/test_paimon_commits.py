"""The Paimon sink commits exactly once, whatever Paimon's own writers do meanwhile."""

import random
import shutil
import signal

import pytest

from servers.paimon import CompactionJob, pypaimon_rows
from support.kinds import heavy
from support.paimon import SINK, Lake
from support.pipeline import crash_at, in_order
from support.workload import Workload, beside


@pytest.fixture
def lake(servers, tmp_path, db):
    return Lake(servers, tmp_path, db)


@pytest.fixture
def pipeline(db, new_pipeline):
    """It has committed twice to the keyed table `t` and to the append table `events`, so both can be compacted."""
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", "CREATE TABLE events (n int)")
    db.execute(db.fill("t", "n, n", 20), "INSERT INTO events VALUES (1)")
    pipeline = new_pipeline(db, dict(SINK))
    pipeline.source["append-only-tables"] = db.pattern("events")
    pipeline.catch_up()
    write(db, 2)
    pipeline.catch_up()
    return pipeline


def write(db, number):
    db.execute(f"UPDATE t SET n = -{number} WHERE id <= 10; INSERT INTO events VALUES ({number})")


def crash_with_a_commit(pipeline, point):
    """Ends a run in the checkpoint that has the changes so far, which is the only one before the run's end."""
    settings = pipeline.settings
    pipeline.settings = settings | {"checkpoint.interval": "1h"}
    for passes in range(1, 5):
        crash_at(pipeline, point, passes, "--until-caught-up")
        if any("commit" in table for table in states(pipeline)):
            break
    pipeline.settings = settings


def states(pipeline):
    [sink] = pipeline.checkpoint()["sinks"].values()
    return sink["tables"]


def latest(lake, table):
    return max(int(file.name.removeprefix("snapshot-")) for file in lake.folder(table).glob("snapshot/snapshot-*"))


def replace_latest(lake, table):
    """Leaves what a compaction leaves that has found the id free, and has renamed its file over the sink's."""
    number, folder = latest(lake, table), lake.folder(table) / "snapshot"
    (folder / f"snapshot-{number}").unlink()
    (folder / "LATEST").write_text(str(number - 1))
    lake.table(table).compact()
    assert latest(lake, table) == number


@pytest.mark.parametrize("point", ["stored", "committed"])
def test_a_crashed_commit_happens_once_though_java_has_expired_the_snapshots(db, lake, pipeline, point):
    write(db, 3)
    crash_with_a_commit(pipeline, point)
    assert lake.values("events", "n") == ([1, 2] if point == "stored" else [1, 2, 3])
    for table in "t", "events":
        lake.compact_and_expire(table)
        if point == "stored":
            # With one more snapshot, that after the commit's base has expired too.
            rows = lake.rows(table)
            lake.table(table).overwrite(rows)
            lake.table(table).expire()
    assert "copied again" not in pipeline.catch_up().log
    lake.assert_is_current("t", "events")


@pytest.mark.parametrize("condition", ["id > 15", heavy("true")])
def test_a_last_commit_of_only_deletes_is_recognised_after_java_has_expired_it(db, lake, pipeline, condition):
    db.execute(f"DELETE FROM t WHERE {condition}")
    crash_with_a_commit(pipeline, "committed")
    lake.compact_and_expire("t")
    db.execute("INSERT INTO t VALUES (21, 21)")
    assert "copied again" not in pipeline.catch_up().log
    lake.assert_is_current("t")


def test_a_snapshot_that_java_replaces_around_a_crash_is_committed_again(db, lake, pipeline):
    write(db, 3)
    crash_with_a_commit(pipeline, "committed")
    for table in "t", "events":
        replace_latest(lake, table)
    assert lake.values("events", "n") == [1, 2]
    pipeline.catch_up()
    lake.assert_is_current("t", "events")


@pytest.mark.heavy
def test_a_snapshot_that_java_replaces_during_a_run_is_committed_again_with_no_further_change_of_its_table(
    db, lake, pipeline
):
    pipeline.settings["checkpoint.interval"] = "2s"
    before = latest(lake, "events")
    run = pipeline.start().until_started()
    db.execute("INSERT INTO events VALUES (3)")
    hint = lake.folder("events") / "snapshot/LATEST"
    run.until(lambda: int(hint.read_text()) > before, "the commit")
    run.process.send_signal(signal.SIGSTOP)
    replace_latest(lake, "events")
    assert lake.values("events", "n") == [1, 2]
    run.process.send_signal(signal.SIGCONT)
    db.execute("DELETE FROM t WHERE id = 1")
    run.until(lambda: lake.is_current("events"), "the commit to be made again", 20)


@pytest.mark.parametrize("harm", ["dropped", "rolled back"])
def test_a_dropped_or_rolled_back_table_is_copied_again(db, lake, pipeline, harm):
    for number in 3, 4:
        write(db, number)
        pipeline.catch_up()
    if harm == "dropped":
        lake.table("t").drop()
    else:
        lake.table("t").roll_back(1)
    db.execute("DELETE FROM t WHERE id = 1")
    log = pipeline.catch_up().log
    assert (f"has been {harm}" in log, log.count("copied again")) == (True, 1), log
    lake.assert_is_current("t", "events")


def test_a_table_whose_file_is_removed_before_its_commit_is_copied_again(db, lake, pipeline):
    committed = set(lake.folder("t").glob("bucket-*/*"))
    write(db, 3)
    crash_with_a_commit(pipeline, "stored")
    (set(lake.folder("t").glob("bucket-*/*")) - committed).pop().unlink()
    assert "was removed before it was committed" in pipeline.catch_up().log
    lake.assert_is_current("t", "events")


def test_an_option_that_is_set_during_a_run_stops_it_until_it_is_reset(db, lake, pipeline):
    run = pipeline.start().until_started()
    lake.table("t").set_option("changelog-producer", "input")
    write(db, 3)
    assert (run.wait(), "`changelog-producer` = `input`" in run.log) == (1, True), run.log
    lake.table("t").reset_option("changelog-producer")
    pipeline.catch_up()
    lake.assert_is_current("t", "events")


@pytest.mark.parametrize("harm", ["option", "drop"])
def test_a_table_that_is_spoiled_during_a_run_is_paused_and_the_others_go_on(db, lake, pipeline, harm):
    pipeline.settings["on-table-error"] = "pause"
    run = pipeline.start().until_started()
    if harm == "drop":
        lake.table("t").drop()
    else:
        lake.table("t").set_option("changelog-producer", "input")
    write(db, 3)
    run.until(lambda: lake.is_current("events"), "the other table's row", 20)
    run.until_logged(f"{db.namespace}.t: paused")

    if harm == "option":
        lake.table("t").reset_option("changelog-producer")
    pipeline.resnapshot(f"{db.namespace}.t")
    run.until(lambda: lake.is_current("t"), "t to come back", 20)


@pytest.mark.parametrize("is_expired", [heavy(False), True])
def test_a_rewind_reads_a_table_again_that_is_ahead(db, lake, pipeline, tmp_path, is_expired):
    pipeline.report("savepoint", "--to", tmp_path / "saved", "--keep-log")
    db.execute("DELETE FROM t WHERE id > 15", "INSERT INTO t VALUES (21, 21)")
    pipeline.catch_up()
    if is_expired:
        lake.compact_and_expire("t")
    assert pipeline.catch_up("-s", tmp_path / "saved", "--rewind").log.count("copied again") == 1
    lake.assert_is_current("t", "events")
    write(db, 3)
    pipeline.catch_up()
    lake.assert_is_current("t", "events")


def test_a_rewind_is_refused_for_an_append_only_table_that_is_ahead(db, lake, pipeline, tmp_path):
    pipeline.report("savepoint", "--to", tmp_path / "saved", "--keep-log")
    write(db, 3)
    pipeline.catch_up()
    assert f"{db.namespace}.events" in pipeline.refusal("-s", tmp_path / "saved", "--rewind")
    write(db, 4)
    pipeline.catch_up()
    lake.assert_is_current("t", "events")


@pytest.mark.parametrize("is_expired", [heavy(False), True])
def test_tables_that_are_ahead_of_a_savepoint_go_on_from_their_markers(db, lake, pipeline, tmp_path, is_expired):
    # The savepoint's last commit is then one to `t` alone.
    db.execute("DELETE FROM t WHERE id = 20")
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "saved")
    shutil.rmtree(pipeline.state)
    write(db, 3)
    assert "the sinks are at savepoint" in pipeline.catch_up("-s", tmp_path / "saved").log
    if is_expired:
        lake.compact_and_expire("t")
        lake.compact_and_expire("events")
    shutil.rmtree(pipeline.state)
    write(db, 4)
    assert "continues from their markers" in pipeline.catch_up("-s", tmp_path / "saved").log
    lake.assert_is_current("t", "events")


def test_a_rewind_is_refused_for_a_topics_table_that_is_ahead(servers, tmp_path, topics, new_pipeline):
    topics.declare("t", "n INT")
    topics.send("t", {"n": 1}, {"n": 1})
    lake, pipeline = Lake(servers, tmp_path, topics), new_pipeline(topics, dict(SINK))
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "saved")
    topics.send("t", {"n": 2})
    pipeline.catch_up()
    lake.compact_and_expire("default.t")
    assert "Paimon table t" in pipeline.refusal("-s", tmp_path / "saved", "--rewind")
    topics.send("t", {"n": 3})
    pipeline.catch_up()
    assert lake.values("default.t", "n") == [1, 1, 2, 3]


def on_s3(pipeline, s3, secret=None):
    keys = {"endpoint": s3.endpoint, "region": s3.region, "access-key": s3.access_key}
    keys["secret-key"] = secret or s3.secret_key
    pipeline.sinks[0] |= {f"catalog.properties.s3.{key}": value for key, value in keys.items()}
    pipeline.sinks[0]["catalog.properties.warehouse"] = f"s3://{s3.bucket}/{pipeline.name}"


def test_no_output_has_the_buckets_secret(db, new_pipeline, s3, tmp_path):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    pipeline = new_pipeline(db, dict(SINK))
    on_s3(pipeline, s3, "wrong-marked-secret")
    refused = pipeline.command("validate", "--connect", "-vv")
    assert (refused.returncode, f"s3://{s3.bucket}/" in refused.stdout) == (1, True), refused.stdout

    on_s3(pipeline, s3)
    pipeline.catch_up("-vv")
    commands = [("verify", "-vv"), ("peek", "t"), ("status",), ("savepoint", "--to", tmp_path / "saved")]
    results = [pipeline.command(*arguments) for arguments in commands]
    assert [result.returncode for result in results] == [0] * len(commands)
    outputs = [(result.stdout + result.stderr).encode() for result in (refused, *results)]
    outputs += [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file() and file != pipeline.file]
    outputs += map(s3.read, s3.names(pipeline.name))
    assert [output for output in outputs if b"marked-secret" in output] == []


@pytest.mark.heavy
def test_pypaimon_reads_tables_on_s3_after_crashes(db, new_pipeline, s3):
    db.execute("CREATE TABLE t (id int, part text, n int, PRIMARY KEY (id, part))", "CREATE TABLE events (n int)")
    db.execute(db.fill("t", "n, (ARRAY['a b', '50%', 'é/+'])[1 + n % 3], n", 30))
    pipeline = new_pipeline(db, SINK | {"partition.key": f"{db.namespace}.t:part"})
    pipeline.source["append-only-tables"] = db.pattern("events")
    on_s3(pipeline, s3)
    pipeline.catch_up()
    for number, point in enumerate(["stored", "paimon-table", "committed"]):
        write(db, number)
        crash_with_a_commit(pipeline, point)
    db.execute("DELETE FROM t WHERE id > 25")
    db.await_free_slot()
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    for table in "t", "events":
        assert in_order(pypaimon_rows(pipeline.name, f"{db.namespace}.{table}", s3=s3)) == db.rows(table)
    assert pipeline.command("verify").returncode == 0


@pytest.mark.heavy
@pytest.mark.parametrize("table", ["composite", "events"])
def test_kills_beside_the_streaming_compaction_job_lose_and_double_nothing(db, lake, new_pipeline, table):
    workload, dice = Workload(db), random.Random(1)
    db.execute("CREATE TABLE events (n serial)")
    pipeline = new_pipeline(db, dict(SINK))
    pipeline.source |= {"tables": db.pattern("composite", "events"), "append-only-tables": db.pattern("events")}
    pipeline.catch_up()

    def insert_events(is_over):
        with db.connect() as connection:
            while not is_over():
                connection.execute("INSERT INTO events DEFAULT VALUES")

    def last_compaction():
        snapshots = lake.table(table).describe().snapshots
        return max((snapshot.id for snapshot in snapshots if snapshot.kind == "COMPACT"), default=0)

    def crash_and_kill(job, point):
        pipeline.settings["checkpoint.interval"] = "200ms"
        crash_at(pipeline, point, dice.randint(3, 8))
        # On a busy machine, the job would lose every race with such frequent commits.
        pipeline.settings["checkpoint.interval"] = "1s"
        before, run = latest(lake, table), pipeline.start()
        run.until(lambda: job.check() or last_compaction() > before, "a compaction")
        run.kill()

    def new_job():
        retention = {"snapshot.num-retained.min": "10", "snapshot.num-retained.max": "10"}
        return CompactionJob(lake.warehouse, lake.name(table), retention, restart=True)

    with workload.running(), beside(insert_events):
        with new_job() as job:
            for point in "stored", "paimon-table":
                crash_and_kill(job, point)
            db.execute("TRUNCATE composite")
            crash_and_kill(job, "committed")
            db.execute(f"ALTER TABLE {table} ADD added int, ALTER added SET DEFAULT 7")
            pipeline.catch_up()
        # The manual asks for a new job after a schema change.
        with new_job() as job:
            for point in "paimon-table", "stored":
                crash_and_kill(job, point)
    pipeline.catch_up()
    assert [run.log for run in pipeline.runs if "copied again" in run.log] == []
    assert lake.table(table).describe().snapshots[0].id > 1, "the job has expired no snapshot"
    lake.assert_is_current("composite", "events")
    assert pipeline.command("verify").returncode == 0


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["t", "events"])
def test_a_replaced_snapshot_is_not_lost_though_the_one_in_its_place_has_expired(db, lake, pipeline, name):
    db.execute(f"INSERT INTO {name} VALUES (30)")
    crash_with_a_commit(pipeline, "paimon-table")
    replace_latest(lake, name)
    lake.table(name).overwrite(lake.rows(name))
    lake.table(name).expire()
    assert not lake.is_current(name)
    pipeline.catch_up()
    lake.assert_is_current("t", "events")


@pytest.mark.parametrize("is_dropped_while_paused", [False, heavy(True)])
def test_a_paused_table_that_is_dropped_does_not_come_back_without_its_rows(
    db, lake, pipeline, is_dropped_while_paused
):
    pipeline.settings["on-table-error"] = "pause"
    run = pipeline.start().until_started()
    if is_dropped_while_paused:
        lake.table("events").set_option("scan.mode", "compacted-full")
    else:
        lake.table("events").drop()
    write(db, 3)
    run.until(lambda: "continues from checkpoint" in run.log.partition("events: paused")[2], "the pause")
    run.stop()
    if is_dropped_while_paused:
        lake.table("events").drop()
    del pipeline.settings["on-table-error"]
    assert "it has been dropped or replaced" in pipeline.refusal()
    assert "route its tables to another name, and run with `--on-edit copy`" in pipeline.runs[-1].log
    pipeline.rules["route"] = {"source-table": f"{db.namespace}.events", "sink-table": "shop.events"}
    pipeline.catch_up("--on-edit", "copy")
    assert lake.values("shop.events", "n") == [1, 2, 3]


def test_a_rolled_back_table_that_keeps_rows_is_not_copied_again_unasked(db, lake, pipeline):
    pipeline.catch_up()
    write(db, 3)
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id = 20")
    pipeline.catch_up()
    number, folder = latest(lake, "events"), lake.folder("events") / "snapshot"
    (folder / f"snapshot-{number}").unlink()
    (folder / "LATEST").write_text(str(number - 1))
    assert "has been rolled back" in pipeline.refusal()
    assert "copied again" not in pipeline.runs[-1].log


def in_a_slow_resnapshot(db, lake, new_pipeline, *arguments):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, n", 200))
    pipeline = new_pipeline(db, dict(SINK), chunk=10)
    pipeline.catch_up()
    db.await_free_slot()
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.source["scan.snapshot.rows-per-second"] = 30
    before = latest(lake, "t")
    run = pipeline.start(*arguments)
    run.until(lambda: latest(lake, "t") >= before + 2)
    return pipeline, run


@pytest.mark.heavy
def test_a_rescale_during_a_resnapshot_loses_no_row(db, lake, new_pipeline):
    pipeline, run = in_a_slow_resnapshot(db, lake, new_pipeline)
    run.stop()
    lake.table("t").set_option("bucket", "3")
    lake.table("t").overwrite(lake.rows("t"))
    del pipeline.source["scan.snapshot.rows-per-second"]
    assert "overwritten during a re-snapshot" in pipeline.catch_up().log
    lake.assert_is_current("t")


def test_a_table_whose_origin_was_renamed_does_not_count_as_merged(db, lake, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, n", 5))
    pipeline = new_pipeline(db, dict(SINK))
    pipeline.rules["route"] = {"source-table": rf"{db.namespace}.\.*", "sink-table": "shop.one", "keys-disjoint": True}
    pipeline.catch_up()
    db.execute("ALTER TABLE t RENAME TO u")
    pipeline.catch_up()
    db.execute("TRUNCATE u", "INSERT INTO u VALUES (6, 6)")
    pipeline.catch_up()
    assert lake.values("shop.one", "id") == [6]


def test_a_merged_table_with_the_rows_of_a_dropped_one_is_not_written_anew(db, lake, new_pipeline):
    for name in "t", "u":
        db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, n int)", db.fill(name, "n, n", 3))
    pipeline, both = new_pipeline(db, dict(SINK)), {"source-table": rf"{db.namespace}.\.*"}
    pipeline.rules["route"] = both | {"sink-table": "shop.one"}
    pipeline.rules["transform"] = both | {"projection": r"\*, __table_name__ AS origin", "primary-keys": "origin, id"}
    pipeline.catch_up()
    db.execute("DROP TABLE u")
    pipeline.catch_up()
    pipeline.sinks[0]["table.properties.bucket"] = 2
    db.await_free_slot()
    pipeline.resnapshot(f"{db.namespace}.t")
    assert "it may have rows that the source lacks" in pipeline.refusal()
    assert len(lake.rows("shop.one")) == 6


def test_a_table_that_was_dropped_on_both_sides_returns_with_the_advised_resnapshot(db, lake, pipeline):
    db.execute("DROP TABLE t")
    pipeline.catch_up()
    lake.table("t").drop()
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, n", 3))
    assert f"{db.namespace}.t` writes it anew" in pipeline.refusal()
    db.await_free_slot()
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    lake.assert_is_current("t")


def test_a_merge_whose_keys_may_collide_is_refused(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "CREATE TABLE u (id int PRIMARY KEY)")
    pipeline = new_pipeline(db, dict(SINK))
    pipeline.rules["route"] = {"source-table": rf"{db.namespace}.\.*", "sink-table": "shop.one"}
    assert "rows of both may have the same key" in pipeline.refusal()
    pipeline.rules["route"]["keys-disjoint"] = True
    pipeline.catch_up()


@pytest.mark.heavy
def test_an_overwrite_beside_a_running_resnapshot_loses_no_row(db, lake, new_pipeline):
    pipeline, run = in_a_slow_resnapshot(db, lake, new_pipeline, "--until-caught-up")
    run.process.send_signal(signal.SIGSTOP)
    lake.table("t").overwrite(lake.rows("t"))
    run.process.send_signal(signal.SIGCONT)
    run.wait()
    assert "overwritten during a re-snapshot" in run.log
    assert len(lake.rows("t")) == 200
    del pipeline.source["scan.snapshot.rows-per-second"]
    pipeline.catch_up()
    lake.assert_is_current("t")
