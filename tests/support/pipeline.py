import json
import os
import re
import signal
import subprocess
import urllib.error
import urllib.request

from pyiceberg.catalog.rest import RestCatalog

from servers import ROOT, TOOLS, wait_for
from warehouse import open_catalog, read_rows

# The fault points exist in debug builds only.
BINARY = os.environ.get("PIPELINE_BINARY", ROOT / "target/debug/pipeline")
REBUILD_BRANCH = "pipeline-rebuild"


def command(*arguments, cwd=None, env=None, answer=""):
    arguments = [BINARY, *map(str, arguments)]
    return subprocess.run(
        arguments, cwd=cwd, env=os.environ | (env or {}), input=answer, capture_output=True, text=True, timeout=240
    )


class Run:
    """A `pipeline run` in the background."""

    def __init__(self, file, arguments, fault, number, binary=BINARY):
        self.log_path = file.with_suffix(f".{number}.log")
        self.out_path = file.with_suffix(f".{number}.out")
        environment = os.environ | ({"PIPELINE_FAULT": fault} if fault else {})
        with self.log_path.open("w") as log, self.out_path.open("w") as out:
            # Through a pipe, and with SIGXFSZ ignored as it is here, so that a test can limit the size of its files.
            self.process = subprocess.Popen(
                [binary, "run", file, *arguments],
                stdout=out,
                stderr=subprocess.PIPE,
                env=environment,
                restore_signals=False,
            )
            self.logger = subprocess.Popen(["cat"], stdin=self.process.stderr, stdout=log)
            self.process.stderr.close()

    @property
    def log(self):
        if self.process.poll() is not None:
            self.logger.wait()
        return self.log_path.read_text()

    def until(self, condition, what="a condition", timeout=90):
        def check():
            has_ended = self.process.poll() is not None
            value = condition()
            assert value or not has_ended, f"the run ended before {what}:\n{self.log}"
            return value

        return wait_for(check, what, timeout)

    def printed(self):
        lines = self.out_path.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def until_logged(self, text, times=1):
        self.until(lambda: self.log.count(text) >= times, f"the log to say {text!r}")
        return self

    def until_started(self):
        return self.until_logged(", with ")

    @property
    def url(self):
        return self.until(lambda: re.search(r"status page is at (http://[\d.:]+)", self.log), "it to listen")[1]

    def get(self, path, method="GET"):
        """The code and the body."""
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url + path, method=method), timeout=30) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as refusal:
            return refusal.code, refusal.read().decode()

    def status(self):
        return json.loads(self.get("/status.json")[1])

    def wait(self):
        return self.process.wait(timeout=120)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.wait() == 0, self.log

    def kill(self):
        assert self.process.poll() is None, self.log
        self.process.kill()
        self.process.wait()


