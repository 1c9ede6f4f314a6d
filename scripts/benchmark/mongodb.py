"""A snapshot and then a backlog from MongoDB to Iceberg, beside plain reads by MongoDB's Python driver."""

import hashlib
import time
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import duckdb
from bson import Decimal128, ObjectId, Timestamp
from pymongo import DeleteOne, InsertOne, UpdateOne

from servers.mongodb import Client, Mongodb
from warehouse import open_catalog

from .bench import Bench, expect
from .measure import Usage, cpu_seconds

Document = dict[str, Any]
# The cache holds the collection, the oplog and the pre-images, so the first reader is no slower than the next.
SERVER_SETTINGS = {"wiredTigerCacheSizeGB": "4", "oplogSize": "4096"}
DATABASE, COLLECTION = "shop", "orders"
# The changes in one round of the backlog. They have the shares of the other databases' backlogs.
INSERTS, UPDATES, DELETES = 50, 40, 10
CHANGES = INSERTS + UPDATES + DELETES
# A prime, so that its multiples scatter over distinct orders.
STRIDE = 7_368_787
# What the source asks for.
IMAGES = "whenAvailable"
STATUSES = ["new", "paid", "shipped", "delivered"]
CITIES = [("Milan", "IT"), ("Hanoi", "VN"), ("Bangkok", "TH"), ("Hamburg", "DE"), ("Chicago", "US")]
OPENED = datetime(2026, 1, 1)


def order_id(number: int) -> ObjectId:
    """Like a driver's, it has the time, the client's own bytes and a counter."""
    return ObjectId(f"{1_767_225_600 + number // 100:08x}5f3a9c01d7{number % 2**24:06x}")


def order(number: int) -> Document:
    """About 400 bytes of BSON."""
    customer, (city, country) = number * 7919 % 100_003, CITIES[number * 17 % 89 % 5]
    articles = [(number + line) * 104_729 % 50_021 for line in range(1 + number % 3)]
    items = [{"sku": f"SKU-{each:06}", "quantity": 1 + each % 7, "price": each % 9973 / 100} for each in articles]
    address = {"street": f"{1 + customer % 200} Market Street", "city": city, "country": country}
    return {
        "_id": order_id(number),
        "number": number,
        "status": STATUSES[number * 31 % 97 % 4],
        "customer": {"id": customer, "email": f"customer{customer}@example.com", "address": address},
        "items": items,
        "total": Decimal128(f"{number * 15_485_863 % 99_991 / 100:.2f}"),
        "gift": number % 11 == 0,
        "note": f"ref {hashlib.md5(str(number).encode()).hexdigest()}",
        "placed_at": OPENED + timedelta(milliseconds=10 * number),
    }


def count_documents(batch: bytes) -> int:
    """Each starts with its length."""
    count = offset = 0
    while offset < len(batch):
        count, offset = count + 1, offset + int.from_bytes(batch[offset : offset + 4], "little")
    return count


class Orders:
    def __init__(self, client: Client) -> None:
        self.client = client
        images = {"enabled": True}
        self.collection = client[DATABASE].create_collection(COLLECTION, changeStreamPreAndPostImages=images)

    def settle(self) -> None:
        """Leaves the server no checkpoint that the next reader would pay for."""
        self.client.admin.command("fsync")

    def fill(self, documents: int) -> None:
        for first in range(0, documents, 10_000):
            self.collection.insert_many(map(order, range(first, min(first + 10_000, documents))))
        self.settle()

    def churn(self, documents: int, rounds: int) -> Timestamp:
        """Makes the backlog, and returns where it starts."""
        last = self.client.admin.command("hello")["lastWrite"]["opTime"]["ts"]
        new = map(order, range(documents, documents + rounds * INSERTS))
        old = ({"_id": order_id(step * STRIDE % documents)} for step in range(documents))
        refund = {"$set": {"status": "refunded"}, "$inc": {"total": Decimal128("1.00")}}
        for _ in range(rounds):
            writes: list[InsertOne[Document] | UpdateOne | DeleteOne] = [*map(InsertOne, islice(new, INSERTS))]
            writes += [UpdateOne(key, refund) for key in islice(old, UPDATES)]
            writes += [DeleteOne(key) for key in islice(old, DELETES)]
            self.collection.bulk_write(writes)
        self.settle()
        return Timestamp(last.time, last.inc + 1)

    def totals(self) -> tuple[Any, ...]:
        sums = {"_id": None, "count": {"$sum": 1}, "numbers": {"$sum": "$number"}, "total": {"$sum": "$total"}}
        [found] = self.collection.aggregate([{"$group": sums}])
        return found["count"], found["numbers"], found["total"].to_decimal()

    def find(self, documents: int) -> None:
        expect(sum(1 for _ in self.collection.find()), documents)

    def watch(self, start: Timestamp, rounds: int) -> None:
        before = after = 0
        with self.collection.watch(
            full_document=IMAGES, full_document_before_change=IMAGES, start_at_operation_time=start
        ) as stream:
            for event in islice(stream, rounds * CHANGES):
                before += bool(event.get("fullDocumentBeforeChange"))
                after += bool(event.get("fullDocument"))
        expect((before, after), (rounds * (UPDATES + DELETES), rounds * (INSERTS + UPDATES)))

    def watch_raw(self, start: Timestamp, rounds: int) -> None:
        """The same stream with no event decoded, which shows the server's own limit."""
        options = {"fullDocument": IMAGES, "fullDocumentBeforeChange": IMAGES, "startAtOperationTime": start}
        events = 0
        batches: Any
        with self.collection.aggregate_raw_batches([{"$changeStream": options}]) as batches:
            while events < rounds * CHANGES:
                events += count_documents(next(batches))
        expect(events, rounds * CHANGES)


