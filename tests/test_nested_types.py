"""ROW, MAP, ARRAY and JSON, from a topic to each sink, and the named transforms that take them apart."""

import json

from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from support.kafka import read_topic
from support.pipeline import final_rows, in_order, read_with_duckdb
from support.registry import STRATEGY, Registry
from support.topics import at

COLUMNS = (
    "id BIGINT, buyer ROW<id INT, country STRING>, items ARRAY<ROW<sku STRING, qty INT>>, tags MAP<STRING, ARRAY<INT>>"
)
ORDERS = [
    {
        "id": 1,
        "buyer": {"id": 7, "country": "NO"},
        "items": [{"sku": "a", "qty": 2}, {"sku": "b", "qty": 3}],
        "tags": {"k": [1, None]},
    },
    {"id": 2, "buyer": None, "items": [], "tags": None},
    {"id": 3, "buyer": {"id": None, "country": "SE"}, "items": [{"sku": "a", "qty": 5}], "tags": {}},
]


def assert_lake_has(pipeline, rows):
    found = pipeline.iceberg_table("default", "t")
    assert in_order(
        row | {"tags": row["tags"] if row["tags"] is None else dict(row["tags"])} for row in found
    ) == in_order(rows)
    assert read_with_duckdb(pipeline.warehouse / "default/t") == in_order(rows)


def test_iceberg_readers_agree_before_and_after_a_nested_field_is_added(topics, new_pipeline):
    topics.declare("t", COLUMNS, **{"primary-keys": "id"})
    topics.send("t", *ORDERS)
    pipeline = new_pipeline(topics, "iceberg")
    pipeline.catch_up()
    assert_lake_has(pipeline, ORDERS)

    topics.tables[0]["columns"] = COLUMNS.replace("id INT, country", "vip BOOLEAN, id BIGINT, country")
    changed = ORDERS[2] | {"buyer": {"vip": True, "id": 2**40, "country": "DK"}}
    topics.send("t", changed)
    pipeline.catch_up("--on-edit", "continue")
    rows = [ORDERS[0] | {"buyer": {"vip": None} | ORDERS[0]["buyer"]}, ORDERS[1], changed]
    assert_lake_has(pipeline, rows)


def test_json_and_avro_records_keep_their_nesting(topics, new_pipeline, kafka, cleanup):
    registry = cleanup.enter_context(Registry())
    topics.declare("t", COLUMNS + ", extra JSON, text STRING")
    rows = [order | {"extra": {"a": [1, "x"]}, "text": {"b": 1}} for order in ORDERS]
    topics.send("t", *rows)
    pipeline = new_pipeline(topics, "kafka", "kafka")
    pipeline.sinks[0] |= {"topic.prefix": topics.name}
    pipeline.sinks[1] |= {
        "topic.prefix": f"{topics.name}-avro",
        "marker.id": "avro",
        "value.format": "avro-confluent",
        **registry.settings(),
    }
    pipeline.catch_up()

    rows = [row | {"text": json.dumps(row["text"])} for row in rows]
    assert in_order(record.value["after"] for record in read_topic(kafka, f"{topics.name}.t")) == in_order(rows)
    read, context = (
        AvroDeserializer(registry.client(), conf=STRATEGY),
        SerializationContext(f"{topics.name}-avro.t", MessageField.VALUE),
    )
    found = [read(record.raw, context)["after"] for record in read_topic(kafka, f"{topics.name}-avro.t")]
    assert in_order(row | {"extra": json.loads(row["extra"])} for row in found) == in_order(rows)


def test_the_lines_of_an_order_follow_it_into_a_sum_and_a_step_after_that(topics, new_pipeline):
    topics.declare("t", COLUMNS, **{"primary-keys": "id"})
    pipeline = new_pipeline(
        topics, {"type": "iceberg", "catalog.properties.warehouse": "warehouse", "tables": "lines, large"}
    )
    pipeline.rules["transform"] = [
        {
            "name": "lines",
            "source-table": "t",
            "unnest": "items AS item",
            "projection": "id, buyer.country, item.sku, item.qty",
        },
        {"name": "large", "source-table": "sold", "filter": "qty > 3"},
    ]
    pipeline.rules["window"] = {
        "name": "sold",
        "source-table": "lines",
        "type": "global",
        "group-by": "sku",
        "aggregate": "SUM(qty) AS qty",
    }
    topics.send("t", *ORDERS)
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "large") == [{"sku": "a", "qty": 7}]

    topics.send("t", ORDERS[0] | {"items": [{"sku": "b", "qty": 2}] * 2}, ({"id": 3}, None))
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "lines") == [{"id": 1, "country": "NO", "sku": "b", "qty": 2}] * 2
    assert pipeline.iceberg_table("default", "large") == [{"sku": "b", "qty": 4}]


