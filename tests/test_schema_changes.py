"""Schema changes follow on their own, in order with the rows, on every database."""

import random
import re
import time

import pytest

from support.kafka import current_rows, read_topic
from support.kinds import heavy, on_each_product, on_every_database
from support.outcomes import until_current
from warehouse import open_catalog


@pytest.fixture
def table(db):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, a varchar(9), b int NOT NULL)",
        "INSERT INTO t VALUES (1, 'one', 10), (2, 'two', 20)",
    )


@pytest.fixture
def pipeline(db, table, new_pipeline):
    pipeline = new_pipeline(db, "iceberg", "print")
    pipeline.catch_up()
    return pipeline


def fields(pipeline, table="t"):
    return [(field.field_id, field.name, str(field.field_type)) for field in pipeline.iceberg(table).schema().fields]


@on_every_database
def test_several_changes_made_while_it_was_down_replay_in_order(db, pipeline):
    db.execute(
        "INSERT INTO t VALUES (3, 'three', 30)",
        "ALTER TABLE t ADD c int",
        "INSERT INTO t VALUES (4, 'four', 40, 400)",
        "ALTER TABLE t RENAME COLUMN a TO z",
        "UPDATE t SET z = 'uno' WHERE id = 1",
        db.allow_null("t", "b", "int"),
        "UPDATE t SET b = NULL WHERE id = 2",
        "ALTER TABLE t DROP COLUMN b",
        "INSERT INTO t VALUES (5, 'five', 500)",
        "ALTER TABLE t ADD d int",
    )
    assert [(change["op"], change["after"]) for change in pipeline.printed()] == [
        ("c", {"id": 3, "a": "three", "b": 30}),
        ("c", {"id": 4, "a": "four", "b": 40, "c": 400}),
        ("u", {"id": 1, "z": "uno", "b": 10, "c": None}),
        ("u", {"id": 2, "z": "two", "b": None, "c": None}),
        ("c", {"id": 5, "z": "five", "c": 500}),
    ]
    assert fields(pipeline) == [(1, "id", "int"), (2, "z", "string"), (4, "c", "int"), (5, "d", "int")]
    pipeline.assert_iceberg_is_current("t")


@on_each_product
def test_old_rows_read_a_new_columns_default_and_are_not_sent_again(db, pipeline):
    db.execute("ALTER TABLE t ADD c int NOT NULL DEFAULT 9", "INSERT INTO t VALUES (3, NULL, 30, 3)")
    assert [change["op"] for change in pipeline.printed()] == ["c"]
    assert [row["c"] for row in sorted(pipeline.iceberg_rows("t"), key=lambda row: row["id"])] == [9, 9, 3]


@on_each_product
def test_a_key_is_widened_and_old_rows_are_still_found(db, pipeline):
    db.execute(
        db.retype("t", "id", "bigint"), "INSERT INTO t VALUES (5000000000, NULL, 0)", "DELETE FROM t WHERE id = 1"
    )
    pipeline.catch_up()
    assert fields(pipeline)[0] == (1, "id", "long")
    pipeline.assert_iceberg_is_current("t")


@on_each_product
def test_a_column_dropped_and_added_again_is_a_new_one(db, pipeline):
    db.execute("ALTER TABLE t DROP COLUMN b", "ALTER TABLE t ADD b int", "INSERT INTO t VALUES (3, NULL, 33)")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@on_each_product
def test_a_changed_primary_key(db, table, new_pipeline, kafka):
    pipeline = new_pipeline(db, "iceberg", "kafka")
    pipeline.catch_up()
    db.execute(db.change_key("t", "b, id"), "INSERT INTO t VALUES (1, 'twin', 11)", "DELETE FROM t WHERE b = 10")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    assert pipeline.iceberg("t").schema().identifier_field_names() == {"b", "id"}
    records = read_topic(kafka, f"{db.namespace}.t")
    assert b'{"b":11,"id":1}' in {record.key for record in records}
    assert current_rows(records) == db.rows("t")


