"""Savepoints, every way of resuming from one, and the end of a pipeline."""

import json
import shlex
import shutil

import pytest

from support.kafka import read_topic, replay
from support.kinds import heavy, on
from support.pipeline import command
from support.topics import at
from support.workload import Workload


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "savepoint"


def small(db, new_pipeline, *sinks):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v int)", "INSERT INTO t VALUES (1, 1), (2, 2)")
    pipeline = new_pipeline(db, *sinks)
    pipeline.catch_up()
    return pipeline


@on("postgres", heavy("mysql"), "mariadb")
@pytest.mark.parametrize("how", [heavy("stop"), "killed"])
def test_a_savepoint_is_moved_and_resumed_without_the_state(db, new_pipeline, kafka, saved, tmp_path, how):
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", "iceberg", chunk=20)
    with workload.running():
        if how == "stop":
            run = pipeline.start().until_started()
            pipeline.report("savepoint", "--to", saved, "--stop")
            assert run.wait() == 0
        else:
            pipeline.start(fault="decided:2").wait()
            pipeline.report("savepoint", "--to", saved)
        shutil.rmtree(pipeline.state)
        moved = saved.rename(tmp_path / "else where")
        assert "the sinks are at savepoint" in pipeline.catch_up("-s", moved).log
    assert "which is later than savepoint" in pipeline.catch_up("--from-savepoint", moved).log
    workload.assert_delivered(pipeline, kafka)
    assert json.loads(command("savepoint", "--inspect", moved, "--format", "json").stdout)["pipeline"] == pipeline.name


@on("postgres", heavy("mysql"))
@pytest.mark.parametrize("sinks", [("kafka", "iceberg"), heavy(("iceberg",)), heavy(("kafka",))], ids="+".join)
def test_sinks_that_are_ahead_of_a_lost_state_go_on_from_their_markers(db, new_pipeline, kafka, saved, sinks):
    workload, pipeline = Workload(db), new_pipeline(db, *sinks)
    with workload.running():
        pipeline.catch_up()
        run = pipeline.start().until_started()
        checkpoint = pipeline.report("savepoint", "--to", saved)["checkpoint"]
        run.until(lambda: pipeline.checkpoint()["id"] > checkpoint + 3)
        run.stop()
        shutil.rmtree(pipeline.state)
        assert "is missing" in pipeline.refusal()
        assert "continues from their markers" in pipeline.catch_up("-s", saved).log
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


def test_markers_are_not_enough_after_half_a_commit_or_a_schema_change(db, new_pipeline, saved, tmp_path):
    db.execute("CREATE TABLE u (id int PRIMARY KEY)")
    pipeline = small(db, new_pipeline, "iceberg")
    # The tables commit concurrently, so the crash may come only after both.
    for key in range(10, 20):
        pipeline.report("savepoint", "--to", saved)
        db.execute(f"INSERT INTO t VALUES ({key}, 3); INSERT INTO u VALUES ({key})")
        pipeline.start(fault="table-committed:2").wait()
        if pipeline.iceberg_is_current("t") != pipeline.iceberg_is_current("u"):
            break
        pipeline.catch_up()
        shutil.rmtree(saved)
    kept = pipeline.state.rename(tmp_path / "kept")
    assert "has reached only some of them" in pipeline.refusal("-s", saved)
    shutil.rmtree(pipeline.state)
    kept.rename(pipeline.state)
    db.execute("ALTER TABLE t ADD w int", "INSERT INTO t VALUES (4, 4, 4)")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t", "u")
    shutil.rmtree(pipeline.state)
    log = pipeline.refusal("-s", saved)
    assert "tables or rules have changed" in log and "--rewind" in log
    assert log.endswith(f"--until-caught-up --from-savepoint {saved}\n")


