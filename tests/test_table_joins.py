"""A table join and a `top` equal the same query on the source, whatever happens there."""

import random
import re
from collections import Counter

import pytest

from support.kafka import produce, read_topic
from support.kinds import on
from support.pipeline import crash_at, in_order
from warehouse import open_catalog

ORDERS = "o.id AS id, o.amount AS amount, c.name AS name"
# Each step, with the query that it must equal.
STEPS = {
    "enriched": (
        {"type": "left", "key": "customer = id", "projection": ORDERS},
        "SELECT o.id, amount, name FROM orders o LEFT JOIN customers c ON customer = c.id",
    ),
    "affordable": (
        {"key": "region", "on": "amount < credit", "projection": f"{ORDERS}, c.id AS buyer"},
        "SELECT o.id, amount, name, c.id AS buyer FROM orders o JOIN customers c USING (region) WHERE amount < credit",
    ),
    "everyone": (
        {"type": "full", "key": "customer = id", "projection": f"{ORDERS}, _key"},
        "SELECT o.id, amount, name FROM orders o LEFT JOIN customers c ON customer = c.id UNION ALL "
        "SELECT NULL, NULL, name FROM customers c WHERE NOT EXISTS (SELECT 1 FROM orders WHERE customer = c.id)",
    ),
    "referrals": (
        {"left": "customers AS c", "right": "customers AS r", "key": "c.region = r.id", "projection": "c.id, r.name"},
        "SELECT c.id, r.name FROM customers c JOIN customers r ON c.region = r.id",
    ),
    "noted": (
        {"left": "enriched", "right": "notes", "key": "id = about", "projection": "id, name, note"},
        "SELECT o.id, name, note FROM orders o LEFT JOIN customers c ON customer = c.id JOIN notes ON about = o.id",
    ),
}
BEST = (
    "SELECT id, name, place FROM (SELECT o.id, name, ROW_NUMBER() OVER (PARTITION BY name ORDER BY amount DESC, o.id) "
    "AS place FROM orders o JOIN customers c ON customer = c.id) ranked WHERE place <= 2"
)


def shop(db, new_pipeline, *names, sinks=("iceberg",)):
    """Only `notes`, which has no key, logs whole old rows."""
    db.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, name varchar(20), region int, credit int)",
        "CREATE TABLE orders (id int PRIMARY KEY, customer int, region int, amount int NOT NULL)",
        "CREATE TABLE notes (about int, note int)",
    )
    db.log_whole_old_rows("notes")
    db.execute(
        db.fill("customers", "n, CONCAT('c', n), n % 4, n * 3", 12),
        db.fill("orders", "n, n % 15, n % 5, n % 40", 120),
        db.fill("notes", "n % 20, n % 2", 60),
    )
    pipeline = new_pipeline(db, *sinks, chunk=25)
    joins = [{"name": name, "left": "orders AS o", "right": "customers AS c"} | STEPS[name][0] for name in names]
    pipeline.rules["join"] = [
        join | {key: f"{db.namespace}.{join[key]}" for key in ("name", "left", "right")} for join in joins
    ]
    pipeline.settings["acknowledge"] = "unbounded-state"
    for sink in pipeline.sinks:
        sink["tables"] = rf"{db.namespace}.\.*"
    return pipeline


def assert_equal(pipeline, name, query):
    db = pipeline.database
    db.execute(f"CREATE VIEW expected AS {query}")
    expected = db.rows("expected")
    db.execute("DROP VIEW expected")
    found = [{key: value for key, value in row.items() if key != "_key"} for row in pipeline.iceberg_rows(name)]
    assert in_order(found) == expected, name


def write(db, dice):
    order, customer, number = dice.randrange(140), dice.randrange(16), dice.randrange(40)
    statements = [
        f"UPDATE orders SET amount = {number} WHERE id = {order}",
        f"UPDATE orders SET customer = {dice.choice([customer, 'NULL'])}, region = {number % 5} WHERE id = {order}",
        f"UPDATE customers SET name = 'c{number}', credit = {number} WHERE id = {customer}",
        f"UPDATE customers SET region = {number % 6} WHERE id = {customer}",
        f"DELETE FROM orders WHERE id = {order}; INSERT INTO orders VALUES ({order}, {customer}, 1, {number})",
        f"DELETE FROM customers WHERE id = {customer}; UPDATE customers SET id = {customer} WHERE id = {number % 16}",
        f"DELETE FROM customers WHERE id = {customer}; INSERT INTO customers VALUES ({customer}, 'new', 2, {number})",
        f"DELETE FROM orders WHERE id = {order}",
        f"UPDATE notes SET about = {order} WHERE about = {number % 20} AND note = 1",
    ]
    db.execute(*dice.choice(statements).split("; "))


