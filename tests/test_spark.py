"""Real Spark compacts, expires and reads the pipeline's tables."""

import contextlib
import os

import pytest

from servers import TOOLS
from support.pipeline import in_order, stop_in_rebuild
from support.workload import Workload

pytestmark = pytest.mark.heavy


@pytest.fixture
def spark(tmp_path, monkeypatch):
    from pyspark.sql import SparkSession

    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("JAVA_HOME", os.fspath((TOOLS / "java").resolve().parents[1]))
    monkeypatch.chdir(tmp_path)
    catalog = {
        "": "org.apache.iceberg.spark.SparkCatalog",
        ".type": "jdbc",
        ".jdbc.schema-version": "V1",
        ".cache-enabled": "false",
    }
    catalog |= {".uri": f"jdbc:sqlite:{tmp_path}/warehouse/catalog.db", ".warehouse": f"{tmp_path}/warehouse"}
    settings = {f"spark.sql.catalog.pipeline{key}": value for key, value in catalog.items()} | {
        "spark.driver.extraClassPath": f"{TOOLS}/spark/*",
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "1",
    }
    with SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as session:
        yield session


def test_no_deleted_row_returns_after_spark_compacts_and_expires(db, new_pipeline, spark):
    workload, pipeline = Workload(db), new_pipeline(db, "iceberg")
    workload.longest_pause, pipeline.settings["checkpoint.interval"] = 0.2, "1s"
    pipeline.source["tables"] = db.pattern("numbered", "keyless")

    def tend(table):
        name = f"'{db.namespace}.{table}'"
        options = "map('rewrite-all', 'true')"
        [done] = spark.sql(f"CALL pipeline.system.rewrite_data_files(table => {name}, options => {options})").collect()
        spark.sql(
            f"CALL pipeline.system.expire_snapshots(table => {name}, older_than => TIMESTAMP '2100-01-01')"
        ).collect()
        return done.rewritten_data_files_count

    for version in 2, 3:
        pipeline.sinks[0]["table.properties.format-version"] = version
        with workload.running(version):
            pipeline.catch_up()
            assert tend("numbered") and tend("keyless")
            run = pipeline.start().until_started()
            # Spark gives up where the stream has deleted from the files that it rewrote.
            with contextlib.suppress(Exception):
                tend("numbered")
        run.until(lambda: pipeline.iceberg_is_current("numbered"))
        assert tend("numbered")
        db.execute("DELETE FROM numbered WHERE id % 7 = 0", "UPDATE keyless SET version = version + 1 WHERE id < 50")
        run.until(lambda: pipeline.iceberg_is_current("numbered") and pipeline.iceberg_is_current("keyless"))
        run.stop()
        for table in "numbered", "keyless":
            assert in_order(
                row.asDict() for row in spark.table(f"pipeline.{db.namespace}.{table}").collect()
            ) == db.rows(table)


def test_spark_reads_and_tends_a_table_during_and_after_its_rebuild(db, new_pipeline, spark):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, region int, v int)", db.fill("t", "n, n % 3, n", 1500))
    pipeline, name = new_pipeline(db, "iceberg"), f"{db.namespace}.t"
    pipeline.sinks[0]["partition.key"] = f"{name}:region"
    pipeline.catch_up()

    def tend_and_read():
        spark.sql(f"CALL pipeline.system.rewrite_data_files('{name}', options => map('rewrite-all', 'true'))").collect()
        spark.sql(f"CALL pipeline.system.expire_snapshots('{name}', older_than => TIMESTAMP '2100-01-01')").collect()
        return in_order(row.asDict() for row in spark.table(f"pipeline.{name}").collect())

    before = db.rows("t")
    db.execute("ALTER TABLE t ALTER v TYPE text")
    stop_in_rebuild(pipeline)
    assert tend_and_read() == before
    pipeline.catch_up()
    assert tend_and_read() == db.rows("t")

    db.execute("ALTER TABLE t ALTER region TYPE text")
    pipeline.catch_up()
    assert spark.sql(f"SELECT sum(id) FROM pipeline.{name} WHERE region = '1'").first()[0] == sum(range(1, 1501, 3))
