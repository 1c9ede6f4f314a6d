"""Several processes that run one file."""

import json
import random
import shutil
from collections import Counter

import pytest
from confluent_kafka.admin import NewPartitions

from servers import ROOT
from support.kafka import admin, create_topic, ordered_producer, produce, read_topic
from support.kinds import heavy, on, on_each_product
from support.pipeline import command
from support.topics import at
from support.workload import Workload


def shards(count):
    return [("--shard", f"{index}/{count}") for index in range(count)]


def catch_up(pipeline, count, *arguments):
    runs = [pipeline.start("--until-caught-up", *shard, *arguments) for shard in shards(count)]
    for run in runs:
        assert run.wait() == 0, run.log
    return runs


def kill_in_turn(pipeline, runs, dice, *arguments):
    for index in dice.sample(range(len(runs)), len(runs)):
        runs[index].until_started().kill()
        runs[index] = pipeline.start(*shards(len(runs))[index], *arguments)
    for run in runs:
        run.until_started()


def save(pipeline, count, folder):
    for shard in shards(count):
        pipeline.report("savepoint", *shard, "--to", folder, "--stop")
    return folder


@pytest.mark.heavy
@on_each_product
def test_three_shards_outlast_kills_and_become_two_with_every_change_once(db, new_pipeline, kafka, tmp_path):
    workload, pipeline, dice = Workload(db), new_pipeline(db, "kafka", "iceberg", chunk=200), random.Random(1)
    workload.longest_pause = 0.1
    with workload.running():
        kill_in_turn(pipeline, runs := [pipeline.start(*shard) for shard in shards(3)], dice)
        for run in runs:
            run.stop()
        # One after another, so that each stops at a position of its own.
        for shard in shards(3):
            pipeline.catch_up(*shard)
        saved = save(pipeline, 3, tmp_path / "saved")
        assert "is split into 3" in pipeline.refusal("--shard", "0/2") + pipeline.refusal()
        assert pipeline.start("--shard", "1/2", "-s", saved, fault="resharded:1").wait() != 0
        kill_in_turn(pipeline, runs := [pipeline.start(*shard, "-s", saved) for shard in shards(2)], dice, "-s", saved)
    for run in runs:
        run.stop()
    catch_up(pipeline, 2)
    workload.assert_delivered(pipeline, kafka)
    assert "is split into 2" in pipeline.refusal("--shard", "0/3")
    assert "has gone on from savepoint" in pipeline.refusal("--shard", "0/4", "-s", saved)
    for shard in shards(3):
        assert pipeline.command("teardown", *shard, "--yes").returncode == 0
    db.execute("DELETE FROM numbered WHERE id < 100", "DELETE FROM keyless WHERE id < 100")
    assert not any("again" in run.log for run in catch_up(pipeline, 2))
    workload.assert_delivered(pipeline, kafka)


@pytest.mark.heavy
def test_a_pipeline_with_a_window_is_split_and_a_shard_with_no_table_idles(db, new_pipeline, tmp_path):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int); ALTER TABLE t REPLICA IDENTITY FULL")
    pipeline = new_pipeline(db, "iceberg")
    window = {"name": f"{db.name}.sums", "source-table": f"{db.name}.t", "type": "global", "aggregate": "SUM(n) AS n"}
    pipeline.rules["window"] = window | {"group-by": "id % 2 AS odd"}
    db.execute("INSERT INTO t VALUES (1, 10), (2, 20)")
    pipeline.catch_up()
    pipeline.report("savepoint", "--to", tmp_path / "early")
    db.execute("INSERT INTO t VALUES (3, 1)")
    pipeline.catch_up()
    assert "the sinks are ahead" in pipeline.refusal("--shard", "0/3", "-s", tmp_path / "early")
    pipeline.report("savepoint", "--to", tmp_path / "saved")
    db.execute("UPDATE t SET n = 5 WHERE id = 2", "INSERT INTO t VALUES (5, 2)")
    pipeline.catch_up("--shard", "0/3", "-s", tmp_path / "saved")
    assert "shard 1/3 has not started" in pipeline.command("teardown", "--yes").stderr
    runs = catch_up(pipeline, 3, "-s", tmp_path / "saved")
    assert sorted("with 0 tables" in run.log for run in runs) == [False, True, True]
    assert pipeline.iceberg_rows("sums") == [{"odd": 1, "n": 13}, {"odd": 0, "n": 5}]
    assert "is split into 3" in pipeline.refusal()
    assert pipeline.command("teardown", "--yes").returncode == 0
    assert [pipeline.command("validate", "--connect", *shard).returncode for shard in shards(3)] == [0, 0, 0]
    verdicts = [pipeline.command("verify", *shard) for shard in shards(3)]
    assert sorted((each.returncode, each.stdout) for each in verdicts) == [
        (0, f"{db.name}.sums in iceberg: 2 rows, equal\n"),
        *[(0, "this shard has no table\n")] * 2,
    ]
    pipeline.report("savepoint", "--shard", "0/3", "--to", tmp_path / "part")
    assert "name one with `--shard I/3`" in command("savepoint", "--inspect", tmp_path / "part").stderr
    assert "lacks shard 1/3" in pipeline.refusal("--shard", "0/2", "-s", tmp_path / "part")


