"""Each file in pipelines/nexmark gives what its query gives in DuckDB, over the events of Nexmark's generator."""

import json
import re
import subprocess
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import duckdb
import pytest

from servers import ROOT, TOOLS, Kafka
from support.kafka import QUICK_JVM, create_topic, produce
from support.pipeline import command
from warehouse import open_catalog

pytestmark = pytest.mark.heavy

FOLDER = ROOT / "pipelines/nexmark"
EVENTS = 20_000
PARTITIONS = 3

# The generator starts at the clock's time, and has no option for its rate, at which these events span two seconds.
# Slowed down and moved, they span 200 seconds around midnight, and are the same in every run.
SLOWDOWN = 100
START_MILLIS = int(datetime(2026, 3, 1, 23, 58, 20, tzinfo=UTC).timestamp()) * 1000

# Some auctions have no row here, so that q13 also has bids to leave out.
SIDE_INPUT = [(key, f"value {key}") for key in range(10_000) if key % 7]

VIEWS = """
    CREATE TABLE person AS SELECT * REPLACE (epoch_ms(date_time) AS date_time)
    FROM (SELECT unnest(Person) FROM events WHERE Person IS NOT NULL);

    CREATE TABLE auction AS SELECT * REPLACE (epoch_ms(date_time) AS date_time, epoch_ms(expires) AS expires)
    FROM (SELECT unnest(Auction) FROM events WHERE Auction IS NOT NULL);

    CREATE TABLE bid AS SELECT * REPLACE (epoch_ms(date_time) AS date_time)
    FROM (SELECT unnest(Bid), arrival FROM events WHERE Bid IS NOT NULL);

    CREATE VIEW winning_bid AS
    SELECT a.* RENAME (date_time AS auctions_date_time, extra AS auctions_extra),
        b.auction, b.bidder, b.price, b.date_time AS bids_date_time, b.extra AS bids_extra
    FROM auction a JOIN bid b ON a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires
    QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.date_time, b.arrival) = 1;

    CREATE MACRO ten_seconds(t) AS time_bucket(INTERVAL 10 SECOND, t);
    CREATE MACRO six_digits(x) AS CAST(x AS DECIMAL(38, 6));
"""


def counts_by_price(call, name):
    return f"""
        {call} AS total_{name},
        {call} FILTER (price < 10000) AS rank1_{name},
        {call} FILTER (price BETWEEN 10000 AND 999999) AS rank2_{name},
        {call} FILTER (price >= 1000000) AS rank3_{name}"""


DAY = "strftime(date_time, '%Y-%m-%d')"
MINUTE = "strftime(date_time, '%H:%M')"
BIDS = counts_by_price("count(*)", "bids")
BIDDERS = counts_by_price("count(DISTINCT bidder)", "bidders")
AUCTIONS = counts_by_price("count(DISTINCT auction)", "auctions")

