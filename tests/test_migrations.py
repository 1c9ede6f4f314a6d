"""An application's everyday migrations, one after another, under writes and kills. None may stop the run."""

import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pymysql
import pytest

from servers import wait_for
from support.kafka import current_rows, read_topic
from support.kinds import between, on
from support.outcomes import assert_ends_holding_back, until_current
from support.search import new_indexes

ROWS = 300
TABLES = ["book", "member", "loan", "author", "wrote", "fee"]
MONTH = "FOR VALUES FROM ('2026-{0:02}-01') TO ('2026-{1:02}-01')"


def postgres_schema(db):
    db.execute(
        "CREATE EXTENSION citext SCHEMA public",
        "CREATE TYPE shelf AS ENUM ('new', 'old', 'rare')",
        """CREATE TABLE book (id int PRIMARY KEY, hits int, price numeric(4, 2), fine numeric(5, 2),
           pages smallint, shelf shelf)""",
        "CREATE TABLE member (id int PRIMARY KEY, hits int, email text, joined date, active int, phone text, fax text)",
        "CREATE TABLE loan (id int PRIMARY KEY, hits int, book int NOT NULL)",
        "CREATE TABLE author (id int PRIMARY KEY, hits int, name text)",
        "CREATE TABLE wrote (author int, book int, hits int, PRIMARY KEY (author, book))",
        "CREATE TABLE topic (id int PRIMARY KEY, name text); CREATE TABLE tongue (id int PRIMARY KEY)",
        "CREATE TABLE fee (id int, day date, hits int, PRIMARY KEY (id, day)) PARTITION BY RANGE (day)",
        *(f"CREATE TABLE fee_{month} PARTITION OF fee {MONTH.format(month, month + 1)}" for month in (1, 2, 3)),
        db.fill("book", "n, 0, 9.99, 1.5, n, 'old'", ROWS),
        db.fill("member", "n, 0, 'A' || n, date '2026-01-01', n % 2, '1', '2'", ROWS),
        db.fill("loan", "n, 0, n", ROWS),
        db.fill("author", "n, 0, 'a'", ROWS),
        db.fill("wrote", "n, n, 0", ROWS),
        db.fill("topic", "n, 't'", 5),
        db.fill("tongue", "n", 5),
        db.fill("fee", "n, date '2026-01-01' + n % 89, 0", ROWS),
    )


