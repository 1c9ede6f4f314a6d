"""A list of sources is delivered under one checkpoint, and each source goes on without the others."""

import json
import random
import signal
import time

import pytest

from servers import Kafka
from support.kafka import QUICK_JVM, read_topic, replay
from support.kafka import topics as topic_names
from support.pipeline import command, crash_at, final_rows, in_order
from support.proxy import Proxy
from support.topics import Topics, at

COUNTER = "CREATE TABLE {} (id int PRIMARY KEY, version int NOT NULL)"


def named(name, database, **more):
    return {"name": name} | database.source() | more


def with_counters(db, table="t", rows=50):
    db.execute(COUNTER.format(table), db.fill(table, "n, 0", rows))
    return db


def printed_rows(pipeline, table):
    """All that the runs so far have left in a table."""
    return final_rows([change for run in pipeline.runs for change in run.printed()], table)


@pytest.fixture
def priced(new_database, new_pipeline, topics):
    """Clicks from a topic, each with the price that a database has when it comes. Both sources have another table."""

    def make(settings=None):
        db = with_counters(new_database("postgres", settings), "others", 1)
        db.execute("CREATE TABLE prices (sku int PRIMARY KEY, price int)", "INSERT INTO prices VALUES (1, 10)")
        topics.declare("clicks", "id INT, sku INT")
        topics.declare("views", "id INT")
        pipeline = new_pipeline(db, "print")
        pipeline.source = [named("shop", db), named("web", topics)]
        join = {"name": "priced", "left": "clicks", "right": f"{db.namespace}.prices", "key": "sku"}
        pipeline.rules["join"] = join | {"as-of": "arrival", "projection": "id, price"}
        return pipeline

    return make


def test_two_databases_and_a_topic_are_delivered_once_through_crashes(new_database, new_pipeline, kafka, topics):
    shop, crm = with_counters(new_database("postgres")), with_counters(new_database("mysql"), "u")
    for db in shop, crm:
        db.execute("CREATE TABLE log (entry int)", db.fill("log", "n % 7", 300))
        db.log_whole_old_rows("log")
    topics.declare("events", "id INT", partitions=2)
    pipeline = new_pipeline(shop, "kafka", "iceberg")
    chunks = {"scan.incremental.snapshot.chunk.size": 10}
    web = named("web", topics, **{"table-id.prefix": topics.name})
    pipeline.source = [named("shop", shop, **chunks), named("crm", crm, **chunks), web]
    both = {"name": f"{shop.namespace}.both", "left": f"{shop.namespace}.t", "right": f"{crm.namespace}.u"}
    pipeline.rules["join"] = both | {"key": "id", "projection": "t.id AS id, t.version AS a, u.version AS b"}
    for sink in pipeline.sinks:
        sink["tables"] = r"\.*.\.*"

    dice, sent = random.Random(1), []
    for point in ["prepared", "stored", "decided", "committed"] * 2:
        for db, table in (shop, "t"), (crm, "u"):
            db.execute(f"UPDATE {table} SET version = version + 1 WHERE id % 5 = {dice.randrange(5)}")
            db.execute(f"INSERT INTO log VALUES ({dice.randrange(9)})")
        sent += (events := [{"id": len(sent) + number} for number in range(5)])
        topics.send("events", *events, partition=dice.randrange(2))
        crash_at(pipeline, point, 2)
    pipeline.catch_up()

    versions = {row["id"]: row["version"] for row in crm.rows("u")}
    expected = {
        (shop.namespace, "t"): shop.rows("t"),
        (shop.namespace, "log"): shop.rows("log"),
        (crm.namespace, "u"): crm.rows("u"),
        (crm.namespace, "log"): crm.rows("log"),
        (topics.name, "events"): sent,
        (shop.namespace, "both"): [
            {"id": row["id"], "a": row["version"], "b": versions[row["id"]]} for row in shop.rows("t")
        ],
    }
    for table, rows in expected.items():
        assert replay(read_topic(kafka, ".".join(table))) == in_order(rows), table
        assert pipeline.iceberg_table(*table) == in_order(rows), table

    run = pipeline.start().until_started()
    crm.execute("UPDATE u SET version = version + 1")
    verdicts = {(table["sink"], table["table"]): table for table in pipeline.report("verify")["tables"]}
    assert verdicts["iceberg", both["name"]]["rows"] == 50
    assert [table for (_, table), verdict in verdicts.items() if verdict["skipped"]] == [f"{topics.name}.events"] * 2
    run.stop()


