"""A fault that passes by itself does not end the run, and the pipeline is right once it has passed."""

import json
import re
import time
from pathlib import Path

import pytest

from servers import free_port
from support.fronts import Front
from support.kinds import on, on_each_product, on_mysql_and_mariadb


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    return new_pipeline(db, "iceberg")


def assert_it_goes_on(db, pipeline, run):
    db.execute("INSERT INTO t VALUES (100)")
    run.until(lambda: pipeline.iceberg_is_current("t"), "the table to be current")
    run.stop()


class Outage(Front):
    """Gives `reply` to every request, while that is set."""

    reply = None

    def answer(self, method, path, headers, body):
        if path == "/v1/oauth/tokens":
            return self.reply or (200, {}, b'{"access_token": "any"}')
        return self.reply or self.forward(method, path, dict(headers), body)


@pytest.mark.parametrize("login", [{}, {"catalog.properties.credential": "me:secret"}], ids=["no login", "oauth"])
def test_a_404_from_a_proxy_is_not_taken_for_a_dropped_table(db, pipeline, rest, cleanup, login):
    front = cleanup.enter_context(Outage(rest))
    pipeline.use_rest_catalog(rest)
    pipeline.sinks[0] |= {"catalog.properties.uri": front.uri, **login}
    run = pipeline.start().until_started()
    for times, body in enumerate([b"<h1>Not Found</h1>", b'{"message": "no route"}'], start=1):
        front.reply = 404, {}, body
        db.execute(f"INSERT INTO t VALUES ({times + 1})")
        run.until_logged("trying again", times)
    front.reply = None
    assert_it_goes_on(db, pipeline, run)


@pytest.mark.parametrize(("status", "code"), [(429, "TooManyRequests"), (503, "XMinioServerNotInitialized")])
def test_a_busy_object_store_is_tried_again(db, pipeline, s3, cleanup, status, code):
    front = cleanup.enter_context(Outage(s3))
    pipeline.keep_state_on(s3)
    pipeline.settings["state.s3.endpoint"] = front.uri
    front.reply = status, {}, f"<Error><Code>{code}</Code></Error>".encode()
    run = pipeline.start().until_logged(f"S3 answered {code}")
    front.reply = None
    assert_it_goes_on(db, pipeline, run.until_started())


class RefusingStore(Front):
    """Gives what `refuse` returns for a request, if that is anything."""

    def answer(self, method, path, headers, body):
        return self.refuse(method, path, body) or self.forward(method, path, dict(headers), body)


def keep_state_behind(pipeline, s3, cleanup, refuse):
    front = cleanup.enter_context(RefusingStore(s3))
    front.refuse = refuse
    pipeline.keep_state_on(s3)
    pipeline.settings["state.s3.endpoint"] = front.uri


def test_a_delete_that_is_refused_inside_its_batch_is_not_tried_again(pipeline, s3, cleanup):
    def refuse(method, path, body):
        if "?delete" in path:
            key = re.search(rb"<Key>.*?</Key>", body)[0]
            error = b"<Error>%s<Code>AccessDenied</Code><Message>no</Message></Error>" % key
            return 200, {}, b"<DeleteResult>%s</DeleteResult>" % error

    keep_state_behind(pipeline, s3, cleanup, refuse)
    assert "Check that the login may delete" in pipeline.refusal()


def test_a_run_that_takes_its_lease_again_is_not_fenced_by_its_own_attempt(db, pipeline, s3, cleanup):
    requests = []
    failing = ["checkpoints", "?delete"]

    def refuse(method, path, body):
        requests.append((method, path))
        has_lease = any(method == "PUT" and "owners" in path for method, path in requests)
        if has_lease and failing and failing[0] in path:
            return 503, {}, b""

    keep_state_behind(pipeline, s3, cleanup, refuse)
    run = pipeline.start()
    for times in 1, 2:
        run.until_logged("trying again", times)
        failing.pop(0)
    assert_it_goes_on(db, pipeline, run.until_started())


@on_mysql_and_mariadb
def test_an_account_that_is_at_its_limit_of_connections_is_tried_again(db, pipeline):
    db.execute(f"ALTER USER {db.name} WITH MAX_USER_CONNECTIONS 1")
    run = pipeline.start().until_logged("trying again")
    db.execute(f"ALTER USER {db.name} WITH MAX_USER_CONNECTIONS 0")
    assert_it_goes_on(db, pipeline, run.until_started())


