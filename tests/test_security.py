"""Verified TLS, client certificates, SASL, and the least rights. Every secret here has the word `marked` in it."""

import signal

import pytest
from confluent_kafka import admin as kafka_admin

from servers import Kafka, free_port, wait_for
from support.kafka import QUICK_JVM, admin, current_rows, read_topic
from support.kinds import heavy
from support.proxy import Proxy


def assert_no_secret_shows(pipeline, tmp_path):
    pipeline.settings["http.listen"] = 0
    run = pipeline.start().until_started()
    shown = [run.get(path)[1] for path in ("/metrics", "/status.json")]
    for arguments in ["savepoint", "--to", tmp_path / "saved", "--stop"], ["status"], ["run", "--dry-run"], ["verify"]:
        result = pipeline.command(*arguments)
        shown += [result.stdout, result.stderr]
    assert "marked" not in "".join(shown)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"marked" in path.read_bytes()] == [
        pipeline.file
    ]


def switch_on_tls(server, pki, rules):
    """Restarts a PostgreSQL server with its certificate, and with these lines in pg_hba.conf."""
    data = server.folder / "data"
    for name in "ca.crt", "server.crt", "server.key":
        (data / name).write_bytes((pki / name).read_bytes())
        (data / name).chmod(0o600)
        server.own(data / name)
    (data / "pg_hba.conf").write_text("\n".join(rules))
    server.stop(signal.SIGINT)
    server.settings |= {"ssl": "on", "ssl_ca_file": "ca.crt"}
    server.start()


def test_a_catalog_on_postgresql_trusts_only_the_authorities_that_its_url_names(
    new_database, new_pipeline, pki, tmp_path, monkeypatch
):
    db = new_database("postgres", {})
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    switch_on_tls(db.server, pki, ["host all all 127.0.0.1/32 scram-sha-256"])
    pipeline = new_pipeline(db, "iceberg")

    def trust(file):
        uri = f"jdbc:postgresql://127.0.0.1:{db.server.port}/postgres?sslmode=verify-ca&sslrootcert={file}"
        login = {"jdbc.user": "postgres", "jdbc.password": "postgres"}
        pipeline.use_catalog({"type": "jdbc", "uri": uri, "warehouse": "warehouse", **login})

    # The system trusts the server's authority, as it would a public one.
    monkeypatch.setenv("SSL_CERT_FILE", f"{pki}/ca.crt")
    trust(pki / "stranger.crt")
    assert "certificate verify failed" in pipeline.refusal()
    trust(tmp_path / "missing.crt")
    assert "missing.crt" in pipeline.refusal()

    monkeypatch.delenv("SSL_CERT_FILE")
    (tmp_path / "bundle.crt").write_text((pki / "stranger.crt").read_text() + (pki / "ca.crt").read_text())
    trust(tmp_path / "bundle.crt")
    pipeline.catch_up()
    assert pipeline.command("verify").returncode == 0


@pytest.mark.parametrize("kind", ["postgres", heavy("mysql")])
def test_a_database_and_the_pipeline_check_each_others_certificates(new_database, new_pipeline, pki, tmp_path, kind):
    files = {"ca": f"{pki}/ca.crt", "cert": f"{pki}/server.crt", "key": f"{pki}/server.key"}
    db = new_database(kind, {f"ssl-{name}": path for name, path in files.items()} if kind == "mysql" else {})
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    if kind == "mysql":
        db.execute(f"ALTER USER {db.name} IDENTIFIED WITH caching_sha2_password BY 'marked' REQUIRE X509")
    else:
        db.execute(
            f"CREATE ROLE {db.name} LOGIN REPLICATION PASSWORD 'marked'; CREATE PUBLICATION {db.name} FOR TABLE t"
        )
        db.execute(f"GRANT USAGE ON SCHEMA {db.name} TO {db.name}; GRANT SELECT ON t TO {db.name}")
        rules = [
            "host all postgres 127.0.0.1/32 scram-sha-256",
            "hostssl all all 127.0.0.1/32 scram-sha-256 clientcert=verify-ca",
        ]
        switch_on_tls(db.server, pki, rules)
    pipeline = new_pipeline(db, "print")
    right = db.source() | {"username": db.name, "password": "marked", "ssl.ca": files["ca"]}
    right |= {"ssl.cert": f"{pki}/client.crt", "ssl.key": f"{pki}/client.key"}
    for wrong, words in [
        ({"ssl.ca": f"{pki}/stranger.crt"}, "Check `ssl.ca`"),
        ({"hostname": "localhost"}, "certificate is for localhost"),
        ({"password": "marked-wrong"}, "Check `username` and `password`"),
        ({"ssl.key": f"{pki}/stranger.key"}, "`ssl.key`"),
        ({"ssl.cert": None, "ssl.key": None}, "certificate" if kind == "postgres" else "Access denied"),
    ]:
        pipeline.source = {key: value for key, value in (right | wrong).items() if value}
        assert words in pipeline.refusal()
    pipeline.source = right
    assert len(pipeline.printed()) == 1
    db.execute("INSERT INTO t VALUES (2)")
    pipeline.source = right | {"hostname": "localhost", "ssl.mode": "verify-ca"}
    assert len(pipeline.printed()) == 1
    assert_no_secret_shows(pipeline, tmp_path)


