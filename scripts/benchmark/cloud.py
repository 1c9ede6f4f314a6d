"""S3 and a REST catalog, as far from the pipeline as a cloud's are."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import pyarrow
import pyiceberg.catalog.rest
from pyiceberg.catalog import Catalog
from pyiceberg.table import StaticTable, Table

from servers import S3, DelayProxy, RestCatalog
from servers.delay import Request

from .bench import Bench, Block, expect, totals

S3_DELAY = 0.03
CATALOG_DELAY = 0.1


@dataclass
class Cloud:
    """Only the tool that is measured goes through the proxies. The catalog and the checks reach S3 directly."""

    rest: RestCatalog
    s3_proxy: DelayProxy
    catalog_proxy: DelayProxy

    def properties(self) -> dict[str, str]:
        """Of the catalog, by the names that Iceberg's Java library gives them."""
        return self.rest.storage() | {"uri": self.catalog_proxy.uri, "s3.endpoint": self.s3_proxy.uri}

    def sink(self) -> Block:
        properties = {f"catalog.properties.{key}": value for key, value in self.properties().items()}
        return {"type": "iceberg", "catalog.properties.type": "rest", **properties}

    def requests(self) -> Counter[Request]:
        return self.catalog_proxy.requests() + self.s3_proxy.requests()

    def open_catalog(self) -> Catalog:
        return pyiceberg.catalog.rest.RestCatalog("lake", uri=self.rest.uri, **self.rest.s3.settings())

    def warm_up(self) -> None:
        """A new catalog takes seconds over its first table, which a catalog in service does not."""
        catalog = self.open_catalog()
        rows = pyarrow.table({"id": [1]})
        catalog.create_namespace("warm")
        catalog.create_table("warm.up", rows.schema).append(rows)
        catalog.drop_table("warm.up")

    def load(self, *table: str) -> Table:
        loaded: Table = self.open_catalog().load_table(table)
        return loaded

    def load_version(self, metadata_file: str) -> Table:
        return StaticTable.from_metadata(metadata_file, self.rest.s3.settings())

    def metadata_files(self) -> dict[str, str]:
        """By table, from the catalog's own database, since loading hundreds of tables takes longer than a commit."""
        with closing(sqlite3.connect(f"file:{self.rest.folder}/catalog.db?mode=ro", uri=True, timeout=30)) as database:
            return dict(database.execute("SELECT table_name, metadata_location FROM iceberg_tables"))

    def expect_orders(self, bench: Bench) -> None:
        expect(totals(self.load(bench.database.namespace, "orders")), bench.database.totals())
        if not self.s3_proxy.requests():
            raise RuntimeError("the files did not go through the proxy")


@contextmanager
def open_cloud() -> Iterator[Cloud]:
    with (
        S3() as s3,
        RestCatalog(s3) as rest,
        DelayProxy(s3.port, S3_DELAY) as s3_proxy,
        DelayProxy(rest.port, CATALOG_DELAY) as catalog_proxy,
    ):
        cloud = Cloud(rest, s3_proxy, catalog_proxy)
        cloud.warm_up()
        yield cloud
