import socket
from collections.abc import Sequence
from pathlib import Path

from .common import Server, installed


class Glue(Server):
    """Moto's mock of AWS Glue. It checks neither a signature nor the version that an update names."""

    def __init__(self) -> None:
        super().__init__()
        self.uri = f"http://127.0.0.1:{self.port}"

    def initialize(self) -> None:
        """It keeps everything in memory."""

    def command(self) -> Sequence[str | Path]:
        return [installed("venv/bin/python"), "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
