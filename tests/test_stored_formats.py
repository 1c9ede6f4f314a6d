"""What an earlier release stored opens whole."""

import shutil
import tarfile
from decimal import Decimal
from pathlib import Path

import pytest

from servers import ROOT
from support.kinds import database_on, new_server
from support.pipeline import Pipeline, history

UNPACKED = Path("/tmp/pipeline-fixture-v1")


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_version_1_commit_is_finished_and_its_request_carried_out(cleanup, kind):
    shutil.rmtree(UNPACKED / kind, ignore_errors=True)
    with tarfile.open(ROOT / f"tests/fixtures/v1/{kind}-run.tar.gz") as archive:
        archive.extractall(UNPACKED, filter="data")
    cleanup.callback(shutil.rmtree, UNPACKED / kind)
    db = database_on(cleanup.enter_context(new_server(kind, {})), "shop")
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a varchar(9))", "INSERT INTO t VALUES (4, 'four')")
    sinks = [{"type": "iceberg", "catalog.properties.warehouse": "warehouse"}]
    pipeline = Pipeline(UNPACKED / kind, db, db.source(), sinks, {"name": "shop"})
    cleanup.callback(pipeline.close)
    commits = len(history(pipeline.iceberg("t")))

    pipeline.catch_up()
    table = pipeline.iceberg("t")
    finished = table.scan(snapshot_id=history(table)[commits].snapshot_id).to_arrow().sort_by("id")
    assert finished.to_pylist() == [{"id": 1, "a": "uno", "b": None}, {"id": 3, "a": "three", "b": Decimal("3.5")}]
    pipeline.assert_iceberg_is_current("t")
