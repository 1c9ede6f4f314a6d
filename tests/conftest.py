import uuid
from contextlib import ExitStack

import pytest

from servers import S3, Kafka, RestCatalog
from support.kafka import QUICK_JVM
from support.kinds import database_on, new_server
from support.pipeline import Pipeline, command
from support.pki import make_certificates
from support.replica import new_replica
from support.topics import Topics

# For each of pytest's workers. `make test` needs no more than these.
MOST_SHARED_SERVERS = 12


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Applies `heavy_with`, which marks one combination of a test's parameters as heavy."""
    for item in items:
        for mark in list(item.iter_markers("heavy_with")):
            if all(item.callspec.params[name] == value for name, value in mark.kwargs.items()):
                item.add_marker(pytest.mark.heavy)


class SharedServers(ExitStack):
    """Starts each shared server when a test first asks for it."""

    def __init__(self):
        super().__init__()
        self.started = {}

    def __call__(self, name, make):
        if name not in self.started:
            self.started[name] = self.enter_context(make())
        return self.started[name]

    def stop(self):
        self.started.clear()
        self.close()


@pytest.fixture(scope="session")
def shared_servers():
    with SharedServers() as servers:
        yield servers


@pytest.fixture(scope="module")
def servers(shared_servers):
    """The heavy tests use so many servers that they cannot all stay in memory, so a file may end by stopping them."""
    yield shared_servers
    if len(shared_servers.started) > MOST_SHARED_SERVERS:
        shared_servers.stop()


@pytest.fixture
def kafka(servers):
    return servers("kafka", lambda: Kafka({"num.partitions": "3"}, QUICK_JVM))


@pytest.fixture
def s3(servers):
    return servers("s3", S3)


@pytest.fixture
def rest(servers, s3):
    return servers("rest", lambda: RestCatalog(s3))


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("pki"))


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
def replica(request, servers, cleanup, db):
    """The database that a SQL sink writes the tables of `db` to."""
    replica = new_replica(servers, getattr(request, "param", "postgres"), db.namespace)
    cleanup.callback(replica.drop)
    return replica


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
