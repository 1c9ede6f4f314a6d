"""The file's own functions, and the aggregates that hold more than a number. No server is involved."""

import json
import random
import shutil
import statistics
import subprocess

import pytest

from servers import ROOT, TOOLS
from support.pipeline import command, final_rows

# The argument's column is the result's too, once `body` has worked on the BIGINT at $at.
MODULE = """
(module {imports}
  (memory (export "memory") 1)
  (func (export "allocate") (param i32) (result i32) (i32.const 0))
  (func (export "f") (param $rows i32) (param $address i32) (result i32) (local $at i32)
    (local.set $at (local.get $rows))
    (loop $next
      {body}
      (local.set $at (i32.add (local.get $at) (i32.const 8)))
      (br_if $next (i32.lt_u (local.get $at) (i32.mul (local.get $rows) (i32.const 9)))))
    (local.get $address)))
"""
DOUBLE = "(i64.store (local.get $at) (i64.mul (i64.load (local.get $at)) (i64.const 2)))"
FUNCTION = {"name": "f", "arguments": "n BIGINT", "returns": "BIGINT", "wasm": "f.wasm"}


def file_of(folder, columns, records, table=None, **blocks):
    (folder / "rows").write_text("".join(json.dumps(record) + "\n" for record in records))
    source = {"type": "file", "tables": [{"name": "t", "path": "rows", "columns": columns, **(table or {})}]}
    return json.dumps({"source": source, **blocks, "sink": {"type": "print"}})


