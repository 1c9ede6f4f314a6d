"""`status`, the HTTP routes and the logs."""

import contextlib
import json
import re
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from servers import ROOT, TOOLS, free_port, wait_for
from support.kinds import on_each_product
from support.proxy import Proxy
from support.topics import at

ODD_TABLE = '<b id="odd">\\t'


def metrics(run):
    families = text_string_to_metric_families(run.get("/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    return {
        (s.name, *(value for name, value in sorted(s.labels.items()) if name != "pipeline")): s.value for s in samples
    }


@on_each_product
def test_status_follows_a_pipeline_through_its_life(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", db.fill("t", "n", 4000))
    pipeline = new_pipeline(db, "iceberg", chunk=2)
    assert pipeline.report("status")["phase"] == "new"
    assert pipeline.command("status", "--max-lag", "1h").returncode == 1
    run = pipeline.start()
    [copy] = run.until(lambda: [copy for copy in pipeline.report("status")["copies"] if copy["rows"]], "a copy")
    assert (copy["table"], copy["rows"] <= copy["estimated_rows"]) == (f"{db.namespace}.t", True)
    run.kill()
    assert pipeline.report("status")["phase"] == "failed"
    del pipeline.source["scan.incremental.snapshot.chunk.size"]
    run = pipeline.start()
    run.until(lambda: pipeline.report("status")["phase"] == "streaming")
    run.until(lambda: pipeline.command("status", "--max-lag", "3s").returncode == 0)
    run.stop()
    db.execute(db.fill("t", "-n", 20_000))
    status = pipeline.report("status")
    assert (status["phase"], status["lag_bytes"] > 90_000) == ("stopped", True)
    assert sum(status["retained"].values()) >= status["lag_bytes"]
    assert re.search(r"last commit +iceberg: [\d.]+s ago", pipeline.command("status").stdout)
    assert pipeline.command("status", "--max-lag", "1ms").returncode == 1


def test_status_has_a_line_for_each_table_with_problems_first(db, new_pipeline):
    db.execute(
        "CREATE TABLE a (id int PRIMARY KEY)", "CREATE TABLE b (id int PRIMARY KEY, v int)", db.fill("a", "n", 3)
    )
    pipeline = new_pipeline(db, "iceberg")
    pipeline.rules["transform"] = {"source-table": f"{db.name}.b", "projection": "id, v * v AS square"}

    def table_lines():
        text = pipeline.command("status").stdout.replace(f"{db.name}.", "")
        assert re.search(r"checkpoint +\d+ at LSN \w+/\w+\n", text) or "\n\n" not in text
        return [" ".join(re.sub(r"[\d.]+s\b", "LAG", line).split()) for line in text.partition("\n\n")[2].splitlines()]

    run = pipeline.start()
    run.until(lambda: pipeline.report("status")["checkpoint"])
    run.until(lambda: table_lines()[1:] == ["a streaming 3 LAG", "b streaming 0 LAG"], "both tables to stream")
    db.execute("CREATE TABLE keyless (v int)")
    run.until(lambda: table_lines()[1].startswith("keyless held back 0 - "), "the new table to be held back")
    run.until(lambda: pipeline.command("verify").returncode == 1, "verify to fail")
    assert f"{db.name}.keyless: held back, since" in pipeline.command("verify").stdout
    assert f"{db.name}.keyless is held back" in pipeline.command("peek", "keyless").stderr
    db.execute("DROP TABLE keyless")
    run.until(lambda: len(table_lines()) == 3, "the dropped table to go")
    db.execute("INSERT INTO b VALUES (1, 2000000000)")
    assert run.wait() == 1
    assert re.match(r"b failed \d LAG .*overflows", table_lines()[1])


def test_status_shows_a_slot_that_is_gone_and_why_a_run_did_not_start(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.catch_up()
    assert pipeline.report("status")["warnings"] == []
    db.execute(f"SELECT pg_drop_replication_slot('{db.name}')")
    assert f"slot {db.name} is gone" in pipeline.command("status").stdout
    pipeline.refusal()
    assert "the changes after" in pipeline.report("status")["error"]


def test_watermarks_late_rows_and_dead_letters_show_and_outlast_a_run(topics, new_pipeline):
    topics.declare("t", "at TIMESTAMP(3)", partitions=2)
    pipeline = new_pipeline(topics, "print")
    pipeline.settings |= {"http.listen": 0, "on-error": "dead-letter", "dead-letter-table": "dead"}
    pipeline.rules["watermark"] = {"source-table": "t", "column": "at", "delay": "1m"}
    pipeline.rules["window"] = {"name": "w", "source-table": "t", "type": "tumble", "size": "5m"}
    pipeline.rules["window"]["aggregate"] = "COUNT(*) AS n"
    topics.send("t", {"at": at(7)}, b"no json")
    topics.send("t", {"at": at(9)}, partition=1)
    pipeline.catch_up()
    topics.send("t", {"at": at(1)})
    assert pipeline.report("status")["lag_records"] == 1
    run = pipeline.start()
    run.until(lambda: metrics(run).get(("pipeline_late_rows_total", "w")) == 1)
    found = metrics(run)
    ahead = found["pipeline_partition_watermark_timestamp_seconds", f"topic {topics.topic('t')}, partition 1", "t"]
    assert (ahead - found["pipeline_watermark_timestamp_seconds", "t"], found["pipeline_dead_letters_total",]) == (
        120,
        1,
    )
    run.stop()
    text = pipeline.command("status").stdout
    for line in f"t: {at(6)}", f"partition 1: {at(8)}", "1 in w", "dead letters  1":
        assert line in text


@pytest.fixture
def watched(db, new_pipeline):
    table = '"' + ODD_TABLE.replace('"', '""') + '"'
    db.execute(f"CREATE TABLE {table} (id serial PRIMARY KEY)")
    pipeline = new_pipeline(db, "iceberg")
    pipeline.settings["http.listen"] = 0
    return pipeline, lambda: db.execute(f"INSERT INTO {table} SELECT FROM generate_series(1, 100)")


def test_metrics_and_health_tell_idleness_from_a_stall(db, watched, cleanup):
    (pipeline, write), proxy = watched, cleanup.enter_context(Proxy(db.server.port))
    pipeline.source["port"], pipeline.settings["http.stall-timeout"] = proxy.port, "3s"
    run = pipeline.start("--log-format", "json").until_started()
    write()
    run.until(lambda: ("pipeline_last_commit_timestamp_seconds", "iceberg") in metrics(run))
    run.until(lambda: metrics(run).get(("pipeline_retained_log_bytes", f"slot {db.name}")))
    run.until(lambda: run.status()["updated_at"] > run.status()["last_commits"]["iceberg"] + 4, "a quiet while")
    found = metrics(run)
    assert found["pipeline_changes_total", f"{db.namespace}.{ODD_TABLE}"] == 100
    assert found["pipeline_phase", "streaming"] == found["pipeline_healthy",] == 1
    assert min(found["pipeline_checkpoint_size_bytes",], found["pipeline_checkpoint_duration_seconds",]) > 0
    assert all(found["pipeline_backpressure_seconds_total", stage] for stage in ("transform", "iceberg", "checkpoint"))
    used = set(re.findall(r"pipeline_\w+", (ROOT / "pipelines/alerts.rules").read_text()))
    assert used <= set(re.findall(r"# TYPE (\w+)", run.get("/metrics")[1]))
    assert (run.get("/healthz"), run.get("/healthz", "POST")[0], run.get("/other")[0]) == ((200, "ok\n"), 405, 404)
    assert run.url.startswith("http://127.0.0.1:")

    proxy.mutes = lambda request: True
    proxy.cut()
    run.until(lambda: run.get("/healthz")[0] == 503, "it to go red")
    assert metrics(run)["pipeline_lag_seconds",] >= 3
    proxy.mutes = lambda request: False
    proxy.cut()
    run.until(lambda: run.get("/healthz")[0] == 200, "it to go green")
    run.stop()
    assert {json.loads(line)["level"] for line in run.log.splitlines()} == {"INFO", "WARN"}


def test_json_logs_cover_mistakes_in_the_file(check):
    result = check("source: {type: nothing}\nsink: {type: print}\n", "--log-format", "json", name="run")
    assert [json.loads(line)["level"] for line in result.stderr.splitlines()] == ["ERROR"]


@pytest.mark.heavy
def test_prometheus_scrapes_the_metrics_and_fires_an_alert(topics, new_pipeline, cleanup, tmp_path):
    topics.declare("t", "n INT")
    pipeline, address = new_pipeline(topics, "print"), f"127.0.0.1:{free_port()}"
    pipeline.settings |= {"http.listen": 0, "on-error": "dead-letter", "dead-letter-table": "dead"}
    run = pipeline.start().until_started()
    job = {"job_name": "pipeline", "static_configs": [{"targets": [run.url.removeprefix("http://")]}]}
    settings = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings | {"rule_files": [f"{ROOT}/pipelines/alerts.rules"]}))
    server = cleanup.enter_context(
        subprocess.Popen([TOOLS / "prometheus", f"--web.listen-address={address}"], cwd=tmp_path)
    )
    cleanup.callback(server.kill)

    def firing():
        topics.send("t", b"no json")
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/api/v1/alerts") as reply:
            return [alert["labels"]["alertname"] for alert in json.load(reply)["data"]["alerts"]]

    assert wait_for(firing, "an alert") == ["PipelineDeadLetters"]
