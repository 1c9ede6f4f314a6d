"""A workload whose tables are also migrated, paused and, on MySQL, changed by cascades."""

import time
from decimal import Decimal
from itertools import pairwise

from servers import wait_for

from .kafka import current_rows, read_topic, replay
from .workload import Workload

# The keys of one table or partition. Half of them have a row to begin with.
SPAN = 200
PARTITIONS = 3
COLUMNS = "id int PRIMARY KEY, version int NOT NULL DEFAULT 0, v decimal(12, 3)"
# A new copy of a table mends whatever it had lost before, so each kind of upheaval has a table of its own.
# Only `retyped` gets two kinds, so that one rebuild can begin during another.
TABLES = ["widened", "retyped", "parted", "emptied", "fragile"]
# Each refers to the one before it.
FAMILY = ["parent", "child", "grandchild"]
FAMILY_TABLES = [f"CREATE TABLE parent ({COLUMNS})"] + [
    f"CREATE TABLE {table} ({COLUMNS}, up int, FOREIGN KEY (up) REFERENCES {above} (id) ON DELETE CASCADE)"
    for above, table in pairwise(FAMILY)
]


def amount(dice):
    return f"{dice.randrange(1, 1000)}.{dice.randrange(1000):03}"


class Upheavals(Workload):
    def __init__(self, database, dice):
        super().__init__(database)
        self.dice, self.is_mysql = dice, database.source()["type"] == "mysql"
        self.defaults, self.scale, self.first_partition, self.has_bad_row = {}, 3, 0, False
        self.kinds = ["add_column", "retype", "drop_partition", "truncate", "pause_table", "resume_table"]
        self.kinds += ["cascade"] * self.is_mysql
        self.done = []
        for table in TABLES:
            if table != "parted":
                database.execute(f"CREATE TABLE {table} ({COLUMNS})")
                self.fill(table)
        database.log_whole_old_rows("fragile")
        first = f" (PARTITION p0 VALUES LESS THAN ({SPAN}))" if self.is_mysql else ""
        database.execute(f"CREATE TABLE parted ({COLUMNS}) PARTITION BY RANGE (id){first}")
        if self.is_mysql:
            self.fill("parted")
            self.create_family()
        for number in range(1 if self.is_mysql else 0, PARTITIONS):
            self.add_partition(number)

    def create_family(self):
        self.database.execute(*FAMILY_TABLES, self.database.fill("parent", "n, 0, 1", SPAN))
        for table in FAMILY[1:]:
            self.database.execute(self.database.fill(table, f"n, 0, 1, 1 + n * 7 % {SPAN}", 3 * SPAN))

    def tables(self):
        return super().tables() + TABLES + FAMILY * self.is_mysql

    def configure(self, pipeline):
        """A row of `fragile` whose `v` is 0 pauses that table."""
        self.pipeline, self.fragile = pipeline, f"{self.database.namespace}.fragile"
        pipeline.settings["on-table-error"] = "pause"
        # A projection would count as a mask, and the tables that resemble this one would be held back.
        pipeline.rules["transform"] = {"source-table": self.fragile, "filter": "1 / CAST(v AS INT) >= 0"}

    def execute(self, statement):
        """The server may choose this statement, and not a writer's, to end a deadlock."""

        def has_run():
            try:
                self.database.execute(statement)
            except Exception as error:
                if "deadlock" not in str(error).lower():
                    raise
                return False
            return True

        wait_for(has_run, statement[:60])

    def insert(self, table, rows):
        """A writer may have taken one of the keys."""
        target = f"INTO {table} (id, v) VALUES {rows}"
        return f"INSERT IGNORE {target}" if self.is_mysql else f"INSERT {target} ON CONFLICT DO NOTHING"

    def fill(self, table, first=0):
        """The keys differ each time, so that a row which a sink has wrongly kept is not simply overwritten."""
        keys = self.dice.sample(range(first, first + SPAN), SPAN // 2)
        self.execute(self.insert(table, ", ".join(f"({key}, {amount(self.dice)})" for key in keys)))

    def add_partition(self, number):
        start, end = number * SPAN, (number + 1) * SPAN
        self.execute(
            f"ALTER TABLE parted ADD PARTITION (PARTITION p{number} VALUES LESS THAN ({end}))"
            if self.is_mysql
            else f"CREATE TABLE p{number} PARTITION OF parted FOR VALUES FROM ({start}) TO ({end})"
        )
        self.fill("parted", start)

    def statement(self, dice):
        if dice.random() < 0.6:
            return super().statement(dice)
        table = dice.choice(TABLES + FAMILY * self.is_mysql)
        key = dice.randrange(3 * SPAN if table in FAMILY[1:] else SPAN)
        if table == "parted":
            key += (self.first_partition + dice.randrange(PARTITIONS)) * SPAN
        update = f"UPDATE {table} SET version = version + 1, v = {amount(dice)} WHERE id = {key}"
        insert, delete = self.insert(table, f"({key}, {amount(dice)})"), f"DELETE FROM {table} WHERE id = {key}"
        if table in FAMILY[1:]:
            above = f"{FAMILY[FAMILY.index(table) - 1]} WHERE id >= {dice.randrange(SPAN)} ORDER BY id LIMIT 1"
            insert = f"INSERT IGNORE INTO {table} SELECT {key}, 0, 1, id FROM {above}"
        return dice.choice([insert, insert, insert, update, update, delete])

    def upheave(self):
        """Brings about the next one. A round has every kind once, in a random order."""
        kinds = self.kinds
        if len(self.done) == len(kinds):
            # The first round may fall within the snapshot. The second must meet rows that the sinks already have.
            self.await_status(lambda status: status["phase"] == "streaming", "the snapshot to end")
        if len(self.done) % len(kinds) == 0:
            self.dice.shuffle(kinds)
            earlier, later = sorted(map(kinds.index, ["pause_table", "resume_table"]))
            kinds[earlier], kinds[later] = "pause_table", "resume_table"
        self.done.append(kinds[len(self.done) % len(kinds)])
        getattr(self, self.done[-1])()

    def add_column(self):
        default = len(self.defaults) + 1
        self.defaults[f"c{default}"] = default
        for table in "widened", "retyped":
            self.execute(f"ALTER TABLE {table} ADD c{default} int NOT NULL DEFAULT {default}")

    def retype(self):
        """Iceberg cannot change a scale in place, and the smaller one rounds the rows with no trace in the log."""
        self.scale = 1 if self.scale == 3 else 3
        self.execute(self.database.retype("retyped", "v", f"decimal(12, {self.scale})"))

    def drop_partition(self):
        oldest = self.first_partition
        self.add_partition(oldest + PARTITIONS)
        self.first_partition += 1
        self.execute(f"ALTER TABLE parted DROP PARTITION p{oldest}" if self.is_mysql else f"DROP TABLE p{oldest}")

    def truncate(self):
        self.execute("TRUNCATE TABLE emptied")
        self.fill("emptied")

    def cascade(self):
        """The writers' deletes cascade too, but only to a few rows at a time."""
        parents = "SELECT DISTINCT child.up FROM child JOIN grandchild ON grandchild.up = child.id ORDER BY 1 LIMIT 20"
        keys = self.database.value(f"SELECT GROUP_CONCAT(up) FROM ({parents}) parents")
        assert keys, "no parent has a grandchild"
        self.execute(f"DELETE FROM parent WHERE id IN ({keys})")
        # The writers alone would add rows more slowly than the cascades of a long campaign remove them.
        self.execute(self.insert("parent", ", ".join(f"({key}, 2)" for key in keys.split(","))))
        for above, table in ("parent", "child"), ("child", "grandchild"):
            first = self.dice.randrange(2 * SPAN)
            self.execute(f"INSERT IGNORE INTO {table} SELECT id + {first}, 0, 2, id FROM {above} WHERE id < {SPAN}")

    def await_status(self, condition, what):
        # The last run to be started may be one that was refused because another has the state.
        run = next(run for run in reversed(self.pipeline.runs) if run.process.poll() is None)
        run.until(lambda: condition(run.status()), what, 240)

    def await_paused(self, *tables):
        self.await_status(
            lambda status: [entry["table"] for entry in status["paused"]] == list(tables),
            f"the paused tables to be {list(tables)}",
        )

    def pause_table(self):
        # Otherwise `resume_table` could take the last pause for this one.
        self.await_paused()
        self.execute("INSERT INTO fragile (id, v) VALUES (-1, 0)")
        self.has_bad_row = True

    def resume_table(self):
        self.await_paused(self.fragile)
        # Until the run has passed the bad row, a re-snapshot would meet it again.
        paused_at = time.time()
        self.await_status(lambda status: (status["delivered_until"] or 0) > paused_at, "the run to pass the bad row")
        self.execute("DELETE FROM fragile WHERE id = -1")
        self.pipeline.resnapshot(self.fragile)
        self.has_bad_row = False

    def by_id(self, table, rows):
        """A topic gets no record for a new column, so its older records stand for rows that have the default."""
        defaults = self.defaults if table in ("widened", "retyped") else {}
        return sorted((defaults | row | {"v": Decimal(row["v"])} for row in rows), key=lambda row: row["id"])

    def assert_delivered(self, pipeline, kafka):
        super().assert_delivered(pipeline, kafka)
        kinds = {sink["type"] for sink in pipeline.sinks}
        for table in TABLES + FAMILY * self.is_mysql:
            if "kafka" in kinds:
                # A repair may send a key again, or several changes as one. Cascades need no repair.
                records = read_topic(kafka, f"{self.database.namespace}.{table}")
                rows = replay(records) if table in FAMILY else current_rows(records, has_gaps=table == "fragile")
                assert self.by_id(table, rows) == self.by_id(table, self.database.rows(table)), table
            if "iceberg" in kinds:
                pipeline.assert_iceberg_is_current(table)
        if "iceberg" in kinds:
            assert pipeline.iceberg("retyped").schema().find_type("v").scale == self.scale
