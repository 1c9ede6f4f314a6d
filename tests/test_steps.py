"""What the steps refuse, and what they forget. No server is involved."""

import itertools
import json

import pytest

from support.topics import at

WATERMARK = {"source-table": "t, u", "column": "at"}
JOIN = {"name": "j", "left": "t", "right": "u", "key": "id"}
PATTERN = {"name": "j", "source-table": "t", "match": "A B", "define": {"A": "n > 0"}, "measures": "A.n AS n"}
TRAILING = {"name": "j", "source-table": "t", "type": "trailing", "size": "1m", "aggregate": "COUNT(*) AS c"}
KEYED = {"primary-keys": "id"}


def file_of(folder, blocks, table=None, t=(), u=()):
    """Each row is an id, a number and a minute."""
    tables = []
    for name, rows in ("t", t), ("u", u):
        lines = [json.dumps({"id": id, "n": n, "at": at(minute)}) + "\n" for id, n, minute in rows]
        (folder / name).write_text("".join(lines))
        tables.append({"name": name, "path": name, "columns": "id INT, n INT, at TIMESTAMP", **(table or {})})
    return json.dumps({"source": {"type": "file", "tables": tables}, **blocks, "sink": {"type": "print"}})


def results(result, column):
    assert result.returncode == 0, result.stderr
    changes = map(json.loads, result.stdout.splitlines())
    return [(change["op"], change["after"][column]) for change in changes if change["table"] == "j"]


@pytest.mark.parametrize(
    ("blocks", "table", "words"),
    [
        ({"join": JOIN}, None, "keeps every row of t, which has no key"),
        ({"join": JOIN | {"right": "t"}}, None, "as in `t AS a`"),
        ({"join": JOIN | {"ttl": "1h", "as-of": "arrival"}}, None, "different kinds of join"),
        ({"join": JOIN | {"type": "full", "after": "1m"}}, None, "only a table join can be `full`"),
        ({"join": JOIN | {"on": "t.at < LOCALTIMESTAMP"}}, KEYED, "must always match or never"),
        ({"join": JOIN | {"key": "n", "as-of": "arrival"}}, KEYED, "`key` is not that table's key"),
        ({"join": JOIN, "window": TRAILING | {"name": "w", "source-table": "j"}}, None, "j has none"),
        ({"pattern": PATTERN}, KEYED, "has updates or deletes"),
        ({"pattern": PATTERN | {"match": "A B+"}}, None, "end it with a variable"),
        ({"pattern": PATTERN | {"define": {"C": "n > 0"}}}, None, "a variable `C` that `match` lacks"),
        ({"pattern": PATTERN | {"measures": "SUM(A.n + B.n) AS n"}}, None, "rows of several variables"),
        ({"pattern": PATTERN | {"define": {"B": "n > PREV(n)"}}}, None, "write LAST(price, 1)"),
        ({"window": TRAILING | {"rows": 3}}, None, "has no `size`"),
        ({"deduplicate": {"name": "j", "source-table": "t", "key": "n"}}, KEYED, "no order to go by"),
    ],
)
def test_a_step_that_could_not_do_what_it_says_is_refused(check, tmp_path, blocks, table, words):
    result = check(file_of(tmp_path, blocks, table), "--strict")
    assert (result.returncode != 0, words in result.stdout + result.stderr) == (True, True), result.stdout


def test_a_key_comes_again_after_its_ttl(check, tmp_path):
    blocks = {"watermark": WATERMARK | {"source-table": "t"}}
    blocks["deduplicate"] = {"name": "j", "source-table": "t", "key": "id", "ttl": "5m"}
    text = file_of(tmp_path, blocks, t=[(1, 1, 0), (1, 2, 5), (2, 3, 6), (1, 4, 7)])
    assert results(check(text, name="run"), "n") == [("c", 1), ("c", 3), ("c", 4)]


def test_a_join_with_a_ttl_forgets_rows_and_keeps_their_results(check, tmp_path):
    blocks = {"watermark": WATERMARK, "join": JOIN | {"ttl": "5m", "projection": "t.n * 10 + u.n AS n"}}
    text = file_of(tmp_path, blocks, t=[(1, 1, 0), (2, 2, 20)], u=[(1, 1, 1), (2, 2, 20), (1, 3, 21)])
    assert results(check(text, name="run"), "n") == [("c", 11), ("c", 22)]


def test_a_pair_for_which_the_condition_fails_stops_the_run(check, tmp_path):
    text = file_of(tmp_path, {"join": JOIN | {"on": "1 / u.n > 0"}}, KEYED, t=[(1, 1, 0)], u=[(1, 0, 0)])
    result = check(text, name="run")
    assert (result.returncode, "table j, column on, at join j" in result.stderr) == (1, True), result.stderr


