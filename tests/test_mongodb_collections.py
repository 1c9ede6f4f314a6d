"""MongoDB's collections are created, renamed and dropped, and their images are turned on and off."""

import random
from contextlib import contextmanager
from datetime import datetime

import pytest

from support.kafka import current_rows, read_topic
from support.kinds import heavy
from support.mongodb import IMAGES, NO_IMAGES, numbers, run_printed_commands, shared_database
from support.outcomes import assert_ends_holding_back, assert_shown_as_held_back, delivered, until_current
from support.pipeline import crash_at

running_or_stopped = pytest.mark.parametrize("is_running", [heavy(True), False], ids=["running", "stopped"])


@pytest.fixture
def db(servers, cleanup):
    return shared_database(servers, cleanup)


@pytest.fixture
def pipeline(db, new_pipeline):
    """It has delivered the collections `t` and `u`."""
    db.create("t", numbers(5, origin="t"))
    db.create("u", numbers(9, origin="u"))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings["http.listen"] = 0
    pipeline.catch_up()
    return pipeline


@contextmanager
def followed(pipeline, is_running, *tables):
    """After what is done inside, Iceberg has the documents of these collections."""
    run = pipeline.start().until_started() if is_running else None
    yield
    if run:
        until_current(run, pipeline, *tables)
        run.stop()
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current(*tables)


def change(collection):
    collection.insert_one({"late": True})
    collection.update_one({"_id": 1}, {"$inc": {"n": 1}})
    collection.delete_one({"_id": 2})


@running_or_stopped
def test_new_collections_follow(db, pipeline, is_running):
    with followed(pipeline, is_running, "plain", "in_transaction", "t"):
        change(db.create("plain", numbers(3)))
        db["plain"].create_index("n")
        with db.client.start_session() as session, session.start_transaction():
            db.handle.create_collection("in_transaction", session=session, **IMAGES)
            db["in_transaction"].insert_many(numbers(2), session=session)
            db["t"].delete_one({}, session=session)
        db.handle.create_collection("view", viewOn="t", pipeline=[])
        db.create("brief", numbers(2)).drop()
    assert delivered(pipeline, "view") is None


@running_or_stopped
def test_a_renamed_collection_keeps_its_table_and_its_old_name_is_free(db, pipeline, is_running):
    identity = pipeline.iceberg("t").metadata.table_uuid
    with followed(pipeline, is_running, "v"):
        db["t"].insert_one({"_id": "before"})
        db["t"].rename("v")
        change(db["v"])
    assert (pipeline.iceberg("v").metadata.table_uuid, delivered(pipeline, "t")) == (identity, None)
    with followed(pipeline, is_running, "t", "v"):
        change(db.create("t", numbers(3)))


@running_or_stopped
def test_a_rename_onto_a_collection_replaces_its_rows(db, pipeline, is_running):
    with followed(pipeline, is_running, "u"):
        change(db["u"])
        db["t"].rename("u", dropTarget=True)
        change(db["u"])


@running_or_stopped
def test_two_collections_exchange_their_names(db, pipeline, is_running):
    with followed(pipeline, is_running, "t", "u"):
        for old, new in ("t", "spare"), ("u", "t"), ("spare", "u"):
            db[old].rename(new)
            change(db[new])


@running_or_stopped
def test_a_collection_that_an_aggregation_replaces_gets_its_new_rows(db, pipeline, is_running):
    with followed(pipeline, is_running, "u"):
        for size in 4, 3:
            db["t"].aggregate([{"$limit": size}, {"$out": "u"}])
            change(db["u"])
    with pipeline.open_catalog() as catalog:
        assert sorted(name for _, name in catalog.list_tables(db.name)) == ["t", "u"]


@running_or_stopped
def test_a_collection_that_is_dropped_and_made_again_has_only_its_new_rows(db, pipeline, is_running):
    with followed(pipeline, is_running, "t", "u"):
        for size in 4, 3:
            change(db["u"])
            db["u"].drop()
            db.create("u", numbers(size))
        change(db["t"])


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_the_stream_goes_on_after_its_database_is_dropped(db, pipeline, is_running):
    kept = db.rows("t")
    with followed(pipeline, is_running, "u"):
        db.client.drop_database(db.name)
        change(db.create("u", numbers(3)))
    assert pipeline.iceberg_rows("t") == kept


