"""The SQL sinks take over tables that have constraints of their own, and break none of them."""

import json
import random

import psycopg
import pymysql
import pytest

from support.kinds import between
from support.outcomes import assert_verified, keep_dead_letters
from support.pipeline import crash_at
from support.proxy import Proxy
from support.workload import beside

ALIKE = between("postgres>postgres", "mysql>mysql", "mariadb>mariadb")
EACH_SINK = between("postgres>postgres", "postgres>mysql", "postgres>mariadb")

# `team` and `person` refer to each other, and `person` to itself. `note` hangs on `task` by a cascade.
SCHEMA = [
    "CREATE TABLE team (id int PRIMARY KEY, lead_id int)",
    """CREATE TABLE person (id int PRIMARY KEY, email varchar(40) NOT NULL UNIQUE, team_id int, boss_id int,
       FOREIGN KEY (team_id) REFERENCES team (id) ON DELETE RESTRICT, FOREIGN KEY (boss_id) REFERENCES person (id))""",
    "ALTER TABLE team ADD FOREIGN KEY (lead_id) REFERENCES person (id)",
    """CREATE TABLE task (id int PRIMARY KEY, person_id int NOT NULL, place int NOT NULL UNIQUE,
       FOREIGN KEY (person_id) REFERENCES person (id) ON DELETE CASCADE ON UPDATE CASCADE)""",
    """CREATE TABLE note (id int PRIMARY KEY, task_id int NOT NULL,
       FOREIGN KEY (task_id) REFERENCES task (id) ON DELETE CASCADE ON UPDATE CASCADE)""",
]
TABLES = ["team", "person", "task", "note"]
ROWS = 300


@pytest.fixture
def pipeline(db, replica, new_pipeline):
    return new_pipeline(db, replica.block())


def create(db, replica, *statements):
    db.execute(*statements)
    replica.execute(*statements)


def fill_schema(db, replica):
    create(db, replica, *SCHEMA)
    db.execute(
        db.fill("team", "n, NULL", 10),
        db.fill("person", "n, CONCAT('p', n), 1 + n % 10, NULL", ROWS),
        # Each boss comes after the people that refer to it.
        "UPDATE person SET boss_id = id + 200 WHERE id <= 50",
        "UPDATE team SET lead_id = id",
        db.fill("task", "n, n, n", ROWS),
        db.fill("note", "n, n", ROWS),
    )


def transaction(dice):
    a, b = dice.sample(range(1, 2 * ROWS), 2)
    return dice.choice(
        [
            [
                f"INSERT INTO person VALUES ({a}, 'p{b}', {1 + a % 10}, NULL)",
                f"INSERT INTO task VALUES ({b}, {a}, {a})",
                f"INSERT INTO note VALUES ({a}, {b})",
            ],
            [f"DELETE FROM person WHERE id = {a}"],
            [f"UPDATE person SET id = {b} WHERE id = {a}"],
            [f"UPDATE task SET id = {b} WHERE id = {a}"],
            [f"UPDATE person SET boss_id = {b} WHERE id = {a}"],
            [f"UPDATE task SET person_id = {b} WHERE person_id = {a}", f"DELETE FROM person WHERE id = {a}"],
            [
                f"UPDATE person SET email = 'moving' WHERE email = 'p{a}'",
                f"UPDATE person SET email = 'p{a}' WHERE email = 'p{b}'",
                f"UPDATE person SET email = 'p{b}' WHERE email = 'moving'",
            ],
            [f"DELETE FROM person WHERE email = 'p{a}'", f"INSERT INTO person VALUES ({b}, 'p{a}', 1, NULL)"],
            [
                f"INSERT INTO team VALUES ({a}, NULL)",
                f"INSERT INTO person VALUES ({b}, 't{a}', {a}, NULL)",
                f"UPDATE team SET lead_id = {b} WHERE id = {a}",
            ],
        ]
    )


