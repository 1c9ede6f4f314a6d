"""What an earlier release stored opens whole."""

import contextlib
import json
import shutil
import tarfile
import zlib
from decimal import Decimal
from pathlib import Path

import pytest

from servers import ROOT, wait_for
from support.kafka import create_topic, produce
from support.kinds import database_on, new_server
from support.pipeline import Pipeline, command, history, in_order
from support.topics import at
from warehouse import open_catalog, read_rows
from write_fixtures import FIXTURES, UNPACKED, change, read_as_text, timed


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_version_1_commit_is_finished_and_its_request_carried_out(cleanup, kind):
    shutil.rmtree(UNPACKED / kind, ignore_errors=True)
    with tarfile.open(ROOT / f"tests/fixtures/v1/{kind}-run.tar.gz") as archive:
        archive.extractall(UNPACKED, filter="data")
    cleanup.callback(shutil.rmtree, UNPACKED / kind)
    db = database_on(cleanup.enter_context(new_server(kind, {})), "shop")
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a varchar(9))", "INSERT INTO t VALUES (4, 'four')")
    sinks = [{"type": "iceberg", "catalog.properties.warehouse": "warehouse"}]
    pipeline = Pipeline(UNPACKED / kind, db, db.source(), sinks, {"name": "shop"})
    cleanup.callback(pipeline.close)
    commits = len(history(pipeline.iceberg("t")))

    pipeline.catch_up()
    table = pipeline.iceberg("t")
    finished = table.scan(snapshot_id=history(table)[commits].snapshot_id).to_arrow().sort_by("id")
    assert finished.to_pylist() == [{"id": 1, "a": "uno", "b": None}, {"id": 3, "a": "three", "b": Decimal("3.5")}]
    pipeline.assert_iceberg_is_current("t")


def test_a_version_1_savepoint_goes_on_as_if_the_run_had_never_stopped(kafka, tmp_path):
    file, saved = (
        shutil.copy(ROOT / "tests/fixtures/v1/windows.yaml", tmp_path),
        ROOT / "tests/fixtures/v1/windows-savepoint",
    )

    def send(*minutes):
        orders = [{"id": n % 3, "card": "ab"[n % 2], "amount": n + 0.5, "rate": n / 4, "at": at(n)} for n in minutes]
        produce(kafka, "v1-orders", orders)
        produce(kafka, "v1-payments", [{"id": n % 2, "at": at(n)} for n in minutes])

    def run(*arguments):
        result = command("run", file, "--until-caught-up", *arguments, env={"KAFKA_BROKERS": kafka.address})
        assert result.returncode == 0, result.stderr
        return in_order(map(json.loads, result.stdout.splitlines()))

    for table in "orders", "payments":
        create_topic(kafka, f"v1-{table}")
    send(1, 2, 3, 6)
    run()
    send(7, 8, 60)
    uninterrupted = run()
    shutil.rmtree(tmp_path / ".pipeline")
    assert run("-s", saved) == uninterrupted
    assert len({printed["table"] for printed in uninterrupted}) == 6


def test_a_version_1_schema_file_is_read(check, tmp_path):
    shutil.copy(ROOT / "tests/fixtures/v1/shop.schema.json", tmp_path / "orders.schema.json")
    source = "source: {type: postgres, hostname: h, username: u, tables: shop.public.orders}\nsink: {type: print}\n"
    assert (
        "did you mean `amount`"
        in check(source + "transform: {source-table: public.orders, projection: 'id, amont'}").stdout
    )


