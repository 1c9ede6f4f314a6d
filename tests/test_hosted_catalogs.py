"""What hosted REST catalogs do, from a stand-in before Iceberg's own handlers."""

import json
import ssl
import time
import urllib.request

import pytest

from support.pipeline import history, keeping
from support.pki import make_certificates

pytestmark = pytest.mark.heavy


@pytest.fixture
def new_front(rest, cleanup):
    from support.aws_fronts import HostedFront

    return lambda tls=None: cleanup.enter_context(HostedFront(rest, tls))


@pytest.fixture
def front(new_front):
    return new_front()


@pytest.fixture
def pipeline(db, new_pipeline, rest, front):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 0), (2, 0)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.use_rest_catalog(rest)
    set_keys(pipeline, {"uri": front.uri})
    return pipeline


@pytest.fixture
def without_keys(pipeline, monkeypatch):
    """The environment has wrong keys instead, so that only the catalog's access works and no role is looked for."""
    for key in "access-key-id", "secret-access-key":
        del pipeline.sinks[0][f"catalog.properties.s3.{key}"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "nobody")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "marked-wrong")


def set_keys(pipeline, properties):
    pipeline.sinks[0] |= {f"catalog.properties.{key}": value for key, value in properties.items()}


def deliver_a_change(db, pipeline):
    logs = pipeline.catch_up().log
    db.execute("UPDATE t SET n = n + 1")
    logs += pipeline.catch_up().log
    pipeline.assert_iceberg_is_current("t")
    assert "marked" not in logs


def post(rest, path, body):
    request = urllib.request.Request(rest.uri + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    urllib.request.urlopen(request).close()


def test_requests_are_signed_for_the_service_that_the_file_names(db, pipeline, front):
    front.service = "s3tables"
    arn = "arn:aws:s3tables:us-east-1:111122223333:bucket/main lake"
    set_keys(pipeline, {"rest.sigv4-enabled": True, "rest.signing-name": "s3tables", "warehouse": arn})
    right = dict(pipeline.sinks[0])
    own_keys = {"rest.access-key-id": "other", "rest.secret-access-key": "marked", "rest.session-token": "marked"}
    for wrong in {"rest.signing-name": "glue"}, {"rest.signing-region": "eu-west-1"}, own_keys:
        set_keys(pipeline, wrong)
        log = pipeline.refusal()
        assert "The signature does not match" in log and "rest.signing-name" in log and "marked" not in log
        pipeline.sinks[0] = dict(right)

    # The path of this table has to be encoded twice for its signature.
    db.execute('CREATE TABLE "a b" (id int PRIMARY KEY)')
    deliver_a_change(db, pipeline)
    assert any(path.endswith("/tables/a%20b") for _, path in front.requests)


@pytest.mark.parametrize("protocol", ["former", "current"])
def test_the_catalog_signs_the_requests_to_s3(db, pipeline, front, without_keys, protocol):
    front.signs = protocol
    # The file of these rows is uploaded in parts.
    db.execute("CREATE TABLE big AS SELECT id, gen_random_uuid()::text AS a FROM generate_series(1, 600000) id")
    db.execute("ALTER TABLE big ADD PRIMARY KEY (id)")
    deliver_a_change(db, pipeline)
    assert pipeline.iceberg("big").scan().to_arrow().num_rows == 600_000


def test_a_refusal_to_sign_is_reported_as_the_catalogs(pipeline, front, without_keys):
    front.signs, front.refuses_to_sign = "current", True
    assert "cannot sign a request to S3: 403 Forbidden this user may not have signatures" in pipeline.refusal()


def test_vended_keys_are_renewed_for_a_table_that_has_been_idle(db, pipeline, front, without_keys, s3, cleanup):
    from support.aws_fronts import ExpiringStorage

    front.vends = storage = cleanup.enter_context(ExpiringStorage(s3))
    set_keys(pipeline, {"s3.endpoint": storage.uri})
    run = pipeline.start().until_started()
    run.until(lambda: pipeline.iceberg_is_current("t"))
    time.sleep(storage.SECONDS + 2)
    db.execute("UPDATE t SET n = 1")
    run.until(lambda: pipeline.iceberg_is_current("t"))
    assert (storage.refusals, "trying again" in run.log) == (0, False)


def test_requests_go_to_the_address_that_the_catalogs_settings_give(db, pipeline, front, new_front):
    front.overrides["uri"] = new_front().uri + "/"
    deliver_a_change(db, pipeline)
    assert set(front.requests) == {("GET", "/v1/config")}


def test_a_rewind_reads_every_page_of_tables(db, pipeline, front, tmp_path):
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "saved", "--keep-log")
    db.execute("CREATE TABLE u (id int PRIMARY KEY)", "INSERT INTO u VALUES (1)")
    pipeline.catch_up()
    pipeline.catch_up("-s", tmp_path / "saved", "--rewind")
    assert any("pageToken=1" in path for _, path in front.requests)
    pipeline.assert_iceberg_is_current("t", "u")


