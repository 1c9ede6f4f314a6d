"""Topics of changes and upserts, as tables. test_debezium_topics.py has real Debezium write them."""

import base64
from datetime import date, datetime
from decimal import Decimal

import pytest
from confluent_kafka import TopicPartition

from servers import wait_for
from support import debezium
from support.kafka import admin
from support.kinds import on
from support.pipeline import crash_at, final_rows
from support.registry import Registry

KEYED = {"primary-keys": "id"}
TOTALS = {"name": "totals", "source-table": "t", "type": "global", "aggregate": "SUM(qty) AS qty, COUNT(*) AS n"}


def change(op, before=None, after=None, table="t"):
    return {
        "before": before,
        "after": after,
        "op": op,
        "source": {"connector": "postgresql", "schema": "s", "table": table},
    }


def test_a_delete_with_fillers_passes_a_filter_and_leaves_a_sum(topics, new_pipeline):
    topics.declare("t", "id INT, name STRING, qty INT", format="debezium-json", **KEYED)
    pipeline = new_pipeline(
        topics, {"type": "iceberg", "catalog.properties.warehouse": "warehouse", "tables": "t, totals"}
    )
    pipeline.rules = {"transform": {"source-table": "t", "filter": "qty > 0"}, "window": TOTALS}
    one, two = {"id": 1, "name": "a", "qty": 5}, {"id": 2, "name": "b", "qty": 7}
    topics.send("t", change("r", after=one), change("c", after=two))
    pipeline.catch_up()
    topics.send("t", ({"id": 1}, change("d", {"id": 1, "name": "", "qty": 0})), ({"id": 1}, None))
    topics.send("t", change("u", after={"id": 2, "name": "__debezium_unavailable_value", "qty": 8}))
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "t") == [two | {"qty": 8}]
    assert pipeline.iceberg_table("default", "totals") == [{"qty": 8, "n": 1}]


def test_a_value_that_needs_a_schema_fails_until_its_mode_is_named(topics, new_pipeline):
    topics.declare("t", "id INT, price DECIMAL(10, 2), day DATE, at TIMESTAMP(6)", format="debezium-json", **KEYED)
    topics.send("t", change("c", after={"id": 1, "price": "1234", "day": 19787, "at": 1709634030500000}))
    pipeline = new_pipeline(topics, "iceberg")
    assert "decimal.handling.mode" in pipeline.refusal()
    topics.tables[0]["decimal.handling.mode"] = "precise"
    assert "time.precision.mode" in pipeline.refusal()
    topics.tables[0]["time.precision.mode"] = "adaptive"
    pipeline.catch_up()
    row = {
        "id": 1,
        "price": Decimal("-26588.24"),
        "day": date(2024, 3, 5),
        "at": datetime(2024, 3, 5, 10, 20, 30, 500000),
    }
    assert pipeline.iceberg_table("default", "t") == [row]


def test_a_decimal_of_over_38_digits_is_decoded_into_text(topics, new_pipeline):
    topics.declare("t", "fixed DECIMAL(50, 3), free NUMERIC(1000)", format="debezium-json")
    digits = base64.b64encode((-(10**45) - 1).to_bytes(20, signed=True)).decode()
    topics.send("t", change("c", after={"fixed": digits, "free": {"scale": 45, "value": digits}}))
    pipeline = new_pipeline(topics, "iceberg")
    assert "decimal.handling.mode" in pipeline.refusal()
    topics.tables[0]["decimal.handling.mode"] = "precise"
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "t") == [{"fixed": f"-{10**42}.001", "free": f"-1.{1:045}"}]


