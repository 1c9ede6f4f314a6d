"""An Iceberg table is still the one that the state knows, whatever other programs and edits have done to it."""

import base64
import hashlib
import json
import random
import shutil
import time
from itertools import pairwise
from pathlib import Path

import pyarrow.parquet
import pytest

from support.fronts import ENCRYPTION, CatalogFront, StorageFront
from support.pipeline import history, in_order
from support.ways_on import await_refusal, catch_up_or_follow_advice, error_in, follow_advice
from warehouse import open_catalog, read_rows

pytestmark = pytest.mark.filterwarnings("ignore:Iceberg does not have a dictionary type")

SECOND, HOUR, DAY = 1000, 3_600_000, 86_400_000


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, 0", 100))
    return new_pipeline(db, "iceberg")


@pytest.fixture
def front(pipeline, rest, cleanup):
    """The pipeline goes through it, and the test's own reader does not."""
    front = cleanup.enter_context(CatalogFront(rest))
    pipeline.use_rest_catalog(rest)
    pipeline.sinks[0]["catalog.properties.uri"] = front.uri
    return front


def local(path):
    return Path(path.removeprefix("file://"))


def rewrite(pipeline, name="t"):
    """As another engine's compaction: the same rows, in files of its own."""
    with pipeline.open_catalog() as catalog:
        table = catalog.load_table((pipeline.database.namespace, name))
        table.overwrite(table.scan().to_arrow())


def roll_back(pipeline, snapshot):
    with pipeline.open_catalog() as catalog:
        table = catalog.load_table((pipeline.database.namespace, "t"))
        table.manage_snapshots().rollback_to_snapshot(snapshot.snapshot_id).commit()


def stop_before_a_commit(pipeline, *statements):
    """Leaves a checkpoint that counts, with these changes in files that no table has yet."""
    run = pipeline.start(fault="stored:2").until_started()
    pipeline.database.execute(*statements)
    run.wait()
    assert "fault point" in run.log, run.log


def change_and_roll_back(pipeline):
    pipeline.catch_up()
    first = pipeline.iceberg("t").current_snapshot()
    pipeline.database.execute("UPDATE t SET n = 1 WHERE id = 1; DELETE FROM t WHERE id = 2")
    pipeline.catch_up()
    roll_back(pipeline, first)


def assert_refused_until_a_resnapshot(db, pipeline):
    rolled_back = pipeline.iceberg_rows("t")
    for _ in range(2):
        log = pipeline.refusal()
        assert f"{db.namespace}.t" in log and "resnapshot" in log
        assert pipeline.iceberg_rows("t") == rolled_back
        db.await_free_slot()
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    db.execute("DELETE FROM t WHERE id = 9")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize("then", ["nothing", "a change", "a rewrite", "an expiry"])
def test_a_rollback_while_stopped_is_refused_until_a_resnapshot(db, pipeline, then):
    change_and_roll_back(pipeline)
    if then == "a change":
        db.execute("UPDATE t SET n = 3 WHERE id = 3")
    elif then == "a rewrite":
        rewrite(pipeline)
    elif then == "an expiry":
        with pipeline.open_catalog() as catalog:
            table = catalog.load_table((db.namespace, "t"))
            table.maintenance.expire_snapshots().by_id(history(table)[-1].snapshot_id).commit()
    assert_refused_until_a_resnapshot(db, pipeline)


def test_a_rollback_in_a_rest_catalog_is_refused_until_a_resnapshot(db, pipeline, rest):
    pipeline.use_rest_catalog(rest)
    change_and_roll_back(pipeline)
    assert_refused_until_a_resnapshot(db, pipeline)


def test_a_rollback_while_running_stops_the_next_commit(db, pipeline):
    pipeline.catch_up()
    first, run = pipeline.iceberg("t").current_snapshot(), pipeline.start().until_started()
    db.execute("UPDATE t SET n = 1 WHERE id = 1; DELETE FROM t WHERE id = 2")
    run.until(lambda: pipeline.iceberg_is_current("t"), "the changes")
    roll_back(pipeline, first)
    db.execute("UPDATE t SET n = 3 WHERE id = 3")
    assert f"{db.namespace}.t" in error_in(await_refusal(run, 10))
    assert_refused_until_a_resnapshot(db, pipeline)


