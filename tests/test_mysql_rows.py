"""Rows that the binlog has in an unusual form: before their commit, in part, or with a value that their type hides."""

import json

import pytest

from support.kafka import read_topic, replay
from support.kinds import on, on_mysql_and_mariadb
from support.pipeline import crash_at, in_order


def prepare(db, name, *statements):
    xid = f"'{db.name}{name}'"
    db.execute("; ".join([f"XA START {xid}", *statements, f"XA END {xid}", f"XA PREPARE {xid}"]))
    return xid


@on_mysql_and_mariadb
def test_an_xa_transaction_arrives_once_when_it_commits_and_never_if_it_rolls_back(db, new_pipeline, kafka):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, padding text); INSERT INTO t VALUES (0, '')")
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.settings["checkpoint.interval"] = "10ms"
    pipeline.catch_up()
    committed = prepare(db, "a", db.fill("t", "n, REPEAT('x', 2000)", 4000))
    rolled_back = prepare(db, "b", "DELETE FROM t WHERE id = 0")
    db.execute("INSERT INTO t VALUES (-1, '')")
    pipeline.catch_up()
    assert len(pipeline.iceberg_rows("t")) == 2

    db.execute("FLUSH BINARY LOGS", f"XA COMMIT {committed}", f"XA ROLLBACK {rolled_back}")
    crash_at(pipeline, "decided", 2)
    db.execute("XA START 'c'; UPDATE t SET padding = 'y' WHERE id = 1; XA END 'c'; XA COMMIT 'c' ONE PHASE")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    assert in_order(replay(read_topic(kafka, f"{db.name}.t"))) == db.rows("t")
    assert not any("again, because" in run.log for run in pipeline.runs)


@on("mysql")
def test_partial_json_updates_give_the_servers_text(db, new_pipeline):
    document = {
        "padding": "x" * 3000,
        "a": {"b c": [1, 2.5, {"é": "long " * 9}, 4], "z": None},
        'q"': "text" * 9,
        "n": 1,
    }
    db.execute("CREATE TABLE t (id int PRIMARY KEY, first json, n int, second json, third json)")
    with db.connect() as connection, connection.cursor() as cursor:
        cursor.execute("INSERT INTO t VALUES (1, NULL, 0, %s, %s), (2, '[]', 0, %s, %s)", [json.dumps(document)] * 4)
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()

    expected = []
    for change in [
        "JSON_SET({}, '$.n', 7, '$.a.z', true)",
        """JSON_REPLACE({}, '$.a."b c"[2]."é"', CAST(1.50 AS DECIMAL(4, 2)))""",
        """JSON_REMOVE({}, '$.a."b c"[last]', '$.a."b c"[0]')""",
        """JSON_SET({}, '$.a."b c"[last-1]', 3, '$.n[0]', 8)""",
        r"""JSON_SET({}, '$."q\\""', 'a\n"b')""",
        "JSON_REMOVE({}, '$.a')",
        "JSON_SET({}, '$.missing.deep', 1)",
    ]:
        update = (
            f"UPDATE t SET n = n + 1, second = {change.format('second')}, third = IF(n = 2, '5', third) ORDER BY id"
        )
        db.execute("SET binlog_row_value_options = PARTIAL_JSON", update)
        expected += sorted(db.rows("t"), key=lambda row: row["id"])
    assert [change["after"] for change in pipeline.printed()] == expected
    with db.connect() as connection, connection.cursor() as cursor:
        cursor.execute(f"SHOW BINLOG EVENTS IN '{db.head()[0]}'")
        assert sum(event[2] == "Update_rows_partial" for event in cursor.fetchall()) >= 6


@on_mysql_and_mariadb
@pytest.mark.parametrize("is_in_snapshot", [False, True])
def test_a_tinyint_1_that_holds_another_number_becomes_an_integer(db, new_pipeline, kafka, is_in_snapshot):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, level tinyint(1), flag boolean); INSERT INTO t VALUES (1, 1, 1)")
    pipeline = new_pipeline(db, "kafka", "iceberg")
    if not is_in_snapshot:
        pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (2, 0, 0), (3, 2, 0), (4, -1, 1)")
    pipeline.catch_up()
    db.execute("ALTER TABLE t RENAME COLUMN level TO stage", "UPDATE t SET stage = 9 WHERE id = 2")
    pipeline.catch_up()
    assert "again" not in pipeline.runs[-1].log

    rows = sorted(pipeline.iceberg_rows("t"), key=lambda row: row["id"])
    assert repr([(row["stage"], row["flag"]) for row in rows]) == "[(1, True), (9, False), (2, False), (-1, True)]"
    in_kafka = sorted(replay(read_topic(kafka, f"{db.name}.t")), key=lambda row: row["id"])
    assert repr([row.get("stage", row.get("level")) for row in in_kafka]) == "[1, 9, 2, -1]"
    assert f"{db.name}.t in iceberg: 4 rows" in pipeline.command("verify").stdout


@on("mysql-9.6")
def test_a_vector_is_a_list_of_floats(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v vector(3), name varchar(9) CHARACTER SET latin1, b blob)")
    db.execute("INSERT INTO t VALUES (1, TO_VECTOR('[1, 2.5, -3]'), 'é', 'x')")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    db.execute("ALTER TABLE t ADD w vector", "INSERT INTO t VALUES (2, NULL, 'ü', 'y', TO_VECTOR('[0.5]'))")
    pipeline.catch_up()
    assert "again" not in pipeline.runs[-1].log
    assert sorted(pipeline.iceberg_rows("t"), key=lambda row: row["id"]) == [
        {"id": 1, "v": [1, 2.5, -3], "name": "é", "b": b"x", "w": None},
        {"id": 2, "v": None, "name": "ü", "b": b"y", "w": [0.5]},
    ]