def iceberg_totals(bench: Bench, warehouse: str) -> tuple[Any, ...]:
    """The same figures as `Orders.totals`. pyiceberg reads the table, and DuckDB its JSON."""
    with open_catalog(bench.folder / warehouse) as catalog:
        rows = catalog.load_table((DATABASE, COLLECTION)).scan(selected_fields=("document",)).to_arrow()
    number, total = "(document ->> 'number')::BIGINT", "(document -> 'total' ->> '/$numberDecimal')::DECIMAL(10, 2)"
    with duckdb.connect() as connection:
        return connection.from_arrow(rows).aggregate(f"count(*), sum({number}), sum({total})").fetchall()[0]


def timed(read: Callable[[], None]) -> Usage:
    started, cpu_started = time.monotonic(), time.process_time()
    read()
    return Usage(time.monotonic() - started, time.process_time() - cpu_started)


def take_turns(
    bench: Bench, server: Mongodb, orders: Orders, phase: str, rows: int, baselines: Mapping[str, Callable[[], None]]
) -> list[str]:
    """Reports each reader, and returns a line for each with the CPU time that it cost the server."""
    assert server.process
    pid, expected = server.process.pid, orders.totals()
    source = {"type": "mongodb", "uri": server.url(), "tables": f"{DATABASE}.{COLLECTION}"}
    runs: dict[str, list[tuple[Usage, float]]] = {tool: [] for tool in ("pipeline", *baselines)}

    def run(tool: str, read: Callable[[], Usage]) -> None:
        cpu_started = cpu_seconds(pid)
        runs[tool].append((read(), cpu_seconds(pid) - cpu_started))

    for turn in range(bench.plan.runs):
        name = f"mongodb{turn}"
        run("pipeline", partial(bench.catch_up, name, source=source, sink=bench.sink("Iceberg", name)))
        expect(iceberg_totals(bench, name), expected)
        for tool, read in baselines.items():
            run(tool, partial(timed, read))

    lines = []
    for tool, each in runs.items():
        work = f"MongoDB {phase}" + (" to Iceberg" if tool == "pipeline" else "")
        bench.report(work, tool, rows, [usage for usage, _ in each])
        lines.append(f"| {work} | {tool} | {median(seconds for _, seconds in each):.1f} |")
    return lines


def measure(bench: Bench) -> None:
    documents = bench.plan.rows // 5
    rounds = documents * 3 // 10 // CHANGES
    # By default each write would wait for the journal, which only slows the set-up.
    with Mongodb(SERVER_SETTINGS) as server, server.connect(w=1) as client:
        orders = Orders(client)
        orders.fill(documents)
        lines = take_turns(bench, server, orders, "snapshot", documents, {"pymongo": partial(orders.find, documents)})
        start = orders.churn(documents, rounds)
        streams = {"pymongo": partial(orders.watch, start, rounds)}
        streams["raw batches"] = partial(orders.watch_raw, start, rounds)
        lines += take_turns(bench, server, orders, "backlog", rounds * CHANGES, streams)
    print("\n| Work | Tool | The server's CPU-s |\n|---|---|--:|", *lines, "", sep="\n")
