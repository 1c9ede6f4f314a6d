import contextlib
import itertools
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

# The AWS libraries in pyarrow would otherwise ask for a cloud machine's role.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
# Each process starts elsewhere, and gives out no port twice.
PORTS = itertools.count(random.SystemRandom().randrange(20_000))
T = TypeVar("T")


def free_port() -> int:
    """Below those that the system gives to clients, so that none takes it while its server restarts."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", next(PORTS) % 20_000 + 12_000))
            return int(probe.getsockname()[1])


def wait_for(condition: Callable[[], T], what: str, timeout: float = 90, interval: float = 0.05) -> T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:.0f} s for {what}")
        time.sleep(interval)
    return value


def installed(name: str) -> Path:
    if not (TOOLS / name).exists():
        raise FileNotFoundError(f"{TOOLS / name} is missing: run this through make, which installs it")
    return TOOLS / name


class Server:
    """One process with a scratch folder and a port. As a context manager it starts, and in the end leaves nothing."""

    stop_signal = signal.SIGKILL

    def __init__(self, *, unprivileged: bool = False) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=f"pipeline-{type(self).__name__.lower()}-"))
        self.port = free_port()
        self.process: subprocess.Popen[bytes] | None = None
        self.account: dict[str, Any] = {}
        if unprivileged and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            self.own(self.folder)

    def own(self, path: Path) -> None:
        if self.account:
            os.chown(path, self.account["user"], self.account["group"])

    def initialize(self) -> None:
        raise NotImplementedError

    def command(self) -> Sequence[str | Path]:
        raise NotImplementedError

    def is_ready(self) -> bool:
        raise NotImplementedError

    def spawn(self, command: Sequence[str | Path]) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **self.account)

    def failure(self) -> RuntimeError:
        return RuntimeError(f"{type(self).__name__} has failed:\n{(self.folder / 'log').read_text()[-3000:]}")

    def run(self, command: Sequence[str | Path]) -> None:
        if self.spawn(command).wait() != 0:
            raise self.failure()

    def start(self) -> None:
        process = self.process = self.spawn(self.command())
        wait_for(lambda: process.poll() is not None or self.is_ready(), f"{type(self).__name__} to start")
        if process.poll() is not None:
            raise self.failure()

    def stop(self, how: signal.Signals | None = None) -> None:
        if self.process:
            self.process.send_signal(how or self.stop_signal)
            self.process.wait(timeout=30)
            self.process = None

    def __enter__(self) -> Self:
        try:
            self.initialize()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)
