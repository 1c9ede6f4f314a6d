"""Exported manifests on a real API server, exported jobs on real Flink, and the release archive."""

import json
import os
import random
import subprocess
import tarfile
from collections import Counter
from datetime import datetime

import pytest
import yaml

from servers import ROOT, Etcd, FlinkJob, KubeApi
from support.kafka import create_topic, read_topic
from support.kinds import new_server
from support.pipeline import BINARY, command
from support.shop import create_shop
from support.topics import at
from warehouse import read_rows

DEPLOYED = """\ufeff# "Quotes", $(SIGNS) and: colons\r
source:
  type: postgres
  hostname: ${PGHOST:-db}
  port: 5432
  username: cdc
  password: ${PGPASSWORD}  # It is hunter2.
  tables: shop.public.\\.*
sink:
  type: kafka
  properties.bootstrap.servers: kafka:9092
  properties.security.protocol: SASL_PLAINTEXT
  properties.sasl.mechanism: PLAIN
  properties.sasl.username: ${file:/run/keys/user}
  properties.sasl.password: ${file:keys/kafka}
pipeline:
  name: Shop_orders
  state.dir: s3://lake/state
  memory: 1GB
"""


def manifests(tmp_path, *arguments):
    (tmp_path / "orders.yaml").write_text(DEPLOYED)
    environment = {"PGPASSWORD": "hunter2"}
    result = command("export", tmp_path / "orders.yaml", "--to", "kubernetes", *arguments, env=environment)
    assert (result.returncode, "hunter2" in result.stdout) == (0, False), result.stderr
    return result.stdout


def test_the_example_is_exported():
    result = command("export", ROOT / "pipelines/deployed-orders.yaml", "--to", "kubernetes", "--shards", "3")
    assert result.stdout.startswith("# Secret deployed-orders gives these keys: PGPASSWORD\n"), result.stderr


def test_manifests_hold_the_file_and_name_its_secrets(tmp_path, check):
    config, _, workload = yaml.safe_load_all(manifests(tmp_path, "--shards", "3", "--image", "images/pipeline:1"))
    exported = config["data"]["Shop_orders.yaml"]
    assert yaml.load(exported, yaml.BaseLoader) == yaml.load(DEPLOYED, yaml.BaseLoader)
    assert check(exported).returncode == 0
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    keys = [variable["valueFrom"].get("secretKeyRef") for variable in container["env"]]
    assert [(key["key"], key["optional"]) for key in keys if key] == [("PGHOST", True), ("PGPASSWORD", False)]
    assert (workload["spec"]["replicas"], container["resources"]["requests"]["memory"]) == (3, "1024Mi")
    assert "/run/keys/user" in [mount["mountPath"] for mount in container["volumeMounts"]]
    arguments = [argument.replace("$(PIPELINE_POD_INDEX)", "2") for argument in container["args"]]
    assert "cannot read the file" in command(*arguments).stderr


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("${PGPASSWORD}", "hunter2", "would put a secret into a ConfigMap"),
        ("${PGPASSWORD}", "${PGPASSWORD:-hunter2}", "would put a secret into a ConfigMap"),
        ("s3://lake/state", "state", "the state would be lost"),
        ("keys/kafka", "../kafka", "a path with `..`"),
        ("1GB", "${MEMORY}", "MEMORY is not set"),
        ("  username: cdc", "  username: cdc\n  scan.startup.mode: snapshot", "this pipeline ends"),
    ],
)
def test_what_a_pod_would_leak_or_lose_is_refused(check, old, new, reason):
    result = check(DEPLOYED.replace(old, new), "--to", "kubernetes", name="export")
    assert (result.returncode, result.stdout, reason in result.stderr, "hunter2" in result.stderr) == (
        2,
        "",
        True,
        False,
    )


