"""A masked value stays masked, whatever becomes of its column and its table."""

import hashlib
import itertools
import json
import random

import pyarrow.parquet
import pytest
from confluent_kafka import OFFSET_BEGINNING, KafkaError, TopicPartition

from servers import wait_for
from support.kafka import consumer
from support.kinds import on
from support.outcomes import (
    SOON,
    assert_ends_holding_back,
    assert_shown_as_held_back,
    delivered,
    end,
    held_back,
    held_back_by,
    run_to_the_present,
    until_current,
)
from support.pipeline import in_order
from support.postgres import PostgresDatabase

MARK = "@secret"
HASHED, OMITTED = r"\*, SHA256(email) AS email", "id, note, age"
EXCEPTED = r"\* EXCEPT (email)"
COLUMNS = "id int PRIMARY KEY, email varchar(64), note varchar(64), age int"

on_both = on("postgres", "mysql")
running_and_stopped = pytest.mark.parametrize("is_running", [False, True], ids=["stopped", "running"])


def is_postgres(db):
    return isinstance(db, PostgresDatabase)


def at_once(db, *statements):
    """In one transaction, where DDL can be."""
    db.execute("; ".join(statements))


def insert(table, *keys, column="email"):
    rows = ", ".join(f"({key}, 'p{key}{MARK}', 'plain', {key % 5})" for key in keys)
    return f"INSERT INTO {table} (id, {column}, note, age) VALUES {rows}"


def create(db, table, partitions=()):
    """Each partition has a hundred keys. On PostgreSQL it is a table of that name."""
    if not partitions:
        db.execute(f"CREATE TABLE {table} ({COLUMNS})")
    elif is_postgres(db):
        db.execute(f"CREATE TABLE {table} ({COLUMNS}) PARTITION BY RANGE (id)")
        for n, name in enumerate(partitions):
            db.execute(f"CREATE TABLE {name} PARTITION OF {table} FOR VALUES FROM ({n * 100}) TO ({n * 100 + 100})")
    else:
        parts = ", ".join(f"PARTITION {name} VALUES LESS THAN ({n * 100 + 100})" for n, name in enumerate(partitions))
        db.execute(f"CREATE TABLE {table} ({COLUMNS}) PARTITION BY RANGE (id) ({parts})")


def detach(db, partition):
    """Its rows are then in a table of that name."""
    if is_postgres(db):
        db.execute(f"ALTER TABLE customers DETACH PARTITION {partition}")
    else:
        db.execute(
            f"CREATE TABLE {partition} LIKE customers",
            f"ALTER TABLE {partition} REMOVE PARTITIONING",
            f"ALTER TABLE customers EXCHANGE PARTITION {partition} WITH TABLE {partition}",
        )


def swap(db, new, old):
    if is_postgres(db):
        at_once(db, f"ALTER TABLE customers RENAME TO {old}", f"ALTER TABLE {new} RENAME TO customers")
    else:
        db.execute(f"RENAME TABLE customers TO {old}, {new} TO customers")


def back_up(db, table, columns="*"):
    at_once(db, f"CREATE TABLE {table} AS SELECT {columns} FROM customers", f"ALTER TABLE {table} ADD PRIMARY KEY (id)")


def masking(db, new_pipeline, projection=HASHED, partitions=("low", "high")):
    """A pipeline that has copied `customers`, and a table `other` that has nothing to hide."""
    create(db, "customers", partitions)
    db.execute(insert("customers", 1, 2, 101), "CREATE TABLE other (id int PRIMARY KEY)")
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.sinks[0]["topic.creation.partitions"] = 1
    pipeline.rules["transform"] = [{"source-table": f"{db.namespace}.customers", "projection": projection}]
    pipeline.settings |= {"http.listen": 0, "on-error": "dead-letter", "dead-letter-table": f"{db.namespace}.dead"}
    pipeline.catch_up()
    return pipeline


def masked(rows, projection=HASHED):
    if projection in (OMITTED, EXCEPTED):
        return in_order({name: value for name, value in row.items() if name != "email"} for row in rows)
    return in_order(row | {"email": hashlib.sha256(row["email"].encode()).hexdigest()} for row in rows)