@pytest.mark.parametrize("format", ["json", "debezium-json"])
def test_upserts_and_repeats_count_once_also_after_a_kill(topics, new_pipeline, format):
    topics.declare("t", "id INT, qty INT", format=format, **KEYED)
    pipeline = new_pipeline(topics, "iceberg")
    pipeline.rules["window"] = TOTALS

    def send(*pairs):
        rows = [{"id": id, "qty": qty} for id, qty in pairs]
        topics.send("t", *(row if format == "json" else change("c", after=row) for row in rows))

    send((1, 10), (1, 15), (3, 7))
    pipeline.catch_up()
    send((3, 1), (3, 1))
    crash_at(pipeline, "prepared", 1)
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "totals") == [{"qty": 16, "n": 2}]


@pytest.mark.parametrize(
    ("type", "id", "key", "options"),
    [
        ("STRING", "u1", b"u1", {}),
        ("STRING", "u1", b'"u1"', {}),
        ("STRING", "007", b"007", {}),
        ("BIGINT", 7, b"7", {}),
        ("BIGINT", 7, b'{"id": 7}', {}),
        ("BIGINT", 7, (7).to_bytes(8), {"key.format": "raw"}),
    ],
)
def test_a_tombstone_deletes_whatever_the_form_of_its_key(topics, new_pipeline, type, id, key, options):
    topics.declare("t", f"id {type}, qty INT", **KEYED, **options)
    topics.send("t", (key, {"id": id, "qty": 1}), {"id": 9, "qty": 2}, (key, None))
    assert [row["qty"] for row in final_rows(new_pipeline(topics, "print").printed(), "t")] == [2]


CANAL = [
    {"type": "INSERT", "data": [{"id": "1", "qty": "5"}, {"id": "2", "qty": "6"}], "old": None},
    {"type": "ALTER", "isDdl": True, "data": None, "sql": "ALTER TABLE t COMMENT 'x'"},
    {"type": "UPDATE", "data": [{"id": "1", "qty": None}], "old": [{"qty": "5"}]},
    {"type": "DELETE", "data": [{"id": "2", "qty": "6"}], "old": None},
]
MAXWELL = [
    {"type": "bootstrap-start", "data": {}},
    {"type": "bootstrap-insert", "data": {"id": 1, "qty": 5}},
    {"type": "insert", "data": {"id": 2, "qty": 6}},
    {"type": "update", "data": {"id": 1, "qty": None}, "old": {"qty": 5}},
    {"type": "delete", "data": {"id": 2, "qty": 6}},
]


@pytest.mark.parametrize(("format", "records"), [("canal-json", CANAL), ("maxwell-json", MAXWELL)])
def test_a_second_table_in_a_topic_stops_the_run_until_an_origin_is_chosen(topics, new_pipeline, format, records):
    topics.declare("t", "id INT, qty INT", format=format)
    own = [record | {"database": "shop", "table": "t"} for record in records]
    topics.send("t", *own[:2], own[-1] | {"table": "other"}, *own[2:])
    pipeline = new_pipeline(topics, "iceberg")
    assert "`origin" in pipeline.refusal()
    topics.tables[0]["origin"] = "shop.t"
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "t") == [{"id": 1, "qty": None}]


@pytest.mark.parametrize("value", [b"null", b'{"schema":{"type":"struct","fields":[],"optional":true},"payload":null}'])
def test_a_null_that_kafka_connect_has_written_is_a_tombstone(topics, new_pipeline, value):
    topics.declare("t", "id INT", **KEYED)
    topics.send("t", {"id": 1}, {"id": 2}, ({"id": 1}, value))
    assert final_rows(new_pipeline(topics, "print").printed(), "t") == [{"id": 2}]


def test_a_flattened_record_that_is_marked_deleted_deletes(topics, new_pipeline):
    topics.declare("t", "id INT, qty INT", **KEYED)
    topics.send(
        "t", *({"id": id, "qty": 3, "__deleted": "false"} for id in (1, 2)), {"id": 1, "qty": 0, "__deleted": "true"}
    )
    assert final_rows(new_pipeline(topics, "print").printed(), "t") == [{"id": 2, "qty": 3}]


