from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError

from .common import Server, free_port, installed


class Kinesis(Server):
    """kinesis-local, a mock of Kinesis Data Streams. It splits and merges shards, and checks no signatures."""

    access_key = "pipeline"
    secret_key = "kinesis-marked-secret"
    region = "eu-west-1"

    def __init__(self) -> None:
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def initialize(self) -> None:
        """It keeps everything in memory."""

    def command(self) -> Sequence[str | Path]:
        package = installed("kinesis") / "node_modules/kinesis-local"
        settings = {
            "KINESIS_MOCK_PLAIN_PORT": self.port,
            "KINESIS_MOCK_TLS_PORT": free_port(),
            "KINESIS_MOCK_CERT_PATH": package / "server.json",
            "LOG_LEVEL": "ERROR",
            "SHARD_LIMIT": 10_000,
        }
        for action in "CREATE_STREAM", "DELETE_STREAM", "SPLIT_SHARD", "MERGE_SHARDS":
            settings[f"{action}_DURATION"] = "1ms"
        variables = [f"{name}={value}" for name, value in settings.items()]
        loopback = Path(__file__).with_name("loopback.js")
        return ["env", *variables, installed("node"), "--require", loopback, package / "main.js"]

    @cached_property
    def client(self) -> Any:
        return boto3.client(
            "kinesis",
            endpoint_url=self.endpoint,
            region_name=self.region,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            # A write that is sent again could be stored twice.
            config=Config(retries={"total_max_attempts": 1}),
        )

    def is_ready(self) -> bool:
        try:
            self.client.list_streams()
        except BotoCoreError:
            return False
        return True

    def settings(self) -> dict[str, str]:
        """The keys of a source's block."""
        return {
            "aws.endpoint": self.endpoint,
            "aws.region": self.region,
            "aws.access-key-id": self.access_key,
            "aws.secret-access-key": self.secret_key,
        }