@on("postgres", heavy("mysql"))
def test_a_rewind_rolls_iceberg_back_and_repeats_changes_in_kafka(db, new_pipeline, kafka, saved, tmp_path):
    pipeline, is_postgres = small(db, new_pipeline, "kafka", "iceberg"), db.source()["type"] == "postgres"
    pipeline.report("savepoint", "--to", tmp_path / "plain")
    slot = pipeline.report("savepoint", "--to", saved, "--keep-log")["kept_log"]
    db.execute("INSERT INTO t VALUES (3, 3)", "UPDATE t SET v = 9 WHERE id = 1", "DELETE FROM t WHERE id = 2")
    db.execute("ALTER TABLE t ADD w int", "INSERT INTO t VALUES (4, 4, 4)", "CREATE TABLE u (id int PRIMARY KEY)")
    db.execute("INSERT INTO u VALUES (1)")
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "later", "--keep-log")
    if is_postgres:
        assert f"slot {slot}" in pipeline.report("status")["retained"]
        assert "taken with `--keep-log`" in pipeline.refusal("-s", tmp_path / "plain", "--rewind")
    pipeline.assert_iceberg_is_current("t", "u")

    pipeline.start("-s", saved, "--rewind", fault="prepared:1").wait()
    assert [(row["id"], row["v"]) for row in pipeline.iceberg_rows("t")] == [(1, 1), (2, 2)]
    assert pipeline.iceberg_rows("u") == []
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t", "u")
    changes = sorted(record.value["op"] for record in read_topic(kafka, f"{db.namespace}.t"))
    assert "".join(changes) == "ccccddrruu"
    assert "an earlier rewind" in pipeline.refusal("-s", tmp_path / "later", "--rewind")


def counting(topics, new_pipeline):
    topics.declare("t", "k INT, at TIMESTAMP(3)")
    pipeline = new_pipeline(topics, "kafka")
    window = {"source-table": "t", "type": "tumble", "size": "5m", "group-by": "k", "aggregate": "COUNT(*) AS n"}
    pipeline.rules = {
        "watermark": {"source-table": "t", "column": "at"},
        "window": [window | {"name": "kept"}, window | {"name": "gone"}],
        "route": topics.route(),
    }
    topics.send("t", *({"k": n % 500, "at": at(1)} for n in range(1500)))
    return pipeline


@pytest.mark.parametrize("place", ["local", "s3"])
def test_window_state_is_matched_by_name(topics, new_pipeline, kafka, saved, place, request):
    pipeline = counting(topics, new_pipeline)
    if place == "s3":
        s3 = request.getfixturevalue("s3")
        pipeline.keep_state_on(s3)
        saved = f"s3://{s3.bucket}/savepoints/{pipeline.name}"
    pipeline.catch_up()
    assert pipeline.report("savepoint", "--to", saved)["states"] == ["gone", "kept"]
    pipeline.settings["state.dir"] = pipeline.settings.get("state.dir", "state") + "-new"
    pipeline.rules["window"] = pipeline.rules["window"][0] | {"having": "n > 1"}
    assert "the state of gone" in pipeline.refusal("-s", saved)
    topics.send("t", {"k": 0, "at": at(2)})
    pipeline.catch_up("-s", saved, "--allow-non-restored-state")
    topics.send("t", {"k": 0, "at": at(9)})
    pipeline.catch_up()
    counts = {row["k"]: row["n"] for row in replay(read_topic(kafka, f"{topics.name}.kept"))}
    assert counts == {k: 3 + (k == 0) for k in range(500)}

    pipeline.settings["state.dir"] += "er"
    assert "state of its windows and joins at that point is lost" in pipeline.refusal("-s", saved, "-n")
    pipeline.catch_up("-s", saved, "-n", "--rewind")
    assert len(read_topic(kafka, f"{topics.name}.kept")) == 1000


