"""Reads a pipeline's warehouse with pyiceberg."""

from pathlib import Path
from typing import Any

from pyiceberg.catalog.sql import SqlCatalog


def open_catalog(warehouse: Path) -> SqlCatalog:
    return SqlCatalog("pipeline", uri=f"sqlite:///{warehouse}/catalog.db", warehouse=f"file://{warehouse}")


def read_rows(warehouse: Path, *table: str) -> list[dict[str, Any]]:
    with open_catalog(warehouse) as catalog:
        rows: list[dict[str, Any]] = catalog.load_table(table).scan().to_arrow().to_pylist()
    return rows