@pytest.mark.heavy
def test_an_api_server_accepts_the_manifests_under_the_restricted_profile(cleanup, tmp_path):
    api = cleanup.enter_context(KubeApi(cleanup.enter_context(Etcd())))
    assert api.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted").returncode == 0
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "-f", "-"]
    for arguments in (), ("--shards", "3", "-s", "s3://lake/saves/monday"):
        applied = api.kubectl(*apply, text=manifests(tmp_path, *arguments))
        assert applied.returncode == 0, applied.stderr
    assert json.loads(api.kubectl("get", "statefulset", "shop-orders", "-o", "json").stdout)["spec"]["replicas"] == 3
    assert api.kubectl(*apply, text=manifests(tmp_path).replace("readinessProbe", "readyProbe")).returncode == 1


@pytest.mark.parametrize(
    ("example", "reason"),
    [("card-fraud", "`max-ahead`"), ("user-spend", "this `emit`"), ("orders", "a source other than Kafka")],
)
def test_what_flink_cannot_do_alike_is_refused(example, reason):
    result = command("export", ROOT / f"pipelines/{example}.yaml", "--to", "flink-sql")
    assert (result.returncode, result.stdout, reason in result.stderr) == (2, "", True), result.stderr


def test_an_expression_that_flink_would_compute_otherwise_is_named(check):
    text = (ROOT / "pipelines/sales-dashboard.yaml").read_text()
    assert "HOP(TABLE" in check(text, "--to", "flink-sql", name="export").stdout
    result = check(text.replace("SUM(amount)", "SUM(amount / 3)"), "--to", "flink-sql", name="export")
    assert "the same value for the expression `amount / 3`" in result.stderr


def test_a_variable_that_the_job_needs_must_be_set_and_is_pointed_out(check):
    text = (ROOT / "pipelines/sales-dashboard.yaml").read_text()
    result = check(text.replace("SUM(amount)", "SUM(amount * ${RATE})"), "--to", "flink-sql", name="export")
    assert (result.returncode, result.stdout, "RATE is not set" in result.stderr) == (2, "", True)
    result = check(text.replace("SUM(amount)", "SUM(amount * ${RATE:-2})"), "--to", "flink-sql", name="export")
    assert (result.returncode, "may be a secret" in result.stderr) == (0, True)


PROJECTION = r"""\*, UPPER(card) || '''s' AS card, amount * n + 1 AS amount, n / 2 AS half, n % 3 AS third,
    CASE WHEN n > 4 THEN 'many' WHEN n IS NULL THEN NULL ELSE 'a few' END AS size, COALESCE(n, 0) AS sure,
    ROUND(amount, 1) AS rough, FLOOR(amount) AS whole, CEILING(amount) AS up,
    SUBSTR(card, 2, 1) AS digit, MD5(card) AS `a mask`,
    NULLIF(n, 3) AS gap, CAST(amount AS INT) AS cut, CAST(id AS STRING) AS label, IF(n IN (1, 2), -n, ABS(n)) AS odd,
    DATE_FORMAT(at, 'yyyy/MM/dd HH') AS hour, CAST(at AS DATE) AS day, CAST(amount AS DOUBLE) / 4 AS quarter"""
AGGREGATES = """COUNT(*) AS orders, COUNT(DISTINCT n) AS kinds, SUM(amount) FILTER (WHERE n > 2) AS large,
    SUM(n) AS items, AVG(amount) AS mean, AVG(n) AS usual, MIN(size) AS least, MAX(at) AS latest"""


def rules():
    def window(name, **more):
        return {"name": name, "source-table": "orders", "group-by": "card", "aggregate": AGGREGATES, **more}

    windows = [
        window("tumbling", type="tumble", size="10m", having="orders > 2"),
        window("hopping", type="hop", size="6m", slide="90s", projection=r"\*, mean * 2 AS twice"),
        window("growing", type="cumulate", size="20m", step="5m"),
        window("sessions", type="session", gap="45s"),
        window("ever", type="global"),
        {"name": "halves", "source-table": "tumbling", "type": "tumble", "size": "30m", "aggregate": "SUM(items) AS n"},
    ]
    join = {"left": "orders", "right": "payments", "key": "id = order_id", "before": "10s", "after": "2m"}
    unpaid = {"type": "left", "projection": "orders.id AS order_id, amount", "filter": "payments.id IS NULL"}
    condition = "digit <> '0' AND card LIKE 'C_''s' AND id NOT BETWEEN 10 AND 20 AND at > '2026-03-01 10:00:30'"
    return {
        "transform": [
            {"source-table": "orders", "projection": PROJECTION, "filter": condition},
            {
                "source-table": "payments",
                "projection": "id, order_id, CAST(TO_TIMESTAMP_LTZ(millis) AS TIMESTAMP) AS instant",
            },
        ],
        "watermark": [
            {"source-table": "orders", "column": "at", "delay": "30s"},
            {"source-table": "payments", "column": "instant", "delay": "5m"},
        ],
        "window": windows,
        "join": [join | {"name": "paid"}, join | unpaid | {"name": "unpaid"}],
    }


