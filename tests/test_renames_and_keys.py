"""A rename, or a row that cannot be found again, never leaves a sink wrong behind a green status."""

import pytest

from support.kinds import on
from support.outcomes import assert_ends_holding_back

on_both = on("postgres", "mysql")


def orders(db, name="orders"):
    db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, n int)", f"INSERT INTO {name} VALUES (1, 0), (2, 0)")


@on_both
def test_a_table_that_is_renamed_out_of_the_file_is_held_back_until_the_file_follows(db, new_pipeline):
    orders(db)
    orders(db, "other")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"] = f"{db.pattern('orders')}, {db.pattern('other')}"
    pipeline.catch_up()
    db.execute("ALTER TABLE orders RENAME TO purchases", "INSERT INTO purchases VALUES (3, 0)")
    assert_ends_holding_back(pipeline, "orders")
    pipeline.source["tables"] = f"{db.pattern('purchases')}, {db.pattern('other')}"
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("purchases")


@on_both
@pytest.mark.parametrize("is_running", [False, True], ids=["stopped", "running"])
def test_a_renamed_table_that_is_routed_as_before_has_each_row_once(db, new_pipeline, is_running):
    orders(db)
    pipeline, name = new_pipeline(db, "iceberg"), db.namespace
    pipeline.rules["route"] = {"source-table": rf"{name}.orders\.*", "sink-table": f"{name}.all", "keys-disjoint": True}
    pipeline.catch_up()
    run = is_running and pipeline.start().until_started()
    db.execute("ALTER TABLE orders RENAME TO orders_v2", "DELETE FROM orders_v2 WHERE id = 1")
    if run:
        run.until_logged(f"copied {name}.orders_v2").stop()
    pipeline.catch_up()
    assert pipeline.iceberg_rows("all") == [{"id": 2, "n": 0}]


def test_tables_that_may_share_keys_are_merged_into_a_topic_only_if_the_file_says_so(db, new_pipeline):
    orders(db, "orders_1")
    orders(db, "orders_2")
    pipeline, name = new_pipeline(db, "kafka"), db.namespace
    pipeline.rules["route"] = {"source-table": rf"{name}.orders_\.*", "sink-table": f"{name}.orders"}
    assert "`primary-keys`" in pipeline.refusal()
    rule = {"projection": r"\*, __table_name__", "primary-keys": "id, __table_name__"}
    pipeline.rules["transform"] = {"source-table": rf"{name}.orders_\.*", **rule}
    pipeline.catch_up()
    assert [table["rows"] for table in pipeline.report("verify")["tables"]] == [4]


def test_a_mask_in_the_wrong_letter_case_stops_the_run_before_any_row(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, 'a@example.com')")
    pipeline = new_pipeline(db, "print")
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", "projection": r"\*, MD5(email) AS Email"}
    assert "letter case" in pipeline.refusal() and pipeline.runs[-1].printed() == []
    pipeline.settings["acknowledge"] = ["unmasked-column"]
    assert [list(change["after"]) for change in pipeline.printed()] == [["id", "email", "Email"]]


@on_both
def test_a_row_with_no_key_is_found_again_beside_a_column_that_differs_in_each_change(db, new_pipeline):
    db.execute("CREATE TABLE t (id int, n int)", "INSERT INTO t VALUES (1, 0), (2, 0), (2, 0)")
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", "projection": r"\*, NOW() AS synced_at"}
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 1 WHERE id = 1", "DELETE FROM t WHERE id = 2")
    pipeline.catch_up()
    assert [(row["id"], row["n"]) for row in pipeline.iceberg_rows("t")] == [(1, 1)]


@pytest.mark.parametrize(
    "rules",
    [
        {"transform": {"projection": r"\*, UUID() AS k", "primary-keys": "k"}},
        {"window": {"name": "w", "type": "global", "group-by": "UUID() AS k", "aggregate": "COUNT(*) AS c"}},
    ],
    ids=["key", "group"],
)
def test_a_change_that_cannot_find_its_old_row_fails_and_inserts_do_not(db, new_pipeline, rules):
    orders(db)
    db.log_whole_old_rows("orders")
    pipeline = new_pipeline(db, "print")
    pipeline.rules = {kind: rule | {"source-table": f"{db.namespace}.orders"} for kind, rule in rules.items()}
    pipeline.catch_up()
    db.execute("INSERT INTO orders VALUES (3, 0)")
    assert len(pipeline.printed()) == 1
    db.execute("DELETE FROM orders WHERE id = 1")
    assert "cannot find its old row" in pipeline.refusal()