@on("postgres", "mysql")
def test_every_format_that_is_written_is_read_back_to_the_same_rows(db, new_pipeline, kafka, cleanup):
    (types, changes), registry = debezium.create(db), cleanup.enter_context(Registry())
    formats = {
        name.replace("-", "_"): name for name in ["debezium-json", "canal-json", "connect-json", "avro-confluent"]
    }
    writer = new_pipeline(db, *["kafka"] * len(formats), "iceberg")
    for sink, (name, format) in zip(writer.sinks, formats.items(), strict=False):
        sink |= {"value.format": format, "topic.prefix": name, "sink.delivery-guarantee": "at-least-once"}
    writer.sinks[3] |= registry.settings()
    writer.catch_up()
    db.execute(*changes)
    writer.catch_up()

    columns = writer.declared_columns()
    tables = [
        {
            "name": name,
            "topic": f"{name}.{db.name}.t",
            "format": format.replace("connect", "debezium"),
            "columns": columns,
            **KEYED,
        }
        for name, format in formats.items()
    ]
    reader = new_pipeline(db, "iceberg")
    reader.source = {
        "type": "kafka",
        "properties.bootstrap.servers": kafka.address,
        "tables": tables,
        **registry.settings(),
    }
    reader.settings["name"] += "-reader"
    reader.catch_up()
    for name in formats:
        respelt = debezium.RESPELT if name in ("connect_json", "avro_confluent") else ()
        found = reader.iceberg_table("default", name)
        assert not "; ".join(debezium.differences(found, writer.iceberg_rows("t"), types, respelt)), name


@pytest.mark.parametrize("format", ["connect-json", "avro-confluent"])
def test_without_columns_a_table_follows_the_schema_of_its_records(db, new_pipeline, kafka, cleanup, format):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, price numeric(8, 2), day date)",
        "INSERT INTO t VALUES (1, -1.5, '2024-03-05')",
    )
    registry = cleanup.enter_context(Registry()).settings() if format == "avro-confluent" else {}
    writer = new_pipeline(db, "kafka")
    writer.sinks[0] |= {"value.format": format, "topic.creation.partitions": 1, **registry}
    writer.catch_up()
    reader = new_pipeline(db, "iceberg")
    table = {"name": "t", "topic": f"{db.name}.t", "format": format.replace("connect", "debezium"), **KEYED}
    reader.source = {"type": "kafka", "properties.bootstrap.servers": kafka.address, "tables": [table], **registry}
    reader.settings["name"] += "-reader"
    reader.catch_up()
    assert reader.iceberg_table("default", "t") == db.rows("t")

    db.execute("INSERT INTO t VALUES (2, 2, NULL)", "ALTER TABLE t ADD note text, ALTER id TYPE bigint")
    db.execute(
        "INSERT INTO t VALUES (5000000000, 3, NULL, 'n')",
        "UPDATE t SET note = 'm' WHERE id = 1",
        "DELETE FROM t WHERE id = 2",
    )
    writer.catch_up()
    reader.catch_up()
    assert reader.iceberg_table("default", "t") == db.rows("t")


def summing(topics, new_pipeline):
    topics.declare("t", "id INT, qty INT")
    pipeline = new_pipeline(topics, "iceberg")
    pipeline.rules["window"] = dict(TOTALS)
    topics.send("t", {"id": 1, "qty": 100}, {"id": 2, "qty": 200})
    pipeline.catch_up()
    topics.send("t", {"id": 3, "qty": 1})
    return pipeline


def test_a_new_aggregate_is_computed_from_the_start_of_the_topic(topics, new_pipeline):
    pipeline = summing(topics, new_pipeline)
    pipeline.rules["window"]["aggregate"] += ", MAX(qty) AS most"
    assert "--on-edit copy" in pipeline.refusal()
    pipeline.catch_up("--on-edit", "copy")
    assert pipeline.iceberg_table("default", "totals") == [{"qty": 301, "n": 3, "most": 200}]
    pipeline.resnapshot("t")
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "totals") == [{"qty": 301, "n": 3, "most": 200}]


