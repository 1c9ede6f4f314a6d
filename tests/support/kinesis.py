"""Streams on the Kinesis mock, written with boto3, and a front that adds what AWS is documented to do."""

import json
import sys
import uuid
from collections import defaultdict
from itertools import islice

from aws_kinesis_agg.aggregator import AggRecord

from servers import wait_for
from servers.kinesis import Kinesis

from .aws_fronts import in_json, is_signed
from .fronts import Front

HOUR_MILLIS = 3_600_000
# The most records that PutRecords takes.
PUT_RECORDS = 500


def shard_id(number):
    return f"shardId-{number:012}"


def as_bytes(record):
    return record if isinstance(record, bytes) else json.dumps(record).encode()


def aggregated(*records):
    """One record, as Amazon's library packs it. Each of those in it is a key, a value and perhaps a hash key."""
    aggregate = AggRecord()
    for key, value, *hash_key in records:
        assert aggregate.add_user_record(key, as_bytes(value), *map(str, hash_key))
    return aggregate.get_contents()[2]


class Stream:
    """Its shards go by their numbers."""

    def __init__(self, kinesis, name, shards=1):
        self.client, self.name = kinesis.client, name
        self.create(shards)

    def create(self, shards=1):
        self.client.create_stream(StreamName=self.name, ShardCount=shards)
        self.await_active()

    def delete(self):
        self.client.delete_stream(StreamName=self.name)
        wait_for(lambda: self.name not in self.client.list_streams(Limit=10_000)["StreamNames"], "the stream to go")

    def summary(self):
        return self.client.describe_stream_summary(StreamName=self.name)["StreamDescriptionSummary"]

    def await_active(self):
        wait_for(lambda: self.summary()["StreamStatus"] == "ACTIVE", "the stream to be active", interval=0.01)

    def open_shards(self):
        """The range of hash keys of each, in the order of those."""
        ranges = {}
        for shard in self.client.list_shards(StreamName=self.name)["Shards"]:
            if "EndingSequenceNumber" not in shard["SequenceNumberRange"]:
                first, last = (int(shard["HashKeyRange"][end]) for end in ("StartingHashKey", "EndingHashKey"))
                ranges[int(shard["ShardId"].removeprefix("shardId-"))] = range(first, last + 1)
        return dict(sorted(ranges.items(), key=lambda item: item[1].start))

    def split(self, shard):
        keys = self.open_shards()[shard]
        middle = str((keys.start + keys.stop) // 2)
        self.client.split_shard(StreamName=self.name, ShardToSplit=shard_id(shard), NewStartingHashKey=middle)
        self.await_active()

    def merge(self, shard, neighbour):
        shards = {"ShardToMerge": shard_id(shard), "AdjacentShardToMerge": shard_id(neighbour)}
        self.client.merge_shards(StreamName=self.name, **shards)
        self.await_active()

    def send(self, *records, shard=None):
        """A record is bytes, what is to be written as JSON, or a partition key and one of those.

        Returns their sequence numbers.
        """
        place = {} if shard is None else {"ExplicitHashKey": str(self.open_shards()[shard].start)}
        pairs = (record if isinstance(record, tuple) else ("key", record) for record in records)
        entries = ({"PartitionKey": key, "Data": as_bytes(value), **place} for key, value in pairs)
        numbers = []
        while batch := list(islice(entries, PUT_RECORDS)):
            reply = self.client.put_records(StreamName=self.name, Records=batch)
            assert reply["FailedRecordCount"] == 0
            numbers += [record["SequenceNumber"] for record in reply["Records"]]
        return numbers

    def arrivals(self, shard=0):
        """When each of its records arrived."""
        start = {"ShardId": shard_id(shard), "ShardIteratorType": "TRIM_HORIZON"}
        iterator = self.client.get_shard_iterator(StreamName=self.name, **start)["ShardIterator"]
        records = self.client.get_records(ShardIterator=iterator)["Records"]
        return [record["ApproximateArrivalTimestamp"] for record in records]


class Streams:
    """Streams for one test, which stand in for a database. Table `t` is read from the stream NAME-t."""

    def __init__(self, servers):
        self.kinesis, self.tables = servers("kinesis", Kinesis), []
        self.name = self.namespace = f"t{uuid.uuid4().hex[:10]}"
        self.endpoint = self.kinesis.endpoint

    def declare(self, table, columns, shards=1, **more):
        stream = Stream(self.kinesis, f"{self.name}-{table}", shards)
        self.tables.append({"name": table, "stream": stream.name, **more} | ({"columns": columns} if columns else {}))
        return stream

    def source(self):
        settings = self.kinesis.settings() | {"aws.endpoint": self.endpoint, "scan.poll.interval": "200ms"}
        return {"type": "kinesis", **settings, "tables": self.tables}


def refusal(exception, message="", code=400):
    return in_json(code, {"__type": exception, "message": message})


def empty_page(request, millis_behind):
    return in_json(
        200, {"Records": [], "NextShardIterator": request["ShardIterator"], "MillisBehindLatest": millis_behind}
    )


class KinesisFront(Front):
    """Checks signatures, and lists shards in pages. It does nothing else until a test asks for it.

    What it knows of a shard is by its number, so those settings are for a test with one stream.
    """

    SHARDS_PER_PAGE = 2

    def __init__(self, kinesis):
        super().__init__(kinesis)
        # The action and the shard's number of each request.
        self.requests = []
        # Called with each request's action, shard and body. A reply that it returns is given in the mock's place.
        self.intercept = lambda *_: None
        # For each action, the replies to its next requests. `None` lets one through.
        self.next_replies = defaultdict(list)
        self.page_records = 10_000
        self.retention_hours, self.stream_age_hours = 24, 0
        # For a sequence number, how many hours earlier its record has arrived.
        self.ages = {}
        # For a shard's number, the sequence number of its last expired record.
        self.expired = {}
        # The numbers of the shards that are not listed.
        self.unlisted = set()
        self.shard_of_iterator, self.listings = {}, {}
        # The reply to the page with which a start checks its right to read. The settings above pass that check over.
        self.access_check = in_json(200, {"Records": [], "NextShardIterator": "check", "MillisBehindLatest": 0})

    def handle_error(self, request, address):
        """A run that ends leaves its last requests unread."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def count(self, action, shard=None):
        return self.requests.count((action, shard))

    def answer(self, method, path, headers, body):
        if not is_signed(method, path, headers, body, self.target, "kinesis"):
            message = f"The signature does not match. The canonical string has {headers['X-Amz-Security-Token']}"
            return refusal("InvalidSignatureException", message)
        action, request = headers["X-Amz-Target"].removeprefix("Kinesis_20131202."), json.loads(body)
        if request.get("ShardIteratorType") == "LATEST":
            return in_json(200, {"ShardIterator": "check"})
        if request.get("ShardIterator") == "check":
            return self.access_check
        shard = self.shard_of_iterator.get(request.get("ShardIterator"))
        if "ShardId" in request:
            shard = int(request["ShardId"].removeprefix("shardId-"))
        self.requests.append((action, shard))

        planned = self.next_replies[action]
        if reply := (planned and planned.pop(0)) or self.intercept(action, shard, request):
            return reply
        if "NextToken" in request:
            if "StreamName" in request:
                return refusal("InvalidArgumentException", "NextToken and StreamName cannot be provided together.")
            return in_json(200, self.page_of_shards(self.listings[request["NextToken"]]))

        kept = {name: headers[name] for name in ("Authorization", "Content-Type", "X-Amz-Date", "X-Amz-Target")}
        code, _, reply = self.forward("POST", "/", kept, json.dumps(self.edit_request(action, shard, request)).encode())
        answer = json.loads(reply)
        return in_json(code, self.edit_answer(action, shard, answer) if code == 200 else answer)

    def edit_request(self, action, shard, request):
        if action == "GetRecords":
            return request | {"Limit": min(request["Limit"], self.page_records)}
        # Kinesis moves a reader past the expired records without a word.
        last = self.expired.get(shard)
        if last and int(request.get("StartingSequenceNumber", 0)) < int(last):
            return request | {"ShardIteratorType": "AFTER_SEQUENCE_NUMBER", "StartingSequenceNumber": last}
        return request

    def edit_answer(self, action, shard, answer):
        if action == "ListShards":
            hidden = {shard_id(number) for number in self.unlisted}
            return self.page_of_shards([listed for listed in answer["Shards"] if listed["ShardId"] not in hidden])
        if action == "DescribeStreamSummary":
            answer["StreamDescriptionSummary"]["RetentionPeriodHours"] = self.retention_hours
            answer["StreamDescriptionSummary"]["StreamCreationTimestamp"] -= self.stream_age_hours * 3600
        if iterator := answer.get("ShardIterator") or answer.get("NextShardIterator"):
            self.shard_of_iterator[iterator] = shard
        for record in answer.get("Records", []):
            hours = self.ages.get(record["SequenceNumber"], 0)
            record["ApproximateArrivalTimestamp"] -= hours * 3600
            # The mock says 0 after a full page too, if the next record has arrived in the same millisecond.
            is_full = len(answer["Records"]) == self.page_records
            answer["MillisBehindLatest"] = hours * HOUR_MILLIS + 1000 * is_full
        return answer

    def page_of_shards(self, shards):
        page, rest = shards[: self.SHARDS_PER_PAGE], shards[self.SHARDS_PER_PAGE :]
        if not rest:
            return {"Shards": page}
        token = uuid.uuid4().hex
        self.listings[token] = rest
        return {"Shards": page, "NextToken": token}
