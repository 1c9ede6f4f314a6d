"""Finds the drivers, and decides which sources and sinks each case runs with."""

import importlib.util
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import pytest

from servers import ROOT

from .drivers import Driver, Feature, Guarantee, SinkDriver, SourceDriver
from .model import Type

SOURCE_ONLY = Feature.RESUMES | Feature.SNAPSHOTS
SINK_ONLY = Feature.KEYLESS_TABLES | Feature.LOST_REPLY


def load_drivers(path: Path) -> list[type[Driver]]:
    spec = importlib.util.spec_from_file_location(f"conformance_of_{path.parent.name}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Driver)]
    drivers = [driver for driver in classes if "name" in vars(driver)]
    assert drivers, f"{path} has no driver with a `name`"
    return drivers


DRIVERS = [driver for path in sorted(ROOT.glob("connectors/*/conformance.py")) for driver in load_drivers(path)]
SOURCES = {driver.name: driver for driver in DRIVERS if issubclass(driver, SourceDriver)}
SINKS = {driver.name: driver for driver in DRIVERS if issubclass(driver, SinkDriver)}

# These have every feature and type between them, so whatever a connector on the other side claims is checked.
REFERENCE_SOURCE = SOURCES["postgres"]
REFERENCE_SINKS = (SINKS["kafka"], SINKS["iceberg"])


@dataclass(frozen=True)
class Pairing:
    """A source and the sinks behind it."""

    source: type[SourceDriver]
    sinks: tuple[type[SinkDriver], ...]

    @property
    def id(self) -> str:
        return f"{self.source.name}-to-{'+'.join(sink.name for sink in self.sinks)}"

    @property
    def subjects(self) -> set[str]:
        """The connectors that this pairing puts to the test."""
        if self.source is not REFERENCE_SOURCE or self.sinks == REFERENCE_SINKS:
            return {self.source.name}
        return {sink.name for sink in self.sinks}

    @property
    def is_main(self) -> bool:
        """Each connector is in one main pairing at least, and `make test` keeps to those where it can."""
        return self.sinks == REFERENCE_SINKS or self.sinks[0] not in REFERENCE_SINKS

    @property
    def has_variant(self) -> bool:
        return self.source.is_variant or any(sink.is_variant for sink in self.sinks)

    @property
    def guarantee(self) -> Guarantee:
        """The weakest of its sinks' guarantees."""
        is_exact = all(sink.guarantee is Guarantee.EXACTLY_ONCE for sink in self.sinks)
        return Guarantee.EXACTLY_ONCE if is_exact else Guarantee.AT_LEAST_ONCE

    @property
    def types(self) -> frozenset[Type]:
        return self.source.types.intersection(*(sink.types for sink in self.sinks))

    def has(self, features: Feature) -> bool:
        """Whether each of the features is claimed by every driver that it concerns."""
        if features & ~SINK_ONLY not in self.source.features:
            return False
        return all(features & ~SOURCE_ONLY in sink.features for sink in self.sinks)


EACH_SOURCE = [Pairing(source, REFERENCE_SINKS) for source in SOURCES.values()]
EACH_SINK = [Pairing(REFERENCE_SOURCE, (sink,)) for sink in SINKS.values()]
EACH_CONNECTOR = EACH_SOURCE + EACH_SINK


def cases(
    pairings: Iterable[Pairing],
    needs: Feature = Feature.NONE,
    is_quick: Callable[[Pairing], bool] = lambda pairing: pairing.is_main,
) -> pytest.MarkDecorator:
    """Runs a test with a `trial` of each pairing that has what it needs. Those that are not quick are heavy."""
    parameters = []
    for pairing in dict.fromkeys(pairings):
        if not pairing.has(needs):
            continue
        marks = [pytest.mark.connector(name=name) for name in pairing.subjects]
        if pairing.has_variant or not is_quick(pairing):
            marks.append(pytest.mark.heavy)
        parameters.append(pytest.param(pairing, id=pairing.id, marks=marks))
    return pytest.mark.parametrize("trial", parameters, indirect=True)
