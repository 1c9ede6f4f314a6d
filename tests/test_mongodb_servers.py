"""MongoDB's logins, TLS, elections and lost history, and the deployments that are refused."""

import shutil
import signal
import time
from urllib.parse import quote

import pytest
from pymongo import MongoClient, WriteConcern

from servers import wait_for
from servers.mongodb import Mongodb, Mongos, replica_set
from support.kinds import heavy
from support.mongodb import MongodbWorkload, direct_url, documents_of, numbers, own_database
from support.outcomes import assert_verified, until_current
from support.pipeline import command

PASSWORD = "p@ss:w/rd%hunter2"


@pytest.fixture
def new_server(cleanup):
    return lambda *arguments, **options: cleanup.enter_context(Mongodb(*arguments, **options))


def assert_refused(pipeline, *words):
    """Both by `validate --connect` and by a run. Returns all that they have said."""
    result = pipeline.command("validate", "--connect")
    texts = [result.stdout + result.stderr, pipeline.refusal()]
    assert result.returncode != 0 and all(word in text for word in words for text in texts), texts
    return "".join(texts)


def assert_recovers_by_skipping_the_log(pipeline):
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    pipeline.database["t"].insert_one({"_id": "later"})
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")


@pytest.fixture
def secure_db(servers, cleanup, pki):
    """Its server asks for TLS and a login."""

    def make():
        tls = {"tlsMode": "requireTLS", "tlsCertificateKeyFile": f"{pki}/server.pem", "tlsCAFile": f"{pki}/ca.crt"}
        server = Mongodb(tls | {"tlsAllowConnectionsWithoutCertificates": "", "keyFile": "key"})
        (server.folder / "key").write_text("shared0by0the0members")
        (server.folder / "key").chmod(0o600)
        server.client_options = {"tls": True, "tlsCAFile": f"{pki}/ca.crt"}
        return server

    server = servers("mongodb with logins", make)
    if "username" not in server.client_options:
        with server.connect() as client:
            client.admin.command("createUser", "root", pwd="root", roles=["root"])
        server.client_options |= {"username": "root", "password": "root"}
    db = own_database(server, cleanup)
    db.create("t", numbers(5))
    db.client.admin.command("createUser", db.name, pwd=PASSWORD, roles=[{"role": "read", "db": db.name}])
    return db


@pytest.fixture
def secure_pipeline(secure_db, new_pipeline, pki):
    pipeline = new_pipeline(secure_db, "iceberg", chunk=2)
    shutil.copy(pki / "ca.crt", pipeline.file.parent)
    uri = f"{secure_db.server.url()}&tls=true&tlsCAFile=ca.crt"
    pipeline.source |= {"uri": uri, "username": secure_db.name, "password": PASSWORD}
    return pipeline


def test_a_user_who_may_only_read_is_enough_over_tls_and_no_password_is_shown(secure_db, secure_pipeline):
    db, pipeline = secure_db, secure_pipeline
    pipeline.settings["http.listen"] = 0
    pipeline.source["scan.snapshot.rows-per-second"] = 5
    run = pipeline.start("-vv").until_started()
    db["t"].update_many({}, {"$set": {"n": 1}})
    db.create("u", numbers(2)).rename("v")
    until_current(run, pipeline, "t", "v")
    shown = [run.get("/status.json")[1], run.get("/")[1], run.get("/metrics")[1]]
    run.stop()

    del pipeline.source["username"], pipeline.source["password"]
    pipeline.source["uri"] = pipeline.source["uri"].replace("//", f"//{db.name}:{quote(PASSWORD, safe='')}@")
    db["t"].delete_one({})
    shown += [run.log, pipeline.catch_up("-vv").log]
    pipeline.assert_iceberg_is_current("t")
    for arguments in ["validate", "--connect"], ["run", "--dry-run"], ["status"], ["verify"], ["schema"]:
        result = pipeline.command(*arguments, "-vv")
        assert result.returncode == 0, result.stdout + result.stderr
        shown += [result.stdout, result.stderr]
    shown += [file.read_text(errors="replace") for file in pipeline.state.rglob("*") if file.is_file()]
    assert not [text for text in shown if "hunter2" in text]


def test_a_user_of_another_database_logs_in_with_scram_sha_1(secure_db, secure_pipeline):
    secure_db.handle.command("createUser", "old", pwd=PASSWORD, roles=["read"], mechanisms=["SCRAM-SHA-1"])
    secure_pipeline.source["username"] = "old"
    secure_pipeline.source["uri"] += f"&authSource={secure_db.name}"
    secure_pipeline.catch_up()
    secure_pipeline.assert_iceberg_is_current("t")


