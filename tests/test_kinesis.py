"""The Kinesis source, on a mock. A front adds the answers that AWS documents and the mock never gives."""

import hashlib
import io
import json
import random
import time
from collections import Counter, defaultdict
from datetime import datetime, timedelta

import fastavro
import pytest
import yaml
from confluent_kafka.schema_registry import Schema
from google.protobuf.duration_pb2 import Duration

from servers import ROOT
from support.kafka import read_topic, topics
from support.kinesis import HOUR_MILLIS, KinesisFront, Streams, aggregated, empty_page, refusal, shard_id
from support.pipeline import crash_at, final_rows, in_order
from support.registry import Registry
from support.topics import at

KEYS = [f"card-{number}" for number in range(40)]
DEAD_LETTERS = {"on-error": "dead-letter", "dead-letter-table": "dead"}
THROTTLED = refusal("ProvisionedThroughputExceededException", "Rate exceeded for shard")


@pytest.fixture
def streams(servers):
    return Streams(servers)


@pytest.fixture
def front(streams, cleanup):
    front = cleanup.enter_context(KinesisFront(streams.kinesis))
    streams.endpoint = front.uri
    return front


@pytest.fixture
def pipeline(streams, front, new_pipeline):
    return new_pipeline(streams, "print")


@pytest.fixture
def stream(streams):
    return streams.declare("t", "id INT")


def numbered(*numbers):
    return [{"id": number} for number in numbers]


def rows(changes, table="t"):
    return [change["after"] for change in changes if change["table"] == table]


def ids(changes, table="t"):
    return [row["id"] for row in rows(changes, table)]


def await_polls(run, front, shard, polls):
    """Lets the run go on until it has asked that shard so many more times."""
    wanted = front.count("GetRecords", shard) + polls
    run.until(lambda: front.count("GetRecords", shard) >= wanted, f"more requests for shard {shard}", 30)


def hold(front, *shards, hours=0):
    """These shards give only empty pages that are behind, until the next call."""

    def intercept(action, shard, request):
        return action == "GetRecords" and shard in shards and empty_page(request, hours * HOUR_MILLIS + 1000)

    front.intercept = intercept


# Splits and merges


@pytest.mark.parametrize("reading", ["live", "as a backlog"])
def test_each_key_keeps_its_order_through_splits_and_merges(streams, front, pipeline, reading):
    stream = streams.declare("t", "card STRING, version INT")
    front.page_records = 25
    run = pipeline.start().until_started() if reading == "live" else None
    reshards = [
        lambda: stream.split(0),
        lambda: stream.split(1),
        lambda: stream.merge(4, 2),
        lambda: stream.merge(3, 5),
    ]
    for step, reshard in enumerate([*reshards, lambda: None]):
        stream.send(*((key, {"card": key, "version": 2 * step + half}) for half in (0, 1) for key in KEYS))
        reshard()
    if run:
        run.until(lambda: len(run.printed()) >= 10 * len(KEYS), "every row")
        run.stop()
    else:
        run = pipeline.catch_up()

    versions = defaultdict(list)
    for row in rows(run.printed()):
        versions[row["card"]].append(row["version"])
    assert versions == {key: list(range(10)) for key in KEYS}
    assert "trying again" not in run.log
    assert pipeline.printed() == []


def test_a_merged_shard_waits_for_both_parents_also_after_a_restart(streams, front, pipeline):
    stream = streams.declare("t", "id INT", shards=2)
    stream.send({"id": 1}, shard=0)
    stream.send({"id": 2}, shard=1)
    stream.merge(0, 1)
    stream.send({"id": 3})
    hold(front, 1)
    for expected in [1], []:
        run = pipeline.start()
        await_polls(run, front, 1, 3)
        run.until(lambda run=run, expected=expected: ids(run.printed()) == expected)
        run.stop()
    assert front.count("GetRecords", 2) == 0
    hold(front)
    assert ids(pipeline.printed()) == [2, 3]


@pytest.mark.parametrize("unlisted", [{1, 2}, {2}], ids=["both", "one"])
def test_children_that_are_listed_late_are_not_missed(stream, front, pipeline, unlisted):
    stream.split(0)
    stream.send({"id": 1}, shard=1)
    stream.send({"id": 2}, shard=2)
    front.unlisted = unlisted

    def list_all_at_the_third_try(action, shard, request):
        if action == "ListShards" and front.count("ListShards") >= 3:
            front.unlisted = set()

    front.intercept = list_all_at_the_third_try
    assert sorted(ids(pipeline.printed())) == [1, 2]