# Each list has the transactions of one migration.
POSTGRES = {
    "longer key": ["ALTER TABLE loan ALTER id TYPE bigint"],
    "nullable column": ["ALTER TABLE member ADD nick varchar", "UPDATE member SET nick = 'n' WHERE id < 5"],
    "constant default": ["ALTER TABLE loan ADD late boolean NOT NULL DEFAULT false"],
    "later default": ["ALTER TABLE loan ADD via text", "ALTER TABLE loan ALTER via SET DEFAULT 'web'"],
    "dropped default": [
        "ALTER TABLE member ADD tier text NOT NULL DEFAULT 'a'; ALTER TABLE member ALTER tier DROP DEFAULT"
    ],
    "volatile default": ["ALTER TABLE member ADD token uuid NOT NULL DEFAULT gen_random_uuid()"],
    "varchar to text": ["ALTER TABLE member ALTER nick TYPE text"],
    "text to varchar": ["ALTER TABLE author ALTER name TYPE varchar(50)"],
    "more digits": ["ALTER TABLE book ALTER price TYPE numeric(10, 2)", "UPDATE book SET price = 12345.5 WHERE id = 1"],
    "more scale": ["ALTER TABLE book ALTER fine TYPE numeric(12, 4)", "UPDATE book SET fine = 1.2345 WHERE id = 1"],
    "integer to decimal": ["ALTER TABLE book ALTER pages TYPE numeric(10, 2)"],
    "unbounded decimal": ["ALTER TABLE book ALTER price TYPE numeric", "UPDATE book SET price = 1.555 WHERE id = 1"],
    "date to timestamp": ["ALTER TABLE member ALTER joined TYPE timestamp"],
    "timestamp to timestamptz": ["SET timezone = 'UTC'; ALTER TABLE member ALTER joined TYPE timestamptz"],
    "integer to boolean": ["ALTER TABLE member ALTER active TYPE boolean USING active::boolean"],
    "shorter key": ["ALTER TABLE loan ALTER id TYPE int"],
    "text to jsonb": [
        "ALTER TABLE author ADD facts text",
        """UPDATE author SET facts = '{"b":1,   "a":2}'""",
        "ALTER TABLE author ALTER facts TYPE jsonb USING facts::jsonb",
    ],
    "text to uuid": [
        "ALTER TABLE author ADD code text",
        "UPDATE author SET code = upper(md5(id::text))",
        "ALTER TABLE author ALTER code TYPE uuid USING code::uuid",
    ],
    "text to citext": ["ALTER TABLE member ALTER email TYPE public.citext"],
    "new label": ["ALTER TYPE shelf ADD VALUE 'lost'", "UPDATE book SET shelf = 'lost' WHERE id < 5"],
    "renamed label": ["ALTER TYPE shelf RENAME VALUE 'old' TO 'used'"],
    "new enum": [
        """ALTER TYPE shelf RENAME TO former; CREATE TYPE shelf AS ENUM ('used', 'lost');
           ALTER TABLE book ALTER shelf TYPE shelf USING shelf::text::shelf; DROP TYPE former"""
    ],
    "renamed column": ["ALTER TABLE author RENAME name TO title"],
    "dropped column": ["ALTER TABLE member DROP fax"],
    "column of another type": ["ALTER TABLE member DROP phone; ALTER TABLE member ADD phone bigint"],
    "swapped columns": [
        "ALTER TABLE loan ADD wide bigint NOT NULL DEFAULT 0",
        "UPDATE loan SET wide = book",
        "ALTER TABLE loan RENAME book TO t; ALTER TABLE loan RENAME wide TO book; ALTER TABLE loan RENAME t TO wide",
        "ALTER TABLE loan DROP wide",
    ],
    "not null": [
        "UPDATE loan SET via = 'x'",
        "ALTER TABLE loan ALTER via SET NOT NULL",
        "CREATE INDEX CONCURRENTLY ON loan (via)",
    ],
    "vacuum full": ["VACUUM FULL loan"],
    "cluster": ["CLUSTER loan USING loan_pkey"],
    "reindex": ["REINDEX TABLE CONCURRENTLY loan"],
    "renamed table": ["ALTER TABLE topic RENAME TO genre", "UPDATE genre SET name = 'g' WHERE id = 1"],
    "new partition": [
        f"CREATE TABLE fee_4 PARTITION OF fee {MONTH.format(4, 5)}",
        "INSERT INTO fee VALUES (0, '2026-04-02', 0)",
    ],
    "attached partition": [
        "CREATE TABLE fee_5 (LIKE fee INCLUDING ALL)",
        f"ALTER TABLE fee ATTACH PARTITION fee_5 {MONTH.format(5, 6)}",
    ],
    "dropped partition": ["DROP TABLE fee_1"],
    "detached partition": ["ALTER TABLE fee DETACH PARTITION fee_2 CONCURRENTLY"],
    "rewritten partition": ["VACUUM FULL fee_3"],
    "dropped empty partition": ["DROP TABLE fee_5"],
    "generated column": ["ALTER TABLE genre ADD twice int GENERATED ALWAYS AS (id * 2) STORED"],
    "key of another type": [
        """ALTER TABLE author ADD uuid uuid NOT NULL DEFAULT gen_random_uuid(); ALTER TABLE author DROP id;
           ALTER TABLE author RENAME uuid TO id; ALTER TABLE author ADD PRIMARY KEY (id)"""
    ],
    "text to array": ["ALTER TABLE author ALTER title TYPE text[] USING ARRAY[title]"],
    "truncate": ["TRUNCATE tongue", "INSERT INTO tongue VALUES (9)"],
    "moved table": ["CREATE SCHEMA archive", "ALTER TABLE tongue SET SCHEMA archive"],
}
# After its first transaction, each of these has a table with no key, which is held back.
POSTGRES_WITH_A_GAP = {
    "new key": ["ALTER TABLE wrote DROP CONSTRAINT wrote_pkey", "ALTER TABLE wrote ADD id bigserial PRIMARY KEY"],
    "restored table": [
        "DROP TABLE loan; CREATE TABLE loan (id int, hits int); INSERT INTO loan VALUES (1, 0), (-1, 0)",
        "ALTER TABLE loan ADD PRIMARY KEY (id)",
    ],
    "backup": ["CREATE TABLE book_backup AS SELECT * FROM book", "DROP TABLE book_backup"],
    "link table": [
        """CREATE TABLE tagged (book int NOT NULL, tag int NOT NULL, UNIQUE (book,
           tag)); INSERT INTO tagged VALUES (1, 1)""",
        "ALTER TABLE tagged REPLICA IDENTITY USING INDEX tagged_book_tag_key",
    ],
}


