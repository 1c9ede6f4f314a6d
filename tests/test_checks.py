"""What CI and editors get: offline checks, `--against`, fixtures and the file source. No server is involved."""

import json
import re
import subprocess

import jsonschema
import pytest
import yaml

from servers import ROOT
from support.pipeline import command
from warehouse import read_rows

SOURCE = "source:\n  {type: postgres, hostname: db, username: cdc, tables: 'shop.public.orders, shop.public.items'}\n"
RULES = """\
transform:
  - source-table: public.orders
    projection: id, UPPER(card) AS card, amount, at
    filter: amount > 0
watermark:
  - {source-table: public.orders, column: at, delay: 5s}
window:
  - name: per_card
    source-table: public.orders
    type: tumble
    size: 10m
    group-by: card
    aggregate: SUM(amount) AS total
route:
  - {source-table: public.items, sink-table: shop.items}
sink:
  - {type: kafka, properties.bootstrap.servers: 'localhost:9092'}
"""
FILE = SOURCE + RULES


@pytest.fixture(autouse=True)
def schema_file(tmp_path):
    def table(name, **types):
        return {"id": ["public", name], "key": ["id"], "columns": [{"name": n, "type": t} for n, t in types.items()]}

    tables = [table("orders", id="INT NOT NULL", card="STRING", amount="INT", at="TIMESTAMP"), table("items", id="INT")]
    (tmp_path / "orders.schema.json").write_text(json.dumps({"version": 1, "patterns": [], "tables": tables}))


@pytest.mark.parametrize(
    ("old", "new", "place", "words"),
    [
        ("UPPER(card)", "UPPER(crad)", "5:27", "did you mean `card`?"),
        ("UPPER(card)", "UPER(card)", "5:21", "did you mean `UPPER`?"),
        ("amount > 0", "card > 0", "6:13", "STRING does not go with INT"),
        ("id, UPPER", "UPPER", "4:5", "leaves out key column `id`"),
        ("- source-table: public.orders", "- source-table: public.ordres", "4:19", "did you mean `public.orders`?"),
        ("column: at", "column: amount", "8:43", "TO_TIMESTAMP_LTZ(amount, 3)"),
        ("{source-table: public.orders,", "{source-table: public.items,", "11:5", "public.orders has none"),
        ("size: 10m", "size: 600", "13:11", "a whole number and a unit"),
        ("size: 10m", "gap: 10m", "13:5", "a tumble window has no `gap`"),
        ("tumble", "hop\n    slide: 1h", "13:5", "some rows would be in no window"),
        ("SUM(amount)", "SUM(card)", "15:16", "SUM needs a number"),
        ("SUM(amount)", "MEDIAN(amount)", "15:16", "unknown aggregate"),
        ("AS total", "AS card", "14:15", "two columns named card"),
        ("name: per_card", "name: public.items", "10:11", "two tables named public.items"),
        ("{source-table: public.items", "{source-table: PUBLIC.items", "17:20", "applies to no table"),
        ("shop.items", "shop.<>", "17:", "add `replace-symbol: <>`"),
        ("{type: kafka", "{tables: shop.items, type: kafka", "19:6", "no sink takes table per_card"),
        ("route:", "pipeline: {on-error: dead-letter}\nroute:", "16:11", "needs `dead-letter-table`"),
    ],
)
def test_a_mistake_in_a_rule_gets_its_place_and_a_way_to_fix_it(check, old, new, place, words):
    assert check(FILE, "--strict").stdout == "orders.yaml: ok\n"
    result = check(FILE.replace(old, new))
    assert (result.returncode, f"orders.yaml:{place}" in result.stdout, words in result.stdout) == (2, True, True), (
        result.stdout
    )
    [report] = json.loads(check(FILE.replace(old, new), "--format", "json").stdout)["files"]
    assert all(problem["fix"] and problem["line"] for problem in report["problems"])


def test_problems_of_several_blocks_come_at_once_also_for_github(check):
    text = (
        FILE.replace("UPPER(card)", "UPPER(crad)").replace("size:", "sise:").replace("public.items, s", "public.x, s")
    )
    lines = check(text, "--format", "github").stdout.splitlines()
    assert all(line.startswith("::error file=orders.yaml,line=") for line in lines)
    assert {5, 13, 17} <= {int(re.search(r"line=(\d+)", line)[1]) for line in lines}


