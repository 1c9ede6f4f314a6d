"""OAUTHBEARER and MSK's IAM, on a real broker. Every secret here has the word `marked` in it."""

import json
import time

import pytest

from servers import wait_for
from support import iam
from support.kafka import read_topic
from support.oauth import CLIENT, PACKAGE, SCOPE, SECRET, TokenKafka, TokenServer
from support.pki import serve_over_tls
from support.topics import Topics

OAUTH = "sasl.oauthbearer"
MSK = "software.amazon.msk.auth.iam"


@pytest.fixture(scope="module")
def token_server(pki):
    with TokenServer(pki) as server:
        yield server


@pytest.fixture(scope="module")
def broker(token_server, pki):
    with TokenKafka(token_server, pki) as kafka:
        yield kafka


@pytest.fixture
def tokens(token_server):
    token_server.reset()
    return token_server


@pytest.fixture
def copy(broker, new_pipeline):
    """A pipeline from one topic to another, so that it has every kind of client."""
    topics = Topics(broker)
    topics.declare("t", "id INT")
    pipeline = new_pipeline(topics, "print")
    pipeline.rules["route"] = [topics.route()]
    return pipeline


def log_in(pipeline, properties, **keys):
    keys |= {f"properties.{name}": value for name, value in properties.items()}
    pipeline.source = pipeline.database.source() | keys
    pipeline.sinks = [{"type": "kafka", **keys}]


def by_oauth(broker, tokens):
    login = {f"{OAUTH}.client.id": CLIENT, f"{OAUTH}.client.secret": SECRET}
    return endpoint(broker, tokens) | login


def endpoint(broker, tokens):
    address = {"bootstrap.servers": broker.oauth_address, "security.protocol": "SASL_PLAINTEXT"}
    return address | {"sasl.mechanism": "OAUTHBEARER", f"{OAUTH}.token.endpoint.url": f"{tokens.url}/token"}


def copied(pipeline):
    topics = pipeline.database
    return [record.value["after"]["id"] for record in read_topic(topics.kafka, f"{topics.name}.t")]


def assert_nothing_shows(pipeline, *secrets):
    files = [path for path in pipeline.file.parent.rglob("*") if path.is_file() and path != pipeline.file]
    assert [path for path in files if any(text.encode() in path.read_bytes() for text in ["marked", *secrets])] == []


@pytest.mark.heavy
def test_oauth_is_set_up_with_the_keys_of_librdkafka_of_java_or_of_flink(copy, broker, tokens):
    line = f'OAuthBearerLoginModule required clientId="{CLIENT}" clientSecret="{SECRET}" scope="{SCOPE}"'
    line += ' extension_logicalCluster="lkc-1";'
    shaded = f"org.apache.flink.kafka.shaded.{PACKAGE}"
    handler = "sasl.login.callback.handler.class"
    librdkafka = {f"{OAUTH}.method": "oidc", f"{OAUTH}.scope": SCOPE, f"{OAUTH}.extensions": "logicalCluster=lkc-1"}
    logins = [
        by_oauth(broker, tokens) | librdkafka,
        {"sasl.jaas.config": f"{PACKAGE}.{line}", handler: f"{PACKAGE}.OAuthBearerLoginCallbackHandler"},
        {"sasl.jaas.config": f"{shaded}.{line}", handler: f"{shaded}.secured.OAuthBearerLoginCallbackHandler"},
        {f"{OAUTH}.client.credentials.client.id": CLIENT, f"{OAUTH}.client.credentials.client.secret": SECRET},
    ]
    for number, login in enumerate(logins):
        copy.database.send("t", {"id": number})
        log_in(copy, endpoint(broker, tokens) | login)
        copy.catch_up("-vv")
    assert copied(copy) == [0, 1, 2, 3]
    # The source has one token for all of its clients, and so has the sink.
    assert len(tokens.granted) == 2 * len(logins)
    assert_nothing_shows(copy, *tokens.granted)


@pytest.mark.heavy
@pytest.mark.parametrize("states_lifetime", [True, False])
def test_a_run_outlives_its_tokens(copy, broker, tokens, states_lifetime):
    tokens.lifetime, tokens.states_lifetime = 8, states_lifetime
    log_in(copy, by_oauth(broker, tokens))
    run = copy.start().until_started()
    for number in range(20):
        copy.database.send("t", {"id": number})
        time.sleep(1)
    run.until(lambda: copied(copy) == list(range(20)))
    run.stop()
    assert "trying again" not in run.log


@pytest.mark.heavy
def test_a_run_outlives_a_new_name_in_its_tokens(copy, broker, tokens):
    """On EKS, each renewal of a pod's keys has another session name."""
    tokens.lifetime = 8
    log_in(copy, by_oauth(broker, tokens))
    run = copy.start().until_started()
    tokens.subject = "renamed"
    for number in range(20):
        copy.database.send("t", {"id": number})
        time.sleep(1)
    run.until(lambda: copied(copy) == list(range(20)))
    run.stop()


@pytest.mark.heavy
def test_a_run_waits_for_a_token_endpoint_that_is_down(copy, broker, tokens):
    tokens.lifetime, tokens.is_down = 6, True
    log_in(copy, by_oauth(broker, tokens))
    run = copy.start().until_logged("503 Service Unavailable")
    tokens.is_down = False
    run.until_started()

    tokens.is_down = True
    run.until_logged("could not be renewed")
    time.sleep(2 * tokens.lifetime)
    copy.database.send("t", {"id": 1})
    tokens.is_down = False
    run.until(lambda: copied(copy) == [1])
    run.stop()