def final_rows(kafka, topic):
    """The last of each key, or all where there is none."""
    records = read_topic(kafka, topic)
    values = {record.key or number: record.value for number, record in enumerate(records)}.values()
    return Counter(tuple(sorted(value.items())) for value in values if value)


@pytest.mark.heavy
def test_flink_gives_the_same_rows_from_the_same_topics(topics, new_pipeline, kafka):
    dice = random.Random(1)
    topics.declare("orders", "id BIGINT, card STRING, n INT, amount DECIMAL(10, 2), at TIMESTAMP(3)", partitions=2)
    topics.declare("payments", "id BIGINT, order_id INT, millis BIGINT")
    orders = [{"id": n, "card": f"c{dice.randrange(6)}", "at": at(0, 9 * n + dice.randrange(20))} for n in range(400)]
    for order in orders:
        order |= {"n": dice.choice([None, *range(1, 8)]), "amount": dice.randrange(-500, 9000) / 100}
    for partition in 0, 1:
        topics.send("orders", *orders[partition::2], partition=partition)
    start = int(datetime.fromisoformat(at(0) + "Z").timestamp())
    payments = [{"id": n, "order_id": n, "millis": 1000 * (start + 9 * n + dice.randrange(200))} for n in range(400)]
    topics.send("payments", *payments[::2])

    pipeline = new_pipeline(topics, "kafka")
    pipeline.rules = rules()
    assert_flink_agrees(pipeline, kafka, "orders")


def step_rules():
    def step(name, **more):
        return {"name": name, "source-table": "trades", "group-by": "symbol", **more}

    def pattern(name, match, define, measures, **more):
        return step(name, match=match, define=define, measures=measures, **more)

    trades_and_rates = {"left": "trades AS t", "right": "rates AS r", "key": "symbol"}
    priced = trades_and_rates | {"as-of": "event", "projection": "t.id, price * rate AS worth"}
    aggregates = "COUNT(*) AS n, SUM(price) FILTER (WHERE ok) AS total, MAX(price) AS high, COUNT(DISTINCT price) AS d"
    rising = {"U": "U.price > LAST(S.price)", "D": "D.price <= S.price"}
    return {
        "watermark": {"source-table": "trades, rates", "column": "at", "delay": "1m"},
        "deduplicate": [
            {"name": "firsts", "source-table": "trades", "key": "symbol, price"},
            {"name": "lasts", "source-table": "trades", "key": "price % 7 AS rest", "keep": "last"},
        ],
        "window": [
            step("turnover", type="tumble", size="5m", aggregate="SUM(price) AS total"),
            step("symbols", type="tumble", size="1m"),
            step("recent", type="trailing", size="45s", aggregate=aggregates),
            step("last_three", type="trailing", rows=3, aggregate=aggregates, having="high > 10"),
            step("firsts_by_hour", type="tumble", size="10m", aggregate="COUNT(*) AS n") | {"source-table": "firsts"},
        ],
        "top": [
            step("dearest", limit=3, **{"order-by": "price DESC, id"}),
            {"name": "best", "source-table": "turnover", "group-by": "window_end", "order-by": "total DESC, symbol"}
            | {"limit": 2},
            {"name": "least", "source-table": "lasts", "order-by": "price, id", "limit": 4},
        ],
        "join": [
            priced | {"name": "priced"},
            priced | {"name": "priced_or_not", "type": "left", "on": "rate > 3"},
            {"name": "with_last", "left": "dearest AS d", "right": "lasts AS l", "key": "d.price % 7 = rest"}
            | {"type": "left", "on": "d.id <> l.id", "projection": "d.symbol, rank, l.id AS other"},
        ],
        "pattern": [
            pattern("takeover", "F{2,} S", {"F": "NOT ok", "S": "ok"}, "COUNT(F.ok) AS n, S.id AS id", within="2m"),
            pattern(
                "rises",
                "S U+ D",
                rising,
                "S.id AS id, MAX(U.price) AS top, FIRST(U.id) AS up, D.id - S.id AS span",
                within="9m",
            ),
            pattern("later", "A X*? B", {"A": "price > 16", "B": "B.price < 3"}, "A.id AS a, B.id AS b", within="90s")
            | {"after-match": "to-next-row"},
        ],
    }


