"""Orders with their customers, from PostgreSQL to Kafka. Neither table logs whole old rows."""

import re
import statistics
import subprocess
import time
from datetime import datetime
from itertools import pairwise

from servers import wait_for

from .bench import Bench, Block, expect
from .measure import measure as measure_command

NAME = "enriched"
ORDERS_PER_CUSTOMER = 10
# One customer has this share of all orders.
HOT_SHARE = 20
# It has no factor in common with the counts, so its multiples scatter over a table.
STRIDE = 7368787

SCHEMA = """
CREATE TABLE customers (id int PRIMARY KEY, name text NOT NULL, country char(2) NOT NULL);
CREATE TABLE sales (id bigint PRIMARY KEY, customer_id int NOT NULL, status text, amount numeric(10, 2), at timestamp);
INSERT INTO customers SELECT n, 'Customer ' || n, 'IT' FROM generate_series(0, {customers}) n;
INSERT INTO sales
SELECT n, CASE WHEN n % {hot} = 0 THEN 0 ELSE 1 + n::bigint * {stride} % {customers} END, 'new', n % 9973 / 100.0, now()
FROM generate_series(1, {orders}) n
"""
# Each transaction changes ten orders, of which one goes to another customer.
CHURN = """
DO $$ BEGIN FOR k IN 0 .. {transactions} - 1 LOOP
    UPDATE sales SET status = 'paid', customer_id = CASE WHEN id % 10 = 1 THEN 1 + k ELSE customer_id END
    WHERE id = ANY (ARRAY(SELECT 1 + (10 * k + j)::bigint * {stride} % {orders} FROM generate_series(0, 9) j));
    COMMIT;
END LOOP; END $$
"""


def blocks(bench: Bench) -> Block:
    join = {
        "name": NAME,
        "type": "left",
        "left": "public.sales",
        "right": "public.customers",
        "key": "customer_id = id",
    }
    return {
        "source": bench.database.source() | {"tables": "postgres.public.sales, postgres.public.customers"},
        "join": join | {"projection": "sales.id, status, amount, at, name, country"},
        "sink": bench.topics | {"topic.creation.partitions": 1},
    }


def seconds_between_commits(log: str) -> list[float]:
    times = [datetime.fromisoformat(time) for time in re.findall(r"^(\S+) .*checkpoint \d+ of \d+ bytes", log, re.M)]
    return [(later - earlier).total_seconds() for earlier, later in pairwise(times)]


def follow(bench: Bench, work: str, results: int, start: int) -> int:
    """Catches up, and returns the offset at which the next results start."""
    log = bench.folder / "log"
    usage = measure_command([*bench.command(NAME, **blocks(bench)), "--until-caught-up", "-v"], log)
    expect(bench.count_records(NAME, start=start), results)
    bench.report(f"Table join: {work}", "pipeline", results, [usage])
    if gaps := seconds_between_commits(log.read_text()):
        print(f"It commits every {statistics.median(gaps):.2f} s, and the longest gap is {max(gaps):.1f} s", flush=True)
    return bench.end_offset(NAME)


def seconds_to_resume(bench: Bench) -> float:
    """From the start of a run that follows a SIGKILL, until it has committed a checkpoint. It is killed in its turn."""
    log = bench.folder / "resumed"
    with log.open("w") as output, subprocess.Popen(bench.command(NAME, **blocks(bench)), stderr=output) as run:
        started = time.monotonic()
        wait_for(lambda: "continues from checkpoint" in log.read_text(), "the run to resume")
        seconds = time.monotonic() - started
        time.sleep(1)
        run.kill()
    return seconds


def measure(bench: Bench) -> None:
    database, orders = bench.database, bench.plan.rows
    sizes = {"orders": orders, "customers": orders // ORDERS_PER_CUSTOMER, "hot": HOT_SHARE, "stride": STRIDE}
    database.execute(SCHEMA.format(**sizes), "VACUUM ANALYZE", "CHECKPOINT")
    offset = follow(bench, "the snapshot", orders, 0)

    changes = orders // 20
    database.execute("SET synchronous_commit = off", CHURN.format(transactions=changes // 10, **sizes))
    offset = follow(bench, "scattered updates of orders", changes, offset)

    database.execute("UPDATE customers SET name = 'Renamed' WHERE id = 0")
    seconds = [seconds_to_resume(bench) for _ in range(2)]
    bench.catch_up(NAME, **blocks(bench))
    expect(bench.count_records(NAME, start=offset), orders // HOT_SHARE)

    offset = bench.end_offset(NAME)
    database.execute("UPDATE customers SET country = 'DE' WHERE id = 0")
    follow(bench, "one update of the customer with a twentieth of them", orders // HOT_SHARE, offset)
    print(f"\nThe table join resumes {seconds[-1]:.1f} s after a SIGKILL in the middle of that customer's update")
