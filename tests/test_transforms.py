"""Transforms, routes and failing rows, on real servers."""

import hashlib
import json
from decimal import Decimal

import pytest

from support.kafka import read_topic, replay
from support.kinds import on_each_product
from support.pipeline import in_order


def transforming(db, new_pipeline, *sinks, **rule):
    pipeline = new_pipeline(db, *sinks)
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", **rule}
    return pipeline


def people(db):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, email varchar(40), age int)",
        "INSERT INTO t VALUES (1, 'ann@secret', 30), (2, 'bob@secret', 10), (3, 'cy@secret', 50)",
    )
    db.log_whole_old_rows("t")


@on_each_product
def test_updates_cross_a_filter_and_a_masked_column_shows_nowhere(db, new_pipeline, kafka):
    people(db)
    rule = {"projection": r"\*, MD5(email) AS email, __table_name__ AS origin", "filter": "age >= 18"}
    pipeline = transforming(db, new_pipeline, "kafka", "iceberg", **rule)
    pipeline.catch_up()
    db.execute(
        "UPDATE t SET age = 40 - age", "ALTER TABLE t ADD city varchar(9)", "ALTER TABLE t RENAME COLUMN email TO mail"
    )
    db.execute("UPDATE t SET city = 'Rome'")
    pipeline.catch_up()
    records = read_topic(kafka, f"{db.namespace}.t")
    history = {key: "".join(r.value["op"] for r in records if json.loads(r.key)["id"] == key) for key in (1, 2, 3)}
    assert history == {1: "rd", 2: "cu", 3: "rd"}
    masked = hashlib.md5(b"bob@secret").hexdigest()
    assert (
        pipeline.iceberg_rows("t")
        == replay(records)
        == [{"id": 2, "email": masked, "age": 30, "city": "Rome", "origin": "t"}]
    )
    written = b"".join(record.raw for record in records) + "".join(run.log for run in pipeline.runs).encode()
    assert b"@secret" not in written + json.dumps(pipeline.checkpoint()).encode()


@on_each_product
def test_a_key_override_partitions_and_soft_delete(db, new_pipeline):
    people(db)
    db.execute("CREATE TABLE gone (id int PRIMARY KEY, v int)", "INSERT INTO gone VALUES (1, 1), (2, 2)")
    db.log_whole_old_rows("gone")
    pipeline = new_pipeline(db, "iceberg")
    soft = {"projection": r"\*, __data_event_type__ AS op", "converter-after-transform": "SOFT_DELETE"}
    pipeline.rules["transform"] = [
        {"source-table": f"{db.namespace}.t", "primary-keys": "email", "partition-keys": "age"},
        {"source-table": f"{db.namespace}.gone", **soft},
    ]
    pipeline.catch_up()
    db.execute(
        "UPDATE t SET email = 'new' WHERE id = 1", "UPDATE t SET age = 11 WHERE id = 2", "DELETE FROM t WHERE id = 3"
    )
    db.execute("DELETE FROM gone WHERE id = 1")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    table = pipeline.iceberg("t")
    assert ([field.name for field in table.spec().fields], table.schema().identifier_field_names()) == (
        ["age"],
        {"email"},
    )
    assert [row["id"] for row in table.scan(row_filter="age = 11").to_arrow().to_pylist()] == [2]
    assert pipeline.iceberg_rows("gone") == [{"id": 1, "v": 1, "op": "-D"}, {"id": 2, "v": 2, "op": "+I"}]


def test_a_rule_that_needs_old_rows_is_refused_without_them(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v int)")
    for rule in {"filter": "v > 0"}, {"primary-keys": "v"}, {"converter-after-transform": "SOFT_DELETE"}:
        pipeline = transforming(db, new_pipeline, "print", **rule)
        result = pipeline.command("validate", "--connect")
        assert (result.returncode, "needs whole old rows" in result.stdout) == (1, True)
        assert "REPLICA IDENTITY FULL" in pipeline.refusal()
    pipeline = transforming(db, new_pipeline, "print", filter="id > 1", projection="id, v + 1 AS w")
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (1, 1), (2, 2)", "UPDATE t SET v = 5", "DELETE FROM t")
    assert [(change["op"], change["after"]) for change in pipeline.printed()] == [
        ("c", {"id": 2, "w": 3}),
        ("u", {"id": 2, "w": 6}),
        ("d", None),
    ]