def test_a_source_that_is_down_holds_up_only_the_rows_that_look_into_it(priced, topics):
    pipeline = priced({})
    db = pipeline.database
    topics.send("clicks", {"id": 1, "sku": 1})
    pipeline.catch_up()
    db.execute("UPDATE prices SET price = 20", "UPDATE others SET version = 1")
    db.server.stop()
    topics.send("clicks", {"id": 2, "sku": 1})

    run = pipeline.start("--listen", "127.0.0.1:0").until_logged("the other sources go on")
    topics.send("views", {"id": 1})
    run.until(lambda: printed_rows(pipeline, "views"), "the other topic to flow")
    sources = run.until(lambda: (found := run.status().get("sources")) and found["shop"]["error"] and found)
    assert sources["web"]["waits_for"] == "shop"
    assert f'pipeline_source_up{{pipeline="{pipeline.name}",source="shop"}} 0' in run.get("/metrics")[1]
    assert pipeline.command("validate", "--connect").returncode == 1
    assert pipeline.command("status", "--max-lag", "1ms").returncode == 1

    db.server.start()
    run.until(lambda: len(printed_rows(pipeline, "priced")) == 2, "the click that has waited")
    assert printed_rows(pipeline, "priced") == [{"id": 1, "price": 10}, {"id": 2, "price": 20}]

    printed_at = time.time()
    run.until(lambda: run.status()["delivered_until"] > printed_at, "a commit, since `print` repeats what has none")
    db.server.stop(signal.SIGINT)
    run.until_logged("the other sources go on", 2)
    topics.send("views", {"id": 2})
    run.until(lambda: len(printed_rows(pipeline, "views")) == 2, "the other topic to flow again")
    run.stop()
    db.server.start()
    db.execute("UPDATE others SET version = 2")
    assert [change["after"] for change in pipeline.printed()] == [{"id": 1, "version": 2}]


@pytest.mark.heavy
def test_a_database_flows_while_the_brokers_are_down(db, new_pipeline):
    with_counters(db, rows=1)
    with Kafka({}, QUICK_JVM) as kafka:
        topics = Topics(kafka)
        topics.declare("events", "id INT")
        topics.send("events", {"id": 1})
        pipeline = new_pipeline(db, "iceberg")
        pipeline.source = [named("web", topics, **{"table-id.prefix": "web"}), named("shop", db)]
        run = pipeline.start().until_started()
        run.until(lambda: pipeline.iceberg_table("web", "events"), "the first event")

        kafka.stop(signal.SIGKILL)
        run.until_logged("the other sources go on")
        db.execute("UPDATE t SET version = 1")
        run.until(lambda: pipeline.iceberg_is_current("t"), "the database to flow")
        kafka.start()
        topics.send("events", {"id": 2})
        run.until(lambda: pipeline.iceberg_table("web", "events") == [{"id": 1}, {"id": 2}], "the topic to follow")
        run.stop()


def test_debeziums_records_name_the_source_of_their_table(new_database, new_pipeline, kafka):
    shop, crm = with_counters(new_database()), with_counters(new_database("mysql"))
    pipeline = new_pipeline(shop, "kafka")
    pipeline.source = [named("shop", shop), named("crm", crm)]
    pipeline.sinks[0]["value.format"] = "connect-json"
    pipeline.catch_up()
    for db, connector in (shop, "postgresql"), (crm, "mysql"):
        [topic] = [topic for topic in topic_names(kafka) if topic.endswith(f"{db.namespace}.t")]
        source = read_topic(kafka, topic)[0].value["payload"]["source"]
        assert (source["connector"], source["db"]) == (connector, db.name)