def leaking_topics(kafka, namespace):
    """Aborted records count, since any consumer can ask for them."""
    reader, found = consumer(kafka, "read_uncommitted"), set()
    try:
        topics = {name: topic for name, topic in reader.list_topics(timeout=30).topics.items() if namespace in name}
        unread = {(name, number) for name, topic in topics.items() for number in topic.partitions}
        reader.assign([TopicPartition(*partition, OFFSET_BEGINNING) for partition in unread])
        while unread:
            for message in reader.consume(10_000, 0.02):
                if not message.error():
                    if MARK in repr((message.key(), message.value(), message.headers())):
                        found.add(f"topic {message.topic()}")
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unread.discard((message.topic(), message.partition()))
        return found
    finally:
        reader.close()


def leaks(pipeline, kafka):
    """Where a clear value is. Files count whether or not a snapshot refers to them."""
    found = leaking_topics(kafka, pipeline.database.namespace)
    for file in filter(lambda path: path.is_file(), pipeline.warehouse.rglob("*")):
        content = file.read_bytes()
        if len(content) > 8 and content.startswith(b"PAR1") and content.endswith(b"PAR1"):
            content = repr(pyarrow.parquet.ParquetFile(file).read().to_pylist()).encode()
        if MARK.encode() in content:
            found.add(f"folder {file.parent.relative_to(pipeline.warehouse)}")
    return sorted(found | {run.log_path.name for run in pipeline.runs if MARK in run.log})


def read_on(run, pipeline):
    """Waits until the run has read the log up to now, or has stopped."""
    db = pipeline.database
    db.execute(f"INSERT INTO other VALUES ({len(db.rows('other'))})")
    wait_for(lambda: run.process.poll() is not None or pipeline.iceberg_is_current("other"), "the other table", SOON)


def assert_masked_or_stopped(pipeline, kafka):
    code, log = run_to_the_present(pipeline)
    assert leaks(pipeline, kafka) == []
    if code == 0:
        found, expected = pipeline.iceberg_rows("customers"), pipeline.database.rows("customers")
        assert {row["id"]: row["age"] for row in found} == {row["id"]: row["age"] for row in expected}
    else:
        assert f"{pipeline.database.namespace}.customers" in log


REPLACEMENT = [
    "ALTER TABLE customers RENAME COLUMN email TO email_old",
    "ALTER TABLE customers ADD email varchar(64)",
    "UPDATE customers SET email = email_old",
]
EXCHANGE_OF_NAMES = [
    "ALTER TABLE customers RENAME COLUMN email TO spare",
    "ALTER TABLE customers RENAME COLUMN note TO email",
    "ALTER TABLE customers RENAME COLUMN spare TO note",
]
COLUMN_CHANGES = {
    "replaced": (HASHED, [*REPLACEMENT, "ALTER TABLE customers DROP email_old"]),
    "replaced and kept": (HASHED, REPLACEMENT),
    "names exchanged": (HASHED, EXCHANGE_OF_NAMES),
    "omitted, and names exchanged": (OMITTED, EXCHANGE_OF_NAMES),
    "omitted, and in the place of a dropped one": (
        OMITTED,
        ["ALTER TABLE customers DROP note", "ALTER TABLE customers RENAME COLUMN email TO note"],
    ),
}


@on_both
@pytest.mark.parametrize(
    ("change", "is_running"),
    [
        *(pytest.param(change, False, id=f"{change}-stopped") for change in COLUMN_CHANGES),
        *(
            pytest.param(change, True, id=f"{change}-running", marks=() if change == "replaced" else pytest.mark.heavy)
            for change in COLUMN_CHANGES
        ),
    ],
)
def test_a_masked_column_stays_hidden_when_another_takes_its_name(db, new_pipeline, kafka, change, is_running):
    projection, statements = COLUMN_CHANGES[change]
    pipeline = masking(db, new_pipeline, projection, partitions=())
    run = is_running and pipeline.start().until_started()
    at_once(db, *statements, "UPDATE customers SET age = age + 1")
    if run:
        read_on(run, pipeline)
        end(run)
    assert_masked_or_stopped(pipeline, kafka)


@on_both
@pytest.mark.parametrize("skips_log", [False, True], ids=["resnapshot", "skip-log"])
def test_a_new_copy_does_not_unmask_a_replaced_column(db, new_pipeline, kafka, skips_log):
    pipeline = masking(db, new_pipeline, partitions=())
    at_once(db, *REPLACEMENT)
    pipeline.resnapshot("--skip-log" if skips_log else f"{db.namespace}.customers")
    assert_masked_or_stopped(pipeline, kafka)