# Where a query leaves the order of equal rows open, `arrival` gives the one that the manual promises.
QUERIES = {
    "q0": "SELECT auction, bidder, price, date_time, extra FROM bid",
    "q1": "SELECT auction, bidder, 0.908 * price AS price, date_time, extra FROM bid",
    "q2": "SELECT auction, price FROM bid WHERE auction % 123 = 0",
    "q3": """
        SELECT name, city, state, a.id FROM auction a JOIN person p ON a.seller = p.id
        WHERE category = 10 AND state IN ('or', 'id', 'ca')""",
    "q4": "SELECT category, six_digits(avg(price)) AS avg_price FROM winning_bid GROUP BY category",
    "q5": """
        SELECT auction, count(*) AS num
        FROM (
            SELECT auction, time_bucket(INTERVAL 2 SECOND, date_time) - to_seconds(back) AS window_start
            FROM bid, range(0, 10, 2) AS hops(back))
        GROUP BY auction, window_start
        QUALIFY num = max(num) OVER (PARTITION BY window_start)""",
    "q6": """
        SELECT seller,
            six_digits(avg(price) OVER (PARTITION BY seller ORDER BY bids_date_time, id ROWS 10 PRECEDING)) AS avg_price
        FROM winning_bid
        QUALIFY row_number() OVER (PARTITION BY seller ORDER BY bids_date_time DESC, id DESC) = 1""",
    "q7": """
        SELECT auction, bidder, price, date_time, extra
        FROM bid JOIN (SELECT ten_seconds(date_time) AS window_start, max(price) AS max_price FROM bid GROUP BY ALL)
        ON price = max_price AND date_time BETWEEN window_start AND window_start + INTERVAL 10 SECOND""",
    "q8": """
        SELECT DISTINCT p.id, name, ten_seconds(p.date_time) AS window_start
        FROM person p JOIN auction a ON p.id = a.seller AND ten_seconds(p.date_time) = ten_seconds(a.date_time)""",
    "q9": "FROM winning_bid",
    "q10": f"SELECT auction, bidder, price, date_time, extra, {DAY} AS dt, {MINUTE} AS hm FROM bid",
    "q11": """
        WITH marked AS (
            SELECT bidder, date_time,
                date_time - lag(date_time) OVER (PARTITION BY bidder ORDER BY date_time) > INTERVAL 10 SECOND AS is_new
            FROM bid),
        numbered AS (
            SELECT *, count(*) FILTER (is_new) OVER (PARTITION BY bidder ORDER BY date_time) AS session FROM marked)
        SELECT bidder, count(*) AS bid_count,
            min(date_time) AS window_start, max(date_time) + INTERVAL 10 SECOND AS window_end
        FROM numbered GROUP BY bidder, session""",
    "q12": "SELECT bidder, count(*) AS bid_count FROM bid GROUP BY bidder",
    "q13": "SELECT auction, bidder, price, date_time, value FROM bid JOIN side_input ON auction % 10000 = key",
    "q14": """
        SELECT auction, bidder, 0.908 * price AS price, date_time, extra,
            CASE WHEN hour(date_time) IN (7, 19) THEN 'otherTime'
                WHEN hour(date_time) BETWEEN 8 AND 18 THEN 'dayTime' ELSE 'nightTime' END AS bid_time_type,
            len(regexp_extract_all(extra, 'c')) AS c_counts
        FROM bid WHERE 0.908 * bid.price > 1000000 AND 0.908 * bid.price < 50000000""",
    "q15": f"SELECT {DAY} AS day, {BIDS}, {BIDDERS}, {AUCTIONS} FROM bid GROUP BY ALL",
    "q16": f"""
        SELECT channel, {DAY} AS day, max({MINUTE}) AS minute, {BIDS}, {BIDDERS}, {AUCTIONS} FROM bid GROUP BY ALL""",
    "q17": f"""
        SELECT auction, {DAY} AS day, {BIDS}, min(price) AS min_price, max(price) AS max_price,
            six_digits(avg(price)) AS avg_price, sum(price) AS sum_price
        FROM bid GROUP BY ALL""",
    "q18": """
        SELECT * EXCLUDE (arrival) FROM bid
        QUALIFY row_number() OVER (PARTITION BY bidder, auction ORDER BY date_time DESC, arrival DESC) = 1""",
    "q19": """
        SELECT * EXCLUDE (arrival), row_number() OVER (PARTITION BY auction ORDER BY price DESC, arrival) AS rank
        FROM bid QUALIFY rank <= 10""",
    "q20": """
        SELECT b.* EXCLUDE (arrival) RENAME (date_time AS bids_date_time, extra AS bids_extra),
            a.* EXCLUDE (id) RENAME (date_time AS auctions_date_time, extra AS auctions_extra)
        FROM bid b JOIN auction a ON b.auction = a.id WHERE category = 10""",
    "q21": """
        SELECT auction, bidder, price, channel, coalesce(
            CAST(list_position(['apple', 'google', 'facebook', 'baidu'], lower(channel)) - 1 AS VARCHAR),
            nullif(regexp_extract(url, '(&|^)channel_id=([^&]*)', 2), '')) AS channel_id
        FROM bid WHERE channel_id IS NOT NULL""",
    "q22": """
        SELECT auction, bidder, price, channel,
            split(url, '/')[4] AS dir1, split(url, '/')[5] AS dir2, split(url, '/')[6] AS dir3
        FROM bid""",
}


@pytest.fixture(scope="module")
def events():
    """As the generator writes them, but for their times."""
    lines = subprocess.check_output([TOOLS / "nexmark/bin/nexmark", "--number", str(EVENTS), "--no-wait"])
    events = [json.loads(line) for line in lines.splitlines()]
    first_millis = events[0]["Person"]["date_time"]
    for event in events:
        [fields] = event.values()
        for name in fields.keys() & {"date_time", "expires"}:
            fields[name] = START_MILLIS + (fields[name] - first_millis) * SLOWDOWN
    return events


def partition_of(event):
    """The bids on an auction share a partition, so that they have one order of arrival."""
    [fields] = event.values()
    return (fields["auction"] if "Bid" in event else fields["id"] + 1) % PARTITIONS


@pytest.fixture(scope="module")
def broker(events):
    """A broker of its own, since the files name their topics."""
    with Kafka({}, QUICK_JVM) as kafka:
        create_topic(kafka, "nexmark", PARTITIONS)
        for partition in range(PARTITIONS):
            produce(kafka, "nexmark", [event for event in events if partition_of(event) == partition], partition)
        yield kafka