@on("postgres", "mysql")
def test_every_kind_equals_its_query_under_writes_and_kills(db, new_pipeline):
    pipeline, dice = shop(db, new_pipeline, *STEPS), random.Random(1)
    pipeline.rules["top"] = {
        "name": f"{db.namespace}.best",
        "source-table": f"{db.namespace}.enriched",
        "group-by": "name",
        "order-by": "amount DESC",
        "limit": 2,
        "filter": "name IS NOT NULL",
        "projection": "id, name, rank AS place",
    }
    for statement in None, "TRUNCATE customers", "TRUNCATE notes":
        run = pipeline.start().until_started()
        for count in range(120):
            db.execute(statement) if statement and count == 10 else write(db, dice)
        run.kill()
    db.execute(db.fill("notes", "n, 1", 30))
    pipeline.catch_up()
    for name, (_, query) in STEPS.items():
        assert_equal(pipeline, name, query)
    assert_equal(pipeline, "best", BEST)
    assert {table["skipped"] for table in pipeline.report("verify")["tables"]} == {None}
    assert set(pipeline.report("status")["state_bytes"]) == {f"{db.namespace}.{name}" for name in [*STEPS, "best"]}


def operations(pipeline, kafka):
    return Counter(
        record.value["op"] for record in read_topic(kafka, f"{pipeline.database.namespace}.enriched") if record.value
    )


def test_verify_finds_and_repairs_results_that_differ(db, new_pipeline, kafka):
    pipeline, prefix = shop(db, new_pipeline, "enriched", sinks=("kafka", "iceberg")), f"{db.namespace}."
    totals = {"source-table": prefix + "enriched", "type": "global", "aggregate": "SUM(amount) AS total"}
    totals["group-by"] = "COALESCE(name, '') AS who"
    pipeline.rules["window"] = [totals | {"name": prefix + "totals"}, totals | {"name": prefix + "lately", "ttl": "1d"}]
    pipeline.catch_up()
    compared = {
        (table["table"], table["rows"]) for table in pipeline.report("verify")["tables"] if not table["skipped"]
    }
    counts = {"orders": 120, "customers": 12, "notes": 60, "enriched": 120, "totals": 13}
    assert compared == {(prefix + name, rows) for name, rows in counts.items()}

    with open_catalog(pipeline.warehouse) as catalog:
        catalog.load_table((db.namespace, "enriched")).delete("id = 7")
    record = read_topic(kafka, prefix + "totals")[0].value | {"after": {"who": "nobody", "total": 1}}
    produce(kafka, prefix + "totals", [(b'{"who":"nobody"}', record)])
    result = pipeline.command("verify")
    assert (result.returncode, re.findall(r"(?m)^  (\w+) +(.*)", result.stdout)) == (
        1,
        [("missing", "id=7"), ("extra", "who=nobody")],
    )
    assert pipeline.command("verify", "--repair").returncode == 0
    pipeline.catch_up()
    assert pipeline.report("verify")["different"] == 0


