"""Reading a pipeline file. No server is involved."""

import json

import pytest

from servers import ROOT
from support.kinds import heavy
from support.pipeline import command

CLEAN = """\
source:
  type: postgres
  hostname: localhost
  port: 5432
  username: cdc
  password: hunter2
  tables: shop.public.orders
sink:
  type: kafka
  properties.bootstrap.servers: localhost:9092
pipeline:
  checkpoint.interval: 1s
"""


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "---\n" + CLEAN.replace("5432", '"5432"').replace("hunter2", "4711").replace("1s", "1 SECOND"),
        CLEAN.replace("postgres", "Postgres").replace("shop.public.orders", "[shop.public.a, shop.public.b]"),
        CLEAN.replace("username: cdc", "username: &me cdc").replace("hunter2", "*me"),
        CLEAN.replace("  port: 5432\n", "  <<: {port: 5432}\n"),
        CLEAN.replace("hunter2", ".inf"),
    ],
)
def test_a_file_as_people_save_it_is_accepted(check, text):
    result = check(text)
    assert (result.returncode, result.stdout) == (0, "orders.yaml: ok\n")


@pytest.mark.parametrize(
    ("old", "new", "place", "words"),
    [
        ("hostname", "host", "3:3", "unknown key `host` in source\n  fix: did you mean `hostname`?"),
        ("  port", "  Port", "4:3", "did you mean `port`?"),
        ("5432", "70000", "4:9", "`port` cannot be `70000`\n  fix: write a whole number from 1 to 65535"),
        ("postgres", "postgress", "2:9", "did you mean `postgres`?"),
        ("shop.public.orders", "orders", "7:3", "write it as `DATABASE.public.orders`"),
        ("public.orders", "public.*", "7:11", r"write `\.*` for any name"),
        ("shop.public.orders", "a.public.x, b.public.x", "7:3", "in another database"),
        ("1s", "1.5s", "12:24", "a whole number and a unit"),
        ("1s", "30s", "12:3", "`properties.transaction.timeout.ms: 90000`"),
        ("  username: cdc\n", "", "2:3", "source needs `username`"),
        ("  port: 5432\n", "  port: 1\n  port: 2\n", "5:3", "`port` is given twice"),
        ("  port", "\tport", "4:", "indented with a tab"),
        ("port: ", "port:\u00a0", "4:", "a no-break space"),
        ("  port", " port", "4:", "not valid YAML"),
        ("sink:", "sinks:", "8:1", "did you mean `sink`?"),
        ("pipeline:", "pipeline:\n  model: []", "12:3", "`model` is not supported in this release"),
        ("  port: 5432", "  ssl.mode: strict", "4:13", "this release takes: disable, allow, prefer, require"),
        ("pipeline:", "  properties.lingr.ms: 5\npipeline:", "11:3", "did you mean `properties.linger.ms`?"),
        ("pipeline:", "  properties.enable.idempotence: false\npipeline:", "11:3", "is set by the pipeline"),
        (
            "pipeline:",
            "  properties.acks: hunter2\npipeline:",
            "11:3",
            "has a value that the Kafka client does not take",
        ),
        ("hunter2", "#hunter2", "6:", "`password` has no value"),
        ("hunter2", "*hunter2", "6:13", "put the value in single quotes"),
        ("hunter2", "!hunter2", "6:", "put the value in single quotes"),
        ("hunter2", "hunter2: x", "6:", "put the value in single quotes"),
        ("hunter2", "${hunter2", "6:13", "starts no reference"),
        ("localhost\n", "postgres://cdc:${X:-hunter2}@db\n", "3:13", "with no URL around it"),
        ("localhost\n", "postgres://cdc:hunter2@db\n", "3:13", "with no URL around it"),
    ],
)
def test_a_mistake_gets_its_place_and_a_way_to_fix_it(check, old, new, place, words):
    result = check(CLEAN.replace(old, new))
    assert result.returncode == 2
    assert f"orders.yaml:{place}" in result.stdout
    assert words in result.stdout.replace(" [invalid-file]", "")
    assert "hunter2" not in result.stdout + result.stderr


def test_every_problem_is_reported_at_once_and_run_refuses_the_file_too(check, tmp_path):
    text = CLEAN.replace("5432", "x").replace("kafka", "kafak").replace("checkpoint.interval", "interval")
    [report] = json.loads(check(text, "--format", "json").stdout)["files"]
    assert (report["ok"], [problem["line"] for problem in report["problems"]]) == (False, [4, 9, 12])
    result = check(text, name="run")
    assert (result.returncode, result.stdout, result.stderr.count("error:")) == (2, "", 3)
    assert [path.name for path in tmp_path.iterdir()] == ["orders.yaml"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "needs `source`"),
        (b"just text", "must be a block"),
        (CLEAN.encode("utf-16"), "not saved as UTF-8"),
        (b"#" * (4 << 20) + b"\n", "larger than the limit of 4 MiB"),
        (b"a: " + b"[" * 100_000, "orders.yaml:1:"),
        heavy(
            "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)).replace("*a0", "x"),
            "expand too far",
        ),
        (CLEAN + "---\n" + CLEAN, "orders.yaml:1"),
    ],
    ids=["empty", "text", "utf-16", "huge", "deep", "alias bomb", "two documents"],
)
def test_what_is_no_pipeline_file_is_refused(check, text, words):
    result = check(text)
    assert (result.returncode, result.stderr) == (2, "")
    assert words in result.stdout


def test_a_missing_secret_passes_offline_and_is_an_error_otherwise(check):
    text = CLEAN.replace("hunter2", "${UNSET_SECRET}").replace("5432", "${file:absent}")
    offline = check(text, "--strict")
    assert (offline.returncode, offline.stdout) == (0, "orders.yaml: ok\n")
    for result in check(text, "--connect"), check(text, name="run"):
        assert result.returncode == 2
        assert "orders.yaml:6:13: error: environment variable UNSET_SECRET is not set" in result.stdout + result.stderr


def test_an_option_that_does_nothing_says_so(check):
    result = check(CLEAN.replace("  port: 5432", "  connection.pool.size: 20"))
    assert (result.returncode, result.stdout.splitlines()[0]) == (
        0,
        "orders.yaml:4:3: note: `connection.pool.size` has no effect here",
    )


def test_a_missing_file_is_named():
    result = command("validate", ROOT / "pipelines/orders.yaml", "absent.yaml")
    assert (result.returncode, result.stdout.count(": ok\n")) == (2, 1)
    assert "absent.yaml: error: cannot read the file" in result.stdout