def test_a_damaged_or_foreign_savepoint_is_refused(topics, new_pipeline, saved, tmp_path):
    pipeline = counting(topics, new_pipeline)
    assert "nothing to save" in pipeline.command("savepoint", "--to", saved).stderr
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", saved)
    assert "is not empty" in pipeline.command("savepoint", "--to", saved).stderr
    assert "itself writes in" in pipeline.command("savepoint", "--to", pipeline.state / "cache/x").stderr
    assert "holds no savepoint" in pipeline.refusal("-s", tmp_path / "nowhere")
    files = [file for file in saved.rglob("*") if file.is_file()]
    assert len(files) == 3
    for file in files:
        sound = file.read_bytes()
        file.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        assert "damaged" in command("savepoint", "--inspect", saved).stderr
        assert "damaged" in pipeline.refusal("-s", saved)
        file.write_bytes(sound)
    pipeline.settings["name"] = "other"
    assert f"is of pipeline {pipeline.name}" in pipeline.refusal("-s", saved)


def test_a_fatal_error_ends_with_the_position_and_a_command_that_resumes(db, new_pipeline, saved):
    pipeline = small(db, new_pipeline, "iceberg")
    pipeline.file = pipeline.file.with_name("it's here.yaml")
    pipeline.settings["schema.change.behavior"] = "exception"
    db.execute("TRUNCATE t")
    *_, position, resumption = pipeline.refusal().splitlines()
    assert position.startswith("last durable position: LSN ")
    status = pipeline.report("status")
    assert (status["phase"], "truncated" in status["error"]) == ("failed", True)
    pipeline.report("savepoint", "--to", saved)
    assert b"password" not in (saved / "savepoint").read_bytes()
    del pipeline.settings["schema.change.behavior"]
    pipeline.write()
    assert command(*shlex.split(resumption.split("resume with: pipeline ")[1])).returncode == 0
    assert pipeline.iceberg_rows("t") == []


def test_teardown_asks_and_keeps_data_and_savepoints(db, new_pipeline):
    pipeline = small(db, new_pipeline, "iceberg")
    saved = pipeline.state / "savepoints/first"
    pipeline.report("savepoint", "--to", saved, "--keep-log")
    run = pipeline.start().until_started()
    assert "is running" in pipeline.command("teardown", "--yes").stderr
    run.stop()
    db.await_free_slot()
    refused = command("teardown", pipeline.file, answer="no\n")
    assert (refused.returncode, refused.stderr.count("\n  slot "), db.slot("count(*)")) == (1, 2, 2)
    assert command("teardown", pipeline.file, answer="y\n").returncode == 0
    assert (db.slot("count(*)"), db.value("SELECT count(*) FROM pg_publication")) == (0, 0)
    assert [path.name for path in pipeline.state.iterdir()] == ["savepoints"]
    assert pipeline.iceberg_is_current("t")
    assert "nothing to remove" in pipeline.command("teardown").stdout


def test_a_rewind_checks_first_and_spares_another_sinks_tables(db, new_pipeline, saved):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "CREATE TABLE u (id int PRIMARY KEY)", "INSERT INTO u VALUES (1)")
    pipeline = new_pipeline(db, "iceberg", "iceberg")
    for sink, table in zip(pipeline.sinks, "tu", strict=True):
        sink["tables"] = f"{db.namespace}.{table}"
    pipeline.catch_up()
    assert pipeline.command("savepoint", "--to", "/proc/nowhere", "--keep-log").returncode == db.slot("count(*)") == 1
    pipeline.report("savepoint", "--to", saved, "--keep-log")
    db.execute("INSERT INTO t VALUES (2); INSERT INTO u VALUES (2)")
    pipeline.catch_up()
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.u", "filter": "id > 0"}
    assert "--on-edit" in pipeline.refusal("-s", saved, "--rewind")
    pipeline.assert_iceberg_is_current("t", "u")
    pipeline.rules.clear()
    pipeline.catch_up("-s", saved, "--rewind")
    pipeline.assert_iceberg_is_current("t", "u")
    pipeline.source["slot.name"] = "another"
    assert f"the state is of slot {db.name}" in pipeline.command("teardown", "--yes").stderr
