"""Tables and state on Azure and Google, and AWS's profiles, roles and encryption. Every secret has `marked` in it."""

import base64
import json
import os
import subprocess
from datetime import timedelta

import pytest
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import StaticTable

from servers import Azure, free_port
from support.clouds import GoogleStorage, OtherRegion, RoleFront, Sts, TlsFront, VendingFront, download
from support.fronts import ENCRYPTION, StorageFront
from support.kinds import heavy
from support.pipeline import in_order
from support.workload import Workload

on_azure_and_google = pytest.mark.parametrize("store", [heavy("azure"), "google"], indirect=True)


@pytest.fixture(autouse=True)
def aws(tmp_path, monkeypatch):
    """The folder of the AWS files. Nothing of the developer's applies, and no request can leave this machine."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        if name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for name in "AWS_METADATA_ENDPOINT", "AWS_ENDPOINT_URL_STS":
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    return tmp_path


@pytest.fixture
def store(request, servers, cleanup):
    return servers("azure", Azure) if request.param == "azure" else cleanup.enter_context(GoogleStorage())


@pytest.fixture
def sts(cleanup, monkeypatch):
    sts = cleanup.enter_context(Sts())
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.uri)
    return sts


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t SELECT n, 0 FROM generate_series(1, 100) n")
    return new_pipeline(db, "iceberg")


def keep_state_in(pipeline, store):
    pipeline.settings |= {f"state.{key}": value for key, value in store.settings().items()}
    pipeline.settings["state.dir"] = f"{store.root}/state/{pipeline.name}"


def keep_all_on_s3(pipeline, s3, endpoint, for_tables, for_state):
    """The two last are further keys of the file, after their prefix."""
    files = {"warehouse": f"s3://{s3.bucket}/{pipeline.name}", "s3.endpoint": endpoint}
    pipeline.use_catalog({"type": "jdbc", "uri": "jdbc:sqlite:catalog.db", **files, **for_tables})
    pipeline.open_catalog = lambda: open_sqlite(pipeline, s3.settings())
    state = {"dir": f"s3://{s3.bucket}/state/{pipeline.name}", "s3.endpoint": endpoint, **for_state}
    pipeline.settings |= {f"state.{key}": value for key, value in state.items()}


def open_sqlite(pipeline, properties):
    return SqlCatalog("pipeline", uri=f"sqlite:///{pipeline.file.parent}/catalog.db", **properties)


def keys(access_key, secret_key):
    return {"s3.access-key-id": access_key, "s3.secret-access-key": secret_key}


def live_through_changes(db, pipeline):
    pipeline.sinks[0]["sink.compaction.commit.interval"] = 2
    logs = [pipeline.catch_up("-vv").log]
    for statement in "UPDATE t SET n = 1 WHERE id < 20", "DELETE FROM t WHERE id > 90":
        db.execute(statement)
        logs.append(pipeline.catch_up().log)
    assert "marked" not in "".join(logs)
    assert "upkeep" not in "".join(logs[1:])


@on_azure_and_google
@pytest.mark.parametrize("catalog", ["jdbc", heavy("hadoop")])
def test_tables_in_another_cloud_are_read_back_by_pyiceberg(db, pipeline, store, catalog, tmp_path):
    properties = {"type": catalog, "warehouse": f"{store.root}/{pipeline.name}", **store.settings()}
    pipeline.use_catalog(properties | ({"uri": "jdbc:sqlite:catalog.db"} if catalog == "jdbc" else {}))
    live_through_changes(db, pipeline)
    assert pipeline.report("verify")["tables"][0]["rows"] == 90

    files = download(store, pipeline.name, tmp_path / "copy")
    if catalog == "jdbc":
        pipeline.open_catalog = lambda: open_sqlite(pipeline, files)
        pipeline.assert_iceberg_is_current("t")
    else:
        table = StaticTable.from_metadata(f"{properties['warehouse']}/{db.namespace}/t", files)
        assert in_order(table.scan().to_arrow().to_pylist()) == db.rows("t")


@pytest.mark.heavy
@on_azure_and_google
def test_a_rest_catalog_hands_out_the_login_for_another_cloud(db, pipeline, store, rest, cleanup, tmp_path):
    # The file has a wrong login, so that only the vended one works, and none is looked for elsewhere.
    if isinstance(store, Azure):
        vended = {f"adls.sas-token.{store.host}": store.sas_token()}
        wrong = {"adls.auth.shared-key.account.key": base64.b64encode(b"wrong").decode()}
    else:
        vended, wrong = {"gcs.oauth2.token": store.token}, {"gcs.oauth2.token": "wrong"}
    front = cleanup.enter_context(VendingFront(rest, store.root, vended))
    pipeline.use_catalog({"type": "rest", "uri": front.uri, **rest.storage(), **store.settings(), **wrong})
    live_through_changes(db, pipeline)
    assert not any("sig=" in run.log for run in pipeline.runs)

    files = download(store, "rest", tmp_path / "copy")
    pipeline.open_catalog = lambda: RestCatalog("lake", uri=rest.uri, **files)
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.heavy
@on_azure_and_google
def test_state_in_another_cloud_outlasts_a_takeover_and_a_kill(db, new_pipeline, kafka, store):
    workload, pipeline = Workload(db), new_pipeline(db, "kafka", "iceberg", chunk=5)
    keep_state_in(pipeline, store)
    with workload.running():
        old = pipeline.start().until_logged("copied")
        new = pipeline.start().until_started()
        assert (old.wait(), "has taken over the state" in old.log) == (1, True)
        new.kill()
        del pipeline.source["scan.incremental.snapshot.chunk.size"]
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)
    assert not pipeline.state.exists()
    assert not any(b"marked" in store.read(name) for name in store.names(f"state/{pipeline.name}"))
    db.await_free_slot()
    assert pipeline.command("teardown", "--yes").returncode == 0
    assert store.names(f"state/{pipeline.name}") == []


@on_azure_and_google
def test_a_savepoint_in_another_cloud_starts_a_new_state(db, pipeline, store):
    keep_state_in(pipeline, store)
    pipeline.catch_up()
    savepoint = f"{store.root}/saves/{pipeline.name}"
    pipeline.report("savepoint", "--to", savepoint)
    db.execute("UPDATE t SET n = 1 WHERE id < 20")
    pipeline.settings["state.dir"] += "-moved"
    pipeline.catch_up("--from-savepoint", savepoint)
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.heavy
def test_a_shared_access_signature_can_write_and_delete_the_state(db, pipeline, servers):
    azure = servers("azure", Azure)
    pipeline.settings["state.dir"] = f"{azure.root}/state/{pipeline.name}"
    pipeline.settings[f"state.adls.connection-string.{azure.account_name}"] = f"{azure.endpoint}?{azure.sas_token()}"
    assert "sig=" not in pipeline.catch_up("-vv").log
    assert azure.names(f"state/{pipeline.name}")
    db.await_free_slot()
    assert pipeline.command("teardown", "--yes").returncode == 0
    assert azure.names(f"state/{pipeline.name}") == []


@on_azure_and_google
def test_a_wrong_login_and_a_missing_bucket_in_another_cloud_are_named(pipeline, store):
    keep_state_in(pipeline, store)
    pipeline.settings["state.dir"] = pipeline.settings["state.dir"].replace("://lake", "://pond")
    assert "Create it" in pipeline.refusal()

    keep_state_in(pipeline, store)
    wrong = base64.b64encode(b"marked-wrong").decode()
    name = "adls.auth.shared-key.account.key" if isinstance(store, Azure) else "gcs.oauth2.token"
    pipeline.settings[f"state.{name}"] = wrong
    log = pipeline.refusal()
    assert ("the login and its rights" in log, wrong in log) == (True, False)


@pytest.mark.parametrize("way", ["variable", heavy("file"), heavy("process")])
def test_a_profile_gives_the_keys(db, pipeline, s3, aws, monkeypatch, way):
    if way == "process":
        given = {"Version": 1, "AccessKeyId": s3.access_key, "SecretAccessKey": s3.secret_key}
        (aws / "keys.json").write_text(json.dumps(given))
        (aws / "config").write_text(f'[profile lake]\ncredential_process = cat "{aws}/keys.json"\n')
    else:
        given = f"aws_access_key_id = {s3.access_key}\naws_secret_access_key = {s3.secret_key}\n"
        (aws / "credentials").write_text(f"[lake]\n{given}")

    if way == "file":
        # A profile that the file names wins over the environment's keys.
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "other")
        keep_all_on_s3(pipeline, s3, s3.endpoint, {"client.profile": "lake"}, {"s3.profile": "lake"})
    else:
        monkeypatch.setenv("AWS_PROFILE", "lake")
        keep_all_on_s3(pipeline, s3, s3.endpoint, {}, {})
    live_through_changes(db, pipeline)
    pipeline.assert_iceberg_is_current("t")


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("", "AWS profile lake is missing"),
        (f"[profile lake]\nrole_arn = {Sts.role}\nsource_profile = lake\n", "circle"),
        ("[profile lake]\ncredential_process = echo marked\n", "gave no keys"),
        ("[profile lake]\nregion = us-east-1\n", "there are no AWS keys"),
    ],
    ids=["missing", "circle", "process", "keyless"],
)
def test_a_profile_that_gives_no_keys_is_named(pipeline, s3, aws, config, complaint):
    (aws / "config").write_text(config)
    keep_all_on_s3(pipeline, s3, s3.endpoint, {"client.profile": "lake"}, {"s3.profile": "lake"})
    log = pipeline.refusal()
    assert (complaint in log, "marked" in log) == (True, False), log


def assume_role_in_file(pipeline, s3, front, external_id):
    own = keys(Sts.trusted_key, "marked-own")
    role = {"assume-role.arn": Sts.role, "assume-role.external-id": external_id}
    for_tables = own | {f"client.{key}": value for key, value in role.items()}
    for_state = own | {f"s3.{key}": value for key, value in role.items()}
    keep_all_on_s3(pipeline, s3, front.uri, for_tables, for_state)


@pytest.mark.heavy
def test_a_roles_keys_are_renewed_before_they_expire(db, pipeline, s3, sts, cleanup):
    front = cleanup.enter_context(RoleFront(s3, sts))
    sts.life = timedelta(seconds=6)
    assume_role_in_file(pipeline, s3, front, sts.external_id)
    run = pipeline.start("-vv").until_started()
    run.until(lambda: len(front.used) >= 5, "the keys to be renewed")
    db.execute("UPDATE t SET n = 1 WHERE id < 20")
    run.until(lambda: pipeline.iceberg_is_current("t"))
    run.stop()
    assert (front.expired, "trying again" in run.log, "marked" in run.log) == (0, False, False)


@pytest.mark.parametrize("source", ["source_profile", heavy("web_identity_token_file")])
def test_a_profile_assumes_its_role(db, pipeline, s3, sts, aws, cleanup, monkeypatch, source):
    front = cleanup.enter_context(RoleFront(s3, sts))
    (aws / "token").write_text(sts.trusted_token)
    (aws / "credentials").write_text(f"[own]\naws_access_key_id = {sts.trusted_key}\naws_secret_access_key = marked\n")
    value = "own" if source == "source_profile" else aws / "token"
    role = f"role_arn = {sts.role}\nexternal_id = {sts.external_id}\n{source} = {value}\n"
    (aws / "config").write_text(f"[profile lake]\n{role}")
    monkeypatch.setenv("AWS_PROFILE", "lake")
    keep_all_on_s3(pipeline, s3, front.uri, {}, {})
    assert "marked" not in pipeline.catch_up("-vv").log
    pipeline.assert_iceberg_is_current("t")
    # The keys are kept, so the role is not assumed for each request.
    assert 0 < len(sts.issued) < 8


@pytest.mark.parametrize("fault", ["Throttling", "IDPCommunicationError"])
def test_a_passing_fault_of_sts_is_tried_again(pipeline, s3, sts, cleanup, fault):
    assume_role_in_file(pipeline, s3, cleanup.enter_context(RoleFront(s3, sts)), sts.external_id)
    sts.fault = fault
    run = pipeline.start().until_logged("trying again")
    sts.fault = None
    run.until_started()


def test_a_containers_login_that_cannot_be_used_is_not_passed_over(pipeline, s3, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://127.0.0.1:{free_port()}")
    keep_all_on_s3(pipeline, s3, s3.endpoint, {}, {})
    assert "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE" in pipeline.refusal()


def test_a_key_in_place_of_its_path_is_not_shown(pipeline, cleanup, monkeypatch):
    keep_state_in(pipeline, cleanup.enter_context(GoogleStorage()))
    del pipeline.settings["state.gcs.oauth2.token"]
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", '{"private_key": "marked"}')
    log = pipeline.refusal()
    assert ("and not its text" in log, "marked" in log) == (True, False)


def test_the_endpoint_of_another_azure_account_is_not_used(pipeline, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://127.0.0.1:{free_port()}/logs")
    pipeline.settings |= {"state.dir": "abfss://lake@shop.example/state", "state.adls.sas-token.shop": "sig=marked"}
    assert "is not an account on Azure" in pipeline.refusal()


def test_a_role_that_is_refused_is_named(pipeline, s3, sts, cleanup):
    assume_role_in_file(pipeline, s3, cleanup.enter_context(RoleFront(s3, sts)), "another")
    log = pipeline.refusal()
    assert f"cannot assume the AWS role {sts.role}: AWS answered AccessDenied" in log
    assert "marked" not in log


def test_the_file_encrypts_the_tables_and_the_environment_the_state(db, pipeline, s3, rest, cleanup, monkeypatch):
    tables, state = cleanup.enter_context(StorageFront(s3)), cleanup.enter_context(StorageFront(s3))
    pipeline.use_rest_catalog(rest)
    asked = {"s3.endpoint": tables.uri, "s3.sse.type": "kms", "s3.sse.key": "alias/tables"}
    pipeline.sinks[0] |= {f"catalog.properties.{key}": value for key, value in asked.items()}
    pipeline.keep_state_on(s3)
    pipeline.settings["state.s3.endpoint"] = state.uri
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "aws:kms")
    monkeypatch.setenv("AWS_SSE_KMS_KEY_ID", "alias/state")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
    for front, key in (tables, "alias/tables"), (state, "alias/state"):
        assert front.uploads
        assert all(upload == {ENCRYPTION: "aws:kms", f"{ENCRYPTION}-aws-kms-key-id": key} for upload in front.uploads)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [("s3.sse.type: custom", "needs a key"), ("s3.sse.key: marked", "encrypts nothing without")],
)
def test_encryption_that_is_half_set_is_refused(check, given, complaint):
    sink = f"{{type: iceberg, catalog.properties.warehouse: w, catalog.properties.{given}}}"
    assert complaint in check(f"source: {{type: mysql}}\nsink: {sink}\n").stdout


@pytest.mark.parametrize("redirects", [True, False])
@pytest.mark.parametrize("place", ["state", "tables"])
def test_a_wrong_region_is_named_and_not_tried_again(pipeline, s3, cleanup, place, redirects):
    # A refusal of keys that come with a token is otherwise tried again, since they may have expired.
    own = keys(s3.access_key, s3.secret_key)
    keep_all_on_s3(pipeline, s3, s3.endpoint, own | {"s3.session-token": "marked"}, own)
    elsewhere = cleanup.enter_context(OtherRegion(redirects)).uri
    pipeline.sinks[0]["catalog.properties.s3.endpoint"] = elsewhere
    if place == "state":
        pipeline.settings["state.s3.endpoint"] = elsewhere
    assert f"the bucket is in {'another region' if redirects else 'region eu-west-1'}" in pipeline.refusal()


def test_s3_over_https_is_checked_against_a_private_authority(db, pipeline, s3, cleanup, tmp_path, monkeypatch):
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:false"]
    for name, more in {"ca": [], "server": [*signed, "-addext", "subjectAltName=IP:127.0.0.1"]}.items():
        request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}", "-keyout", f"{name}.key"]
        subprocess.run(["openssl", *request, "-out", f"{name}.crt", *more], cwd=tmp_path, check=True)
    (tmp_path / "server.pem").write_text((tmp_path / "server.key").read_text() + (tmp_path / "server.crt").read_text())
    front = cleanup.enter_context(TlsFront(s3, tmp_path / "server.pem"))
    own = keys(s3.access_key, s3.secret_key)
    keep_all_on_s3(pipeline, s3, front.uri, own, own)
    assert "Name its authority in SSL_CERT_FILE" in pipeline.refusal()

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