def test_a_topic_gets_one_record_for_each_change_of_a_joined_row(db, new_pipeline, kafka):
    pipeline = shop(db, new_pipeline, "enriched", sinks=("kafka", "iceberg"))
    crash_at(pipeline, "stored", 2)
    pipeline.catch_up()
    assert operations(pipeline, kafka) == {"c": 120}

    db.execute(
        "UPDATE orders SET customer = 2 WHERE id = 1",
        "UPDATE customers SET credit = 0",
        "INSERT INTO orders VALUES (200, 50, 0, 0); INSERT INTO customers VALUES (50, 'late', 0, 0)",
        "DELETE FROM customers WHERE id = 3",
    )
    pipeline.catch_up()
    assert operations(pipeline, kafka) == {"c": 121, "u": 1 + 8}

    # This rewrites the table, logs none of its rows, and changes one name.
    db.execute("ALTER TABLE customers ALTER name TYPE text USING CASE WHEN id = 4 THEN 'four' ELSE name END")
    pipeline.catch_up()
    assert operations(pipeline, kafka) == {"c": 121, "u": 1 + 8 + 8}
    assert_equal(pipeline, "enriched", STEPS["enriched"][1])


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TABLE customers ADD vip boolean DEFAULT true; ALTER TABLE orders DROP region",
        "ALTER TABLE orders ALTER amount TYPE text",
        "ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD PRIMARY KEY (id, amount)",
    ],
    ids=["columns", "type", "key"],
)
def test_a_join_follows_a_migration(db, new_pipeline, migration):
    pipeline = shop(db, new_pipeline, "enriched")
    pipeline.rules["join"][0]["projection"] = r"\* EXCEPT (c_id, c_region)" if "vip" not in migration else r"\*"
    pipeline.catch_up()
    db.execute(migration, "UPDATE orders SET customer = 5 WHERE id < 9", "DELETE FROM customers WHERE id = 6")
    pipeline.catch_up()
    rows = {row["o_id"]: row for row in pipeline.iceberg_rows("enriched")}
    customers = {row["id"]: row for row in db.rows("customers")}
    expected = {
        order["id"]: (order["amount"], *(customers.get(order["customer"], {}).get(key) for key in ("name", "vip")))
        for order in db.rows("orders")
    }
    assert {id: (row["amount"], row["name"], row.get("vip")) for id, row in rows.items()} == expected


@on("postgres", "mysql")
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_step_reads_the_columns_of_a_migration_that_ran_while_it_was_stopped(db, new_pipeline, is_killed):
    pipeline = shop(db, new_pipeline, "enriched")
    top = {"name": f"{db.namespace}.best", "source-table": f"{db.namespace}.enriched", "limit": 3}
    pipeline.rules["top"] = top | {"order-by": "name, id", "projection": "id, name, rank AS place"}
    pipeline.catch_up()
    db.execute(
        "UPDATE orders SET amount = 7 WHERE id < 30",
        "ALTER TABLE customers RENAME COLUMN name TO title",
        "UPDATE customers SET title = 'a' WHERE id = 3",
        "ALTER TABLE orders ADD rebate int",
        "UPDATE orders SET rebate = id WHERE id < 50",
    )
    pipeline.rules["join"][0]["projection"] = "o.id AS id, rebate, title"
    pipeline.rules["top"] = top | {"order-by": "rebate DESC", "projection": "id, title, rank AS place"}
    if is_killed:
        crash_at(pipeline, "committed", 1, "--on-edit", "copy")
    pipeline.catch_up("--on-edit", "copy")
    joined = "FROM orders o LEFT JOIN customers c ON customer = c.id"
    assert_equal(pipeline, "enriched", f"SELECT o.id, rebate, title {joined}")
    assert_equal(pipeline, "best", f"SELECT o.id, title, 50 - o.id AS place {joined} WHERE rebate > 46")

    db.execute("ALTER TABLE orders DROP rebate", "UPDATE orders SET amount = 8")
    assert "unknown column `rebate`" in pipeline.refusal()


