"""The rows that a foreign key changes reach the sinks, although InnoDB does not log them."""

import random
import threading

import pymysql
import pytest

from support.kafka import read_topic, replay
from support.kinds import on, on_every_mysql, on_mysql_and_mariadb
from support.mysql import run
from support.outcomes import until_current
from support.pipeline import crash_at, in_order

BOTH = "ON DELETE CASCADE ON UPDATE CASCADE"
NULLED = "ON DELETE SET NULL ON UPDATE SET NULL"
TABLES = ["shop", "product", "price", "review", "tag", "category"]


def shop(db, products=30):
    """Three levels, with a key in a key, a table with no key, and a table that refers to itself."""
    db.execute(
        "CREATE TABLE shop (id int PRIMARY KEY, note text)",
        f"CREATE TABLE category (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES category (id) {BOTH})",
        f"""CREATE TABLE product (id int PRIMARY KEY, shop int, category int, flag boolean, price decimal(6, 2),
            at datetime(3), doc json, sizes set('s', 'm'), weight double,
            FOREIGN KEY (shop) REFERENCES shop (id) {BOTH},
            FOREIGN KEY (category) REFERENCES category (id) {NULLED})""",
        f"""CREATE TABLE price (product int, day int, PRIMARY KEY (product, day),
            FOREIGN KEY (product) REFERENCES product (id) {BOTH})""",
        f"""CREATE TABLE review (id int PRIMARY KEY, product int,
           FOREIGN KEY (product) REFERENCES product (id) {NULLED})""",
        f"CREATE TABLE tag (product int, name text, FOREIGN KEY (product) REFERENCES product (id) {BOTH})",
        db.fill("shop", "n, ''", 9),
        "INSERT INTO category VALUES (1, NULL), (2, 1), (3, 2), (4, 2), (5, NULL), (6, 6)",
        db.fill("product", PRODUCT.format("n", "1 + n % 9", "1 + n % 6"), products),
        "INSERT INTO price SELECT id, 1 FROM product UNION SELECT id, 2 FROM product",
        "INSERT INTO review SELECT id, id FROM product",
        "INSERT INTO tag SELECT id, 'same' FROM product UNION ALL SELECT id, 'same' FROM product",
    )


PRODUCT = """{}, {}, {}, 1, -12.5, '2026-01-02 03:04:05.6', '{{"a": 1}}', 's,m', 0.1"""


def assert_equal(pipeline, kafka, *tables):
    """Each topic must also be a valid history, in which no change is missing or comes twice."""
    db = pipeline.database
    assert pipeline.command("verify").returncode == 0
    for table in tables:
        expected = db.rows(table)
        assert len(replay(read_topic(kafka, f"{db.name}.{table}"))) == len(expected), table
        if table != "product":
            assert pipeline.iceberg_rows(table) == expected, table


def assert_nothing_was_copied_again(pipeline):
    assert not any("again, because" in past.log for past in pipeline.runs)


@on("mysql", "mariadb", "mysql-no-gtids", "mysql-9.6")
def test_deletes_and_new_keys_reach_every_depth_once(db, new_pipeline, kafka):
    shop(db)
    is_logged = db.value("SELECT @@version").startswith("9.6")
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.catch_up()
    db.execute(
        "DELETE FROM shop WHERE id IN (1, 2)",
        "UPDATE shop SET id = 30 WHERE id = 3",
        "UPDATE product SET id = id + 100 WHERE shop = 4",
        f"INSERT INTO product VALUES ({PRODUCT.format(200, 5, 3)}); INSERT INTO price VALUES (200, 1)",
        "UPDATE product SET shop = 6 WHERE id = 4",
        # MySQL 9.6 itself logs the delete of a row that refers to itself twice.
        f"DELETE FROM category WHERE id IN (1, {1 if is_logged else 6})",
        "REPLACE INTO shop VALUES (5, 'anew')",
        "XA START 'x'; DELETE FROM shop WHERE id = 7; XA END 'x'; XA COMMIT 'x' ONE PHASE",
        "SET foreign_key_checks = 0; DELETE FROM shop WHERE id = 8",
    )
    pipeline.catch_up()
    assert_equal(pipeline, kafka, *TABLES)
    assert db.value("SELECT count(*) FROM product WHERE shop = 8") > 0
    assert_nothing_was_copied_again(pipeline)
    assert any("index of its cascades" in past.log for past in pipeline.runs) != is_logged