def test_a_rollback_beneath_a_pending_commit_is_refused_until_a_resnapshot(db, pipeline):
    pipeline.catch_up()
    first = pipeline.iceberg("t").current_snapshot()
    db.execute("DELETE FROM t WHERE id = 2")
    pipeline.catch_up()
    stop_before_a_commit(pipeline, "INSERT INTO t VALUES (101, 1)")
    roll_back(pipeline, first)
    assert_refused_until_a_resnapshot(db, pipeline)


def test_a_rollback_of_a_changelog_is_refused(db, pipeline):
    pipeline.sinks[0]["sink.mode"] = "changelog"
    change_and_roll_back(pipeline)
    log = pipeline.refusal()
    assert f"{db.namespace}.t" in log
    follow_advice(pipeline, log, f"{db.namespace}.t")
    assert (1, 1) in [(row["id"], row["n"]) for row in pipeline.iceberg_rows("t")]


def test_a_rollback_of_only_another_engines_rewrite_loses_nothing_and_goes_on(db, pipeline):
    pipeline.catch_up()
    own = pipeline.iceberg("t").current_snapshot()
    rewrite(pipeline)
    roll_back(pipeline, own)
    db.execute("DELETE FROM t WHERE id = 2")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def assert_every_snapshot_reads(table):
    for snapshot in table.snapshots():
        table.scan(snapshot_id=snapshot.snapshot_id).to_arrow()


@pytest.mark.parametrize("accident", ["rows removed", "rows cut short", "one partition removed", "removals removed"])
def test_a_pending_commit_that_has_lost_a_file_is_not_made_and_the_table_is_copied_again(db, pipeline, accident):
    if accident == "one partition removed":
        pipeline.sinks[0]["partition.key"] = f"{db.namespace}.t:n"
    pipeline.catch_up()
    folder = pipeline.warehouse / db.namespace / "t"
    committed = set(folder.rglob("*.*"))
    # A few removals would be stored in the checkpoint itself.
    stop_before_a_commit(pipeline, "UPDATE t SET n = id WHERE id < 4; DELETE FROM t WHERE id > 50")
    ending = ".removals.stats" if accident == "removals removed" else ".parquet"
    lost = max(set(folder.rglob(f"*{ending}")) - committed)
    if accident == "rows cut short":
        lost.write_bytes(lost.read_bytes()[:100])
    else:
        lost.unlink()
    log = catch_up_or_follow_advice(pipeline, f"{db.namespace}.t")
    pipeline.assert_iceberg_is_current("t")
    assert_every_snapshot_reads(pipeline.iceberg("t"))
    assert f"{db.namespace}.t" in log


def test_a_pending_commit_that_has_lost_a_file_on_s3_is_not_made(db, pipeline, rest):
    pipeline.use_rest_catalog(rest)
    pipeline.catch_up()
    folder = pipeline.iceberg("t").location().removeprefix(f"s3://{rest.s3.bucket}/") + "/data"
    committed = set(rest.s3.names(folder))
    stop_before_a_commit(pipeline, "INSERT INTO t VALUES (101, 1)")
    [lost] = set(rest.s3.names(folder)) - committed
    rest.s3.files().delete_file(f"{rest.s3.bucket}/{lost}")
    catch_up_or_follow_advice(pipeline, f"{db.namespace}.t")
    pipeline.assert_iceberg_is_current("t")
    assert_every_snapshot_reads(pipeline.iceberg("t"))


@pytest.mark.parametrize("comes", ["at once", "while stopped", "while running"])
def test_two_ids_that_a_catalog_takes_for_one_table_are_refused_until_one_is_routed(db, pipeline, front, comes):
    front.ignores_case, name = True, db.namespace
    twin = 'CREATE TABLE "T" (id int PRIMARY KEY, n int); INSERT INTO "T" VALUES (1, 7), (500, 7)'
    if comes == "while running":
        run = pipeline.start().until_logged("copied")
        db.execute(twin)
        log = await_refusal(run)
    else:
        if comes == "while stopped":
            pipeline.catch_up()
        db.execute(twin)
        log = pipeline.refusal()
    assert f"{name}.T" in error_in(log) and f"{name}.t" in error_in(log)
    if comes != "at once":
        pipeline.assert_iceberg_is_current("t")
    pipeline.rules["route"] = {"source-table": f"{name}.T", "sink-table": f"{name}.upper"}
    pipeline.catch_up("--on-edit", "copy")
    assert (pipeline.iceberg_rows("t"), pipeline.iceberg_rows("upper")) == (db.rows("t"), db.rows("T"))


