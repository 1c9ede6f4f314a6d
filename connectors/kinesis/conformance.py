"""The Kinesis source in the conformance suite. Streams are on a mock, and are written with boto3."""

import pytest

from conformance import Block, Feature, Table
from conformance.sources import DeclaredDriver
from servers.kinesis import Kinesis
from support.kinesis import Stream


class KinesisSource(DeclaredDriver):
    name = "kinesis"
    features = Feature.RESUMES

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self.server: Kinesis = self.fixture("servers")("kinesis", Kinesis)
        self.streams: dict[str, Stream] = {}

    def block(self) -> Block:
        return {"type": "kinesis", **self.server.settings(), "scan.poll.interval": "200ms", "tables": self.declarations}

    def create_log(self, table: Table) -> Block:
        self.streams[table.id] = Stream(self.server, table.id)
        return {"stream": table.id}

    def append(self, table: Table, records: list[bytes]) -> None:
        self.streams[table.id].send(*records)
