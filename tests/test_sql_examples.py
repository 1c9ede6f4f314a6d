"""The guide to a migration, and the examples that write to a database or a search index, run as they are written."""

import random
import shutil
import time

import pytest
import yaml

from servers import ROOT
from support.kinds import between, new_server
from support.manual import DOCS, code_blocks
from support.outcomes import assert_verified
from support.pipeline import command
from support.replica import PostgresReplica
from support.search import new_indexes
from support.shop import create_shop
from support.values import MYSQL_VALUES
from support.workload import beside

GUIDE = DOCS / "how-to/mysql-to-postgres.md"


@between("mysql>postgres", "mariadb>postgres")
def test_the_guide_migrates_a_shop_with_foreign_keys_and_every_type_while_it_is_written(db, replica, new_pipeline):
    columns = ", ".join(f"c{number} {ty}" for number, ty in enumerate(MYSQL_VALUES))
    db.execute(
        "CREATE TABLE customers (id int AUTO_INCREMENT PRIMARY KEY, email varchar(40) UNIQUE, vip bool)",
        """CREATE TABLE orders (id bigint AUTO_INCREMENT PRIMARY KEY, customer_id int, amount decimal(10, 2),
           FOREIGN KEY (customer_id) REFERENCES customers (id) ON DELETE CASCADE)""",
        f"""CREATE TABLE details (order_id bigint PRIMARY KEY, {columns},
            FOREIGN KEY (order_id) REFERENCES orders (id) ON DELETE CASCADE)""",
        db.fill("customers", "n, CONCAT('c', n), n % 2", 500),
        db.fill("orders", "n, 1 + n % 500, n / 4", 900),
        f"INSERT INTO details SELECT id, {', '.join(MYSQL_VALUES.values())} FROM orders",
    )
    replica.namespace = "public"
    replica.execute(
        *code_blocks(GUIDE, "sql"),
        "CREATE TABLE details (order_id bigint PRIMARY KEY REFERENCES orders ON DELETE CASCADE)",
    )
    guide = yaml.safe_load(code_blocks(GUIDE, "yaml")[0].replace("shop.", f"{db.name}."))
    pipeline = new_pipeline(db, guide["sink"] | replica.block())
    pipeline.rules["route"] = guide["route"]

    def application(is_over):
        dice = random.Random(1)
        while not is_over():
            db.execute(
                f"INSERT INTO customers (email, vip) VALUES ('n{dice.random()}', 0)",
                "INSERT INTO orders (customer_id, amount) SELECT max(id), 1.25 FROM customers",
                f"UPDATE details SET c1 = {dice.randrange(100)} WHERE order_id = {dice.randrange(900)}",
                f"DELETE FROM customers WHERE id = {dice.randrange(200)}",
            )

    assert pipeline.command("validate", "--connect").returncode == 0
    assert "take over the empty table public.orders" in pipeline.command("run", "--dry-run").stdout
    with beside(application):
        pipeline.catch_up()
        run = pipeline.start().until_started()
        copied = replica.value("SELECT max(id) FROM orders")
        run.until(lambda: replica.value("SELECT max(id) FROM orders") > copied + 20, "further orders")
    stopped_at = time.monotonic()
    run.stop()
    pipeline.catch_up()
    print(f"the switch took {time.monotonic() - stopped_at:.1f} s")

    assert_verified(pipeline)
    replica.assert_is_current(db, "orders")
    assert len(replica.columns("details")) == 1 + len(MYSQL_VALUES)
    replica.execute("DROP SCHEMA pipeline CASCADE")
    new_id = replica.value("INSERT INTO customers (email) VALUES ('after') RETURNING id")
    assert new_id == db.value("SELECT max(id) FROM customers") + 1


@pytest.mark.heavy
def test_the_reporting_replica_and_the_index_of_orders_follow_the_shop(servers, cleanup, tmp_path):
    server = cleanup.enter_context(new_server("postgres", {}))
    shop = cleanup.enter_context(create_shop(server))
    shop.execute("DELETE FROM orders WHERE id > 5000; ALTER TABLE order_lines REPLICA IDENTITY FULL")
    replica, indexes = PostgresReplica(server, "unused"), new_indexes(servers, "opensearch", "unused")
    replica.namespace = "public"
    cleanup.callback(indexes.drop)
    environment = {"PGHOST": "127.0.0.1", "PGPORT": str(server.port), "PGPASSWORD": "cdc"}
    environment |= replica.variables() | {"SEARCH_HOSTS": indexes.server.url}

    def run_and_verify():
        for name in "reporting-replica", "order-search":
            file = shutil.copy(ROOT / f"pipelines/{name}.yaml", tmp_path)
            for arguments in ["run", file, "--until-caught-up"], ["verify", file]:
                result = command(*arguments, env=environment)
                assert result.returncode == 0, result.stdout + result.stderr

    run_and_verify()
    shop.execute("UPDATE customers SET name = 'Ada' WHERE id = 2; DELETE FROM order_lines WHERE sku = 'SKU-0'")
    run_and_verify()
    assert replica.value("SELECT count(*) FROM customers WHERE name ~ '^[0-9a-f]{64}$'") == 5000
    document = indexes.client.get(index="order_documents", id="1")["_source"]
    assert (document["customer"]["name"], document["items"]) == ("Ada", [{"sku": "SKU-1", "quantity": 2}])
