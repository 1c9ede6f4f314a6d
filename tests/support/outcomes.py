"""What a run has delivered, and what it says that it holds back."""

import json
import signal

from prometheus_client.parser import text_string_to_metric_families
from pyiceberg.exceptions import NoSuchTableError

# Several looks at the catalog, on a busy machine.
SOON = 20


def delivered(pipeline, table):
    """Its rows in Iceberg, or None if there is no such table yet."""
    try:
        return pipeline.iceberg_rows(table) if (pipeline.warehouse / "catalog.db").exists() else None
    except NoSuchTableError:
        return None


def until_current(run, pipeline, *tables):
    for table in tables:
        run.until(lambda t=table: delivered(pipeline, t) == pipeline.database.rows(t), f"the rows of {table}", SOON)


def run_to_the_present(pipeline, *arguments):
    """The exit code, which says that it has either caught up or stopped with an error, and the log."""
    run = pipeline.start("--until-caught-up", *arguments)
    code = run.process.wait(timeout=2 * SOON)
    assert code in (0, 1), run.log
    return code, run.log


def end(run):
    """Stops a run that may have failed already."""
    run.process.send_signal(signal.SIGTERM)
    assert run.process.wait(timeout=SOON) in (0, 1), run.log


def held_back(status):
    """The tables' names, without their schema."""
    entries = status.get("held_back", [])
    assert all(entry["reason"] and entry["fix"] for entry in entries), entries
    return {entry["table"].split(".")[-1] for entry in entries}


def held_back_by(run):
    """Nothing, once it no longer listens."""
    try:
        return held_back(run.status())
    except OSError:
        return set()


def assert_shown_as_held_back(run, pipeline, table):
    """By a run that listens."""
    name = f"{pipeline.database.namespace}.{table}"
    run.until(lambda: table in held_back_by(run), f"{table} to be held back", SOON)
    run.until(lambda: table in held_back(pipeline.report("status")), f"`status` to list {table}", SOON)
    samples = [sample for family in text_string_to_metric_families(run.get("/metrics")[1]) for sample in family.samples]
    assert {s.labels["table"]: s.value for s in samples if s.name == "pipeline_table_held_back"}.get(name) == 1
    result = pipeline.command("status", "--max-lag", "1h")
    assert (result.returncode, name in result.stdout + result.stderr, name in run.log) == (1, True, True)


def assert_ends_holding_back(pipeline, table):
    code, log = run_to_the_present(pipeline)
    assert (code, f"{pipeline.database.namespace}.{table}" in log) == (1, True), log
    assert table in held_back(json.loads(pipeline.command("status", "--format", "json").stdout))


def assert_verified(pipeline):
    """`verify` has compared every column of every table, and has found no difference."""
    result = pipeline.command("verify", "--format", "json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert not any(table["skipped"] or table["skipped_columns"] for table in json.loads(result.stdout)["tables"])


def keep_dead_letters(pipeline):
    """They go to the table `dead` beside the others."""
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": f"{pipeline.database.namespace}.dead"}


def assert_verified_under_writes(pipeline, workload, table_count):
    """`verify` compares that many tables of the sinks, and finds no difference, while the workload changes them."""
    workload.longest_pause, pipeline.settings["checkpoint.interval"] = 0.1, "2s"
    pipeline.catch_up()
    with workload.running():
        pipeline.start().until_started()
        tables = pipeline.report("verify")["tables"]
    assert [(table["skipped"], table["rows"] > 1000) for table in tables] == [(None, True)] * table_count
