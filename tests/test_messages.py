"""What a newcomer is told is true, and leads on."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios

import pytest
import yaml

from servers import wait_for
from support.pipeline import BINARY, command
from support.ways_on import error_in

FILE = """
source:
  type: file
  tables: [{name: t, path: t.jsonl, columns: "card STRING, amount INT"}]
window: {name: w, source-table: t, type: global, group-by: card, aggregate: "SUM(amount) AS total", having: total > 5}
sink: {type: iceberg, catalog.properties.warehouse: ./warehouse}
"""


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("total > 5", "COUNT(*) > 5", "name it in a window's `aggregate`"),
        ("total > 5", '"TANH(total) > 5"', "expressions.md lists the functions"),
        ("total > 5", "LENGTH(card) > 5", "write CHAR_LENGTH(text)"),
        ("total > 5", "RUOND(total) > 5", "did you mean `ROUND`?"),
        ("  type: file\n  tables", "- type: file\n  tables", "add `name: shop`"),
        ("./warehouse", "hdfs://lake/warehouse", "or s3://BUCKET/PREFIX"),
    ],
)
def test_a_mistake_gets_advice_that_fits_it(check, old, new, advice):
    result = check(FILE.replace(old, new))
    assert (result.returncode, advice in result.stdout, "[invalid-file]\n" in result.stdout) == (2, True, True)


def test_a_fixture_passes_over_an_events_other_fields_but_not_a_misspelt_column(tmp_path):
    (tmp_path / "spend.yaml").write_text(FILE)

    def test(row):
        given, expect = {"table": "t", "insert": [row]}, {"table": "w", "rows": [{"total": 7}]}
        (tmp_path / "test.yaml").write_text(yaml.dump({"pipeline": "spend.yaml", "given": [given], "expect": [expect]}))
        return command("test", tmp_path / "test.yaml")

    assert test({"card": "A", "amount": 7, "trace": {"id": 1}}).returncode == 0
    assert "did you mean `amount`?" in test({"card": "A", "amuont": 7}).stdout


def test_two_databases_with_one_table_name_share_a_catalog_through_the_advised_route(new_database, new_pipeline):
    pipelines = []
    for number, db in enumerate([new_database(), new_database()]):
        db.execute(
            "CREATE TABLE public.customer (id int PRIMARY KEY)", f"INSERT INTO public.customer VALUES ({number})"
        )
        pipelines.append(new_pipeline(db, "iceberg"))
        pipelines[-1].source["tables"] = f"{db.name}.public.customer"
    first, second = pipelines
    first.catch_up()
    error = error_in(second.refusal())
    assert ("[destination-taken]" in error, "drop" in error) == (True, False)
    second.rules |= yaml.safe_load(re.search(r"`(route: .*?)`", error)[1])
    second.catch_up()
    assert first.iceberg_table("public", "customer") == [{"id": 0}]
    assert second.iceberg_table(second.name, "customer") == [{"id": 1}]


def test_the_log_says_how_a_schema_has_changed(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a int, b int)", "INSERT INTO t VALUES (1)")
    pipeline = new_pipeline(db, "iceberg")
    assert not re.search(r"\b1 (rows|tables|changes)", pipeline.catch_up().log)
    db.execute("ALTER TABLE t ADD c text, DROP a", "ALTER TABLE t RENAME b TO d", "INSERT INTO t VALUES (2)")
    log = pipeline.catch_up().log
    for words in "column c STRING is added", "column a is dropped", "column b is renamed to d":
        assert words in log


@pytest.mark.heavy
def test_a_slot_that_was_idle_for_too_long_is_lost_for_that_reason(new_database, new_pipeline):
    db = new_database("postgres-18", {"idle_replication_slot_timeout": "1s"})
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    pipeline = new_pipeline(db, "print")
    pipeline.catch_up()
    wait_for(lambda: db.execute("CHECKPOINT") or db.slot("invalidation_reason"), "the slot to be lost")
    for text in pipeline.refusal(), pipeline.command("status").stdout:
        assert ("idle_replication_slot_timeout" in text, "max_slot_wal_keep_size" in text) == (True, False)


def test_verify_says_what_it_waits_for(db, new_pipeline, cleanup):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", db.fill("t", "n", 10))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings["checkpoint.interval"] = "1h"
    pipeline.catch_up()
    pipeline.start().until_started()
    db.execute("INSERT INTO t VALUES (11)")
    verify = cleanup.enter_context(
        subprocess.Popen([BINARY, "verify", pipeline.file], stderr=subprocess.PIPE, text=True)
    )
    cleanup.callback(verify.kill)
    assert "waiting for the pipeline to deliver" in verify.stderr.readline()


def test_progress_bars_have_whole_names_and_a_total(db, new_pipeline, cleanup):
    tables = [f"a_table_with_a_name_that_is_rather_long_{number}" for number in range(12)]
    for table in tables:
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY)", db.fill(table, "n", 20_000), f"ANALYZE {table}")
    pipeline = new_pipeline(db, "iceberg", chunk=10)
    screen, terminal = pty.openpty()
    cleanup.callback(os.close, screen)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 160, 0, 0))
    environment = os.environ | {"TERM": "xterm"}
    run = cleanup.enter_context(subprocess.Popen([BINARY, "run", pipeline.write()], stderr=terminal, env=environment))
    cleanup.callback(run.kill)
    os.close(terminal)

    shown = ""
    for bar in r"all tables .*[1-9]\d*/240,000.* left", rf"{db.name}\.{tables[0][:-1]}\d+ .*/20,000":
        while not re.search(bar, shown):
            assert "streaming:" not in shown, bar
            shown += os.read(screen, 65536).decode(errors="replace")
    assert " 0s left" not in shown
