from collections.abc import Sequence
from pathlib import Path

from .common import Server, installed


class FlinkJob(Server):
    """A Flink SQL script, in a process of its own. It has started once its job runs."""

    def __init__(self, script: str, java_options: Sequence[str] = ("-Xmx1g",)) -> None:
        super().__init__()
        self.script, self.java_options = script, java_options

    def initialize(self) -> None:
        (self.folder / "job.sql").write_text(self.script)

    def command(self) -> Sequence[str | Path]:
        # Flink CDC replaces some of Debezium's classes, so its jars go first.
        jars = sorted(installed("flink").glob("*.jar"), key=lambda jar: (not jar.name.startswith("flink-"), jar.name))
        options = [
            *self.java_options,
            *(f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in ("lang", "nio", "time", "util")),
            f"-Djava.io.tmpdir={self.folder}",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        ]
        main = Path(__file__).with_name("Flink.java")
        return [installed("java"), *options, "-cp", ":".join(map(str, jars)), main, "job.sql"]

    def is_ready(self) -> bool:
        return "the job is running" in (self.folder / "log").read_text()

    def wait(self) -> None:
        """For a bounded job."""
        if not self.process or self.process.wait(timeout=900) != 0:
            raise self.failure()
