"""Reads the manual's pages, and types their commands into a shell."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from servers import ROOT

from .pipeline import BINARY

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]

# What differs from one run to the next.
VARYING = [
    r"\d{4}-\d\d-\d\dT[\d:.]+Z",
    r"[\d-]+ [\d:]+ UTC",
    r"\d+ at LSN [0-9A-F]+/[0-9A-F]+",
    r"\b\d+(\.\d+)?m?s\b",
    r"(?<=port: )\d+",
    r"(?<=127\.0\.0\.1:)\d+",
]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def console_steps(page):
    """Each command of the page, with the output that the page shows for it."""
    step = re.compile(r"^\$ ([^\n]*<<'EOF'\n.*?^EOF|[^\n]*)\n(.*?)(?=^\$ |\Z)", re.DOTALL | re.MULTILINE)
    return [found for block in code_blocks(page, "console") for found in step.findall(block)]


def shows(shown, output):
    """Whether the output is what the page shows. A line `...` stands for any lines."""

    def lines(text):
        text = re.sub("|".join(VARYING), "#", text)
        return [" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip()]

    pattern = "".join("(.*\n)*" if line == "...\n" else re.escape(line) for line in lines(shown))
    return re.fullmatch(pattern, "".join(lines(output))) is not None


def environment_with_binary():
    """As a user's shell has it: `pipeline` is on the PATH, and no make is running."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PG"))}
    return environment | {"PATH": f"{Path(BINARY).resolve().parent}:{os.environ['PATH']}"}


class Shell:
    """One bash, which keeps its folder, its variables and its background jobs from command to command."""

    def __init__(self, folder, variables):
        self.output = folder / "output"
        self.process = subprocess.Popen(
            ["bash"],
            cwd=ROOT,
            env=environment_with_binary() | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def type(self, command):
        print(f"{{ {command}\n}} >'{self.output}' 2>&1 </dev/null; echo", file=self.process.stdin, flush=True)
        assert self.process.stdout.readline(), f"the shell ended at {command}"
        # bash reports a job that was killed, in words that vary with its version.
        return re.sub(r"(?m)^bash: line \d+: +\d+ Killed.*\n", "", self.output.read_text())

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