def test_a_merge_whose_keys_may_collide_is_refused_for_a_topic_that_is_written_at_least_once(db, new_pipeline):
    db.execute("CREATE TABLE s1 (id int PRIMARY KEY)", "CREATE TABLE s2 (id int PRIMARY KEY)")
    pipeline = new_pipeline(db, "kafka")
    pipeline.sinks[0]["sink.delivery-guarantee"] = "at-least-once"
    pipeline.rules["route"] = {"source-table": rf"{db.namespace}.s\d", "sink-table": f"{db.namespace}.merged"}
    assert "rows of both may have the same key" in pipeline.refusal()


@on_each_product
def test_shards_merge_and_widen_and_a_truncate_takes_only_its_own_rows(db, new_pipeline, kafka):
    db.execute(
        "CREATE TABLE s1 (id int PRIMARY KEY, v int)",
        "CREATE TABLE s2 (id bigint PRIMARY KEY, v decimal(5, 2), extra varchar(9))",
        "INSERT INTO s1 VALUES (1, 7)",
        "INSERT INTO s2 VALUES (2, 1.5, 'x')",
    )
    pipeline, name = new_pipeline(db, "iceberg", "kafka"), db.namespace
    pipeline.rules["route"] = [
        {"source-table": rf"{name}.s\d", "sink-table": f"{name}.merged"},
        {"source-table": rf"{name}.s(\d)", "sink-table": f"{name}.copy_$1_of"},
    ]
    assert "keys-disjoint" in pipeline.refusal()
    pipeline.rules["route"][0]["keys-disjoint"] = True
    pipeline.catch_up()
    expected = [{"id": 1, "v": Decimal(7), "extra": None}, {"id": 2, "v": Decimal("1.5"), "extra": "x"}]
    assert (
        in_order(pipeline.iceberg_rows("merged")) == replay(read_topic(kafka, f"{name}.merged")) == in_order(expected)
    )
    db.execute(
        "TRUNCATE s1", "ALTER TABLE s2 DROP extra", "ALTER TABLE s1 ADD more int", "INSERT INTO s1 VALUES (3, 3, 3)"
    )
    assert "[merged-keys]" not in pipeline.catch_up().log
    assert sorted((row["id"], row["extra"], row["more"]) for row in pipeline.iceberg_rows("merged")) == [
        (2, "x", None),
        (3, None, 3),
    ]
    assert [pipeline.iceberg_rows(f"copy_{n}_of") for n in (1, 2)] == [db.rows("s1"), db.rows("s2")]


def test_a_bad_row_stops_the_run_and_the_dead_letter_table_is_the_way_on(db, new_pipeline, kafka):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int, hidden text, body text)")
    pipeline = transforming(db, new_pipeline, "kafka", "iceberg", projection="id, n * 2 AS twice, body")
    pipeline.catch_up()
    db.execute(
        "INSERT INTO t VALUES (1, 1, 'secret', ''), (2, 2147483647, 'secret', ''), (3, 3, 'secret', '')",
        "INSERT INTO t VALUES (4, 4, 'secret', repeat('x', 2000000))",
    )
    log = pipeline.refusal()
    assert f"table {db.namespace}.t, key id=2, column twice, at LSN " in log
    assert ("overflows" in log, "on-error: dead-letter" in log, "2147483647" in log) == (True, True, False)
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": f"{db.namespace}.dead"}
    crashed = pipeline.start(fault="decided:2")
    assert crashed.wait() != 0
    pipeline.catch_up()
    assert [row["id"] for row in replay(read_topic(kafka, f"{db.namespace}.t"))] == [1, 3]
    assert sorted(row["id"] for row in pipeline.iceberg_rows("t")) == [1, 3, 4]
    for letters in replay(read_topic(kafka, f"{db.namespace}.dead")), pipeline.iceberg_rows("dead"):
        assert sorted(letter["key"] for letter in letters) == ['{"id":2}', '{"id":4}']
        assert "secret" not in str(letters)


