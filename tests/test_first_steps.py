"""The dry run, and the examples on real servers."""

import json
import shutil
from decimal import Decimal

import pytest

from servers import ROOT, Kafka
from support.kafka import QUICK_JVM, create_topic, produce, read_topic
from support.kafka import topics as topic_names
from support.kinds import new_server
from support.pipeline import command
from support.shop import create_shop
from warehouse import read_rows


def test_a_dry_run_needs_only_a_reader_and_leaves_nothing(db, new_pipeline, kafka, tmp_path):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, email text)",
        "INSERT INTO t SELECT n, 'secret' FROM generate_series(1, 500) n",
        "ANALYZE t",
        f"CREATE ROLE {db.name} LOGIN PASSWORD 'x'",
        f"ALTER ROLE {db.name} SET default_transaction_read_only = on",
        f"GRANT USAGE ON SCHEMA {db.name} TO {db.name}; GRANT SELECT ON t TO {db.name}",
    )
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.source |= {"username": db.name, "password": "x"}
    pipeline.rules["transform"] = {"source-table": f"{db.name}.t", "projection": "id, CHAR_LENGTH(email) AS size"}
    text = pipeline.command("run", "--dry-run")
    assert text.returncode == 0, text.stderr
    for words in "about 500 rows", "id INT, size INT; key id", '{"id":1,"size":6}', "slot", "publication", "topic":
        assert words in text.stdout
    assert ("secret" in text.stdout + text.stderr, "a real run would stop here" in text.stderr) == (False, True)
    report = json.loads(pipeline.command("run", "--dry-run", "--format", "json").stdout)
    assert [(table["sink"], len(table["sample"])) for table in report["outputs"]] == [("kafka", 3), ("iceberg", 3)]
    pipeline.source = db.source()
    assert pipeline.command("run", "--dry-run").returncode == 0
    assert (db.slot("slot_name"), db.value("SELECT count(*) FROM pg_publication")) == (None, 0)
    assert [name for name in topic_names(kafka) if db.name in name] == []
    assert list(tmp_path.iterdir()) == [pipeline.file]


@pytest.mark.heavy
def test_the_examples_with_windows_and_transforms_run(cleanup, tmp_path):
    kafka, server = cleanup.enter_context(Kafka({}, QUICK_JVM)), cleanup.enter_context(new_server("postgres", {}))
    folder = shutil.copytree(
        ROOT / "pipelines", tmp_path / "pipelines", ignore=shutil.ignore_patterns(".*", "warehouse")
    )
    environment = {
        "KAFKA_BROKERS": kafka.address,
        "PGHOST": "127.0.0.1",
        "PGPORT": str(server.port),
        "PGPASSWORD": "cdc",
    }

    def run(name, *more):
        result = command("run", folder / f"{name}.yaml", "--until-caught-up", *more, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def order(number, clock):
        return {"id": number, "card": "C-1", "country": "it", "amount": 10, "placed_at": f"2026-03-01 {clock}"}

    def rows(topic):
        return [record.value.get("after", record.value) for record in read_topic(kafka, topic)]

    for topic, partitions in ("orders", 3), ("payments", 1), ("purchases", 1):
        create_topic(kafka, topic, partitions)
    produce(kafka, "orders", [order(number, f"10:0{number}:00") for number in range(1, 8)])
    assert '"orders":6' in run("card-fraud", "--dry-run")
    run("card-fraud")
    assert [(row["orders"], row["window_end"]) for row in rows("card_alerts")] == [(6, "2026-03-01 10:10:00")]
    for partition in range(3):
        produce(kafka, "orders", [order(10 + partition, "10:10:05")], partition)
    run("card-fraud")
    produce(kafka, "orders", [order(20, "10:08:40")])
    run("card-fraud")
    assert ([row["id"] for row in rows("late_orders")], len(rows("card_alerts"))) == ([20], 1)

    printed = [json.loads(line)["after"] for line in run("sales-dashboard").splitlines()]
    assert max(row.get("revenue", 0) for row in printed) == 50
    assert {row["country"] for row in printed if "country" in row} == {"IT"}

    produce(kafka, "purchases", [{"user_id": 7, "amount": amount, "epoch_ms": 1772359260000} for amount in (5, 2.5)])
    run("user-spend")
    assert [row["spend"] for row in rows("user_spend")] == [5, Decimal("7.5")]
    assert [row["spend"] for row in read_rows(folder / "warehouse/user-spend", "default", "user_spend")] == [7.5]

    payments = [(2, "10:17:00"), (3, "10:18:01"), (0, "10:21:00")]
    produce(kafka, "payments", [{"id": 1, "order_id": n, "paid_at": f"2026-03-01 {clock}"} for n, clock in payments])
    for partition in range(3):
        produce(kafka, "orders", [order(30 + partition, "10:20:00")], partition)
    run("unpaid-orders")
    assert sorted(row["order_id"] for row in rows("unpaid_orders")) == [1, 3, 4]

    with create_shop(server) as shop:
        shop.execute("ALTER TABLE orders REPLICA IDENTITY FULL; ALTER TABLE customers REPLICA IDENTITY FULL")
        run("daily-revenue")
        shop.execute("UPDATE orders SET status = 'refunded' WHERE id % 100 = 0")
        run("daily-revenue")
        revenue = "sum(amount) FILTER (WHERE status <> 'refunded')"
        days = shop.execute(
            f"SELECT date_trunc('day', placed_at, 'Europe/Rome'), count(*), {revenue} FROM orders GROUP BY 1"
        )
        found = read_rows(folder / "warehouse/daily-revenue", "default", "daily_revenue")
        assert sorted((row["window_start"], row["orders"], row["revenue"]) for row in found) == sorted(days.fetchall())
    assert command("schema", folder / "daily-revenue.yaml", env=environment).returncode == 0
    assert (folder / "daily-revenue.schema.json").read_text() == (
        ROOT / "pipelines/daily-revenue.schema.json"
    ).read_text()
    run("masked-customers")
    assert len(read_rows(folder / "warehouse/masked-customers", "europe", "customers")) == 2000
