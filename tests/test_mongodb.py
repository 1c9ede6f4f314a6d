"""MongoDB's snapshot and change stream, and the commands that read a server."""

import json
import shutil
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import yaml
from bson import Binary, Code, Decimal128, Int64, ObjectId

from support.kafka import read_topic, replay
from support.mongodb import (
    CLUSTERED,
    COLLATED,
    NO_IMAGES,
    RARE_IDS,
    MongodbWorkload,
    direct_url,
    documents_of,
    mixed_id,
    numbers,
    raw_document,
    run_printed_commands,
    shared_database,
)
from support.outcomes import assert_verified, assert_verified_under_writes, keep_dead_letters, until_current
from support.pipeline import command, crash_at
from support.proxy import Proxy
from warehouse import open_catalog, read_rows

# Its order differs from that of the bytes both in letters and in digits.
NUMERIC = {"collation": {"locale": "en", "numericOrdering": True}}


@pytest.fixture
def db(servers, cleanup):
    return shared_database(servers, cleanup)


@pytest.mark.parametrize("options", [{}, COLLATED, CLUSTERED, CLUSTERED | COLLATED], ids=lambda each: "+".join(each))
def test_an_id_of_any_type_can_end_a_chunk_and_is_read_once(db, new_pipeline, options):
    ids = [*RARE_IDS, *map(mixed_id, range(40, 73)), Code("f()"), Decimal128("1E+400"), "nul \0", 2.0**63]
    db.create("t", [{"_id": each, "n": n} for n, each in enumerate(ids)], **options)
    changes = new_pipeline(db, "print", chunk=1).printed()
    assert sorted(document["n"] for document in documents_of(changes)) == list(range(len(ids)))
    assert len({change["after"]["_id"] for change in changes}) == len(ids)


@pytest.mark.parametrize("kind", ["repeated name", "deep"])
def test_an_id_that_no_text_gives_back_fails_only_its_document(db, new_pipeline, kind):
    odd = {
        "repeated name": raw_document({"a": True}, (0x08, b"a", b"\0")),
        "deep": json.loads('{"a":' * 140 + "1" + "}" * 140),
    }[kind]
    ids = [1, {"a": False}, {"a": True}, odd, {"a": True, "b": 1}, True]
    db.create("t", [{"_id": each, "n": n} for n, each in enumerate(ids)])
    pipeline = new_pipeline(db, "iceberg", chunk=1)
    keep_dead_letters(pipeline)
    pipeline.catch_up()
    assert sorted(json.loads(row["document"])["n"] for row in pipeline.iceberg_rows("t")) == [0, 1, 2, 4, 5]
    assert [(row["column"], json.loads(row["row"])["n"]) for row in pipeline.iceberg_rows("dead")] == [("_id", 3)]


def test_a_key_is_the_usual_text_of_its_id_and_a_string_that_looks_like_another_is_quoted(db, new_pipeline):
    digits = "0123456789abcdef01234567"
    keys = [(ObjectId(digits), digits), (digits, f'"{digits}"'), (7, "7"), (8.0, "8"), ("7", '"7"'), ("07", "07")]
    keys += [(None, "null"), ("null", '"null"'), ("ada", "ada"), ({"a": 1}, '{"a":{"$numberInt":"1"}}')]
    db.create("t", [{"_id": each, "key": key} for each, key in keys])
    rows = [change["after"] for change in new_pipeline(db, "print").printed()]
    assert sorted((row["_id"], row["document"]["key"]) for row in rows) == sorted((key, key) for _, key in keys)


@pytest.mark.heavy
@pytest.mark.parametrize("options", [NUMERIC, CLUSTERED, CLUSTERED | NUMERIC], ids=lambda o: "+".join(o))
def test_mixed_ids_keep_valid_histories_through_writes_and_crashes_in_the_snapshot(db, new_pipeline, kafka, options):
    def to_id(n):
        # MongoDB 8.0 fails its own updates of a clustered collection's numeric `_id`s, other than ints.
        return n if "clusteredIndex" in options and isinstance(mixed_id(n), float | Decimal128 | Int64) else mixed_id(n)

    workload = MongodbWorkload(db, {"t": (to_id, "STRING", None, options)}, rows=600)
    pipeline = new_pipeline(db, "kafka", chunk=2)
    pipeline.source["scan.snapshot.rows-per-second"] = 80
    with workload.running():
        for point in "prepared", "committed":
            crash_at(pipeline, point, 3)
            assert pipeline.checkpoint()["source"]["details"]["copies"], "the snapshot ended too soon to be tested"
        del pipeline.source["scan.snapshot.rows-per-second"]
        pipeline.source["scan.incremental.snapshot.chunk.size"] = 10
        pipeline.catch_up()
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)