def test_an_edit_is_copied_again_only_when_told(db, new_pipeline):
    people(db)
    pipeline = transforming(db, new_pipeline, "iceberg", projection="id, age")
    pipeline.catch_up()
    pipeline.rules["transform"]["projection"] = " `id`,age "
    pipeline.catch_up()
    pipeline.rules["transform"] |= {"projection": "id, age + 1 AS next", "filter": "age > 18"}
    assert f"the rows of {db.namespace}.t are made in another way" in pipeline.refusal()
    pipeline.catch_up("--on-edit", "copy")
    assert pipeline.iceberg_rows("t") == [{"id": 1, "next": 31}, {"id": 3, "next": 51}]
    pipeline.rules["transform"]["projection"] = "id, age + 2 AS next"
    db.execute("UPDATE t SET email = NULL WHERE id = 1")
    pipeline.catch_up("--on-edit", "continue")
    assert pipeline.iceberg_rows("t") == [{"id": 1, "next": 32}, {"id": 3, "next": 51}]
    pipeline.rules["route"] = {"source-table": f"{db.namespace}.t", "sink-table": f"{db.namespace}.u"}
    assert "without its earlier rows" in pipeline.refusal()
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("u") == [{"id": 1, "next": 32}, {"id": 3, "next": 52}]


ZONED_RULES = {
    "a part": {"transform": {"projection": "id, HOUR(at) AS v"}},
    "a text": {"transform": {"projection": "id, CONCAT(at, '') AS v"}},
    "an offset in text": {"transform": {"projection": "id, HOUR(spelt) AS v"}},
    "a filter": {"transform": {"filter": "EXTRACT(HOUR FROM at) > 5"}},
    "a group": {
        "window": {"name": "made", "type": "global", "group-by": "HOUR(at) AS v", "aggregate": "COUNT(*) AS n"}
    },
    "a join": {"join": {"name": "made", "key": "id = id", "on": "HOUR(t.at) > u.id", "projection": "t.id"}},
}


@pytest.mark.parametrize("rules", ZONED_RULES.values(), ids=list(ZONED_RULES))
def test_another_time_zone_is_an_edit_of_the_rules_that_depend_on_it(db, new_pipeline, monkeypatch, rules):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, at timestamptz, spelt text)")
    db.execute("INSERT INTO t VALUES (1, '2031-05-09 00:30Z', '2031-05-09T00:30:00Z')")
    db.execute("CREATE TABLE u (id int PRIMARY KEY, name text); INSERT INTO u VALUES (1, 'a')")
    db.log_whole_old_rows("t")
    pipeline, [(block, rule)] = new_pipeline(db, "iceberg"), rules.items()
    t, u = f"{db.namespace}.t", f"{db.namespace}.u"
    pipeline.rules[block] = rule | ({"left": t, "right": u} if block == "join" else {"source-table": t})
    monkeypatch.setenv("TZ", "UTC")
    pipeline.catch_up()

    def rows():
        return pipeline.iceberg_rows("t") if block == "transform" else pipeline.iceberg_table("default", "made")

    in_utc = rows()
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    refusal = pipeline.refusal()
    assert "The time zone was UTC, and is now Asia/Tokyo" in refusal and "`pipeline.local-time-zone: UTC`" in refusal
    pipeline.settings["local-time-zone"] = "UTC"
    pipeline.catch_up()
    assert rows() == in_utc

    del pipeline.settings["local-time-zone"]
    pipeline.catch_up("--on-edit", "copy")
    assert len(rows()) == 1 and rows() != in_utc


def test_another_time_zone_leaves_a_rule_that_only_passes_times_on(db, new_pipeline, monkeypatch):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, at timestamptz, day date); INSERT INTO t VALUES (1, now(), now())")
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "iceberg")
    projection = "id, at, YEAR(day) AS y, COALESCE(at, at) AS first"
    pipeline.rules["transform"] = {
        "source-table": f"{db.namespace}.t",
        "projection": projection,
        "filter": "at IS NOT NULL",
    }
    for zone in "UTC", "Asia/Tokyo":
        monkeypatch.setenv("TZ", zone)
        pipeline.catch_up()
    assert "copied" not in pipeline.runs[-1].log


def test_a_window_keeps_its_state_if_only_its_results_depend_on_the_time_zone(topics, new_pipeline):
    topics.declare("t", "id INT, at TIMESTAMP_LTZ")
    pipeline = new_pipeline(topics, {"type": "iceberg", "catalog.properties.warehouse": "warehouse", "tables": "made"})
    window = {"name": "made", "source-table": "t", "type": "global", "group-by": "id"}
    results = {"aggregate": "COUNT(*) AS n, MAX(at) AS latest", "projection": "id, n, HOUR(latest) AS v"}
    pipeline.rules["window"] = window | results
    for zone in "UTC", "Asia/Tokyo":
        topics.send("t", {"id": 1, "at": "2031-05-09T00:30:00Z"})
        pipeline.settings["local-time-zone"] = zone
        pipeline.catch_up()
    assert pipeline.iceberg_table("default", "made") == [{"id": 1, "n": 2, "v": 9}]


