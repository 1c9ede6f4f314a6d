"""Writes the folders of tests/fixtures/v1 that have a `pipeline.yaml` and lack their `stored.tar.gz`.

Give it a debug build of the release, which `scripts/setup released` makes. The README there says what each holds.
"""

import argparse
import json
import os
import shutil
import subprocess
import tarfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from servers import ROOT, S3, Kafka, Postgres
from warehouse import open_catalog, read_rows

FIXTURES = ROOT / "tests/fixtures/v1"
# Iceberg's paths are absolute, so the tests unpack to where the files were written.
UNPACKED = Path("/tmp/pipeline-fixture-v1")


class Writer:
    """Runs one fixture's file, and notes what its source was given."""

    def __init__(self, binary: Path, name: str, stack: ExitStack) -> None:
        self.binary, self.stack, self.fixture, self.folder = binary, stack, FIXTURES / name, UNPACKED / name
        self.environment: dict[str, str] = {}
        self.statements: list[str] = []
        self.topics: dict[str, list[list[object]]] = {}
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        stack.callback(shutil.rmtree, self.folder)
        shutil.copy(self.fixture / "pipeline.yaml", self.folder)

    @cached_property
    def postgres(self) -> Postgres:
        server = self.stack.enter_context(Postgres())
        with server.connect() as admin:
            admin.execute("CREATE DATABASE shop")
            admin.execute("ALTER DATABASE shop SET search_path = shop")
        with server.connect("shop") as connection:
            connection.execute("CREATE SCHEMA shop")
        self.environment["PGPORT"] = str(server.port)
        return server

    @cached_property
    def kafka(self) -> Kafka:
        server = self.stack.enter_context(Kafka())
        self.environment["KAFKA_BROKERS"] = server.address
        return server

    def execute(self, statements: str) -> None:
        with self.postgres.connect("shop") as connection:
            connection.execute(statements.encode())
        self.statements.append(statements.strip())

    def create_topic(self, topic: str, partitions: int = 1) -> None:
        client = AdminClient({"bootstrap.servers": self.kafka.address, "log_level": 0})
        client.create_topics([NewTopic(topic, partitions)])[topic].result()
        self.topics[topic] = [[] for _ in range(partitions)]

    def send(self, topic: str, *records: object, partition: int = 0) -> None:
        producer = Producer({"bootstrap.servers": self.kafka.address, "log_level": 0, "enable.idempotence": True})
        for record in records:
            producer.produce(topic, json.dumps(record).encode(), partition=partition)
        if producer.flush(60):
            raise TimeoutError(f"topic {topic} has not taken its records")
        self.topics[topic][partition] += records

    def command(self, name: str, *arguments: str, fault: str | None = None) -> None:
        environment = os.environ | self.environment | ({"PIPELINE_FAULT": fault} if fault else {})
        command = [str(self.binary), name, "pipeline.yaml", *arguments]
        result = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=240)
        if not ("fault point" in result.stderr if fault else result.returncode == 0):
            raise RuntimeError(f"{self.fixture.name}: `{name}` ended with {result.returncode}:\n{result.stderr}")

    def run(self, fault: str | None = None) -> None:
        self.command("run", "--until-caught-up", fault=fault)

    def store(self) -> None:
        def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
            return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)

        with tarfile.open(self.fixture / "stored.tar.gz", "w:gz") as archive:
            for path in sorted(set(self.folder.iterdir()) - {self.folder / "pipeline.yaml"}):
                archive.add(path, path.name, filter=without_owner)
        if self.statements:
            (self.fixture / "source.sql").write_text("\n".join(self.statements) + "\n")
        if self.topics:
            (self.fixture / "topics.json").write_text(json.dumps(self.topics) + "\n")


def read_as_text(warehouse: Path) -> dict[str, list[object]]:
    """Each table's rows in order, with text for the values that JSON lacks."""
    with open_catalog(warehouse) as catalog:
        tables = sorted(table for namespace in catalog.list_namespaces() for table in catalog.list_tables(namespace))
    texts = {table[-1]: [json.dumps(row, default=str) for row in read_rows(warehouse, *table)] for table in tables}
    return {name: [json.loads(row) for row in sorted(rows)] for name, rows in texts.items()}


def timed(*minutes: int) -> list[object]:
    return [{"id": minute, "at": f"2026-03-01 10:{minute:02}:00"} for minute in minutes]


