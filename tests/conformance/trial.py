"""One case's pipeline, with the drivers on both sides of it."""

from collections.abc import Iterable
from functools import cached_property

import pytest

from support.pipeline import Pipeline, in_order

from .checks import replay_exactly, replay_with_repeats
from .drivers import Feature, Guarantee, HistorySinkDriver, SinkDriver, TableSinkDriver
from .model import Change, Row, Table, Type, row_to_json
from .pairings import Pairing
from .writers import Writers


class Trial:
    def __init__(self, pairing: Pairing, request: pytest.FixtureRequest) -> None:
        self.pairing = pairing
        self.source = pairing.source(request)
        self.sinks = [sink(request) for sink in pairing.sinks]
        for sink in self.sinks:
            sink.namespace = self.source.namespace
        self.table_sinks = [sink for sink in self.sinks if isinstance(sink, TableSinkDriver)]
        self.history_sinks = [sink for sink in self.sinks if isinstance(sink, HistorySinkDriver)]

    @cached_property
    def pipeline(self) -> Pipeline:
        """It is made on first use, which must come after the tables have been created."""
        source = self.source
        settings = {"name": source.namespace, "checkpoint.interval": "200ms"}
        pipeline = Pipeline(source.folder, source, source.block(), [sink.block() for sink in self.sinks], settings)
        pipeline.rules |= source.rules()
        source.cleanup.callback(pipeline.close)
        for driver in source, *self.sinks:
            driver.pipeline = pipeline
        return pipeline

    def create(self, columns: dict[str, Type], key: tuple[str, ...] = ("id",)) -> Table:
        table = Table(self.source.namespace, "t", columns, key)
        self.source.create(table)
        return table

    def write(self, table: Table, *changes: Change) -> None:
        self.source.write(table, changes)

    def writers(self) -> Writers:
        return self.source.writers(with_keyless=self.pairing.has(Feature.KEYLESS_TABLES))

    def commit_steps(self) -> list[str]:
        """The crash points of a commit, in order."""
        own_points = [point for sink in self.sinks for point in sink.crash_points]
        return ["prepared", "stored", "decided", *own_points, "committed", "cleaned"]

    def is_exact(self, sink: SinkDriver) -> bool:
        """Whether the sink's history may hold no change twice."""
        return sink.guarantee is Guarantee.EXACTLY_ONCE and self.pairing.has(Feature.RESUMES)

    def history(self, sink: HistorySinkDriver, table: Table) -> list[Change]:
        sink.await_commits(table)
        return sink.history(table)

    def read(self, sink: SinkDriver, table: Table) -> list[Row]:
        """The current rows of a sink that holds those, or else the new row of each of its changes."""
        if isinstance(sink, HistorySinkDriver):
            return [change.after for change in self.history(sink, table) if change.after]
        assert isinstance(sink, TableSinkDriver)
        sink.await_commits(table)
        return sink.rows(table)

    def assert_tables_hold(self, table: Table, rows: list[Row]) -> None:
        for sink in self.table_sinks:
            assert in_order(self.read(sink, table)) == as_given_by(sink, rows), f"{table.name} in {sink.name}"

    def assert_histories_leave(self, table: Table, rows: list[Row], *, may_repeat: bool = False) -> None:
        for sink in self.history_sinks:
            replay = replay_exactly if self.is_exact(sink) and not may_repeat else replay_with_repeats
            left = replay(table, self.history(sink, table))
            assert in_order(left) == as_given_by(sink, rows), f"{table.name} in {sink.name}"

    def assert_delivered(self, table: Table, rows: list[Row]) -> None:
        """Every sink has these rows, and has kept its guarantee."""
        self.assert_tables_hold(table, rows)
        self.assert_histories_leave(table, rows)

    def assert_all_delivered(self, writers: Writers, *, crashed_in_snapshot: bool) -> None:
        """The same, for all that the writers have done."""
        for table in writers.tables:
            rows = writers.rows(table)
            if self.pairing.guarantee is Guarantee.EXACTLY_ONCE or (table.key and not crashed_in_snapshot):
                self.assert_delivered(table, rows)
            else:
                self.assert_none_lost(table, rows)

    def assert_none_lost(self, table: Table, rows: list[Row]) -> None:
        """Every sink has these rows, and perhaps more. At-least-once delivery promises no more in two cases.

        With no key, a repeated insert looks like a new row. And a row that a snapshot delivered just before a crash may
        be deleted before its range is read again, and then no delete follows.
        """
        for sink in self.sinks:
            if isinstance(sink, HistorySinkDriver) and table.key:
                found = replay_with_repeats(table, self.history(sink, table))
            else:
                found = self.read(sink, table)
            missing = to_set(as_given_by(sink, rows)) - to_set(found)
            assert not missing, f"{table.name} in {sink.name}"


def as_given_by(sink: SinkDriver, rows: list[Row]) -> list[Row]:
    """Rows with their values in the form that this sink's driver gives, and in a fixed order."""
    ordered: list[Row] = in_order(map(row_to_json, rows) if sink.gives_json else rows)
    return ordered


def to_set(rows: Iterable[Row]) -> set[frozenset[tuple[str, object]]]:
    return {frozenset(row.items()) for row in rows}
