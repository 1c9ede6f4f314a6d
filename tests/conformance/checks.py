"""What a history of changes must add up to."""

from dataclasses import asdict
from types import SimpleNamespace

from support.kafka import replay

from .model import Change, Row, Table


def replay_exactly(table: Table, history: list[Change]) -> list[Row]:
    """The rows that a history leaves. It fails unless each key has one valid history, with no gap and no repeat."""
    records = [SimpleNamespace(key=table.key_of(change.row) or None, value=asdict(change)) for change in history]
    rows: list[Row] = replay(records)
    return rows


def replay_with_repeats(table: Table, history: list[Change]) -> list[Row]:
    """The rows that a history leaves if the last change of each key wins. It fails if an update is missing."""
    rows: dict[object, Row] = {}
    versions = set()
    for change in history:
        key = table.key_of(change.row)
        if change.after is None:
            rows.pop(key, None)
            continue

        rows[key] = change.after
        if (version := change.after.get("version")) is not None:
            assert change.op != "u" or (key, version - 1) in versions, f"the change before {change} is missing"
            versions.add((key, version))
    return list(rows.values())
