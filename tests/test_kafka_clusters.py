"""A cluster of three brokers, and a schema registry behind HTTPS."""

import pytest
from confluent_kafka.admin import NewTopic

from servers import Kafka, wait_for
from servers.kafka import Controller
from support.kafka import QUICK_JVM, admin, read_topic
from support.pki import serve_over_tls
from support.registry import LOGIN, Registry


@pytest.mark.heavy
def test_the_marker_topic_has_three_replicas_where_there_are_three_brokers(db, new_pipeline, cleanup):
    controller = cleanup.enter_context(Controller(QUICK_JVM))
    brokers = [cleanup.enter_context(Kafka({"node.id": node}, QUICK_JVM, controller)) for node in "134"]
    client = admin(brokers[0])
    wait_for(lambda: len(client.list_topics(timeout=30).brokers) == 3, "three brokers")

    def replicas(topic):
        return len(client.list_topics(topic, timeout=30).topics[topic].partitions[0].replicas)

    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    pipeline = new_pipeline(db, {"type": "kafka", "properties.bootstrap.servers": brokers[0].address})

    pipeline.settings["name"] = "older"
    lone = NewTopic("pipeline.older.markers", 1, 1, config={"cleanup.policy": "compact"})
    client.create_topics([lone])[lone.topic].result()
    wait_for(lambda: lone.topic in client.list_topics(timeout=30).topics, "the topic")
    assert "marker-replication" in pipeline.command("validate", "--connect", "--format", "json").stdout

    pipeline.settings["name"] = pipeline.name
    pipeline.catch_up()
    assert (replicas(f"pipeline.{pipeline.name}.markers"), replicas(f"{db.name}.t")) == (3, 1)
    assert "marker-replication" not in pipeline.command("validate", "--connect", "--format", "json").stdout


def test_a_registry_over_https_with_a_private_authority(db, kafka, topics, new_pipeline, pki, cleanup, monkeypatch):
    registry = cleanup.enter_context(Registry())
    keys = {"avro-confluent.url": serve_over_tls(registry, pki), "avro-confluent.basic-auth.user-info": LOGIN}
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    writer = new_pipeline(db, "kafka")
    writer.sinks[0] |= {"value.format": "avro-confluent", **keys}

    monkeypatch.setenv("SSL_CERT_FILE", f"{pki}/stranger.crt")
    assert "certificate verify failed" in writer.refusal()
    monkeypatch.setenv("SSL_CERT_FILE", f"{pki}/ca.crt")
    writer.catch_up()

    topics.declare("t", "id INT", format="avro-confluent")
    topics.send("t", *[record.raw for record in read_topic(kafka, f"{db.name}.t")])
    reader = new_pipeline(topics, "print")
    reader.source |= keys
    assert [change["after"] for change in reader.printed()] == [{"id": 1}]