def mysql_schema(db):
    partitions = ", ".join(f"PARTITION p{month} VALUES LESS THAN ('2026-{month + 1:02}-01')" for month in (1, 2, 3))
    db.execute(
        """CREATE TABLE book (id int PRIMARY KEY, hits int, price decimal(4, 2), fine decimal(5, 2), pages smallint,
           shelf enum('new', 'old'))""",
        """CREATE TABLE member (id int PRIMARY KEY, hits int, email varchar(20), joined date, active int,
           phone text, fax text)""",
        """CREATE TABLE loan (id int PRIMARY KEY, hits int, book int NOT NULL,
           CONSTRAINT lent FOREIGN KEY (book) REFERENCES book (id) ON DELETE CASCADE)""",
        "CREATE TABLE author (id int PRIMARY KEY, hits int, name varchar(20)) CHARACTER SET latin1",
        "CREATE TABLE wrote (author int, book int, hits int, PRIMARY KEY (author, book))",
        "CREATE TABLE topic (id int PRIMARY KEY, name text); CREATE TABLE tongue (id int PRIMARY KEY)",
        f"""CREATE TABLE fee (id int, day date, hits int, PRIMARY KEY (id,
           day)) PARTITION BY RANGE COLUMNS (day) ({partitions})""",
        db.fill("book", "n, 0, 9.99, 1.5, n, 'old'", ROWS),
        db.fill("member", "n, 0, CONCAT('A', n), '2026-01-01', n % 2, '1', '2'", ROWS),
        db.fill("loan", "n, 0, n", ROWS),
        db.fill("author", "n, 0, 'é'", ROWS),
        db.fill("wrote", "n, n, 0", ROWS),
        db.fill("topic", "n, 't'", 5),
        db.fill("tongue", "n", 5),
        db.fill("fee", "n, '2026-01-01' + INTERVAL n % 89 DAY, 0", ROWS),
    )


MYSQL = {
    "longer key": ["ALTER TABLE loan MODIFY id bigint", "DELETE FROM book WHERE id = 300"],
    "unsigned key": ["ALTER TABLE loan MODIFY id bigint unsigned"],
    "nullable column": ["ALTER TABLE member ADD nick varchar(9) AFTER id", "UPDATE member SET nick = 'n' WHERE id < 5"],
    "constant default": ["ALTER TABLE loan ADD late boolean NOT NULL DEFAULT false"],
    "boolean with a 2": ["UPDATE loan SET late = 2 WHERE id = 7"],
    "later default": ["ALTER TABLE loan ADD via varchar(9)", "ALTER TABLE loan ALTER via SET DEFAULT 'web'"],
    "varchar to text": ["ALTER TABLE member MODIFY nick text"],
    "longer varchar": ["ALTER TABLE member MODIFY email varchar(300)"],
    "character set": ["ALTER TABLE author CONVERT TO CHARACTER SET utf8mb4"],
    "more digits": ["ALTER TABLE book MODIFY price decimal(10, 2)"],
    "more scale": ["ALTER TABLE book MODIFY fine decimal(12, 4)", "UPDATE book SET fine = 1.2345 WHERE id = 1"],
    "integer to decimal": ["ALTER TABLE book MODIFY pages decimal(10, 2)"],
    "date to datetime": ["ALTER TABLE member MODIFY joined datetime"],
    "datetime to timestamp": ["ALTER TABLE member MODIFY joined timestamp(3) NULL"],
    "integer to boolean": ["ALTER TABLE member MODIFY active boolean"],
    "shorter key": ["ALTER TABLE loan MODIFY id int"],
    "text to json": [
        "ALTER TABLE author ADD facts text",
        """UPDATE author SET facts = '{"b":1}'""",
        "ALTER TABLE author MODIFY facts json",
    ],
    "new label": [
        "ALTER TABLE book MODIFY shelf enum('new', 'old', 'lost')",
        "UPDATE book SET shelf = 'lost' WHERE id < 5",
    ],
    "renamed column": ["ALTER TABLE author RENAME COLUMN name TO title"],
    "dropped column": ["ALTER TABLE member DROP fax"],
    "column of another type": ["ALTER TABLE member DROP phone, ADD phone bigint"],
    "not null": [
        "UPDATE loan SET via = 'x'",
        "ALTER TABLE loan MODIFY via varchar(9) NOT NULL",
        "CREATE INDEX via ON loan (via)",
    ],
    "optimize": ["OPTIMIZE TABLE loan", "DELETE FROM book WHERE id = 299"],
    "renamed table": ["RENAME TABLE topic TO genre", "UPDATE genre SET name = 'g' WHERE id = 1"],
    "new partition": ["ALTER TABLE fee ADD PARTITION (PARTITION p4 VALUES LESS THAN ('2026-05-01'))"],
    "dropped partition": ["ALTER TABLE fee DROP PARTITION p1"],
    "truncated partition": ["ALTER TABLE fee TRUNCATE PARTITION p2"],
    "dropped empty partition": ["ALTER TABLE fee DROP PARTITION p4"],
    "generated column": ["ALTER TABLE genre ADD twice int AS (id * 2) STORED"],
    "new key": ["ALTER TABLE wrote DROP PRIMARY KEY", "ALTER TABLE wrote ADD id bigint AUTO_INCREMENT PRIMARY KEY"],
    "online migration": [
        "CREATE TABLE _author_new LIKE author; ALTER TABLE _author_new ADD born date",
        "INSERT INTO _author_new SELECT *, NULL FROM author",
        "RENAME TABLE author TO _author_old, _author_new TO author; DROP TABLE _author_old",
    ],
    "dropped foreign key": ["ALTER TABLE loan DROP FOREIGN KEY lent", "DELETE FROM book WHERE id = 298"],
    "backup": ["CREATE TABLE tongue_backup LIKE tongue", "INSERT INTO tongue_backup SELECT * FROM tongue"],
    "truncate": ["TRUNCATE tongue", "INSERT INTO tongue VALUES (9)"],
}