def changes(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def calling(folder, body, imports=""):
    (folder / "f.wasm").write_text(MODULE.format(body=body, imports=imports))
    blocks = {
        "function": [FUNCTION, {"name": "next", "arguments": "n BIGINT", "expression": "f(n) + 1"}],
        "transform": {"source-table": "t", "projection": "NEXT(n) AS n"},
        "pipeline": {"on-error": "dead-letter", "dead-letter-table": "dead"},
    }
    return file_of(folder, "n INT", [{"n": 1}, {"n": None}, {"n": 13}, {"n": 4}], **blocks)


@pytest.mark.parametrize(
    "misdeed",
    [
        "unreachable",
        "(loop $always (br $always))",
        "(drop (memory.grow (i32.const 2000))) (drop (i32.load (i32.const 100000000)))",
    ],
    ids=["trap", "time", "memory"],
)
def test_a_row_on_which_a_module_fails_fails_alone(check, tmp_path, misdeed):
    body = f"(if (i64.eq (i64.load (local.get $at)) (i64.const 13)) (then {misdeed})) {DOUBLE}"
    found = changes(check(calling(tmp_path, body), name="run"))
    assert [change["after"]["n"] for change in found if change["table"] == "t"] == [3, None, 9]
    assert len(final_rows(found, "dead")) == 1


def test_a_module_that_imports_anything_is_refused(check, tmp_path):
    result = check(calling(tmp_path, DOUBLE, '(import "wasi_snapshot_preview1" "sched_yield" (func (result i32)))'))
    assert result.returncode == 2
    assert "import" in result.stdout + result.stderr


def test_a_module_that_is_missing_is_the_only_error(check, tmp_path):
    transform = {"source-table": "t", "projection": "f(n) + 1 AS n"}
    result = check(file_of(tmp_path, "n BIGINT", [], function=FUNCTION, transform=transform))
    assert (result.returncode, (result.stdout + result.stderr).count("error:")) == (2, 1)


def test_a_changed_function_is_an_edit_of_the_window_that_calls_it(topics, new_pipeline):
    topics.declare("t", "n INT")
    pipeline = new_pipeline(topics, "iceberg")
    pipeline.rules["function"] = {"name": "net", "arguments": "n INT", "expression": "n - 1"}
    pipeline.rules["window"] = {"name": "w", "source-table": "t", "type": "global", "aggregate": "SUM(net(n)) AS n"}
    topics.send("t", {"n": 10}, {"n": 20})
    pipeline.catch_up()
    pipeline.rules["function"]["expression"] = "n - 2"
    assert "--on-edit copy" in pipeline.refusal()
    pipeline.catch_up("--on-edit", "copy")
    assert pipeline.iceberg_table("default", "w") == [{"n": 26}]


@pytest.mark.parametrize(
    ("function", "call", "words"),
    [
        ({"name": "trim", "arguments": "n INT", "expression": "n"}, "n", "there is a function trim already"),
        ({"name": "f", "arguments": "r ROW<a INT>", "expression": "r.a"}, "f(ROW(n))", "has no field `a`"),
        ({"name": "f", "arguments": "s STRING", "expression": "s = s"}, "f(UPPER(UUID()))", "is given UUID()"),
        ([], "MAP['a', n]", "write MAP('a', x"),
        ([], "CAST(n AS ROW<a INT>)", "no CAST to a ROW"),
    ],
)
def test_a_call_that_would_not_do_what_it_says_is_refused(check, tmp_path, function, call, words):
    transform = {"source-table": "t", "projection": f"{call} AS m"}
    result = check(file_of(tmp_path, "n INT", [], function=function, transform=transform))
    assert words in result.stdout + result.stderr


@pytest.mark.heavy
def test_the_example_in_rust_builds_and_runs(tmp_path):
    folder = shutil.copytree(ROOT / "examples/function", tmp_path / "example")
    build = ["--edition", "2024", "--crate-type", "cdylib", "-O", "--target", "wasm32-unknown-unknown", "luhn.rs"]
    subprocess.run([TOOLS / "conda/wasm/bin/rustc", *build], cwd=folder, check=True)
    (folder / "payments.jsonl").write_text('{"card": "79927398713"}\n{"card": "79927398710"}\n{"card": null}\n')
    assert [change["after"]["is_valid"] for change in changes(command("run", folder / "cards.yaml"))] == [
        True,
        False,
        None,
    ]


@pytest.mark.parametrize("seed", range(3))
def test_aggregates_equal_a_recount_after_updates_and_deletes(check, tmp_path, seed):
    choose, rows, records = random.Random(seed), {}, []
    for _ in range(2000):
        id = choose.randrange(150)
        old = rows.pop(id, None)
        if choose.random() < 0.7:
            rows[id] = {
                "id": id,
                "g": choose.randrange(4),
                "n": choose.choice([None, choose.randrange(1, 10**6) * 1000 + id]),
            }
        if old or id in rows:
            records.append({"op": "c" if not old else "u" if id in rows else "d", "before": old, "after": rows.get(id)})
    calls = "MAX_BY(id, n) AS top, MIN_BY(id, n) AS bottom, ARRAY_AGG(id ORDER BY id DESC) AS ids, STDDEV(n) AS spread"
    calls += ", LISTAGG(DISTINCT CAST(id % 5 AS STRING), '-') AS digits, APPROX_PERCENTILE(n, 0.5) AS median"
    window = {"name": "w", "source-table": "t", "type": "global", "group-by": "g", "aggregate": calls}
    table = {"format": "debezium-json", "primary-keys": "id"}
    found = final_rows(
        changes(check(file_of(tmp_path, "id INT, g INT, n BIGINT", records, table, window=window), name="run")), "w"
    )

    assert len(found) == 4
    for result in found:
        ids = sorted((id for id, row in rows.items() if row["g"] == result["g"]), reverse=True)
        numbers = [rows[id]["n"] for id in ids if rows[id]["n"]]
        assert (result["top"], result["bottom"]) == (max(numbers) % 1000, min(numbers) % 1000)
        assert result["ids"] == ids
        assert result["digits"] == "-".join(sorted({str(id % 5) for id in ids}))
        assert result["spread"] == pytest.approx(statistics.stdev(numbers), rel=1e-12)
        assert result["median"] == pytest.approx(statistics.median_low(numbers), rel=1 / 512)


@pytest.mark.parametrize(
    ("shape", "starts"),
    [
        ({"size": "1d", "offset": "6h"}, ["2026-02-28 06", "2026-03-01 06", "2026-03-02 06"]),
        ({"size": "1w"}, ["2026-02-23 00", "2026-03-02 00"]),
        ({"size": "1 month"}, ["2026-02-01 00", "2026-03-01 00"]),
    ],
)
def test_windows_follow_the_calendar(check, tmp_path, shape, starts):
    records = [{"at": at} for at in ["2026-02-28 23:59:59", "2026-03-01 06:00:00", "2026-03-02 06:00:00"]]
    window = {"name": "w", "source-table": "t", "type": "tumble", "aggregate": "COUNT(*) AS n", **shape}
    text = file_of(tmp_path, "at TIMESTAMP", records, window=window, watermark={"source-table": "t", "column": "at"})
    assert [change["after"]["window_start"][:13] for change in changes(check(text, name="run"))] == starts