class Stored:
    """A folder of the fixtures, unpacked, with a source that holds what the release had read."""

    def __init__(self, name):
        self.fixture, self.folder, self.environment = FIXTURES / name, UNPACKED / name, {}
        self.warehouse = self.folder / "warehouse"
        shutil.rmtree(self.folder, ignore_errors=True)
        with tarfile.open(self.fixture / "stored.tar.gz") as archive:
            archive.extractall(self.folder, filter="data")
        self.file = Path(shutil.copy(self.fixture / "pipeline.yaml", self.folder))

    def fill_topics(self, kafka):
        self.environment["KAFKA_BROKERS"] = kafka.address
        for topic, partitions in json.loads((self.fixture / "topics.json").read_text()).items():
            create_topic(kafka, topic, len(partitions))
            for partition, records in enumerate(partitions):
                produce(kafka, topic, records, partition)

    def fill_database(self, db):
        """No server can be made to give the old one's numbers, so the checkpoints get this one's, and nothing new."""
        self.db, self.environment["PGPORT"] = db, str(db.server.port)
        db.execute((self.fixture / "source.sql").read_text())
        tables = db.value("SELECT string_agg(tablename, ', ') FROM pg_tables WHERE schemaname = 'shop'")
        db.execute(
            f"CREATE PUBLICATION shop FOR TABLE {tables} WITH (publish_via_partition_root = true)",
            "COMMENT ON PUBLICATION shop IS 'managed by pipeline shop'",
        )
        lsn = db.value("SELECT lsn::text FROM pg_create_logical_replication_slot('shop', 'pgoutput')")
        for path in self.folder.glob(".pipeline/shop/checkpoints/*.checkpoint"):
            checkpoint = json.loads(path.read_text().split("\n", 1)[1])
            position, details = checkpoint["source"]["position"], checkpoint["source"]["details"]
            position["lsn"] = lsn
            details["origin"]["system"] = db.value("SELECT system_identifier::text FROM pg_control_system()")
            for table in details["tables"]:
                renumber(table, db, lsn)
            body = json.dumps(checkpoint)
            path.write_text(f"pipeline-checkpoint 1 {zlib.crc32(body.encode()):08x}\n{body}")

    def run(self, *arguments):
        return command("run", self.file, "--until-caught-up", *arguments, env=self.environment)

    def catch_up(self, *arguments):
        """What it prints. A second run, on what the first has stored, must have nothing to add."""
        first, second = self.run(*arguments), self.run()
        assert first.returncode == 0, first.stderr
        assert (second.returncode, second.stdout) == (0, ""), second.stderr
        return [json.loads(line) for line in first.stdout.splitlines()]

    def iceberg(self, *table, warehouse="warehouse"):
        with open_catalog(self.folder / warehouse) as catalog:
            return catalog.load_table(table)

    def rows(self, *table, warehouse="warehouse"):
        return sorted(tuple(row.values()) for row in read_rows(self.folder / warehouse, *table))


def renumber(table, db, lsn):
    oid = db.value(f"SELECT '{table['schema']['id'][-1]}'::regclass::oid")
    table |= {
        "oid": oid,
        "leaves": {oid: {"attachment": 0, "file": db.value(f"SELECT pg_relation_filenode({oid})")}},
        "membership": db.value(f"SELECT oid FROM pg_publication_rel WHERE prrelid = {oid}"),
        "since": lsn,
    }
    for attribute in table["attributes"]:
        column = f"attrelid = {oid} AND attnum = {attribute['number']}"
        attribute["version"] = db.value(f"SELECT xmin::text::int8 FROM pg_attribute WHERE {column}")


@pytest.fixture
def unpack(request, cleanup):
    def unpack(name):
        stored = Stored(name)
        cleanup.callback(shutil.rmtree, stored.folder)
        if (stored.fixture / "topics.json").exists():
            stored.fill_topics(request.getfixturevalue("kafka"))
        else:
            stored.fill_database(database_on(cleanup.enter_context(new_server("postgres", {})), "shop"))
        return stored

    return unpack


def written(table):
    """How many rows all its commits have added, which a new copy or a repeat would raise."""
    return sum(int(snapshot.summary["added-records"] or 0) for snapshot in history(table))


def upload(s3, name, content):
    """A server that has just started may be too slow for the client's one attempt."""

    def is_written():
        with contextlib.suppress(OSError):
            s3.write(name, content)
            return True

    wait_for(is_written, f"S3 to take {name}")


def by_table(changes):
    tables = {}
    for printed in changes:
        tables.setdefault(printed["table"], []).append(tuple(printed["after"].values()))
    return {name: sorted(rows) for name, rows in tables.items()}


def test_two_version_1_sinks_of_one_type_each_go_on_from_their_own_commit(unpack):
    stored = unpack("two-sinks")
    assert stored.rows("shop", "t", warehouse="first") == [(1, "uno"), (3, "three")]
    assert stored.rows("shop", "t", warehouse="second") == [(1, "one"), (2, "two"), (3, "three")]
    stored.db.execute(
        "UPDATE t SET v = 'tres' WHERE id = 3; INSERT INTO t VALUES (4, 'four'); INSERT INTO u VALUES (2)"
    )
    stored.catch_up()
    for warehouse in "first", "second":
        assert stored.rows("shop", "t", warehouse=warehouse) == [(1, "uno"), (3, "tres"), (4, "four")]
        assert written(stored.iceberg("shop", "t", warehouse=warehouse)) == 3 + 1 + 2
    assert stored.rows("shop", "u", warehouse="first") == [(1,), (2,)]
    assert not (stored.folder / "second/shop/u").exists()