def test_a_run_that_has_seen_its_database_dropped_is_resumed(db, pipeline):
    pipeline.sinks[0]["include.schema.changes"] = ["all", "drop.table"]
    db.client.drop_database(db.name)
    pipeline.catch_up()
    assert (delivered(pipeline, "t"), delivered(pipeline, "u")) == (None, None)
    with followed(pipeline, False, "u"):
        change(db.create("u", numbers(3)))


@running_or_stopped
def test_a_collection_that_comes_from_another_database_gets_a_snapshot(db, pipeline, servers, cleanup, is_running):
    other = shared_database(servers, cleanup)
    other.create("t", numbers(3, origin="other"))
    with followed(pipeline, is_running, "u"):
        db.client.admin.command("renameCollection", f"{other.name}.t", to=f"{db.name}.u", dropTarget=True)
        change(db["u"])


def test_collections_of_several_databases_are_followed_by_their_names(db, new_pipeline, servers, cleanup):
    other = shared_database(servers, cleanup)
    collections = [each.create(name, numbers(3)) for each in (db, other) for name in ("t", "u", "t_next")]
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"] = [f"{db.name}.t", f"{other.name}.u"]
    pipeline.catch_up()
    for collection in collections:
        change(collection)
    db["t_next"].rename("t", dropTarget=True)
    change(db["t"])
    pipeline.catch_up()
    assert (pipeline.iceberg_rows("t"), pipeline.iceberg_table(other.name, "u")) == (db.rows("t"), other.rows("u"))
    assert delivered(pipeline, "u") is None


def test_a_collection_that_is_replaced_during_its_snapshot_has_only_its_new_rows(db, new_pipeline):
    db.create("t", numbers(2000, origin="old"))
    db.create("next", numbers(30, origin="new"))
    pipeline = new_pipeline(db, "iceberg", chunk=10)
    pipeline.source |= {"tables": f"{db.name}.t", "scan.snapshot.rows-per-second": 100}
    run = pipeline.start()
    run.until(lambda: delivered(pipeline, "t"), "the first rows")
    db["next"].rename("t", dropTarget=True)
    until_current(run, pipeline, "t")


@pytest.mark.heavy
@pytest.mark.parametrize("point", ["prepared", "stored", "committed"])
def test_crashes_among_renames_and_drops_lose_nothing(db, new_pipeline, kafka, point):
    for name in "tuw":
        db.create(name, numbers(5, origin=name))
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.catch_up()
    for alter, name in [
        (lambda: db["t"].rename("v"), "v"),
        (lambda: db["w"].rename("u", dropTarget=True), "u"),
        (lambda: db["v"].drop() or db.create("v", numbers(3)), "v"),
    ]:
        alter()
        change(db[name])
        crash_at(pipeline, point, 2)
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("u", "v")
    for name in "uv":
        rows = current_rows(read_topic(kafka, f"{db.name}.{name}"))
        assert [row["_id"] for row in rows] == [row["_id"] for row in db.rows(name)], name


def alter_at_random(db, dice):
    existing = sorted(db.handle.list_collection_names())
    name, other = dice.sample(["a", "b", "c", "hidden"], 2)
    if name not in existing:
        db.create(name, numbers(dice.randrange(30), mark=dice.random()), **dice.choice([IMAGES, IMAGES, NO_IMAGES]))
        return
    match dice.randrange(8):
        case 0:
            db[name].drop()
        case 1 | 2:
            db[name].rename(other, dropTarget=True)
        case 3:
            db[name].aggregate([{"$limit": 20}, {"$out": other}])
        case 4:
            db.set_images(name, dice.random() < 0.6)
        case _:
            change(db[name])


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(3))
def test_random_changes_of_collections_between_kills_leave_every_table_current(db, new_pipeline, seed):
    dice = random.Random(seed)
    db.create("a", numbers(5))
    pipeline = new_pipeline(db, "iceberg", chunk=3)
    pipeline.source["tables.exclude"] = f"{db.name}.hidden"
    pipeline.catch_up()
    for _ in range(8):
        run = pipeline.start().until_started()
        for _ in range(dice.randrange(15)):
            alter_at_random(db, dice)
        run.kill()
        for _ in range(dice.randrange(10)):
            alter_at_random(db, dice)
        if dice.random() < 0.5:
            continue

        names = sorted(set(db.handle.list_collection_names()) - {"hidden"})
        for name in names:
            db.set_images(name, True)
        pipeline.catch_up()
        pipeline.assert_iceberg_is_current(*names)


