import json
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from .common import Server, installed
from .kafka import Kafka


class Connect(Server):
    """One Kafka Connect worker, with Debezium's connectors."""

    def __init__(self, kafka: Kafka) -> None:
        super().__init__()
        self.kafka, self.url = kafka, f"http://127.0.0.1:{self.port}"

    def initialize(self) -> None:
        plugins = self.folder / "plugins/debezium"
        plugins.mkdir(parents=True)
        for jar in installed("debezium").glob("*.jar"):
            if not jar.name.startswith(("kafka", "connect-", "jetty", "jackson", "slf4j", "jersey", "jakarta")):
                (plugins / jar.name).symlink_to(jar)
        settings = {"bootstrap.servers": self.kafka.address, "listeners": self.url, "plugin.path": "plugins"}
        settings |= {"plugin.discovery": "service_load", **self.worker_settings()}
        settings |= {f"{part}.converter": "org.apache.kafka.connect.json.JsonConverter" for part in ("key", "value")}
        (self.folder / "properties").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))

    def worker_settings(self) -> dict[str, str]:
        return {"offset.storage.file.filename": "offsets"}

    def command(self) -> Sequence[str | Path]:
        return [*self.kafka.java, "org.apache.kafka.connect.cli.ConnectStandalone", "properties"]

    def is_ready(self) -> bool:
        try:
            urllib.request.urlopen(f"{self.url}/connectors", timeout=30).close()
        except OSError:
            return False
        return True

    def add(self, name: str, config: dict[str, object]) -> None:
        body, headers = json.dumps({"name": name, "config": config}).encode(), {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"{self.url}/connectors", body, headers)).close()

    def remove(self, name: str) -> None:
        urllib.request.urlopen(urllib.request.Request(f"{self.url}/connectors/{name}", method="DELETE")).close()