def test_a_window_does_not_close_over_a_source_that_is_down(new_database, new_pipeline, topics):
    db = new_database("postgres", {})
    db.execute("CREATE TABLE orders (id int PRIMARY KEY, at timestamp NOT NULL)")
    topics.declare("payments", "id INT, at TIMESTAMP")
    pipeline = new_pipeline(db, "print")
    orders = f"{db.namespace}.orders"
    pipeline.source = [named("shop", db, **{"append-only-tables": orders}), named("bank", topics)]
    pipeline.rules["watermark"] = {"source-table": f"{orders}, payments", "column": "at", "idle-timeout": "1ms"}
    join = {"name": "paid", "left": orders, "right": "payments", "key": "id", "after": "1m"}
    pipeline.rules["join"] = join | {"projection": "orders.id AS id"}
    pipeline.catch_up()
    db.execute(f"INSERT INTO orders VALUES (1, '{at(0)}')")
    db.server.stop()
    topics.send("payments", {"id": 1, "at": at(0, 30)}, {"id": 2, "at": at(60)})

    run = pipeline.start("--listen", "127.0.0.1:0").until_logged("the other sources go on")

    def has_idle_payments():
        partitions = run.status()["watermarks"].get("payments", {"partitions": []})["partitions"]
        return any(partition["idle"] and partition["time"] for partition in partitions)

    run.until(has_idle_payments, "the payments to count as idle")
    db.server.start()
    run.until(lambda: printed_rows(pipeline, "paid"), "the order to meet its payment")


def test_a_new_copy_of_a_table_does_not_read_the_topic_again_that_is_joined_to_it(priced, topics):
    pipeline = priced()
    topics.send("clicks", {"id": 1, "sku": 1})
    pipeline.catch_up()
    pipeline.database.execute("UPDATE prices SET price = 20")
    pipeline.resnapshot(f"{pipeline.database.namespace}.prices")
    assert pipeline.printed() == []
    topics.send("clicks", {"id": 2, "sku": 1})
    assert [change["after"] for change in pipeline.printed()] == [{"id": 2, "price": 20}]

    pipeline.resnapshot("priced")
    again = [change["after"] for change in pipeline.printed() if change.get("after")]
    assert again == [{"id": 1, "price": 20}, {"id": 2, "price": 20}]

    refusal = pipeline.command("resnapshot", "--skip-log")
    assert refusal.returncode == 2 and "`--source NAME`. The sources are: shop, web" in refusal.stderr
    pipeline.database.execute("UPDATE prices SET price = 30")
    pipeline.resnapshot("--skip-log", "--source", "shop")
    pipeline.catch_up()
    topics.send("clicks", {"id": 3, "sku": 1})
    assert [change["after"] for change in pipeline.printed()] == [{"id": 3, "price": 30}]


