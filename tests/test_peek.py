"""`peek` shows what a sink holds."""

import json

import pytest

from support.pipeline import in_order


def peeked(pipeline, *arguments):
    """The rows of each table that is found, by its sink."""
    tables = pipeline.report("peek", *arguments)["tables"]
    return {table["sink"]: [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]] for table in tables}


@pytest.mark.parametrize("version", [2, 3])
def test_it_shows_an_iceberg_tables_current_rows_with_the_latest_first(db, new_pipeline, version):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)", db.fill("t", "n, 'old'", 30))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.sinks[0]["table.properties.format-version"] = version
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id % 2 = 0", "ALTER TABLE t ADD w int", "UPDATE t SET v = NULL, w = 7 WHERE id = 9")
    pipeline.catch_up()

    assert peeked(pipeline, "t", "-n", 1) == {"iceberg": [{"id": "9", "v": None, "w": "7"}]}
    assert len(peeked(pipeline, "t")["iceberg"]) == 10
    as_text = [{name: value and str(value) for name, value in row.items()} for row in pipeline.iceberg_rows("t")]
    assert in_order(peeked(pipeline, "t", "-n", 100)["iceberg"]) == in_order(as_text)


def test_it_follows_routes_to_each_sink_and_shows_only_masked_values(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, email text)", db.fill("t", "n, 'secret'", 20))
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.rules["transform"] = {"source-table": f"{db.name}.t", "projection": "id, CHAR_LENGTH(email) AS size"}
    pipeline.rules["route"] = {
        "source-table": rf"{db.name}.\.*",
        "sink-table": f"{db.name}.r_<>",
        "replace-symbol": "<>",
    }
    pipeline.catch_up()

    found = peeked(pipeline, "t", "-n", 100)
    assert found == peeked(pipeline, f"{db.name}.r_t", "-n", 100)
    assert sorted(json.loads(record["value"])["after"]["id"] for record in found["kafka"]) == list(range(1, 21))
    assert {row["size"] for row in found["iceberg"]} == {"6"}
    assert "secret" not in json.dumps(found)
    assert {sink: len(rows) for sink, rows in peeked(pipeline, "t", "--sink", "kafka", "-n", 4).items()} == {"kafka": 4}


def test_a_value_cannot_command_the_terminal(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)", r"INSERT INTO t VALUES (1, E'a\e[2J\nb\x1b[31m')")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    text = pipeline.command("peek", "t").stdout
    assert (len(text.splitlines()), "\x1b" in text) == (3, False)


def test_it_says_why_there_is_nothing_to_show_and_creates_nothing(db, new_pipeline, tmp_path):
    db.execute("CREATE TABLE orders (id int PRIMARY KEY)")
    pipeline = new_pipeline(db, "iceberg")

    def refusal(*arguments):
        result = pipeline.command("peek", *arguments)
        assert result.returncode != 0
        return result.stderr

    assert "start the pipeline with `pipeline run" in refusal("orders")
    assert list(tmp_path.iterdir()) == [pipeline.file]
    pipeline.catch_up()
    assert pipeline.command("peek", "orders").stdout == f"Iceberg table {db.name}.orders is empty\n"
    assert "did you mean `orders`?" in refusal("ordrs")
    assert "did you mean `iceberg`?" in refusal("orders", "--sink", "icebreg")
    pipeline.sinks = [{"type": "print"}]
    assert "keeps no rows" in refusal("orders")