def test_tables_that_cannot_be_split_or_moved_are_refused(db, new_pipeline):
    db.execute(*(f"CREATE TABLE t{number} (id int PRIMARY KEY)" for number in range(24)))
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings |= {"on-error": "dead-letter", "dead-letter-table": "dead"}
    assert "every shard would write dead" in pipeline.refusal("--shard", "0/2")
    del pipeline.settings["on-error"], pipeline.settings["dead-letter-table"]
    pipeline.sinks = [{"type": "print"}]
    catch_up(pipeline, 2)
    merge = {"source-table": rf"{db.name}.\.*", "sink-table": "all", "keys-disjoint": True}
    pipeline.rules["route"] = [merge]
    assert all("to another shard" in pipeline.refusal(*shard) for shard in shards(2))
    pipeline.rules["route"] = [merge | {"sink-table": f"{db.name}.<>", "replace-symbol": "<>"}, merge]
    assert "which are in different shards" in pipeline.refusal("--shard", "0/2")


@pytest.mark.parametrize("has_catch_all", [False, True])
def test_a_masked_table_that_is_renamed_shows_in_no_shard(db, new_pipeline, has_catch_all):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, email text)", "INSERT INTO t VALUES (1, 'ann@secret')")
    pipeline = new_pipeline(db, "print")
    mask = {"source-table": f"{db.name}.t", "projection": r"\*, '-' AS email, op_ts"}
    catch_all = {"source-table": rf"{db.name}.\.*", "projection": r"\*, op_ts"}
    db.execute("CREATE TABLE other (id int PRIMARY KEY)")
    pipeline.source["metadata.list"] = "op_ts"
    pipeline.rules["transform"] = [mask, catch_all] if has_catch_all else [mask]
    catch_up(pipeline, 4)
    db.execute("ALTER TABLE t RENAME TO u", "CREATE TABLE copy (LIKE u INCLUDING ALL); INSERT INTO copy TABLE u")
    runs = [pipeline.start("--until-caught-up", *shard) for shard in shards(4)]
    logs = "".join(run.log for run in runs if run.wait() != 0)
    assert [logs.count(f"{db.name}.{table} is held back") for table in ("u", "copy")] == [1, 1]
    assert not any("@secret" in str(run.printed()) for run in runs)


def test_a_shard_stops_when_its_window_loses_its_table(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)")
    pipeline = new_pipeline(db, "print")
    pipeline.rules["window"] = {
        "name": "w",
        "source-table": f"{db.name}.t",
        "type": "global",
        "aggregate": "COUNT(*) n",
    }
    run = pipeline.start("--shard", "0/1").until_started()
    db.execute("ALTER TABLE t RENAME TO u", "INSERT INTO u VALUES (2)")
    assert (run.wait(), "has come or gone" in run.log) == (1, True), run.log


@on("postgres", heavy("mysql"), "mariadb")
def test_new_shards_miss_no_new_table_and_do_without_the_old_ones_once_started(db, new_pipeline, tmp_path):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    pipeline, names = new_pipeline(db, "iceberg"), ["t", *(f"new{number}" for number in range(6))]
    pipeline.source["scan.startup.mode"] = "latest-offset"
    catch_up(pipeline, 1)
    saved = save(pipeline, 1, tmp_path / "saved")
    db.execute(*(f"CREATE TABLE {name} (id int PRIMARY KEY)" for name in names[1:]))
    db.execute(*(f"INSERT INTO {name} VALUES (1)" for name in names))
    for shard in shards(2):
        assert pipeline.start(*shard, "-s", saved, fault="committed:1").wait() != 0
    assert pipeline.command("teardown", "--shard", "0/1", "--yes").returncode == 0
    db.execute(*(f"INSERT INTO {name} VALUES (2)" for name in names))
    catch_up(pipeline, 2)
    found = [sorted(row["id"] for row in pipeline.iceberg_rows(name)) for name in names]
    if db.source()["type"] == "postgres":
        # Its log has nothing of a table from before the table was published.
        assert found == [[1, 2], *[[2]] * 6]
        assert sum(run.log.count("it was not captured until now") for run in pipeline.runs) == 6
    else:
        assert found == [[1, 2]] * 7


