"""Runs the binary under a cap on its memory, and watches how much it takes."""

import re
import shlex
import subprocess
import threading
import time
from pathlib import Path

from .pipeline import BINARY

# The allocator reserves address space a gigabyte at a time, so a cap cannot be as tight as `pipeline.memory`.
RESERVED_MEGABYTES = 1024
# A release has less of its code in memory than this. A debug binary has twice as much, and that excess does not count.
MOST_CODE_MEGABYTES = 64


class Gauge:
    """A process's resident memory, in megabytes. The peak can only be read while it lives."""

    def __init__(self, process):
        self.status, self.peak = Path(f"/proc/{process.pid}/status"), 0
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self):
        most_code = 0
        while True:
            try:
                sizes = re.findall(r"(?:VmHWM|RssFile):\s*(\d+)", self.status.read_text())
                peak, code = (int(kilobytes) >> 10 for kilobytes in sizes)
            except (OSError, ValueError):
                return
            most_code = max(most_code, code)
            self.peak = peak - max(0, most_code - MOST_CODE_MEGABYTES)
            time.sleep(0.005)


def megabytes(pipeline):
    return int(pipeline.settings.get("memory", "512MB").removesuffix("MB"))


def capped_binary(pipeline):
    script, cap = pipeline.file.with_name("capped"), (megabytes(pipeline) + RESERVED_MEGABYTES) << 10
    script.write_text(f'#!/bin/sh\nulimit -c 0\nulimit -d {cap}\nexec {shlex.quote(str(BINARY))} "$@"\n')
    script.chmod(0o755)
    return script


def start_capped(pipeline, *arguments):
    run = pipeline.start(*arguments, binary=capped_binary(pipeline))
    run.gauge = Gauge(run.process)
    return run


def assert_within_memory(pipeline, gauge):
    assert 0 < gauge.peak <= megabytes(pipeline), f"it took {gauge.peak} MB of {megabytes(pipeline)}"


def catch_up_within_memory(pipeline, code=0):
    run = start_capped(pipeline, "--until-caught-up")
    assert run.wait() == code, f"it ended with {run.wait()} after taking {run.gauge.peak} MB:\n{run.log}"
    assert_within_memory(pipeline, run.gauge)
    return run


def verify_within_memory(pipeline):
    arguments = [capped_binary(pipeline), "verify", pipeline.write()]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        gauge, (printed, _) = Gauge(process), process.communicate()
    assert process.returncode == 0, f"it ended with {process.returncode} after taking {gauge.peak} MB:\n{printed}"
    assert_within_memory(pipeline, gauge)
