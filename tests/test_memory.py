"""Large rows stay within `pipeline.memory`, or are refused by name."""

import os
import select
import signal
import time
from pathlib import Path

import pyarrow.compute
import pyarrow.parquet
import pytest
from pyiceberg.expressions import EqualTo

from support.capped import assert_within_memory, catch_up_within_memory, start_capped, verify_within_memory
from support.kinds import heavy
from support.pipeline import history
from support.proxy import Proxy

MB = 1 << 20


@pytest.fixture
def pipeline(db, new_pipeline):
    text = "text" if db.source()["type"] == "postgres" else "longtext"
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, a {text}, b {text})")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings["memory"] = "320MB"
    return pipeline


def insert(db, key, a, b=0):
    """A row with values of these lengths."""
    db.execute(f"INSERT INTO t VALUES ({key}, repeat('a', {a}), repeat('b', {b}))")


def ids(pipeline):
    return sorted(pipeline.iceberg("t").scan(selected_fields=("id",)).to_arrow()["id"].to_pylist())


def lengths(pipeline):
    rows = pipeline.iceberg("t").scan().to_arrow().sort_by("id")
    return list(zip(*(pyarrow.compute.binary_length(rows[name]).to_pylist() for name in "ab"), strict=True))


def share_one_value(db, pipeline):
    """350 MB of rows, in one file that holds them in next to nothing. Returns their number."""
    db.execute("CREATE TEMPORARY TABLE one AS SELECT repeat('a', 147000) AS a", db.fill("t", "n, (TABLE one)", 2400))
    pipeline.settings["checkpoint.interval"] = "1h"
    run = pipeline.start().until_logged("copied")
    run.stop()
    assert len(pipeline.iceberg("t").inspect.files()) == 1
    pipeline.settings["checkpoint.interval"] = "200ms"
    return 2400


def test_rows_that_share_one_large_value_are_compacted_within_memory(db, pipeline):
    count = share_one_value(db, pipeline)
    pipeline.sinks[0]["sink.compaction.commit.interval"] = 2
    db.execute("DELETE FROM t WHERE id = 1", "INSERT INTO t VALUES (0)")
    assert "upkeep" not in catch_up_within_memory(pipeline).log
    assert history(pipeline.iceberg("t"))[-1].summary.operation.value == "replace"
    assert ids(pipeline) == [0, *range(2, count + 1)]


def test_rows_that_share_one_large_value_are_verified_within_memory(db, pipeline):
    share_one_value(db, pipeline)
    verify_within_memory(pipeline)


@pytest.mark.heavy
def test_rows_that_share_one_large_value_and_have_no_key_are_found_within_memory(db, pipeline):
    db.execute("ALTER TABLE t DROP CONSTRAINT t_pkey")
    db.log_whole_old_rows("t")
    count = share_one_value(db, pipeline)
    db.execute("DELETE FROM t WHERE id = 1")
    catch_up_within_memory(pipeline)
    assert ids(pipeline) == list(range(2, count + 1))


def insert_large_rows(db, count):
    """Of 20 MB each, with the keys from 1 to below `count`."""
    value = f"repeat('a', {20 * MB})"
    if db.source()["type"] == "postgres":
        # Compressed once, and copied as it is.
        db.execute(f"CREATE TABLE public.one AS SELECT {value} AS a")
        value = "(TABLE public.one)"
    db.execute(*(f"INSERT INTO t VALUES ({n}, {value}, NULL)" for n in range(1, count)))


def await_level_memory(run):
    """Nothing else tells that it has read all that it will."""
    last = {"peak": 0, "ticks": 0, "at": 0}

    def has_levelled_off():
        ticks = sum(map(int, Path(f"/proc/{run.process.pid}/stat").read_text().rsplit(")")[-1].split()[11:13]))
        if run.gauge.peak > last["peak"] or ticks > last["ticks"] + 30:
            last.update(peak=run.gauge.peak, ticks=ticks, at=time.monotonic())
        return time.monotonic() > last["at"] + 3

    run.until(has_levelled_off, "its memory to level off", 60)


def start_with_unread_output(db, pipeline, cleanup):
    """Its sink prints to a pipe that no one reads."""
    pipeline.sinks = [{"type": "print"}]
    pipeline.catch_up()
    insert(db, 0, 100_000)
    insert_large_rows(db, 25)
    pipe = pipeline.file.with_suffix(f".{len(pipeline.runs)}.out")
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    cleanup.callback(os.close, reader)
    run = start_capped(pipeline)
    run.until(lambda: select.select([reader], [], [], 0)[0], "the first row", 30)
    await_level_memory(run)
    return run


@pytest.mark.parametrize("db", ["postgres", heavy("mysql")], indirect=True)
def test_large_rows_wait_for_a_stalled_sink_within_memory(db, pipeline, cleanup):
    assert_within_memory(pipeline, start_with_unread_output(db, pipeline, cleanup).gauge)