def keyed_lines(topics, new_pipeline):
    topics.declare("t", COLUMNS, **{"primary-keys": "id"})
    sink = {"type": "iceberg", "catalog.properties.warehouse": "warehouse", "tables": "lines"}
    pipeline = new_pipeline(topics, sink)
    rule = {"name": "lines", "source-table": "t", "unnest": "items AS item", "projection": "id, item.sku, item.qty"}
    pipeline.rules["transform"] = rule | {"primary-keys": "id, sku"}
    topics.send("t", {"id": 1, "items": [{"sku": sku, "qty": qty} for sku, qty in [("a", 1), ("b", 2), ("a", 3)]]})
    return pipeline


def test_two_elements_with_one_key_stop_the_run_until_the_key_tells_them_apart(topics, new_pipeline):
    pipeline = keyed_lines(topics, new_pipeline)
    result = pipeline.command("run", "--until-caught-up")
    assert result.returncode == 1
    assert "an earlier element of its array has the same key" in result.stderr

    pipeline.rules["transform"]["primary-keys"] = "id, sku, qty"
    pipeline.catch_up("--on-edit", "copy")
    assert sorted(row["qty"] for row in pipeline.iceberg_table("default", "lines")) == [1, 2, 3]


def test_the_later_of_two_elements_with_one_key_is_a_dead_letter_once(topics, new_pipeline):
    pipeline = keyed_lines(topics, new_pipeline)
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    pipeline.sinks[0]["tables"] = "lines, dead"
    pipeline.catch_up()
    assert sorted(row["qty"] for row in pipeline.iceberg_table("default", "lines")) == [1, 2]

    topics.send("t", {"id": 1, "items": [{"sku": "a", "qty": 4}]})
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "lines") == [{"id": 1, "sku": "a", "qty": 4}]
    letters = pipeline.iceberg_table("default", "dead")
    assert [json.loads(letter["row"]) for letter in letters] == [{"id": 1, "sku": "a", "qty": 3}]


def test_a_union_follows_its_tables_through_a_truncate(db, new_pipeline):
    for table, type in ("north", "int"), ("south", "bigint"):
        db.execute(
            f"CREATE TABLE {table} (id int PRIMARY KEY, qty {type})", f"ALTER TABLE {table} REPLICA IDENTITY FULL"
        )
        db.execute(f"INSERT INTO {table} VALUES (1, 5), (2, 6)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.rules["transform"] = {"name": "both", "source-table": f"{db.name}.north, {db.name}.south"}
    for statement in (
        "SELECT 1",
        "UPDATE north SET qty = 9 WHERE id = 1",
        "TRUNCATE south",
        "INSERT INTO south VALUES (2, 6)",
    ):
        db.execute(statement)
        pipeline.catch_up()
        assert pipeline.iceberg_table("default", "both") == in_order(db.rows("north") + db.rows("south")), statement


def test_one_kind_of_event_is_split_off_and_its_last_window_closes_when_the_topic_is_idle(topics, new_pipeline):
    topics.declare("t", "kind STRING, at TIMESTAMP(3), body JSON")
    pipeline = new_pipeline(topics, "print")
    pipeline.rules = {
        "transform": {
            "name": "sales",
            "source-table": "t",
            "filter": "kind = 'sale'",
            "projection": "at, CAST(body.qty AS INT) AS qty",
        },
        "watermark": {
            "source-table": "t",
            "column": "at",
            "delay": "0s",
            "idle-timeout": "200ms",
            "advance-when-idle": True,
        },
        "window": {
            "name": "w",
            "source-table": "sales",
            "type": "tumble",
            "size": "2s",
            "aggregate": "SUM(qty) AS qty",
        },
    }
    topics.send("t", *({"kind": kind, "at": at(0), "body": {"qty": 2}} for kind in ["sale", "view", "sale"]))
    run = pipeline.start()
    assert [row["qty"] for row in run.until(lambda: final_rows(run.printed(), "w"))] == [4]
