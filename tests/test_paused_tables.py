"""With `on-table-error: pause`, one table's error stops that table alone."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.kafka import current_rows, read_topic
from support.kinds import heavy, on
from support.outcomes import run_to_the_present, until_current
from support.pipeline import crash_at


@pytest.fixture
def pipeline(db, new_pipeline):
    for table, column in ("good", "m"), ("bad", "n"):
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, {column} int)", db.fill(table, "n, n", 5))
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.settings["on-table-error"] = "pause"
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.bad", "projection": "id, n + 0 * (1 / n) AS n"}
    return pipeline


def paused(status):
    return {entry["table"].split(".")[-1]: entry for entry in status["paused"]}


def paused_in(pipeline):
    return paused(json.loads(pipeline.command("status", "--format", "json").stdout))


def assert_is_back(pipeline, kafka):
    db = pipeline.database
    pipeline.catch_up()
    assert not paused_in(pipeline)
    for table in "good", "bad":
        assert current_rows(read_topic(kafka, f"{db.namespace}.{table}")) == db.rows(table)
    pipeline.assert_iceberg_is_current("good", "bad")


@on("postgres", "mysql")
def test_a_bad_row_pauses_its_table_in_plain_sight_until_a_new_copy(db, pipeline, kafka):
    name = f"{db.namespace}.bad"
    pipeline.catch_up()
    run = pipeline.start("--listen", "0").until_started()
    db.execute("INSERT INTO bad VALUES (6, 0)", "INSERT INTO good VALUES (6, 6)", "DELETE FROM bad WHERE id = 1")
    until_current(run, pipeline, "good")

    status = run.status()
    assert ("id=6" in paused(status)["bad"]["reason"], status["tables"][name]["phase"]) == (True, "paused")
    assert f"resnapshot FILE {name}" in paused(status)["bad"]["fix"]
    code, health = run.get("/healthz")
    assert (code, f"{name} is paused" in health) == (200, True)
    samples = [sample for family in text_string_to_metric_families(run.get("/metrics")[1]) for sample in family.samples]
    assert {s.labels["table"]: s.value for s in samples if s.name == "pipeline_table_paused"} == {name: 1}
    run.until(lambda: paused_in(pipeline), "`status` to list it")
    pipeline.settings["acknowledge"] = ["not-captured"]
    for arguments in ["status", "--max-lag", "1h"], ["verify"]:
        result = pipeline.command(*arguments)
        assert (result.returncode, f"{name} is paused" in result.stderr) == (1, True), result.stderr
    run.stop()

    db.execute("INSERT INTO good VALUES (7, 7)", "UPDATE bad SET n = 9 WHERE id = 6")
    assert run_to_the_present(pipeline)[0] == 1
    pipeline.assert_iceberg_is_current("good")
    pipeline.resnapshot(name)
    assert_is_back(pipeline, kafka)


def test_without_the_setting_the_run_stops(db, pipeline):
    del pipeline.settings["on-table-error"]
    pipeline.catch_up()
    db.execute("INSERT INTO bad VALUES (6, 0)")
    assert "id=6" in pipeline.refusal()
    assert not paused_in(pipeline)


@pytest.mark.parametrize("is_running", [True, heavy(False)])
def test_a_table_whose_check_passes_again_comes_back_by_itself(db, pipeline, kafka, is_running):
    pipeline.catch_up()
    run = pipeline.start().until_started() if is_running else None
    db.execute("CREATE TABLE child () INHERITS (bad); ALTER TABLE child SET SCHEMA public")
    if run:
        run.until_logged("paused, since")
    else:
        assert run_to_the_present(pipeline)[0] == 1
        assert "by itself" in paused_in(pipeline)["bad"]["fix"]
    db.execute("DELETE FROM bad WHERE id = 2", "DROP TABLE public.child")
    if run:
        until_current(run, pipeline, "bad")
        run.stop()
    assert_is_back(pipeline, kafka)


def test_a_table_that_another_program_has_dropped_from_the_sink_is_paused(db, pipeline, kafka):
    pipeline.catch_up()
    with pipeline.open_catalog() as catalog:
        catalog.drop_table((db.namespace, "bad"))
    db.execute("INSERT INTO bad VALUES (6, 6)", "INSERT INTO good VALUES (6, 6)")
    assert (run_to_the_present(pipeline)[0], set(paused_in(pipeline))) == (1, {"bad"})
    pipeline.assert_iceberg_is_current("good")
    pipeline.resnapshot(f"{db.namespace}.bad")
    assert_is_back(pipeline, kafka)


def test_a_pause_outlasts_crashes_and_ends_when_the_table_leaves_the_file(db, pipeline):
    pipeline.catch_up()
    db.execute("INSERT INTO bad VALUES (6, 0)", "INSERT INTO good VALUES (6, 6)")
    for point in "prepared", "stored", "committed":
        crash_at(pipeline, point, 2)
    assert (run_to_the_present(pipeline)[0], set(paused_in(pipeline))) == (1, {"bad"})
    pipeline.assert_iceberg_is_current("good")
    pipeline.source["tables.exclude"] = db.pattern("bad")
    del pipeline.rules["transform"]
    pipeline.catch_up()
    assert not paused_in(pipeline)


def test_a_window_is_paused_with_its_input_and_comes_back_with_it(db, pipeline):
    db.log_whole_old_rows("bad")
    name = f"{db.namespace}.bad"
    window = {"name": f"{db.namespace}.w", "source-table": name, "type": "global", "group-by": "id"}
    pipeline.rules["window"] = window | {"aggregate": "MAX(n) AS n"}
    pipeline.catch_up()
    db.execute("INSERT INTO bad VALUES (6, 0)", "INSERT INTO good VALUES (6, 6)")
    assert (run_to_the_present(pipeline)[0], set(paused_in(pipeline))) == (1, {"bad", "w"})
    pipeline.assert_iceberg_is_current("good")
    db.execute("DELETE FROM bad WHERE id IN (1, 6)")
    pipeline.resnapshot(name)
    pipeline.catch_up()
    assert pipeline.iceberg_rows("w") == db.rows("bad")


def paused_changelog(db, pipeline):
    pipeline.sinks[1]["sink.mode"] = "changelog"
    pipeline.catch_up()
    db.execute("INSERT INTO bad VALUES (6, 0)", "INSERT INTO good VALUES (6, 6)")
    assert (run_to_the_present(pipeline)[0], set(paused_in(pipeline))) == (1, {"bad"})
    assert len(pipeline.iceberg_rows("good")) == 6


def logged(pipeline):
    rows = sorted(pipeline.iceberg_rows("bad"), key=lambda row: row["_sequence"])
    return [(row["_op"], row["id"], row.get("note")) for row in rows if row["_op"] != "r"]


@on("postgres", heavy("mysql"))
def test_the_changes_of_a_paused_changelog_wait_through_crashes_and_migrations(db, pipeline, kafka, s3):
    pipeline.keep_state_on(s3)
    pipeline.rules["transform"]["projection"] = "\\*, n + 0 * (1 / n) AS n"
    paused_changelog(db, pipeline)
    db.execute("UPDATE bad SET n = 7 WHERE id = 6", "ALTER TABLE bad ADD note text", "TRUNCATE bad")
    db.execute("INSERT INTO bad VALUES (8, 8, 'x')")
    assert (run_to_the_present(pipeline)[0], logged(pipeline)) == (1, [])
    assert "start the pipeline again" in paused_in(pipeline)["bad"]["fix"]

    db.execute("DELETE FROM bad")
    pipeline.rules["transform"]["projection"] = "\\*, n + 0 AS n"
    assert "--on-edit" in pipeline.refusal()
    crash_at(pipeline, "stored", 3, "--on-edit", "continue")
    pipeline.catch_up("--on-edit", "continue")

    expected = [("c", 6, None), ("u", 6, None), ("t", None, None), ("c", 8, "x")]
    assert (logged(pipeline)[:4], [op for op, _, _ in logged(pipeline)[4:]]) == (expected, ["d"])
    assert current_rows(read_topic(kafka, f"{db.namespace}.bad")) == []
    assert not paused_in(pipeline)


def test_the_run_stops_when_the_waiting_changes_reach_their_size_and_loses_none(db, pipeline):
    pipeline.settings["pause.max-size"] = "1MB"
    paused_changelog(db, pipeline)
    db.execute(db.fill("bad", "n + 10, n", 20_000))
    assert "pause.max-size" in pipeline.refusal()

    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": f"{db.namespace}.dead"}
    pipeline.catch_up()
    assert len(logged(pipeline)) == 20_000
    [follower] = pipeline.checkpoint()["queues"].values()
    assert [file.name for file in pipeline.state.glob("backlogs/*")] == [follower["settled"]["tables"]["file"]]


def test_a_merged_changelog_is_not_paused_since_its_order_would_be_lost(db, pipeline):
    pipeline.sinks[1]["sink.mode"] = "changelog"
    route = {"source-table": f"{db.namespace}.\\.*", "sink-table": f"{db.namespace}.all", "keys-disjoint": True}
    pipeline.rules["route"] = route
    pipeline.catch_up()
    db.execute("INSERT INTO bad VALUES (6, 0)")
    assert "cannot be paused" in pipeline.refusal()


def test_a_new_copy_ends_a_pause_that_a_crash_has_left_as_a_request(db, pipeline):
    del pipeline.sinks[0]
    pipeline.settings["checkpoint.interval"] = "1h"
    pipeline.catch_up()
    db.execute("INSERT INTO bad VALUES (6, 0)")
    crash_at(pipeline, "stored", 2)
    db.execute("DELETE FROM bad WHERE id = 6")
    pipeline.resnapshot(f"{db.namespace}.bad")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("bad")


def test_a_column_that_is_excluded_during_a_pause_leaves_the_changes_that_have_waited(db, pipeline, kafka):
    db.execute("ALTER TABLE bad ADD note text")
    pipeline.rules["transform"]["projection"] = "\\*, n + 0 * (1 / n) AS n"
    paused_changelog(db, pipeline)
    db.execute("INSERT INTO bad VALUES (7, 7, 'hunter2')")
    run_to_the_present(pipeline)

    pipeline.source["columns.exclude"] = [f"{db.namespace}.bad.note"]
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": f"{db.namespace}.dead"}
    pipeline.catch_up()

    assert logged(pipeline) == [("c", 7, None)]
    assert "hunter2" not in str(current_rows(read_topic(kafka, f"{db.namespace}.bad")))
