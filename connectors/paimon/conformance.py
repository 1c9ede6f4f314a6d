"""The Paimon sink in the conformance suite. Its tables are read with Paimon's Java library."""

from conformance import Block, Feature, Guarantee, Row, Table, TableSinkDriver, Type
from servers.paimon import Paimon


class PaimonSink(TableSinkDriver):
    name = "paimon"
    guarantee = Guarantee.EXACTLY_ONCE
    features = Feature.SCHEMA_CHANGES | Feature.WIDENING | Feature.TRUNCATE
    # The suite's times have microseconds, and Paimon keeps milliseconds. tests/test_paimon_types.py covers TIME.
    types = frozenset(Type) - {Type.TIME}
    crash_points = ("paimon-table",)

    def block(self) -> Block:
        return {"type": "paimon", "catalog.properties.warehouse": "paimon"}

    def rows(self, table: Table) -> list[Row]:
        paimon: Paimon = self.fixture("servers")("paimon", Paimon)
        return paimon.table(self.folder / "paimon", table.id).rows()