@pytest.mark.heavy
@on("mysql")
def test_a_start_from_a_gtid_set_can_be_split_before_the_log_shows_a_transaction(db, new_pipeline, tmp_path):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    pipeline = new_pipeline(db, "print")
    pipeline.source |= {"scan.startup.mode": "specific-offset", "scan.startup.specific-offset.gtid-set": db.head()[4]}
    catch_up(pipeline, 1)
    saved = save(pipeline, 1, tmp_path / "saved")
    db.execute("INSERT INTO t VALUES (2)")
    assert [record["after"] for run in catch_up(pipeline, 2, "-s", saved) for record in run.printed()] == [{"id": 2}]


def keyed_spend(topics, new_pipeline):
    topics.declare("t", "card STRING, n INT, at TIMESTAMP(3)", partitions=5, **{"key.fields": "card"})
    pipeline = new_pipeline(topics, "kafka")
    window = {"name": "w", "source-table": "t", "type": "tumble", "size": "10m", "aggregate": "SUM(n) AS n"}
    pipeline.rules = {"watermark": {"source-table": "t", "column": "at"}, "window": window | {"group-by": "card"}}
    pipeline.rules["route"] = topics.route()
    return pipeline


def send_by_card(topics, minutes):
    producer = ordered_producer(topics.kafka, topics.topic("t"), partitioner="murmur2")
    rows = [{"card": f"C{card}", "n": minute + card, "at": at(minute)} for minute in minutes for card in range(40)]
    for row in rows:
        producer.produce(topics.topic("t"), json.dumps(row), row["card"])
    assert producer.flush(60) == 0
    return rows


def test_windows_over_a_keyed_topic_outlast_kills_and_a_new_number_of_shards(topics, new_pipeline, kafka, tmp_path):
    pipeline, dice, rows = keyed_spend(topics, new_pipeline), random.Random(1), send_by_card(topics, range(15))
    runs = [pipeline.start(*shard) for shard in shards(3)]
    for minute in 15, 25:
        rows += send_by_card(topics, range(minute, minute + 10))
        kill_in_turn(pipeline, runs, dice)
    saved = save(pipeline, 3, tmp_path / "saved")
    rows += send_by_card(topics, range(35, 50))
    send_by_card(topics, [50])
    # As on other machines.
    shutil.rmtree(pipeline.state)
    assert "another number of shards" in pipeline.refusal("--shard", "0/2")
    shutil.rmtree(pipeline.state)
    catch_up(pipeline, 2, "-s", saved)
    expected = Counter()
    for row in rows:
        expected[row["at"][:15], row["card"]] += row["n"]
    found = [record.value["after"] for record in read_topic(kafka, f"{topics.name}.w")]
    assert sorted(((row["window_start"][:15], row["card"]), row["n"]) for row in found) == sorted(expected.items())
    shutil.rmtree(pipeline.state)
    assert "has already started from savepoint" in pipeline.refusal("--shard", "0/2", "-s", saved)
    assert "has gone on from savepoint" in pipeline.refusal("--shard", "0/4", "-s", saved)


def test_steps_over_a_keyed_topic_keep_their_state_through_a_new_number_of_shards(
    topics, new_pipeline, kafka, tmp_path
):
    pipeline = keyed_spend(topics, new_pipeline)
    send_by_card(topics, range(4))
    by_card = {"source-table": "t", "group-by": "card"}
    pipeline.rules["window"] = by_card | {"name": "w", "type": "trailing", "rows": 3, "aggregate": "SUM(n) AS total"}
    pipeline.rules["top"] = by_card | {"name": "least", "order-by": "n", "limit": 1}
    pipeline.rules["deduplicate"] = {"name": "once", "source-table": "t", "key": "card"}
    pipeline.rules["pattern"] = by_card | {
        "name": "p",
        "match": "A{5}",
        "define": {"A": "n >= 0"},
        "measures": "SUM(A.n) AS total",
    }
    catch_up(pipeline, 3)
    saved = save(pipeline, 3, tmp_path / "saved")
    send_by_card(topics, range(4, 6))
    shutil.rmtree(pipeline.state)
    catch_up(pipeline, 2, "-s", saved)

    def found(name, column):
        records = read_topic(kafka, f"{topics.name}.{name}")
        return sorted((record.value["after"]["card"], record.value["after"][column]) for record in records)

    def each_card(*spans):
        return sorted((f"C{card}", sum(minute + card for minute in span)) for card in range(40) for span in spans)

    assert found("least", "n") == found("once", "n") == each_card([0])
    assert found("p", "total") == each_card(range(5))
    assert found("w", "total") == each_card(*(range(max(0, end - 3), end) for end in range(1, 6)))


