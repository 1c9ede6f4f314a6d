"""How MongoDB's documents become rows: whole as JSON, or in declared columns."""

import json
import random
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import bson
import pytest
from bson import Binary, Code, DBRef, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp, json_util
from bson.datetime_ms import DatetimeMS

from support.mongodb import bson_string, documents_of, numbers, raw_document, shared_database
from support.outcomes import assert_verified, keep_dead_letters
from support.pipeline import crash_at, final_rows
from support.workload import beside

OID = ObjectId("0123456789abcdef01234567")
UUID = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
NOON = datetime(2031, 5, 9, 12, 0, 0, 250_000, UTC)
READ_OPTIONS = json_util.JSONOptions(datetime_conversion=bson.DatetimeConversion.DATETIME_MS)
VALUES = {
    "doubles": [0.0, -0.0, 1.0, 0.1, 1e15, 1e21, 2.0**63, 5e-324, 1.7976931348623157e308],
    "special doubles": [float("nan"), float("inf"), float("-inf")],
    "integers": [0, -(2**31), 2**31 - 1, Int64(-(2**63)), Int64(2**63 - 1), Int64(2**53 + 1)],
    "decimals": [Decimal128(text) for text in ["1.10", "-0", "1E+6144", "1E-6176", "9" * 34, "NaN", "-Infinity"]],
    "strings": ["", 'quote " backslash \\ nul \0 line \n \x7f é 数据 😀'],
    "binaries": [b"", b"\0\xff", Binary(b"old", 2), Binary(UUID.bytes, 3), Binary.from_uuid(UUID), Binary(b"x", 200)],
    "dates": [DatetimeMS(ms) for ms in [0, -1, 7, 1250, 253_402_300_799_999, 253_402_300_800_000, -(2**63), 2**63 - 1]],
    "timestamps": [Timestamp(1, 2), Timestamp(2**32 - 1, 2**32 - 1)],
    "code": [Code('f("x")'), Code("g()", {"z": 1.0, "a": [OID]})],
    "others": [OID, True, False, None, MinKey(), MaxKey(), Regex('^a/"\\d', "im"), DBRef("t", OID)],
    "nested": {"z": {}, "a": [[], [[{"": 1}]]], "dotted.name": 1, "$dollar": 2, 'é"\n': 3},
}


@pytest.fixture
def db(servers, cleanup):
    return shared_database(servers, cleanup)


@pytest.mark.parametrize("mode", ["relaxed", "canonical"])
def test_every_bson_value_reads_back_from_the_snapshot_and_the_stream(db, new_pipeline, mode):
    # Only the canonical form tells a small long from an int.
    values = VALUES | ({"small long": Int64(1)} if mode == "canonical" else {})
    collection = db.create("t", [{"_id": 1, **values}])
    pipeline = new_pipeline(db, "print")
    pipeline.source["json.mode"] = mode
    changes = pipeline.printed()
    collection.insert_one({"_id": 2, **values})
    collection.update_one({"_id": 2}, {"$set": {"more": 1}})
    collection.delete_one({"_id": 1})
    changes += pipeline.printed()

    def encoded(row):
        return row and bson.encode(json_util.loads(json.dumps(row["document"]), json_options=READ_OPTIONS))

    first, second = (bson.encode({"_id": number, **values}) for number in (1, 2))
    assert [(change["op"], encoded(change["before"]), encoded(change["after"])) for change in changes] == [
        ("r", None, first),
        ("c", None, second),
        ("u", second, bson.encode({"_id": 2, **values, "more": 1})),
        ("d", first, None),
    ]


