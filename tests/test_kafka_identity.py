"""Topics, sinks and pipelines are the ones that the state knows, and `verify` reads a topic as consumers do."""

import io
import json
import signal

import fastavro
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions

from servers import Kafka, wait_for
from support.kafka import QUICK_JVM, admin, create_topic, produce, read_topic, replay
from support.kafka import topics as topic_names
from support.kinds import on
from support.pipeline import in_order
from support.registry import LOGIN, Registry
from support.ways_on import await_refusal, follow_advice


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, 0", 20))
    return new_pipeline(db, "kafka")


@pytest.fixture
def table(db):
    return f"{db.namespace}.t"


def delete_topic(kafka, name):
    client = admin(kafka)
    client.delete_topics([name])[name].result()
    wait_for(lambda: name not in topic_names(kafka), "the topic to go", 15)


def make_again(kafka, name, partitions=1, **config):
    delete_topic(kafka, name)
    create_topic(kafka, name, partitions, **config)


def latest(kafka, topic):
    """The rows of a consumer that keeps the last record of each key."""
    rows = {record.key: record.value["after"] for record in read_topic(kafka, topic)}
    return in_order(row for row in rows.values() if row)


def reads(kafka, topic):
    return sum(record.value["op"] == "r" for record in read_topic(kafka, topic))


@pytest.mark.parametrize("guarantee", ["exactly-once", "at-least-once"])
@pytest.mark.parametrize("accident", [delete_topic, make_again])
def test_a_sinks_topic_that_was_deleted_needs_a_new_copy(db, pipeline, kafka, table, accident, guarantee):
    pipeline.sinks[0]["sink.delivery-guarantee"] = guarantee
    pipeline.catch_up()
    accident(kafka, table)
    db.execute("INSERT INTO t VALUES (21, 1)")
    for _ in range(2):
        log = pipeline.refusal()
        assert table in log
    follow_advice(pipeline, log, table)
    assert latest(kafka, table) == db.rows("t")
    db.execute("DELETE FROM t WHERE id = 1")
    pipeline.catch_up()
    assert latest(kafka, table) == db.rows("t")


@pytest.mark.parametrize("accident", [delete_topic, make_again])
def test_a_sinks_topic_that_is_deleted_under_a_run_stops_it(db, pipeline, kafka, table, accident):
    pipeline.sinks[0] |= {"properties.transaction.timeout.ms": 4000, "topic.creation.partitions": 1}
    pipeline.catch_up()
    run = pipeline.start().until_started()
    db.execute("INSERT INTO t VALUES (21, 1)")
    run.until(lambda: len(read_topic(kafka, table)) == 21, "the change")
    accident(kafka, table)
    db.execute("INSERT INTO t VALUES (22, 1)")
    log = await_refusal(run)
    assert table in log
    follow_advice(pipeline, log, table)
    assert latest(kafka, table) == db.rows("t")


def move_topic(pipeline, key, table):
    """Returns the table's new topic."""
    name = pipeline.name
    value, topic = {
        "topic": (f"{name}-new", f"{name}-new"),
        "topic.prefix": ("new", f"new.{table}"),
        "sink.tableId-to-topic.mapping": (f"{table}:{name}-new", f"{name}-new"),
    }[key]
    pipeline.sinks[0][key] = value
    return topic


@pytest.mark.parametrize("key", ["topic", "topic.prefix", "sink.tableId-to-topic.mapping"])
def test_an_edit_that_moves_a_table_to_another_topic_needs_a_new_copy(db, pipeline, kafka, table, key):
    pipeline.catch_up()
    topic = move_topic(pipeline, key, table)
    db.execute("INSERT INTO t VALUES (21, 1)")
    log = pipeline.refusal()
    assert table in log and "--on-edit" in log
    assert topic not in topic_names(kafka)
    pipeline.catch_up("--on-edit", "copy")
    pipeline.catch_up()
    assert latest(kafka, topic) == db.rows("t")


