"""The SQL sinks as an operator meets them: rights, other writers, losses, schema changes, savepoints and shards."""

import json
import re
import shutil
import signal

import pytest

from support.kinds import between
from support.outcomes import assert_verified
from support.pipeline import command, crash_at

EACH_SINK = between("postgres>postgres", "postgres>mysql", "postgres>mariadb")
ALIKE = between("postgres>postgres", "mysql>mysql", "mariadb>mariadb")


@pytest.fixture
def pipeline(db, replica, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, n", 20))
    return new_pipeline(db, replica.block())


def as_administrator(replica, statement):
    with replica.server.connect(replica.user if replica.type == "postgres" else None) as connection:
        connection.cursor().execute(statement)


@EACH_SINK
def test_validate_changes_nothing_and_prints_the_grants_that_let_a_run_succeed(db, replica, pipeline):
    if replica.type == "postgres":
        replica.execute("CREATE TABLE t (id serial PRIMARY KEY, n int)")
        as_administrator(
            replica, f"REASSIGN OWNED BY {replica.user} TO postgres; REVOKE TEMP ON DATABASE {replica.user} FROM PUBLIC"
        )
    else:
        as_administrator(replica, f"REVOKE ALL PRIVILEGES, GRANT OPTION FROM {replica.user}")
    result = pipeline.command("validate", "--connect")
    grants = re.findall(r"GRANT .*;", result.stdout)
    assert (result.returncode, bool(grants)) == (1, True), result.stdout
    for grant in grants:
        as_administrator(replica, grant)

    assert pipeline.command("validate", "--connect").returncode == 0
    dry_run = pipeline.command("run", "--dry-run")
    assert (dry_run.returncode, f"table {db.namespace}.t in" in dry_run.stdout) == (0, True), dry_run.stdout
    assert replica.tables(replica.marker_schema) == []
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 0")
    pipeline.catch_up()
    replica.assert_is_current(db, "t")
    assert re.search(r"\b20\s+0\b", pipeline.command("peek", f"{db.namespace}.t").stdout)


@pytest.mark.parametrize("db", ["postgres", "mysql"], indirect=True)
def test_a_pipeline_that_would_read_its_own_writes_is_refused(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    sink = {key: value for key, value in db.source().items() if key != "tables"} | {"hostname": "localhost"}
    if sink["type"] == "postgres":
        sink["database"] = db.name
    else:
        sink["marker.schema"] = f"{db.name}_markers"
        db.execute(f"GRANT ALL ON {db.name}.* TO {db.name}; GRANT ALL ON {db.name}_markers.* TO {db.name}")
    pipeline = new_pipeline(db, sink)
    pipeline.rules["route"] = {
        "source-table": rf"{db.namespace}.\.*",
        "sink-table": f"{db.namespace}.copy_<>",
        "replace-symbol": "<>",
    }
    assert "would go round for ever" in pipeline.refusal()
    pipeline.source["tables"] = db.pattern("t")
    pipeline.catch_up()
    assert db.rows("copy_t") == [{"id": 1}]


@EACH_SINK
def test_a_frozen_instance_is_fenced_and_its_open_transaction_blocks_nothing(db, replica, pipeline, s3):
    pipeline.keep_state_on(s3)
    pipeline.catch_up()
    pipeline.settings["checkpoint.interval"] = "1h"
    frozen = pipeline.start().until_started()
    db.execute("UPDATE t SET n = -1", db.fill("t", "n + 20, n", 300_000))
    if replica.type == "postgres":
        is_writing = "SELECT count(*) FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND usename = current_user"
    else:
        is_writing = "SELECT count(*) FROM information_schema.innodb_trx WHERE trx_rows_modified > 0"
    frozen.until(lambda: replica.value(is_writing), "an open transaction")
    frozen.process.send_signal(signal.SIGSTOP)
    db.execute("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = current_database()")
    pipeline.catch_up()
    frozen.process.send_signal(signal.SIGCONT)
    assert frozen.wait() == 1, frozen.log
    assert replica.query("SELECT count(*), min(n) FROM t") == [(300_020, -1)]


@EACH_SINK
def test_an_instance_commits_nothing_once_the_fence_has_been_raised(db, replica, pipeline):
    first = pipeline.start().until_started()
    first.until(lambda: replica.count("t") == 20, "the rows")
    replica.execute(f"UPDATE {replica.marker_schema}.markers SET fence = fence + 1, instance = 'another'")
    db.execute("DELETE FROM t")
    assert (first.wait(), "[fenced]" in first.log, replica.count("t")) == (1, True, 20), first.log


@EACH_SINK
@pytest.mark.parametrize("accident", ["DROP TABLE t", "DELETE FROM t"])
def test_a_target_that_has_lost_its_rows_is_not_written_on(db, replica, pipeline, accident):
    pipeline.catch_up()
    replica.execute(accident)
    db.execute("UPDATE t SET n = 0 WHERE id = 1")
    assert "--on-edit copy" in pipeline.refusal()
    pipeline.catch_up("--on-edit", "copy")
    replica.assert_is_current(db, "t")


@EACH_SINK
def test_another_state_or_pipeline_is_refused_until_the_printed_statement_is_run(db, replica, pipeline):
    pipeline.catch_up()
    pipeline.settings["name"] += "b"
    log = pipeline.refusal()
    assert f"pipeline {pipeline.name} writes it" in log
    replica.execute(re.search(r"DELETE FROM .*'", log)[0], "DELETE FROM t")
    pipeline.catch_up()
    replica.assert_is_current(db, "t")

    assert pipeline.command("teardown", "--yes").returncode == 0
    shutil.rmtree(pipeline.state.parent, ignore_errors=True)
    replica.execute(re.search(r"DELETE FROM .*'", pipeline.refusal())[0], "DELETE FROM t")
    pipeline.catch_up()
    replica.assert_is_current(db, "t")


@EACH_SINK
def test_verify_finds_what_someone_has_changed_and_repairs_it(db, replica, pipeline):
    pipeline.catch_up()
    replica.execute("UPDATE t SET n = NULL WHERE id = 1", "DELETE FROM t WHERE id = 2", "INSERT INTO t VALUES (99, 0)")
    [table] = json.loads(pipeline.command("verify", "--repair", "--format", "json").stdout)["tables"]
    assert {(each["key"], each["kind"]) for each in table["differences"]} == {
        ("id=1", "altered"),
        ("id=2", "missing"),
        ("id=99", "extra"),
    }
    pipeline.catch_up()
    replica.assert_is_current(db, "t")


@ALIKE
def test_a_constant_default_a_rename_and_a_swap_of_names_cost_no_read(db, replica, pipeline):
    db.execute("ALTER TABLE t ADD m int", "UPDATE t SET m = -n")
    run = pipeline.start().until_started()
    run.until(lambda: replica.count("t") == 20, "the rows")
    db.execute("ALTER TABLE t ADD kind varchar(9) NOT NULL DEFAULT 'new'", "ALTER TABLE t ADD due int DEFAULT 5")
    db.execute("UPDATE t SET due = NULL WHERE id = 1")
    run.until(lambda: replica.rows("t") == db.rows("t"), "the defaults")
    db.execute("ALTER TABLE t RENAME TO u", "UPDATE u SET n = 0 WHERE id = 2")
    run.until(lambda: replica.tables() == ["u"] and replica.rows("u") == db.rows("u"), "the new name")
    run.stop()
    renames = [("n", "x"), ("m", "n"), ("x", "m")]
    db.execute(*(f"ALTER TABLE u RENAME COLUMN {old} TO {new}" for old, new in renames), "DELETE FROM u WHERE id = 3")
    last = pipeline.catch_up()
    replica.assert_is_current(db, "u")
    assert "again" not in run.log + last.log


@EACH_SINK
def test_readers_keep_the_old_table_until_a_type_that_its_values_do_not_fit_is_whole(db, replica, pipeline):
    db.execute("ALTER TABLE t ADD qty text", "UPDATE t SET qty = CASE WHEN id = 1 THEN 'many' ELSE '7' END")
    pipeline.catch_up()
    before = replica.rows("t")
    db.execute("ALTER TABLE t ALTER qty TYPE int USING length(qty)", "DELETE FROM t WHERE id = 2")
    slow = {"scan.incremental.snapshot.chunk.size": 1, "scan.snapshot.rows-per-second": 2}
    source, pipeline.source = pipeline.source, pipeline.source | slow
    run = pipeline.start("--listen", "0")
    run.until(
        lambda: (
            (stages := replica.stages())
            and replica.value(f"SELECT count(*) > 1 FROM {replica.marker_schema}.{stages[0]}")
        ),
        "staged rows",
    )
    assert replica.rows("t") == before
    assert run.status()["tables"][f"{db.namespace}.t"]["phase"] == "rebuilding"
    run.kill()
    pipeline.source = source
    db.execute("ALTER TABLE t ADD later int", "UPDATE t SET later = 1 WHERE id = 1")
    pipeline.catch_up()
    replica.assert_is_current(db, "t")
    assert not replica.stages()


@between("postgres>postgres", "mysql>mysql")
def test_verify_and_a_dry_run_know_the_columns_after_some_have_come_and_gone(db, replica, pipeline):
    pipeline.catch_up()
    db.execute("ALTER TABLE t ADD a varchar(3), ADD b int", "UPDATE t SET a = 'x', b = id")
    pipeline.catch_up()
    db.execute("ALTER TABLE t DROP n, DROP a", "ALTER TABLE t ADD n date", "UPDATE t SET n = '2031-05-09'")
    pipeline.catch_up()
    assert_verified(pipeline)
    assert "alter table" not in pipeline.command("run", "--dry-run").stdout


@between("mysql>mysql", "postgres>postgres")
def test_a_drop_a_rename_and_an_added_column_that_leave_the_same_names_are_followed(db, replica, pipeline):
    db.execute("ALTER TABLE t ADD b int", "UPDATE t SET b = -id")
    pipeline.catch_up()
    at_once = "ALTER TABLE t DROP n, RENAME COLUMN b TO n, ADD b int"
    db.execute(at_once if replica.type == "mysql" else at_once.replace(", ", "; ALTER TABLE t "))
    db.execute("UPDATE t SET b = 1 WHERE id = 1")
    pipeline.catch_up()
    replica.assert_is_current(db, "t")


def test_a_new_mask_that_would_pass_over_deleted_rows_is_refused(db, replica, pipeline):
    db.log_whole_old_rows("t")
    rule = {"source-table": f"{db.namespace}.t", "converter-after-transform": "SOFT_DELETE"}
    pipeline.rules["transform"] = rule | {"projection": "id, CAST(n AS STRING) AS n"}
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id = 1")
    pipeline.catch_up()
    pipeline.rules["transform"] = rule | {"projection": "id, SHA256(CAST(n AS STRING)) AS n"}
    assert "would keep their values in the computed column n" in pipeline.refusal("--on-edit", "copy")
    pipeline.rules["route"] = {"source-table": f"{db.namespace}.t", "sink-table": f"{db.namespace}.masked"}
    pipeline.catch_up("--on-edit", "copy")
    assert {len(row["n"]) for row in replica.rows("masked")} == {64}


@EACH_SINK
def test_merged_tables_keep_rows_with_equal_keys_apart(db, replica, pipeline):
    pipeline.rules["route"] = {"source-table": rf"{db.namespace}.\.*", "sink-table": f"{db.namespace}.merged"}
    pipeline.settings["acknowledge"] = ["merged-keys"]
    pipeline.catch_up()
    db.execute("CREATE TABLE u (id int PRIMARY KEY, n int)", db.fill("u", "n, 0", 5))
    pipeline.catch_up()
    assert replica.count("merged") == 25
    db.execute("UPDATE u SET n = -1 WHERE id = 1", "TRUNCATE t")
    pipeline.catch_up()
    assert replica.rows("merged") == [row | {"_origin": f"{db.namespace}.u"} for row in db.rows("u")]
    assert_verified(pipeline)


@EACH_SINK
@pytest.mark.parametrize("keeps", [False, True])
def test_a_dropped_partition_costs_its_rows_unless_the_file_keeps_them(db, replica, pipeline, keeps):
    db.execute(
        "CREATE TABLE p (id int, day date, PRIMARY KEY (id, day)) PARTITION BY RANGE (day)",
        "CREATE TABLE p1 PARTITION OF p FOR VALUES FROM ('2031-01-01') TO ('2031-01-11')",
        "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM ('2031-01-11') TO ('2031-02-01')",
        db.fill("p", "n, '2030-12-31'::date + n", 30),
    )
    pipeline.sinks[0]["exclude.schema.changes"] = ["drop.partition"] * keeps
    pipeline.catch_up()
    db.execute("DROP TABLE p1")
    pipeline.catch_up()
    pipeline.resnapshot(f"{db.namespace}.p")
    pipeline.catch_up()
    assert replica.count("p") == (30 if keeps else 20)
    assert_verified(pipeline)


@EACH_SINK
def test_a_dropped_table_is_dropped_only_if_the_file_says_so(db, replica, pipeline):
    db.execute("CREATE TABLE u (id int PRIMARY KEY); CREATE TABLE v (id int PRIMARY KEY); INSERT INTO u VALUES (1)")
    pipeline.catch_up()
    db.execute("DROP TABLE u")
    pipeline.catch_up()
    pipeline.sinks[0]["include.schema.changes"] = ["all", "drop.table"]
    db.execute("INSERT INTO v VALUES (1)", "DROP TABLE v")
    pipeline.catch_up()
    assert (replica.tables(), replica.count("u")) == (["t", "u"], 1)


@EACH_SINK
def test_a_savepoint_goes_on_from_the_marker_and_a_rewind_doubles_no_row(db, replica, pipeline, tmp_path):
    db.execute("CREATE TABLE loose (n int)")
    db.log_whole_old_rows("loose")
    pipeline.catch_up()
    assert pipeline.command("savepoint", "--to", tmp_path / "saved", "--keep-log").returncode == 0
    db.execute("INSERT INTO loose VALUES (1), (1)", "UPDATE t SET n = 0")
    pipeline.catch_up()

    shutil.rmtree(pipeline.state)
    db.execute("INSERT INTO loose VALUES (1)")
    pipeline.catch_up("--from-savepoint", tmp_path / "saved")
    replica.assert_is_current(db, "t", "loose")
    pipeline.catch_up("--from-savepoint", tmp_path / "saved", "--rewind")
    replica.assert_is_current(db, "t", "loose")


@EACH_SINK
def test_shards_take_their_tables_over_from_a_savepoint(db, replica, pipeline, tmp_path):
    names = [f"s{number}" for number in range(5)]
    db.execute(*(f"CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1)" for name in names))
    pipeline.catch_up()
    assert pipeline.command("savepoint", "--to", tmp_path / "saved", "--stop").returncode == 0
    db.execute(*(f"INSERT INTO {name} VALUES (2)" for name in names))
    for shard in "0/2", "1/2":
        pipeline.catch_up("--shard", shard, "--from-savepoint", tmp_path / "saved")
    replica.assert_is_current(db, "t", *names)


@EACH_SINK
def test_it_commits_exactly_once_beside_kafka_and_iceberg(db, replica, new_pipeline):
    db.execute("CREATE TABLE loose (n int)")
    db.log_whole_old_rows("loose")
    pipeline = new_pipeline(db, "kafka", replica.block(), "iceberg")
    pipeline.catch_up()
    for point in "follower-prepared", "follower-stored", "sql-committed", "follower-committed":
        db.execute("INSERT INTO loose VALUES (1), (1)")
        crash_at(pipeline, point, 2)
    pipeline.catch_up()
    assert replica.count("loose") == 8
    assert_verified(pipeline)


@between("postgres>postgres", "postgres>mysql")
def test_a_file_replaces_its_table_on_every_run(db, replica, tmp_path):
    table = {"name": f"{db.namespace}.t", "path": "t.jsonl", "columns": "id INT, doc ROW<a INT, b ARRAY<STRING>>"}
    (tmp_path / "f.yaml").write_text(
        json.dumps({"source": {"type": "file", "tables": [table]}, "sink": replica.block()})
    )
    for number in 1, 2:
        (tmp_path / "t.jsonl").write_text(json.dumps({"id": number, "doc": {"a": 1, "b": ["x"]}}))
        result = command("run", "f.yaml", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    [row] = replica.rows("t")
    assert (row["id"], row["doc"] if replica.type == "postgres" else json.loads(row["doc"])) == (
        2,
        {"a": 1, "b": ["x"]},
    )