def test_a_dropped_column_that_a_rule_reads_stops_the_run_until_the_rule_is_edited(db, new_pipeline):
    people(db)
    pipeline = transforming(db, new_pipeline, "iceberg", projection="id, age")
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES (4, '', 4)", "ALTER TABLE t DROP age", "INSERT INTO t VALUES (5, '')")
    assert "unknown column `age`" in pipeline.refusal()
    pipeline.rules["transform"]["projection"] = "id"
    pipeline.catch_up("--on-edit", "continue")
    assert pipeline.iceberg_rows("t") == [{"id": n} for n in range(1, 6)]


def test_odd_names_work_from_source_to_sink(db, new_pipeline):
    db.execute(
        'CREATE TABLE "My ""Tab.le"" é" ("Key Col" int PRIMARY KEY, "a.b" text, "名前" text)',
        """INSERT INTO "My ""Tab.le"" é" VALUES (1, 'x', '太郎')""",
    )
    pipeline = new_pipeline(db, "iceberg", "print")
    pipeline.rules = {
        "transform": {
            "source-table": rf"{db.namespace}.My \.*",
            "projection": '`Key Col`, `a.b` || 名前 AS `it\'s "x"`',
        },
        "route": {"source-table": rf"{db.namespace}.\.*", "sink-table": "lake.raw <>", "replace-symbol": "<>"},
    }
    [change] = pipeline.printed()
    assert (change["table"], change["after"]) == ('lake.raw My "Tab.le" é', {"Key Col": 1, 'it\'s "x"': "x太郎"})
    assert pipeline.command("schema").returncode == pipeline.command("validate").returncode == 0


def test_a_merged_table_takes_a_shard_of_another_type_and_keeps_one_that_is_gone(db, new_pipeline):
    for n in 1, 2:
        db.execute(f"CREATE TABLE s{n} (id int PRIMARY KEY, v int)", f"INSERT INTO s{n} VALUES ({n}, {n})")
    pipeline, merged = new_pipeline(db, "iceberg"), f"{db.namespace}.merged"
    pipeline.rules["route"] = {"source-table": rf"{db.namespace}.s\d", "sink-table": merged, "keys-disjoint": True}
    pipeline.catch_up()
    db.execute("CREATE TABLE s3 (id int PRIMARY KEY, v text)", "INSERT INTO s3 VALUES (3, 'x')")
    pipeline.catch_up()
    db.execute("DROP TABLE s2, s3")
    pipeline.catch_up()
    pipeline.resnapshot(merged)
    pipeline.catch_up()
    assert pipeline.iceberg_rows("merged") == [{"id": 1, "v": "1"}, {"id": 2, "v": "2"}, {"id": 3, "v": "x"}]


def test_a_mask_holds_through_renames_of_its_column_and_of_its_table(db, new_pipeline):
    people(db)
    pipeline = transforming(db, new_pipeline, "print", projection=r"\*, '-' AS Email")
    assert "`unmasked-column`" in pipeline.command("validate", "--connect").stdout
    pipeline.rules["transform"]["projection"] = r"\*, '-' AS email"
    pipeline.catch_up()
    db.execute("ALTER TABLE t RENAME email TO mail", "UPDATE t SET age = 1")
    assert "@secret" not in str(pipeline.printed()) + pipeline.command("run", "--dry-run").stdout
    db.execute("ALTER TABLE t RENAME TO u")
    assert f"{db.namespace}.u is held back" in pipeline.refusal()
    assert "@secret" not in str(pipeline.runs[-1].printed())


def test_a_failed_update_of_an_overridden_key_leaves_no_row_behind(db, new_pipeline):
    people(db)
    pipeline = transforming(db, new_pipeline, "iceberg", projection="email, 10 / age AS r", **{"primary-keys": "email"})
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    pipeline.catch_up()
    db.execute("UPDATE t SET email = 'k', age = 0 WHERE id = 1", "UPDATE t SET age = 1", "DELETE FROM t WHERE id > 1")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [{"email": "k", "r": 10}]
