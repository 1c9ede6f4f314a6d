"""Crashes that concern Kafka's transactions. Those that every connector must survive are in `conformance`."""

import pytest

from support.kafka import read_topic, replay
from support.kinds import heavy, on
from support.pipeline import crash_at
from support.proxy import Proxy
from support.workload import Workload


def test_the_check_fails_when_delivery_is_only_at_least_once(db, new_pipeline, kafka):
    """Without the transaction, a crash before the checkpoint repeats records. The other tests would see that."""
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
    run.until(lambda: read_topic(kafka, f"{db.namespace}.t", settled=False), "its commit")
    run.kill()
    assert not pipeline.iceberg_rows("t"), "a follower shows only whole transactions"
    proxy.bytes_per_second = float("inf")
    partial = pipeline.checkpoint()["source"]["position"]["partial"]
    counts = partial["changes"].values() if is_postgres else [rows for _, rows in partial["rows"]]
    assert 1 < sum(counts) < 20_000
    pipeline.catch_up()
    for table in "t", "u":
        assert replay(read_topic(kafka, f"{db.namespace}.{table}")) == db.rows(table)
    pipeline.assert_iceberg_is_current("t", "u")
