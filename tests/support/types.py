import pyarrow as pa

from .kafka import read_topic

DAY = 86_400_000_000


def as_numbers(column):
    """Python's own dates and times end at the year 9999."""
    kind = column.type
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return column.cast(pa.large_list(pa.int64())) if pa.types.is_temporal(kind.value_type) else column
    return column.cast(pa.int32() if kind == pa.date32() else pa.int64()) if pa.types.is_temporal(kind) else column


def assert_every_value_arrived(types, insert, pipeline, kafka):
    """Table t has `id`, then a column cN for each of `types`: its Iceberg type and (literal, JSON, Iceberg) cases.

    The rows go in twice, before the snapshot and after it. The last has NULL in every column.
    """
    count = max(len(cases) for _, cases in types.values()) + 1
    rows = [[cases[row] if row < len(cases) else (None,) * 3 for _, cases in types.values()] for row in range(count)]
    for first_id in 0, count:
        for number, row in enumerate(rows):
            insert(first_id + number, [case[0] for case in row])
        pipeline.catch_up()

    records = read_topic(kafka, f"{pipeline.database.namespace}.t")
    changes = sorted((record.value for record in records), key=lambda change: change["after"]["id"])
    assert [change["op"] for change in changes] == ["r"] * count + ["c"] * count
    table = pipeline.iceberg("t")
    copy = table.scan().to_arrow().sort_by("id")
    for index, (name, (iceberg_type, _)) in enumerate(types.items()):
        column = f"c{index}"
        assert [change["after"][column] for change in changes] == [row[index][1] for row in rows] * 2, name
        assert str(table.schema().find_type(column)) == iceberg_type, name
        values = ["NaN" if value != value else value for value in as_numbers(copy[column]).to_pylist()]
        assert values == [row[index][2] for row in rows] * 2, name
