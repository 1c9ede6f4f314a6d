"""Running a pipeline as its operator would."""

import contextlib
import fcntl
import json
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import sys
import termios

import pytest

from servers import ROOT, TOOLS, free_port
from support.kafka import read_topic, topics
from support.pipeline import BINARY, command
from support.shop import create_shop
from warehouse import read_rows


@pytest.fixture
def pipeline(db, new_pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    return new_pipeline(db, "iceberg")


def problems(pipeline):
    result = pipeline.command("validate", "--connect", "--format", "json")
    found = json.loads(result.stdout)["files"][0]["problems"]
    assert result.returncode == int(any(problem["severity"] == "error" for problem in found))
    return found


def test_validate_finds_every_problem_at_once_and_its_statements_fix_them(new_database, new_pipeline):
    db = new_database(settings={"wal_level": "minimal", "max_wal_senders": "0", "max_replication_slots": "0"})
    db.execute(
        "CREATE ROLE reader LOGIN PASSWORD 'secret'",
        "CREATE TABLE keyless (a int); CREATE UNLOGGED TABLE unlogged (id int PRIMARY KEY)",
        "CREATE TABLE guarded (id int PRIMARY KEY); ALTER TABLE guarded ENABLE ROW LEVEL SECURITY",
        "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY HASH (id)",
        "CREATE TABLE leaf PARTITION OF p FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
        "ALTER TABLE leaf REPLICA IDENTITY NOTHING; INSERT INTO guarded VALUES (1); INSERT INTO p VALUES (2)",
    )
    pipeline = new_pipeline(db, "print")
    pipeline.source |= {"username": "reader", "password": "secret"}
    found = problems(pipeline)
    messages = "\n".join(problem["message"] for problem in found)
    for words in (
        "wal_level",
        "may not replicate",
        "no slot",
        "no WAL sender",
        "may not read",
        "row security",
        "own the",
    ):
        assert words in messages
    assert not pipeline.state.exists()

    db.execute(*dict.fromkeys(problem["fix"] for problem in found))
    for setting in "wal_level", "max_wal_senders", "max_replication_slots":
        del db.server.settings[setting]
    db.server.stop(signal.SIGINT)
    db.server.start()
    assert problems(pipeline) == []
    assert sorted(change["after"]["id"] for change in pipeline.printed()) == [1, 2]


def test_validate_checks_tables_broker_and_warehouse_and_creates_nothing(db, pipeline, new_pipeline, kafka, tmp_path):
    pipeline = new_pipeline(db, "kafka", "iceberg")
    # A broker makes this topic by itself, when its first consumer comes.
    before = topics(kafka) | {"__consumer_offsets"}
    assert problems(pipeline) == []
    after = topics(kafka) | {"__consumer_offsets"}
    assert (after, db.slot("slot_name"), db.value("SELECT pubname FROM pg_publication")) == (before, None, None)
    assert list(tmp_path.iterdir()) == [pipeline.file]

    pipeline.source["tables"] = db.pattern("tt")
    pipeline.sinks[0]["properties.bootstrap.servers"] = f"127.0.0.1:{free_port()}"
    pipeline.sinks[1]["catalog.properties.warehouse"] = f"{pipeline.file.name}/warehouse"
    table, broker, warehouse = problems(pipeline)
    assert table["fix"] == f"did you mean `{db.pattern('t')}`?"
    assert "Connection refused" in broker["message"]
    assert "cannot be written" in warehouse["message"]


def test_strict_fails_on_a_warning(db, pipeline):
    db.execute("ALTER TABLE t ADD twice int GENERATED ALWAYS AS (id * 2) STORED")
    assert [pipeline.command("validate", "--connect", *flags).returncode for flags in ([], ["--strict"])] == [0, 2]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_with_a_last_checkpoint(pipeline, how):
    pipeline.settings["checkpoint.interval"] = "1h"
    run = pipeline.start().until_logged("copied")
    assert pipeline.iceberg_rows("t") == []
    run.process.send_signal(how)
    assert run.wait() == 0
    assert pipeline.iceberg_rows("t") == [{"id": 1}]
    assert "\x1b" not in run.log


def test_a_signal_ends_the_wait_for_a_server(pipeline):
    pipeline.source["port"] = free_port()
    pipeline.start().until_logged("trying again in 1s").stop()


def test_a_second_instance_on_the_same_state_is_refused(db, pipeline):
    first = pipeline.start().until_started()
    assert f"another instance, process {first.process.pid}, is running" in pipeline.refusal()
    db.execute("INSERT INTO t VALUES (2)")
    first.until(lambda: pipeline.iceberg_is_current("t"), "the first instance to go on")


def test_a_damaged_checkpoint_is_refused(pipeline):
    pipeline.catch_up()
    [file] = pipeline.state.glob("checkpoints/*")
    file.write_text(file.read_text().replace('"lsn":"0/', '"lsn":"1/'))
    assert f"{file}: it is damaged" in pipeline.refusal()


def test_secrets_come_from_files_and_variables_and_are_stored_nowhere(db, pipeline, tmp_path, monkeypatch):
    password = "007 #marked $ecret"
    db.execute(f"CREATE ROLE {db.name} LOGIN SUPERUSER PASSWORD '{password}'")
    (tmp_path / "password").write_text(password + "\n")
    monkeypatch.setenv("CDC_USER", db.name)
    pipeline.source |= {"username": "${CDC_USER}", "password": "${file:password}"}
    pipeline.catch_up()
    holders = [path.name for path in tmp_path.rglob("*") if path.is_file() and b"marked" in path.read_bytes()]
    assert holders == ["password"]


def test_a_password_that_looks_like_a_number_stays_as_written(db, pipeline):
    db.execute(f"CREATE ROLE {db.name} LOGIN SUPERUSER PASSWORD '1.50e3'")
    pipeline.source |= {"username": db.name, "password": "NUMBER"}
    pipeline.file.write_text(pipeline.write().read_text().replace('"NUMBER"', "1.50e3"))
    assert command("validate", "--connect", pipeline.file).returncode == 0


def test_a_terminal_gets_a_bar_for_each_table_and_then_a_live_line(db, pipeline):
    db.execute("INSERT INTO t SELECT generate_series(2, 3000)", "ANALYZE t")
    pipeline.source["scan.incremental.snapshot.chunk.size"] = 3
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
    with subprocess.Popen([BINARY, "run", pipeline.write()], stderr=terminal, env={"TERM": "xterm"}) as run:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while b"streaming:" not in shown:
                shown += os.read(screen, 4096)
        run.terminate()
    os.close(screen)
    assert re.search(rf"{db.namespace}\.t .* [\d,]+/3,000 +[\d,]+/s", shown.decode(errors="replace"))
    assert re.search(rb"streaming: [\d,]+ changes/s, lag \d", shown)


def test_the_demo_passes():
    result = subprocess.run([ROOT / "scripts/demo", BINARY], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count(" rows, equal")) == (0, 2), result.stderr


@pytest.mark.heavy
def test_the_kafka_example_runs(new_database, kafka, tmp_path):
    server = new_database(settings={}).server
    create_shop(server).close()
    file = shutil.copy(ROOT / "pipelines/orders-to-kafka.yaml", tmp_path)
    environment = {
        "PGHOST": "127.0.0.1",
        "PGPORT": str(server.port),
        "PGPASSWORD": "cdc",
        "KAFKA_BROKERS": kafka.address,
    }
    result = command("run", file, "--until-caught-up", env=environment)
    assert result.returncode == 0, result.stderr
    assert len(read_topic(kafka, "public.orders")) == 200_000
    assert len(read_rows(tmp_path / "warehouse/orders-to-kafka", "public", "customers")) == 5000


def test_the_mysql_examples_run(new_database, kafka, tmp_path):
    db = new_database("mysql")
    db.execute((ROOT / "pipelines/mysql-shop.sql").read_text())
    environment = {"MYSQL_HOST": "127.0.0.1", "MYSQL_TCP_PORT": str(db.server.port), "MYSQL_PWD": "cdc"}
    for name in "mysql-to-kafka", "mysql-to-iceberg":
        file = shutil.copy(ROOT / f"pipelines/{name}.yaml", tmp_path)
        result = command("run", file, "--until-caught-up", env=environment | {"KAFKA_BROKERS": kafka.address})
        assert result.returncode == 0, result.stderr
    assert len(read_topic(kafka, "shop.orders")) == 1000
    assert len(read_rows(tmp_path / "warehouse/mysql-to-iceberg", "shop", "orders")) == 1000


@pytest.mark.skipif(sys.platform != "linux", reason="ldd is Linux's")
def test_openssl_and_zlib_are_linked_statically():
    libraries = subprocess.run(["ldd", BINARY], capture_output=True, text=True, check=True).stdout
    assert "libc." in libraries
    assert not re.search(r"lib(ssl|crypto|z|zstd|sqlite3|curl)\.", libraries)


@pytest.mark.heavy
def test_the_compose_file_is_valid_and_binds_to_loopback():
    compose = next(path for path in (TOOLS / "conda/compose").rglob("docker-compose") if path.is_file())
    result = subprocess.run(
        [compose, "config", "--format", "json"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    ports = [port for service in json.loads(result.stdout)["services"].values() for port in service["ports"]]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
