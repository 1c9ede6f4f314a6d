"""A PostgreSQL 17 standby is promoted, or is the source."""

import json
import shutil

import pytest

from servers import Postgres, free_port, wait_for
from support.kinds import POSTGRES
from support.outcomes import delivered, until_current
from support.workload import Workload

pytestmark = pytest.mark.heavy


class Standby(Postgres):
    def __init__(self, primary):
        link = f"host=127.0.0.1 port={primary.port} user=postgres password=postgres dbname=postgres"
        follows = {"primary_conninfo": link, "primary_slot_name": "standby", "hot_standby_feedback": "on"}
        super().__init__(POSTGRES | follows | {"sync_replication_slots": "on"}, "postgres-17")
        self.primary = primary

    def initialize(self):
        self.run(
            [self.bin / "pg_basebackup", "-d", self.primary.url(), "-D", "data", "-c", "fast", "-C", "-S", "standby"]
        )
        shutil.copy(self.folder / "data/PG_VERSION", self.folder / "data/standby.signal")

    def value(self, query):
        with self.connect() as connection:
            return (connection.execute(query).fetchone() or [None])[0]


@pytest.fixture
def cluster(new_database, new_pipeline, cleanup):
    db = new_database("postgres-17", {})
    workload, standby = Workload(db), cleanup.enter_context(Standby(db.server))
    pipeline = new_pipeline(db, "kafka", "iceberg")
    return db, workload, standby, pipeline


def await_slot_copy(standby, run):
    query = "SELECT synced AND NOT temporary FROM pg_replication_slots"
    run.until(lambda: standby.value(query), "the standby to have the slot", timeout=200)


def promote(db, standby, pipeline):
    db.server.stop()
    assert standby.value("SELECT pg_promote()")
    db.server, pipeline.source["port"] = standby, standby.port


def test_a_promoted_standby_continues_with_no_gap(cluster, kafka):
    db, workload, standby, pipeline = cluster
    assert "[failover-gap]" in pipeline.command("validate", "--connect").stdout
    db.execute("ALTER SYSTEM SET synchronized_standby_slots = 'standby'", "SELECT pg_reload_conf()")
    workload.outlasts_restarts = True
    with workload.running():
        run = pipeline.start().until_started()
        await_slot_copy(standby, run)
        promote(db, standby, pipeline)
        run.until_logged("trying again").stop()
        commits = workload.commits
        wait_for(lambda: workload.commits > commits + 100, "writes on the new primary")
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


def test_a_standby_that_lacks_delivered_changes_is_refused(cluster):
    db, workload, standby, pipeline = cluster
    with workload.running():
        run = pipeline.start().until_started()
        await_slot_copy(standby, run)
    run.stop()
    standby.stop()
    db.execute("UPDATE numbered SET version = version + 1")
    pipeline.catch_up()
    db.server.stop()
    standby.start()
    promote(db, standby, pipeline)
    db.execute("CREATE TABLE filler AS SELECT generate_series(1, 200000) n")
    pipeline.source["tables.exclude"] = db.pattern("filler")
    assert "lacks changes that the sinks have" in pipeline.refusal()


def test_a_standby_is_read_with_no_write_and_through_its_promotion(cluster, kafka):
    db, workload, standby, pipeline = cluster
    db.execute("CREATE TABLE bag (n int)", "CREATE TABLE late (id int PRIMARY KEY)", db.fill("bag", "n", 100))
    db.log_whole_old_rows("bag")
    pipeline.source["port"] = standby.port
    pipeline.settings["http.listen"] = f"127.0.0.1:{free_port()}"

    def await_replay():
        end = db.value("SELECT pg_current_wal_lsn()::text")
        wait_for(lambda: standby.value(f"SELECT pg_last_wal_replay_lsn() >= '{end}'"), "the standby to catch up")

    await_replay()
    problems = json.loads(pipeline.command("validate", "--connect", "--format", "json").stdout)["files"][0]["problems"]
    [missing] = [problem for problem in problems if problem["severity"] == "error"]
    assert "only on the primary" in missing["message"]
    db.execute(missing["fix"])
    await_replay()
    run = pipeline.start()
    run.until_logged("pg_log_standby_snapshot")
    db.execute("SELECT pg_log_standby_snapshot()")
    run.until(lambda: delivered(pipeline, "bag"))
    run.stop()

    # A table is added while the standby has received a row of it that it has not replayed.
    db.execute("CREATE TABLE added (id int PRIMARY KEY)", f"ALTER PUBLICATION {db.name} ADD TABLE added")
    await_replay()
    standby.value("SELECT pg_wal_replay_pause()")
    db.execute("INSERT INTO added VALUES (1)")
    run = pipeline.start().until_logged("waits for the standby to replay")
    standby.value("SELECT pg_wal_replay_resume()")
    until_current(run, pipeline, "added")

    # The standby's snapshots do not list this transaction, which ends after a later one and after the read.
    with db.connect() as old, db.connect() as overtaken:
        old.execute("BEGIN; INSERT INTO late VALUES (1)")
        db.execute("INSERT INTO late VALUES (2)")
        await_replay()
        pipeline.resnapshot(f"{db.namespace}.bag")
        run.until_logged("waits for the transactions that are open on the primary")
        overtaken.execute("BEGIN; INSERT INTO bag VALUES (-1)")
        db.execute("INSERT INTO late VALUES (3)")
        old.execute("COMMIT")
        run.until_logged(f"copied {db.namespace}.bag")
        overtaken.execute("COMMIT")
    until_current(run, pipeline, "bag", "late")

    with workload.running():
        run.kill()
        run = pipeline.start().until_started()
    await_replay()
    assert db.value("SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'logical'") == 0

    db.server.stop()
    run.until(lambda: run.status()["lag_seconds"] > 3, "the lag to grow")
    assert standby.value("SELECT pg_promote()")
    db.server = standby
    db.execute("INSERT INTO bag VALUES (-2)")
    run.until_logged("has been promoted")
    until_current(run, pipeline, "bag")
    run.stop()
    pipeline.catch_up()
    assert pipeline.command("verify").returncode == 0
