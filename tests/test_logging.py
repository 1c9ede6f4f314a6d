"""Debug logging shows what a run does, and never a secret or a row's value."""

import re

import pytest

from support.kinds import heavy, on

MARKER = "zqmarker"
PASSWORD = "zqpassword"
DEBUG_LINE = re.compile(r"\b(debug|trace)\b", re.IGNORECASE)
# What the debug lines of each level must show, as a pattern for one line.
SHOWN = {
    "a statement": r"select .* from",
    "a commit and its timing": r"commit.*\d ?(µs|ms|s)\b",
    "why a table is copied": r"(cop(y|ied)|snapshot).*(because|since|reason)",
}


def forms(text):
    """The text as it is, in hex as in a MySQL literal, and as Rust shows its bytes."""
    return [text, text.encode().hex(), ", ".join(map(str, text.encode()))]


@pytest.fixture
def pipeline(db, new_pipeline):
    """Its keys, values and Iceberg partitions all carry the marker, and its snapshot has several ranges."""
    db.execute(
        "CREATE TABLE t (id varchar(40) PRIMARY KEY, region varchar(40), note text)",
        db.fill("t", f"CONCAT('{MARKER}-', n), CONCAT('{MARKER}-', n % 2), '{MARKER}-first'", 20),
    )
    pipeline = new_pipeline(db, "kafka", "iceberg", chunk=4)
    pipeline.sinks[1] |= {"partition.key": f"{db.namespace}.t:region", "sink.compaction.commit.interval": 2}

    # The usual passwords are words that a log may have for other reasons.
    pipeline.source |= {"username": db.name, "password": PASSWORD}
    if pipeline.source["type"] == "postgres":
        db.execute(f"CREATE ROLE {db.name} SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
    else:
        db.execute(f"ALTER USER {db.name} IDENTIFIED BY '{PASSWORD}'")
    return pipeline


def log_of_a_snapshot_and_changes(db, pipeline, *arguments):
    log = pipeline.catch_up(*arguments).log
    db.execute(
        f"INSERT INTO t VALUES ('{MARKER}-new', '{MARKER}-2', '{MARKER}-new')",
        f"UPDATE t SET note = '{MARKER}-second' WHERE region = '{MARKER}-1'",
        f"UPDATE t SET id = '{MARKER}-moved' WHERE id = '{MARKER}-4'",
        f"DELETE FROM t WHERE id = '{MARKER}-2'",
    )
    log += pipeline.catch_up(*arguments).log
    pipeline.assert_iceberg_is_current("t")
    return log


@on("postgres", "mysql")
@pytest.mark.parametrize(
    ("arguments", "rust_log"),
    [(["-v"], None), (["-vv"], None), ([], "trace")],
    ids=["-v", "-vv", "RUST_LOG"],
)
def test_debug_lines_show_the_work_and_no_secret_or_value(db, pipeline, monkeypatch, arguments, rust_log):
    monkeypatch.delenv("RUST_LOG", raising=False)
    if rust_log:
        monkeypatch.setenv("RUST_LOG", rust_log)
    lines = log_of_a_snapshot_and_changes(db, pipeline, *arguments).splitlines()

    hidden = [*forms(MARKER), *forms(PASSWORD)]
    assert [line for line in lines if any(text in line.lower() for text in hidden)] == []
    debug_lines = [line for line in lines if DEBUG_LINE.search(line)]
    for what, pattern in SHOWN.items():
        assert any(re.search(pattern, line, re.IGNORECASE) for line in debug_lines), f"no line shows {what}"


@on("postgres", heavy("mysql"))
def test_there_are_no_debug_lines_without_a_flag(db, pipeline, monkeypatch):
    monkeypatch.delenv("RUST_LOG", raising=False)
    lines = log_of_a_snapshot_and_changes(db, pipeline).splitlines()
    assert any("copied" in line for line in lines)
    assert [line for line in lines if DEBUG_LINE.search(line)] == []