def write(db, dice, is_over):
    """The source's own constraints refuse many of the transactions."""
    with db.connect() as connection:
        cursor = connection.cursor()
        while not is_over():
            try:
                for statement in ["BEGIN", *transaction(dice), "COMMIT"]:
                    cursor.execute(statement)
            except (psycopg.IntegrityError, pymysql.IntegrityError):
                cursor.execute("ROLLBACK")


@ALIKE
def test_keys_of_every_kind_hold_through_a_snapshot_under_writes_and_crashes(db, replica, pipeline):
    fill_schema(db, replica)
    dice = random.Random(1)
    with beside(lambda is_over: write(db, dice, is_over)):
        pipeline.source |= {"scan.incremental.snapshot.chunk.size": 20, "scan.snapshot.rows-per-second": 300}
        crash_at(pipeline, "stored", 3)
        assert (replica.count("person"), bool(replica.stages())) == (0, True), "a snapshot must wait in its stage"
        del pipeline.source["scan.snapshot.rows-per-second"]
        pipeline.catch_up()
        for point in "prepared", "sql-committed", "cleaned":
            crash_at(pipeline, point, 4)
    pipeline.catch_up()
    replica.assert_is_current(db, *TABLES)
    assert not replica.stages()
    assert_verified(pipeline)


@ALIKE
def test_a_re_snapshot_after_a_lost_log_fires_no_cascade_on_rows_that_stay(db, replica, pipeline):
    fill_schema(db, replica)
    pipeline.catch_up()
    db.execute(
        "DELETE FROM person WHERE id BETWEEN 100 AND 120",
        "UPDATE task SET person_id = 131 WHERE person_id = 130",
        "DELETE FROM person WHERE id = 130",
        "INSERT INTO person VALUES (1000, 'p130', 1, NULL)",
        "UPDATE task SET place = -place",
        "UPDATE task SET place = 1 - place",
    )
    pipeline.resnapshot("--skip-log")
    pipeline.catch_up()
    replica.assert_is_current(db, *TABLES)


@ALIKE
def test_a_changed_key_is_an_update_that_the_targets_own_tables_follow(db, replica, pipeline):
    create(db, replica, "CREATE TABLE t (id int PRIMARY KEY, n int)")
    replica.execute(
        "ALTER TABLE t ADD seen int DEFAULT 0",
        "CREATE TABLE own (t_id int, FOREIGN KEY (t_id) REFERENCES t (id) ON DELETE CASCADE ON UPDATE CASCADE)",
    )
    db.execute("INSERT INTO t VALUES (1, 0), (2, 0)")
    pipeline.catch_up()
    replica.execute("INSERT INTO own VALUES (1), (2)", "UPDATE t SET seen = 7")
    db.execute("UPDATE t SET id = 9 WHERE id = 1", "DELETE FROM t WHERE id = 2", "INSERT INTO t VALUES (2, 5)")
    db.execute("UPDATE t SET n = n + 1")
    pipeline.catch_up()
    assert replica.query("SELECT id, n, seen FROM t WHERE id = 9") == [(9, 1, 7)]
    assert replica.query("SELECT n FROM t WHERE id = 2") == [(6,)]
    assert (9,) in replica.query("SELECT t_id FROM own")


@EACH_SINK
def test_a_reader_sees_whole_transactions_across_tables(db, replica, pipeline):
    for table in "a", "b":
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, n int)", db.fill(table, "n, 0", 2000))
    pipeline.settings["checkpoint.interval"] = "10ms"
    pipeline.catch_up()
    run = pipeline.start().until_started()
    seen = set()

    def read(is_over):
        while not is_over():
            seen.update(replica.query("SELECT (SELECT sum(n) FROM a), (SELECT sum(n) FROM b)"))

    with beside(read):
        for number in range(1, 9):
            db.execute("UPDATE a SET n = n + 1; UPDATE b SET n = n - 1")
            run.until(lambda total=2000 * number: (total, -total) in seen, "the transaction")
    assert seen <= {(2000 * number, -2000 * number) for number in range(9)}