@on_both
def test_a_dead_letter_does_not_show_a_replaced_column(db, new_pipeline, kafka):
    pipeline = masking(db, new_pipeline, f"{HASHED}, 100 / age AS share", partitions=())
    at_once(db, *REPLACEMENT[:2], insert("customers", 5, column="email_old"), "ALTER TABLE customers DROP email_old")
    run_to_the_present(pipeline)
    assert leaks(pipeline, kafka) == []


def detached(db):
    detach(db, "high")
    return "high"


def backed_up(db):
    back_up(db, "backup")
    return "backup"


def partly_backed_up(db):
    back_up(db, "addresses", "id, email")
    return "addresses"


def staged(db):
    create(db, "customers_new")
    db.execute(insert("customers_new", 1, 2, 3))
    return "customers_new"


def until_noticed(run, pipeline, table):
    run.until(lambda: table in held_back_by(run) or delivered(pipeline, table), f"it to notice {table}", SOON)


def release_with_a_rule(pipeline, kafka, table, projection):
    db = pipeline.database
    pipeline.rules["transform"].append({"source-table": f"{db.namespace}.{table}", "projection": projection})
    pipeline.catch_up()
    assert pipeline.iceberg_rows(table) == masked(db.rows(table), projection)
    assert (held_back(pipeline.report("status")), leaks(pipeline, kafka)) == (set(), [])


@on_both
@pytest.mark.parametrize(
    ("make", "projection", "is_running"),
    [
        pytest.param(detached, HASHED, False, id="detached-stopped"),
        pytest.param(detached, HASHED, True, id="detached-running"),
        pytest.param(backed_up, HASHED, False, id="backup-stopped"),
        pytest.param(backed_up, HASHED, True, id="backup-running"),
        pytest.param(backed_up, OMITTED, False, id="backup of an omitted column"),
        pytest.param(backed_up, EXCEPTED, False, id="backup of an excepted column"),
        pytest.param(partly_backed_up, HASHED, False, id="backup of some columns"),
        pytest.param(staged, HASHED, False, id="staging"),
    ],
)
@pytest.mark.heavy_with(db="mysql", is_running=False)
def test_a_look_alike_of_a_masked_table_is_held_back_until_it_has_a_rule(
    db, new_pipeline, kafka, make, projection, is_running
):
    pipeline = masking(db, new_pipeline, projection)
    run = is_running and pipeline.start().until_started()
    table = make(db)
    db.execute("CREATE TABLE harmless (id int PRIMARY KEY, age int)", "INSERT INTO harmless VALUES (1, 1)")
    db.execute(insert("customers", 3), "INSERT INTO other VALUES (1)")
    if run:
        until_noticed(run, pipeline, table)
        assert leaks(pipeline, kafka) == []
        assert_shown_as_held_back(run, pipeline, table)
        until_current(run, pipeline, "other", "harmless")
        run.stop()
    else:
        run_to_the_present(pipeline)
        assert leaks(pipeline, kafka) == []
    # A restart does not make it an old table.
    assert_ends_holding_back(pipeline, table)
    pipeline.assert_iceberg_is_current("other", "harmless")
    assert pipeline.iceberg_rows("customers") == masked(db.rows("customers"), projection)
    release_with_a_rule(pipeline, kafka, table, projection)


@pytest.mark.parametrize("make", [backed_up, detached])
def test_a_mask_in_a_chain_of_named_transforms_holds_a_look_alike_back(db, new_pipeline, kafka, make):
    create(db, "customers", ("low", "high"))
    db.execute(insert("customers", 1, 2, 101))
    pipeline = new_pipeline(db, "kafka", "iceberg")
    pipeline.rules["transform"] = [
        {"name": "adults", "source-table": f"{db.namespace}.customers", "filter": "id > 0"},
        {"name": f"{db.namespace}.safe", "source-table": "adults", "projection": HASHED},
    ]
    pipeline.catch_up()
    table = make(db)
    db.execute("CREATE TABLE harmless (id int PRIMARY KEY, age int)", "INSERT INTO harmless VALUES (1, 1)")
    run_to_the_present(pipeline)
    assert_ends_holding_back(pipeline, table)
    pipeline.assert_iceberg_is_current("harmless")
    release_with_a_rule(pipeline, kafka, table, HASHED)