def test_two_namespaces_that_a_catalog_takes_for_one_are_refused(db, pipeline, front):
    front.ignores_case, name = True, db.namespace
    db.execute("CREATE TABLE u (id int PRIMARY KEY, n int)", "INSERT INTO u VALUES (500, 7)")
    pipeline.rules["route"] = {"source-table": f"{name}.u", "sink-table": f"{name.upper()}.t"}
    error = error_in(pipeline.refusal())
    assert f"{name.upper()}.t" in error and f"{name}.t" in error


def test_two_sinks_that_reach_one_table_by_different_addresses_are_refused(db, pipeline, front, rest):
    pipeline.sinks.append(pipeline.sinks[0] | {"catalog.properties.uri": rest.uri})
    assert f"{db.namespace}.t" in error_in(pipeline.refusal())


@pytest.mark.parametrize("cause", ["skipped log", "new filter"])
def test_rows_that_are_gone_go_although_another_engine_compacts_during_the_new_copy(db, pipeline, cause):
    pipeline.catch_up()
    if cause == "skipped log":
        db.execute("UPDATE t SET n = 1", "DELETE FROM t WHERE id % 10 = 0")
        pipeline.resnapshot("--skip-log")
    else:
        rule = {"source-table": f"{db.namespace}.t", "projection": "id, n + 1 AS n", "filter": "id % 10 > 0"}
        pipeline.rules["transform"] = rule
    pipeline.source |= {"scan.incremental.snapshot.chunk.size": 5, "scan.snapshot.rows-per-second": 10}
    run = pipeline.start("--on-edit", "copy")
    run.until(lambda: any(row["n"] == 1 for row in pipeline.iceberg_rows("t")), "the first rows of the copy")
    run.stop()
    assert sum(row["n"] == 1 for row in pipeline.iceberg_rows("t")) < 80, "the copy should be under way"
    rewrite(pipeline)
    del pipeline.source["scan.snapshot.rows-per-second"]
    db.execute("DELETE FROM t WHERE id IN (1, 99)")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == in_order({"id": n, "n": 1} for n in range(2, 99) if n % 10)


@pytest.mark.parametrize("loss", ["truncate", "drop", "skipped log", "new filter"])
def test_rows_that_are_gone_go_from_a_merged_table_that_another_engine_has_compacted(db, new_pipeline, loss):
    for n in 1, 2:
        db.execute(f"CREATE TABLE s{n} (id int PRIMARY KEY, v int)", db.fill(f"s{n}", f"{n}00 + n, {n}", 5))
    pipeline, name = new_pipeline(db, "iceberg"), db.namespace
    pipeline.rules["route"] = {"source-table": rf"{name}.s\d", "sink-table": f"{name}.merged"}
    pipeline.sinks[0]["include.schema.changes"] = ["all", "drop.table"]
    pipeline.catch_up()
    rewrite(pipeline, "merged")
    kept = [{"id": 101, "v": 1}]
    if loss == "truncate":
        db.execute("TRUNCATE s1", "INSERT INTO s1 VALUES (101, 1)")
    elif loss == "drop":
        db.execute("DROP TABLE s1")
        kept = []
    elif loss == "skipped log":
        db.execute("DELETE FROM s1 WHERE id > 101")
        pipeline.resnapshot("--skip-log")
    else:
        pipeline.rules["transform"] = {"source-table": f"{name}.s1", "filter": "id = 101"}
    pipeline.catch_up("--on-edit", "copy")
    assert pipeline.iceberg_rows("merged") == in_order(kept + db.rows("s2"))
    db.execute("DELETE FROM s2 WHERE id = 201")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("merged") == in_order(kept + db.rows("s2"))


def sink_in(warehouse, **more):
    return {"type": "iceberg", "catalog.properties.warehouse": warehouse, **more}


def data_files(pipeline, warehouse, name="t"):
    with open_catalog(pipeline.file.with_name(warehouse)) as catalog:
        table = catalog.load_table((pipeline.database.namespace, name))
        return {task.file.file_path for task in table.scan().plan_files()}