def test_mysqls_offline_mode_is_waited_out(new_database, new_pipeline):
    db = new_database("mysql", {})
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    pipeline = new_pipeline(db, "iceberg")
    run = pipeline.start().until_started()
    db.execute("SET GLOBAL offline_mode = ON")
    run.until_logged("offline mode")
    db.execute("SET GLOBAL offline_mode = OFF")
    assert_it_goes_on(db, pipeline, run)


@on("postgres-18")
def test_the_databases_transaction_timeout_does_not_apply_to_the_pipeline(db, pipeline):
    pipeline.catch_up()
    db.execute(db.fill("t", "-n", 300_000), f"ALTER DATABASE {db.name} SET transaction_timeout = '100ms'")
    assert "trying again" not in pipeline.catch_up().log
    db.execute(f"ALTER DATABASE {db.name} RESET transaction_timeout")
    assert pipeline.iceberg("t").scan().count() == 300_001


@on_each_product
def test_a_password_that_is_rotated_is_read_again_from_its_file(db, pipeline, tmp_path):
    is_postgres = db.source()["type"] == "postgres"
    if is_postgres:
        db.execute(f"CREATE ROLE {db.name} LOGIN SUPERUSER PASSWORD 'secret'")
    (tmp_path / "password").write_text("secret\n")
    pipeline.source |= {"username": db.name, "password": "${file:password}"}
    run = pipeline.start().until_started()

    if is_postgres:
        db.execute(f"ALTER ROLE {db.name} PASSWORD 'rotated'")
        db.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{db.name}'")
    else:
        db.execute(f"ALTER USER {db.name} IDENTIFIED BY 'rotated'")
        reader = f"SELECT id FROM information_schema.processlist WHERE user = '{db.name}' AND command LIKE 'Binlog%'"
        db.execute(f"KILL {db.value(reader)}")
    run.until_logged("for a new secret")
    pipeline.file.write_text("an edit that must wait for the next start")
    (tmp_path / "password").write_text("rotated\n")
    assert_it_goes_on(db, pipeline, run)
    assert "rotated" not in run.log.replace(str(tmp_path), "")


def test_a_wrong_password_in_a_file_fails_a_start_at_once(pipeline, tmp_path):
    (tmp_path / "password").write_text("wrong")
    pipeline.source["password"] = "${file:password}"
    assert "for a new secret" not in pipeline.refusal()


def test_one_dead_broker_among_those_to_start_from_does_not_disturb_the_run(topics, new_pipeline, kafka):
    topics.declare("t", "n INT")
    pipeline = new_pipeline(topics, "print")
    dead = ",".join(f"127.0.0.1:{free_port()}" for _ in range(5))
    pipeline.source["properties.bootstrap.servers"] = f"{dead},{kafka.address}"
    run = pipeline.start().until_started()
    topics.send("t", {"n": 1})
    run.until(run.printed)
    assert "trying again" not in run.log


def test_a_table_whose_metadata_is_ahead_of_our_clock_is_waited_for(db, pipeline):
    pipeline.catch_up()
    file = Path(pipeline.iceberg("t").metadata_location.removeprefix("file://"))
    metadata = json.loads(file.read_text())
    metadata["last-updated-ms"] = metadata["snapshot-log"][-1]["timestamp-ms"] = int(time.time() + 66) * 1000
    file.write_text(json.dumps(metadata))
    db.execute("ALTER TABLE t ADD v int")
    run = pipeline.start().until_logged("ahead of this machine's clock")
    run.until_started()
    db.execute("INSERT INTO t VALUES (2, 2)")
    run.until(lambda: pipeline.iceberg_is_current("t"))


def test_a_run_that_has_been_replaced_while_it_waited_for_a_secret_stays_out(db, pipeline, s3, tmp_path):
    db.execute(f"CREATE ROLE {db.name} LOGIN SUPERUSER PASSWORD 'secret'")
    (tmp_path / "password").write_text("secret")
    pipeline.keep_state_on(s3)
    pipeline.source |= {"username": db.name, "password": "${file:password}"}
    waiting = pipeline.start().until_started()
    db.execute(f"ALTER ROLE {db.name} PASSWORD 'rotated'")
    db.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{db.name}'")
    waiting.until_logged("for a new secret")

    pipeline.source["password"] = "rotated"
    successor = pipeline.start().until_started()
    (tmp_path / "password").write_text("rotated")
    assert (waiting.wait(), "[fenced]" in waiting.log) == (1, True)
    assert_it_goes_on(db, pipeline, successor)