@on_both
def test_a_look_alike_stays_held_back_through_a_skipped_log_until_the_file_excludes_it(db, new_pipeline, kafka):
    pipeline = masking(db, new_pipeline)
    back_up(db, "backup")
    run_to_the_present(pipeline)
    pipeline.resnapshot("--skip-log")
    run_to_the_present(pipeline)
    assert leaks(pipeline, kafka) == []
    assert_ends_holding_back(pipeline, "backup")
    pipeline.source["tables.exclude"] = db.pattern("backup")
    pipeline.catch_up()
    assert pipeline.command("status", "--max-lag", "1h").returncode == 0
    assert (delivered(pipeline, "backup"), leaks(pipeline, kafka)) == (None, [])


@on_both
def test_a_backup_is_held_back_for_the_new_name_of_a_masked_column(db, new_pipeline, kafka):
    pipeline = masking(db, new_pipeline, partitions=())
    db.execute("ALTER TABLE customers RENAME COLUMN email TO mail", "UPDATE customers SET age = 9")
    pipeline.catch_up()
    back_up(db, "backup")
    run_to_the_present(pipeline)
    assert leaks(pipeline, kafka) == []
    assert_ends_holding_back(pipeline, "backup")


def test_a_held_table_waits_until_its_rule_answers_for_every_hidden_column(db, new_pipeline, kafka):
    both = HASHED + ", MD5(note) AS note"
    pipeline = masking(db, new_pipeline, both, partitions=())
    back_up(db, "saved")
    assert_ends_holding_back(pipeline, "saved")
    [held] = pipeline.report("status")["held_back"]
    assert "SHA256(email) AS email, SHA256(note) AS note" in held["fix"]
    rule = {"source-table": f"{db.namespace}.saved", "projection": HASHED}
    pipeline.rules["transform"].append(rule)
    assert_ends_holding_back(pipeline, "saved")
    rule["projection"] += ", note"
    pipeline.catch_up()
    assert (pipeline.iceberg_rows("saved"), leaks(pipeline, kafka)) == (masked(db.rows("saved")), [])


NEW_EMAIL = ["ALTER TABLE customers ADD email_new varchar(64)", "UPDATE customers SET email_new = CONCAT('n', id)"]
TAKE_NAME = "ALTER TABLE customers RENAME COLUMN email_new TO email"
# Each is a step of a migration, which a run may or may not see by itself.
SUCCESSIONS = {
    "dropped": [*NEW_EMAIL, f"ALTER TABLE customers DROP email; {TAKE_NAME}"],
    "kept": [*NEW_EMAIL, f"ALTER TABLE customers RENAME COLUMN email TO email_old; {TAKE_NAME}"],
    "added again": ["ALTER TABLE customers DROP email, ADD email varchar(64) DEFAULT 'none'"],
}


@on_both
@running_and_stopped
@pytest.mark.parametrize("succession", SUCCESSIONS)
@pytest.mark.heavy_with(db="mysql", is_running=True)
def test_old_rows_follow_when_another_column_takes_the_name_that_a_rule_reads(
    db, new_pipeline, kafka, succession, is_running
):
    pipeline = masking(db, new_pipeline, partitions=())
    run = is_running and pipeline.start().until_started()
    for step in SUCCESSIONS[succession]:
        if run:
            read_on(run, pipeline)
        db.execute(step)
    db.execute(f"UPDATE customers SET email = 'new{MARK}' WHERE id = 1")
    if run:
        read_on(run, pipeline)
        run.stop()
    pipeline.catch_up()
    expected = {row["id"]: row["email"] for row in masked(db.rows("customers"))}
    assert {row["id"]: row["email"] for row in pipeline.iceberg_rows("customers")} == expected
    assert leaks(pipeline, kafka) == []


@on_both
@pytest.mark.parametrize("is_followed", [False, True], ids=["at once", "step by step"])
def test_a_column_that_came_and_was_renamed_while_its_table_had_another_name_is_left_out(
    db, new_pipeline, kafka, is_followed
):
    pipeline = masking(db, new_pipeline, partitions=())
    db.execute("ALTER TABLE customers RENAME TO clients")
    run_to_the_present(pipeline)
    for former in "first", "second":
        db.execute(
            f"ALTER TABLE clients RENAME COLUMN email TO {former}_email",
            "ALTER TABLE clients ADD email varchar(64)",
            f"UPDATE clients SET email = {former}_email",
        )
    if is_followed:
        run_to_the_present(pipeline)
    db.execute("ALTER TABLE clients RENAME TO customers")
    assert_ends_holding_back(pipeline, "customers")
    assert leaks(pipeline, kafka) == []