def grant(kafka, user, pipeline, may_read=False):
    """What docs/reference/security.md lists."""
    kinds, operations = kafka_admin.ResourceType, kafka_admin.AclOperation
    literal, prefixed = kafka_admin.ResourcePatternType.LITERAL, kafka_admin.ResourcePatternType.PREFIXED
    rights = [
        (kinds.TOPIC, f"{pipeline.database.namespace}.", prefixed, [operations.WRITE, operations.CREATE]),
        (
            kinds.TOPIC,
            f"pipeline.{pipeline.name}.markers",
            literal,
            [operations.READ, operations.WRITE, operations.CREATE],
        ),
        (kinds.TRANSACTIONAL_ID, f"pipeline.{pipeline.name}", literal, [operations.WRITE]),
        (kinds.GROUP, f"pipeline.{pipeline.name}", literal, [operations.DESCRIBE]),
    ]
    if may_read:
        rights[0][-1].append(operations.READ)
    allow, client = kafka_admin.AclPermissionType.ALLOW, admin(kafka)
    bindings = [
        kafka_admin.AclBinding(*what, f"User:{user}", "*", each, allow) for *what, all_ in rights for each in all_
    ]
    for done in client.create_acls(bindings).values():
        done.result()


def test_kafka_over_tls_with_sasl_or_a_certificate_and_the_least_acls(db, new_pipeline, pki, cleanup, tmp_path):
    ports, module = (
        {"SSL": free_port(), "SASL_SSL": free_port()},
        "org.apache.kafka.common.security.{}LoginModule required",
    )
    plain, scram = module.format("plain.Plain"), module.format("scram.Scram")
    kafka = Kafka(
        {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": f"{pki}/server.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": f"{pki}/ca.crt",
            "ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": f'{plain} user_cdc="marked plain";',
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{scram};",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
        },
        QUICK_JVM,
    )
    kafka.settings["listeners"] += "".join(f",{name}://127.0.0.1:{port}" for name, port in ports.items())
    client = admin(cleanup.enter_context(kafka))
    mechanism = kafka_admin.ScramCredentialInfo(kafka_admin.ScramMechanism.SCRAM_SHA_512, 4096)
    client.alter_user_scram_credentials([kafka_admin.UserScramCredentialUpsertion("cdc", mechanism, b"marked")])[
        "cdc"
    ].result()
    db.execute("CREATE TABLE t (id serial PRIMARY KEY)")
    pipeline = new_pipeline(db, "print")

    def use(protocol, host="127.0.0.1", **more):
        properties = {"bootstrap.servers": f"{host}:{ports[protocol]}", "security.protocol": protocol}
        properties |= {"ssl.truststore.type": "PEM", "ssl.truststore.location": f"{pki}/ca.crt", **more}
        pipeline.sinks = [{"type": "kafka"} | {f"properties.{key}": value for key, value in properties.items()}]

    def login(mechanism, password):
        line = f'{plain if mechanism == "PLAIN" else scram} username="cdc" password="{password}";'
        return {"sasl.mechanism": mechanism, "sasl.jaas.config": line}

    by_scram = login("SCRAM-SHA-512", "marked")
    for settings, words in [
        (by_scram | {"ssl.truststore.location": f"{pki}/stranger.crt"}, "certificate verify failed"),
        (by_scram | {"host": "localhost"}, "certificate verify failed"),
        (login("PLAIN", "marked-wrong"), "Authentication failed"),
        (by_scram, "uthoriz"),
    ]:
        use("SASL_SSL", **settings)
        assert words in pipeline.refusal()
    for user in "cdc", "CN=client":
        grant(kafka, user, pipeline)
    by_certificate = {"ssl.certificate.location": f"{pki}/client.crt", "ssl.key.location": f"{pki}/client.key"}
    for protocol, settings in (
        ("SSL", by_certificate),
        ("SASL_SSL", login("PLAIN", "marked plain")),
        ("SASL_SSL", by_scram),
    ):
        use(protocol, **settings)
        db.execute("INSERT INTO t DEFAULT VALUES")
        pipeline.catch_up()
    topic = f"{db.namespace}.t"
    assert len(read_topic(kafka, topic)) == 3

    # A user who may only write sends every row of a copy, and is told how to get the deletes.
    assert "unreadable-topic" in pipeline.command("validate", "--connect", "--format", "json").stdout
    db.execute("ALTER TABLE t ALTER id TYPE bigint USING id + 1")
    assert "Grant Read" in pipeline.catch_up().log
    assert [row["id"] for row in current_rows(read_topic(kafka, topic))] == [1, 2, 3, 4]
    grant(kafka, "cdc", pipeline, may_read=True)
    wait_for(
        lambda: "unreadable-topic" not in pipeline.command("validate", "--connect", "--format", "json").stdout,
        "the ACL",
    )
    pipeline.resnapshot(topic)
    pipeline.catch_up()
    assert current_rows(read_topic(kafka, topic)) == db.rows("t")
    assert_no_secret_shows(pipeline, tmp_path)