@pytest.mark.parametrize("way", ["directly", "through a name that is left out", "onto another"])
def test_a_renamed_collection_shows_no_field_that_its_declaration_left_out(db, new_pipeline, way):
    db.create("t", numbers(3, n=1, secret="hunter2"))
    db.create("other", numbers(1))
    db.declare("t", {"_id": "BIGINT", "n": "INT"})
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.source["tables.exclude"] = f"{db.name}.hidden"
    pipeline.catch_up()
    if way == "through a name that is left out":
        db["t"].rename("hidden")
        pipeline.settings["acknowledge"] = ["not-captured"]
        pipeline.catch_up()
        db["hidden"].rename("other", dropTarget=True)
    else:
        if way == "directly":
            db["other"].rename("elsewhere")
        db["t"].rename("other", dropTarget=True)
    for number in 3, 4:
        db["other"].insert_one({"_id": number, "n": 1, "secret": "hunter2"})
        pipeline.catch_up()

    assert pipeline.iceberg_rows("other") == numbers(5, n=1)
    shown = [run.log + run.out_path.read_text() for run in pipeline.runs]
    assert "hunter2" not in "".join(shown) + pipeline.command("run", "--dry-run").stdout


@pytest.mark.parametrize("first_name", ["old", "hidden"])
def test_rotated_collections_show_no_field_that_their_declaration_left_out(db, new_pipeline, first_name):
    db.create("t", numbers(3, secret="hunter2"))
    db.declare("t", {"_id": "BIGINT"})
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables.exclude"] = f"{db.name}.hidden"
    pipeline.catch_up()
    for name in first_name, "newer":
        db["t"].rename(name)
        db.create("t", numbers(3, secret="hunter2"))
        if first_name == "hidden":
            pipeline.catch_up()
    if first_name == "hidden":
        db["hidden"].rename("old")
    pipeline.catch_up()
    assert [pipeline.iceberg_rows(name) for name in ("old", "newer", "t")] == [numbers(3)] * 3


def test_names_with_the_signs_of_patterns_or_other_letter_cases_are_followed(db, new_pipeline):
    collections = [db.create(name) for name in ("a+b", "a-b c", "Étés")]
    pipeline = new_pipeline(db, "print")
    pipeline.source["tables"] = [f"{db.name.upper()}.{pattern}" for pattern in (r"a\+b", "a-b c", "éTÉS")]
    pipeline.catch_up()
    for collection in collections:
        collection.insert_one({})
    assert [change["table"] for change in pipeline.printed()] == [each.full_name for each in collections]


def test_other_changes_of_options_and_a_time_series_do_not_disturb_the_stream(db, pipeline):
    with followed(pipeline, True, "t", "u"):
        db.handle.command("convertToCapped", "t", size=10_000)
        db.set_images("t", True)
        db.handle.command("collMod", "u", validator={"absent": {"$exists": False}})
        db.handle.create_collection("series", timeseries={"timeField": "at"}).insert_one({"at": datetime.now()})
        db["series"].drop()
        change(db["t"])
        change(db["u"])


def test_a_paused_collection_lets_the_others_flow_and_returns_by_a_re_snapshot(db, new_pipeline):
    db.create("t", numbers(3, n=1))
    db.create("u", numbers(3))
    db.declare("t", {"_id": "BIGINT", "n": "INT"})
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings["on-table-error"] = "pause"
    pipeline.catch_up()
    db["t"].insert_one({"_id": 5, "n": "many"})
    change(db["u"])
    assert f"{db.name}.t is paused" in pipeline.refusal()
    pipeline.assert_iceberg_is_current("u")
    db["t"].update_many({}, {"$set": {"n": 2}})
    pipeline.resnapshot(f"{db.name}.t")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