def test_each_change_in_a_backlog_carries_its_own_version_of_the_document(db, new_pipeline):
    collection = db.create("t")
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    collection.insert_one({"_id": 1, "n": 0, "tags": [1, 2]})
    collection.update_one({}, {"$inc": {"n": 1}})
    with db.client.start_session() as session:
        with session.start_transaction():
            collection.update_one({}, {"$pop": {"tags": 1}}, session=session)
            collection.update_one({}, {"$unset": {"tags": ""}}, session=session)
        with session.start_transaction():
            collection.delete_one({}, session=session)
            session.abort_transaction()
    collection.replace_one({}, {"m": 2})
    collection.delete_one({})

    changes = pipeline.printed()
    fields = [{"n": 0, "tags": [1, 2]}, {"n": 1, "tags": [1, 2]}, {"n": 1, "tags": [1]}, {"n": 1}, {"m": 2}]
    versions = [{"_id": 1, **each} for each in fields]
    assert "".join(change["op"] for change in changes) == "cuuuud"
    assert (documents_of(changes, "before"), documents_of(changes)) == ([None, *versions], [*versions, None])


def test_bulk_writes_that_share_an_entry_of_the_oplog_arrive_whole(db, new_pipeline):
    collection = db.create("t")
    pipeline = new_pipeline(db, "iceberg")
    run = pipeline.start().until_started()
    collection.insert_many(numbers(3000, n=0))
    collection.update_many({"_id": {"$lt": 2000}}, {"$inc": {"n": 1}})
    collection.delete_many({"_id": {"$gte": 1000, "$lt": 2500}})
    until_current(run, pipeline, "t")


def test_a_capped_collection_loses_the_documents_that_it_pushes_out(db, new_pipeline):
    collection = db.create("t", numbers(5), capped=True, size=4096, max=5)
    pipeline = new_pipeline(db, "iceberg", chunk=2)
    pipeline.catch_up()
    collection.insert_many(numbers(8)[5:])
    pipeline.catch_up()
    assert [row["_id"] for row in pipeline.iceberg_rows("t")] == list("34567")


@pytest.mark.heavy
def test_a_kill_inside_a_large_transaction_resumes_by_count(db, new_pipeline, kafka, cleanup):
    for name in "tu":
        db.create(name)
        db.declare(name, {"_id": "BIGINT", "padding": "STRING"})
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.sinks[0]["properties.transaction.timeout.ms"] = 6000
    proxy = cleanup.enter_context(Proxy(db.server.port))
    pipeline.source["uri"] = direct_url(proxy.port)
    pipeline.catch_up()
    with db.client.start_session() as session, session.start_transaction():
        db["u"].insert_one({"_id": 1}, session=session)
        db["t"].insert_many(numbers(30_000, padding="x"), session=session)
        db["t"].delete_one({"_id": 1}, session=session)
        db["u"].insert_one({"_id": 2}, session=session)
    # So the transaction takes over 20 s to arrive, on any machine.
    proxy.bytes_per_second = 500_000
    run = pipeline.start()
    run.until(lambda: "partial" in pipeline.checkpoint()["source"]["position"], "a checkpoint inside the transaction")
    run.until(lambda: read_topic(kafka, f"{db.name}.t", settled=False), "its commit")
    run.kill()
    assert not pipeline.iceberg_rows("t"), "a follower shows only whole transactions"
    assert 1 < sum(rows for _, rows in pipeline.checkpoint()["source"]["position"]["partial"]["rows"]) < 30_000

    proxy.bytes_per_second = float("inf")
    pipeline.catch_up()
    for name in "tu":
        assert replay(read_topic(kafka, f"{db.name}.{name}")) == db.rows(name)
    pipeline.assert_iceberg_is_current("t", "u")


