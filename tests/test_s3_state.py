"""State on S3, and who owns a state."""

import signal

import pytest

from support.kinds import heavy, on
from support.workload import Workload


@on("postgres", heavy("mysql"))
def test_a_new_instance_fences_the_old_one_in_the_middle_of_a_copy(db, new_pipeline, kafka, s3):
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", "iceberg", chunk=5)
    pipeline.keep_state_on(s3)
    with workload.running():
        old = pipeline.start().until_logged("copied")
        new = pipeline.start().until_started()
        assert (old.wait(), "has taken over the state" in old.log) == (1, True)
        new.kill()
        del pipeline.source["scan.incremental.snapshot.chunk.size"]
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)
    assert not pipeline.state.exists()
    # The last checkpoint of a copy still names its spools.
    pipeline.catch_up()
    names = s3.names(f"state/{pipeline.name}")
    # The one file lists the tables of the sink that follows.
    folders = [name.split("/")[2] for name in names if "/sections/" not in name]
    assert folders == ["checkpoints", "files", "owners", "status.json"]
    assert not any(b"marked" in s3.read(name) for name in names)
    db.await_free_slot()
    assert pipeline.command("teardown", "--yes").returncode == 0
    assert s3.names(f"state/{pipeline.name}") == []


@pytest.mark.parametrize("place", ["local", heavy("s3")])
def test_a_standby_waits_and_takes_over(db, new_pipeline, kafka, place, request):
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", "iceberg")
    pipeline.settings["http.listen"] = 0
    if place == "s3":
        pipeline.keep_state_on(request.getfixturevalue("s3"))
    with workload.running():
        owner = pipeline.start("--standby").until_started()
        standby = pipeline.start("--standby").until_logged("standing by")
        assert (standby.status()["phase"], standby.get("/healthz")[0]) == ("standby", 200)
        owner.process.send_signal(signal.SIGSTOP if place == "s3" else signal.SIGKILL)
        standby.until_started()
        if place == "s3":
            owner.process.send_signal(signal.SIGCONT)
            assert (owner.wait(), "has taken over the state" in owner.log) == (1, True)
        last = pipeline.start("--standby").until_logged("standing by")
        standby.stop()
        last.until_started().stop()
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


def test_wrong_keys_and_a_missing_bucket_are_named(db, new_pipeline, s3):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    pipeline = new_pipeline(db, "print")
    pipeline.keep_state_on(s3)
    pipeline.settings["state.s3.secret-access-key"] = "marked-wrong"
    log = pipeline.refusal()
    assert ("SignatureDoesNotMatch" in log, "marked" in log) == (True, False)
    assert pipeline.command("validate", "--connect").returncode == 1
    assert db.slot("slot_name") is None


def test_a_run_that_fails_at_each_start_leaves_no_file_behind(db, new_pipeline, s3, tmp_path, monkeypatch):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text, n numeric(5, 2))")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.keep_state_on(s3)
    pipeline.settings["checkpoint.interval"] = "10min"
    pipeline.catch_up()

    # These are more rows than the sink buffers, so it has opened a file by the time of the bad one.
    db.execute(db.fill("t", "n, repeat(md5(n::text), 40), 1", 50_000) + "; INSERT INTO t VALUES (0, '', 'NaN')")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    assert "flushing" in pipeline.refusal("-vv")

    assert list((tmp_path / "temporary").iterdir()) == []
    assert list(pipeline.warehouse.rglob("*.parquet")) == []
