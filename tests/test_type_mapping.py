"""`type-mapping`: the columns of a source type get another type, and no value changes on the way."""

from decimal import Decimal

from support.kafka import current_rows, read_topic
from support.kinds import on
from support.outcomes import delivered, end, held_back_by, until_current
from support.pipeline import in_order


def types_of(pipeline, table):
    return {field.name: str(field.field_type) for field in pipeline.iceberg(table).schema().fields}


def mapping(db, new_pipeline, types):
    pipeline = new_pipeline(db, "print", "iceberg")
    pipeline.source["type-mapping"] = types
    return pipeline


@on("postgres")
def test_an_unsized_numeric_becomes_a_decimal(db, new_pipeline):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, amount numeric, sized numeric(6, 2)); INSERT INTO t VALUES (1, 1.5, 2)"
    )
    pipeline = mapping(db, new_pipeline, {"numeric": "DECIMAL(38, 9)"})
    pipeline.catch_up()

    db.execute("INSERT INTO t VALUES (2, -0.000000001, NULL)", "ALTER TABLE t ADD later numeric")
    db.execute("UPDATE t SET later = 7.250000000000")
    pipeline.catch_up()

    decimal = "decimal(38, 9)"
    assert types_of(pipeline, "t") == {"id": "int", "amount": decimal, "sized": "decimal(6, 2)", "later": decimal}
    rows = sorted(pipeline.iceberg_rows("t"), key=lambda row: row["id"])
    assert [(row["amount"], row["later"]) for row in rows] == [
        (Decimal("1.5"), Decimal("7.25")),
        (Decimal("-0.000000001"), Decimal("7.25")),
    ]
    assert pipeline.command("verify").returncode == 0


@on("mysql")
def test_an_unsigned_key_becomes_a_bigint(db, new_pipeline):
    db.execute("CREATE TABLE t (id bigint unsigned PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 1), (2, 2)")
    pipeline = mapping(db, new_pipeline, {"BIGINT UNSIGNED": "BIGINT"})
    pipeline.catch_up()

    db.execute("DELETE FROM t WHERE id = 1", f"INSERT INTO t VALUES ({2**63 - 1}, 3)", "UPDATE t SET n = n + 1")
    pipeline.catch_up()
    assert types_of(pipeline, "t") == {"id": "long", "n": "int"}
    pipeline.assert_iceberg_is_current("t")

    db.execute(f"INSERT INTO t VALUES ({2**63}, 4)")
    log = pipeline.refusal()
    assert all(word in log for word in (f"{db.namespace}.t", "column id", "BIGINT", "type-mapping")), log

    del pipeline.source["type-mapping"]
    pipeline.catch_up()
    assert types_of(pipeline, "t")["id"] == "decimal(20, 0)"
    assert sorted(row["id"] for row in pipeline.iceberg_rows("t")) == [2, 2**63 - 1, 2**63]


@on("postgres")
def test_a_value_that_does_not_fit_fails_only_its_row_and_stays_masked(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, amount numeric, card text)")
    db.execute("INSERT INTO t VALUES (1, 1.25, 'hunter2'), (2, 1.255, 'hunter2'), (3, 1000, 'hunter2')")
    pipeline = mapping(db, new_pipeline, {"numeric": "DECIMAL(4, 2)"})
    pipeline.rules["transform"] = [{"source-table": f"{db.namespace}.t", "projection": "id, amount, MD5(card) AS card"}]
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": f"{db.namespace}.dead"}

    run = pipeline.catch_up()

    assert [(row["id"], row["amount"]) for row in pipeline.iceberg_rows("t")] == [(1, Decimal("1.25"))]
    dead = pipeline.iceberg_rows("dead")
    assert len(dead) == 2
    assert "hunter2" not in str(dead) + run.log + run.out_path.read_text()


def test_a_mapping_that_is_added_later_converts_the_old_rows(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n bigint)", "INSERT INTO t VALUES (1, 5), (2, NULL)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()

    pipeline.source["type-mapping"] = {"bigint": "STRING"}
    db.execute("INSERT INTO t VALUES (3, 6)")
    pipeline.catch_up()

    assert pipeline.iceberg_rows("t") == in_order([{"id": 1, "n": "5"}, {"id": 2, "n": None}, {"id": 3, "n": "6"}])


def test_a_mapping_that_cannot_work_is_refused_by_a_check(db, new_pipeline):
    db.execute("CREATE TABLE t (id bigint PRIMARY KEY, day date)")
    for types, code, words in [
        ({"bigint": "DOUBLE"}, 1, "two keys could become one"),
        ({"date": "INT"}, 1, "it is read as DATE"),
        ({"date": "DATUM"}, 2, "did you mean `DATE`?"),
    ]:
        result = mapping(db, new_pipeline, types).command("validate", "--connect")
        assert (result.returncode, words in result.stdout + result.stderr) == (code, True), (
            result.stdout + result.stderr
        )


@on("postgres", "mysql")
def test_a_mapping_of_the_key_leaves_no_old_key_in_a_topic(db, new_pipeline, kafka):
    db.execute("CREATE TABLE t (id bigint PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 1), (2, 2)")
    pipeline = new_pipeline(db, "kafka")
    pipeline.catch_up()

    pipeline.source["type-mapping"] = {"bigint": "STRING"}
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id = 1", "UPDATE t SET n = 5")
    pipeline.catch_up()

    assert current_rows(read_topic(kafka, f"{db.namespace}.t")) == [{"id": "2", "n": 5}]


@on("postgres", "mysql")
def test_a_text_key_cannot_be_mapped_to_a_number(db, new_pipeline):
    db.execute("CREATE TABLE t (id varchar(3) PRIMARY KEY, n int)", "INSERT INTO t VALUES ('007', 1), ('7', 2)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["type-mapping"] = {"varchar": "INT"}

    assert "two keys could become one" in pipeline.refusal()


@on("postgres", "mysql")
def test_a_new_table_whose_key_would_be_rounded_is_held_back(db, new_pipeline):
    db.execute("CREATE TABLE other (id int PRIMARY KEY, n decimal(20, 0))")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["type-mapping"] = {"decimal(20, 0)": "DOUBLE"}
    run = pipeline.start("--listen", "127.0.0.1:0").until_started()
    until_current(run, pipeline, "other")

    db.execute("CREATE TABLE t (id decimal(20, 0) PRIMARY KEY)", f"INSERT INTO t VALUES ({2**60}), ({2**60 + 1})")
    run.until(lambda: "t" in held_back_by(run) or delivered(pipeline, "t"), "a verdict on the table")
    end(run)

    assert delivered(pipeline, "t") is None