def test_an_append_only_collection_needs_no_images_and_gives_only_inserts(db, new_pipeline):
    collection = db.create("t", numbers(2), **NO_IMAGES)
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["append-only-tables"] = f"{db.name}.t"
    pipeline.catch_up()
    collection.update_one({"_id": 0}, {"$set": {"n": 1}})
    collection.delete_one({"_id": 1})
    collection.insert_one({"_id": 2})
    pipeline.catch_up()
    assert [json.loads(row["document"]) for row in pipeline.iceberg_rows("t")] == numbers(3)

    collection.update_one({"_id": 2}, {"$set": {"n": 1}})
    db.set_images("t", True)
    del pipeline.source["append-only-tables"]
    pipeline.catch_up("--on-edit", "copy")
    pipeline.assert_iceberg_is_current("t")


def test_latest_offset_gives_only_later_changes_also_of_new_collections(db, new_pipeline):
    collection = db.create("t", numbers(2))
    pipeline = new_pipeline(db, "print")
    pipeline.source["scan.startup.mode"] = "latest-offset"
    assert pipeline.printed() == []
    collection.delete_one({"_id": 0})
    db.create("u", [{"_id": 5}])
    changes = [(each["table"][-1], each["op"], (each["after"] or each["before"])["_id"]) for each in pipeline.printed()]
    assert changes == [("t", "d", "0"), ("u", "c", "5")]


def test_latest_offset_follows_a_collection_from_when_it_takes_a_selected_name(db, new_pipeline):
    db.create("t")
    db.create("next", numbers(2))
    pipeline = new_pipeline(db, "print")
    pipeline.source |= {"tables": f"{db.name}.t", "scan.startup.mode": "latest-offset"}
    pipeline.catch_up()
    db["next"].rename("t", dropTarget=True)
    db["t"].insert_one({"_id": 5})
    assert documents_of(pipeline.printed()) == [{"_id": 5}]


def test_the_snapshot_mode_ends_by_itself_and_does_nothing_again(db, new_pipeline):
    collection = db.create("t", numbers(3))
    pipeline = new_pipeline(db, "print")
    pipeline.source["scan.startup.mode"] = "snapshot"
    for expected in numbers(3), []:
        run = pipeline.start()
        assert (run.wait(), documents_of(run.printed())) == (0, expected), run.log
        collection.insert_one({})


def test_validate_prints_the_commands_that_turn_images_on(db, new_pipeline):
    names = ["t", 'odd "name".é']
    for name in names:
        db.create(name, numbers(1), **NO_IMAGES)
    pipeline = new_pipeline(db, "print")
    result = pipeline.command("validate", "--connect")
    assert result.returncode != 0
    assert "keeps no pre- and post-images" in pipeline.refusal()
    assert run_printed_commands(db, result.stdout + result.stderr) == set(names)
    assert pipeline.command("validate", "--connect").returncode == 0
    assert len(pipeline.printed()) == 2


def test_validate_names_a_misspelt_collection_or_field_and_a_time_series(db, new_pipeline):
    db.create("orders", [{"_id": 1, "total": 1}])
    db.handle.create_collection("readings", timeseries={"timeField": "at"})
    db.handle.create_collection("recent", viewOn="orders", pipeline=[])
    db.declare("orders", {"totl": "INT"})
    pipeline = new_pipeline(db, "print")

    def report():
        result = pipeline.command("validate", "--connect")
        return result.returncode == 0, result.stdout + result.stderr

    is_valid, text = report()
    assert not is_valid and "readings is a time series" in text and "did you mean `total`" in text, text
    pipeline.source["tables.exclude"] = f"{db.name}.readings"
    assert report()[0]
    assert {change["table"] for change in pipeline.printed()} == {f"{db.name}.orders"}
    pipeline.source["tables"] = f"{db.name}.ordrs"
    is_valid, text = report()
    assert not is_valid and f"{db.name}.orders" in text, text


