"""The release is killed at its work, and today's build finishes it. Writers change every table throughout."""

import shutil
import subprocess

import pytest

from servers.common import installed, wait_for
from support.kinds import on
from support.workload import Workload

pytestmark = pytest.mark.heavy

CHUNK = "scan.incremental.snapshot.chunk.size"


@pytest.fixture
def released():
    return installed("released/pipeline")


def catch_up(pipeline, binary):
    run = pipeline.start("--until-caught-up", binary=binary)
    assert run.wait() == 0, run.log


def copies(pipeline):
    """Of the newest checkpoint, which the release has written."""
    details = (pipeline.checkpoint() or {}).get("source", {}).get("details") or {}
    return [progress for _, progress in details.get("copies", [])]


def has_rows(pipeline):
    return any(pipeline.warehouse.glob("*/*/metadata/*.list.avro"))


@on("postgres", "mysql")
@pytest.mark.parametrize("phase", ["snapshot", "log"])
# At any moment; with a checkpoint that Kafka has not committed; and with one that only Iceberg lacks.
@pytest.mark.parametrize("end", ["killed", "stored", "decided"])
def test_what_the_release_left_is_finished_exactly(db, new_pipeline, kafka, released, phase, end):
    workload = Workload(db)
    pipeline = new_pipeline(db, "kafka", "iceberg", chunk=1 if phase == "snapshot" else None)
    with workload.running():
        if phase == "log":
            catch_up(pipeline, released)
        if end == "killed":
            first = (pipeline.checkpoint() or {"id": 0})["id"]
            run = pipeline.start(binary=released).until_started()
            run.until(lambda: pipeline.checkpoint()["id"] > first + 4 and has_rows(pipeline), "some commits")
            run.kill()
        else:
            run = pipeline.start(fault=f"{end}:4", binary=released)
            run.wait()
            assert f"fault point {end}" in run.log, run.log
        assert has_rows(pipeline)
        assert bool(copies(pipeline)) == (phase == "snapshot")
        pipeline.source.pop(CHUNK, None)
        pipeline.catch_up()
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


@on("postgres", "mysql")
def test_the_releases_savepoint_goes_on_from_its_markers(db, new_pipeline, kafka, released, tmp_path):
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", "iceberg")
    catch_up(pipeline, released)
    # The last checkpoint of a copy still names its spools.
    catch_up(pipeline, released)
    saving = subprocess.run([released, "savepoint", pipeline.file, "--to", tmp_path / "saved"], capture_output=True)
    assert saving.returncode == 0, saving.stderr
    with workload.running():
        wait_for(lambda: workload.commits > 20, "some writes")
        catch_up(pipeline, released)
        shutil.rmtree(pipeline.state)
        assert "continues from their markers" in pipeline.catch_up("-s", tmp_path / "saved").log
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)