def test_a_wrong_login_and_a_missing_right_are_named(secure_db, secure_pipeline):
    pipeline, source = secure_pipeline, secure_pipeline.source
    pipeline.source = source | {"password": "wrong hunter2"}
    shown = assert_refused(pipeline, "the login was refused")
    pipeline.source = source | {"tables": r"\.*.t"}
    shown += assert_refused(pipeline, "readAnyDatabase")
    pipeline.source = {key: value for key, value in source.items() if key not in ("username", "password")}
    shown += assert_refused(pipeline, "log in as a user")
    for uri in "mongodb://ada:hunter2@/", "mongodb://ada:hunter2%@127.0.0.1:1/", "mongo://ada:hunter2@127.0.0.1:1/":
        pipeline.source["uri"] = uri
        result = pipeline.command("validate")
        assert "is not a connection string" in result.stdout + result.stderr
        shown += result.stdout + result.stderr
    assert [line for line in shown.splitlines() if "hunter2" in line] == []


def test_a_certificate_of_another_authority_or_host_is_refused(secure_pipeline, pki):
    uri = secure_pipeline.source["uri"] + "&serverSelectionTimeoutMS=500"
    for wrong in uri.replace("ca.crt", f"{pki}/stranger.crt"), uri.replace("127.0.0.1", "localhost"):
        secure_pipeline.source["uri"] = wrong
        assert_refused(secure_pipeline, "certificate", "tlsCAFile")
    secure_pipeline.source["uri"] = uri.replace("ca.crt", "absent.crt")
    assert_refused(secure_pipeline, "TLS file")


def test_init_keeps_the_password_out_of_its_file(secure_db, pki, tmp_path):
    db = secure_db
    url = (
        f"mongodb://{db.name}:{quote(PASSWORD, safe='')}@{db.server.address}/{db.name}?tls=true&tlsCAFile={pki}/ca.crt"
    )
    result, file = command("init", url, cwd=tmp_path), tmp_path / f"{db.name}.yaml"
    assert result.returncode == 0, result.stderr
    assert "hunter2" not in file.read_text() + result.stdout + result.stderr
    result = command("run", file, "--until-caught-up", env={"MONGODB_PASSWORD": PASSWORD})
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 5), result.stderr


def test_a_standalone_server_is_refused(new_server, new_pipeline, cleanup):
    db = own_database(new_server(replica_set=None), cleanup)
    assert_refused(new_pipeline(db, "print"), "is not a replica set", "--replSet")


@pytest.mark.heavy
def test_a_sharded_cluster_is_refused_at_its_router_and_at_a_shard(new_server, new_pipeline, cleanup):
    config, shard = new_server({"configsvr": ""}, "config"), new_server({"shardsvr": ""}, "shard")
    db = own_database(cleanup.enter_context(Mongos(config)), cleanup)
    db.client.admin.command("addShard", f"shard/{shard.address}")
    db.create("t", numbers(1))
    pipeline = new_pipeline(db, "print")
    for server in db.server, shard:
        pipeline.source["uri"] = server.url()
        assert_refused(pipeline, "sharded cluster")


def overrun_the_oplog(db):
    """Writes to another database until the oplog has lost all that it has now."""
    oplog = db.client.local["oplog.rs"]
    last = oplog.find_one(sort=[("$natural", -1)])["ts"]

    def is_trimmed():
        db.client.other.filler.insert_one({"padding": "x" * 50_000})
        return oplog.find_one()["ts"] > last

    wait_for(is_trimmed, "the oplog to be trimmed", interval=0.02)


def test_a_position_that_has_left_the_oplog_stops_the_run_until_the_log_is_skipped(new_server, new_pipeline, cleanup):
    # The server trims its oplog only up to its last checkpoint.
    db = own_database(new_server({"oplogSize": "1", "syncdelay": "1"}), cleanup)
    collection = db.create("t", numbers(3))
    pipeline = new_pipeline(db, "iceberg")
    # A run keeps up with the oplog even while its own collections are idle.
    run = pipeline.start().until_started()
    collection.delete_one({"_id": 1})
    overrun_the_oplog(db)
    run.stop()
    pipeline.catch_up()

    delivered = db.rows("t")
    collection.delete_one({"_id": 0})
    overrun_the_oplog(db)
    assert_refused(pipeline, "the oplog no longer reaches back", "--skip-log")
    assert pipeline.iceberg_rows("t") == delivered
    assert_recovers_by_skipping_the_log(pipeline)


@pytest.mark.heavy
def test_an_image_that_has_expired_stops_the_run_until_the_log_is_skipped(new_server, new_pipeline, cleanup):
    db = own_database(new_server({"setParameter": "expiredChangeStreamPreImageRemovalJobSleepSecs=1"}), cleanup)
    collection = db.create("t", numbers(3))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    collection.update_many({}, {"$set": {"n": 1}})
    expiry = {"changeStreamOptions": {"preAndPostImages": {"expireAfterSeconds": 1}}}
    db.client.admin.command("setClusterParameter", expiry)
    wait_for(lambda: not db.client.config["system.preimages"].find_one(), "the images to expire")
    log = pipeline.refusal()
    assert "no longer has the image" in log and "--skip-log" in log, log
    assert_recovers_by_skipping_the_log(pipeline)


