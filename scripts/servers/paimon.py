"""Paimon's own readers, writer and compaction job, for tables in a filesystem catalog."""

import json
import pickle
import re
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow.ipc

from .common import Server, installed
from .flink import FlinkJob
from .s3 import S3

Row = dict[str, Any]
# As in a schema file: "INT NOT NULL", or {"type": "ARRAY", "element": "INT"}.
Type = str | dict[str, Any]

EPOCH = datetime(1970, 1, 1)
MICROSECOND, MILLISECOND = timedelta(microseconds=1), timedelta(milliseconds=1)


class PaimonError(Exception):
    """Paimon's exception, with its stack trace."""


@dataclass
class Snapshot:
    id: int
    user: str
    identifier: int
    kind: str
    properties: dict[str, str]


@dataclass
class DataFile:
    path: str  # Below the table's folder.
    bucket: int
    level: int
    rows: int
    schema_id: int
    min_sequence: int
    max_sequence: int


@dataclass
class Description:
    schema_id: int
    columns: dict[str, Type]
    field_ids: dict[str, int]
    primary_keys: list[str]
    partition_keys: list[str]
    options: dict[str, str]
    snapshots: list[Snapshot]
    files: list[DataFile]


class Paimon(Server):
    """One JVM with Paimon's library, so that only the first request pays for its start."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()

    def initialize(self) -> None:
        """Each request names its warehouse."""

    def command(self) -> Sequence[str | Path]:
        options = ["-Xmx1g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", f"-Djava.io.tmpdir={self.folder}"]
        # Casts and the names of partition folders depend on the zone and the locale.
        options += ["-Duser.timezone=UTC", "-cp", f"{installed('paimon')}/*"]
        return ["env", "LC_ALL=C.UTF-8", installed("java"), *options, Path(__file__).with_name("Paimon.java")]

    def spawn(self, command: Sequence[str | Path]) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(command, cwd=self.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)

    def is_ready(self) -> bool:
        """The first request waits in the pipe."""
        return True

    def ask(self, request: Mapping[str, Any]) -> Any:
        line = json.dumps(request).encode() + b"\n"
        with self.lock:
            assert self.process and self.process.stdin and self.process.stdout
            try:
                self.process.stdin.write(line)
                self.process.stdin.flush()
                line = self.process.stdout.readline()
            except BrokenPipeError:
                raise self.failure() from None
            except BaseException:
                # After a test's timeout, the next request would get this one's answer.
                self.stop()
                self.start()
                raise
        if not line:
            raise self.failure()
        answer = json.loads(line)
        if "error" in answer:
            raise PaimonError(answer["error"])
        return answer["result"]

    def table(self, warehouse: Path, name: str) -> "PaimonTable":
        """The name is `database.table`. The table need not exist yet."""
        return PaimonTable(self, warehouse, name)


@dataclass
class PaimonTable:
    paimon: Paimon
    warehouse: Path
    name: str

    def ask(self, action: str, **arguments: Any) -> Any:
        return self.paimon.ask(
            {"action": action, "warehouse": str(self.warehouse.absolute()), "table": self.name, **arguments}
        )

    def exists(self) -> bool:
        return bool(self.ask("exists"))

    def create(
        self,
        columns: Mapping[str, Type],
        primary_keys: Sequence[str] = (),
        partition_keys: Sequence[str] = (),
        options: Mapping[str, str] | None = None,
    ) -> None:
        keys = {"primary_keys": list(primary_keys), "partition_keys": list(partition_keys)}
        self.ask("create", columns=dict(columns), options=dict(options or {}), **keys)

    def set_option(self, key: str, value: str) -> None:
        self.ask("set", key=key, value=value)

    def reset_option(self, key: str) -> None:
        self.ask("reset", key=key)

    def add_column(self, column: str, type_: str) -> None:
        self.ask("add-column", column=column, type=type_)

    def drop(self) -> None:
        self.ask("drop")

    def roll_back(self, snapshot: int) -> None:
        self.ask("roll-back", snapshot=snapshot)

    def rows(self, where: Mapping[str, Any] | None = None) -> list[Row]:
        """`where` has the values that columns must equal. Paimon prunes by it, so wrong buckets or statistics show."""
        types = types_of(self.ask("fields")) if where else {}
        answer = self.ask("read", where={name: encode(value, types[name]) for name, value in (where or {}).items()})
        return [decode(row, {"type": "ROW", "fields": answer["fields"]}) for row in answer["rows"]]

    def describe(self) -> Description:
        answer = self.ask("describe")
        schema = answer["schema"]
        snapshots = [
            Snapshot(s["id"], s["commitUser"], s["commitIdentifier"], s["commitKind"], s.get("properties", {}))
            for s in answer["snapshots"]
        ]
        return Description(
            schema_id=schema["id"],
            columns=types_of(schema["fields"]),
            field_ids={field["name"]: field["id"] for field in schema["fields"]},
            primary_keys=schema["primaryKeys"],
            partition_keys=schema["partitionKeys"],
            # The catalog adds the path. It is not in the schema file.
            options={key: value for key, value in schema["options"].items() if key != "path"},
            snapshots=sorted(snapshots, key=lambda snapshot: snapshot.id),
            files=[DataFile(**file) for file in answer["files"]],
        )

    def write(self, rows: Iterable[Row], kind: str = "+I") -> None:
        """One commit, by a new user. A column that a row leaves out is NULL. The kind "-D" deletes."""
        row_type = {"type": "ROW", "fields": self.ask("fields")}
        self.ask("write", rows=[encode(row, row_type) for row in rows], kind=kind)

    def overwrite(self, rows: Iterable[Row]) -> None:
        """As INSERT OVERWRITE does."""
        row_type = {"type": "ROW", "fields": self.ask("fields")}
        self.ask("overwrite", rows=[encode(row, row_type) for row in rows])

    def truncate(self) -> None:
        self.ask("truncate")

    def compact(self) -> None:
        """Compacts fully. As any commit of Paimon's does, it expires the snapshots that the options let go."""
        self.ask("compact")

    def expire(self, keep: int = 1) -> int:
        """Expires all but the latest snapshots, and returns how many."""
        return int(self.ask("expire", keep=keep))


