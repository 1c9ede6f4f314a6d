"""Tables with every kind of key, and writers that insert, update, delete and change keys in all of them."""

import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from .kafka import read_topic, replay
from .pipeline import in_order

ROWS = 1500
# Letters whose order by collation is not their order by code point.
LETTERS = "aBéZ_ñ"

# Each table's key for the number n.
KEYS = {
    "numbered": lambda n: {"id": n},
    "composite": lambda n: {"region": n % 3, "id": n // 3},
    "named": lambda n: {"id": f"{LETTERS[n % 6]}{LETTERS[n // 6 % 6]}{n}"},
    "uuids": lambda n: {"id": str(uuid.uuid5(uuid.NAMESPACE_OID, str(n)))},
    # Three equal rows to begin with.
    "keyless": lambda n: {"id": n // 3},
}


def literals(key):
    return ", ".join(map(repr, key.values()))


def equals(key, joiner):
    return joiner.join(f"{column} = {value!r}" for column, value in key.items())


class Workload:
    def __init__(self, database):
        self.database = database
        keys = {
            "numbered": "id bigint, {}, PRIMARY KEY (id)",
            "composite": "region smallint, id int, {}, PRIMARY KEY (region, id)",
            "named": f"id {database.collated_text}, {{}}, PRIMARY KEY (id)",
            "uuids": f"id {database.uuid}, {{}}, PRIMARY KEY (id)",
            "keyless": "id int, {}",
        }
        for table, columns in keys.items():
            values = ", ".join(f"({literals(KEYS[table](n))}, 0, 'first')" for n in range(0, 2 * ROWS, 2))
            database.execute(
                f"CREATE TABLE {table} ({columns.format('version int NOT NULL, note varchar(40)')})",
                f"INSERT INTO {table} VALUES {values}",
            )
        for table in "composite", "keyless":
            database.log_whole_old_rows(table)
        self.commits, self.longest_pause, self.outlasts_restarts = 0, 0.01, False

    def tables(self):
        return list(KEYS)

    @staticmethod
    def statement(dice):
        table = dice.choice(list(KEYS))
        key, other = (KEYS[table](dice.randrange(2 * ROWS + 100)) for _ in range(2))
        where = f"WHERE {equals(key, ' AND ')}"
        update = f"UPDATE {table} SET version = version + 1, note = 'n{dice.randrange(10**6)}'"
        return dice.choice(
            [
                f"INSERT INTO {table} VALUES ({literals(key)}, 0, NULL)",
                f"DELETE FROM {table} {where}",
                f"{update} {where}",
                f"{update} {where}",
                f"{update}, {equals(other, ', ')} {where}",
            ]
        )

    def write(self, seed, stopping, failures):
        dice = random.Random(seed)
        while not stopping.is_set() and not failures:
            try:
                self.write_while_connected(dice, stopping)
            except Exception as error:
                failures.extend([] if self.outlasts_restarts else [error])
                stopping.wait(0.2)

    def write_while_connected(self, dice, stopping):
        with self.database.connect() as connection:
            cursor = connection.cursor()
            while not stopping.is_set():
                try:
                    cursor.execute("BEGIN")
                    for _ in range(dice.randint(1, 5)):
                        cursor.execute(self.statement(dice))
                    # Leaves time for a read to begin inside the transaction.
                    time.sleep(dice.random() * self.longest_pause)
                    cursor.execute("ROLLBACK" if dice.random() < 0.05 else "COMMIT")
                    self.commits += 1
                except Exception as error:
                    if not any(word in str(error).lower() for word in ("duplicate", "deadlock")):
                        raise
                    cursor.execute("ROLLBACK")

    @contextmanager
    def running(self, seed=0):
        stopping, failures = threading.Event(), []
        writers = [threading.Thread(target=self.write, args=(seed * 10 + n, stopping, failures)) for n in range(3)]
        for writer in writers:
            writer.start()
        try:
            yield
        finally:
            stopping.set()
            for writer in writers:
                writer.join()
        assert not failures

    def assert_delivered(self, pipeline, kafka):
        kinds = {sink["type"] for sink in pipeline.sinks}
        for table in KEYS:
            source = in_order(map(with_text_ids, self.database.rows(table)))
            if "kafka" in kinds:
                assert replay(read_topic(kafka, f"{self.database.namespace}.{table}")) == source, table
            if "iceberg" in kinds:
                assert pipeline.iceberg_rows(table) == source, table


def with_text_ids(row):
    return row | {"id": str(row["id"])} if isinstance(row["id"], uuid.UUID) else row


@contextmanager
def beside(work):
    """Runs `work` in a thread, with a function that pauses briefly and tells whether the context has ended."""
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work, lambda: is_over.wait(0.005))
        try:
            yield
        finally:
            is_over.set()
        running.result()
