"""What the log carries, and what it leaves out."""

import pytest

from support.kafka import read_topic
from support.kinds import heavy, on_every_postgres

DOC = "x" * 99_999


def brief(changes):
    return [(change["op"], change["before"], change["after"]) for change in changes]


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_old_rows_follow_the_replica_identity_and_a_key_change_is_a_delete_and_an_insert(db, new_pipeline, identity):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL)", f"ALTER TABLE t REPLICA IDENTITY {identity}")
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (1, 5)", "UPDATE t SET n = 6", "UPDATE t SET id = 2", "DELETE FROM t")
    is_full = identity == "FULL"
    assert brief(pipeline.printed()) == [
        ("c", None, {"id": 1, "n": 5}),
        ("u", {"id": 1, "n": 5} if is_full else None, {"id": 1, "n": 6}),
        ("d", {"id": 1, "n": 6 if is_full else None}, None),
        ("c", None, {"id": 2, "n": 6}),
        ("d", {"id": 2, "n": 6 if is_full else None}, None),
    ]


def test_an_identity_index_is_the_key_and_a_deferrable_key_is_none(db, new_pipeline):
    db.execute(
        "CREATE TABLE indexed (id int PRIMARY KEY, code text NOT NULL, n int)",
        "CREATE UNIQUE INDEX code ON indexed (code) INCLUDE (n); ALTER TABLE indexed REPLICA IDENTITY USING INDEX code",
        "CREATE TABLE shifted (id int PRIMARY KEY DEFERRABLE); ALTER TABLE shifted REPLICA IDENTITY FULL",
        "INSERT INTO indexed VALUES (1, 'a'), (2, 'b'); INSERT INTO shifted VALUES (1), (2), (3)",
    )
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute("UPDATE indexed SET id = id + 10", "DELETE FROM indexed WHERE id = 11", "UPDATE shifted SET id = id + 1")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("indexed", "shifted")
    assert pipeline.iceberg("indexed").schema().identifier_field_names() == {"code"}


@on_every_postgres
@pytest.mark.parametrize("identity", ["DEFAULT", heavy("FULL")])
def test_a_toasted_value_survives_updates_that_leave_it_alone(db, new_pipeline, kafka, identity):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n int, doc text, list int[])",
        f"ALTER TABLE t ALTER doc SET STORAGE EXTERNAL, ALTER list SET STORAGE EXTERNAL, REPLICA IDENTITY {identity}",
    )
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.catch_up()
    insert = f"INSERT INTO t SELECT n, 0, n || '{DOC}', array_fill(n, '{{5000}}') FROM generate_series"
    for statements in (
        [f"{insert}(1, 30) n; UPDATE t SET n = 1"],
        ["UPDATE t SET n = 2 WHERE id % 2 = 0; UPDATE t SET list = '{}' WHERE id = 3"],
        ["UPDATE t SET id = id + 100 WHERE id < 5"],
    ):
        db.execute(*statements)
        pipeline.catch_up()
        pipeline.assert_iceberg_is_current("t")
    rows = [record.value["after"] for record in read_topic(kafka, f"{db.namespace}.t") if record.value["after"]]
    assert len(rows) == 30 + 30 + 16 + 4
    assert all(row["doc"] == f"{row['id'] % 100}{DOC}" for row in rows)


def test_a_toasted_value_that_is_gone_becomes_the_placeholder_and_never_null(db, new_pipeline):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n int, doc text); ALTER TABLE t ALTER doc SET STORAGE EXTERNAL",
        f"INSERT INTO t VALUES (1, 0, '{DOC}'), (2, 0, '{DOC}')",
    )
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 1", "DELETE FROM t WHERE id = 1")
    documents = [change["after"]["doc"] for change in pipeline.printed() if change["op"] == "u"]
    assert documents == ["__debezium_unavailable_value", DOC]
    pipeline.assert_iceberg_is_current("t")

    db.execute("UPDATE t SET n = 2", "ALTER TABLE t RENAME doc TO body")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def partitioned(db):
    db.execute(
        "CREATE TABLE p (id int PRIMARY KEY, n int) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (100)",
        # Its columns are in another order.
        "CREATE TABLE mid (n int, id int NOT NULL); ALTER TABLE p ATTACH PARTITION mid FOR VALUES FROM (100) TO (200)",
        "INSERT INTO p SELECT n, n FROM generate_series(90, 110) n",
    )


