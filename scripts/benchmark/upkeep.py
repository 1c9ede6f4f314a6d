"""Whether an Iceberg table levels off under thousands of commits of scattered updates."""

import json
import random
import statistics
import subprocess
import time
import urllib.request
from pathlib import Path

from servers import free_port, wait_for
from warehouse import open_catalog

from .bench import Bench

ROWS = 100_000
COMMITS = 5000
REPORT_EVERY = 1000


def scan_seconds(warehouse: Path, namespace: str) -> float:
    with open_catalog(warehouse) as catalog:
        table, times = catalog.load_table((namespace, "orders")), []
    for _ in range(7):
        started = time.monotonic()
        if len(table.scan().to_arrow()) != ROWS:
            raise RuntimeError("the table has lost or gained rows")
        times.append(time.monotonic() - started)
    return statistics.median(times)


def measure_upkeep(bench: Bench) -> None:
    binary, database, folder = bench.plan.binary, bench.database, bench.folder
    database.fill(ROWS)
    port, dice = free_port(), random.Random(1)
    for name in "kept", "fresh":
        sink = {"type": "iceberg", "catalog.properties.warehouse": name}
        settings = {"checkpoint.interval": "10ms", "http.listen": port}
        (folder / f"{name}.yaml").write_text(
            json.dumps({"source": database.source(), "sink": sink, "pipeline": settings})
        )

    def run(name: str, *arguments: str) -> None:
        subprocess.run([binary, arguments[0], folder / f"{name}.yaml", *arguments[1:]], check=True, capture_output=True)

    def checkpoint() -> dict[str, float]:
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/status.json") as reply:
                return dict(json.load(reply)["checkpoint"] or {})
        except OSError:
            return {}

    run("kept", "run", "--until-caught-up")
    print("\n| Commits | Most live files | Files on disk | Metadata KB | Median commit ms |\n|--:|--:|--:|--:|--:|")
    with subprocess.Popen([binary, "run", folder / "kept.yaml"]) as stream, database.server.connect() as connection:
        first, durations, goal = wait_for(checkpoint, "the run to start")["id"], {}, REPORT_EVERY
        while goal <= COMMITS and stream.poll() is None:
            keys = ", ".join(str(dice.randint(1, ROWS)) for _ in range(10))
            connection.cursor().execute(f"UPDATE orders SET amount = amount + 1 WHERE id IN ({keys})")
            time.sleep(0.01)
            last = checkpoint()
            durations[last["id"]] = last["seconds"] or 0
            if last["id"] >= first + goal:
                with open_catalog(folder / "kept") as catalog:
                    table = catalog.load_table((database.namespace, "orders"))
                summaries = [snapshot.summary for snapshot in table.snapshots() if snapshot.summary]
                live = max(
                    int(each["total-data-files"] or 0) + int(each["total-delete-files"] or 0) for each in summaries
                )
                size = Path(table.metadata_location.removeprefix("file://")).stat().st_size
                files, median = len(list((folder / "kept").rglob("*.*"))), statistics.median(durations.values())
                print(f"| {goal:,} | {live} | {files:,} | {size // 1000} | {median * 1000:.0f} |", flush=True)
                durations, goal = {}, goal + REPORT_EVERY
        stream.terminate()
    busy = scan_seconds(folder / "kept", database.namespace)
    for name in "kept", "fresh":
        run(name, "run", "--until-caught-up")
    run("kept", "verify")
    kept, fresh = (scan_seconds(folder / name, database.namespace) for name in ("kept", "fresh"))
    times = f"{busy * 1000:.0f} ms right after the last commit, {kept * 1000:.0f} ms once tidied"
    print(f"\nA full scan with pyiceberg: {times}, and {fresh * 1000:.0f} ms for a fresh copy", flush=True)