def test_a_replay_says_first_that_retention_has_taken_records(topics, new_pipeline, kafka):
    pipeline = summing(topics, new_pipeline)
    client = admin(kafka)
    [deletion] = client.delete_records([TopicPartition(topics.topic("t"), 0, 1)]).values()
    wait_for(deletion.done, "the records to be deleted")
    assert "incomplete-replay" in pipeline.command("resnapshot", "t").stderr

    pipeline.rules["window"] |= {"having": "n > 2", "projection": "n, qty * 2 AS twice"}
    pipeline.catch_up("--on-edit", "copy")
    assert [(row["n"], row["twice"]) for row in pipeline.iceberg_table("default", "totals")] == [(3, 602)]

    pipeline.rules["window"]["aggregate"] += ", MAX(qty) AS most"
    assert "incomplete-replay" in pipeline.refusal("--on-edit", "copy")
    pipeline.settings["acknowledge"] = "incomplete-replay"
    del pipeline.rules["window"]["having"]
    pipeline.catch_up("--on-edit", "copy")
    assert [(row["n"], row["twice"]) for row in pipeline.iceberg_table("default", "totals")] == [(2, 402)]


def test_a_replay_of_a_keyed_and_a_keyless_topic_leaves_each_row_once(topics, new_pipeline):
    topics.declare("t", "id INT, qty INT", **KEYED)
    topics.declare("log", "id INT, qty INT")
    rows = [{"id": 1, "qty": 1}, {"id": 1, "qty": 2}, {"id": 2, "qty": 3}]
    pipeline = new_pipeline(topics, "iceberg")
    for table in "t", "log":
        topics.send(table, *rows)
    pipeline.catch_up()
    pipeline.rules["transform"] = {"source-table": "t, log", "filter": "qty < 3"}
    pipeline.catch_up("--on-edit", "copy")
    assert pipeline.iceberg_table("default", "t") == rows[1:2]
    assert pipeline.iceberg_table("default", "log") == rows[:2]


def test_an_edit_that_would_strand_rows_asks_for_a_replay(topics, new_pipeline):
    topics.declare("t", "id INT, qty INT", **KEYED)
    topics.declare("keyless", "id INT", format="debezium-json")
    pipeline = new_pipeline(topics, "iceberg")
    row = {"id": 1, "qty": 2}
    topics.send("t", row)
    topics.send("keyless", change("c", after=row))
    pipeline.catch_up()
    pipeline.rules["transform"] = {"source-table": "t", "filter": "qty > 5"}
    topics.tables[1]["columns"] += ", qty INT"
    topics.send("t", ({"id": 1}, None))
    topics.send("keyless", change("d", row))
    log = pipeline.refusal()
    assert "the rows of t are made in another way" in log
    assert "keyless has no key and a new column qty" in log
    pipeline.catch_up("--on-edit", "copy")
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "t") == pipeline.iceberg_table("default", "keyless") == []


def test_a_new_column_asks_for_a_replay_only_if_the_transform_passes_it_on(topics, new_pipeline):
    topics.declare("t", "id INT, secret INT", format="debezium-json")
    pipeline = new_pipeline(topics, "iceberg")
    pipeline.rules["transform"] = {"source-table": "t", "projection": r"\* EXCEPT (secret)"}
    row = {"id": 1, "qty": 2, "secret": 3}
    topics.send("t", change("c", after=row))
    pipeline.catch_up()
    topics.send("t", change("c", after=row | {"id": 2}))
    pipeline.catch_up()
    topics.tables[0]["columns"] += ", qty INT"
    topics.send("t", change("d", row))
    topics.tables[0]["replica-identity"] = "full"
    assert "t has no key and a new column qty" in pipeline.refusal()
    pipeline.catch_up("--on-edit", "copy")
    assert pipeline.iceberg_table("default", "t") == [{"id": 2, "qty": 2}]