def test_deprecated_types_repeated_names_and_deep_documents_are_kept(db, new_pipeline):
    elements = [(0x06, b"u", b""), (0x0E, b"s", bson_string(b"sym")), (0x0C, b"p", bson_string(b"a.b") + OID.binary)]
    elements += [(0x08, b"twice", b"\0"), (0x08, b"twice", b"\1")]
    deep = json.loads('{"a":' * 170 + "1" + "}" * 170)
    collection = db.create("t", [raw_document({"_id": 1}, *elements), {"_id": 2, **deep}])
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    collection.insert_many([raw_document({"_id": 3}, *elements), {"_id": 4, **deep}])
    pipeline.catch_up()

    pointer = f'{{"$dbPointer":{{"$ref":"a.b","$id":{{"$oid":"{OID}"}}}}}}'
    fields = f'"u":{{"$undefined":true}},"s":{{"$symbol":"sym"}},"p":{pointer},"twice":false,"twice":true'
    texts = [row["document"] for row in pipeline.iceberg_rows("t")]
    assert texts[0::2] == [f'{{"_id":{number},{fields}}}' for number in (1, 3)]
    assert [json.loads(text) for text in texts[1::2]] == [{"_id": number, **deep} for number in (2, 4)]


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_string_that_is_not_utf_8_fails_only_its_document(db, new_pipeline, is_declared):
    if is_declared:
        db.declare("t", {"text": "STRING"})
    bad = (0x02, b"text", bson_string(b"\xff\xfe"))
    collection = db.create("t", [{"_id": 1}, raw_document({"_id": 2}, bad), {"_id": 3}])
    pipeline = new_pipeline(db, "iceberg")
    keep_dead_letters(pipeline)
    pipeline.catch_up()
    collection.insert_many([{"_id": 4}, raw_document({"_id": 5}, bad), {"_id": 6}])
    pipeline.catch_up()
    assert [row["_id"] for row in pipeline.iceberg_rows("t")] == ["1", "3", "4", "6"]
    assert sorted(row["key"] for row in pipeline.iceberg_rows("dead")) == ['{"_id":"2"}', '{"_id":"5"}']


def test_documents_near_16_mib_arrive_with_both_images(db, new_pipeline):
    size = 16 * 2**20 - 100
    collection = db.create("t", [{"_id": 1, "text": "a" * size}])
    pipeline = new_pipeline(db, "print")
    changes = pipeline.printed()
    collection.update_one({"_id": 1}, {"$set": {"text": "b" * size}})
    collection.insert_one({"_id": 2, "text": "c"})
    collection.delete_one({"_id": 1})
    changes += pipeline.printed()

    def summary(side):
        return [each and (set(each["text"]), len(each["text"])) for each in documents_of(changes, side)]

    assert summary("before") == [None, ({"a"}, size), None, ({"b"}, size)]
    assert summary("after") == [({"a"}, size), ({"b"}, size), ({"c"}, 1), None]


def test_declared_columns_are_typed_and_nested(db, new_pipeline):
    # Each field's type, its value in MongoDB, and its value in Iceberg.
    fields = {
        "qty": ("INT", 3.0, 3),
        "big": ("BIGINT", Int64(2**62), 2**62),
        "ratio": ("DOUBLE", 2, 2.0),
        "total": ("DECIMAL(12, 2)", Decimal128("1.5E+3"), Decimal("1500.00")),
        "paid": ("BOOLEAN", True, True),
        "placed": ("TIMESTAMP_LTZ", NOON, NOON),
        "due": ("DATE", datetime(1969, 12, 31), date(1969, 12, 31)),
        "raw": ("BYTES", b"\0\xff", b"\0\xff"),
        "owner": ("STRING", OID, str(OID)),
        "token": ("STRING", Binary.from_uuid(UUID), str(UUID)),
        "customer": ("ROW<name STRING, vip BOOLEAN>", {"other": 1, "name": "Ada"}, {"name": "Ada", "vip": None}),
        "lines": ("ARRAY<ROW<n INT, tags ARRAY<STRING>>>", [{"n": 1, "tags": ["a"]}], [{"n": 1, "tags": ["a"]}]),
        "stock": ("MAP<INT, INT>", {"7": 2, "8": None}, [(7, 2), (8, None)]),
        "extra": ("JSON", [OID, 1.0], f'[{{"$oid":"{OID}"}},1.0]'),
    }
    document = {name: value for name, (_, value, _) in fields.items()} | {"undeclared": 1}
    collection = db.create("t", [{"_id": 1, **document}, {"_id": 2}])
    db.declare("t", {"_id": "BIGINT"} | {name: column_type for name, (column_type, _, _) in fields.items()})
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    collection.insert_many([{"_id": 3.0, **document}, {"_id": Int64(4), **dict.fromkeys(fields)}])
    pipeline.catch_up()

    full, empty = {name: value for name, (_, _, value) in fields.items()}, dict.fromkeys(fields)
    # PyIceberg reads a NULL list of structs as an empty one.
    empty["lines"] = []
    assert pipeline.iceberg_rows("t") == [{"_id": n, **row} for n, row in enumerate([full, empty, full, empty], 1)]
    assert_verified(pipeline)