def test_every_page_of_the_list_of_shards_is_read(streams, front, pipeline):
    stream = streams.declare("t", "id INT, partition INT METADATA", shards=5)
    for shard in range(5):
        stream.send({"id": shard}, shard=shard)
    assert in_order(rows(pipeline.printed())) == [{"id": shard, "partition": shard} for shard in range(5)]
    assert front.count("ListShards") >= 3


# Event time


def count_in_windows(pipeline, **watermark):
    window = {"name": "w", "source-table": "t", "type": "tumble", "size": "5m", "aggregate": "COUNT(*) AS n"}
    pipeline.rules["watermark"] = {"source-table": "t", "column": "at", **watermark}
    pipeline.rules["window"] = window | {"late-table": "late"}


def at_minutes(*minutes):
    return [{"at": at(minute)} for minute in minutes]


def counts(changes):
    assert rows(changes, "late") == []
    return [(row["window_start"], row["n"]) for row in rows(changes, "w")]


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in (2, 3, 4))])
def test_a_window_gives_each_result_once_while_the_stream_is_resharded_under_kills(
    streams, front, new_pipeline, kafka, seed
):
    stream = streams.declare("t", "card STRING, at TIMESTAMP(3)", shards=2)
    front.page_records = 30
    pipeline = new_pipeline(streams, "kafka")
    count_in_windows(pipeline)
    pipeline.rules["window"]["group-by"] = "card"
    pipeline.rules["route"] = {"source-table": r"\.*", "sink-table": f"{streams.name}.<>", "replace-symbol": "<>"}
    dice, expected, minutes = random.Random(seed), Counter(), iter(range(1000))

    def write():
        """The watermark has no delay, so a row is late as soon as any shard is passed over."""
        for minute in next(minutes), next(minutes):
            cards = dice.choices(KEYS, k=50)
            stream.send(*((card, {"card": card, "at": at(minute, second)}) for second, card in enumerate(cards)))
            expected.update((at(minute // 5 * 5), card) for card in cards)

    def reshard():
        shards = list(stream.open_shards())
        if len(shards) == 1 or (len(shards) < 4 and dice.random() < 0.5):
            stream.split(dice.choice(shards))
        else:
            first = dice.randrange(len(shards) - 1)
            stream.merge(*shards[first : first + 2])

    for point in "prepared", "stored", "decided", "committed":
        run = pipeline.start().until_started()
        write()
        reshard()
        write()
        polls = len(front.requests) + dice.randrange(2, 8)
        run.until(lambda polls=polls: len(front.requests) >= polls, "more requests")
        run.kill()
        reshard()
        write()
        crash_at(pipeline, point, 2)

    for shard in stream.open_shards():
        stream.send({"card": "last", "at": at(600)}, shard=shard)
    pipeline.catch_up()
    results = [record.value for record in read_topic(kafka, f"{streams.name}.w")]
    assert {result["op"] for result in results} == {"c"}
    found = [((row["window_start"], row["card"]), row["n"]) for row in (result["after"] for result in results)]
    assert sorted(found) == sorted(expected.items())
    assert f"{streams.name}.late" not in topics(kafka) or read_topic(kafka, f"{streams.name}.late") == []


@pytest.mark.parametrize("slowness", ["behind", "throttled"])
def test_a_slow_shard_holds_the_watermark_and_does_not_count_as_idle(streams, front, pipeline, slowness):
    stream = streams.declare("t", "at TIMESTAMP(3)", shards=2)
    count_in_windows(pipeline, **{"idle-timeout": "300ms"})
    run = pipeline.start()
    await_polls(run, front, 1, 1)
    if slowness == "behind":
        hold(front, 1)
    else:
        front.intercept = lambda action, shard, request: shard == 1 and THROTTLED
    await_polls(run, front, 1, 1)
    stream.send(*at_minutes(2, 3, 12), shard=1)
    stream.send(*at_minutes(1, 11), shard=0)
    await_polls(run, front, 1, 5 if slowness == "behind" else 1)
    assert run.printed() == []
    hold(front)
    run.until(run.printed, "a result")
    run.stop()
    assert counts(run.printed()) == [(at(0), 3)]


def test_a_parent_that_has_ended_holds_the_watermark_until_its_merged_child_is_read(streams, front, pipeline):
    stream = streams.declare("t", "at TIMESTAMP(3)", shards=2)
    count_in_windows(pipeline)
    front.page_records = 2
    stream.send(*at_minutes(1), shard=0)
    stream.send(*at_minutes(2, 60, 61, 62, 120, 121), shard=1)
    stream.merge(0, 1)
    stream.send(*at_minutes(3, 70))
    assert counts(pipeline.printed()) == [(at(0), 3), (at(60), 3)]


def test_an_empty_shard_holds_the_watermark_until_its_idle_timeout(streams, pipeline):
    stream = streams.declare("t", "at TIMESTAMP(3)")
    count_in_windows(pipeline)
    stream.send(*at_minutes(1))
    stream.split(0)
    stream.send(*at_minutes(2, 6), shard=1)
    assert pipeline.printed() == []
    pipeline.rules["watermark"]["idle-timeout"] = "300ms"
    run = pipeline.start()
    run.until(run.printed, "a result", 20)
    assert counts(run.printed()) == [(at(0), 2)]


# Aggregated records


def keys_of(stream, shard):
    hash_keys = stream.open_shards()[shard]
    return [key for key in KEYS if int(hashlib.md5(key.encode()).hexdigest(), 16) in hash_keys]


def test_aggregated_records_are_unpacked_in_order_and_with_their_own_keys(streams, pipeline):
    stream = streams.declare("t", "id INT, card STRING METADATA FROM 'key'", shards=2)
    own, foreign = keys_of(stream, 1), keys_of(stream, 0)[0]
    parts = [(own[number % len(own)], {"id": number}) for number in range(3000)]
    # An explicit hash key puts a record in this shard, whatever its partition key is.
    placed = (foreign, {"id": 3001}, stream.open_shards()[1].start)
    stream.send(aggregated(*parts), ("plain", {"id": 3000}), aggregated(placed), shard=1)
    expected = [value | {"card": key} for key, value in [*parts, ("plain", {"id": 3000}), placed[:2]]]
    assert rows(pipeline.printed()) == expected
    assert pipeline.printed() == []


@pytest.mark.parametrize(("handling", "expected"), [("skip", [1, 2, 4]), ("keep", [1, 2, 3, 4])])
def test_an_aggregated_record_with_keys_of_another_shard_stops_the_run_until_the_file_decides(
    streams, pipeline, handling, expected
):
    stream = streams.declare("t", "id INT", shards=2)
    mixed = aggregated((keys_of(stream, 0)[0], {"id": 2}), (keys_of(stream, 1)[0], {"id": 3}))
    _, number, _ = stream.send({"id": 1}, mixed, {"id": 4}, shard=0)
    log = pipeline.refusal()
    assert f"record {number} in {shard_id(0)} of stream {stream.name} holds keys of another shard" in log
    assert "aggregation.wrong-shard" in log
    pipeline.source["aggregation.wrong-shard"] = handling
    assert ids(pipeline.printed()) == expected


def test_a_damaged_aggregated_record_and_a_bad_row_in_a_whole_one_fail_alone(stream, pipeline):
    damaged = aggregated(("a", {"id": 7})).replace(b"7", b"8", 1)
    whole = aggregated(("a", {"id": 2}), ("a", b"{not json"), ("a", {"id": 3}))
    _, *numbers, _ = stream.send({"id": 1}, damaged, whole, {"id": 4})
    pipeline.settings |= DEAD_LETTERS
    changes = pipeline.printed()
    assert ids(changes) == [1, 2, 3, 4]
    first, second = rows(changes, "dead")
    assert second["row"] == "{not json"
    assert (numbers[0] in str(first), numbers[1] in str(second)) == (True, True)


def test_a_damaged_aggregated_record_is_no_row_of_a_raw_table(streams, pipeline):
    stream = streams.declare("t", "data BYTES", format="raw")
    stream.send(aggregated(("a", b"seven")).replace(b"seven", b"eight"))
    assert "aggregated record" in pipeline.refusal()


# What AWS answers


def test_an_expired_iterator_is_renewed_after_the_last_record(stream, front, pipeline):
    front.page_records = 2
    expired = refusal("ExpiredIteratorException", "Iterator expired.")
    front.next_replies["GetRecords"] = [None, expired, None, expired]
    stream.send(*numbered(*range(7)))
    run = pipeline.catch_up()
    assert ids(run.printed()) == list(range(7))
    assert front.count("GetShardIterator", 0) == 3
    assert "trying again" not in run.log


def test_a_throttled_request_is_sent_again_after_a_second(stream, front, pipeline):
    stream.send(*numbered(1, 2))
    front.next_replies["ListShards"] = [refusal("LimitExceededException", "Rate exceeded for stream")]
    times = []

    def throttle_once(action, shard, request):
        if action == "GetRecords":
            times.append(time.monotonic())
            return len(times) == 1 and THROTTLED

    front.intercept = throttle_once
    run = pipeline.catch_up()
    assert ids(run.printed()) == [1, 2]
    assert times[1] - times[0] >= 1
    assert "trying again" not in run.log


def test_throttled_shards_do_not_hold_up_the_others(streams, front, pipeline):
    stream = streams.declare("t", "id INT", shards=4)
    stream.send({"id": 1}, shard=3)
    front.intercept = lambda action, shard, request: action == "GetRecords" and shard < 3 and THROTTLED
    run = pipeline.start()
    run.until(lambda: ids(run.printed()) == [1], "the row of the shard that answers", 15)


def test_a_shard_is_asked_at_most_five_times_a_second(stream, front, pipeline):
    front.page_records = 1
    stream.send(*numbered(*range(5)))
    pipeline.source["scan.poll.interval"] = "1ms"
    started = time.monotonic()
    assert ids(pipeline.printed()) == list(range(5))
    assert front.count("GetRecords", 0) <= 1 + 5 * (time.monotonic() - started)


def test_one_failure_of_the_service_costs_one_request_and_no_restart(stream, front, pipeline):
    front.page_records = 2
    front.next_replies["GetRecords"] = [None, refusal("InternalFailureException", code=500)]
    stream.send(*numbered(*range(5)))
    run = pipeline.catch_up()
    assert ids(run.printed()) == list(range(5))
    assert front.count("GetShardIterator", 0) == 1


@pytest.mark.heavy
def test_a_long_outage_loses_and_repeats_nothing(streams, stream, front, new_pipeline):
    pipeline = new_pipeline(streams, "iceberg")
    stream.send(*numbered(1, 2))
    run = pipeline.start()
    await_polls(run, front, 0, 2)
    front.intercept = lambda *_: (503, {}, b"<html>Service Unavailable</html>")
    stream.send(*numbered(3))
    run.until_logged("trying again")
    hold(front)
    run.until(lambda: pipeline.iceberg_table("default", "t") == numbered(1, 2, 3), "every row")


def test_empty_pages_that_are_behind_do_not_end_a_run_to_the_present(stream, front, pipeline):
    stream.send(*numbered(1, 2))
    front.page_records = 1
    lags = [3 * HOUR_MILLIS, 2 * HOUR_MILLIS, None, HOUR_MILLIS, 1]
    front.intercept = lambda action, shard, request: (
        action == "GetRecords" and lags and (lag := lags.pop(0)) and empty_page(request, lag)
    )
    assert ids(pipeline.printed()) == [1, 2]


# Retention


def read_one_and_fall_behind(stream, front, pipeline):
    """Leaves a checkpoint after record 1, 30 hours ago. Returns the sequence numbers of the records 1 to 3."""
    numbers = stream.send(*numbered(1, 2, 3))
    front.ages = dict(zip(numbers, [30, 29, 1], strict=True))
    front.retention_hours, front.page_records = 48, 1
    hold(front, 0, hours=30)
    behind, front.intercept = front.intercept, lambda *request: front.count("GetRecords", 0) > 1 and behind(*request)
    run = pipeline.start()
    run.until(lambda: ids(run.printed()) == [1])
    run.stop()
    hold(front)
    front.retention_hours = 24
    return numbers


def test_records_lost_to_retention_stop_the_run_until_the_gap_is_accepted(stream, front, pipeline):
    front.expired[0] = read_one_and_fall_behind(stream, front, pipeline)[1]
    log = pipeline.refusal()
    assert f"records of stream {stream.name}, {shard_id(0)} may be lost to retention" in log
    assert f"resnapshot {pipeline.file} --skip-log" in log
    assert pipeline.runs[-1].printed() == []
    pipeline.resnapshot("--skip-log")
    assert ids(pipeline.printed()) == [3]
    stream.send({"id": 4})
    assert ids(pipeline.printed()) == [4]


def test_a_reader_beyond_the_retention_goes_on_if_its_last_record_is_still_there(stream, front, pipeline):
    read_one_and_fall_behind(stream, front, pipeline)
    assert ids(pipeline.printed()) == [2, 3]


def test_records_that_expire_during_a_run_stop_it(stream, front, pipeline):
    numbers = stream.send(*numbered(1, 2, 3))
    front.ages, front.page_records = dict(zip(numbers, [26, 25, 1], strict=True)), 1

    def expire_after_the_first_page(action, shard, request):
        if action == "GetRecords" and front.count("GetRecords", 0) == 2:
            front.expired[0] = numbers[1]
            return refusal("ExpiredIteratorException")

    front.intercept = expire_after_the_first_page
    assert "may be lost to retention" in pipeline.refusal()
    assert 3 not in ids(pipeline.runs[-1].printed())


def test_a_shard_that_has_expired_unread_stops_the_run_until_the_gap_is_accepted(stream, front, pipeline):
    stream.send({"id": 1})
    pipeline.catch_up()
    stream.send({"id": 2})
    stream.split(0)
    stream.send({"id": 3})
    front.unlisted = {0}
    assert f"{shard_id(0)} may be lost to retention: it has expired before it was read" in pipeline.refusal()
    pipeline.resnapshot("--skip-log")
    assert ids(pipeline.printed()) == [3]


def test_a_shard_that_expires_while_it_is_read_is_reported_as_lost(stream, front, pipeline):
    stream.send({"id": 1})
    stream.split(0)
    front.page_records = 1

    def expire(action, shard, request):
        if shard == 0 and action == "GetRecords":
            front.unlisted = {0}
            return refusal("ResourceNotFoundException", f"Shard {shard_id(0)} in stream {stream.name} does not exist")

    front.intercept = expire
    assert f"{shard_id(0)} may be lost to retention" in pipeline.refusal()


def test_an_idle_stream_whose_last_record_and_ended_shard_have_expired_raises_no_alarm(stream, front, pipeline):
    [first] = stream.send({"id": 1})
    stream.split(0)
    [second] = stream.send({"id": 2}, shard=1)
    front.ages, front.retention_hours = {first: 31, second: 30}, 48
    assert ids(pipeline.printed()) == [1, 2]
    front.retention_hours, front.expired, front.unlisted = 24, {1: second}, {0}
    stream.send({"id": 3}, shard=1)
    assert ids(pipeline.printed()) == [3]


def test_a_first_start_whose_oldest_hours_are_empty_raises_no_alarm(stream, front, pipeline):
    """A new iterator at the trim horizon is the whole retention behind, and its first page is empty."""
    stream.send({"id": 1})

    def start_at_the_horizon(action, shard, request):
        if action == "GetRecords" and front.requests[-2][0] == "GetShardIterator":
            return empty_page(request, 24 * HOUR_MILLIS)

    front.intercept = start_at_the_horizon
    assert ids(pipeline.printed()) == [1]


def test_a_parent_whose_records_have_outlasted_the_retention_raises_no_alarm_for_its_children(stream, front, pipeline):
    [number] = stream.send({"id": 1})
    front.ages = {number: 25}
    stream.split(0)
    stream.send({"id": 2})
    assert ids(pipeline.printed()) == [1, 2]


def test_a_stream_that_was_made_again_stops_the_run_until_it_is_accepted(streams, stream, pipeline):
    other = streams.declare("other", "id INT")
    stream.send({"id": 1})
    other.send({"id": 1})
    pipeline.catch_up()
    stream.delete()
    stream.create()
    stream.send({"id": 2})
    other.send({"id": 3})
    assert f"stream {stream.name} has been made again" in pipeline.refusal()
    pipeline.resnapshot("--skip-log")
    changes = pipeline.printed()
    assert (ids(changes), ids(changes, "other")) == ([2], [3])


# Where a stream is read from


@pytest.mark.parametrize(("mode", "expected"), [("latest-offset", []), ("timestamp", [2, 3])])
def test_a_startup_mode_counts_at_the_first_start_only(stream, pipeline, mode, expected):
    stream.send({"id": 1})
    stream.send({"id": 2})
    stream.split(0)
    stream.send({"id": 3}, shard=1)
    pipeline.source["scan.startup.mode"] = mode
    if mode == "timestamp":
        pipeline.source["scan.startup.timestamp-millis"] = round(stream.arrivals()[1].timestamp() * 1000)
    assert ids(pipeline.printed()) == expected
    stream.send({"id": 4}, shard=2)
    stream.merge(1, 2)
    stream.send({"id": 5})
    assert ids(pipeline.printed()) == [4, 5]


def test_latest_offset_keeps_its_start_through_a_kill_before_any_record(stream, pipeline):
    stream.send({"id": 1})
    pipeline.source["scan.startup.mode"] = "latest-offset"
    pipeline.settings["checkpoint.interval"] = "1h"
    pipeline.start().until_started().kill()
    stream.send({"id": 2})
    assert ids(pipeline.printed()) == [2]


def test_latest_offset_starts_although_this_clock_is_ahead_of_the_service(stream, front, pipeline):
    def be_a_second_slow(action, shard, request):
        asked, now = round(request.get("Timestamp", 0) * 1000), round(time.time() * 1000) - 1000
        message = (
            "The timestampInMillis parameter cannot be greater than the currentTimestampInMillis. "
            f"timestampInMillis: {asked}, currentTimestampInMillis: {now}"
        )
        return asked > now and refusal("InvalidArgumentException", message)

    front.intercept = be_a_second_slow
    pipeline.source["scan.startup.mode"] = "latest-offset"
    assert pipeline.printed() == []
    stream.send({"id": 1})
    assert ids(pipeline.printed()) == [1]


def test_resnapshot_reads_a_stream_again_and_leaves_the_others(streams, stream, pipeline):
    other = streams.declare("other", "id INT")
    stream.send({"id": 1})
    other.send({"id": 1})
    pipeline.source["scan.startup.mode"] = "latest-offset"
    assert pipeline.printed() == []
    stream.split(0)
    stream.send({"id": 2})
    assert ids(pipeline.printed()) == [2]
    pipeline.resnapshot("t")
    changes = [change for change in pipeline.printed() if change["after"]]
    assert (ids(changes), ids(changes, "other")) == ([1, 2], [])


def test_a_replay_of_a_stream_that_is_older_than_its_retention_must_be_acknowledged(stream, front, pipeline):
    front.stream_age_hours = 25
    stream.send({"id": 1})
    pipeline.catch_up()
    result = pipeline.command("resnapshot", "t")
    assert result.returncode != 0
    assert f"stream {stream.name} keeps only its last 24 hours" in result.stderr
    pipeline.settings["acknowledge"] = ["incomplete-replay"]
    pipeline.resnapshot("t")
    assert ids(change for change in pipeline.printed() if change["after"]) == [1]


# Formats


def test_csv_raw_protobuf_and_avro_are_read(streams, pipeline, cleanup, tmp_path):
    streams.declare("csv", "id INT, note STRING", format="csv").send(b'1,"a, b"', b"2,c\n")
    streams.declare("raw", "line STRING", format="raw").send("é {".encode())

    (tmp_path / "span.proto").write_text('syntax = "proto3"; message Span { int64 seconds = 1; int32 nanos = 2; }')
    spans = streams.declare("protobuf", None, format="protobuf", **{"protobuf.file": "span.proto"})
    spans.send(Duration(seconds=5, nanos=7).SerializeToString())

    registry = cleanup.enter_context(Registry())
    pipeline.source |= registry.settings()
    schema = {"type": "record", "name": "Order", "fields": [{"name": "id", "type": "long"}]}
    record = io.BytesIO()
    record.write(b"\0" + registry.client().register_schema("orders", Schema(json.dumps(schema), "AVRO")).to_bytes(4))
    fastavro.schemaless_writer(record, schema, {"id": 2**40})
    streams.declare("avro", "id BIGINT", format="avro-confluent").send(record.getvalue())

    changes = pipeline.printed()
    assert {table["name"]: rows(changes, table["name"]) for table in streams.tables} == {
        "csv": [{"id": 1, "note": "a, b"}, {"id": 2, "note": "c"}],
        "raw": [{"line": "é {"}],
        "protobuf": [{"seconds": 5, "nanos": 7}],
        "avro": [{"id": 2**40}],
    }


def test_tables_share_a_stream_of_debezium_changes_by_their_origins(streams, pipeline):
    def change(table, op, before, after):
        return {
            "op": op,
            "before": before,
            "after": after,
            "source": {"db": "shop", "schema": "public", "table": table},
        }

    keys = {"format": "debezium-json", "primary-keys": "id"}
    stream = streams.declare("orders", "id INT, qty INT", **keys)
    one, two, more = {"id": 1, "qty": 1}, {"id": 2, "qty": 2}, {"id": 1, "qty": 5}
    stream.send(change("orders", "c", None, one), change("users", "c", None, {"id": 9}))
    stream.send(change("orders", "c", None, two), change("orders", "u", one, more), change("orders", "d", two, None))
    assert "origin" in pipeline.refusal()

    streams.tables[0]["origin"] = "public.orders"
    streams.tables.append(
        {"name": "users", "stream": stream.name, "columns": "id INT", "origin": "public.users"} | keys
    )
    changes = pipeline.printed()
    assert (final_rows(changes, "orders"), final_rows(changes, "users")) == ([more], [{"id": 9}])


def test_a_table_that_joins_a_stream_later_is_told_how_to_get_its_earlier_records(streams, stream, pipeline):
    stream.send({"id": 1})
    pipeline.catch_up()
    streams.tables.append(streams.tables[0] | {"name": "second"})
    stream.send({"id": 2})
    run = pipeline.catch_up()
    assert ids(run.printed(), "second") == [2]
    assert f"resnapshot {pipeline.file} second" in run.log
    pipeline.resnapshot("second")
    assert ids((change for change in pipeline.printed() if change["after"]), "second") == [1, 2]


def test_metadata_columns_hold_the_key_the_arrival_the_stream_and_the_shard(streams, pipeline):
    columns = (
        "id INT, card STRING METADATA FROM 'key', arrived TIMESTAMP(3) METADATA FROM 'timestamp', "
        "stream STRING METADATA FROM 'topic', shard INT METADATA FROM 'partition'"
    )
    stream = streams.declare("t", columns, shards=2)
    stream.send(("é-1", {"id": 1}), shard=1)
    [row], [arrival] = rows(pipeline.printed()), stream.arrivals(1)
    assert abs(datetime.fromisoformat(row.pop("arrived") + "Z") - arrival) < timedelta(milliseconds=1)
    assert row == {"id": 1, "card": "é-1", "stream": stream.name, "shard": 1}


def test_a_record_that_does_not_parse_is_named_and_follows_on_error(streams, pipeline):
    stream = streams.declare("t", "id INT", shards=2)
    _, number, *_ = stream.send({"id": 1}, b"{not json", {"id": "two"}, b"\xff", {"id": 3}, shard=1)
    log = pipeline.refusal()
    assert f"at stream {stream.name}, {shard_id(1)}, " in log
    assert ("the record is not JSON" in log, f"sequence number {number}" in log) == (True, True)
    pipeline.settings |= DEAD_LETTERS
    changes = pipeline.printed()
    assert ids(changes) == [1, 3]
    assert [row["column"] for row in rows(changes, "dead")] == [None, "id", None]
    assert rows(changes, "dead")[0]["row"] == "{not json"


def test_the_records_of_a_paused_table_wait_while_the_others_flow(streams, stream, pipeline):
    bad = streams.declare("bad", "id INT")
    pipeline.settings["on-table-error"] = "pause"
    pipeline.catch_up()
    bad.send(b"{not json", {"id": 1})
    stream.send({"id": 2})
    run = pipeline.start("--until-caught-up")
    assert (run.wait(), set(ids(run.printed()))) == (1, {2}), run.log
    pipeline.settings |= DEAD_LETTERS
    changes = pipeline.printed()
    assert ([row["row"] for row in rows(changes, "dead")], ids(changes, "bad")) == (["{not json"], [1])


# Commands, logins and other sources


def test_a_dry_run_shows_rows_and_stores_nothing(stream, pipeline):
    stream.send({"id": 4711})
    stream.split(0)
    stream.send({"id": 4712})
    result = pipeline.command("run", "--dry-run")
    assert result.returncode == 0, result.stderr
    assert ("4711" in result.stdout, "4712" in result.stdout, pipeline.checkpoint()) == (True, True, None)


def test_a_missing_stream_is_named_by_validate_and_by_a_run(streams, stream, pipeline):
    assert pipeline.command("validate", "--connect").returncode == 0
    streams.tables[0]["stream"] = "absent"
    result = pipeline.command("validate", "--connect")
    assert result.returncode == 1
    for output in result.stdout, pipeline.refusal():
        assert ("absent" in output, "check `stream` and `aws.region`" in output) == (True, True), output


def test_validate_finds_a_login_that_may_not_read_records(stream, front, pipeline):
    denied = refusal("AccessDeniedException", "User is not authorized to perform: kinesis:GetRecords")
    front.access_check = denied
    assert "allow kinesis:DescribeStreamSummary, ListShards" in pipeline.refusal()
    result = pipeline.command("validate", "--connect")
    assert (result.returncode, "kinesis:GetRecords" in result.stdout) == (1, True), result.stdout


def test_an_arn_names_a_stream_and_its_region(streams, pipeline):
    stream = streams.declare("t", "id INT", shards=3)
    stream.send({"id": 1}, shard=2)
    streams.tables[0]["stream"] = stream.summary()["StreamARN"]
    del pipeline.source["aws.region"]
    assert ids(pipeline.printed()) == [1]


@pytest.mark.parametrize(
    ("source", "table", "problem"),
    [
        ({}, {"columns": None}, "`columns`"),
        ({}, {"columns": "id INT, offset BIGINT METADATA"}, "no offset and no headers"),
        ({}, {"stream": "orders, payments"}, "one stream's ARN"),
        ({}, {"stream": "arn:aws:kinesis:us-east-2:111122223333:stream/orders"}, "region"),
        ({"scan.startup.mode": "timestamp"}, {}, "scan.startup.timestamp-millis"),
        ({"scan.startup.timestamp-millis": 1}, {}, "needs `scan.startup.mode: timestamp`"),
        ({"aws.endpoint": "http://user:marked@127.0.0.1:1"}, {}, "with no login"),
    ],
)
def test_a_mistake_in_the_block_is_explained(check, source, table, problem):
    table = {key: value for key, value in ({"name": "t", "stream": "t", "columns": "id INT"} | table).items() if value}
    source = {"type": "kinesis", "aws.region": "eu-west-1", "tables": [table]} | source
    result = check(json.dumps({"source": source, "sink": {"type": "print"}}, indent=1))
    assert (result.returncode, problem in result.stdout, "marked" in result.stdout) == (2, True, False), result.stdout


def test_a_wrong_key_is_refused_and_no_secret_is_shown_or_stored(streams, stream, pipeline):
    stream.send({"id": 1})
    pipeline.source["aws.session-token"] = "marked-token"
    run = pipeline.start("--listen", "127.0.0.1:0")
    run.until(lambda: ids(run.printed()) == [1])
    outputs = [run.get(path)[1] for path in ("/", "/status.json", "/metrics")]
    run.stop()
    results = [pipeline.command("status"), pipeline.command("run", "--dry-run")]

    pipeline.source["aws.secret-access-key"] = "marked-wrong"
    log = pipeline.refusal()
    assert "check the AWS keys" in log
    results.append(pipeline.command("validate", "--connect"))
    assert [result.returncode for result in results] == [0, 0, 1]
    outputs += [run.log, log, *(result.stdout + result.stderr for result in results)]
    outputs += [file.read_text(errors="replace") for file in pipeline.state.rglob("*") if file.is_file()]
    assert [output for output in outputs if "marked" in output] == []


def test_a_stream_is_joined_with_postgres_in_a_list_of_sources_through_a_crash(streams, db, new_pipeline):
    db.execute("CREATE TABLE prices (sku int PRIMARY KEY, price int)", "INSERT INTO prices VALUES (1, 10)")
    stream = streams.declare("clicks", "id INT, sku INT")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source = [{"name": "shop"} | db.source(), {"name": "web"} | streams.source()]
    join = {"name": "priced", "left": "clicks", "right": f"{db.namespace}.prices", "key": "sku"}
    pipeline.rules["join"] = join | {"as-of": "arrival", "projection": "id, price"}
    stream.send({"id": 1, "sku": 1})
    pipeline.catch_up()
    db.execute("UPDATE prices SET price = 20")
    pipeline.catch_up()
    stream.split(0)
    stream.send({"id": 2, "sku": 1})
    crash_at(pipeline, "stored", 2)
    pipeline.catch_up()
    assert pipeline.iceberg_table("default", "priced") == [{"id": 1, "price": 10}, {"id": 2, "price": 20}]


def test_verify_and_shards_are_refused(stream, pipeline):
    pipeline.catch_up()
    assert "no current rows" in pipeline.command("verify").stderr
    assert "run it without `--shard`" in pipeline.command("run", "--shard", "0/2").stderr


def test_the_example_alerts_once_at_a_third_failed_login(streams, new_pipeline, kafka):
    example = yaml.safe_load((ROOT / "pipelines/kinesis-alerts.yaml").read_text())
    [table] = example.pop("source")["tables"]
    stream = streams.declare(table["name"], table["columns"])
    pipeline = new_pipeline(streams, example.pop("sink") | {"properties.bootstrap.servers": kafka.address})
    pipeline.rules = example
    tries = [
        ("ann", 3, False),
        ("bob", 3, False),
        ("ann", 4, False),
        ("ann", 6, False),
        ("ann", 7, False),
        ("bob", 9, True),
    ]
    stream.send(*((user, {"user_id": user, "succeeded": ok, "tried_at": at(minute)}) for user, minute, ok in tries))
    pipeline.catch_up()
    alerts = [record.value["after"] for record in read_topic(kafka, "login_alerts")]
    assert [(alert["user_id"], alert["tried_at"], alert["failures"]) for alert in alerts] == [("ann", at(6), 3)]


@pytest.mark.parametrize("mode", ["earliest-offset", "latest-offset"])
def test_a_stream_keeps_its_position_when_the_file_gives_its_arn(streams, stream, pipeline, mode):
    pipeline.source["scan.startup.mode"] = mode
    pipeline.catch_up()
    for number, name in enumerate([stream.summary()["StreamARN"], streams.tables[0]["stream"]] * 2):
        stream.send({"id": number})
        streams.tables[0]["stream"] = name
        assert ids(pipeline.catch_up().printed()) == [number]


def test_a_stream_that_leaves_the_file_and_comes_back_goes_on_where_it_was(streams, stream, pipeline):
    streams.declare("u", "id INT")
    stream.send({"id": 1})
    pipeline.catch_up()
    table = streams.tables.pop(0)
    stream.send({"id": 2})
    pipeline.catch_up()
    streams.tables.append(table)
    assert ids(pipeline.catch_up().printed()) == [2]
