"""Each connector carries every kind of value and of change."""

from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

from support.pipeline import crash_at, in_order

from .drivers import Feature
from .model import Row, Table, Type, delete, insert, update
from .pairings import EACH_CONNECTOR, cases
from .trial import Trial

# Two values of each type, near the ends of what every database holds. Each connector's own tests go further.
SAMPLES: dict[Type, list[Any]] = {
    Type.BOOLEAN: [False, True],
    Type.INT16: [-(2**15), 2**15 - 1],
    Type.INT32: [-(2**31), 2**31 - 1],
    Type.INT64: [-(2**63), 2**63 - 1],
    Type.FLOAT32: [-0.25, 1024.5],
    Type.FLOAT64: [-1e100, 0.30000000000000004],
    Type.DECIMAL: [Decimal("-0.000000001"), Decimal("9" * 29 + "." + "9" * 9)],
    Type.TEXT: ["", "quote \" ' backslash \\ tab \t line \n é 数据 😀"],
    Type.BYTES: [b"", b"\0\xff\\"],
    Type.DATE: [date(1969, 12, 31), date(9999, 12, 31)],
    Type.TIME: [time(0, 0), time(23, 59, 59, 999_999)],
    Type.TIMESTAMP: [datetime(1969, 12, 31, 23, 59, 59, 500_000), datetime(9999, 12, 31, 23, 59, 59, 999_999)],
    Type.TIMESTAMP_TZ: [datetime(1970, 1, 2, tzinfo=UTC), datetime(2037, 12, 31, 23, 59, 59, 999_999, tzinfo=UTC)],
    Type.ARRAY: [[], [1, None, -3]],
}

ONE = {"id": 1, "note": "one", "qty": 10}
TWO = {"id": 2, "note": "two", "qty": 20}


def deliver_two_rows(trial: Trial) -> Table:
    table = trial.create({"id": Type.INT32, "note": Type.TEXT, "qty": Type.INT32})
    trial.write(table, insert(ONE), insert(TWO))
    trial.pipeline.catch_up()
    return table


@cases(EACH_CONNECTOR)
def test_every_type_arrives_unchanged(trial: Trial) -> None:
    columns = {f"of_{each.name.lower()}": each for each in Type if each in trial.pairing.types}
    table = trial.create({"id": Type.INT32, **columns})
    low: Row = {name: SAMPLES[column_type][0] for name, column_type in columns.items()}
    high: Row = {name: SAMPLES[column_type][1] for name, column_type in columns.items()}
    nulls: Row = dict.fromkeys(columns)

    # The rows go in twice, since a database gives the first through its snapshot and the second through its log.
    rows: list[Row] = []
    for first_id in 0, 3:
        new_rows = [{"id": number, **values} for number, values in enumerate([low, high, nulls], first_id)]
        trial.write(table, *map(insert, new_rows))
        trial.pipeline.catch_up()
        rows += new_rows
    trial.assert_delivered(table, rows)


@cases(EACH_CONNECTOR)
def test_a_row_whose_key_changes_is_only_under_its_new_key(trial: Trial) -> None:
    table = trial.create({"id": Type.INT32, "part": Type.INT32, "tag": Type.TEXT}, key=("id", "part"))
    a, b, c, d = ({"id": number, "part": 0, "tag": tag} for number, tag in enumerate("abcd"))
    trial.write(table, *map(insert, [a, b, c, d]))
    trial.pipeline.catch_up()

    exchange = [update(a, id=9), update(b, id=0), update(a | {"id": 9}, id=1)]
    move_and_reuse = [update(c, part=1), insert(c | {"tag": "new"})]
    move_and_delete = [update(d, id=8), delete(d | {"id": 8})]
    trial.write(table, *exchange, *move_and_reuse, *move_and_delete)
    trial.pipeline.catch_up()
    trial.assert_delivered(table, [a | {"id": 1}, b | {"id": 0}, c | {"part": 1}, c | {"tag": "new"}])


