"""Iceberg tables look after themselves."""

import os
import time
from pathlib import Path

import fastavro
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent, ManifestEntryStatus

from support.kinds import heavy
from support.pipeline import history, keeping
from support.workload import Workload

ROW_ID_FIELD = 2147483540
LAST_UPDATED_FIELD = 2147483539


def needed_files(table):
    paths = set()
    for snapshot in table.snapshots():
        paths.add(snapshot.manifest_list)
        for manifest in snapshot.manifests(table.io):
            paths |= {
                manifest.manifest_path,
                *(entry.data_file.file_path for entry in manifest.fetch_manifest_entry(table.io)),
            }
    return {Path(path.removeprefix("file://")) for path in paths}


def avro_records(location):
    with open(location.removeprefix("file://"), "rb") as file:
        return list(fastavro.reader(file))


def data_files(table):
    """The live data files, with the first row id and the sequence number that each has or inherits."""
    for manifest in avro_records(table.current_snapshot().manifest_list):
        next_row_id = manifest["first_row_id"]
        for entry in avro_records(manifest["manifest_path"]):
            file = entry["data_file"]
            if entry["status"] == ManifestEntryStatus.DELETED or file["content"] != DataFileContent.DATA:
                continue
            if file["first_row_id"] is None:
                file["first_row_id"] = next_row_id
                next_row_id += file["record_count"]
            yield file | {"sequence": entry["sequence_number"] or manifest["sequence_number"]}


def row_lineage(pipeline):
    """The `_row_id` and `_last_updated_sequence_number` of each key of `t`. An update must give `n` a new value."""
    versions = {}
    for file in data_files(pipeline.iceberg("t")):
        rows = pq.ParquetFile(file["file_path"].removeprefix("file://")).read()
        names = {int(field.metadata[b"PARQUET:field_id"]): field.name for field in rows.schema}
        for position, row in enumerate(rows.to_pylist()):
            row_id = row.get(names.get(ROW_ID_FIELD))
            sequence = row.get(names.get(LAST_UPDATED_FIELD))
            versions[row["id"], row["n"]] = (
                file["first_row_id"] + position if row_id is None else row_id,
                file["sequence"] if sequence is None else sequence,
            )
    return {row["id"]: versions[row["id"], row["n"]] for row in pipeline.iceberg_rows("t")}


@pytest.mark.parametrize("version", [2, heavy(3)])
def test_compaction_beside_writes_a_new_copy_and_kills_loses_nothing(db, new_pipeline, version):
    workload, pipeline = Workload(db), new_pipeline(db, "iceberg", chunk=100)
    pipeline.sinks[0] |= {
        "sink.compaction.commit.interval": 2,
        **keeping(5),
        "table.properties.format-version": version,
    }
    pipeline.sinks[0]["partition.key"] = f"{db.namespace}.composite:region"
    workload.longest_pause = 0.05
    with workload.running():
        pipeline.catch_up()
        for table in "numbered", "keyless":
            pipeline.resnapshot(f"{db.namespace}.{table}")
            run = pipeline.start(fault="rewritten:12")
            run.wait()
            assert "fault point" in run.log and "upkeep" not in run.log, run.log
    pipeline.catch_up()
    workload.assert_delivered(pipeline, None)
    assert len(pipeline.iceberg("named").snapshots()) < 10


def test_compaction_keeps_the_row_ids_of_a_version_3_table(db, new_pipeline):
    # Partition 1 never changes, so its file stays while its manifest is written again.
    db.execute("CREATE TABLE t (id int PRIMARY KEY, part int, n int)", db.fill("t", "n, n % 2, 0", 100))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0] |= {
        "table.properties.format-version": 3,
        "partition.key": f"{db.namespace}.t:part",
        "sink.compaction.commit.interval": 2,
        "sink.compaction.enabled": False,
    }
    pipeline.catch_up()

    # The second compaction reads a file that stores its rows' ids, beside one whose rows inherit them.
    for step in 1, 2:
        pipeline.sinks[0]["sink.compaction.enabled"] = False
        db.execute(f"UPDATE t SET n = {step} WHERE id % 10 = {2 * step}", f"DELETE FROM t WHERE id = {10 * step}")
        pipeline.catch_up()
        before = row_lineage(pipeline)
        assert len({row_id for row_id, _ in before.values()}) == len(before)
        assert len(list(data_files(pipeline.iceberg("t")))) > 2

        pipeline.sinks[0]["sink.compaction.enabled"] = True
        db.execute(f"DELETE FROM t WHERE id = {50 + 10 * step}")
        del before[50 + 10 * step]
        assert "upkeep" not in pipeline.catch_up().log
        assert len(list(data_files(pipeline.iceberg("t")))) == 2
        assert row_lineage(pipeline) == before
    pipeline.assert_iceberg_is_current("t")


