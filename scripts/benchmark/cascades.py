"""What the index of MySQL's cascades costs: the same work with `scan.cascades.enabled` true and false."""

import statistics
import sys

from .bench import Bench, expect
from .measure import Usage
from .mysql import MysqlBench

ORDERS_PER_CUSTOMER = 10
UPDATES_PER_TRANSACTION = 10


def state_megabytes(bench: Bench, name: str) -> float:
    files = [path for path in (bench.folder / ".pipeline" / name).rglob("*") if path.is_file()]
    if not files:
        raise RuntimeError(f"{name} has left no state")
    return sum(file.stat().st_size for file in files) / 2**20


def take_turns(bench: Bench, work: str, rows: int, customers: int, settings: list[str]) -> list[str]:
    """Has each pipeline catch up, and returns the lines for the table of the states' sizes."""
    database = bench.database
    usages: dict[str, list[Usage]] = {setting: [] for setting in settings}
    sizes: dict[str, list[float]] = {setting: [] for setting in settings}
    for number in range(bench.plan.runs):
        for setting in settings:
            name = f"cascades_{setting}{number}"
            source = {"tables": "shop.customers, shop.orders", "scan.cascades.enabled": setting == "true"}
            usage = bench.catch_up(name, source=database.source() | source, sink=bench.sink("Iceberg", name))
            bench.expect_orders(name)
            expect(bench.count_rows(name, database.namespace, "customers"), customers)
            usages[setting].append(usage)
            sizes[setting].append(state_megabytes(bench, name))
            print(f"{work} with cascades {setting}: {usage}", file=sys.stderr)
    for setting in settings:
        bench.report(f"MySQL {work} to Iceberg, `scan.cascades.enabled: {setting}`", "pipeline", rows, usages[setting])
    return [f"| {work} | {setting} | {statistics.median(sizes[setting]):,.2f} |" for setting in settings]


def measure(bench: Bench) -> None:
    database, customers = bench.database, bench.plan.child_rows // ORDERS_PER_CUSTOMER
    assert isinstance(database, MysqlBench)
    orders, both = customers * ORDERS_PER_CUSTOMER, ["true", "false"]
    database.fill(orders)
    database.execute(
        # A customer's orders lie far apart, as those of a real one would.
        f"UPDATE orders SET customer_id = id % {customers}",
        "CREATE TABLE customers (id int PRIMARY KEY, name varchar(40) NOT NULL)",
        "INSERT INTO customers SELECT DISTINCT customer_id, md5(customer_id) FROM orders",
        "ALTER TABLE orders ADD FOREIGN KEY (customer_id) REFERENCES customers (id) ON DELETE CASCADE",
        "ANALYZE TABLE customers, orders",
        "FLUSH BINARY LOGS",
    )
    sizes = take_turns(bench, "snapshot", customers + orders, customers, both)

    transactions = orders // 2 // UPDATES_PER_TRANSACTION
    database.execute(f"CALL amend({orders}, {transactions}, {UPDATES_PER_TRANSACTION})")
    updates = transactions * UPDATES_PER_TRANSACTION
    sizes += take_turns(bench, f"{updates:,} child updates", updates, customers, both)

    gone = customers // 2
    database.execute(f"DELETE FROM customers WHERE id < {gone}")
    deletes = orders - database.totals()[0]
    sizes += take_turns(bench, f"cascade of {deletes:,} deletes", deletes, customers - gone, ["true"])
    print("\n| After | `scan.cascades.enabled` | State MB |\n|---|---|--:|", *sizes, sep="\n", flush=True)