@on_each_product
def test_tables_are_created_renamed_swapped_and_dropped_while_it_runs(db, pipeline):
    run = pipeline.start().until_started()
    db.execute("CREATE TABLE u (id int PRIMARY KEY, x int)", "INSERT INTO u VALUES (7, 7)")
    run.until_logged(f"copied {db.namespace}.u")
    db.execute("ALTER TABLE t RENAME TO v", "ALTER TABLE u RENAME TO t", "INSERT INTO t VALUES (8, 8)")
    until_current(run, pipeline, "v")
    run.stop()
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t", "v")

    db.execute("DROP TABLE v")
    pipeline.catch_up()
    assert len(pipeline.iceberg_rows("v")) == 2
    db.execute("CREATE TABLE v (id int PRIMARY KEY)", "INSERT INTO v VALUES (9)")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("v")

    pipeline.sinks[0]["include.schema.changes"] = ["column", "drop.table"]
    db.execute("DROP TABLE v")
    pipeline.catch_up()
    pipeline.catch_up()
    with open_catalog(pipeline.warehouse) as catalog:
        assert sorted(name for _, name in catalog.list_tables(db.namespace)) == ["t", "u"]


@on_each_product
def test_a_type_that_iceberg_cannot_take_is_converted_where_a_rebuild_could_lose_rows(db, pipeline):
    pipeline.sinks[0]["exclude.schema.changes"] = ["truncate.table"]
    db.execute(
        "INSERT INTO t VALUES (3, NULL, 30)", db.retype("t", "b", "varchar(9)"), "UPDATE t SET b = 'x' WHERE id = 1"
    )
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize(
    ("behavior", "options", "expected"),
    [
        ("evolve", {}, [{"id": 1, "z": "new", "c": 3}]),
        ("evolve", {"exclude.schema.changes": ["drop.column"]}, [{"id": 1, "z": "new", "b": None, "c": 3}]),
        ("evolve", {"include.schema.changes": ["add", "truncate.table"]}, [{"id": 1, "a": "new", "b": None, "c": 3}]),
        (
            "lenient",
            {},
            [{"id": 1, "a": None, "b": None, "z": "new", "c": 3}, {"id": 2, "a": "two", "b": 20, "z": None, "c": None}],
        ),
        ("ignore", {}, [{"id": 1, "a": "new", "b": None}, {"id": 2, "a": "two", "b": 20}]),
    ],
)
def test_each_behavior(db, pipeline, behavior, options, expected):
    pipeline.settings["schema.change.behavior"] = behavior
    pipeline.sinks[0] |= options
    db.execute("TRUNCATE t", "ALTER TABLE t RENAME COLUMN a TO z", "ALTER TABLE t DROP COLUMN b, ADD c int")
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (1, 'new', 3)")
    pipeline.catch_up()
    assert sorted(pipeline.iceberg_rows("t"), key=lambda row: row["id"]) == expected


@pytest.mark.parametrize("statement", ["ALTER TABLE t ADD c int", "TRUNCATE t"])
def test_exception_stops_at_a_change_until_another_behavior_is_chosen(db, pipeline, statement):
    pipeline.settings["schema.change.behavior"] = "exception"
    db.execute(statement, "INSERT INTO t (id, b) VALUES (3, 30)")
    for _ in range(2):
        assert "`schema.change.behavior` is exception" in pipeline.refusal()
        db.await_free_slot()
    pipeline.settings["schema.change.behavior"] = "evolve"
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_try_evolve_keeps_a_type_that_the_sink_cannot_change_while_the_values_fit(db, pipeline):
    pipeline.settings["schema.change.behavior"] = "try_evolve"
    db.execute(db.retype("t", "b", "varchar(9)"), "UPDATE t SET b = '77' WHERE id = 1")
    pipeline.catch_up()
    assert sorted(row["b"] for row in pipeline.iceberg_rows("t")) == [20, 77]
    db.execute("UPDATE t SET b = 'x' WHERE id = 2")
    assert re.search("key id=2, column b, at .*: the value does not fit INT", pipeline.refusal())


