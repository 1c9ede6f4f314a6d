"""Iceberg tables in a Hive metastore, and in a mock of Glue. The conformance suite runs on both too."""

import time

import pyarrow as pa
import pytest

from servers import Glue, Metastore, free_port
from support.proxy import Proxy, ReplyLoser
from warehouse import open_glue, open_hive

pytestmark = pytest.mark.heavy
on_each_metastore = pytest.mark.parametrize("metastore", ["hive2", "hive3", "glue"], indirect=True)
on_each_hive = pytest.mark.parametrize("metastore", ["hive2", "hive3"], indirect=True)
on_hive = pytest.mark.parametrize("metastore", ["hive3"], indirect=True)
on_glue = pytest.mark.parametrize("metastore", ["glue"], indirect=True)


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, s text, n int)", "INSERT INTO t VALUES (1, 'a', 0), (2, 'b', 0)")
    return new_pipeline(db, "iceberg")


@pytest.fixture
def metastore(request, pipeline, servers, cleanup):
    """Makes the pipeline use it. For Glue, this is the front before the mock."""
    if request.param != "glue":
        server = servers(request.param, lambda: Metastore(request.param))
        pipeline.use_catalog({"type": "hive", "uri": server.uri, "warehouse": "warehouse"})
        pipeline.open_catalog = lambda: open_hive(server)
        return server

    from support.aws_fronts import GlueFront

    glue, s3 = servers("glue", Glue), request.getfixturevalue("s3")
    front = cleanup.enter_context(GlueFront(glue, s3))
    pipeline.use_catalog(
        {"type": "glue", "glue.endpoint": front.uri, "warehouse": "s3://lake/glue"} | s3.catalog_keys()
    )
    pipeline.open_catalog = lambda: open_glue(glue, s3)
    return front


def hive(pipeline):
    """pyiceberg's Thrift client, as a context manager."""
    return pipeline.open_catalog()._client


def hive_table(client, db):
    from hive_metastore.ttypes import GetTableRequest

    return client.get_table_req(GetTableRequest(db.namespace, "t")).table


def locks(pipeline):
    from hive_metastore.ttypes import ShowLocksRequest

    with hive(pipeline) as client:
        return client.show_locks(ShowLocksRequest(pipeline.database.namespace, "t")).locks


def route_to(pipeline, name):
    pipeline.rules["route"] = [{"source-table": f"{pipeline.database.namespace}.t", "sink-table": name}]


@on_each_metastore
def test_names_are_put_in_lower_case_and_those_that_cannot_be_held_are_refused(db, pipeline, metastore):
    route_to(pipeline, f"{db.namespace}.order-lines")
    assert "letters, digits and `_`" in pipeline.command("validate", "--connect").stdout
    route_to(pipeline, f"eu.{db.namespace}.orders")
    assert "one level of namespaces" in pipeline.command("validate", "--connect").stdout
    route_to(pipeline, f"{db.namespace.upper()}.Orders")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("orders") == db.rows("t")


@on_each_metastore
def test_another_writers_commit_is_kept_and_a_rewind_finds_later_tables(db, pipeline, metastore, tmp_path):
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "saved", "--keep-log")
    pipeline.iceberg("t").transaction().set_properties(note="theirs").commit_transaction()
    db.execute("UPDATE t SET n = 1", "CREATE TABLE u (id int PRIMARY KEY)", "INSERT INTO u VALUES (1)")
    pipeline.catch_up()
    assert pipeline.iceberg("t").properties["note"] == "theirs"
    pipeline.catch_up("-s", tmp_path / "saved", "--rewind")
    pipeline.assert_iceberg_is_current("t", "u")


@on_each_metastore
def test_a_table_of_another_format_is_left_alone(db, pipeline, metastore):
    catalog = pipeline.open_catalog()
    catalog.create_namespace(db.namespace)
    if isinstance(metastore, Metastore):
        catalog.create_table((db.namespace, "t"), pa.schema([("id", pa.int32())]))
        with hive(pipeline) as client:
            table = hive_table(client, db)
            table.parameters = {"EXTERNAL": "TRUE"}
            client.alter_table(db.namespace, "t", table)
    else:
        catalog.glue.create_table(DatabaseName=db.namespace, TableInput={"Name": "t"})
    assert "a view or another kind of table" in pipeline.refusal()


@on_each_hive
def test_hive_shows_the_columns_after_one_in_the_middle_is_dropped_and_follows_a_rename(db, pipeline, metastore):
    pipeline.settings["schema.change.behavior"] = "evolve"
    pipeline.catch_up()
    db.execute("ALTER TABLE t DROP s", "UPDATE t SET n = 1")
    pipeline.catch_up()
    with hive(pipeline) as client:
        columns = [(column.name, column.type) for column in hive_table(client, db).sd.cols]
    assert (columns, locks(pipeline)) == ([("id", "int"), ("n", "int")], [])

    before = pipeline.iceberg("t").metadata.table_uuid
    db.execute("ALTER TABLE t RENAME TO u", "UPDATE u SET n = 2")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("u")
    assert pipeline.iceberg("u").metadata.table_uuid == before


