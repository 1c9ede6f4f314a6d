"""What a transform costs, and what many open keys do."""

from .bench import Bench, expect
from .measure import Usage

KEYS = 10_000_000
# The rows stay as many and about as wide, so the sinks have the same to do.
TRANSFORM = {
    "source-table": "public.orders",
    "projection": r"""\*, UPPER(status) AS status, amount * quantity AS amount, '****-' || SUBSTR(card, 6) AS card,
        CASE WHEN country IN ('IT', 'DE') THEN 'EU' ELSE country END AS country, COALESCE(note, '-') AS note""",
    "filter": "quantity > 0 AND status <> 'void'",
}


def measure_transform(bench: Bench) -> None:
    def copy(name: str, sink: str) -> Usage:
        usage = bench.catch_up(name, transform=TRANSFORM, sink=bench.sink(sink, name))
        found = (
            bench.count_records(bench.topic(name)) if sink == "Kafka" else bench.count_rows(name, "public", "orders")
        )
        expect(found, bench.plan.rows)
        return usage

    bench.database.fill(bench.plan.rows)
    for sink in "Kafka", "Iceberg":
        usages = [copy(f"{sink.lower()}{number}", sink) for number in range(bench.plan.runs)]
        bench.report(f"PostgreSQL snapshot to {sink}, transformed", "pipeline", bench.plan.rows, usages)


def measure_keys(bench: Bench) -> None:
    """Every key stays open to the end, and then one in a hundred comes again."""
    with (bench.folder / "keys.jsonl").open("w") as file:
        for numbers in range(KEYS), range(0, KEYS, 100):
            file.writelines(f'{{"k":{n * 7368787 % KEYS},"at":"2026-01-01 10:00:00"}}\n' for n in numbers)
    window = {"name": "w", "source-table": "t", "type": "tumble", "size": "1h", "group-by": "k"}
    usage = bench.catch_up(
        "keys",
        source={"type": "file", "tables": [{"name": "t", "path": "keys.jsonl", "columns": "k INT, at TIMESTAMP"}]},
        watermark={"source-table": "t", "column": "at"},
        window=window | {"aggregate": "COUNT(*) AS n, SUM(k) AS total", "having": "n > 1"},
        sink=bench.sink("Iceberg", "keys"),
    )
    expect(bench.count_rows("keys", "default", "w"), KEYS // 100)
    bench.report(f"{KEYS:,} open keys", "pipeline", KEYS, [usage])