def test_a_declaration_may_keep_the_whole_document_beside_its_fields(db, new_pipeline):
    db.create("t", [{"_id": OID, "qty": 1, "whole": "a field"}])
    db.declare("t", {"qty": "INT", "whole": "JSON METADATA FROM 'document'"})
    [change] = new_pipeline(db, "print").printed()
    whole = {"_id": {"$oid": str(OID)}, "qty": 1, "whole": "a field"}
    assert change["after"] == {"_id": str(OID), "qty": 1, "whole": whole}


def test_a_misfit_stops_the_run_by_its_key_and_flows_once_it_is_corrected(db, new_pipeline):
    collection = db.create("t", [{"_id": 1, "qty": 1}, {"_id": 2, "qty": "many"}, {"_id": 3, "qty": 3}])
    db.declare("t", {"_id": "BIGINT", "qty": "INT"})
    pipeline = new_pipeline(db, "iceberg")
    log = pipeline.refusal()
    assert all(part in log for part in [f"{db.name}.t", "_id=2", "column qty", "[bad-value]"]), log
    collection.update_one({"_id": 2}, {"$set": {"qty": 2}})
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")

    # The stream keeps the misfit, so there a correction alone is not enough.
    collection.insert_one({"_id": 4, "qty": 2**40})
    collection.update_one({"_id": 4}, {"$set": {"qty": 4}})
    log = pipeline.refusal()
    assert all(part in log for part in ["_id=4", "column qty, at cluster time"]), log
    keep_dead_letters(pipeline)
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_an_id_of_another_type_than_the_declared_one_is_named(db, new_pipeline):
    db.create("t", [{"_id": 1}, {"_id": "five"}])
    db.declare("t", {"_id": "BIGINT"})
    log = new_pipeline(db, "print").refusal()
    assert "five" in log and "Declare it STRING" in log, log


def test_misfits_become_dead_letters_and_flow_once_they_are_corrected(db, new_pipeline):
    good = {"qty": 1, "tags": [1], "secret": "hunter2"}
    collection = db.create("t", [*numbers(4, **good), {"_id": 4, **good, "qty": 0.5}, {"_id": "five", **good}])
    db.declare("t", {"_id": "BIGINT", "qty": "INT", "tags": "ARRAY<INT>"})
    pipeline = new_pipeline(db, "iceberg", chunk=2)
    keep_dead_letters(pipeline)
    pipeline.catch_up()
    collection.insert_many([{"_id": 6, **good, "tags": [1, {}]}, {"_id": 7, **good}])
    collection.update_many({"_id": {"$in": [1, 2]}}, {"$set": {"tags": "none"}})
    pipeline.catch_up()

    assert pipeline.iceberg_rows("t") == [{"_id": number, "qty": 1, "tags": [1]} for number in (0, 1, 2, 3, 7)]
    letters = pipeline.iceberg_rows("dead")
    found = {(json.loads(letter["row"])["_id"], letter["column"]) for letter in letters}
    assert (len(letters), found) == (5, {(4, "qty"), ("five", "_id"), (6, "tags"), (1, "tags"), (2, "tags")})
    assert "hunter2" not in str(letters) + "".join(run.log for run in pipeline.runs)

    collection.delete_many({"_id": {"$in": [2, "five"]}})
    collection.update_many({}, {"$set": {"qty": 2, "tags": [2]}})
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.heavy
def test_documents_that_fail_and_recover_during_the_snapshot_end_up_current(db, new_pipeline):
    collection = db.create("t", [{"_id": n, "qty": n if n % 5 else "many"} for n in range(300)])
    db.declare("t", {"_id": "BIGINT", "qty": "INT"})
    pipeline = new_pipeline(db, "iceberg", chunk=5)
    pipeline.source["scan.snapshot.rows-per-second"] = 100
    keep_dead_letters(pipeline)
    dice = random.Random(0)

    def write(is_over):
        while not is_over():
            qty = dice.choice(["many", dice.randrange(1000)])
            collection.update_one({"_id": dice.randrange(300)}, {"$set": {"qty": qty}}, upsert=True)
            if dice.random() < 0.2:
                collection.delete_one({"_id": dice.randrange(300)})

    with beside(write):
        crash_at(pipeline, "prepared", 3)
        pipeline.catch_up()
    collection.update_many({"qty": "many"}, {"$set": {"qty": 7}})
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_a_column_that_is_declared_wider_takes_the_misfit_that_stopped_the_stream(db, new_pipeline):
    collection = db.create("t", numbers(2, qty=1))
    db.declare("t", {"_id": "BIGINT", "qty": "INT"})
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    collection.insert_one({"_id": 2, "qty": "many"})
    pipeline.refusal()
    db.declare("t", {"_id": "BIGINT", "qty": "STRING"})
    pipeline.source = db.source()
    pipeline.catch_up()
    assert [row["qty"] for row in pipeline.iceberg_rows("t")] == ["1", "1", "many"]