@on_each_hive
def test_the_lock_of_a_run_that_was_killed_is_released_by_the_next(db, pipeline, metastore, cleanup):
    proxy = cleanup.enter_context(Proxy(metastore.port))
    pipeline.sinks[0]["catalog.properties.uri"] = f"thrift://127.0.0.1:{proxy.port}"
    pipeline.catch_up()
    run = pipeline.start().until_started()
    proxy.stalls = lambda request: b"alter_table" in request
    db.execute("UPDATE t SET n = 1")
    run.until(lambda: not proxy.flowing.is_set(), "a commit")
    run.kill()
    assert len(locks(pipeline)) == 1

    pipeline.sinks[0]["catalog.properties.uri"] = metastore.uri
    db.execute("UPDATE t SET n = 2")
    assert "which a run has left" in pipeline.catch_up().log
    pipeline.assert_iceberg_is_current("t")
    assert locks(pipeline) == []


@on_hive
def test_the_lock_of_another_program_is_waited_for_and_never_released(db, pipeline, metastore):
    from hive_metastore.ttypes import UnlockRequest

    pipeline.catch_up()
    run = pipeline.start().until_started()
    with hive(pipeline) as client:
        theirs = client.lock(pipeline.open_catalog()._create_lock_request(db.namespace, "t")).lockid
        db.execute("UPDATE t SET n = 1")
        run.until_logged(f"is locked in the Hive metastore, by lock {theirs}")
        assert not pipeline.iceberg_is_current("t")
        client.unlock(UnlockRequest(theirs))
    run.until(lambda: pipeline.iceberg_is_current("t"))


@on_hive
def test_a_second_address_serves_when_the_first_does_not_and_closed_connections_cost_no_retry(
    db, pipeline, metastore, cleanup
):
    proxy = cleanup.enter_context(Proxy(metastore.port))
    pipeline.sinks[0]["catalog.properties.uri"] = f"thrift://127.0.0.1:{free_port()},thrift://127.0.0.1:{proxy.port}"
    pipeline.catch_up()
    run = pipeline.start().until_started()
    # The run must be idle by the time that its connections are cut.
    time.sleep(2)
    proxy.forget()
    db.execute("UPDATE t SET n = 1")
    run.until(lambda: pipeline.iceberg_is_current("t"))
    assert "trying again" not in run.log


@on_hive
def test_a_commit_to_hive_whose_reply_is_lost_keeps_its_lock_and_its_file(db, pipeline, metastore, cleanup):
    proxy = cleanup.enter_context(ReplyLoser(metastore.port, b"alter_table"))
    pipeline.sinks[0]["catalog.properties.uri"] = f"thrift://127.0.0.1:{proxy.port}"
    pipeline.catch_up()
    run = pipeline.start().until_started()
    with proxy.losing():
        db.execute("UPDATE t SET n = 1")
        run.until_logged("trying again")
        assert len(locks(pipeline)) == 1
        pipeline.iceberg("t")
    db.execute("UPDATE t SET n = 2")
    run.until(lambda: pipeline.iceberg_is_current("t"))


@on_glue
def test_glue_refuses_a_commit_that_another_has_overtaken_and_may_throttle(db, pipeline, metastore):
    pipeline.catch_up()
    glue = pipeline.open_catalog().glue

    def interloper():
        pipeline.iceberg("t").transaction().set_properties(note="theirs").commit_transaction()
        table = glue.get_table(DatabaseName=db.namespace, Name="t")["Table"]
        kept = {part: table[part] for part in ("Name", "Parameters", "StorageDescriptor", "TableType")}
        glue.update_table(DatabaseName=db.namespace, TableInput=kept | {"Description": "Orders"})

    metastore.interloper, metastore.requests_to_throttle = interloper, 3
    db.execute("UPDATE t SET n = 1")
    assert "trying again" not in pipeline.catch_up().log
    pipeline.assert_iceberg_is_current("t")
    assert (metastore.conflicts, pipeline.iceberg("t").properties["note"]) == (1, "theirs")
    assert all(update["SkipArchive"] and update["VersionId"] for update in metastore.updates)
    table = glue.get_table(DatabaseName=db.namespace, Name="t")["Table"]
    assert table["Description"] == "Orders"
    assert [column["Type"] for column in table["StorageDescriptor"]["Columns"]] == ["int", "string", "int"]


@on_glue
def test_wrong_keys_for_glue_stop_the_run_and_show_no_token(pipeline, metastore):
    pipeline.sinks[0]["catalog.properties.s3.secret-access-key"] = "marked-wrong"
    pipeline.sinks[0]["catalog.properties.s3.session-token"] = "marked-token"
    log = pipeline.refusal()
    assert "InvalidSignatureException" in log and "marked" not in log


@on_glue
def test_an_update_that_reaches_glue_twice_keeps_its_metadata_file(db, pipeline, metastore):
    pipeline.catch_up()
    metastore.updates_to_repeat = 1
    db.execute("UPDATE t SET n = 1")
    pipeline.catch_up()
    assert metastore.conflicts == 1
    pipeline.assert_iceberg_is_current("t")


@on_hive
def test_an_address_that_takes_connections_and_serves_none_is_left_for_the_next(pipeline, metastore, cleanup):
    dead = cleanup.enter_context(Proxy(free_port()))
    pipeline.sinks[0]["catalog.properties.uri"] = f"thrift://127.0.0.1:{dead.port},{metastore.uri}"
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@on_hive
def test_a_new_table_gets_no_folder_that_has_another_tables_data(db, pipeline, metastore, tmp_path):
    pipeline.sinks[0]["table.properties.write.metadata.path"] = f"file://{tmp_path}/metadata"
    pipeline.settings["schema.change.behavior"] = "evolve"
    pipeline.catch_up()
    db.execute("ALTER TABLE t RENAME TO u")
    pipeline.catch_up()
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    pipeline.catch_up()
    assert pipeline.iceberg("t").location() != pipeline.iceberg("u").location()