def changes_file(folder, name, columns, changes, **keys):
    """Each change is an old row and a new one."""
    ops = {(False, True): "c", (True, True): "u", (True, False): "d"}
    records = [{"op": ops[bool(old), bool(new)], "before": old, "after": new} for old, new in changes]
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"name": name, "path": name, "columns": columns, "format": "debezium-json", **keys}


def changes_of(check, tables, blocks):
    text = json.dumps({"source": {"type": "file", "tables": tables}, **blocks, "sink": {"type": "print"}})
    result = check(text, name="run")
    assert result.returncode == 0, result.stderr
    changes = map(json.loads, result.stdout.splitlines())
    return [(each["op"], each.get("after") or each["before"]) for each in changes if each["table"] == "j"]


@pytest.mark.parametrize("delay", ["0s", "30m"])
def test_each_row_that_is_past_the_ttl_of_the_one_before_is_kept(check, tmp_path, delay):
    blocks = {"watermark": WATERMARK | {"source-table": "t", "delay": delay}}
    blocks["deduplicate"] = {"name": "j", "source-table": "t", "key": "id", "ttl": "1m"}
    text = file_of(tmp_path, blocks, t=[(1, 1, 0), (1, 2, 10), (1, 3, 11), (1, 4, 20)])
    assert results(check(text, name="run"), "n") == [("c", 1), ("c", 2), ("c", 4)]


def test_first_and_last_values_of_one_time_go_by_arrival(check, tmp_path):
    window = TRAILING | {"rows": 2, "aggregate": "FIRST_VALUE(n) AS f, LAST_VALUE(n) AS l"}
    del window["size"]
    result = check(file_of(tmp_path, {"window": window}, t=[(1, n, 0) for n in (5, 3, 9, 1)]), name="run")
    assert [value for column in "fl" for _, value in results(result, column)] == [5, 5, 3, 9, 5, 3, 9, 1]


def test_a_left_row_that_expires_during_the_load_goes_out_unmatched(check, tmp_path):
    blocks = {"watermark": WATERMARK, "join": JOIN | {"type": "left", "ttl": "5m", "projection": "t.id, u.n"}}
    text = file_of(tmp_path, blocks, KEYED, t=[(-1, 0, 0), (1, 0, 50)], u=[(id, 7, id // 200) for id in range(9000)])
    assert ("c", -1) in results(check(text, name="run"), "id")


@pytest.mark.parametrize("bands_between", [0, 1500])
def test_a_row_that_moves_to_another_match_keeps_its_result(check, tmp_path, bands_between):
    bands = [{"g": 1, "lo": lo, "hi": lo + 9} for lo in [0, *range(100, 100 + bands_between), 10]]
    low, high = {"id": 1, "g": 1, "v": 5}, {"id": 1, "g": 1, "v": 15}
    tables = [
        changes_file(tmp_path, "u", "g INT, lo INT, hi INT", [(None, band) for band in bands]),
        changes_file(tmp_path, "t", "id INT, g INT, v INT", [(None, high), (high, low), (low, high)], **KEYED),
    ]
    join = JOIN | {"key": "g", "on": "v BETWEEN lo AND hi", "projection": "id, lo"} | KEYED
    changes = changes_of(check, tables, {"join": join})
    assert all(op != next_op for (op, _), (next_op, _) in itertools.pairwise(changes)), changes
    assert changes[-1] == ("c", {"id": 1, "lo": 10})


def test_a_delete_takes_back_the_result_of_its_own_key(check, tmp_path):
    euros, dollars = {"id": 1, "amount": 10}, {"id": 2, "amount": 10}
    tables = [
        changes_file(
            tmp_path, "u", "id INT, rate INT", [(None, {"id": id, "rate": 10 * id}) for id in (1, 2)], **KEYED
        ),
        changes_file(tmp_path, "t", "id INT, amount INT", [(None, euros), (None, dollars), (dollars, None)]),
    ]
    changes = changes_of(check, tables, {"join": JOIN | {"as-of": "arrival", "projection": "amount, rate"}})
    assert sum(row["rate"] * (1 if op == "c" else -1) for op, row in changes) == 10


def test_no_row_of_a_snapshot_is_late_after_a_top(check, tmp_path):
    rows = [{"op": "r", "after": {"id": id, "at": at(id)}} for id in range(4)]
    (tmp_path / "t").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = {"name": "t", "path": "t", "columns": "id INT, at TIMESTAMP", "format": "debezium-json"} | KEYED
    blocks = {
        "watermark": WATERMARK | {"source-table": "t"},
        "deduplicate": {"name": "d", "source-table": "t", "key": "id"},
        "window": TRAILING | {"type": "tumble", "source-table": "d"},
    }
    assert [row["c"] for _, row in changes_of(check, [table], blocks)] == [1, 1, 1, 1]
