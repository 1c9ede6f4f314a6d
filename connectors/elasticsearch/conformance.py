"""The search sink in the conformance suite. Its indexes are read with OpenSearch's own client."""

from functools import cached_property
from typing import Any

from conformance import Block, Feature, Guarantee, Row, Table, Type
from conformance.sinks import ProxiedDriver
from support.proxy import ReplyLoser
from support.search import new_indexes


class OnOpenSearch2(ProxiedDriver):
    name = "elasticsearch"
    tool = "opensearch"
    guarantee = Guarantee.EXACTLY_ONCE
    features = Feature.SCHEMA_CHANGES | Feature.WIDENING | Feature.TRUNCATE | Feature.LOST_REPLY
    crash_points = ("search-sent",)
    gives_json = True

    @cached_property
    def indexes(self) -> Any:
        indexes = new_indexes(self.fixture("servers"), self.tool, self.namespace)
        self.cleanup.callback(indexes.drop)
        return indexes

    def block(self) -> Block:
        if self.uses_proxy:
            self.proxy = self.cleanup.enter_context(ReplyLoser(self.indexes.server.port, b"/_bulk"))
        block: Block = self.indexes.block(self.proxy.port if self.uses_proxy else None)
        return block

    def rows(self, table: Table) -> list[Row]:
        """A document has no field for a column that was added after it."""
        rows = [dict.fromkeys(table.columns) | document for document in self.indexes.rows(table.name)]
        for name, column_type in table.columns.items():
            if column_type in (Type.TIMESTAMP, Type.TIMESTAMP_TZ):
                rows = [row | {name: row[name] and row[name].replace("T", " ")} for row in rows]
        return rows


class OnOpenSearch3(OnOpenSearch2):
    name = "elasticsearch-opensearch-3"
    tool = "opensearch-3"
    is_variant = True


class OnElasticsearch8(OnOpenSearch2):
    name = "elasticsearch-8"
    tool = "elasticsearch"
    is_variant = True