def test_a_new_mapping_copies_only_the_tables_that_it_moves_and_so_does_its_removal(db, pipeline, kafka, table):
    db.execute("CREATE TABLE u (id int PRIMARY KEY)", "INSERT INTO u VALUES (1)")
    pipeline.catch_up()
    topic = move_topic(pipeline, "sink.tableId-to-topic.mapping", table)
    pipeline.catch_up("--on-edit", "copy")
    assert latest(kafka, topic) == db.rows("t")
    db.execute("UPDATE t SET n = 1 WHERE id = 1")
    pipeline.catch_up()
    del pipeline.sinks[0]["sink.tableId-to-topic.mapping"]
    follow_advice(pipeline, pipeline.refusal(), table)
    assert latest(kafka, table) == db.rows("t")
    assert reads(kafka, f"{db.namespace}.u") == 1


def test_a_move_to_another_topic_can_be_told_to_copy_nothing(db, pipeline, kafka, table):
    pipeline.catch_up()
    topic = move_topic(pipeline, "topic.prefix", table)
    db.execute("INSERT INTO t VALUES (21, 1)")
    pipeline.refusal()
    pipeline.catch_up("--on-edit", "continue")
    pipeline.catch_up()
    assert latest(kafka, topic) == [{"id": 21, "n": 1}]


@pytest.mark.parametrize("edit", ["first removed", "reordered"])
def test_kafka_sinks_keep_their_topics_wherever_they_stand(db, pipeline, kafka, table, edit):
    db.execute("CREATE TABLE u (id int PRIMARY KEY)", "INSERT INTO u VALUES (1)")
    other = {"sink.delivery-guarantee": "at-least-once", "topic.prefix": "other", "tables": table}
    pipeline.sinks.insert(0, pipeline.sinks[0] | other)
    pipeline.catch_up()
    pipeline.sinks = pipeline.sinks[1:] if edit == "first removed" else pipeline.sinks[::-1]
    pipeline.sinks[0] |= {"name": "feed", "properties.bootstrap.servers": f"{kafka.address},{kafka.address}"}
    db.execute("UPDATE t SET n = 1 WHERE id = 1")
    pipeline.catch_up()
    assert replay(read_topic(kafka, table)) == db.rows("t")
    assert reads(kafka, f"other.{table}") == 20


def slots(db):
    return db.value("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()")


def rename_file(pipeline):
    """Returns the new stem."""
    pipeline.file = pipeline.file.rename(pipeline.file.with_stem(f"renamed{pipeline.name[::-1]}"))
    return pipeline.file.stem


@on("postgres", "mysql")
def test_a_renamed_file_with_no_name_is_refused_until_it_has_the_old_one(db, new_pipeline, kafka, table):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 0), (2, 0)")
    pipeline = new_pipeline(db, "kafka")
    del pipeline.settings["name"]
    pipeline.catch_up()
    before, stem = topic_names(kafka), rename_file(pipeline)
    db.execute("UPDATE t SET n = 1 WHERE id = 1")
    for _ in range(2):
        log = pipeline.refusal()
        assert f".pipeline/{db.name}" in log and "name" in log
    assert (topic_names(kafka), len(read_topic(kafka, table))) == (before, 2)
    assert not list(pipeline.state.with_name(stem).glob("checkpoints/*"))
    if db.source()["type"] == "postgres":
        assert (slots(db), db.value("SELECT count(*) FROM pg_publication")) == (1, 1)
    assert pipeline.command("validate", "--connect").returncode == 1
    pipeline.settings["name"] = db.name
    pipeline.catch_up()
    assert replay(read_topic(kafka, table)) == db.rows("t")


def test_a_renamed_file_that_is_given_a_name_of_its_own_is_a_new_pipeline(db, pipeline, kafka, table):
    del pipeline.settings["name"]
    pipeline.catch_up()
    stem = rename_file(pipeline)
    pipeline.refusal()
    pipeline.settings["name"] = stem
    pipeline.catch_up()
    assert (reads(kafka, table), slots(db)) == (40, 2)