def test_a_new_collection_without_images_is_held_back_until_the_printed_command_is_run(db, pipeline):
    run = pipeline.start().until_started()
    db["new"].insert_many(numbers(3))
    change(db["new"])
    assert_shown_as_held_back(run, pipeline, "new")
    change(db["t"])
    until_current(run, pipeline, "t")
    assert not delivered(pipeline, "new")

    assert run_printed_commands(db, run.log) == {"new"}
    change(db["new"])
    until_current(run, pipeline, "new")
    run.until(lambda: not run.status().get("held_back"), "nothing to be held back")


def test_a_collection_whose_images_are_turned_off_is_held_back_and_read_again(db, pipeline):
    db.set_images("t", False)
    change(db["t"])
    change(db["u"])
    assert_ends_holding_back(pipeline, "t")
    pipeline.assert_iceberg_is_current("u")
    with followed(pipeline, False, "t"):
        db.set_images("t", True)


@running_or_stopped
def test_changes_from_a_time_without_images_are_made_up_for(db, pipeline, is_running):
    with followed(pipeline, is_running, "t", "new"):
        db.set_images("t", False)
        db.create("new", numbers(3), **NO_IMAGES)
        for name in "t", "new":
            change(db[name])
            db.set_images(name, True)
            db[name].delete_one({"_id": 0})


def test_rotations_onto_a_name_in_the_file_show_no_field_that_a_declaration_left_out(db, new_pipeline):
    db.create("t", numbers(2, secret="hunter2"))
    db.create("old")
    db.declare("t", {"_id": "BIGINT"})
    pipeline = new_pipeline(db, "print")
    pipeline.source["tables"].append(f"{db.name}.old")
    pipeline.catch_up()
    for _ in range(2):
        db["old"].drop()
        db["t"].rename("old")
        db.create("t", numbers(3, secret="hunter2"))
    printed = pipeline.printed()
    assert "hunter2" not in str(printed)
    assert {"_id": 2} in [change.get("after") for change in printed if change["table"] == f"{db.name}.old"]


def test_a_collection_from_another_database_waits_for_a_declaration(db, servers, cleanup, new_pipeline):
    other = shared_database(servers, cleanup)
    other.create("o")
    db.create("t", numbers(2, secret="hunter2"))
    db.declare("t", {"_id": "BIGINT"})
    pipeline = new_pipeline(db, "print")
    pipeline.source["tables"].append(rf"{other.name}.\.*")
    pipeline.catch_up()
    db.client.admin.command("renameCollection", f"{db.name}.t", to=f"{other.name}.t")
    db.create("t")
    for _ in range(2):
        assert f"with `name: {other.name}.t`" in pipeline.refusal()
        assert "hunter2" not in pipeline.runs[-1].out_path.read_text()
    assert "hunter2" not in pipeline.command("run", "--dry-run").stdout

    pipeline.source["tables"].insert(0, {"name": f"{other.name}.t", "columns": "_id BIGINT"})
    assert [change["after"] for change in pipeline.printed()] == numbers(2)


def test_a_collection_that_a_named_transform_reads_may_be_made_again_during_a_stop(db, new_pipeline):
    db.create("t")
    db.create("x", numbers(1))
    db.declare("t", {"_id": "BIGINT"})
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"].append(f"{db.name}.x")
    pipeline.rules["transform"] = {"name": f"{db.name}.ids", "source-table": f"{db.name}.x", "projection": "_id"}
    pipeline.catch_up()
    db["x"].drop()
    db.create("x", numbers(3))
    pipeline.catch_up()
    assert pipeline.iceberg_rows("ids") == [{"_id": str(number)} for number in range(3)]


def test_a_masked_collection_that_moves_to_another_database_is_held_back(db, servers, cleanup, new_pipeline):
    other = shared_database(servers, cleanup)
    other.create("o")
    db.create("t", numbers(2, secret="hunter2"))
    pipeline = new_pipeline(db, "print")
    pipeline.source["tables"] = [rf"{name}.\.*" for name in (db.name, other.name)]
    pipeline.rules["transform"] = [
        {"source-table": name, "projection": "_id"} for name in (f"{db.name}.t", f"{other.name}.o")
    ]
    pipeline.catch_up()
    db.client.admin.command("renameCollection", f"{db.name}.t", to=f"{other.name}.t")
    db.create("t")
    assert f"{other.name}.t is held back: it may be a copy of" in pipeline.refusal()
    assert "hunter2" not in pipeline.runs[-1].out_path.read_text()