def test_version_1_offsets_go_on_in_each_partition_with_their_watermark_and_window(unpack, kafka):
    stored = unpack("offsets")
    produce(kafka, "v1-offsets", timed(4, 21))
    produce(kafka, "v1-offsets", timed(14, 22), partition=1)
    produce(kafka, "v1-offsets-more", timed(23))
    assert by_table(stored.catch_up()) == {
        "t": [(minute, at(minute)) for minute in (4, 14, 21, 22, 23)],
        "late": [(4, at(4))],
        "sums": [(at(10), at(20), 4, 11 + 12 + 13 + 14)],
    }


def test_a_version_1_state_on_s3_is_taken_over_with_its_window(unpack, kafka, s3):
    stored = unpack("s3-state")
    stored.environment |= {"S3_ENDPOINT": s3.endpoint, "S3_KEY": s3.access_key, "S3_SECRET": s3.secret_key}
    for path in filter(Path.is_file, stored.folder.glob("bucket/**/*")):
        upload(s3, str(path.relative_to(stored.folder / "bucket")), path.read_bytes())
    produce(kafka, "v1-s3-state", timed(14, 21))
    assert by_table(stored.catch_up()) == {
        "t": [(14, at(14)), (21, at(21))],
        "sums": [(at(10), at(20), 4, 11 + 12 + 13 + 14)],
    }


def test_a_version_1_changelog_gets_its_stored_commit_and_counts_on(unpack, kafka):
    stored = unpack("changelog")
    assert len(stored.rows("default", "t")) == 7
    produce(kafka, "v1-changelog", [change(4, "a", None), change(6, None, "d")])
    stored.catch_up()
    changes = [
        *(("c", key, "a") for key in range(1, 6)),
        *[("u", 1, "b"), ("d", 2, "a"), ("u", 3, "c"), ("d", 4, "a"), ("c", 6, "d")],
    ]
    rows = read_rows(stored.warehouse, "default", "t")
    found = sorted((row["_sequence"], (row["_op"], row["id"], row["v"])) for row in rows)
    assert found == list(enumerate(changes, 1))


def test_version_1_deletion_vectors_keep_their_rows_deleted_as_more_are_added(unpack, kafka):
    stored = unpack("deletion-vectors")
    assert stored.rows("default", "t") == [(1, "b"), (3, "a"), (4, "a"), (5, "a")]
    assert list(stored.warehouse.glob("default/t/data/*.puffin"))
    produce(kafka, "v1-deletion-vectors", [change(4, "a", None), change(1, "b", "d")])
    stored.catch_up()
    assert stored.rows("default", "t") == [(1, "d"), (3, "c"), (5, "a")]
    table = stored.iceberg("default", "t")
    assert (table.format_version, written(table)) == (3, 5 + 1 + 1 + 1)


def test_a_version_1_savepoint_goes_on_from_the_markers_of_tables_that_are_ahead(unpack, kafka):
    stored = unpack("markers")
    produce(kafka, "v1-markers", [change(2, "a", None), change(3, None, "c")])
    stored.catch_up("-s", stored.folder / "savepoint")
    assert stored.rows("default", "t") == [(1, "b"), (3, "c")]
    assert written(stored.iceberg("default", "t")) == 2 + 1 + 1


def test_version_1_rules_of_every_kind_are_no_edit_and_give_what_the_release_gave(unpack):
    stored = unpack("rules")
    stored.db.execute((stored.fixture / "later.sql").read_text())
    text = stored.file.read_text()
    stored.file.write_text(text.replace("ROUND(price, 1)", "ROUND(price, 0)").replace("gap: 5m", "gap: 6m"))
    refusal = stored.run()
    assert refusal.returncode == 1, refusal.stderr
    assert "shop.functions" in refusal.stderr and "made.sessions" in refusal.stderr

    stored.file.write_text(text)
    stored.catch_up()
    assert read_as_text(stored.warehouse) == json.loads((stored.fixture / "results.json").read_text())


def test_version_1_groups_of_padded_text_take_later_rows_of_the_same_value(unpack):
    stored = unpack("padded-groups")
    stored.db.execute(
        f"INSERT INTO t VALUES (5, 'ab', 16, '{at(5)}'), (6, 'abcdefgh', 32, '{at(6)}')",
        "UPDATE t SET amount = 64 WHERE id = 3; DELETE FROM t WHERE id = 4",
        f"INSERT INTO t VALUES (7, 'd', 128, '{at(20)}')",
    )
    stored.catch_up()
    assert stored.rows("shop", "totals") == [("ab      ", 3, 81), ("abcdefgh", 2, 34), ("d       ", 1, 128)]
    assert [row[2:] for row in stored.rows("shop", "closed")] == [("ab      ", 3), ("abcdefgh", 2)]
    assert stored.rows("shop", "codes") == [(3,)]