def assert_goes_on_without_a_copy(db, pipeline, *places):
    """A place is a warehouse and a table."""
    before = {place: data_files(pipeline, *place) for place in places}
    for name in {name for _, name in places}:
        db.execute(f"UPDATE {name} SET n = n + 1 WHERE id = 1; DELETE FROM {name} WHERE id = 2")
    pipeline.catch_up()
    for (warehouse, name), files in before.items():
        assert in_order(read_rows(pipeline.file.with_name(warehouse), db.namespace, name)) == db.rows(name)
        assert files <= data_files(pipeline, warehouse, name), "its rows were written again"


@pytest.mark.parametrize(
    ("edit", "names"),
    [("first removed", None), ("first removed", "swapped"), ("reordered", "kept"), ("reordered", "changed")],
)
def test_a_sink_finds_its_own_state_wherever_it_stands_and_whatever_its_name(db, pipeline, edit, names):
    pipeline.sinks = [sink_in(folder, **({"name": folder} if names else {})) for folder in ("a", "b")]
    pipeline.catch_up()
    for sink, other in zip(pipeline.sinks, "ba", strict=True):
        sink |= {"changed": {"name": f"new-{other}"}, "swapped": {"name": other}}.get(names, {})
    pipeline.sinks = pipeline.sinks[1:] if edit == "first removed" else pipeline.sinks[::-1]
    places = [(sink["catalog.properties.warehouse"], "t") for sink in pipeline.sinks]
    assert_goes_on_without_a_copy(db, pipeline, *places)


def test_sinks_that_share_a_catalog_find_their_states_by_their_tables(db, pipeline):
    db.execute("CREATE TABLE u (id int PRIMARY KEY, n int)", db.fill("u", "n, 0", 100))
    pipeline.sinks = [sink_in("warehouse", tables=f"{db.namespace}.{table}") for table in "tu"]
    pipeline.catch_up()
    pipeline.sinks.reverse()
    assert_goes_on_without_a_copy(db, pipeline, ("warehouse", "t"), ("warehouse", "u"))


def test_a_sink_that_moves_up_and_changes_its_address_finishes_its_own_pending_commit(db, pipeline, tmp_path):
    pipeline.sinks = [sink_in("a"), sink_in("b")]
    pipeline.catch_up()
    stop_before_a_commit(pipeline, "UPDATE t SET n = 5 WHERE id = 5")
    pipeline.sinks.pop()
    pipeline.use_catalog({"type": "jdbc", "uri": f"jdbc:sqlite:{tmp_path}/b/catalog.db", "warehouse": "b"})
    assert_goes_on_without_a_copy(db, pipeline, ("b", "t"))


def test_a_sink_put_before_another_is_the_one_that_needs_a_copy(db, pipeline):
    pipeline.catch_up()
    pipeline.sinks.insert(0, sink_in("new"))
    assert "--on-edit" in pipeline.refusal()
    del pipeline.sinks[0]
    assert_goes_on_without_a_copy(db, pipeline, ("warehouse", "t"))
    pipeline.sinks.insert(0, sink_in("new"))
    pipeline.catch_up("--on-edit", "copy")
    pipeline.sinks.reverse()
    assert_goes_on_without_a_copy(db, pipeline, ("new", "t"), ("warehouse", "t"))


def test_a_sink_that_returns_after_missing_changes_needs_a_copy(db, pipeline, tmp_path):
    pipeline.sinks = [sink_in("a"), sink_in("b")]
    pipeline.catch_up()
    removed = pipeline.sinks.pop(0)
    db.execute("DELETE FROM t WHERE id > 50")
    pipeline.catch_up()
    pipeline.sinks.insert(0, removed)
    follow_advice(pipeline, pipeline.refusal(), f"{db.namespace}.t")
    for folder in "ab":
        assert in_order(read_rows(tmp_path / folder, db.namespace, "t")) == db.rows("t")


