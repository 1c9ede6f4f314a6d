"""`sink.mode: soft-delete`: a row that the source loses stays in Iceberg, marked, with the values that it last had."""

import random

import pytest

from support.kinds import heavy, on
from support.pipeline import crash_at, in_order

ALL_EVENTS = {"include.schema.changes": ["create.table", "column", "truncate.table", "drop.table", "drop.partition"]}


def soft(db, new_pipeline, **sink):
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0] |= {"sink.mode": "soft-delete"} | sink
    return pipeline


def rows_of(pipeline, is_deleted, table="t"):
    rows = pipeline.iceberg_rows(table)
    assert all(row.pop("_synced_at") for row in rows)
    return in_order(row for row in rows if row.pop("_deleted") == is_deleted)


def assert_holds(pipeline, deleted):
    assert rows_of(pipeline, False) == pipeline.database.rows("t")
    assert rows_of(pipeline, True) == in_order(deleted)


@pytest.mark.parametrize(
    ("key", "version", "is_partitioned"),
    [("PRIMARY KEY", 3, True), ("", 2, False), heavy("PRIMARY KEY", 2, False), heavy("", 3, True)],
)
def test_random_changes_leave_each_deleted_row_with_its_last_values(db, new_pipeline, key, version, is_partitioned):
    db.execute(f"CREATE TABLE t (id int {key}, v int)", db.fill("t", "n, 0", 6))
    if not key:
        db.log_whole_old_rows("t")
    pipeline = soft(db, new_pipeline, **ALL_EVENTS, **{"table.properties.format-version": version})
    pipeline.sinks[0]["sink.compaction.commit.interval"] = 2
    if is_partitioned:
        pipeline.sinks[0]["partition.key"] = f"{db.namespace}.t:v"
    pipeline.catch_up()

    chance = random.Random(version)
    live, deleted = dict.fromkeys(range(1, 7), 0), []
    for _ in range(4):
        statements = []
        for _ in range(40):
            id_, v, choice = chance.randint(1, 6), chance.randint(0, 2), chance.random()
            if choice < 0.05:
                statements.append("TRUNCATE t")
                deleted += [{"id": gone, "v": live.pop(gone)} for gone in list(live)]
            elif id_ not in live:
                statements.append(f"INSERT INTO t VALUES ({id_}, {v})")
                live[id_] = v
                deleted = [row for row in deleted if not key or row["id"] != id_]
            elif choice < 0.5:
                statements.append(f"DELETE FROM t WHERE id = {id_}")
                deleted.append({"id": id_, "v": live.pop(id_)})
            else:
                statements.append(f"UPDATE t SET v = {v} WHERE id = {id_}")
                live[id_] = v
        db.execute(*statements)
        pipeline.catch_up()
        assert_holds(pipeline, deleted)
    assert pipeline.command("verify").returncode == 0


@on("postgres", "mysql")
def test_marked_rows_stay_through_a_crash_a_copy_a_default_and_a_new_type(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v int)", db.fill("t", "n, 10 * n", 5))
    pipeline = soft(db, new_pipeline)
    pipeline.catch_up()

    db.execute("DELETE FROM t WHERE id = 1")
    crash_at(pipeline, "stored", 2)
    pipeline.catch_up()
    assert_holds(pipeline, [{"id": 1, "v": 10}])
    [marked] = [row for row in pipeline.iceberg_rows("t") if row["_deleted"]]

    db.execute("DELETE FROM t WHERE id = 2")
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    assert_holds(pipeline, [{"id": 1, "v": 10}, {"id": 2, "v": 20}])
    assert marked in pipeline.iceberg_rows("t")

    db.execute("ALTER TABLE t ADD n int DEFAULT 5")
    pipeline.catch_up()
    db.execute(db.retype("t", "v", "text"))
    db.execute("INSERT INTO t VALUES (2, 'back', 6)")
    pipeline.catch_up()
    assert_holds(pipeline, [{"id": 1, "v": "10", "n": 5}])
    assert pipeline.command("verify").returncode == 0