@contextmanager
def writing(db, tables):
    """Counts hits all the while. A write that a migration gets in the way of is given up."""
    is_over = threading.Event()

    def write():
        with db.connect() as connection, connection.cursor() as cursor:
            while not is_over.wait(0.03):
                for table in tables:
                    with suppress(psycopg.Error, pymysql.Error):
                        cursor.execute(count_hit(db, table))

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        is_over.set()
        writer.join()


def shape(rows):
    """How many rows there are, and how many values and distinct values each column has. `hits` changes all the time."""
    columns = (
        {name: [str(row[name]) for row in rows if row[name] is not None] for name in rows[0] if name != "hits"}
        if rows
        else {}
    )
    return frozenset({len(rows)} | {(name, len(values), len(set(values))) for name, values in columns.items()})


class Reader:
    """Polls a sink's tables, and notes each state that they show and that the source's tables have had."""

    def __init__(self, pipeline, tables, read_rows):
        self.pipeline, self.tables, self.read_rows = pipeline, tables, read_rows
        self.had = {table: set() for table in tables}
        self.seen = {table: {} for table in tables}
        self.migration = None
        self.is_over = threading.Event()
        self.thread = ThreadPoolExecutor(1)

    def __enter__(self):
        self.note_source()
        self.polling = self.thread.submit(self.poll)
        return self

    def __exit__(self, *_):
        self.is_over.set()
        self.polling.result()
        self.thread.shutdown()

    def poll(self):
        while not self.is_over.wait(0.05):
            for table in self.tables:
                self.seen[table].setdefault(shape(self.read_rows(table)), self.migration)

    def note_source(self):
        for table in self.tables:
            self.had[table].add(shape(self.pipeline.database.rows(table)))

    def false_states(self):
        """A table may keep a column that the source has lost."""
        seen = [(table, state, name) for table in self.tables for state, name in self.seen[table].items()]
        return [(name, table, state) for table, state, name in seen if not any(had <= state for had in self.had[table])]


def count_hit(db, table):
    if is_mysql(db):
        return f"UPDATE {table} SET hits = hits + 1 ORDER BY hits LIMIT 1"
    return f"UPDATE {table} SET hits = hits + 1 WHERE ctid = (SELECT ctid FROM {table} ORDER BY hits LIMIT 1)"


def is_mysql(db):
    return db.source()["type"] == "mysql"


def ids_and_hits(rows):
    return sorted((str(row["id"]) if isinstance(row["id"], uuid.UUID) else row["id"], row["hits"]) for row in rows)


