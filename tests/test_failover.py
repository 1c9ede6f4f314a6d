"""A PostgreSQL 17 standby is promoted."""

import shutil

import pytest

from servers import Postgres, wait_for
from support.kinds import POSTGRES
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