@on_both
def test_a_renamed_table_stays_held_back_when_it_gains_a_column_and_its_masked_one_is_renamed(db, new_pipeline, kafka):
    pipeline = masking(db, new_pipeline, partitions=())
    db.execute("ALTER TABLE customers RENAME TO clients", "ALTER TABLE clients ADD remark text")
    db.execute("ALTER TABLE clients RENAME COLUMN email TO contact")
    assert_ends_holding_back(pipeline, "clients")
    assert leaks(pipeline, kafka) == []


def test_a_partition_that_moves_to_a_table_with_no_rule_is_not_unmasked(db, new_pipeline, kafka):
    db.execute(f"CREATE TABLE archive ({COLUMNS}) PARTITION BY RANGE (id)")
    # With the same columns, the table would be held back from the start.
    db.execute("ALTER TABLE archive RENAME email TO contact")
    pipeline = masking(db, new_pipeline)
    db.execute("ALTER TABLE archive RENAME contact TO email")
    detach(db, "low")
    db.execute("ALTER TABLE archive ATTACH PARTITION low FOR VALUES FROM (0) TO (100)", "UPDATE archive SET age = 9")
    assert_ends_holding_back(pipeline, "archive")
    assert leaks(pipeline, kafka) == []


def test_a_detached_partition_whose_masked_column_is_renamed_is_held_back(db, new_pipeline, kafka):
    pipeline = masking(db, new_pipeline)
    detach(db, "low")
    db.execute("ALTER TABLE low RENAME email TO contact")
    assert_ends_holding_back(pipeline, "low")
    assert leaks(pipeline, kafka) == []


def assert_masked_or_held_back(pipeline, kafka, table, projection):
    """A renamed table may keep the rule of its old name, or wait for one of its own."""
    code, _ = run_to_the_present(pipeline)
    assert leaks(pipeline, kafka) == []
    pipeline.assert_iceberg_is_current("other")
    if code == 0:
        assert pipeline.iceberg_rows(table) == masked(pipeline.database.rows(table), projection)
    else:
        assert_ends_holding_back(pipeline, table)
        release_with_a_rule(pipeline, kafka, table, projection)


@on_both
@running_and_stopped
def test_a_swap_shows_neither_the_staging_table_nor_the_old_one(db, new_pipeline, kafka, is_running):
    pipeline = masking(db, new_pipeline, partitions=())
    run = is_running and pipeline.start().until_started()
    staged(db)
    if run:
        until_noticed(run, pipeline, "customers_new")
    db.execute(insert("customers_new", 4))
    swap(db, "customers_new", "customers_old")
    db.execute(insert("customers", 6), insert("customers_old", 7), "INSERT INTO other VALUES (-1)")
    if run:
        until_noticed(run, pipeline, "customers_old")
        run.stop()
    assert_masked_or_held_back(pipeline, kafka, "customers_old", HASHED)
    assert pipeline.iceberg_rows("customers") == masked(db.rows("customers"))


@on_both
@pytest.mark.parametrize(
    ("projection", "is_running"),
    [(HASHED, False), (HASHED, True), (OMITTED, False)],
    ids=["stopped", "running", "omitted"],
)
def test_a_renamed_table_is_not_unmasked_and_does_not_stop_the_others(db, new_pipeline, kafka, projection, is_running):
    pipeline = masking(db, new_pipeline, projection, partitions=())
    run = is_running and pipeline.start().until_started()
    db.execute("ALTER TABLE customers RENAME TO clients", insert("clients", 3), "INSERT INTO other VALUES (-1)")
    if run:
        until_noticed(run, pipeline, "clients")
        run.stop()
    assert_masked_or_held_back(pipeline, kafka, "clients", projection)


