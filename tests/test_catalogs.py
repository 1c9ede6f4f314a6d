"""Iceberg's catalogs, and what its Java library reads."""

import json
import subprocess

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import StaticTable

from servers import lake
from support.gateway import SECRET, Gateway
from support.kinds import heavy
from support.pipeline import history, in_order, keeping
from support.workload import Workload


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int, at timestamp NOT NULL DEFAULT '2026-03-01 10:20:30')")
    db.execute("INSERT INTO t SELECT n, 0 FROM generate_series(1, 100) n")
    return new_pipeline(db, "iceberg")


def live_through_changes(db, pipeline):
    pipeline.sinks[0] |= {"sink.compaction.commit.interval": 2, "partition.key": f"{db.namespace}.t:bucket[2](id)"}
    pipeline.catch_up()
    pipeline.sinks[0]["partition.key"] += ",day(at)"
    for statement in [
        "UPDATE t SET n = 1 WHERE id < 20; DELETE FROM t WHERE id > 90",
        "ALTER TABLE t ADD s text; ALTER TABLE t RENAME n TO m; UPDATE t SET s = 'é', at = at + '1d' WHERE id % 7 = 0",
        "ALTER TABLE t ALTER m TYPE bigint; DELETE FROM t WHERE id % 5 = 0; INSERT INTO t VALUES (5, 5)",
    ]:
        db.execute(*statement.split("; "))
        assert "upkeep" not in pipeline.catch_up().log
    db.execute("DELETE FROM t WHERE id IN (1, 21)")
    pipeline.sinks[0]["sink.compaction.enabled"] = False
    pipeline.catch_up()
    assert pipeline.report("verify")["tables"][0]["rows"] == len(db.rows("t"))


def assert_java_reads(db, location):
    printed = subprocess.run(lake("read", location), capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    spelt = [{k: v if v is None else str(v).replace(" ", "T") for k, v in row.items()} for row in db.rows("t")]
    assert in_order(json.loads(printed.stdout)) == in_order(spelt)


@pytest.mark.parametrize("version", [heavy(2), 3])
def test_a_hadoop_table_reads_the_same_in_java_and_pyiceberg(db, pipeline, version):
    pipeline.use_catalog({"type": "hadoop", "warehouse": "warehouse"})
    pipeline.sinks[0]["table.properties.format-version"] = version
    live_through_changes(db, pipeline)
    folder = pipeline.warehouse / db.namespace / "t"
    assert_java_reads(db, str(folder))
    table = StaticTable.from_metadata(f"file://{folder}")
    assert in_order(table.scan().to_arrow().to_pylist()) == db.rows("t")
    assert "replace" in {snapshot.summary.operation.value for snapshot in history(table)}
    assert (table.format_version, bool(list(folder.glob("data/*.puffin")))) == (version, version == 3)


@pytest.mark.parametrize("version", [2, heavy(3)])
def test_a_rest_catalog_with_files_on_s3(db, pipeline, rest, tmp_path, version):
    pipeline.use_rest_catalog(rest)
    pipeline.sinks[0] |= {"table.properties.format-version": version, "table.properties.comment": "orders"}
    assert "create Iceberg table" in pipeline.command("run", "--dry-run").stdout
    live_through_changes(db, pipeline)
    pipeline.assert_iceberg_is_current("t")
    assert pipeline.iceberg("t").properties["comment"] == "orders"
    pipeline.report("savepoint", "--to", tmp_path / "saved", "--keep-log")
    db.execute("TRUNCATE t", "INSERT INTO t VALUES (1, 1)")
    pipeline.catch_up()
    pipeline.catch_up("-s", tmp_path / "saved", "--rewind")
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.heavy
def test_a_catalog_on_postgresql_and_a_hadoop_one_on_s3(db, pipeline, new_database, rest):
    home, files = new_database(), {"warehouse": f"s3://lake/{db.name}", **rest.storage()}
    address = f"127.0.0.1:{home.server.port}/{home.name}"
    login = {"jdbc.user": "postgres", "jdbc.password": "postgres", "name": "lake"}
    pipeline.use_catalog({"type": "jdbc", "uri": f"jdbc:postgresql://{address}", **login, **files})
    assert pipeline.command("run", "--dry-run").returncode == 0
    assert home.value("SELECT to_regclass('iceberg_tables')") is None
    pipeline.sinks.append(dict(pipeline.sinks[0]))
    pipeline.use_catalog({"type": "hadoop", **files, "warehouse": f"s3://lake/{db.name}-hadoop"})
    live_through_changes(db, pipeline)
    pipeline.open_catalog = lambda: SqlCatalog(
        "lake", uri=f"postgresql+psycopg://postgres:postgres@{address}", **rest.s3.settings()
    )
    pipeline.assert_iceberg_is_current("t")
    table = StaticTable.from_metadata(f"s3://lake/{db.name}-hadoop/{db.namespace}/t", rest.s3.settings())
    assert in_order(table.scan().to_arrow().to_pylist()) == db.rows("t")


def test_oauth_a_prefix_vended_keys_and_a_commit_whose_reply_is_lost(db, pipeline, rest, cleanup, tmp_path):
    gateway = cleanup.enter_context(Gateway(rest))
    pipeline.use_rest_catalog(rest)
    # Wrong keys in the file, so that only vended ones work, and none are looked for elsewhere.
    catalog = {
        "type": "rest",
        "uri": gateway.uri,
        "warehouse": "main lake",
        "header.Realm": "main",
        **rest.storage(),
        "s3.secret-access-key": "x",
    }
    catalog["header.X-Iceberg-Access-Delegation"] = "vended-credentials"
    for login in {"token": "marked-wrong"}, {"credential": "me:marked-wrong"}:
        pipeline.use_catalog(catalog | login)
        assert "401" in pipeline.refusal()
    pipeline.use_catalog(catalog | {"credential": f"me:{SECRET}"})
    run = pipeline.start().until_started()
    run.until(lambda: pipeline.iceberg_is_current("t"))
    granted = gateway.granted
    gateway.tokens.clear()
    db.execute("UPDATE t SET n = 1 WHERE id < 10")
    run.until(lambda: pipeline.iceberg_is_current("t"))
    assert (gateway.granted, "trying again" in run.log) == (granted + 1, False)
    gateway.replies_to_lose = 1
    db.execute("UPDATE t SET n = 2 WHERE id < 10; INSERT INTO t VALUES (101, 0)")
    run.until(lambda: pipeline.iceberg_is_current("t"))
    db.execute("UPDATE t SET n = 3 WHERE id IN (9, 10, 101)")
    run.until(lambda: pipeline.iceberg_is_current("t"))
    run.stop()
    assert (gateway.replies_to_lose, len(history(pipeline.iceberg("t")))) == (0, 4)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"marked" in path.read_bytes()] == [
        pipeline.file
    ]