def test_a_prefix_keeps_tables_of_one_name_apart_in_rules_and_in_sinks(new_database, new_pipeline):
    europe, asia = new_database(), new_database()
    for db, name in (europe, "Ada"), (asia, "Bo"):
        db.execute("CREATE TABLE public.people (id int PRIMARY KEY, name text)")
        db.execute(f"INSERT INTO public.people VALUES (1, '{name}')")
    pipeline = new_pipeline(europe, "iceberg")
    pipeline.source = [
        named(name, db, tables=rf"{db.name}.public.\.*") for name, db in (("eu", europe), ("asia", asia))
    ]
    assert "set `table-id.prefix: asia` in source asia" in pipeline.refusal()

    pipeline.source[1]["table-id.prefix"] = "asia"
    pipeline.rules["transform"] = [
        {"source-table": "asia.public.people", "projection": "id, name"},
        {"source-table": "public.people", "projection": "id, CHAR_LENGTH(name) AS name"},
    ]
    pipeline.catch_up()
    asia.execute("ALTER TABLE public.people ADD age int", "INSERT INTO public.people VALUES (2, 'Cy', 5)")
    pipeline.catch_up()
    assert pipeline.iceberg_table("public", "people") == [{"id": 1, "name": 3}]
    assert pipeline.iceberg_table("asia.public", "people") == [{"id": 1, "name": "Bo"}, {"id": 2, "name": "Cy"}]

    assert pipeline.command("schema").returncode == 0
    pipeline.rules["transform"][0]["projection"] = "id, nmae"
    assert "did you mean `name`" in pipeline.command("validate").stdout
    pipeline.rules["transform"][0] = {"source-table": "asia_public.people", "projection": "id, name"}
    pipeline.source[1]["table-id.prefix"] = "asia_"
    assert "asia_public.people would lack its earlier rows" in pipeline.refusal()
    pipeline.catch_up("--on-edit", "copy")
    assert len(pipeline.iceberg_table("asia_public", "people")) == 2

    pipeline.source.reverse()
    assert "put the sources back in their order" in pipeline.refusal()
    pipeline.source.reverse()
    assert pipeline.command("teardown", "--yes").returncode == 0
    assert [db.slot("slot_name") for db in (europe, asia)] == [None, None]
    assert not pipeline.state.exists()


def test_a_pipeline_gains_a_source_and_loses_it_again(new_database, new_pipeline, kafka, tmp_path):
    shop, crm = with_counters(new_database()), with_counters(new_database())
    pipeline = new_pipeline(shop, "kafka")
    pipeline.catch_up()
    single = tmp_path / "single.yaml"
    single.write_text(pipeline.file.read_text())

    shop.execute("UPDATE t SET version = 1")
    pipeline.source = [named("shop", shop), named("crm", crm)]
    assert pipeline.command("validate", "--against", single).returncode == 0
    crash_at(pipeline, "prepared", 1)
    pipeline.catch_up()
    for db in shop, crm:
        assert replay(read_topic(kafka, f"{db.namespace}.t")) == db.rows("t")

    pipeline.source[0]["name"] = "store"
    refusal = pipeline.refusal()
    assert "source shop is gone from the file" in refusal
    assert f"{shop.namespace}.t has come from source shop" in refusal

    pipeline.source = shop.source()
    assert "keep `source` a list" in pipeline.refusal()
    pipeline.source = [named("shop", shop)]
    drop = f"SELECT pg_drop_replication_slot('{pipeline.name}_crm');"
    assert drop in pipeline.refusal()
    shop.execute("UPDATE t SET version = 2")
    pipeline.catch_up("--on-edit", "continue")
    crm.execute(drop)
    pipeline.catch_up()
    assert replay(read_topic(kafka, f"{shop.namespace}.t")) == shop.rows("t")
    assert list(pipeline.state.glob("*.crm")) == []


@pytest.mark.parametrize("edit", ["renamed", "put back"])
def test_a_table_that_another_source_has_delivered_is_replaced(edit, new_database, new_pipeline, topics):
    shop, crm = with_counters(new_database(), rows=1), with_counters(new_database("mysql"), rows=3)
    topics.declare("events", "id INT")
    topics.send("events", {"id": 1})
    pipeline = new_pipeline(shop, "iceberg")
    sources = [named("shop", shop), named("crm", crm), named("web", topics, **{"table-id.prefix": "web"})]
    pipeline.source = sources
    pipeline.catch_up()
    crm.execute("DELETE FROM t WHERE id = 2")
    if edit == "renamed":
        sources[1]["name"], sources[2]["name"] = "customers", "site"
    else:
        pipeline.source = sources[:1]
        pipeline.catch_up("--on-edit", "continue")
        pipeline.source = sources

    assert "would read it anew" in pipeline.refusal()
    pipeline.catch_up("--on-edit", "copy")
    assert pipeline.iceberg_table(crm.namespace, "t") == crm.rows("t")
    assert pipeline.iceberg_table("web", "events") == [{"id": 1}]


