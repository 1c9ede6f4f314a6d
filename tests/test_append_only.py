"""`append-only-tables`: only inserts are captured, so the table needs neither a key nor a replica identity."""

import re

import pytest

from support.kinds import on
from support.outcomes import until_current
from support.postgres import PostgresDatabase


def append_only(db, new_pipeline, *tables):
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.source["append-only-tables"] = db.pattern(*tables)
    return pipeline


def numbers(pipeline, table):
    return sorted(row["n"] for row in pipeline.iceberg_rows(table))


@on("postgres", "mysql")
def test_a_keyless_table_keeps_every_inserted_row_and_the_application_writes_as_before(db, new_pipeline):
    db.execute("CREATE TABLE events (n int)", "INSERT INTO events VALUES (1), (1)")
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 1), (2, 2)")
    pipeline = append_only(db, new_pipeline, "events")
    pipeline.catch_up()

    db.execute("INSERT INTO events VALUES (2)", "UPDATE events SET n = 9 WHERE n = 2", "DELETE FROM events WHERE n = 1")
    db.execute("TRUNCATE events", "INSERT INTO events VALUES (3)", "DELETE FROM t WHERE id = 1")
    pipeline.catch_up()
    assert numbers(pipeline, "events") == [1, 1, 2, 3]
    pipeline.assert_iceberg_is_current("t")

    db.execute("ALTER TABLE events ADD note text", "INSERT INTO events VALUES (4, 'x')")
    db.execute(db.retype("events", "n", "bigint"))
    db.execute("INSERT INTO events VALUES (5, NULL)")
    pipeline.catch_up()
    assert numbers(pipeline, "events") == [1, 1, 2, 3, 4, 5]
    assert pipeline.command("verify").returncode == 0


@on("postgres")
def test_a_partition_that_is_dropped_stays(db, new_pipeline):
    db.execute(
        "CREATE TABLE events (n int) PARTITION BY LIST (n)",
        "CREATE TABLE events_1 PARTITION OF events FOR VALUES IN (1); INSERT INTO events VALUES (1)",
    )
    pipeline = append_only(db, new_pipeline, "events")
    pipeline.source["tables"] = db.pattern("events")
    pipeline.catch_up()

    db.execute("CREATE TABLE events_2 PARTITION OF events FOR VALUES IN (2)", "INSERT INTO events VALUES (2)")
    db.execute("DROP TABLE events_1")
    pipeline.catch_up()
    db.execute("INSERT INTO events VALUES (2)")
    pipeline.catch_up()

    assert numbers(pipeline, "events") == [1, 2, 2]