@pytest.mark.parametrize("made", ["earlier", heavy("later")])
def test_another_server_with_the_same_names_stops_the_run(new_server, new_pipeline, cleanup, made):
    # It is the older one, so its oplog reaches back to the pipeline's position.
    other = own_database(new_server(), cleanup)
    db = own_database(new_server(), cleanup)
    other.handle = other.client[db.name]

    def await_next_second():
        """The times of two servers can be compared only by their seconds."""
        now = int(time.time())
        wait_for(lambda: int(time.time()) > now, "the next second")

    if made == "earlier":
        other.create("t")
        await_next_second()
    db.create("t", numbers(5))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    delivered = db.rows("t")

    await_next_second()
    if made == "later":
        other.create("t")
    other["t"].insert_many(numbers(3, origin="other"))
    db.handle, pipeline.source["uri"] = other.handle, other.server.url()
    log = pipeline.refusal()
    assert "restored or replaced" in log and "--skip-log" in log, log
    assert pipeline.iceberg_rows("t") == delivered
    assert_recovers_by_skipping_the_log(pipeline)


@pytest.mark.heavy
@pytest.mark.parametrize("lost", ["a change", "a snapshot's rows"])
def test_a_server_that_is_restored_to_an_earlier_state_stops_the_run(new_server, new_pipeline, cleanup, lost):
    server = new_server()
    db = own_database(server, cleanup)
    collection = db.create("t", numbers(3))
    pipeline = new_pipeline(db, "iceberg")
    if lost == "a change":
        pipeline.catch_up()
    server.stop()
    shutil.copytree(server.folder / "data", server.folder / "backup")
    server.start()
    server.await_primary()
    collection.insert_one({"_id": "undone"})
    pipeline.catch_up()

    server.stop()
    shutil.rmtree(server.folder / "data")
    (server.folder / "backup").rename(server.folder / "data")
    server.start()
    server.await_primary()
    collection.insert_one({"_id": "after the restore"})
    assert_refused(pipeline, "restored or replaced", "--skip-log")
    assert_recovers_by_skipping_the_log(pipeline)


@pytest.fixture
def members(cleanup):
    return cleanup.enter_context(replica_set(3))


def url_of(members):
    return f"mongodb://{','.join(member.address for member in members)}/?replicaSet={members[0].replica_set}"


@pytest.mark.heavy
def test_a_write_that_an_election_undoes_is_never_delivered(members, new_pipeline, cleanup):
    db = own_database(members[0], cleanup, MongoClient(url_of(members)))
    collection = db.create("t", numbers(60))
    pipeline = new_pipeline(db, "print", chunk=2)
    pipeline.source |= {"uri": url_of(members), "scan.snapshot.rows-per-second": 20}
    run = pipeline.start().until_started()
    old_primary = next(filter(Mongodb.is_primary, members))
    others = [member for member in members if member is not old_primary]
    for member in others:
        member.stop()
    collection.with_options(write_concern=WriteConcern(w=1, j=True)).update_many({}, {"$set": {"undone": True}})
    wait_for(lambda: not old_primary.is_primary(), "the primary to miss its majority")
    old_primary.stop()
    for member in others:
        member.start()

    collection.insert_one({"_id": 60})
    run.until(lambda: len({change["after"]["_id"] for change in run.printed()}) == 61, "every document")
    assert [document for document in documents_of(run.printed()) if "undone" in document] == []


@pytest.mark.heavy
def test_elections_on_three_members_lose_and_repeat_nothing(members, new_pipeline, cleanup, kafka):
    uri = url_of(members)
    db = own_database(members[0], cleanup, MongoClient(uri, tz_aware=True))
    workload = MongodbWorkload(db)
    workload.outlasts_restarts, workload.longest_pause = True, 0.1
    pipeline = new_pipeline(db, "kafka", "iceberg", chunk=20)
    pipeline.source |= {"uri": uri, "scan.snapshot.rows-per-second": 400}

    def primary():
        return wait_for(lambda: next(filter(Mongodb.is_primary, members), None), "a primary")

    def await_progress():
        """Until a write of the present primary is behind the checkpoint's position."""
        commits = workload.commits
        wait_for(lambda: workload.commits > commits + 10, "the writers")
        with primary().connect() as client:
            now = client.admin.command("hello")["lastWrite"]["opTime"]["ts"]
        position = now.time << 32 | now.inc
        run.until(lambda: pipeline.checkpoint()["source"]["position"]["next"] > position, "a checkpoint")

    def step_down():
        with primary().connect() as client:
            client.admin.command("replSetStepDown", 11)

    def kill():
        member = primary()
        member.stop(signal.SIGKILL)
        await_progress()
        member.start()

    def is_copying():
        return pipeline.checkpoint()["source"]["details"]["copies"]

    with workload.running():
        run = pipeline.start().until_started()
        await_progress()
        assert is_copying(), "the snapshot ended too soon to be tested"
        for _ in "in the snapshot", "in the stream":
            for fault in step_down, kill:
                fault()
                await_progress()
            run.until(lambda: not is_copying(), "the snapshot to end")
    run.stop()
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)
    assert_verified(pipeline)

    pipeline.source["uri"] = direct_url(next(member for member in members if not member.is_primary()).port)
    result = pipeline.command("validate", "--connect")
    assert "is not the primary" in result.stdout + result.stderr