@pytest.mark.parametrize(
    ("source", "sink", "words"),
    [
        ("ssl.mode: verify-full", "", "needs `ssl.ca`"),
        ("ssl.mode: prefer, ssl.ca: ca.crt", "", "might not be used"),
        ("ssl.cert: c.crt", "", "go together"),
        ("", "properties.sasl.password: marked", "would not be used"),
        ("", "properties.sasl.jaas.config: Krb5LoginModule marked", "cannot be translated"),
        ("", "properties.ssl.truststore.location: t.jks", "a Java truststore cannot be read"),
    ],
)
def test_a_security_option_that_cannot_be_honoured_is_an_error(check, source, sink, words):
    result = check(f"source: {{type: postgres, {source}}}\nsink: {{type: kafka, {sink}}}\n")
    assert (words in result.stdout, "marked" in result.stdout) == (True, False)


@pytest.mark.heavy
def test_a_connection_that_is_lost_during_kafkas_login_is_tried_again(db, new_pipeline, cleanup):
    port, proxy = free_port(), cleanup.enter_context(Proxy())
    proxy.target_port, module = port, "org.apache.kafka.common.security.plain.PlainLoginModule required"
    settings = {
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_plaintext.plain.sasl.jaas.config": f'{module} user_cdc="marked";',
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT",
    }
    kafka = Kafka(settings, QUICK_JVM)
    kafka.settings["listeners"] += f",SASL_PLAINTEXT://127.0.0.1:{port}"
    cleanup.enter_context(kafka)
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "cdc"}
    login |= {"sasl.password": "marked", "bootstrap.servers": f"127.0.0.1:{proxy.port}"}
    pipeline = new_pipeline(db, {"type": "kafka"} | {f"properties.{key}": value for key, value in login.items()})

    proxy.mutes = lambda request: b"PLAIN" in request and proxy.cut()
    run = pipeline.start("--until-caught-up").until_logged("trying again")
    proxy.mutes = lambda request: False
    assert (run.wait(), len(read_topic(kafka, f"{db.name}.t"))) == (0, 1)
