"""The print sink and the file source in the conformance suite."""

from pathlib import Path

from conformance import Block, Change, Feature, Guarantee, HistorySinkDriver, Table, parse_json
from conformance.sources import DeclaredDriver


class Print(HistorySinkDriver):
    name = "print"
    guarantee = Guarantee.AT_LEAST_ONCE
    features = Feature.SCHEMA_CHANGES | Feature.WIDENING | Feature.TRUNCATE | Feature.KEYLESS_TABLES
    gives_json = True

    def block(self) -> Block:
        return {"type": "print"}

    def history(self, table: Table) -> list[Change]:
        # What follows a run's last line break is a line that a kill has cut short.
        lines = [line for run in self.pipeline.runs for line in run.out_path.read_bytes().split(b"\n")[:-1]]
        records = [record for record in map(parse_json, lines) if record["table"] == table.id]
        return [Change(record["op"], record.get("before"), record.get("after")) for record in records]


class File(DeclaredDriver):
    name = "file"
    features = Feature.NONE

    def block(self) -> Block:
        return {"type": "file", "tables": self.declarations}

    def path(self, table: Table) -> Path:
        return self.folder / f"{table.name}.jsonl"

    def create_log(self, table: Table) -> Block:
        self.path(table).touch()
        return {"path": str(self.path(table))}

    def append(self, table: Table, records: list[bytes]) -> None:
        with self.path(table).open("ab") as file:
            file.writelines(record + b"\n" for record in records)
