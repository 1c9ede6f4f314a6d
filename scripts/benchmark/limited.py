"""Runs of the pipeline that may never finish, and the table of goals that says so when they do not."""

import json
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from servers import free_port, wait_for

from .bench import Bench, Block
from .measure import Usage, measure_process

T = TypeVar("T")
DID_NOT_FINISH = "did not finish"


class RunFailed(Exception):
    """The pipeline has exited with an error, or before its work was done."""


class Running:
    """A pipeline in the background, with its status on a port. As a context manager it starts, and in the end stops."""

    def __init__(self, bench: Bench, name: str, blocks: Block, settings: Block | None = None) -> None:
        self.port = free_port()
        self.command = bench.command(name, **blocks, pipeline={"http.listen": self.port, **(settings or {})})
        self.log = bench.folder / "log"
        self.time_limit = bench.plan.time_limit

    def __enter__(self) -> Self:
        self.started = time.monotonic()
        with self.log.open("w") as output:
            self.process = subprocess.Popen(self.command, stdout=output, stderr=output)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if not error:
                self.process.terminate()
                if self.process.wait(self.time_limit) != 0:
                    raise RunFailed(f"the pipeline stopped with code {self.process.returncode}")
        finally:
            self.process.kill()
            self.process.wait()

    def wait_for(self, condition: Callable[[], T], what: str) -> T:
        def checked() -> T:
            if self.process.poll() is not None:
                raise RunFailed(f"the pipeline exited with code {self.process.returncode}")
            return condition()

        return wait_for(checked, what, self.time_limit)

    def status(self) -> dict[str, Any]:
        """It is empty while the pipeline does not answer."""
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/status.json", timeout=10) as reply:
                return dict(json.load(reply))
        except OSError:
            return {}

    def wait_until_streaming(self) -> None:
        def is_streaming() -> bool:
            asked = time.monotonic()
            status = self.status()
            # The status of thousands of tables is costly, and asking without a pause would slow the start.
            time.sleep(4 * min(time.monotonic() - asked, 0.25))
            return bool(status.get("phase") == "streaming" and status["checkpoint"])

        self.wait_for(is_streaming, "the pipeline to follow the log")


def catch_up(bench: Bench, name: str, blocks: Block, extra_seconds: float = 0) -> Usage:
    """As `Bench.catch_up`, but the run is killed at the plan's time limit."""
    command = [*bench.command(name, **blocks), "--until-caught-up"]
    log = bench.folder / "log"
    started = time.monotonic()
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            return measure_process(process, started, log, bench.plan.time_limit + extra_seconds)
        except RuntimeError as error:
            raise RunFailed(f"the pipeline exited with code {process.returncode}") from error
        finally:
            process.kill()


@contextmanager
def may_not_finish(bench: Bench, work: str) -> Iterator[None]:
    """Leaves its block when a run fails or takes too long, and says why. Wrong output still ends the benchmark."""
    try:
        yield
    except (RunFailed, TimeoutError, subprocess.TimeoutExpired) as error:
        log = bench.folder / "log"
        print(f"{work} {DID_NOT_FINISH}: {error}\n{log.read_text()[-1500:] if log.exists() else ''}", file=sys.stderr)
    # A slot that is left behind keeps the log, and would slow the runs that follow.
    with bench.database.server.connect() as connection, connection.cursor() as cursor:

        def drop_slots() -> bool:
            cursor.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active")
            cursor.execute("SELECT slot_name FROM pg_replication_slots")
            return not cursor.fetchall()

        wait_for(drop_slots, "the server to release the slots")


def repeat(bench: Bench, name: str, run: Callable[[str], T], times: int | None = None) -> list[T]:
    """Gives each run a name of its own. If any does not finish there are no results, so that luck does not count."""
    results: list[T] = []
    for number in range(bench.plan.runs if times is None else times):
        with may_not_finish(bench, name):
            results.append(run(f"{name}{number}"))
        if len(results) == number:
            return []
    return results


@dataclass
class Figure:
    what: str
    # It is None if the run did not finish.
    value: float | None
    format: str
    goal: str = ""


def median_of(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def ratio(value: float | None, base: float | None) -> float | None:
    return None if value is None or base is None else value / base


def print_figures(bench: Bench, title: str, figures: Sequence[Figure]) -> None:
    print(f"\n| {title} | Measured | Goal |\n|---|--:|--:|")
    for figure in figures:
        measured = DID_NOT_FINISH if figure.value is None else format(figure.value, figure.format)
        print(f"| {figure.what} | {measured} | {figure.goal} |")
    if any(figure.value is None for figure in figures):
        print(f"\nA step is given up when it fails, or is {bench.plan.time_limit:.0f} s overdue.")
    sys.stdout.flush()
