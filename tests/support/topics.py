import uuid
from datetime import datetime, timedelta

from .kafka import create_topic, produce


def at(minutes, seconds=0):
    return str(datetime(2026, 3, 1, 10) + timedelta(minutes=minutes, seconds=seconds))


class Topics:
    """Topics for one test, which stand in for a database. Table `t` is read from the topic NAME-t."""

    def __init__(self, kafka):
        self.kafka, self.tables = kafka, []
        self.name = self.namespace = f"t{uuid.uuid4().hex[:10]}"

    def topic(self, table):
        return f"{self.name}-{table}"

    def declare(self, table, columns, partitions=1, **more):
        create_topic(self.kafka, self.topic(table), partitions)
        self.tables.append(
            {"name": table, "topic": self.topic(table), **more} | ({"columns": columns} if columns else {})
        )

    def send(self, table, *records, partition=0):
        produce(self.kafka, self.topic(table), records, partition)

    def source(self):
        return {"type": "kafka", "properties.bootstrap.servers": self.kafka.address, "tables": self.tables}

    def route(self):
        """Gives the pipeline's topics the test's own prefix."""
        return {"source-table": r"\.*", "sink-table": f"{self.name}.<>", "replace-symbol": "<>"}