def test_a_table_that_a_mask_misses_by_its_prefix_is_held_back(new_database, new_pipeline):
    europe, asia = new_database(), new_database()
    for db in europe, asia:
        db.execute("CREATE TABLE public.people (id int PRIMARY KEY, email text)")
        db.execute("INSERT INTO public.people VALUES (1, 'ada@example.com')")
    pipeline = new_pipeline(europe, "print")
    pipeline.source = [named(name, db, tables=f"{db.name}.public.people") for name, db in (("eu", europe), ("a", asia))]
    pipeline.source[0]["table-id.prefix"] = "eu"
    for pattern, outcome in (f"{europe.name}.public.people", "matches none of"), (r"\.*.people", "is held back"):
        pipeline.rules["transform"] = {"source-table": pattern, "projection": "id, SHA256(email) AS email"}
        run = pipeline.start("--until-caught-up")
        assert run.wait() != 0 and outcome in run.log, run.log
        assert "example.com" not in run.out_path.read_text()

    pipeline.rules["transform"]["source-table"] = r"\.+.public.people"
    assert "example.com" not in str(pipeline.printed())
    assert "eu.public.people will be" in pipeline.command("resnapshot", r"eu.public.\.*").stderr


def test_rows_wait_while_the_table_that_they_look_into_is_silent(priced, topics, cleanup):
    pipeline = priced()
    db = pipeline.database
    proxy = cleanup.enter_context(Proxy(db.server.port))
    pipeline.source[0]["port"] = proxy.port
    run = pipeline.start("--listen", "127.0.0.1:0").until_logged("copied", 2)
    run.until(lambda: run.status()["phase"] == "streaming" and not run.status()["sources"]["web"]["waits_for"])

    proxy.flowing.clear()
    db.execute("UPDATE prices SET price = 20")
    run.until(lambda: run.status()["sources"]["web"]["waits_for"], "the silence to be noticed")
    topics.send("clicks", {"id": 1, "sku": 1})
    topics.send("views", {"id": 1})
    run.until(lambda: printed_rows(pipeline, "views"), "the other topic to flow")
    proxy.flowing.set()
    assert run.until(lambda: printed_rows(pipeline, "priced")) == [{"id": 1, "price": 20}]


def test_a_savepoint_on_s3_takes_every_source_back(new_database, new_pipeline, topics, s3, tmp_path):
    shop, crm = with_counters(new_database()), new_database("mysql")
    crm.execute(COUNTER.format("parents"), "INSERT INTO parents VALUES (1, 0), (2, 0)")
    crm.execute(
        "CREATE TABLE kids (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES parents (id) ON DELETE CASCADE)"
    )
    crm.execute("INSERT INTO kids VALUES (1, 1), (2, 2)")
    topics.declare("events", "id INT")
    pipeline = new_pipeline(shop, "iceberg")
    pipeline.source = [named("shop", shop), named("crm", crm), named("web", topics, **{"table-id.prefix": "web"})]
    pipeline.keep_state_on(s3)
    topics.send("events", {"id": 1})
    pipeline.catch_up()
    taken = pipeline.command("savepoint", "--to", tmp_path / "savepoint", "--keep-log")
    assert taken.returncode == 0 and "source shop: slot" in taken.stderr, taken.stderr

    shop.execute("UPDATE t SET version = 1")
    crm.execute("DELETE FROM parents WHERE id = 1")
    topics.send("events", {"id": 2})
    pipeline.catch_up()
    pipeline.catch_up("--from-savepoint", tmp_path / "savepoint", "--rewind")
    pipeline.assert_iceberg_is_current("t")
    assert pipeline.iceberg_table(crm.namespace, "kids") == [{"id": 2, "up": 2}]
    assert pipeline.iceberg_table("web", "events") == [{"id": 1}, {"id": 2}]


