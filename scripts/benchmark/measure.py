import contextlib
import math
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet

HEADING = "| Work | Tool | Runs | Seconds | Rows/s | Rows/CPU-s | Peak MB |\n|---|---|--:|--:|--:|--:|--:|"


@dataclass
class Usage:
    seconds: float
    cpu_seconds: float
    megabytes: float = 0

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, {self.megabytes:,.0f} MB"


def peak_megabytes(pid: int) -> float:
    """From Linux's /proc, because a child's own `ru_maxrss` starts at its parent's size."""
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) / 1024 if peak else 0


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def family_cpu_seconds(pid: int) -> float:
    """Of a process and its children, including those that have ended."""
    ticks = 0
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = file.read_text().rpartition(")")[2].split()
            if pid in (int(file.parent.name), int(fields[1])):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def measure(command: Sequence[str | Path], log: Path) -> Usage:
    """Runs a command, from its start to its exit."""
    started = time.monotonic()
    with log.open("w") as output:
        return measure_process(subprocess.Popen(command, stdout=output, stderr=output), started, log)


def measure_process(process: subprocess.Popen[bytes], started: float, log: Path, time_limit: float = math.inf) -> Usage:
    megabytes = 0.0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if time.monotonic() > started + time_limit:
            raise TimeoutError(f"waited {time_limit:.0f} s for a run to end")
        megabytes = max(megabytes, peak_megabytes(process.pid))
        time.sleep(0.05)
    _, process.returncode, usage = ended
    if process.returncode != 0:
        raise RuntimeError(f"a run failed:\n{log.read_text()[-3000:]}")
    return Usage(time.monotonic() - started, usage.ru_utime + usage.ru_stime, megabytes)


def copy_to_parquet(read: Callable[[], Any], file: Path) -> Usage:
    """The snapshot's baseline: a native Arrow driver to one Parquet file, with no log, keys, catalog or checkpoint."""
    started, cpu_started = time.monotonic(), time.process_time()
    batches = read()
    with pyarrow.parquet.ParquetWriter(file, batches.schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)
    return Usage(time.monotonic() - started, time.process_time() - cpu_started)


def median(usages: Sequence[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*map(astuple, usages), strict=True)))


@dataclass
class Row:
    work: str
    tool: str
    rows: int
    usage: Usage
    runs: int

    @property
    def rate(self) -> float:
        return self.rows / self.usage.seconds

    def __str__(self) -> str:
        rates = (f"{rate / 1000:,.{int(rate < 10_000)}f}k" for rate in (self.rate, self.rows / self.usage.cpu_seconds))
        memory = f"{self.usage.megabytes:,.0f}" if self.usage.megabytes else ""
        return (
            f"| {self.work} | {self.tool} | {self.runs} | {self.usage.seconds:.1f} | {' | '.join(rates)} | {memory} |"
        )