@pytest.mark.parametrize("is_partitioned", [False, True], ids=["plain", "partitioned"])
def test_a_kept_value_that_does_not_fit_a_new_type_stays_beside_its_column(db, new_pipeline, is_partitioned, tmp_path):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, '7'), (2, 'many'), (3, 'few')")
    pipeline = soft(db, new_pipeline, **({"partition.key": f"{db.namespace}.t:v"} if is_partitioned else {}))
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id < 3", "ALTER TABLE t ALTER v TYPE int USING length(v)")
    run = pipeline.start().until_logged("has been rebuilt")
    run.stop()
    assert ("column v_unconverted keeps the old values" in run.log, "many" in run.log) == (True, False)

    pipeline.report("savepoint", "--to", tmp_path / "saved", "--keep-log")
    db.execute("INSERT INTO t VALUES (4, 4)", "ALTER TABLE t ADD v_unconverted int")
    pipeline.catch_up()
    pipeline.catch_up("--from-savepoint", tmp_path / "saved", "--rewind")
    rows = sorted((row["id"], row["v"], row["v_unconverted_2"]) for row in pipeline.iceberg_rows("t"))
    assert rows == [(1, 7, "7"), (2, None, "many"), (3, 3, None), (4, 4, None)]
    assert pipeline.command("verify").returncode == 0

    pipeline.rules["transform"] = [{"source-table": f"{db.namespace}.t", "projection": "id"}]
    if not is_partitioned:
        pipeline.catch_up("--on-edit", "copy")
        assert pipeline.iceberg("t").schema().column_names == ["id", "_deleted", "_synced_at"]


