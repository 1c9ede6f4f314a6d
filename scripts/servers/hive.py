import socket
from collections.abc import Sequence
from pathlib import Path

from .common import Server, installed


class Metastore(Server):
    """Hive's own metastore on Derby. `part` is `hive2` or `hive3`. It has no client for S3, so its tables are local."""

    def __init__(self, part: str = "hive3") -> None:
        super().__init__()
        self.part, self.uri = part, f"thrift://127.0.0.1:{self.port}"

    def initialize(self) -> None:
        """It makes its database itself."""

    def command(self) -> Sequence[str | Path]:
        options = ["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{installed(self.part)}/*"]
        return [installed("java"), *options, Path(__file__).with_name("Metastore.java"), str(self.port), self.folder]

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