def test_a_stop_inside_a_long_transaction_shows_no_part_of_it(db, replica, pipeline, cleanup):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, note text)")
    proxy = cleanup.enter_context(Proxy(db.server.port))
    pipeline.source["port"] = proxy.port
    pipeline.catch_up()
    run = pipeline.start().until_started()
    proxy.bytes_per_second = 1_000_000
    db.execute(db.fill("t", "n, repeat('x', 1000)", 40_000))
    run.until(lambda: proxy.bytes_sent > 3_000_000, "a part of the transaction")
    run.stop()
    assert "stopped without a last checkpoint" in run.log
    assert replica.count("t") == 0
    proxy.bytes_per_second = float("inf")
    pipeline.catch_up()
    assert replica.count("t") == 40_000


@EACH_SINK
def test_generated_columns_are_left_to_the_target_and_identities_end_past_the_largest_key(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int, twice int)", "INSERT INTO t VALUES (0, 1, 2), (40, 2, 4)")
    identity = "GENERATED ALWAYS AS IDENTITY" if replica.type == "postgres" else "AUTO_INCREMENT"
    replica.execute(
        f"CREATE TABLE t (id int {identity} PRIMARY KEY, N int, twice int GENERATED ALWAYS AS (N * 2) STORED)"
    )
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 5, twice = 10 WHERE id = 0", "UPDATE t SET id = 70 WHERE id = 40")
    pipeline.catch_up()
    assert_verified(pipeline)
    replica.execute("INSERT INTO t (n) VALUES (3)")
    assert replica.query("SELECT * FROM t ORDER BY id") == [(0, 5, 10), (70, 2, 4), (71, 3, 6)]


def test_a_sequence_that_no_column_owns_is_raised_and_a_partitions_own_key_holds(db, replica, pipeline):
    db.execute("CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE t (id int PRIMARY KEY, p int)")
    db.execute("INSERT INTO p VALUES (1); INSERT INTO t VALUES (50, 1)")
    replica.execute(
        "CREATE SEQUENCE numbers; CREATE TABLE p (id int PRIMARY KEY)",
        "CREATE TABLE t (id int PRIMARY KEY DEFAULT nextval('numbers'), p int) PARTITION BY HASH (id)",
        "CREATE TABLE t0 PARTITION OF t (FOREIGN KEY (p) REFERENCES p) FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
    )
    pipeline.catch_up()
    db.execute("INSERT INTO p VALUES (2); UPDATE t SET p = 2; DELETE FROM p WHERE id = 1")
    pipeline.catch_up()
    replica.assert_is_current(db, "p", "t")
    assert replica.value("SELECT nextval('numbers')") == 51


@between("postgres>postgres", "postgres>mysql")
def test_values_that_a_deferred_source_has_exchanged_reach_a_target_that_cannot_defer(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, place int UNIQUE DEFERRABLE)", db.fill("t", "n, n", 60))
    replica.execute("CREATE TABLE t (id int PRIMARY KEY, place int UNIQUE)")
    pipeline.catch_up()
    for change in "place + 1", "63 - place":
        db.execute(f"UPDATE t SET place = {change}")
        pipeline.catch_up()
        replica.assert_is_current(db, "t")


@between("postgres>mysql", "postgres>mariadb")
def test_keys_that_the_target_takes_for_equal_do_not_replace_each_other(db, replica, pipeline):
    db.execute("CREATE TABLE t (id text PRIMARY KEY, n int)", "INSERT INTO t VALUES ('a', 1)")
    replica.execute("CREATE TABLE t (id varchar(9) COLLATE utf8mb4_general_ci PRIMARY KEY, n int)")
    pipeline.catch_up()
    db.execute("INSERT INTO t VALUES ('A', 2); UPDATE t SET n = 3 WHERE id = 'A'")
    assert "key id=A" in pipeline.refusal()
    assert replica.rows("t") == [{"id": "a", "n": 1}]