@pytest.mark.heavy_with(db="postgres", fault="stored:3")
@pytest.mark.heavy_with(db="postgres", fault="table-committed:2")
@on_each_product
@pytest.mark.parametrize("fault", ["stored:2", "decided:2", "schema-changed:1", "stored:3", "table-committed:2"])
def test_a_crash_on_either_side_of_a_change_repeats_nothing(db, table, new_pipeline, kafka, fault):
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.catch_up()
    steps = ["INSERT INTO t VALUES (3, NULL, 30)", "ALTER TABLE t ADD c int", "INSERT INTO t VALUES (4, NULL, 40, 4)"]
    # PostgreSQL can alter a table in the middle of a transaction.
    db.execute(*(["; ".join(steps)] if db.source()["type"] == "postgres" else steps))
    run = pipeline.start(fault=fault)
    run.wait()
    assert "fault point" in run.log
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    rows = sorted(
        (record.value["after"] for record in read_topic(kafka, f"{db.namespace}.t")), key=lambda row: row["id"]
    )
    assert [(row["id"], len(row)) for row in rows] == [(1, 3), (2, 3), (3, 3), (4, 4)]


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE t ALTER b TYPE int USING b * 2",
        "ALTER TABLE t ADD c float8 DEFAULT random()",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TABLE t ALTER twice DROP EXPRESSION",
    ],
)
def test_postgres_changes_that_alter_old_rows_without_logging_them(db, table, new_pipeline, statement):
    db.execute(
        "CREATE TYPE mood AS ENUM ('sad')",
        "ALTER TABLE t ADD m mood DEFAULT 'sad', ADD twice int GENERATED ALWAYS AS (id * 2) STORED",
    )
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute(statement)
    assert "again, because" in pipeline.catch_up().log
    if "twice" not in statement:
        db.execute("ALTER TABLE t DROP twice")
    pipeline.assert_iceberg_is_current("t")


class Migrations:
    """Random DDL and writes on table t, whose columns beside `id` all hold integers."""

    def __init__(self, db, dice):
        self.db, self.dice, self.columns, self.count = db, dice, ["c0"], 0

    def new_name(self):
        self.count += 1
        # Some names come back.
        return self.dice.choice([name for name in ("c0", "c1", f"c{self.count + 1}") if name not in self.columns])

    def alter(self):
        old, new = self.dice.choice(self.columns), self.new_name()
        kind = self.dice.choice(["add", "default", "rename", "widen", "drop", "drop"] * 3 + ["truncate"])
        if kind == "drop" and len(self.columns) > 1:
            self.columns.remove(old)
            return f"ALTER TABLE t DROP COLUMN {old}"
        if kind == "rename":
            self.columns[self.columns.index(old)] = new
            return f"ALTER TABLE t RENAME COLUMN {old} TO {new}"
        if kind == "widen":
            return self.db.retype("t", old, "bigint")
        if kind == "truncate":
            return "TRUNCATE TABLE t"
        self.columns.append(new)
        return f"ALTER TABLE t ADD {new} int" + (f" DEFAULT {self.count}" if kind == "default" else "")

    def writes(self):
        key, column = self.dice.randrange(1200), self.dice.choice(self.columns)
        return [
            f"DELETE FROM t WHERE id = {key}",
            f"INSERT INTO t (id, {column}) VALUES ({key}, {self.dice.randrange(99)})",
            f"UPDATE t SET {column} = {self.dice.randrange(99)} WHERE id % 50 = {key % 50}",
            f"DELETE FROM t WHERE id = {self.dice.randrange(1200)}",
        ]


@pytest.mark.heavy_with(db="postgres")
@on_every_database
@pytest.mark.parametrize("seed", [1, heavy(2)])
def test_random_ddl_writes_and_kills_leave_iceberg_equal_to_the_source(db, new_pipeline, seed):
    dice = random.Random(seed)
    migrations = Migrations(db, dice)
    db.execute("CREATE TABLE t (id int PRIMARY KEY, c0 int)", db.fill("t", "n, n", 1000))
    # Small ranges, so that most changes meet a copy that is under way.
    pipeline = new_pipeline(db, "iceberg", chunk=10)
    for _ in range(8):
        run = pipeline.start().until_started()
        for step in range(6):
            if step == 4:
                run.kill()
            db.execute(migrations.alter(), *(migrations.writes() if dice.random() < 0.7 else []))
            time.sleep(dice.random() / 3)
        if dice.random() < 0.4:
            pipeline.catch_up()
            pipeline.assert_iceberg_is_current("t")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
