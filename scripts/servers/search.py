import base64
import contextlib
import hashlib
import json
import os
import shutil
import signal
import ssl
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .common import Server, free_port, installed

# The optimizing compiler and a concurrent collector cost a short-lived server more than they give back.
JAVA_OPTIONS = ["-Xms512m", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
LOGGING = """appender.console.type = Console
appender.console.name = console
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = [%d{ISO8601}][%p][%c{1}] %m%n
rootLogger.level = info
rootLogger.appenderRef.console.ref = console
"""


class SearchError(Exception):
    """A reply whose status is not a success."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status}: {text}")
        self.status, self.text = status, text


class Search(Server):
    """One node of `opensearch`, `opensearch-3` or `elasticsearch`.

    Only the last has its security module. With `password` it asks for a login, and has a superuser `admin`. With `pki`,
    a folder that holds ca.crt, server.crt and server.key, it also speaks TLS. It cannot make API keys or further users,
    because the index that would hold them needs an analysis module that this distribution lacks.
    """

    user = "admin"

    def __init__(
        self,
        tool: str = "opensearch",
        settings: dict[str, str] | None = None,
        *,
        password: str | None = None,
        pki: Path | None = None,
        java_options: Sequence[str] = JAVA_OPTIONS,
    ) -> None:
        self.product = tool.partition("-")[0]
        elastic = self.product == "elasticsearch"
        if password and not elastic:
            raise ValueError(f"{tool} is built without its security plugin")
        if pki and not password:
            raise ValueError("TLS is a part of the security module, so it needs a password")
        self.home = installed(f"{tool}/home" if elastic else tool).resolve()
        self.java_home = installed("java").resolve().parents[1] if elastic else self.home / "jdk"
        # Both products refuse to run as root.
        super().__init__(unprivileged=True)
        self.password, self.pki, self.java_options = password, pki, java_options
        self.url = f"{'https' if pki else 'http'}://127.0.0.1:{self.port}"
        self.settings = {
            "network.host": "127.0.0.1",
            "http.port": str(self.port),
            "transport.port": str(free_port()),
            "discovery.type": "single-node",
            "path.data": str(self.folder / "data"),
            "path.logs": str(self.folder / "logs"),
            # A nearly full disk would otherwise make every index read-only.
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        if elastic:
            self.settings |= {
                "xpack.security.enabled": "true" if password else "false",
                # The tracing agent would otherwise look for its collector, and for a cloud machine's metadata.
                "telemetry.agent.disable_send": "true",
                "telemetry.agent.cloud_provider": "NONE",
            }
        if pki:
            tls = {"enabled": "true", "certificate": "server.crt", "key": "server.key"}
            tls["certificate_authorities"] = "ca.crt"
            self.settings |= {f"xpack.security.http.ssl.{name}": value for name, value in tls.items()}
        self.settings |= settings or {}
        trust = ssl.create_default_context(cafile=pki / "ca.crt") if pki else None
        self.opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )

    def initialize(self) -> None:
        config = self.folder / "config"
        shutil.copytree(self.home / "config", config)
        (self.folder / "tmp").mkdir()
        (config / f"{self.product}.yml").write_text(json.dumps(self.settings, indent=2))
        (config / "log4j2.properties").write_text(LOGGING)
        # These options choose another heap and collector, or write into the installation, which servers share.
        unwanted = ("-Xm", "G1", "logs/", "HeapDump")
        shipped = (config / "jvm.options").read_text().splitlines()
        kept = [line for line in shipped if not any(word in line for word in unwanted)]
        (config / "jvm.options").write_text("\n".join([*kept, *self.java_options, ""]))
        if self.password:
            # Hashing it here saves starting Java for the tool that adds users.
            salt = os.urandom(32)
            key = hashlib.pbkdf2_hmac("sha512", self.password.encode(), salt, 10_000, 32)
            hashed = b"$".join([b"{PBKDF2}10000", base64.b64encode(salt), base64.b64encode(key)]).decode()
            (config / "users").write_text(f"{self.user}:{hashed}\n")
            (config / "users_roles").write_text(f"superuser:{self.user}\n")
        if self.pki:
            for name in ("ca.crt", "server.crt", "server.key"):
                shutil.copy(self.pki / name, config)
        for path in self.folder.rglob("*"):
            self.own(path)

    def command(self) -> Sequence[str | Path]:
        prefix = "ES" if self.product == "elasticsearch" else "OPENSEARCH"
        places = {"JAVA_HOME": self.java_home, "PATH_CONF": self.folder / "config", "TMPDIR": self.folder / "tmp"}
        variables = [f"{prefix}_{name}={value}" for name, value in places.items()]
        return ["env", *variables, self.home / "bin" / self.product, "--pidfile", self.folder / "pid"]

    def is_ready(self) -> bool:
        try:
            self.request("GET", "/_cluster/health?wait_for_status=yellow&timeout=1s")
        except (OSError, SearchError):
            return False
        return True

    def stop(self, how: signal.Signals | None = None) -> None:
        """Elasticsearch is a child of its launcher. The signal goes to the server, and the launcher ends after it."""
        pid = self.folder / "pid"
        if self.process and self.process.poll() is None:
            with contextlib.suppress(FileNotFoundError, ValueError, ProcessLookupError):
                os.kill(int(pid.read_text()), how or self.stop_signal)
                self.process.wait(timeout=30)
        # A launcher whose server has not yet written its id passes this signal on.
        super().stop(signal.SIGTERM)
        pid.unlink(missing_ok=True)

    def request(self, method: str, path: str, body: Any = None) -> Any:
        """Returns the reply's JSON. A string is sent as it is, and a list as the lines of a bulk request."""
        if isinstance(body, list):
            body = "".join(f"{json.dumps(line)}\n" for line in body)
        data = None if body is None else (body if isinstance(body, str) else json.dumps(body)).encode()
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        if self.password:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{self.user}:{self.password}".encode()).decode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with self.opener.open(request, timeout=60) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            with error:
                raise SearchError(error.code, error.read().decode()) from None