def test_a_file_beside_a_topic_is_read_once_and_its_windows_close(new_pipeline, topics, tmp_path):
    (tmp_path / "rates.jsonl").write_text(json.dumps({"sku": 1, "price": 10, "at": at(0)}) + "\n")
    rates = {"name": "rates", "path": "rates.jsonl", "columns": "sku INT, price INT, at TIMESTAMP"}
    topics.declare("clicks", "id INT, sku INT")
    pipeline = new_pipeline(topics, {"type": "print", "tables": "priced, hours"})
    pipeline.source = [named("web", topics), {"name": "files", "type": "file", "tables": [rates]}]
    join = {"name": "priced", "left": "clicks", "right": "rates", "key": "sku", "as-of": "arrival"}
    pipeline.rules = {
        "watermark": {"source-table": "rates", "column": "at"},
        "window": {
            "name": "hours",
            "source-table": "rates",
            "type": "tumble",
            "size": "1h",
            "aggregate": "COUNT(*) AS n",
        },
        "join": join | {"projection": "id, price"},
    }
    for number in 1, 2:
        topics.send("clicks", {"id": number, "sku": 1})
        pipeline.catch_up()
    assert printed_rows(pipeline, "priced") == [{"id": 1, "price": 10}, {"id": 2, "price": 10}]
    assert [row["n"] for row in printed_rows(pipeline, "hours")] == [1]

    with (tmp_path / "rates.jsonl").open("a") as file:
        file.write(json.dumps({"sku": 1, "price": 20, "at": at(1)}) + "\n")
    assert "rates.jsonl has changed since it was read" in pipeline.refusal()
    pipeline.resnapshot("rates")
    again = [change["after"] for change in pipeline.printed() if change["table"] == "priced" and change.get("after")]
    assert again == [{"id": 1, "price": 20}, {"id": 2, "price": 20}]


LISTED = """\
source:
  - {name: shop, type: postgres, hostname: db, username: cdc, password: x, tables: shop.public.orders}
  - {name: crm, type: mysql, hostname: db, username: cdc, password: x, tables: crm.orders}
sink: {type: print}
"""
SAME_SLOT = "hostname: db, username: cdc, password: x, slot.name: orders, tables: shop.crm"
UNITED = """\
transform: {name: united, source-table: "public.orders, crm.orders", projection: at}
watermark: {source-table: united, column: at}
window: {name: hours, source-table: united, type: tumble, size: 1h, aggregate: COUNT(*) AS n}
sink"""


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("name: crm, ", "", "add `name: shop`"),
        ("name: crm", "name: SHOP", "give each source a name of its own"),
        ("name: crm", "name: ../crm", "letters, digits"),
        ("crm.orders}", "public.orders}", "set `table-id.prefix: crm` in source crm"),
        ("name: crm", "name: crm, table-id.prefix: a.b", "write one name"),
        (
            "mysql, hostname: db, username: cdc, password: x, tables: crm",
            f"postgres, {SAME_SLOT}",
            "both have slot orders",
        ),
        ("sink", UNITED, "give each source's tables a window of their own"),
    ],
)
def test_a_mistake_in_the_list_is_named_offline(check, old, new, advice):
    assert check(LISTED).returncode == 0
    result = check(LISTED.replace(old, new))
    assert result.returncode == 2 and advice in result.stdout, result.stdout


def test_a_list_is_not_sharded(tmp_path):
    (tmp_path / "listed.yaml").write_text(LISTED)
    result = command("run", tmp_path / "listed.yaml", "--shard", "0/2")
    assert result.returncode == 2 and "a list of sources" in result.stderr
