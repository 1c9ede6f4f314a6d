import socket
from collections.abc import Sequence
from pathlib import Path

from .common import Server, installed
from .s3 import S3


def lake(*arguments: str) -> list[str | Path]:
    """The command for Lake.java."""
    options = ["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{installed('iceberg')}/*"]
    return [installed("java"), *options, Path(__file__).with_name("Lake.java"), *arguments]


class RestCatalog(Server):
    """Iceberg's own REST handlers, with their tables on S3. They check no token."""

    def __init__(self, s3: S3) -> None:
        super().__init__()
        self.s3, self.uri = s3, f"http://127.0.0.1:{self.port}"

    def initialize(self) -> None:
        """It makes its database itself."""

    def storage(self) -> dict[str, str]:
        return self.s3.catalog_keys()

    def command(self) -> Sequence[str | Path]:
        own = {"uri": "jdbc:sqlite:catalog.db", "jdbc.schema-version": "V1", "clients": "1"}
        files = {"warehouse": f"s3://{self.s3.bucket}/rest", "io-impl": "org.apache.iceberg.aws.s3.S3FileIO"}
        return lake(
            "serve", str(self.port), *(f"{key}={value}" for key, value in (own | files | self.storage()).items())
        )

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
