"""What an earlier release stored opens whole."""

import json
import shutil
import tarfile
from decimal import Decimal
from pathlib import Path

import pytest

from servers import ROOT
from support.kafka import create_topic, produce
from support.kinds import database_on, new_server
from support.pipeline import Pipeline, command, history, in_order
from support.topics import at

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


def test_a_version_1_savepoint_goes_on_as_if_the_run_had_never_stopped(kafka, tmp_path):
    file, saved = (
        shutil.copy(ROOT / "tests/fixtures/v1/windows.yaml", tmp_path),
        ROOT / "tests/fixtures/v1/windows-savepoint",
    )

    def send(*minutes):
        orders = [{"id": n % 3, "card": "ab"[n % 2], "amount": n + 0.5, "rate": n / 4, "at": at(n)} for n in minutes]
        produce(kafka, "v1-orders", orders)
        produce(kafka, "v1-payments", [{"id": n % 2, "at": at(n)} for n in minutes])

    def run(*arguments):
        result = command("run", file, "--until-caught-up", *arguments, env={"KAFKA_BROKERS": kafka.address})
        assert result.returncode == 0, result.stderr
        return in_order(map(json.loads, result.stdout.splitlines()))

    for table in "orders", "payments":
        create_topic(kafka, f"v1-{table}")
    send(1, 2, 3, 6)
    run()
    send(7, 8, 60)
    uninterrupted = run()
    shutil.rmtree(tmp_path / ".pipeline")
    assert run("-s", saved) == uninterrupted
    assert len({change["table"] for change in uninterrupted}) == 6


def test_a_version_1_schema_file_is_read(check, tmp_path):
    shutil.copy(ROOT / "tests/fixtures/v1/shop.schema.json", tmp_path / "orders.schema.json")
    source = "source: {type: postgres, hostname: h, username: u, tables: shop.public.orders}\nsink: {type: print}\n"
    assert (
        "did you mean `amount`"
        in check(source + "transform: {source-table: public.orders, projection: 'id, amont'}").stdout
    )
