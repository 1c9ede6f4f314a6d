"""The Iceberg sink in the conformance suite. Its tables are read with pyiceberg."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import RestCatalog

from conformance import Block, Feature, Guarantee, Row, Table, TableSinkDriver
from support.gateway import SECRET, Gateway
from warehouse import open_catalog


class Iceberg(TableSinkDriver):
    name = "iceberg"
    guarantee = Guarantee.EXACTLY_ONCE
    features = (
        Feature.SCHEMA_CHANGES | Feature.WIDENING | Feature.TRUNCATE | Feature.KEYLESS_TABLES | Feature.LOST_REPLY
    )
    crash_points = ("table-committed",)

    # The catalog is a local one, unless replies are to be lost. Then it is a REST catalog behind this gateway.
    gateway: Gateway | None = None

    def block(self) -> Block:
        catalog = {"warehouse": "warehouse"}
        if self.gateway:
            catalog = {"type": "rest", "uri": self.gateway.uri, "warehouse": "main lake", "credential": f"me:{SECRET}"}
            catalog |= self.gateway.rest.storage()
        return {"type": "iceberg"} | {f"catalog.properties.{key}": value for key, value in catalog.items()}

    def open_catalog(self) -> Catalog:
        if self.gateway:
            return RestCatalog("lake", uri=self.gateway.rest.uri, **self.gateway.rest.s3.settings())
        return open_catalog(self.folder / "warehouse")

    def rows(self, table: Table) -> list[Row]:
        with self.open_catalog() as catalog:
            rows: list[Row] = catalog.load_table((table.namespace, table.name)).scan().to_arrow().to_pylist()
        return rows

    def use_proxy(self) -> None:
        self.gateway = self.cleanup.enter_context(Gateway(self.fixture("rest")))

    @contextmanager
    def losing_replies(self) -> Iterator[None]:
        assert self.gateway
        self.gateway.replies_to_lose = sys.maxsize
        yield
        self.gateway.replies_to_lose = 0