@pytest.mark.parametrize("neighbour", ["nameless", "named"])
def test_a_new_file_beside_another_pipelines_is_not_taken_for_a_renamed_one(db, pipeline, kafka, table, neighbour):
    if neighbour == "nameless":
        del pipeline.settings["name"]
    else:
        pipeline.file = pipeline.file.with_stem("first")
    pipeline.catch_up()
    pipeline.settings.pop("name", None)
    pipeline.file = pipeline.file.with_stem(f"second{db.name}")
    pipeline.sinks[0]["topic.prefix"] = "second"
    pipeline.catch_up()
    assert latest(kafka, f"second.{table}") == db.rows("t")


def with_small_records(db, new_pipeline, value_format="debezium-json"):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, note text)", "INSERT INTO t VALUES (1, 'a'), (2, 'a'), (3, 'a')")
    db.log_whole_old_rows("t")
    pipeline = new_pipeline(db, "kafka")
    pipeline.sinks[0] |= {"properties.max.request.size": 4000, "value.format": value_format}
    if value_format == "connect-json":
        pipeline.sinks[0]["connect-json.schemas.enable"] = False
    return pipeline


def notes(kafka, topic):
    """By key, from records in any format of changes."""
    rows = {}
    for record in read_topic(kafka, topic):
        change = record.value or {"after": None}
        row = change["after"] if "after" in change else None if change["type"] == "DELETE" else change["data"][0]
        rows[json.loads(record.key)["id"]] = row and row["note"]
    return {key: note for key, note in rows.items() if note}


@pytest.mark.parametrize(
    ("db", "value_format"),
    [("mysql", "debezium-json"), *(("postgres", name) for name in ("debezium-json", "canal-json", "connect-json"))],
    indirect=["db"],
)
def test_a_change_whose_old_row_is_too_large_arrives_without_it(db, new_pipeline, kafka, table, value_format):
    pipeline = with_small_records(db, new_pipeline, value_format)
    pipeline.sinks[0]["tables"] = table
    pipeline.sinks.append({"type": "print", "tables": "dead"})
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    pipeline.catch_up()
    db.execute("UPDATE t SET note = repeat('x', 5000)")
    assert len(pipeline.printed()) == 3
    db.execute("UPDATE t SET note = 'b' WHERE id = 1", "DELETE FROM t WHERE id = 2")
    db.execute("UPDATE t SET id = 4, note = 'c' WHERE id = 3")
    assert [letter["after"]["key"] for letter in pipeline.printed()] == []
    assert notes(kafka, table) == {1: "b", 4: "c"}
    assert pipeline.report("verify")["different"] == 0


def test_an_update_whose_rows_fit_only_one_at_a_time_arrives_without_the_old_one(db, new_pipeline, kafka, table):
    pipeline = with_small_records(db, new_pipeline)
    pipeline.catch_up()
    db.execute(*(f"UPDATE t SET note = repeat('{letter}', 2500) WHERE id = 1" for letter in "xy"))
    pipeline.catch_up()
    updates = [record.value for record in read_topic(kafka, table) if record.value["op"] == "u"]
    assert [update["before"] for update in updates] == [{"id": 1, "note": "a"}, None]
    assert notes(kafka, table) == {1: "y" * 2500, 2: "a", 3: "a"}


def test_a_dead_letter_of_a_large_row_fits_the_topic_that_takes_it(db, new_pipeline, kafka, table):
    pipeline, dead = with_small_records(db, new_pipeline), f"{db.namespace}.dead"
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": dead}
    pipeline.catch_up()
    db.execute("UPDATE t SET note = repeat('x', 5000) WHERE id = 1", "UPDATE t SET note = 'b' WHERE id = 1")
    pipeline.catch_up()
    assert [record.value["after"]["key"] for record in read_topic(kafka, dead)] == ['{"id":1}']
    assert notes(kafka, table) == {1: "b", 2: "a", 3: "a"}


def ids(changes):
    return sorted(change["after"]["id"] for change in changes)