@EACH_SINK
@pytest.mark.parametrize("leader", [[], ["kafka"]], ids=["alone", "following"])
def test_a_row_that_only_the_server_refuses_follows_on_error(db, replica, new_pipeline, leader):
    db.execute("CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE t (id int PRIMARY KEY, n int, p int)")
    db.execute("INSERT INTO p VALUES (1)", db.fill("t", "n, n, 1", 50))
    replica.execute(
        "CREATE TABLE p (id int PRIMARY KEY)",
        "CREATE TABLE t (id int PRIMARY KEY, n int CHECK (n <> 17), p int, FOREIGN KEY (p) REFERENCES p (id))",
    )
    pipeline = new_pipeline(db, *leader, replica.block())
    log = pipeline.refusal()
    assert ("key id=17" in log, "on-error: dead-letter" in log) == (True, True), log

    keep_dead_letters(pipeline)
    pipeline.catch_up()
    db.execute("UPDATE t SET n = 17 WHERE id = 1; INSERT INTO t VALUES (60, 0, 404), (61, 0, 1)")
    # The rejected rows are in the checkpoint by then, and their dead letters are not.
    crash_at(pipeline, "follower-committed" if leader else "cleaned", 2)
    pipeline.catch_up()
    assert replica.query("SELECT id, n FROM t WHERE id IN (1, 17, 60, 61) ORDER BY id") == [(1, 1), (61, 0)]
    assert replica.count("t") == 50
    letters = sorted((json.loads(letter["key"])["id"], letter["op"]) for letter in replica.rows("dead"))
    assert letters == [(1, "u"), (17, "c"), (60, "c")]


@ALIKE
def test_a_foreign_key_that_is_added_during_a_run_is_heeded(db, replica, pipeline):
    db.execute(*(f"CREATE TABLE {name} (id int PRIMARY KEY, up int)" for name in "abc"))
    db.execute(*(f"INSERT INTO {name} VALUES (1, 1)" for name in "abc"))
    run = pipeline.start()
    run.until(lambda: "c" in replica.tables() and all(map(replica.count, "abc")), "the rows")
    cascade = "ALTER TABLE {} ADD FOREIGN KEY (up) REFERENCES {} (id) ON DELETE CASCADE"
    replica.execute(cascade.format("b", "a"), cascade.format("c", "b"))
    db.execute("BEGIN; INSERT INTO a VALUES (2, 0); UPDATE b SET up = 2; DELETE FROM a WHERE id = 1; COMMIT")
    run.until(lambda: replica.rows("a") == db.rows("a"), "the transaction")
    replica.assert_is_current(db, "b", "c")