@pytest.mark.heavy
def test_crashes_on_rest_and_s3_with_compaction_on(db, new_pipeline, kafka, rest):
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", "iceberg")
    pipeline.use_rest_catalog(rest)
    pipeline.sinks[1] |= {
        "sink.compaction.commit.interval": 2,
        **keeping(1),
    }
    workload.longest_pause = 0.05
    with workload.running():
        for fault in "stored:2", "table-committed:4", "rewritten:2", "expired:1", "decided:2":
            run = pipeline.start(fault=fault)
            run.wait()
            assert "fault point" in run.log and "upkeep" not in run.log, run.log
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


def test_an_empty_table_that_fits_the_plan_is_taken_over(db, pipeline):
    pipeline.warehouse.mkdir()
    with pipeline.open_catalog() as catalog:
        catalog.create_namespace(db.namespace)
        catalog.create_table(
            (db.namespace, "t"), pa.schema([("n", pa.string()), ("id", pa.int64()), ("x", pa.int32())])
        )
        assert (
            "column n is string, which cannot hold INT; it lacks column at; nothing fills column x"
            in pipeline.refusal()
        )
        catalog.drop_table((db.namespace, "t"))
        columns = pa.schema([("at", pa.timestamp("us")), ("n", pa.int64()), ("id", pa.int32())])
        table = catalog.create_table((db.namespace, "t"), columns)
        table.append(pa.Table.from_pylist([{"id": 1}], columns))
        assert "it has rows" in pipeline.refusal()
        table.delete()
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 1 WHERE id = 1")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize("kind", ["nessie", "bigquery"])
def test_a_catalog_that_is_lacking_is_refused_by_name(check, kind):
    sink = f"{{type: iceberg, catalog.properties.type: {kind}, catalog.properties.warehouse: w}}"
    assert f"a {kind} catalog is not supported" in check(f"source: {{type: mysql}}\nsink: {sink}\n").stdout


def test_a_changelog_appends_every_change(db, pipeline):
    pipeline.sinks[0]["sink.mode"] = "changelog"
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 1 WHERE id = 1; DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (1, 2)", "TRUNCATE t")
    pipeline.start(fault="stored:2").wait()
    db.execute("ALTER TABLE t ADD s text", "INSERT INTO t (id, s) VALUES (2, 'x')")
    pipeline.catch_up()
    rows = sorted(pipeline.iceberg_rows("t"), key=lambda row: row["_sequence"])
    assert [row["_sequence"] for row in rows] == list(range(1, 106))
    changes = [(row["_op"], row["id"], row["n"], row["s"]) for row in rows[99:]]
    assert changes[1:] == [
        ("u", 1, 1, None),
        ("d", 1, None, None),
        ("c", 1, 2, None),
        ("t", None, None, None),
        ("c", 2, None, "x"),
    ]
    assert (changes[0][0], rows[100]["_position"] == rows[102]["_position"] < rows[104]["_position"]) == ("r", True)
    del pipeline.sinks[0]["sink.mode"]
    assert "another `sink.mode`" in pipeline.refusal()