def change(key: int, old: str | None, new: str | None) -> object:
    before, after = (value and {"id": key, "v": value} for value in (old, new))
    return {"op": "u" if old and new else "d" if old else "c", "before": before, "after": after}


def two_sinks(writer: Writer) -> None:
    writer.execute("CREATE TABLE t (id int PRIMARY KEY, v text);\nCREATE TABLE u (id int PRIMARY KEY);")
    writer.execute("INSERT INTO t VALUES (1, 'one'), (2, 'two'), (3, 'three');\nINSERT INTO u VALUES (1);")
    writer.run()
    writer.execute("UPDATE t SET v = 'uno' WHERE id = 1;\nDELETE FROM t WHERE id = 2;")
    # The checkpoint that a run starts with marks a table of each sink.
    writer.run(fault="table-committed:3")
    writer.store()


def offsets(writer: Writer) -> None:
    writer.create_topic("v1-offsets", 2)
    writer.create_topic("v1-offsets-more")
    writer.send("v1-offsets", *timed(1, 2, 11))
    writer.send("v1-offsets", *timed(3, 12), partition=1)
    writer.send("v1-offsets-more", *timed(13))
    writer.run()
    writer.store()


def s3_state(writer: Writer) -> None:
    s3 = writer.stack.enter_context(S3())
    writer.environment |= {"S3_ENDPOINT": s3.endpoint, "S3_KEY": s3.access_key, "S3_SECRET": s3.secret_key}
    writer.create_topic("v1-s3-state")
    for minutes in (1, 2, 11), (12, 13):
        writer.send("v1-s3-state", *timed(*minutes))
        writer.run()
    for name in s3.names("v1/s3-state"):
        path = writer.folder / "bucket" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(s3.read(name))
    writer.store()


def uncommitted_changes(writer: Writer) -> None:
    """Two commits, and a third that is stored and has not reached the table."""
    topic = f"v1-{writer.fixture.name}"
    writer.create_topic(topic)
    writer.send(topic, *(change(key, None, "a") for key in range(1, 6)))
    writer.run()
    writer.send(topic, change(1, "a", "b"), change(2, "a", None))
    writer.run()
    writer.send(topic, change(3, "a", "c"))
    # The first pass is the checkpoint that a run starts with.
    writer.run(fault="stored:2")
    writer.store()


def markers(writer: Writer) -> None:
    writer.create_topic("v1-markers")
    writer.send("v1-markers", change(1, None, "a"), change(2, None, "a"))
    writer.run()
    writer.command("savepoint", "--to", "savepoint")
    writer.send("v1-markers", change(1, "a", "b"))
    writer.run()
    shutil.rmtree(writer.folder / ".pipeline")
    writer.store()


def rules(writer: Writer) -> None:
    writer.execute((writer.fixture / "source.sql").read_text())
    writer.run()
    writer.store()
    writer.execute((writer.fixture / "later.sql").read_text())
    writer.run()
    tables = read_as_text(writer.folder / "warehouse")
    (writer.fixture / "results.json").write_text(json.dumps(tables, indent=1) + "\n")


def padded_groups(writer: Writer) -> None:
    writer.execute("CREATE TABLE t (id int PRIMARY KEY, code char(8), amount int, at timestamp(3));")
    writer.execute("ALTER TABLE t REPLICA IDENTITY FULL;")
    writer.execute("INSERT INTO t VALUES (1, 'ab', 1, '2026-03-01 10:01'), (2, 'abcdefgh', 2, '2026-03-01 10:02');")
    writer.run()
    writer.execute("INSERT INTO t VALUES (3, 'ab ', 4, '2026-03-01 10:03'), (4, 'c', 8, '2026-03-01 10:04');")
    writer.run()
    writer.store()


WRITERS: dict[str, Callable[[Writer], None]] = {
    "two-sinks": two_sinks,
    "offsets": offsets,
    "s3-state": s3_state,
    "changelog": uncommitted_changes,
    "deletion-vectors": uncommitted_changes,
    "markers": markers,
    "rules": rules,
    "padded-groups": padded_groups,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary.resolve()
    for name, write in WRITERS.items():
        if not (FIXTURES / name / "stored.tar.gz").exists():
            with ExitStack() as stack:
                write(Writer(binary, name, stack))
            print(f"wrote {name}")


if __name__ == "__main__":
    main()