@EACH_SINK
def test_a_table_that_cannot_be_taken_over_is_refused_with_its_fix(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    replica.execute("CREATE TABLE t (id int PRIMARY KEY, own int NOT NULL)", "INSERT INTO t VALUES (5, 5)")
    assert "only an empty table is taken over" in pipeline.command("validate", "--connect").stdout
    replica.execute("DELETE FROM t")
    assert "give the column a default" in pipeline.refusal()
    replica.execute("ALTER TABLE t ALTER own SET DEFAULT 3")
    pipeline.catch_up()
    assert replica.rows("t") == [{"id": 1, "own": 3}]


PARENT = "CREATE TABLE p (id int PRIMARY KEY, code varchar(9) UNIQUE)"


def child_of(column, actions):
    return (
        "CREATE TABLE c (id int PRIMARY KEY, p_id int, p_code varchar(9), n int, "
        f"FOREIGN KEY (p_{column}) REFERENCES p ({column}) {actions})"
    )


@EACH_SINK
def test_no_cascade_of_the_target_takes_a_row_that_the_source_has(db, replica, pipeline):
    db.execute(PARENT, "CREATE TABLE c (id int PRIMARY KEY, p_id int, p_code varchar(9), n int)")
    replica.execute(PARENT, child_of("id", "ON DELETE CASCADE"), "ALTER TABLE c ADD CHECK (n < 10)")
    db.execute("INSERT INTO p VALUES (1, 'a'), (2, 'b'), (3, 'c')", "INSERT INTO c (id, p_id) VALUES (1, 1), (3, 3)")
    pipeline.catch_up()
    db.execute("DELETE FROM p WHERE id = 3")
    assert "still refers to it" in pipeline.refusal()

    keep_dead_letters(pipeline)
    db.execute("UPDATE c SET p_id = 2, n = 17 WHERE id = 1; DELETE FROM p WHERE id = 1")
    pipeline.catch_up()
    assert (replica.count("p"), replica.count("c"), replica.count("dead")) == (3, 2, 3)


@EACH_SINK
def test_a_tree_is_deleted_unless_a_row_that_stays_hangs_on_it(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, up int)", db.fill("t", "n, NULLIF(n - 1, 0)", 8))
    replica.execute("CREATE TABLE t (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES t (id) ON DELETE CASCADE)")
    pipeline.catch_up()
    db.execute("DELETE FROM t WHERE id > 4")
    pipeline.catch_up()
    replica.assert_is_current(db, "t")
    db.execute("DELETE FROM t WHERE id = 2")
    assert "still refers to it" in pipeline.refusal()
    assert replica.count("t") == 4


@ALIKE
@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
def test_a_parent_is_replaced_by_one_with_its_unique_value(db, replica, pipeline, action):
    create(db, replica, PARENT, child_of("code", f"ON DELETE {action}"))
    db.execute("INSERT INTO p VALUES (1, 'a')", "INSERT INTO c (id, p_code) VALUES (1, 'a')")
    pipeline.catch_up()
    db.execute("DELETE FROM p", "INSERT INTO p VALUES (2, 'a')", "INSERT INTO c (id, p_code) VALUES (9, 'a')")
    pipeline.catch_up()
    replica.assert_is_current(db, "p", "c")


@ALIKE
def test_one_orphan_is_the_only_row_that_fails_beside_a_cycle(db, replica, pipeline):
    fill_schema(db, replica)
    unchecked = "SET session_replication_role = replica" if replica.type == "postgres" else "SET foreign_key_checks = 0"
    db.execute(f"{unchecked}; INSERT INTO note VALUES (0, -1); INSERT INTO person VALUES (0, 'orphan', -1, NULL)")
    assert "key id=0" in pipeline.refusal()
    keep_dead_letters(pipeline)
    pipeline.catch_up()
    assert [replica.count(table) for table in [*TABLES, "dead"]] == [10, ROWS, ROWS, ROWS, 2]


@ALIKE
def test_a_table_with_no_key_that_a_cascade_would_update_is_refused(db, replica, pipeline):
    create(db, replica, PARENT, "CREATE TABLE c (p_id int, FOREIGN KEY (p_id) REFERENCES p (id) ON UPDATE CASCADE)")
    db.log_whole_old_rows("c")
    db.execute("INSERT INTO p VALUES (1, 'a')", "INSERT INTO c VALUES (1)")
    assert "give the table a key" in pipeline.refusal()
    pipeline.rules["transform"] = {"source-table": f"{db.namespace}.c", "primary-keys": "p_id"}
    pipeline.catch_up()
    db.execute("UPDATE p SET id = 2")
    pipeline.catch_up()
    replica.assert_is_current(db, "p", "c")


@EACH_SINK
def test_the_targets_own_primary_key_stays_when_the_sources_changes(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL)", "INSERT INTO t VALUES (1, 5)")
    numbered = "GENERATED ALWAYS AS IDENTITY" if replica.type == "postgres" else "AUTO_INCREMENT"
    replica.execute(f"CREATE TABLE t (own int {numbered} PRIMARY KEY, id int UNIQUE, n int)")
    pipeline.catch_up()
    db.execute("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n)", "INSERT INTO t VALUES (2, 6)")
    pipeline.catch_up()
    assert_verified(pipeline)
    with pytest.raises((psycopg.IntegrityError, pymysql.IntegrityError)):
        overriding = "OVERRIDING SYSTEM VALUE" if replica.type == "postgres" else ""
        replica.execute(f"INSERT INTO t {overriding} SELECT max(own), 7, 7 FROM t")


def test_what_only_the_target_has_is_not_given_up_for_a_change_that_no_update_can_make(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, place int UNIQUE DEFERRABLE)", db.fill("t", "n, n", 2))
    db.execute("CREATE TABLE p (id int PRIMARY KEY)", "INSERT INTO p VALUES (1)")
    replica.execute(
        "CREATE TABLE t (id int PRIMARY KEY, place int UNIQUE, seen int)",
        "CREATE TABLE p (id int PRIMARY KEY)",
        "CREATE TABLE own (p_id int REFERENCES p ON DELETE CASCADE)",
    )
    pipeline.catch_up()
    replica.execute("UPDATE t SET seen = 7", "INSERT INTO own VALUES (1)")
    db.execute("UPDATE t SET place = 3 - place", "UPDATE p SET id = 2")
    keep_dead_letters(pipeline)
    pipeline.catch_up()
    assert (replica.value("SELECT sum(seen) FROM t"), replica.count("own"), replica.count("dead")) == (14, 1, 3)


@between("mysql>postgres", "postgres>postgres")
def test_a_key_that_is_generated_always_changes_in_place(db, replica, pipeline):
    child = child_of("id", "ON UPDATE CASCADE")
    db.execute(PARENT, child, "INSERT INTO p VALUES (1, 'a')", "INSERT INTO c (id, p_id) VALUES (1, 1)")
    replica.execute(PARENT.replace("PRIMARY", "GENERATED ALWAYS AS IDENTITY PRIMARY"), child)
    pipeline.catch_up()
    db.execute("UPDATE p SET id = 7")
    pipeline.catch_up()
    replica.assert_is_current(db, "p", "c")
    with pytest.raises(psycopg.errors.GeneratedAlways):
        replica.execute("INSERT INTO p VALUES (9, 'b')")


def test_a_trigger_and_a_partition_are_refused(db, replica, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    replica.execute(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF t DEFAULT",
        "CREATE TRIGGER calm BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
    )
    assert "may change or double its rows: calm" in pipeline.command("validate", "--connect").stdout
    assert "acknowledge `sink-triggers`" in pipeline.refusal()
    pipeline.settings["acknowledge"] = ["sink-triggers"]
    pipeline.catch_up()
    del pipeline.settings["acknowledge"]
    replica.execute("ALTER TABLE t DISABLE TRIGGER USER")
    assert "calm" not in pipeline.command("validate", "--connect").stdout
    db.execute("CREATE TABLE part (id int PRIMARY KEY)")
    assert "it is a partition" in pipeline.refusal()
    replica.execute("DROP TABLE part")
    pipeline.catch_up()


@between("postgres>mysql", "postgres>mariadb")
def test_a_table_whose_triggers_may_be_hidden_is_not_taken_over(db, replica, pipeline):
    create(db, replica, "CREATE TABLE t (id int PRIMARY KEY, n int)")
    db.execute("INSERT INTO t VALUES (1, 1)")
    replica.execute("CREATE TRIGGER doubling BEFORE INSERT ON t FOR EACH ROW SET NEW.n = NEW.n * 2")
    replica.execute(f"REVOKE TRIGGER ON {db.namespace}.* FROM {replica.user}")
    assert "acknowledge `sink-triggers`" in pipeline.refusal()
    replica.execute(f"GRANT TRIGGER ON t TO {replica.user}")
    assert "may change or double its rows: doubling" in pipeline.refusal()
    replica.execute("DROP TRIGGER doubling")
    pipeline.catch_up()
    replica.assert_is_current(db, "t")
