"""Topics that real Debezium writes, read into Iceberg."""

import re
import secrets
from collections import Counter

import pytest

from servers import Connect, wait_for
from support import debezium
from support.kafka import create_topic, read_topic
from support.kinds import on
from support.pipeline import in_order

pytestmark = pytest.mark.heavy

JSON = "org.apache.kafka.connect.json.JsonConverter"
NO_SCHEMAS = {
    "key.converter": JSON,
    "value.converter": JSON,
    "key.converter.schemas.enable": False,
    "value.converter.schemas.enable": False,
}
FLATTENED = {"transforms": "flat", "transforms.flat.type": "io.debezium.transforms.ExtractNewRecordState"}
MODES = {
    "defaults": {},
    "strings": {"decimal.handling.mode": "string", "time.precision.mode": "isostring", "binary.handling.mode": "hex"},
    "connect": {"time.precision.mode": "connect", "binary.handling.mode": "base64", "tombstones.on.delete": False},
    "nanos": {
        "time.precision.mode": "nanoseconds",
        "binary.handling.mode": "base64-url-safe",
        "bigint.unsigned.handling.mode": "precise",
    },
    "micros": {"time.precision.mode": "microseconds", "decimal.handling.mode": "double"},
    "flat": FLATTENED,
    "rewritten": FLATTENED | {"transforms.flat.delete.tombstone.handling.mode": "rewrite"},
    "bare": NO_SCHEMAS,
}
# With no `columns`, a SET is text and bits are bytes. A double rounds a decimal of over 38 digits.
AS_IN_THE_SCHEMA = {"set('a', 'b', 'c')", "bit(10)"}
WIDE = AS_IN_THE_SCHEMA | {"numeric(50, 3)", "decimal(50, 3)"}
RESPELT = {"strings": set(), "connect": set(), "nanos": set(), "micros": WIDE}


@on("postgres", "mysql")
def test_tables_and_a_group_by_equal_the_database(db, new_pipeline, kafka, cleanup):
    (columns, changes), connect = debezium.create(db), cleanup.enter_context(Connect(kafka))
    cleanup.callback(
        lambda: print(*re.findall(r".*(?:ERROR|Caused by).*", (connect.folder / "log").read_text()), sep="\n")
    )
    # PostgreSQL keeps such a value out of its row, and does not log it again unless it changes.
    db.execute(
        "ALTER TABLE t ADD large text", f"INSERT INTO t (id, n, large) VALUES (7, 1, '{secrets.token_hex(20_000)}')"
    )
    if db.source()["type"] == "postgres":
        db.execute("CREATE PUBLICATION dbz FOR TABLE t", f"ALTER DATABASE {db.name} SET bytea_output = hex")
    direct = new_pipeline(db, "iceberg")
    direct.catch_up()

    def topic(name):
        return f"{name}.{db.name}.t"

    def start(snapshot):
        for number, (name, modes) in enumerate(MODES.items()):
            own = {"topic.prefix": name, "slot.name": f"{db.name}_{number}", "database.server.id": 900 + number}
            # A restart needs the history of the schemas, which by default these tests keep in memory.
            own["schema.history.internal"] = "io.debezium.storage.file.history.FileSchemaHistory"
            own["schema.history.internal.file.filename"] = str(connect.folder / f"{name}.history")
            connect.add(name, debezium.connector(db) | modes | own | {"snapshot.mode": snapshot})

    def until_each_has(text):
        for name in MODES:
            wait_for(
                lambda name=name: any(text in (record.raw or b"") for record in read_topic(kafka, topic(name))), name
            )

    # With no schema, only a column's precision tells the unit of its times.
    is_postgres, declared = db.source()["type"] == "postgres", direct.declared_columns()
    for name, sql in columns.items():
        digits = re.sub(r"\D", "", sql) or (6 if is_postgres else 0)
        declared = re.sub(rf"\b({name} TIME(STAMP)?)\b", rf"\1({digits})", declared)
    mode = "adaptive" if is_postgres else "adaptive_time_microseconds"
    tables = []
    for name, modes in MODES.items():
        create_topic(kafka, topic(name), 2)
        format = "json" if "transforms" in modes else "debezium-json"
        tables.append({"name": name, "topic": topic(name), "format": format, "primary-keys": "id"})
        # A schema does not say that a string is a decimal, or bytes.
        if "binary.handling.mode" in modes:
            tables[-1] |= {"columns": declared, "binary.handling.mode": modes["binary.handling.mode"]}
    declared = declared if is_postgres else declared.replace("ARRAY<STRING>", "STRING")
    for name, sql in columns.items():
        declared = declared.replace(f"{name} STRING", f"{name} {sql}") if sql in WIDE - AS_IN_THE_SCHEMA else declared
    tables[-1] |= {"columns": declared, "decimal.handling.mode": "precise", "time.precision.mode": mode}
    reader = new_pipeline(db, {"type": "iceberg", "catalog.properties.warehouse": "warehouse", "tables": r"\.*"})
    reader.source = {"type": "kafka", "properties.bootstrap.servers": kafka.address, "tables": tables}
    reader.settings["name"] += "-reader"
    window = {"type": "global", "group-by": "n", "aggregate": "COUNT(*) AS total"}
    reader.rules["window"] = [window | {"name": f"{name}_counts", "source-table": name} for name in MODES]

    start("initial")
    until_each_has(b'"id":7')
    db.execute(changes[0].removesuffix(")") + ", NULL)", *changes[1:3], "UPDATE t SET n = 1001 WHERE id = 7")
    until_each_has(b'"n":1001')
    reader.catch_up()
    for name in MODES:
        connect.remove(name)
    start("always")
    db.execute("UPDATE t SET n = 1002 WHERE id = 7")
    until_each_has(b'"n":1002')
    db.execute(*changes[3:], "UPDATE t SET n = 1003 WHERE id = 7")
    until_each_has(b'"n":1003')
    reader.catch_up()
    direct.catch_up()

    expected = direct.iceberg_rows("t")
    counts = in_order({"n": n, "total": total} for n, total in Counter(row["n"] for row in expected).items())
    differences = set()
    for name in MODES:
        assert reader.iceberg_table("default", f"{name}_counts") == counts, name
        found = reader.iceberg_table("default", name)
        respelt = debezium.RESPELT | RESPELT.get(name, AS_IN_THE_SCHEMA)
        differences |= {f"{name} {line}" for line in debezium.differences(found, expected, columns, respelt)}
    assert not differences, "\n".join(sorted(differences))