@on_mysql_and_mariadb
def test_a_cascade_passes_through_tables_that_are_not_captured(db, new_pipeline, kafka):
    shop(db)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.source["tables"] = db.pattern("price", "review")
    db.execute(f"REVOKE SELECT ON {db.name}.* FROM {db.name}")
    db.execute(*(f"GRANT SELECT ON {table} TO {db.name}" for table in ["price", "review"]))
    for _ in ["product", "shop and category"]:
        db.execute(*(problem["fix"] for problem in pipeline.report("validate", "--connect")["files"][0]["problems"]))
    pipeline.catch_up()
    db.execute("DELETE FROM shop WHERE id < 4", "UPDATE product SET id = 77 WHERE id = 4")
    pipeline.catch_up()
    assert_equal(pipeline, kafka, "price", "review")
    assert_nothing_was_copied_again(pipeline)


@on_mysql_and_mariadb
def test_keys_are_compared_in_their_collation(db, new_pipeline):
    collations = ["utf8mb4_general_ci", "utf8mb4_bin", "latin1_swedish_ci", "utf8mb4_czech_ci", "utf8mb4_unicode_ci"]
    if not db.server.is_mariadb:
        collations += ["utf8mb4_0900_ai_ci", "utf8mb4_0900_as_cs", "utf8mb4_0900_bin"]
    texts = ["abc", "ABC", "abc ", "ábc", "chata", "CHATA", "cHata", "ss", "ß", "y", "ü", "a b", "ab", "", " "]
    with db.connect() as connection:
        for name in collations:
            run(connection, f"CREATE TABLE p_{name} (k varchar(9) COLLATE {name} PRIMARY KEY)")
            run(
                connection,
                f"CREATE TABLE {name} (id int PRIMARY KEY, k varchar(9) COLLATE {name},"
                f"FOREIGN KEY (k) REFERENCES p_{name} (k) {BOTH})",
            )
            for id, text in enumerate(texts):
                run(
                    connection,
                    f"INSERT IGNORE INTO p_{name} VALUES ('{text}'); INSERT INTO {name} VALUES ({id}, '{text}')",
                )
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"] = db.pattern(*collations)
    pipeline.catch_up()
    for name in collations:
        db.execute(f"DELETE FROM p_{name} WHERE k IN ('abc', 'ss', 'y', 'ab', '')")
        db.execute(f"UPDATE IGNORE p_{name} SET k = 'Chata' WHERE k = 'chata'")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current(*collations)
    assert_nothing_was_copied_again(pipeline)


@on("mysql")
def test_a_large_cascade_arrives_once_through_crashes(db, new_pipeline, kafka):
    db.execute(
        "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p VALUES (1), (2), (3)",
        f"CREATE TABLE c (id int PRIMARY KEY, p int, padding text, FOREIGN KEY (p) REFERENCES p (id) {BOTH})",
        db.fill("c", "n, 1 + n % 3, REPEAT('x', 2000)", 9000),
    )
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.settings["checkpoint.interval"] = "10ms"
    pipeline.catch_up()
    db.execute("BEGIN; UPDATE p SET id = 4 WHERE id = 3; DELETE FROM p WHERE id < 3; COMMIT")
    for point in ["stored", "decided", "committed"]:
        crash_at(pipeline, point, 2)
        db.execute("UPDATE c SET padding = CONCAT(padding, 'y') WHERE id = 2")
    pipeline.catch_up()
    assert_equal(pipeline, kafka, "p", "c")
    assert_nothing_was_copied_again(pipeline)


@on("mysql")
def test_keys_that_come_go_or_are_renamed_are_followed(db, new_pipeline, kafka):
    key = f"CONSTRAINT up FOREIGN KEY (p) REFERENCES p (id) {BOTH}"
    db.execute("CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY, p int)")
    db.execute(db.fill("p", "n", 9), db.fill("c", "n, n", 9))
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.source["tables"] = db.pattern("c")
    pipeline.catch_up()
    for statements in [
        f"ALTER TABLE c ADD {key}; DELETE FROM p WHERE id = 1; ALTER TABLE c DROP FOREIGN KEY up",
        f"ALTER TABLE c ADD {key}; DELETE FROM p WHERE id = 2",
        "ALTER TABLE c ADD twice int AS (p * 2); RENAME TABLE p TO q; DELETE FROM q WHERE id = 3",
        "UPDATE q SET id = 40 WHERE id = 4",
        "ALTER TABLE c DROP FOREIGN KEY up; DELETE FROM q WHERE id = 5",
    ]:
        db.execute(statements)
        pipeline.catch_up()
        pipeline.assert_iceberg_is_current("c")
    assert pipeline.command("verify").returncode == 0


