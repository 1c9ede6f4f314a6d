"""The suite that every source and sink must pass.

A connector joins it with a file `connectors/NAME/conformance.py` that holds a driver: a subclass of `TableSinkDriver`,
`HistorySinkDriver` or `SourceDriver`. Their docstrings, in `drivers.py`, are the whole contract. This runs the cases of
one connector:

    pytest tests/conformance -m "connector(name='NAME')"
"""

import pytest

pytest.register_assert_rewrite("conformance.checks", "conformance.trial")

from .drivers import Feature, Guarantee, HistorySinkDriver, SourceDriver, TableSinkDriver  # noqa: E402
from .model import Block, Change, Row, Table, Type, parse_json  # noqa: E402

__all__ = [
    "Block",
    "Change",
    "Feature",
    "Guarantee",
    "HistorySinkDriver",
    "Row",
    "SourceDriver",
    "Table",
    "TableSinkDriver",
    "Type",
    "parse_json",
]