def test_edits_of_the_columns_between_runs_reach_the_old_rows(db, new_pipeline):
    collection = db.create("t", numbers(12, qty=1, note="first"))
    pipeline = new_pipeline(db, "iceberg", chunk=5)
    pipeline.catch_up()
    for number, columns in enumerate(
        [
            {"_id": "STRING", "qty": "INT"},
            {"_id": "STRING", "note": "STRING", "qty": "BIGINT"},
            {"_id": "BIGINT", "note": "STRING"},
            None,
        ]
    ):
        collection.delete_one({"_id": number})
        collection.update_one({"_id": 11 - number}, {"$inc": {"qty": 1}, "$set": {"note": "later"}})
        db.declared = {"t": (columns, None)} if columns else {}
        pipeline.source |= db.source()
        pipeline.catch_up()
        assert pipeline.iceberg_rows("t") == db.rows("t"), columns
    assert_verified(pipeline)


def test_an_edit_of_the_id_type_or_the_json_mode_leaves_no_row_in_its_old_form(db, new_pipeline):
    db.create("t", [{"_id": "1", "n": 1}, {"_id": "a", "n": 2}])
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    assert [row["_id"] for row in pipeline.iceberg_rows("t")] == ['"1"', "a"]
    pipeline.source |= {"tables": [{"name": f"{db.name}.t", "id.type": "string"}], "json.mode": "canonical"}
    pipeline.catch_up()
    assert pipeline.iceberg_rows("t") == [
        {"_id": "1", "document": '{"_id":"1","n":{"$numberInt":"1"}}'},
        {"_id": "a", "document": '{"_id":"a","n":{"$numberInt":"2"}}'},
    ]


def test_a_replacement_that_respells_its_id_leaves_one_row(db, new_pipeline):
    collection = db.create("t", [{"_id": 1}, {"_id": 2}, {"_id": {"a": 1}}])
    pipeline = new_pipeline(db, "print")
    changes = pipeline.printed()
    for same_id in 1.0, Decimal128("2.0"), {"a": 1.0}:
        collection.replace_one({"_id": same_id}, {"_id": same_id, "n": 1})
    changes += pipeline.printed()
    assert [row["document"].get("n") for row in final_rows(changes, f"{db.name}.t")] == [1, 1, 1]
    collection.delete_many({})
    assert final_rows(changes + pipeline.printed(), f"{db.name}.t") == []


def test_a_dead_letter_has_no_nested_field_that_the_columns_leave_out(db, new_pipeline):
    person = {"name": "Ada", "secret": "hunter2"}
    db.create("t", [{"_id": 1, "n": person, "one": person, "list": [person], "map": {"a": person}}])
    row = "ROW<name STRING>"
    db.declare("t", {"_id": "BIGINT", "n": "INT", "one": row, "list": f"ARRAY<{row}>", "map": f"MAP<STRING, {row}>"})
    pipeline = new_pipeline(db, "print")
    keep_dead_letters(pipeline)
    printed = str(pipeline.printed())
    assert (printed.count("Ada"), printed.count("hunter2")) == (3, 0)


@pytest.mark.heavy
def test_a_large_collection_whose_ids_do_not_fit_is_refused_before_it_fills_the_memory(db, new_pipeline):
    db.create("t", ({} for _ in range(110_000)))
    db.declare("t", {"_id": "BIGINT"})
    assert "over 100000 documents of one chunk" in new_pipeline(db, "print").refusal()


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(("key", "is_shown"), [("_id", True), ("MD5(_id) AS _id", False)])
def test_a_misfit_is_named_by_its_id_unless_a_transform_hides_that(db, new_pipeline, is_named, key, is_shown):
    db.create("t", [{"_id": "ada-lovelace", "n": "many", "secret": "hunter2"}])
    db.declare("t", {"n": "INT", "secret": "STRING"})
    pipeline = new_pipeline(db, "print")
    rule = {"source-table": f"{db.name}.t", "projection": f"{key}, n", "primary-keys": "_id"}
    pipeline.rules["transform"] = rule | ({"name": "shown"} if is_named else {})
    log = pipeline.refusal()
    keep_dead_letters(pipeline)
    for output in log, str(pipeline.printed()):
        assert ("not a number" in output, "ada-lovelace" in output, "hunter2" in output) == (True, is_shown, False)
