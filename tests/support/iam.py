"""Checks an IAM token by having Amazon's own libraries sign the same one, with the same keys and at the same time."""

import base64
import threading
from datetime import UTC, datetime, timedelta
from unittest import mock
from urllib.parse import parse_qsl

import botocore.session
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
from botocore.credentials import CredentialProvider, Credentials

REGION = "eu-west-1"
KEYS = Credentials("AKIDEXAMPLE", "marked/secret+key", "marked/session+token=")
OPTIONS = {
    "aws.region": REGION,
    "aws.access-key-id": KEYS.access_key,
    "aws.secret-access-key": KEYS.secret_key,
    "aws.session-token": KEYS.token,
}
CLOCK = threading.Lock()
SESSION = botocore.session.Session()


class StaticKeys(CredentialProvider):
    def load(self):
        return KEYS


def rds_token(port, user):
    keys = {"aws_access_key_id": KEYS.access_key, "aws_secret_access_key": KEYS.secret_key}
    client = SESSION.create_client(
        "rds", REGION, endpoint_url="http://127.0.0.1:1", aws_session_token=KEYS.token, **keys
    )
    return client.generate_db_auth_token("127.0.0.1", port, user)


def msk_token():
    return MSKAuthTokenProvider.generate_auth_token_from_credentials_provider(REGION, StaticKeys())[0]


def is_rds_token(token, port, user):
    return is_signed_like(token, lambda: rds_token(port, user))


def is_msk_token(token):
    def url(token):
        return base64.urlsafe_b64decode(token + "==").decode()

    return "=" not in token and is_signed_like(url(token), lambda: url(msk_token()))


def is_signed_like(url, sign):
    """The order of the parameters is free, and so is the client's name."""

    def parts(url):
        address, _, query = url.partition("?")
        return address, {name: name == "User-Agent" or value for name, value in parse_qsl(query)}

    if not (date := parts(url)[1].get("X-Amz-Date")):
        return False
    signed_at = datetime.strptime(date, "%Y%m%dT%H%M%SZ")
    is_fresh = abs(datetime.now(UTC) - signed_at.replace(tzinfo=UTC)) < timedelta(minutes=15)
    with CLOCK, mock.patch("botocore.auth.get_current_datetime", return_value=signed_at):
        return is_fresh and parts(url) == parts(sign())
