"""Reads a pipeline's warehouse with pyiceberg."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.catalog.sql import SqlCatalog
from sqlalchemy.exc import OperationalError

if TYPE_CHECKING:
    from servers import S3, Glue, Metastore


def open_catalog(warehouse: Path) -> SqlCatalog:
    settings = {"uri": f"sqlite:///{warehouse}/catalog.db", "warehouse": f"file://{warehouse}"}
    try:
        return SqlCatalog("pipeline", **settings)
    except OperationalError:
        # pyiceberg creates the catalog's tables if it finds none, and a pipeline that starts may just have done so.
        return SqlCatalog("pipeline", **settings)


def open_hive(metastore: "Metastore") -> Catalog:
    return load_catalog("lake", type="hive", uri=metastore.uri, **{"hive.hive2-compatible": "true"})


def open_glue(glue: "Glue", s3: "S3") -> Catalog:
    login = {"glue.access-key-id": s3.access_key, "glue.secret-access-key": s3.secret_key, "glue.region": s3.region}
    return load_catalog("lake", type="glue", **{"glue.endpoint": glue.uri}, **login, **s3.settings())


def read_rows(warehouse: Path, *table: str) -> list[dict[str, Any]]:
    with open_catalog(warehouse) as catalog:
        rows: list[dict[str, Any]] = catalog.load_table(table).scan().to_arrow().to_pylist()
    return rows