def types_of(fields: Iterable[dict[str, Any]]) -> dict[str, Type]:
    return {field["name"]: field["type"] for field in fields}


def root_of(type_: Any) -> str:
    """The type's name without parameters or nullability."""
    text = type_ if isinstance(type_, str) else type_["type"]
    return "TIMESTAMP_LTZ" if "LOCAL TIME ZONE" in text else re.split(r"[ (]", text)[0]


def decode(value: Any, type_: Any) -> Any:
    """From the form that Paimon.java describes."""
    if value is None:
        return None
    match root_of(type_):
        case "FLOAT" | "DOUBLE":
            return float(value)
        case "DECIMAL":
            return Decimal(value)
        case "BYTES" | "BINARY" | "VARBINARY":
            return bytes.fromhex(value)
        case "DATE":
            return EPOCH.date() + timedelta(days=value)
        case "TIME":
            return (EPOCH + value * MILLISECOND).time()
        case "TIMESTAMP":
            return EPOCH + value * MICROSECOND
        case "TIMESTAMP_LTZ":
            return EPOCH.replace(tzinfo=UTC) + value * MICROSECOND
        case "ARRAY":
            return [decode(element, type_["element"]) for element in value]
        case "MAP":
            return {decode(key, type_["key"]): decode(item, type_["value"]) for key, item in value}
        case "ROW":
            return {f["name"]: decode(item, f["type"]) for f, item in zip(type_["fields"], value, strict=True)}
    return value


def encode(value: Any, type_: Any) -> Any:
    match value:
        case float():
            # JSON's spelling of NaN and the infinities is also Java's.
            return json.dumps(value)
        case Decimal():
            return str(value)
        case bytes():
            return value.hex()
        case datetime():
            return (value - (EPOCH.replace(tzinfo=UTC) if value.tzinfo else EPOCH)) // MICROSECOND
        case date():
            return (value - EPOCH.date()).days
        case time():
            return (datetime.combine(EPOCH, value) - EPOCH) // MILLISECOND
        case list():
            return [encode(element, type_["element"]) for element in value]
        case dict() if root_of(type_) == "MAP":
            return [[encode(key, type_["key"]), encode(item, type_["value"])] for key, item in value.items()]
        case dict():
            types = types_of(type_["fields"])
            if unknown := value.keys() - types.keys():
                raise KeyError(f"no such fields: {sorted(unknown)}")
            return [encode(value.get(name), field_type) for name, field_type in types.items()]
    return value


