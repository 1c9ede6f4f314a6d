"""The Kafka sink and source in the conformance suite. Topics are read and written with confluent-kafka."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from conformance import Block, Change, Feature, Guarantee, HistorySinkDriver, Table, parse_json
from conformance.sources import DeclaredDriver
from servers import Kafka, free_port
from support.kafka import QUICK_JVM, Record, create_topic, produce, read_topic
from support.proxy import Proxy

# The API key of an EndTxn request, which follows the four bytes of its length.
END_TRANSACTION = b"\x00\x1a"


class KafkaSink(HistorySinkDriver):
    name = "kafka"
    guarantee = Guarantee.EXACTLY_ONCE
    features = (
        Feature.SCHEMA_CHANGES | Feature.WIDENING | Feature.TRUNCATE | Feature.KEYLESS_TABLES | Feature.LOST_REPLY
    )
    gives_json = True

    proxy: Proxy | None = None

    @cached_property
    def broker(self) -> Kafka:
        broker: Kafka = self.fixture("kafka")
        return broker

    def block(self) -> Block:
        block: Block = {"type": "kafka", "debezium-json.truncate-records.enabled": True}
        if self.proxy:
            address = f"127.0.0.1:{self.proxy.port}"
            return block | {"properties.bootstrap.servers": address, "properties.transaction.timeout.ms": 4000}
        return block | {"properties.bootstrap.servers": self.broker.address}

    def await_commits(self, table: Table) -> None:
        read_topic(self.broker, table.id, settled=True)

    def history(self, table: Table) -> list[Change]:
        """A truncate goes to every partition, so each record is placed by how many truncates it follows in its own."""
        truncates: Counter[int] = Counter()
        periods: defaultdict[int, list[Change]] = defaultdict(list)
        for record in read_topic(self.broker, table.id, settled=False):
            if record.value["op"] == "t":
                truncates[record.partition] += 1
            else:
                periods[truncates[record.partition]].append(to_change(table, record))

        history = periods[0]
        for number in range(max(truncates.values(), default=0)):
            history += [Change("t"), *periods[number + 1]]
        return history

    def use_proxy(self) -> None:
        """A client goes to the address that a broker advertises, so this needs a broker of its own."""
        self.proxy = self.cleanup.enter_context(Proxy())
        broker = Kafka(java_options=QUICK_JVM)
        self.proxy.target_port = broker.port
        direct = f"127.0.0.1:{free_port()}"
        broker.settings["listeners"] += f",DIRECT://{direct}"
        broker.settings["advertised.listeners"] = f"PLAINTEXT://127.0.0.1:{self.proxy.port},DIRECT://{direct}"
        broker.settings["listener.security.protocol.map"] = "PLAINTEXT:PLAINTEXT,DIRECT:PLAINTEXT,CONTROLLER:PLAINTEXT"
        broker.settings["inter.broker.listener.name"] = "DIRECT"
        self.broker = self.cleanup.enter_context(broker)
        self.broker.address = direct

    @contextmanager
    def losing_replies(self) -> Iterator[None]:
        assert self.proxy
        self.proxy.mutes = lambda request: request[4:6] == END_TRANSACTION
        yield
        self.proxy.mutes = lambda request: False


def to_change(table: Table, record: Record) -> Change:
    value = record.value
    change = Change(value["op"], value["before"], value["after"])
    key = {column: change.row[column] for column in table.key}
    assert (record.key and parse_json(record.key)) == (key or None), f"{record} has the wrong key"
    return change


class KafkaSource(DeclaredDriver):
    name = "kafka"
    features = Feature.RESUMES

    def block(self) -> Block:
        address = self.fixture("kafka").address
        return {"type": "kafka", "properties.bootstrap.servers": address, "tables": self.declarations}

    def create_log(self, table: Table) -> Block:
        create_topic(self.fixture("kafka"), topic(table))
        return {"topic": topic(table)}

    def append(self, table: Table, records: list[bytes]) -> None:
        produce(self.fixture("kafka"), topic(table), records)


def topic(table: Table) -> str:
    """The topic that a table is read from. The one that is named by its id alone is the sink's."""
    return f"{table.id}.input"