def reading(topics, new_pipeline):
    """A pipeline that has read three records."""
    topics.declare("t", "id INT")
    topics.send("t", *({"id": n} for n in range(3)))
    pipeline = new_pipeline(topics, "print")
    assert ids(pipeline.printed()) == [0, 1, 2]
    return pipeline


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_source_topic_that_was_made_again_stops_the_run_until_the_gap_is_accepted(topics, new_pipeline, kafka, count):
    pipeline, new = reading(topics, new_pipeline), list(range(100, 100 + count))
    make_again(kafka, topics.topic("t"))
    topics.send("t", *({"id": n} for n in new))
    for _ in range(2):
        log = pipeline.refusal()
        assert topics.topic("t") in log and "--skip-log" in log
        assert pipeline.runs[-1].printed() == []
    pipeline.resnapshot("--skip-log")
    assert ids(pipeline.printed()) == new
    topics.send("t", {"id": 200})
    assert ids(pipeline.printed()) == [200]


def test_a_source_topic_that_is_made_again_under_a_run_stops_it(topics, new_pipeline, kafka):
    pipeline, new = reading(topics, new_pipeline), list(range(100, 110))
    pipeline.source["scan.topic-partition-discovery.interval"] = "200ms"
    run = pipeline.start().until_started()
    topics.send("t", {"id": 3})
    run.until(run.printed, "the record")
    # So that it sees the new topic only once that has passed its offset.
    run.process.send_signal(signal.SIGSTOP)
    make_again(kafka, topics.topic("t"))
    topics.send("t", *({"id": n} for n in new))
    run.process.send_signal(signal.SIGCONT)
    assert topics.topic("t") in await_refusal(run)
    pipeline.resnapshot("--skip-log")
    assert [n for n in ids(pipeline.printed()) if n != 3] == new


def test_accepting_one_new_topic_reads_no_other_again(topics, new_pipeline, kafka):
    topics.declare("other", "id INT")
    pipeline = reading(topics, new_pipeline)
    topics.send("other", {"id": 50})
    pipeline.catch_up()
    topics.send("other", {"id": 51})
    make_again(kafka, topics.topic("t"), partitions=2)
    for partition in 0, 1:
        topics.send("t", *({"id": 100 + 4 * partition + n} for n in range(4)), partition=partition)
    assert topics.topic("t") in pipeline.refusal()
    pipeline.resnapshot("--skip-log")
    assert ids(pipeline.printed()) == [51, *range(100, 108)]


@pytest.mark.heavy
def test_a_source_topic_of_the_same_name_on_another_cluster_is_refused(topics, new_pipeline, cleanup):
    pipeline, other = reading(topics, new_pipeline), cleanup.enter_context(Kafka(java_options=QUICK_JVM))
    create_topic(other, topics.topic("t"))
    produce(other, topics.topic("t"), [{"id": n} for n in range(100, 105)])
    pipeline.source["properties.bootstrap.servers"] = other.address
    assert topics.topic("t") in pipeline.refusal()
    pipeline.resnapshot("--skip-log")
    assert ids(pipeline.printed()) == list(range(100, 105))


