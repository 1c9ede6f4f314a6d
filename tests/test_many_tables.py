"""What a commit costs with many tables, or with many partitions."""

import json
from itertools import pairwise

import pyarrow.parquet
import pytest

from servers.delay import DelayProxy
from support.pipeline import history


def create_tables(db, count):
    db.execute(
        *(f"CREATE TABLE t{n} (id int PRIMARY KEY, a text, b text); INSERT INTO t{n} VALUES (1)" for n in range(count))
    )


def test_a_checkpoint_writes_nothing_of_the_tables_that_have_not_changed(db, new_pipeline, tmp_path):
    create_tables(db, 200)
    pipeline = new_pipeline(db, "print")
    pipeline.settings["http.listen"] = 0
    pipeline.catch_up()
    run = pipeline.start().until_started()
    for key in 2, 3, 4:
        last = run.status()["checkpoint"]["id"]
        db.execute(f"INSERT INTO t7 VALUES ({key})")
        run.until(lambda last=last: run.status()["checkpoint"]["id"] > last, "a checkpoint")
    assert run.status()["checkpoint"]["bytes"] < 2000
    run.kill()

    sections = sorted(pipeline.state.glob("sections/*"))
    assert sum(section.stat().st_size for section in sections) > 100_000
    hidden = sections[0].rename(tmp_path / "hidden")
    assert "needs a file that is missing" in pipeline.refusal()
    hidden.rename(sections[0])
    db.execute("INSERT INTO t199 VALUES (2)")
    assert "t199" in json.dumps(pipeline.printed())
    assert not any(section.exists() for section in sections)


def test_a_rest_catalog_gets_the_changed_tables_in_one_commit(db, new_pipeline, rest, cleanup):
    create_tables(db, 6)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.use_rest_catalog(rest)
    proxy = cleanup.enter_context(DelayProxy(rest.port, 0))
    pipeline.sinks[0]["catalog.properties.uri"] = proxy.uri
    pipeline.catch_up()
    db.execute("; ".join(f"UPDATE t{n} SET a = 'new'" for n in range(6)))
    before = proxy.requests()
    pipeline.catch_up()

    pipeline.assert_iceberg_is_current(*(f"t{n}" for n in range(6)))
    posts = {request.kind: count for request, count in (proxy.requests() - before).items() if request.method == "POST"}
    assert posts["transaction"] == 1 and posts.get("table", 0) < 6


@pytest.mark.filterwarnings("ignore:Iceberg does not have a dictionary type")
def test_a_snapshot_with_scattered_partitions_makes_one_sorted_file_for_each(db, new_pipeline):
    db.execute(
        "CREATE TABLE t (id uuid PRIMARY KEY, day date, n int)",
        db.fill("t", "gen_random_uuid(), DATE '2024-01-01' + n % 300, n", 30_000),
    )
    pipeline = new_pipeline(db, "iceberg", chunk=1000)
    table = f"{db.namespace}.t"
    pipeline.sinks[0] |= {"partition.key": f"{table}:day", "sort.key": f"{table}:n", "commit.interval": "1h"}
    pipeline.catch_up()

    files = [task.file.file_path.removeprefix("file:") for task in pipeline.iceberg("t").scan().plan_files()]
    assert len(files) == 300 and len(history(pipeline.iceberg("t"))) == 1
    for file in files:
        assert all(left < right for left, right in pairwise(pyarrow.parquet.read_table(file)["n"].to_pylist()))

    db.execute("UPDATE t SET n = -n WHERE n % 7 = 0", "DELETE FROM t WHERE n % 11 = 0")
    pipeline.catch_up()
    assert pipeline.report("verify")["different"] == 0


def test_files_go_to_the_folders_that_a_tables_properties_name(db, new_pipeline, tmp_path):
    create_tables(db, 1)
    pipeline = new_pipeline(db, "iceberg")
    for kind in "data", "metadata":
        pipeline.sinks[0][f"table.properties.write.{kind}.path"] = f"file://{tmp_path}/other-{kind}"
    pipeline.catch_up()
    db.execute("UPDATE t0 SET a = 'new'")
    pipeline.catch_up()

    pipeline.assert_iceberg_is_current("t0")
    assert list(tmp_path.glob("other-data/*.parquet")) and list(tmp_path.glob("other-metadata/*.avro"))
    assert not list(pipeline.warehouse.rglob("*.parquet")) + list(pipeline.warehouse.rglob("*.avro"))


def test_the_status_file_holds_only_the_tables_that_change_and_status_shows_them_all(db, new_pipeline):
    create_tables(db, 150)
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    run = pipeline.start().until_started()

    def changes():
        return {name: table["changes"] for name, table in pipeline.report("status")["tables"].items()}

    expected = {f"{db.namespace}.t{n}": 0 for n in range(150)}
    run.until(lambda: changes() == expected, "every table to show")
    db.execute("INSERT INTO t7 VALUES (2)")
    expected[f"{db.namespace}.t7"] = 1
    run.until(lambda: changes() == expected, "the change to show")
    assert (pipeline.state / "status.json").stat().st_size < 3000

    db.execute("DROP TABLE t9")
    del expected[f"{db.namespace}.t9"]
    run.until(lambda: changes() == expected, "the dropped table to go")