@pytest.fixture(scope="module")
def oracle(events, tmp_path_factory):
    file = tmp_path_factory.mktemp("nexmark") / "events.jsonl"
    file.write_text("".join(json.dumps(event | {"arrival": number}) + "\n" for number, event in enumerate(events)))
    with duckdb.connect() as database:
        database.execute(f"CREATE TABLE events AS FROM read_json('{file}'); {VIEWS}")
        keys, values = zip(*SIDE_INPUT, strict=True)
        database.execute("CREATE TABLE side_input AS SELECT unnest(?) AS key, unnest(?) AS value", [keys, values])
        yield database


def comparable(row):
    """A row in one form, whether it is from DuckDB, from Iceberg or printed."""

    def plain(name, value):
        if not name.endswith(("date_time", "expires", "window_start", "window_end")):
            return value
        time = datetime.fromisoformat(value) if isinstance(value, str) else value
        return time.replace(tzinfo=None)

    return tuple((name, plain(name, value)) for name, value in sorted(row.items()))


def expected_rows(oracle, query):
    rows = oracle.sql(QUERIES[query]).to_arrow_table().to_pylist()
    assert rows
    return Counter(map(comparable, rows))


def assert_same(rows, expected):
    """It shows only a few rows, since pytest would take minutes to compare thousands."""
    surplus = list(rows - expected)[:3]
    missing = list(expected - rows)[:3]
    assert {"surplus": surplus, "missing": missing} == {"surplus": [], "missing": []}


def run_to_the_end(query, broker, folder):
    """What the file prints. Its source is bounded, so that the last windows close."""
    text = (FOLDER / f"{query}.yaml").read_text()
    file = folder / f"{query}.yaml"
    file.write_text(re.sub(r"( +)type: kafka\n", r"\g<0>\1scan.bounded.mode: latest-offset\n", text))
    (folder / "side_input.csv").write_text("key,value\n" + "".join(f"{key},{value}\n" for key, value in SIDE_INPUT))
    result = command("run", file, env={"KAFKA_BROKERS": broker.address, "TZ": "UTC"})
    assert result.returncode == 0, result.stderr
    return [json.loads(line, parse_float=Decimal) for line in result.stdout.splitlines()]


def test_every_file_has_a_query_and_draws_no_warning():
    files = list(FOLDER.glob("*.yaml"))
    assert {file.stem for file in files} == set(QUERIES)
    result = command("validate", "--strict", *files)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("query", [query for query in QUERIES if query not in ("q10", "q12")])
def test_a_querys_changes_add_up_to_duckdbs_result(query, broker, oracle, tmp_path):
    rows = Counter()
    for change in run_to_the_end(query, broker, tmp_path):
        assert change["table"] == query
        if change["before"]:
            before = comparable(change["before"])
            assert rows[before] > 0, f"no such row: {change}"
            rows[before] -= 1
        if change["after"]:
            rows[comparable(change["after"])] += 1
    assert_same(rows, expected_rows(oracle, query))


def test_q10_writes_every_bid_to_the_partition_of_its_minute(broker, oracle, tmp_path):
    run_to_the_end("q10", broker, tmp_path)
    with open_catalog(tmp_path / "warehouse") as catalog:
        table = catalog.load_table("default.q10")
        assert [field.name for field in table.spec().fields] == ["dt", "hm"]
        rows = table.scan().to_arrow().to_pylist()
    assert_same(Counter(map(comparable, rows)), expected_rows(oracle, "q10"))


def test_q12_counts_every_bid_once(broker, oracle, tmp_path):
    totals = Counter()
    for change in run_to_the_end("q12", broker, tmp_path):
        totals[change["after"]["bidder"]] += change["after"]["bid_count"]
    assert totals == dict(oracle.sql(QUERIES["q12"]).fetchall())


def test_q7_takes_a_bid_at_the_very_end_of_a_window(tmp_path):
    """The generator's events have no such bid."""
    prices = {-1: 5, -2: 7, 0: 5, 10_000: 5, 10_001: 5, 10_002: 9}
    bids = [
        {"Bid": {"auction": millis, "price": price, "date_time": START_MILLIS + millis}}
        for millis, price in prices.items()
    ]
    fixture = {
        "pipeline": str(FOLDER / "q7.yaml"),
        "given": [{"table": "events", "insert": bids}],
        "expect": [{"table": "q7", "rows": [{"auction": millis} for millis in (-2, 0, 10_000, 10_002)]}],
    }
    (tmp_path / "fixture.yaml").write_text(json.dumps(fixture))
    result = command("test", tmp_path / "fixture.yaml")
    assert result.returncode == 0, result.stdout
