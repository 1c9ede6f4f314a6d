"""A pipeline's Paimon warehouse, as Paimon's Java library sees it."""

from servers.paimon import Paimon

from .pipeline import in_order

SINK = {"type": "paimon", "catalog.properties.warehouse": "warehouse"}


class Lake:
    """A table is named without its database, which is the source's namespace unless the name has a dot."""

    def __init__(self, servers, folder, database):
        self.paimon, self.warehouse, self.database = servers("paimon", Paimon), folder / "warehouse", database

    def name(self, table):
        return table if "." in table else f"{self.database.namespace}.{table}"

    def table(self, table):
        return self.paimon.table(self.warehouse, self.name(table))

    def folder(self, table):
        return self.warehouse / self.name(table).replace(".", ".db/")

    def rows(self, table):
        return in_order(self.table(table).rows())

    def values(self, table, column):
        return sorted(row[column] for row in self.rows(table))

    def is_current(self, table):
        return self.table(table).exists() and self.rows(table) == self.database.rows(table)

    def assert_is_current(self, *tables):
        for table in tables:
            assert self.rows(table) == self.database.rows(table), table

    def assert_finds_each_row(self, table, *columns):
        """Paimon looks only in the bucket, the partition and the files where it would have put the row itself."""
        rows = self.database.rows(table)
        for row in rows:
            where = {column: row[column] for column in columns}
            expected = [other for other in rows if all(other[column] == row[column] for column in columns)]
            assert in_order(self.table(table).rows(where)) == expected, (table, where)

    def compact_and_expire(self, table):
        """Leaves only a snapshot of the compaction, as the job does in time."""
        self.table(table).compact()
        self.table(table).expire()
        assert [snapshot.kind for snapshot in self.table(table).describe().snapshots] == ["COMPACT"]