def test_numbers_of_any_size_and_padded_text_compare_as_in_the_source(db, new_pipeline):
    db.execute(
        "CREATE TYPE mood AS ENUM ('sad', 'glad')",
        "CREATE TABLE a (id int PRIMARY KEY, free numeric, cents numeric(10, 2), code bpchar, mood mood)",
        "CREATE TABLE b (id int PRIMARY KEY, free numeric, whole numeric(38, 0))",
        "INSERT INTO a VALUES (1, 9, 1.4, 'x'), (2, 100, 0.6, 'x  '), (3, 20.0, 1, 'y'), (4, -3.5, 2, 'y')",
        "INSERT INTO b VALUES (1, 20, 1), (2, 9.00, 2), (3, 'NaN', 0)",
    )
    pipeline, ids = new_pipeline(db, "iceberg"), "a.id AS x, b.id AS y"
    joins = {
        "by_free": ({"key": "free"}, "a.free = b.free"),
        "by_cents": ({"key": "cents = whole"}, "cents = whole"),
        "below": ({"key": "a.id * 0 = b.id * 0", "on": "a.free <= b.free"}, "a.free <= b.free"),
        "above": ({"key": "a.id * 0 = b.id * 0", "on": "cents > whole"}, "cents > whole"),
    }
    a, b = f"{db.namespace}.a", f"{db.namespace}.b"
    pipeline.rules["join"] = [
        {"name": f"{db.namespace}.{name}", "left": a, "right": b, "projection": ids} | keys
        for name, (keys, _) in joins.items()
    ]
    top = {"name": f"{db.namespace}.best", "source-table": a, "group-by": "code", "limit": 1}
    pipeline.rules["top"] = top | {"order-by": "mood"}
    assert "the source orders in another way" in pipeline.refusal()
    pipeline.rules["top"] = top | {"order-by": "free DESC", "projection": "code, id, rank AS place"}
    window = {"name": f"{db.namespace}.most", "source-table": a, "type": "global", "group-by": "id"}
    pipeline.rules["window"] = window | {"aggregate": "MAX(free) AS most"}
    assert "CAST it to a DECIMAL" in pipeline.refusal()
    pipeline.rules["window"] = window | {"aggregate": "MAX(CAST(free AS DECIMAL(9, 1))) AS most"}
    db.log_whole_old_rows("a")

    pipeline.catch_up()
    for name, (_, condition) in joins.items():
        assert_equal(pipeline, name, f"SELECT {ids} FROM a JOIN b ON {condition}")
    assert_equal(pipeline, "best", "SELECT RTRIM(code) AS code, id, 1 AS place FROM a WHERE id IN (2, 3)")


def test_equal_numbers_in_text_are_one_group_and_an_enum_is_not_ordered_as_text(db, new_pipeline):
    db.execute(
        "CREATE TYPE mood AS ENUM ('sad', 'glad')",
        "CREATE TABLE a (id int PRIMARY KEY, free numeric, mood mood, took interval)",
        "INSERT INTO a SELECT n, free, 'sad' FROM unnest('{1,1.0,10,1.50,1.5}'::numeric[]) WITH ORDINALITY v(free, n)",
    )
    db.log_whole_old_rows("a")
    pipeline = new_pipeline(db, "iceberg")
    window = {"name": f"{db.namespace}.w", "source-table": f"{db.namespace}.a", "type": "global", "group-by": "free"}
    for aggregate in "MAX(mood)", "COUNT(*) FILTER (WHERE mood > 'glad')", "COUNT(*) FILTER (WHERE took < '9 days')":
        pipeline.rules["window"] = window | {"aggregate": f"{aggregate} AS n"}
        assert "CONCAT(value, '') for the order of its text" in pipeline.refusal()
    pipeline.rules["window"] = window | {"aggregate": "COUNT(*) FILTER (WHERE CONCAT(mood, '') > 'glad') AS n"}
    pipeline.catch_up()
    db.execute("DELETE FROM a WHERE id = 4")
    pipeline.catch_up()
    assert {row["free"]: row["n"] for row in pipeline.iceberg_rows("w")} == {"1": 2, "10": 1, "1.5": 1}


def test_a_lookup_by_arrival_waits_for_the_right_table_and_is_never_revised(db, new_pipeline):
    pipeline = shop(db, new_pipeline, "enriched")
    pipeline.rules["join"][0]["as-of"] = "arrival"
    db.execute("INSERT INTO customers SELECT n, 'c' || n FROM generate_series(100, 900) n")
    db.execute("UPDATE orders SET customer = 900 WHERE id = 1")
    pipeline.catch_up()
    assert_equal(pipeline, "enriched", STEPS["enriched"][1])

    db.execute(
        "UPDATE customers SET name = 'renamed'",
        "UPDATE orders SET amount = 99 WHERE id = 2",
        "DELETE FROM orders WHERE id > 2",
    )
    pipeline.catch_up()
    expected = [{"id": 1, "amount": 1, "name": "c900"}, {"id": 2, "amount": 99, "name": "renamed"}]
    assert pipeline.iceberg_rows("enriched") == in_order(expected)
