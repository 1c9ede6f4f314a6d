"""Writers that keep changing a source while the pipeline crashes."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar, Protocol

from .model import Change, Row, Table, Type, delete, insert, update


class Writers(Protocol):
    """Tables that have rows already. Each has a column `version`, which starts at 0 and grows by 1 in each update."""

    tables: list[Table]

    def running(self) -> AbstractContextManager[None]:
        """Inside the context, rows are inserted, updated, deleted and given other keys all the time."""

    def rows(self, table: Table) -> list[Row]:
        """The rows that the source has, while no writer runs."""


class OneTableWriters:
    """One writer on one table, which any source can offer."""

    COLUMNS: ClassVar = {"id": Type.INT64, "version": Type.INT32}
    KEYS = 200

    def __init__(self, table: Table, write: Callable[[Table, Sequence[Change]], None]) -> None:
        self.tables = [table]
        self.write = write
        self.dice = random.Random(0)
        self.by_id: dict[int, Row] = {key: {"id": key, "version": 0} for key in range(0, self.KEYS, 2)}
        write(table, [insert(row) for row in self.by_id.values()])

    def next_change(self) -> Change:
        key = self.dice.randrange(self.KEYS)
        other_key = self.dice.randrange(self.KEYS)
        old = self.by_id.pop(key, None)
        if old is None:
            change = insert({"id": key, "version": 0})
        elif self.dice.random() < 0.25:
            change = delete(old)
        elif self.dice.random() < 0.25 and other_key not in self.by_id:
            change = update(old, id=other_key, version=old["version"] + 1)
        else:
            change = update(old, version=old["version"] + 1)

        if change.after:
            self.by_id[change.after["id"]] = change.after
        return change

    def write_until(self, stopping: threading.Event) -> None:
        # The wait only paces the writer, so that it leaves the processor to the pipeline.
        while not stopping.wait(0.05):
            self.write(self.tables[0], [self.next_change() for _ in range(20)])

    @contextmanager
    def running(self) -> Iterator[None]:
        stopping = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(self.write_until, stopping)
            try:
                yield
            finally:
                stopping.set()
        writer.result()

    def rows(self, table: Table) -> list[Row]:
        return list(self.by_id.values())