@on("postgres")
def test_the_rows_of_a_dropped_partition_and_of_a_dropped_table_are_marked(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id)")
    db.execute(*(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES IN ({n}); INSERT INTO t VALUES ({n})" for n in (1, 2)))
    db.execute("CREATE TABLE other (id int PRIMARY KEY)")
    pipeline = soft(db, new_pipeline, **ALL_EVENTS)
    pipeline.catch_up()

    db.execute("DROP TABLE t1")
    pipeline.catch_up()
    assert_holds(pipeline, [{"id": 1}])

    db.execute("DROP TABLE t")
    pipeline.catch_up()
    assert (rows_of(pipeline, False), rows_of(pipeline, True)) == ([], [{"id": 1}, {"id": 2}])


def test_kept_lists_are_converted_and_a_number_is_not_taken_for_a_time(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a int[], b int[], at bigint)")
    db.execute("INSERT INTO t VALUES (1, '{1,NULL}', '{2}', 1700000000)")
    pipeline = soft(db, new_pipeline)
    pipeline.catch_up()

    db.execute("DELETE FROM t", "ALTER TABLE t ALTER a TYPE text[], ALTER b TYPE text")
    pipeline.catch_up()
    [row] = rows_of(pipeline, True)
    assert (row["a"], row["b"]) == (["1", None], '{"2"}')

    db.execute("ALTER TABLE t ALTER at TYPE timestamptz USING to_timestamp(at)")
    pipeline.catch_up()
    [row] = rows_of(pipeline, True)
    assert (row["at"], row["at_unconverted"]) == (None, 1700000000)


@pytest.mark.parametrize("rows", [6, heavy(300_000)])
def test_with_no_key_a_resnapshot_marks_just_the_rows_that_it_does_not_find(db, new_pipeline, rows):
    db.execute("CREATE TABLE t (a int, v int, note text)", db.fill("t", "n / 2, 0, repeat('x', 100)", rows))
    db.log_whole_old_rows("t")
    pipeline = soft(db, new_pipeline)
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE a = 0")
    pipeline.catch_up()

    def marked():
        table = pipeline.iceberg("t").scan("_deleted = true").to_arrow()
        return sorted(zip(table["a"].to_pylist(), table["v"].to_pylist(), strict=True))

    # One of two equal rows goes, and a row comes that equals a marked one.
    db.execute("DELETE FROM t WHERE ctid = (SELECT max(ctid) FROM t WHERE a = 1)")
    db.execute("INSERT INTO t VALUES (0, 0, repeat('x', 100))")
    pipeline.resnapshot("--skip-log")
    crash_at(pipeline, "stored", 2)
    pipeline.catch_up()
    assert marked() == [(0, 0), (1, 0)]

    db.execute("ALTER TABLE t ALTER v TYPE text USING v + 5, ADD w float DEFAULT random()", "DELETE FROM t WHERE a = 2")
    pipeline.catch_up()
    assert [a for a, _ in marked()] == [0, 1, 2, 2]
    assert f"{rows - 3:,} rows, equal" in pipeline.command("verify").stdout


@on("postgres", "mysql")
def test_with_no_key_the_changes_before_a_resnapshot_reads_count_one_by_one(db, new_pipeline):
    db.execute("CREATE TABLE t (a int, v int)", db.fill("t", "n, 0", 3))
    db.log_whole_old_rows("t")
    pipeline = soft(db, new_pipeline)
    pipeline.catch_up()
    pipeline.resnapshot(f"{db.namespace}.t")
    db.execute("INSERT INTO t VALUES (4, 0)", "DELETE FROM t WHERE a IN (1, 4)", "UPDATE t SET v = 1 WHERE a = 2")
    pipeline.catch_up()
    assert_holds(pipeline, [{"a": 1, "v": 0}, {"a": 4, "v": 0}])


@pytest.mark.parametrize("interruption", ["none", "kill", "edit", "alter"])
def test_with_no_key_a_row_that_comes_and_goes_beside_a_resnapshot_is_marked_once(db, new_pipeline, interruption):
    db.execute("CREATE TABLE t (a int, note text)", db.fill("t", "n, ''", 30_000))
    db.log_whole_old_rows("t")
    pipeline = soft(db, new_pipeline)
    pipeline.catch_up()
    pipeline.resnapshot(f"{db.namespace}.t")
    run = pipeline.start()
    gone = []
    while "copied" not in run.log or len(gone) < 10:
        gone.append(-len(gone))
        db.execute(f"INSERT INTO t VALUES ({gone[-1]})", f"DELETE FROM t WHERE a = {gone[-1]}")
        if interruption != "none" and "rebuilding" in run.log:
            if interruption == "alter":
                db.execute("ALTER TABLE t ADD b int")
            elif interruption == "kill":
                run.kill()
                run = pipeline.start()
            else:
                run.stop()
                pipeline.source["columns.exclude"] = f"{db.namespace}.t.note"
                run = pipeline.start()
            interruption = "none"
    run.stop()
    pipeline.catch_up()
    assert sorted(row["a"] for row in rows_of(pipeline, True)) == sorted(gone)
    assert len(rows_of(pipeline, False)) == 30_000


@pytest.mark.parametrize("new_type", ["bigint", "text"])
def test_with_no_key_a_row_that_only_a_retyped_column_tells_apart_is_the_one_that_is_marked(db, new_pipeline, new_type):
    db.execute("CREATE TABLE t (id int, status text)", db.fill("t", "n, 'ok'", 100))
    db.log_whole_old_rows("t")
    pipeline = soft(db, new_pipeline)
    pipeline.catch_up()
    db.execute(f"ALTER TABLE t ALTER id TYPE {new_type}", "DELETE FROM t WHERE id::int = 3")
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    assert_holds(pipeline, [{"id": 3 if new_type == "bigint" else "3", "status": "ok"}])


def test_a_list_that_does_not_fit_takes_no_other_with_it(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a text[]); INSERT INTO t VALUES (1, '{1}'), (2, '{many}')")
    pipeline = soft(db, new_pipeline)
    pipeline.catch_up()
    db.execute("DELETE FROM t", "ALTER TABLE t ALTER a TYPE int[] USING a::int[]")
    pipeline.catch_up()
    assert_holds(
        pipeline, [{"id": 1, "a": [1], "a_unconverted": ["1"]}, {"id": 2, "a": None, "a_unconverted": ["many"]}]
    )


def test_a_new_key_marks_no_live_row(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    pipeline = soft(db, new_pipeline)
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id = 1", "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD n serial PRIMARY KEY")
    pipeline.catch_up()
    assert_holds(pipeline, [{"id": 1, "n": None}])


def with_a_deleted_secret(db, new_pipeline, tables, **rules):
    for table in tables:
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, card text); INSERT INTO {table} VALUES (1, 'hunter2')")
    pipeline = soft(db, new_pipeline)
    pipeline.rules |= rules
    pipeline.catch_up()
    db.execute("DELETE FROM t")
    pipeline.catch_up()
    pipeline.rules["transform"] = [{"source-table": f"{db.namespace}.\\.*", "projection": "id, MD5(card) AS card"}]
    return pipeline


@pytest.mark.parametrize("before", ["id, card", "id, UPPER(card) AS card"])
def test_a_new_mask_hides_the_values_of_marked_rows_too(db, new_pipeline, before):
    rule = {"source-table": f"{db.namespace}.t", "projection": before}
    pipeline = with_a_deleted_secret(db, new_pipeline, ["t"], transform=[rule])
    pipeline.catch_up("--on-edit", "copy")
    assert rows_of(pipeline, True) == [{"id": 1, "card": None}]


def test_a_new_filter_leaves_the_masked_values_of_marked_rows(db, new_pipeline):
    rule = {"source-table": f"{db.namespace}.t", "projection": "id, MD5(card) AS card"}
    pipeline = with_a_deleted_secret(db, new_pipeline, ["t"], transform=[rule])
    pipeline.rules["transform"] = [rule | {"filter": "id > 0"}]
    pipeline.catch_up("--on-edit", "copy")
    assert [len(row["card"]) for row in rows_of(pipeline, True)] == [32]


def test_a_new_mask_is_refused_where_it_cannot_reach_marked_rows(db, new_pipeline):
    route = {"source-table": f"{db.namespace}.\\.*", "sink-table": f"{db.namespace}.both"}
    pipeline = with_a_deleted_secret(db, new_pipeline, ["t", "u"], route=[route])
    assert "route its tables to another name" in pipeline.refusal("--on-edit", "copy")

    route["sink-table"] = f"{db.namespace}.masked"
    pipeline.catch_up("--on-edit", "copy")
    assert [len(row["card"]) for row in pipeline.iceberg_rows("masked")] == [32]


@pytest.mark.parametrize("removal", ["DELETE FROM t", "TRUNCATE t"])
def test_a_new_mask_is_refused_where_it_cannot_reach_rows_that_a_plain_table_keeps(db, new_pipeline, removal):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, card text); INSERT INTO t VALUES (1, 'hunter2')")
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "iceberg")
    rule = {"source-table": f"{db.namespace}.t"}
    if removal == "TRUNCATE t":
        pipeline.sinks[0]["exclude.schema.changes"] = ["truncate.table"]
    else:
        rule["converter-after-transform"] = "SOFT_DELETE"
    pipeline.rules["transform"] = rule | {"projection": "id, UPPER(card) AS card"}
    pipeline.catch_up()
    db.execute(removal, "INSERT INTO t VALUES (2, 'swordfish')")
    pipeline.catch_up()

    pipeline.rules["transform"] = rule | {"projection": "id, MD5(card) AS card"}
    assert "would keep their values in the computed column card" in pipeline.refusal("--on-edit", "copy")
    pipeline.rules["route"] = {"source-table": f"{db.namespace}.t", "sink-table": f"{db.namespace}.masked"}
    pipeline.catch_up("--on-edit", "copy")
    assert [len(row["card"]) for row in pipeline.iceberg_rows("masked")] == [32]