@cases(EACH_CONNECTOR, Feature.SCHEMA_CHANGES)
def test_columns_are_added_renamed_and_dropped_in_order_with_the_rows_across_a_crash(trial: Trial) -> None:
    table = deliver_two_rows(trial)
    after_add = {"id": 3, "note": "three", "qty": 30, "size": 300}
    after_rename = {"id": 4, "title": "four", "qty": 40, "size": 400}
    after_drop = {"id": 5, "title": "five", "size": 500}

    trial.source.add_column(table, "size", Type.INT32)
    table = replace(table, columns=table.columns | {"size": Type.INT32})
    trial.write(table, insert(after_add))
    trial.source.rename_column(table, "note", "title")
    table = replace(table, columns={"id": Type.INT32, "title": Type.TEXT, "qty": Type.INT32, "size": Type.INT32})
    trial.write(table, insert(after_rename))
    trial.source.drop_column(table, "qty")
    table = replace(table, columns={"id": Type.INT32, "title": Type.TEXT, "size": Type.INT32})
    trial.write(table, insert(after_drop), delete({"id": 2, "title": "two", "size": None}))
    # Each schema change is a checkpoint, so this crash falls after the sinks have made the first.
    crash_at(trial.pipeline, "prepared", 3)
    trial.pipeline.catch_up()

    trial.assert_histories_leave(table, [ONE, after_add, after_rename, after_drop])
    current = [(1, "one", None), (3, "three", 300), (4, "four", 400), (5, "five", 500)]
    trial.assert_tables_hold(table, [dict(zip(table.columns, values, strict=True)) for values in current])


@cases(EACH_CONNECTOR, Feature.WIDENING)
def test_a_widened_column_keeps_its_values_and_takes_larger_ones(trial: Trial) -> None:
    table = deliver_two_rows(trial)
    large = {"id": 3, "note": "three", "qty": 2**40}
    trial.source.widen_column(table, "qty", Type.INT64)
    table = replace(table, columns=table.columns | {"qty": Type.INT64})
    trial.write(table, insert(large), delete(TWO))
    trial.pipeline.catch_up()

    trial.assert_tables_hold(table, [ONE, large])
    # A database that rewrites the table for this causes a re-snapshot, which repeats rows.
    trial.assert_histories_leave(table, [ONE, large], may_repeat=True)


@cases(EACH_CONNECTOR, Feature.TRUNCATE)
def test_a_truncate_takes_the_rows_before_it_and_none_after(trial: Trial) -> None:
    table = deliver_two_rows(trial)
    again = ONE | {"note": "again"}
    trial.write(table, insert(ONE | {"id": 3}))
    trial.source.truncate(table)
    trial.write(table, insert(again))
    trial.pipeline.catch_up()

    trial.assert_tables_hold(table, [again])
    for sink in trial.history_sinks:
        history = trial.history(sink, table)
        assert sorted(change.row["id"] for change in history[:3]) == [1, 2, 3], sink.name
        assert [(change.op, change.after) for change in history[3:]] == [("t", None), ("c", again)], sink.name


@cases(EACH_CONNECTOR, Feature.SNAPSHOTS)
def test_a_re_snapshot_gives_each_row_again_and_makes_up_for_a_skipped_log(trial: Trial) -> None:
    table = deliver_two_rows(trial)
    trial.pipeline.resnapshot(table.id)
    trial.pipeline.catch_up()
    trial.assert_tables_hold(table, [ONE, TWO])

    # The sinks never get these changes, so only the re-snapshot can put them right.
    current = [ONE | {"qty": 11}, TWO | {"id": 3}]
    trial.write(table, update(ONE, qty=11), update(TWO, id=3))
    trial.pipeline.resnapshot("--skip-log")
    trial.pipeline.catch_up()
    trial.assert_tables_hold(table, current)
    for sink in trial.history_sinks:
        history = trial.history(sink, table)
        reads = [change.row for change in history if change.op == "r"]
        assert in_order(reads) == in_order([ONE, TWO, ONE, TWO, *current]), sink.name
        # A sink that can read its history also deletes the key that is gone.
        others = [(change.op, change.row["id"]) for change in history if change.op != "r"]
        assert others in ([], [("d", TWO["id"])]), sink.name
