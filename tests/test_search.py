"""The search sink: ids and mappings, versions that never go back, refusals, rebuilds and logins."""

import base64
import http.client
import json
import shutil
import signal
import socket
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from servers import Search, wait_for
from support.kinds import heavy, on
from support.outcomes import assert_verified, keep_dead_letters, run_to_the_present
from support.pipeline import crash_at
from support.pki import serve_over_tls
from support.proxy import Proxy
from support.search import Indexes, new_indexes


@pytest.fixture(params=["opensearch", heavy("opensearch-3"), heavy("elasticsearch")])
def indexes(request, servers, cleanup, db):
    indexes = new_indexes(servers, request.param, db.namespace)
    cleanup.callback(indexes.drop)
    return indexes


@pytest.fixture
def pipeline(db, indexes, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", db.fill("t", "n, n", 20))
    return new_pipeline(db, indexes.block())


def create_index(indexes, table, settings=None, **definition):
    indexes.client.indices.create(index=indexes.name(table), body={"settings": settings or {}, **definition})


def test_merged_tables_with_equal_keys_are_refused_until_the_key_has_their_names(db, indexes, pipeline):
    db.execute("CREATE TABLE u (id int PRIMARY KEY, n int)", db.fill("u", "n, n", 20))
    both = {"source-table": rf"{db.namespace}.\.*"}
    pipeline.rules["route"] = both | {"sink-table": f"{db.namespace}.merged"}
    assert "rows of both may have the same key" in pipeline.refusal()

    pipeline.rules["transform"] = both | {"projection": "id, n, __table_name__ AS part", "primary-keys": "part, id"}
    pipeline.catch_up()
    assert len(indexes.documents("merged")) == 40


def test_ids_are_the_keys_and_mappings_come_from_the_columns(db, indexes, pipeline):
    db.execute(
        'CREATE TABLE "Wide" (a text, b text, price numeric(30, 2), at timestamptz, tags text[], PRIMARY KEY (a, b))',
        """INSERT INTO "Wide" VALUES ('x_y', 'z', 1234567890123456789012345678.9, '2031-05-09 08:15Z', '{red}'),
           ('x', 'y_z', 1, NULL, NULL), ('é/?', '1', 2, NULL, '{}')""",
    )
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.Wide", "projection": r"\*, ROW(b, at) AS part"}
    pipeline.catch_up()
    documents = indexes.documents("wide")
    assert sorted(documents) == [r"x\_y_z", r"x_y\_z", "é/?_1"]
    assert str(documents[r"x\_y_z"]["price"]) == "1234567890123456789012345678.90"
    fields = indexes.definition("wide")["mappings"]["properties"]
    assert {name: field.get("type") for name, field in fields.items()} == {
        "a": "keyword", "b": "keyword", "price": "double", "at": "date", "tags": "text", "part": None,
    }  # fmt: skip
    query = {"bool": {"must": [{"range": {"part.at": {"gte": "2031-05-09"}}}, {"match": {"tags": "red"}}]}}
    assert indexes.client.count(index=indexes.name("wide"), body={"query": query})["count"] == 1
    assert_verified(pipeline)
    assert "é/?" in pipeline.command("peek", f"{db.namespace}.Wide").stdout


def test_an_index_keeps_its_own_settings_mapping_and_aliases_through_a_rebuild(db, indexes, pipeline):
    mappings = {"_meta": {"owner": "shop"}, "properties": {"n": {"type": "keyword"}}}
    few = {"filter": {"term": {"id": 1}}}
    create_index(indexes, "t", {"number_of_shards": 2}, mappings=mappings, aliases={f"{db.namespace}-few": few})
    pipeline.catch_up()
    db.execute("ALTER TABLE t RENAME n TO m", "UPDATE t SET m = 0 WHERE id = 2")
    assert "again" not in pipeline.catch_up().log, "a renamed column needs no read of the source"
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()

    indexes.assert_is_current(db, "t")
    definition = indexes.definition("t")
    assert definition["mappings"]["properties"] == {"id": {"type": "long"}, "m": {"type": "keyword"}}
    assert (definition["mappings"]["_meta"]["owner"], definition["settings"]["index"]["number_of_shards"]) == (
        "shop",
        "2",
    )
    assert (definition["aliases"][f"{db.namespace}-few"], len(indexes.all())) == (few, 1)


def test_readers_keep_the_old_index_until_one_with_an_incompatible_mapping_is_whole(db, indexes, pipeline):
    pipeline.catch_up()
    before = indexes.rows("t")
    db.execute("ALTER TABLE t ALTER n TYPE text USING 'n' || n", "DELETE FROM t WHERE id = 2")
    source = pipeline.source
    pipeline.source = source | {"scan.incremental.snapshot.chunk.size": 1, "scan.snapshot.rows-per-second": 2}
    run = pipeline.start()
    run.until(lambda: len(indexes.all()) == 2, "the new index")
    assert indexes.rows("t") == before
    run.kill()
    pipeline.source = source
    pipeline.catch_up()
    indexes.assert_is_current(db, "t")
    assert (indexes.definition("t")["mappings"]["properties"]["n"]["type"], len(indexes.all())) == ("text", 1)


@pytest.mark.parametrize("passes", [1, 2, heavy(3)])
def test_a_crash_after_any_step_of_a_copy_is_recovered(db, indexes, pipeline, passes):
    pipeline.catch_up()
    db.execute("ALTER TABLE t DROP n", "DELETE FROM t WHERE id = 1")
    crash_at(pipeline, "search-sent", passes)
    pipeline.catch_up()
    indexes.assert_is_current(db, "t")
    assert len(indexes.all()) == 1


def test_a_partition_is_removed_in_place(db, indexes, pipeline):
    db.execute(
        "CREATE TABLE p (id int, day date, PRIMARY KEY (id, day)) PARTITION BY RANGE (day)",
        "CREATE TABLE p1 PARTITION OF p FOR VALUES FROM ('2031-01-01') TO ('2031-01-11')",
        "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM ('2031-01-11') TO ('2031-02-01')",
        db.fill("p", "n, '2030-12-31'::date + n", 30),
    )
    pipeline.catch_up()
    db.execute("DROP TABLE p1")
    pipeline.catch_up()
    assert sorted(row["id"] for row in indexes.rows("p")) == list(range(11, 31))
    assert indexes.name("p") in indexes.all()


def until_the_delete_is_forgotten(indexes, key):
    """The server takes a write with the lowest version only once it no longer remembers that document's delete."""
    probe = {"index": indexes.name("t"), "id": key, "version": 1, "version_type": "external"}

    def is_forgotten():
        indexes.client.indices.refresh(index=indexes.name("t"))
        return "error" not in indexes.client.delete(**probe, ignore=(404, 409))

    wait_for(is_forgotten, "the server to forget the delete")


class Holder(Proxy):
    """While it is `holding`, it keeps the first bulk request to itself, and tells its client nothing."""

    def __init__(self, target_port):
        self.is_holding, self.held, self.held_client = False, b"", None
        super().__init__(target_port)

    def send(self, chunk, source, target):
        if self.is_holding and chunk.startswith(b"POST /_bulk"):
            self.is_holding, self.held_client = False, source
        if source is self.held_client:
            self.held += chunk
        else:
            super().send(chunk, source, target)

    def has_request(self):
        return self.held.endswith(b"}\n")

    def deliver(self):
        with socket.create_connection(("127.0.0.1", self.target_port)) as late:
            late.sendall(self.held)
            reply = http.client.HTTPResponse(late)
            reply.begin()
            return json.loads(reply.read())


@pytest.mark.parametrize("sender", ["itself", "a frozen instance"])
def test_a_request_that_arrives_late_brings_back_no_deleted_document(db, indexes, pipeline, cleanup, s3, sender):
    create_index(indexes, "t", {"gc_deletes": "1s"})
    holder = cleanup.enter_context(Holder(indexes.server.port))
    pipeline.sinks[0] = indexes.block(holder.port)
    pipeline.keep_state_on(s3)
    pipeline.catch_up()
    run = first = pipeline.start().until_started()
    holder.is_holding = True
    db.execute("UPDATE t SET n = -1 WHERE id IN (1, 2)")
    run.until(holder.has_request, "the request")
    if sender == "itself":
        holder.cut([holder.held_client])
    else:
        first.process.send_signal(signal.SIGSTOP)
        db.execute(
            "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = current_database()"
        )
        run = pipeline.start().until_started()

    db.execute("DELETE FROM t WHERE id = 1; UPDATE t SET n = -2 WHERE id = 2")
    run.until(lambda: not indexes.get("t", 1) and indexes.get("t", 2)["n"] == -2, "the later changes")
    until_the_delete_is_forgotten(indexes, 1)
    assert [item["index"]["status"] for item in holder.deliver()["items"]] == [404, 404]
    if sender != "itself":
        holder.cut([holder.held_client])
        first.process.send_signal(signal.SIGCONT)
        assert first.wait() == 1, first.log
    run.stop()
    indexes.assert_is_current(db, "t")
    assert indexes.all() == [indexes.name("t")]


def test_a_replay_after_a_crash_brings_back_no_deleted_document(db, indexes, pipeline, cleanup):
    """The commit has two steps. The first inserts a row, and the second deletes it."""
    create_index(indexes, "t", {"gc_deletes": "1s"})
    db.execute("ALTER TABLE t ADD padding text")
    pipeline.catch_up()
    filler = db.fill("t", "n + 100, 0, repeat('x', 100000)", 80)
    db.execute(f"INSERT INTO t VALUES (50, 0, 'gone soon'); {filler}; DELETE FROM t WHERE id = 50")
    crash_at(pipeline, "search-sent", 2)
    until_the_delete_is_forgotten(indexes, 50)

    proxy = cleanup.enter_context(Proxy(indexes.server.port))
    sent = []
    proxy.mutes = sent.append
    pipeline.sinks[0] = indexes.block(proxy.port)
    pipeline.catch_up()
    assert (b'{"delete"' in b"".join(sent), b"gone soon" in b"".join(sent)) == (True, False)
    indexes.assert_is_current(db, "t")


def test_429_slows_the_sink_down_and_loses_nothing(db, indexes, pipeline, cleanup):
    proxy = cleanup.enter_context(Proxy(indexes.server.port))
    bulks = []
    proxy.mutes = lambda request: request.startswith(b"POST /_bulk") and bulks.append(request)
    pipeline.sinks[0] = indexes.block(proxy.port)
    pipeline.catch_up()
    run = pipeline.start().until_started()
    block = "index.blocks.read_only_allow_delete"
    indexes.client.indices.put_settings(index=indexes.name("t"), body={block: True})
    bulks.clear()
    db.execute("UPDATE t SET n = 0")
    run.until(lambda: len(bulks) >= 4, "several tries")
    indexes.client.indices.put_settings(index=indexes.name("t"), body={block: None})
    run.until(lambda: indexes.rows("t") == db.rows("t"), "the rows")
    assert "trying again" not in run.log


@pytest.mark.parametrize("leader", [[], ["kafka"]], ids=["alone", "following"])
def test_a_rejected_document_follows_on_error(db, indexes, new_pipeline, leader):
    db.execute("CREATE TABLE t (id text PRIMARY KEY, n int)", db.fill("t", "n, 10 * n", 13))
    create_index(indexes, "t", mappings={"properties": {"n": {"type": "byte"}}})
    pipeline = new_pipeline(db, *leader, indexes.block() | {"record.size.max.bytes": 2000})
    for _ in range(2):
        log = pipeline.refusal()
        assert ("key id=13" in log, "on-error: dead-letter" in log) == (True, True), log

    keep_dead_letters(pipeline)
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 999 WHERE id = '1'; INSERT INTO t VALUES ('', 0), (repeat('é', 257), 0)")
    crash_at(pipeline, "search-sent", 1)
    pipeline.catch_up()
    assert (len(indexes.rows("t")), indexes.get("t", 1)["n"]) == (12, 10)
    assert sorted(json.loads(letter["key"])["id"] for letter in indexes.rows("dead")) == ["", "1", "13", "é" * 257]


def test_a_rejected_document_pauses_only_its_table_until_a_new_copy(db, indexes, pipeline):
    db.execute("CREATE TABLE good (id int PRIMARY KEY)")
    create_index(indexes, "t", mappings={"properties": {"n": {"type": "byte"}}})
    pipeline.settings["on-table-error"] = "pause"
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 999 WHERE id = 1; INSERT INTO good VALUES (1)")
    code, log = run_to_the_present(pipeline)
    assert (code, "is paused" in log) == (1, True), log
    indexes.assert_is_current(db, "good")
    db.execute("UPDATE t SET n = 99 WHERE id = 1")
    pipeline.resnapshot(f"{db.namespace}.t")
    pipeline.catch_up()
    indexes.assert_is_current(db, "t")


def test_an_index_that_is_lost_or_not_ours_is_not_written_on(db, indexes, pipeline):
    indexes.client.index(index=indexes.name("t"), body={"n": 1})
    assert "only an empty index is taken over" in pipeline.command("validate", "--connect").stdout
    indexes.client.indices.delete(index=indexes.name("t"))
    run = pipeline.start()
    run.until(lambda: len(indexes.try_rows("t") or []) == 20, "the rows")
    indexes.client.indices.delete(index=indexes.name("t"))
    db.execute("DELETE FROM t WHERE id = 1")
    assert (run.wait(), "--on-edit copy" in run.log, indexes.all()) == (1, True, []), run.log
    pipeline.catch_up("--on-edit", "copy")
    indexes.assert_is_current(db, "t")


def test_a_restored_backup_of_an_index_is_left_alone(db, indexes, pipeline):
    pipeline.catch_up()
    definition = indexes.definition("t")
    backups = "backup_t", "t-20310509081500"
    for name in backups:
        aliases = {f"{indexes.name('t')}-writer-{uuid.uuid4().hex}": {"is_write_index": True, "is_hidden": True}}
        create_index(indexes, name, mappings=definition["mappings"], aliases=aliases)
    db.execute("UPDATE t SET n = 0")
    pipeline.catch_up()
    indexes.assert_is_current(db, "t")
    assert [indexes.rows(name) for name in backups] == [[], []]


def test_an_index_that_leaves_fields_out_of_its_source_is_not_copied_but_read_again(db, indexes, pipeline):
    db.execute("ALTER TABLE t ADD later int")
    create_index(indexes, "t", mappings={"_source": {"excludes": ["n"]}})
    pipeline.catch_up()
    db.execute("ALTER TABLE t DROP later", "INSERT INTO t VALUES (21, 21)")
    assert "pipeline resnapshot" in pipeline.refusal()

    pipeline.resnapshot(f"{db.namespace}.t")
    source, pipeline.source = pipeline.source, pipeline.source | {"scan.snapshot.rows-per-second": 1}
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 1
    run = pipeline.start().until_started()
    assert len(indexes.rows("t")) >= 20
    run.stop()
    pipeline.source = source
    pipeline.catch_up()
    indexes.client.indices.refresh(index=indexes.name("t"))
    assert indexes.client.count(index=indexes.name("t"), q="n:[1 TO 21]")["count"] == 21


@pytest.mark.heavy
def test_a_document_that_no_request_can_hold_follows_on_error(db, new_pipeline, cleanup):
    indexes = Indexes(cleanup.enter_context(Search(settings={"http.max_content_length": "100kb"})), db.namespace)
    db.execute("CREATE TABLE t (id int PRIMARY KEY, note text)", db.fill("t", "n, repeat('x', n * 70000)", 2))
    pipeline = new_pipeline(db, indexes.block())
    assert "larger than any request" in pipeline.refusal()
    keep_dead_letters(pipeline)
    pipeline.catch_up()
    assert list(indexes.documents("t")) == ["1"]


@on("mysql")
@pytest.mark.parametrize("cure", ["primary-keys", "pause"])
def test_a_table_that_has_had_no_key_for_a_moment_is_cured(db, indexes, pipeline, cure):
    pipeline.catch_up()
    db.execute("ALTER TABLE t DROP PRIMARY KEY", "DELETE FROM t WHERE id = 1", "ALTER TABLE t ADD PRIMARY KEY (n)")
    assert "give it one with `primary-keys`" in pipeline.refusal()
    if cure == "pause":
        pipeline.settings["on-table-error"] = "pause"
        run_to_the_present(pipeline)
        pipeline.resnapshot(f"{db.namespace}.t")
        pipeline.catch_up()
    else:
        pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", "primary-keys": "n"}
        pipeline.catch_up("--on-edit", "copy")
    indexes.assert_is_current(db, "t")


def test_a_table_with_no_key_is_taken_only_for_its_inserts(db, indexes, pipeline):
    db.execute("CREATE TABLE log (n int)", "INSERT INTO log VALUES (1), (1)")
    db.log_whole_old_rows("log")
    assert "append-only-tables" in pipeline.refusal()
    pipeline.source["append-only-tables"] = f"{db.namespace}.log"
    pipeline.catch_up()
    db.execute("INSERT INTO log VALUES (1)")
    crash_at(pipeline, "search-sent", 1)
    pipeline.catch_up()
    indexes.assert_is_current(db, "log")


def test_savepoints_rewinds_and_shards(db, indexes, pipeline, tmp_path):
    db.execute(*(f"CREATE TABLE s{number} (id int PRIMARY KEY)" for number in range(3)))
    pipeline.catch_up()
    assert pipeline.command("savepoint", "--to", tmp_path / "saved", "--keep-log").returncode == 0
    db.execute("UPDATE t SET n = 0")
    pipeline.catch_up()
    shutil.rmtree(pipeline.state)
    db.execute("DELETE FROM t WHERE id = 1")
    for arguments in [], ["--rewind"]:
        pipeline.catch_up("--from-savepoint", tmp_path / "saved", *arguments)
        indexes.assert_is_current(db, "t")

    assert pipeline.command("savepoint", "--to", tmp_path / "last", "--stop").returncode == 0
    db.execute("UPDATE t SET n = 7", *(f"INSERT INTO s{number} VALUES (1)" for number in range(3)))
    for shard in "0/2", "1/2":
        pipeline.catch_up("--shard", shard, "--from-savepoint", tmp_path / "last")
    indexes.assert_is_current(db, "t", "s0", "s1", "s2")


class Guard(BaseHTTPRequestHandler):
    """Passes on only the requests with its server's `login`."""

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = 401, b"{}"
        if self.headers.get("Authorization") == self.server.login:
            behind = http.client.HTTPConnection("127.0.0.1", self.server.target_port)
            behind.request(self.command, self.path, body or None, {"Content-Type": "application/json"})
            with behind.getresponse() as reply:
                status, answer = reply.status, reply.read()
            behind.close()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


def assert_logs_in(pipeline, block, secret_key, pki):
    for change, advice in (
        ({secret_key: "wrong-secret"}, "has refused the login"),
        ({"ssl.ca": str(pki / "stranger.crt")}, "check `ssl.ca`"),
    ):
        pipeline.sinks[0] = block | change
        log = pipeline.refusal()
        assert (advice in log, "wrong-secret" in log) == (True, False), log
    pipeline.sinks[0] = block
    pipeline.catch_up()
    assert_verified(pipeline)


@pytest.mark.parametrize(
    ("keys", "login"),
    [
        ({"api-key": "a2V5"}, "ApiKey a2V5"),
        ({"username": "app", "password": "pä:ss"}, "Basic " + base64.b64encode("app:pä:ss".encode()).decode()),
    ],
)
def test_logins_over_tls_through_a_proxy(indexes, pipeline, pki, cleanup, keys, login):
    guard = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Guard))
    guard.login, guard.target_port = login, indexes.server.port
    address = serve_over_tls(guard, pki)
    threading.Thread(target=guard.serve_forever, daemon=True).start()
    cleanup.callback(guard.shutdown)
    # Nothing listens on the first host.
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        hosts = [f"https://127.0.0.1:{unused.getsockname()[1]}", address]
        assert_logs_in(
            pipeline,
            {"type": "elasticsearch", "hosts": hosts, "ssl.ca": str(pki / "ca.crt"), **keys},
            list(keys)[-1],
            pki,
        )


@pytest.mark.heavy
def test_a_basic_login_over_tls_on_elasticsearch_itself(db, new_pipeline, pki, cleanup):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    server = cleanup.enter_context(Search("elasticsearch", password="very secret", pki=pki))
    login = {"username": server.user, "password": server.password, "ssl.ca": str(pki / "ca.crt")}
    block = {"type": "elasticsearch", "hosts": server.url, "version": 8, **login}
    assert_logs_in(new_pipeline(db, block), block, "password", pki)
    assert server.request("GET", f"/{db.namespace}.t/_doc/1")["_source"] == {"id": 1}