OWN_KEY = bytes(range(32))
ENCRYPTIONS = {
    "s3": ({}, {"": "AES256"}),
    "kms": ({"s3.sse.key": "alias/lake"}, {"": "aws:kms", "-aws-kms-key-id": "alias/lake"}),
    "dsse-kms": ({"s3.sse.key": "alias/lake"}, {"": "aws:kms:dsse", "-aws-kms-key-id": "alias/lake"}),
    "custom": (
        {
            "s3.sse.key": base64.b64encode(OWN_KEY).decode(),
            "s3.sse.md5": base64.b64encode(hashlib.md5(OWN_KEY).digest()).decode(),
        },
        {"-customer-algorithm": "AES256", "-customer-key": base64.b64encode(OWN_KEY).decode()},
    ),
}


@pytest.mark.parametrize(
    ("kind", "where"),
    [
        *(("kms", where) for where in ("defaults", "overrides", "config", "credentials")),
        *((kind, "config") for kind in ("s3", "dsse-kms", "custom")),
    ],
)
def test_the_encryption_that_a_catalog_asks_for_is_honoured_or_refused(db, pipeline, front, s3, cleanup, kind, where):
    storage, (keys, headers) = cleanup.enter_context(StorageFront(s3)), ENCRYPTIONS[kind]
    front.sends[where] = {"s3.sse.type": kind, **keys}
    pipeline.sinks[0]["catalog.properties.s3.endpoint"] = storage.uri
    run = pipeline.start("--until-caught-up")
    if run.wait() == 0:
        db.execute("UPDATE t SET n = 1 WHERE id = 1")
        pipeline.catch_up()
        pipeline.assert_iceberg_is_current("t")
        assert storage.uploads
    else:
        assert run.wait() == 1 and "s3.sse.type" in run.log, run.log
    for upload in storage.uploads:
        assert {ending: upload.get(ENCRYPTION + ending) for ending in headers} == headers
    assert base64.b64encode(OWN_KEY).decode() not in run.log


def drop_a_table(db, pipeline):
    """Returns a question: whether its files are all there."""
    db.execute("CREATE TABLE gone (id int PRIMARY KEY)", "INSERT INTO gone VALUES (1)")
    pipeline.sinks[0]["include.schema.changes"] = ["column", "drop.table"]
    pipeline.catch_up()
    table = pipeline.iceberg("gone")
    files = [table.metadata_location, *(task.file.file_path for task in table.scan().plan_files())]
    db.execute("DROP TABLE gone", "UPDATE t SET n = 1 WHERE id = 1")
    return lambda: all(table.io.new_input(file).exists() for file in files)


def test_a_drop_keeps_the_files_in_a_catalog_that_purges_by_default(db, pipeline, front):
    front.purges, has_its_files = "by default", drop_a_table(db, pipeline)
    pipeline.catch_up()
    assert pipeline.open_catalog().list_tables(db.namespace) == [(db.namespace, "t")]
    assert has_its_files()


def test_a_drop_is_refused_in_a_catalog_that_can_only_purge(db, pipeline, front):
    front.purges, has_its_files = "only", drop_a_table(db, pipeline)
    run = pipeline.start("--until-caught-up")
    assert run.wait() in (0, 1)
    assert has_its_files()
    assert f"{db.namespace}.gone" in run.log and "purge" in run.log
    del pipeline.sinks[0]["include.schema.changes"]
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    assert pipeline.iceberg_rows("gone") == [{"id": 1}]


def edit_metadata(pipeline, edit):
    file = local(pipeline.iceberg("t").metadata_location)
    metadata = json.loads(file.read_text())
    metadata["snapshots"].sort(key=lambda snapshot: snapshot["sequence-number"])
    edit(metadata)
    metadata["snapshot-log"] = [{key: s[key] for key in ("snapshot-id", "timestamp-ms")} for s in metadata["snapshots"]]
    metadata["last-updated-ms"] = max(metadata["last-updated-ms"], metadata["snapshots"][-1]["timestamp-ms"])
    file.write_text(json.dumps(metadata))


def add_snapshots(pipeline, count):
    """Each has the rows of the current one. Real commits would take minutes."""

    def add(metadata):
        for _ in range(count):
            parent, number = metadata["snapshots"][-1], random.getrandbits(62)
            listing = f"{metadata['location']}/metadata/snap-{number}.avro"
            shutil.copy(local(parent["manifest-list"]), local(listing))
            totals = {name: value for name, value in parent["summary"].items() if name.startswith("total-")}
            metadata["last-sequence-number"] += 1
            metadata["current-snapshot-id"] = metadata["refs"]["main"]["snapshot-id"] = number
            own = {"snapshot-id": number, "parent-snapshot-id": parent["snapshot-id"], "manifest-list": listing}
            own |= {"sequence-number": metadata["last-sequence-number"], "timestamp-ms": now()}
            metadata["snapshots"].append(parent | own | {"summary": {"operation": "replace", **totals}})

    edit_metadata(pipeline, add)