# Arrow's stream carries the rows between the two versions of pyarrow.
PYPAIMON_READ = """
import pickle, sys
import pyarrow, pypaimon

options, name, where = pickle.load(sys.stdin.buffer)
read = pypaimon.CatalogFactory.create(options).get_table(name).new_read_builder()
if where:
    builder = read.new_predicate_builder()
    filters = [builder.is_null(key) if value is None else builder.equal(key, value) for key, value in where.items()]
    read = read.with_filter(builder.and_predicates(filters))
rows = read.new_read().to_arrow(read.new_scan().plan().splits())
with pyarrow.ipc.new_stream(sys.stdout.buffer, rows.schema) as stream:
    stream.write_table(rows)
"""


def pypaimon_rows(
    warehouse: Path | str, name: str, where: Mapping[str, Any] | None = None, s3: S3 | None = None
) -> list[Row]:
    """Reads with pypaimon, in a new process. With `s3`, the warehouse is a prefix in that server's bucket."""
    options = {"warehouse": str(warehouse)}
    if s3:
        options = {
            "warehouse": f"s3://{s3.bucket}/{warehouse}",
            "fs.s3.endpoint": s3.endpoint,
            "fs.s3.path-style-access": "true",
            "fs.s3.region": s3.region,
            "fs.s3.accessKeyId": s3.access_key,
            "fs.s3.accessKeySecret": s3.secret_key,
        }
    command: list[str | Path] = [installed("pypaimon") / "bin/python", "-I", "-c", PYPAIMON_READ]
    request = pickle.dumps((options, name, dict(where or {})))
    done = subprocess.run(command, input=request, capture_output=True, timeout=120)
    if done.returncode != 0:
        raise PaimonError(done.stderr.decode())
    return list(pyarrow.ipc.open_stream(done.stdout).read_all().to_pylist(maps_as_pydicts="strict"))


class CompactionJob(FlinkJob):
    """Paimon's dedicated compaction job in streaming mode. The table must exist. `options` override the table's.

    A conflict fails the job, and a truncate causes one. With `restart`, Flink then restarts it, as in production.
    It compacts again after further writes. Without `restart`, leaving the context raises the job's error.
    After a schema change of a table with a key, only a new job compacts again.
    """

    def __init__(
        self, warehouse: Path, name: str, options: Mapping[str, str] | None = None, *, restart: bool = False
    ) -> None:
        settings = {
            "execution.runtime-mode": "streaming",
            "execution.checkpointing.interval": "500 ms",
            "parallelism.default": "1",
            # The call then lasts as long as the job, and fails with it.
            "table.dml-sync": "true",
        }
        if restart:
            settings |= {"restart-strategy.type": "fixed-delay", "restart-strategy.fixed-delay.attempts": "1000"}
        overrides = {"continuous.discovery-interval": "200 ms", **(options or {})}
        listed = ",".join(f"{key}={value}" for key, value in overrides.items())
        statements = [
            *(f"SET '{key}' = '{value}'" for key, value in settings.items()),
            f"CREATE CATALOG paimon WITH ('type' = 'paimon', 'warehouse' = '{warehouse.absolute()}')",
            "USE CATALOG paimon",
            f"CALL sys.compact(`table` => '{name}', options => '{listed}')",
        ]
        # A call returns no job to ask for its state, so the log has to tell.
        states = "-Dorg.slf4j.simpleLogger.log.org.apache.flink.runtime.executiongraph=info"
        super().__init__(";\n\n".join(statements), ["-Xmx1g", "-XX:TieredStopAtLevel=1", "-Duser.timezone=UTC", states])

    def command(self) -> Sequence[str | Path]:
        command = list(super().command())
        class_path = command.index("-cp") + 1
        command[class_path] = f"{command[class_path]}:{next(installed('paimon').glob('paimon-flink-*.jar'))}"
        return ["env", "LC_ALL=C.UTF-8", *command]

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def is_ready(self) -> bool:
        return "switched from INITIALIZING to RUNNING" in self.log()

    def check(self) -> None:
        """Raises if the job has failed for good."""
        log = self.log()
        if "switched from state RUNNING to FAILING" in log or (self.process and self.process.poll() is not None):
            causes = dict.fromkeys(re.findall(r"^Caused by: .*", log, re.MULTILINE))
            raise PaimonError("\n".join(["the compaction job has failed", *causes]) if causes else log[-3000:])

    def __exit__(self, *error: object) -> None:
        try:
            if error and error[0] is None:
                self.check()
        finally:
            super().__exit__()