def test_a_view_that_has_the_tables_name_is_reported(db, pipeline, rest):
    schema = {"type": "struct", "schema-id": 0, "fields": [{"id": 1, "name": "id", "type": "int", "required": False}]}
    version = {"version-id": 1, "timestamp-ms": 1, "schema-id": 0, "summary": {}, "default-namespace": []}
    version["representations"] = [{"type": "sql", "sql": "SELECT 1 AS id", "dialect": "spark"}]
    post(rest, "/v1/namespaces", {"namespace": [db.namespace]})
    view = {"name": "t", "schema": schema, "view-version": version, "properties": {}}
    post(rest, f"/v1/namespaces/{db.namespace}/views", view)
    run = pipeline.start().until_logged("a view or another kind of table")
    assert "trying again" not in run.log


def test_snapshots_expire_in_a_catalog_that_takes_one_id_at_a_time(db, pipeline, front):
    front.is_old = True
    for _ in range(3):
        db.execute("UPDATE t SET n = n + 1")
        pipeline.catch_up()
    first = {snapshot.snapshot_id for snapshot in history(pipeline.iceberg("t"))}
    pipeline.sinks[0] |= keeping(1) | {"sink.compaction.commit.interval": 2}
    for _ in range(2):
        db.execute("UPDATE t SET n = n + 1")
        assert "upkeep" not in pipeline.catch_up().log
    assert first.isdisjoint(snapshot.snapshot_id for snapshot in history(pipeline.iceberg("t")))


def test_https_needs_the_catalogs_authority_and_is_never_given_up(
    db, pipeline, front, new_front, tmp_path, monkeypatch
):
    pki = make_certificates(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pki / "server.pem")
    secure = new_front(tls)
    set_keys(pipeline, {"uri": secure.uri})
    monkeypatch.setenv("SSL_CERT_FILE", str(pki / "stranger.crt"))
    assert "certificate verify failed" in pipeline.refusal()

    monkeypatch.setenv("SSL_CERT_FILE", str(pki / "ca.crt"))
    secure.overrides["uri"] = front.uri
    deliver_a_change(db, pipeline)
    assert front.requests == []


def test_a_catalog_that_chooses_no_folder_is_given_one_in_the_namespace(db, pipeline, front, rest):
    from support.aws_fronts import refusal

    def refuse_without_location(method, path, body):
        if method == "POST" and path.endswith("/tables") and "location" not in json.loads(body):
            return refusal(400, "InvalidInputException", "Location information cannot be null")

    front.intercept = refuse_without_location
    post(rest, "/v1/namespaces", {"namespace": [db.namespace], "properties": {"location": "s3://lake/given"}})
    deliver_a_change(db, pipeline)
    assert pipeline.iceberg("t").location().startswith("s3://lake/given/t-")


def test_a_throttled_look_at_a_namespace_and_an_outrun_commit_are_repeated(db, pipeline, front):
    from support.aws_fronts import refusal

    throttled = [refusal(429, "Throttled", "slow down")] * 2
    outrun = [refusal(400, "ValidationException", "Cannot add snapshot with 1 older than last sequence number 1")]

    def intercept(method, path, body):
        if (method, path) == ("GET", f"/v1/namespaces/{db.namespace}") and throttled:
            return throttled.pop()
        if b"add-snapshot" in body and outrun:
            return outrun.pop()

    front.intercept = intercept
    deliver_a_change(db, pipeline)
    assert throttled == outrun == []