@on_every_postgres
def test_partitions_arrive_under_their_parents_name(db, new_pipeline):
    partitioned(db)
    db.execute("ALTER TABLE p REPLICA IDENTITY FULL; ALTER TABLE low REPLICA IDENTITY FULL")
    db.execute("ALTER TABLE mid REPLICA IDENTITY FULL")
    pipeline = new_pipeline(db, "print", "iceberg", chunk=4)
    assert {change["table"] for change in pipeline.printed()} == {f"{db.namespace}.p"}
    db.execute(
        "UPDATE p SET n = -1 WHERE id = 100",
        "CREATE TABLE high PARTITION OF p FOR VALUES FROM (200) TO (300)",
        "INSERT INTO high VALUES (200, 1)",
        # The new partition has the default identity, so it has no whole old row to show.
        "UPDATE p SET id = 201 WHERE id = 200",
        "UPDATE p SET id = 250 WHERE id = 90",
    )
    changes = brief(pipeline.printed())
    assert changes[0] == ("u", {"id": 100, "n": 100}, {"id": 100, "n": -1})
    assert [op for op, _, _ in changes] == ["u", "c", "d", "c", "d", "c"]
    pipeline.assert_iceberg_is_current("p")

    db.execute("TRUNCATE p")
    assert [change["op"] for change in pipeline.printed()] == ["t"]
    assert "again" not in pipeline.runs[-1].log


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        (
            "CREATE TABLE high (LIKE p); INSERT INTO high VALUES (200, 1);"
            "ALTER TABLE p ATTACH PARTITION high FOR VALUES FROM (200) TO (300)",
            "a partition was attached",
        ),
        ("DROP TABLE low", "a partition was detached or dropped"),
        ("TRUNCATE mid", "a partition was truncated"),
        (
            "ALTER TABLE p DETACH PARTITION low; UPDATE low SET n = 0;"
            "ALTER TABLE p ATTACH PARTITION low FOR VALUES FROM (0) TO (100)",
            "a partition was detached",
        ),
        (
            "CREATE TABLE high PARTITION OF p DEFAULT; INSERT INTO p VALUES (200, 1); DROP TABLE high",
            "a partition was detached or dropped",
        ),
    ],
)
def test_rows_that_come_or_go_with_a_partition_are_noticed(db, new_pipeline, statement, reason):
    partitioned(db)
    pipeline = new_pipeline(db, "iceberg")
    run = pipeline.start().until_logged("copied")
    db.execute(statement)
    run.until_logged(reason).until_logged("copied", 2).stop()
    pipeline.assert_iceberg_is_current("p")


def test_a_partition_whose_identity_lacks_the_key_is_refused(db, new_pipeline):
    partitioned(db)
    db.execute("ALTER TABLE low ALTER n SET NOT NULL; CREATE UNIQUE INDEX n ON low (n)")
    db.execute("ALTER TABLE low REPLICA IDENTITY USING INDEX n")
    assert f"ALTER TABLE {db.namespace}.low REPLICA IDENTITY FULL;" in new_pipeline(db, "print").refusal()


def test_a_table_that_inherits_is_a_table_of_its_own(db, new_pipeline):
    db.execute(
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child () INHERITS (parent)",
        "INSERT INTO parent VALUES (1); INSERT INTO child VALUES (2)",
    )
    pipeline = new_pipeline(db, "print")
    pipeline.source |= {"tables": db.pattern("parent"), "tables.exclude": db.pattern("child")}
    assert [change["after"] for change in pipeline.printed()] == [{"id": 1}]
    # The child has no replica identity, so this would fail had it been published along.
    db.execute("UPDATE child SET id = 3")


@on_every_postgres
def test_a_generated_column_is_in_both_phases_or_in_neither(db, new_pipeline):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, a int, b int GENERATED ALWAYS AS (a * 2) STORED)",
        "ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 1)",
    )
    pipeline = new_pipeline(db, "print")
    read = pipeline.printed()[0]["after"]
    db.execute("UPDATE t SET a = 4")
    updated = pipeline.printed()[0]["after"]
    if db.version() >= 180_000:
        assert (read, updated) == ({"id": 1, "a": 1, "b": 2}, {"id": 1, "a": 4, "b": 8})
    else:
        assert (read, updated) == ({"id": 1, "a": 1}, {"id": 1, "a": 4})
        assert "generated column b" in pipeline.runs[0].log


@pytest.mark.parametrize("has_record", [False, True])
def test_truncate_empties_iceberg_and_kafka_is_told_on_request(db, new_pipeline, kafka, has_record):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (0)")
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.sinks[0]["debezium-json.truncate-records.enabled"] = has_record
    pipeline.catch_up()
    db.execute("INSERT INTO t SELECT generate_series(1, 5); TRUNCATE t; INSERT INTO t VALUES (1), (6)")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"id": 1}, {"id": 6}]
    records = [record for record in read_topic(kafka, f"{db.namespace}.t") if record.value]
    truncates = [record.partition for record in records if record.value["op"] == "t"]
    assert sorted(truncates) == ([0, 1, 2] if has_record else [])
    deleted = [record.value["before"]["id"] for record in records if record.value["op"] == "d"]
    assert sorted(deleted) == ([] if has_record else [0, 1, 2, 3, 4, 5])


def test_ids_can_hold_the_database(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    pipeline = new_pipeline(db, "print")
    pipeline.source["table-id.include-database"] = True
    assert [change["table"] for change in pipeline.printed()] == [f"{db.name}.{db.namespace}.t"]