def test_files_level_off_and_only_our_own_old_orphans_go(db, new_pipeline, tmp_path):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, 0", 1000))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0] |= {"sink.compaction.commit.interval": 3, **keeping(4)}
    pipeline.catch_up()
    saved = pipeline.iceberg_rows("t")
    pipeline.report("savepoint", "--to", tmp_path / "saved", "--keep-log")
    folder = pipeline.warehouse / db.namespace / "t"
    [first] = folder.glob("data/*")
    orphan, young, foreign = (first.with_name(name) for name in (first.name + "1", first.name + "2", "pipeline-other"))
    for path in orphan, young, foreign:
        path.touch()
    for path in first, orphan, foreign:
        os.utime(path, (time.time() - 2 * 86400,) * 2)
    run = pipeline.start().until_started()
    for step in range(1, 25):
        db.execute(f"UPDATE t SET n = {step} WHERE id % 97 = {step}")
        run.until(lambda step=step: pipeline.checkpoint()["id"] > step + 2)
    run.stop()
    db.execute("UPDATE t SET n = 0 WHERE id = 1")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    table = pipeline.iceberg("t")
    # A run that ends leaves a small table as one file, without deletes.
    assert (len(history(table)) in (5, 6, 7, 8), len(table.inspect.files())) == (True, 1)
    assert (orphan.exists(), young.exists(), foreign.exists()) == (False, True, True)
    present = {*folder.glob("data/*"), *folder.glob("metadata/*.avro")} - {young, foreign}
    # The stop may have interrupted a compaction or a removal, whose files wait for a later sweep. Without upkeep, each
    # of the 26 commits would leave five files.
    assert needed_files(table) <= present and len(present) < 80
    pipeline.start("-s", tmp_path / "saved", "--rewind", fault="prepared:1").wait()
    assert pipeline.iceberg_rows("t") == saved


def test_files_keep_to_a_target_size_and_have_statistics(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, s text)", db.fill("t", "n, md5(n::text)", 30_000))
    pipeline = new_pipeline(db, "iceberg", chunk=2000)
    pipeline.sinks[0]["table.properties.write.target-file-size-bytes"] = 200_000
    pipeline.catch_up()
    files = pipeline.iceberg("t").inspect.files().to_pylist()
    assert len(files) > 3 and all(file["file_size_in_bytes"] < 400_000 for file in files)
    assert len(list(pipeline.iceberg("t").scan("id = 77").plan_files())) <= 2
    assert sum(file["readable_metrics"]["s"]["value_count"] for file in files) == 30_000


def test_a_change_never_takes_another_sources_row_from_a_rewritten_merged_table(db, new_pipeline):
    for n in 1, 2:
        db.execute(f"CREATE TABLE s{n} (id int PRIMARY KEY, v int)", f"INSERT INTO s{n} VALUES (0, {n}), ({n}, {n})")
    pipeline, merged = new_pipeline(db, "iceberg"), f"{db.namespace}.merged"
    pipeline.rules["route"] = {"source-table": rf"{db.namespace}.s\d", "sink-table": merged}
    pipeline.catch_up()
    with pipeline.open_catalog() as catalog:
        table = catalog.load_table(merged)
        table.overwrite(table.scan().to_arrow())
    db.execute(*["UPDATE s1 SET v = v + 2 WHERE id = 1"] * 2, "DELETE FROM s2 WHERE id = 2")
    pipeline.catch_up()
    rows = [{"id": 0, "v": 1}, {"id": 0, "v": 2}, {"id": 1, "v": 5}]
    assert pipeline.iceberg_rows("merged") == rows
    db.execute("DELETE FROM s1 WHERE id = 0")
    assert "mixed rows of several source tables" in pipeline.refusal()
    assert pipeline.iceberg_rows("merged") == rows
    with pipeline.open_catalog() as catalog:
        catalog.drop_table(merged)
    pipeline.resnapshot(merged)
    pipeline.catch_up()
    assert pipeline.iceberg_rows("merged") == rows[1:]


def test_a_partition_column_can_be_widened(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, part int)", db.fill("t", "n, n % 2", 10))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0] |= {"partition.key": f"{db.namespace}.t:part", "sink.compaction.commit.interval": 2}
    for statement in "SELECT", "ALTER TABLE t ALTER part TYPE bigint", "DELETE FROM t WHERE id < 5":
        db.execute(statement)
        assert "upkeep" not in pipeline.catch_up().log
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.heavy
def test_thousands_of_partitions_take_bounded_memory(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, 0", 20_000))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0]["partition.key"] = f"{db.namespace}.t:truncate[10](id)"
    run = pipeline.start()
    run.until(lambda: pipeline.report("status")["last_commits"].get("iceberg"), "a commit", 200)
    peak = int(Path(f"/proc/{run.process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    run.stop()
    pipeline.catch_up()
    assert (len(list(pipeline.iceberg("t").scan().plan_files())) > 2000, peak < 400_000) == (True, True)
    assert pipeline.iceberg("t").scan("id = 77").to_arrow().to_pylist() == [{"id": 77, "n": 0}]
