"""An OAuth token endpoint that gives out signed JWTs, and a real broker that takes those and MSK's tokens."""

import base64
import json
import subprocess
import threading
import time
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl

from servers import ROOT, Kafka, free_port
from servers.common import installed

from .gateway import Handler
from .iam import is_msk_token
from .kafka import QUICK_JVM

CLIENT, SECRET, SCOPE = "cdc", "marked+secret", "kafka"
PACKAGE = "org.apache.kafka.common.security.oauthbearer"


def encode(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class TokenServer(ThreadingHTTPServer):
    def __init__(self, pki):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.key = f"http://127.0.0.1:{self.server_port}", pki / "client.key"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reset(self):
        self.lifetime, self.audience, self.states_lifetime, self.is_down = 3600, "brokers", True, False
        self.subject = CLIENT
        self.granted = []

    def answer(self, method, path, headers, body):
        if path == "/keys":
            modulus = self.openssl("rsa", "-in", self.key, "-noout", "-modulus").decode().split("=")[1]
            key = {"kty": "RSA", "kid": "1", "alg": "RS256", "e": "AQAB", "n": encode(bytes.fromhex(modulus))}
            return 200, {"keys": [key]}
        if path.startswith("/msk/"):
            return (200 if is_msk_token(path.removeprefix("/msk/")) else 401), {}
        if (method, path) != ("POST", "/token"):
            return 404, {}
        if self.is_down:
            return 503, {}

        form = dict(parse_qsl(body.decode()))
        login = base64.b64decode(headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if login != f"{CLIENT}:{SECRET}" or form.get("grant_type") != "client_credentials":
            return 401, {"error": "invalid_client", "error_description": f"{login} is not known"}
        if form.get("scope", SCOPE) != SCOPE:
            return 400, {"error": "invalid_scope"}
        self.granted.append(token := self.new_token())
        return 200, {"access_token": token} | ({"expires_in": self.lifetime} if self.states_lifetime else {})

    def new_token(self):
        now = int(time.time())
        claims = {"sub": self.subject, "aud": self.audience, "scope": SCOPE, "iss": "tests"}
        claims |= {"iat": now, "exp": now + self.lifetime}
        text = ".".join(encode(json.dumps(part).encode()) for part in ({"alg": "RS256", "kid": "1"}, claims))
        return f"{text}.{encode(self.openssl('dgst', '-sha256', '-sign', self.key, given=text.encode()))}"

    def openssl(self, *arguments, given=b""):
        return subprocess.run(["openssl", *arguments], input=given, check=True, capture_output=True).stdout


class TokenKafka(Kafka):
    """Kafka's own validator checks the JWTs at `oauth_address`. `msk_address` has TLS, and asks the token server.

    The broker ends a session when its token expires, unless the client has logged in again.
    """

    def __init__(self, tokens, pki):
        oauth, msk = "listener.name.oauth.oauthbearer.sasl", "listener.name.msk.oauthbearer.sasl"
        module = f'{PACKAGE}.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker"'
        protocols = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,OAUTH:SASL_PLAINTEXT,MSK:SASL_SSL"
        settings = {
            "listener.security.protocol.map": protocols,
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            "connections.max.reauth.ms": "3600000",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": f"{pki}/server.pem",
            "sasl.oauthbearer.jwks.endpoint.url": f"{tokens.url}/keys",
            "sasl.oauthbearer.expected.audience": "brokers",
            "sasl.oauthbearer.expected.issuer": "tests",
            "sasl.oauthbearer.clock.skew.seconds": "0",
            f"{oauth}.jaas.config": f"{module};",
            f"{oauth}.server.callback.handler.class": f"{PACKAGE}.OAuthBearerValidatorCallbackHandler",
            f"{msk}.jaas.config": f'{module} ask="{tokens.url}/msk";',
            f"{msk}.server.callback.handler.class": "AskForTokens",
        }
        super().__init__(settings, [*QUICK_JVM, f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={tokens.url}/keys"])
        self.oauth_address, self.msk_address = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        self.settings["listeners"] += f",OAUTH://{self.oauth_address},MSK://{self.msk_address}"
        self.java[-1] += f":{self.folder}"

    def initialize(self):
        compiler = [self.java[0], "-m", "jdk.compiler/com.sun.tools.javac.Main", "-proc:none", "-cp"]
        jar = next(installed("kafka").glob("kafka-clients-*.jar"))
        self.run([*compiler, jar, "-d", self.folder, ROOT / "scripts/servers/AskForTokens.java"])
        super().initialize()