def migrate(pipeline, read_rows):
    """Returns the migrations after which `read_rows` has shown a table that never was, each with that table."""
    db = pipeline.database
    migrations = MYSQL if is_mysql(db) else POSTGRES | POSTGRES_WITH_A_GAP
    (mysql_schema if is_mysql(db) else postgres_schema)(db)
    pipeline.catch_up()

    read_whole = []
    # An online migration's own triggers would carry the writes to `author`.
    written = [table for table in TABLES if table != "author" or not is_mysql(db)]
    with writing(db, written), Reader(pipeline, TABLES, read_rows) as reader:
        for name, transactions in migrations.items():
            reader.migration = name
            runs_before = len(pipeline.runs)
            live = pipeline.start().until_started()
            for transaction in transactions:
                db.execute(transaction)
                reader.note_source()
                if name in POSTGRES_WITH_A_GAP and not is_mysql(db):
                    live.until_logged("is not captured")
            assert live.process.poll() is None, f"{name}: {live.log}"
            live.kill()
            last = pipeline.start("--until-caught-up")
            if last.wait() != 0 and "is paused" in last.log and "it has no key" in last.log:
                # The search sink's table has had no key between two statements.
                pipeline.resnapshot(f"{db.namespace}.wrote")
                last = pipeline.start("--until-caught-up")
            assert last.wait() == 0, f"{name}: {last.log}"
            if any(re.search(r"copying \S+ again", run.log) for run in pipeline.runs[runs_before:]):
                read_whole.append(name)

    pipeline.catch_up()
    print(f"{len(read_whole)} of {len(migrations)} migrations have read a whole table again: {read_whole}")
    print(f"the reader has seen {sum(map(len, reader.seen.values()))} states")
    verified = pipeline.command("verify")
    assert verified.returncode == 0, verified.stdout
    for table in TABLES:
        assert ids_and_hits(read_rows(table)) == ids_and_hits(db.rows(table)), table
    return reader.false_states()


@pytest.mark.heavy
@on("postgres", "mysql")
@pytest.mark.timeout(1200)
def test_no_migration_stops_the_run(db, new_pipeline, kafka):
    pipeline = new_pipeline(db, "kafka", "iceberg")
    assert migrate(pipeline, pipeline.iceberg_rows) == []
    for table in TABLES:
        # A change between the loss of a key and the next one is a record with no key.
        keyed = [record for record in read_topic(kafka, f"{db.namespace}.{table}") if record.key is not None]
        assert ids_and_hits(current_rows(keyed)) == ids_and_hits(db.rows(table)), table


@between(
    "heavy postgres>postgres", "heavy postgres>mysql", "heavy mysql>postgres", "heavy mysql>mysql", "mysql>mariadb"
)
@pytest.mark.timeout(1200)
def test_no_migration_stops_a_sql_sink(db, replica, new_pipeline):
    false_states = migrate(new_pipeline(db, replica.block()), replica.rows)
    # MySQL commits an ALTER by itself, just before the rows that go with it.
    assert false_states == [] or replica.type == "mysql"


@pytest.mark.heavy
@on("postgres", "mysql")
@pytest.mark.timeout(1200)
def test_no_migration_stops_the_search_sink(db, servers, new_pipeline):
    indexes = new_indexes(servers, "opensearch", db.namespace)
    pipeline = new_pipeline(db, indexes.block())
    # Some tables have no key for a while, and so no ids.
    pipeline.settings["on-table-error"] = "pause"

    def read_rows(table):
        """A swap ends a read of the old index, and a document has no field for a later column."""
        documents = wait_for(lambda: indexes.try_rows(table), "a whole read")
        columns = dict.fromkeys(name for document in documents for name in document)
        return [columns | document for document in documents]

    migrate(pipeline, read_rows)


def test_a_table_that_is_made_again_waits_for_an_administrators_publication(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE other (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    db.execute(f"CREATE PUBLICATION {db.name} FOR TABLE t, other")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"] = db.pattern("t", "other")
    pipeline.catch_up()
    live = pipeline.start().until_started()
    db.execute("DROP TABLE t; CREATE TABLE t (id int); INSERT INTO t VALUES (2)")
    live.until_logged("is not captured yet")
    db.execute("INSERT INTO other VALUES (1)")
    until_current(live, pipeline, "other")
    live.stop()

    db.execute("ALTER TABLE t ADD PRIMARY KEY (id)")
    assert_ends_holding_back(pipeline, "t")
    db.execute(f"ALTER PUBLICATION {db.name} ADD TABLE t")
    pipeline.catch_up()
    pipeline.assert_iceberg_is_current("t")