def test_a_dry_run_shows_documents_and_changes_nothing(db, new_pipeline):
    db.create("t", [{"_id": 1, "note": "one"}])
    pipeline = new_pipeline(db, "iceberg")
    result = pipeline.command("run", "--dry-run")
    assert result.returncode == 0 and '"note":"one"' in result.stdout, result.stdout + result.stderr
    assert not pipeline.state.exists() and not pipeline.warehouse.exists()
    assert db.handle.list_collection_names() == ["t"]


def test_init_infers_columns_that_run_and_prints_the_commands_for_images(db, tmp_path):
    at, token = datetime(2031, 5, 9, tzinfo=UTC), uuid.uuid4()
    first = {"_id": 1, "n": 1, "total": Decimal128("1.5"), "at": at, "who": {"name": "Ada"}, "any": 1, "order by": "x"}
    second = {"_id": 2, "n": 0.5, "who": {"tags": ["a"]}, "any": "one", "a.b`c": True}
    db.create("orders", [first, second], **NO_IMAGES)
    db.create("by.uuid", [{"_id": Binary.from_uuid(token)}])
    db.create("cased", [{"_id": 1, "a": 1, "A": 2}])
    db.create("empty")
    file = tmp_path / f"{db.name}.yaml"
    result = command("init", f"mongodb://{db.server.address}/{db.name}", "--sink", "iceberg", cwd=tmp_path)
    assert run_printed_commands(db, result.stdout) == {"orders"}, result.stderr
    assert "not ready for the pipeline [server-setting]" in result.stderr
    declared = [block["name"] for block in yaml.safe_load(file.read_text())["source"]["tables"][:-1]]
    assert declared == sorted(declared)
    assert yaml.safe_load(file.read_text())["source"]["type"] == "mongodb"
    result = command("run", file, "--until-caught-up")
    assert result.returncode == 0, result.stderr

    def rows(name):
        return sorted(read_rows(tmp_path / "warehouse", db.name, name), key=lambda row: row["_id"])

    nulls = dict.fromkeys(first | second)
    assert rows("orders") == [
        nulls | first | {"total": Decimal("1.5"), "who": {"name": "Ada", "tags": None}, "any": "1"},
        nulls | second | {"who": {"name": None, "tags": ["a"]}, "any": '"one"'},
    ]
    assert rows("by.uuid") == [{"_id": str(token)}]
    assert rows("cased") == [{"_id": "1", "document": '{"_id":1,"a":1,"A":2}'}]
    assert rows("empty") == []


def test_verify_names_planted_rows_and_repairs_them(db, new_pipeline):
    db.create("t", [{"_id": mixed_id(n), "n": n} for n in range(1, 80, 2)] + [{"_id": "lost"}, {"_id": "wrong"}])
    pipeline = new_pipeline(db, "iceberg", chunk=7)
    pipeline.catch_up()
    assert_verified(pipeline)
    with open_catalog(pipeline.warehouse) as catalog:
        table = catalog.load_table((db.name, "t"))
        schema = table.scan().to_arrow()
        planted = [{"_id": "wrong", "document": "{}"}, {"_id": "stray", "document": "{}"}]
        table.overwrite(schema.from_pylist(planted, schema.schema), "\"_id\" in ('lost', 'wrong')")

    result = pipeline.command("verify", "--format", "json")
    [report] = json.loads(result.stdout)["tables"]
    found = {(each["kind"], each["key"]) for each in report["differences"]}
    assert (result.returncode, found) == (
        1,
        {("missing", "_id=lost"), ("altered", "_id=wrong"), ("extra", "_id=stray")},
    )
    assert pipeline.command("verify", "--repair").returncode == 0
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    assert_verified(pipeline)


@pytest.mark.heavy
def test_verify_raises_no_alarm_under_constant_writes(db, new_pipeline):
    assert_verified_under_writes(new_pipeline(db, "kafka", "iceberg"), MongodbWorkload(db), table_count=8)


def test_a_run_that_has_lost_its_state_goes_on_from_a_savepoint_and_the_markers(db, new_pipeline, tmp_path):
    collection = db.create("t", numbers(3))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "saved")
    collection.insert_one({"_id": 3})
    pipeline.catch_up()
    shutil.rmtree(pipeline.state)
    collection.delete_one({"_id": 0})
    assert "continues from their markers" in pipeline.catch_up("-s", tmp_path / "saved").log
    pipeline.assert_iceberg_is_current("t")
