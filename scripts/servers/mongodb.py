import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from pymongo import MongoClient

from .common import Server, installed, wait_for

Client = MongoClient[dict[str, Any]]
REPLICA_SET = "rs0"


class Mongodb(Server):
    """A replica set of one member, with no logins. A setting with an empty value is a flag."""

    def __init__(self, settings: dict[str, str] | None = None, replica_set: str | None = REPLICA_SET) -> None:
        """With no `replica_set` it is a standalone server."""
        self.bin = installed("mongodb").resolve()
        super().__init__()
        self.address = f"127.0.0.1:{self.port}"
        self.replica_set = replica_set
        self.settings = {"dbpath": "data", "wiredTigerCacheSizeGB": "0.25", **(settings or {})}
        if replica_set:
            self.settings["replSet"] = replica_set
        # The addresses of the set that it initiates when it first starts. With none, another member does that.
        self.members = [self.address] if replica_set else []
        # What `connect` needs beside the address, such as a login.
        self.client_options: dict[str, Any] = {}

    def initialize(self) -> None:
        (self.folder / "data").mkdir()

    def arguments(self) -> list[str]:
        settings = {"bind_ip": "127.0.0.1", "port": str(self.port), "nounixsocket": "", **self.settings}
        return [f"--{name}={value}" if value else f"--{name}" for name, value in settings.items()]

    def command(self) -> Sequence[str | Path]:
        return [self.bin / "mongod", *self.arguments()]

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            super().__enter__()
            on_failure.push(self)
            if self.members:
                self.initiate()
            on_failure.pop_all()
        return self

    def initiate(self) -> None:
        members = [{"_id": number, "host": address} for number, address in enumerate(self.members)]
        # By default an election starts only after 10 s.
        timing = {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 500}
        with self.connect() as client:
            client.admin.command("replSetInitiate", {"_id": self.replica_set, "members": members, "settings": timing})
        if len(members) == 1:
            self.await_primary()

    def is_primary(self) -> bool:
        if not self.process:
            return False
        with self.connect() as client:
            return bool(client.admin.command("hello")["isWritablePrimary"])

    def await_primary(self) -> None:
        wait_for(self.is_primary, "MongoDB to become primary")

    def url(self) -> str:
        return f"mongodb://{self.address}/" + (f"?replicaSet={self.replica_set}" if self.replica_set else "")

    def connect(self, **options: Any) -> Client:
        return MongoClient(self.address, directConnection=True, **(self.client_options | options))


class Mongos(Mongodb):
    """The router of a sharded cluster. `config` was started with the flag `configsvr`."""

    def __init__(self, config: Mongodb) -> None:
        super().__init__(replica_set=None)
        self.settings = {"configdb": f"{config.replica_set}/{config.address}"}

    def command(self) -> Sequence[str | Path]:
        return [self.bin / "mongos", *self.arguments()]


@contextmanager
def replica_set(size: int) -> Iterator[list[Mongodb]]:
    """The members of one set, which has elected a primary."""
    members = [Mongodb() for _ in range(size)]
    for member in members:
        member.members = []
    members[-1].members = [member.address for member in members]
    with ExitStack() as stack:
        for member in members:
            stack.enter_context(member)
        wait_for(lambda: any(member.is_primary() for member in members), "an election")
        yield members
