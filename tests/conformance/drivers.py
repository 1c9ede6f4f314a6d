"""What a connector must tell the suite. The docstrings here are the whole contract.

The suite makes one driver for each case. It runs a sink behind PostgreSQL, and a source before Kafka and Iceberg.
A driver reads and writes with a client that we did not write, never through the `pipeline` binary.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from enum import Enum, Flag, auto
from pathlib import Path
from typing import ClassVar

import pytest

from support.pipeline import Pipeline

from .model import Block, Change, Row, Table, Type
from .writers import OneTableWriters, Writers


class Feature(Flag):
    """What a driver may claim. Each claim brings the cases that check it, and without it they are not generated."""

    NONE = 0
    # Either side: columns are added, renamed and dropped.
    SCHEMA_CHANGES = auto()
    # Either side: an INT32 column becomes INT64.
    WIDENING = auto()
    # Either side: a table is emptied. A history shows that as one change with the op `t`.
    TRUNCATE = auto()
    # A sink: it takes tables with no primary key, which may hold equal rows.
    KEYLESS_TABLES = auto()
    # A sink: it has a server, and its driver has `use_proxy` and `losing_replies`.
    LOST_REPLY = auto()
    # A source: a run goes on from the last checkpoint. Without this, each run reads everything again, and ends.
    RESUMES = auto()
    # A source: it takes snapshots and re-snapshots, and its driver has `set_chunk_size` and `is_copying`.
    SNAPSHOTS = auto()


class Guarantee(Enum):
    # Readers see nothing before its checkpoint commits, and no change twice.
    EXACTLY_ONCE = auto()
    # Readers miss no change, but after a crash some come again.
    AT_LEAST_ONCE = auto()


class Driver(ABC):
    """What the drivers of sources and sinks share."""

    # The connector's `type` in a pipeline file. The suite finds every class in `conformance.py` that sets it.
    name: ClassVar[str]
    features: ClassVar[Feature]
    # The column types that the connector can carry.
    types: ClassVar[frozenset[Type]] = frozenset(Type)
    # The names that the connector's own code gives to `fault::point`. A sink's must be passed in each commit that holds
    # rows, and a source's at the first start.
    crash_points: ClassVar[tuple[str, ...]] = ()
    # The driver runs a connector on another version or product than the usual one. Its cases are all heavy.
    is_variant: ClassVar[bool] = False
    # The pipeline under test. It is set once `block` has been called.
    pipeline: Pipeline

    def __init__(self, request: pytest.FixtureRequest) -> None:
        # Gives a fixture of tests/conftest.py by its name, such as `kafka`, or `servers` to share a new server.
        self.fixture = request.getfixturevalue
        # An empty folder for this case. The pipeline file is in it, so relative paths in a block start here.
        self.folder: Path = self.fixture("tmp_path")
        # Whatever is entered here is closed when the case ends.
        self.cleanup: ExitStack = self.fixture("cleanup")

    @abstractmethod
    def block(self) -> Block:
        """The connector's block of the pipeline file. It is asked for once, after the tables have been created."""


class SinkDriver(Driver):
    """A sink's driver derives from `TableSinkDriver` or `HistorySinkDriver`, by what its readers find.

    Each case has a namespace of its own, so cases can share a server. Values are given back as Python's own: bool, int,
    float, Decimal, str, bytes, date, time, datetime (with a zone for TIMESTAMP_TZ) and list.
    """

    guarantee: ClassVar[Guarantee]
    # Values are given back in the JSON forms of docs/reference/types.md instead, as `parse_json` reads them.
    gives_json: ClassVar[bool] = False
    # The first part of each table's id. It is set before `block` is called.
    namespace: str

    def await_commits(self, table: Table) -> None:
        """Waits until readers see every commit that has been made. Only a server that shows them late needs this."""

    def use_proxy(self) -> None:
        """For LOST_REPLY. Makes `block`, which is called next, lead through a proxy such as `support.proxy.Proxy`."""
        raise NotImplementedError

    def losing_replies(self) -> AbstractContextManager[None]:
        """For LOST_REPLY. Inside the context, each commit reaches the server, and its reply never reaches the sink.

        The sink must give up on it within a minute. The driver's own reads must still work.
        """
        raise NotImplementedError


class TableSinkDriver(SinkDriver):
    """For a sink that holds each table's current rows."""

    @abstractmethod
    def rows(self, table: Table) -> list[Row]:
        """The rows that a reader sees now, in any order, each with all the columns that the sink has for the table.

        It is called only after a run has started, but also during a run and after a crash.
        """


class HistorySinkDriver(SinkDriver):
    """For a sink that holds each table's changes."""

    @abstractmethod
    def history(self, table: Table) -> list[Change]:
        """Every change that a reader sees now, from all runs, each with the columns that it was written with.

        The changes of one key are in order, and so are all those of a table with no key. It is called only after a run
        has started, but also during a run and after a crash.
        """


class SourceDriver(Driver):
    """For a source. A method that changes something returns once that is committed."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        # The first part of each table's id. No other case has it, and it also names the pipeline.
        self.namespace = f"t{uuid.uuid4().hex[:10]}"

    @abstractmethod
    def create(self, table: Table) -> None:
        """Makes an empty table that `block` will select, with the id `table.id`. All but its key may be NULL."""

    @abstractmethod
    def write(self, table: Table, changes: Sequence[Change]) -> None:
        """Makes inserts, updates and deletes, in order. Their rows are whole, and an update may change the key.

        Values are Python's own. Another thread may call this while the pipeline runs.
        """

    def rules(self) -> Block:
        """More blocks of the pipeline file. A source that names its own keys needs a `transform` to give a table's."""
        return {}

    def writers(self, *, with_keyless: bool) -> Writers:
        """Creates the tables that are changed while the pipeline crashes. A source may offer harder ones than these."""
        table = Table(self.namespace, "numbered", OneTableWriters.COLUMNS, ("id",))
        self.create(table)
        return OneTableWriters(table, self.write)

    def add_column(self, table: Table, column: str, column_type: Type) -> None:
        """For SCHEMA_CHANGES. Old rows read NULL."""
        raise NotImplementedError

    def rename_column(self, table: Table, column: str, new_name: str) -> None:
        """For SCHEMA_CHANGES."""
        raise NotImplementedError

    def drop_column(self, table: Table, column: str) -> None:
        """For SCHEMA_CHANGES."""
        raise NotImplementedError

    def widen_column(self, table: Table, column: str, column_type: Type) -> None:
        """For WIDENING."""
        raise NotImplementedError

    def truncate(self, table: Table) -> None:
        """For TRUNCATE."""
        raise NotImplementedError

    def set_chunk_size(self, rows: int | None) -> None:
        """For SNAPSHOTS. Edits `self.pipeline.source`, so that later runs read this many rows at a time.

        None stands for the default. With 1, the snapshot of the `writers` tables must outlast a dozen checkpoints.
        """
        raise NotImplementedError

    def is_copying(self) -> bool:
        """For SNAPSHOTS. Whether the snapshot has yet to end, as of `self.pipeline.checkpoint()`."""
        raise NotImplementedError