@on("postgres")
def test_the_option_is_added_to_a_pipeline_that_is_behind_and_teardown_leaves_nothing(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()

    db.execute("INSERT INTO t VALUES (2, 2)", "CREATE TABLE events (n int); INSERT INTO events VALUES (1)")
    pipeline.source["append-only-tables"] = db.pattern("events")
    run = pipeline.start()
    until_current(run, pipeline, "t", "events")
    db.execute("INSERT INTO events VALUES (2); UPDATE t SET n = 5")
    until_current(run, pipeline, "t", "events")
    run.stop()

    assert pipeline.command("teardown", "--yes").returncode == 0
    assert db.value(f"SELECT count(*) FROM pg_publication WHERE pubname LIKE '%{pipeline.name}%'") == 0


@on("postgres")
def test_a_reader_with_no_rights_to_publish_is_told_both_statements(db, new_pipeline):
    db.execute("CREATE TABLE events (n int); CREATE TABLE t (id int PRIMARY KEY)")
    db.execute(
        f"CREATE ROLE {db.name} LOGIN REPLICATION PASSWORD 'x'",
        f"GRANT USAGE ON SCHEMA {db.name} TO {db.name}; GRANT SELECT ON events, t TO {db.name}",
    )
    pipeline = append_only(db, new_pipeline, "events")
    pipeline.source |= {"username": db.name, "password": "x"}

    result = pipeline.command("validate", "--connect")
    statements = re.findall(r"CREATE PUBLICATION .*;", result.stdout + result.stderr)
    assert len(statements) == 2, result.stdout + result.stderr
    db.execute(*statements)
    pipeline.catch_up()
    db.execute("INSERT INTO events VALUES (1); UPDATE events SET n = 2; INSERT INTO t VALUES (1)")
    pipeline.catch_up()

    assert numbers(pipeline, "events") == [1]
    pipeline.assert_iceberg_is_current("t")


@on("mysql")
def test_the_rows_that_an_exchange_brings_in_are_added(db, new_pipeline):
    db.execute(
        "CREATE TABLE events (n int PRIMARY KEY) PARTITION BY RANGE (n)"
        " (PARTITION early VALUES LESS THAN (10), PARTITION late VALUES LESS THAN (20))",
        "CREATE TABLE spare (n int PRIMARY KEY)",
        "INSERT INTO events VALUES (1), (11)",
        "INSERT INTO spare VALUES (2)",
    )
    pipeline = append_only(db, new_pipeline, "events", "spare")
    pipeline.catch_up()

    db.execute("ALTER TABLE events EXCHANGE PARTITION early WITH TABLE spare")
    pipeline.catch_up()

    assert numbers(pipeline, "events") == [1, 2, 11]
    assert numbers(pipeline, "spare") == [1, 2]


@on("postgres", "mysql")
def test_a_keyless_append_only_table_goes_on_under_the_name_that_it_is_routed_to(db, new_pipeline):
    db.execute("CREATE TABLE events (n int)", "INSERT INTO events VALUES (1)")
    pipeline = append_only(db, new_pipeline, "events")
    pipeline.catch_up()
    db.execute("DROP TABLE events", "CREATE TABLE events (n int)", "INSERT INTO events VALUES (2)")
    assert "route it to another name" in pipeline.refusal()

    pipeline.rules["route"] = [{"source-table": f"{db.namespace}.events", "sink-table": f"{db.namespace}.later"}]
    pipeline.catch_up("--on-edit", "copy")
    db.execute("INSERT INTO events VALUES (3)")
    pipeline.catch_up()

    assert (numbers(pipeline, "events"), numbers(pipeline, "later")) == ([1], [2, 3])


@on("postgres", "mysql")
def test_an_insert_during_the_first_snapshot_stays_when_the_source_deletes_it(db, new_pipeline):
    db.execute("CREATE TABLE events (n int PRIMARY KEY)", db.fill("events", "n", 1000))
    db.execute(*(f"INSERT INTO events SELECT n + {step} FROM events" for step in (1000, 2000, 4000)))
    pipeline = append_only(db, new_pipeline, "events")
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 2
    run = pipeline.start()
    run.until(run.printed, "the first rows")
    run.stop()
    assert "copied" not in run.log

    db.execute("INSERT INTO events VALUES (9000), (9001)", "DELETE FROM events WHERE n = 9000")
    del pipeline.source["scan.incremental.snapshot.chunk.size"]
    pipeline.catch_up()

    assert numbers(pipeline, "events") == [*range(1, 8001), 9000, 9001]
    assert [line["op"] for line in pipeline.runs[-1].printed() if line["after"]["n"] >= 9000] == ["c", "c"]


@on("postgres", "mysql")
def test_a_table_that_is_no_longer_append_only_is_read_again(db, new_pipeline):
    db.execute("CREATE TABLE events (id int PRIMARY KEY, n int)", "INSERT INTO events VALUES (1, 1), (2, 2)")
    pipeline = append_only(db, new_pipeline, "events")
    pipeline.catch_up()
    db.execute("DELETE FROM events WHERE id = 1", "UPDATE events SET n = 5")
    pipeline.catch_up()

    del pipeline.source["append-only-tables"]
    pipeline.catch_up()

    pipeline.assert_iceberg_is_current("events")


@on("postgres", "mysql")
@pytest.mark.parametrize("migration", ["retyped", "added", "promoted", "dropped"])
def test_a_change_of_the_key_neither_stops_the_table_nor_doubles_it(db, new_pipeline, migration):
    key = "" if migration in ("added", "promoted") else "PRIMARY KEY"
    db.execute(f"CREATE TABLE events (id int {key}, n int)", db.fill("events", "n, n", 3))
    pipeline = append_only(db, new_pipeline, "events")
    pipeline.catch_up()
    primary_key = "CONSTRAINT events_pkey" if isinstance(db, PostgresDatabase) else "PRIMARY KEY"
    statements = {
        "retyped": db.retype("events", "id", "varchar(9)"),
        "added": "ALTER TABLE events ADD serial_id serial PRIMARY KEY",
        "promoted": "ALTER TABLE events ADD PRIMARY KEY (id)",
        "dropped": f"ALTER TABLE events DROP {primary_key}",
    }
    db.execute("DELETE FROM events WHERE n = 1", statements[migration], "INSERT INTO events (id, n) VALUES (4, 4)")
    pipeline.catch_up()
    assert numbers(pipeline, "events") == [1, 2, 3, 4]

    pipeline.resnapshot(f"{db.namespace}.events")
    assert "route it to another name" in pipeline.refusal()
    assert numbers(pipeline, "events") == [1, 2, 3, 4]


def test_an_insert_does_not_replace_a_row_whose_key_was_renumbered(db, new_pipeline):
    db.execute("CREATE TABLE events (id int PRIMARY KEY, n int); INSERT INTO events VALUES (1, 1)")
    pipeline = append_only(db, new_pipeline, "events")
    pipeline.catch_up()
    db.execute("ALTER TABLE events ALTER id TYPE text USING id + 1000", "INSERT INTO events VALUES ('1', 2)")
    pipeline.catch_up()
    assert numbers(pipeline, "events") == [1, 2]
