"""The Iceberg sink in the conformance suite. Its tables are read with pyiceberg, through the catalog under test."""

from abc import abstractmethod
from typing import ClassVar

from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import RestCatalog

from conformance import Block, Feature, Guarantee, Row, Table
from conformance.sinks import ProxiedDriver
from servers import Glue, Metastore, SeaweedCatalog
from support.gateway import SECRET, Gateway
from support.proxy import ReplyLoser
from warehouse import open_catalog, open_glue, open_hive


class IcebergDriver(ProxiedDriver):
    guarantee = Guarantee.EXACTLY_ONCE
    features = (
        Feature.SCHEMA_CHANGES | Feature.WIDENING | Feature.TRUNCATE | Feature.KEYLESS_TABLES | Feature.LOST_REPLY
    )
    crash_points = ("table-committed",)

    # The bytes that tell a commit from the catalog's other requests.
    commit_words: ClassVar[bytes] = b"add-snapshot"
    proxy: ReplyLoser

    @abstractmethod
    def properties(self) -> dict[str, str]:
        """The catalog's keys, after their prefix."""

    @abstractmethod
    def open_catalog(self) -> Catalog: ...

    def address(self, port: int) -> str:
        """Where the pipeline finds the catalog that listens on this port."""
        if self.uses_proxy:
            self.proxy = self.cleanup.enter_context(ReplyLoser(port, self.commit_words))
            port = self.proxy.port
        return f"127.0.0.1:{port}"

    def block(self) -> Block:
        return {"type": "iceberg"} | {f"catalog.properties.{key}": value for key, value in self.properties().items()}

    def rows(self, table: Table) -> list[Row]:
        with self.open_catalog() as catalog:
            rows: list[Row] = catalog.load_table((table.namespace, table.name)).scan().to_arrow().to_pylist()
        return rows


class Iceberg(IcebergDriver):
    """The catalog is a local one, unless replies are to be lost. Then it is a REST catalog behind a gateway."""

    name = "iceberg"

    def properties(self) -> dict[str, str]:
        if not self.uses_proxy:
            return {"warehouse": "warehouse"}
        rest = self.fixture("rest")
        uri = f"http://{self.address(self.cleanup.enter_context(Gateway(rest)).server_port)}"
        login = {"credential": f"me:{SECRET}", "header.Realm": "main"}
        return {"type": "rest", "uri": uri, "warehouse": "main lake", **login, **rest.storage()}

    def open_catalog(self) -> Catalog:
        if not self.uses_proxy:
            return open_catalog(self.folder / "warehouse")
        rest = self.fixture("rest")
        return RestCatalog("lake", uri=rest.uri, **rest.s3.settings())


class OnHive3(IcebergDriver):
    name = "iceberg-hive3"
    is_variant = True
    commit_words = b"alter_table"

    def metastore(self) -> Metastore:
        part = self.name.removeprefix("iceberg-")
        metastore: Metastore = self.fixture("servers")(part, lambda: Metastore(part))
        return metastore

    def properties(self) -> dict[str, str]:
        return {"type": "hive", "uri": f"thrift://{self.address(self.metastore().port)}", "warehouse": "warehouse"}

    def open_catalog(self) -> Catalog:
        return open_hive(self.metastore())


class OnHive2(OnHive3):
    name = "iceberg-hive2"


class OnGlue(IcebergDriver):
    name = "iceberg-glue"
    is_variant = True
    commit_words = b"AWSGlue.UpdateTable"

    def glue(self) -> Glue:
        glue: Glue = self.fixture("servers")("glue", Glue)
        return glue

    def properties(self) -> dict[str, str]:
        # This needs botocore, which only the heavy tests install.
        from support.aws_fronts import GlueFront

        s3 = self.fixture("s3")
        endpoint = f"http://{self.address(self.cleanup.enter_context(GlueFront(self.glue(), s3)).server_port)}"
        return {"type": "glue", "glue.endpoint": endpoint, "warehouse": f"s3://{s3.bucket}/glue", **s3.catalog_keys()}

    def open_catalog(self) -> Catalog:
        return open_glue(self.glue(), self.fixture("s3"))


class OnSignedRest(IcebergDriver):
    """The catalog checks the signature of each request, and itself signs each request to S3."""

    name = "iceberg-signed-rest"
    is_variant = True

    def properties(self) -> dict[str, str]:
        # This needs botocore, which only the heavy tests install.
        from support.aws_fronts import HostedFront

        rest = self.fixture("rest")
        front = self.cleanup.enter_context(HostedFront(rest))
        front.service, front.signs = "s3tables", "current"
        signing = {"rest.sigv4-enabled": "true", "rest.signing-name": "s3tables", "s3.remote-signing-enabled": "true"}
        return {"type": "rest", "uri": f"http://{self.address(front.server_port)}", **signing, **rest.storage()}

    def open_catalog(self) -> Catalog:
        rest = self.fixture("rest")
        return RestCatalog("lake", uri=rest.uri, **rest.s3.settings())


class OnSeaweed(IcebergDriver):
    name = "iceberg-seaweedfs"
    is_variant = True

    def server(self) -> SeaweedCatalog:
        server: SeaweedCatalog = self.fixture("servers")("seaweed-catalog", SeaweedCatalog)
        return server

    def properties(self) -> dict[str, str]:
        server = self.server()
        uri = f"http://{self.address(server.catalog_port)}"
        return {"type": "rest", "uri": uri, "prefix": server.table_bucket, **server.catalog_keys()}

    def open_catalog(self) -> Catalog:
        server = self.server()
        return RestCatalog("lake", uri=server.uri, prefix=server.table_bucket, **server.settings())