@pytest.mark.heavy
def test_a_refused_oauth_login_says_what_to_check(copy, broker, tokens):
    right = by_oauth(broker, tokens)
    for wrong, words in [
        ({f"{OAUTH}.client.secret": "marked-wrong"}, "check the client's id and secret"),
        ({f"{OAUTH}.header.urlencode": "true"}, "invalid_client"),
        ({f"{OAUTH}.scope": "other"}, f"check `properties.{OAUTH}.scope`"),
        ({f"{OAUTH}.token.endpoint.url": f"{tokens.url}/other?key=marked"}, "404 Not Found"),
        ({f"{OAUTH}.token.endpoint.url": f"{tokens.url}/keys"}, "no usable `access_token`"),
    ]:
        log_in(copy, right | wrong)
        assert words in copy.refusal()

    log_in(copy, right)
    tokens.audience = "others"
    assert "which audience" in copy.refusal()
    tokens.audience = "brokers"
    copy.catch_up()
    assert_nothing_shows(copy, *tokens.granted)


@pytest.mark.heavy
def test_a_token_endpoint_with_a_private_authority(copy, broker, pki, cleanup):
    tokens = cleanup.enter_context(TokenServer(pki))
    tokens.url = serve_over_tls(tokens, pki)
    for authority in {}, {"https.ca.location": f"{pki}/stranger.crt"}:
        log_in(copy, by_oauth(broker, tokens) | authority)
        assert "name its authority in `properties.https.ca.location`" in copy.refusal()
    log_in(copy, by_oauth(broker, tokens) | {"https.ca.location": f"{pki}/ca.crt"})
    copy.database.send("t", {"id": 1})
    copy.catch_up()
    assert copied(copy) == [1]


@pytest.mark.heavy
def test_msk_gets_the_token_that_amazons_signer_makes(copy, broker, pki, tmp_path_factory, monkeypatch):
    address = {"bootstrap.servers": broker.msk_address, "security.protocol": "SASL_SSL"}
    address["ssl.ca.location"] = f"{pki}/ca.crt"
    native = address | {"sasl.mechanism": "AWS_MSK_IAM", "sasl.jaas.config": f"{MSK}.IAMLoginModule required;"}
    native["sasl.client.callback.handler.class"] = f"{MSK}.IAMClientCallbackHandler"
    log_in(copy, native, **iam.OPTIONS | {"aws.secret-access-key": "marked-wrong"})
    assert "kafka-cluster:Connect" in copy.refusal()

    log_in(copy, native, **iam.OPTIONS)
    copy.database.send("t", {"id": 1})
    copy.catch_up("-vv")

    keys = tmp_path_factory.mktemp("aws") / "credentials"
    keys.write_text(
        f"[msk]\naws_access_key_id = {iam.KEYS.access_key}\naws_secret_access_key = {iam.KEYS.secret_key}\n"
        f"aws_session_token = {iam.KEYS.token}\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(keys.with_name("config")))
    monkeypatch.setenv("AWS_REGION", iam.REGION)
    bearer = address | {"sasl.mechanism": "OAUTHBEARER"}
    bearer["sasl.jaas.config"] = f'{PACKAGE}.OAuthBearerLoginModule required awsProfileName="msk";'
    bearer["sasl.login.callback.handler.class"] = f"{MSK}.IAMOAuthBearerLoginCallbackHandler"
    log_in(copy, bearer)
    copy.database.send("t", {"id": 2})
    copy.catch_up()
    wait_for(lambda: copied(copy) == [1, 2], "both records")
    assert_nothing_shows(copy)


BEARER = {"properties.sasl.mechanism": "OAUTHBEARER"}
IAM = {"properties.sasl.mechanism": "AWS_MSK_IAM"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (BEARER, f"needs `properties.{OAUTH}.token.endpoint.url`"),
        (BEARER | {f"properties.{OAUTH}.token.endpoint.url": "https://a:marked@127.0.0.1"}, "put its login in"),
        (BEARER | {f"properties.{OAUTH}.extensions": "a_b=c"}, "a name of letters"),
        (BEARER | {f"properties.{OAUTH}.assertion.file": "marked"}, "not supported"),
        (BEARER | {"properties.sasl.login.callback.handler.class": "com.example.Own"}, "are translated"),
        (BEARER | {"properties.sasl.jaas.config": "OAuthBearerLoginModule required marked=1;"}, "only clientId"),
        (BEARER | {"properties.sasl.password": "marked"}, "would not be used"),
        ({f"properties.{OAUTH}.client.secret": "marked"}, "would not be used"),
        ({"aws.profile": "lake"}, "AWS_MSK_IAM"),
        (IAM | {"properties.security.protocol": "SASL_PLAINTEXT"}, "unencrypted"),
        (IAM | {"aws.secret-access-key": "marked"}, "needs `aws.access-key-id`"),
        (IAM | {"properties.sasl.jaas.config": "IAMLoginModule required awsRoleExternalId=marked;"}, "add awsRoleArn"),
    ],
)
def test_a_token_option_that_cannot_be_honoured_is_an_error(check, keys, words):
    sink = {"type": "kafka", "properties.bootstrap.servers": "127.0.0.1:1", "properties.security.protocol": "SASL_SSL"}
    result = check(f"source: {{type: postgres}}\nsink: {json.dumps(sink | keys)}\n")
    assert (words in result.stdout, "marked" in result.stdout) == (True, False), result.stdout