@pytest.mark.parametrize(
    ("key", "partitions", "message"),
    [(b"other", 5, "is not made of"), (b"C1", 5, "belongs in another partition"), (None, 6, "in place of 5")],
)
def test_a_topic_that_is_not_keyed_as_declared_stops_the_shard(topics, new_pipeline, kafka, key, partitions, message):
    pipeline = keyed_spend(topics, new_pipeline)
    pipeline.catch_up("--shard", "0/1")
    if key:
        # Java's hash puts `other` in partition 2, and `C1` in 4.
        topics.send("t", (key, {"card": "C1", "n": 1, "at": at(0)}), partition=2)
    else:
        client = admin(kafka)
        client.create_partitions([NewPartitions(topics.topic("t"), partitions)])[topics.topic("t")].result()
    assert message in pipeline.refusal("--shard", "0/1")


SOURCE = """source:
  type: kafka
  properties.bootstrap.servers: localhost:1
  tables:
    - {name: a, topic: a, columns: 'k INT, v INT, at TIMESTAMP', key.fields: k}
    - {name: b, topic: b, columns: 'k INT, at TIMESTAMP'}
sink: {type: print}
"""
SUM = "type: global, aggregate: COUNT(*) AS n"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (SOURCE + f"window: {{name: w, source-table: a, group-by: v, {SUM}}}", "a is keyed by k, and the step"),
        (SOURCE + f"window: {{name: w, source-table: b, group-by: k, {SUM}}}", "b is not known to be keyed"),
        (
            SOURCE + "transform: {source-table: a, projection: 'v AS k'}\n"
            f"window: {{name: w, source-table: a, group-by: k, {SUM}}}",
            "a is not known to be keyed",
        ),
        (
            SOURCE + "watermark: {source-table: 'a, b', column: at}\n"
            "join: {name: j, left: a, right: b, key: k, after: 1m}",
            "join j cannot be split",
        ),
        (SOURCE + "top: {name: best, source-table: a, order-by: v, limit: 3}", "top best cannot be split"),
        (SOURCE.replace("print", "iceberg, catalog.properties.warehouse: w"), "every shard would write a"),
        ("source: {type: file, tables: [{name: a, path: a, columns: k INT}]}\nsink: {type: print}", "a file source"),
    ],
)
def test_a_plan_that_cannot_be_split_is_refused_with_its_reason(check, text, reason):
    result = check(text, "--shard", "0/2", name="run")
    assert (result.returncode, reason in result.stderr) == (2, True), result.stderr


@pytest.mark.heavy
def test_the_example_rekeys_a_topic_for_sharded_windows(kafka, tmp_path):
    create_topic(kafka, "unkeyed_orders", 1)
    orders = [{"id": n, "card": f"C{n % 30}", "amount": 2, "placed_at": at(n // 30 * 20)} for n in range(150)]
    produce(kafka, "unkeyed_orders", orders)
    for name in "rekey-orders", "sharded-spend":
        text = (ROOT / f"pipelines/{name}.yaml").read_text()
        (tmp_path / f"{name}.yaml").write_text(text.replace("topic: orders\n", "topic: unkeyed_orders\n"))
        for shard in shards(3):
            arguments = ["run", tmp_path / f"{name}.yaml", "--until-caught-up", *shard]
            result = command(*arguments, env={"KAFKA_BROKERS": kafka.address})
            assert result.returncode == 0, result.stderr
    rows = [record.value["after"] for record in read_topic(kafka, "card_spend")]
    assert sorted((row["card"], row["orders"], row["spend"]) for row in rows) == sorted(
        (f"C{n}", 3, 6) for n in range(30)
    )