@pytest.mark.heavy
def test_flink_gives_the_same_rows_for_tops_patterns_and_as_of_joins(topics, new_pipeline, kafka):
    dice = random.Random(2)
    topics.declare("trades", "id BIGINT, symbol STRING, price INT, ok BOOLEAN, at TIMESTAMP(3)")
    topics.declare("rates", "symbol STRING, rate INT, at TIMESTAMP(3)")
    trades = [{"id": n, "symbol": f"s{dice.randrange(4)}", "at": at(0, 3 * n)} for n in range(600)]
    trades = [trade | {"price": dice.randrange(20), "ok": dice.random() < 0.5} for trade in trades]
    # Each is up to 30 seconds out of order, and so none is late.
    topics.send("trades", *sorted(trades, key=lambda trade: trade["id"] + dice.randrange(10)))
    topics.send("rates", *({"symbol": f"s{n % 3}", "rate": dice.randrange(9), "at": at(1, 21 * n)} for n in range(80)))

    pipeline = new_pipeline(topics, "kafka")
    pipeline.rules = step_rules()
    assert_flink_agrees(pipeline, kafka)


def assert_flink_agrees(pipeline, kafka, *tables):
    """Compares these tables, and those of all steps."""
    topics = pipeline.database
    steps = [rule for key, block in pipeline.rules.items() if key != "watermark" for rule in block if "name" in rule]
    names = [*tables, *(rule["name"] for rule in steps)]
    pipeline.source["scan.bounded.mode"] = "latest-offset"
    pipeline.settings["local-time-zone"] = "UTC"
    pipeline.sinks[0] |= {"value.format": "json", "tables": ", ".join(names), "topic.prefix": f"{topics.name}.own"}
    pipeline.catch_up()
    pipeline.sinks[0]["topic.prefix"] = f"{topics.name}.flink"
    exported = pipeline.command("export", "--to", "flink-sql")
    assert exported.returncode == 0, exported.stderr
    for name in names:
        create_topic(kafka, f"{topics.name}.flink.{name}")
    with FlinkJob(exported.stdout) as job:
        job.wait()
    for name in names:
        own = final_rows(kafka, f"{topics.name}.own.{name}")
        assert len(own) > 1 and final_rows(kafka, f"{topics.name}.flink.{name}") == own, name


@pytest.mark.heavy
def test_the_release_archive_runs_the_main_example_away_from_the_checkout(cleanup, tmp_path):
    archive = subprocess.check_output([ROOT / "scripts/release", BINARY, tmp_path], text=True).strip()
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    folder, server = tmp_path / archive.removesuffix(".tar.gz"), cleanup.enter_context(new_server("postgres", {}))
    create_shop(server, folder).close()
    environment = {"PATH": os.defpath, "PGHOST": "127.0.0.1", "PGPORT": str(server.port), "PGPASSWORD": "cdc"}
    for arguments in ["run", "--until-caught-up"], ["verify"]:
        subprocess.run(["./pipeline", *arguments, "pipelines/orders.yaml"], cwd=folder, env=environment, check=True)
    assert len(read_rows(folder / "pipelines/warehouse", "public", "customers")) == 5000