def test_an_edit_asks_for_a_replay_of_avro_changes_with_no_key(db, new_pipeline, kafka, cleanup):
    db.execute("CREATE TABLE t (qty int)", "ALTER TABLE t REPLICA IDENTITY FULL", "INSERT INTO t VALUES (1), (2)")
    registry = cleanup.enter_context(Registry()).settings()
    writer = new_pipeline(db, "kafka")
    writer.sinks[0] |= {"value.format": "avro-confluent", "topic.creation.partitions": 1, **registry}
    writer.catch_up()
    reader = new_pipeline(db, "iceberg")
    table = {"name": "t", "topic": f"{db.name}.t", "format": "avro-confluent", "replica-identity": "full"}
    reader.source = {"type": "kafka", "properties.bootstrap.servers": kafka.address, "tables": [table], **registry}
    reader.settings["name"] += "-reader"
    reader.catch_up()
    db.execute("DELETE FROM t WHERE qty = 1")
    writer.catch_up()
    reader.rules["transform"] = {"source-table": "t", "projection": "qty * 10 AS qty"}
    assert "the rows of t are made in another way" in reader.refusal()
    reader.catch_up("--on-edit", "copy")
    assert reader.iceberg_table("default", "t") == [{"qty": 20}]


def test_a_delete_counts_as_whole_only_if_the_file_says_so(topics, new_pipeline):
    topics.declare("t", "id INT, qty INT", format="debezium-json")
    row = {"id": 1, "qty": 2}
    topics.send("t", ({"id": 1}, change("c", after=row)), ({"id": 1}, change("d", row)))
    pipeline = new_pipeline(topics, "iceberg")
    assert "`replica-identity: full`" in pipeline.refusal()
    topics.tables[0]["replica-identity"] = "full"
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "t") == []


def test_a_delete_with_no_old_row_goes_by_the_records_key(topics, new_pipeline):
    topics.declare("t", "id INT, qty INT", format="debezium-json", **KEYED)
    topics.send("t", *(change("c", after={"id": id, "qty": 2}) for id in (1, 2)), ({"id": 1}, change("d")))
    assert final_rows(new_pipeline(topics, "print").printed(), "t") == [{"id": 2, "qty": 2}]


def test_a_soft_delete_of_a_row_from_before_the_topic_is_kept(topics, new_pipeline):
    topics.declare("t", "id INT, qty INT", format="debezium-json", **KEYED)
    topics.send("t", {"op": "d", "before": {"id": 1, "qty": 3}})
    pipeline = new_pipeline(topics, "print")
    pipeline.rules["transform"] = {"source-table": "t", "converter-after-transform": "SOFT_DELETE"}
    assert final_rows(pipeline.printed(), "t") == [{"id": 1, "qty": 3}]


def test_a_dead_letter_shows_no_column_that_a_named_transform_hides(topics, new_pipeline):
    topics.declare("t", "id INT, email STRING, body STRING", format="debezium-json", **KEYED)
    topics.send("t", change("u", after={"id": 1, "email": "a@secret", "body": "__debezium_unavailable_value"}))
    pipeline = new_pipeline(topics, "print")
    pipeline.rules["transform"] = {"name": "shown", "source-table": "t", "projection": "id, body"}
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    [letter] = pipeline.printed()
    assert "secret" not in str(letter)


def test_the_null_group_of_a_window_has_one_row_in_iceberg(topics, new_pipeline):
    topics.declare("t", "city STRING, qty INT")
    pipeline = new_pipeline(topics, "iceberg")
    pipeline.rules["window"] = TOTALS | {"group-by": "city"}
    for _ in range(2):
        topics.send("t", {"qty": 1}, {"qty": 1}, {"city": "x", "qty": 1})
        pipeline.catch_up()
    assert pipeline.iceberg_table("default", "totals") == [
        {"city": "x", "qty": 2, "n": 2},
        {"city": None, "qty": 4, "n": 4},
    ]