@on_both
@pytest.mark.parametrize(
    "statements",
    [
        ["ALTER TABLE customers RENAME TO clients", "ALTER TABLE clients RENAME COLUMN email TO mail"],
        ["DROP TABLE clients", "ALTER TABLE customers RENAME TO clients"],
    ],
    ids=["with its column", "to the name of a table that had no rule"],
)
def test_a_renamed_table_is_known_by_more_than_names(db, new_pipeline, kafka, statements):
    if "DROP" in statements[0]:
        db.execute("CREATE TABLE clients (id int PRIMARY KEY)")
    pipeline = masking(db, new_pipeline, partitions=())
    db.execute(*statements, "UPDATE clients SET age = 9", "INSERT INTO other VALUES (1)")
    code, log = run_to_the_present(pipeline)
    assert leaks(pipeline, kafka) == []
    assert code == 0 or f"{db.namespace}.clients" in log


class Migrations:
    """Random changes to `customers`. No clear value is copied to a column of another name than `email`."""

    def __init__(self, db, new_pipeline, chance):
        self.db, self.chance, self.numbers, self.run = db, chance, itertools.count(10), None
        self.column, self.partitions = "email", ["p1", "p2", "p3"]
        # A row with an age of 0 is a dead letter.
        projection = f"{chance.choice([HASHED, HASHED, OMITTED, EXCEPTED])}, 100 / age AS share"
        self.pipeline = masking(db, new_pipeline, projection, self.partitions)

    def name(self, prefix):
        return f"{prefix}_{next(self.numbers)}"

    def write(self, table="customers"):
        keys = [next(self.numbers) for _ in range(3)]
        self.db.execute(insert(table, *keys, column=self.column), f"UPDATE {table} SET age = 4 - age")

    def stop(self):
        if self.run:
            read_on(self.run, self.pipeline)
            end(self.run)
        self.run = None

    def start(self):
        """A start looks at the catalog at once."""
        self.stop()
        run = self.run = self.pipeline.start()
        wait_for(lambda: run.process.poll() is not None or ", with " in run.log, "it to start or to refuse", SOON)

    def rename_column(self):
        old, self.column = self.column, self.name("mail")
        self.db.execute(f"ALTER TABLE customers RENAME COLUMN {old} TO {self.column}")

    def replace_column(self):
        old = self.name("former")
        statements = [
            f"ALTER TABLE customers RENAME COLUMN {self.column} TO {old}",
            "ALTER TABLE customers ADD email varchar(64)",
            f"UPDATE customers SET email = {old}",
            *self.chance.choice([[], [f"ALTER TABLE customers DROP {old}"]]),
        ]
        self.db.execute(*self.chance.choice([statements, ["; ".join(statements)]]))
        self.column = "email"

    def rename_table_and_back(self):
        name = self.name("clients")
        self.db.execute(f"ALTER TABLE customers RENAME TO {name}")
        self.write(name)
        if self.chance.random() < 0.5:
            self.start()
        self.db.execute(f"ALTER TABLE {name} RENAME TO customers")

    def detach_partition(self):
        if len(self.partitions) > 1:
            if not is_postgres(self.db):
                # A partition cannot be exchanged while the table has a column that was added without a rebuild.
                self.db.execute("ALTER TABLE customers FORCE")
            detach(self.db, self.partitions.pop(1))

    def back_up(self):
        back_up(self.db, self.name("backup"), f"id, {self.column} AS email")

    def create(self, table):
        self.column, self.partitions = "email", [self.name("part") for _ in range(3)]
        create(self.db, table, self.partitions)
        self.db.execute(insert(table, 1, 101, 201))

    def swap(self):
        new, old = self.name("staging"), self.name("old")
        self.create(new)
        if self.run:
            self.start()
        self.write(new)
        swap(self.db, new, old)
        if self.chance.random() < 0.5:
            self.db.execute(f"DROP TABLE {old}")
        self.let_it_see()

    def drop_and_create(self):
        self.db.execute("DROP TABLE customers")
        self.create("customers")
        self.let_it_see()

    def let_it_see(self):
        """Nothing could tell what a column was once called, in a table that no run has seen."""
        self.stop()
        run_to_the_present(self.pipeline)

    def play(self, steps):
        for step in steps:
            if self.chance.random() < 0.5:
                self.stop()
            elif not self.run:
                self.start()
            print(self.db.name, "running:" if self.run else "stopped:", step.__name__)
            step(self)
            self.write()
        self.let_it_see()

    STEPS = (rename_column, replace_column, rename_table_and_back, detach_partition, back_up, swap, drop_and_create)


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(2, 7))])
def test_no_clear_value_gets_out_through_random_migrations(new_database, new_pipeline, kafka, kind, seed):
    chance = random.Random(seed)
    steps = chance.sample(Migrations.STEPS, len(Migrations.STEPS)) + chance.choices(Migrations.STEPS, k=2)
    # A run may stop for good, and then proves no more. So there are several short lives.
    for first in range(0, len(steps), 3):
        migrations = Migrations(new_database(kind), new_pipeline, chance)
        migrations.play(steps[first : first + 3])
        assert leaks(migrations.pipeline, kafka) == []


