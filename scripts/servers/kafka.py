import socket
from collections.abc import Sequence
from pathlib import Path

from .common import Server, free_port, installed


class Kafka(Server):
    """One broker, which is its own controller unless it is given one."""

    def __init__(
        self,
        settings: dict[str, str] | None = None,
        java_options: Sequence[str] = ("-Xmx512m",),
        controller: "Controller | None" = None,
    ) -> None:
        self.java = [str(installed("java")), *java_options, "-cp", f"{installed('kafka')}/*"]
        super().__init__()
        self.address = f"127.0.0.1:{self.port}"
        self.controller, own = controller, f"127.0.0.1:{free_port()}"
        self.settings = {
            "process.roles": "broker" if controller else "broker,controller",
            "node.id": "1",
            "controller.quorum.voters": f"2@{controller.address}" if controller else f"1@{own}",
            "listeners": f"PLAINTEXT://{self.address}" + ("" if controller else f",CONTROLLER://{own}"),
            "controller.listener.names": "CONTROLLER",
            "log.dirs": "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": "1",
            "offsets.topic.num.partitions": "1",
            "transaction.state.log.replication.factor": "1",
            "transaction.state.log.min.isr": "1",
            "transaction.state.log.num.partitions": "1",
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": "1000",
            **(settings or {}),
        }

    def initialize(self) -> None:
        (self.folder / "properties").write_text("".join(f"{name}={value}\n" for name, value in self.settings.items()))
        self.run([*self.java, "kafka.tools.StorageTool", "format", "-t", "AAAAAAAAQACAAAAAAAAAAQ", "-c", "properties"])

    def command(self) -> Sequence[str | Path]:
        return [*self.java, "kafka.Kafka", "properties"]

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Controller(Kafka):
    """A controller that outlives its broker, as in a cluster."""

    def __init__(self, java_options: Sequence[str]) -> None:
        super().__init__({"process.roles": "controller", "node.id": "2"}, java_options)
        self.settings |= {"controller.quorum.voters": f"2@{self.address}", "listeners": f"CONTROLLER://{self.address}"}
        self.settings |= {"broker.session.timeout.ms": "4000", "broker.heartbeat.interval.ms": "500"}

    def fencings(self) -> int:
        return (self.folder / "log").read_text().count("Fencing broker")
