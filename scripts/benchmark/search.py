"""A snapshot from PostgreSQL into OpenSearch, beside a bare bulk load of the same documents."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from servers import Search

from .bench import Bench, expect
from .measure import Usage
from .postgres import PostgresBench

# The sink's defaults.
DOCUMENTS_IN_A_REQUEST, REQUESTS_AT_ONCE = 2000, 4
SERVER_OPTIONS = ["-Xms2g", "-Xmx2g", "-XX:+UseParallelGC"]
# That collector lets garbage fill the heap, and the server would answer 429 for it.
SERVER_SETTINGS = {"indices.breaker.total.use_real_memory": "false"}
INDEX, BARE_INDEX = "public.orders", "bare"


def bulk_bodies(database: PostgresBench) -> list[str]:
    """They are made before the clock starts."""
    lines = """SELECT format(E'{"index":{"_id":"%s"}}\\n%s\\n', id, row_to_json(orders)) FROM orders ORDER BY id"""
    with database.server.connect() as connection, connection.transaction(), connection.cursor("lines") as cursor:
        cursor.execute(lines.encode())
        batches = iter(lambda: cursor.fetchmany(DOCUMENTS_IN_A_REQUEST), [])
        return ["".join(line for (line,) in batch) for batch in batches]


def load_bare(search: Search, mappings: Any, bodies: list[str]) -> Usage:
    def send(body: str) -> None:
        expect(search.request("POST", f"/{BARE_INDEX}/_bulk?filter_path=errors", body), {"errors": False})

    search.request("PUT", f"/{BARE_INDEX}", json.dumps({"mappings": mappings}))
    started, cpu_started = time.monotonic(), time.process_time()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        list(pool.map(send, bodies))
    return Usage(time.monotonic() - started, time.process_time() - cpu_started)


def check_and_drop(search: Search, index: str, rows: int) -> Any:
    """Returns the index's mappings. Its merges end with it, so the next load does not pay for them."""
    search.request("POST", f"/{index}/_refresh")
    expect(search.request("GET", f"/{index}/_count")["count"], rows)
    [(name, definition)] = search.request("GET", f"/{index}").items()
    search.request("DELETE", f"/{name}")
    return definition["mappings"]


def measure(bench: Bench) -> None:
    """The first turn warms up the server's Java, and does not count."""
    plan, database = bench.plan, bench.database
    assert isinstance(database, PostgresBench)
    rows = plan.rows // 5
    database.fill(rows)
    bodies = bulk_bodies(database)
    ours, bare = [], []
    with Search(settings=SERVER_SETTINGS, java_options=SERVER_OPTIONS) as search:
        for turn in range(plan.runs + 1):
            ours.append(bench.catch_up(f"search{turn}", sink={"type": "elasticsearch", "hosts": search.url}))
            mappings = check_and_drop(search, INDEX, rows)
            bare.append(load_bare(search, mappings, bodies))
            check_and_drop(search, BARE_INDEX, rows)
    bench.report("PostgreSQL snapshot to OpenSearch", "pipeline", rows, ours[1:])
    bench.report("PostgreSQL snapshot to OpenSearch", "bare bulk load", rows, bare[1:])
