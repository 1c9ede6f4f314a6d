import re
import uuid
from contextlib import ExitStack

import pytest

from servers import S3, Kafka, RestCatalog
from support.kafka import QUICK_JVM
from support.kinds import database_on, new_server
from support.pipeline import Pipeline, command
from support.topics import Topics

# Left to `make test-all`, so that `make test` fits CI's time.
SLOW = [
    r"test_(shards|savepoints|s3_state|verify|windows|connect_formats)\.py.*mysql",
    r"test_a_crash_between_any_two_steps.*(snapshot.*postgres|log.*mysql)",
    r"test_kills_at_random_moments|test_a_crash_in_the_very_first_checkpoint.*(stored|prepared)",
    r"test_random_ddl_writes_and_kills.*postgres",
    r"^tests/test_faults.*local",
    r"test_crashes_on_rest_and_s3|test_a_catalog_on_postgresql|test_a_hadoop_table.*2",
    r"test_a_commit_whose_answer_is_lost|test_a_standby_waits.*s3|test_planted_rows_are_named.False",
    r"test_a_transaction_longer_than_kafkas_timeout.*mysql|test_the_kafka_example_runs|test_the_examples_with_windows",
    r"test_compaction_beside_writes|test_constant_writes_raise_no_alarm|test_types_schema_changes_and_merges",
    r"test_three_shards_outlast_kills|test_a_pipeline_with_a_window_is_split",
    r"test_an_interrupted_snapshot.*keyless|test_keys_of_any_type.*(float8|bytea|numeric-|smallint)",
    r"(test_a_promoted_replica|test_checkpoints_advance_while_idle).*no-gtids|not_yet_visible.*by commit locks",
    r"each_others_certificates.*mysql|test_a_savepoint_is_moved.*stop-|test_a_toasted_value_survives.*FULL",
    r"test_a_crash_on_either_side_of_a_change.*(stored:3|table-committed).*postgres|alias bomb",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(re.search(pattern, item.nodeid) for pattern in SLOW):
            item.add_marker(pytest.mark.heavy)


@pytest.fixture(scope="session")
def servers():
    """Starts each shared server when a test first asks for it."""
    started = {}
    with ExitStack() as stack:

        def get(name, make):
            if name not in started:
                started[name] = stack.enter_context(make())
            return started[name]

        yield get


@pytest.fixture
def kafka(servers):
    return servers("kafka", lambda: Kafka({"num.partitions": "3"}, QUICK_JVM))


@pytest.fixture
def s3(servers):
    return servers("s3", S3)


@pytest.fixture
def rest(servers, s3):
    return servers("rest", lambda: RestCatalog(s3))


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_database(servers, cleanup):
    """A database on the shared server of that kind, or with `settings` on a server of the test's own."""

    def make(kind="postgres", settings=None):
        if settings is None:
            server = servers(kind, lambda: new_server(kind, {}))
        else:
            server = cleanup.enter_context(new_server(kind, settings))
        database = database_on(server, f"t{uuid.uuid4().hex[:10]}")
        cleanup.callback(database.drop)
        return database

    return make


@pytest.fixture
def db(request, new_database):
    return new_database(getattr(request, "param", "postgres"))


@pytest.fixture
def topics(kafka):
    return Topics(kafka)


@pytest.fixture
def check(tmp_path):
    """Runs a command on a file with this text."""

    def check(text, *arguments, name="validate"):
        (tmp_path / "orders.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return command(name, "orders.yaml", *arguments, cwd=tmp_path)

    return check


@pytest.fixture
def new_pipeline(request, tmp_path, cleanup):
    """A pipeline from every table of a database. A sink is a block, or the name of a type."""

    def block(sink):
        if sink == "kafka":
            return {"type": "kafka", "properties.bootstrap.servers": request.getfixturevalue("kafka").address}
        if sink == "iceberg":
            return {"type": "iceberg", "catalog.properties.warehouse": "warehouse"}
        return {"type": sink} if isinstance(sink, str) else sink

    def make(database, *sinks, chunk=None):
        source = database.source() | ({"scan.incremental.snapshot.chunk.size": chunk} if chunk else {})
        settings = {"name": database.name, "checkpoint.interval": "200ms"}
        pipeline = Pipeline(tmp_path, database, source, [block(sink) for sink in sinks], settings)
        cleanup.callback(pipeline.close)
        return pipeline

    return make