@pytest.mark.heavy
@pytest.mark.parametrize("drop", ["ALTER TABLE CHILD", "SET sql_log_bin = 0; ALTER TABLE child"])
def test_a_key_that_is_dropped_in_another_case_or_unlogged_removes_no_live_row(new_database, new_pipeline, drop):
    db = new_database("mariadb", settings={"lower-case-table-names": "1"})
    db.execute(
        "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p VALUES (1)",
        f"CREATE TABLE child (id int PRIMARY KEY, p int, CONSTRAINT up FOREIGN KEY (p) REFERENCES p (id) {BOTH})",
        "INSERT INTO child VALUES (1, 1)",
    )
    pipeline = new_pipeline(db, "iceberg")
    live = pipeline.start().until_logged(f"copied {db.name}.child")
    db.execute(f"{drop} DROP FOREIGN KEY up")
    # A new table brings the next scan forward.
    db.execute("DELETE FROM p", "CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)")
    until_current(live, pipeline, "later", "p", "child")


@on("mysql")
def test_a_state_with_no_index_builds_one(db, new_pipeline, kafka):
    shop(db)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.source["scan.cascades.enabled"] = False
    pipeline.catch_up()
    del pipeline.source["scan.cascades.enabled"]
    db.execute("DELETE FROM product WHERE id = 1")
    pipeline.catch_up()
    assert f"copying {db.name}.product again" not in pipeline.runs[-1].log
    db.execute("DELETE FROM shop WHERE id = 3")
    pipeline.catch_up()
    assert "again" not in pipeline.runs[-1].log
    assert_equal(pipeline, kafka, *TABLES)


@pytest.mark.heavy
@on("mysql")
def test_an_index_comes_back_from_a_bucket_and_from_a_savepoint(db, new_pipeline, kafka, s3, tmp_path):
    shop(db)
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.keep_state_on(s3)
    pipeline.catch_up()
    db.execute("DELETE FROM shop WHERE id = 1")
    pipeline.catch_up()
    assert pipeline.command("savepoint", "--to", tmp_path / "saved").returncode == 0

    pipeline.settings = {"name": db.name, "state.dir": "elsewhere"}
    db.execute("DELETE FROM shop WHERE id = 2")
    pipeline.catch_up("--from-savepoint", tmp_path / "saved")
    assert_equal(pipeline, kafka, *TABLES)
    assert not any("index of its cascades" in past.log for past in pipeline.runs[1:])


@pytest.mark.heavy
@on_every_mysql
def test_indexes_that_are_built_under_writes_and_kills_end_exact(db, new_pipeline, kafka):
    shop(db, 9000)
    is_over = threading.Event()

    def write():
        draw = random.Random(1)
        with db.connect() as connection:
            while not is_over.wait(0.004):
                one, other = draw.randint(1, 9000), draw.randint(1, 9999)
                statements = [
                    f"DELETE FROM product WHERE id = {one}",
                    f"UPDATE product SET id = {other} WHERE id = {one}",
                    f"INSERT INTO product VALUES ({PRODUCT.format(other, 1 + one % 9, 1 + one % 6)})",
                    f"INSERT INTO price VALUES ({one}, 3)",
                    f"UPDATE review SET product = {other} WHERE id = {one}",
                    f"REPLACE INTO category VALUES (5, {1 + one % 4})" if one % 50 == 0 else "DO 1",
                ]
                try:
                    run(connection, draw.choice(statements))
                except pymysql.DatabaseError:
                    continue

    writer = threading.Thread(target=write)
    writer.start()
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.settings["checkpoint.interval"] = "200ms"
    try:
        for point in ["stored", "decided", "committed", "prepared"]:
            crash_at(pipeline, point, 4)
        pipeline.catch_up()
        crash_at(pipeline, "decided", 5)
    finally:
        is_over.set()
        writer.join()
    pipeline.catch_up()
    db.execute("DELETE FROM shop WHERE id < 8", "DELETE FROM category WHERE id = 2")
    pipeline.catch_up()
    assert "again" not in pipeline.runs[-1].log
    assert_equal(pipeline, kafka, *TABLES)
    assert in_order(replay(read_topic(kafka, f"{db.name}.review"))) == db.rows("review")
