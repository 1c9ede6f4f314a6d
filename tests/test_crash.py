"""Exactly once, whenever the process dies. Writers change every table throughout."""

import random
import time

import pytest

from support.kafka import read_topic, replay
from support.kinds import heavy, on, on_each_product, on_every_database
from support.proxy import Proxy
from support.workload import Workload

COMMIT_STEPS = ["prepared", "stored", "decided", "table-committed", "committed", "cleaned"]


def is_copying(pipeline):
    details = (pipeline.checkpoint() or {}).get("source", {}).get("details")
    return not details or bool(details["copies"])


def crash_at(pipeline, point, passes):
    run = pipeline.start(fault=f"{point}:{passes}")
    run.wait()
    assert f"fault point {point}" in run.log, run.log


@on_every_database
def test_kills_at_random_moments_lose_and_repeat_nothing(db, new_pipeline, kafka):
    dice, workload = random.Random(1), Workload(db)
    pipeline = new_pipeline(db, "kafka", "iceberg", chunk=4)
    kills = {True: 0, False: 0}
    with workload.running():
        while kills[False] < 6:
            run = pipeline.start()
            if kills[True] >= 5:
                # On a slow machine the kills would keep the snapshot from ever ending.
                run.until(lambda: not is_copying(pipeline), "the snapshot to end", timeout=150)
            if dice.random() < 0.8:
                run.until_started()
            # The moment is the point of this sleep. A snapshot checkpoints once a second.
            time.sleep(dice.uniform(0.2, 1.8))
            run.kill()
            kills[is_copying(pipeline)] += 1
            pipeline.source["scan.incremental.snapshot.chunk.size"] = 4 * 2 ** kills[True]
    pipeline.catch_up()
    assert kills[True] >= 2, "the snapshot ended too soon to be tested"
    workload.assert_delivered(pipeline, kafka)


@pytest.mark.heavy_with(db="postgres", phase="snapshot")
@pytest.mark.heavy_with(db="mysql", phase="log")
@on_each_product
@pytest.mark.parametrize("sinks", [("kafka", "iceberg"), ("iceberg",)], ids="+".join)
@pytest.mark.parametrize("phase", ["snapshot", "log"])
def test_a_crash_between_any_two_steps_of_a_commit_is_recovered(db, new_pipeline, kafka, sinks, phase):
    workload = Workload(db)
    pipeline = new_pipeline(db, *sinks, chunk=1 if phase == "snapshot" else None)
    with workload.running():
        if pipeline.source["type"] == "postgres":
            crash_at(pipeline, "slot-created", 1)
        if phase == "log":
            pipeline.catch_up()
        for point in COMMIT_STEPS:
            # The first pass is the checkpoint that a run starts with, which holds no rows.
            crash_at(pipeline, point, 2)
            assert is_copying(pipeline) == (phase == "snapshot")
        pipeline.source.pop("scan.incremental.snapshot.chunk.size", None)
        pipeline.catch_up()
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


@pytest.mark.parametrize("point", [heavy("prepared"), heavy("stored"), "decided"])
def test_a_crash_in_the_very_first_checkpoint_is_recovered(db, new_pipeline, kafka, point):
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", "iceberg")
    with workload.running():
        crash_at(pipeline, point, 1)
        pipeline.catch_up()
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


def test_the_check_fails_when_delivery_is_only_at_least_once(db, new_pipeline, kafka):
    """Without the transaction, a crash before the checkpoint repeats records. The tests above would see that."""
    workload, pipeline = Workload(db), new_pipeline(db, "kafka")
    pipeline.sinks[0]["sink.delivery-guarantee"] = "at-least-once"
    pipeline.catch_up()
    db.execute("UPDATE numbered SET version = version + 1")
    crash_at(pipeline, "prepared", 2)
    pipeline.catch_up()
    with pytest.raises(AssertionError):
        workload.assert_delivered(pipeline, kafka)
    latest = {record.key: record.value["after"] for record in read_topic(kafka, f"{db.namespace}.numbered")}
    assert sorted(row["id"] for row in latest.values() if row["version"] == 1) == list(range(0, 3000, 2))


@on("postgres", heavy("mysql"), "mariadb")
def test_a_transaction_longer_than_kafkas_timeout_is_split_and_resumed_by_count(db, new_pipeline, kafka, cleanup):
    """On PostgreSQL it is a COPY, whose rows share their LSNs."""
    db.execute("CREATE TABLE u (id int PRIMARY KEY)")
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, padding varchar(200) DEFAULT '{'x' * 200}')")
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.sinks[0]["properties.transaction.timeout.ms"] = 6000
    proxy = cleanup.enter_context(Proxy(db.server.port))
    pipeline.source["port"] = proxy.port
    pipeline.catch_up()
    is_postgres = pipeline.source["type"] == "postgres"
    load = "COPY t (id) FROM PROGRAM 'seq 20000'" if is_postgres else db.fill("t (id)", "n", 20_000)
    db.execute(f"BEGIN; INSERT INTO u VALUES (1); {load}; DELETE FROM t WHERE id = 1; INSERT INTO u VALUES (2); COMMIT")
    # So the transaction takes over 20 s to arrive, on any machine.
    proxy.bytes_per_second = 200_000
    run = pipeline.start()
    run.until(lambda: "partial" in pipeline.checkpoint()["source"]["position"], "a checkpoint inside the transaction")
    run.until(lambda: pipeline.iceberg_rows("t"), "its commit")
    run.kill()
    proxy.bytes_per_second = float("inf")
    partial = pipeline.checkpoint()["source"]["position"]["partial"]
    counts = partial["changes"].values() if is_postgres else [rows for _, rows in partial["rows"]]
    assert 1 < sum(counts) < 20_000
    pipeline.catch_up()
    for table in "t", "u":
        assert replay(read_topic(kafka, f"{db.namespace}.{table}")) == db.rows(table)
    pipeline.assert_iceberg_is_current("t", "u")