def record_type(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": name, "type": kind} for name, kind in fields.items()]}


def enum_type(name, *symbols, **more):
    return {"type": "enum", "name": name, "symbols": symbols, **more}


PAY, SHOP = enum_type("pay.Status", "PAID", "OWED"), enum_type("Status", "OPEN", "SHUT")
# In each, `status` is OPEN, and follows a name that two namespaces have.
NAMESAKES = {
    "enum": (record_type("shop.Order", a=PAY, b=SHOP, status="Status"), {"a": "OWED", "b": "SHUT"}),
    "union": (record_type("shop.Order", a=PAY, b=SHOP, status=["null", "Status"]), {"a": "OWED", "b": "SHUT"}),
    "namespace keys": (
        record_type("Order", a=enum_type("Status", "PAID", namespace="pay"), b=SHOP, status="Status")
        | {"namespace": "shop"},
        {"a": "PAID", "b": "SHUT"},
    ),
    "no namespace": (record_type("Order", a=PAY, b=SHOP, status="Status"), {"a": "OWED", "b": "SHUT"}),
    "inherited namespace": (
        record_type("shop.Order", a=record_type("pay.Bill", s=enum_type("Status", "PAID")), b=SHOP, status="Status"),
        {"a": {"s": "PAID"}, "b": "SHUT"},
    ),
    "fixed": (
        record_type(
            "shop.Order",
            a={"type": "fixed", "name": "pay.Id", "size": 1},
            b={"type": "fixed", "name": "Id", "size": 2},
            c="Id",
            status=SHOP,
        ),
        {"a": b"1", "b": b"22", "c": b"3\2"},
    ),
    "record used in another namespace": (
        record_type(
            "shop.Order",
            a=record_type("Id", n="int"),
            b=record_type("pay.Bill", first=record_type("Id", s="string"), second="Id"),
            c="pay.Bill",
            d="Id",
            status=SHOP,
        ),
        {"a": {"n": 1}, "d": {"n": 2}} | {field: {"first": {"s": "x"}, "second": {"s": "yy"}} for field in "bc"},
    ),
}


@pytest.mark.parametrize("case", NAMESAKES)
def test_avro_names_resolve_in_the_enclosing_namespace(topics, new_pipeline, cleanup, case):
    (schema, row), registry, record = NAMESAKES[case], cleanup.enter_context(Registry()), io.BytesIO()
    registry.schemas.append(json.dumps(schema))
    fastavro.schemaless_writer(record, json.loads(registry.schemas[0]), row | {"status": "OPEN"})
    topics.declare("t", "status STRING", format="avro-confluent")
    topics.send("t", b"\0\0\0\0\1" + record.getvalue())
    pipeline = new_pipeline(topics, "print")
    pipeline.source |= {"avro-confluent.url": registry.url, "avro-confluent.basic-auth.user-info": LOGIN}
    assert [change["after"] for change in pipeline.printed()] == [{"status": "OPEN"}]


def set_policy(kafka, topic, policy):
    client, resource = admin(kafka), ConfigResource("topic", topic)
    entry = ConfigEntry("cleanup.policy", policy, incremental_operation=AlterConfigOpType.SET)
    [altered] = client.incremental_alter_configs([ConfigResource("topic", topic, incremental_configs=[entry])]).values()
    altered.result()
    wait_for(lambda: client.describe_configs([resource])[resource].result()[entry.name].value == policy, "it to apply")


def strictly(pipeline):
    result = pipeline.command("validate", "--connect", "--strict")
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize(("policy", "since"), [("delete", "before"), ("compact,delete", "before"), ("delete", "later")])
def test_a_marker_topic_that_retention_would_empty_is_named_with_its_setting(db, pipeline, kafka, table, policy, since):
    markers = f"pipeline.{db.name}.markers"
    if since == "before":
        create_topic(kafka, markers, **{"cleanup.policy": policy})
    else:
        pipeline.catch_up()
        set_policy(kafka, markers, policy)
    code, printed = strictly(pipeline)
    assert code != 0 and markers in printed and "cleanup.policy" in printed, printed
    set_policy(kafka, markers, "compact")
    assert strictly(pipeline)[0] == 0
    pipeline.catch_up()
    assert replay(read_topic(kafka, table)) == db.rows("t")


@pytest.mark.parametrize("accident", ["deleted", "emptied", "deleted at stored", "deleted at decided"])
def test_the_advice_for_lost_markers_works(db, pipeline, kafka, table, accident):
    markers, (_, _, point) = f"pipeline.{db.name}.markers", accident.partition(" at ")
    pipeline.sinks.append({"type": "iceberg", "catalog.properties.warehouse": "warehouse"})
    pipeline.catch_up()
    if point:
        run = pipeline.start(fault=f"{point}:2").until_started()
        db.execute("UPDATE t SET n = 1 WHERE id = 1")
        run.wait()
        assert "fault point" in run.log, run.log
    delete_topic(kafka, markers)
    if accident == "emptied":
        create_topic(kafka, markers, **{"cleanup.policy": "compact"})
    db.execute("INSERT INTO t VALUES (21, 1)")
    code, printed = strictly(pipeline)
    assert code != 0 and markers in printed, printed
    follow_advice(pipeline, pipeline.refusal(), table)
    db.execute("DELETE FROM t WHERE id = 2")
    pipeline.catch_up()
    assert latest(kafka, table) == db.rows("t")
    pipeline.assert_iceberg_is_current("t")
    assert strictly(pipeline)[0] == 0


def verdict(pipeline):
    """The exit code, and the keys that differ."""
    result = pipeline.command("verify", "--format", "json")
    assert result.stdout, result.stderr
    [table] = json.loads(result.stdout)["tables"]
    assert table["skipped"] is None
    return result.returncode, {difference["key"] for difference in table["differences"]}


def plant(pipeline, kafka, table, key, row):
    """In the one partition of its topic."""
    is_bare = pipeline.sinks[0].get("value.format") == "json"
    produce(kafka, table, [(key, row if is_bare else {"op": "u", "before": None, "after": row})])


@pytest.fixture
def delivered(request, pipeline):
    pipeline.sinks[0] |= {"topic.creation.partitions": 1, "value.format": getattr(request, "param", "debezium-json")}
    pipeline.catch_up()
    assert verdict(pipeline) == (0, set())
    return pipeline


@pytest.mark.parametrize("delivered", ["debezium-json", "json"], indirect=True)
@pytest.mark.parametrize("row", [{"id": 2}, {"n": 0}, {}], ids=["all but its key", "its key", "all"])
def test_verify_finds_a_latest_record_that_has_lost_columns(delivered, kafka, table, row):
    plant(delivered, kafka, table, b'{"id":2}', row)
    assert verdict(delivered) == (1, {"id=2"})


def test_verify_tells_a_record_from_before_a_column_from_one_that_has_lost_it(db, delivered, kafka, table):
    db.execute("ALTER TABLE t ADD s text", "UPDATE t SET s = 'x' WHERE id = 2")
    delivered.catch_up()
    assert verdict(delivered) == (0, set())
    plant(delivered, kafka, table, b'{"id":2}', {"id": 2, "n": 0})
    assert verdict(delivered) == (1, {"id=2"})


@pytest.mark.parametrize("delivered", ["debezium-json", "json"], indirect=True)
@pytest.mark.parametrize("key", [3, 99])
def test_verify_finds_a_right_row_under_the_wrong_key(delivered, kafka, table, key):
    plant(delivered, kafka, table, b'{"id":%d}' % key, {"id": 2, "n": 0})
    code, keys = verdict(delivered)
    assert code == 1 and f"id={key}" in keys


@pytest.mark.parametrize(
    "foreign",
    [{"op": "c", "before": None, "after": {"other": 1}}, {"ping": 1}, b"hello", None],
    ids=["a change", "other JSON", "text", "a tombstone"],
)
def test_verify_compares_a_topic_that_has_a_foreign_record_with_no_key(delivered, kafka, table, foreign):
    produce(kafka, table, [(None, foreign)])
    plant(delivered, kafka, table, b'{"id":2}', {"id": 2, "n": 7})
    code, keys = verdict(delivered)
    assert code == 1 and keys & {f"id={n}" for n in range(1, 21)} == {"id=2"}


def test_verify_follows_keys_that_have_moved_since_their_topic_grew(db, pipeline, kafka, table):
    pipeline.sinks[0]["topic.creation.partitions"] = 2
    db.execute("INSERT INTO t SELECT n, 0 FROM generate_series(21, 90) n")
    pipeline.catch_up()
    client = admin(kafka)
    client.create_partitions([NewPartitions(table, 3)])[table].result()
    wait_for(lambda: len(client.list_topics(table, timeout=30).topics[table].partitions) == 3, "the new partition")
    db.execute("UPDATE t SET n = 1 WHERE id % 3 = 1", "DELETE FROM t WHERE id % 3 = 2")
    pipeline.catch_up()
    assert verdict(pipeline) == (0, set())
    db.execute("UPDATE t SET n = 0 WHERE id % 3 = 1")
    assert verdict(pipeline) == (1, {f"id={n}" for n in range(1, 91, 3)})
