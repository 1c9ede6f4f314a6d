"""Topics, keys, headers, Canal's format and outbox tables."""

from servers import ROOT
from support.kafka import admin, read_topic
from support.pipeline import command


def test_tables_share_a_topic_with_headers_in_canals_format(db, new_pipeline, kafka):
    for table in "a1", "a2", "b":
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, qty int)", f"INSERT INTO {table} VALUES (7, 1)")
    db.log_whole_old_rows("a1")
    pipeline, name = new_pipeline(db, "kafka"), db.namespace
    pipeline.sinks[0] |= {
        "value.format": "canal-json",
        "sink.tableId-to-topic.mapping": rf"{name}.a\d:{name}-all; {name}.b:{name}-own",
        "sink.add-tableId-to-header-enabled": True,
        "sink.custom-header": "env:test;url:a:b",
        "partition.strategy": "all-to-zero",
        "topic.creation.partitions": 5,
        "properties.compression.type": "zstd",
    }
    pipeline.catch_up()
    db.execute("UPDATE a1 SET qty = 2", "DELETE FROM a1")
    pipeline.catch_up()
    shared = read_topic(kafka, f"{name}-all")
    records = [record for record in shared if record.key == f'{{"TableId":"{name}.a1","id":7}}'.encode()]
    place = f'"database":"{name}","table":"a1","pkNames":["id"]}}'
    assert [record.raw.decode() for record in records] == [
        '{"old":null,"data":[{"id":7,"qty":1}],"type":"INSERT",' + place,
        '{"old":[{"id":7,"qty":1}],"data":[{"id":7,"qty":2}],"type":"UPDATE",' + place,
        '{"old":null,"data":[{"id":7,"qty":2}],"type":"DELETE",' + place,
    ]
    headers = {"namespace": b"", "schemaName": name.encode(), "tableName": b"a1", "env": b"test", "url": b"a:b"}
    assert (records[0].headers, [record.partition for record in shared]) == (headers, [0] * 4)
    assert [record.key for record in read_topic(kafka, f"{name}-own")] == [b'{"id":7}']
    assert len(admin(kafka).list_topics(timeout=30).topics[f"{name}-all"].partitions) == 5
    assert [table["rows"] for table in pipeline.report("verify")["tables"]] == [0, 1, 1]
    pipeline.sinks[0] |= {"topic": f"{name}-more", "topic.creation.replication-factor": 3}
    assert "replication factor" in pipeline.refusal("--on-edit", "continue").lower()


def test_the_outbox_example_sends_each_event_as_it_is(db, kafka, tmp_path):
    columns = "id serial PRIMARY KEY, aggregate_type text, aggregate_id text, type text, payload jsonb"
    db.execute(f"CREATE TABLE public.outbox ({columns})")
    file = tmp_path / f"{db.name}.yaml"
    file.write_text(
        (ROOT / "pipelines/outbox.yaml").read_text().replace("shop.", f"{db.name}.").replace("cdc", "postgres")
    )
    environment = {"PGHOST": "127.0.0.1", "PGPORT": str(db.server.port), "PGPASSWORD": "postgres"}

    def run():
        return command("run", file, "--until-caught-up", env=environment | {"KAFKA_BROKERS": kafka.address})

    assert run().returncode == 0
    events = f"""(1, '{db.name}', 'o-1', 'Paid', '{{"total": 5}}'), (2, '{db.name}', 'o-1', NULL, NULL)"""
    db.execute(f"INSERT INTO public.outbox VALUES {events}; DELETE FROM public.outbox")
    assert run().returncode == 0
    assert [(record.key, record.raw, record.headers) for record in read_topic(kafka, f"events.{db.name}")] == [
        (b"o-1", b'{"total": 5}', {"id": b"1", "type": b"Paid"}),
        (b"o-1", None, {"id": b"2", "type": None}),
    ]
    db.execute("INSERT INTO public.outbox VALUES (3, 'no topic')")
    assert "no name that a topic for data can have" in run().stderr