def test_a_warning_fails_strict_until_it_is_acknowledged(check):
    text = FILE.replace("amount > 0", "card LIKE '^C.*'")
    assert (check(text).returncode, check(text, "--strict").returncode) == (0, 2)
    assert "[flink-like]" in check(text).stdout
    assert check(text + "pipeline: {acknowledge: [flink-like]}", "--strict").stdout == "orders.yaml: ok\n"
    assert "did you mean `flink-like`?" in check(text + "pipeline: {acknowledge: flink-lik}").stdout


@pytest.mark.parametrize(
    ("old", "new", "copies", "resets"),
    [
        ("UPPER(card) AS", "upper( `card` )", [], []),
        ("delay: 5s", "delay: 1m", [], []),
        ("hostname: db", "hostname: db, password: new", [], []),
        ("public.items'", "public.items, shop.public.more'", [], []),
        ("amount > 0", "amount > 1", ["public.orders"], ["per_card"]),
        ("size: 10m", "size: 5m", ["public.orders"], ["per_card"]),
        ("shop.items", "shop.things", ["public.items"], []),
        (
            "sink:\n",
            "sink:\n  - {type: iceberg, catalog.properties.warehouse: w, tables: shop.items}\n",
            ["public.items"],
            [],
        ),
        ("route:", "pipeline: {name: other}\nroute:", ["public.items", "public.orders"], ["per_card"]),
    ],
)
def test_each_edit_is_safe_or_names_what_it_costs(check, tmp_path, old, new, copies, resets):
    (tmp_path / "old.yaml").write_text(FILE)
    result = check(FILE.replace(old, new), "--against", "old.yaml", "--strict", "--format", "json")
    [edit] = json.loads(result.stdout)["files"][0]["edits"]
    assert (edit["safe"], edit["copies"], edit["resets"], result.returncode) == (
        not copies,
        copies,
        resets,
        2 * bool(copies),
    )


def test_another_time_zone_is_not_called_safe_for_a_file_with_rules(check, tmp_path):
    old = FILE.replace("route:", "pipeline: {local-time-zone: UTC}\nroute:")
    (tmp_path / "old.yaml").write_text(old)
    result = check(old.replace("UTC", "Asia/Tokyo"), "--against", "old.yaml", "--strict")
    assert (result.returncode, "edits each rule that computes with a timestamp" in result.stdout) == (2, True)


def test_a_failing_fixture_shows_a_diff_and_a_wrong_one_its_mistake(check, tmp_path):
    check(FILE)
    fixture = """\
pipeline: orders.yaml
given:
  - table: public.orders
    insert: [{id: 1, card: a, amount: 5, at: 2026-01-01 10:00}, {id: 2, card: b, amount: 1, at: 2026-01-01 10:01}]
  - {update: {amount: 7}, where: {id: 1}}
  - {alter-column: amount BIGINT}
  - {rename-column: card, to: number}
  - {delete: {id: 2}}
expect:
  - {table: per_card, rows: [{card: A, total: 7}]}
"""

    def run(old="", new=""):
        (tmp_path / "fixture.yaml").write_text(fixture.replace(old, new))
        result = command("test", "fixture.yaml", cwd=tmp_path)
        return result.returncode, result.stdout

    assert run() == (0, "fixture.yaml: ok\n1 passed, 0 failed\n")
    diff = "fixture.yaml:10:6: error: per_card has other rows (- expected, + found) [check-failed]\n"
    diff += "  - {card: A, total: 8}\n  + {card: A, total: 7}\n"
    assert run("total: 7", "total: 8") == (1, diff + "fixture.yaml: failed\n0 passed, 1 failed\n")
    for old, new, code, words in [
        ("total: 7", "totl: 7", 2, "did you mean `total`?"),
        ("table: per_card", "table: percard", 2, "did you mean `per_card`?"),
        ("where: {id: 1}", "where: {id: 9}", 2, "no row of public.orders has these values"),
        ("amount: 5", "amount: five", 1, "column amount, at line 4 of the fixture"),
        ("{alter-column: amount BIGINT}", "{drop-column: amount}", 1, "unknown column `amount`"),
        ("expect:\n  - {table: per_card, rows: [{card: A, total: 7}]}", "expect-error: overflow", 1, "did not stop"),
    ]:
        found, output = run(old, new)
        assert (found, words in output) == (code, True), output