def now():
    return int(time.time() * 1000)


def spread_over_the_past(pipeline):
    """The last 520 snapshots are ten seconds apart, and the earlier ones half an hour. None has an hourly tag yet."""

    def spread(metadata):
        moment = now()
        for back, snapshot in enumerate(reversed(metadata["snapshots"])):
            moment -= 10 * SECOND if back < 520 else HOUR // 2
            snapshot["timestamp-ms"] = moment
        metadata["refs"] = {name: ref for name, ref in metadata["refs"].items() if not name.startswith("pipeline-")}

    edit_metadata(pipeline, spread)


def hourly(table):
    """The snapshots that have an hourly tag, the oldest first."""
    tags = [tag for name, tag in table.refs().items() if name.startswith("pipeline-hourly-")]
    assert all((tag.snapshot_ref_type.value, tag.max_ref_age_ms) == ("tag", 5 * DAY) for tag in tags)
    return sorted((table.snapshot_by_id(tag.snapshot_id) for tag in tags), key=lambda snapshot: snapshot.timestamp_ms)


def commit_and_expire(db, pipeline):
    db.execute("INSERT INTO t (id) SELECT max(id) + 1 FROM t")
    assert "upkeep" not in pipeline.catch_up().log
    return pipeline.iceberg("t")


def test_one_snapshot_an_hour_stays_for_five_days_and_then_goes_with_its_files(db, pipeline):
    files = []
    for version, snapshots in enumerate([30, 260, 520]):
        db.execute("TRUNCATE t", f"INSERT INTO t VALUES (1, {version})")
        pipeline.catch_up()
        files.append(local(max(data_files(pipeline, "warehouse"))))
        add_snapshots(pipeline, snapshots)
    spread_over_the_past(pipeline)
    table = commit_and_expire(db, pipeline)
    times = [snapshot.timestamp_ms for snapshot in history(table)]
    assert 5 * DAY - 2 * HOUR < now() - times[0] < 5 * DAY + 2 * HOUR
    assert max(later - earlier for earlier, later in pairwise(times)) < 2 * HOUR
    assert 115 <= len(hourly(table)) <= 122 and 500 <= len(times) <= 650
    assert table.scan(snapshot_id=hourly(table)[0].snapshot_id).to_arrow().to_pylist() == [{"id": 1, "n": 1}]
    assert [file.exists() for file in files] == [False, True, True]

    def let_six_days_pass(metadata):
        for snapshot in metadata["snapshots"]:
            snapshot["timestamp-ms"] -= 6 * DAY

    edit_metadata(pipeline, let_six_days_pass)
    add_snapshots(pipeline, 520)
    table = commit_and_expire(db, pipeline)
    assert now() - history(table)[0].timestamp_ms < HOUR
    assert len(hourly(table)) <= 2 and len(history(table)) <= 530
    assert not files[1].exists()
    pipeline.assert_iceberg_is_current("t")


def test_no_hourly_snapshot_keeps_a_value_that_an_edit_has_masked(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, email text)", "INSERT INTO t VALUES (1, 'marked@example.com')")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    add_snapshots(pipeline, 560)
    spread_over_the_past(pipeline)
    assert len(hourly(commit_and_expire(db, pipeline))) >= 15

    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", "projection": r"\*, SHA256(email) AS email"}
    pipeline.catch_up("--on-edit", "copy")
    table = pipeline.iceberg("t")
    for snapshot in hourly(table):
        assert "marked" not in str(table.scan(snapshot_id=snapshot.snapshot_id).to_arrow().to_pylist())
    # The recent snapshots from before the edit must not be tagged when their turn comes.
    add_snapshots(pipeline, 520)
    commit_and_expire(db, pipeline)
    for file in pipeline.warehouse.rglob("*.parquet"):
        assert "marked" not in str(pyarrow.parquet.read_table(file).to_pylist())
