import os
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet


@dataclass
class Usage:
    seconds: float
    cpu_seconds: float
    megabytes: float = 0


def peak_megabytes(pid: int) -> float:
    """From Linux's /proc, because a child's own `ru_maxrss` starts at its parent's size."""
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) / 1024 if peak else 0


def measure(command: Sequence[str | Path], log: Path) -> Usage:
    """Runs a command, from its start to its exit."""
    started, megabytes = time.monotonic(), 0.0
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        megabytes = max(megabytes, peak_megabytes(process.pid))
        time.sleep(0.02)
    _, process.returncode, usage = ended
    if process.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{log.read_text()}")
    return Usage(time.monotonic() - started, usage.ru_utime + usage.ru_stime, megabytes)


def copy_to_parquet(read: Callable[[], Any], file: Path) -> Usage:
    """The snapshot's baseline: a native Arrow driver to one Parquet file, with no log, keys, catalog or checkpoint."""
    started, cpu_started = time.monotonic(), time.process_time()
    batches = read()
    with pyarrow.parquet.ParquetWriter(file, batches.schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)
    return Usage(time.monotonic() - started, time.process_time() - cpu_started)


def report(work: str, rows: int, usage: Usage, baseline: Usage | None = None) -> None:
    ratio = f"{baseline.seconds / usage.seconds:.2f}" if baseline else ""
    memory = f"{usage.megabytes:.0f}" if usage.megabytes else ""
    rates = [f"{rows / seconds / 1000:,.0f}k" for seconds in (usage.seconds, usage.cpu_seconds)]
    print(f"| {work} | {usage.seconds:.1f} | {rates[0]} | {rates[1]} | {memory} | {ratio} |", flush=True)