def test_a_file_source_reads_lines_as_people_save_them_and_keeps_no_state(check, tmp_path):
    text = "source: {type: file, tables: [{name: t, path: t.jsonl, columns: 'id INT, v DECIMAL(4, 1)'}]}\n"
    text += "sink: {type: iceberg, catalog.properties.warehouse: w}"
    for lines in '{"id":1,"v":2.5}\n{"id":2}\n', '\ufeff{"ID": "1", "v": "2.50"}\r\n\r\n {"id": 2, "v": null, "x": 1}':
        (tmp_path / "t.jsonl").write_text(lines, newline="")
        assert check(text, name="run").returncode == 0
        assert read_rows(tmp_path / "w", "default", "t") == [{"id": 1, "v": 2.5}, {"id": 2, "v": None}]
    assert not (tmp_path / ".pipeline").exists()
    (tmp_path / "t.jsonl").write_text('{"id":1}\n\n{"id":2,"v":2.55}\n')
    result = check(text, name="run")
    assert (result.returncode, "column v, at t.jsonl:3: " in result.stderr) == (1, True), result.stderr


def test_an_upsert_that_leaves_the_filter_is_deleted(check, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"id":1,"n":1}\n{"id":2,"n":1}\n{"id":1,"n":0}\n{"id":3,"n":0}')
    text = "source: {type: file, tables: [{name: t, path: t.jsonl, columns: 'id INT, n INT', primary-keys: id}]}\n"
    text += "transform: {source-table: t, filter: n > 0}\nsink: {type: iceberg, catalog.properties.warehouse: w}"
    assert check(text, name="run").returncode == 0
    assert read_rows(tmp_path / "w", "default", "t") == [{"id": 2, "n": 1}]


def test_an_update_of_a_sessions_only_row_is_no_new_first_match(check, tmp_path):
    check(FILE.replace("tumble\n    size: 10m", "session\n    gap: 10m\n    emit: first-match\n    having: total > 1"))
    given = [{"table": "public.orders", "insert": {"id": 1, "amount": 5, "at": "2026-01-01"}}]
    given.append({"update": {"amount": 6}, "where": {"id": 1}})
    expect = {"table": "per_card", "changes": [{"insert": {"total": 5}}]}
    (tmp_path / "fixture.yaml").write_text(json.dumps({"pipeline": "orders.yaml", "given": given, "expect": expect}))
    assert command("test", tmp_path / "fixture.yaml").returncode == 0


def test_every_option_of_flink_cdc_is_known_by_name(check):
    for block, keys in json.loads((ROOT / "tests/fixtures/flink-cdc-options.json").read_text()).items():
        kind = dict.fromkeys(keys, "1") | ({} if block == "pipeline" else {"type": block})
        name = {"mysql": "source", "postgres": "source", "pipeline": "pipeline"}.get(block, "sink")
        text = json.dumps({"source": {"type": "mysql"}, "sink": {"type": "print"}} | {name: kind}, indent=1)
        assert "unknown key" not in check(text).stdout, block


def test_the_examples_and_their_fixtures_are_right():
    for arguments in [
        ["validate", "--strict", *ROOT.glob("pipelines/*.yaml")],
        ["test", *ROOT.glob("pipelines/tests/*.yaml")],
    ]:
        result = command(*arguments)
        assert result.returncode == 0, result.stdout


def test_the_json_schema_is_current_takes_the_examples_and_refuses_an_unknown_key():
    schema = json.loads(command("json-schema").stdout)
    assert schema == json.loads((ROOT / "docs/pipeline.schema.json").read_text()), "run `make reference`"
    for file in ROOT.glob("pipelines/*.yaml"):
        jsonschema.validate(yaml.safe_load(file.read_text()), schema)
    jsonschema.validate(yaml.safe_load(FILE.replace("{type: kafka,", "{type: kafka, commit.interval: 1s,")), schema)
    for old, new in ("size:", "sise:"), ("hostname", "host"), ("{type: kafka,", "{type: kafka, colour: red,"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(FILE.replace(old, new)), schema)


def test_completions_complete(tmp_path):
    (tmp_path / "completions").write_text(command("completions", "bash").stdout)
    script = (
        "source completions; COMP_WORDS=(pipeline run --dr); COMP_CWORD=2; _pipeline pipeline --dr run; echo $COMPREPLY"
    )
    assert (
        subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        == "--dry-run\n"
    )