@pytest.mark.heavy
def test_a_signal_ends_a_run_whose_large_rows_wait_for_a_stalled_sink(db, pipeline, cleanup):
    run = start_with_unread_output(db, pipeline, cleanup)
    run.process.send_signal(signal.SIGTERM)
    # Kubernetes waits for 30 s.
    run.until(lambda: run.process.poll() is not None, "it to end", 28)
    assert run.wait() in (0, 1), run.log


@pytest.mark.heavy
def test_large_rows_arrive_within_memory_after_s3_has_stalled(db, pipeline, rest, cleanup):
    proxy = cleanup.enter_context(Proxy(rest.s3.port))
    pipeline.use_rest_catalog(rest)
    pipeline.sinks[0]["catalog.properties.s3.endpoint"] = f"http://127.0.0.1:{proxy.port}"
    pipeline.catch_up()
    insert(db, 0, 1)
    proxy.stalls = lambda request: request.startswith((b"PUT", b"POST"))
    run = start_capped(pipeline)
    run.until(lambda: not proxy.flowing.is_set(), "the sink to stall", 30)
    insert_large_rows(db, 30)
    await_level_memory(run)
    assert_within_memory(pipeline, run.gauge)
    proxy.stalls = lambda request: False
    proxy.flowing.set()
    run.until(lambda: ids(pipeline) == list(range(30)), "every row", 120)
    run.stop()
    assert_within_memory(pipeline, run.gauge)


@pytest.mark.heavy
@pytest.mark.parametrize("db", ["postgres", "mysql"], indirect=True)
def test_large_rows_are_copied_within_memory(db, pipeline):
    for key in range(25):
        insert(db, key, 20 * MB)
    catch_up_within_memory(pipeline)
    assert ids(pipeline) == list(range(25))


@pytest.mark.parametrize("db", ["postgres", "mysql"], indirect=True)
@pytest.mark.parametrize("way", ["snapshot", "log"])
def test_a_value_of_50_mb_is_delivered_within_memory(db, pipeline, way):
    if way == "log":
        pipeline.catch_up()
    pipeline.settings["memory"] = "420MB"
    insert(db, 1, 50 * MB)
    catch_up_within_memory(pipeline)
    assert lengths(pipeline) == [(50 * MB, 0)]


@pytest.mark.parametrize("way", ["snapshot", "log"])
@pytest.mark.parametrize(
    ("db", "a", "b"), [("postgres", 90, 0), heavy("postgres", 45, 45), heavy("mysql", 25, 25)], indirect=["db"]
)
def test_a_row_over_an_eighth_of_memory_is_refused_until_there_is_more(db, pipeline, way, a, b):
    if way == "log":
        pipeline.catch_up()
    insert(db, 1, a * MB, b * MB)
    log = catch_up_within_memory(pipeline, code=1).log
    assert f"{db.namespace}.t" in log and "pipeline.memory" in log and "trying again" not in log
    pipeline.settings["memory"] = "1024MB"
    catch_up_within_memory(pipeline)
    assert lengths(pipeline) == [(a * MB, b * MB)]


def test_a_row_that_is_larger_than_memory_itself_is_refused_without_being_held(db, pipeline):
    pipeline.catch_up()
    insert(db, 1, 350 * MB)
    log = catch_up_within_memory(pipeline, code=1).log
    assert f"{db.namespace}.t" in log and "pipeline.memory" in log


def test_rows_that_an_expression_makes_large_are_computed_within_memory(db, pipeline):
    db.execute(db.fill("t", "n, repeat('a', 1000), repeat('b', 2000)", 300))
    projection = "id, CHAR_LENGTH(REPLACE(a, 'a', b)) AS n"
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.t", "projection": projection}
    catch_up_within_memory(pipeline)
    assert [row["n"] for row in pipeline.iceberg_rows("t")] == [2_000_000] * 300


def test_pyiceberg_reads_a_value_of_101_mb(db, pipeline):
    pipeline.settings["memory"] = "1024MB"
    insert(db, 1, 101 * MB)
    pipeline.catch_up()
    assert lengths(pipeline) == [(101 * MB, 0)]


def test_statistics_of_long_values_are_short_and_hide_no_row(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, s text, b bytea)")
    long = 100_000
    values = [("a" * long, b"\0" * long), ("m", b"m"), ("é" * long, b"z" * long), ("\U0010ffff" * long, b"\xff" * long)]
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0]["sink.compaction.commit.interval"] = 2
    # In a snapshot, and then through the log and a compaction.
    for first, last in (0, 3), (3, 4):
        with db.connect() as connection:
            for key in range(first, last):
                connection.execute("INSERT INTO t VALUES (%s, %s, %s)", (key, *values[key]))
        pipeline.catch_up()
        table = pipeline.iceberg("t")
        for task in table.scan().plan_files():
            footer = pyarrow.parquet.read_metadata(Path(task.file.file_path.removeprefix("file://")))
            # No short bound lies above the very last values.
            assert footer.serialized_size < 10_000 or last == 4
        for key, row in enumerate(values[:last]):
            for column, value in zip("sb", row, strict=True):
                assert table.scan(EqualTo(column, value), ("id",)).to_arrow().to_pylist() == [{"id": key}]