@on_both
@running_and_stopped
def test_an_excepted_column_stays_out_through_renames_and_may_be_dropped(db, new_pipeline, kafka, is_running):
    pipeline = masking(db, new_pipeline, EXCEPTED, partitions=())
    run = pipeline.start().until_started() if is_running else None
    db.execute("ALTER TABLE customers RENAME COLUMN email TO contact", insert("customers", 150, column="contact"))
    db.execute("ALTER TABLE customers ADD email varchar(64), ADD city varchar(9)", insert("customers", 151))
    if not run:
        assert MARK not in pipeline.command("run", "--dry-run").stdout
    else:
        run.until(lambda: 151 in [row["id"] for row in pipeline.iceberg_rows("customers")])
        run.stop()
    pipeline.catch_up()
    db.execute("ALTER TABLE customers DROP email, DROP contact", "UPDATE customers SET city = 'Rome'")
    pipeline.catch_up()
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("customers")
    assert leaks(pipeline, kafka) == []


@on_both
def test_other_columns_still_come_and_go_after_an_excepted_one_is_dropped(db, new_pipeline):
    pipeline = masking(db, new_pipeline, EXCEPTED, partitions=())
    run = pipeline.start().until_started()
    for alteration in "DROP email", "RENAME COLUMN note TO remark", "ADD city varchar(9) DEFAULT 'Rome'":
        db.execute(f"ALTER TABLE customers {alteration}", "UPDATE customers SET age = age + 1")
        run.until(lambda: pipeline.iceberg_is_current("customers"), alteration)


@on_both
def test_a_table_that_takes_the_name_with_the_excepted_column_renamed_is_held_back(db, new_pipeline, kafka):
    pipeline = masking(db, new_pipeline, EXCEPTED, partitions=())
    pipeline.source["tables"] = db.pattern("customers")
    run = pipeline.start().until_started()
    db.execute(f"CREATE TABLE staged ({COLUMNS.replace('email', 'contact')})", insert("staged", 1, column="contact"))
    swap(db, "staged", "replaced")
    run.until(lambda: run.status()["held_back"], "it to be held back")
    run.stop()
    assert leaks(pipeline, kafka) == []


@pytest.mark.parametrize(
    ("names", "words"),
    [("emial", "did you mean `email`?"), ("Email", "did you mean `email`?"), ("id, email", "leaves no column")],
)
def test_a_wrong_except_list_is_refused(check, names, words):
    source = {"type": "file", "tables": [{"name": "t", "path": "t.jsonl", "columns": "id INT, email STRING"}]}
    transform = {"source-table": "t", "projection": f"* EXCEPT ({names})"}
    result = check(json.dumps({"source": source, "transform": transform, "sink": {"type": "print"}}))
    assert (result.returncode, words in result.stdout) == (2, True)


@on_both
def test_a_backup_that_is_there_at_the_first_start_is_held_back(db, new_pipeline):
    create(db, "customers")
    db.execute(insert("customers", 1, 2), "CREATE TABLE shops (id int PRIMARY KEY, email varchar(64), city text)")
    back_up(db, "archive")
    back_up(db, "customers_emails", "id, email")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.rules["transform"] = [{"source-table": f"{db.namespace}.customers", "projection": HASHED}]
    assert MARK not in pipeline.command("run", "--dry-run").stdout
    for _ in "first start", "next start":
        assert_ends_holding_back(pipeline, "archive")
        assert [delivered(pipeline, table) for table in ("archive", "customers_emails", "shops")] == [None, None, []]

    pipeline.rules["transform"].insert(0, {"source-table": f"{db.namespace}.archive", "projection": HASHED})
    pipeline.source["tables.exclude"] = db.pattern("customers_emails")
    pipeline.catch_up()
    assert pipeline.iceberg_rows("archive") == masked(db.rows("archive"))
