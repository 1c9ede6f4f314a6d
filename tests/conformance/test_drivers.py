"""No connector, and no claim, escapes the suite."""

import re
from typing import Any

import pytest

from .drivers import Feature
from .model import Type
from .pairings import REFERENCE_SINKS, REFERENCE_SOURCE, SINKS, SOURCES, Pairing


@pytest.mark.parametrize("side", ["source", "sink"])
def test_every_connector_in_the_binary_has_a_driver(check: Any, side: str) -> None:
    refusal = check(f"{side}: {{type: zzzzzzzz}}").stdout
    listed = re.search(r"this release takes: (.*)", refusal)
    assert listed, refusal
    # The suite goes by what a sink holds, and this one holds nothing.
    assert set(listed[1].split(", ")) - {"blackhole"} <= set(SOURCES if side == "source" else SINKS)


def test_the_reference_connectors_can_check_any_claim() -> None:
    reference = Pairing(REFERENCE_SOURCE, REFERENCE_SINKS)
    assert reference.has(~Feature.NONE)
    assert reference.types == set(Type)
