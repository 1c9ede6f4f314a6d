"""`connect-json` beside real Debezium, record by record. The manual lists what `comparable` leaves out."""

import json
import re

import pytest

from servers import Connect, wait_for
from support import debezium
from support.kafka import create_topic, read_topic
from support.kinds import on

pytestmark = pytest.mark.heavy

MODES = [
    {},
    {
        "decimal.handling.mode": "string",
        "time.precision.mode": "connect",
        "binary.handling.mode": "hex",
        "tombstones.on.delete": False,
    },
    {"decimal.handling.mode": "double", "time.precision.mode": "isostring", "binary.handling.mode": "base64-url-safe"},
    {
        "time.precision.mode": "nanoseconds",
        "binary.handling.mode": "base64",
        "bigint.unsigned.handling.mode": "precise",
    },
    {"time.precision.mode": "microseconds"},
]


def without_notes(schema):
    if isinstance(schema, list):
        return [without_notes(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: without_notes(value) for key, value in schema.items() if key not in ("default", "doc")}


def comparable(record, prefix, columns):
    """Each part under a name of its own, so that a failure says which differ."""
    headers = {name: value for name, value in record.headers.items() if ".context." not in name}
    parts = {"key": record.key.replace(prefix.encode(), b"P"), "headers": headers}
    if record.raw:
        whole = json.loads(record.raw.replace(prefix.encode(), b"P"), parse_float=lambda text: ("float", float(text)))
        schema, payload = without_notes(whole["schema"]), whole["payload"]
        for field in schema["fields"][1].pop("fields"):
            parts[f"schema of {columns.get(field['field'])}"] = field
        del schema["fields"][0]["fields"]
        for image in "before", "after":
            parts |= {f"{image} {columns.get(name, name)}": value for name, value in (payload[image] or {}).items()}
        if payload["op"] == "r" and payload["source"]["connector"] == "mysql":
            parts["after timestamp(3)"] = parts["after timestamp(3)"].rstrip("0Z")
        source = {name: payload["source"].get(name) for name in ("connector", "name", "db", "schema", "table")}
        parts |= {"schema": schema, "op": payload["op"], "source": source, "order": [*payload, *payload["source"]]}
    return parts


@on("postgres", "mysql")
def test_records_equal_debeziums(db, new_pipeline, kafka, cleanup):
    (columns, changes), connect = debezium.create(db), cleanup.enter_context(Connect(kafka))
    cleanup.callback(
        lambda: print(*re.findall(r".*(?:ERROR|Caused by).*", (connect.folder / "log").read_text()), sep="\n")
    )
    if db.source()["type"] == "postgres":
        # With the test server's `escape`, Debezium logs wrong bytes.
        db.execute("CREATE PUBLICATION dbz FOR TABLE t", f"ALTER DATABASE {db.name} SET bytea_output = hex")
    pipeline = new_pipeline(db, *["kafka"] * len(MODES))

    def read(prefix):
        return [comparable(record, prefix, columns) for record in read_topic(kafka, f"{prefix}.{db.name}.t")]

    for number, (modes, sink) in enumerate(zip(MODES, pipeline.sinks, strict=True)):
        for prefix in f"theirs{number}", f"ours{number}":
            create_topic(kafka, f"{prefix}.{db.name}.t")
        sink |= modes | {
            "value.format": "connect-json",
            "topic.prefix": f"ours{number}",
            "sink.delivery-guarantee": "at-least-once",
        }
        own = {
            "topic.prefix": f"theirs{number}",
            "slot.name": f"{db.name}_{number}",
            "database.server.id": 900 + number,
        }
        connect.add(f"c{number}", debezium.connector(db) | modes | own)
    pipeline.catch_up()
    wait_for(lambda: all(read(f"theirs{number}") for number in range(len(MODES))), "Debezium's snapshots")
    db.execute(*changes)
    pipeline.catch_up()
    differences = set()
    for number in range(len(MODES)):
        ours = read(f"ours{number}")
        theirs = wait_for(
            lambda n=number, ours=ours: (found := read(f"theirs{n}"))[len(ours) - 1 :] and found, "its changes"
        )
        for our, their in zip(ours, theirs, strict=True):
            differing = [part for part in our | their if our.get(part, "absent") != their.get(part, "absent")]
            differences |= {
                f"{number} {our.get('op')} {part}: {our.get(part)} is not {their.get(part)}" for part in differing
            }
    assert not differences, "\n".join(sorted(differences))