def test_a_first_mask_leaves_the_other_computed_columns_of_rows_that_a_rule_keeps(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, card text); INSERT INTO t VALUES (1, 'hunter2')")
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "iceberg")
    rule = {"source-table": f"{db.namespace}.t", "converter-after-transform": "SOFT_DELETE"}
    computed = "id + 1 AS next, __data_event_type__ AS op"
    pipeline.rules["transform"] = rule | {"projection": f"id, card, {computed}"}
    pipeline.catch_up()
    db.execute("DELETE FROM t")
    pipeline.catch_up()

    pipeline.rules["transform"] = rule | {"projection": f"id, MD5(card) AS card, {computed}"}
    pipeline.catch_up("--on-edit", "copy")
    assert pipeline.iceberg_rows("t") == [{"id": 1, "card": None, "next": 2, "op": "-D"}]


def test_a_new_mask_replaces_an_expression_in_a_keyed_topic_that_is_read_again(topics, new_pipeline):
    topics.declare("t", "id INT, card STRING", **{"primary-keys": "id"})
    topics.send("t", {"id": 1, "card": "hunter2"})
    pipeline = new_pipeline(topics, "iceberg")
    pipeline.rules["transform"] = {"source-table": "t", "projection": "id, UPPER(card) AS card"}
    pipeline.catch_up()
    pipeline.rules["transform"]["projection"] = "id, MD5(card) AS card"
    pipeline.catch_up("--on-edit", "copy")
    assert [len(row["card"]) for row in pipeline.iceberg_table("default", "t")] == [32]


def test_a_check_refuses_a_column_or_a_partition_with_the_name_of_a_mark(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    result = soft(db, new_pipeline, **{"partition.key": f"{db.namespace}.t:_deleted"}).command("validate", "--connect")
    assert (result.returncode != 0, "_deleted" in result.stdout + result.stderr) == (True, True)

    db.execute("ALTER TABLE t ADD _synced_at int")
    result = soft(db, new_pipeline).command("validate", "--connect")
    assert "rename it in a transform" in result.stdout + result.stderr