class Pipeline:
    """A pipeline file in a folder of its own. Edit `source`, `rules`, `sinks` and `settings` between runs."""

    def __init__(self, folder, database, source, sinks, settings):
        self.database, self.source, self.sinks, self.settings = database, source, sinks, settings
        self.name = settings["name"]
        self.file = folder / f"{self.name}.yaml"
        self.state = folder / ".pipeline" / self.name
        self.warehouse = folder / "warehouse"
        self.rules = {}
        self.open_catalog = lambda: open_catalog(self.warehouse)
        self.runs = []

    def write(self):
        blocks = {"source": self.source, **self.rules, "sink": self.sinks, "pipeline": self.settings}
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps(blocks, indent=1, ensure_ascii=False))
        draft.replace(self.file)
        return self.file

    def command(self, name, *arguments):
        return command(name, self.write(), *arguments)

    def start(self, *arguments, fault=None, binary=BINARY):
        self.runs.append(Run(self.write(), arguments, fault, len(self.runs), binary))
        return self.runs[-1]

    def catch_up(self, *arguments):
        run = self.start("--until-caught-up", *arguments)
        assert run.wait() == 0, run.log
        return run

    def printed(self, *arguments):
        """What a run to the present prints."""
        return self.catch_up(*arguments).printed()

    def report(self, name, *arguments):
        result = self.command(name, *arguments, "--format", "json")
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout)

    def declared_columns(self):
        """Those of its one table, as `columns` would list them."""
        assert self.command("schema").returncode == 0
        [table] = json.loads(self.file.with_suffix(".schema.json").read_text())["tables"]
        return ", ".join(f"{column['name']} {column['type']}" for column in table["columns"])

    def use_catalog(self, properties):
        """For its last sink."""
        self.sinks[-1] = {"type": "iceberg"} | {f"catalog.properties.{key}": value for key, value in properties.items()}

    def use_rest_catalog(self, rest):
        self.use_catalog({"type": "rest", "uri": rest.uri, **rest.storage()})
        self.open_catalog = lambda: RestCatalog("lake", uri=rest.uri, **rest.s3.settings())

    def keep_state_on(self, s3):
        self.settings |= {f"state.{key}": value for key, value in s3.settings().items()}
        self.settings["state.dir"] = f"s3://{s3.bucket}/state/{self.name}"

    def refusal(self, *arguments):
        """The log of a run that must fail, and at once."""
        run = self.start("--until-caught-up", *arguments)
        assert run.wait() == 1, run.log
        assert "trying again" not in run.log
        return run.log

    def resnapshot(self, *arguments):
        result = self.command("resnapshot", *arguments)
        assert result.returncode == 0, result.stderr

    def checkpoint(self):
        """The newest one, or None."""
        while files := sorted(self.state.glob("checkpoints/*.checkpoint")):
            try:
                return json.loads(files[-1].read_text().split("\n", 1)[1])
            except FileNotFoundError:
                continue
        return None

    def iceberg(self, table):
        with self.open_catalog() as catalog:
            return catalog.load_table((self.database.namespace, table))

    def iceberg_rows(self, table):
        return in_order(self.iceberg(table).scan().to_arrow().to_pylist())

    def iceberg_table(self, *table):
        return in_order(read_rows(self.warehouse, *table))

    def iceberg_is_current(self, table):
        return self.iceberg_rows(table) == self.database.rows(table)

    def assert_iceberg_is_current(self, *tables):
        for table in tables:
            assert self.iceberg_rows(table) == self.database.rows(table), table

    def close(self):
        for run in self.runs:
            run.process.kill()
            run.process.wait()
        for run in self.runs[-8:]:
            print(f"--- {run.log_path.name}\n{run.log[-3000:]}")


def crash_at(pipeline, point, passes, *arguments):
    run = pipeline.start(*arguments, fault=f"{point}:{passes}")
    run.wait()
    assert f"fault point {point}" in run.log, run.log


def stop_in_rebuild(pipeline):
    """Leaves a rebuild of table `t` that has committed some rows."""
    source = pipeline.source
    pipeline.source = source | {"scan.incremental.snapshot.chunk.size": 2, "scan.snapshot.rows-per-second": 100}
    run = pipeline.start()

    def has_rows():
        head = pipeline.iceberg("t").snapshot_by_name(REBUILD_BRANCH)
        return head and head.summary["pipeline.rebuild"] and int(head.summary["total-records"]) > 20

    run.until(has_rows, "the rebuild to have rows")
    run.kill()
    pipeline.source = source


def in_order(rows):
    return sorted(rows, key=lambda row: repr(sorted(row.items())))


def history(table):
    return sorted(table.snapshots(), key=lambda snapshot: snapshot.sequence_number)


def keeping(snapshots):
    """An Iceberg sink's keys for that many, however young."""
    prefix = "table.properties.history.expire"
    return {f"{prefix}.min-snapshots-to-keep": snapshots, f"{prefix}.max-snapshot-age-ms": 1}


def read_with_duckdb(folder):
    extensions = sorted(TOOLS.glob("venv/lib/*/site-packages/duckdb_extension_*/extensions/*/*.duckdb_extension"))
    query = "".join(f"LOAD '{file}';" for file in extensions) + f"FROM iceberg_scan('{folder}')"
    return in_order(json.loads(subprocess.check_output([TOOLS / "venv/bin/duckdb", "-json", "-c", query])))


def final_rows(changes, table):
    """The rows that printed changes leave in a table. It fails if an old row is not there."""
    rows = []
    for change in (change for change in changes if change["table"] == table):
        if change["before"]:
            rows.remove(change["before"])
        if change["after"]:
            rows.append(change["after"])
    return in_order(rows)
