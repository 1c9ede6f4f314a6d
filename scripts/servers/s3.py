import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow.fs

from .common import Server, free_port, installed


class S3(Server):
    """SeaweedFS, with one bucket and one pair of keys."""

    bucket, region = "lake", "us-east-1"
    access_key, secret_key = "pipeline", "s3-marked-secret"

    def __init__(self) -> None:
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.ports = {"s3.port": self.port, "s3.port.grpc": free_port(), "s3.port.iceberg": 0}
        self.ports |= {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        }

    def initialize(self) -> None:
        keys = {"accessKey": self.access_key, "secretKey": self.secret_key}
        identity = {"name": "pipeline", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "keys.json").write_text(json.dumps({"identities": [identity]}))

    def command(self) -> Sequence[str | Path]:
        loopback = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        sizes = ["-master.volumeSizeLimitMB=512", "-volume.max=50", "-master.electionTimeout=1s"]
        ports = [f"-{name}={port}" for name, port in self.ports.items()]
        return [
            installed("weed"),
            "server",
            f"-dir={self.folder}",
            "-s3",
            "-s3.config=keys.json",
            *loopback,
            *sizes,
            *ports,
        ]

    def files(self) -> pyarrow.fs.S3FileSystem:
        keys = {"access_key": self.access_key, "secret_key": self.secret_key, "region": self.region}
        once = pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1)
        return pyarrow.fs.S3FileSystem(
            endpoint_override=self.endpoint, allow_bucket_creation=True, retry_strategy=once, **keys
        )

    def is_ready(self) -> bool:
        try:
            self.files().create_dir(self.bucket)
            self.write("ready", b"x" * 5000)
        except OSError:
            return False
        return True

    def names(self, prefix: str) -> list[str]:
        selector = pyarrow.fs.FileSelector(f"{self.bucket}/{prefix}", recursive=True, allow_not_found=True)
        return sorted(file.path.split("/", 1)[1] for file in self.files().get_file_info(selector) if file.is_file)

    def read(self, name: str) -> bytes:
        with self.files().open_input_stream(f"{self.bucket}/{name}", compression=None) as file:
            return bytes(file.read())

    def write(self, name: str, content: bytes) -> None:
        with self.files().open_output_stream(f"{self.bucket}/{name}", compression=None) as file:
            file.write(content)

    def settings(self) -> dict[str, str]:
        """The keys of a pipeline file, after their prefix."""
        return {
            "s3.endpoint": self.endpoint,
            "s3.region": self.region,
            "s3.access-key-id": self.access_key,
            "s3.secret-access-key": self.secret_key,
        }

    def catalog_keys(self) -> dict[str, str]:
        """The same for an Iceberg catalog, where the region has another name."""
        settings = self.settings()
        del settings["s3.region"]
        return settings | {"client.region": self.region, "s3.path-style-access": "true"}
