"""Runs pipelines/orders.yaml against a throwaway PostgreSQL, kills it under load, resumes it, and checks the result.

Usage: demo.py BINARY
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from psycopg.rows import dict_row

from servers import ROOT, Postgres, wait_for
from warehouse import open_catalog, read_rows


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


def keep_shopping(postgres: Postgres, closing: threading.Event) -> None:
    with postgres.connect("shop") as shop:
        while not closing.wait(0.002):
            with shop.transaction():
                shop.execute("INSERT INTO orders (customer_id, amount) VALUES (%s, 19.99)", [random.randint(1, 5000)])
                shop.execute("UPDATE orders SET status = 'paid' WHERE id = %s", [random.randint(1, 200_000)])
                shop.execute("DELETE FROM orders WHERE id = %s", [random.randint(1, 200_000)])


def commits(warehouse: Path, run: subprocess.Popen[bytes]) -> int:
    if run.poll() is not None:
        sys.exit("the pipeline has stopped")
    if not list(warehouse.glob("public/orders/data/*")):
        return 0
    with open_catalog(warehouse) as catalog:
        return len(catalog.load_table("public.orders").snapshots())


def run_until_killed(command: list[str], environment: dict[str, str], warehouse: Path) -> None:
    with subprocess.Popen(command, env=environment) as run:
        try:
            wait_for(lambda: commits(warehouse, run) >= 3, "three commits")
        finally:
            run.kill()


def tables_are_equal(postgres: Postgres, warehouse: Path, table: str) -> bool:
    with postgres.connect("shop") as shop, shop.cursor(row_factory=dict_row) as cursor:
        source = cursor.execute(f"SELECT * FROM {table} ORDER BY id").fetchall()
    copy = sorted(read_rows(warehouse, "public", table), key=lambda row: row["id"])
    verdict = "equal in every value" if copy == source else "DIFFERENT"
    print(f"{table}: {len(source):,} rows in PostgreSQL, {len(copy):,} in Iceberg: {verdict}")
    return copy == source


def main(binary: str) -> int:
    say("Starting a throwaway PostgreSQL, and loading a shop")
    with Postgres() as postgres, tempfile.TemporaryDirectory(prefix="pipeline-demo-") as folder:
        with postgres.connect() as server:
            server.execute("CREATE DATABASE shop")
        with postgres.connect("shop") as shop:
            shop.execute((ROOT / "pipelines/shop.sql").read_bytes())
        # A copy of the file, since its warehouse and state go beside it.
        command = [binary, "run", str(shutil.copy(ROOT / "pipelines/orders.yaml", folder))]
        environment = os.environ | {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "PGPASSWORD": "cdc"}
        warehouse, closing = Path(folder) / "warehouse", threading.Event()
        shoppers = threading.Thread(target=keep_shopping, args=(postgres, closing))
        shoppers.start()
        try:
            say("pipeline run orders.yaml, while orders are placed, paid and deleted")
            run_until_killed(command, environment, warehouse)
            say("Killed it with SIGKILL. Orders go on changing for two seconds")
            closing.wait(2)
        finally:
            closing.set()
            shoppers.join()

        say("pipeline run orders.yaml --until-caught-up")
        subprocess.run([*command, "--until-caught-up"], env=environment, check=True)
        say("Reading the warehouse with pyiceberg")
        results = [tables_are_equal(postgres, warehouse, table) for table in ("orders", "customers")]
    say("Removed the server and the warehouse")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
